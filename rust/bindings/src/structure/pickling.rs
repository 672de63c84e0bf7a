//! Pickling and copying.
//!
//! `pickle` and `copy` recurse, so the tall containers of a nest are handed to them as a flat plan.
//! Short ones go as they are, and so keep their identity with objects outside the Struct.
//!
//! Format 1 is two lists, which give the containers from the bottom up, and the Struct itself last.
//! For each container, `codes` has the number of children, and then for each child 0 if it is the
//! next of `items`, or k if it is the k-th container. `items` has the container's class, then the
//! keys of a dict or names of a Struct, and then the children coded 0.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple, PyType};
use pyo3::{IntoPyObjectExt, intern};
use rustc_hash::FxHashMap;

use super::Object;
use super::class::{Contents, Struct};
use super::cpython::is_shared;
use super::fault::{Outcome, repr};
use super::fold::{Action, Fold, fold};
use super::kind::{Kind, ordered_dict};
use super::node::{Node, Reader};
use super::rebuild::dict_of;
use super::trail::{Address, Pace};

const FORMAT: u32 = 1;

/// Containers of at most this many levels are left to `pickle` and `copy`.
const SHORT: usize = 8;

pub fn reduce<'py>(this: &Bound<'py, Struct>) -> PyResult<Bound<'py, PyTuple>> {
    let (py, plan) = (this.py(), Plan::of(this)?);
    let restore = py
        .import(intern!(py, "fedcore._core"))?
        .getattr(intern!(py, "restore_struct"))?;
    (restore, (FORMAT, plan.codes, plan.items), state_of(this)?).into_pyobject(py)
}

pub fn copy<'py>(this: &Bound<'py, Struct>) -> PyResult<Object<'py>> {
    if this.is_exact_instance_of::<Struct>() {
        return Ok(this.clone().into_any());
    }
    let Node { keys, values, .. } = Reader::default().read(this, Kind::Struct)?;
    let copied = build(&this.get_type(), keys, values)?;
    set_state(&copied, state_of(this)?)?;
    Ok(copied)
}

pub fn deep_copy<'py>(
    this: &Bound<'py, Struct>,
    memo: &Bound<'py, PyDict>,
) -> PyResult<Object<'py>> {
    let (py, plan, id) = (this.py(), Plan::of(this)?, this.as_ptr() as usize);
    let deepcopy = py
        .import(intern!(py, "copy"))?
        .getattr(intern!(py, "deepcopy"))?;
    let items = deepcopy.call1((plan.items, memo))?.cast_into()?;
    // A leaf that refers back to this Struct has had it copied by now.
    if let Some(copied) = memo.get_item(id)? {
        return Ok(copied);
    }
    let copied = restore(plan.codes, &items)?;
    memo.set_item(id, &copied)?;
    set_state(&copied, deepcopy.call1((state_of(this)?, memo))?)?;
    Ok(copied)
}

/// What an instance of a subclass holds besides its fields, or `None`.
fn state_of<'py>(this: &Bound<'py, Struct>) -> PyResult<Object<'py>> {
    let py = this.py();
    if this.is_exact_instance_of::<Struct>() {
        return Ok(py.None().into_bound(py));
    }
    if let Some(get_state) = this.get_type().getattr_opt(intern!(py, "__getstate__"))? {
        return get_state.call1((this,));
    }
    // Before Python 3.11, `object` has no `__getstate__`.
    let (slots, member) = (
        PyDict::new(py),
        py.import("types")?.getattr("MemberDescriptorType")?,
    );
    for class in this.get_type().mro() {
        for item in class
            .getattr("__dict__")?
            .call_method0("items")?
            .try_iter()?
        {
            let (name, attribute): (Bound<'_, PyString>, Object<'_>) = item?.extract()?;
            if attribute.is_instance(&member)?
                && let Some(value) = this.getattr_opt(&name)?
            {
                slots.set_item(name, value)?;
            }
        }
    }
    let attributes = this.getattr_opt(intern!(py, "__dict__"))?;
    if slots.is_empty() {
        attributes.into_bound_py_any(py)
    } else {
        (attributes, slots).into_bound_py_any(py)
    }
}

