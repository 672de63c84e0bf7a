"""The clients that a source draws from, and the datasets of those that it has drawn."""

from __future__ import annotations

import abc
import functools
import hashlib
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fedcore.runtime.sequences import following
from fedcore.runtime.sequences.chains import Chain
from fedcore.runtime.sequences.loading import Seeding
from fedcore.runtime.sequences.recipes import Recipe, Recipes
from fedcore.simulation.datasets.cohorts.batching import Batching, signed
from fedcore.simulation.datasets.cohorts.selection import Selection
from fedcore.simulation.datasets.storage import cells
from fedcore.simulation.datasets.storage.groups import Groups
from fedcore.simulation.datasets.storage.tables import Table
from fedcore.types import SequenceType
from fedcore.types.arrays import Array

if TYPE_CHECKING:
    from fedcore.simulation.datasets.cohorts.tf_datasets import TableDatasets
    from fedcore.tensorflow.data.shared_steps import SharedSteps

# Part of the stored format, through the fingerprint.
_IDS_PER_BLOCK = 65_536

# What each `preprocess` has been seen to do for one cohort.
Seen: TypeAlias = dict["Population", "SharedSteps"]


class Population(abc.ABC):
    def __init__(self, ids: Any, example_spec: Any) -> None:
        self.ids = ids
        self._example_spec = example_spec

    @property
    def root(self) -> Population:
        """The same clients before any `preprocess`."""
        return self

    def sequence_type(self, plan: Batching) -> SequenceType:
        """The type of a selected client."""
        from fedcore.tensorflow.data.forms import ElementForm

        return plan.sequence_type(ElementForm.of(self._example_spec))

    @abc.abstractmethod
    def examples_of(self, client: int, place: int, key: int, seen: Seen) -> Any:
        """The dataset of one client, at that place in the cohort of the round with that key."""

    def all_examples(self, selection: Selection, seen: Seen) -> Recipes | None:
        """Those of all the clients, if they need no dataset each."""
        return None

    def for_round(self, selection: Selection, seen: Seen) -> Recipes | None:
        """Their elements in the round, if they need no dataset each."""
        if (found := self.all_examples(selection, seen)) is None:
            return None
        plan = selection.batching
        if plan.shuffle and np.isinf(found.sequences.size()[0].length).any():
            return None
        places = selection.place_numbers() if plan.shuffle else 0
        found = found.then(plan.links(found.chain.form, selection.key, places, are_rows=False))
        return None if found.chain.why_not_followed else found

    def ids_of(self, clients: Array) -> list[Any]:
        if isinstance(self.ids, np.ndarray):
            return self.ids[clients].tolist()
        return [self.ids[client] for client in clients.tolist()]

    def find(self, client_ids: Any) -> Array:
        """The position of each id; -1 for one that no client has."""
        keys = map(cells.plain_id, client_ids)
        found = (self._positions.get(k, -1) if isinstance(k, Hashable) else -1 for k in keys)
        return np.fromiter(found, np.int64, len(client_ids))

    @functools.cached_property
    def _positions(self) -> dict[Any, int]:
        ids = (
            self.ids.tolist() if isinstance(self.ids, np.ndarray) else map(cells.plain_id, self.ids)
        )
        return {client_id: position for position, client_id in enumerate(ids)}

    def _identity(self) -> Iterator[bytes]:
        for start in range(0, len(self.ids), _IDS_PER_BLOCK):
            block = self.ids[start : start + _IDS_PER_BLOCK]
            ids = block.tolist() if isinstance(block, np.ndarray) else block
            yield json.dumps(list(map(str, ids)), separators=(",", ":")).encode()

    @functools.cached_property
    def fingerprint(self) -> str:
        """Tells populations apart without reading their examples."""
        digest = hashlib.sha256()
        for part in self._identity():
            digest.update(part)
        return digest.hexdigest()


