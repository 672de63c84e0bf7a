"""The interfaces of data sources."""

import abc
from collections.abc import Callable
from typing import Any

from fedcore.types import FederatedType


class FederatedDataSourceIterator(abc.ABC):
    """A stream of cohorts that can be stored and resumed."""

    @property
    @abc.abstractmethod
    def federated_type(self) -> FederatedType:
        """The type of what `select` returns."""

    @abc.abstractmethod
    def select(self, k: int | None = None) -> Any:
        """Returns the data of the next `k` clients, ready to pass to a computation."""

    @abc.abstractmethod
    def to_bytes(self) -> bytes:
        """Returns all that `from_bytes` needs to go on from this point."""

    @classmethod
    @abc.abstractmethod
    def from_bytes(cls, buffer: bytes) -> "FederatedDataSourceIterator":
        """Returns the iterator that `to_bytes` stored."""


class FederatedDataSource(abc.ABC):
    """A population of clients from which cohorts are drawn.

    A source of your own defines `federated_type` and `iterator`, and optionally the selection
    functions. In fedcore's sources, rounds are independent, and `k` runs from 0 to 100,000,000.
    With a seed, every iterator gives its rounds 0, 1, 2 and so on. Without one, the source and each
    iterator draw their own, and show it as `seed`: log it to repeat the run.
    """

    @property
    @abc.abstractmethod
    def federated_type(self) -> FederatedType:
        """The type of a cohort."""

    @abc.abstractmethod
    def iterator(self) -> FederatedDataSourceIterator:
        """Returns a new stream of cohorts."""

    def selection_fn(self, k: int) -> Callable[[int], Any]:
        """Returns a function from a round's number to its cohort of `k` clients.

        The cohort depends only on the source's seed and that number. A subclass need not offer
        this: an iterator alone gives no way to go back to a round.
        """
        raise NotImplementedError(
            f"{type(self).__name__} does not define `selection_fn`. Define it, or draw cohorts "
            "with `iterator().select(k)`."
        )

    def poisson_selection_fn(self, rate: float) -> Callable[[int], Any]:
        """Returns a function from a round's number to a cohort that has each client by chance.

        This is the sampling that `fedcore.privacy` assumes. A cohort's size varies, and may be 0.
        It takes time in proportion to that size, and depends only on the source's seed and the
        round's number. Whoever knows the seed knows who took part. A subclass need not offer this.

        Args:
            rate: The probability that a client is in a round, whoever else is.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define `poisson_selection_fn`.")

    def min_separation_selection_fn(self, k: int, *, min_separation: int) -> Callable[[int], Any]:
        """Returns a function from a round's number to `k` distinct clients, who take turns.

        These are cohorts for correlated noise. One takes time in proportion to `k`, and depends
        only on the source's seed and the round's number. A subclass need not offer this.

        Args:
            k: The size of a cohort.
            min_separation: The least difference between the numbers of two rounds that share a
                client. There must be at least `k * min_separation` clients.
        """
        name = type(self).__name__
        raise NotImplementedError(f"{name} does not define `min_separation_selection_fn`.")
