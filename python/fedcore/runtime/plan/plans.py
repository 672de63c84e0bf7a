"""A computation made ready to run."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from fedcore.ir import nodes
from fedcore.runtime.eager import NUMPY
from fedcore.runtime.language import Buffer, CompiledPass
from fedcore.runtime.plan import exposure, scheduling
from fedcore.runtime.plan.lowering import DataCheck, Lowering, flat_types
from fedcore.runtime.plan.scheduling import Pass
from fedcore.runtime.plan.steps import Apply, Slot, Step
from fedcore.runtime.values.arguments import Arguments
from fedcore.types import CLIENTS, FederatedType, FunctionType, SequenceType, Type, contains, nests


@dataclasses.dataclass(frozen=True)
class Plan:
    # One for each leaf of the argument; None where the leaf is a computation.
    parameters: Sequence[Slot | None]
    constants: dict[Slot, Buffer]
    order: Sequence[Apply | Pass]
    # For each item of `order`, the slots that nothing after it reads.
    spent: Sequence[Sequence[Slot]]
    outputs: Sequence[Slot]
    compiled: dict[Pass, CompiledPass]
    # The positions of the sequences in the argument that several steps or clients read.
    shared_sequences: frozenset[int]
    # The slots that take a copy of one of those, with its position.
    copies: dict[Slot, int]
    counts_clients_once: bool
    releases: Sequence[exposure.Release]
    # For each output, whether it tells of the clients without noise.
    exposed: Sequence[bool]
    # The outputs that `federated_frozen` holds for.
    frozen: frozenset[Slot]
    # The slots of `federated_client_ids`, if it is used.
    client_ids: Sequence[Slot]
    # What `federated_quorum` counts, if it is used.
    first_places: Slot | None
    data_checks: Sequence[DataCheck]

    def bind(self, arguments: Arguments, clients: int) -> dict[Any, Any]:
        """The slots that have a value before the first step."""
        values: dict[Any, Any] = {**self.constants}
        values.update(zip(self.parameters, arguments.leaves, strict=False))
        for slot, position in self.copies.items():
            values[slot] = arguments.copy_of(position, clients if slot.per_client else None)
        return values


def make_plan(
    node: nodes.Node[FunctionType],
    functions: Sequence[nodes.Node],
    use_kernels: bool,
    copied: frozenset[int],
) -> Plan:
    """`functions` are the computations in the argument, which become part of the plan.

    Each step and client gets a copy of the sequences at the positions `copied`.
    """
    if contains(node.type.result, lambda kind: isinstance(kind, FunctionType)):
        raise TypeError(
            f"A call: expected a computation that returns data, found one of type {node.type}. "
            "Call it inside a federated_computation, and call the function it returns there."
        )
    lowering = Lowering(use_kernels)
    parameters = _parameter_slots(node.type.parameter)
    given = iter(functions)
    leaves = [slot or lowering.evaluate(next(given), {})[0] for slot in parameters]
    (function,) = lowering.evaluate(node, {})
    outputs = lowering.fit(function(leaves), flat_types(node.type.result))
    lowering.judge_quorums(raises=True)
    shared = _shared_sequences(parameters, lowering.steps)
    steps, copies = _with_copies(lowering.steps, {parameters[index]: index for index in copied})
    settings = [slot for release in lowering.releases for slot in release.settings]
    order = scheduling.schedule(steps, [*outputs, *settings, *lowering.effects])

    spent, live = [], {*outputs, *settings}
    for item in reversed(order):
        spent.append([slot for slot in {*item.inputs, *item.outputs} if slot not in live])
        live.update(item.inputs)
    compiled = {item: compile_pass(item) for item in order if isinstance(item, Pass)}
    return Plan(
        parameters,
        lowering.constants,
        order,
        spent[::-1],
        outputs,
        compiled,
        shared,
        copies,
        lowering.counts_clients_once,
        lowering.releases,
        exposure.exposed(steps, lowering.releases, outputs),
        frozenset(lowering.frozen.intersection(outputs, parameters or outputs)),
        lowering.client_ids,
        lowering.first_places,
        [(check, slot) for check, slot in lowering.data_checks if slot in parameters],
    )


def compile_pass(step: Pass) -> CompiledPass:
    (language,) = step.block.languages or [NUMPY]
    return language.compile_pass(step)


def _shared_sequences(parameters: Sequence[Slot | None], steps: Sequence[Step]) -> frozenset[int]:
    readers: collections.Counter[Slot] = collections.Counter()
    for step in steps:
        for slot in step.inputs:
            is_broadcast = isinstance(step, Apply) and step.at_clients and not slot.per_client
            readers[slot] += 1 + is_broadcast
    return frozenset(
        index
        for index, slot in enumerate(parameters)
        if slot and isinstance(slot.type, SequenceType) and readers[slot] > 1
    )


def _with_copies(
    steps: Sequence[Step], positions: Mapping[Any, int]
) -> tuple[list[Step], dict[Slot, int]]:
    copies: dict[Slot, int] = {}

    def copy(slot: Slot, per_client: bool) -> Slot:
        if slot not in positions:
            return slot
        copies[made := Slot(slot.type, per_client)] = positions[slot]
        return made

    changed = [
        dataclasses.replace(step, inputs=tuple(copy(s, step.at_clients) for s in step.inputs))
        if isinstance(step, Apply)
        else step
        for step in steps
    ]
    return changed, copies


def _parameter_slots(parameter: Type | None) -> list[Slot | None]:
    def slots(leaf: Type) -> list[Slot | None]:
        if isinstance(leaf, FunctionType):
            return [None]
        varies = (
            isinstance(leaf, FederatedType) and leaf.placement is CLIENTS and not leaf.all_equal
        )
        return [Slot(kind, varies) for kind in flat_types(leaf)]

    return list(itertools.chain(*map(slots, nests.leaf_types(parameter))))
