//! Reads the values of tensors, in memory or in files, on all cores.

mod distance;
mod formats;
mod runs;
mod summary;

pub use distance::{Distance, Tolerance, distance};
pub use formats::Format;
pub use runs::{Run, Source};
pub use summary::{Depth, Summary, summarize};
