//! The close look at a part of a candidate, which may run Python code and says what is wrong.

use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBool;

use super::findings::{Findings, Spot};
use super::plan::{Container, Expected, Plan, Rule};
use super::quick::Quick;
use super::values::{Values, Wishes};
use super::{Place, Placed};
use crate::structure::Object;
use crate::structure::align::{Align, is_same_class};
use crate::structure::describe::{describe, describe_both};
use crate::structure::fault::{Outcome, class_name};
use crate::structure::inspect::{
    Array, Inspector, Leaf, describe_leaves, describe_opaque, inspection,
};
use crate::structure::kind::Kind;
use crate::structure::node::{Node, Reader};
use crate::structure::pieces::{Piece, out_of_reach};

/// A container with more children than this beyond the reference's is only measured, not read.
const MAX_SURPLUS: usize = 10_000;

/// How many places before its turn a tensor's storage is asked for. The tensor is asked for twice
/// as early.
const AHEAD: usize = 4;

/// Whether `found` has a shape that `expected` takes.
fn fits(expected: &Array, found: &Array) -> bool {
    let Some(wanted) = &expected.shape else {
        return true;
    };
    let takes = |(size, wanted): (_, &Option<i64>)| wanted.is_none() || size == wanted;
    (found.shape.as_ref())
        .is_some_and(|sizes| sizes.len() == wanted.len() && sizes.iter().zip(wanted).all(takes))
}

pub struct Check<'a, 'py> {
    plan: &'a Plan<'py>,
    any_float: bool,
    check_finite: bool,
    inspector: Inspector<'py>,
    reader: Reader<'py>,
    pub values: Values<'py>,
    pub findings: Findings<'py>,
    /// The positions of the candidates that are walked together.
    batch: std::ops::Range<usize>,
    /// What is being compared.
    place: Place,
    /// The parts of the batch that have not been looked at.
    parts: Vec<Placed<'py>>,
}

impl<'a, 'py> Check<'a, 'py> {
    pub fn new(
        plan: &'a Plan<'py>,
        inspector: Inspector<'py>,
        any_float: bool,
        wishes: Option<Wishes>,
    ) -> Self {
        Self {
            plan,
            any_float,
            check_finite: wishes.is_some(),
            inspector,
            reader: Reader::default(),
            values: Values::new(wishes.unwrap_or_default()),
            findings: Findings::default(),
            batch: 0..0,
            place: Place::default(),
            parts: Vec::new(),
        }
    }

