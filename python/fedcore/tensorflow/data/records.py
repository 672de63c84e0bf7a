"""What the runtime knows of each `tf.data.Dataset` that it is given: a recipe, or else less."""

from __future__ import annotations

import collections
import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fedcore.runtime.sequences import chains, tensors
from fedcore.runtime.sequences.column import MIN_SHARERS, DatasetColumn
from fedcore.runtime.sequences.recipes import Recipe, Recipes
from fedcore.runtime.sequences.tensors import CannotPackError
from fedcore.tensorflow import specs
from fedcore.tensorflow.data import building, lazy, read_once, restarting, trailing_maps
from fedcore.tensorflow.data.forms import ElementForm
from fedcore.tensorflow.typing import Dataset, Tensor
from fedcore.types import SequenceType
from fedcore.types.nests import Where

_RECORD = "_fedcore_record"
_UNKNOWN_STEPS = (
    "it is read from files or a generator, or has a step that is not among repeat, shuffle, batch, "
    "padded_batch, take, skip, shard, filter, map, cache and prefetch. Load small data into arrays"
)
_OWN_FUNCTION = (
    "it has a function of its own. Give all clients the same one, with what differs between them "
    "in their data"
)


class Opaque:
    """A dataset of which only the variant is known, such as one that a computation made."""

    form: ElementForm
    copy: Recipe | None = None
    reason = "another computation made it"
    writes_variables = False

    def __init__(self, variant: Tensor, may_count_passes: bool = False) -> None:
        self.variant = variant
        self.may_count_passes = may_count_passes

    def __reduce__(self) -> tuple[object, ...]:
        return Opaque, (self.variant, self.may_count_passes)

    @functools.cached_property
    def _restarter(self) -> restarting.Restarter:
        return restarting.Restarter(self.variant, {})

    def unread(self, seed: object) -> Tensor:
        """With any seeded shuffle at its first order, and other seeded ops on streams of `seed`."""
        return self._restarter.fresh(seed) if self.may_count_passes else self.variant

    @property
    def is_repeatable(self) -> bool:
        return False

    @property
    def before_maps(self) -> tuple[Record, trailing_maps.Maps] | None:
        """The record of what the dataset's last maps read, and those maps."""
        return None


class _UsersOwn(Opaque):
    """It must not refer to the dataset, which keeps it alive."""

    def __init__(self, dataset: Dataset, reason: str) -> None:
        super().__init__(specs.to_variant(dataset), restarting.may_count_passes(dataset))
        self.form, self.reason, self._dataset = lazy.form_of(dataset), reason, weakref.ref(dataset)
        self._captures = restarting.captures_of(dataset) if self.may_count_passes else {}
        self.writes_variables = restarting.writes_variables(dataset)

    @functools.cached_property
    def _restarter(self) -> restarting.Restarter:
        return restarting.Restarter(self.variant, self._captures)

    @functools.cached_property
    def is_repeatable(self) -> bool:
        dataset = self._dataset()
        return dataset is not None and self.form.is_dense and read_once.is_repeatable(dataset)

    @functools.cached_property
    def before_maps(self) -> tuple[Record, trailing_maps.Maps] | None:
        dataset = self._dataset()
        found = None if dataset is None else trailing_maps.of_dataset(dataset)
        return found and (record_of(found[0]), found[1])


Record: TypeAlias = Recipe | Opaque


def record_of(dataset: Dataset) -> Record:
    if (record := vars(dataset).get(_RECORD)) is None:
        record = lazy.recipe_of(dataset)
        if record is None or record.chain.why_not_followed:
            record = _UsersOwn(
                dataset, (record and record.chain.why_not_followed) or _UNKNOWN_STEPS
            )
        vars(dataset)[_RECORD] = record
    return record


def records_of(datasets: Sequence[Dataset]) -> list[Record]:
    try:
        return list(map(operator.attrgetter(_RECORD), datasets))
    except AttributeError:
        return list(map(record_of, datasets))


def gather(datasets: Sequence[Dataset]) -> None:
    """Puts a population's rows in one table for each chain, so that no round need do it."""
    apart = collections.defaultdict(list)
    for dataset in datasets:
        if isinstance(record := record_of(dataset), Recipe) and not record.table.is_shared:
            apart[record.chain].append(dataset)
    for group in apart.values():
        own: Any = records_of(group)
        for dataset, before, recipe in zip(group, own, Recipes.of(own), strict=True):
            recipe.variant = before.variant
            vars(dataset)[_RECORD] = recipe


def conformed(dataset: Dataset, kind: SequenceType, where: Where) -> Record:
    record = record_of(dataset)
    if not (links := chains.conversion(record.form, kind, where)):
        return record
    if isinstance(record, Recipe):
        return record.then(links)
    return _UsersOwn(lazy.then(dataset, links), record.reason)


def followed(record: Record, compiles: bool = True) -> Recipe:
    """A recipe of the same elements, whose steps can be followed. Raises `CannotPackError`."""
    if isinstance(record, Recipe) and (compiles or not record.chain.functions):
        return record
    if record.copy is not None:
        return record.copy
    if (reason := vars(record).get("failure")) is not None:
        raise CannotPackError(reason)
    if isinstance(record, Recipe):
        if not read_once.is_repeatable_recipe(record):
            raise CannotPackError(_OWN_FUNCTION)
        building.kept(record)
    elif not record.is_repeatable:
        raise CannotPackError(record.reason)
    try:
        copy = read_once.copy_of(record.variant, record.form)
    except CannotPackError as error:
        # An attempt that fails is not made again.
        vars(record)["failure"] = str(error)
        raise CannotPackError(str(error)) from None
    record.copy = copy if read_once.budget.admit(copy) else None
    return copy


def all_followed(given: Sequence[Any], compiles: bool) -> list[Recipe]:
    found, copied = [], 0
    for record in given:
        found.append(recipe := followed(record, compiles))
        copied += 0 if recipe is record else read_once.size_of(recipe)
        tensors.check_size(copied)
    return found


def before_maps(column: DatasetColumn) -> tuple[DatasetColumn, trailing_maps.Maps] | None:
    """What the maps that end every client's dataset read, and those maps."""
    others: Any
    groups, others = column.groups
    sources: Any = np.empty(len(column), object) if column.alike is None else None
    found = set()
    for positions, group in groups:
        split = trailing_maps.of_chain(group.chain) if group.chain.functions else None
        if split is None or not column.compiles:
            return None
        source = group.with_chain(split.chain, split.numbers)
        if sources is None:
            return DatasetColumn(split.maps.source, source, column.draws), split.maps
        sources[positions] = np.fromiter(source, object)
        found.add(split.maps)
    if others and (
        len(set(column.records)) < MIN_SHARERS or not all(x.before_maps for x in others)
    ):
        return None
    for position, record in enumerate(column.records):
        if isinstance(record, Opaque) and record.before_maps:
            sources[position] = record.before_maps[0]
            found.add(record.before_maps[1])
    if len(found) != 1:
        return None
    (maps,) = found
    return DatasetColumn(maps.source, sources.tolist(), column.draws), maps
