"""The clients of a round, by their positions."""

import dataclasses
from typing import Any

import numpy as np

from fedcore.simulation.datasets.cohorts.batching import Batching
from fedcore.simulation.datasets.storage.groups import Groups
from fedcore.types.arrays import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """Some clients of a round's cohort."""

    # Their positions in the population, and in the cohort, which decide their shuffling.
    clients: Array
    places: Array | range
    batching: Batching
    key: int

    def __getitem__(self, index: slice | Array) -> "Selection":
        places: Any = self.places
        is_counted = isinstance(places, range) and not isinstance(index, slice)
        chosen = places.start + places.step * index if is_counted else places[index]
        return Selection(self.clients[index], chosen, self.batching, self.key)

    def __add__(self, other: "Selection") -> "Selection":
        clients = np.concatenate([self.clients, other.clients])
        places = np.concatenate([self.place_numbers(), other.place_numbers()])
        return Selection(clients, places, self.batching, self.key)

    def place_numbers(self) -> Array:
        places = self.places
        return (
            np.arange(places.start, places.stop, places.step)
            if isinstance(places, range)
            else places
        )

    def rows(self, groups: Groups, copies: int = 1) -> Array:
        """The rows of each client in turn: shuffled for each epoch, or else `copies` times."""
        plan = self.batching
        copies = plan.epochs_reached if plan.shuffle else copies
        runs = self.clients if copies == 1 else np.repeat(self.clients, copies)
        streams = plan.streams(self.key, self.place_numbers()) if plan.shuffle else None
        return groups.rows(runs, plan.most_rows, streams)
