"""Intrinsics with which a round leaves clients out. `runtime.plan.dropping` follows them."""

from fedcore.tracing.intrinsics import federated_map
from fedcore.tracing.operands import Operands
from fedcore.tracing.values import Value
from fedcore.types import CLIENTS


def federated_without(value: object, is_dropped: object) -> Value:
    """`value`, without the clients whose int32 flag is 1.

    They are left out of every aggregation of it or of what is computed from it, and of every
    aggregation in a federated computation that is given such a value, a count of clients included.
    `value` must come straight from a map, which gave those clients zeros.
    """
    call = Operands("federated_without")
    node = call.placed(value, "value", CLIENTS)
    return call.emit(node.type, node, call.placed(is_dropped, "is_dropped", CLIENTS))


def federated_map_keeping_zeros(fn: object, arg: object) -> Value:
    """`federated_map`, for an `fn` that gives zeros for zeros. Their sum need drop nothing."""
    call = Operands("federated_keeps_zeros")
    before = call.placed(arg, "arg", CLIENTS)
    after = call.placed(federated_map(fn, Value(before)), "result", CLIENTS)
    return call.emit(after.type, after, before)
