//! Taking the leaves out of a nest, and putting others in their place.

use pyo3::exceptions::{PyIndexError, PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use super::Object;
use super::class::{Contents, Struct};
use super::fault::{Fault, Outcome};
use super::fold::{Action, Fold, fold};
use super::kind::{Kind, kind_of};
use super::layout::Slot;
use super::node::{Node, Reader};
use super::rebuild::rebuild;
use super::trail::Pace;

/// Returns the leaves of any nest, depth first.
///
/// A mapping's leaves come in the order of its sorted keys, even if it is an `OrderedDict`. A
/// value that is no container is its own only leaf.
///
/// ```pycon
/// >>> tff.structure.flatten({"b": [2, 3], "a": 1})
/// [1, 2, 3]
///
/// ```
#[pyfunction]
pub fn flatten<'py>(r#struct: &Object<'py>) -> PyResult<Bound<'py, PyList>> {
    let (py, kind) = (r#struct.py(), kind_of(r#struct)?);
    if kind == Kind::Leaf {
        return PyList::new(py, [r#struct]);
    }
    let mut pace = Pace::default();
    if let Some(contents) = sealed(r#struct, kind)? {
        return sealed_leaves(py, contents, &mut pace);
    }
    let mut gather = Gather {
        leaves: PyList::empty(py),
        pace,
    };
    fold(&mut gather, r#struct, kind)?;
    Ok(gather.leaves)
}

fn sealed<'a>(value: &'a Object<'_>, kind: Kind) -> PyResult<Option<&'a Contents>> {
    let contents = (kind == Kind::Struct)
        .then(|| Struct::contents_of(value))
        .transpose()?;
    Ok(contents.filter(|contents| contents.layout.is_sealed()))
}

/// The layouts say where the leaves are and how many, so no leaf is examined and none moved twice.
fn sealed_leaves<'py>(
    py: Python<'py>,
    root: &Contents,
    pace: &mut Pace,
) -> PyResult<Bound<'py, PyList>> {
    let too_many = || PyMemoryError::new_err("The nest has more leaves than a list can hold.");
    let count = isize::try_from(root.layout.leaves).map_err(|_| too_many())?;
    // SAFETY: the call returns a new list or sets an error. Untracked, the list is out of reach of
    // all Python code while it has empty places, and freeing it in that state is allowed.
    let list = unsafe {
        let list = Bound::from_owned_ptr_or_err(py, ffi::PyList_New(count))?;
        ffi::PyObject_GC_UnTrack(list.as_ptr().cast());
        list.cast_into_unchecked::<PyList>()
    };
    let (mut filled, mut outer) = (0, Vec::new());
    let mut fields = root.values.iter().zip(&root.layout.slots);
    loop {
        match fields.next() {
            Some((leaf, &Slot::LEAF)) => {
                // SAFETY: `count` is the number of leaf slots below `root`, so this place exists
                // and is empty. The list takes the new reference.
                unsafe {
                    ffi::PyList_SET_ITEM(list.as_ptr(), filled, leaf.clone_ref(py).into_ptr())
                }
                filled += 1;
            }
            Some((inner, _)) => {
                let inner = Struct::contents_of(inner.bind(py))?;
                if inner.layout.leaves > 0 {
                    pace.advance(py, inner.values.len())?;
                    outer.push(fields);
                    fields = inner.values.iter().zip(&inner.layout.slots);
                }
            }
            None => match outer.pop() {
                Some(rest) => fields = rest,
                None => break,
            },
        }
    }
    // SAFETY: the list is untracked, and now full.
    unsafe { ffi::PyObject_GC_Track(list.as_ptr().cast()) };
    Ok(list)
}

struct Gather<'py> {
    leaves: Bound<'py, PyList>,
    pace: Pace,
}

impl<'py> Fold<'py> for Gather<'py> {
    const SORTS_KEYS: bool = true;

    #[inline]
    fn enter(&mut self, value: &Object<'py>, kind: Kind) -> Outcome<Action<'py>> {
        if kind == Kind::Leaf {
            self.leaves.append(value)?;
        } else if let Some(contents) = sealed(value, kind)? {
            let (inner, end) = (
                sealed_leaves(value.py(), contents, &mut self.pace)?,
                usize::MAX,
            );
            self.leaves.set_slice(end, end, &inner)?;
        } else {
            return Ok(Action::Descend);
        }
        Ok(Action::Keep)
    }

    fn leave(
        &mut self,
        _: &mut Reader<'py>,
        node: &mut Node<'py>,
        _: bool,
    ) -> Outcome<Object<'py>> {
        Ok(node.source.clone())
    }
}

