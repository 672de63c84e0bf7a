"""Without an example, a count is 0 and a loss or an accuracy is NaN, where Keras would give 0."""

from typing import Any, NamedTuple

import numpy as np

from fedcore.aggregators import nested
from fedcore.arrays import xp
from fedcore.arrays.typing import Metrics
from fedcore.ir import nodes
from fedcore.learning.frameworks import Framework
from fedcore.runtime.values.columns import host_array
from fedcore.tracing.computation import Computation, node_of
from fedcore.types import TensorType, Type, nests, tensors
from fedcore.types.arrays import Array


class Counted(NamedTuple):
    """Unfinalized metrics that may be all 0 after some examples, as those of `Precision` may."""

    metrics: Metrics
    examples: Any


def is_counted(kind: Type) -> bool:
    return getattr(kind, "python_container", None) is Counted


def without_examples_nan(finalize: Computation, framework: Framework) -> Computation:
    """`finalize`, whose floats that are no sums are NaN if all its totals are 0."""
    kind, result = finalize.type_signature.parameter, finalize.type_signature.result
    if not _holds_numbers(kind):
        return finalize
    leaves = nests.leaf_types(result)
    is_float = [isinstance(x, TensorType) and tensors.is_floating(x.dtype) for x in leaves]
    with framework.outside_traces():
        is_sum = _are_sums(finalize) if any(is_float) else is_float

    def finalize_metrics(totals: Metrics) -> Metrics:
        are_zero = [xp.all(xp.equal(x, 0)) for x in nested.flatten(totals, kind)]
        is_empty = xp.all(xp.stack(are_zero))
        rows = zip(nested.flatten(finalize(totals), result), is_float, is_sum, strict=True)
        flat = [
            xp.where(is_empty, np.nan, x) if floats and not sums else x for x, floats, sums in rows
        ]
        return nested.pack(result, flat)

    return framework.server_computation(finalize_metrics, kind)


def _holds_numbers(kind: Type) -> bool:
    leaves = nests.leaf_types(kind)
    return bool(leaves) and all(
        isinstance(x, TensorType) and tensors.is_numeric(x.dtype) for x in leaves
    )


def _are_sums(finalize: Computation) -> list[bool]:
    """For each result, whether it doubles when the totals do. A ratio does not."""
    node, signature = node_of(finalize), finalize.type_signature
    assert isinstance(node, nodes.Local)

    def results_at(total: int) -> list[Array]:
        totals = [
            np.full([size or 1 for size in leaf.shape or ()], total, leaf.dtype)
            for leaf in nests.leaf_types(signature.parameter)
        ]
        return list(map(host_array, node.traced().run(totals)))

    try:
        pairs = list(zip(results_at(1), results_at(2), strict=True))
    except Exception:  # A finalizer may refuse totals that no data gives.
        return [False] * len(nests.leaf_types(signature.result))
    return [_doubles(*pair) for pair in pairs]


def _doubles(once: Array, twice: Array) -> bool:
    if not tensors.is_floating(once.dtype) or once.shape != twice.shape:
        return False
    once, twice = once.astype(np.float64), twice.astype(np.float64)
    return bool(once.any() and np.allclose(twice, 2 * once, atol=0))
