"""A chunk's batches, put together as the compiled programs take them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedcore.jax.training.objective import Shapes
from fedcore.runtime.sequences.column import DatasetColumn
from fedcore.runtime.sequences.reading import ClientBatches
from fedcore.runtime.sequences.tensors import Tensors, starts_of
from fedcore.runtime.values import layouts
from fedcore.types.arrays import Array
from fedcore.types.tensors import DType

# Of a client that is read as it goes.
_BLOCK_BYTES = 16 << 20
_BLOCK_BATCHES = 1024


class Part(NamedTuple):
    """Consecutive clients from `start`, each with `counts` of the batches, which lie end to end."""

    start: int
    counts: Array
    tensors: Sequence[Tensors]
    # Whether a later part may have more of the same client's.
    may_go_on: bool = False

    def shapes(self) -> tuple[list[Shapes], Array]:
        """Those that the batches have, and which each has."""
        numbers = np.zeros(len(self.tensors[0]), np.int64)
        varying = {(id(x.starts), id(x.heads)): x for x in self.tensors}
        for column in (x for item in varying.values() for x in item.leading_sizes().T):
            numbers = _renumbered(numbers * (column.max() + 1) + column)
        examples = np.zeros(numbers.max() + 1, np.int64)
        examples[numbers] = np.arange(len(numbers))
        found = (map(tuple, item.at(examples).shapes().tolist()) for item in self.tensors)
        return list(zip(*found, strict=True)), numbers

    def totals(self, numbers: Array) -> Array:
        """Each client's sum of these, of which there is one for each batch."""
        return np.diff(np.append(0, numbers.cumsum())[self.counts.cumsum()], prepend=0)

    def only(self, is_kept: Array) -> "Part":
        kept = [item.at(np.flatnonzero(is_kept)) for item in self.tensors]
        return Part(self.start, self.totals(is_kept), kept, self.may_go_on)

    def gathered(
        self,
        chosen: Array,
        sizes: Array | None,
        depth: int,
        shapes: Shapes,
        dtypes: Sequence[DType],
    ) -> list[Array]:
        """The `chosen` batches, `[steps, lanes]`, as the first steps of `depth`.

        `sizes` are their numbers of rows, or None if none is to be padded with its first row.
        """
        flat, made = chosen.ravel(), []
        if sizes is not None:
            places = np.arange(shapes[0][0])[:, None]
            rows = np.ascontiguousarray((places * (places < sizes) + starts_of(sizes)).T)
        for item, shape, dtype in zip(self.tensors, shapes, dtypes, strict=True):
            values = item.at(flat).values(must_copy=True).astype(dtype, copy=False)
            whole = depth, chosen.shape[1], *shape
            if sizes is None and depth == len(chosen):
                made.append(values.reshape(whole))
                continue
            made.append(layouts.aligned(np.empty, whole, dtype))
            filled = made[-1][: len(chosen)]
            if sizes is not None:
                width = math.prod(shape[1:])
                table = values.reshape(int(sizes.sum()), width)
                table.take(rows, 0, filled.reshape(*rows.shape, width), mode="clip")
            else:
                filled[...] = values.reshape(filled.shape)
        return made


def _renumbered(numbers: Array) -> Array:
    """From 0, without gaps."""
    if numbers.max() > 4 * len(numbers):
        return np.unique(numbers, return_inverse=True)[1]
    return ((np.bincount(numbers) > 0).cumsum() - 1)[numbers]


class Parts(ClientBatches):
    def batch_size(self) -> int:
        """That of the data's last `batch`; 0 if there is none, or it cannot be seen."""
        alike = self._column.alike if isinstance(self._column, DatasetColumn) else None
        found = [] if alike is None else alike.batchings
        return found[-1][1] if found else 0

    def parts(self) -> Iterator[Part]:
        """One more pass over the data."""
        for clients, found in self._parts(range(len(self)), next(self._passes)):
            if found is not None:
                yield Part(clients.start, found.counts, self._in_order(found.tensors))
                continue
            elements = self._alone(clients.start)
            while block := list(_block_of(elements)):
                tensors = list(map(_joined, zip(*block, strict=True)))
                yield Part(clients.start, np.array([len(block)]), tensors, may_go_on=True)


def _block_of(elements: Iterator[list[Array]]) -> Iterator[list[Array]]:
    size = 0
    for leaves in itertools.islice(elements, _BLOCK_BATCHES):
        yield leaves
        if (size := size + sum(leaf.nbytes for leaf in leaves)) >= _BLOCK_BYTES:
            return


def _joined(arrays: Sequence[Array]) -> Tensors:
    sizes = np.array([array.size for array in arrays])
    table = np.concatenate([array.ravel() for array in arrays])
    heads = np.array([array.shape for array in arrays], np.int64)
    return Tensors([table], starts_of(sizes), sizes.cumsum(), heads=heads)
