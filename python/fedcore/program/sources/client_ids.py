"""A data source of client ids. It does not load TensorFlow."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.program.sources import envelope, spellings
from fedcore.program.sources.sampled import SampledIterator, SampledSource
from fedcore.program.sources.sampler import Sampler
from fedcore.types import CLIENTS, FederatedType

# A user's own sequence that is longer than this is read only where it is selected.
_MAX_COPIED = 1_000_000
_MAX_STORED = 100_000_000
_KIND = "ClientIdDataSourceIterator"


class ClientIdDataSourceIterator(SampledIterator):
    """A stream of cohorts of client ids. The arguments are those of `ClientIdDataSource`.

    Two iterators are equal when they have the same ids, wherever they are in their streams.
    """

    def __init__(
        self,
        client_ids: Sequence[str] | range,
        *,
        replace: bool | None = None,
        seed: int | None = None,
    ) -> None:
        ids, federated_type = _given(client_ids)
        super().__init__(ids, federated_type, Sampler(len(ids), replace, seed))

    def to_bytes(self) -> bytes:
        """Returns the ids and the position in the stream. A `range` takes constant space."""
        ids = self._clients
        content: dict[str, Any] = {"sampler": self._sampler.state()}
        if isinstance(ids, range):
            content["range"] = [ids.start, ids.stop, ids.step]
        elif len(ids) <= _MAX_STORED:
            content["ids"] = list(ids)
        else:
            raise ValueError(
                f"client_ids: expected at most {_MAX_STORED:,} ids to store, found {len(ids):,}. "
                "Use a `range`, or keep the seed and use `selection_fn`."
            )
        return envelope.pack(_KIND, content)

    @classmethod
    def from_bytes(cls, buffer: bytes) -> "ClientIdDataSourceIterator":
        """Resumes the stream that `to_bytes` stored. Damaged bytes raise ValueError."""

        def restore(content: Any, _: object) -> ClientIdDataSourceIterator:
            ids, kind = _checked(range(*content["range"]) if "range" in content else content["ids"])
            return cls._over(ids, kind, Sampler.from_state(len(ids), content["sampler"]))

        return envelope.unpack(_KIND, buffer, restore)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ClientIdDataSourceIterator):
            return NotImplemented
        mine, theirs = self._clients, other._clients
        if mine is theirs or isinstance(mine, range):
            return mine == theirs
        return len(mine) == len(theirs) and all(a == b for a, b in zip(mine, theirs, strict=True))


class ClientIdDataSource(SampledSource):
    """Draws cohorts of client ids, uniformly.

    It loads no TensorFlow, and copies the list. The exception is a `Sequence` class of your own
    with more than 1,000,000 ids, which is read, and checked, only where it is selected. A `range`'s
    length and ids must fit `int64`. An iterator stores up to 100,000,000 string ids, and a `range`
    in a few bytes.

    Args:
        client_ids: A sequence or array of strings, of type `{str}@CLIENTS`. Or a `range` of any
            length, which is never expanded and gives integers, of type `{int64}@CLIENTS`.
        replace: Whether a client may come more than once in a cohort. By default it may.
        seed: An integer of at least 0 that fixes the cohorts, on every platform and release.

    Raises:
        ValueError: If `client_ids` is empty, or two differ only by outer spaces or Unicode form.
    """

    def __init__(
        self,
        client_ids: Sequence[str] | range,
        *,
        replace: bool | None = None,
        seed: int | None = None,
    ) -> None:
        ids, federated_type = _given(client_ids)
        super().__init__(ids, federated_type, Sampler(len(ids), replace, seed))

    def iterator(self) -> ClientIdDataSourceIterator:
        """Returns a stream of cohorts: the same each time if a seed was given, or else new."""
        sampler = self._sampler.restarted()
        return ClientIdDataSourceIterator._over(self._clients, self._federated_type, sampler)


class _LazyIds(Sequence[str]):
    """A long sequence whose ids are checked as they are read."""

    def __init__(self, ids: Sequence[Any]) -> None:
        self._ids = ids
        self._length = len(ids)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if index >= self._length:
            raise IndexError(index)
        client_id = self._ids[index]
        _check_strings([client_id], index)
        return client_id


def _given(client_ids: Any) -> tuple[Sequence[Any], FederatedType]:
    """As `_checked`, for a new stream. A stored one goes on with whatever ids it has."""
    ids, federated_type = _checked(client_ids)
    if isinstance(ids, tuple):
        spellings.check(ids, "client_ids")
    return ids, federated_type


def _checked(client_ids: Any) -> tuple[Sequence[Any], FederatedType]:
    """The ids in a form that later changes to `client_ids` cannot spoil, and a cohort's type."""
    # NumPy and pandas: positions, not a Series' labels, must index the ids.
    ids = client_ids.tolist() if hasattr(client_ids, "tolist") else client_ids
    if not isinstance(ids, Sequence) or isinstance(ids, str | bytes):
        raise TypeError(
            f"client_ids: expected a sequence of strings, found {type(client_ids).__name__}."
        )
    if not ids:
        raise ValueError("client_ids: expected at least one id, found none.")
    if isinstance(ids, range):
        if not -(2**63) <= min(ids[0], ids[-1]) <= max(ids[0], ids[-1]) < 2**63 or ids[2**63 - 1 :]:
            raise ValueError(f"client_ids: expected a length and ids that fit int64, found {ids}.")
        return ids, FederatedType(np.int64, CLIENTS)
    if len(ids) > _MAX_COPIED and not isinstance(ids, list | tuple):
        ids = _LazyIds(ids)
    else:
        ids = checks.copied(ids)
        _check_strings(ids, 0)
    return ids, FederatedType(np.str_, CLIENTS)


def _check_strings(ids: Iterable[object], start: int) -> None:
    for index, client_id in enumerate(ids, start):
        if not isinstance(client_id, str):
            raise TypeError(f"client_ids[{index}]: expected a string, found {client_id!r}.")
