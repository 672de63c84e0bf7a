//! How numbers lie in bytes, in this machine's byte order.

/// So many numbers are widened at a time. They stay in the first cache.
pub const BLOCK: usize = 512;
/// Independent running totals, which become the lanes of vectors.
pub const LANES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    BFloat16,
    Float16,
    Float32,
    Float64,
    /// Bytes that hold no floats, and count as zeros.
    Exact,
}

impl Format {
    pub fn width(self) -> usize {
        match self {
            Self::Exact => 1,
            Self::BFloat16 | Self::Float16 => 2,
            Self::Float32 => 4,
            Self::Float64 => 8,
        }
    }

    /// Adding one to an exponent carries into the sign only if all its bits are set, as they are
    /// in NaN and infinity. So one loop over 64-bit words serves every format.
    #[inline(always)]
    pub(super) fn is_finite(self, bytes: &[u8]) -> bool {
        let exponents: u64 = match self {
            Self::BFloat16 => 0x7F80_7F80_7F80_7F80,
            Self::Float16 => 0x7C00_7C00_7C00_7C00,
            Self::Float32 => 0x7F80_0000_7F80_0000,
            Self::Float64 => 0x7FF0_0000_0000_0000,
            Self::Exact => return true,
        };
        let (ones, signs) = (exponents & !(exponents << 1), exponents << 1 & !exponents);
        let carry = |word: u64| (word & exponents) + ones;
        // Memory delivers four streams side by side sooner than one.
        let (all, _) = bytes.as_chunks::<8>();
        let length = all.len() / 4;
        let quarters: [_; 4] = std::array::from_fn(|n| &all[n * length..][..length]);
        let mut carries = 0;
        for at in 0..length {
            for quarter in quarters {
                carries |= carry(u64::from_ne_bytes(quarter[at]));
            }
        }
        let (rest, last) = words(&bytes[32 * length..]);
        rest.chain(last)
            .fold(carries, |all, word| all | carry(word))
            & signs
            == 0
    }

    /// Fills `block` with the numbers in `bytes`, and then with zeros.
    #[inline(always)]
    pub(super) fn widen(self, bytes: &[u8], block: &mut [f64; BLOCK]) {
        #[inline(always)]
        fn each<const N: usize>(bytes: &[u8], block: &mut [f64], read: impl Fn([u8; N]) -> f64) {
            let numbers = bytes.as_chunks().0;
            for (wide, number) in block.iter_mut().zip(numbers) {
                *wide = read(*number);
            }
            block[numbers.len()..].fill(0.0);
        }
        let half = |number| u32::from(u16::from_ne_bytes(number));
        match self {
            Self::BFloat16 => each(bytes, block, |n| f32::from_bits(half(n) << 16).into()),
            Self::Float16 => each(bytes, block, |n| from_float16(half(n)).into()),
            Self::Float32 => each(bytes, block, |n| f32::from_ne_bytes(n).into()),
            Self::Float64 => each(bytes, block, f64::from_ne_bytes),
            Self::Exact => block.fill(0.0),
        }
    }
}

/// The whole 64-bit words, and the rest filled up with zeros.
#[inline(always)]
pub fn words(bytes: &[u8]) -> (impl Iterator<Item = u64>, Option<u64>) {
    let (words, rest) = bytes.as_chunks();
    let last = (!rest.is_empty()).then(|| {
        let mut last = [0; 8];
        last[..rest.len()].copy_from_slice(rest);
        u64::from_ne_bytes(last)
    });
    (words.iter().map(|word| u64::from_ne_bytes(*word)), last)
}

#[inline(always)]
fn from_float16(bits: u32) -> f32 {
    const SMALLEST: f32 = 1.0 / (1 << 24) as f32;
    let (sign, size) = ((bits & 0x8000) << 16, bits & 0x7FFF);
    let subnormal = (size as i32 as f32 * SMALLEST).to_bits();
    // The exponents' biases differ by 112, and their largest values by 224.
    let shift = if size < 0x7C00 { 112 << 23 } else { 224 << 23 };
    let normal = (size << 13) + shift;
    f32::from_bits(sign | if size < 0x400 { subnormal } else { normal })
}
