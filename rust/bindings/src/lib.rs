//! The extension module `fedcore._core`.

use pyo3::prelude::*;

mod bulk;
mod by_key;
mod iblt;
mod philox;
mod rows;
mod sampling;
mod structure;
mod sums;

// The walkers hold borrowed references, which only the GIL keeps valid.
#[pymodule(gil_used = true)]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("DEBUG_BUILD", cfg!(debug_assertions))?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    structure::register(module)?;
    sums::register(module)?;
    by_key::register(module)?;
    rows::register(module)?;
    philox::register(module)?;
    iblt::register(module)?;
    sampling::register(module)
}
