//! TensorFlow's stateless random numbers, for many clients at once.

use fedcore_kernels::philox::{self, Philox};
use numpy::{PyReadonlyArray1, PyReadwriteArray1};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::bulk::run_bulk;

/// Gives each stream, which is a key and the two halves of a counter, an equal part of `out`.
#[pyfunction]
fn draw_keyed(
    distribution: &str,
    streams: PyReadonlyArray1<u64>,
    mut out: PyReadwriteArray1<u32>,
) -> PyResult<()> {
    let (py, streams, out) = (out.py(), streams.as_slice()?, out.as_slice_mut()?);
    let fill: fn(Philox, &mut [u32]) = match distribution {
        "words" => |stream, out| stream.fill(out, |block| block),
        "uniform" => |stream, out| stream.fill(out, philox::uniform),
        "normal" => |stream, out| stream.fill(out, philox::normal),
        _ => return Err(PyValueError::new_err("Unknown distribution.")),
    };
    let streams = streams.as_chunks().0;
    let each = out.len().checked_div(streams.len()).unwrap_or(0).max(1);
    run_bulk(py, size_of_val(out), || {
        for (&[key, low, high], out) in streams.iter().zip(out.chunks_mut(each)) {
            let counter = u128::from(high) << 64 | u128::from(low);
            fill(Philox::new(key, counter), out);
        }
    });
    Ok(())
}

/// Fills `out` with Poisson numbers from one such stream.
#[pyfunction]
fn draw_poisson(stream: [u64; 3], rate: f64, mut out: PyReadwriteArray1<i64>) -> PyResult<()> {
    if !(0.0..1e18).contains(&rate) {
        let message = format!("rate: expected a number from 0 up to 1e18, found {rate}.");
        return Err(PyValueError::new_err(message));
    }
    let (py, out, [key, low, high]) = (out.py(), out.as_slice_mut()?, stream);
    let counter = u128::from(high) << 64 | u128::from(low);
    run_bulk(py, size_of_val(out), || {
        philox::poisson(key, counter, rate, out)
    });
    Ok(())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(draw_poisson, module)?)?;
    module.add_function(wrap_pyfunction!(draw_keyed, module)?)
}
