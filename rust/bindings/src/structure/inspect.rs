//! What a leaf is: an array, a plain value, another library's container, or unknown.
//!
//! `fedcore.structure.inspection` knows the libraries. Its answers are kept by class and by dtype,
//! so that most leaves need no call of it.

use std::ffi::c_int;
use std::rc::Rc;

use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyFloat, PyInt, PyString, PyTuple, PyType};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Object;
use super::dlpack::Exchange;
use super::fault::{class_name, text};
use super::kind::{Kind, kind_of};
use super::node::Node;
use super::trail::Address;

/// NumPy's limit.
const MAX_RANK: usize = 64;
/// Unpickled arrays and made-up classes never repeat, so what is kept of them is bounded.
const MAX_KEPT: usize = 256;

/// `None` is an unknown size.
pub type Sizes = SmallVec<[Option<i64>; 4]>;

#[derive(Clone)]
pub struct Dtype {
    pub name: Rc<str>,
    pub is_float: bool,
    /// Whether its values may be NaN or infinite.
    pub is_inexact: bool,
}

pub struct Array {
    pub dtype: Dtype,
    /// `None` is an unknown rank.
    pub shape: Option<Sizes>,
    /// Whether its items are objects that may hide arrays.
    pub is_opaque: bool,
}

impl Array {
    pub fn shape_text(&self) -> String {
        let Some(shape) = &self.shape else {
            return "unknown".into();
        };
        let size = |size: &Option<i64>| size.map_or("None".into(), |size| size.to_string());
        format!(
            "[{}]",
            shape.iter().map(size).collect::<Vec<_>>().join(", ")
        )
    }
}

pub enum Leaf<'py> {
    Array(Array),
    Plain,
    /// It may hide arrays.
    Opaque,
    /// A class that is registered with JAX, PyTorch or optree: its children, and its static data.
    Foreign(Node<'py>, Object<'py>),
}

impl Leaf<'_> {
    pub fn describe(&self, value: &Object<'_>) -> String {
        let Self::Array(array) = self else {
            return class_name(value);
        };
        let (dtype, shape) = (&array.dtype.name, array.shape_text());
        format!("an array of {dtype} with shape {shape}")
    }
}

/// Describes two leaves that are of different sorts or classes.
pub fn describe_leaves(
    (a, left): (&Object<'_>, &Leaf<'_>),
    (b, right): (&Object<'_>, &Leaf<'_>),
) -> (String, String) {
    match (left.describe(a), right.describe(b)) {
        (a, b) if a == b => (a, format!("another class named {b}")),
        sides => sides,
    }
}

pub fn describe_opaque(found: &str) -> (String, String) {
    let expected = "an array, a plain value or a registered container";
    (expected.into(), format!("{found}, which may hide arrays"))
}

/// Runs no Python code.
pub fn is_built_in_scalar(value: &Object<'_>) -> bool {
    value.is_none()
        || value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyString>()
        || value.is_exact_instance_of::<PyBool>()
        || value.is_exact_instance_of::<PyBytes>()
}

/// NumPy's number for an array's dtype. It tells all that counts, if `Inspector` has kept it.
#[inline(always)]
pub fn dtype_number(array: &Bound<'_, PyUntypedArray>) -> c_int {
    // SAFETY: a live array has a live dtype, whose first fields are alike in NumPy 1 and 2.
    unsafe { (*(*array.as_array_ptr()).fields.descr).fields.type_num }
}

pub fn inspection(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let import = || py.import("fedcore.structure.inspection").map(Bound::unbind);
    Ok(MODULE.get_or_try_init(py, import)?.bind(py))
}

/// The class of that name in `inspection`.
#[derive(FromPyObject)]
struct Signature<'py> {
    dtype: Bound<'py, PyString>,
    is_float: bool,
    is_inexact: bool,
    shape: Option<Vec<Option<i64>>>,
    decisive: Option<Object<'py>>,
    is_opaque: bool,
    is_ndarray: bool,
}

/// The class of that name in `inspection`.
#[derive(Clone, FromPyObject)]
struct Habits<'py> {
    viewer: Option<Object<'py>>,
    opener: Option<Object<'py>>,
    exchange: Option<Object<'py>>,
}

