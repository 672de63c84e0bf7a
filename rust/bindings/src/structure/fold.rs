//! The walk over one nest, which replaces values from the leaves up.

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::Object;
use super::fault::Outcome;
use super::kind::{Kind, kind_of};
use super::node::{Node, Reader};
use super::trail::{Address, Trail, is_shared};

pub enum Action<'py> {
    Keep,
    Replace(Object<'py>),
    /// Walk the children, then call `Fold::leave`.
    Descend,
}

pub trait Fold<'py> {
    /// Whether a mapping's children are visited in key order.
    const SORTS_KEYS: bool = false;
    /// Whether a container that stands in several places is walked once, and its result reused.
    const SHARES_RESULTS: bool = false;

    fn enter(&mut self, value: &Object<'py>, kind: Kind) -> Outcome<Action<'py>>;

    /// Gives a container's result. `changed` says whether any of `node.values` was replaced.
    fn leave(
        &mut self,
        reader: &mut Reader<'py>,
        node: Node<'py>,
        changed: bool,
    ) -> Outcome<Object<'py>>;
}

struct Frame<'py> {
    node: Node<'py>,
    /// The order to visit the children in; empty for the order they stand in.
    order: Box<[usize]>,
    visited: usize,
    changed: bool,
    shared: bool,
}

impl<'py> Frame<'py> {
    fn position(&self) -> usize {
        self.order
            .get(self.visited)
            .copied()
            .unwrap_or(self.visited)
    }

    fn settle(&mut self, result: Object<'py>) {
        let position = self.position();
        self.changed |= !result.is(&self.node.values[position]);
        self.node.values[position] = result;
        self.visited += 1;
    }
}

/// Walks the container `root`, on which `enter` is not called.
pub fn fold<'py, F: Fold<'py>>(
    folder: &mut F,
    root: &Object<'py>,
    kind: Kind,
) -> PyResult<Object<'py>> {
    let mut frames = Vec::new();
    run(folder, root, kind, &mut frames).map_err(|fault| {
        fault.at(|| {
            frames
                .iter()
                .map(|frame| frame.node.step(frame.position()))
                .collect()
        })
    })
}

fn run<'py, F: Fold<'py>>(
    folder: &mut F,
    root: &Object<'py>,
    kind: Kind,
    frames: &mut Vec<Frame<'py>>,
) -> Outcome<Object<'py>> {
    let (mut reader, mut trail) = (Reader::default(), Trail::default());
    // Each entry holds its container, so that no other can take that address.
    let mut results: FxHashMap<Address, (Object<'py>, Object<'py>)> = FxHashMap::default();
    let mut next = Some((root.clone(), kind, false));
    loop {
        if let Some((container, kind, shared)) = next.take() {
            trail.enter(&container)?;
            let node = reader.read(&container, kind)?;
            let sorts = F::SORTS_KEYS && kind == Kind::Mapping;
            let order = if sorts {
                node.sorted_positions()?.into()
            } else {
                Box::default()
            };
            frames.push(Frame {
                node,
                order,
                visited: 0,
                changed: false,
                shared,
            });
        }
        let top = frames
            .last_mut()
            .expect("the walk returns when it leaves the root");
        while next.is_none() && top.visited < top.node.values.len() {
            let value = &top.node.values[top.position()];
            let kind = kind_of(value)?;
            match folder.enter(value, kind)? {
                Action::Keep => top.visited += 1,
                Action::Replace(result) => top.settle(result),
                Action::Descend => {
                    let shared = F::SHARES_RESULTS && is_shared(value);
                    match shared.then(|| results.get(&value.as_ptr())).flatten() {
                        Some((_, result)) => top.settle(result.clone()),
                        None => next = Some((value.clone(), kind, shared)),
                    }
                }
            }
        }
        if next.is_none()
            && let Some(Frame {
                node,
                changed,
                shared,
                ..
            }) = frames.pop()
        {
            trail.leave(&node.source);
            reader.pace.advance(root.py(), 1)?;
            let kept = shared.then(|| node.source.clone());
            let result = folder.leave(&mut reader, node, changed)?;
            if let Some(source) = kept {
                results.insert(source.as_ptr(), (source, result.clone()));
            }
            match frames.last_mut() {
                Some(parent) => parent.settle(result),
                None => return Ok(result),
            }
        }
    }
}
