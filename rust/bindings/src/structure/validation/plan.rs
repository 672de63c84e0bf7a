//! The reference, read once into a table.

use std::cell::Cell;
use std::ffi::c_int;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::structure::Object;
use crate::structure::fault::{Fault, Outcome};
use crate::structure::inspect::{Inspector, Leaf};
use crate::structure::kind::Kind;
use crate::structure::node::{Node, Reader};
use crate::structure::trail::Trail;

/// Containers and leaves. A nest of shared parts can have far more than it takes in memory.
const MAX_ENTRIES: usize = 2_000_000;

pub struct Container<'py> {
    pub node: Node<'py>,
    /// The entry of its first child. The others follow it.
    pub first: usize,
    pub rule: Rule<'py>,
    /// The position of each key, if all are exact strings.
    pub positions: Option<Bound<'py, PyDict>>,
    /// The positions of the keys in the order that the last dict had them in.
    pub order: Box<[Cell<u32>]>,
}

/// Which containers match.
pub enum Rule<'py> {
    /// Those that `diff` would accept.
    Alike,
    /// Any with the right names or length, as for a fedcore type.
    Loose,
    /// Those of the same class, with this static data.
    Foreign(Object<'py>),
}

pub enum Expected<'py> {
    /// Never `Leaf::Foreign`.
    Leaf(Leaf<'py>),
    Container(Box<Container<'py>>),
}

pub struct Entry<'py> {
    pub value: Object<'py>,
    pub expected: Expected<'py>,
    parent: usize,
}

/// All that the quick walk needs of most entries, in little room.
#[derive(Default)]
pub struct Mark {
    pub is_container: bool,
    /// Whether the values of an array with that `number` are to be read.
    pub is_read: Cell<bool>,
    /// That of the last dtype of NumPy's or DLPack's that was found to match.
    pub number: Cell<Option<c_int>>,
    /// Where its sizes stand in `Plan::sizes`; `None` for any rank.
    pub sizes: Option<(u32, u32)>,
}

const ANY_SIZE: usize = usize::MAX;

#[derive(Default)]
pub struct Plan<'py> {
    pub entries: Vec<Entry<'py>>,
    pub marks: Vec<Mark>,
    sizes: Vec<usize>,
}

impl<'py> Plan<'py> {
    pub fn read(reference: &Object<'py>, inspector: &mut Inspector<'py>) -> PyResult<Self> {
        let mut plan = Self::default();
        plan.entries.push(Entry::unread(reference, 0));
        let (mut reader, mut trail) = (Reader::default(), Trail::default());
        // An entry is met again when all below it are read.
        let mut pending = vec![(0, false)];
        while let Some((index, is_done)) = pending.pop() {
            if is_done {
                trail.leave(&plan.entries[index].value);
                continue;
            }
            let children = plan
                .fill(index, &mut reader, inspector, &mut trail)
                .map_err(|fault| fault.at(|| plan.path(index)))?;
            if let Some(children) = children {
                pending.push((index, true));
                pending.extend(children.rev().map(|child| (child, false)));
            }
        }
        plan.mark();
        Ok(plan)
    }

    fn mark(&mut self) {
        for entry in &self.entries {
            let mut mark = Mark::default();
            match &entry.expected {
                Expected::Container(_) => mark.is_container = true,
                Expected::Leaf(Leaf::Array(array)) => {
                    mark.sizes = array.shape.as_ref().map(|shape| {
                        let start = self.sizes.len() as u32;
                        let size = |size: &Option<i64>| size.map_or(ANY_SIZE, |size| size as usize);
                        self.sizes.extend(shape.iter().map(size));
                        (start, self.sizes.len() as u32)
                    });
                }
                Expected::Leaf(_) => {}
            }
            self.marks.push(mark);
        }
    }

    /// Reads an entry's value. If that is a container, adds entries for its children.
    fn fill(
        &mut self,
        index: usize,
        reader: &mut Reader<'py>,
        inspector: &mut Inspector<'py>,
        trail: &mut Trail,
    ) -> Outcome<Option<std::ops::Range<usize>>> {
        let first = self.entries.len();
        let entry = &mut self.entries[index];
        let (py, mut rule) = (entry.value.py(), Rule::Alike);
        if let Some(of_type) =
            (entry.value.get_type()).getattr_opt(intern!(py, "_fedcore_as_reference"))?
        {
            let found = of_type.call1((&entry.value,))?;
            if let Ok(refusal) = found.cast::<PyString>() {
                return Err(Fault::wrong_type(refusal.to_string()));
            }
            (entry.value, rule) = (found, Rule::Loose);
        }
        let kind;
        (entry.value, kind) = inspector.view(&entry.value)?;
        let node = match kind {
            Kind::Leaf => match inspector.inspect(&entry.value)? {
                Leaf::Foreign(node, fixed) => {
                    rule = Rule::Foreign(fixed);
                    node
                }
                leaf => {
                    entry.expected = Expected::Leaf(leaf);
                    return Ok(None);
                }
            },
            kind => reader.read(&entry.value, kind)?,
        };
        trail.enter(&entry.value)?;
        if first + node.values.len() > MAX_ENTRIES {
            return Err(Fault::wrong_value(format!(
                "reference: expected at most {MAX_ENTRIES} containers and leaves, found \
                 more."
            )));
        }
        let children: Vec<_> = (node.values.iter())
            .map(|value| Entry::unread(value, index))
            .collect();
        entry.expected = Expected::Container(Box::new(Container {
            positions: positions(&node)?,
            order: (0..node.keys.len() as u32).map(Cell::new).collect(),
            node,
            first,
            rule,
        }));
        self.entries.extend(children);
        Ok(Some(first..self.entries.len()))
    }

    /// Whether an array is like one that has matched this entry.
    #[inline(always)]
    pub fn takes(
        &self,
        entry: usize,
        number: c_int,
        shape: impl ExactSizeIterator<Item = usize>,
    ) -> bool {
        let mark = &self.marks[entry];
        mark.number.get() == Some(number)
            && mark.sizes.is_none_or(|(start, end)| {
                let wanted = &self.sizes[start as usize..end as usize];
                let takes = |(&wanted, size)| wanted == size || wanted == ANY_SIZE;
                wanted.len() == shape.len() && wanted.iter().zip(shape).all(takes)
            })
    }

    pub fn path(&self, mut index: usize) -> Vec<Object<'py>> {
        let mut steps = Vec::new();
        while index > 0 {
            let parent = self.entries[index].parent;
            if let Expected::Container(container) = &self.entries[parent].expected {
                steps.push(container.node.step(index - container.first));
            }
            index = parent;
        }
        steps.reverse();
        steps
    }
}

impl<'py> Entry<'py> {
    fn unread(value: &Object<'py>, parent: usize) -> Self {
        Self {
            value: value.clone(),
            expected: Expected::Leaf(Leaf::Opaque),
            parent,
        }
    }
}

fn positions<'py>(node: &Node<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
    let is_text = |key: &Object<'_>| key.is_exact_instance_of::<PyString>();
    if node.keys.is_empty() || !node.keys.iter().all(is_text) {
        return Ok(None);
    }
    let positions = PyDict::new(node.source.py());
    for (index, key) in node.keys.iter().enumerate() {
        positions.set_item(key, index)?;
    }
    Ok(Some(positions))
}
