//! What the walkers assume of CPython beyond its public API: the GIL, and a few layouts.

use std::ops::Deref;

pub use fedcore_kernels::machine::prefetch;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::Object;

/// Data that is touched only with the GIL held, and so needs no atomic operations.
pub struct UnderGil<T>(pub T);

// SAFETY: the module declares that it uses the GIL, which a free-threaded Python then turns on. A
// value of this type is reached only from calls, traversals and deallocations made by Python, and
// none is in mid-update when Python code runs, which is the only time that the GIL changes hands.
unsafe impl<T> Send for UnderGil<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for UnderGil<T> {}

impl<T> Deref for UnderGil<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// A number that only `value`'s class has and that changes when the class does, with its low byte
/// clear. A class has none until an attribute is first looked up on it.
///
/// CPython zeroes `tp_version_tag` when the class is modified, and from 3.11 never reuses one.
/// Registering the class as a `Mapping` or `Sequence` changes only its flags.
#[inline(always)]
pub fn class_stamp(value: &Object<'_>) -> Option<u64> {
    let class = value.get_type_ptr();
    // SAFETY: a live object's class is live, and the GIL keeps it from changing under the read.
    let (tag, flags) = unsafe { ((*class).tp_version_tag, (*class).tp_flags) };
    let registered = (flags & (ffi::Py_TPFLAGS_SEQUENCE | ffi::Py_TPFLAGS_MAPPING)) as u32;
    // In 3.10, `sys._clear_type_cache` starts the tags again, so part of the address joins them.
    let address = if cfg!(Py_3_11) {
        0
    } else {
        (class.addr() as u32 >> 3) << 15
    };
    (tag != 0).then(|| u64::from(tag) << 32 | u64::from(address | registered << 8))
}

/// Whether anything holds `value` besides its container and the walk's copy of that container.
///
/// Python does not promise exact counts. One too high costs only a table entry.
#[inline]
pub fn is_shared(value: &Object<'_>) -> bool {
    // SAFETY: the object is live.
    unsafe { ffi::Py_REFCNT(value.as_ptr()) > 2 }
}

/// Starts loading a dict's table, which lies apart from the dict, ahead of a visit. Waiting for
/// these tables is otherwise most of the time that a walk over many small dicts takes.
#[inline(always)]
pub fn prefetch_entries(value: &Object<'_>) {
    if let Ok(dict) = value.cast_exact::<PyDict>() {
        // SAFETY: the object is a live dict.
        let table = unsafe {
            (*dict.as_ptr().cast::<ffi::PyDictObject>())
                .ma_keys
                .cast::<u8>()
        };
        (0..4).for_each(|line| prefetch(table.wrapping_add(64 * line)));
    }
}

/// The word after an object's header, or null. A PyTorch tensor has its `TensorImpl` there.
#[inline(always)]
pub fn first_field(value: &Object<'_>) -> *const *const u8 {
    let header = size_of::<ffi::PyObject>();
    // SAFETY: the object is live, and its class's size says that it has a word after its header.
    unsafe {
        if ((*value.get_type_ptr()).tp_basicsize as usize) < header + size_of::<usize>() {
            return std::ptr::null();
        }
        value
            .as_ptr()
            .byte_add(header)
            .cast::<*const *const u8>()
            .read()
    }
}

/// Starts loading a string, whose text starts after its header, often in the next cache line.
#[inline(always)]
pub fn prefetch_text(text: *const ffi::PyObject) {
    prefetch(text);
    prefetch(text.wrapping_byte_add(size_of::<ffi::PyASCIIObject>()));
}

/// Compares the text of two strings. Short Latin-1 ones, as most names are, cost no call.
#[inline(always)]
pub fn same_text(a: &Bound<'_, PyString>, b: &Bound<'_, PyString>) -> bool {
    let (a, b) = (a.as_ptr(), b.as_ptr());
    // SAFETY: both are live strings, for which the comparison cannot fail. One of the one-byte kind
    // has a byte of data for each character; before 3.12, one that is not ready has another kind.
    // PyO3 reads the kind rightly on little-endian targets.
    unsafe {
        #[cfg(target_endian = "little")]
        if [a, b]
            .iter()
            .all(|&text| ffi::PyUnicode_KIND(text) == ffi::PyUnicode_1BYTE_KIND)
        {
            let [a, b] = [a, b].map(|text| {
                let length = ffi::PyUnicode_GET_LENGTH(text) as usize;
                std::slice::from_raw_parts(ffi::PyUnicode_1BYTE_DATA(text).cast_const(), length)
            });
            return a.len() == b.len() && if a.len() < 8 { a.iter().eq(b) } else { a == b };
        }
        ffi::PyUnicode_Compare(a, b) == 0
    }
}
