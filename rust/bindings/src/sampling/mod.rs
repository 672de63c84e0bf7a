//! Client sampling. `fedcore.program` chooses the key and checks the user's arguments.

use fedcore_kernels::sampling::Generator;
use numpy::{PyArray1, PyArrayMethods};
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;

use crate::sums::uninitialized;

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
    let generator = Generator::new(key)
        .ok_or_else(|| PyValueError::new_err("Expected `key` not to be all zeros."))?;
    let indices = uninitialized(py, k)?;
    // SAFETY: nothing else refers to the new array, and the kernel only writes to it.
    let out = unsafe { indices.as_slice_mut() }?;
    if replace {
        py.detach(|| generator.with_replacement(population, out));
    } else {
        py.detach(|| generator.without_replacement(population, out))
            .map_err(|error| PyMemoryError::new_err(error.to_string()))?;
    }
    Ok(indices)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(draw_indices, module)?)
}
