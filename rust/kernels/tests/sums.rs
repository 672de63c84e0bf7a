//! Every route, thread count and instruction set against a plain sum of `i128`s.

use fedcore_kernels::sums::{
    Clients, Integer, Layout, Machine, Origins, SumError, bounded_sum, checked_sum, modular_sum,
};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

/// Rows and columns on both sides of the lanes' capacity, the tile and the thread splits.
const SIZES: [(usize, usize); 9] = [
    (0, 3),
    (1, 1),
    (3, 5000),
    (17, 33),
    (800, 300),
    (2000, 7),
    (32_768, 2),
    (70_001, 1),
    (66_000, 3),
];

/// Gives `check` the row-major `values` in several storages, with each kind of machine.
fn each_way<T: Integer>(values: &[T], width: usize, check: impl Fn(&Clients<T>, Machine)) {
    let (count, size) = (values.len() / width, size_of::<T>());
    for (step, stride) in [(width, 1), (1, count), (3 * width + 1, 3)] {
        let mut stored = vec![T::truncate(u64::MAX); count * step + width * stride];
        for (index, &value) in values.iter().enumerate() {
            stored[index / width * step + index % width * stride] = value;
        }
        let (first, step) = (stored.as_ptr().cast::<u8>(), (step * size) as isize);
        let layouts = [Layout {
            strides: vec![(stride * size) as isize],
            swapped: false,
        }];
        let each =
            Vec::from_iter((0..count).map(|row| (first.wrapping_offset(row as isize * step), 0)));
        for origins in [
            Origins::Stacked { first, count, step },
            Origins::Separate(&each),
        ] {
            let shape = [width];
            // SAFETY: `stored` was filled with these very strides.
            let clients = unsafe { Clients::new(&shape, &layouts, origins) };
            for (threads, wide_vectors) in [(1, false), (1, true), (3, false), (3, true)] {
                check(&clients, Machine::new(threads, wide_vectors));
            }
        }
    }
}

fn totals<T: Integer>(values: &[T], width: usize) -> Vec<i128> {
    let column = |start| {
        values
            .iter()
            .skip(start)
            .step_by(width)
            .map(|&v| v.into())
            .sum()
    };
    (0..width).map(column).collect()
}

fn check_bounded<T: Integer>(values: &[T], width: usize, max_input: u64) {
    let totals = totals(values, width);
    let allowed = 0..=i128::from(max_input);
    let expected = match values
        .iter()
        .position(|&value| !allowed.contains(&value.into()))
    {
        Some(index) => Err(SumError::OutOfRange {
            client: index / width,
            position: index % width,
            value: values[index].into(),
        }),
        None if totals.iter().any(|&total| total > T::MAX.into()) => Err(SumError::Overflow),
        None => Ok(totals),
    };
    each_way(values, width, |clients, machine| {
        let mut out = vec![T::truncate(1); width];
        let outcome = bounded_sum(clients, max_input, &mut out, machine);
        let found = outcome.map(|()| Vec::from_iter(out.into_iter().map(T::into)));
        assert_eq!(found, expected, "{width} columns on {machine:?}");
    });
}

fn check_plain<T: Integer>(values: &[T], width: usize) {
    let totals = totals(values, width);
    let fits = |&total: &i128| T::truncate(total as u64).into() == total;
    let expected = (totals.iter().all(fits).then_some(totals)).ok_or(SumError::Overflow);
    each_way(values, width, |clients, machine| {
        let mut out = vec![T::truncate(1); width];
        let outcome = checked_sum(clients, &mut out, machine);
        let found = outcome.map(|()| Vec::from_iter(out.into_iter().map(T::into)));
        assert_eq!(found, expected, "{width} columns on {machine:?}");
    });
}

fn check_modular<T: Integer>(values: &[T], width: usize, modulus: i128) {
    let residue = |total: i128| T::truncate(total.rem_euclid(modulus) as u64);
    let expected = Vec::from_iter(totals(values, width).into_iter().map(residue));
    each_way(values, width, |clients, machine| {
        let mut out = vec![T::truncate(1); width];
        modular_sum(clients, modulus as u128, &mut out, machine).unwrap();
        assert_eq!(out, expected, "{width} columns on {machine:?}");
    });
}

fn check_type<T: Integer>() {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(T::MAX);
    for (rows, width) in SIZES {
        let len = rows * width;
        let any = Vec::from_iter((0..len).map(|_| T::truncate(random.next_u64())));
        check_modular(&any, width, (random.next_u64() % T::MAX + 1).into());
        check_modular(&any, width, i128::from(T::MAX) + 1);
        for extreme in [T::MAX, !T::MAX] {
            let values = vec![T::truncate(extreme); len];
            check_modular(&values, width, (T::MAX - 2).into());
            check_bounded(&values, width, u64::MAX);
            check_plain(&values, width);
        }

        let bound = T::MAX / (rows as u64 + 2);
        let small = (0..len).map(|_| T::truncate(random.next_u64() % (bound + 1)));
        let mut values = Vec::from_iter(small);
        check_bounded(&values, width, bound);
        check_plain(&values, width);
        for offender in [bound + 1, u64::MAX].into_iter().take(len) {
            values[random.next_u64() as usize % len] = T::truncate(offender);
            check_bounded(&values, width, bound);
        }
    }
}

macro_rules! for_each_type {
    ($($int:ident),*) => {$(
        #[test]
        fn $int() {
            check_type::<$int>();
        }
    )*};
}
for_each_type!(i8, u8, i16, u16, i32, u32, i64, u64);
