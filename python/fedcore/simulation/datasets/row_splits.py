"""Splits each client's examples into those to train on and those to test on."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.simulation.datasets.cohorts import batching
from fedcore.simulation.datasets.cohorts.batching import Batching
from fedcore.simulation.datasets.storage.groups import Groups
from fedcore.types.arrays import Array

_ONE_SHUFFLE = Batching(None, 1, shuffle=True)
# How much is read again to see that it does not change.
_COMPARED_CLIENTS = 8
_COMPARED_EXAMPLES = 32


def check_repeatable(create: Callable[[Any], Any], client_ids: Iterable[Any]) -> None:
    """Each side makes a client's dataset anew. In another order, they would share examples."""
    left = _COMPARED_EXAMPLES
    for client_id in itertools.islice(client_ids, _COMPARED_CLIENTS):
        dataset = create(client_id)
        first, *others = (_start_of(x) for x in (dataset, dataset, create(client_id)))
        if any(other != first for other in others):
            raise _changing()
        if (left := left - len(first)) <= 0:
            return


def _start_of(dataset: Any) -> list[list[bytes]]:
    import tensorflow as tf

    return [
        [
            tf.io.serialize_tensor(leaf).numpy()
            for leaf in tf.nest.flatten(example, expand_composites=True)
            if leaf is not None and leaf.dtype != tf.variant
        ]
        for example in itertools.islice(dataset, _COMPARED_EXAMPLES)
    ]


def _changing() -> ValueError:
    advice = "Split the data before you shuffle, repeat or randomly change it."
    return checks.invalid("split_rows", "the same examples in each pass", "others", advice)


@dataclasses.dataclass(frozen=True)
class RowSplit:
    test_fraction: float
    # None keeps the examples in their order.
    key: int | None

    @classmethod
    def checked(cls, test_fraction: float, shuffle: bool, seed: int) -> "RowSplit":
        fraction = checks.number(
            test_fraction, "test_fraction", lambda x: 0 < x < 1, "a number between 0 and 1"
        )
        # No round has the number -1, so the split is unrelated to every round's shuffling.
        key = batching.round_key(checks.integer(seed, "seed", minimum=0), -1)
        return cls(fraction, key if checks.flag(shuffle, "shuffle") else None)

    def _training_counts(self, counts: Array) -> Array:
        tested = np.floor(counts * self.test_fraction + 0.5).astype(np.int64)
        return np.where(counts > 1, counts - np.clip(tested, 1, counts - 1), counts)

    def of_groups(self, groups: Groups) -> tuple[Groups, Groups]:
        everyone = np.arange(len(groups))
        streams = None if self.key is None else _ONE_SHUFFLE.streams(self.key, everyone)
        order = groups.rows(everyone, streams=streams)
        starts, kept = groups.counts.cumsum() - groups.counts, self._training_counts(groups.counts)
        return (
            Groups(groups.keys, starts, kept, order),
            Groups(groups.keys, starts + kept, groups.counts - kept, order),
        )

    def of_dataset(self, dataset: Any, is_test: bool) -> Any:
        import tensorflow as tf

        from fedcore.tensorflow.data import lazy

        recipe = lazy.recipe_of(dataset) if tf.executing_eagerly() else None
        if recipe is not None and (recipe.chain.changes or recipe.length == np.inf):
            raise _changing()
        count = dataset.cardinality()
        if not tf.executing_eagerly() or count < 0:
            ends = tf.Assert(count != tf.data.INFINITE_CARDINALITY, ["split_rows: endless dataset"])
            with tf.control_dependencies([ends]):
                count = dataset.reduce(np.int64(0), lambda seen, _: seen + 1)
        if tf.executing_eagerly():
            kept = int(self._training_counts(np.asarray(count)))
        else:
            kept = tf.reshape(tf.numpy_function(self._training_counts, [count], tf.int64), [])
        if self.key is not None:
            dataset = lazy.shuffled(dataset, int(np.uint64(self.key).view(np.int64)))
        return dataset.skip(kept) if is_test else dataset.take(kept)
