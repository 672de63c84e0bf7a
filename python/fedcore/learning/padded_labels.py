"""`ClientData` fills uneven rows with zeros. A loss that takes those for labels is refused.

Masks, ignored classes and sample weights all keep padding out of a loss, each framework in its own
way. So the model is tried on a short row and a long one, and is not inspected.
"""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedcore import _providers, checks, structure
from fedcore.learning.metrics.aggregation import finalizer
from fedcore.learning.model import Batches, Model, label_key
from fedcore.learning.models.weights import ModelWeights
from fedcore.runtime.sequences.column import DatasetColumn
from fedcore.runtime.sequences.reading import ClientBatches
from fedcore.runtime.sequences.recipes import Recipe, Recipes
from fedcore.runtime.values.columns import Column
from fedcore.tracing.computation import Computation, node_of, signature_of
from fedcore.tracing.context import get_context_stack
from fedcore.types import SequenceType, Type, nests, tensors
from fedcore.types.arrays import Array

# Of a row or a batch.
Leaves: TypeAlias = list[Array]

# How far each cohort is searched for rows of two lengths, until some have been tried.
_CLIENTS_SEEN, _ROWS_SEEN = 16, 64
_REFUSAL = (
    "rows of one length",
    "uneven ones, which are padded with zeros that the loss counts",
    "Leave them out with a loss that ignores the class 0, sample weights or a mask of the labels, "
    "or pad the rows yourself, with a value that the loss ignores.",
)


def client_computation(
    model: Model, client_fn: Callable[..., object], *types: object
) -> Computation:
    """`model.computation`, which checks each cohort if the labels may be uneven."""
    made, element = model.computation(client_fn, *types), model.data_type.element
    kinds = nests.leaf_types(element)
    shapes = (getattr(kinds[place], "shape", ()) for place in _label_places(model, element))
    if not any(shape is None or None in shape[1:] for shape in shapes):
        return made
    node: Any = node_of(made)
    return Computation(dataclasses.replace(node, check_data=_Check(model)), signature_of(made))


def _label_places(model: Model, element: Type) -> list[int]:
    """A lone tensor is its own labels, as for a language model."""
    heads = [path[0] if path else 0 for path, _ in nests.leaves(element)]
    parts = list(dict.fromkeys(heads))
    if len(parts) < 2:
        return [0] * (len(heads) == 1)
    key = label_key(parts) or parts[model.label_position]
    return [place for place, head in enumerate(heads) if head == key]


class _Check:
    def __init__(self, model: Model) -> None:
        self._model = model
        # The components that were padded in a trial, and how many functions the batches met.
        self._harmless: set[tuple[tuple[int, ...], int]] = set()

    def __call__(self, column: Column) -> None:
        if not isinstance(column, DatasetColumn):
            return
        for _, group in column.groups[0]:
            padded, maps = group.padded_unasked, len(group.chain.functions)
            for index in range(min(len(group), _CLIENTS_SEEN) if padded else 0):
                if (padded, maps) in self._harmless:
                    break
                client = group[index : index + 1]
                rows = _shortest_and_longest(client)
                uneven = tuple(i for i in padded if len({row[i].shape for row in rows}) > 1)
                if uneven and (uneven, maps) not in self._harmless:
                    self._try(column.kind, client, rows)
                    self._harmless.add((uneven, maps))

    def _try(self, kind: SequenceType, client: Recipes, rows: Sequence[Leaves]) -> None:
        with get_context_stack().install(_providers.default_context()), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would be about batches that the user never gave.
            if _counts_padding(self._model, kind, client, *rows):
                raise checks.invalid("client_data, labels", *_REFUSAL)


def _shortest_and_longest(client: Recipes) -> list[Leaves]:
    root = client.chain.root
    rows = _first_elements(root.form.flat_kind, client.with_chain(root, ()), _ROWS_SEEN)
    rows.sort(key=lambda row: sum(leaf.size for leaf in row))
    return rows[:1] + rows[-1:]


def _first_elements(kind: SequenceType, records: Sequence[Recipe], count: int) -> list[Leaves]:
    (elements,) = ClientBatches(DatasetColumn(kind, records), most=count).each()
    return list(itertools.islice(elements, count))


