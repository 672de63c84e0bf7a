"""Brings the clients' statistics to the server, in a way that suits the updates' aggregator.

Client work is built before its aggregator is known. So it puts the plain mean of the changes among
its measurements, and whoever composes a process calls `suited_to` and `move_into_weights`.
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from fedcore import checks, structure
from fedcore.aggregators.factory import ranks_clients
from fedcore.aggregators.robust import limits_norms
from fedcore.arrays import xp
from fedcore.arrays.typing import Nest, Tensor, Weights
from fedcore.ir import nodes
from fedcore.learning.models.statistics import Changes, name_of, place_of, signed
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.templates import outliers, protection
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess
from fedcore.tracing.computation import Computation, node_of, signature_of
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_map, federated_sum, federated_zip
from fedcore.tracing.own_intrinsics import federated_trimmed_mean
from fedcore.tracing.values import Value
from fedcore.types import StructType, Type, nests, tensors
from fedcore.types.core import member_of

KEY = "statistics"
_LEAVE_OUT = "pass average_batch_statistics=False to keep the first statistics for good."


class MeanChanges(NamedTuple):
    """Named by their places among the flat non-trainable weights."""

    by_place: Nest


def mean_of(changes: Value) -> Value:
    """The measurement under `KEY`, from the clients' `Changes`."""

    def mean_of_batch_statistics(changes: Value) -> Value:
        return _mean_from_totals(federated_sum(changes))

    return federated_computation(mean_of_batch_statistics, changes.type_signature)(changes)


def _is_mean(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Lambda) and node.name == "mean_of_batch_statistics"


def _has_mean(work: Computation) -> bool:
    return any(map(_is_mean, nodes.walk(node_of(work))))


def _quotients(changes: Changes) -> Mapping[str, Tensor]:
    count, weighted = changes
    return structure.map_structure(lambda x: x / xp.maximum(count, 1.0), weighted)


def _mean_from_totals(totals: Value) -> Value:
    return federated_zip(MeanChanges(federated_map(formula(_quotients), totals)))


def _median(changes: Value) -> Value:
    has_vote = federated_map(formula(lambda examples: examples > 0), changes.examples)
    own = federated_map(formula(_quotients), changes)
    return federated_zip(MeanChanges(federated_trimmed_mean(own, has_vote, 0.5)))


def suited_to(aggregation: AggregationProcess, work: Computation) -> Computation:
    """`work`, with statistics that are as secure or as robust as `aggregation`."""
    if not _has_mean(work):
        return work
    if protection.is_private(aggregation):
        raise checks.invalid(
            "model_fn",
            "a model without moving statistics, since the aggregator is private",
            "one with those of BatchNormalization or a layer like it",
            f"The server would get them without noise. Use GroupNormalization, or {_LEAVE_OUT}",
        )
    is_secure, is_limited = protection.is_secure(aggregation), limits_norms(aggregation)
    is_ranked = ranks_clients(aggregation) and not is_secure
    if not (is_secure or is_limited or is_ranked):
        return work
    add = protection.secure_sum if is_secure else federated_sum

    def join(changes: Value) -> Value:
        if is_ranked:
            return _median(changes)
        return _mean_from_totals(add(outliers.left_out(changes, add) if is_limited else changes))

    def replace(node: nodes.Node) -> nodes.Node:
        if not _is_mean(node):
            return node
        kind: Any = node.type
        return dataclasses.replace(node_of(federated_computation(join, kind.parameter)), type=kind)

    return Computation(nodes.transform(node_of(work), replace), signature_of(work))


def check_passed_on(work: Computation) -> None:
    """Refuses client work that wraps fedcore's, and loses the statistics on the way."""
    if _has_mean(work) and not _are_among(work.type_signature.result.measurements):
        expected = f"measurements that keep the inner work's {KEY!r}"
        advice = f"The server needs them for BatchNormalization. Pass them on, or {_LEAVE_OUT}"
        raise checks.invalid("client_work", expected, "none", advice)


def _are_among(measurements: Type) -> bool:
    kind = member_of(measurements)
    if not isinstance(kind, StructType) or KEY not in nests.names_of(kind):
        return False
    return getattr(kind[KEY], "python_container", None) is MeanChanges


def places_in(measurements: Any) -> list[int]:
    """Those of the statistics that client work with this type of measurements sends."""
    if not _are_among(measurements):
        return []
    return [place_of(str(name)) for name in nests.names_of(measurements.member[KEY].by_place)]


def move_into_weights(weights: Value, measured: Value) -> tuple[Value, Value]:
    """Moves the statistics, if there are any, from the clients' measurements into the weights."""
    if not _are_among(measured.type_signature):
        return weights, measured

    @formula
    def add_mean_changes(non_trainable: Weights, changes: Mapping[str, Tensor]) -> Weights:
        flat = structure.flatten(non_trainable)
        for place, weight in enumerate(flat):
            if (change := changes.get(name_of(place))) is not None:
                # The median of no clients is NaN.
                change, dtype = xp.where(xp.isnan(change), 0.0, change), xp.dtype(weight)
                change = change if tensors.is_floating(dtype) else xp.round(change)
                start = signed(weight)
                flat[place] = xp.astype(start + xp.astype(change, xp.dtype(start)), dtype)
        return structure.pack_sequence_as(non_trainable, flat)

    names = nests.names_of(cast(StructType, member_of(measured.type_signature)))
    rest = collections.OrderedDict(zip(names, measured, strict=True))
    moved = federated_map(add_mean_changes, (weights.non_trainable, rest.pop(KEY).by_place))
    return federated_zip(ModelWeights(weights.trainable, moved)), federated_zip(rest)
