//! Exact integer sums and client sampling, free of Python.

pub mod sums;
