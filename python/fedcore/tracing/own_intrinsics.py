"""Intrinsics that TFF lacks, for fedcore's own aggregators and algorithms."""

import numpy as np

from fedcore.tracing.operands import Operands, at_clients, at_server
from fedcore.tracing.values import Value
from fedcore.types import CLIENTS, SERVER, StructType, TensorType, Type, core


def federated_warn(flags: object, message: str) -> None:
    """Warns with `message.format(n)` if `n` clients' int32 flags are 1, and not all are 0.

    It belongs to the simulation: no value comes of it, so it is no aggregation.
    """
    call = Operands("federated_warn")
    operands = call.placed(flags, "flags", CLIENTS), call.unplaced(message, "message")
    call.emit(at_server(StructType([])), *operands)


def federated_once(value: object) -> Value:
    """`value`. In a call of the computation, a client that is given twice then counts once."""
    call = Operands("federated_once")
    node = call.placed(value, "value", CLIENTS)
    return call.emit(node.type, node)


def federated_private(
    value: object,
    noise_multiplier: object,
    key: object = (),
    mechanism: str = "gaussian",
    stream: object = (),
) -> Value:
    """`value`, which holds nothing of the clients but a sum with this much noise.

    `key` is empty, or the stream and the position of seeded noise. For correlated noise, `stream`
    is what `observing.Step` is made of. As with `federated_once`, a client counts once.
    """
    call = Operands("federated_private")
    node = call.placed(value, "value", SERVER)
    multiplier = call.placed(noise_multiplier, "noise_multiplier", SERVER)
    seed, step = (
        call.placed(given, name, SERVER) if isinstance(given, Value) else call.unplaced(given, name)
        for name, given in (("key", key), ("stream", stream))
    )
    return call.emit(node.type, node, multiplier, seed, call.unplaced(mechanism, "mechanism"), step)


def federated_trimmed_mean(value: object, votes: object, fraction: float) -> Value:
    """Each coordinate's mean over the clients whose `votes` are true, without the extremes.

    That `fraction` of them is dropped at each end, but never the middle one or two.
    """
    call = Operands("federated_trimmed_mean")
    node = call.placed(value, "value", CLIENTS)
    others = call.placed(votes, "votes", CLIENTS), call.unplaced(np.array(fraction), "fraction")
    return call.emit(at_server(node.type.member), node, *others)


def federated_reservoir(value: object, key: object, size: int, stacked: Type) -> Value:
    """The priorities, and the values `stacked`, of at most `size` clients that `key` chooses."""
    call = Operands("federated_reservoir")
    operands = call.placed(value, "value", CLIENTS), call.placed(key, "key", SERVER)
    result = at_server(StructType.unnamed(TensorType(np.int32, [None]), stacked))
    return call.emit(result, *operands, call.unplaced(np.array(size), "size"))


def federated_frozen(value: object) -> Value:
    """`value`. Its large arrays come out read-only if the call only hands them on, or has no
    argument. Later calls, checkpoints and workers then hold them once."""
    call = Operands("federated_frozen")
    node = call.placed(value, "value", SERVER)
    return call.emit(node.type, node)


def federated_gather(value: object) -> Value:
    """At the server, each tensor with a first axis of the clients."""
    call = Operands("federated_gather")
    node = call.placed(value, "value", CLIENTS)
    return call.emit(at_server(core.with_first_axis(node.type.member, None)), node)


def federated_client_ids(value: object) -> Value:
    """For the clients of `value`: the start and stop of each one's id in a text, and that text.

    An id is in JSON, as bytes that any library can hold. It is the place in the call if the call
    has no datasets.
    """
    call = Operands("federated_client_ids")
    kind = StructType.unnamed(TensorType(np.int64, [2]), TensorType(np.uint8, [None]))
    return call.emit(at_clients(kind), call.placed(value, "value", CLIENTS))


def federated_quorum(value: object, min_clients: int) -> None:
    """With fewer distinct clients the call raises, unless `federated_unless_short` follows."""
    call = Operands("federated_quorum")
    least = call.unplaced(np.array(min_clients, np.int64), "min_clients")
    call.emit(at_server(StructType([])), call.placed(value, "value", CLIENTS), least)


def federated_unless_short(value: object, instead: object) -> Value:
    """`value`, or `instead` if a `federated_quorum` before it is not met. The call then warns."""
    call = Operands("federated_unless_short")
    usual, other = call.placed(value, "value", SERVER), call.placed(instead, "instead", SERVER)
    return call.emit(other.type, usual, other)
