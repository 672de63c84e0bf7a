//! Sums by key.

use std::ops::AddAssign;

use fedcore_kernels::by_key::add_rows;
use numpy::{Element, PyReadonlyArray1, PyReadwriteArray1};
use pyo3::prelude::*;

use crate::bulk::run_bulk;

#[derive(FromPyObject)]
enum Keys<'py> {
    Narrow(PyReadonlyArray1<'py, i32>),
    Wide(PyReadonlyArray1<'py, i64>),
}

#[derive(FromPyObject)]
enum Rows<'py> {
    Single(PyReadonlyArray1<'py, f32>),
    Double(PyReadonlyArray1<'py, f64>),
    Narrow(PyReadonlyArray1<'py, i32>),
    Wide(PyReadonlyArray1<'py, i64>),
}

/// Adds flat `rows` to flat float64 or int64 `totals`. Gives the position of a bad key, if any.
#[pyfunction]
fn add_by_key(
    keys: Keys,
    rows: Rows,
    width: usize,
    totals: &Bound<'_, PyAny>,
) -> PyResult<Option<usize>> {
    match rows {
        Rows::Single(rows) => add::<_, f64>(keys, rows, width, totals.extract()?),
        Rows::Double(rows) => add::<_, f64>(keys, rows, width, totals.extract()?),
        Rows::Narrow(rows) => add::<_, i64>(keys, rows, width, totals.extract()?),
        Rows::Wide(rows) => add::<_, i64>(keys, rows, width, totals.extract()?),
    }
}

fn add<Value: Element + Copy + Into<Total>, Total: Element + AddAssign>(
    keys: Keys,
    rows: PyReadonlyArray1<Value>,
    width: usize,
    mut totals: PyReadwriteArray1<Total>,
) -> PyResult<Option<usize>> {
    let (py, rows, totals) = (rows.py(), rows.as_slice()?, totals.as_slice_mut()?);
    let bytes = size_of_val(rows);
    let outcome = match keys {
        Keys::Narrow(keys) => {
            let keys = keys.as_slice()?;
            run_bulk(py, bytes, || add_rows(keys, rows, width, totals))
        }
        Keys::Wide(keys) => {
            let keys = keys.as_slice()?;
            run_bulk(py, bytes, || add_rows(keys, rows, width, totals))
        }
    };
    Ok(outcome.err())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(add_by_key, module)?)
}
