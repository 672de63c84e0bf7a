//! Exact sums over clients: plain, with a range check, or with a modulus.
//!
//! One pass adds the values in lanes too wide to overflow and tracks the largest value. Only
//! when that is out of range does a second, ordered pass look for the first offender.

mod block;
mod clients;
mod integer;
mod rules;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use crate::machine::Machine;
use block::{Adder, Route, TILE, split};
use clients::Matrix;
pub use clients::{Clients, Layout, Origins};
pub use integer::Integer;
use integer::{LANE_CAPACITY, Lane};
use rules::{Bounded, Checked, Modular, Rule};

/// Why a sum has no result.
#[derive(Debug, PartialEq, Eq)]
pub enum SumError {
    /// The first value out of range, by client and then by `position` in C order.
    OutOfRange {
        client: usize,
        position: usize,
        value: i128,
    },
    /// A total is outside the type's range.
    Overflow,
    /// The modulus is 0, or more than one above the type's maximum.
    Modulus,
}

/// Sums any values into `out`, in [`Clients::memory_order`].
///
/// # Panics
///
/// If `out` does not have [`Clients::width`] elements.
pub fn checked_sum<T: Integer>(
    clients: &Clients<T>,
    out: &mut [T],
    machine: Machine,
) -> Result<(), SumError> {
    let fits = sum::<T, false>(&clients.in_memory_order(), &Checked, out, machine);
    fits.then_some(()).ok_or(SumError::Overflow)
}

/// Sums values that must lie in `0..=max_input` into `out`, in [`Clients::memory_order`].
///
/// # Panics
///
/// If `out` does not have [`Clients::width`] elements.
pub fn bounded_sum<T: Integer>(
    clients: &Clients<T>,
    max_input: u64,
    out: &mut [T],
    machine: Machine,
) -> Result<(), SumError> {
    let max_input = max_input.min(T::MAX);
    if sum::<T, true>(
        &clients.in_memory_order(),
        &Bounded(max_input),
        out,
        machine,
    ) {
        return Ok(());
    }
    Err(first_offender(&clients.in_c_order(), max_input).unwrap_or(SumError::Overflow))
}

/// Sums any values modulo `modulus` into `out`, in [`Clients::memory_order`].
///
/// # Panics
///
/// If `out` does not have [`Clients::width`] elements.
pub fn modular_sum<T: Integer>(
    clients: &Clients<T>,
    modulus: u128,
    out: &mut [T],
    machine: Machine,
) -> Result<(), SumError> {
    if !(1..=u128::from(T::MAX) + 1).contains(&modulus) {
        return Err(SumError::Modulus);
    }
    sum::<T, false>(
        &clients.in_memory_order(),
        &Modular::new(modulus),
        out,
        machine,
    );
    Ok(())
}

/// Returns whether every value and every total was valid.
fn sum<T: Integer, const CHECK: bool>(
    matrix: &Matrix<T>,
    rule: &impl Rule,
    out: &mut [T],
    machine: Machine,
) -> bool {
    assert_eq!(out.len(), matrix.width);
    let (rows, width) = (matrix.rows, matrix.width);
    if width == 0 {
        return true;
    }
    let route = Route::choose(matrix);
    let valid = AtomicBool::new(true);
    let require = |holds: bool| {
        if !holds {
            valid.store(false, Relaxed);
        }
    };
    // Several jobs for each thread, so that one held up does not hold up the sum.
    let jobs = 4 * machine.threads();
    let long_columns = route == Route::Down(LANE_CAPACITY) && width >= jobs;

    if machine.threads() > 1 && !long_columns && width < jobs * TILE && rows >= 64 * jobs {
        // Too narrow to share out by columns: each thread keeps totals for its own rows.
        let totals = Mutex::new(vec![0; width]);
        machine.share(split(0..rows, rows.div_ceil(jobs)), |parts| {
            let mut adder = Adder::<T, CHECK>::new(matrix, route, machine);
            let mut own = vec![0; width];
            parts.for_each(|rows| adder.add_to(&mut own, rows, 0));
            require(adder.largest.into() <= rule.max_input());
            let mut totals = totals.lock().expect("no worker panics");
            totals
                .iter_mut()
                .zip(own)
                .for_each(|(total, own)| *total += own);
        });
        let totals = totals.into_inner().expect("no worker panics");
        require(rule.finish(totals.into_iter(), out));
        return valid.into_inner();
    }

    let tile = if long_columns {
        TILE.min(width / jobs)
    } else {
        TILE
    };
    // Long jobs keep threads out of each other's pages of `out`.
    let span = tile * (width / tile / jobs).max(1);
    machine.share(out.chunks_mut(span).enumerate(), |parts| {
        let mut adder = Adder::<T, CHECK>::new(matrix, route, machine);
        for (job, out) in parts {
            for (start, out) in (job * span..).step_by(tile).zip(out.chunks_mut(tile)) {
                if rows <= LANE_CAPACITY && matrix.repeats == 1 {
                    let lanes = adder.sum(0..rows, start..start + out.len());
                    require(machine.vectorized(
                        #[inline(always)]
                        || rule.finish(lanes.iter().map(|lane| lane.exact()), out),
                    ));
                } else {
                    let mut totals = vec![0; out.len()];
                    adder.add_to(&mut totals, 0..rows, start);
                    let repeats = matrix.repeats as i128;
                    require(rule.finish(totals.iter().map(|total| total * repeats), out));
                }
            }
        }
        require(adder.largest.into() <= rule.max_input());
    });
    valid.into_inner()
}

fn first_offender<T: Integer>(matrix: &Matrix<T>, max_input: u64) -> Option<SumError> {
    let mut buffer = Vec::new();
    for client in 0..matrix.rows {
        for columns in split(0..matrix.width, TILE) {
            let values = matrix.read(client, columns.clone(), &mut buffer);
            for (position, value) in columns.zip(values) {
                let value = value.0;
                if value.unsigned().into() > max_input {
                    return Some(SumError::OutOfRange {
                        client,
                        position,
                        value: value.into(),
                    });
                }
            }
        }
    }
    None
}
