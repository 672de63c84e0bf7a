"""A dataset, or a cohort's, as rows of a table and the steps that follow."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedcore.runtime.sequences import following, steps
from fedcore.runtime.sequences.batches import Batch, Epochs
from fedcore.runtime.sequences.chains import Chain, Link
from fedcore.runtime.sequences.following import Sequences, Table
from fedcore.runtime.sequences.forms import Form
from fedcore.runtime.sequences.tensors import Tensors, starts_of
from fedcore.types.arrays import Array

NO_ROWS = Table([], 8, is_shared=True)
"""That of a range."""
_TRIMS = (steps.Take, steps.Skip, steps.Shard)


class Recipe:
    """Its `numbers` are where its rows start, how many there are, and then its steps' own."""

    # The language of datasets sets each when it first needs it: a real dataset that never
    # changes, and its elements as rows.
    variant: Any = None
    copy: Recipe | None = None

    def __init__(self, chain: Chain, table: Table, numbers: tuple[int, ...]) -> None:
        self.chain, self.form, self.table, self.numbers = chain, chain.form, table, numbers

    @classmethod
    def of_rows(cls, form: Form, found: Sequence[Tensors]) -> Recipe:
        return cls(Chain.of(form), Table.of(found), (0, len(found[0])))

    def then(self, links: Sequence[Link]) -> Recipe:
        numbers = itertools.chain(self.numbers, *(link.numbers for link in links))
        return Recipe(self.chain.then(links), self.table, tuple(numbers))

    @property
    def length(self) -> float:
        """At most how many elements it has; infinite if it may be endless."""
        return float(np.max(Recipes.of([self]).sequences.size()[0].length))

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle holds this dataset's rows, and not the whole table.
        (own,) = Recipes.of([self]).trimmed()
        table = dataclasses.replace(own.table, is_shared=not own.table.tensors)
        return Recipe, (own.chain, table, own.numbers)


@dataclasses.dataclass(frozen=True, eq=False)
class Recipes(Sequence[Recipe]):
    """Those of many clients with one chain, as arrays. `sequences` has the chain's keyed steps."""

    chain: Chain
    sequences: Sequences

    @classmethod
    def of_table(
        cls, form: Form, table: Table, firsts: Array, counts: Array, clients: Array
    ) -> Recipes:
        return cls(Chain.of(form), Sequences(table, firsts, counts, clients))

    @classmethod
    def of(cls, recipes: Sequence[Recipe]) -> Recipes:
        """They have one chain, and one table or each its own."""
        chain, table = recipes[0].chain, recipes[0].table
        flat = itertools.chain.from_iterable([recipe.numbers for recipe in recipes])
        matrix = np.fromiter(flat, np.int64).reshape(len(recipes), -1)
        firsts, counts, *numbers = np.ascontiguousarray(matrix.T)
        if not table.is_shared and len(recipes) > 1:
            table, firsts = following.joined([recipe.table for recipe in recipes])
        keyed = tuple(link.step for link in chain.keyed)
        everyone = np.arange(len(recipes))
        return cls(chain, Sequences(table, firsts, counts, everyone, keyed, tuple(numbers)))

    def then(self, links: Sequence[Link]) -> Recipes:
        """A link's numbers may be arrays, with one for each client."""
        chain = self.chain.then(links)
        more = [link.step for link in chain.keyed[len(self.sequences.steps) :]]
        numbers = [number for link in links for number in link.numbers]
        return Recipes(chain, self.sequences.then(more, numbers))

    def with_chain(self, chain: Chain, numbers: Sequence[int]) -> Recipes:
        """Other steps on the same rows, which take the numbers at these positions."""
        keyed = tuple(link.step for link in chain.keyed)
        kept = tuple(self.sequences.numbers[index] for index in numbers)
        return Recipes(chain, dataclasses.replace(self.sequences, steps=keyed, numbers=kept))

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice | np.ndarray):
            return Recipes(self.chain, self.sequences[index])
        return next(iter(self[np.array([index])]))

    def __iter__(self) -> Iterator[Recipe]:
        own = self.sequences
        columns = (own.firsts[own.clients], own.counts[own.clients], *own.numbers)
        rows = zip(*(np.broadcast_to(x, len(own)).tolist() for x in columns), strict=True)
        table = own.table if own.table.is_shared else dataclasses.replace(own.table, is_shared=True)
        return map(functools.partial(Recipe, self.chain, table), rows)

    @property
    def batchings(self) -> list[tuple[Batch, int]]:
        """Each step that makes batches, with the largest size that it is given."""
        own = self.sequences
        found = (step.batch if isinstance(step, Epochs) else step for step in own.steps)
        pairs = zip(found, own.numbers_of_steps(), strict=True)
        return [(x, int(np.max(numbers[-1]))) for x, numbers in pairs if isinstance(x, Batch)]

    @property
    def padded_unasked(self) -> tuple[int, ...]:
        """The components of its rows that `ClientData` fills with zeros, in the first step."""
        return tuple(
            index
            for batch, size in self.batchings[:1]
            for index, padding in enumerate(batch.paddings or ())
            if size > 1 and padding.is_automatic and -1 in padding.shape
        )

    def later_steps(self, element: Sequence[Array]) -> Recipe:
        """The first client's dataset, had its first step given just that element."""
        first, *later = self.chain.links
        table = Table.of([Tensors([array[None]]) for array in element])
        numbers = self[0].numbers[2 + first.step.width :]
        return Recipe(Chain.of(first.form).then(later), table, (0, 1, *numbers))

    def trimmed(self) -> Recipes:
        """The same, with a table of just the rows that its first steps leave."""
        own, links = self.sequences, self.chain.links
        if not own.table.tensors:
            return self
        trims = tuple(itertools.takewhile(lambda step: isinstance(step, _TRIMS), own.steps))
        used = sum(step.width for step in trims)
        (found,) = dataclasses.replace(own, steps=trims).passes(1)
        table = Table([item.copied() for item in found.settled().tensors], own.table.element_bytes)
        rows = starts_of(found.counts), found.counts, np.arange(len(own))
        later = own.steps[len(trims) :], own.numbers[used:]
        return Recipes(self.chain.root.then(links[len(trims) :]), Sequences(table, *rows, *later))

    def lasting_arrays(self) -> list[Array]:
        """All the arrays of a population's table, if it is held in nothing else."""
        own = self.sequences
        parts = (x for item in own.table.tensors for x in (*item.tables, item.starts, item.stops))
        found: Any = [x for x in (own.firsts, own.counts, own.table.order, *parts) if x is not None]
        return found if own.table.is_shared and all(type(x) is np.ndarray for x in found) else []
