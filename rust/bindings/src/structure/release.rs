//! Frees deep nests without recursing, which PyO3 does not see to.

use std::cell::{Cell, RefCell};

use pyo3::prelude::*;

use super::class::Values;

/// Structs that may be in mid-release on one thread before further ones are put off.
const MAX_NESTED: usize = 8;

thread_local! {
    static NESTED: Cell<usize> = const { Cell::new(0) };
    static PUT_OFF: RefCell<Vec<Values>> = const { RefCell::new(Vec::new()) };
}

pub fn release(py: Python<'_>, values: Values) {
    let free = |values: Values| values.into_iter().for_each(|value| value.drop_ref(py));
    let nested = NESTED.get();
    if nested >= MAX_NESTED {
        // This fails only while the thread is being torn down; the values are then dropped here.
        let _ = PUT_OFF.try_with(|queue| queue.borrow_mut().push(values));
        return;
    }
    NESTED.set(nested + 1);
    free(values);
    // The deepest level drains the queue, so it never waits on an outer `__del__` to return.
    if nested + 1 == MAX_NESTED {
        while let Ok(Some(values)) = PUT_OFF.try_with(|queue| queue.borrow_mut().pop()) {
            free(values);
        }
        let _ = PUT_OFF.try_with(|queue| queue.borrow_mut().shrink_to(64));
    }
    NESTED.set(nested);
}
