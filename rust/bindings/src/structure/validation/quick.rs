//! Passes the parts of a candidate that plainly match: built-in containers and NumPy arrays.
//!
//! Nothing here runs Python code, so objects are read in place with no reference counting. The
//! walk goes level by level, so that the waits for memory overlap.

use std::ptr::null_mut;

use numpy::PyUntypedArrayMethods;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyList, PyString, PyTuple, PyType};

use super::plan::{Container, Expected, Plan, Rule};
use super::{Place, Placed};
use crate::structure::Object;
use crate::structure::class::Struct;
use crate::structure::cpython::{prefetch, prefetch_entries};
use crate::structure::inspect::{Inspector, dtype_number, is_built_in_scalar};
use crate::structure::kind::Kind;
use crate::structure::layout::same_name;
use crate::structure::trail::Address;

/// How many places before its turn the memory that an object points to is asked for. The object
/// itself is asked for twice as early.
const AHEAD: usize = 12;

pub struct Quick<'a, 'py> {
    plan: &'a Plan<'py>,
    ordered_dict: Bound<'py, PyType>,
    check_finite: bool,
    /// Borrowed objects, which are valid only during `sift`.
    containers: Vec<(Place, Address)>,
    leaves: Vec<(Place, Address)>,
    /// What is left for a closer look.
    pub doubtful: Vec<Placed<'py>>,
    /// The arrays that match, and whose values are still to be read.
    pub unread: Vec<Placed<'py>>,
}

impl<'a, 'py> Quick<'a, 'py> {
    pub fn new(plan: &'a Plan<'py>, ordered_dict: Bound<'py, PyType>, check_finite: bool) -> Self {
        Self {
            plan,
            ordered_dict,
            check_finite,
            containers: Vec::new(),
            leaves: Vec::new(),
            doubtful: Vec::new(),
            unread: Vec::new(),
        }
    }

