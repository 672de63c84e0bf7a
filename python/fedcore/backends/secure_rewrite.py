"""The pass that replaces secure intrinsics by ordinary ones."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcore import kernels
from fedcore.backends.secure_bodies import SecureBodies, SecureFunction
from fedcore.ir import nodes, secure
from fedcore.runtime.eager import NUMPY
from fedcore.tracing import intrinsics
from fedcore.tracing.computation import Computation, node_of, signature_of
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.values import Value
from fedcore.types import FunctionType, StructType, TensorType, Type, containers, nests, tensors
from fedcore.types.arrays import Array


def replace_secure_intrinsics_with_bodies(comp: Computation) -> Computation:
    """A computation of the same type, with an insecure equivalent for each secure intrinsic.

    The equivalents keep the intrinsics' checks and exact arithmetic, and give no privacy.

    The rewrite replaces each secure sum, at any depth, by a `federated_aggregate` with NumPy
    bodies. That aggregate also names the Rust kernel that computes the same thing, and the runtime
    uses the kernel, unless the context has `use_kernels=False`. Both give the same results and
    errors.

    Args:
        comp: A computation.

    Returns:
        A computation that any context runs.

    Examples:
        >>> @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
        ... def total(values):
        ...     return tff.federated_secure_sum(values, 10)
        >>> print(tff.backends.test.replace_secure_intrinsics_with_bodies(total)([1, 2, 7]))
        10
    """
    return Computation(replace_secure_nodes(node_of(comp)), signature_of(comp))


def replace_secure_nodes(root: nodes.Node[FunctionType]) -> nodes.Node[FunctionType]:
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
    kinds = nests.leaf_types(member)
    state = StructType.named(
        bounds=[TensorType(np.uint64)] * len(kinds),
        totals=[TensorType(np.uint64, kind.shape) for kind in kinds],
        overflowed=[TensorType(np.bool_)] * len(kinds),
    )
    start = functools.partial(_zero, intrinsic, kinds, _bound_of_each_leaf(member, bound))
    zero = NUMPY.each_client("zero", start, nests.leaf_types(bound))

    bodies = SecureBodies(kernel, kinds)

    def local(name: str, parameter: Type, result: Type) -> Value:
        made = SecureFunction(name, getattr(bodies, name), tuple(nests.leaf_types(parameter)))
        return Value(nodes.Local(FunctionType(parameter, result), name, lambda: made))

    def body(value: Value, bounds: Value) -> Value:
        return intrinsics.aggregate(
            value,
            Value(nodes.Local(FunctionType(bound, state), zero.name, lambda: zero))(bounds),
            local("accumulate", StructType.unnamed(state, member), state),
            local("merge", StructType.unnamed(state, state), state),
            local("report", state, member),
            kernel,
        )

    traced: Any = node_of(federated_computation(body, *kind.parameter))
    name = intrinsic.replace("federated_secure", "insecure")
    return dataclasses.replace(traced, type=kind, name=name)


def _zero(
    intrinsic: str, kinds: Sequence[Any], sources: Sequence[int], *given: Array
) -> list[Array]:
    pairs = zip(sources, kinds, strict=True)
    bounds = [_checked_bound(intrinsic, given[at].item(), kind.dtype) for at, kind in pairs]
    totals = [np.zeros(kind.shape, np.uint64) for kind in kinds]
    return [*bounds, *totals, *[np.array(False)] * len(kinds)]


def _checked_bound(intrinsic: str, given: int, dtype: tensors.DType) -> Array:
    """The modulus, or the largest allowed input."""
    lowest, highest, expected = 0, 2**64 - 1, "0 or more"
    if intrinsic == secure.BITWIDTH_SUM:
        highest, expected = kernels.MAX_BITWIDTH, f"between 0 and {kernels.MAX_BITWIDTH}"
    elif intrinsic == secure.MODULAR_SUM:
        lowest, highest = 1, min(int(np.iinfo(dtype).max) + 1, highest)
        expected = f"between 1 and {highest} for {dtype.name} values"
    if not lowest <= given <= highest:
        name = secure.BOUND_NAMES[intrinsic]
        raise ValueError(f"{intrinsic}: expected {name} to be {expected}, found {given}.")
    return np.array(2**given - 1 if intrinsic == secure.BITWIDTH_SUM else given, np.uint64)


def _bound_of_each_leaf(member: Any, bound: Any, first: int = 0) -> Sequence[int]:
    """For each tensor of `member`, the position of its bound among the tensors of `bound`."""
    if not isinstance(bound, StructType):
        return [first] * len(nests.leaf_types(member))
    positions: list[int] = []
    for field, field_bound in zip(member, bound, strict=True):
        positions += _bound_of_each_leaf(field, field_bound, first)
        first += len(nests.leaf_types(field_bound))
    return positions
