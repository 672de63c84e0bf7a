"""Sums of tensors that each client first encodes, as it would to send fewer bytes."""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fedcore import checks, structure
from fedcore.aggregators import nested, quantizers, stateless, value_types
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.aggregators.quantizers import Encoder
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tensorflow import computation
from fedcore.tracing import intrinsics
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_map, federated_sum
from fedcore.tracing.operands import at_clients
from fedcore.tracing.values import Value
from fedcore.types import SERVER, TensorType, Type, nests
from fedcore.types.nests import Where

_AGGREGATIONS = {
    "SUM": federated_sum,
    "MIN": intrinsics.federated_min,
    "MAX": intrinsics.federated_max,
}


class EncodedSumFactory(UnweightedAggregationFactory):
    """The sum of tensors that each client encodes and the server decodes.

    Args:
        encoder_fn: Takes a tensor's `tf.TensorSpec`, and gives a `GatherEncoder` of TensorFlow
            Model Optimization, or an object with the same methods.
        measure_bytes: Adds the measurements `client_bytes`, the mean size of what a client would
            send, and `uncompressed_client_bytes`. Without it there are none.
    """

    def __init__(
        self, encoder_fn: Callable[[Any], Encoder], *, measure_bytes: bool = False
    ) -> None:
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

        Args:
            quantization_bits: From 1 to 16; there are `2**quantization_bits` levels.
            threshold: Tensors with at most this many elements are sent as they are.
            min_max: The lowest and the highest level for all clients. Elements are clipped to them.
            stochastic: Whether each client rounds at random, without bias, or to the nearest level.
            measure_bytes: As in the constructor.
            **kwargs: Are a TypeError, where TFF ignores them.

        Returns:
            The factory.

        Example:
            >>> quantized = tff.aggregators.EncodedSumFactory.quantize_above_threshold
            >>> process = quantized(1, 0, stochastic=False).create(tff.TensorType(np.float32, [3]))
            >>> process.next(process.initialize(), [[0.0, 3.0, 4.0]]).result.tolist()
            [0.0, 4.0, 4.0]
        """
        if kwargs:
            raise TypeError(f"quantize_above_threshold has no argument {', '.join(kwargs)}.")
        encoder_fn = functools.partial(
            _quantizer_if_large,
            threshold=checks.integer(threshold, "threshold", 0),
            bits=checks.integer(quantization_bits, "quantization_bits", 1, 16),
            bounds=None if min_max is None else _checked_bounds(min_max),
            is_stochastic=checks.flag(stochastic, "stochastic"),
        )
        return cls(encoder_fn, measure_bytes=measure_bytes)

    def create(self, value_type: Type) -> AggregationProcess:
        kind = value_types.reals_of_known_shape(value_type)
        encoders = [self._encoder(leaf, Where("value_type", at)) for at, leaf in nests.leaves(kind)]

        @computation
        def first_state() -> Any:
            return nested.pack(kind, [encoder.initial_state() for encoder in encoders])

        @computation
        def make_params(state: Any) -> Any:
            pairs = zip(encoders, nested.flatten(state, kind), strict=True)
            params = [encoder.get_params(own) for encoder, own in pairs]
            return [(sending, before) for sending, before, _ in params], [p[2] for p in params]

        @computation
        def encode(value: Any, params: Any) -> Any:
            parts, updates, size = [], [], tf.zeros([], tf.int64)
            for i, tensor in enumerate(nested.flatten(value, kind)):
                encoded, update = encoders[i].encode(tensor, params[i][0])
                parts.append(encoders[i].decode_before_sum(encoded, params[i][1]))
                updates.append(tuple(update))
                if self._measures_bytes:
                    size += _bytes_of(encoders[i], encoded)
            return (parts, 1, size), updates

        @computation
        def decode(state: Any, totals: Any, params: Any, updates: Any) -> Any:
            (parts, count, _), remaining = totals, iter(updates)
            results, states = [], []
            for i, own in enumerate(nested.flatten(state, kind)):
                results.append(encoders[i].decode_after_sum(parts[i], params[i], count))
                update = tuple(next(remaining) for _ in encoders[i].state_update_aggregation_modes)
                states.append(encoders[i].update_state(own, update))
            return nested.pack(kind, states), nested.pack(kind, results)

        @computation
        def measure(count: Any, size: Any) -> Any:
            return byte_counts(size / tf.cast(count, tf.int64), kind)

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
        encoder = self._encoder_fn(tf.TensorSpec(leaf.shape, leaf.dtype))
        if not hasattr(encoder, "decode_before_sum"):
            raise checks.mismatch("encoder_fn, result", "a GatherEncoder", checks.brief(encoder))
        if isinstance(encoder, quantizers.Uniform) and not encoder.spec.dtype.is_floating:
            raise where.mismatch("a floating-point tensor to quantize", leaf)
        for mode in encoder.state_update_aggregation_modes:
            if mode.name not in _AGGREGATIONS:
                raise checks.invalid("encoder_fn, result", "state updates by SUM, MIN or MAX", mode)
        return encoder


def byte_counts(sent: Any, kind: Type) -> Any:
    """TensorFlow code for the measurements of a client that sends `sent` bytes for its value."""
    whole = sum(value_types.size(leaf) * leaf.dtype.itemsize for leaf in nests.leaf_types(kind))
    return OrderedDict(client_bytes=sent, uncompressed_client_bytes=tf.constant(whole, tf.float64))


def _bytes_of(encoder: Encoder, encoded: Any) -> Any:
    if isinstance(encoder, quantizers.Uniform):
        return encoder.packed_bytes
    return sum(
        tf.reduce_sum(tf.cast(tf.strings.length(part), tf.int64))
        if part.dtype == tf.string
        else tf.size(part, tf.int64) * part.dtype.size
        for part in map(tf.convert_to_tensor, structure.flatten(encoded))
    )


def _quantizer_if_large(spec: Any, threshold: int, **options: Any) -> Encoder:
    is_large = spec.shape.num_elements() > threshold
    return quantizers.Uniform(spec, **options) if is_large else quantizers.Unchanged()


def _checked_bounds(min_max: Sequence[float]) -> tuple[float, float]:
    expected = "two finite numbers, the lower first"
    if not isinstance(min_max, list | tuple) or len(min_max) != 2:
        raise checks.invalid("min_max", expected, checks.brief(min_max))
    low, high = (checks.number(bound, "min_max", math.isfinite, expected) for bound in min_max)
    if low >= high:
        raise checks.invalid("min_max", expected, min_max)
    return low, high
