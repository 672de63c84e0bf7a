//! Errors that say where in a nest they arose.

use pyo3::exceptions::{PyMemoryError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use super::Object;

/// A long path is shown as this many steps from each end.
const PATH_ENDS: usize = 8;

pub enum Fault {
    /// Raised by Python or by the user's code, and passed on untouched.
    Raised(PyErr),
    /// Our own complaint about one container. The walk that meets it adds the path.
    Complaint(fn(String) -> PyErr, String),
}

pub type Outcome<T> = Result<T, Box<Fault>>;

impl Fault {
    pub fn wrong_type(message: String) -> Box<Self> {
        Box::new(Self::Complaint(PyTypeError::new_err, message))
    }

    pub fn wrong_value(message: String) -> Box<Self> {
        Box::new(Self::Complaint(PyValueError::new_err, message))
    }

    pub fn too_large(message: String) -> Box<Self> {
        Box::new(Self::Complaint(PyMemoryError::new_err, message))
    }

    pub fn at<'py>(self, path: impl FnOnce() -> Vec<Object<'py>>) -> PyErr {
        match self {
            Self::Raised(error) => error,
            Self::Complaint(raise, message) => match path() {
                path if path.is_empty() => raise(message),
                path => path_text(&path)
                    .map_or_else(|error| error, |path| raise(format!("At {path}: {message}"))),
            },
        }
    }
}

impl From<PyErr> for Box<Fault> {
    fn from(error: PyErr) -> Self {
        Box::new(Fault::Raised(error))
    }
}

impl From<Box<Fault>> for PyErr {
    fn from(fault: Box<Fault>) -> Self {
        fault.at(Vec::new)
    }
}

/// Writes a path as subscripts, such as `['layers'][0]`, leaving out the middle of a long one.
#[pyfunction]
pub fn format_path(path: &Bound<'_, PyTuple>) -> PyResult<String> {
    path_text(path.as_slice())
}

fn path_text(path: &[Object<'_>]) -> PyResult<String> {
    let subscripts = |steps: &[Object<'_>]| -> PyResult<String> {
        steps
            .iter()
            .map(|step| Ok(format!("[{}]", repr(step)?)))
            .collect()
    };
    if path.len() <= 3 * PATH_ENDS {
        return subscripts(path);
    }
    let (head, tail) = (&path[..PATH_ENDS], &path[path.len() - PATH_ENDS..]);
    let hidden = path.len() - 2 * PATH_ENDS;
    Ok(format!(
        "{}...{hidden} more...{}",
        subscripts(head)?,
        subscripts(tail)?
    ))
}

/// Messages name a value's class, not its `repr`, which may be huge or may itself fail.
pub fn class_name(value: &Object<'_>) -> String {
    value
        .get_type()
        .name()
        .map_or_else(|_| "object".into(), |name| text(&name))
}

/// Use this, not `Display`, which calls `str` and so can swallow an error or a pending Ctrl-C.
pub fn text(string: &Bound<'_, PyString>) -> String {
    string.to_string_lossy().into_owned()
}

pub fn repr(value: &Object<'_>) -> PyResult<String> {
    Ok(text(&value.repr()?))
}
