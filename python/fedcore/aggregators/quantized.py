"""Secure sums of tensors that are clipped to bounds."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedcore.aggregators import nested
from fedcore.aggregators.encodings import MAX_CLIENTS, MODULUS, Encoding, Floats, Integers
from fedcore.arrays import xp
from fedcore.arrays.namespace import SLOT
from fedcore.arrays.typing import Nest, Tensor
from fedcore.runtime.formulas import formula
from fedcore.tracing import origins
from fedcore.tracing.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_secure_modular_sum,
    federated_value,
)
from fedcore.tracing.operands import Operands, at_server
from fedcore.tracing.values import Value, to_value
from fedcore.types import CLIENTS, SERVER, StructType, TensorType, Type, arrays, containers, nests
from fedcore.types.core import member_of
from fedcore.types.nests import Where
from fedcore.types.tensors import DType

_DTYPES = tuple(map(np.dtype, (np.int32, np.int64, np.float32, np.float64)))


def secure_quantized_sum(client_value: object, lower_bound: object, upper_bound: object) -> Value:
    """Inside a federated computation: the secure sum of values that are clipped to bounds.

    `client_value` holds int32, int64, float32 or float64 tensors. The bounds are constants, or
    values at the server: one for all tensors, or a structure with one for each.

    Floats are rounded to 2**32 levels between the bounds. Integers are exact. NaN
    raises a ValueError, and an integer total that does not fit raises an OverflowError.
    fedcore simulates secure sums; it gives no privacy.
    """
    call = Operands("secure_quantized_sum")
    value = Value(call.placed(client_value, "client_value", CLIENTS))
    kind = member_of(value.type_signature)
    call.summable(kind, "client_value", _DTYPES.__contains__, "an int32, int64, float32 or float64")
    leaves = nests.leaf_types(kind)
    lowers = _bound_of_each_tensor(call, lower_bound, "lower_bound", kind)
    uppers = _bound_of_each_tensor(call, upper_bound, "upper_bound", kind)
    if not leaves:
        return federated_value(nested.pack(kind, []), SERVER)
    # Tensors with the same bounds share the work on them.
    keys = [(id(lower), id(upper)) for lower, upper in zip(lowers, uppers, strict=True)]
    distinct = list(dict.fromkeys(keys))
    firsts = [keys.index(key) for key in distinct]

    @formula(kind)
    def find_nans(value: Nest) -> Tensor:
        return xp.stack([_has_nan(tensor) for tensor in nested.flatten(value, kind)])

    total, _ = clipped_sum(
        call.name,
        value,
        federated_map(find_nans, value),
        bounds=[(lowers[i], uppers[i]) for i in firsts],
        encodings=[_encoding(leaves[i].dtype) for i in firsts],
        choices=[distinct.index(key) for key in keys],
    )
    return total


def _has_nan(tensor: Tensor) -> Tensor:
    is_float = xp.dtype(tensor).kind == "f"
    return xp.isnan(nested.greatest(tensor)) if is_float else xp.asarray(False)


def _encoding(dtype: DType) -> Encoding:
    if dtype.kind == "f":
        return Floats(spans_zero=False)
    return Integers(span=256**dtype.itemsize - 1)


def _bound_of_each_tensor(call: Operands, bound: object, argument: str, kind: Type) -> list[Value]:
    """A value at the server for each tensor of `kind`, of its dtype."""
    where = call.where(argument)
    if isinstance(bound, Value):
        bound = Value(call.placed(bound, argument, SERVER))
    made: dict[Any, Value] = {}

    def visit(bound: Nest, kind: Any, where: Where) -> list[Value]:
        if isinstance(bound, Value) and isinstance(bound.type_signature, StructType):
            bound = Value(call.placed(bound, argument, SERVER))
        member = getattr(bound.type_signature, "member", None) if isinstance(bound, Value) else None
        if isinstance(kind, TensorType):
            if isinstance(bound, Value) and kind.dtype == np.float32:
                bound = _as_float32_if_constant(bound)
            if not isinstance(bound, Value):
                key = (id(bound), kind.dtype)
                if key not in made:
                    constant = arrays.to_array(bound, TensorType(kind.dtype, None), where)
                    made[key] = federated_value(constant, SERVER)
                bound = made[key]
            _check_bound_type(bound.type_signature, kind, where)
            return [bound]
        if isinstance(member, StructType):
            order = nests.align(kind, nests.names_of(member))
            if order is None:
                raise where.mismatch(f"one bound, or one for each tensor of {kind}", member)
            items: Sequence[Any] = [bound[index] for index in order]
        elif isinstance(bound, Value) or containers.fields(bound) is None:
            items = [bound] * len(kind)
        else:
            items = nests.split(bound, kind, where)
        fields = zip(items, nests.keyed(kind), strict=True)
        return [x for item, (key, child) in fields for x in visit(item, child, where.field(key))]

    return visit(bound, kind, where)


def _as_float32_if_constant(bound: Value) -> Value:
    if origins.float64_constant(bound._node) is None:
        return bound
    return to_value(bound, at_server(TensorType(np.float32)))


def _check_bound_type(found: Any, leaf: Any, where: Where) -> None:
    member = found.member if getattr(found, "placement", None) is SERVER else None
    if not (
        isinstance(member, TensorType)
        and member.dtype == leaf.dtype
        and member.shape is not None
        and len(member.shape) <= len(leaf.shape)
        and all(a in (1, b) for a, b in zip(member.shape[::-1], leaf.shape[::-1], strict=False))
    ):
        raise where.mismatch(f"a bound at SERVER that broadcasts to {leaf}", found)


def clipped_sum(
    subject: str,
    value: Value,
    flags: Value,
    bounds: Sequence[tuple[Value, Value]],
    encodings: Sequence[Encoding],
    choices: Sequence[int],
) -> Value:
    """The sum of `value`, whose tensor `i` uses the bounds and the encoding at `choices[i]`.

    `flags` is a vector of booleans at each client. It starts with whether each tensor has a NaN.
    The result is a pair: the sum, and how many clients raised each of the further flags.
    """
    kind = member_of(value.type_signature)
    places = [str(Where(subject, path)) for path, _ in nests.leaves(kind)]

    @formula
    def make_grids(bounds: Iterable[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, ...]]:
        return [
            encoding.grid(*_checked_bounds(subject, *pair))
            for encoding, pair in zip(encodings, bounds, strict=True)
        ]

    @formula
    def quantize(
        value: Nest, grids: Sequence[Sequence[Tensor]], flags: Tensor
    ) -> tuple[Nest, Tensor]:
        chosen = zip(nested.flatten(value, kind), choices, strict=True)
        digits = [encodings[i].encode(tensor, grids[i]) for tensor, i in chosen]
        # The counts share one tensor, because each costs calls of the kernel.
        return digits, xp.concat([np.ones(1, np.int64), xp.astype(flags, np.int64)], axis=0)

    @formula
    def dequantize(
        totals: tuple[Nest, Tensor], grids: Sequence[Sequence[Tensor]]
    ) -> tuple[Nest, list[Tensor]]:
        digits, counts = totals
        count, nans, others = counts[0], counts[1 : 1 + len(places)], counts[1 + len(places) :]
        limit = f"{subject}: expected at most {MAX_CLIENTS} clients, found {SLOT}."
        xp.require(count <= MAX_CLIENTS, OverflowError, limit, [count])
        _refuse_nans(nans, count, places)
        decoded = [
            encodings[i].decode(total, count, grids[i], place)
            for total, i, place in zip(digits, choices, places, strict=True)
        ]
        return nested.pack(kind, decoded), xp.unstack(xp.astype(others, np.int32))

    grids = federated_map(make_grids, list(bounds))
    encoded = federated_map(quantize, (value, federated_broadcast(grids), flags))
    totals = federated_secure_modular_sum(encoded, np.uint64(MODULUS))
    return federated_map(dequantize, (totals, grids))


def _checked_bounds(subject: str, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    is_valid = lower <= upper
    if xp.dtype(lower).kind == "f":
        is_valid &= xp.isfinite(lower) & xp.isfinite(upper)
    message = f"{subject}: expected finite bounds, the lower first, found {SLOT} and {SLOT}."
    xp.require(xp.all(is_valid), ValueError, message, [lower, upper])
    return lower, upper


def _refuse_nans(nans: Tensor, count: Tensor, places: Sequence[str]) -> None:
    place = xp.call_numpy(lambda x: places[x.argmax()].encode(), TensorType(np.str_), nans)
    message, most = (
        f"{SLOT}: expected numbers, found NaN at {SLOT} of {SLOT} clients.",
        xp.max(nans),
    )
    xp.require(xp.equal(most, 0), ValueError, message, [place, most, count])
