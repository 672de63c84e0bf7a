//! Cutting, shuffling and copying clients' rows. The callers pass contiguous arrays.

use fedcore_kernels::rows::{self, OutOfBounds, Population, Tables};
use fedcore_kernels::shuffling;
use fedcore_kernels::turns::Sequences;
use numpy::{
    PyArray1, PyArrayDescrMethods, PyReadonlyArray1, PyReadwriteArray1, PyUntypedArray,
    PyUntypedArrayMethods,
};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

use crate::bulk::run_bulk;

type Indices<'py> = PyReadonlyArray1<'py, i64>;
/// The fields of a `Population`.
type Runs<'py> = (Indices<'py>, Indices<'py>, Option<Indices<'py>>);
type Arrays<'py> = Vec<Bound<'py, PyArray1<i64>>>;

fn out_of_bounds(_: OutOfBounds) -> PyErr {
    PyIndexError::new_err("A client or a row is out of range.")
}

fn population_of<'a>((starts, counts, order): &'a Runs<'_>) -> PyResult<Population<'a>> {
    Ok(Population {
        starts: starts.as_slice()?,
        counts: counts.as_slice()?,
        order: order.as_ref().map(|order| order.as_slice()).transpose()?,
    })
}

fn arrays<const N: usize>(py: Python<'_>, all: [Vec<i64>; N]) -> Arrays<'_> {
    all.map(|items| PyArray1::from_vec(py, items)).into()
}

/// Shuffles each client's `items` as `tf.data` does. Five `settings` for each are its number of
/// items, its buffer, its two seeds, and the number of its pass, which is -1 if all are alike.
#[pyfunction]
fn shuffle_each(mut items: PyReadwriteArray1<i64>, settings: Indices) -> PyResult<()> {
    let (py, mut items, settings) = (items.py(), items.as_slice_mut()?, settings.as_slice()?);
    run_bulk(py, size_of_val(items), || {
        for &[count, buffer, seed, seed2, pass] in settings.as_chunks().0 {
            let own = items.split_off_mut(..count as usize).ok_or(OutOfBounds)?;
            let seeds = [seed as u64, seed2 as u64];
            let seeds = u64::try_from(pass).map_or(seeds, |n| shuffling::seeds_of_pass(seeds, n));
            shuffling::shuffle_through_buffer(own, buffer as usize, seeds);
        }
        Ok(())
    })
    .map_err(out_of_bounds)
}

/// Fills `out` with the first `most` rows of each client, shuffled if there are `streams`.
#[pyfunction]
fn client_rows<'py>(
    population: Runs<'py>,
    clients: Indices<'py>,
    most: usize,
    streams: Option<PyReadonlyArray1<'py, u64>>,
    mut out: PyReadwriteArray1<'py, i64>,
) -> PyResult<()> {
    let population = population_of(&population)?;
    let streams = streams.as_ref().map(|all| all.as_slice()).transpose()?;
    let (py, clients, out) = (clients.py(), clients.as_slice()?, out.as_slice_mut()?);
    run_bulk(py, size_of_val(out), || {
        population.rows(clients, most, streams, out)
    })
    .map_err(out_of_bounds)
}

/// The starts, the stops and each run's number of pieces. One size serves all the runs.
#[pyfunction]
fn cut_runs<'py>(
    firsts: Indices<'py>,
    counts: Indices<'py>,
    sizes: Indices<'py>,
) -> PyResult<Arrays<'py>> {
    let (py, firsts, counts) = (firsts.py(), firsts.as_slice()?, counts.as_slice()?);
    let sizes = sizes.as_slice()?.iter().copied().cycle();
    let pieces = run_bulk(py, size_of_val(firsts), || rows::cut(firsts, counts, sizes));
    Ok(arrays(py, pieces))
}

/// The clients in groups whose elements have the same `shapes`, and where each group ends.
#[pyfunction]
fn group_by_shapes<'py>(elements: Runs<'py>, shapes: Indices<'py>) -> PyResult<Arrays<'py>> {
    let (py, elements, shapes) = (shapes.py(), population_of(&elements)?, shapes.as_slice()?);
    let sequences = Sequences { elements, shapes };
    let groups = run_bulk(py, size_of_val(shapes), || sequences.groups());
    Ok(arrays(py, groups.map_err(out_of_bounds)?))
}

/// The elements, the members and the edges of the turns in which `clients` take their steps.
#[pyfunction]
fn plan_turns<'py>(
    elements: Runs<'py>,
    shapes: Indices<'py>,
    clients: Indices<'py>,
) -> PyResult<Arrays<'py>> {
    let (py, elements, shapes) = (shapes.py(), population_of(&elements)?, shapes.as_slice()?);
    let (sequences, clients) = (Sequences { elements, shapes }, clients.as_slice()?);
    let turns = run_bulk(py, size_of_val(clients), || sequences.turns(clients));
    let turns = turns.map_err(out_of_bounds)?;
    Ok(arrays(py, [turns.elements, turns.members, turns.edges]))
}

/// Arrays whose bytes are found once, however often rows are taken from them.
#[pyclass(frozen, module = "fedcore._core")]
struct RowTables {
    bytes: Vec<&'static [u8]>,
    _owners: Vec<Py<PyUntypedArray>>,
}

#[pymethods]
impl RowTables {
    /// None unless all the `tables` are contiguous arrays of numbers.
    #[staticmethod]
    fn of(tables: Vec<Bound<'_, PyAny>>) -> Option<Self> {
        let (mut bytes, mut _owners) = (Vec::new(), Vec::new());
        for table in tables {
            let array = table.cast_into::<PyUntypedArray>().ok()?;
            if !array.is_c_contiguous() || array.dtype().has_object() {
                return None;
            }
            let size = array.len() * array.dtype().itemsize();
            // SAFETY: a contiguous array has so many bytes at `data`, which NumPy never leaves
            // null. The slice stays in this object, whose reference keeps the array alive and
            // from being resized. Tables are not written to once they have been handed over.
            bytes.push(unsafe {
                std::slice::from_raw_parts((*array.as_array_ptr()).fields.data.cast(), size)
            });
            _owners.push(array.unbind());
        }
        Some(Self { bytes, _owners })
    }

    /// Fills `out` with runs of rows of `width` bytes; without `stops`, of one row each.
    fn take_runs(
        &self,
        width: usize,
        order: Option<Indices>,
        starts: Indices,
        stops: Option<Indices>,
        mut out: PyReadwriteArray1<u8>,
    ) -> PyResult<()> {
        let (py, tables, starts) = (out.py(), &self.bytes, starts.as_slice()?);
        let tables = Tables { tables, width };
        let order = order.as_ref().map(|order| order.as_slice()).transpose()?;
        let stops = stops.as_ref().map(|stops| stops.as_slice()).transpose()?;
        let (starts, out) = (starts.iter().copied(), out.as_slice_mut()?);
        run_bulk(py, out.len(), || match stops {
            Some(stops) => tables.take(starts.zip(stops.iter().copied()), order, out),
            None => tables.take(starts.map(|row| (row, row.wrapping_add(1))), order, out),
        })
        .map_err(out_of_bounds)
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("ROW_BITS", rows::ROW_BITS)?;
    module.add_function(wrap_pyfunction!(shuffle_each, module)?)?;
    module.add_function(wrap_pyfunction!(client_rows, module)?)?;
    module.add_function(wrap_pyfunction!(cut_runs, module)?)?;
    module.add_function(wrap_pyfunction!(group_by_shapes, module)?)?;
    module.add_function(wrap_pyfunction!(plan_turns, module)?)?;
    module.add_class::<RowTables>()
}
