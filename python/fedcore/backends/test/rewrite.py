"""The pass that replaces secure intrinsics by ordinary ones."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from fedcore.backends.test.secure_bodies import SecureBodies
from fedcore.ir import nodes, secure
from fedcore.tensorflow.local import LocalFunction
from fedcore.tracing import intrinsics
from fedcore.tracing.computation import Computation, node_of, signature_of
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.values import Value
from fedcore.types import FunctionType, StructType, Type, containers, nests


def replace_secure_intrinsics_with_bodies(comp: Computation) -> Computation:
    """A computation of the same type, with an insecure equivalent for each secure intrinsic.

    The equivalents keep the intrinsics' checks and exact arithmetic, and give no privacy.
    """
    return Computation(replace_secure_nodes(node_of(comp)), signature_of(comp))


def replace_secure_nodes(root: nodes.Node) -> nodes.Node:
    return nodes.transform(root, _replace)


def _replace(node: nodes.Node) -> nodes.Node:
    if not isinstance(node, nodes.Intrinsic) or node.name not in secure.INTRINSICS:
        return node
    if node.name == secure.SELECT:
        return nodes.Intrinsic(node.type, "federated_select")
    return _insecure_sum(node.name, node.type)


@functools.lru_cache(maxsize=128)
def _insecure_sum(intrinsic: str, kind: FunctionType) -> nodes.Node:
    member, bound = kind.parameter[0].member, kind.parameter[1]
    paths = [path for path, _ in nests.leaves(member)]
    kernel = secure.Kernel(intrinsic, tuple(containers.path_text(("value", *p)) for p in paths))
    bodies = SecureBodies(kernel, nests.leaf_types(member), _bound_of_each_leaf(member, bound))
    state = bodies.state_type

    def body(value: Value, bounds: Value) -> Value:
        return intrinsics.aggregate(
            value,
            _local(bodies.zero, bound, state)(bounds),
            _local(bodies.accumulate, StructType.unnamed(state, member), state),
            _local(bodies.merge, StructType.unnamed(state, state), state),
            _local(bodies.report, state, member),
            kernel,
        )

    traced: Any = node_of(federated_computation(body, *kind.parameter))
    name = intrinsic.replace("federated_secure", "insecure")
    return dataclasses.replace(traced, type=kind, name=name)


def _local(function: Callable[..., list[Any]], parameter: Type, result: Type) -> Value:
    """Its type is given, so a body that the Rust kernel stands in for is never traced."""
    local = LocalFunction(function.__name__, function, nests.leaf_types(parameter))
    return Value(nodes.Local(FunctionType(parameter, result), local.name, local))


def _bound_of_each_leaf(member: Any, bound: Any, first: int = 0) -> Sequence[int]:
    """For each tensor of `member`, the position of its bound among the tensors of `bound`."""
    if not isinstance(bound, StructType):
        return [first] * len(nests.leaf_types(member))
    positions: list[int] = []
    for field, field_bound in zip(member, bound, strict=True):
        positions += _bound_of_each_leaf(field, field_bound, first)
        first += len(nests.leaf_types(field_bound))
    return positions
