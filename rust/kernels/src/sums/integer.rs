//! The eight integer types, and the wider lanes in which their sums are exact.

use std::fmt::Debug;

/// How many values one lane can take without overflowing.
pub const LANE_CAPACITY: usize = 1 << 15;

/// A running sum that vector instructions can update.
pub trait Lane: Copy + Default + Send {
    fn plus(self, other: Self) -> Self;
    fn exact(self) -> i128;
}

macro_rules! plain_lanes {
    ($($lane:ty),*) => {$(
        impl Lane for $lane {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn exact(self) -> i128 {
                self.into()
            }
        }
    )*};
}
plain_lanes!(i32, i64);

/// A sum of 64-bit values. There are no 128-bit vector lanes, but the sum of the upper halves
/// tells how often the whole sum wrapped.
#[derive(Clone, Copy, Default)]
pub struct Halves {
    wrapped: u64,
    upper: i64,
}

impl Lane for Halves {
    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        Self {
            wrapped: self.wrapped.wrapping_add(other.wrapped),
            upper: self.upper + other.upper,
        }
    }

    #[inline(always)]
    fn exact(self) -> i128 {
        let lower = self.wrapped.wrapping_sub((self.upper as u64) << 32);
        (i128::from(self.upper) << 32) + i128::from(lower)
    }
}

mod private {
    pub trait Sealed {}
}

/// A primitive integer of at most 64 bits. Every bit pattern is a valid value.
pub trait Integer:
    Copy + Debug + Default + Ord + Into<i128> + Send + Sync + private::Sealed
{
    type Lane: Lane;
    type Unsigned: Copy + Default + Ord + Into<u64>;
    const MAX: u64;

    fn lane(self) -> Self::Lane;
    /// The same bits without a sign, so that one comparison also catches negative values.
    fn unsigned(self) -> Self::Unsigned;
    fn swap_bytes(self) -> Self;
    /// The low bits of `value`.
    fn truncate(value: u64) -> Self;
}

macro_rules! integers {
    ($($int:ty, $unsigned:ty, $lane:ty, |$value:ident| $widen:expr;)*) => {$(
        impl private::Sealed for $int {}

        impl Integer for $int {
            type Lane = $lane;
            type Unsigned = $unsigned;
            const MAX: u64 = <$int>::MAX as u64;

            #[inline(always)]
            fn lane(self) -> $lane {
                let $value = self;
                $widen
            }

            #[inline(always)]
            fn unsigned(self) -> $unsigned {
                self as $unsigned
            }

            #[inline(always)]
            fn swap_bytes(self) -> Self {
                <$int>::swap_bytes(self)
            }

            #[inline(always)]
            fn truncate(value: u64) -> Self {
                value as $int
            }
        }
    )*};
}

integers! {
    i8, u8, i32, |value| value.into();
    u8, u8, i32, |value| value.into();
    i16, u16, i32, |value| value.into();
    u16, u16, i32, |value| value.into();
    i32, u32, i64, |value| value.into();
    u32, u32, i64, |value| value.into();
    i64, u64, Halves, |value| Halves { wrapped: value as u64, upper: value >> 32 };
    u64, u64, Halves, |value| Halves { wrapped: value, upper: (value >> 32) as i64 };
}
