//! Finds, groups and copies the rows of array-backed clients.

use crate::machine::prefetch;
use crate::shuffling::shuffle_by_keys;

/// An index that lies outside what it indexes, or an output of the wrong length.
#[derive(Debug, PartialEq, Eq)]
pub struct OutOfBounds;

/// Client `i` has the rows `order[starts[i]..][..counts[i]]`; without an `order`, those places.
pub struct Population<'a> {
    pub starts: &'a [i64],
    pub counts: &'a [i64],
    pub order: Option<&'a [i64]>,
}

pub(crate) fn at<T: Copy>(items: &[T], index: i64) -> Result<T, OutOfBounds> {
    items.get(index as usize).copied().ok_or(OutOfBounds)
}

impl Population<'_> {
    /// Writes the first `most` rows of each of `clients` to `out`, end to end. With `streams`,
    /// each client's rows are first shuffled by its own.
    pub fn rows(
        &self,
        clients: &[i64],
        most: usize,
        streams: Option<&[u64]>,
        mut out: &mut [i64],
    ) -> Result<(), OutOfBounds> {
        let mut places = Vec::new();
        for (index, &client) in clients.iter().enumerate() {
            let start = at(self.starts, client)?;
            let count = usize::try_from(at(self.counts, client)?).or(Err(OutOfBounds))?;
            let own = out.split_off_mut(..count.min(most)).ok_or(OutOfBounds)?;
            if let Some(streams) = streams {
                shuffle_by_keys(&mut places, count, most, at(streams, index as i64)?);
                let rows = places.iter().map(|&(_, place)| start + place as i64);
                own.iter_mut().zip(rows).for_each(|(to, row)| *to = row);
            } else {
                own.iter_mut().zip(start..).for_each(|(to, row)| *to = row);
            }
            if let Some(order) = self.order {
                for row in own {
                    *row = at(order, *row)?;
                }
            }
        }
        if out.is_empty() {
            Ok(())
        } else {
            Err(OutOfBounds)
        }
    }
}

/// A row's number holds the number of its table above so many bits.
pub const ROW_BITS: u32 = 40;

/// How many runs are asked for ahead of the copy, and how much of each.
const READ_AHEAD: usize = 16;
const AHEAD_BYTES: usize = 1024;
const CACHE_LINE: usize = 64;

/// Tables whose rows all take `width` bytes.
pub struct Tables<'a> {
    pub tables: &'a [&'a [u8]],
    pub width: usize,
}

impl Tables<'_> {
    /// Copies each run of rows to `out`, end to end. With an `order`, a run is of places in that.
    pub fn take(
        &self,
        runs: impl Iterator<Item = (i64, i64)> + Clone,
        order: Option<&[i64]>,
        out: &mut [u8],
    ) -> Result<(), OutOfBounds> {
        // A copy of a size that is known here is a move or two, where any other is a call.
        match self.width {
            1 => self.take_with(1, runs, order, out),
            4 => self.take_with(4, runs, order, out),
            8 => self.take_with(8, runs, order, out),
            width => self.take_with(width, runs, order, out),
        }
    }

    #[inline(always)]
    fn take_with(
        &self,
        width: usize,
        runs: impl Iterator<Item = (i64, i64)> + Clone,
        order: Option<&[i64]>,
        mut out: &mut [u8],
    ) -> Result<(), OutOfBounds> {
        let mut ahead = runs.clone().skip(READ_AHEAD);
        for (start, stop) in runs {
            if let Some(run) = ahead.next() {
                self.prefetch(width, run, order);
            }
            let count = usize::try_from(stop.wrapping_sub(start)).or(Err(OutOfBounds))?;
            let size = count.checked_mul(width).ok_or(OutOfBounds)?;
            let to = out.split_off_mut(..size).ok_or(OutOfBounds)?;
            match order {
                _ if size == 0 => {}
                None if count == 1 => to[..width].copy_from_slice(self.bytes(start, width, width)?),
                None => to.copy_from_slice(self.bytes(start, width, size)?),
                Some(order) => {
                    for (to, place) in to.chunks_exact_mut(width).zip(start..stop) {
                        to.copy_from_slice(self.bytes(at(order, place)?, width, width)?);
                    }
                }
            }
        }
        out.is_empty().then_some(()).ok_or(OutOfBounds)
    }

    /// Asks for the start of a run. These cache misses overlap, where those of the copies would not.
    #[inline(always)]
    fn prefetch(&self, width: usize, (start, stop): (i64, i64), order: Option<&[i64]>) {
        let lines = |row, size: usize| {
            let bytes = self.bytes(row, width, size.min(AHEAD_BYTES)).unwrap_or(&[]);
            let firsts = bytes.iter().step_by(CACHE_LINE);
            firsts.chain(bytes.last()).for_each(|byte| prefetch(byte));
        };
        match order {
            None => lines(start, width.wrapping_mul(stop.wrapping_sub(start) as usize)),
            Some(order) => (start..stop)
                .take(AHEAD_BYTES / width.max(CACHE_LINE) + 1)
                .for_each(|place| lines(at(order, place).unwrap_or(-1), width)),
        }
    }

    #[inline(always)]
    fn bytes(&self, row: i64, width: usize, size: usize) -> Result<&[u8], OutOfBounds> {
        let table = at(self.tables, row >> ROW_BITS)?;
        let start = (row as usize & ((1 << ROW_BITS) - 1)).checked_mul(width);
        start
            .and_then(|start| table.get(start..)?.get(..size))
            .ok_or(OutOfBounds)
    }
}

/// A small client has at most so many batches.
pub(crate) const USUAL_PIECES: usize = 3;

/// Cuts each run of `counts[i]` places from `firsts[i]` into pieces of at most `sizes[i]`.
///
/// Gives where the pieces start and stop, and how many each run has.
pub fn cut(
    firsts: &[i64],
    counts: &[i64],
    sizes: impl Iterator<Item = i64> + Clone,
) -> [Vec<i64>; 3] {
    let runs = firsts.iter().zip(counts).zip(sizes.map(|size| size.max(1)));
    let pieces =
        |((_, &count), size): ((_, &i64), i64)| (count.max(0) as u64).div_ceil(size as u64);
    let made: Vec<i64> = runs.clone().map(|run| pieces(run) as i64).collect();
    let total = made.iter().sum::<i64>() as usize;
    let [mut starts, mut stops] = [(); 2].map(|()| vec![0; total + USUAL_PIECES]);
    let mut done = 0;
    for (((&first, &count), size), &own) in runs.zip(&made) {
        let (mut start, end) = (first, first.saturating_add(count));
        // Writing some too many, which the next run overwrites, spares a mispredicted branch.
        for piece in done..done + USUAL_PIECES.max(own as usize) {
            starts[piece] = start;
            start = start.saturating_add(size).min(end);
            stops[piece] = start;
        }
        done += own as usize;
    }
    starts.truncate(total);
    stops.truncate(total);
    [starts, stops, made]
}
