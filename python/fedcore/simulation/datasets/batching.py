"""How a client's examples become the elements that a round sees: shuffling, batches, epochs."""

import dataclasses
import hashlib
import sys
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.runtime.sequences import batches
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


def round_key(seed: int, round_number: int) -> int:
    digest = hashlib.sha256(f"fedcore-shuffle:{seed:x}:{round_number:x}".encode()).digest()
    return int.from_bytes(digest[:8], "little")
