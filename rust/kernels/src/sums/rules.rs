//! What each kind of sum makes of an exact total.

use super::integer::Integer;

pub trait Rule: Sync {
    /// The largest value that a client may give.
    fn max_input(&self) -> u64;

    /// Writes one result for each total, and returns whether all are valid.
    fn finish<T: Integer>(&self, totals: impl Iterator<Item = i128>, out: &mut [T]) -> bool;
}

/// Any values, whose totals must fit their type.
pub struct Checked;

impl Rule for Checked {
    fn max_input(&self) -> u64 {
        u64::MAX
    }

    #[inline(always)]
    fn finish<T: Integer>(&self, totals: impl Iterator<Item = i128>, out: &mut [T]) -> bool {
        let mut all_fit = true;
        for (slot, total) in out.iter_mut().zip(totals) {
            *slot = T::truncate(total as u64);
            all_fit &= (*slot).into() == total;
        }
        all_fit
    }
}

pub struct Bounded(pub u64);

impl Rule for Bounded {
    fn max_input(&self) -> u64 {
        self.0
    }

    #[inline(always)]
    fn finish<T: Integer>(&self, totals: impl Iterator<Item = i128>, out: &mut [T]) -> bool {
        let mut excess = 0;
        for (slot, total) in out.iter_mut().zip(totals) {
            excess |= (total as u64 & !T::MAX) | (total >> 64) as u64;
            *slot = T::truncate(total as u64);
        }
        excess == 0
    }
}

/// A modulus from 1 to 2^64.
pub enum Modular {
    PowerOfTwo { mask: u64 },
    Other { modulus: u64, reciprocal: u64 },
}

impl Modular {
    pub fn new(modulus: u128) -> Self {
        if modulus.is_power_of_two() {
            let mask = (modulus - 1) as u64;
            return Self::PowerOfTwo { mask };
        }
        let modulus = modulus as u64;
        let reciprocal = u64::MAX / modulus;
        Self::Other {
            modulus,
            reciprocal,
        }
    }
}

impl Rule for Modular {
    fn max_input(&self) -> u64 {
        u64::MAX
    }

    #[inline(always)]
    fn finish<T: Integer>(&self, totals: impl Iterator<Item = i128>, out: &mut [T]) -> bool {
        let slots = out.iter_mut().zip(totals);
        match *self {
            Self::PowerOfTwo { mask } => {
                for (slot, total) in slots {
                    *slot = T::truncate(total as u64 & mask);
                }
            }
            Self::Other {
                modulus,
                reciprocal,
            } => {
                for (slot, total) in slots {
                    *slot = T::truncate(residue(total, modulus, reciprocal));
                }
            }
        }
        true
    }
}

/// Barrett reduction: with few clients, a division for each total would outweigh the sum.
#[inline(always)]
fn residue(total: i128, modulus: u64, reciprocal: u64) -> u64 {
    // For a negative total, t mod m = m - 1 - (!t mod m), and !t is not negative.
    let sign = total >> 127;
    let magnitude = (total ^ sign) as u128;
    let rest = match u64::try_from(magnitude) {
        Ok(small) => {
            // The estimated quotient is the true one, or one less.
            let quotient = ((magnitude * u128::from(reciprocal)) >> 64) as u64;
            let rest = small - quotient * modulus;
            rest.min(rest.wrapping_sub(modulus))
        }
        Err(_) => (magnitude % u128::from(modulus)) as u64,
    };
    (rest ^ sign as u64).wrapping_add(modulus & sign as u64)
}
