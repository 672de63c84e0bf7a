use super::*;
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};
use std::collections::BTreeMap;

type Totals = BTreeMap<Vec<u8>, (i64, i64)>;

fn layout(cells: usize, max_bytes: u32) -> Layout {
    Layout {
        repetitions: 4,
        cells,
        max_bytes,
        values: 1,
        seed: i64::MAX,
    }
}

/// The sum of five clients' tables of keys from a vocabulary, and what went into them.
fn filled(layout: Layout, vocabulary: usize, seed: u64) -> (Vec<i64>, Vec<i64>, Totals) {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut below = |limit: usize| random.next_u64() as usize % limit;
    let mut new_key = || -> Vec<u8> {
        let length = below(layout.max_bytes as usize + 1);
        (0..length).map(|_| [0, 1, 97, 255][below(4)]).collect()
    };
    let known: Vec<_> = (0..vocabulary).map(|_| new_key()).collect();
    let keys: Vec<_> = (0..5 * vocabulary)
        .map(|_| &known[below(vocabulary)])
        .collect();
    let values = Vec::from_iter(keys.iter().map(|_| random.next_u64() as i64 >> 12));
    let mut totals = Totals::new();
    for (&key, &value) in keys.iter().zip(&values) {
        let total = totals.entry(key.clone()).or_default();
        *total = (total.0 + 1, total.1 + value);
    }
    let cells = 5 * layout.repetitions * layout.cells;
    let mut sketches = vec![7; cells * cell_width(layout.max_bytes)];
    let mut sums = vec![7; cells];
    let clients: Vec<_> = keys.chunks(vocabulary).collect();
    layout
        .encode(&clients, &values, &mut sketches, &mut sums)
        .unwrap();
    assert!(sketches.iter().all(|x| (0..PRIME as i64).contains(x)));
    (added(&sketches), added(&sums), totals)
}

fn added(tables: &[i64]) -> Vec<i64> {
    let length = tables.len() / 5;
    let total = |at| (0..5).map(|i| tables[i * length + at]).sum::<i64>();
    (0..length).map(total).collect()
}

fn totals(found: &Peeled) -> Totals {
    let numbers = found
        .counts
        .iter()
        .copied()
        .zip(found.values.iter().copied());
    found.keys.iter().cloned().zip(numbers).collect()
}

#[test]
fn a_sum_of_tables_gives_back_keys_of_every_length() {
    for max_bytes in 0..40 {
        let layout = layout(100, max_bytes);
        let (mut sketch, mut sums, wanted) = filled(layout, 100, max_bytes.into());
        let found = layout.peel(&mut sketch, &mut sums).unwrap();
        assert_eq!((totals(&found), found.left), (wanted, 0));
        assert!(sketch.iter().chain(&sums).all(|&x| x == 0));
    }
}

#[test]
fn an_overfull_table_gives_true_keys_and_counts_the_rest() {
    for seed in 0..50 {
        let layout = layout(20, 12);
        let (mut sketch, mut sums, wanted) = filled(layout, 120, seed);
        let found = layout.peel(&mut sketch, &mut sums).unwrap();
        assert!(found.left > 0);
        assert_eq!(found.counts.iter().sum::<i64>() + found.left as i64, 600);
        assert!(
            totals(&found)
                .iter()
                .all(|(key, total)| wanted[key] == *total)
        );
    }
}

#[test]
fn a_damaged_table_ends_and_invents_no_key() {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
    let layout = layout(10, 7);
    for seed in 0..2000 {
        let (mut sketch, mut sums, wanted) = filled(layout, 12, seed);
        for _ in 0..=seed % 40 {
            let at = random.next_u64() as usize % sketch.len();
            let changes = [0, sketch[at] ^ 1, i64::MIN, random.next_u64() as i64];
            sketch[at] = changes[seed as usize / 40 % 4];
        }
        let found = layout.peel(&mut sketch, &mut sums).unwrap();
        assert!(found.keys.iter().all(|key| wanted.contains_key(key)));
    }
}

#[test]
fn a_key_that_is_missing_from_a_row_is_not_peeled_for_ever() {
    let layout = layout(10, 7);
    let (mut sketch, mut sums, _) = filled(layout, 1, 0);
    sketch[..10 * cell_width(7)].fill(0);
    let found = layout.peel(&mut sketch, &mut sums).unwrap();
    assert!(found.keys.is_empty() && found.left > 0);
}

#[test]
fn wrong_lengths_are_refused() {
    let (mut sketch, mut sums) = ([0; 12], [0; 4]);
    let mut encode = |layout: Layout, key: &str, values: &[i64]| {
        layout.encode(&[&[key]], values, &mut sketch, &mut sums)
    };
    assert_eq!(encode(layout(1, 2), "ab", &[1]), Ok(()));
    assert_eq!(encode(layout(1, 2), "abc", &[1]), Err(Error::LongKey));
    assert_eq!(encode(layout(1, 2), "ab", &[]), Err(Error::Shape));
    for cells in [0, 2, usize::MAX] {
        assert_eq!(encode(layout(cells, 2), "ab", &[1]), Err(Error::Shape));
        assert_eq!(layout(cells, 2).peel(&mut [], &mut []), Err(Error::Shape));
    }
}
