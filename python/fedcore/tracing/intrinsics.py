"""The intrinsics and their type rules. `runtime.plan.lowering` says how each is evaluated."""

from collections.abc import Callable

import numpy as np

from fedcore import checks
from fedcore.ir import nodes, secure
from fedcore.tracing import origins, reordering, values
from fedcore.tracing.computation import PolymorphicComputation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.operands import Operands, at_clients, at_server, zipped_type
from fedcore.tracing.values import Value
from fedcore.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    core,
    nests,
    tensors,
)
from fedcore.types.nests import Where
from fedcore.types.placements import PlacementLiteral


def federated_value(value: object, placement: PlacementLiteral) -> Value:
    """Places an unplaced value at the `SERVER`, or equally at all `CLIENTS`.

    Args:
        value: A constant, or an unplaced value of the computation.
        placement: `SERVER` or `CLIENTS`.

    Returns:
        The placed value.

    Examples:
        >>> start = tff.federated_computation(lambda: tff.federated_value(0, tff.SERVER))
        >>> print(start.type_signature)
        ( -> int32@SERVER)
    """
    call = Operands("federated_value")
    node = call.unplaced(value, "value")
    return call.emit(FederatedType(node.type, call.placement(placement), all_equal=True), node)


def federated_eval(fn: object, placement: PlacementLiteral) -> Value:
    """Runs a computation without parameters at the `SERVER`, or once at each of the `CLIENTS`.

    Args:
        fn: A local computation without parameters.
        placement: `SERVER` or `CLIENTS`.

    Returns:
        Its result at that placement. Each client draws its own random numbers.
    """
    call = Operands("federated_eval")
    function = call.function(fn, "fn", None)
    return call.emit(FederatedType(function.type.result, call.placement(placement)), function)


def federated_broadcast(value: object) -> Value:
    """Sends a value at the server to every client.

    Args:
        value: A value at the server.

    Returns:
        The same value at all the clients.

    Examples:
        >>> send = tff.federated_computation(
        ...     tff.federated_broadcast, tff.FederatedType(np.int32, tff.SERVER)
        ... )
        >>> print(send.type_signature)
        (int32@SERVER -> int32@CLIENTS)
    """
    call = Operands("federated_broadcast")
    node = call.placed(value, "value", SERVER)
    return call.emit(FederatedType(node.type.member, CLIENTS, all_equal=True), node)


def federated_zip(value: object) -> Value:
    """Turns a struct of values with one placement into a struct at that placement.

    Args:
        value: A tuple, mapping or other struct of placed values.

    Returns:
        One placed struct, such as `<a=int32,b=float32>@SERVER`.
    """
    call = Operands("federated_zip")
    node = values.to_node(value, call.where("value"))
    if origins.is_slice(node):
        return Value(node)
    if not isinstance(node.type, StructType):
        raise call.where("value").mismatch("a struct of placed values", node.type)
    return call.emit(zipped_type(node.type, call.where("value")), node)


def federated_map(fn: object, arg: object) -> Value:
    """Applies `fn` where `arg` is: at the server, or at each client.

    Args:
        fn: A local computation.
        arg: A placed value, or a struct of values with one placement for a function of several.

    Returns:
        The results, at the same placement.

    Examples:
        >>> double = tff.tensorflow.computation(lambda x: 2 * x)
        >>> @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
        ... def doubled(values):
        ...     return tff.federated_map(double, values)
        >>> print(*doubled([1, 2]))
        2 4
    """
    call = Operands("federated_map")
    node = call.placed(arg, "arg")
    if isinstance(fn, PolymorphicComputation):
        fn = fn._specialise_or_loosen(node.type.member, False, lambda: origins.loose_member(node))
    function = call.function(fn, "fn", node.type.member)
    placement = node.type.placement
    wanted = FederatedType(function.type.parameter, placement)
    fitted = values.conform(node, wanted, call.where("arg"))
    return call.emit(FederatedType(function.type.result, placement), function, fitted)


def federated_sum(value: object) -> Value:
    """The sum over the clients. No clients give zeros.

    Integers are summed exactly. A total that does not fit its dtype raises an OverflowError.

    A partial sum need not fit. Floats are added in double precision. A tensor of more than 1,024
    elements may be added in single precision within a chunk of clients or a sequence.

    Args:
        value: Numbers at the clients, alone or in a struct.

    Returns:
        The sum, at the server.

    Examples:
        >>> @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
        ... def total(values):
        ...     return tff.federated_sum(values)
        >>> print(total([1, 2, 3]))
        6
    """
    call = Operands("federated_sum")
    node = call.placed(value, "value", CLIENTS)
    call.summable(node.type.member, "value")
    return call.emit(at_server(node.type.member), node)


