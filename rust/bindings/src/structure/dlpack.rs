//! Looks at a tensor through DLPack's C exchange API, which makes no Python object.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use fedcore_kernels::values::Format;
use pyo3::ffi;
use pyo3::prelude::*;

use super::Object;
use super::cpython::{first_field, prefetch};

const CPU: i32 = 1;

/// `DLTensor`. Its pointers are borrowed from the tensor, until Python code next runs.
#[repr(C)]
pub struct Tensor {
    data: *const u8,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Describe = unsafe extern "C" fn(*mut c_void, *mut Tensor) -> c_int;

/// `DLPackExchangeAPI`, as far as it is used.
#[repr(C)]
struct Table {
    version: [u32; 2],
    unused: [*const c_void; 4],
    describe: Option<Describe>,
}

#[derive(Clone, Copy)]
pub struct Exchange {
    describe: Describe,
    /// Whether the class's instances start with a pointer to PyTorch's `TensorImpl`.
    has_impl: bool,
}

impl Exchange {
    /// Of `example`'s `__dlpack_c_exchange_api__`, if that has a version which is known here.
    pub fn from_capsule(capsule: &Object<'_>, example: &Object<'_>) -> Option<Self> {
        let address = example
            .getattr("_cdata")
            .and_then(|at| at.extract::<usize>());
        let has_impl = address.is_ok_and(|at| at != 0 && at == first_field(example).addr());
        let name = c"dlpack_exchange_api".as_ptr();
        // SAFETY: a capsule of this name holds a table that lives as long as the process, starts
        // with its version, and has this layout throughout version 1.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule.as_ptr(), name) == 0 {
                return None;
            }
            let table = ffi::PyCapsule_GetPointer(capsule.as_ptr(), name).cast::<Table>();
            let describe = ((*table).version[0] == 1).then(|| (*table).describe)??;
            Some(Self { describe, has_impl })
        }
    }

    /// Starts loading what `describe` will wait for: a tensor's fields, or later its storage's.
    ///
    /// # Safety
    /// `value` must be of the class that gave the capsule.
    #[inline(always)]
    pub unsafe fn prefetch(self, value: &Object<'_>, storage: bool) {
        let fields = first_field(value);
        if !self.has_impl || fields.is_null() {
            return;
        }
        if storage {
            // SAFETY: a `TensorImpl` is far longer than three words. The third is only a hint.
            prefetch(unsafe { fields.add(2).read() }.wrapping_add(16));
        } else {
            (0..4).for_each(|line| prefetch(fields.wrapping_byte_add(64 * line)));
        }
    }

    /// `None` for a tensor that DLPack cannot describe, such as a sparse one.
    ///
    /// # Safety
    /// `value` must be of the class that gave the capsule, and the result must be dropped before
    /// any Python code runs.
    #[inline(always)]
    pub unsafe fn describe(self, value: &Object<'_>) -> Option<Tensor> {
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: the function fills the tensor if it returns 0, and else sets an error.
        unsafe {
            if (self.describe)(value.as_ptr().cast(), tensor.as_mut_ptr()) == 0 {
                return Some(tensor.assume_init());
            }
        }
        drop(PyErr::take(value.py()));
        None
    }
}

impl Tensor {
    /// A number for its dtype, which is negative and so never one of NumPy's.
    #[inline(always)]
    pub fn dtype_number(&self) -> c_int {
        !(c_int::from(self.code) << 16
            | c_int::from(self.bits) << 8
            | c_int::from(self.lanes as u8))
    }

    #[inline(always)]
    pub fn shape(&self) -> &[i64] {
        self.per_axis(self.shape)
    }

    #[inline(always)]
    fn per_axis(&self, numbers: *const i64) -> &[i64] {
        if self.rank <= 0 || numbers.is_null() {
            return &[];
        }
        // SAFETY: the shape and the strides have a number for each axis.
        unsafe { std::slice::from_raw_parts(numbers, self.rank as usize) }
    }

    /// Its floats, if they lie in the CPU's memory in C order with no gaps.
    pub fn floats(&self) -> Option<(*const [u8], Format)> {
        let format = match (self.code, self.bits, self.lanes) {
            (2, 16, 1) => Format::Float16,
            (2, 32, 1) => Format::Float32,
            (2, 64, 1) => Format::Float64,
            (4, 16, 1) => Format::BFloat16,
            _ => return None,
        };
        let (strides, mut count) = (self.per_axis(self.strides), 1_i64);
        for (axis, &size) in self.shape().iter().enumerate().rev() {
            if size != 1 && strides.get(axis).is_some_and(|&stride| stride != count) {
                return None;
            }
            count = count.checked_mul(size)?;
        }
        let start = self.data.wrapping_add(self.byte_offset as usize);
        let length = usize::try_from(count).ok()?.checked_mul(format.width())?;
        (self.device[0] == CPU && !self.data.is_null())
            .then(|| (std::ptr::slice_from_raw_parts(start, length), format))
    }
}
