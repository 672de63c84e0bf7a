//! Checks many nests against one reference.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Object;
use super::inspect::{Inspector, Leaf};
use super::kind::ordered_dict;
use check::Check;
use findings::Group;
use plan::{Expected, Plan};
use quick::Quick;
use values::Wishes;

mod check;
mod findings;
mod plan;
mod quick;
mod values;

/// Candidates with about so many objects in all are walked together. They fit in the CPU's cache.
const BATCH_ENTRIES: usize = 1500;

/// An entry of the plan, in one candidate of a batch.
#[derive(Clone, Copy, Default)]
struct Place {
    entry: u32,
    candidate: u32,
}

impl Place {
    fn index(self) -> usize {
        self.entry as usize
    }

    fn at(self, entry: usize) -> Self {
        let entry = entry as u32;
        Self { entry, ..self }
    }
}

/// A part of a candidate.
type Placed<'py> = (Place, Object<'py>);

/// Becomes a dict. `totals` has each candidate's sum of squares and hash, if those are wished for.
#[derive(IntoPyObject)]
pub struct Walked<'py> {
    total: usize,
    has_arrays: bool,
    groups: Vec<Group<'py>>,
    totals: Vec<(f64, u64)>,
}

/// Without `wishes`, no values are read.
///
/// Unless the candidates `are_held`, each is done with before the next is asked for, which may
/// reuse its memory.
#[pyfunction]
pub fn validate<'py>(
    reference: &Object<'py>,
    candidates: &Object<'py>,
    are_held: bool,
    any_float: bool,
    wishes: Option<Wishes>,
) -> PyResult<Walked<'py>> {
    let (py, mut inspector) = (reference.py(), Inspector::default());
    let plan = Plan::read(reference, &mut inspector)?;
    let mut quick = Quick::new(&plan, ordered_dict(py)?.clone(), wishes.is_some());
    let mut check = Check::new(&plan, inspector, any_float, wishes);
    let batch = BATCH_ENTRIES.div_ceil(plan.entries.len());
    let mut total = 0;
    for candidate in candidates.try_iter()? {
        check.add(candidate?)?;
        total += 1;
        if !are_held {
            check.finish_batch(&mut quick)?;
            check.read_values()?;
        } else if total % batch == 0 {
            check.finish_batch(&mut quick)?;
        }
    }
    check.finish_batch(&mut quick)?;
    check.read_values()?;
    check.values.finish_leaf(&mut check.findings)?;
    let is_array =
        |entry: &plan::Entry<'_>| matches!(entry.expected, Expected::Leaf(Leaf::Array(_)));
    Ok(Walked {
        total,
        has_arrays: plan.entries.iter().any(is_array),
        groups: check.findings.finish(py, &plan)?,
        totals: check
            .values
            .totals
            .iter()
            .map(|total| (total.squares, total.hash))
            .collect(),
    })
}

/// Each leaf with its path, seeing into all that `validate` sees into.
#[pyfunction]
pub fn find_leaves<'py>(nest: &Object<'py>) -> PyResult<Vec<(Bound<'py, PyTuple>, Object<'py>)>> {
    let plan = Plan::read(nest, &mut Inspector::default())?;
    let entries = plan.entries.iter().enumerate();
    entries
        .filter(|(_, entry)| matches!(entry.expected, Expected::Leaf(_)))
        .map(|(index, entry)| {
            Ok((
                PyTuple::new(nest.py(), plan.path(index))?,
                entry.value.clone(),
            ))
        })
        .collect()
}
