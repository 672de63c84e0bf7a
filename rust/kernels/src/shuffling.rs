//! The orders in which examples are taken.
//!
//! Seeded experiments depend on these, so nothing here may change what a seed produces.

use crate::philox::Philox;

/// The seeds of one pass, counted from 0, over a `tf.data` shuffle that reshuffles each time.
pub fn seeds_of_pass(seeds: [u64; 2], pass: u64) -> [u64; 2] {
    let mut words = Philox::new(seeds[0], u128::from(seeds[1]) << 64 | u128::from(pass / 2));
    let block: [u32; 4] = std::array::from_fn(|_| words.next_word());
    let first = (pass % 2 * 2) as usize;
    [block[first].into(), block[first + 1].into()]
}

/// Reorders `items` as `tf.data` does: each place takes one of the next `buffer` items at random.
pub fn shuffle_through_buffer<T>(items: &mut [T], buffer: usize, seeds: [u64; 2]) {
    let mut words = Philox::new(seeds[0], u128::from(seeds[1]) << 64);
    for place in 0..items.len() {
        let waiting = buffer.clamp(1, items.len() - place);
        items.swap(place, place + words.next_word() as usize % waiting);
    }
}

/// Output number `index` of SplitMix64 from `state`.
pub(crate) fn splitmix(state: u64, index: u64) -> u64 {
    let mut word = state.wrapping_add((index + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    word = (word ^ (word >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    word = (word ^ (word >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    word ^ (word >> 31)
}

/// Leaves in `places` the first `kept` of `0..count`, ordered by the high halves of `stream`'s
/// words. Each is paired with that half.
pub fn shuffle_by_keys(places: &mut Vec<(u32, usize)>, count: usize, kept: usize, stream: u64) {
    places.clear();
    places.extend((0..count).map(|place| ((splitmix(stream, place as u64) >> 32) as u32, place)));
    if kept < count {
        places.select_nth_unstable(kept);
        places.truncate(kept);
    }
    places.sort_unstable();
}
