"""Runs code that is written for one client on many at once, in an eager library."""

# Methods may ask for a `Stacked`, since a formula that runs here has no other tensors.
# mypy: disable-error-code="override"

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from fedcore import structure
from fedcore.arrays.namespace import (
    BINARY,
    NUMPY,
    REDUCTIONS,
    UNARY,
    Axes,
    Namespace,
    Shape,
    Tensor,
    is_number,
)
from fedcore.arrays.typing import Scalar
from fedcore.types import TensorType, tensors
from fedcore.types.arrays import Array
from fedcore.types.core import known_shape

_Result = TypeVar("_Result")


def _operator(function: Callable[[Tensor, Tensor], Tensor], is_reflected: bool = False) -> Any:
    def apply(self: Stacked, other: object) -> Stacked:
        pair = (other, self) if is_reflected else (self, other)
        return self.space.elementwise(function, *self.space.matched(*pair))

    return apply


def _operators(function: Callable[[Tensor, Tensor], Tensor]) -> tuple[Any, Any]:
    return _operator(function), _operator(function, is_reflected=True)


class Stacked:
    """One client's tensor to a formula. `data` has a first axis of clients, or of 1 for all."""

    __slots__ = ("data", "space")
    # NumPy's arrays then leave an operation to this class.
    __array_ufunc__ = None

    def __init__(self, space: StackedNamespace, data: Any) -> None:
        self.space, self.data = space, data

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape[1:])

    @property
    def dtype(self) -> tensors.DType:
        return self.space.library.dtype(self.data)

    def for_all(self) -> Any:
        """`data`, with a row for each client even where they share it."""
        if self.data.shape[0] == self.space.count:
            return self.data
        return self.space.library.broadcast_to(self.data, (self.space.count, *self.shape))

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)

    def __neg__(self) -> Stacked:
        return Stacked(self.space, -self.data)

    def __invert__(self) -> Stacked:
        return Stacked(self.space, ~self.data)

    def __getitem__(self, index: object) -> Stacked:
        """For integers, slices, None and `...`."""
        index = index if isinstance(index, tuple) else (index,)
        return Stacked(self.space, self.data[(slice(None), *index)])

    def __iter__(self) -> Iterator[Stacked]:
        return iter(self.space.unstack(self))

    def __bool__(self) -> NoReturn:
        raise TypeError("A formula's tensor is neither true nor false. Use xp.cond or xp.where.")


