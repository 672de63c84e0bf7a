//! Counting clients' words, and filling and peeling their tables. Arrays must be contiguous.

use fedcore_kernels::iblt::{self, Error, Layout};
use fedcore_kernels::words::{self, Limits};
use numpy::{PyArray1, PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::bulk::run_bulk;

type Numbers<'py> = Bound<'py, PyArray1<i64>>;
type Words<'py> = Vec<Bound<'py, PyBytes>>;
/// The fields of a `Layout`, in order.
type Dimensions = (usize, usize, u32, usize, i64);

fn layout((repetitions, cells, max_bytes, values, seed): Dimensions) -> Layout {
    Layout {
        repetitions,
        cells,
        max_bytes,
        values,
        seed,
    }
}

fn refusal(error: Error) -> PyErr {
    PyValueError::new_err(match error {
        Error::Shape => "An array's length does not fit the table or the clients.",
        Error::LongKey => "A key is longer than the table allows.",
        Error::Overflow => {
            return PyOverflowError::new_err(
                "value: the total in a cell of the table does not fit in int64. Use smaller values.",
            );
        }
    })
}

/// Each client's distinct words in turn, their counts, and where each client's end.
#[pyfunction]
fn tally_words<'py>(
    words: Vec<PyBackedBytes>,
    ends: PyReadonlyArray1<'py, i64>,
    max_bytes: usize,
    first: usize,
    top: usize,
) -> PyResult<(Words<'py>, Numbers<'py>, Numbers<'py>)> {
    let py = ends.py();
    let clients = words::split(&words, ends.as_slice()?).ok_or_else(|| refusal(Error::Shape))?;
    let limits = Limits {
        max_bytes,
        first,
        top,
    };
    let found = run_bulk(py, size_of_val(&words[..]), || {
        words::tally(&clients, limits)
    });
    let each = found.words.iter();
    Ok((
        each.clone()
            .map(|(word, _)| PyBytes::new(py, word))
            .collect(),
        PyArray1::from_iter(py, each.map(|&(_, count)| count)),
        PyArray1::from_vec(py, found.ends),
    ))
}

/// The numbers in a cell of the sketch, for keys of up to `max_bytes`.
#[pyfunction]
fn iblt_cell_width(max_bytes: u32) -> usize {
    iblt::cell_width(max_bytes)
}

/// Fills `sketches` and `sums` with a table for each client, whose `keys` stop at its end.
#[pyfunction]
fn iblt_encode(
    dimensions: Dimensions,
    keys: Vec<PyBackedBytes>,
    values: PyReadonlyArray1<i64>,
    ends: PyReadonlyArray1<i64>,
    mut sketches: PyReadwriteArray1<i64>,
    mut sums: PyReadwriteArray1<i64>,
) -> PyResult<()> {
    let clients = words::split(&keys, ends.as_slice()?).ok_or_else(|| refusal(Error::Shape))?;
    let values = values.as_slice()?;
    let (sketches, sums) = (sketches.as_slice_mut()?, sums.as_slice_mut()?);
    let bytes = size_of_val(sketches) + size_of_val(&keys[..]);
    run_bulk(ends.py(), bytes, || {
        layout(dimensions).encode(&clients, values, sketches, sums)
    })
    .map_err(refusal)
}

/// Empties a table as far as it can: its keys, their counts and values, and the insertions left.
#[pyfunction]
fn iblt_peel<'py>(
    dimensions: Dimensions,
    mut sketch: PyReadwriteArray1<'py, i64>,
    mut sums: PyReadwriteArray1<'py, i64>,
) -> PyResult<(Words<'py>, Numbers<'py>, Numbers<'py>, u64)> {
    let py = sketch.py();
    let (sketch, sums) = (sketch.as_slice_mut()?, sums.as_slice_mut()?);
    let found = py
        .detach(|| layout(dimensions).peel(sketch, sums))
        .map_err(refusal)?;
    Ok((
        found.keys.iter().map(|key| PyBytes::new(py, key)).collect(),
        PyArray1::from_vec(py, found.counts),
        PyArray1::from_vec(py, found.values),
        found.left,
    ))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("IBLT_MODULUS", iblt::PRIME)?;
    module.add_function(wrap_pyfunction!(tally_words, module)?)?;
    module.add_function(wrap_pyfunction!(iblt_cell_width, module)?)?;
    module.add_function(wrap_pyfunction!(iblt_encode, module)?)?;
    module.add_function(wrap_pyfunction!(iblt_peel, module)?)
}
