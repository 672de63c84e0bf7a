"""Computations and processes that take what makes each client's dataset, such as its id."""

import functools
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fedcore import checks
from fedcore.templates import IterativeProcess
from fedcore.tracing.computation import Computation, node_of, signature_of
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_map
from fedcore.tracing.values import Value
from fedcore.types import CLIENTS, FederatedType, SequenceType, StructType, Type, contains, nests
from fedcore.types.containers import Path

if TYPE_CHECKING:
    from fedcore.learning.templates import LearningProcess


class SequenceTypeNotAssignableError(TypeError):
    """A computation takes clients' datasets, but not those that are made."""


class SequenceTypeNotFoundError(TypeError):
    """A computation takes no clients' datasets."""


def compose_dataset_computation_with_computation(
    dataset_computation: Computation, computation_body: Computation
) -> Computation:
    """Makes the clients' datasets inside a computation, where it took them as an argument.

    It is quicker to pass the datasets, or a cohort from `as_data_source`, since one that is made
    inside a computation goes through `tf.data`. The `dataset_computation` of standard and SQL data
    also calls Python to read each client.

    Args:
        dataset_computation: Of a type `(T -> U*)`, such as `ClientData.dataset_computation`.
        computation_body: Takes `{U*}@CLIENTS` in exactly one place, at any depth of its parameter.

    Returns:
        `computation_body`, taking `{T}@CLIENTS` in that place.

    Raises:
        SequenceTypeNotFoundError: If it takes no datasets.
        SequenceTypeNotAssignableError: If it takes only datasets of other types.
        TypeError: If the datasets fit in several places.
    """
    return _compose(dataset_computation, computation_body, "computation_body")


def compose_dataset_computation_with_iterative_process(
    dataset_computation: Computation, process: IterativeProcess
) -> IterativeProcess:
    """As `compose_dataset_computation_with_computation`, for the `next` of a process."""
    checks.instance(process, IterativeProcess, "process")
    return IterativeProcess(process.initialize, _compose_next(dataset_computation, process))


def compose_dataset_computation_with_learning_process(
    dataset_computation: Computation, process: "LearningProcess"
) -> "LearningProcess":
    """The same for a learning process, which keeps its methods for weights and hyperparameters."""
    from fedcore.learning.templates import LearningProcess

    checks.instance(process, LearningProcess, "process")
    return LearningProcess(
        process.initialize,
        _compose_next(dataset_computation, process),
        process.get_model_weights,
        process.set_model_weights,
        get_hparams_fn=process.get_hparams,
        set_hparams_fn=process.set_hparams,
    )


def _compose_next(dataset_computation: Computation, process: IterativeProcess) -> Computation:
    if contains(process.state_type, lambda kind: isinstance(kind, SequenceType)):
        raise checks.mismatch("process", "a state without datasets", process.state_type)
    return _compose(dataset_computation, process.next, "process.next")


def _compose(dataset_computation: Computation, body: Computation, subject: str) -> Computation:
    making = node_of(dataset_computation, "dataset_computation").type
    if making.parameter is None or not isinstance(making.result, SequenceType):
        expected = "a computation from an argument to a dataset"
        raise checks.mismatch("dataset_computation", expected, making)
    parameter = node_of(body, subject).type.parameter
    place = _place_of(FederatedType(making.result, CLIENTS), parameter, subject)

    def leaves_of(argument: Value) -> Iterator[Value]:
        for path, _ in nests.leaves(parameter):
            leaf = functools.reduce(operator.getitem, path, argument)
            yield federated_map(dataset_computation, leaf) if path == place else leaf

    @federated_computation(_replaced(parameter, place, FederatedType(making.parameter, CLIENTS)))
    def composed(argument: Value) -> Value:
        return body(nests.skeleton(parameter, leaves_of(argument)))

    # With the body's signature, a call may use the same keywords.
    return Computation(node_of(composed), signature_of(body))


def _place_of(datasets: FederatedType, parameter: Type | None, subject: str) -> Path:
    taken = {
        path: kind
        for path, kind in ([] if parameter is None else nests.leaves(parameter))
        if isinstance(kind, FederatedType) and isinstance(kind.member, SequenceType)
    }
    fitting = [path for path, kind in taken.items() if kind.is_assignable_from(datasets)]
    if len(fitting) == 1:
        return fitting[0]
    expected = f"a parameter that takes {datasets} in exactly one place"
    text = checks.message(subject, expected, "none" if parameter is None else parameter)
    if fitting:
        raise TypeError(text)
    raise SequenceTypeNotAssignableError(text) if taken else SequenceTypeNotFoundError(text)


def _replaced(kind: Type, path: Path, leaf: Type) -> Type:
    if not isinstance(kind, StructType):
        return leaf
    fields = (
        _replaced(field, path[1:], leaf) if key == path[0] else field
        for key, field in nests.keyed(kind)
    )
    return StructType(list(zip(nests.names_of(kind), fields, strict=True)))