class DatasetPopulation(Population):
    def __init__(
        self,
        ids: Sequence[Any],
        example_spec: Any,
        create: Callable[[Any], Any],
        recipes: Recipes | None = None,
    ) -> None:
        super().__init__(ids, example_spec)
        self._create, self._recipes = create, recipes

    def all_examples(self, selection: Selection, seen: Seen) -> Recipes | None:
        return self._recipes and self._recipes[selection.clients]

    def examples_of(self, client: int, place: int, key: int, seen: Seen) -> Any:
        return self._create(self.ids[client])


class PreprocessedPopulation(Population):
    def __init__(self, base: Population, example_spec: Any, function: Callable[[Any], Any]) -> None:
        super().__init__(base.ids, example_spec)
        self._base, self._function = base, function

    @property
    def root(self) -> Population:
        return self._base.root

    def _steps(self, seen: Seen) -> SharedSteps:
        from fedcore.tensorflow.data.shared_steps import SharedSteps

        return seen.get(self) or seen.setdefault(self, SharedSteps(self._function))

    def examples_of(self, client: int, place: int, key: int, seen: Seen) -> Any:
        return self._steps(seen).of_one(self._base.examples_of(client, place, key, seen), place)

    def all_examples(self, selection: Selection, seen: Seen) -> Recipes | None:
        found = self._base.all_examples(selection, seen)
        return self._steps(seen).of_many(found, selection.place_numbers()) if found else None

    def find(self, client_ids: Any) -> Array:
        return self._base.find(client_ids)


class ArrayPopulation(Population):
    def __init__(self, groups: Groups, table: Table) -> None:
        super().__init__(groups.keys, None)
        self.groups, self.table = groups, table
        self._chain = Chain.of(table.form)
        self._rows = following.Table(table.tensors, table.row_bytes, groups.order, is_shared=True)

    def recipe_of(self, client: int, place: int = 0, key: int | None = None) -> Recipe:
        """One client's examples, in the round with that key or outside any."""
        numbers = int(self.groups.starts[client]), int(self.groups.counts[client])
        rows = Recipe(self._chain, self._rows, numbers)
        if self.table.loader is None:
            return rows
        seeding = Seeding.NONE if key is None else Seeding.PASS
        return rows.then(self.table.loading(seeding, signed(key or 0), place))

    @functools.cached_property
    def datasets(self) -> TableDatasets:
        from fedcore.simulation.datasets.cohorts.tf_datasets import TableDatasets

        return TableDatasets(self.groups, self.table, self.recipe_of)

    def sequence_type(self, plan: Batching) -> SequenceType:
        return plan.sequence_type(self.table.example_form)

    def examples_of(self, client: int, place: int, key: int, seen: Seen) -> Any:
        return self.datasets.of_client(client, place, key)

    def all_examples(self, selection: Selection, seen: Seen) -> Recipes:
        key, places = signed(selection.key), selection.place_numbers()
        return self._rows_of(selection).then(self.table.loading(Seeding.PASS, key, places))

    def for_round(self, selection: Selection, seen: Seen) -> Recipes:
        plan, key = selection.batching, selection.key
        places = selection.place_numbers() if plan.shuffle or self.table.loader else 0
        # Examples are loaded last: only those that the round reaches, and anew in each epoch.
        loading = self.table.loading(Seeding.ELEMENT, signed(key), places, bool(plan.batch_size))
        links = plan.links(self.table.form, key, places, are_rows=True)
        return self._rows_of(selection).then([*links, *loading])

    def _rows_of(self, selection: Selection) -> Recipes:
        runs = self.groups.starts, self.groups.counts
        return Recipes.of_table(self.table.form, self._rows, *runs, selection.clients)

    def find(self, client_ids: Any) -> Array:
        keys = self.groups.keys
        wanted = np.asarray(client_ids) if self.groups.has_integer_keys else None
        if wanted is None or wanted.ndim != 1 or wanted.dtype.kind != keys.dtype.kind:
            return super().find(client_ids)
        positions = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        return np.where(keys[positions] == wanted, positions, -1)

    def _identity(self) -> Iterator[bytes]:
        yield from super()._identity()
        yield self.groups.counts.astype("<i8").tobytes()