/// Applies a state as `pickle` does.
fn set_state<'py>(target: &Object<'py>, state: Object<'py>) -> PyResult<()> {
    let py = target.py();
    if state.is_none() {
        return Ok(());
    }
    if let Some(set_state) = target.get_type().getattr_opt(intern!(py, "__setstate__"))? {
        return set_state.call1((target, state)).map(drop);
    }
    let (attributes, slots) = state.extract().unwrap_or_else(|_| (state, PyDict::new(py)));
    if !attributes.is_none() {
        target
            .getattr(intern!(py, "__dict__"))?
            .call_method1("update", (attributes,))?;
    }
    slots
        .copy()?
        .iter()
        .try_for_each(|(name, value)| target.setattr(name.str()?, value))
}

/// A child's height, and its code in the plan.
#[derive(Clone, Copy, Default)]
struct Note {
    height: usize,
    code: usize,
}

#[derive(Default)]
struct Plan<'py> {
    codes: Vec<usize>,
    items: Vec<Object<'py>>,
    planned: usize,
    /// For each open container, whether it is shared.
    open: Vec<bool>,
    /// A note for each child seen so far of each open container.
    notes: Vec<Note>,
    shared: FxHashMap<Address, (Object<'py>, Note)>,
}

impl<'py> Plan<'py> {
    fn of(root: &Bound<'py, Struct>) -> PyResult<Self> {
        let mut plan = Self::default();
        fold(&mut plan, root, Kind::Struct)?;
        Ok(plan)
    }
}

/// Whether a container's class, keys and children are all there is to it.
fn is_plain(value: &Object<'_>, kind: Kind) -> PyResult<bool> {
    let py = value.py();
    Ok(match kind {
        Kind::Struct => value.is_exact_instance_of::<Struct>(),
        Kind::List => value.is_exact_instance_of::<PyList>(),
        Kind::Tuple => value.is_exact_instance_of::<PyTuple>(),
        Kind::NamedTuple => {
            value
                .get_type()
                .bases()
                .as_any()
                .eq((py.get_type::<PyTuple>(),))?
                && !value.hasattr(intern!(py, "__dict__"))?
        }
        Kind::Mapping => {
            value.is_exact_instance_of::<PyDict>() || value.get_type().is(ordered_dict(py)?)
        }
        _ => false,
    })
}

impl<'py> Fold<'py> for Plan<'py> {
    fn enter(&mut self, value: &Object<'py>, kind: Kind) -> Outcome<Action<'py>> {
        let note = if !is_plain(value, kind)? {
            Note::default()
        } else if let Some((_, note)) = self.shared.get(&value.as_ptr()) {
            *note
        } else {
            self.open.push(is_shared(value));
            return Ok(Action::Descend);
        };
        self.notes.push(note);
        Ok(Action::Keep)
    }

    fn leave(
        &mut self,
        _: &mut Reader<'py>,
        node: &mut Node<'py>,
        _: bool,
    ) -> Outcome<Object<'py>> {
        let Node {
            source,
            kind,
            keys,
            values,
        } = node;
        let (py, shared) = (source.py(), self.open.pop());
        let children = self.notes.split_off(self.notes.len() - values.len());
        let height = 1 + children.iter().map(|child| child.height).max().unwrap_or(0);
        let mut note = Note { height, code: 0 };
        let is_root = shared.is_none();
        if is_root || height > SHORT {
            self.items.push(source.get_type().into_any());
            if matches!(kind, Kind::Struct | Kind::Mapping) {
                keys.resize(values.len(), py.None().into_bound(py));
                self.items.append(keys);
            }
            self.codes.push(values.len());
            for (value, child) in values.drain(..).zip(children) {
                self.codes.push(child.code);
                self.items.extend((child.code == 0).then_some(value));
            }
            self.planned += 1;
            note.code = self.planned;
        }
        if shared == Some(true) {
            self.shared.insert(source.as_ptr(), (source.clone(), note));
        }
        self.notes.push(note);
        Ok(source.clone())
    }
}

