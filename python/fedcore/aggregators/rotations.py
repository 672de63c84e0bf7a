"""Random rotations, which spread a tensor's mass over its elements before it is quantized."""

import abc
import functools
import itertools
import math
import numbers
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from fedcore import checks
from fedcore.aggregators import nested, seeds, value_types
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.aggregators.means import sum_or_default
from fedcore.arrays import randomness, xp
from fedcore.arrays.typing import Nest, Tensor
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import (
    federated_broadcast,
    federated_eval,
    federated_map,
    federated_zip,
)
from fedcore.tracing.operands import at_clients
from fedcore.tracing.values import Value
from fedcore.types import SERVER, TensorType, Type, nests, tensors

# A Hadamard matrix of this order is applied as one product, which beats five passes of butterflies.
_BLOCK = 32
# Up to 2 to these powers, float64 brings a client's integers and their totals back exactly.
_CLIENT_BITS, _TOTAL_BITS = 40, 48


class Rotation(UnweightedAggregationFactory):
    """Rotates each tensor as a vector of floats, aggregates, and rotates the result back.

    The vectors are float32, or for integers float64, which brings their sums back exactly.
    All clients of a round share the rotation. It follows from a seed in the state.
    """

    _name: str

    def __init__(
        self, inner_agg_factory: UnweightedAggregationFactory | None = None, num_repeats: int = 1
    ) -> None:
        self._inner = sum_or_default(inner_agg_factory, "inner_agg_factory")
        if not isinstance(num_repeats, numbers.Integral):
            raise checks.invalid("num_repeats", "an integer", checks.brief(num_repeats))
        self._repeats: int = checks.integer(num_repeats, "num_repeats", 1)

    @abc.abstractmethod
    def _padded_size(self, size: int) -> int:
        """The length of the vector that stands for a tensor of this size."""

    @abc.abstractmethod
    def _draw(self, size: int, seed: Tensor, dtype: DTypeLike) -> Nest:
        """The random part of one rotation."""

    @staticmethod
    @abc.abstractmethod
    def _forward(vector: Tensor, drawn: Nest) -> Tensor: ...

    @abc.abstractmethod
    def _backward(self, vector: Tensor, drawn: Nest) -> Tensor: ...

    def create(self, value_type: Type) -> AggregationProcess:
        kind = value_types.reals_of_known_shape(value_type)
        leaves: list[TensorType] = nests.leaf_types(kind)
        if len({tensors.is_integer(leaf.dtype) for leaf in leaves}) > 1:
            raise checks.mismatch("value_type", "all integers or all floats", kind)
        sizes = [self._padded_size(value_types.size(leaf)) for leaf in leaves]
        dtype = np.float64 if any(tensors.is_integer(x.dtype) for x in leaves) else np.float32
        vectors = value_types.with_leaves(kind, [TensorType(dtype, [n]) for n in sizes])
        places = [str(nests.Where(type(self).__name__, path)) for path, _ in nests.leaves(kind)]
        inner = self._inner.create(vectors)

        first_seed, repeats, forward = (
            seeds.drawing(_first_seed, "first_seed"),
            self._repeats,
            self._forward,
        )

        # The server draws once what each client would draw from the seed.
        @formula(first_seed.type_signature.result)
        def draw_rotations(seed: Tensor) -> tuple[list[list[Nest]], Tensor]:
            keys = (seed + np.array([0, step], np.int64) for step in itertools.count())
            drawn = [[self._draw(n, next(keys), dtype) for _ in range(repeats)] for n in sizes]
            return drawn, next(keys)

        @formula
        def rotate(value: Nest, drawn: Sequence[Sequence[Nest]]) -> Nest:
            rows = zip(nested.flatten(value, kind), places, sizes, drawn, strict=True)
            rotated = (
                functools.reduce(forward, turns, _as_vector(_as_floats(tensor, dtype, place), size))
                for tensor, place, size, turns in rows
            )
            return nested.pack(kind, rotated)

        @formula
        def rotate_back(total: Nest, drawn: Sequence[Sequence[Nest]]) -> Nest:
            flat = nested.flatten(total, kind)
            return nested.pack(kind, map(self._undo_rotations, flat, leaves, drawn, places))

        @federated_computation
        def initialize() -> Value:
            return federated_zip((inner.initialize(), federated_eval(first_seed, SERVER)))

        @federated_computation(initialize.type_signature.result, at_clients(kind))
        def aggregate_rotated(state: Value, value: Value) -> MeasuredProcessOutput:
            drawn, seed = federated_map(draw_rotations, state[1])
            rotated = federated_map(rotate, (value, federated_broadcast(drawn)))
            output = inner.next(state[0], rotated)
            return MeasuredProcessOutput(
                federated_zip((output.state, seed)),
                federated_map(rotate_back, (output.result, drawn)),
                federated_zip(OrderedDict({self._name: output.measurements})),
            )

        return AggregationProcess(initialize, aggregate_rotated)

    def _undo_rotations(
        self, vector: Tensor, leaf: TensorType, turns: Sequence[Nest], place: str
    ) -> Tensor:
        for drawn in reversed(turns):
            vector = self._backward(vector, drawn)
        tensor = xp.reshape(vector[: value_types.size(leaf)], leaf.shape)
        if tensors.is_integer(leaf.dtype):
            tensor = _within(xp.round(tensor), leaf.dtype, _TOTAL_BITS, f"{place}, total")
        return xp.astype(tensor, leaf.dtype)