#[derive(Default)]
pub struct Inspector<'py> {
    /// Unknown until an array is met, so that other nests do without NumPy.
    ndarray: Option<Bound<'py, PyType>>,
    numbered: FxHashMap<c_int, Dtype>,
    /// Each entry of these holds the object whose address it is under.
    dtypes: FxHashMap<Address, (Object<'py>, Dtype)>,
    classes: FxHashMap<Address, (Bound<'py, PyType>, Habits<'py>)>,
    exchanges: Vec<(Bound<'py, PyType>, Exchange)>,
}

impl<'py> Inspector<'py> {
    /// `value`, if it is an `ndarray` and no subclass. Runs no Python code.
    #[inline(always)]
    pub fn as_ndarray<'a>(&self, value: &'a Object<'py>) -> Option<&'a Bound<'py, PyUntypedArray>> {
        let is_exact = self.ndarray.as_ref()?.as_type_ptr() == value.get_type_ptr();
        // SAFETY: `ndarray` is set only to NumPy's own class.
        is_exact.then(|| unsafe { value.cast_unchecked() })
    }

    /// The exchange of `value`'s class, if that has been met and has one. Runs no Python code.
    #[inline(always)]
    pub fn exchange(&self, value: &Object<'py>) -> Option<Exchange> {
        let mut known = self.exchanges.iter();
        let found = known.find(|(class, _)| class.as_type_ptr() == value.get_type_ptr());
        found.map(|(_, exchange)| *exchange)
    }

    /// The number of an array's dtype, if all arrays with that number have the same dtype.
    pub fn number(&self, value: &Object<'py>) -> Option<c_int> {
        match self.as_ndarray(value) {
            Some(array) => Some(dtype_number(array)).filter(|n| self.numbered.contains_key(n)),
            // SAFETY: the exchange is that of the value's class, and is done with at once.
            None => Some(unsafe { self.exchange(value)?.describe(value) }?.dtype_number()),
        }
    }

    /// What `value` stands for where leaves are compared, such as a module's `state_dict`.
    pub fn view(&mut self, value: &Object<'py>) -> PyResult<(Object<'py>, Kind)> {
        let kind = kind_of(value)?;
        if matches!(
            kind,
            Kind::Leaf | Kind::Dataclass | Kind::Attrs | Kind::NamedTuple
        ) && !is_built_in_scalar(value)
            && self.as_ndarray(value).is_none()
            && let Some(viewer) = self.habits(value)?.viewer
        {
            let (seen, is_leaf): (Object<'py>, bool) = viewer.call1((value,))?.extract()?;
            let kind = if is_leaf { Kind::Leaf } else { kind_of(&seen)? };
            return Ok((seen, kind));
        }
        Ok((value.clone(), kind))
    }

    pub fn inspect(&mut self, value: &Object<'py>) -> PyResult<Leaf<'py>> {
        if is_built_in_scalar(value) {
            return Ok(Leaf::Plain);
        }
        if self.as_ndarray(value).is_none()
            && let Some(open) = self.habits(value)?.opener
        {
            let (keys, values, fixed): (Vec<_>, Vec<_>, _) = open.call1((value,))?.extract()?;
            let mut node = Node::unread(value.clone(), Kind::Registered);
            (node.keys, node.values) = (keys, values);
            return Ok(Leaf::Foreign(node, fixed));
        }
        match self.familiar(value)? {
            Some((dtype, shape)) => Ok(Leaf::Array(Array {
                dtype,
                shape: Some(shape),
                is_opaque: false,
            })),
            None => self.ask(value),
        }
    }

    fn habits(&mut self, value: &Object<'py>) -> PyResult<Habits<'py>> {
        let (py, class) = (value.py(), value.get_type());
        if let Some((_, habits)) = self.classes.get(&class.as_ptr()) {
            return Ok(habits.clone());
        }
        let found = inspection(py)?.call_method1(intern!(py, "habits"), (value,))?;
        let habits: Habits<'py> = found.extract()?;
        if self.classes.len() < MAX_KEPT {
            let exchange =
                (habits.exchange.as_ref()).and_then(|api| Exchange::from_capsule(api, value));
            self.exchanges
                .extend(exchange.map(|exchange| (class.clone(), exchange)));
            self.classes.insert(class.as_ptr(), (class, habits.clone()));
        }
        Ok(habits)
    }

    /// An array of a dtype that has been met, whose sizes are all known.
    fn familiar(&self, value: &Object<'py>) -> PyResult<Option<(Dtype, Sizes)>> {
        let py = value.py();
        if let Some(array) = self.as_ndarray(value) {
            let sizes = || {
                array
                    .shape()
                    .iter()
                    .map(|&size| Some(size as i64))
                    .collect()
            };
            let dtype = self.numbered.get(&dtype_number(array));
            return Ok(dtype.map(|dtype| (dtype.clone(), sizes())));
        }
        let dtype = value.getattr_opt(intern!(py, "dtype"))?;
        let Some((_, dtype)) = dtype.and_then(|dtype| self.dtypes.get(&dtype.as_ptr())) else {
            return Ok(None);
        };
        let shape = value.getattr_opt(intern!(py, "shape"))?;
        let sizes = shape.and_then(|shape| shape.cast_into::<PyTuple>().ok());
        let size = |size: &Object<'_>| {
            let size: i64 = size.cast_exact::<PyInt>().ok()?.extract().ok()?;
            (size >= 0).then_some(Some(size))
        };
        let sizes = sizes.filter(|sizes| sizes.len() <= MAX_RANK);
        let sizes = sizes.and_then(|sizes| sizes.as_slice().iter().map(size).collect());
        Ok(sizes.map(|sizes| (dtype.clone(), sizes)))
    }

    fn ask(&mut self, value: &Object<'py>) -> PyResult<Leaf<'py>> {
        let py = value.py();
        let answer = inspection(py)?.call_method1(intern!(py, "signature"), (value,))?;
        if let Ok(is_plain) = answer.cast::<PyBool>() {
            return Ok(if is_plain.is_true() {
                Leaf::Plain
            } else {
                Leaf::Opaque
            });
        }
        let Signature {
            dtype,
            is_float,
            is_inexact,
            shape,
            decisive,
            is_opaque,
            is_ndarray,
        } = answer.extract()?;
        let name = text(&dtype).into();
        let dtype = Dtype {
            name,
            is_float,
            is_inexact,
        };
        if is_ndarray && let Ok(array) = value.cast_exact::<PyUntypedArray>() {
            self.ndarray = Some(value.get_type());
            if decisive.is_some() {
                self.numbered.insert(dtype_number(array), dtype.clone());
            }
        } else if let Some(decisive) = decisive.filter(|_| self.dtypes.len() < MAX_KEPT) {
            self.dtypes
                .insert(decisive.as_ptr(), (decisive, dtype.clone()));
        }
        Ok(Leaf::Array(Array {
            dtype,
            shape: shape.map(Sizes::from_vec),
            is_opaque,
        }))
    }
}
