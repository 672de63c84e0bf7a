"""Clients' datasets as one column, however they were handed over."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from fedcore import _providers
from fedcore.runtime.sequences import elements, tensors
from fedcore.runtime.sequences.chains import Link
from fedcore.runtime.sequences.elements import Elements
from fedcore.runtime.sequences.following import Table
from fedcore.runtime.sequences.forms import Form
from fedcore.runtime.sequences.loading import Load, Loader
from fedcore.runtime.sequences.recipes import Recipe, Recipes
from fedcore.runtime.sequences.steps import WithFunction
from fedcore.runtime.sequences.tensors import CannotPackError
from fedcore.runtime.values import layouts
from fedcore.runtime.values.columns import Column, PackedColumn
from fedcore.types import SequenceType, TensorType
from fedcore.types.arrays import Array

# With fewer datasets, a function may be one client's own, and compiling it would not pay.
MIN_SHARERS = 4


class NeedsPassesError(CannotPackError):
    """A dataset changes from pass to pass, and its function may take several."""


class Foreign(Protocol):
    """A dataset that only its own language can read."""

    variant: Any
    # Whether a pass over it can change what the next one gives.
    may_count_passes: bool
    writes_variables: bool

    def unread(self, seed: object) -> Any:
        """The language's buffer."""


Record: TypeAlias = Recipe | Foreign


@dataclasses.dataclass(frozen=True)
class Reading:
    """What a function takes for a dataset: a sequence of `kind`, after these further `links`."""

    kind: SequenceType
    links: tuple[Link, ...] = ()
    # If not, a dataset that changes from pass to pass must be packed in `passes`.
    is_one_pass: bool = True
    # How many elements the function reads at most.
    most: float = math.inf
    # How many passes are packed; 0 for one that serves them all.
    passes: int = 0

    @functools.cached_property
    def components(self) -> list[TensorType]:
        return layouts.component_types(self.kind)


@dataclasses.dataclass(frozen=True)
class Draws:
    """What makes the noise of datasets' functions that of one call, and of each client in it."""

    words: Mapping[Any, Array] = dataclasses.field(default_factory=dict)
    # For those that are read through tf.data.
    seed: object = None
    # The first client's place in the cohort.
    first: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class DatasetColumn(Column):
    kind: SequenceType
    records: Sequence[Record]
    draws: Draws = dataclasses.field(default_factory=Draws)
    # Whether its functions are compiled. The cohort alone decides, so that a resumed run repeats.
    compiles: bool = True

    @classmethod
    def for_call(cls, kind: SequenceType, found: Sequence[Record]) -> DatasetColumn:
        """With random numbers that no other call has."""
        groups, others = _grouped(found)
        functions = [f for _, group in groups for f in group.chain.functions]
        has_seeds = any(record.may_count_passes for record in others)
        are_random = has_seeds or any(function.key_rows for function in functions)
        draws = _providers.datasets().draws(functions, has_seeds) if are_random else Draws()
        column = cls(kind, found, draws, _share_functions([x for _, x in groups]))
        vars(column)["groups"] = groups, others
        return column

    @classmethod
    def of_packed(cls, column: PackedColumn) -> DatasetColumn:
        """Raises `CannotPackError`."""
        kinds = layouts.component_types(column.kind)
        found = Elements.unpacked(column.pack(), kinds)
        form, table = Form.of_tensors(kinds), Table.of(found.tensors)
        everyone = np.arange(len(column))
        return cls(column.kind, Recipes.of_table(form, table, found.firsts, found.counts, everyone))

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetColumn, (self.kind, self.records, self.draws, self.compiles)

    def __len__(self) -> int:
        return len(self.records)

    @functools.cached_property
    def groups(self) -> tuple[list[tuple[Any, Recipes]], list[Foreign]]:
        return _grouped(self.records)

    @property
    def alike(self) -> Recipes | None:
        """All the clients, if they have one chain."""
        groups, others = self.groups
        return groups[0][1] if len(groups) == 1 and not others else None

    def chunk(self, start: int, stop: int) -> DatasetColumn:
        draws = dataclasses.replace(self.draws, first=self.draws.first + start)
        part = DatasetColumn(self.kind, self.records[start:stop], draws, self.compiles)
        if (alike := self.alike) is not None and len(part):
            vars(part)["groups"] = [(slice(None), alike[start:stop])], []
        return part

    def sizes(self, reading: Reading | None = None) -> Array:
        """Those of datasets without a recipe are not known, and count for nothing."""
        found = np.zeros(len(self), np.int64)
        links, most = (reading.links, reading.most) if reading else ((), math.inf)
        for positions, group in self.groups[0]:
            found[positions] = group.then(links).sequences.size(most)[1]
        return found

    def chosen_row_bytes(self, reading: Reading) -> float:
        """Those of a row, if all clients' steps just choose rows of one table; otherwise 0."""
        if (alike := self.alike) is None or alike.sequences.table.arrays is None:
            return 0
        chain = alike.chain.then(reading.links)
        makes_rows = any(isinstance(step, WithFunction | Load) for step in chain.steps)
        return 0 if makes_rows or chain.changes else alike.sequences.table.element_bytes

    def largest_element(self, reading: Reading) -> float:
        """About how many bytes that takes."""
        sizes = (x.then(reading.links).sequences.size(reading.most)[0] for _, x in self.groups[0])
        return max((np.max(size.element_bytes) for size in sizes), default=0)

    def item(self, client: int) -> Any:
        record, place = self.records[client], self.draws.first + client
        if not isinstance(record, Recipe):
            return record.unread((self.draws.seed, place))
        if record.chain.functions or record.chain.changes:
            return _providers.datasets().build(record, self.draws.words, place)
        return DatasetColumn(self.kind, [record])

    @property
    def counts_passes(self) -> bool:
        groups, others = self.groups
        return any(x.chain.changes for _, x in groups) or any(x.may_count_passes for x in others)

    @property
    def writes_variables(self) -> bool:
        return any(record.writes_variables for record in self.groups[1])

    def repeated(self, count: int) -> DatasetColumn:
        return DatasetColumn(self.kind, list(self.records) * count, self.draws)

    @classmethod
    def joined(cls, kind: SequenceType, items: Sequence[Any]) -> DatasetColumn:
        return cls(kind, [record for item in items for record in item.records])

    def lasting_arrays(self) -> list[Array]:
        return self.records.lasting_arrays() if isinstance(self.records, Recipes) else []

    def loaders(self) -> list[Loader]:
        chains = {group.chain for _, group in self.groups[0]}
        return list({x.loader: 0 for chain in chains for x in chain.steps if isinstance(x, Load)})

    def passes(self, reading: Reading) -> list[Elements]:
        """What a function reads, for each of its passes or for all. Raises `CannotPackError`."""
        groups, others = self.groups
        if others or (not self.compiles and any(x.chain.functions for _, x in groups)):
            groups, _ = _grouped(_providers.datasets().followed(self.records, self.compiles))
        found = [(positions, group.then(reading.links)) for positions, group in groups]
        count = _count_passes([group.chain for _, group in found], reading)
        clients = np.arange(len(self))
        each = [
            group.sequences.passes(
                count, reading.most, clients[at] + self.draws.first, self.draws.words
            )
            for at, group in found
        ]
        if len(each) == 1:
            return each[0]
        # Packing gives the tensors of all chains one layout.
        kinds, owners = reading.components, [clients[positions] for positions, _ in found]
        joined = []
        for one_pass in zip(*each, strict=True):
            tensors.check_size(sum(x.nbytes for item in one_pass for x in item.distinct()[0]))
            pieces = (Elements.unpacked(item.packed(kinds), kinds) for item in one_pass)
            joined.append(elements.merged(list(zip(owners, pieces, strict=True)), len(self)))
        return joined


