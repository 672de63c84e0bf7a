//! Exact integer sums and client sampling, free of Python.

pub mod sampling;
pub mod sums;
