"""Abbreviations that the tests of computations share."""

import contextlib
import dataclasses
import importlib.metadata
import signal
import threading

import numpy as np
import pytest

import fedcore as tff


def clients(member):
    return tff.FederatedType(member, tff.CLIENTS)


def server(member):
    return tff.FederatedType(member, tff.SERVER)


def using(**options):
    """Installs a test context with these options."""
    context = tff.backends.test.create_sync_test_cpp_execution_context(**options)
    return tff.framework.get_context_stack().install(context)


def mapped(local):
    """The computation that applies `local` at each client."""
    parameter = clients(local.type_signature.parameter)
    return tff.federated_computation(lambda x: tff.federated_map(local, x), parameter)


def packed(column):
    """A column of datasets, as the arrays that a loop over its clients reads."""
    from fedcore.runtime.sequences.column import Reading

    reading = Reading(column.kind)
    return column.passes(reading)[0].packed(reading.components)


def trimmed(column):
    """With only its own clients' rows, as a backend sends it."""
    return dataclasses.replace(column, records=column.records.trimmed())


def assert_same(actual, expected, rtol=1e-5):
    """Equal containers, dtypes and shapes; floats equal within rounding, and the rest exactly."""
    tff.structure.assert_same_structure(actual, expected, check_leaves=True)
    for a, b in zip(*map(tff.structure.flatten, (actual, expected)), strict=True):
        if np.asarray(a).dtype.kind in "fc":
            np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol)
        else:
            np.testing.assert_array_equal(a, b)


def on_both_evaluators(comp, *args):
    """The fused result, after checking that the plain evaluator agrees."""
    with using(evaluator="plain"):
        expected = comp(*args)
    with using():
        actual = comp(*args)
    assert_same(actual, expected)
    return actual


needs_jax = pytest.mark.skipif(
    tuple(map(int, importlib.metadata.version("jax").split(".")[:2])) < (0, 8),
    reason="`fedcore.jax` needs JAX 0.8, which needs Python 3.11 and NumPy 2",
)


@contextlib.contextmanager
def after(seconds, function, *args):
    """Calls `function` on another thread after so long, unless the block has ended by then."""
    timer = threading.Timer(seconds, function, args)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@contextlib.contextmanager
def interrupted_after(seconds):
    """The block must end in the KeyboardInterrupt of a Ctrl-C that is sent after so long."""
    main = threading.main_thread().ident
    with pytest.raises(KeyboardInterrupt), after(seconds, signal.pthread_kill, main, signal.SIGINT):
        yield
