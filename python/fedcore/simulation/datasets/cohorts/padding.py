"""A cohort's examples as arrays of one shape, for languages that need fixed shapes."""

import sys

import numpy as np

from fedcore import checks
from fedcore.runtime.values.layouts import aligned
from fedcore.simulation.datasets.cohorts.selection import Selection
from fedcore.simulation.datasets.storage.groups import Groups
from fedcore.simulation.datasets.storage.tables import Table
from fedcore.types.arrays import Array

MAX_BYTES = 16 << 30
# Clients are gathered in blocks of about this size, so that nothing is held twice.
_BLOCK_BYTES = 1 << 20


def padded(
    selection: Selection, groups: Groups, table: Table, length: int | None
) -> tuple[list[Array], Array]:
    """The table's leaves and the mask, as `SelectedClients.padded` describes them."""
    plan = selection.batching
    size, epochs = plan.batch_size or 1, plan.epochs_reached
    counts = np.minimum(groups.counts.take(selection.clients), plan.most_rows)

    def elements(count: int) -> int:
        return min(-(-count // size) * epochs, plan.max_batches or sys.maxsize)

    needed = elements(int(counts.max(initial=0)))
    if length is None:
        length = elements(groups.largest)
    elif checks.integer(length, "length", minimum=0) < needed:
        raise ValueError(
            f"length: expected at least {needed:,}, the elements of the cohort's largest "
            f"client, found {length:,}. `as_data_source(max_batches=...)` cuts clients short."
        )
    slots, client_bytes = length * size, length * size * (table.row_bytes + 1)
    if len(counts) * client_bytes > MAX_BYTES:
        raise ValueError(
            f"padded: expected arrays of at most {MAX_BYTES >> 30} GiB, found {len(counts):,} "
            f"clients of {client_bytes:,} bytes. Choose fewer clients, or a smaller `max_batches`."
        )
    shape = (len(counts), length, size)[: 2 if plan.batch_size is None else 3]
    mask = _zeros((len(counts), slots), np.dtype(bool))
    examples = table.gather(np.zeros(0, np.int64))
    leaves = [_zeros((len(counts), slots, *leaf.shape[1:]), leaf.dtype) for leaf in examples]
    step = max(_BLOCK_BYTES // max(client_bytes, 1), 1)
    for start in range(0, len(counts), step):
        block = slice(start, start + step)
        places, is_taken = _places(counts[block], size, epochs, slots)
        rows = selection[block].rows(groups, epochs)
        if not is_taken.all():
            places, rows = places[is_taken], rows[is_taken]
        mask[block].reshape(-1)[places] = True
        for leaf, gathered in zip(leaves, table.gather(rows), strict=True):
            leaf[block].reshape(len(mask[block]) * slots, *leaf.shape[2:])[places] = gathered
    return [leaf.reshape(*shape, *leaf.shape[2:]) for leaf in leaves], mask.reshape(shape)


def _places(counts: Array, size: int, epochs: int, slots: int) -> tuple[Array, Array]:
    """Where each row of each epoch goes, and whether that is within its client's `slots`."""
    runs = np.repeat(counts, epochs)
    # An epoch starts with a new batch.
    firsts = (-(-counts // size) * size)[:, None] * np.arange(epochs)
    within = np.arange(runs.sum()) + np.repeat(firsts.ravel() - (runs.cumsum() - runs), runs)
    return within + np.repeat(np.arange(len(counts)) * slots, counts * epochs), within < slots


def _zeros(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    return np.full(shape, b"", object) if dtype.hasobject else aligned(np.zeros, shape, dtype)
