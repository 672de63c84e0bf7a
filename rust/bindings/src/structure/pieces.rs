//! The values of a leaf, or some of them, in a form that the kernels read.

use std::io;
use std::path::PathBuf;

use fedcore_kernels::machine::Machine;
use fedcore_kernels::values::{Format, Run, Source, Tolerance, distance};
use numpy::npyffi::NPY_TYPES;
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::Object;
use super::dlpack::Exchange;
use super::inspect::dtype_number;
use crate::bulk::run_bulk;

type Array<'py> = Bound<'py, PyUntypedArray>;

pub enum Piece<'py> {
    Array(Array<'py>, Format),
    /// With the exchange of its class.
    Tensor(Object<'py>, Exchange),
    File((PathBuf, u64, usize), Format),
}

impl<'py> Piece<'py> {
    /// From a `Piece` of `fedcore.structure.values`.
    pub fn from_python(piece: &Object<'py>) -> PyResult<Self> {
        let (name, data): (Bound<'_, PyString>, Object<'py>) = piece.extract()?;
        let format = match name.to_str()? {
            "bfloat16" => Format::BFloat16,
            "float16" => Format::Float16,
            "float32" => Format::Float32,
            "float64" => Format::Float64,
            "exact" => Format::Exact,
            other => return Err(PyValueError::new_err(format!("no kernel reads {other}"))),
        };
        Ok(match data.extract() {
            Ok(region) => Self::File(region, format),
            Err(_) => Self::Array(data.cast_into()?, format),
        })
    }

    /// A whole array of NumPy's own floats.
    pub fn of_floats(array: &Array<'py>) -> Option<Self> {
        use NPY_TYPES::*;
        let formats = [
            (NPY_FLOAT, Format::Float32),
            (NPY_DOUBLE, Format::Float64),
            (NPY_HALF, Format::Float16),
        ];
        let number = dtype_number(array);
        let (_, format) = (formats.into_iter()).find(|(known, _)| *known as i32 == number)?;
        Some(Self::Array(array.clone(), format))
    }

    /// `None` if the numbers have gaps, are out of order or are not in the CPU's memory.
    ///
    /// As with NumPy's and PyTorch's own functions, no other thread may change them meanwhile.
    pub fn run(&self) -> Option<Run<'_>> {
        let (bytes, format) = match self {
            Self::File((path, offset, length), format) => {
                let (source, format) = (Source::File(path, *offset, *length), *format);
                return Some(Run { source, format });
            }
            // SAFETY: the exchange is that of the tensor's class, and is done with at once.
            Self::Tensor(tensor, exchange) => unsafe { exchange.describe(tensor) }?.floats()?,
            Self::Array(array, format) => {
                let dtype = array.dtype();
                if !array.is_c_contiguous() || dtype.is_native_byteorder() == Some(false) {
                    return None;
                }
                // SAFETY: the array is live.
                let start = unsafe { (*array.as_array_ptr()).fields.data.cast_const().cast() };
                let length = array.len() * dtype.itemsize();
                (std::ptr::slice_from_raw_parts(start, length), *format)
            }
        };
        let source = Source::Memory(match bytes.len() {
            0 => &[],
            // SAFETY: an array or tensor without gaps owns so many bytes, and `self` keeps it alive.
            _ => unsafe { &*bytes },
        });
        Some(Run { source, format })
    }
}

pub fn out_of_reach() -> io::Error {
    io::Error::other("its values changed their layout while they were read")
}

/// How many pairs of floats are not close, the largest gap, and which sides have NaN and infinity.
#[pyfunction]
pub fn measure_distance<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    relative: f64,
    absolute: f64,
) -> PyResult<(u64, f64, [bool; 2], [bool; 2])> {
    let pieces = (Piece::from_python(a)?, Piece::from_python(b)?);
    let (left, right) = pieces
        .0
        .run()
        .zip(pieces.1.run())
        .ok_or_else(out_of_reach)?;
    let (bytes, tolerance) = (
        left.bytes() + right.bytes(),
        Tolerance { relative, absolute },
    );
    let found = run_bulk(a.py(), bytes, || {
        distance(left, right, tolerance, Machine::for_input(2 * bytes))
    })?;
    Ok((
        found.count,
        found.largest,
        found.has_nan,
        found.has_infinity,
    ))
}