def _counts_padding(
    model: Model, kind: SequenceType, client: Recipes, short: Leaves, long: Leaves
) -> bool:
    """True unless the loss of a batch of these two rows shows that padded labels are left out."""
    labels, padded = _label_places(model, kind.element), client.padded_unasked
    loss_of = _loss_function(model, kind.element)

    def as_given(batch: Leaves) -> Leaves:
        (found,) = _first_elements(kind, [client.later_steps(batch)], 1)
        return found

    def loss(inputs: Leaves, labelled: Leaves | None = None) -> float:
        """Of the first batch with the second's labels, each after the user's own steps."""
        try:
            batch = as_given(inputs)
            other = batch if labelled is None else as_given(labelled)
            return loss_of([other[i] if i in labels else x for i, x in enumerate(batch)])
        except Exception:  # The model or a map takes no such batch, or no metric has that name.
            return np.nan

    def loss_of_zeros(batch: Leaves) -> float:
        zeros = [np.full_like(x, _zero(x)) if i in padded else x for i, x in enumerate(batch)]
        return loss(batch, zeros)

    def is_same(first: float, second: float) -> bool:
        return bool(np.isclose(first, second, rtol=1e-5, atol=0))

    def is_unaffected(row: Leaves) -> bool:
        alone, grown = _batch(row, row), [x[[0, 0]] for x in _batch(row, short, long)]
        return is_same(found := loss(grown), loss(alone)) or is_same(found, loss(grown, alone))

    both = _batch(short, long)
    # A model or a map that draws random numbers changes the loss anyway, so nothing can be told.
    if not is_same(usual := loss(both), loss(_batch(long, short))):
        return False
    # A mask, sample weights or lengths: the value of a padded label does not matter.
    if is_same(usual, loss(both, _batch(short, long, filler=lambda real: real.max() or 1))):
        return False
    # An ignored class: labels of zeros have no loss, or just a penalty that no input changes.
    of_zeros, has_inputs = loss_of_zeros(both), len(labels) < len(nests.leaf_types(kind.element))
    if not abs(of_zeros) > 0 or (has_inputs and of_zeros == loss_of_zeros(_batch(long, long))):
        return False
    # Labels that end at their first zero, as for CTC, or padding that adds nothing to a sum.
    return not (is_unaffected(short) and is_unaffected(long))


def _zero(like: Array) -> object:
    return b"" if like.dtype.hasobject else 0


def _batch(*rows: Leaves, filler: Callable[[Array], object] = _zero) -> Leaves:
    def stacked(*leaves: Array) -> Array:
        real = np.concatenate([leaf.reshape(-1) for leaf in leaves])
        shape = len(leaves), *map(max, zip(*(leaf.shape for leaf in leaves), strict=True))
        whole = np.full(shape, filler(real) if real.size else 0, real.dtype)
        for index, leaf in enumerate(leaves):
            whole[index, ...][tuple(map(slice, leaf.shape))] = leaf
        return whole

    return list(map(stacked, *rows))


def _loss_function(model: Model, element: Type) -> Callable[[Leaves], float]:
    def evaluate_client(weights: ModelWeights, data: Batches) -> object:
        return model.evaluate(weights, data).metrics

    evaluate = model.computation(evaluate_client, model.weights_type, model.data_type)
    finalize = finalizer(model.finalizers, evaluate.type_signature.result)
    first, random = model.initializer()(), np.random.default_rng(0)

    def shaken(leaf: Array) -> Array:
        # First weights are often zeros, which predict padding exactly and all classes alike.
        is_float = tensors.is_floating(leaf.dtype)
        return (leaf + random.uniform(0, 0.01, leaf.shape)).astype(leaf.dtype) if is_float else leaf

    weights = ModelWeights(structure.map_structure(shaken, first.trainable), first.non_trainable)

    def loss_of(batch: Leaves) -> float:
        # Twice, since FedRecon measures every other batch.
        data = [nests.pack_result(element, iter(batch))] * 2
        return float(finalize(evaluate(weights, data))["loss"])

    return loss_of
