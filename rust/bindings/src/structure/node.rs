//! Reads one container of any kind into its keys and values.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyList, PyString, PyTuple, PyType};
use pyo3::{ffi, intern};
use rustc_hash::FxHashMap;

use super::Object;
use super::class::Struct;
use super::fault::{Fault, Outcome, class_name};
use super::kind::{Kind, claimed_class};
use super::trail::{Address, Pace};

/// A container's children, as they stood when it was read.
pub struct Node<'py> {
    pub source: Object<'py>,
    pub kind: Kind,
    /// A key or name for each value, or empty if there are only positions.
    pub keys: Vec<Object<'py>>,
    pub values: Vec<Object<'py>>,
}

impl<'py> Node<'py> {
    /// The step of a path that leads to a child: its key or name, or else its position.
    pub fn step(&self, index: usize) -> Object<'py> {
        match self.keys.get(index) {
            Some(key) if self.kind == Kind::Mapping || !key.is_none() => key.clone(),
            _ => PyInt::new(self.source.py(), index).into_any(),
        }
    }

    /// The children's positions in the order of their keys.
    pub fn sorted_positions(&self) -> Outcome<Vec<usize>> {
        let (py, keys) = (self.source.py(), &self.keys);
        if keys
            .iter()
            .all(|key| key.is_exact_instance_of::<PyString>())
        {
            let mut order: Vec<usize> = (0..keys.len()).collect();
            order.sort_by(|&a, &b| {
                // SAFETY: both are live strings, for which the comparison cannot fail.
                unsafe { ffi::PyUnicode_Compare(keys[a].as_ptr(), keys[b].as_ptr()) }.cmp(&0)
            });
            return Ok(order);
        }
        // Python sorts, since Rust's sort may panic on an inconsistent order.
        let (order, options) = (PyList::new(py, 0..keys.len())?, PyDict::new(py));
        options.set_item(
            "key",
            PyTuple::new(py, keys)?.getattr(intern!(py, "__getitem__"))?,
        )?;
        order.call_method(intern!(py, "sort"), (), Some(&options))?;
        let order: Vec<usize> = order.extract()?;
        // Sets and NaN sort without complaint, but two equal mappings might sort differently.
        for pair in order.windows(2) {
            let (before, after) = (&keys[pair[0]], &keys[pair[1]]);
            if !before.lt(after)? {
                let (before, after) = (before.repr()?, after.repr()?);
                return Err(Fault::wrong_type(format!(
                    "A mapping's leaves go in key order, but {before} and {after} have no order."
                )));
            }
        }
        Ok(order)
    }
}

/// A field of an attrs class or a dataclass.
pub struct Attribute<'py> {
    pub name: Bound<'py, PyString>,
    /// The constructor's keyword for it, if the constructor takes it.
    pub keyword: Option<Object<'py>>,
}

/// What one walk keeps while it reads containers.
#[derive(Default)]
pub struct Reader<'py> {
    pub pace: Pace,
    attributes: FxHashMap<Address, (Bound<'py, PyType>, Vec<Attribute<'py>>)>,
}

impl<'py> Reader<'py> {
    pub fn read(&mut self, source: &Object<'py>, kind: Kind) -> Outcome<Node<'py>> {
        let py = source.py();
        let (keys, values): (Vec<_>, Vec<_>) = match kind {
            Kind::Leaf => Default::default(),
            Kind::Struct => {
                let contents = Struct::contents_of(source)?;
                let names = contents.layout.names(py).cloned().collect();
                (names, contents.values(py).cloned().collect())
            }
            Kind::Mapping => match source.cast_exact::<PyDict>() {
                Ok(dict) => dict.iter().unzip(),
                Err(_) => {
                    let keys = self.items(source)?;
                    let values = keys.iter().map(|key| source.get_item(key));
                    let values = values.collect::<PyResult<_>>()?;
                    (keys, values)
                }
            },
            Kind::NamedTuple => {
                let keys = self.items(&claimed_class(source)?.getattr(intern!(py, "_fields"))?)?;
                (keys, self.items(source)?)
            }
            Kind::Attrs | Kind::Dataclass => {
                let attributes = self.attributes(&claimed_class(source)?, kind)?;
                let names = attributes.iter().map(|attribute| &attribute.name);
                let values = names.clone().map(|name| source.getattr(name));
                let values = values.collect::<PyResult<_>>()?;
                (names.map(|name| name.clone().into_any()).collect(), values)
            }
            Kind::List | Kind::Tuple | Kind::Sequence | Kind::View => {
                (Vec::new(), self.items(source)?)
            }
        };
        if kind == Kind::NamedTuple && keys.len() != values.len() {
            let (class, names, items) = (class_name(source), keys.len(), values.len());
            return Err(Fault::wrong_value(format!(
                "This {class} has {names} names in `_fields` but {items} items."
            )));
        }
        self.pace.advance(py, 1 + values.len())?;
        Ok(Node {
            source: source.clone(),
            kind,
            keys,
            values,
        })
    }

    /// What iteration gives, which the container's length bounds.
    fn items(&mut self, source: &Object<'py>) -> Outcome<Vec<Object<'py>>> {
        if let Ok(list) = source.cast_exact::<PyList>() {
            return Ok(list.iter().collect());
        }
        if let Ok(tuple) = source.cast_exact::<PyTuple>() {
            return Ok(tuple.as_slice().to_vec());
        }
        let (length, mut items) = (source.len()?, Vec::new());
        if items.try_reserve_exact(length).is_err() {
            let class = class_name(source);
            return Err(Fault::too_large(format!(
                "This {class}'s {length} items are too many."
            )));
        }
        for item in source.try_iter()? {
            let item = item?;
            if items.len() == length {
                let class = class_name(source);
                return Err(Fault::wrong_value(format!(
                    "This {class} has length {length}, but gives more items than that."
                )));
            }
            items.push(item);
            self.pace.advance(source.py(), 1)?;
        }
        Ok(items)
    }

    pub fn attributes(
        &mut self,
        class: &Bound<'py, PyType>,
        kind: Kind,
    ) -> PyResult<&[Attribute<'py>]> {
        use std::collections::hash_map::Entry;
        let known = match self.attributes.entry(class.as_ptr()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert((class.clone(), list_attributes(class, kind)?)),
        };
        Ok(&known.1)
    }
}

fn list_attributes<'py>(class: &Bound<'py, PyType>, kind: Kind) -> PyResult<Vec<Attribute<'py>>> {
    let py = class.py();
    let fields = match kind {
        Kind::Attrs => class.getattr(intern!(py, "__attrs_attrs__"))?,
        _ => py
            .import(intern!(py, "dataclasses"))?
            .call_method1(intern!(py, "fields"), (class,))?,
    };
    let describe = |field: &Object<'py>| {
        let name = field.getattr(intern!(py, "name"))?;
        // attrs takes a private attribute `_x` as the keyword `x`.
        let keyword = field
            .getattr_opt(intern!(py, "alias"))?
            .unwrap_or_else(|| name.clone());
        let keyword = field
            .getattr(intern!(py, "init"))?
            .is_truthy()?
            .then_some(keyword);
        Ok(Attribute {
            name: name.cast_into()?,
            keyword,
        })
    };
    fields
        .cast::<PyTuple>()?
        .as_slice()
        .iter()
        .map(describe)
        .collect()
}
