"""A dataset that notes its steps, and asks TensorFlow for nothing until other code reads it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fedcore.runtime.sequences import steps
from fedcore.runtime.sequences.chains import Link
from fedcore.runtime.sequences.recipes import Recipe
from fedcore.tensorflow import placement
from fedcore.tensorflow.data import building, parsing, retracing
from fedcore.tensorflow.data.forms import ElementForm, tf_form
from fedcore.tensorflow.internals.datasets import DeferredDataset, dataset_class, dataset_inputs
from fedcore.tensorflow.internals.graphs import global_seed, the_global_seed
from fedcore.tensorflow.typing import Dataset, Tensor

RECIPE = "_fedcore_recipe"
"""The attribute in which any dataset keeps its `Recipe`, once that is known."""


def _noted(name: str) -> Callable[..., Any]:
    method = getattr(tf.data.Dataset, name)

    @functools.wraps(method)
    def note(self: LazyDataset, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly() or not the_global_seed.holds():
            return method(self, *args, **kwargs)
        draws_seed = name == "shuffle" and _draws_seed(*args, **kwargs)
        if name in ("map", "filter"):
            link = retracing.link_for(self.form, method, args, kwargs)
        elif draws_seed:
            link = _with_drawn_seed(self.form, *args, **kwargs)
        else:
            link = link_for(self.form, name, *args, **kwargs)
        if link is None:
            return method(self, *args, **kwargs)
        made = LazyDataset(link, self)
        made.has_drawn_seed = draws_seed
        return made

    return note


def link_for(form: ElementForm, name: str, /, *args: Any, **kwargs: Any) -> Link | None:
    """What a method that takes no function makes of a dataset of this form."""
    key: Any = name, global_seed(), args
    if kwargs or set(map(type, args)) != {int}:
        key = retracing.key_of((key, kwargs), takes_tensors=False)
    if (link := form.calls.get(key)) is None:
        # TensorFlow checks the arguments, as it would for real data.
        link = parsing.link_of(getattr(form.stand_in, name)(*args, **kwargs))
        form.remember(key, link)
    return link


def _draws_seed(
    buffer_size: object = None, seed: object = None, *args: object, **kwargs: object
) -> bool:
    return seed is None and global_seed() is not None


def _with_drawn_seed(
    form: ElementForm, buffer_size: object, seed: None = None, *args: object, **kwargs: object
) -> Link | None:
    link = link_for(form, "shuffle", buffer_size, 1, *args, **kwargs)
    return link and link._replace(numbers=(link.numbers[0], *tf.compat.v1.random.get_seed(None)))


class LazyDataset(DeferredDataset):
    """A `link` after another dataset, or a whole recipe. It is a `tf.data.Dataset` in every way."""

    link: Link | None = None
    before: Any = None
    # Whether its last number was drawn from the global seed.
    has_drawn_seed = False

    def __init__(self, made_of: Link | Recipe, before: Any = None) -> None:
        self.form = tf_form(made_of.form)
        if isinstance(made_of, Recipe):
            setattr(self, RECIPE, made_of)
        else:
            self.link, self.before = made_of, before

    # TensorFlow's own would look into each value, for variables to put in a checkpoint.
    __setattr__ = object.__setattr__

    def _inputs(self) -> list[Any]:
        return [] if self.before is None else [self.before]

    @functools.cached_property
    def element_spec(self) -> Any:
        return self.form.spec()

    def make_variant(self) -> Tensor:
        # From the first step that has none, so that a long chain does not recurse.
        waiting, dataset = [], self.before
        while isinstance(dataset, LazyDataset) and not dataset.has_variant:
            waiting.append(dataset)
            dataset = dataset.before
        for dataset in reversed(waiting):
            tf.data.experimental.to_variant(dataset)
        with tf.init_scope(), placement.on_host():
            if self.link is None:
                return building.build(vars(self)[RECIPE])
            variant = tf.data.experimental.to_variant(self.before)
            return building.after(variant, form_of(self.before), self.link)

    batch = _noted("batch")
    cache = _noted("cache")
    filter = _noted("filter")
    map = _noted("map")
    padded_batch = _noted("padded_batch")
    prefetch = _noted("prefetch")
    repeat = _noted("repeat")
    shard = _noted("shard")
    shuffle = _noted("shuffle")
    skip = _noted("skip")
    take = _noted("take")


def form_of(dataset: Dataset) -> ElementForm:
    return (
        dataset.form if isinstance(dataset, LazyDataset) else ElementForm.of(dataset.element_spec)
    )


def then(dataset: Dataset, links: Sequence[Link]) -> Dataset:
    return functools.reduce(lambda before, link: LazyDataset(link, before), links, dataset)


def recipe_of(dataset: Dataset) -> Recipe | None:
    """That of any eager dataset, if it has only steps that a chain can hold."""
    later, start = [], dataset
    while (recipe := vars(start).get(RECIPE)) is None:
        inputs = dataset_inputs(start)
        if not inputs and (recipe := parsing.source_of(start)) is not None:
            # It is kept, since many clients may be parts of one source.
            vars(start)[RECIPE] = recipe
            break
        if len(inputs) != 1:
            return None
        if dataset_class(start) != "OptionsDataset":
            later.append(start)
        (start,) = inputs
    links = []
    for item in reversed(later):
        link = item.link if isinstance(item, LazyDataset) else parsing.link_of(item)
        if link is None:
            return None
        links.append(link)
    if links:
        recipe = vars(dataset)[RECIPE] = recipe.then(links)
    if not isinstance(dataset, LazyDataset) and not recipe.chain.changes:
        recipe.variant = tf.data.experimental.to_variant(dataset)
    return recipe


def deferred(dataset: Dataset) -> Dataset:
    """Rows in memory as a `LazyDataset`, so that later steps cost little; any other as it is."""
    is_rows = dataset_class(dataset) == "TensorSliceDataset" and tf.executing_eagerly()
    recipe = recipe_of(dataset) if is_rows else None
    return dataset if recipe is None else LazyDataset(recipe)


def shuffled(dataset: Dataset, seed: int) -> Dataset:
    """All of it, in one order that the global seed does not change."""
    form = form_of(dataset)
    if tf.executing_eagerly():
        numbers = tf.data.UNKNOWN_CARDINALITY, seed, 1
        return LazyDataset(Link(steps.Shuffle(True, False), form, numbers), dataset)
    variant = building.shuffled(tf.data.experimental.to_variant(dataset), form, seed)
    return tf.data.experimental.from_variant(variant, dataset.element_spec)
