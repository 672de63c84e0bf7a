"""`ClientData` fills uneven rows with zeros. A loss that takes those for labels is refused.

Masks, ignored classes and sample weights all keep padding out of a loss, each framework in its own
way. So the model is tried on one batch, and is not inspected.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from fedcore import _providers, checks, structure
from fedcore.learning.metrics.aggregation import finalizer
from fedcore.learning.model import LABEL_KEYS, Batches, Model
from fedcore.learning.models.weights import ModelWeights
from fedcore.runtime.sequences.column import DatasetColumn
from fedcore.runtime.sequences.reading import ClientBatches
from fedcore.runtime.sequences.recipes import Recipe, Recipes
from fedcore.runtime.values.columns import Column
from fedcore.tracing.computation import Computation, node_of, signature_of
from fedcore.tracing.context import get_context_stack
from fedcore.types import SequenceType, Type, containers, nests, tensors
from fedcore.types.arrays import Array

# Its leaves.
Batch: TypeAlias = list[Array]

_ADVICE = (
    "Leave them out with a mask, sample weights or a loss that ignores the class 0, or pad the "
    "rows yourself, with a value that the loss ignores."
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
    count = len(nests.leaf_types(element))
    names, parts = containers.fields(nests.pack(element, iter(range(count)))) or ((), ())
    if count < 2 or len(parts) < 2:
        return [0] * (count == 1)
    key = next((key for key in LABEL_KEYS if key in names), None)
    return structure.flatten(parts[model.label_position if key is None else names.index(key)])


class _Check:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._harmless: set[object] = set()

    def __call__(self, column: Column) -> None:
        if not isinstance(column, DatasetColumn):
            return
        for _, group in column.groups[0]:
            padded, functions = group.padded_unasked, group.chain.functions
            if not padded or (case := (padded, len(functions))) in self._harmless:
                continue
            # A random map draws other numbers for longer rows, which would change any loss.
            if any(x.key_rows for x in functions) or not (batches := _trials(column, group)):
                continue
            if _counts_padding(self._model, column.kind.element, *batches):
                found = "uneven ones, which are padded with zeros that the loss counts"
                raise checks.invalid("client_data, labels", "rows of one length", found, _ADVICE)
            self._harmless.add(case)


def _trials(column: DatasetColumn, group: Recipes) -> list[Batch]:
    """What the model gets of one batch: as it is, with more padding, and as padding alone."""
    own, padded = group.sequences, group.padded_unasked
    one = group[np.flatnonzero(own.counts[own.clients])[:1]]
    form = one.chain.links[0].form
    if (batch := _first_batch(form.flat_kind, one.first_step())) is None:
        return []
    longer, blank = list(batch), list(batch)
    for place in padded:
        leaf, shape = batch[place], form.components[place].shape or ()
        sizes = zip(leaf.shape[1:], shape[1:], strict=True)
        longer[place] = _blank(leaf, (len(leaf), *(n if known else 2 * n for n, known in sizes)))
        longer[place][tuple(map(slice, leaf.shape))] = leaf
        blank[place] = _blank(leaf, leaf.shape)
    try:
        found = [_first_batch(column.kind, [one.later_steps(x)]) for x in (batch, longer, blank)]
    except Exception:  # A user's map may take no such rows.
        return []
    return [] if None in found else cast(list[Batch], found)


def _first_batch(kind: SequenceType, records: Sequence[Recipe]) -> Batch | None:
    clients = ClientBatches(DatasetColumn(kind, records), most=1).each()
    return next(itertools.chain.from_iterable(clients), None)


def _counts_padding(model: Model, element: Type, batch: Batch, longer: Batch, blank: Batch) -> bool:
    """Whether padding has a loss of its own, and more of it changes a batch's loss."""
    if all(batch[place].shape == longer[place].shape for place in _label_places(model, element)):
        return False
    with get_context_stack().install(_providers.default_context()):
        loss_of = _loss_function(model, element)
        if not abs(loss_of(blank)) > 0:
            return False
        return not np.isclose(loss_of(longer), loss_of(batch), rtol=1e-5, atol=0)


def _blank(like: Array, shape: Sequence[int]) -> Array:
    return np.full(shape, b"" if like.dtype.hasobject else 0, like.dtype)


def _loss_function(model: Model, element: Type) -> Callable[[Batch], float]:
    """From a batch to its loss, or to NaN if the model reports none for it."""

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

    def loss_of(batch: Batch) -> float:
        try:
            # Twice, since FedRecon measures every other batch.
            data = [nests.pack_result(element, iter(batch))] * 2
            return float(finalize(evaluate(weights, data))["loss"])
        except Exception:  # A model may take no longer rows, or have no metric of that name.
            return np.nan

    return loss_of
