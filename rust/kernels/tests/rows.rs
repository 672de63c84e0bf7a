use fedcore_kernels::rows::{OutOfBounds, Population, ROW_BITS, Tables, cut};
use fedcore_kernels::shuffling::{shuffle_by_keys, shuffle_through_buffer};
use fedcore_kernels::turns::Sequences;

const POPULATION: Population = Population {
    starts: &[0, 3, 4],
    counts: &[3, 1, 9],
    order: Some(&[5, 4, 3, 2, 1, 0]),
};

fn take_rows(table: &[u8], width: usize, rows: &[i64], out: &mut [u8]) -> Result<(), OutOfBounds> {
    let (tables, runs) = (&[table], rows.iter().map(|&row| (row, row.wrapping_add(1))));
    Tables { tables, width }.take(runs, None, out)
}

#[test]
fn clients_rows_come_end_to_end() {
    let mut out = [0; 5];
    assert_eq!(POPULATION.rows(&[1, 0, 2], 2, None, &mut out), Ok(()));
    assert_eq!(out, [2, 5, 4, 1, 0]);
}

#[test]
fn nothing_is_read_or_left_unwritten_out_of_bounds() {
    for (clients, length) in [([3], 1), ([-1], 1), ([2], 9), ([0], 2), ([0], 4)] {
        let found = POPULATION.rows(&clients, 9, None, &mut vec![0; length]);
        assert_eq!(found, Err(OutOfBounds));
    }
    for width in [1, 3, 4] {
        for row in [-1, 12, i64::MAX, i64::MIN] {
            let found = take_rows(&[0; 12], width, &[row], &mut vec![0; width]);
            assert_eq!(found, Err(OutOfBounds));
        }
    }
}

#[test]
fn rows_of_any_width_are_copied() {
    let (table, rows): (Vec<u8>, _) = ((0..90).collect(), [4, 5, 6, 0, 0, 9, 1, 2]);
    for width in 0..=9 {
        let mut out = vec![0; width * rows.len()];
        assert_eq!(take_rows(&table, width, &rows, &mut out), Ok(()));
        let row = |&row: &i64| &table[row as usize * width..][..width];
        assert_eq!(out, rows.iter().flat_map(row).copied().collect::<Vec<_>>());
    }
}

#[test]
fn runs_are_taken_from_several_tables_through_an_order() {
    let tables = Tables {
        tables: &[&[0, 1, 2, 3], &[4, 5, 6, 7]],
        width: 2,
    };
    let (second, mut out) = (1 << ROW_BITS, [9; 6]);
    let runs = [(second, second + 2), (0, 0), (1, 2)];
    assert_eq!(tables.take(runs.into_iter(), None, &mut out), Ok(()));
    assert_eq!(out, [4, 5, 6, 7, 2, 3]);
    let (order, runs) = ([second + 1, 0, 1], [(1, 3), (0, 1)].into_iter());
    assert_eq!(tables.take(runs, Some(&order), &mut out), Ok(()));
    assert_eq!(out, [0, 1, 2, 3, 6, 7]);
}

#[test]
fn only_the_last_piece_of_a_run_is_short() {
    let pieces = cut(&[10, 0, 3], &[5, 0, 2], [2, 2, 9].into_iter());
    assert_eq!(pieces, [&[10, 12, 14, 3][..], &[12, 14, 15, 5], &[3, 0, 1]]);
}

#[test]
fn an_epoch_s_full_batches_come_before_its_last_ones() {
    // Two epochs each of the batches (4, 4, 1), (4, 2) and (4, 4, 1).
    let sequences = Sequences {
        elements: Population {
            starts: &[0, 6, 0],
            counts: &[6, 4, 6],
            order: Some(&[0, 1, 2, 0, 1, 2, 3, 4, 3, 4]),
        },
        shapes: &[4, 4, 1, 4, 2],
    };
    assert_eq!(sequences.groups(), Ok([vec![0, 2, 1], vec![2, 3]]));
    let turns = sequences.turns(&[1, 0]).unwrap();
    assert_eq!(turns.edges, [0, 2, 3, 4, 5, 7, 8, 9, 10]);
    assert_eq!(turns.members, [0, 1, 1, 0, 1].repeat(2));
    assert_eq!(turns.elements, [3, 0, 1, 4, 2].repeat(2));
}

#[test]
fn a_shortened_shuffle_is_the_start_of_the_whole_one() {
    let (mut whole, mut start) = (Vec::new(), Vec::new());
    shuffle_by_keys(&mut whole, 50, 50, 7);
    for kept in [0, 1, 20, 49] {
        shuffle_by_keys(&mut start, 50, kept, 7);
        assert_eq!(start, whole[..kept]);
    }
}

#[test]
fn no_item_comes_more_than_a_buffer_early() {
    let mut items: Vec<usize> = (0..999).collect();
    shuffle_through_buffer(&mut items, 5, [1, 2]);
    let early = items
        .iter()
        .zip(0..)
        .map(|(item, place)| item.saturating_sub(place));
    assert_eq!(early.max(), Some(4));
}
