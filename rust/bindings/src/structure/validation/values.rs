//! Values that wait to be read, many at a time and without the GIL.

use std::io;

use fedcore_kernels::machine::Machine;
use fedcore_kernels::values::{Depth, Format, Run, Source, Summary, summarize};
use pyo3::prelude::*;

use super::findings::{Findings, Spot};
use crate::bulk::run_bulk;
use crate::structure::pieces::{Piece, out_of_reach};

/// Enough work for all threads. What waits may be a copy, so it is bounded.
const BATCH_BYTES: usize = 64 << 20;
const BATCH_PIECES: usize = 1 << 14;

/// What is wanted of the values, besides that they are finite.
#[derive(Clone, Copy, Default, FromPyObject)]
pub struct Wishes {
    pub norms: bool,
    pub zeros: bool,
    pub hashes: bool,
    /// These are about the entries up to this one, which hold the weights.
    pub last_weight: usize,
}

struct Waiting<'py> {
    spot: Spot<'py>,
    piece: Piece<'py>,
    /// How many bytes of its leaf come before it.
    start: usize,
}

#[derive(Default)]
pub struct Values<'py> {
    pub wishes: Wishes,
    waiting: Vec<Waiting<'py>>,
    bytes: usize,
    /// The last leaf that was read, while it has shown only zeros.
    zeros: Option<Spot<'py>>,
    /// If any is wished for: each candidate's sum of squares and hash.
    pub totals: Vec<Summary>,
}

impl<'py> Values<'py> {
    pub fn new(wishes: Wishes) -> Self {
        Self {
            wishes,
            ..Self::default()
        }
    }

    /// Returns the piece's size in bytes, or `None` if the kernel cannot read it.
    pub fn add(&mut self, spot: Spot<'py>, piece: Piece<'py>, start: usize) -> Option<usize> {
        let bytes = piece.run()?.bytes();
        if bytes > 0 {
            self.bytes += bytes;
            self.waiting.push(Waiting { spot, piece, start });
        }
        Some(bytes)
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= BATCH_BYTES || self.waiting.len() >= BATCH_PIECES
    }

    /// Reads all that waits.
    pub fn read(&mut self, py: Python<'py>, findings: &mut Findings<'py>) -> PyResult<()> {
        if self.waiting.is_empty() {
            return Ok(());
        }
        let (waiting, bytes) = (
            std::mem::take(&mut self.waiting),
            std::mem::take(&mut self.bytes),
        );
        let nothing = Run {
            source: Source::Memory(&[]),
            format: Format::Exact,
        };
        let runs: Vec<_> = (waiting.iter())
            .map(|Waiting { spot, piece, start }| {
                let place = ((spot.entry as u64) << 40) + *start as u64 / 8;
                (piece.run().unwrap_or(nothing), place)
            })
            .collect();
        let depth = Depth {
            sizes: self.wishes.norms || self.wishes.zeros,
            hash: self.wishes.hashes,
        };
        let found = run_bulk(py, bytes, || {
            summarize(&runs, depth, Machine::for_input(2 * bytes))
        });
        for ((waiting, (run, _)), found) in waiting.iter().zip(&runs).zip(found) {
            let found = if run.bytes() > 0 {
                found
            } else {
                Err(out_of_reach())
            };
            self.note(waiting, run.format, found, findings)?;
        }
        py.check_signals()
    }

    fn note(
        &mut self,
        Waiting { spot, start, .. }: &Waiting<'py>,
        format: Format,
        found: io::Result<Summary>,
        findings: &mut Findings<'py>,
    ) -> PyResult<()> {
        let found = match found {
            Ok(found) => found,
            Err(error) => {
                return findings.add(spot, "unreadable", ("values".into(), error.to_string()));
            }
        };
        if found.has_nan || found.has_infinity {
            findings.add_non_finite(spot, found.has_nan)?;
        }
        if spot.entry > self.wishes.last_weight {
            return Ok(());
        }
        if self.wishes.norms || self.wishes.hashes {
            let length = self.totals.len().max(spot.candidate + 1);
            self.totals.resize(length, Summary::default());
            self.totals[spot.candidate].add(found);
        }
        if self.wishes.zeros {
            if *start == 0 {
                self.finish_leaf(findings)?;
                self.zeros = (format != Format::Exact).then(|| spot.clone());
            }
            self.zeros.take_if(|_| found.has_nonzero);
        }
        Ok(())
    }

    /// To be called when no more pieces of the last leaf will come.
    pub fn finish_leaf(&mut self, findings: &mut Findings<'py>) -> PyResult<()> {
        let sides = ("a value that is not 0".into(), "only zeros".into());
        (self.zeros.take()).map_or(Ok(()), |spot| findings.add(&spot, "zero", sides))
    }
}
