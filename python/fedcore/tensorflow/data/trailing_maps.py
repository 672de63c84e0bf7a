"""Splits the `map` steps at the end of a dataset from the data that they read.

When all clients end in the same maps, those can run as part of the computation: compiled once, and
for one element at a time, however large they make it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from fedcore.runtime.sequences import chains, steps
from fedcore.runtime.sequences.chains import Chain, Link
from fedcore.runtime.sequences.forms import Form
from fedcore.runtime.values import layouts
from fedcore.tensorflow import specs
from fedcore.tensorflow.data import lazy, parsing
from fedcore.tensorflow.data.forms import ElementForm, tf_form
from fedcore.tensorflow.graph import graphs
from fedcore.tensorflow.internals.datasets import dataset_class, dataset_inputs
from fedcore.tensorflow.local import LocalFunction
from fedcore.tensorflow.typing import Dataset, Tensor
from fedcore.types import SequenceType

_MAPS = ("MapDataset", "ParallelMapDataset")
_TRANSPARENT = ("PrefetchDataset", "OptionsDataset")


@dataclasses.dataclass(frozen=True, eq=False)
class Maps:
    """Maps on a sequence of type `source`, which ends in their keys. Equal maps are one object."""

    source: SequenceType
    functions: Sequence[Any]
    result: ElementForm

    @classmethod
    def of(cls, source: Form, maps: Sequence[Link]) -> Maps:
        functions = tuple(link.step.function for link in maps)  # type: ignore[attr-defined]
        key = (source.flat_kind, functions)
        return _known.get(key) or _known.setdefault(key, cls(*key, tf_form(maps[-1].form)))

    @property
    def closes_over_tensors(self) -> bool:
        return any(function.graph.captures for function in self.functions)

    @functools.cached_property
    def function(self) -> LocalFunction:
        keyed = sum(function.key_rows > 0 for function in self.functions)

        def one_element(*given: Tensor) -> list[Tensor]:
            element, keys = list(given[: len(given) - keyed]), iter(given[len(given) - keyed :])
            for function in self.functions:
                element = function.graph(*element, *([next(keys)] if function.key_rows else []))
            return element

        each = graphs.trace(
            one_element, specs.leaf_specs(layouts.component_types(self.source)), "maps"
        )

        def apply_all(variant: Tensor) -> list[Tensor]:
            given = {"other_arguments": list(each.captures), "f": each.as_attr()}
            attrs = {"preserve_cardinality": True, **self.result.attrs}
            return [tf.raw_ops.MapDataset(input_dataset=variant, **given, **attrs)]

        graph = graphs.trace(apply_all, [specs.VARIANT], "dataset_map")
        return LocalFunction.from_graph("dataset.map", graph, [self.source])


_known: weakref.WeakValueDictionary[Any, Maps] = weakref.WeakValueDictionary()


class Split(NamedTuple):
    # What the maps read, and the positions of the numbers that it keeps.
    chain: Chain
    numbers: Sequence[int]
    maps: Maps


def of_chain(chain: Chain) -> Split | None:
    """Takes out the maps after which elements are only chosen."""
    links = chain.links
    start = len(links)
    while start and (
        links[start - 1].step.only_chooses or type(links[start - 1].step) is steps.Map
    ):
        start -= 1
    maps = [link for link in links[start:] if isinstance(link.step, steps.Map)]
    if not maps:
        return None
    kept, numbers, counter = [], [], itertools.count()
    form = links[start - 1].form if start else chain.root.form
    for index, link in enumerate(links):
        own = list(itertools.islice(counter, link.step.width))
        if index < start or not isinstance(link.step, steps.Map | steps.Prefetch):
            kept.append(link if index < start else Link(link.step, form))
            numbers += own
    for link in maps:
        if (function := link.step.function).key_rows:  # type: ignore[attr-defined]
            kept.append(chains.keys_for(function, form))
            form = kept[-1].form
    return Split(chain.root.then(kept), numbers, Maps.of(form, maps))


def of_dataset(dataset: Dataset) -> tuple[Dataset, Maps] | None:
    """For one that has no recipe: the dataset that its last maps read, and those maps."""
    source, step = dataset, dataset
    maps: list[Link] = []
    while (name := dataset_class(step)) in (*_MAPS, *_TRANSPARENT):
        (inner,) = dataset_inputs(step)
        if name in _MAPS:
            link: Any = parsing.link_of(step)
            is_dense = link.form.is_dense and lazy.form_of(inner).is_dense
            if not is_dense or not link.step.function.is_movable or link.step.function.key_rows:
                break
            source = inner
            maps.insert(0, link)
        step = inner
    return (source, Maps.of(lazy.form_of(source), maps)) if maps else None
