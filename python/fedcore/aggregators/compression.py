"""Sums of tensors that each client first encodes, as it would to send fewer bytes."""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np

from fedcore import _providers, checks, structure
from fedcore.aggregators import nested, quantizers, stateless, value_types
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.aggregators.quantizers import Encoder
from fedcore.arrays import xp
from fedcore.arrays.typing import Nest, State, Tensor
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing import intrinsics
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_map, federated_sum
from fedcore.tracing.operands import at_clients
from fedcore.tracing.values import Value
from fedcore.types import SERVER, TensorType, Type, nests, tensors
from fedcore.types.nests import Where

_AGGREGATIONS = {
    "SUM": federated_sum,
    "MIN": intrinsics.federated_min,
    "MAX": intrinsics.federated_max,
}


class EncodedSumFactory(UnweightedAggregationFactory):
    """The sum of tensors that each client encodes and the server decodes.

    An encoder of your own is TensorFlow code, so behind a PyTorch or JAX model each client's update
    is held for it.

    Args:
        encoder_fn: Takes a tensor's `tf.TensorSpec`, and gives a `GatherEncoder` of TensorFlow
            Model Optimization, or an object with the same methods.
        measure_bytes: Adds the measurements `client_bytes`, the mean size of what a client would
            send, and `uncompressed_client_bytes`. Without it there are none.
    """

    def __init__(self, encoder_fn: Callable[..., Encoder], *, measure_bytes: bool = False) -> None:
        checks.function(encoder_fn, "encoder_fn")
        self._encoder_fn = encoder_fn
        self._measures_bytes = checks.flag(measure_bytes, "measure_bytes")

    @classmethod
    def quantize_above_threshold(
        cls,
        quantization_bits: int = 8,
        threshold: int = 20000,
        *,
        min_max: Sequence[float] | None = None,
        stochastic: bool = True,
        measure_bytes: bool = False,
        **kwargs: object,
    ) -> "EncodedSumFactory":
        """Rounds each large tensor to evenly spaced levels between its least and greatest element.

        Random rounding is new in every run, unless `tf.random.set_seed` was called. A NaN stays in
        the sum. Without `min_max`, a NaN or an infinity makes its whole tensor NaN.

        The bytes are those of the packed levels, each rounded tensor's two extremes, and the small
        tensors as they are. They leave out the client's weight and the broadcast. To train with it,
        put it inside a `MeanFactory`.

        Args:
            quantization_bits: From 1 to 16; there are `2**quantization_bits` levels.
            threshold: Tensors with at most this many elements are sent as they are.
            min_max: The lowest and the highest level for all clients. Elements are clipped to them.
            stochastic: Whether each client rounds at random, without bias, or to the nearest level.
            measure_bytes: As in the constructor.
            **kwargs: Are a TypeError, where TFF ignores them.

        Returns:
            The factory.

        Examples:
            >>> quantized = tff.aggregators.EncodedSumFactory.quantize_above_threshold
            >>> process = quantized(1, 0, stochastic=False).create(tff.TensorType(np.float32, [3]))
            >>> process.next(process.initialize(), [[0.0, 3.0, 4.0]]).result.tolist()
            [0.0, 4.0, 4.0]
        """
        if kwargs:
            raise TypeError(f"quantize_above_threshold has no argument {', '.join(kwargs)}.")
        encoder_fn = _QuantizerIfLarge(
            threshold=checks.integer(threshold, "threshold", 0),
            bits=checks.integer(quantization_bits, "quantization_bits", 1, 16),
            bounds=None if min_max is None else _checked_bounds(min_max),
            is_stochastic=checks.flag(stochastic, "stochastic"),
        )
        return cls(encoder_fn, measure_bytes=measure_bytes)

    def create(self, value_type: Type) -> AggregationProcess:
        kind = value_types.reals_of_known_shape(value_type)
        encoders = [self._encoder(leaf, Where("value_type", at)) for at, leaf in nests.leaves(kind)]
        is_own, measures_bytes = (
            isinstance(self._encoder_fn, _QuantizerIfLarge),
            self._measures_bytes,
        )
        local = formula if is_own else _providers.tensorflow().computation

        @local
        def first_state() -> State:
            return nested.pack(kind, [encoder.initial_state() for encoder in encoders])

        @local
        def make_params(state: State) -> tuple[Nest, Nest]:
            pairs = zip(encoders, nested.flatten(state, kind), strict=True)
            params = [encoder.get_params(own) for encoder, own in pairs]
            return [(sending, before) for sending, before, _ in params], [p[2] for p in params]

        @local
        def encode(value: Nest, params: Nest) -> tuple[Nest, Nest]:
            parts, updates, size = [], [], xp.zeros([], np.int64)
            for i, tensor in enumerate(nested.flatten(value, kind)):
                encoded, update = encoders[i].encode(tensor, params[i][0])
                parts.append(encoders[i].decode_before_sum(encoded, params[i][1]))
                updates.append(tuple(update))
                if measures_bytes:
                    size += _bytes_of(encoders[i], encoded)
            return (parts, 1, size), updates

        @local
        def decode(state: State, totals: Nest, params: Nest, updates: Nest) -> tuple[State, Nest]:
            (parts, count, _), remaining = totals, iter(updates)
            results, states = [], []
            for i, own in enumerate(nested.flatten(state, kind)):
                results.append(encoders[i].decode_after_sum(parts[i], params[i], count))
                update = tuple(next(remaining) for _ in encoders[i].state_update_aggregation_modes)
                states.append(encoders[i].update_state(own, update))
            return nested.pack(kind, states), nested.pack(kind, results)

        @formula
        def measure(count: Tensor, size: Tensor) -> OrderedDict[str, Tensor]:
            return byte_counts(xp.astype(size, np.float64) / xp.astype(count, np.float64), kind)

        @federated_computation
        def initialize() -> Value:
            return intrinsics.federated_eval(first_state, SERVER)

        @federated_computation(initialize.type_signature.result, at_clients(kind))
        def encoded_sum(state: Value, value: Value) -> MeasuredProcessOutput:
            sent, kept = federated_map(make_params, state)
            parts, updates = federated_map(encode, (value, intrinsics.federated_broadcast(sent)))
            totals = federated_sum(parts)
            joined = [
                _AGGREGATIONS[mode.name](update)
                for encoder, own in zip(encoders, updates, strict=True)
                for mode, update in zip(encoder.state_update_aggregation_modes, own, strict=True)
            ]
            state, result = federated_map(decode, (state, totals, kept, joined))
            if not self._measures_bytes:
                return MeasuredProcessOutput(state, result, stateless.nothing())
            return MeasuredProcessOutput(
                state, result, federated_map(measure, (totals[1], totals[2]))
            )

        return AggregationProcess(initialize, encoded_sum)

    def _encoder(self, leaf: TensorType, where: Where) -> Encoder:
        if isinstance(self._encoder_fn, _QuantizerIfLarge):
            return self._encoder_fn(leaf, where)
        encoder = self._encoder_fn(_providers.tensorflow().spec_of(leaf))
        if not hasattr(encoder, "decode_before_sum"):
            raise checks.mismatch("encoder_fn, result", "a GatherEncoder", checks.brief(encoder))
        for mode in encoder.state_update_aggregation_modes:
            if mode.name not in _AGGREGATIONS:
                raise checks.invalid("encoder_fn, result", "state updates by SUM, MIN or MAX", mode)
        return encoder


