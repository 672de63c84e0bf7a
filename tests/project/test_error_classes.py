"""Where TFF raises a NotImplementedError for a wrong type, the error is of both classes."""

import numpy as np
import pytest

import fedcore as tff
from shorthand import clients


def call(member, values):
    return tff.federated_computation(lambda x: x, clients(member))(values)


TYPE_AND_RUNTIME = {
    "periodicity: expected an integer or a timedelta": lambda: tff.program.PeriodicReleaseManager(
        tff.program.MemoryReleaseManager(), "a"
    ),
    "client 1: expected int32, found None": lambda: call(np.int32, [1, None]),
    "client 0, field a: expected str, found None": lambda: call({"a": np.str_}, [{"a": None}]),
    "result: expected a tensor": lambda: tff.federated_computation(lambda: object()),
}


@pytest.mark.parametrize("message", TYPE_AND_RUNTIME)
def test_an_error_is_of_both_classes(message):
    with pytest.raises(TypeError, match=message) as caught:
        TYPE_AND_RUNTIME[message]()
    assert isinstance(caught.value, NotImplementedError)
