"""Deals the rows of a central data set to clients.

Each function returns one client id for each row, from 0 to `num_clients - 1`, for
`ClientData.from_arrays`. Every client gets at least one row.
"""

import decimal
import hashlib
import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore import checks
from fedcore.runtime.sequences.tensors import count_within
from fedcore.simulation.datasets.storage import cells
from fedcore.simulation.datasets.storage.cells import Origin
from fedcore.simulation.datasets.storage.groups import Groups, group_rows
from fedcore.types import tensors
from fedcore.types.arrays import Array

_LABEL = "a number or a string"
# So few labels may all differ and still be classes.
_FEW_CLASSES = 20


def iid_partition(num_rows: int, num_clients: int, *, seed: int) -> NDArray[np.int64]:
    """Deals the rows at random, so that clients' sizes differ by at most one.

    Args:
        num_rows: The number of examples.
        num_clients: The number of clients, at most `num_rows`.
        seed: An integer of at least 0.

    Returns:
        Each row's client, for `ClientData.from_arrays`.

    Examples:
        >>> np.bincount(tff.simulation.datasets.iid_partition(6, 3, seed=0)).tolist()
        [2, 2, 2]
    """
    count = checks.integer(num_rows, "num_rows", minimum=0)
    clients = _checked_clients(num_clients, count)
    return _random("iid", seed).permutation(count) % clients


def dirichlet_partition(
    labels: Any, num_clients: int, *, alpha: float, seed: int
) -> NDArray[np.int64]:
    """Deals each label's rows by shares that are drawn from a symmetric Dirichlet distribution.

    A small `alpha` gives each label to few clients, and a large one approaches a uniform deal. A
    client that is left with nothing then takes one random row from those that have several.

    Each distinct label is a class, so put a continuous target into bins first.

    Args:
        labels: Each row's class: a number, boolean or string.
        num_clients: At most the number of rows.
        alpha: The concentration for each client, above 0.
        seed: An integer of at least 0.
    """
    checks.number(alpha, "alpha", lambda x: 0 < x < math.inf, "a finite number above 0")
    classes, rows = _by_label(labels)
    clients = _checked_clients(num_clients, len(rows))
    if len(classes) > _FEW_CLASSES and 2 * (classes.counts == 1).sum() > len(rows):
        found = f"{len(classes):,} distinct values in {len(rows):,} rows"
        advice = "`alpha` would skew nothing. Put a continuous target into bins, as with pd.qcut."
        raise checks.invalid("labels", "classes that most rows share with another", found, advice)
    random = _random("dirichlet", seed)
    # Pólya's urn has exactly this distribution, and needs no table of labels by clients: a row
    # that follows n others of its label joins one of them with probability n / (n + clients alpha).
    earlier = count_within(classes.counts)
    joins = random.random_sample(len(rows)) < earlier / (earlier + clients * float(alpha))
    steps_back = 1 + (random.random_sample(len(rows)) * earlier).astype(np.int64)
    leaders = np.arange(len(rows)) - joins * steps_back
    while not np.array_equal(further := leaders[leaders], leaders):
        leaders = further
    owners = np.empty(len(rows), np.int64)
    owners[rows] = random.randint(clients, size=len(rows), dtype=np.int64)[leaders]
    _fill_empty_clients(owners, clients, random)
    return owners


def shard_partition(
    labels: Any, num_clients: int, *, shards_per_client: int = 2, seed: int
) -> NDArray[np.int64]:
    """Sorts the rows by label, cuts them into even shards, and deals the shards at random.

    Args:
        labels: A number, boolean or string for each row.
        num_clients: How many clients there are. Every shard needs at least one row.
        shards_per_client: How many shards each gets, and so about how many labels it sees.
        seed: An integer of at least 0.
    """
    classes, rows = _by_label(labels)
    clients = _checked_clients(num_clients, len(rows))
    shards = clients * checks.integer(shards_per_client, "shards_per_client", minimum=1)
    if shards > len(rows):
        raise ValueError(
            f"num_clients * shards_per_client: expected at most the number of rows, "
            f"{len(rows):,}, found {shards:,}."
        )
    random = _random("shard", seed)
    # Within a label the order is random, so that the order of a file does not shape the shards.
    shuffled = random.permutation(len(rows))
    label_of = np.repeat(np.arange(len(classes)), classes.counts)[shuffled]
    rows = rows[shuffled[np.argsort(label_of, kind="stable")]]
    shard_of = np.arange(len(rows)) * shards // len(rows)
    owners = np.empty(len(rows), np.int64)
    owners[rows] = (random.permutation(shards) % clients)[shard_of]
    return owners


def _by_label(labels: Any) -> tuple[Groups, Array]:
    origin = Origin.of("labels", labels)
    values = cells.as_scalars(labels, origin, _LABEL)
    if values.size and _has_fractions(values):
        labels = _ranks(values, origin)
    classes = group_rows(labels, origin, allow_bool=True)
    return classes, classes.rows(np.arange(len(classes)))


def _has_fractions(values: Array) -> bool:
    """Whether all are numbers or missing, and some are of a class that has more than integers."""
    if values.dtype != object:
        return tensors.is_floating(values.dtype)
    classes = set(map(type, values.flat)) - {type(None), bool, np.bool_}
    return all(issubclass(found, numbers.Real | decimal.Decimal) for found in classes) and any(
        not issubclass(found, numbers.Integral) for found in classes
    )


def _ranks(values: Array, origin: Origin) -> Array:
    """Integers that are ordered, and equal, as the numbers `values` are."""
    missing = values != values
    if values.dtype == object:
        missing |= cells.where_true(cells.is_missing, values.flat).reshape(values.shape)
    origin.refuse_missing(missing, _LABEL)
    if values.dtype.kind == "V":
        values = values.astype(np.float32)  # From bfloat16.
    return np.unique(values, return_inverse=True)[1].reshape(values.shape)


def _checked_clients(num_clients: Any, rows: int) -> int:
    clients = checks.integer(num_clients, "num_clients", minimum=1)
    if clients > rows:
        raise ValueError(
            f"num_clients: expected at most the number of rows, {rows:,}, so that every "
            f"client gets one, found {clients:,}."
        )
    return clients


def _random(purpose: str, seed: int) -> np.random.RandomState:
    # Unlike `Generator`, `RandomState` gives the same numbers in every release of NumPy.
    digest = hashlib.sha256(
        f"fedcore-{purpose}:{checks.integer(seed, 'seed', minimum=0):x}".encode()
    ).digest()
    return np.random.RandomState(np.frombuffer(digest, "<u4"))


def _fill_empty_clients(owners: Array, clients: int, random: np.random.RandomState) -> None:
    empty = np.flatnonzero(np.bincount(owners, minlength=clients) == 0)
    if len(empty):
        rows = random.permutation(len(owners))
        _, kept = np.unique(owners[rows], return_index=True)
        owners[np.delete(rows, kept)[: len(empty)]] = empty
