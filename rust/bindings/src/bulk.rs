//! What the sums and the sampler both need around a kernel.

use numpy::{Element, PyArray1};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// Work this small takes microseconds, and getting the GIL back from a busy thread milliseconds.
const SMALL_BYTES: usize = 32 << 10;

/// Runs `work` on `bytes` of data, with the GIL released unless that is very little.
pub fn run_bulk<R: Send>(py: Python<'_>, bytes: usize, work: impl FnOnce() -> R + Send) -> R {
    if bytes < SMALL_BYTES {
        work()
    } else {
        py.detach(work)
    }
}

/// `numpy.empty`, whose failure is a `MemoryError` where `PyArray1::new` would panic.
pub fn uninitialized<T: Element>(py: Python<'_>, len: usize) -> PyResult<Bound<'_, PyArray1<T>>> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let empty = EMPTY.import(py, "numpy", "empty")?;
    Ok(empty.call1((len, T::get_dtype(py)))?.cast_into()?)
}
