//! The distinct differences, each with the candidates that have it.

use std::cmp::Reverse;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::plan::Plan;
use crate::structure::Object;
use crate::structure::fault::repr;

/// A path, a kind, what the reference and the candidates have there, and the candidates' positions.
pub type Group<'py> = (
    Bound<'py, PyTuple>,
    String,
    String,
    String,
    Bound<'py, PyTuple>,
);

#[derive(PartialEq, Eq, Hash)]
struct Key {
    entry: usize,
    /// The `repr` of a further step, since a candidate's own keys cannot be trusted to compare.
    step: Option<String>,
    kind: String,
    sides: (String, String),
}

struct Holders<'py> {
    step: Option<Object<'py>>,
    /// How many differences were known before this one.
    rank: usize,
    numbers: Vec<usize>,
}

/// A place in a candidate: an entry of the plan, or a child that only the candidate has there.
#[derive(Clone)]
pub struct Spot<'py> {
    pub candidate: usize,
    pub entry: usize,
    pub step: Option<Object<'py>>,
}

#[derive(Default)]
pub struct Findings<'py> {
    groups: std::collections::HashMap<Key, Holders<'py>>,
}

impl<'py> Findings<'py> {
    pub fn add(&mut self, spot: &Spot<'py>, kind: &str, sides: (String, String)) -> PyResult<()> {
        let key = Key {
            entry: spot.entry,
            step: spot.step.as_ref().map(repr).transpose()?,
            kind: kind.into(),
            sides,
        };
        let rank = self.groups.len();
        let holders = self.groups.entry(key).or_insert_with(|| Holders {
            step: spot.step.clone(),
            rank,
            numbers: Vec::new(),
        });
        if holders.numbers.last() != Some(&spot.candidate) {
            holders.numbers.push(spot.candidate);
        }
        Ok(())
    }

    pub fn add_non_finite(&mut self, spot: &Spot<'py>, has_nan: bool) -> PyResult<()> {
        let found = if has_nan { "NaN" } else { "infinity" };
        self.add(spot, "non_finite", ("finite values".into(), found.into()))
    }

    /// The groups, commonest first.
    pub fn finish(self, py: Python<'py>, plan: &Plan<'py>) -> PyResult<Vec<Group<'py>>> {
        let mut groups: Vec<_> = self.groups.into_iter().collect();
        for (_, holders) in &mut groups {
            // Values are read in batches, and so later than the rest.
            holders.numbers.sort_unstable();
            holders.numbers.dedup();
        }
        groups.sort_unstable_by_key(|(key, Holders { numbers, rank, .. })| {
            (Reverse(numbers.len()), numbers[0], key.entry, *rank)
        });
        let records = groups.into_iter().map(|(key, holders)| {
            let mut path = plan.path(key.entry);
            path.extend(holders.step);
            let (path, (a, b)) = (PyTuple::new(py, path)?, key.sides);
            Ok((path, key.kind, a, b, PyTuple::new(py, holders.numbers)?))
        });
        records.collect()
    }
}
