//! Makes a container like one that was read, around new values.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyTuple, PyType};

use super::Object;
use super::class::Struct;
use super::fault::Outcome;
use super::kind::{Kind, claimed_class, ordered_dict};
use super::node::{Node, Reader};
use super::registry;

pub fn rebuild<'py>(reader: &mut Reader<'py>, node: &mut Node<'py>) -> Outcome<Object<'py>> {
    static DEFAULT_DICT: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    if node.kind == Kind::Registered {
        return registry::rebuild(node);
    }
    let Node {
        source,
        kind,
        keys,
        values,
    } = node;
    let py = source.py();
    if *kind == Kind::Struct {
        return Struct::create(py, keys, values);
    }
    let (kind, class) = (*kind, claimed_class(source)?);
    let values = values.as_slice();
    Ok(match kind {
        Kind::Mapping => {
            let dict = dict_of(py, keys, values)?;
            if class.is(py.get_type::<PyDict>()) {
                dict.into_any()
            } else if class.is(ordered_dict(py)?) {
                class.call1((dict,))?
            } else if class.is(DEFAULT_DICT.import(py, "collections", "defaultdict")?) {
                class.call1((source.getattr(intern!(py, "default_factory"))?, dict))?
            } else {
                in_form_of(source, &class, dict.into_any())?
            }
        }
        Kind::NamedTuple if is_plain_namedtuple(&class)? => {
            class.call1(PyTuple::new(py, values)?)?
        }
        Kind::Attrs | Kind::Dataclass => {
            let (keywords, mut others) = (PyDict::new(py), Vec::new());
            for (attribute, value) in reader.attributes(&class, kind)?.iter().zip(values) {
                match &attribute.keyword {
                    Some(keyword) => keywords.set_item(keyword, value)?,
                    None => others.push((&attribute.name, value)),
                }
            }
            let built = class.call((), Some(&keywords))?;
            for (name, value) in others {
                // `object.__setattr__` also sets the fields of a frozen class.
                let arguments = (&built, name, value);
                py.get_type::<PyAny>()
                    .call_method1(intern!(py, "__setattr__"), arguments)?;
            }
            built
        }
        _ if class.is(py.get_type::<PyTuple>()) => PyTuple::new(py, values)?.into_any(),
        // A view cannot be made apart from its mapping.
        _ if kind == Kind::View || class.is(py.get_type::<PyList>()) => {
            PyList::new(py, values)?.into_any()
        }
        _ => in_form_of(source, &class, PyList::new(py, values)?.into_any())?,
    })
}

/// Whether `namedtuple` made this very class, which then has no constructor of its own.
fn is_plain_namedtuple(class: &Bound<'_, PyType>) -> PyResult<bool> {
    let py = class.py();
    let namespace = class.getattr(intern!(py, "__dict__"))?;
    namespace.contains(intern!(py, "_field_defaults"))
}

/// For a class that may have a constructor and attributes of its own.
fn in_form_of<'py>(
    source: &Object<'py>,
    class: &Bound<'py, PyType>,
    contents: Object<'py>,
) -> PyResult<Object<'py>> {
    static REBUILD: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let rebuild = REBUILD.import(source.py(), "fedcore._rebuilding", "rebuild")?;
    rebuild.call1((source, class, contents))
}

pub fn dict_of<'py>(
    py: Python<'py>,
    keys: &[Object<'py>],
    values: &[Object<'py>],
) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    keys.iter()
        .zip(values)
        .try_for_each(|(key, value)| dict.set_item(key, value))?;
    Ok(dict)
}
