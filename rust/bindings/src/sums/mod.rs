//! The exact sums on NumPy arrays. `fedcore.kernels` is the public face of the secure ones.

mod arrays;

use fedcore_kernels::sums::{self, Integer, Machine, SumError};
use numpy::{Element, PyArrayDescrMethods, PyArrayMethods};
use pyo3::exceptions::{PyException, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};

use crate::bulk::{run_bulk, uninitialized};
use arrays::Input;

pyo3::create_exception!(
    fedcore._core,
    OutOfRange,
    PyException,
    "Carries the client, index and value of the first input outside the bound."
);

enum Operation<'a, 'py> {
    Checked,
    Bounded(u64),
    Modular(&'a Bound<'py, PyInt>),
}

/// Sums any values. `convert(item, client)` is called on what is no `ndarray`.
#[pyfunction]
fn checked_sum<'py>(
    values: &Bound<'py, PyAny>,
    convert: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    dispatch(&Input::read(values, convert)?, Operation::Checked)
}

/// Sums values in `[0, max_input]`. `convert(item, client)` is called on what is no `ndarray`.
#[pyfunction]
fn bounded_sum<'py>(
    values: &Bound<'py, PyAny>,
    max_input: u64,
    convert: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    dispatch(
        &Input::read(values, convert)?,
        Operation::Bounded(max_input),
    )
}

/// Sums values modulo `modulus`. `convert(item, client)` is called on what is no `ndarray`.
#[pyfunction]
fn modular_sum<'py>(
    values: &Bound<'py, PyAny>,
    modulus: &Bound<'py, PyInt>,
    convert: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    dispatch(&Input::read(values, convert)?, Operation::Modular(modulus))
}

fn dispatch<'py>(input: &Input<'py>, operation: Operation) -> PyResult<Bound<'py, PyAny>> {
    match (input.dtype.kind(), input.dtype.itemsize()) {
        (b'i', 1) => sum::<i8>(input, operation),
        (b'i', 2) => sum::<i16>(input, operation),
        (b'i', 4) => sum::<i32>(input, operation),
        (b'i', 8) => sum::<i64>(input, operation),
        (b'u', 1) => sum::<u8>(input, operation),
        (b'u', 2) => sum::<u16>(input, operation),
        (b'u', 4) => sum::<u32>(input, operation),
        (b'u', 8) => sum::<u64>(input, operation),
        _ => Err(PyTypeError::new_err(format!(
            "values: expected an integer dtype, found {}.",
            input.dtype
        ))),
    }
}

fn sum<'py, T: Integer + Element>(
    input: &Input<'py>,
    operation: Operation,
) -> PyResult<Bound<'py, PyAny>> {
    let py = input.py();
    let clients = input.clients::<T>();
    let width = clients.width();
    let bytes = input.count.saturating_mul(width * size_of::<T>());
    let machine = Machine::for_input(bytes);
    let totals = uninitialized::<T>(py, width)?;
    // SAFETY: nothing else refers to the new array, and the kernel only writes to it.
    let out = unsafe { totals.as_slice_mut() }?;
    let outcome = match operation {
        Operation::Checked => run_bulk(py, bytes, || sums::checked_sum(&clients, out, machine)),
        Operation::Bounded(max) => {
            run_bulk(py, bytes, || sums::bounded_sum(&clients, max, out, machine))
        }
        Operation::Modular(modulus) => match modulus.extract() {
            Ok(modulus) => run_bulk(py, bytes, || {
                sums::modular_sum(&clients, modulus, out, machine)
            }),
            Err(_) => Err(SumError::Modulus),
        },
    };
    match outcome {
        Ok(()) => unflatten(totals.into_any(), &input.shape, &clients.memory_order()),
        Err(error) => Err(explain::<T>(error, input, operation)?),
    }
}

/// Gives `shape` to totals that were written with their axes in `order`.
fn unflatten<'py>(
    flat: Bound<'py, PyAny>,
    shape: &[usize],
    order: &[usize],
) -> PyResult<Bound<'py, PyAny>> {
    if shape.len() == 1 {
        return Ok(flat);
    }
    let stored: Vec<usize> = order.iter().map(|&axis| shape[axis]).collect();
    let stored = flat.call_method1("reshape", (stored,))?;
    if order.is_sorted() {
        return Ok(stored);
    }
    let mut inverse = Vec::from_iter(0..order.len());
    inverse.sort_by_key(|&place| order[place]);
    stored.call_method1("transpose", (inverse,))
}

fn explain<T: Integer + Element>(
    error: SumError,
    input: &Input,
    operation: Operation,
) -> PyResult<PyErr> {
    let dtype = T::get_dtype(input.py());
    Ok(match (error, operation) {
        (
            SumError::OutOfRange {
                client,
                mut position,
                value,
            },
            _,
        ) => {
            let mut index = input.shape.clone();
            for len in index.iter_mut().rev() {
                (*len, position) = (position % *len, position / *len);
            }
            OutOfRange::new_err((client, PyTuple::new(input.py(), index)?.unbind(), value))
        }
        (_, Operation::Modular(modulus)) => PyValueError::new_err(format!(
            "modulus: expected from 1 to {} for {dtype} values, found {modulus}.",
            u128::from(T::MAX) + 1
        )),
        (_, Operation::Checked | Operation::Bounded(_)) => PyOverflowError::new_err(format!(
            "The sum of {} clients does not fit {dtype}, whose maximum is {}. {}",
            input.count,
            T::MAX,
            match T::MAX {
                u64::MAX => "There is no wider dtype: split the values into high and low parts.",
                max if max == i64::MAX as u64 => "Use a dtype with a wider range: uint64.",
                _ => "Use a wider dtype, such as int64.",
            }
        )),
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("OutOfRange", module.py().get_type::<OutOfRange>())?;
    module.add_function(wrap_pyfunction!(checked_sum, module)?)?;
    module.add_function(wrap_pyfunction!(bounded_sum, module)?)?;
    module.add_function(wrap_pyfunction!(modular_sum, module)?)?;
    module.add_function(wrap_pyfunction!(arrays::uniform_arrays, module)?)
}