    /// Returns how many objects it has looked at.
    pub fn sift(&mut self, seen: &Inspector<'py>, parts: &[Placed<'py>]) -> usize {
        let (py, plan) = (self.ordered_dict.py(), self.plan);
        // SAFETY: `parts` keeps each object alive, or else a container that no code can change
        // before this function returns.
        let borrow = |address| unsafe { Borrowed::from_ptr(py, address) };
        self.containers.clear();
        self.leaves.clear();
        for (place, part) in parts {
            self.add(*place, part.as_ptr());
        }
        let mut next = 0;
        while let Some(&(place, address)) = self.containers.get(next) {
            if let Some(&(_, later)) = self.containers.get(next + 2 * AHEAD) {
                prefetch_head(later);
            }
            if let Some(&(_, later)) = self.containers.get(next + AHEAD) {
                prefetch_entries(&borrow(later));
            }
            next += 1;
            let (value, before) = (borrow(address), (self.containers.len(), self.leaves.len()));
            if let Expected::Container(container) = &plan.entries[place.index()].expected
                && self.open(place, container, &value).is_none()
            {
                self.containers.truncate(before.0);
                self.leaves.truncate(before.1);
                self.doubtful.push((place, value.to_owned()));
            }
        }
        let leaves = std::mem::take(&mut self.leaves);
        for (next, &(place, address)) in leaves.iter().enumerate() {
            if let Some(&(_, later)) = leaves.get(next + 3 * AHEAD) {
                prefetch_head(later);
            }
            if let Some(&(_, later)) = leaves.get(next + AHEAD)
                && let Some(array) = seen.as_ndarray(&borrow(later))
            {
                prefetch(array.shape().as_ptr());
            }
            let value = borrow(address);
            if !self.leaf_matches(seen, place, &value) {
                self.doubtful.push((place, value.to_owned()));
            }
        }
        self.leaves = leaves;
        self.containers.len() + self.leaves.len()
    }

    #[inline(always)]
    fn add(&mut self, place: Place, address: Address) {
        if self.plan.marks[place.index()].is_container {
            self.containers.push((place, address));
        } else {
            self.leaves.push((place, address));
        }
    }

    #[inline(always)]
    fn leaf_matches(&mut self, seen: &Inspector<'py>, place: Place, value: &Object<'py>) -> bool {
        let Some(array) = seen.as_ndarray(value) else {
            let is_bad = |number: &Bound<'_, PyFloat>| !number.value().is_finite();
            return self.plan.marks[place.index()].sizes.is_none()
                && value.get_type_ptr() == self.plan.entries[place.index()].value.get_type_ptr()
                && is_built_in_scalar(value)
                && !(self.check_finite && value.cast_exact().is_ok_and(is_bad));
        };
        let shape = array.shape().iter().copied();
        let matches = self.plan.takes(place.index(), dtype_number(array), shape);
        if matches && self.plan.marks[place.index()].is_read.get() {
            self.unread.push((place, value.clone()));
        }
        matches
    }

    /// Adds the children, if they line up with the container's.
    #[inline]
    fn open(&mut self, place: Place, wanted: &Container<'py>, value: &Object<'py>) -> Option<()> {
        let (py, node) = (value.py(), &wanted.node);
        let is_loose = matches!(wanted.rule, Rule::Loose);
        let takes = |kind| node.kind == kind || is_loose;
        let is_dict = value.is_exact_instance_of::<PyDict>()
            || value.get_type_ptr() == self.ordered_dict.as_type_ptr();
        if is_dict && (node.kind == Kind::Mapping || is_loose && wanted.positions.is_some()) {
            self.open_dict(place, wanted, value.cast().ok()?)
        } else if let Ok(list) = value.cast_exact::<PyList>() {
            // SAFETY: the index is in range, and no code runs that could change the list.
            let item = |index| unsafe { ffi::PyList_GET_ITEM(list.as_ptr(), index as isize) };
            takes(Kind::List).then(|| self.add_all(place, wanted, (0..list.len()).map(item)))?
        } else if let Ok(tuple) = value.cast_exact::<PyTuple>() {
            let fits = is_loose || node.source.is_exact_instance_of::<PyTuple>();
            fits.then(|| self.add_all(place, wanted, tuple.as_slice().iter().map(Bound::as_ptr)))?
        } else {
            let contents = value.cast::<Struct>().ok()?.get().contents_if_set()?;
            let names = contents.layout.names(py);
            let fits = takes(Kind::Struct)
                && names.len() == node.keys.len()
                && names.zip(&node.keys).all(|(a, b)| same_name(a, b));
            fits.then(|| self.add_all(place, wanted, contents.values.iter().map(Py::as_ptr)))?
        }
    }

    #[inline]
    fn add_all(
        &mut self,
        place: Place,
        wanted: &Container<'py>,
        children: impl ExactSizeIterator<Item = Address>,
    ) -> Option<()> {
        (children.len() == wanted.node.values.len()).then(|| {
            for (entry, child) in (wanted.first..).zip(children) {
                self.add(place.at(entry), child);
            }
        })
    }

    #[inline]
    fn open_dict(
        &mut self,
        place: Place,
        wanted: &Container<'py>,
        dict: &Bound<'py, PyDict>,
    ) -> Option<()> {
        if dict.len() != wanted.order.len() {
            return None;
        }
        let (mut cursor, mut key, mut value) = (0, null_mut(), null_mut());
        for position in &wanted.order {
            // SAFETY: the dict is live, and the other arguments are valid for writes. It lends the
            // key, and no code runs that could change it.
            let key = unsafe {
                (ffi::PyDict_Next(dict.as_ptr(), &mut cursor, &mut key, &mut value) != 0)
                    .then(|| Borrowed::from_ptr(dict.py(), key))?
            };
            if !same_name(&key, &wanted.node.keys[position.get() as usize]) {
                // Among exact strings a lookup runs no Python code, and no two keys find one place.
                let name = key.cast_exact::<PyString>().ok()?;
                position.set(
                    wanted
                        .positions
                        .as_ref()?
                        .get_item(name)
                        .ok()??
                        .extract()
                        .ok()?,
                );
            }
            self.add(place.at(wanted.first + position.get() as usize), value);
        }
        Some(())
    }
}

/// The fields of a dict or an array that are read here lie in its first 64 bytes.
#[inline(always)]
fn prefetch_head(object: Address) {
    prefetch(object);
    prefetch(object.wrapping_byte_add(63));
}
