//! Exact integer sums, client sampling, rows, the values of tensors and sketches of words, free of Python.

pub mod by_key;
mod fingerprint;
pub mod iblt;
pub mod machine;
pub mod philox;
pub mod rows;
pub mod sampling;
pub mod shuffling;
pub mod sums;
pub mod turns;
pub mod values;
pub mod words;
