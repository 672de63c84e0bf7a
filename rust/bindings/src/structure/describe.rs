//! Puts what one side of a difference holds into words.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};

use super::Object;
use super::fault::{repr, text};
use super::kind::{Kind, claimed_class, kind_of};

pub fn nothing() -> String {
    "nothing".into()
}

pub fn describe_name(name: &Object<'_>) -> PyResult<String> {
    Ok(if name.is_none() {
        "no name".into()
    } else {
        format!("the name {}", repr(name)?)
    })
}

pub fn describe(value: &Object<'_>) -> PyResult<String> {
    describe_as(value, PyTypeMethods::name)
}

fn describe_as<'py>(
    value: &Object<'py>,
    name_of: fn(&Bound<'py, PyType>) -> PyResult<Bound<'py, PyString>>,
) -> PyResult<String> {
    let (py, class) = (value.py(), claimed_class(value)?);
    let name = text(&name_of(&class)?);
    Ok(match kind_of(value)? {
        Kind::Leaf => format!("a leaf ({name})"),
        Kind::NamedTuple => {
            let fields = class.getattr(intern!(py, "_fields"))?;
            format!("{name}{}", repr(&fields)?)
        }
        _ => name,
    })
}

/// Describes two values so that they read differently, even if their classes share a name.
pub fn describe_both(a: &Object<'_>, b: &Object<'_>) -> PyResult<(String, String)> {
    let (left, right) = (describe(a)?, describe(b)?);
    if left != right {
        return Ok((left, right));
    }
    let qualified = |value| describe_as(value, PyTypeMethods::fully_qualified_name);
    let (left, right) = (qualified(a)?, qualified(b)?);
    Ok(if left == right {
        (left, format!("another class named {right}"))
    } else {
        (left, right)
    })
}
