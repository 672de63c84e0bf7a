"""The coordinate-wise median and trimmed mean, which a few wild clients cannot drag away."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.aggregators import checks, parts
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.templates import AggregationProcess
from fedcore.tensorflow import computation
from fedcore.tracing.intrinsics import federated_aggregate
from fedcore.tracing.operands import Operands
from fedcore.types import StructType, TensorType, nests

# Appending to a tensor copies it, which would take quadratic time. So the rows lie in tiers, each
# eight times the size of the one before, and a full tier is emptied into the next.
_TIER_BYTES = tuple(8192 * 8**tier for tier in range(7))
# The coordinates are ranked in blocks of about this many elements, which bounds the temporaries.
_BLOCK_ELEMENTS = 1 << 18


class _MeanOfMiddleRanks(UnweightedAggregationFactory):
    @abc.abstractmethod
    def _dropped(self, count: Any) -> Any:
        """How many of `count` values are dropped at each end; fewer than half."""

    @abc.abstractmethod
    def _mean(self, values: Any, lowest: Any, highest: Any, dropped: Any) -> Any:
        """The float64 mean of what is kept of each row, given the least and the greatest of it."""

    def create(self, value_type: Any) -> AggregationProcess:
        kind = checks.floats(value_type)
        Operands(f"{type(self).__name__}.create").summable(kind, "value_type")
        leaves = nests.leaf_types(kind)
        sizes = [math.prod(leaf.shape) for leaf in leaves]
        width = sum(sizes)
        dtype = np.dtype(np.float64 if any(x.dtype == np.float64 for x in leaves) else np.float32)
        row_bytes = max(width, 1) * dtype.itemsize
        capacities = [size // row_bytes for size in _TIER_BYTES if size >= 4 * row_bytes]
        zero = (np.zeros([0, width], dtype),) * (len(capacities) + 1)
        tiers_type = StructType.unnamed(*[TensorType(dtype, [None, width])] * len(zero))

        @computation(tiers_type, kind)
        def keep_value(tiers: Any, value: Any) -> Any:
            flat = zip(parts.flatten(value, kind), sizes, strict=True)
            pieces = [tf.reshape(tf.cast(tensor, dtype), [1, size]) for tensor, size in flat]
            row = tf.concat(pieces, axis=1) if pieces else tf.zeros([1, 0], dtype)
            return _append(row, tuple(tiers), capacities)

        @computation(tiers_type, tiers_type)
        def merge(earlier: Any, later: Any) -> Any:
            return _append(tf.concat(tuple(later), 0), tuple(earlier), capacities)

        @computation(tiers_type)
        def middle_ranks(tiers: Any) -> Any:
            count = sum(tf.shape(tier)[0] for tier in tiers)
            result = tf.cond(
                (count > 0) & (width > 0),
                lambda: self._in_blocks(tuple(tiers), count, width),
                lambda: tf.fill([width], np.float64("nan")),
            )
            pieces = tf.split(result, sizes) if sizes else []
            shaped = zip(pieces, leaves, strict=True)
            return parts.pack(kind, (tf.cast(tf.reshape(x, k.shape), k.dtype) for x, k in shaped))

        return parts.stateless(
            kind, lambda value: federated_aggregate(value, zero, keep_value, merge, middle_ranks)
        )

    def _in_blocks(self, tiers: Sequence[Any], count: Any, width: int) -> Any:
        columns = tf.maximum(_BLOCK_ELEMENTS // count, 1)

        def block(start: Any, results: Any) -> Any:
            values = tf.concat([tier[:, start : start + columns] for tier in tiers], axis=0)
            means = self._of_each_row(tf.transpose(values), count)
            return start + columns, results.write(start // columns, means)

        empty = tf.TensorArray(
            tf.float64, (width - 1) // columns + 1, infer_shape=False, element_shape=[None]
        )
        _, results = tf.while_loop(
            lambda start, _: start < width, block, (0, empty), parallel_iterations=1
        )
        return results.concat()

    def _of_each_row(self, values: Any, count: Any) -> Any:
        dropped = self._dropped(count)
        # Selection needs a total order, so NaN ranks last.
        is_nan = tf.math.is_nan(values)
        values = tf.where(is_nan, tf.constant(np.inf, values.dtype), values)
        lowest = tf.raw_ops.NthElement(input=values, n=dropped)
        highest = tf.raw_ops.NthElement(input=values, n=dropped, reverse=True)
        mean = self._mean(values, lowest, highest, dropped)
        return tf.where(_count(is_nan) > dropped, np.float64("nan"), mean)


class MedianFactory(_MeanOfMiddleRanks):
    """The median of each coordinate over the clients; of an even number, the middle two's mean.

    The server holds every client's value. NaN ranks above all numbers, so it gives NaN only where
    it reaches the middle. No clients give NaN.
    """

    def _dropped(self, count: Any) -> Any:
        return (count - 1) // 2

    def _mean(self, values: Any, lowest: Any, highest: Any, dropped: Any) -> Any:
        return tf.cast(lowest, tf.float64) / 2 + tf.cast(highest, tf.float64) / 2


class TrimmedMeanFactory(_MeanOfMiddleRanks):
    """The mean of each coordinate, without its `int(trim_fraction * n)` least and greatest values.

    The server holds every client's value. NaN ranks above all numbers, so it gives NaN only where
    there are more than are trimmed from that end. No clients give NaN.
    """

    def __init__(self, trim_fraction: float) -> None:
        expected = "a number from 0 up to, but not including, 0.5"
        self._fraction = checks.number(
            trim_fraction, "trim_fraction", lambda x: 0 <= x < 0.5, expected
        )

    def _dropped(self, count: Any) -> Any:
        return tf.cast(tf.cast(count, tf.float64) * self._fraction, tf.int32)

    def _mean(self, values: Any, lowest: Any, highest: Any, dropped: Any) -> Any:
        kept = tf.shape(values)[1] - 2 * dropped
        # Values that tie with either end are counted, since only some of them may be kept.
        is_above_lowest = values > lowest[:, None]
        is_inside = is_above_lowest & (values < highest[:, None])
        at_lowest = tf.minimum(kept + dropped - _count(is_above_lowest), kept)
        at_highest = kept - at_lowest - _count(is_inside)
        share = 1 / tf.cast(kept, tf.float64)
        mean = tf.reduce_sum(tf.cast(tf.where(is_inside, values, 0.0), tf.float64) * share, axis=1)
        for end, times in ((lowest, at_lowest), (highest, at_highest)):
            weight = tf.cast(times, tf.float64) * share
            mean += tf.math.multiply_no_nan(tf.cast(end, tf.float64), weight)
        return mean


def _count(flags: Any) -> Any:
    return tf.reduce_sum(tf.cast(flags, tf.int32), axis=1)


def _append(rows: Any, tiers: tuple[Any, ...], capacities: Sequence[int]) -> tuple[Any, ...]:
    """The tiers, with `rows` added. The last one has no capacity."""
    joined = tf.concat([tiers[0], rows], axis=0)
    if not capacities:
        return (joined,)
    return tf.cond(
        tf.shape(joined)[0] < capacities[0],
        lambda: (joined, *tiers[1:]),
        lambda: (
            tf.zeros([0, joined.shape[1]], joined.dtype),
            *_append(joined, tiers[1:], capacities[1:]),
        ),
    )
