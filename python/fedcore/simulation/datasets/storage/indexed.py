"""A map-style data set, such as PyTorch's, which is asked for a row when a client reads it."""

import contextlib
import itertools
import sys
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.runtime import global_generators, workers
from fedcore.runtime.sequences.forms import Form
from fedcore.runtime.sequences.tensors import starts_of
from fedcore.runtime.values import layouts
from fedcore.simulation.datasets.storage import cells, tables
from fedcore.simulation.datasets.storage.groups import Groups
from fedcore.simulation.datasets.storage.tables import Table
from fedcore.types import TensorType, arrays, containers, core, nests, tensors
from fedcore.types.arrays import Array
from fedcore.types.nests import Where

# How often the first row is read with one seed. A fair coin then passes for fixed once in 128.
_TRIALS = 8


def read(dataset: Any, owners: Groups) -> tuple[Groups, Table]:
    count, classes = int(owners.counts.sum()), sys.modules.get("torch.utils.data")
    is_indexed = all(hasattr(type(dataset), name) for name in ("__getitem__", "__len__"))
    if not is_indexed or isinstance(dataset, getattr(classes, "IterableDataset", ())):
        expected = "a map-style data set, with `__len__` and `__getitem__`"
        raise checks.mismatch("dataset", expected, f"a value of type {type(dataset).__name__}")
    if len(dataset) != count:
        expected = f"{count:,} rows, one for each client id"
        raise checks.invalid("dataset", expected, f"{len(dataset):,}")
    # These two only index, which the runtime does for a whole cohort at once.
    inner, rows = dataset, np.arange(count)
    while type(inner) is getattr(classes, "Subset", None):
        inner, rows = inner.dataset, np.arange(len(inner.dataset))[inner.indices][rows]
    if type(inner) is getattr(classes, "TensorDataset", None):
        table = tables.read_arrays(tuple(inner.tensors), len(inner), "dataset.tensors")
        return owners if inner is dataset else owners.renumbered(rows), table
    return owners, Table(TensorType(np.int64), [np.arange(count)], IndexedRows(dataset))


class IndexedRows:
    """The runtime's `Loader`. One thread reads at a time, so a data set may keep a file open."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        with global_generators.borrowed():
            global_generators.seed(0)
            self.form = Form(_types_of(dataset[0], Where("dataset[0]")))
        # A form arrives in another process without its containers.
        self._element, self._order = self.form.kind.element, layouts.component_order(self.form.kind)
        kinds = nests.leaf_types(self._element)
        self._layouts = [(kind.shape, tensors.storage_dtype(kind.dtype)) for kind in kinds]
        # The most common item needs no walk.
        self._is_flat = self.form.example == tuple(kinds) and tensors.STRING not in (
            kind.dtype for kind in kinds
        )
        self.row_bytes = sum(map(layouts.fixed_size, self.form.components))
        zeros = np.zeros(1, np.int64)
        first = self.load(zeros, zeros + 1, zeros)
        for _ in range(_TRIALS - 1):
            if not all(map(_is_same, first, self.load(zeros, zeros + 1, zeros))):
                advice = (
                    "It has a state or a generator of its own, so a run could not be repeated or "
                    "resumed. Draw from the global generator of `torch`, `numpy.random` or "
                    "`random`, or seed yours from one of those in `__getitem__`."
                )
                raise checks.invalid("dataset[0]", "one result for one seed", "several", advice)

    def load(self, rows: Array, lengths: Array, seeds: Array | None) -> list[Array]:
        stacks = [np.empty((len(rows), *shape), dtype) for shape, dtype in self._layouts]
        firsts = (
            {}
            if seeds is None
            else dict(zip(starts_of(lengths).tolist(), seeds.tolist(), strict=True))
        )
        with global_generators.lock if seeds is None else global_generators.borrowed():
            for place, row in enumerate(rows.tolist()):
                workers.check_stopped()
                if place in firsts:
                    global_generators.seed(firsts[place])
                for stack, leaf in zip(stacks, self._leaves(self._dataset[row], row), strict=True):
                    stack[place, ...] = leaf
        return [stacks[index] for index in self._order]

    def _leaves(self, item: Any, row: int) -> list[Array]:
        if type(item) is tuple and self._is_flat:
            with contextlib.suppress(TypeError, ValueError):
                found = list(map(arrays.unwrap, item))
                if [(x.shape, x.dtype) for x in found] == self._layouts:
                    return found
        leaves = nests.flatten(item, self._element, Where(f"dataset[{row}]"))
        return list(itertools.starmap(_as_in_first_row, leaves))


def _is_same(a: Array, b: Array) -> bool:
    return a.tolist() == b.tolist() if a.dtype.hasobject else a.tobytes() == b.tobytes()


def _types_of(item: Any, where: Where) -> Any:
    """As PyTorch collates: Python's numbers have 64 bits. But a list of them is one tensor."""
    core.check_depth(len(where.path))
    try:
        fields = None if where.path and _is_plain_list(item) else containers.fields(item)
        if fields is None:
            array = _as_array(item)
            if array.dtype.hasobject and not all(isinstance(x, str | bytes) for x in array.flat):
                raise TypeError(
                    f"expected a tensor, a number or text, found {cells.describe(item)}."
                )
            return TensorType(array.dtype, array.shape)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{where}: {error}") from None
    names, values = fields
    if not names:
        raise checks.invalid(where, "at least one value", "none")
    children = [
        _types_of(value, where.field(index if name is None else name))
        for index, (name, value) in enumerate(zip(names, values, strict=True))
    ]
    return tables.nest_like(item, names, children)


def _is_plain_list(item: Any) -> bool:
    while isinstance(item, list) and item and isinstance(item[0], list):
        item = item[0]
    return isinstance(item, list) and all(
        isinstance(x, int | float | str | np.generic) for x in item
    )


def _as_array(value: Any) -> Array:
    return np.array(value, object) if isinstance(value, str | bytes) else arrays.unwrap(value)


def _as_in_first_row(value: Any, kind: TensorType, where: Where) -> Array:
    try:
        array = _as_array(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{where}: {error}") from None
    if array.shape != kind.shape and value is not None:
        advice = "Resize or pad the items, or give `from_arrays` a list of rows, which it pads."
        raise checks.invalid(where, f"the shape {kind.shape}, as in row 0", array.shape, advice)
    is_right = array.dtype == kind.dtype and kind.dtype != tensors.STRING
    return array if is_right else arrays.to_array(value, kind, where)
