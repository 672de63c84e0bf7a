use fedcore_kernels::machine::Machine;
use fedcore_kernels::values::{
    Depth, Format, Run, Source, Summary, Tolerance, distance, summarize,
};

const ALL: Depth = Depth {
    sizes: true,
    hash: true,
};

fn run(bytes: &[u8], format: Format) -> Run<'_> {
    Run {
        source: Source::Memory(bytes),
        format,
    }
}

fn summaries(runs: &[(&[u8], Format)], depth: Depth, machine: Machine) -> Vec<Summary> {
    let runs: Vec<_> = runs
        .iter()
        .map(|&(bytes, format)| (run(bytes, format), 0))
        .collect();
    summarize(&runs, depth, machine)
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

#[test]
fn every_number_of_two_bytes_is_read_as_its_definition_says() {
    for (format, fraction_bits, bias) in [(Format::BFloat16, 7, 127), (Format::Float16, 10, 15)] {
        let numbers: Vec<_> = (0..=u16::MAX).map(u16::to_ne_bytes).collect();
        let runs: Vec<_> = numbers.iter().map(|n| (&n[..], format)).collect();
        for (bits, found) in (0_i32..).zip(summaries(&runs, ALL, Machine::new(2, true))) {
            let (exponent, fraction) = (
                (bits & 0x7FFF) >> fraction_bits,
                bits % (1 << fraction_bits),
            );
            let is_special = exponent == 2 * bias + 1;
            let digits = f64::from(fraction + (exponent.min(1) << fraction_bits));
            let size = digits * 2_f64.powi(exponent.max(1) - bias - fraction_bits);
            assert_eq!(found.has_nan, is_special && fraction != 0);
            assert_eq!(found.has_infinity, is_special && fraction == 0);
            assert_eq!(found.has_nonzero, size != 0.0);
            assert_eq!(found.squares, if is_special { 0.0 } else { size * size });
        }
    }
}

#[test]
fn one_bad_number_is_found_at_any_place() {
    for machine in [Machine::new(1, false), Machine::new(3, true)] {
        for length in [1, 7, 64, 131, 140_001] {
            for place in (0..length).step_by(length / 150 + 1).chain([length - 1]) {
                let value = |at| if at == place { f64::NEG_INFINITY } else { 3e38 };
                let wide: Vec<_> = (0..length).flat_map(|at| value(at).to_ne_bytes()).collect();
                let narrow = (0..length).flat_map(|at| (value(at) as f32).to_ne_bytes());
                let narrow: Vec<_> = narrow.collect();
                let runs = [
                    (&wide[..], Format::Float64),
                    (&wide[..8 * place], Format::Float64),
                    (&narrow[..], Format::Float32),
                    (&narrow[4 * (place + 1)..], Format::Float32),
                ];
                let found = summaries(&runs, Depth::default(), machine);
                let infinite: Vec<_> = found.iter().map(|found| found.has_infinity).collect();
                assert_eq!(infinite, [true, false, true, false]);
            }
        }
    }
}

#[test]
fn hashes_of_parts_add_up_and_tell_places_apart() {
    let bytes: Vec<_> = (0..600_003_u32).map(|at| (at % 251) as u8).collect();
    let (head, tail) = bytes.split_at(8 * 40_001);
    let runs = [(&bytes[..], 0), (head, 0), (tail, 40_001), (&bytes[..], 1)];
    let runs = runs.map(|(bytes, place)| (run(bytes, Format::Exact), place));
    let found = summarize(&runs, ALL, Machine::new(3, true));
    let hashes: Vec<_> = found.into_iter().map(|found| found.unwrap().hash).collect();
    assert_eq!(hashes[0], hashes[1].wrapping_add(hashes[2]));
    assert_ne!(hashes[0], hashes[3]);
}

#[test]
fn a_distance_counts_what_a_plain_loop_counts() {
    let a: Vec<_> = (0..100_003).map(|at| (at % 1000) as f32).collect();
    let b: Vec<_> = (0..)
        .zip(&a)
        .map(|(at, &x)| f64::from(x) + f64::from(at % 7))
        .collect();
    let gaps = a.iter().zip(&b).map(|(&x, y)| (y, y - f64::from(x)));
    let count = gaps.filter(|(y, gap)| *gap > 1.5 + 0.01 * *y).count() as u64;
    let a: Vec<_> = a.iter().flat_map(|x| x.to_ne_bytes()).collect();
    let b: Vec<_> = b.iter().flat_map(|x| x.to_ne_bytes()).collect();
    let (a, b) = (run(&a, Format::Float32), run(&b, Format::Float64));
    let tolerance = Tolerance {
        relative: 0.01,
        absolute: 1.5,
    };
    for machine in [Machine::new(1, false), Machine::new(3, true)] {
        let found = distance(a, b, tolerance, machine).unwrap();
        assert_eq!((found.count, found.largest), (count, 6.0));
    }
}
