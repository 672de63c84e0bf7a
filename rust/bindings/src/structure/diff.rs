//! Compares the structure of two nests.

use std::rc::Rc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};

use super::Object;
use super::class::Struct;
use super::describe::{describe, describe_both, describe_name, nothing};
use super::fault::{Outcome, repr};
use super::kind::{Kind, claimed_class, kind_of};
use super::layout::same_name;
use super::lockstep;
use super::node::Node;
use super::pairs::{Judge, Pair, Step, Verdict, Walk};

/// A path, the kind of mismatch there, and what each side holds, as text.
type Record<'py> = (Bound<'py, PyTuple>, Object<'py>, Object<'py>, Object<'py>);

/// Returns whether two Structs have the same names and containers at every depth.
///
/// Leaves are not compared. Raises `TypeError` if either argument is no Struct.
#[pyfunction]
pub fn is_same_structure<'py>(a: &Object<'py>, b: &Object<'py>) -> PyResult<bool> {
    let (left, right) = (
        &Struct::argument("a", a)?.layout,
        &Struct::argument("b", b)?.layout,
    );
    if left.sealed || right.sealed {
        return Ok(Rc::ptr_eq(left, right));
    }
    Walk::run(
        &mut Comparison {
            records: None,
            found: 0,
            limit: 1,
            compare_leaves: None,
        },
        a,
        b,
    )
}

/// The records behind `diff`. `compare_leaves(a, b)` gives a `(kind, a, b)` for each mismatch.
#[pyfunction]
pub fn find_differences<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    limit: usize,
    compare_leaves: Option<Object<'py>>,
) -> PyResult<Vec<Record<'py>>> {
    let mut comparison = Comparison {
        records: Some(Vec::new()),
        found: 0,
        limit,
        compare_leaves,
    };
    Walk::run(&mut comparison, a, b)?;
    Ok(comparison.records.unwrap_or_default())
}

struct Comparison<'py> {
    /// Absent when only a yes or no is wanted.
    records: Option<Vec<Record<'py>>>,
    found: usize,
    limit: usize,
    compare_leaves: Option<Object<'py>>,
}

impl<'py> Judge<'py> for Comparison<'py> {
    #[inline]
    fn visit(&mut self, walk: &mut Walk<'py>, pair: &Pair<'py>) -> Outcome<Verdict> {
        if let Some(width) = lockstep::open(pair, self.compare_leaves.is_some(), &mut walk.pending)?
        {
            walk.reader.pace.advance(pair.a.py(), width)?;
            return Ok(Verdict::Opened);
        }
        let verdict = Visit {
            comparison: self,
            walk,
            pair,
        }
        .compare()?;
        Ok(if self.found >= self.limit {
            Verdict::Stop
        } else {
            verdict
        })
    }

    fn mismatches(&self) -> usize {
        self.found
    }
}

/// The comparison of one pair, of any kinds.
struct Visit<'a, 'py> {
    comparison: &'a mut Comparison<'py>,
    walk: &'a mut Walk<'py>,
    pair: &'a Pair<'py>,
}