def passes_of(column: Column, reading: Reading) -> list[Elements]:
    """As `DatasetColumn.passes`, for any column of sequences."""
    if isinstance(column, PackedColumn):
        column = DatasetColumn.of_packed(column)
    assert isinstance(column, DatasetColumn)
    return column.passes(reading)


def _share_functions(groups: Sequence[Recipes]) -> bool:
    mapped = [group for group in groups if group.chain.functions]
    kinds, clients = len({tuple(x.chain.functions) for x in mapped}), sum(map(len, mapped))
    return clients >= (2 if kinds == 1 else kinds * MIN_SHARERS)


def _count_passes(chains: Sequence[Any], reading: Reading) -> int:
    for chain in chains:
        if chain.why_not_followed:
            raise CannotPackError(chain.why_not_followed)
    if not any(chain.changes for chain in chains) or reading.is_one_pass:
        return reading.passes or 1
    if not reading.passes:
        raise NeedsPassesError("it changes from pass to pass, and the function calls Python")
    if any(chain.repeats_of_seeded_shuffle for chain in chains):
        raise CannotPackError(
            "it repeats a seeded shuffle, and the function may read it several times. Use either "
            "`repeat` or a loop over epochs"
        )
    return reading.passes


def _grouped(found: Sequence[Record]) -> tuple[list[tuple[Any, Recipes]], list[Foreign]]:
    """The recipes that can be followed together, with their positions; and the other records."""
    if isinstance(found, Recipes):
        return [(slice(None), found)], []
    given: Any = found
    with contextlib.suppress(AttributeError):
        # Mostly they are all alike, which is quick to see.
        chains, tables = (set(map(operator.attrgetter(x), given)) for x in ("chain", "table"))
        if len(chains) == 1 and (len(tables) == 1 or not any(x.is_shared for x in tables)):
            return [(slice(None), Recipes.of(given))], []
    positions, others = collections.defaultdict(list), []
    for position, record in enumerate(found):
        if not isinstance(record, Recipe):
            others.append(record)
        else:
            positions[record.chain, record.table.is_shared and record.table].append(position)
    return [(np.array(at), Recipes.of([given[i] for i in at])) for at in positions.values()], others
