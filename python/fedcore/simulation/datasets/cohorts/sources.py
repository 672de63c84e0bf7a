"""The data source over a `ClientData`, and its iterators."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np

from fedcore import checks
from fedcore.program.sources import envelope
from fedcore.program.sources.data_source import FederatedDataSource, FederatedDataSourceIterator
from fedcore.program.sources.sampler import Sampler
from fedcore.simulation.datasets.cohorts import batching
from fedcore.simulation.datasets.cohorts.batching import Batching
from fedcore.simulation.datasets.cohorts.populations import Population
from fedcore.simulation.datasets.cohorts.selected_clients import SelectedClients
from fedcore.simulation.datasets.cohorts.selection import Selection
from fedcore.simulation.datasets.storage import cells
from fedcore.types import CLIENTS, FederatedType, arrays
from fedcore.types.arrays import Array

_KIND = "ClientDataSourceIterator"


class _Rounds:
    """What a source and its iterators share."""

    _population: Any

    def __init__(self, plan: Batching, sampler: Sampler) -> None:
        self._batching = plan
        self._sampler = sampler
        self._member = self._population.sequence_type(plan)

    @property
    def federated_type(self) -> FederatedType:
        """The type of a cohort."""
        return FederatedType(self._member, CLIENTS)

    @property
    def seed(self) -> int:
        """The seed that was given or, without one, drawn. Give it again to repeat a run."""
        return self._sampler.seed

    def _cohort(self, clients: Array, round_number: int) -> SelectedClients:
        key = batching.round_key(self.seed, round_number)
        selection = Selection(clients.view(np.int64), range(len(clients)), self._batching, key)
        return SelectedClients(selection, self._population)


class ClientDataSourceIterator(_Rounds, FederatedDataSourceIterator):
    """A stream of cohorts from a `ClientData`."""

    _population: ClassVar[Population]  # type: ignore[misc]

    def select(self, k: int | None = None) -> SelectedClients:
        """Returns the next round's `k` clients: a sequence of datasets, with `client_ids`."""
        return self._cohort(*self._sampler.next_numbered(k))

    def to_bytes(self) -> bytes:
        """Returns the position in the stream, in a few hundred bytes that hold no examples."""
        content = {
            "sampler": self._sampler.state(),
            "batching": self._batching.stored(),
            "shuffle_algorithm": batching.SHUFFLE_ALGORITHM,
            "clients": len(self._population.ids),
            "fingerprint": self._population.fingerprint,
        }
        return envelope.pack(_KIND, content)

    @classmethod
    def from_bytes(cls, buffer: bytes) -> "ClientDataSourceIterator":
        """Resumes a stream. Call it on any iterator over the same data, or on that one's type.

        Raises:
            ValueError: If the bytes are damaged, or come from data with other clients.
        """
        population = cls._population

        def restore(content: Any, _: object) -> ClientDataSourceIterator:
            if content["shuffle_algorithm"] != batching.SHUFFLE_ALGORITHM:
                raise ValueError(
                    f"buffer: expected the shuffle {batching.SHUFFLE_ALGORITHM}, "
                    f"found {content['shuffle_algorithm']}."
                )
            if content["fingerprint"] != population.fingerprint:
                raise ValueError(
                    f"buffer: expected one from these {len(population.ids):,} clients, found "
                    f"one from {content['clients']:,} clients with other ids or numbers of rows."
                )
            sampler = Sampler.from_state(len(population.ids), content["sampler"])
            return cls(Batching.checked(**content["batching"]), sampler)

        return envelope.unpack(_KIND, buffer, restore)


class ClientDataSource(_Rounds, FederatedDataSource):
    """Draws cohorts from a `ClientData`, uniformly. See `ClientData.as_data_source`."""

    def __init__(
        self, population: Population, plan: Batching, replace: bool | None, seed: int | None
    ) -> None:
        self._population = population
        # A class of its own, through which the class method `from_bytes` finds these clients.
        self._iterator_class = type(_KIND, (ClientDataSourceIterator,), {"_population": population})
        super().__init__(plan, Sampler(len(population.ids), replace, seed))

    def iterator(self) -> ClientDataSourceIterator:
        """Returns a stream of cohorts: the same each time if a seed was given, or else new."""
        return self._iterator_class(self._batching, self._sampler.restarted())

    def selection_fn(self, k: int) -> Callable[[int], SelectedClients]:
        """Returns a function from a round's number to its cohort of `k` clients.

        The clients and their shuffling depend only on `seed` and that number. With a given seed,
        round `n` is what an iterator's `select(k)` returns after `n` earlier selections.
        """
        clients = self._sampler.by_round(k)
        return lambda round_number: self._cohort(clients(round_number), round_number)

    def poisson_selection_fn(self, rate: float) -> Callable[[int], SelectedClients]:
        """Returns a function from a round's number to a cohort that has each client by chance.

        See `FederatedDataSource.poisson_selection_fn`.
        """
        return self._sampler.poisson_by_round(rate, self._cohort)

    def min_separation_selection_fn(
        self, k: int, *, min_separation: int
    ) -> Callable[[int], SelectedClients]:
        """Returns a function from a round's number to `k` distinct clients, who take turns.

        See `FederatedDataSource.min_separation_selection_fn`.
        """
        return self._sampler.separated_by_round(k, min_separation, self._cohort)

    def cohort(self, client_ids: Any, *, round_number: int = 0) -> SelectedClients:
        """Returns the cohort of these clients, in this order, batched as a drawn one is.

        `seed`, `round_number` and each client's place in the list decide its shuffling.
        """
        round_number = checks.integer(round_number, "round_number", minimum=0)
        if not isinstance(client_ids, Iterable) or isinstance(client_ids, str | bytes):
            raise TypeError(f"client_ids: expected a list of ids, found {client_ids!r}.")
        ids = arrays.unwrap(client_ids) if arrays.is_array_like(client_ids) else list(client_ids)
        positions = self._population.find(ids)
        for index in np.flatnonzero(positions < 0)[:1]:
            raise ValueError(
                f"client_ids[{index}]: expected the id of a client, "
                f"found {cells.describe(ids[index])}."
            )
        return self._cohort(positions, round_number)
