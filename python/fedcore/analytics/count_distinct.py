"""How many distinct strings the clients have, by HyperLogLog (Flajolet and others, 2007).

The first 5 bits of a 32-bit hash choose one of a sketch's 32 registers. That keeps the greatest
rank that it has met: 1 more than the zeros with which the other 27 bits begin.

So few registers say little of few strings. Those are counted by the bits that their hashes leave
unset in a bitmap (linear counting: Whang and others, 1990).
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import tensorflow as tf

from fedcore import checks
from fedcore._lazy import explain_missing_names
from fedcore.analytics import reading
from fedcore.tensorflow import computation, failures
from fedcore.tensorflow.typing import Dataset, Tensor
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_map, federated_max, federated_secure_sum
from fedcore.tracing.operands import at_clients
from fedcore.tracing.values import Value
from fedcore.types import SequenceType, TensorType

_State = TypeVar("_State")

__all__ = [
    "HLL_BIT_INDEX_TAIL",
    "HLL_SKETCH_SIZE",
    "build_client_hyperloglog_computation",
    "build_federated_secure_max_computation",
    "create_federated_hyperloglog_computation",
]
explain_missing_names(__name__)

HLL_SKETCH_SIZE = 32
HLL_BIT_INDEX_TAIL = 27

_HASHES = HLL_SKETCH_SIZE << HLL_BIT_INDEX_TAIL
_RANKS = HLL_BIT_INDEX_TAIL + 2
# The paper's correction of the bias, for 32 registers.
_ALPHA = 0.697
_SKETCH = TensorType(np.int64, [HLL_SKETCH_SIZE])
_BATCH_SIZE = 1024
_BITS = 1024
# With fewer bits unset, at about 5,000 strings, the registers take over.
_LEAST_UNSET_BITS = 8


def build_client_hyperloglog_computation() -> Computation:
    """Returns a local computation from a sequence of int64 hashes below `2**32` to their sketch."""

    @computation(SequenceType(np.int64))
    def sketch_hashes(hashes: Dataset) -> Tensor:
        def update(sketch: Tensor, batch: Tensor) -> Tensor:
            return _with_hashes(sketch, _below(_HASHES, batch, "hashes"))

        return _reduce(hashes, tf.zeros(HLL_SKETCH_SIZE, tf.int64), update)

    return sketch_hashes


def build_federated_secure_max_computation() -> Computation:
    """Returns a computation from the clients' sketches to their maximum, by a secure sum.

    Each client marks its rank in every register, so the server learns how many have each.
    """

    @computation(_SKETCH)
    def mark_ranks(sketch: Tensor) -> Tensor:
        ranks = _below(_RANKS, sketch, "sketch")
        return tf.cast(tf.equal(ranks[:, None], np.arange(_RANKS, dtype=np.int64)), tf.int32)

    @computation(mark_ranks.type_signature.result)
    def greatest_ranks(marks: Tensor) -> Tensor:
        return tf.reduce_max(tf.cast(marks > 0, tf.int64) * np.arange(_RANKS, dtype=np.int64), 1)

    @federated_computation(at_clients(_SKETCH))
    def secure_max(sketch: Value) -> Value:
        marks = federated_secure_sum(federated_map(mark_ranks, sketch), 1)
        return federated_map(greatest_ranks, marks)

    return secure_max


def create_federated_hyperloglog_computation(*, use_secagg: bool = False) -> Computation:
    """Builds an estimate of the number of distinct strings among all clients.

    A handful are nearly always counted exactly. The standard error is about 3% up to 2,000 strings,
    and grows to 18% past 5,000.

    Args:
        use_secagg: Whether the sketches are combined by a secure sum.

    Returns:
        A computation from a sequence of strings at each client to an int64 at the server.
    """
    is_secure = checks.flag(use_secagg, "use_secagg")

    @computation(SequenceType(np.str_))
    def sketch_strings(strings: Dataset) -> tuple[Tensor, Tensor]:
        def update(state: tuple[Tensor, Tensor], batch: Tensor) -> tuple[Tensor, Tensor]:
            hashes = tf.strings.to_hash_bucket_fast(batch, _HASHES)
            bits, ones = (hashes % _BITS)[:, None], tf.ones_like(hashes, tf.int32)
            return _with_hashes(state[0], hashes), tf.tensor_scatter_nd_max(state[1], bits, ones)

        empty = tf.zeros(HLL_SKETCH_SIZE, tf.int64), tf.zeros(_BITS, tf.int32)
        return _reduce(strings, empty, update)

    @computation(_SKETCH, TensorType(np.int32, [_BITS]))
    def estimate(sketch: Tensor, bitmap: Tensor) -> Tensor:
        many = _ALPHA * HLL_SKETCH_SIZE**2 / tf.reduce_sum(2.0 ** -tf.cast(sketch, tf.float64))
        unset = tf.reduce_sum(tf.cast(bitmap <= 0, tf.float64))
        few = tf.math.log(tf.maximum(unset, _LEAST_UNSET_BITS) / _BITS) / np.log1p(-1 / _BITS)
        count = tf.where(unset >= _LEAST_UNSET_BITS, few, tf.maximum(few, many))
        return tf.cast(tf.round(count), tf.int64)

    secure_max = build_federated_secure_max_computation() if is_secure else None

    @federated_computation(at_clients(SequenceType(np.str_)))
    def count_distinct(client_data: Value) -> Value:
        sketch, bitmap = federated_map(sketch_strings, client_data)
        if secure_max is None:
            return federated_map(estimate, federated_max((sketch, bitmap)))
        return federated_map(estimate, (secure_max(sketch), federated_secure_sum(bitmap, 1)))

    return count_distinct


def _reduce(dataset: Dataset, empty: _State, update: Callable[[_State, Tensor], _State]) -> _State:
    batches = reading.ending(dataset).batch(_BATCH_SIZE)
    return batches.reduce(empty, tf.autograph.experimental.do_not_convert(update))


def _with_hashes(sketch: Tensor, hashes: Tensor) -> Tensor:
    registers, tails = hashes // 2**HLL_BIT_INDEX_TAIL, hashes % 2**HLL_BIT_INDEX_TAIL
    are_zeros = tails[:, None] < 2 ** np.arange(HLL_BIT_INDEX_TAIL, dtype=np.int64)
    ranks = 1 + tf.reduce_sum(tf.cast(are_zeros, tf.int64), 1)
    return tf.tensor_scatter_nd_max(sketch, registers[:, None], ranks)


def _below(end: int, values: Tensor, argument: str) -> Tensor:
    """The values, or a ValueError unless they are all from 0 to `end - 1`."""
    least, greatest = tf.reduce_min(values), tf.reduce_max(values)
    message = checks.message(argument, f"values from 0 to {end - 1}", failures.SLOT)
    found = tf.where(least < 0, least, greatest)
    check = failures.require((least >= 0) & (greatest < end), ValueError, message, [found])
    with tf.control_dependencies([check]):
        return tf.identity(values)
