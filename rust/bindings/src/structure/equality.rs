//! `==` on Structs: what Python's recursive comparison would say, without the recursion.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple, PyType};

use super::Object;
use super::class::Struct;
use super::fault::Outcome;
use super::kind::{inherits, is_known_leaf, ordered_dict};
use super::pairs::{Judge, Pair, Step, Verdict, Walk};

pub fn equal<'py>(a: &Bound<'py, Struct>, b: &Bound<'py, Struct>) -> PyResult<bool> {
    Ok(a.is(b) || Walk::run(&mut Equality { at_root: true }, a, b)?)
}

struct Equality {
    /// The roots are compared as Structs even if a subclass's `__eq__` is what brought us here.
    at_root: bool,
}

impl<'py> Judge<'py> for Equality {
    fn visit(&mut self, walk: &mut Walk<'py>, pair: &Pair<'py>) -> Outcome<Verdict> {
        let (py, Pair { a, b, .. }) = (pair.a.py(), pair);
        let compares_as =
            |value, class: &Bound<'_, PyType>| inherits(value, class, ffi::Py_tp_richcompare);
        let both = |class: Bound<'_, PyType>| compares_as(a, &class) && compares_as(b, &class);
        let mut children = Children {
            first: walk.pending.len(),
            walk,
        };

        let equal_so_far = if std::mem::take(&mut self.at_root) || both(py.get_type::<Struct>()) {
            let (a, b) = (Struct::contents_of(a)?, Struct::contents_of(b)?);
            let mut names = a.layout.names(py);
            let step = |index| match names.next() {
                Some(name) if !name.is_none() => Step::Key(name.clone()),
                _ => Step::Position(index),
            };
            a.layout.has_same_names(py, &b.layout)
                && children.add_all(a.values(py), b.values(py), step)?
        } else if both(py.get_type::<PyTuple>()) {
            let [a, b] = [a, b].map(|tuple| tuple.cast::<PyTuple>().map_err(PyErr::from));
            children.add_all(a?.as_slice().iter(), b?.as_slice().iter(), Step::Position)?
        } else if both(py.get_type::<PyList>()) {
            let [a, b] = [a, b].map(|list| list.cast::<PyList>().map_err(PyErr::from));
            let (a, b): (Vec<_>, Vec<_>) = (a?.iter().collect(), b?.iter().collect());
            children.add_all(a.iter(), b.iter(), Step::Position)?
        } else {
            let (plain, ordered) = (py.get_type::<PyDict>(), ordered_dict(py)?);
            let is_ordered = |value: &Object<'_>| value.get_type().is(ordered);
            if ![a, b]
                .into_iter()
                .all(|value| is_ordered(value) || compares_as(value, &plain))
            {
                return Ok(if a.eq(b)? {
                    Verdict::Settled
                } else {
                    Verdict::Stop
                });
            }
            let keys = |value| py.get_type::<PyList>().call1((value,));
            (!is_ordered(a) || !is_ordered(b) || keys(a)?.eq(keys(b)?)?)
                && children.add_entries(a, b)?
        };
        Ok(if equal_so_far {
            Verdict::Opened
        } else {
            Verdict::Stop
        })
    }
}

/// The children of one pair. Each method returns false once it knows that the pair is unequal.
struct Children<'a, 'py> {
    walk: &'a mut Walk<'py>,
    first: usize,
}

impl<'py> Children<'_, 'py> {
    fn add(&mut self, step: Step<'py>, a: &Object<'py>, b: &Object<'py>) -> PyResult<bool> {
        self.walk.reader.pace.advance(a.py(), 1)?;
        if a.is(b) {
            return Ok(true);
        }
        // Leaves wait behind any queued container, so that they are compared in Python's order.
        if self.walk.pending.len() == self.first && is_known_leaf(a) {
            return a.eq(b);
        }
        self.walk.pending.push(Pair {
            step,
            a: a.clone(),
            b: b.clone(),
        });
        Ok(true)
    }

    fn add_all<'v>(
        &mut self,
        a: impl ExactSizeIterator<Item = &'v Object<'py>>,
        b: impl ExactSizeIterator<Item = &'v Object<'py>>,
        mut step: impl FnMut(usize) -> Step<'py>,
    ) -> PyResult<bool>
    where
        'py: 'v,
    {
        if a.len() != b.len() {
            return Ok(false);
        }
        for (index, (a, b)) in a.zip(b).enumerate() {
            if !self.add(step(index), a, b)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn add_entries(&mut self, a: &Object<'py>, b: &Object<'py>) -> PyResult<bool> {
        let (a, b) = (a.cast::<PyDict>()?, b.cast::<PyDict>()?);
        if a.len() != b.len() {
            return Ok(false);
        }
        for (key, value) in a.iter().collect::<Vec<_>>() {
            let Some(other) = b.get_item(&key)? else {
                return Ok(false);
            };
            if !self.add(Step::Key(key), &value, &other)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