def byte_counts(sent: Tensor, kind: Type) -> OrderedDict[str, Tensor]:
    """Part of a formula: the measurements of a client that sends `sent` bytes for its value."""
    whole = sum(value_types.size(leaf) * leaf.dtype.itemsize for leaf in nests.leaf_types(kind))
    return OrderedDict(client_bytes=sent, uncompressed_client_bytes=xp.asarray(whole, np.float64))


def _bytes_of(encoder: Encoder, encoded: Nest) -> Tensor | int:
    if isinstance(encoder, quantizers.Uniform):
        return encoder.packed_bytes
    if isinstance(encoder, quantizers.Unchanged):
        return math.prod(xp.shape(encoded)) * xp.dtype(encoded).itemsize
    return sum(map(_providers.tensorflow().bytes_of, structure.flatten(encoded)))


@dataclasses.dataclass(frozen=True)
class _QuantizerIfLarge:
    """The one `encoder_fn` that is not the user's, and so needs no TensorFlow."""

    threshold: int
    bits: int
    bounds: tuple[float, float] | None
    is_stochastic: bool

    def __call__(self, leaf: TensorType, where: Where) -> Encoder:
        if value_types.size(leaf) <= self.threshold:
            return quantizers.Unchanged()
        if not tensors.is_floating(leaf.dtype):
            raise where.mismatch("a floating-point tensor to quantize", leaf)
        return quantizers.Uniform(leaf, self.bits, self.bounds, self.is_stochastic)


def _checked_bounds(min_max: Sequence[float]) -> tuple[float, float]:
    expected = "two finite numbers, the lower first"
    if not isinstance(min_max, list | tuple) or len(min_max) != 2:
        raise checks.invalid("min_max", expected, checks.brief(min_max))
    low, high = (checks.number(bound, "min_max", math.isfinite, expected) for bound in min_max)
    if low >= high:
        raise checks.invalid("min_max", expected, min_max)
    return low, high
