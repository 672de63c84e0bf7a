"""Processes whose rounds give a state, a result and measurements, and ways to combine them."""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from fedcore.templates.iterative import IterativeProcess
from fedcore.tracing import reordering
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_zip
from fedcore.tracing.values import Value
from fedcore.types import SERVER, FederatedType, StructType, Type, nests
from fedcore.types.core import member_of
from fedcore.types.nests import Where
from fedcore.types.placements import PlacementLiteral


@dataclasses.dataclass(frozen=True, eq=False)
class MeasuredProcessOutput:
    """One round's output: the next `state`, the `result` to use, and `measurements` to look at."""

    state: Any
    result: Any
    measurements: Any


class MeasuredProcess(IterativeProcess):
    """An `IterativeProcess` whose `next` returns a `MeasuredProcessOutput`."""

    def __init__(
        self,
        initialize_fn: Computation,
        next_fn: Computation,
        next_is_multi_arg: bool | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg)
        output = self.next.type_signature.result
        where = Where("next_fn, result")
        if not isinstance(output, StructType) or (
            output.python_container is not MeasuredProcessOutput
        ):
            raise where.mismatch("a MeasuredProcessOutput", output)
        nests.check_assignable(self.state_type, output.state, where.field("state"))


def chain_measured_processes(measured_processes: Mapping[str, MeasuredProcess]) -> MeasuredProcess:
    """One process that runs the given ones in order, each on the result of the one before.

    Each must have its state and measurements at the server, and a `next(state, value)`. The
    combined state and measurements are keyed as `measured_processes` is.
    """
    initialize = _joint_initialize(measured_processes)
    inputs = _input_types(measured_processes)

    @federated_computation(_joint_state_type(measured_processes), next(iter(inputs.values())))
    def chained(state: Value, values: Value) -> MeasuredProcessOutput:
        outputs = {}
        for name, process in measured_processes.items():
            where = Where(f"measured_processes[{name!r}], input")
            reordering.check_fits(inputs[name], values.type_signature, where)
            outputs[name] = process.next(state[name], values)
            values = outputs[name].result
        return _joint_output(outputs, values)

    return MeasuredProcess(initialize, chained)


def concatenate_measured_processes(
    measured_processes: Mapping[str, MeasuredProcess],
) -> MeasuredProcess:
    """One process that runs the given ones side by side, each on its own value.

    Each must have its state and measurements at the server, and a `next(state, value)`. The
    combined state, values, results and measurements are keyed as `measured_processes` is.
    """
    initialize = _joint_initialize(measured_processes)

    @federated_computation(_joint_state_type(measured_processes), _input_types(measured_processes))
    def concatenated(state: Value, values: Value) -> MeasuredProcessOutput:
        outputs = {
            name: process.next(state[name], values[name])
            for name, process in measured_processes.items()
        }
        return _joint_output(outputs, _field_of_each(outputs, "result"))

    return MeasuredProcess(initialize, concatenated)


def check_placed(kind: Type, placement: PlacementLiteral, where: Where) -> None:
    if not isinstance(kind, FederatedType) or kind.placement is not placement:
        advice = "federated_value and federated_zip give placed values."
        raise where.mismatch(f"a value at {placement}", kind, advice)


def _joint_initialize(processes: Mapping[str, MeasuredProcess]) -> Computation:
    """Checks that the processes can be combined, and gives their first states together."""
    if not isinstance(processes, Mapping):
        raise Where("measured_processes").mismatch("a mapping of names", type(processes).__name__)
    if not processes:
        raise TypeError("measured_processes: expected at least one process, found none.")
    for name, process in processes.items():
        where = Where(f"measured_processes[{name!r}]")
        if not isinstance(process, MeasuredProcess):
            raise where.mismatch("a MeasuredProcess", type(process).__name__)
        check_placed(process.state_type, SERVER, Where(f"measured_processes[{name!r}], state"))
        step = process.next.type_signature
        if not isinstance(step.parameter, StructType) or len(step.parameter) != 2:
            raise where.mismatch("a next(state, value)", step)

    @federated_computation
    def initialize() -> Value:
        return federated_zip(OrderedDict((name, p.initialize()) for name, p in processes.items()))

    return initialize


def _joint_state_type(processes: Mapping[str, MeasuredProcess]) -> FederatedType:
    members = OrderedDict((name, member_of(p.state_type)) for name, p in processes.items())
    return FederatedType(members, SERVER)


def _input_types(processes: Mapping[str, MeasuredProcess]) -> dict[str, Type]:
    return OrderedDict((name, p.next.type_signature.parameter[1]) for name, p in processes.items())


def _field_of_each(outputs: Mapping[str, Value], field: str) -> dict[str, Value]:
    return OrderedDict((name, output[field]) for name, output in outputs.items())


def _joint_output(outputs: Mapping[str, Value], result: object) -> MeasuredProcessOutput:
    return MeasuredProcessOutput(
        federated_zip(_field_of_each(outputs, "state")),
        result,
        federated_zip(_field_of_each(outputs, "measurements")),
    )
