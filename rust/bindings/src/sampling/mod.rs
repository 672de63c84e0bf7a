//! Client sampling. `fedcore.program` chooses the key and checks the user's arguments.

use fedcore_kernels::sampling::Generator;
use numpy::{PyArray1, PyArrayMethods, PyReadonlyArray1};
use pyo3::exceptions::{PyIndexError, PyMemoryError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::bulk::{run_bulk, uninitialized};

/// Draws `k` indices below `population` from the stream of a 32-byte `key`.
#[pyfunction]
fn draw_indices<'py>(
    py: Python<'py>,
    key: [u8; 32],
    population: u64,
    k: usize,
    replace: bool,
) -> PyResult<Bound<'py, PyArray1<u64>>> {
    if population == 0 || (!replace && k as u64 > population) {
        let message = format!("Cannot draw {k} of {population} clients.");
        return Err(PyValueError::new_err(message));
    }
    let generator = generator(key)?;
    let indices = uninitialized(py, k)?;
    // SAFETY: nothing else refers to the new array, and the kernel only writes to it.
    let out = unsafe { indices.as_slice_mut() }?;
    let bytes = size_of_val(out);
    if replace {
        run_bulk(py, bytes, || generator.with_replacement(population, out));
    } else {
        run_bulk(py, bytes, || generator.without_replacement(population, out))
            .map_err(|error| PyMemoryError::new_err(error.to_string()))?;
    }
    Ok(indices)
}

/// Draws each index below `population` with the probability `rate`.
#[pyfunction]
fn draw_each(
    py: Python<'_>,
    key: [u8; 32],
    population: u64,
    rate: f64,
) -> PyResult<Bound<'_, PyArray1<u64>>> {
    if !(0.0..=1.0).contains(&rate) {
        let message = format!("rate: expected a number from 0 to 1, found {rate}.");
        return Err(PyValueError::new_err(message));
    }
    let generator = generator(key)?;
    let bytes = (population as f64 * rate * 8.0) as usize;
    let chosen = run_bulk(py, bytes, || {
        generator.each_with_probability(population, rate)
    })
    .map_err(|error| PyMemoryError::new_err(error.to_string()))?;
    Ok(PyArray1::from_vec(py, chosen))
}

/// Draws `k` indices below `population`, none of which is in a round less than `separation` away.
#[pyfunction]
fn draw_in_turn(
    py: Python<'_>,
    key: [u8; 32],
    population: u64,
    k: usize,
    separation: u64,
    round: u64,
) -> PyResult<Bound<'_, PyArray1<u64>>> {
    if separation == 0 || k as u64 > population / separation {
        let message = format!("Cannot draw {separation} cohorts of {k} from {population} clients.");
        return Err(PyValueError::new_err(message));
    }
    let generator = generator(key)?;
    let indices = uninitialized(py, k)?;
    // SAFETY: nothing else refers to the new array, and the kernel only writes to it.
    let out = unsafe { indices.as_slice_mut() }?;
    run_bulk(py, size_of_val(out), || {
        generator.in_turn(population, separation, round, out)
    });
    Ok(indices)
}

fn generator(key: [u8; 32]) -> PyResult<Generator> {
    Generator::new(key)
        .ok_or_else(|| PyValueError::new_err("key: expected some bits set, found all zeros."))
}

/// The items at `indices`, as a list.
#[pyfunction]
fn take_items<'py>(
    items: &Bound<'py, PyTuple>,
    indices: PyReadonlyArray1<u64>,
) -> PyResult<Bound<'py, PyList>> {
    let slots = items.as_slice();
    let indices = indices.as_slice()?;
    if let Some(index) = indices.iter().find(|&&index| index >= slots.len() as u64) {
        return Err(PyIndexError::new_err(format!("There is no item {index}.")));
    }
    PyList::new(
        items.py(),
        indices.iter().map(|&index| &slots[index as usize]),
    )
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(draw_indices, module)?)?;
    module.add_function(wrap_pyfunction!(draw_each, module)?)?;
    module.add_function(wrap_pyfunction!(draw_in_turn, module)?)?;
    module.add_function(wrap_pyfunction!(take_items, module)?)
}