/// Returns `(path, leaf)` for each leaf of any nest, in `flatten`'s order.
///
/// A path is a tuple of the names, keys and positions that lead to the leaf.
#[pyfunction]
pub fn flatten_with_path<'py>(r#struct: &Object<'py>) -> PyResult<Bound<'py, PyList>> {
    let mut gather = GatherPaths {
        pairs: PyList::empty(r#struct.py()),
        path: Vec::new(),
    };
    let kind = kind_of(r#struct)?;
    if let Action::Descend = gather.enter(r#struct, kind)? {
        fold(&mut gather, r#struct, kind)?;
    }
    Ok(gather.pairs)
}

struct GatherPaths<'py> {
    pairs: Bound<'py, PyList>,
    path: Vec<Object<'py>>,
}

impl<'py> Fold<'py> for GatherPaths<'py> {
    const SORTS_KEYS: bool = true;

    fn approach(&mut self, depth: usize, step: impl FnOnce() -> Object<'py>) {
        self.path.truncate(depth - 1);
        self.path.push(step());
    }

    fn enter(&mut self, value: &Object<'py>, kind: Kind) -> Outcome<Action<'py>> {
        if kind != Kind::Leaf {
            return Ok(Action::Descend);
        }
        self.pairs
            .append((PyTuple::new(value.py(), &self.path)?, value))?;
        Ok(Action::Keep)
    }

    fn leave(
        &mut self,
        _: &mut Reader<'py>,
        node: &mut Node<'py>,
        _: bool,
    ) -> Outcome<Object<'py>> {
        Ok(node.source.clone())
    }
}

/// Rebuilds a nest with what the function gives for each leaf in turn.
struct Refill<F>(F);

impl<'py, F: FnMut() -> Outcome<Object<'py>>> Fold<'py> for Refill<F> {
    const SORTS_KEYS: bool = true;

    fn enter(&mut self, _: &Object<'py>, kind: Kind) -> Outcome<Action<'py>> {
        Ok(if kind == Kind::Leaf {
            Action::Replace(self.0()?)
        } else {
            Action::Descend
        })
    }

    fn leave(
        &mut self,
        reader: &mut Reader<'py>,
        node: &mut Node<'py>,
        _: bool,
    ) -> Outcome<Object<'py>> {
        rebuild(reader, node)
    }
}

fn refill<'py>(
    nest: &Object<'py>,
    mut next_leaf: impl FnMut() -> Outcome<Object<'py>>,
) -> PyResult<Object<'py>> {
    match kind_of(nest)? {
        Kind::Leaf => Ok(next_leaf()?),
        kind => fold(&mut Refill(next_leaf), nest, kind),
    }
}

/// Returns a nest like `structure` whose leaves, in `flatten`'s order, are `flat_sequence`.
///
/// Too few values raise `IndexError`, and too many raise `ValueError`.
#[pyfunction]
pub fn pack_sequence_as<'py>(
    structure: &Object<'py>,
    flat_sequence: &Object<'py>,
) -> PyResult<Object<'py>> {
    let (length, mut used) = (flat_sequence.len()?, 0);
    let packed = refill(structure, || {
        if used == length {
            let message = format!("`flat_sequence` has run out after {length} values.");
            return Err(Box::new(Fault::Complaint(PyIndexError::new_err, message)));
        }
        used += 1;
        Ok(flat_sequence.get_item(used - 1)?)
    })?;
    if used < length {
        return Err(PyValueError::new_err(format!(
            "flat_sequence: expected one value for each of the {used} leaves of `structure`, \
             found {length}."
        )));
    }
    Ok(packed)
}

/// `map_structure`, for nests that were already found to match.
#[pyfunction]
#[pyo3(signature = (function, first, *others))]
pub fn map_leaves<'py>(
    function: &Object<'py>,
    first: &Object<'py>,
    others: &Bound<'py, PyTuple>,
) -> PyResult<Object<'py>> {
    let py = function.py();
    let changed = || PyRuntimeError::new_err("A nest changed while `map_structure` was at work.");
    let nests = std::iter::once(first).chain(others.as_slice());
    let columns = nests
        .map(|nest| Ok(flatten(nest)?.to_tuple()))
        .collect::<PyResult<Vec<_>>>()?;
    let count = columns[0].len();
    if columns.iter().any(|column| column.len() != count) {
        return Err(changed());
    }
    let (mut rows, mut pace) = (0..count, Pace::default());
    let mapped = refill(first, || {
        let row = rows.next().ok_or_else(changed)?;
        pace.advance(py, 1)?;
        let leaves = columns.iter().map(|column| &column.as_slice()[row]);
        Ok(function.call1(PyTuple::new(py, leaves)?)?)
    })?;
    if rows.is_empty() {
        Ok(mapped)
    } else {
        Err(changed())
    }
}
