//! Uniform draws of client indices.
//!
//! Stored iterators and seeded experiments depend on these streams, so nothing here may change
//! what a key produces. `docs/formats.md` specifies them.

use std::collections::TryReserveError;

use rustc_hash::FxHashMap;

use crate::machine::prefetch;
use crate::shuffling::splitmix;

/// Up to this population one word gives two draws, and at most 1 word in 16 is rejected.
const PAIRED_POPULATION: u64 = 1 << 30;

/// So many swaps' cache misses overlap.
const DRAWN_AHEAD: usize = 64;

/// Blackman and Vigna's xoshiro256++ 1.0.
pub struct Generator([u64; 4]);

impl Generator {
    /// Takes `key` as four little-endian words, so it should be a hash. The all-zero key, from
    /// which the generator would never move, gives `None`.
    pub fn new(key: [u8; 32]) -> Option<Self> {
        let words = key.as_chunks().0;
        let state = std::array::from_fn(|word| u64::from_le_bytes(words[word]));
        (state != [0; 4]).then_some(Self(state))
    }

    #[inline(always)]
    pub fn next_word(&mut self) -> u64 {
        let [a, b, c, d] = self.0;
        let (ca, db) = (c ^ a, d ^ b);
        self.0 = [a ^ db, b ^ ca, ca ^ (b << 17), db.rotate_left(45)];
        a.wrapping_add(d).rotate_left(23).wrapping_add(a)
    }

    /// Lemire's method: the high word of a product, redrawn where it would be biased.
    #[inline(always)]
    fn below(&mut self, bound: u64) -> u64 {
        loop {
            let (high, low) = multiply(self.next_word(), bound);
            if low >= bound || low >= bound.wrapping_neg() % bound {
                return high;
            }
        }
    }

    /// Fills `out` with independent draws from `0..population`.
    ///
    /// # Panics
    ///
    /// If `population` is 0.
    pub fn with_replacement(mut self, population: u64, out: &mut [u64]) {
        if population > PAIRED_POPULATION {
            return out.fill_with(|| self.below(population));
        }
        // The two digits, in base `population`, of one draw below its square.
        let square = population * population;
        let threshold = square.wrapping_neg() % square;
        let mut pair = || loop {
            let (first, rest) = multiply(self.next_word(), population);
            let (second, low) = multiply(rest, population);
            if low >= threshold {
                return [first, second];
            }
        };
        let (pairs, last) = out.as_chunks_mut();
        pairs.fill_with(&mut pair);
        last.fill_with(|| pair()[0]);
    }

    /// Fills `out` with the start of a Fisher-Yates shuffle of `0..population`.
    ///
    /// # Panics
    ///
    /// If `out` is longer than `population`.
    pub fn without_replacement(
        mut self,
        population: u64,
        out: &mut [u64],
    ) -> Result<(), TryReserveError> {
        let k = out.len() as u64;
        assert!(k <= population);
        if population / 4 <= k {
            let mut rest = Vec::new();
            rest.try_reserve_exact((population - k) as usize)?;
            rest.extend(k..population);
            self.shuffle(population, out, |place, value| {
                std::mem::replace(&mut rest[(place - k) as usize], value)
            });
        } else {
            // Remember only the places whose value has moved.
            let mut moved = FxHashMap::default();
            moved.try_reserve(out.len())?;
            self.shuffle(population, out, |place, value| {
                moved.insert(place, value).unwrap_or(place)
            });
        }
        Ok(())
    }

    /// Each of `0..population` with the probability `rate`, in rising order. It draws the gaps
    /// between them, which are geometric, so the time is that of the result.
    pub fn each_with_probability(
        mut self,
        population: u64,
        rate: f64,
    ) -> Result<Vec<u64>, TryReserveError> {
        let (mut chosen, mut next) = (Vec::new(), 0);
        // The platform's own logarithm could differ in its last bit.
        let log_miss = libm::log1p(-rate);
        while rate > 0.0 && next < population {
            let uniform = ((self.next_word() >> 11) + 1) as f64 / (1u64 << 53) as f64;
            let gap = (libm::log(uniform) / log_miss) as u64;
            if gap >= population - next {
                break;
            }
            chosen.try_reserve(1)?;
            chosen.push(next + gap);
            next += gap + 1;
        }
        Ok(chosen)
    }

    /// Fills `out` with the cohort of a round. The population is dealt into `separation` groups,
    /// which serve the rounds in rotation. A group's members take turns, in an order that is new
    /// whenever too few are left for a cohort.
    ///
    /// # Panics
    ///
    /// If `separation` is 0, or so many cohorts are more than `population`.
    pub fn in_turn(mut self, population: u64, separation: u64, round: u64, out: &mut [u64]) {
        let k = out.len() as u64;
        assert!(k <= population / separation);
        if k == 0 {
            return;
        }
        let (group, visit) = (round % separation, round / separation);
        let members = (population - group).div_ceil(separation);
        let (pass, turn) = (visit / (members / k), visit % (members / k));
        let dealt = Permutation::new(population, self.next_word());
        let order = Permutation::new(members, splitmix(splitmix(self.next_word(), group), pass));
        for (slot, place) in out.iter_mut().zip(turn * k..) {
            *slot = dealt.at(order.at(place) * separation + group);
        }
    }

    /// `out` is the front of the deck. `exchange` puts a value at a place beyond it, and returns
    /// the value that was there.
    fn shuffle(
        &mut self,
        population: u64,
        out: &mut [u64],
        mut exchange: impl FnMut(u64, u64) -> u64,
    ) {
        out.iter_mut()
            .zip(0..)
            .for_each(|(slot, place)| *slot = place);
        for start in (0..out.len()).step_by(DRAWN_AHEAD) {
            let places = start..out.len().min(start + DRAWN_AHEAD);
            let mut others = [0; DRAWN_AHEAD];
            for (other, place) in others.iter_mut().zip(places.clone()) {
                *other = place as u64 + self.below(population - place as u64);
                prefetch(out.as_ptr().wrapping_add(*other as usize));
            }
            for (other, place) in others.into_iter().zip(places) {
                if other < out.len() as u64 {
                    out.swap(place, other as usize);
                } else {
                    out[place] = exchange(other, out[place]);
                }
            }
        }
    }
}

/// An order of `0..size` that is never stored: a Feistel network, applied until it lands inside.
struct Permutation {
    size: u64,
    low_bits: u32,
    high_bits: u32,
    keys: [u64; 8],
}

impl Permutation {
    fn new(size: u64, key: u64) -> Self {
        // A narrower network would favour some orders.
        let bits = (u64::BITS - (size - 1).leading_zeros()).max(8);
        Self {
            size,
            low_bits: bits / 2,
            high_bits: bits - bits / 2,
            keys: std::array::from_fn(|index| splitmix(key, index as u64)),
        }
    }

    fn at(&self, place: u64) -> u64 {
        let (mut high, mut low) = (place >> self.low_bits, place % (1 << self.low_bits));
        loop {
            for [first, second] in self.keys.as_chunks().0 {
                high ^= splitmix(*first, low) >> (u64::BITS - self.high_bits);
                low ^= splitmix(*second, high) >> (u64::BITS - self.low_bits);
            }
            let value = high << self.low_bits | low;
            if value < self.size {
                return value;
            }
        }
    }
}

/// The high and low words of a product.
#[inline(always)]
fn multiply(a: u64, b: u64) -> (u64, u64) {
    let product = u128::from(a) * u128::from(b);
    ((product >> 64) as u64, product as u64)
}