def _first_seed(draw: Callable[[int], Tensor]) -> Tensor:
    return xp.stack([draw(2**62), xp.zeros((), np.int64)])


def _uniform(size: int, key: Tensor) -> Tensor:
    return xp.call_numpy(
        lambda x: randomness.uniform(x, [size]), TensorType(np.float32, [size]), key
    )


def _as_vector(tensor: Tensor, size: int) -> Tensor:
    vector = xp.reshape(tensor, [-1])
    missing = size - xp.shape(vector)[0]
    return xp.concat([vector, xp.zeros([missing], xp.dtype(vector))]) if missing else vector


def _as_floats(tensor: Tensor, dtype: DTypeLike, place: str) -> Tensor:
    floats = xp.astype(tensor, dtype)
    if xp.dtype(tensor) in (np.int64, np.uint64):
        return _within(floats, xp.dtype(tensor), _CLIENT_BITS, place)
    return floats


def _within(floats: Tensor, dtype: tensors.DType, bits: int, place: str) -> Tensor:
    """The floats, or an OverflowError unless they fit both an integer dtype and so many bits."""
    low, high = max(np.iinfo(dtype).min, -(2**bits)), min(np.iinfo(dtype).max, 2**bits)
    message = f"{place}: expected {dtype.name} values from {low} to {high}, found others."
    xp.require(xp.all((floats >= low) & (floats <= high)), OverflowError, message)
    return floats


class HadamardTransformFactory(Rotation):
    """Aggregates after random signs and a Walsh-Hadamard transform, and undoes both.

    Each tensor becomes a vector of the same L2 norm, padded to a power of two. The inner
    measurements are under `hd`.

    All clients of a round share the rotation, whose seed is in the state. The bytes are counted
    after the padding, which `concat_factory` around the rotation pays only once. Floats are rotated
    in float32, so results have about six digits of their tensor's norm. Integers are rotated in
    float64 and come back exactly; a value past `2**40`, or a total past `2**48` or its dtype, is an
    OverflowError.

    Args:
        inner_agg_factory: Aggregates the rotated vectors; by default, a sum.
        num_repeats: How many rotations to apply in a row.
    """

    _name = "hd"

    def _padded_size(self, size: int) -> int:
        return 1 << max(size - 1, 0).bit_length()

    def _draw(self, size: int, seed: Tensor, dtype: DTypeLike) -> Tensor:
        is_flipped = _uniform(size, seed) < 0.5
        # The signs carry the transform's scale, which saves a pass.
        scale = xp.asarray(size**-0.5, dtype)
        return xp.where(is_flipped, -scale, scale)

    @staticmethod
    def _forward(vector: Tensor, drawn: Tensor) -> Tensor:
        return _hadamard(vector * drawn)

    def _backward(self, vector: Tensor, drawn: Tensor) -> Tensor:
        return _hadamard(vector) * drawn


def _hadamard(vector: Tensor) -> Tensor:
    """The product with Sylvester's matrix of 1 and -1, which is a Kronecker product of blocks."""
    size = remaining = xp.shape(vector)[0]
    while remaining > 1:
        block = np.ones([1, 1], xp.dtype(vector))
        while len(block) < min(remaining, _BLOCK):
            block = np.block([[block, block], [block, -block]])
        # Each product transforms the last axis and makes it the first, so all end in their places.
        rows = xp.reshape(vector, [size // len(block), len(block)])
        vector = xp.inner(xp.asarray(block), rows)
        remaining //= len(block)
    return xp.reshape(vector, [size])


class DiscreteFourierTransformFactory(Rotation):
    """Aggregates after random phases and a discrete Fourier transform, and undoes both.

    Each tensor becomes a vector of the same L2 norm, padded to an even length, whose halves
    are real and imaginary parts. The inner measurements are under `dft`.

    Its seed, precision and limits are as in `HadamardTransformFactory`.

    Args:
        inner_agg_factory: Aggregates the rotated vectors; by default, a sum.
        num_repeats: How many rotations to apply in a row.
    """

    _name = "dft"

    def _padded_size(self, size: int) -> int:
        return max(size + size % 2, 2)

    def _draw(self, size: int, seed: Tensor, dtype: DTypeLike) -> tuple[Tensor, Tensor]:
        angles = xp.astype(_uniform(size // 2, seed) * (2 * math.pi), dtype)
        return xp.cos(angles) * (size // 2) ** -0.5, xp.sin(angles) * (size // 2) ** -0.5

    @staticmethod
    def _forward(vector: Tensor, drawn: Sequence[Tensor]) -> Tensor:
        return xp.concat(xp.fft(*_product(_halves(vector), drawn)))

    def _backward(self, vector: Tensor, drawn: Sequence[Tensor]) -> Tensor:
        # With its parts swapped the transform is its own inverse, but for the scale in `drawn`.
        swapped = xp.fft(*_halves(vector)[::-1])
        return xp.concat(_product(swapped, drawn)[::-1])


def _halves(vector: Tensor) -> list[Tensor]:
    return xp.unstack(xp.reshape(vector, [2, -1]))


def _product(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    """Of complex numbers, as their real and imaginary parts."""
    (a, b), (c, d) = first, second
    return [a * c - b * d, a * d + b * c]