/// Rebuilds a pickled Struct. Pickles name this function, so it must keep its name and module.
#[pyfunction]
pub fn restore_struct<'py>(
    version: &Object<'py>,
    codes: &Object<'py>,
    items: &Object<'py>,
) -> PyResult<Object<'py>> {
    if !version.eq(FORMAT)? {
        let version = repr(version)?;
        return Err(PyValueError::new_err(format!(
            "This Struct was pickled in format {version}; this release reads format {FORMAT}."
        )));
    }
    // Not `Vec`s, for which PyO3 allocates whatever length a sequence claims, or aborts.
    let (Ok(codes), Ok(items)) = (codes.cast::<PyList>(), items.cast::<PyList>()) else {
        return Err(damaged());
    };
    let codes = codes.iter().map(|code| code.extract().ok());
    restore(codes.collect::<Option<_>>().ok_or_else(damaged)?, items)
}

fn restore<'py>(codes: Vec<usize>, items: &Bound<'py, PyList>) -> PyResult<Object<'py>> {
    let py = items.py();
    let (mut codes, mut items) = (codes.into_iter(), Vec::from_iter(items).into_iter());
    let (mut built, mut pace) = (Vec::<Object<'py>>::new(), Pace::default());
    while let Some(count) = codes.next() {
        let class = items
            .next()
            .and_then(|class| class.cast_into::<PyType>().ok());
        let class = class.ok_or_else(damaged)?;
        let is_keyed = class.is_subclass_of::<Struct>()? || class.is_subclass_of::<PyDict>()?;
        let keys = (0..if is_keyed { count } else { 0 }).map(|_| items.next());
        let keys = keys.collect::<Option<_>>().ok_or_else(damaged)?;
        let values = (0..count).map(|_| match codes.next()? {
            0 => items.next(),
            code => built.get(code - 1).cloned(),
        });
        let values = values.collect::<Option<_>>().ok_or_else(damaged)?;
        built.push(build(&class, keys, values)?);
        pace.advance(py, 1 + count)?;
    }
    built
        .pop()
        .filter(|last| last.is_instance_of::<Struct>() && items.len() == 0)
        .ok_or_else(damaged)
}

fn damaged() -> PyErr {
    PyValueError::new_err("This pickled Struct is damaged.")
}

fn build<'py>(
    class: &Bound<'py, PyType>,
    mut keys: Vec<Object<'py>>,
    mut values: Vec<Object<'py>>,
) -> PyResult<Object<'py>> {
    let (py, new) = (class.py(), intern!(class.py(), "__new__"));
    if class.is(py.get_type::<Struct>()) {
        Ok(Struct::create(py, &mut keys, &mut values)?)
    } else if class.is_subclass_of::<Struct>()? {
        // As with any unpickled object, the subclass's constructor does not run.
        let blank = py.get_type::<Struct>().call_method1(new, (class,))?;
        Struct::fill(blank.cast()?, Contents::new(&mut keys, &mut values)?)?;
        Ok(blank)
    } else if class.is(py.get_type::<PyDict>()) {
        Ok(dict_of(py, &keys, &values)?.into_any())
    } else if class.is(ordered_dict(py)?) {
        class.call1((dict_of(py, &keys, &values)?,))
    } else if class.is(py.get_type::<PyList>()) {
        Ok(PyList::new(py, values)?.into_any())
    } else if class.is_subclass_of::<PyTuple>()? {
        py.get_type::<PyTuple>()
            .call_method1(new, (class, PyTuple::new(py, values)?))
    } else {
        Err(damaged())
    }
}
