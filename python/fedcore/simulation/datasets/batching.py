"""How a client's examples become the elements that a round sees: shuffling, batches, epochs."""

import dataclasses
import hashlib
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.program import checks
from fedcore.simulation.datasets.groups import count_within
from fedcore.types.arrays import Array

MAX_EPOCHS = 10_000
MAX_BATCH_SIZE = 2**31 - 1
SHUFFLE_ALGORITHM = "sha256-splitmix64"


@dataclasses.dataclass(frozen=True)
class Batching:
    """`dataset.shuffle(all of it).batch(batch_size).repeat(epochs)`, each step being optional."""

    batch_size: int | None
    epochs: int
    shuffle: bool

    @classmethod
    def checked(cls, batch_size: Any, epochs: Any, shuffle: Any) -> "Batching":
        if not isinstance(shuffle, bool | np.bool_):
            raise TypeError(f"Expected `shuffle` to be True or False, found {shuffle!r}.")
        if batch_size is not None:
            batch_size = _count("batch_size", batch_size, MAX_BATCH_SIZE)
        return cls(batch_size, _count("epochs", epochs, MAX_EPOCHS), bool(shuffle))

    def element_spec(self, example_spec: Any) -> Any:
        if self.batch_size is None:
            return example_spec
        return self.batched(_no_examples(example_spec)).element_spec

    def batched(self, dataset: Any) -> Any:
        return dataset if self.batch_size is None else dataset.batch(self.batch_size)

    def in_order(self, dataset: Any) -> Any:
        """The elements without shuffling."""
        batches = self.batched(dataset)
        return batches if self.epochs == 1 else batches.repeat(self.epochs)

    def streams(self, key: int, first: int, clients: int) -> Array:
        """A random word for each epoch of each client, from position `first` of a cohort on."""
        of_client = _splitmix(np.uint64(key), np.arange(first, first + clients))
        return _splitmix(of_client[:, None], np.arange(self.epochs)).ravel()


def _count(name: str, value: Any, most: int) -> int:
    if checks.integer(name, value, minimum=1) > most:
        raise ValueError(f"Expected `{name}` to be at most {most:,}, found {value:,}.")
    return int(value)


def _no_examples(element_spec: Any) -> Any:
    """An empty dataset of this element type."""
    variant = tf.data.experimental.to_variant(tf.data.Dataset.range(0))
    return tf.data.experimental.from_variant(variant, element_spec)


def round_key(seed: int, round_number: int) -> int:
    digest = hashlib.sha256(f"fedcore-shuffle:{seed:x}:{round_number:x}".encode()).digest()
    return int.from_bytes(digest[:8], "little")


def _splitmix(state: Any, index: Array) -> Array:
    """Output number `index` of SplitMix64 from `state`, which needs none of the earlier ones."""
    word = state + (index + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        word ^= word >> np.uint64(shift)
        word *= np.uint64(factor)
    return word ^ (word >> np.uint64(31))


def shuffled_runs(streams: Array, counts: Array) -> Array:
    """The order that shuffles each run of `counts[i]` items within itself, by `streams[i]`."""
    half = np.uint64(32)
    keys = _splitmix(np.repeat(streams, counts), count_within(counts)) >> half
    keys |= np.repeat(np.arange(len(counts), dtype=np.uint64) << half, counts)
    return np.argsort(keys, kind="stable")


def shuffled_epochs(dataset: Any, streams: Array, batching: Batching) -> Any:
    """The elements of a real dataset, shuffled anew by each of `streams`."""
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("Expected a dataset that ends, since `shuffle` is True; found it endless.")
    leaves = tf.nest.flatten(dataset.element_spec)

    @tf.autograph.experimental.do_not_convert
    def epoch(stream: Any) -> Any:
        # `Dataset.shuffle` would mix in TensorFlow's global seed.
        variant = tf.raw_ops.ShuffleDataset(
            input_dataset=tf.data.experimental.to_variant(dataset),
            buffer_size=tf.data.UNKNOWN_CARDINALITY,
            seed=stream,
            seed2=1,
            reshuffle_each_iteration=False,
            output_types=[s.dtype if isinstance(s, tf.TensorSpec) else tf.variant for s in leaves],
            output_shapes=[None] * len(leaves),
        )
        return batching.batched(tf.data.experimental.from_variant(variant, dataset.element_spec))

    seeds = streams.view(np.int64)
    if len(seeds) > 1:
        elements = tf.data.Dataset.from_tensor_slices(seeds).flat_map(epoch)
    else:
        elements = epoch(seeds[0])
    # A variant alone does not keep the dataset's generators and resources alive.
    elements.unshuffled = dataset
    return elements
