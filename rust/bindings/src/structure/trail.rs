//! What keeps a walk finite: the depth limit, the check for cycles, and Ctrl-C.

use pyo3::ffi;
use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use super::Object;
use super::fault::{Fault, Outcome, class_name};

/// Levels of containers. It stops objects that make up a new level whenever they are read.
pub const MAX_DEPTH: usize = 4_000_000;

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

/// Runs `work` as one level of Python's recursion, for a walk that C code may start again.
pub fn counting_recursion<T>(py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    // SAFETY: the thread is attached, and the text is a C string.
    if unsafe { ffi::Py_EnterRecursiveCall(c" in a nest".as_ptr()) } != 0 {
        return Err(PyErr::fetch(py));
    }
    let result = work();
    // SAFETY: this matches the call above, which succeeded.
    unsafe { ffi::Py_LeaveRecursiveCall() };
    result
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
