"""What a library must offer to formulas: a part of the Array API, and a few extras.

Dtypes are NumPy's in every library. As in TensorFlow they never mix: a Python number takes the
dtype of the tensor beside it, and is otherwise a float32 or an int32.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import array_api_compat.numpy
import numpy as np
from numpy.typing import DTypeLike

from fedcore import structure
from fedcore.arrays import randomness
from fedcore.arrays.typing import Scalar
from fedcore.arrays.typing import Tensor as Tensor
from fedcore.types import TensorType, arrays, tensors
from fedcore.types.arrays import Array
from fedcore.types.nests import Where

Shape: TypeAlias = Sequence[int]
Axes: TypeAlias = int | Sequence[int] | None
_Result = TypeVar("_Result")

SLOT = "\0"
"""Marks the places of tensors in a message for `require`."""

UNARY = frozenset(
    {"abs", "ceil", "cos", "exp", "floor", "log", "log1p", "log2", "round", "sign", "sin", "sqrt"}
    | {"square", "isfinite", "isnan", "logical_not", "zeros_like", "ones_like"}
)
BINARY = frozenset(
    {"maximum", "minimum", "equal", "not_equal"}
    | {f"bitwise_{name}" for name in ("and", "or", "xor", "left_shift", "right_shift")}
)
REDUCTIONS = frozenset({"all", "any", "max", "mean", "min"})
_REARRANGING = frozenset(
    {"broadcast_to", "concat", "expand_dims", "permute_dims", "reshape", "stack", "unstack"}
)


class Namespace:
    """That of a `module` with the Array API. Functions that are no methods are the module's."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        if not any(name in names for names in (UNARY, BINARY, REDUCTIONS, _REARRANGING)):
            raise AttributeError(name)
        function = self.standard(name)
        if name in BINARY:
            function = functools.partial(self._on_matched, function)
        setattr(self, name, function)
        return function

    def standard(self, name: str) -> Callable[..., Tensor]:
        return getattr(self.module, name)

    def _on_matched(self, function: Callable[..., Tensor], x: object, y: object) -> Tensor:
        return function(*self.matched(x, y))

    def matched(self, x: Any, y: Any) -> tuple[Tensor, Tensor]:
        """Both as tensors of one dtype."""
        if is_number(x) and not is_number(y):
            return self.asarray(x, self.dtype(y)), self.asarray(y)
        x = self.asarray(x)
        return x, self.asarray(y, self.dtype(x) if is_number(y) else None)

    def native(self, dtype: DTypeLike) -> Any:
        """The library's own form of a NumPy dtype."""
        return np.dtype(dtype)

    def dtype(self, x: Tensor) -> tensors.DType:
        return tensors.STRING if x.dtype == object else np.dtype(x.dtype)

    def shape(self, x: Tensor) -> tuple[Any, ...]:
        return tuple(x.shape)

    def is_tensor(self, x: object) -> bool:
        """Whether it is a dense tensor of this library."""
        return isinstance(x, np.ndarray)

    def from_host(self, array: Array) -> Tensor:
        """It may share the memory, and so must not be written to."""
        return array

    def to_host(self, x: Tensor) -> Array:
        return np.asarray(x)

    def asarray(self, value: Any, dtype: DTypeLike | None = None) -> Tensor:
        """A tensor from numbers or any array, converted if a `dtype` is given."""
        if not self.is_tensor(value):
            return self.from_host(_host_array(value, dtype))
        return value if dtype is None else self.astype(value, dtype)

    def astype(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        return self.module.astype(x, self.native(dtype), copy=False)

    def bitcast(self, x: Any, dtype: DTypeLike) -> Tensor:
        """The same bits, in a dtype of the same size."""
        return x.view(self.native(dtype))

    def full(self, shape: Shape, value: object, dtype: DTypeLike) -> Tensor:
        return self.broadcast_to(self.asarray(value, dtype), tuple(shape))

    def zeros(self, shape: Shape, dtype: DTypeLike) -> Tensor:
        return self.full(shape, 0, dtype)

    def arange(self, stop: int, dtype: DTypeLike) -> Tensor:
        return self.from_host(np.arange(stop).astype(dtype))

    def where(self, condition: Tensor, x: Scalar, y: Scalar) -> Tensor:
        return self.module.where(self.asarray(condition), *self.matched(x, y))

    def sum(
        self, x: Tensor, axis: Axes = None, keepdims: bool = False, dtype: DTypeLike | None = None
    ) -> Tensor:
        """In the dtype of `x`, unless another is given."""
        native = self.native(self.dtype(x) if dtype is None else dtype)
        return self.module.sum(x, axis=axis, keepdims=keepdims, dtype=native)

    def cumulative_sum(self, x: Tensor, axis: int = 0) -> Tensor:
        return self.module.cumulative_sum(x, axis=axis, dtype=x.dtype)

    def take(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        """For a vector of indices."""
        return self.module.take(x, self.asarray(indices), axis=axis)

    def number_from(self, function: Callable[[Any], Scalar], number: Tensor) -> Tensor:
        """A user's function of a scalar, such as a schedule, which may have Python's `if`."""
        result = function(number)
        return self.asarray(result, np.float32 if is_number(result) else None)

    def clip(self, x: Tensor, lower: Scalar, upper: Scalar) -> Tensor:
        return self.minimum(self.maximum(x, lower), upper)

    def multiply_no_nan(self, x: Tensor, y: Tensor) -> Tensor:
        """Zero where `y` is, whatever `x` is."""
        return self.where(self.equal(y, 0), 0, x * y)

    def divide_no_nan(self, x: Tensor, y: Tensor) -> Tensor:
        return self.where(self.equal(y, 0), 0, x / y)

    def sum_of_squares(self, x: Tensor) -> Tensor:
        return self.sum(self.square(x))

    def inner(self, x: Tensor, y: Tensor) -> Tensor:
        """The product of one matrix with the transpose of another."""
        return x @ self.module.matrix_transpose(y)

    def fft(self, real: Tensor, imaginary: Tensor) -> list[Tensor]:
        """The two parts of the discrete Fourier transform of a complex vector."""
        found = self.module.fft.fft(real + 1j * imaginary)
        return [self.astype(part, self.dtype(real)) for part in (found.real, found.imag)]

    def call_numpy(
        self,
        function: Callable[..., object],
        result: TensorType,
        *given: Tensor,
        is_pure: bool = True,
    ) -> Tensor:
        """`function` of one client's tensors as NumPy's arrays. TensorFlow's maps have no such."""
        return self.from_host(np.asarray(function(*map(self.to_host, given)), result.dtype))

    def chances(self, x: Tensor, key: Tensor | None = None) -> Tensor:
        """A uniform number below 1 for each element, which is never fit to be private noise.

        Each client and call has its own. With a key, they follow from that and from `x`.
        """
        kind, keys = TensorType(self.dtype(x), self.shape(x)), [] if key is None else [key]
        return self.call_numpy(randomness.chances, kind, x, *keys, is_pure=bool(keys))

    def require(
        self, condition: Tensor, error: type[Exception], message: str, shown: Sequence[Tensor] = ()
    ) -> None:
        """Raises a ValueError or an OverflowError unless the scalar `condition` holds."""
        check = functools.partial(_check, error, message)
        self.call_numpy(check, TensorType(np.bool_), condition, *shown, is_pure=False)

    def cond(
        self, condition: Tensor, if_true: Callable[[], _Result], if_false: Callable[[], _Result]
    ) -> _Result:
        """Both give nests of the same types. Both may run, so neither may fail for the other."""
        return if_true() if condition else if_false()

    def traced_cond(self, choose: Callable[..., Any], *branches: Callable[[], _Result]) -> _Result:
        """`cond` by a library's own, which traces both branches as functions that give lists."""
        nests: list[_Result] = []

        def flat(branch: Callable[[], _Result]) -> list[Tensor]:
            nests.append(branch())
            return list(map(self.asarray, structure.flatten(nests[-1])))

        chosen = choose(*(lambda branch=branch: flat(branch) for branch in branches))
        return structure.pack_sequence_as(nests[0], chosen)


def _check(error: type[Exception], message: str, holds: Array, *shown: Array) -> bool:
    if holds:
        return True
    texts = [x.item().decode() if x.dtype == object else str(x) for x in shown]
    raise error("".join(a + b for a, b in zip(message.split(SLOT), [*texts, ""], strict=True)))


def is_number(value: object) -> bool:
    return isinstance(value, int | float | np.float64)


def _host_array(value: object, dtype: DTypeLike | None) -> Array:
    if dtype is not None:
        return (arrays.unwrap(value) if arrays.is_array_like(value) else np.array(value)).astype(
            dtype, copy=False
        )
    if arrays.is_array_like(value):
        array = arrays.unwrap(value)
        if array.dtype.kind not in "SUT":
            return array
    where = Where("A formula's constant")
    return arrays.to_array(value, arrays.infer_type(value, where), where)  # type: ignore[arg-type]


class _NumPy(Namespace):
    # Up to so many rows, OpenBLAS keeps a product with a small matrix to the calling thread.
    _ROWS = 256

    def clip(self, x: Any, lower: Scalar, upper: Scalar) -> Tensor:
        bounds: Iterator[Any] = (self.matched(x, bound)[1] for bound in (lower, upper))
        return np.clip(x, *bounds)

    def inner(self, x: Any, y: Any) -> Tensor:
        """In pieces, since threads of its own would wait on those of the other chunks."""
        *outer, rows, size = y.shape
        step = math.gcd(rows, self._ROWS)
        pieces = y.reshape(*outer, rows // step, step, size).swapaxes(-1, -2)
        product = (x[..., None, :, :] @ pieces).swapaxes(-2, -3)
        return product.reshape(*product.shape[:-2], rows)


NUMPY = _NumPy(array_api_compat.numpy)
