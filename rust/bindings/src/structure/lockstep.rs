//! The fast path of a structure comparison: two built-in containers that line up child by child.
//!
//! Nothing here runs Python code, so the containers are read in place, and pairs of leaves cost
//! no reference counting.

use std::ptr::null_mut;
use std::sync::Arc;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use super::Object;
use super::class::Struct;
use super::kind::{is_known_leaf, ordered_dict};
use super::layout::same_name;
use super::pairs::{Pair, Step};

#[inline(always)]
pub fn needs_visit(a: &Object<'_>, b: &Object<'_>, visits_leaves: bool) -> bool {
    visits_leaves || !is_known_leaf(a) || !is_known_leaf(b)
}

/// Queues the children that need a visit and returns how many were looked at, or returns `None`,
/// with nothing queued, if the pair needs the general comparison.
#[inline]
pub fn open<'py>(
    pair: &Pair<'py>,
    visits_leaves: bool,
    pending: &mut Vec<Pair<'py>>,
) -> PyResult<Option<usize>> {
    let (py, Pair { a, b, .. }) = (pair.a.py(), pair);
    let before = pending.len();
    let mut queue = |a: &Object<'py>, b: &Object<'py>, index, key: Option<&Object<'py>>| {
        if needs_visit(a, b, visits_leaves) {
            let step = key.map_or(Step::Position(index), |key| Step::Key(key.clone()));
            pending.push(Pair {
                step,
                a: a.clone(),
                b: b.clone(),
            });
        }
    };
    // An OrderedDict is a dict inside, and order does not count here.
    let ordered = ordered_dict(py)?.as_type_ptr();
    let is_dict =
        |v: &Object<'_>| v.is_exact_instance_of::<PyDict>() || v.get_type_ptr() == ordered;

    if is_dict(a) && is_dict(b) {
        let width = zip_dicts(a.cast()?, b.cast()?, |key, a, b| queue(a, b, 0, Some(key)));
        if width.is_none() {
            pending.truncate(before);
        }
        return Ok(width);
    }
    if let (Ok(a), Ok(b)) = (a.cast_exact::<PyList>(), b.cast_exact::<PyList>()) {
        let width = (a.len() == b.len()).then_some(a.len());
        for index in 0..width.unwrap_or(0) {
            // SAFETY: the index is in range, and no code runs that could change either list.
            let [a, b] = [a, b].map(|list| unsafe {
                Borrowed::from_ptr(py, ffi::PyList_GET_ITEM(list.as_ptr(), index as isize))
            });
            queue(&a, &b, index, None);
        }
        return Ok(width);
    }
    if let (Ok(a), Ok(b)) = (a.cast_exact::<PyTuple>(), b.cast_exact::<PyTuple>()) {
        if a.len() != b.len() {
            return Ok(None);
        }
        for (index, (a, b)) in a.as_slice().iter().zip(b.as_slice()).enumerate() {
            queue(a, b, index, None);
        }
        return Ok(Some(a.len()));
    }
    if let (Ok(a), Ok(b)) = (a.cast::<Struct>(), b.cast::<Struct>()) {
        let (a, b) = (a.get().contents()?, b.get().contents()?);
        if a.layout.sealed && Arc::ptr_eq(&a.layout, &b.layout) && !visits_leaves {
            return Ok(Some(0));
        }
        if a.layout.has_same_names(py, &b.layout) {
            let mut names = a.layout.names(py);
            for (index, (a, b)) in a.values(py).zip(b.values(py)).enumerate() {
                queue(a, b, index, names.next().filter(|name| !name.is_none()));
            }
            return Ok(Some(a.values.len()));
        }
    }
    Ok(None)
}

/// Calls `each`, which must run no Python code, on the entries of two dicts for as long as their
/// keys line up. Returns the number of entries if all did.
#[inline]
fn zip_dicts<'py>(
    a: &Bound<'py, PyDict>,
    b: &Bound<'py, PyDict>,
    mut each: impl FnMut(&Object<'py>, &Object<'py>, &Object<'py>),
) -> Option<usize> {
    let (py, width) = (a.py(), a.len());
    if width != b.len() {
        return None;
    }
    let next = |dict: &Bound<'py, PyDict>, cursor: &mut isize| {
        let (mut key, mut value) = (null_mut(), null_mut());
        // SAFETY: on success the call lends a key and a value, which stay valid because no code
        // runs that could change the dict.
        unsafe {
            (ffi::PyDict_Next(dict.as_ptr(), cursor, &mut key, &mut value) != 0)
                .then(|| (Borrowed::from_ptr(py, key), Borrowed::from_ptr(py, value)))
        }
    };
    let mut cursors = (0, 0);
    for _ in 0..width {
        let ((key, left), (other_key, right)) =
            (next(a, &mut cursors.0)?, next(b, &mut cursors.1)?);
        if !same_name(&key, &other_key) {
            return None;
        }
        each(&key, &left, &right);
    }
    Some(width)
}