impl<'py> Visit<'_, 'py> {
    #[inline(never)]
    fn compare(&mut self) -> Outcome<Verdict> {
        let Pair { a, b, .. } = self.pair;
        let kind = kind_of(a)?;
        if kind != kind_of(b)? || !is_same_class(kind, a, b)? {
            self.report("container", None, || describe_both(a, b))?;
            return Ok(Verdict::Settled);
        }
        if kind == Kind::Leaf {
            self.compare_leaves()?;
            return Ok(Verdict::Settled);
        }
        let (a, b) = (
            self.walk.reader.read(a, kind)?,
            self.walk.reader.read(b, kind)?,
        );
        let is_keyed = |node: &Node<'_>| {
            node.keys.len() == node.values.len() && !node.keys.iter().any(|key| key.is_none())
        };
        let aligned = a.keys.len() == b.keys.len()
            && a.keys.iter().zip(&b.keys).all(|(a, b)| same_name(a, b));
        if !aligned && (kind == Kind::Mapping || is_keyed(&a) && is_keyed(&b)) {
            self.match_by_key(&a, &b)?;
        } else {
            self.match_by_position(&a, &b, aligned)?;
        }
        Ok(Verdict::Opened)
    }

    fn match_by_position(&mut self, a: &Node<'py>, b: &Node<'py>, aligned: bool) -> PyResult<()> {
        let py = a.source.py();
        if a.values.len() != b.values.len() {
            let length = |node: &Node<'_>| format!("length {}", node.values.len());
            self.report("length", None, || Ok((length(a), length(b))))?;
        }
        let none = py.None().into_bound(py);
        for index in 0..a.values.len().min(b.values.len()) {
            let names = [a, b].map(|node| node.keys.get(index).unwrap_or(&none));
            if aligned || same_name(names[0], names[1]) {
                self.queue(a, index, &b.values[index]);
            } else {
                let sides = || Ok((describe_name(names[0])?, describe_name(names[1])?));
                self.report("name", Some(&index.into_bound_py_any(py)?), sides)?;
            }
        }
        Ok(())
    }

    fn match_by_key(&mut self, a: &Node<'py>, b: &Node<'py>) -> PyResult<()> {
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
                    self.queue(a, index, &b.values[other]);
                }
                None => self.report("missing", Some(key), || Ok((describe(value)?, nothing())))?,
            }
        }
        for index in (0..b.keys.len()).filter(|&index| unmatched[index]) {
            let sides = || Ok((nothing(), describe(&b.values[index])?));
            self.report("extra", Some(&b.keys[index]), sides)?;
        }
        if a.kind != Kind::Mapping
            && let Some(swap) = common.windows(2).find(|two| two[0] > two[1])
        {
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

    fn queue(&mut self, a: &Node<'py>, index: usize, b: &Object<'py>) {
        let value = &a.values[index];
        if lockstep::needs_visit(value, b, self.comparison.compare_leaves.is_some()) {
            let step = Step::Key(a.step(index));
            self.walk.pending.push(Pair {
                step,
                a: value.clone(),
                b: b.clone(),
            });
        }
    }

    fn compare_leaves(&mut self) -> PyResult<()> {
        let Pair { a, b, .. } = self.pair;
        let Some(compare) = &self.comparison.compare_leaves else {
            return Ok(());
        };
        if plainly_alike(a, b)? {
            return Ok(());
        }
        let mismatches: Vec<(String, String, String)> = compare.call1((a, b))?.extract()?;
        mismatches
            .into_iter()
            .try_for_each(|(kind, a, b)| self.report(&kind, None, || Ok((a, b))))
    }

    /// Notes a mismatch at this pair, or at its child `step`.
    fn report(
        &mut self,
        kind: &str,
        step: Option<&Object<'py>>,
        sides: impl FnOnce() -> PyResult<(String, String)>,
    ) -> PyResult<()> {
        self.comparison.found += 1;
        if let Some(records) = &mut self.comparison.records
            && records.len() < self.comparison.limit
        {
            let (py, mut path, (a, b)) = (self.pair.a.py(), self.walk.path(self.pair), sides()?);
            path.extend(step.cloned());
            self.walk.reader.pace.advance(py, path.len())?;
            let text = |text: &str| PyString::new(py, text).into_any();
            records.push((PyTuple::new(py, path)?, text(kind), text(&a), text(&b)));
        }
        Ok(())
    }
}

/// Whether two containers of one kind are of matching classes, by the rules of TFF and dm-tree.
fn is_same_class(kind: Kind, a: &Object<'_>, b: &Object<'_>) -> PyResult<bool> {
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

/// Settles the usual leaves without a call into Python: neither has a dtype, or both have one
/// dtype and one shape.
fn plainly_alike(a: &Object<'_>, b: &Object<'_>) -> PyResult<bool> {
    let (dtype, shape) = (intern!(a.py(), "dtype"), intern!(a.py(), "shape"));
    Ok(match (a.getattr_opt(dtype)?, b.getattr_opt(dtype)?) {
        (None, None) => true,
        (Some(left), Some(right)) if left.is(&right) => {
            let is_tuple = |shape: &Object<'_>| shape.is_exact_instance_of::<PyTuple>();
            match (a.getattr_opt(shape)?, b.getattr_opt(shape)?) {
                (Some(a), Some(b)) => is_tuple(&a) && is_tuple(&b) && a.eq(b)?,
                _ => false,
            }
        }
        _ => false,
    })
}