    fn py(&self) -> Python<'py> {
        self.plan.entries[0].value.py()
    }

    pub fn add(&mut self, candidate: Object<'py>) -> PyResult<()> {
        let place = Place {
            entry: 0,
            candidate: self.batch.len() as u32,
        };
        self.batch.end += 1;
        self.parts.push((place, candidate));
        self.reader.pace.advance(self.py(), 1)
    }

    /// Checks all that was added, but for values that are left to `read_values`.
    pub fn finish_batch(&mut self, quick: &mut Quick<'a, 'py>) -> PyResult<()> {
        while !self.parts.is_empty() {
            let steps = quick.sift(&self.inspector, &self.parts);
            self.parts.clear();
            self.reader.pace.advance(self.py(), steps)?;
            for (next, (place, part)) in quick.doubtful.iter().enumerate() {
                for (ahead, storage) in [(2 * AHEAD, false), (AHEAD, true)] {
                    if let Some((_, later)) = quick.doubtful.get(next + ahead)
                        && let Some(exchange) = self.inspector.exchange(later)
                    {
                        // SAFETY: the exchange is that of the part's class.
                        unsafe { exchange.prefetch(later, storage) };
                    }
                }
                if !self.is_matching_tensor(*place, part) {
                    self.guarded(*place, |check| check.compare(part))?;
                } else if self.plan.marks[place.index()].is_read.get() {
                    quick.unread.push((*place, part.clone()));
                }
            }
            quick.doubtful.clear();
            for (place, array) in quick.unread.drain(..) {
                self.guarded(place, |check| Ok(check.queue_values(&array, None)?))?;
            }
        }
        self.batch.start = self.batch.end;
        Ok(())
    }

    /// The quick walk leaves tensors, since a library's failure to describe one runs Python code.
    #[inline(always)]
    fn is_matching_tensor(&self, place: Place, part: &Object<'py>) -> bool {
        let has_matched = self.plan.marks[place.index()].number.get().is_some();
        // SAFETY: the exchange is that of the part's class, and no Python code runs here.
        let tensor = || unsafe { self.inspector.exchange(part)?.describe(part) };
        has_matched
            && tensor().is_some_and(|tensor| {
                let shape = tensor.shape().iter().map(|&size| size as usize);
                self.plan.takes(place.index(), tensor.dtype_number(), shape)
            })
    }

    fn spot(&self, step: Option<&Object<'py>>) -> Spot<'py> {
        Spot {
            candidate: self.batch.start + self.place.candidate as usize,
            entry: self.place.index(),
            step: step.cloned(),
        }
    }

    /// Makes a finding of whatever a candidate raises. Ctrl-C comes through.
    fn guarded(
        &mut self,
        place: Place,
        work: impl FnOnce(&mut Self) -> Outcome<()>,
    ) -> PyResult<()> {
        self.place = place;
        let py = self.py();
        match work(self).map_err(PyErr::from) {
            Err(error) if error.is_instance_of::<PyException>(py) => {
                let words = inspection(py)?.call_method1(intern!(py, "error_text"), (error,))?;
                let expected = self.describe_expected()?;
                self.report("unreadable", None, || Ok((expected, words.extract()?)))
            }
            outcome => outcome,
        }
    }

    fn describe_expected(&self) -> PyResult<String> {
        let entry = &self.plan.entries[self.place.index()];
        match &entry.expected {
            Expected::Leaf(leaf) => Ok(leaf.describe(&entry.value)),
            Expected::Container(container) => match container.rule {
                Rule::Alike => describe(&entry.value),
                Rule::Loose => Ok("a container".into()),
                Rule::Foreign(_) => Ok(class_name(&entry.value)),
            },
        }
    }

    fn compare(&mut self, part: &Object<'py>) -> Outcome<()> {
        let entry = &self.plan.entries[self.place.index()];
        let (part, kind) = &self.inspector.view(part)?;
        let kind = *kind;
        match &entry.expected {
            Expected::Container(container) => self.compare_container(container, part, kind),
            Expected::Leaf(..) if kind != Kind::Leaf => Ok(self.report_container(part)?),
            Expected::Leaf(expected) => {
                let found = self.inspector.inspect(part)?;
                if let (Leaf::Array(expected), Leaf::Array(found)) = (expected, &found) {
                    return Ok(self.compare_arrays(expected, found, part)?);
                }
                let is_array = |leaf: &Leaf<'_>| matches!(leaf, Leaf::Array(_));
                if is_array(expected)
                    || is_array(&found)
                    || !part.get_type().is(entry.value.get_type())
                {
                    let sides = describe_leaves((&entry.value, expected), (part, &found));
                    self.report("leaf", None, || Ok(sides))?;
                } else if !matches!(found, Leaf::Plain) {
                    self.report("opaque", None, || Ok(describe_opaque(&class_name(part))))?;
                } else if self.check_finite {
                    self.queue_values(part, None)?;
                }
                Ok(())
            }
        }
    }

    fn compare_arrays(
        &mut self,
        expected: &Array,
        found: &Array,
        part: &Object<'py>,
    ) -> PyResult<()> {
        let names = (&expected.dtype.name, &found.dtype.name);
        let shape_fits = fits(expected, found);
        let are_floats = expected.dtype.is_float && found.dtype.is_float;
        let dtype_fits = names.0 == names.1 || self.any_float && are_floats;
        if !dtype_fits {
            self.report("dtype", None, || {
                Ok((names.0.to_string(), names.1.to_string()))
            })?;
        }
        if !shape_fits {
            self.report("shape", None, || {
                Ok((expected.shape_text(), found.shape_text()))
            })?;
        }
        if found.is_opaque {
            return self.report("opaque", None, || {
                Ok(describe_opaque("an array of objects"))
            });
        }
        let is_read = self.is_read(found);
        if dtype_fits
            && shape_fits
            && let Some(number) = self.inspector.number(part)
        {
            let mark = &self.plan.marks[self.place.index()];
            mark.number.set(Some(number));
            mark.is_read.set(is_read);
        }
        if is_read {
            self.queue_values(part, None)?;
        }
        Ok(())
    }

    fn is_read(&self, array: &Array) -> bool {
        self.check_finite && (array.dtype.is_inexact || self.values.wishes.hashes)
    }

    fn compare_container(
        &mut self,
        wanted: &Container<'py>,
        part: &Object<'py>,
        kind: Kind,
    ) -> Outcome<()> {
        let expected = &wanted.node;
        if kind == Kind::Leaf {
            let is_same_class = part.get_type().is(expected.source.get_type());
            match (&wanted.rule, self.inspector.inspect(part)?) {
                (Rule::Foreign(fixed), Leaf::Foreign(node, found)) if is_same_class => {
                    self.align(expected, &node)?;
                    self.match_static(fixed, &found)?;
                }
                (Rule::Loose, Leaf::Foreign(node, _)) => self.align_loosely(expected, &node)?,
                _ => self.report_container(part)?,
            }
            return Ok(());
        }
        let is_right_kind = match wanted.rule {
            Rule::Alike => kind == expected.kind && is_same_class(kind, &expected.source, part)?,
            Rule::Loose => true,
            Rule::Foreign(_) => false,
        };
        if !is_right_kind {
            return Ok(self.report_container(part)?);
        }
        let is_sized = !matches!(kind, Kind::Attrs | Kind::Dataclass | Kind::Registered);
        let length = if is_sized { part.len()? } else { 0 };
        if length > expected.values.len() + MAX_SURPLUS {
            return Ok(self.report_lengths(expected.values.len(), length)?);
        }
        let node = self.reader.read(part, kind)?;
        match wanted.rule {
            Rule::Loose => self.align_loosely(expected, &node)?,
            _ => self.align(expected, &node)?,
        }
        Ok(())
    }

    /// As a computation takes an argument: by name in any order, or by position if it has no names.
    fn align_loosely(&mut self, expected: &Node<'py>, found: &Node<'py>) -> PyResult<()> {
        if expected.is_keyed() && found.is_keyed() {
            self.match_by_key(expected, found, false)
        } else {
            self.match_by_position(expected, found, found.keys.is_empty())
        }
    }

    fn report_container(&mut self, part: &Object<'py>) -> PyResult<()> {
        let entry = &self.plan.entries[self.place.index()];
        let sides = match &entry.expected {
            Expected::Container(wanted) if matches!(wanted.rule, Rule::Alike) => {
                describe_both(&entry.value, part)?
            }
            _ => (self.describe_expected()?, describe(part)?),
        };
        self.report("container", None, || Ok(sides))
    }

    fn queue_values(&mut self, part: &Object<'py>, step: Option<&Object<'py>>) -> PyResult<()> {
        let py = self.py();
        let whole = match self.inspector.as_ndarray(part) {
            Some(array) => Piece::of_floats(array),
            None => (self.inspector.exchange(part)).map(|of| Piece::Tensor(part.clone(), of)),
        };
        if whole.is_some_and(|whole| self.values.add(self.spot(step), whole, 0).is_some()) {
            return self.read_values_if_full();
        }
        let Wishes { norms, hashes, .. } = self.values.wishes;
        let pieces = inspection(py)?.call_method1(intern!(py, "numbers"), (part, norms, hashes))?;
        let mut start = 0;
        for piece in pieces.try_iter()? {
            let (piece, spot) = (piece?, self.spot(step));
            if let Ok(is_nan) = piece.cast::<PyBool>() {
                return self.findings.add_non_finite(&spot, is_nan.is_true());
            }
            let added = self.values.add(spot, Piece::from_python(&piece)?, start);
            start += added.ok_or_else(out_of_reach)?;
            self.read_values_if_full()?;
        }
        Ok(())
    }

    fn read_values_if_full(&mut self) -> PyResult<()> {
        if self.values.is_full() {
            self.read_values()?;
        }
        Ok(())
    }

    pub fn read_values(&mut self) -> PyResult<()> {
        self.values.read(self.py(), &mut self.findings)
    }
}

impl<'py> Align<'py> for Check<'_, 'py> {
    fn pair(&mut self, _: &Node<'py>, index: usize, b: &Object<'py>) {
        if let Expected::Container(container) = &self.plan.entries[self.place.index()].expected {
            self.parts
                .push((self.place.at(container.first + index), b.clone()));
        }
    }

    fn report(
        &mut self,
        kind: &str,
        step: Option<&Object<'py>>,
        sides: impl FnOnce() -> PyResult<(String, String)>,
    ) -> PyResult<()> {
        self.findings.add(&self.spot(step), kind, sides()?)
    }

    fn inspector(&mut self) -> Option<&mut Inspector<'py>> {
        Some(&mut self.inspector)
    }

    /// A wrong name must not hide a NaN.
    fn surplus(&mut self, key: &Object<'py>, value: &Object<'py>) -> PyResult<()> {
        if self.check_finite
            && let (value, Kind::Leaf) = self.inspector.view(value)?
            && let Leaf::Array(array) = self.inspector.inspect(&value)?
            && self.is_read(&array)
        {
            // The key is a finding already, and its siblings are still to be compared.
            match self.queue_values(&value, Some(key)) {
                Err(error) if error.is_instance_of::<PyException>(self.py()) => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }
}
