//! `hash` of a Struct.
//!
//! CPython hashes nested tuples by unguarded recursion, so the tuples inside are walked here too.
//! Each gets the hash that Python would give it, and so agrees with whatever equals it.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Object;
use super::class::Struct;
use super::fault::Outcome;
use super::fold::{Action, Fold, fold};
use super::kind::{Kind, inherits};
use super::node::{Node, Reader};
use super::trail::reentrant;

/// No Python object has this hash.
pub const UNHASHED: isize = -1;

pub fn hash(this: &Bound<'_, Struct>) -> PyResult<isize> {
    match this.get().contents()?.hash.get() {
        UNHASHED => reentrant(|| fold(&mut Hashing, this, Kind::Struct)?.hash()),
        hash => Ok(hash),
    }
}

/// Stands in a tuple for a value whose hash is known.
#[pyclass(frozen, module = "fedcore._core")]
struct Hashed(isize);

#[pymethods]
impl Hashed {
    fn __hash__(&self) -> isize {
        self.0
    }
}

struct Hashing;

impl<'py> Fold<'py> for Hashing {
    const SHARES_RESULTS: bool = true;

    fn enter(&mut self, value: &Object<'py>, kind: Kind) -> Outcome<Action<'py>> {
        let py = value.py();
        let descends = match kind {
            Kind::Struct => {
                inherits(value, &py.get_type::<Struct>(), ffi::Py_tp_hash)
                    && Struct::contents_of(value)?.hash.get() == UNHASHED
            }
            Kind::Tuple | Kind::NamedTuple => [ffi::Py_tp_hash, ffi::Py_tp_iter]
                .into_iter()
                .all(|slot| inherits(value, &py.get_type::<PyTuple>(), slot)),
            _ => false,
        };
        Ok(if descends {
            Action::Descend
        } else {
            Action::Keep
        })
    }

    fn leave(
        &mut self,
        _: &mut Reader<'py>,
        node: &mut Node<'py>,
        _: bool,
    ) -> Outcome<Object<'py>> {
        let Node {
            source,
            kind,
            keys,
            values,
        } = node;
        let py = source.py();
        if *kind == Kind::Struct {
            values.push(PyTuple::new(py, &*keys)?.into_any());
        }
        let hash = PyTuple::new(py, &*values)?.hash()?;
        if *kind == Kind::Struct {
            Struct::contents_of(source)?.hash.set(hash);
        }
        Ok(Bound::new(py, Hashed(hash))?.into_any())
    }
}
