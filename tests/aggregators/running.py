"""Short ways to make and run a process."""

import numpy as np

import fedcore as tff


def create(factory, dtype=np.float32, shape=()):
    return factory.create(tff.TensorType(dtype, shape))


def first_round(process, *arguments):
    return process.next(process.initialize(), *arguments)


def aggregate(factory, values):
    """The output of one round on an array with a row for each client."""
    return first_round(create(factory, values.dtype, values.shape[1:]), values)


def slow_context():
    """Client by client, and without the Rust kernels."""
    context = tff.backends.test.create_sync_test_cpp_execution_context(
        evaluator="plain", use_kernels=False
    )
    return tff.framework.get_context_stack().install(context)
