//! What keeps a walk finite: the depth limit, the check for cycles, and Ctrl-C.

use std::cell::Cell;

use pyo3::exceptions::PyRecursionError;
use pyo3::ffi;
use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use super::Object;
use super::fault::{Fault, Outcome, class_name};

/// Levels of containers. It stops objects that make up a new level whenever they are read.
pub const MAX_DEPTH: usize = 4_000_000;

const MAX_REENTRIES: usize = 200;

/// The outermost levels are scanned; hashing pays only below them.
const SCANNED: usize = 24;

const STEPS_BETWEEN_SIGNAL_CHECKS: usize = 1 << 12;

pub type Address = *mut ffi::PyObject;

/// Refuses a container that has `outer_levels` of others around it, if that is too many.
#[inline]
pub fn check_depth(outer_levels: usize) -> Outcome<()> {
    if outer_levels < MAX_DEPTH {
        return Ok(());
    }
    Err(Fault::wrong_value(format!(
        "The nest is deeper than the limit of {MAX_DEPTH} levels."
    )))
}

pub fn contains_itself(container: &Object<'_>) -> Box<Fault> {
    let class = class_name(container);
    Fault::wrong_value(format!("This {class} contains itself."))
}

/// Runs the walk of a Struct's `hash`, `==` or text, which a field's own method may start again.
///
/// Python does not count the levels of `hash`, and from 3.13 allows more of the others than the
/// stack has room for with a walk in each.
pub fn reentrant<T>(walk: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    thread_local!(static RUNNING: Cell<usize> = const { Cell::new(0) });
    RUNNING.with(|running| {
        let outer = running.get();
        if outer == MAX_REENTRIES {
            return Err(PyRecursionError::new_err(format!(
                "More than {MAX_REENTRIES} Structs lie in one another with other classes between."
            )));
        }
        running.set(outer + 1);
        let result = walk();
        running.set(outer);
        result
    })
}

/// The containers that a walk is inside. The walk keeps them alive.
#[derive(Default)]
pub struct Trail {
    outer: [Address; SCANNED],
    inner: FxHashSet<Address>,
    depth: usize,
}

impl Trail {
    #[inline]
    pub fn holds(&self, container: &Object<'_>) -> bool {
        self.outer[..self.depth.min(SCANNED)].contains(&container.as_ptr())
            || self.depth > SCANNED && self.inner.contains(&container.as_ptr())
    }

    #[inline]
    pub fn enter(&mut self, container: &Object<'_>) -> Outcome<()> {
        if self.holds(container) {
            return Err(contains_itself(container));
        }
        check_depth(self.depth)?;
        match self.outer.get_mut(self.depth) {
            Some(place) => *place = container.as_ptr(),
            None => _ = self.inner.insert(container.as_ptr()),
        }
        self.depth += 1;
        Ok(())
    }

    #[inline]
    pub fn leave(&mut self, container: &Object<'_>) {
        self.depth -= 1;
        if self.depth >= SCANNED {
            self.inner.remove(&container.as_ptr());
        }
    }
}

/// Counts a walk's work, and now and then lets signal handlers run.
#[derive(Default)]
pub struct Pace {
    pub steps: u64,
    unchecked: usize,
}

impl Pace {
    #[inline]
    pub fn advance(&mut self, py: Python<'_>, steps: usize) -> PyResult<()> {
        self.steps += steps as u64;
        self.unchecked += steps;
        if self.unchecked < STEPS_BETWEEN_SIGNAL_CHECKS {
            return Ok(());
        }
        self.unchecked = 0;
        py.check_signals()
    }
}
