"""The steps that datasets share, with the element type after each. Equal chains are one object."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedcore import _providers
from fedcore.runtime.sequences import steps
from fedcore.runtime.sequences.forms import Form
from fedcore.runtime.sequences.steps import Step
from fedcore.runtime.values import layouts
from fedcore.types import SequenceType, TensorType
from fedcore.types.nests import Where

_known: weakref.WeakValueDictionary[Any, Chain] = weakref.WeakValueDictionary()


class Link(NamedTuple):
    """One step of one dataset."""

    step: Step
    form: Form
    numbers: tuple[int, ...] = ()


class Chain:
    """`step` after the chain `before`; without those, a table's elements."""

    def __init__(self, form: Form, step: Step | None, before: Chain | None) -> None:
        self.form, self.step, self.before = form, step, before

    @classmethod
    def of(cls, form: Form, step: Step | None = None, before: Chain | None = None) -> Chain:
        key = form, step, before
        return _known.get(key) or _known.setdefault(key, cls(*key))

    def then(self, links: Iterable[Link]) -> Chain:
        return functools.reduce(lambda chain, x: Chain.of(x.form, x.step, chain), links, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.root.form, self.links)

    @property
    def root(self) -> Chain:
        chain = self
        while chain.before is not None:
            chain = chain.before
        return chain

    @property
    def links(self) -> list[Link]:
        found, chain = [], self
        while chain.step is not None and chain.before is not None:
            found.append(Link(chain.step, chain.form))
            chain = chain.before
        return found[::-1]

    @functools.cached_property
    def steps(self) -> tuple[Step, ...]:
        return tuple(link.step for link in self.links)

    @functools.cached_property
    def functions(self) -> list[Any]:
        """Those of its maps and filters."""
        return [step.function for step in self.steps if isinstance(step, steps.WithFunction)]

    @functools.cached_property
    def changes(self) -> bool:
        """Whether each pass can give other elements."""
        return any(step.changes for step in self.steps)

    @functools.cached_property
    def keyed(self) -> list[Link]:
        """Its links, with one that gives keys before each function that takes them."""
        found, form = [], self.root.form
        for link in self.links:
            if isinstance(link.step, steps.WithFunction) and link.step.function.key_rows:
                found.append(keys_for(link.step.function, form))
            found.append(link)
            form = link.form
        return found

    @functools.cached_property
    def why_not_followed(self) -> str | None:
        """Why only the dataset itself knows its elements; None if they can be worked out."""
        is_changing = False
        if not all(form.is_dense for form in (self.root.form, *(x.form for x in self.links))):
            return "it holds ragged or sparse tensors"
        if not all(function.is_movable for function in self.functions):
            return "a map or a filter calls Python, changes state, or has a seeded op in a loop"
        for step in self.steps:
            if isinstance(step, steps.Cache) and is_changing:
                return "it caches what is shuffled or random. Put `cache` before those steps"
            if isinstance(step, steps.Shuffle) and step.is_random and not step.reshuffles:
                return "it keeps one order that has no seed. Give `shuffle` a seed"
            is_changing |= step.changes
        if self.repeats_of_seeded_shuffle > 1:
            return "it repeats a seeded shuffle in more than one step"
        return None

    @property
    def repeats_of_seeded_shuffle(self) -> int:
        """How many passes a repeated shuffle has counted depends on how far tf.data read ahead."""
        later = itertools.dropwhile(lambda step: step.is_random or not step.changes, self.steps)
        return sum(step.rereads for step in later)


def keys_for(function: Any, form: Form) -> Link:
    key = TensorType(np.int64, [function.key_rows, 2])
    return Link(steps.Keys(function), Form.of_tensors((*form.components, key)))


def conversion(form: Form, kind: SequenceType, where: Where) -> Sequence[Link]:
    """The links that put an element's tensors in the order of `kind`. Raises a TypeError."""
    if kind not in form.conversions:
        # After a language's own steps comes its own map, which it can fuse with them.
        convert = _reordering if type(form) is Form else _providers.datasets().conversion
        form.conversions[kind] = convert(form, kind, where)
    return form.conversions[kind]


def _reordering(form: Form, kind: SequenceType, where: Where) -> Sequence[Link]:
    if (order := layouts.component_sources(form.kind, kind, where)) is None:
        return []
    return [Link(steps.Reorder(order), Form.of_tensors(form.components[i] for i in order))]


def _arrive(form: Form, links: list[Link]) -> Chain:
    return Chain.of(form).then(links)
