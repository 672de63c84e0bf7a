"""One round that finds the clients' most common strings."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore import checks, kernels
from fedcore.analytics import chunked, reading
from fedcore.analytics.heavy_hitters.iblt.encoders import WORDS, Contribution, WordEncoder
from fedcore.analytics.heavy_hitters.iblt.tables import MODULUS, Table
from fedcore.tensorflow import computation
from fedcore.tensorflow.typing import Tensor
from fedcore.tracing import intrinsics
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.operands import at_clients
from fedcore.tracing.values import Value
from fedcore.types import CLIENTS, StructType, TensorType
from fedcore.types.arrays import Array

_DEFAULT_BYTES = 10
_STRINGS, _COUNTS = TensorType(np.str_, [None]), TensorType(np.int64, [None])
_DECODED = StructType.unnamed(_STRINGS, _COUNTS, _COUNTS, np.int64, np.int64)


@dataclasses.dataclass(frozen=True, eq=False)
class ServerOutput:
    """The result of a round.

    Attributes:
        clients: How many took part.
        heavy_hitters: The strings, as bytes, with the greatest count first.
        heavy_hitters_unique_counts: How many clients contributed each.
        heavy_hitters_counts: How often each was contributed.
        num_not_decoded: The contributions, one for each client and string, that were lost.
        round_timestamp: When the round ended, in seconds since 1970.
    """

    clients: Any
    heavy_hitters: Any
    heavy_hitters_unique_counts: Any
    heavy_hitters_counts: Any
    num_not_decoded: Any
    round_timestamp: Any


def build_iblt_computation(
    *,
    string_max_bytes: int | None = None,
    max_words_per_user: int | None = None,
    multi_contribution: bool = True,
    capacity: int = 1000,
    k_anonymity: int = 1,
    max_heavy_hitters: int | None = None,
    string_postprocessor: Callable[[Any], Any] | None = None,
    secure_sum_bitwidth: int | None = None,
    decode_iblt_fn: None = None,
    seed: int = 0,
    batch_size: int = 1,
    repetitions: int = 3,
) -> Computation:
    """Builds a round in which the server counts strings from only the sum of clients' tables.

    Tables are filled and summed a chunk of clients at a time, so memory does not grow with the
    cohort. Array-backed clients are the fastest. A string may be cut in the middle of a character,
    and `max_words_per_user` must be at least `batch_size`.

    Args:
        string_max_bytes: If given, a longer string is cut to this length, and counted with all that
            begin the same. Otherwise a string of more than 10 bytes is a ValueError.
        max_words_per_user: The most that one client adds to all the counts together.
        multi_contribution: If True, a client gives the strings of its first batches, with their
            repeats. If False, it gives its most frequent strings, once each.
        capacity: How many distinct strings all the clients may give. With more, most are lost.
        k_anonymity: A string is reported only if so many clients gave it.
        max_heavy_hitters: How many strings are reported at most.
        string_postprocessor: TensorFlow code from the vector of reported strings to another.
        secure_sum_bitwidth: If given, from 1 to 62, all sums are secure. A client's counts in
            one cell of its table must then be below `2**secure_sum_bitwidth`.
        decode_iblt_fn: Must be None, since the table's layout is fedcore's own.
        seed: Chooses the hash functions.
        batch_size: That of the datasets. With `multi_contribution`, a client's first
            `max_words_per_user // batch_size` batches are read.
        repetitions: Into how many cells each string goes; 3 or more.

    Returns:
        A computation from a dataset of batches of strings at each client to a `ServerOutput`.

    Examples:
        >>> find = tff.analytics.heavy_hitters.iblt.build_iblt_computation(capacity=10)
        >>> found = find([[["oak", "elm"]], [["oak"]]])
        >>> found.heavy_hitters.tolist(), found.heavy_hitters_counts.tolist()
        ([b'oak', b'elm'], [2, 1])
    """
    width = _DEFAULT_BYTES if string_max_bytes is None else string_max_bytes
    table = Table.checked(capacity, width, repetitions, seed)
    limits = Contribution.checked(
        max_words_per_user, multi_contribution, batch_size, string_max_bytes
    )
    select = functools.partial(
        _decode,
        table,
        checks.integer(k_anonymity, "k_anonymity", 1),
        reading.limit(max_heavy_hitters, "max_heavy_hitters"),
    )
    bits = secure_sum_bitwidth
    if bits is not None:
        bits = checks.integer(bits, "secure_sum_bitwidth", 1, kernels.MAX_BITWIDTH)
    if decode_iblt_fn is not None:
        advice = "Filter the result, or use `string_postprocessor`."
        raise NotImplementedError(
            checks.message("decode_iblt_fn", "None", checks.brief(decode_iblt_fn), advice)
        )
    postprocess = (
        None if string_postprocessor is None else _trace_postprocessor(string_postprocessor)
    )
    encode = WordEncoder(table, limits).in_chunks()
    decode = chunked.on_host("decode_words", select, StructType.unnamed(*table.types), _DECODED)

    @federated_computation(at_clients(WORDS))
    def heavy_hitters(examples: Value) -> Value:
        sketch, counts = intrinsics.federated_map(encode, examples)
        clients, *sums = _sum_over_clients(
            intrinsics.federated_value(1, CLIENTS), sketch, counts, bits
        )
        words, *numbers = intrinsics.federated_map(decode, sums)
        if postprocess is not None:
            words = intrinsics.federated_map(postprocess, words)
        return intrinsics.federated_zip(ServerOutput(clients, words, *numbers))

    return heavy_hitters


def _sum_over_clients(one: Value, sketch: Value, counts: Value, bits: int | None) -> list[Value]:
    if bits is None:
        return list(map(intrinsics.federated_sum, (one, sketch, counts)))
    return [
        intrinsics.federated_secure_sum(one, 1),
        intrinsics.federated_secure_modular_sum(sketch, np.int64(MODULUS)),
        intrinsics.federated_secure_sum(counts, np.int64(2**bits - 1)),
    ]


def _decode(
    table: Table, least_clients: int, most: int | None, sketch: Array, sums: Array
) -> list[Array]:
    words, clients, values, lost = table.peel(sketch, sums)
    order = np.argsort(-values[:, 0], kind="stable")
    kept = order[clients[order] >= least_clients][:most]
    return [words[kept], clients[kept], values[kept, 0], lost, np.array(time.time(), np.int64)]


def _trace_postprocessor(string_postprocessor: Callable[[Any], Any]) -> Computation:
    checks.function(string_postprocessor, "string_postprocessor")

    @computation(_STRINGS)
    def postprocess(words: Tensor) -> Tensor:
        found = tf.function(lambda strings: string_postprocessor(strings))(words)
        if not isinstance(found, tf.Tensor) or found.dtype != tf.string:
            subject = "string_postprocessor, result"
            raise checks.mismatch(subject, "a tensor of strings", checks.brief(found))
        # Fewer strings would no longer match their counts.
        return tf.reshape(found, tf.shape(words))

    return postprocess
