use fedcore_kernels::sampling::Generator;
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

fn key(seed: u64) -> [u8; 32] {
    let mut key = [0; 32];
    Xoshiro256PlusPlus::seed_from_u64(seed).fill_bytes(&mut key);
    key
}

fn draw(seed: u64, population: u64, k: usize, replace: bool) -> Vec<u64> {
    let (generator, mut out) = (Generator::new(key(seed)).unwrap(), vec![0; k]);
    if replace {
        generator.with_replacement(population, &mut out);
    } else {
        generator.without_replacement(population, &mut out).unwrap();
    }
    out
}

#[test]
fn the_generator_is_xoshiro256_plus_plus() {
    let mut ours = Generator::new(key(1)).unwrap();
    let mut reference = Xoshiro256PlusPlus::from_seed(key(1));
    assert!((0..1000).all(|_| ours.next_word() == reference.next_u64()));
    assert!(Generator::new([0; 32]).is_none());
}

#[test]
fn a_smaller_cohort_is_the_start_of_a_larger_one() {
    // Without replacement this also holds the sparse shuffle equal to the dense one.
    for (seed, replace) in (0..50).flat_map(|seed| [(seed, false), (seed, true)]) {
        assert_eq!(
            draw(seed, 200, 41, replace),
            draw(seed, 200, 200, replace)[..41]
        );
    }
}

#[test]
fn large_populations_are_unbiased() {
    // Without rejection, half of the draws below 3 * 2^62 would be multiples of 3.
    for replace in [false, true] {
        let draws = draw(2, 3 << 62, 30_000, replace);
        let multiples = draws.iter().filter(|&draw| draw % 3 == 0).count();
        assert!(multiples.abs_diff(10_000) < 400, "{multiples}");
    }
}

#[test]
fn every_ordered_cohort_is_equally_likely() {
    for (replace, cohorts) in [(true, 64), (false, 24)] {
        let mut counts = [0_u32; 64];
        for seed in 0..1000 * cohorts {
            let cohort = draw(seed, 4, 3, replace);
            counts[cohort.iter().fold(0, |code, index| code * 4 + index) as usize] += 1;
        }
        let seen = Vec::from_iter(counts.into_iter().filter(|&count| count > 0));
        assert_eq!(seen.len() as u64, cohorts);
        assert!(
            seen.iter().all(|count| count.abs_diff(1000) < 140),
            "{seen:?}"
        );
    }
}
