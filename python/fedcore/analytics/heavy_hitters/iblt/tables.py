"""The size of an invertible Bloom lookup table, and the Rust kernels that fill and empty one."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedcore import _core, checks
from fedcore.types import TensorType
from fedcore.types.arrays import Array

MODULUS = _core.IBLT_MODULUS

_LARGEST = 2**31 - 1
# By repetitions, the cells that a large table needs for 1,000 keys (Goodrich and Mitzenmacher).
_THRESHOLDS = {3: 1222, 4: 1295, 5: 1425, 6: 1570}
_SPARE_CELLS = 10


class Peeled(NamedTuple):
    keys: Array
    # How often each key was inserted, and the sums of its values.
    counts: Array
    values: Array
    # The insertions that could not be taken out.
    left: Array


@dataclasses.dataclass(frozen=True)
class Table:
    """A sketch of keys, which may be summed modulo `MODULUS`, and beside it their values' sums."""

    repetitions: int
    cells: int
    max_bytes: int
    values: int
    seed: int

    @classmethod
    def checked(cls, capacity: int, string_max_bytes: int, repetitions: int, seed: int) -> "Table":
        """For one value a key. It has the cells of TFF's table, so it holds as many keys."""
        keys = checks.integer(capacity, "capacity", 1, _LARGEST)
        max_bytes = checks.integer(string_max_bytes, "string_max_bytes", 1, _LARGEST)
        rows = checks.integer(repetitions, "repetitions", min(_THRESHOLDS), _LARGEST)
        # A tenth more than the threshold.
        cells = 11 * keys * _THRESHOLDS.get(rows, 250 * rows) // (10_000 * rows) + _SPARE_CELLS
        return cls(rows, cells, max_bytes, 1, checks.integer(seed, "seed", -(2**63), 2**63 - 1))

    @property
    def types(self) -> list[TensorType]:
        return [TensorType(np.int64, shape) for shape in self._shapes]

    @property
    def _shapes(self) -> list[tuple[int, int, int]]:
        widths = _core.iblt_cell_width(self.max_bytes), self.values
        return [(self.repetitions, self.cells, width) for width in widths]

    @property
    def _dimensions(self) -> tuple[int, int, int, int, int]:
        return self.repetitions, self.cells, self.max_bytes, self.values, self.seed

    def encode(self, keys: Sequence[bytes], values: Array, ends: Array) -> list[Array]:
        """The sketches and the sums of the clients whose keys stop at `ends`."""
        sketches, sums = (np.empty((len(ends), *shape), np.int64) for shape in self._shapes)
        flat = values.ravel(), ends, sketches.ravel(), sums.ravel()
        _core.iblt_encode(self._dimensions, keys, *flat)
        return [sketches, sums]

    def peel(self, sketch: Array, sums: Array) -> Peeled:
        """The keys that can be found, in the order of their bytes."""
        sketch, sums = sketch.copy(), sums.copy()
        found, counts, values, left = _core.iblt_peel(
            self._dimensions, sketch.ravel(), sums.ravel()
        )
        if sums[~sketch.any(-1)].any():
            raise ValueError(
                "value_tensor_agg_factory: expected an exact sum, found values left in cells "
                "without keys. A cell adds up several keys' values, so widen the bounds or the "
                "modulus; for negative values, a modular sum needs symmetric_range."
            )
        keys = np.array(found, object)
        order = np.argsort(keys)
        values = values.reshape(-1, self.values)
        return Peeled(keys[order], counts[order], values[order], np.array(left, np.int64))
