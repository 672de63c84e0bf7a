"""A computation made ready to run."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from fedcore.ir import nodes
from fedcore.runtime import scheduling
from fedcore.runtime.fused import FusedPass
from fedcore.runtime.lowering import Lowering, flat_types
from fedcore.runtime.program import Apply, Slot
from fedcore.runtime.scheduling import Pass
from fedcore.types import CLIENTS, FederatedType, FunctionType, contains, nests


@dataclasses.dataclass(frozen=True)
class Plan:
    # One for each leaf of the argument; None where the leaf is a computation.
    parameters: Sequence[Slot | None]
    constants: dict[Slot, Any]
    order: Sequence[Apply | Pass]
    # For each item of `order`, the slots that nothing after it reads.
    spent: Sequence[Sequence[Slot]]
    outputs: Sequence[Slot]
    fused: dict[Pass, FusedPass]


def make_plan(node: nodes.Node, functions: Sequence[nodes.Node], use_kernels: bool) -> Plan:
    """`functions` are the computations in the argument, which become part of the plan."""
    if contains(node.type.result, lambda kind: isinstance(kind, FunctionType)):
        raise TypeError(
            f"Expected a computation that returns data, found one of type {node.type}. "
            "Call it inside a federated_computation, and call the function it returns there."
        )
    lowering = Lowering(use_kernels)
    parameters = _parameter_slots(node.type.parameter)
    given = iter(functions)
    leaves = [slot or lowering.evaluate(next(given), {})[0] for slot in parameters]
    (function,) = lowering.evaluate(node, {})
    outputs = lowering.fit(function(leaves), flat_types(node.type.result))
    order = scheduling.schedule(lowering.steps, outputs)

    spent, live = [], set(outputs)
    for item in reversed(order):
        spent.append([slot for slot in {*item.inputs, *item.outputs} if slot not in live])
        live.update(item.inputs)
    fused = {item: FusedPass(item) for item in order if isinstance(item, Pass)}
    return Plan(parameters, lowering.constants, order, spent[::-1], outputs, fused)


def _parameter_slots(parameter: Any) -> list[Slot | None]:
    def slots(leaf: Any) -> list[Slot | None]:
        if isinstance(leaf, FunctionType):
            return [None]
        varies = (
            isinstance(leaf, FederatedType) and leaf.placement is CLIENTS and not leaf.all_equal
        )
        return [Slot(kind, varies) for kind in flat_types(leaf)]

    return list(itertools.chain(*map(slots, nests.leaf_types(parameter))))
