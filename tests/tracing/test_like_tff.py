"""Small things that programs and tests written for TFF 0.87 rely on."""

import copy
import inspect
from unittest import mock

import numpy as np
import pytest

import fedcore as tff
from shorthand import clients

total = tff.federated_computation(tff.federated_sum, clients(np.int32))


@pytest.mark.parametrize("instance", [False, True])
def test_a_mock_computation_takes_any_call(instance):
    comp = mock.create_autospec(tff.Computation, instance=instance, return_value=3)
    assert [comp(), comp(1), comp(1, 2, 3, weight=4)] == [3, 3, 3]


def test_a_process_takes_mock_computations():
    start, step = (mock.create_autospec(tff.Computation, instance=True) for _ in range(2))
    start.type_signature = tff.FunctionType(None, np.int32)
    step.type_signature = tff.FunctionType(np.int32, np.int32)
    assert tff.templates.IterativeProcess(start, step).next is step


def test_a_computation_can_be_copied():
    assert copy.copy(total)([1, 2]) == copy.deepcopy(total)([1, 2]) == 3


def test_the_keywords_of_to_value():
    @tff.federated_computation(clients(np.int32), clients(np.int32))
    def both(a, b):
        double = tff.tensorflow.computation(lambda x: 2 * x)
        typed = tff.to_value(double, None, parameter_type_hint=np.int32)
        pair = tff.to_value((a, b), clients((np.int32, np.int32)), zip_if_needed=True)
        return typed(4), tff.federated_sum(pair)

    assert both([1, 2], [3, 4]) == (8, (3, 7))


@pytest.mark.parametrize(
    ("mistake", "other"),
    [
        (lambda: tff.federated_value(1, tff.SERVER), RuntimeError),
        (lambda: tff.TensorType("x"), NotImplementedError),
    ],
)
def test_an_error_has_the_classes_of_both_libraries(mistake, other):
    with pytest.raises(TypeError) as raised:
        mistake()
    assert isinstance(raised.value, other)


def test_local_context_is_tffs_too():
    native, test = tff.backends.native, tff.backends.test
    assert inspect.unwrap(native.create_sync_local_cpp_execution_context) is native.local_context
    assert inspect.unwrap(test.create_sync_test_cpp_execution_context) is test.local_context
