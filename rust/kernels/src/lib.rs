//! Exact integer sums and client sampling, free of Python.