def federated_sum_by_key(value: object, keys: object, num_keys: int) -> Value:
    """For each key, the sum over the clients that have it, as `federated_sum` would give it.

    Args:
        value: Numbers at the clients, alone or in a struct.
        keys: An integer at each client, from 0 to `num_keys - 1`. Any other raises a ValueError.
        num_keys: How many keys there are.

    Returns:
        At the server, `value`'s tensors with a first axis of `num_keys`.

    Examples:
        >>> numbers = tff.FederatedType(np.int32, tff.CLIENTS)
        >>> @tff.federated_computation(numbers, numbers)
        ... def totals(values, regions):
        ...     return tff.federated_sum_by_key(values, regions, 3)
        >>> print(totals([1, 2, 4], [0, 2, 0]))
        [5 0 2]
    """
    call = Operands("federated_sum_by_key")
    node, key = call.placed(value, "value", CLIENTS), call.placed(keys, "keys", CLIENTS)
    call.summable(node.type.member, "value")
    kind = key.type.member
    if not (isinstance(kind, TensorType) and kind.shape == () and tensors.is_integer(kind.dtype)):
        raise call.where("keys").mismatch("an integer scalar", kind)
    count = checks.integer(num_keys, str(call.where("num_keys")), 1, 2**31 - 1)
    return call.emit(at_server(core.with_first_axis(node.type.member, count)), node, key)


def federated_mean(value: object, weight: object = None) -> Value:
    """The mean over the clients, weighted by one number a client if given; NaN for no clients.

    Args:
        value: Floats at the clients, alone or in a struct.
        weight: A number at each client.

    Returns:
        The mean, at the server.

    Examples:
        >>> floats = tff.FederatedType(np.float32, tff.CLIENTS)
        >>> mean = tff.federated_computation(tff.federated_mean, floats, floats)
        >>> print(mean([0.0, 4.0], [3.0, 1.0]))
        1.0
    """
    call = Operands("federated_mean")
    node = call.placed(value, "value", CLIENTS)
    call.summable(node.type.member, "value", _is_inexact, "a floating-point")
    if weight is None:
        return call.emit(at_server(node.type.member), node)
    weights = call.placed(weight, "weight", CLIENTS)
    member = weights.type.member
    if not (isinstance(member, TensorType) and member.shape == () and _is_real(member.dtype)):
        raise call.where("weight").mismatch("one real number at each client", weights.type)
    return Operands("federated_weighted_mean").emit(at_server(node.type.member), node, weights)


def federated_min(value: object) -> Value:
    """The elementwise minimum over the clients; the dtype's largest value for no clients."""
    return _extreme(Operands("federated_min"), value)


def federated_max(value: object) -> Value:
    """The elementwise maximum over the clients; the dtype's smallest value for no clients."""
    return _extreme(Operands("federated_max"), value)


def _extreme(call: Operands, value: object) -> Value:
    node = call.placed(value, "value", CLIENTS)
    call.summable(node.type.member, "value", _is_real, "an integer or floating-point")
    return call.emit(at_server(node.type.member), node)


def _is_real(dtype: tensors.DType) -> bool:
    return tensors.is_integer(dtype) or tensors.is_floating(dtype)


def _is_inexact(dtype: tensors.DType) -> bool:
    return tensors.is_floating(dtype) or dtype.kind == "c"


def federated_aggregate(
    value: object, zero: object, accumulate: object, merge: object, report: object
) -> Value:
    """A custom aggregation of a value at the clients.

    `accumulate(state, member)` folds the clients into `zero`, `merge(state, state)` joins the
    states of groups of clients, and `report(state)` gives the result at the server. A backend may
    start any number of groups from `zero`, so it should be neutral for `merge`.

    Args:
        value: A value at the clients.
        zero: The state before any client.
        accumulate: A local computation from a state and a client's value to a state.
        merge: A local computation from two states to one.
        report: A local computation from the last state to the result.

    Returns:
        The result, at the server.

    Examples:
        >>> times = tff.tensorflow.computation(lambda a, b: a * b, np.int32, np.int32)
        >>> same = tff.tensorflow.computation(lambda a: a, np.int32)
        >>> @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
        ... def product(values):
        ...     return tff.federated_aggregate(values, 1, times, times, same)
        >>> print(product([2, 3, 4]))
        24
    """
    return aggregate(value, zero, accumulate, merge, report, kernel=None)


