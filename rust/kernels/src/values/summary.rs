//! What one pass over a run of numbers finds.

use std::io;

use super::formats::{BLOCK, LANES, words};
use super::runs::{PIECE_BYTES, Window, cut};
use super::{Format, Run};
use crate::machine::Machine;

/// What is wanted besides NaN and infinity.
#[derive(Clone, Copy, Default)]
pub struct Depth {
    pub sizes: bool,
    pub hash: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Summary {
    pub has_nan: bool,
    pub has_infinity: bool,
    /// With `Depth::sizes`: whether any number is not zero.
    pub has_nonzero: bool,
    /// With `Depth::sizes`: the sum of the finite numbers' squares.
    pub squares: f64,
    /// With `Depth::hash`: a sum over the words and their places, so that parts add up.
    pub hash: u64,
}

impl Summary {
    pub fn add(&mut self, other: Self) {
        self.has_nan |= other.has_nan;
        self.has_infinity |= other.has_infinity;
        self.has_nonzero |= other.has_nonzero;
        self.squares += other.squares;
        self.hash = self.hash.wrapping_add(other.hash);
    }
}

/// Each run comes with the place of its first 64-bit word, for the hash.
pub fn summarize(
    runs: &[(Run<'_>, u64)],
    depth: Depth,
    machine: Machine,
) -> Vec<io::Result<Summary>> {
    let mut pieces = Vec::with_capacity(runs.len());
    for (number, (run, _)) in runs.iter().enumerate() {
        let ranges = cut(run.bytes(), PIECE_BYTES);
        pieces.extend(ranges.map(|range| (number, range, Ok(Summary::default()))));
    }
    // Neighbours go to one thread, so that small tensors do not queue for the next job.
    let bytes: usize = runs.iter().map(|(run, _)| run.bytes()).sum();
    let together = (8 * PIECE_BYTES * pieces.len()).div_ceil(bytes.max(1));
    machine.share(pieces.chunks_mut(together.max(1)), |jobs| {
        let mut window = Window::default();
        for (number, range, found) in jobs.flatten() {
            let (run, first) = runs[*number];
            let place = first.wrapping_add(range.start as u64 / 8);
            *found = window.show(run.source, range.clone()).map(|bytes| {
                machine.vectorized(
                    #[inline(always)]
                    || of_piece(bytes, run.format, place, depth),
                )
            });
        }
    });
    let mut totals: Vec<_> = runs.iter().map(|_| Ok(Summary::default())).collect();
    for (number, _, found) in pieces {
        match (&mut totals[number], found) {
            (Ok(total), Ok(found)) => total.add(found),
            (total, Err(error)) => *total = Err(error),
            (Err(_), _) => {}
        }
    }
    totals
}

#[inline(always)]
fn of_piece(bytes: &[u8], format: Format, place: u64, depth: Depth) -> Summary {
    let mut found = Summary::default();
    let is_finite = format.is_finite(bytes);
    if !is_finite || depth.sizes && format != Format::Exact {
        let (mut block, mut squares) = ([0.0; BLOCK], [0.0; LANES]);
        for part in bytes.chunks(BLOCK * format.width()) {
            format.widen(part, &mut block);
            found.has_nonzero = found.has_nonzero || block.iter().any(|&x| x != 0.0);
            if !is_finite {
                for x in &mut block {
                    found.has_nan |= x.is_nan();
                    found.has_infinity |= x.is_infinite();
                    *x = if x.is_finite() { *x } else { 0.0 };
                }
            }
            for numbers in block.as_chunks::<LANES>().0 {
                for (sum, x) in squares.iter_mut().zip(numbers) {
                    *sum += x * x;
                }
            }
        }
        found.squares = squares.iter().sum();
    }
    if depth.hash {
        found.hash = hash(bytes, place);
    }
    found
}

/// Tells copies from other data. It is no defence against someone who seeks a collision.
#[inline(always)]
fn hash(bytes: &[u8], place: u64) -> u64 {
    const STEP: u64 = 0x9E37_79B9_7F4A_7C15;
    const MIX: u64 = 0xD6E8_FEB8_6659_FD93;
    let (words, last) = words(bytes);
    let start = (0_u64, place.wrapping_add(1).wrapping_mul(STEP));
    let (sum, _) = words.chain(last).fold(start, |(sum, key), word| {
        let product = u128::from(word ^ key) * u128::from(key.rotate_left(32) ^ MIX);
        let mixed = product as u64 ^ (product >> 64) as u64;
        (sum.wrapping_add(mixed), key.wrapping_add(STEP))
    });
    sum
}
