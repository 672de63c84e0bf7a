//! `repr` and `str` of a Struct.
//!
//! The standard containers inside are written here as Python would write them, because Python's
//! own `repr` recurses.

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};
use pyo3::{ffi, intern};

use super::Object;
use super::class::Struct;
use super::fault::Outcome;
use super::kind::{Kind, inherits, kind_of, ordered_dict};
use super::node::{Node, Reader};
use super::trail::{Trail, check_depth, contains_itself};

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// `Struct([('a', 1), (None, 2)])`
    Repr,
    /// `<a=1,2>`
    Brief,
}

/// How one kind of container is written.
struct Form {
    open: &'static str,
    key: Keys,
    between: &'static str,
    close: &'static str,
    /// What Python writes for this container inside itself, if it has a way.
    again: Option<&'static str>,
}

#[derive(PartialEq)]
enum Keys {
    Absent,
    /// `('key', value)`
    Paired,
    /// `'key': value`
    Colon,
    /// `key=value`
    Keyword,
}

const fn form(
    open: &'static str,
    key: Keys,
    close: &'static str,
    again: Option<&'static str>,
) -> Form {
    Form {
        open,
        key,
        between: ", ",
        close,
        again,
    }
}

static BRIEF: Form = Form {
    between: ",",
    ..form("<", Keys::Keyword, ">", None)
};
static STRUCT: Form = form("Struct([", Keys::Paired, "])", None);
static LIST: Form = form("[", Keys::Absent, "]", Some("[...]"));
static TUPLE: Form = form("(", Keys::Absent, ")", Some("(...)"));
static SINGLE: Form = form("(", Keys::Absent, ",)", Some("(...)"));
static NAMED_TUPLE: Form = form("(", Keys::Keyword, ")", None);
static DICT: Form = form("{", Keys::Colon, "}", Some("{...}"));
static ORDERED: Form = form("OrderedDict({", Keys::Colon, "})", Some("..."));
static ORDERED_BEFORE_3_12: Form = form("OrderedDict([", Keys::Paired, "])", Some("..."));

struct Frame<'py> {
    node: Node<'py>,
    form: &'static Form,
    written: usize,
    /// The first of the frames up to this one that all have no `again`.
    unguarded_from: usize,
}

struct Writer<'py> {
    /// UTF-8, in which the lone surrogates that Python's strings allow are passed through.
    text: Vec<u8>,
    frames: Vec<Frame<'py>>,
    reader: Reader<'py>,
    trail: Trail,
}

pub fn write<'py>(root: &Bound<'py, Struct>, style: Style) -> PyResult<Object<'py>> {
    let (py, reader, trail) = (root.py(), Reader::default(), Trail::default());
    let mut writer = Writer {
        text: Vec::new(),
        frames: Vec::new(),
        reader,
        trail,
    };
    writer.open(
        root,
        Kind::Struct,
        if style == Style::Brief {
            &BRIEF
        } else {
            &STRUCT
        },
    )?;
    while let Some(frame) = writer.frames.pop() {
        writer.resume(frame)?;
    }
    let bytes = PyBytes::new_with(py, writer.text.len(), |bytes| {
        bytes.copy_from_slice(&writer.text);
        Ok(())
    })?;
    bytes.call_method1(intern!(py, "decode"), ("utf-8", "surrogatepass"))
}

impl<'py> Writer<'py> {
    /// A nest of shared parts can be small and yet have more text than memory holds.
    fn put(&mut self, text: impl AsRef<[u8]>) -> PyResult<()> {
        self.text
            .try_reserve(text.as_ref().len())
            .map_err(|_| PyMemoryError::new_err(()))?;
        self.text.extend(text.as_ref());
        Ok(())
    }

    fn put_string(&mut self, text: &Bound<'py, PyString>) -> PyResult<()> {
        match text.to_str() {
            Ok(text) => self.put(text),
            Err(_) => {
                let encode = text.py().get_type::<PyString>().getattr("encode")?;
                self.put(
                    encode
                        .call1((text, "utf-8", "surrogatepass"))?
                        .extract::<&[u8]>()?,
                )
            }
        }
    }

