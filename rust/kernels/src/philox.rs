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
