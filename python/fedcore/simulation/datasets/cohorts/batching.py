"""How a client's examples become the elements that a round sees: shuffling, batches, epochs."""

import dataclasses
import hashlib
import sys
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.runtime.sequences import batches, steps
from fedcore.runtime.sequences.chains import Link
from fedcore.runtime.sequences.forms import Form
from fedcore.runtime.values import layouts
from fedcore.types import SequenceType, TensorType, tensors
from fedcore.types.arrays import Array

MAX_EPOCHS = 10_000
MAX_BATCH_SIZE = 2**31 - 1
SHUFFLE_ALGORITHM = "sha256-splitmix64"


@dataclasses.dataclass(frozen=True)
class Batching:
    """`dataset.shuffle(all of it).batch(batch_size).repeat(epochs).take(max_batches)`.

    Each step is optional.
    """

    batch_size: int | None
    epochs: int
    shuffle: bool
    max_batches: int | None = None

    @classmethod
    def checked(
        cls, batch_size: Any, epochs: Any, shuffle: Any, max_batches: Any = None
    ) -> "Batching":
        checks.flag(shuffle, "shuffle")
        if batch_size is not None:
            batch_size = checks.integer(batch_size, "batch_size", 1, MAX_BATCH_SIZE)
        if max_batches is not None:
            max_batches = checks.integer(max_batches, "max_batches", 1, MAX_BATCH_SIZE)
        return cls(
            batch_size, checks.integer(epochs, "epochs", 1, MAX_EPOCHS), bool(shuffle), max_batches
        )

    def stored(self) -> dict[str, Any]:
        """The arguments of `checked`. Without `max_batches` they are those of the first release."""
        fields = dataclasses.asdict(self)
        return {k: v for k, v in fields.items() if k != "max_batches" or v is not None}

    @property
    def most_rows(self) -> int:
        """How many of a client's examples one epoch can reach."""
        return (
            sys.maxsize if self.max_batches is None else self.max_batches * (self.batch_size or 1)
        )

    @property
    def epochs_reached(self) -> int:
        return min(self.epochs, self.max_batches or self.epochs)

    def streams(self, key: int, places: Array) -> Array:
        """A random word for each epoch of each client, by its place in the round's cohort."""
        return batches.epoch_streams(np.uint64(key), places, self.epochs_reached)

    def sequence_type(self, example: Form) -> SequenceType:
        return (example if self.batch_size is None else example.batched).kind

    def links(self, form: Form, key: int, places: Any, are_rows: bool) -> list[Link]:
        """What a round does to the examples of the clients at these places.

        Those that `are_rows` of a table are shuffled by sorting, and padded if they are uneven.
        """
        batch, links = None, []
        if self.batch_size is not None:
            is_uneven = are_rows and not all(map(layouts.is_fixed, form.components))
            paddings = tuple(map(_to_longest, form.components)) if is_uneven else None
            batch, form = batches.Batch(False, paddings), form.batched
        if self.shuffle:
            most = {"most": self.most_rows} if are_rows else {}
            epochs = batches.Epochs(self.epochs_reached, batch, are_rows, **most)
            links.append(Link(epochs, form, (signed(key), places, self.batch_size or 1)))
        else:
            links += [Link(batch, form, (self.batch_size or 1,))] if batch else []
            if self.epochs > 1:
                links.append(Link(steps.Repeat.times(self.epochs), form, (self.epochs,)))
        return links + ([Link(steps.Take(), form, (self.max_batches,))] if self.max_batches else [])


def _to_longest(leaf: TensorType) -> batches.Padding:
    filler = b"" if leaf.dtype == tensors.STRING else np.zeros((), leaf.dtype)
    shape = np.array([-1 if size is None else size for size in leaf.shape or ()], int)
    return dataclasses.replace(batches.Padding.of(shape, filler), is_automatic=True)


def signed(key: int) -> int:
    return int(np.uint64(key).view(np.int64))


def round_key(seed: int, round_number: int) -> int:
    digest = hashlib.sha256(f"fedcore-shuffle:{seed:x}:{round_number:x}".encode()).digest()
    return int.from_bytes(digest[:8], "little")
