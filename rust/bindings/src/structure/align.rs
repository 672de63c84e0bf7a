//! Pairs the children of two containers, and says where they do not line up.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{IntoPyObjectExt, intern};

use super::Object;
use super::describe::{describe, describe_name, nothing};
use super::fault::repr;
use super::inspect::{Inspector, Leaf};
use super::kind::{Kind, claimed_class};
use super::layout::same_name;
use super::node::Node;

/// Whether two containers of one kind are of matching classes, by the rules of TFF and dm-tree.
pub fn is_same_class(kind: Kind, a: &Object<'_>, b: &Object<'_>) -> PyResult<bool> {
    if matches!(kind, Kind::Leaf | Kind::Struct | Kind::Mapping | Kind::List) {
        return Ok(true);
    }
    let (a, b, fields) = (
        claimed_class(a)?,
        claimed_class(b)?,
        intern!(a.py(), "_fields"),
    );
    Ok(a.is(&b)
        || kind == Kind::NamedTuple
            && a.name()?.as_any().eq(b.name()?)?
            && a.getattr(fields)?.eq(b.getattr(fields)?)?)
}

pub trait Align<'py> {
    /// `b` stands where `a` has its child at `index`.
    fn pair(&mut self, a: &Node<'py>, index: usize, b: &Object<'py>);

    /// Notes a mismatch at the containers, or at their child `step`.
    fn report(
        &mut self,
        kind: &str,
        step: Option<&Object<'py>>,
        sides: impl FnOnce() -> PyResult<(String, String)>,
    ) -> PyResult<()>;

    /// Absent when leaves are not compared.
    fn inspector(&mut self) -> Option<&mut Inspector<'py>>;

    /// Called for each child that only the second container has.
    fn surplus(&mut self, _key: &Object<'py>, _value: &Object<'py>) -> PyResult<()> {
        Ok(())
    }

    /// Reports a child that only one side has, with its dtype and shape if those count.
    fn report_lone(&mut self, kind: &str, key: &Object<'py>, value: &Object<'py>) -> PyResult<()> {
        let mut array = None;
        if let Some(inspector) = self.inspector()
            && let (value, Kind::Leaf) = inspector.view(value)?
            && let leaf @ Leaf::Array(_) = inspector.inspect(&value)?
        {
            array = Some(leaf.describe(&value));
        }
        self.report(kind, Some(key), || {
            let words = array.map_or_else(|| describe(value), Ok)?;
            Ok(if kind == "missing" {
                (words, nothing())
            } else {
                (nothing(), words)
            })
        })
    }

    fn align(&mut self, a: &Node<'py>, b: &Node<'py>) -> PyResult<()> {
        let aligned = a.keys.len() == b.keys.len()
            && a.keys.iter().zip(&b.keys).all(|(a, b)| same_name(a, b));
        if !aligned && a.is_keyed() && b.is_keyed() {
            self.match_by_key(a, b, a.kind != Kind::Mapping)
        } else {
            self.match_by_position(a, b, aligned)
        }
    }

    fn report_lengths(&mut self, a: usize, b: usize) -> PyResult<()> {
        let length = |count| format!("length {count}");
        self.report("length", None, || Ok((length(a), length(b))))
    }

    fn match_by_position(&mut self, a: &Node<'py>, b: &Node<'py>, aligned: bool) -> PyResult<()> {
        let py = a.source.py();
        if a.values.len() != b.values.len() {
            self.report_lengths(a.values.len(), b.values.len())?;
        }
        let none = py.None().into_bound(py);
        for index in 0..a.values.len().min(b.values.len()) {
            let names = [a, b].map(|node| node.keys.get(index).unwrap_or(&none));
            if aligned || same_name(names[0], names[1]) {
                self.pair(a, index, &b.values[index]);
            } else {
                let sides = || Ok((describe_name(names[0])?, describe_name(names[1])?));
                self.report("name", Some(&index.into_bound_py_any(py)?), sides)?;
            }
        }
        Ok(())
    }

    fn match_by_key(&mut self, a: &Node<'py>, b: &Node<'py>, order_counts: bool) -> PyResult<()> {
        let positions = PyDict::new(a.source.py());
        for (index, key) in b.keys.iter().enumerate() {
            positions.set_item(key, index)?;
        }
        let (mut unmatched, mut common) = (vec![true; b.keys.len()], Vec::new());
        for (index, (key, value)) in a.keys.iter().zip(&a.values).enumerate() {
            let other = positions
                .get_item(key)?
                .map(|other| other.extract())
                .transpose()?;
            match other.filter(|&other: &usize| unmatched.get(other) == Some(&true)) {
                Some(other) => {
                    unmatched[other] = false;
                    common.push(other);
                    self.pair(a, index, &b.values[other]);
                }
                None => self.report_lone("missing", key, value)?,
            }
        }
        for index in (0..b.keys.len()).filter(|&index| unmatched[index]) {
            self.report_lone("extra", &b.keys[index], &b.values[index])?;
            self.surplus(&b.keys[index], &b.values[index])?;
        }
        if order_counts && let Some(swap) = common.windows(2).find(|two| two[0] > two[1]) {
            self.report("order", None, || {
                let (first, second) = (repr(&b.keys[swap[0]])?, repr(&b.keys[swap[1]])?);
                Ok((
                    format!("{first} before {second}"),
                    format!("{second} before {first}"),
                ))
            })?;
        }
        Ok(())
    }

    /// What a library's node holds besides its children, such as their names, must be equal.
    fn match_static(&mut self, a: &Object<'py>, b: &Object<'py>) -> PyResult<()> {
        if a.is(b) || a.eq(b)? {
            return Ok(());
        }
        self.report("static", None, || Ok((repr(a)?, repr(b)?)))
    }
}