class StackedNamespace(Namespace):
    """For `count` clients in `library`. A trial only finds a formula's types."""

    def __init__(self, library: Namespace, count: int, is_trial: bool = False) -> None:
        self.library, self.count, self.is_trial = library, count, is_trial
        # Whatever draws random numbers without a key sets this.
        self.has_drawn = False

    def standard(self, name: str) -> Callable[..., Tensor]:
        assert name in UNARY | BINARY | REDUCTIONS
        apply = self._reduce if name in REDUCTIONS else self.elementwise
        return functools.partial(apply, getattr(self.library, name))

    def elementwise(self, function: Callable[..., Tensor], *operands: object) -> Stacked:
        found = [x.data if type(x) is Stacked else self.asarray(x).data for x in operands]
        rank = max([x.ndim for x in found])
        aligned = [x if x.ndim == rank else x[_new_axes(rank - x.ndim)] for x in found]
        return Stacked(self, function(*aligned))

    def matched(self, x: Any, y: Any) -> tuple[Stacked, Stacked]:
        first: Any
        second: Any
        first, second = (x, y) if type(x) is type(y) is Stacked else super().matched(x, y)
        if first.data.dtype != second.data.dtype:
            raise TypeError(
                f"A formula: expected tensors of one dtype, found {first.dtype} and {second.dtype}."
            )
        return first, second

    def _reduce(
        self,
        function: Callable[..., Tensor],
        x: Tensor,
        axis: Axes = None,
        keepdims: bool = False,
        **options: Any,
    ) -> Stacked:
        own = self.asarray(x)
        if own.data.ndim == 1:
            return self._reduce(function, own[None], 0, **options)
        axes = tuple(range(1, own.data.ndim))
        if axis is not None:
            axes = tuple(_axis(own, each) for each in np.atleast_1d(axis).tolist())
        return Stacked(self, function(own.data, axis=axes, keepdims=keepdims, **options))

    def sum(
        self, x: Tensor, axis: Axes = None, keepdims: bool = False, dtype: DTypeLike | None = None
    ) -> Tensor:
        return self._reduce(self.library.sum, x, axis, keepdims, dtype=dtype)

    def cumulative_sum(self, x: Stacked, axis: int = 0) -> Tensor:
        return Stacked(self, self.library.cumulative_sum(x.data, axis=_axis(x, axis)))

    def dtype(self, x: Tensor) -> tensors.DType:
        return x.dtype if isinstance(x, Stacked) else self.library.dtype(x)

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, Stacked)

    def from_host(self, array: Array) -> Stacked:
        return Stacked(self, self.library.from_host(array)[None])

    def asarray(self, value: Any, dtype: DTypeLike | None = None) -> Stacked:
        if type(value) is not Stacked:
            is_own = not is_number(value) and self.library.is_tensor(value)
            own = value if is_own and dtype is None else self.library.asarray(value, dtype)
            return Stacked(self, own[None])
        return value if dtype is None else self.astype(value, dtype)

    def astype(self, x: Tensor, dtype: DTypeLike) -> Stacked:
        own = self.asarray(x)
        return own if own.dtype == dtype else Stacked(self, self.library.astype(own.data, dtype))

    def bitcast(self, x: Stacked, dtype: DTypeLike) -> Stacked:
        return Stacked(self, self.library.bitcast(x.data, dtype))

    def where(self, condition: Tensor, x: Scalar, y: Scalar) -> Stacked:
        return self.elementwise(self.library.where, condition, *self.matched(x, y))

    def number_from(self, function: Callable[[Any], Scalar], number: Stacked) -> Tensor:
        given = self.library.to_host(number.data) if len(number.data) else np.zeros(1, number.dtype)
        distinct, places = np.unique(given, return_inverse=True)
        results: list[Any] = [NUMPY.number_from(function, x) for x in distinct]
        found = np.stack(results)
        return Stacked(self, self.library.from_host(found[places]))

    def clip(self, x: Tensor, lower: Scalar, upper: Scalar) -> Stacked:
        bounds = (self.matched(x, bound)[1] for bound in (lower, upper))
        return self.elementwise(self.library.clip, x, *bounds)

    def inner(self, x: Tensor, y: Tensor) -> Stacked:
        return self.elementwise(self.library.inner, x, y)

    def fft(self, real: Stacked, imaginary: Stacked) -> list[Tensor]:
        return [Stacked(self, part) for part in self.library.fft(real.data, imaginary.data)]

    def call_numpy(
        self,
        function: Callable[..., object],
        result: TensorType,
        *given: Stacked,
        is_pure: bool = True,
    ) -> Tensor:
        self.has_drawn |= not is_pure
        if self.is_trial:
            return self.from_host(np.broadcast_to(np.zeros((), result.dtype), known_shape(result)))
        columns = [self.library.to_host(x.for_all()) for x in given]
        rows = (function(*(x[client, ...] for x in columns)) for client in range(self.count))
        return Stacked(self, self.library.from_host(np.array(list(rows), result.dtype)))

    def chances(self, x: Stacked, key: Tensor | None = None) -> Tensor:
        if self.is_trial or key is not None:
            return super().chances(x, key)
        return Stacked(self, self.library.chances(x.for_all()))

    def require(
        self, condition: Stacked, error: type[Exception], message: str, shown: Sequence[Tensor] = ()
    ) -> None:
        if not self.is_trial and not condition.data.all():
            super().require(condition, error, message, shown)

    def cond(
        self, condition: Tensor, if_true: Callable[[], _Result], if_false: Callable[[], _Result]
    ) -> _Result:
        chosen = self.asarray(condition)
        if not self.is_trial and chosen.data.all():
            return if_true()
        if not self.is_trial and not chosen.data.any():
            return if_false()
        return structure.map_structure(functools.partial(self.where, chosen), if_true(), if_false())

    def reshape(self, x: Tensor, shape: Shape) -> Stacked:
        own = self.asarray(x)
        # The library could not work this out for no clients.
        rest = math.prod(own.shape) // max(abs(math.prod(shape)), 1)
        sizes = (rest if size == -1 else size for size in shape)
        return Stacked(self, self.library.reshape(own.data, (len(own.data), *sizes)))

    def broadcast_to(self, x: Tensor, shape: Shape) -> Stacked:
        data = self.asarray(x).data
        data = data[_new_axes(len(shape) + 1 - data.ndim)]
        return Stacked(self, self.library.broadcast_to(data, (len(data), *shape)))

    def expand_dims(self, x: Tensor, axis: int = 0) -> Stacked:
        data = self.asarray(x).data
        return Stacked(self, data[(*[slice(None)] * (axis % data.ndim + 1), None)])

    def permute_dims(self, x: Stacked, axes: Shape) -> Stacked:
        return Stacked(self, self.library.permute_dims(x.data, (0, *(_axis(x, a) for a in axes))))

    def concat(self, parts: Sequence[Tensor], axis: int = 0) -> Stacked:
        return self._join_parts(self.library.concat, parts, axis, 0)

    def _join_parts(
        self, join: Callable[..., Tensor], parts: Sequence[Tensor], axis: int, new_axes: int
    ) -> Stacked:
        found = list(map(self.asarray, parts))
        for part in found:
            self.matched(found[0], part)
        are_shared = all(part.data.shape[0] == 1 for part in found)
        joined = [part.data if are_shared else part.for_all() for part in found]
        return Stacked(self, join(joined, axis=axis % (joined[0].ndim - 1 + new_axes) + 1))

    def stack(self, parts: Sequence[Tensor], axis: int = 0) -> Stacked:
        return self._join_parts(self.library.stack, parts, axis, 1)

    def unstack(self, x: Stacked, axis: int = 0) -> list[Stacked]:
        parts: Any = self.library.unstack(x.data, axis=_axis(x, axis))
        return [Stacked(self, part) for part in parts]

    def take(self, x: Stacked, indices: Stacked, axis: int = 0) -> Stacked:
        x, indices = self.asarray(x), self.astype(indices, np.int64)
        if len(indices.data) == 1:
            return Stacked(self, self.library.take(x.data, indices.data[0], axis=_axis(x, axis)))
        shape = [-1 if i + 1 == _axis(x, axis) else 1 for i in range(len(x.shape))]
        along = self.reshape(indices, shape).data
        taken = self.library.module.take_along_axis(x.for_all(), along, axis=_axis(x, axis))
        return Stacked(self, taken)


def _axis(x: Stacked, axis: int) -> int:
    return axis % (x.data.ndim - 1) + 1


def _new_axes(count: int) -> tuple[slice | None, ...]:
    return (slice(None), *[None] * count)