    fn open(&mut self, value: &Object<'py>, kind: Kind, form: &'static Form) -> Outcome<()> {
        let depth = self.frames.len();
        let mut unguarded_from = self.frames.last().map_or(0, |outer| outer.unguarded_from);
        if let Some(again) = form.again {
            if self.trail.holds(value) {
                self.put(again)?;
                return Ok(());
            }
            self.trail.enter(value)?;
            unguarded_from = depth + 1;
        } else if let Some(halfway) = self.frames.get(unguarded_from.midpoint(depth))
            && halfway.node.source.is(value)
        {
            // A subclass can put `self` in a namedtuple among its fields. This is Floyd's test.
            return Err(contains_itself(value));
        }
        check_depth(depth)?;
        if kind == Kind::NamedTuple {
            self.put_string(&value.get_type().name()?)?;
        }
        self.put(form.open)?;
        self.frames.push(Frame {
            node: self.reader.read(value, kind)?,
            form,
            written: 0,
            unguarded_from,
        });
        Ok(())
    }

    /// Writes a container's next child, or its end.
    fn resume(&mut self, frame: Frame<'py>) -> Outcome<()> {
        let Frame {
            ref node,
            form,
            written,
            ..
        } = frame;
        let py = node.source.py();
        if written > 0 && form.key == Keys::Paired {
            self.put(")")?;
        }
        let Some(value) = node.values.get(written).cloned() else {
            self.put(form.close)?;
            if form.again.is_some() {
                self.trail.leave(&node.source);
            }
            return Ok(());
        };
        if written > 0 {
            self.put(form.between)?;
        }
        let key = node
            .keys
            .get(written)
            .cloned()
            .unwrap_or_else(|| py.None().into_bound(py));
        self.put_key(&key, &form.key)?;
        self.frames.push(Frame {
            written: written + 1,
            ..frame
        });

        let (brief, kind) = (std::ptr::eq(form, &BRIEF), kind_of(&value)?);
        if let Some(form) = form_of(&value, kind, brief)? {
            return self.open(&value, kind, form);
        }
        let text = match brief {
            false => value.repr()?,
            true if key.is_none() => value.str()?,
            // TFF formats a named value, which differs from `str` for NumPy's scalars.
            // SAFETY: the value is live; the call returns a new string or sets an error.
            true => unsafe {
                let text = ffi::PyObject_Format(value.as_ptr(), std::ptr::null_mut());
                Bound::from_owned_ptr_or_err(py, text)?.cast_into_unchecked()
            },
        };
        Ok(self.put_string(&text)?)
    }

    fn put_key(&mut self, key: &Object<'py>, keys: &Keys) -> PyResult<()> {
        let (before, text, after) = match keys {
            Keys::Paired => ("(", key.repr()?, ", "),
            Keys::Colon => ("", key.repr()?, ": "),
            Keys::Keyword if !key.is_none() => ("", key.str()?, "="),
            _ => return Ok(()),
        };
        self.put(before)?;
        self.put_string(&text)?;
        self.put(after)?;
        Ok(())
    }
}

/// The form of a container that prints in a standard way. Anything else prints itself.
fn form_of(value: &Object<'_>, kind: Kind, brief: bool) -> PyResult<Option<&'static Form>> {
    let py = value.py();
    let is_standard = |slot| inherits(value, &py.get_type::<Struct>(), slot);
    Ok(match kind {
        Kind::Struct if brief => is_standard(ffi::Py_tp_str).then_some(&BRIEF),
        Kind::Struct => is_standard(ffi::Py_tp_repr).then_some(&STRUCT),
        Kind::List if value.is_exact_instance_of::<PyList>() => Some(&LIST),
        Kind::Tuple if value.is_exact_instance_of::<PyTuple>() => {
            Some(if value.len()? == 1 { &SINGLE } else { &TUPLE })
        }
        Kind::NamedTuple if has_generated_repr(value)? => Some(&NAMED_TUPLE),
        Kind::Mapping if value.is_exact_instance_of::<PyDict>() => Some(&DICT),
        Kind::Mapping if value.get_type().is(ordered_dict(py)?) && value.len()? > 0 => {
            Some(if py.version_info() >= (3, 12) {
                &ORDERED
            } else {
                &ORDERED_BEFORE_3_12
            })
        }
        _ => None,
    })
}

/// Whether a namedtuple prints as `collections.namedtuple` made it print.
fn has_generated_repr(value: &Object<'_>) -> PyResult<bool> {
    static GENERATED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = value.py();
    let (repr, code) = (intern!(py, "__repr__"), intern!(py, "__code__"));
    let generated = GENERATED.get_or_try_init(py, || {
        let sample = py
            .import("collections")?
            .call_method1("namedtuple", ("Sample", ()))?;
        sample.getattr(repr)?.getattr(code).map(Bound::unbind)
    })?;
    let own = value.get_type().getattr(repr)?.getattr_opt(code)?;
    Ok(own.is_some_and(|own| own.is(generated))
        && inherits(value, &py.get_type::<PyTuple>(), ffi::Py_tp_str))
}
