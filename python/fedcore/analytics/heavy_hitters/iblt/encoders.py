"""What a client puts into its table: its words with their counts, or keys with their values."""

import dataclasses
import sys
from collections import OrderedDict

import numpy as np
import tensorflow as tf

from fedcore import _core, checks
from fedcore.analytics import reading
from fedcore.analytics.chunked import Encoder
from fedcore.analytics.heavy_hitters.iblt.tables import Table
from fedcore.analytics.rows import Rows
from fedcore.tensorflow import failures
from fedcore.tensorflow.typing import Dataset, Tensor
from fedcore.types import SequenceType, TensorType
from fedcore.types.arrays import Array

WORDS = SequenceType(TensorType(np.str_, [None]))


def pairs_type(values: int | None) -> SequenceType:
    return SequenceType(OrderedDict(key=np.str_, value=TensorType(np.int64, [values])))


@dataclasses.dataclass(frozen=True)
class Contribution:
    """The limits on one client's words."""

    max_words: int | None
    counts_repeats: bool
    max_batches: float
    max_bytes: int

    @classmethod
    def checked(
        cls,
        max_words_per_user: int | None,
        multi_contribution: bool,
        batch_size: int,
        string_max_bytes: int | None,
    ) -> "Contribution":
        words = reading.limit(max_words_per_user, "max_words_per_user")
        counts_repeats = checks.flag(multi_contribution, "multi_contribution")
        size, batches = checks.integer(batch_size, "batch_size", 1), np.inf
        if words and counts_repeats:
            batches = reading.whole_batches(words, size, "max_words_per_user")
        cut = reading.limit(string_max_bytes, "string_max_bytes") or sys.maxsize
        return cls(words, counts_repeats, batches, cut)


class WordEncoder(Encoder):
    """Each distinct word once. Its values are its count and, if the table has room, a 1."""

    name = "encode_words"
    kind = WORDS

    def __init__(self, table: Table, limits: Contribution) -> None:
        self.table, self.results, self._limits = table, table.types, limits
        self._first = self._top = sys.maxsize
        self.most = limits.max_batches
        if limits.max_words and limits.counts_repeats:
            self._first = limits.max_words
        elif limits.max_words:
            self._top = limits.max_words

    def read(self, dataset: Dataset) -> list[Tensor]:
        words = reading.concatenated(dataset.take(self.most) if self.most < np.inf else dataset)
        if self._limits.max_bytes <= self.table.max_bytes:
            return [words]
        cut = tf.strings.substr(words[: self._first], np.int64(0), self._limits.max_bytes)
        return [_require_keys_fit(cut, self.table)]

    def encode(self, found: Rows) -> list[Array]:
        words, counts, ends = _core.tally_words(
            found.tensors[0].tolist(), found.ends, self._limits.max_bytes, self._first, self._top
        )
        values = np.ones((len(words), self.table.values), np.int64)
        if self._limits.counts_repeats:
            values[:, 0] = counts
        return self.table.encode(words, values, ends)


class PairEncoder(Encoder):
    name = "encode_pairs"

    def __init__(self, table: Table) -> None:
        self.table, self.results, self.kind = table, table.types, pairs_type(table.values)

    def read(self, dataset: Dataset) -> list[Tensor]:
        pairs = reading.stacked(dataset)
        return [_require_keys_fit(pairs["key"], self.table), pairs["value"]]

    def encode(self, found: Rows) -> list[Array]:
        keys, values = found.tensors
        return self.table.encode(keys.tolist(), values, found.ends)


def _require_keys_fit(keys: Tensor, table: Table) -> Tensor:
    """The keys, or a ValueError if one is too long. To cut it could merge it with another."""
    longest = tf.reduce_max(tf.strings.length(keys))
    expected = f"at most the table's {table.max_bytes} bytes"
    advice = "Give a string_max_bytes that holds the longest."
    message = checks.message("key", expected, failures.SLOT, advice)
    check = failures.require(longest <= table.max_bytes, ValueError, message, [longest])
    with tf.control_dependencies([check]):
        return tf.identity(keys)
