"""What the built-in sources and iterators share: a sequence of clients and a `Sampler`."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedcore import _core, checks
from fedcore.program.sources.data_source import FederatedDataSource, FederatedDataSourceIterator
from fedcore.program.sources.sampler import Sampler
from fedcore.types import FederatedType

_Self = TypeVar("_Self", bound="SampledIterator")


class _Sampled:
    def __init__(
        self, clients: Sequence[Any], federated_type: FederatedType, sampler: Sampler
    ) -> None:
        self._clients = clients
        self._federated_type = federated_type
        self._sampler = sampler

    @property
    def federated_type(self) -> FederatedType:
        """The type of a cohort."""
        return self._federated_type

    @property
    def seed(self) -> int:
        """The seed that was given or, without one, drawn. Give it again to repeat a run."""
        return self._sampler.seed

    def _cohort(self, indices: NDArray[np.uint64], round_number: int = 0) -> list[Any]:
        clients = self._clients
        if isinstance(clients, tuple):
            return _core.take_items(clients, indices)
        return [clients[index] for index in indices.tolist()]


class SampledIterator(_Sampled, FederatedDataSourceIterator):
    @classmethod
    def _over(
        cls: type[_Self], clients: Sequence[Any], federated_type: FederatedType, sampler: Sampler
    ) -> _Self:
        """An iterator over clients that are already checked, in constant time."""
        iterator = cls.__new__(cls)
        _Sampled.__init__(iterator, clients, federated_type, sampler)
        return iterator

    def select(self, k: int | None = None) -> list[Any]:
        """Returns a list of the next round's `k` clients.

        Raises:
            ValueError: If `k` is missing, negative or above 100,000,000, or if it exceeds the
                number of clients and `replace` is False.
        """
        return self._cohort(self._sampler.next(k))


class SampledSource(_Sampled, FederatedDataSource):
    def selection_fn(self, k: int) -> Callable[[int], list[Any]]:
        """Returns a function from a round's number to its cohort of `k` clients.

        The cohort depends only on `seed` and that number. With a given seed, round `n` is what an
        iterator's `select(k)` returns after `n` earlier selections.
        """
        indices = self._sampler.by_round(k)
        return lambda round_number: self._cohort(indices(round_number))

    def poisson_selection_fn(self, rate: float) -> Callable[[int], list[Any]]:
        """Returns a function from a round's number to a cohort that has each client by chance.

        See `FederatedDataSource.poisson_selection_fn`.
        """
        return self._sampler.poisson_by_round(
            rate, lambda indices, _: self._cohort(indices), self._most_copies
        )

    def min_separation_selection_fn(
        self, k: int, *, min_separation: int
    ) -> Callable[[int], list[Any]]:
        """Returns a function from a round's number to `k` distinct clients, who take turns.

        See `FederatedDataSource.min_separation_selection_fn`.
        """
        if self._most_copies > 1:
            found = f"one that is listed {self._most_copies} times"
            raise checks.invalid("min_separation_selection_fn", "distinct clients", found)
        return self._sampler.separated_by_round(
            k, min_separation, lambda indices, _: self._cohort(indices)
        )

    @functools.cached_property
    def _most_copies(self) -> int:
        """How often the same client is listed."""
        return max(collections.Counter(self._identities()).values(), default=1)

    def _identities(self) -> Iterable[object]:
        return self._clients if isinstance(self._clients, tuple) else ()
