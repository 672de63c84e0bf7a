"""What a secure protocol adds to its sums: a least number of survivors, and a cost in bytes."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.aggregators import value_types, wrapping
from fedcore.ir import nodes, secure
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing.computation import node_of
from fedcore.tracing.intrinsics import federated_value, federated_zip
from fedcore.tracing.own_intrinsics import federated_quorum
from fedcore.tracing.values import Value
from fedcore.types import SERVER, Type, nests
from fedcore.types.core import member_of


@dataclasses.dataclass(frozen=True)
class Protocol:
    """The arguments `min_clients` and `measure_bytes`. Without them it changes nothing."""

    min_clients: int | None = None
    measure_bytes: bool = False

    def __post_init__(self) -> None:
        if self.min_clients is not None:
            checks.integer(self.min_clients, "min_clients", minimum=1)
        checks.flag(self.measure_bytes, "measure_bytes")

    def around(self, factory: wrapping.Factory) -> wrapping.Factory:
        return factory if self == Protocol() else wrapping.around(factory, self)

    def create(
        self, create_inner: Callable[..., AggregationProcess], value_type: Type, *weight_type: Type
    ) -> AggregationProcess:
        inner = create_inner(value_type, *weight_type)
        if self == Protocol():
            return inner
        kind = member_of(inner.next.type_signature.parameter[1])

        def one_round(state: Value, value: Value, *weight: Value) -> MeasuredProcessOutput:
            if self.min_clients is not None:
                federated_quorum(value, self.min_clients)
            output = inner.next(state, value, *weight)
            measured = output.measurements
            if self.measure_bytes:
                fields: Any = member_of(measured.type_signature)
                names: Any = nests.names_of(fields)
                whole = sum(value_types.size(x) * x.dtype.itemsize for x in nests.leaf_types(kind))
                sizes = {"client_bytes": _sent_bytes(inner), "uncompressed_client_bytes": whole}
                own = {name: federated_value(np.float64(x), SERVER) for name, x in sizes.items()}
                measured = federated_zip(OrderedDict(zip(names, measured, strict=True), **own))
            return MeasuredProcessOutput(output.state, output.result, measured)

        return wrapping.process(inner.initialize, one_round, kind, *weight_type)


def _sent_bytes(process: AggregationProcess) -> int:
    """A masked number is as wide as its sum's modulus."""
    bits = 0
    for node in nodes.walk(node_of(process.next)):
        function = getattr(node, "function", None)
        if isinstance(function, nodes.Intrinsic) and function.name == secure.MODULAR_SUM:
            value, modulus = node.argument.elements  # type: ignore[attr-defined]
            bits += value_types.size(value.type.member) * (int(modulus.value) - 1).bit_length()
    return -(-bits // 8)
