//! How far two runs of floats are apart.

use std::io;

use super::formats::{BLOCK, LANES};
use super::runs::{PIECE_BYTES, Window, cut};
use super::{Format, Run};
use crate::machine::Machine;

/// `a` and `b` are close if `|a - b| <= absolute + relative * |b|`.
#[derive(Clone, Copy)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Distance {
    /// How many pairs are not close. NaN is close to nothing, and an infinity only to itself.
    pub count: u64,
    /// The largest `|a - b|` among those, which is infinite for NaN.
    pub largest: f64,
    /// For each side.
    pub has_nan: [bool; 2],
    pub has_infinity: [bool; 2],
}

impl Distance {
    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.largest = self.largest.max(other.largest);
        for side in 0..2 {
            self.has_nan[side] |= other.has_nan[side];
            self.has_infinity[side] |= other.has_infinity[side];
        }
    }
}

/// Returns `InvalidInput` unless the runs have equally many numbers.
pub fn distance(
    a: Run<'_>,
    b: Run<'_>,
    tolerance: Tolerance,
    machine: Machine,
) -> io::Result<Distance> {
    let widths = [a.format.width(), b.format.width()];
    let length = a.bytes() / widths[0];
    if length != b.bytes() / widths[1] {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let ranges = cut(length, PIECE_BYTES / (widths[0] + widths[1]));
    let mut pieces: Vec<io::Result<_>> = Vec::new();
    let ranges: Vec<_> = ranges.collect();
    pieces.resize_with(ranges.len(), || Ok(Distance::default()));
    machine.share(ranges.chunks(8).zip(pieces.chunks_mut(8)), |jobs| {
        let (mut left, mut right) = (Window::default(), Window::default());
        for (range, found) in jobs.flat_map(|(ranges, found)| ranges.iter().zip(found)) {
            let [first, second] = widths.map(|width| range.start * width..range.end * width);
            *found = left.show(a.source, first).and_then(|x| {
                let y = right.show(b.source, second)?;
                Ok(machine.vectorized(
                    #[inline(always)]
                    || of_piece([(x, a.format), (y, b.format)], tolerance),
                ))
            });
        }
    });
    pieces
        .into_iter()
        .try_fold(Distance::default(), |mut total, piece| {
            total.add(piece?);
            Ok(total)
        })
}

#[inline(always)]
fn of_piece([a, b]: [(&[u8], Format); 2], tolerance: Tolerance) -> Distance {
    let mut found = Distance::default();
    if a == b && a.1.is_finite(a.0) {
        return found;
    }
    let are_finite = a.1.is_finite(a.0) && b.1.is_finite(b.0);
    let (mut left, mut right) = ([0.0; BLOCK], [0.0; BLOCK]);
    let (mut counts, mut largest) = ([0_u64; LANES], [0.0_f64; LANES]);
    for (x, y) in (a.0.chunks(BLOCK * a.1.width())).zip(b.0.chunks(BLOCK * b.1.width())) {
        a.1.widen(x, &mut left);
        b.1.widen(y, &mut right);
        if !are_finite {
            settle_non_finite(&mut left, &mut right, &mut found);
        }
        for (x, y) in (left.as_chunks::<LANES>().0.iter()).zip(right.as_chunks::<LANES>().0) {
            for lane in 0..LANES {
                let gap = (x[lane] - y[lane]).abs();
                let is_far = gap > tolerance.absolute + tolerance.relative * y[lane].abs();
                let gap = if is_far { gap } else { 0.0 };
                counts[lane] += u64::from(is_far);
                largest[lane] = if gap > largest[lane] {
                    gap
                } else {
                    largest[lane]
                };
            }
        }
    }
    found.count += counts.iter().sum::<u64>();
    found.largest = largest.into_iter().fold(found.largest, f64::max);
    found
}

/// Judges the pairs that are not both finite, and leaves zeros in their places.
fn settle_non_finite(left: &mut [f64], right: &mut [f64], found: &mut Distance) {
    for (x, y) in left.iter_mut().zip(right) {
        if !x.is_finite() || !y.is_finite() {
            found.add(Distance {
                count: u64::from(x != y),
                largest: if x != y { f64::INFINITY } else { 0.0 },
                has_nan: [x.is_nan(), y.is_nan()],
                has_infinity: [x.is_infinite(), y.is_infinite()],
            });
            (*x, *y) = (0.0, 0.0);
        }
    }
}