def aggregate(
    value: object,
    zero: object,
    accumulate: object,
    merge: object,
    report: object,
    kernel: secure.Kernel | None,
) -> Value:
    call = Operands("federated_aggregate")
    node = call.placed(value, "value", CLIENTS)
    start, step = _fold(call, zero, accumulate, "accumulate", node.type.member)
    state = step.type.result
    join = call.function_of(merge, "merge", StructType.unnamed(state, state))
    join = reordering.in_order(join, step.type.parameter[0])
    nests.check_assignable(step.type.parameter[0], join.type.result, call.where("merge, result"))
    finish = call.function_of(report, "report", state)
    return call.emit(at_server(finish.type.result), node, start, step, join, finish, kernel=kernel)


def _fold(
    call: Operands, zero: object, fn: object, argument: str, element: Type
) -> tuple[nodes.Node, nodes.Node[FunctionType]]:
    """The first state and the step function of a fold over values of type `element`."""
    if isinstance(fn, PolymorphicComputation):
        zero = call.unplaced(zero, "zero")
        loose = StructType.unnamed(origins.loose_member(zero), element)
        fn = fn._specialise_or_loosen(StructType.unnamed(zero.type, element), False, lambda: loose)
    declared = getattr(getattr(fn, "type_signature", None), "parameter", None)
    if isinstance(declared, StructType) and len(declared) == 2:
        zero = values.conform(zero, declared[0], call.where("zero"))
    start = call.unplaced(zero, "zero")
    step = call.function_of(fn, argument, StructType.unnamed(start.type, element))
    state = step.type.parameter[0]
    step = reordering.in_order(step, state)
    nests.check_assignable(state, step.type.result, call.where(f"{argument}, result"))
    return start, step


def federated_select(
    client_keys: object, max_key: object, server_val: object, select_fn: object
) -> Value:
    """Gives each client the sequence of `select_fn(server_val, key)` for its int32 keys.

    `max_key` bounds the keys. It is a hint for backends, and is not checked.

    Args:
        client_keys: A vector of int32 keys at each client.
        max_key: An int32 at the server.
        server_val: The value at the server to select from.
        select_fn: A local computation from that value and a key to one part.

    Returns:
        A sequence at each client, with a part for each of its keys.
    """
    return _select(Operands("federated_select"), client_keys, max_key, server_val, select_fn)


def federated_secure_select(
    client_keys: object, max_key: object, server_val: object, select_fn: object
) -> Value:
    """As `federated_select`, for a backend that hides the keys. fedcore's give no privacy."""
    return _select(Operands(secure.SELECT), client_keys, max_key, server_val, select_fn)


def _select(
    call: Operands, client_keys: object, max_key: object, server_val: object, fn: object
) -> Value:
    key = TensorType(np.int32)
    keys = call.placed(client_keys, "client_keys", CLIENTS)
    nests.check_assignable(
        at_clients(TensorType(np.int32, [None])), keys.type, call.where("client_keys")
    )
    limit = values.conform(max_key, at_server(key), call.where("max_key"))
    table = call.placed(server_val, "server_val", SERVER)
    function = call.function_of(fn, "select_fn", StructType.unnamed(table.type.member, key))
    return call.emit(at_clients(SequenceType(function.type.result)), keys, limit, table, function)


def federated_secure_sum(value: object, max_input: object) -> Value:
    """The exact sum of integers that each lie between 0 and `max_input`, inclusive.

    `max_input` is one integer, or one for each tensor of `value`. fedcore simulates secure sums;
    it gives no privacy.

    The tensors have known shapes. A bound may also cover a group of tensors, and is a constant or
    an unplaced value given at run time. An input out of range raises a ValueError for the first
    such client. If all are in range but a total does not fit its dtype, the error is an
    OverflowError.

    Args:
        value: Integers at the clients, alone or in a struct.
        max_input: The largest that a client may give. Any other value is an error.

    Returns:
        The sum, at the server. It needs `backends.test.local_context()`, or the rewrite of
        `backends.test.replace_secure_intrinsics_with_bodies`.
    """
    return _secure_sum(secure.BOUNDED_SUM, value, max_input)


