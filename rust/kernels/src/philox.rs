//! The random numbers of TensorFlow's shuffles and stateless ops.

use std::f64::consts::TAU;

/// Salmon and others' Philox4x32-10 as a stream of words, keyed as TensorFlow keys it.
pub struct Philox {
    key: [u32; 2],
    counter: u128,
    block: [u32; 4],
    used: usize,
}

impl Philox {
    pub fn new(key: u64, counter: u128) -> Self {
        Self {
            key: [key as u32, (key >> 32) as u32],
            counter,
            block: [0; 4],
            used: 4,
        }
    }

    pub fn next_word(&mut self) -> u32 {
        if self.used == 4 {
            (self.block, self.used) = (self.next_block(), 0);
        }
        self.used += 1;
        self.block[self.used - 1]
    }

    fn next_block(&mut self) -> [u32; 4] {
        let mut x: [u32; 4] = std::array::from_fn(|word| (self.counter >> (32 * word)) as u32);
        let mut key = self.key;
        for _ in 0..10 {
            let first = u64::from(x[0]) * 0xD251_1F53;
            let second = u64::from(x[2]) * 0xCD9E_8D57;
            x = [
                (second >> 32) as u32 ^ x[1] ^ key[0],
                second as u32,
                (first >> 32) as u32 ^ x[3] ^ key[1],
                first as u32,
            ];
            key = [
                key[0].wrapping_add(0x9E37_79B9),
                key[1].wrapping_add(0xBB67_AE85),
            ];
        }
        self.counter = self.counter.wrapping_add(1);
        x
    }

    /// Fills `out` with what `convert` makes of each block of four words.
    pub fn fill(mut self, out: &mut [u32], convert: impl Fn([u32; 4]) -> [u32; 4]) {
        let (blocks, rest) = out.as_chunks_mut();
        blocks.fill_with(|| convert(self.next_block()));
        if !rest.is_empty() {
            rest.copy_from_slice(&convert(self.next_block())[..rest.len()]);
        }
    }
}

fn below_one(word: u32) -> f32 {
    f32::from_bits(word & 0x7F_FFFF | 1f32.to_bits()) - 1.0
}

/// The bits of floats that are uniform from 0 to 1.
pub fn uniform(block: [u32; 4]) -> [u32; 4] {
    block.map(|word| below_one(word).to_bits())
}

/// The bits of floats of the standard normal distribution, by Box and Muller's transform.
pub fn normal(block: [u32; 4]) -> [u32; 4] {
    let pair = |first: u32, second: u32| {
        let radius = (-2.0 * below_one(first).max(1e-7).ln()).sqrt();
        let (sine, cosine) = ((TAU * f64::from(below_one(second))) as f32).sin_cos();
        [sine, cosine].map(|side| (side * radius).to_bits())
    };
    let ([a, b], [c, d]) = (pair(block[0], block[1]), pair(block[2], block[3]));
    [a, b, c, d]
}

/// Each Poisson number has so many of the stream's blocks to itself.
const BLOCKS_FOR_EACH: u128 = 256;

/// Fills `out` with numbers of the Poisson distribution. `rate` must be finite and not negative.
pub fn poisson(key: u64, counter: u128, rate: f64, out: &mut [i64]) {
    let sample = if rate < 10.0 {
        by_products
    } else {
        by_rejection
    };
    for (index, number) in out.iter_mut().enumerate() {
        let own = counter.wrapping_add(index as u128 * BLOCKS_FOR_EACH);
        *number = sample(Philox::new(key, own), rate);
    }
}

/// Two floats from 0 up to 1.
fn next_pair(stream: &mut Philox) -> [f64; 2] {
    let [a, b, c, d] = stream.next_block().map(u64::from);
    [(c, d), (a, b)].map(|(high, low)| f64::from_bits((high & 0xF_FFFF) << 32 | low | ONE) - 1.0)
}

const ONE: u64 = 1f64.to_bits();

/// Knuth's method: how many uniform factors keep their product above `exp(-rate)`.
fn by_products(mut stream: Philox, rate: f64) -> i64 {
    let (least, mut product) = ((-rate).exp(), 1.0);
    let factors = std::iter::repeat_with(|| next_pair(&mut stream)).flatten();
    let above = factors.take_while(|factor| {
        product *= factor;
        product > least
    });
    above.count() as i64
}

/// Hormann's transformed rejection with squeeze (1993).
fn by_rejection(mut stream: Philox, rate: f64) -> i64 {
    let b = 0.931 + 2.53 * rate.sqrt();
    let (a, scale) = (0.02483 * b - 0.059, 1.1239 + 1.1328 / (b - 3.4));
    loop {
        let [u, v] = next_pair(&mut stream);
        let edge = 0.5 - (u - 0.5).abs();
        let count = ((2.0 * a / edge + b) * (u - 0.5) + rate + 0.43).floor();
        let is_plain = edge >= 0.07 && v <= 0.9277 - 3.6224 / (b - 2.0);
        let is_under_curve = || {
            let height = (v * scale / (a / (edge * edge) + b)).ln();
            height <= -rate + count * rate.ln() - log_factorial(count)
        };
        if is_plain || (count >= 0.0 && (edge >= 0.013 || v <= edge) && is_under_curve()) {
            return count as i64;
        }
    }
}

/// From 18 up, where a factorial outgrows a float's integers, by Stirling's series.
fn log_factorial(n: f64) -> f64 {
    if n < 18.0 {
        return (2..=n as u32).map(f64::from).product::<f64>().ln();
    }
    let square = n * n;
    let series = (1.0 / 12.0 - (1.0 / 360.0 - 1.0 / (1260.0 * square)) / square) / n;
    n * (n.ln() - 1.0) + 0.5 * (TAU * n).ln() + series
}
