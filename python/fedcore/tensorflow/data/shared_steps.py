"""Applies a function of a dataset to a whole cohort, after running it on one client."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fedcore.runtime.sequences.chains import Link
from fedcore.runtime.sequences.recipes import Recipes
from fedcore.tensorflow.data import lazy
from fedcore.tensorflow.data.forms import ElementForm, tf_form
from fedcore.tensorflow.data.lazy import LazyDataset
from fedcore.tensorflow.typing import Dataset
from fedcore.types.arrays import Array


class _Noted(NamedTuple):
    link: Link
    has_drawn_seed: bool


class SharedSteps:
    """The steps that `function` adds, if it does so without reading its dataset or its length."""

    def __init__(self, function: Callable[[Dataset], Dataset]) -> None:
        self._function = function
        self._known: dict[ElementForm, Sequence[_Noted] | None] = {}

    def of_one(self, dataset: Dataset, place: int) -> Dataset:
        """For the client at that `place` in the cohort."""
        if not isinstance(dataset, LazyDataset):
            return self._function(dataset)
        if dataset.form not in self._known:
            result = self._note(dataset)
            if self._known[dataset.form] is None:
                return result
        noted = self._known[dataset.form]
        return self._function(dataset) if noted is None else lazy.then(dataset, _at(noted, place))

    def of_many(self, recipes: Recipes, places: Array) -> Recipes | None:
        """None if the function must see each client's own dataset."""
        if (form := tf_form(recipes.chain.form)) not in self._known:
            self._note(LazyDataset(recipes[0]))
        noted = self._known[form]
        return None if noted is None else recipes.then(_at(noted, places))

    def _note(self, dataset: LazyDataset) -> Dataset:
        result = last = self._function(dataset)
        noted: list[_Noted] = []
        while last is not dataset and isinstance(last, LazyDataset) and last.link is not None:
            noted.insert(0, _Noted(last.link, last.has_drawn_seed))
            last = last.before
        is_shared = last is dataset and not dataset.has_variant
        self._known[dataset.form] = noted if is_shared else None
        return result


def _at(noted: Sequence[_Noted], place: Any) -> list[Link]:
    """Each client would have drawn a seed of its own."""
    return [
        link._replace(numbers=(*link.numbers[:-1], link.numbers[-1] + place)) if is_drawn else link
        for link, is_drawn in noted
    ]