def federated_secure_sum_bitwidth(value: object, bitwidth: object) -> Value:
    """The exact sum of integers that each lie between 0 and `2**bitwidth - 1`, inclusive.

    `bitwidth` is one integer from 0 to 62, or one for each tensor of `value`. fedcore simulates
    secure sums; it gives no privacy.
    """
    return _secure_sum(secure.BITWIDTH_SUM, value, bitwidth)


def federated_secure_modular_sum(value: object, modulus: object) -> Value:
    """The exact sum of any integers, reduced to the range from 0 to `modulus - 1`.

    `modulus` is one integer, or one for each tensor of `value`. fedcore simulates secure sums; it
    gives no privacy.

    A modulus is at least 1 and at most the dtype's maximum plus 1, and fits in 64 bits.
    """
    return _secure_sum(secure.MODULAR_SUM, value, modulus)


def _secure_sum(name: str, value: object, bound: object) -> Value:
    call = Operands(name)
    node = call.placed(value, "value", CLIENTS)
    call.summable(node.type.member, "value", tensors.is_integer, "an integer")
    argument = secure.BOUND_NAMES[name]
    bounds = _bounds(call.unplaced(bound, argument), node.type.member, call.where(argument))
    return call.emit(at_server(node.type.member), node, bounds)


def _bounds(bound: nodes.Node, member: Type, where: Where) -> nodes.Node:
    """`bound` with its fields in the order of `member`'s; one integer covers a whole struct."""
    kind = bound.type
    if isinstance(kind, TensorType):
        if tensors.is_integer(kind.dtype) and tensors.num_elements_in_shape(kind.shape) == 1:
            return bound
    elif isinstance(kind, StructType) and isinstance(member, StructType):
        order = nests.align(member, nests.names_of(kind))
        if order is not None:
            fields = [
                _bounds(nodes.select(bound, index), child, where.field(key))
                for index, (key, child) in zip(order, nests.keyed(member), strict=True)
            ]
            return values.tuple_node(nests.names_of(member), fields, None)
    each = f", or one for each tensor of {member}" if isinstance(member, StructType) else ""
    raise where.mismatch(f"one integer{each}", kind)


def sequence_map(fn: object, arg: object) -> Value:
    """Applies `fn` to each element of a sequence, placed or not."""
    call = Operands("sequence_map")
    node, element = _sequence(call, arg, "arg")
    if isinstance(node.type, FederatedType):
        return _where_placed(lambda items: sequence_map(fn, items), node)
    function = call.function_of(fn, "fn", element)
    return call.emit(SequenceType(function.type.result), function, node)


def sequence_reduce(value: object, zero: object, op: object) -> Value:
    """Folds a sequence, placed or not, into `zero` with `op(state, element)`."""
    call = Operands("sequence_reduce")
    node, element = _sequence(call, value, "value")
    if isinstance(node.type, FederatedType):
        if isinstance(values.to_node(zero, call.where("zero")).type, FederatedType):
            both = call.placed((node, zero), "zero")
            return _where_placed(lambda pair: sequence_reduce(pair[0], pair[1], op), both)
        return _where_placed(lambda items: sequence_reduce(items, zero, op), node)
    start, step = _fold(call, zero, op, "op", element)
    # An empty sequence gives back `zero`, so the result's type must cover it.
    covers_zero = step.type.result.is_assignable_from(start.type)
    return call.emit(step.type.result if covers_zero else step.type.parameter[0], node, start, step)


def sequence_sum(value: object) -> Value:
    """The sum of the elements of a sequence, placed or not, as `federated_sum` would add them."""
    call = Operands("sequence_sum")
    node, element = _sequence(call, value, "value")
    if isinstance(node.type, FederatedType):
        return _where_placed(sequence_sum, node)
    call.summable(element, "value")
    return call.emit(element, node)


def _sequence(call: Operands, value: object, argument: str) -> tuple[nodes.Node, Type]:
    node = values.to_node(value, call.where(argument))
    member = node.type.member if isinstance(node.type, FederatedType) else node.type
    if not isinstance(member, SequenceType):
        raise call.where(argument).mismatch("a sequence", node.type)
    return node, member.element


def _where_placed(body: Callable[[Value], Value], node: nodes.Node) -> Value:
    member = node.known_as(FederatedType).type.member
    return federated_map(federated_computation(body, member), node)
