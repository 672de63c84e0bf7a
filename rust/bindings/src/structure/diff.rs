//! Compares the structure of two nests.

use std::rc::Rc;

use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use super::Object;
use super::align::{Align, is_same_class};
use super::class::Struct;
use super::describe::describe_both;
use super::fault::{Outcome, class_name};
use super::inspect::{Inspector, Leaf, describe_leaves, describe_opaque};
use super::kind::{Kind, kind_of};
use super::lockstep;
use super::node::Node;
use super::pairs::{Judge, Pair, Step, Verdict, Walk};

/// A path, the kind of mismatch there, and what each side holds, as text.
type Record<'py> = (Bound<'py, PyTuple>, Object<'py>, Object<'py>, Object<'py>);

/// Returns whether two Structs have the same names and containers at every depth.
///
/// Leaves are not compared. Raises `TypeError` if either argument is no Struct.
///
/// ```pycon
/// >>> a, b = (tff.structure.Struct([("w", value)]) for value in ([1, 2], [3, 4, 5]))
/// >>> tff.structure.is_same_structure(a, a), tff.structure.is_same_structure(a, b)
/// (True, False)
///
/// ```
#[pyfunction]
pub fn is_same_structure<'py>(a: &Object<'py>, b: &Object<'py>) -> PyResult<bool> {
    let (left, right) = (
        &Struct::argument("a", a)?.layout,
        &Struct::argument("b", b)?.layout,
    );
    if left.is_sealed() && right.is_sealed() {
        return Ok(Rc::ptr_eq(left, right));
    }
    Walk::run(
        &mut Comparison {
            records: None,
            found: 0,
            limit: 1,
            inspector: None,
        },
        a,
        b,
    )
}

/// The records behind `diff`.
#[pyfunction]
pub fn find_differences<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    limit: usize,
    check_leaves: bool,
) -> PyResult<Vec<Record<'py>>> {
    let mut comparison = Comparison {
        records: Some(Vec::new()),
        found: 0,
        limit,
        inspector: check_leaves.then(Inspector::default),
    };
    Walk::run(&mut comparison, a, b)?;
    Ok(comparison.records.unwrap_or_default())
}

struct Comparison<'py> {
    /// Absent when only a yes or no is wanted.
    records: Option<Vec<Record<'py>>>,
    found: usize,
    limit: usize,
    /// Absent when leaves are not compared.
    inspector: Option<Inspector<'py>>,
}

impl<'py> Judge<'py> for Comparison<'py> {
    #[inline]
    fn visit(&mut self, walk: &mut Walk<'py>, pair: &Pair<'py>) -> Outcome<Verdict> {
        if let Some(width) = lockstep::open(pair, self.inspector.is_some(), &mut walk.pending)? {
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
        let mut view = |value: &Object<'py>| match &mut self.comparison.inspector {
            Some(inspector) => inspector.view(value),
            None => Ok((value.clone(), kind_of(value)?)),
        };
        let ((a, kind), (b, other_kind)) = (view(&self.pair.a)?, view(&self.pair.b)?);
        let (a, b) = (&a, &b);
        if kind != other_kind || !is_same_class(kind, a, b)? {
            self.report("container", None, || describe_both(a, b))?;
            return Ok(Verdict::Settled);
        }
        if kind == Kind::Leaf {
            return Ok(self.compare_leaves(a, b)?);
        }
        let (a, b) = (
            self.walk.reader.read(a, kind)?,
            self.walk.reader.read(b, kind)?,
        );
        self.align(&a, &b)?;
        Ok(Verdict::Opened)
    }

    fn compare_leaves(&mut self, a: &Object<'py>, b: &Object<'py>) -> PyResult<Verdict> {
        let Some(inspector) = &mut self.comparison.inspector else {
            return Ok(Verdict::Settled);
        };
        let is_same_class = a.get_type().is(b.get_type());
        match (inspector.inspect(a)?, inspector.inspect(b)?) {
            (Leaf::Array(a), Leaf::Array(b)) => {
                let names = (&a.dtype.name, &b.dtype.name);
                if names.0 != names.1 {
                    self.report("dtype", None, || {
                        Ok((names.0.to_string(), names.1.to_string()))
                    })?;
                }
                if a.shape != b.shape {
                    self.report("shape", None, || Ok((a.shape_text(), b.shape_text())))?;
                }
                if a.is_opaque || b.is_opaque {
                    self.report("opaque", None, || {
                        Ok(describe_opaque("an array of objects"))
                    })?;
                }
            }
            (Leaf::Foreign(a, left), Leaf::Foreign(b, right)) if is_same_class => {
                self.align(&a, &b)?;
                self.match_static(&left, &right)?;
                return Ok(Verdict::Opened);
            }
            (Leaf::Plain, Leaf::Plain) if is_same_class => {}
            (Leaf::Plain | Leaf::Opaque, Leaf::Plain | Leaf::Opaque) if is_same_class => {
                self.report("opaque", None, || Ok(describe_opaque(&class_name(a))))?;
            }
            (Leaf::Foreign(..), _) | (_, Leaf::Foreign(..)) => {
                self.report("container", None, || describe_both(a, b))?;
            }
            (left, right) => self.report("leaf", None, || {
                Ok(describe_leaves((a, &left), (b, &right)))
            })?,
        }
        Ok(Verdict::Settled)
    }
}

impl<'py> Align<'py> for Visit<'_, 'py> {
    fn pair(&mut self, a: &Node<'py>, index: usize, b: &Object<'py>) {
        let value = &a.values[index];
        if lockstep::needs_visit(value, b, self.comparison.inspector.is_some()) {
            let step = Step::Key(a.step(index));
            self.walk.pending.push(Pair {
                step,
                a: value.clone(),
                b: b.clone(),
            });
        }
    }

    fn inspector(&mut self) -> Option<&mut Inspector<'py>> {
        self.comparison.inspector.as_mut()
    }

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
