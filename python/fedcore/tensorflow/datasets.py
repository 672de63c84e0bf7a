"""The runtime's `Datasets`: sequences as `tf.data`'s variants, and the intrinsics on them."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.runtime.language import Buffer, Language
from fedcore.runtime.plan.steps import Block
from fedcore.runtime.sequences.chains import Link
from fedcore.runtime.sequences.column import DatasetColumn, Draws
from fedcore.runtime.sequences.forms import Form
from fedcore.runtime.sequences.recipes import Recipe
from fedcore.runtime.values import columns
from fedcore.runtime.values.columns import Column, PackedColumn
from fedcore.tensorflow import absent_parts, specs, sums
from fedcore.tensorflow.data import building, parsing, records, sequences
from fedcore.tensorflow.data.forms import tf_form
from fedcore.tensorflow.data.lazy import LazyDataset
from fedcore.tensorflow.graph import packing
from fedcore.tensorflow.internals.datasets import dataset_inputs, listed_inputs
from fedcore.tensorflow.language import TENSORFLOW
from fedcore.tensorflow.local import LocalFunction
from fedcore.tensorflow.semantics import element_keys
from fedcore.tensorflow.typing import Tensor
from fedcore.types import SequenceType, Type, containers, nests
from fedcore.types.arrays import Array
from fedcore.types.nests import Where

language: Language = TENSORFLOW
followed = records.all_followed


def read(
    members: Sequence[Any],
    kind: SequenceType,
    place: Callable[[int], Where],
    read_listed: Callable[[int], Buffer],
) -> Column:
    members = absent_parts.without_nones(members, kind)
    are_all = all(issubclass(found, tf.data.Dataset) for found in set(map(type, members)))
    found: list[Any] = records.records_of(members) if are_all else []
    forms = set(map(operator.attrgetter("form"), found))
    # Mostly all are datasets of a form that is known to fit as it is.
    if not are_all or any(form.conversions.get(kind) != [] for form in forms):
        found = [
            records.conformed(item, kind, place(client))
            if isinstance(item, tf.data.Dataset)
            else records.Opaque(specs.held(read_listed(client)))
            for client, item in enumerate(members)
        ]
    return DatasetColumn.for_call(kind, found)


def column(kind: SequenceType, buffers: Sequence[Buffer]) -> Column:
    return DatasetColumn(kind, [records.Opaque(specs.held(buffer)) for buffer in buffers])


def buffer_of(one: Any) -> Buffer:
    if not isinstance(one, PackedColumn):
        return building.kept(one.records[0])
    packed = one.pack()
    arrays = (packed.starts[0, ...], packed.stops[0, ...], *packed.parts)
    start, stop, *parts = map(specs.to_tensor, arrays)
    return building.dataset_of_bundle(packing.bundle(parts, start, stop), one.kind)


def build(recipe: Recipe, words: Mapping[Any, Array], place: int) -> Buffer:
    return building.build(recipe, words, place) if recipe.chain.changes else building.kept(recipe)


def draws(functions: Sequence[Any], has_seeds: bool) -> Draws:
    words = element_keys.draw_words(functions)
    return Draws(words, element_keys.call_seed() if has_seeds else None)


def conversion(form: Form, kind: SequenceType, where: Where) -> Sequence[Link]:
    stand_in = tf_form(form).stand_in
    conformed = sequences.conform_dataset(stand_in, kind, where)
    links: Any = [] if conformed is stand_in else [parsing.link_of(conformed)]
    return links


def to_dataset(buffer: Buffer, kind: SequenceType) -> object:
    return specs.to_dataset(specs.held(buffer), kind)


def elements(buffer: Buffer, kind: SequenceType) -> Iterator[list[Array]]:
    for element in specs.to_dataset(buffer, kind):
        yield list(map(specs.to_array, tf.nest.flatten(element, expand_composites=True)))


def advice(cohort: Sequence[object]) -> Iterator[str]:
    made = (x for x in cohort if isinstance(x, tf.data.Dataset) and not isinstance(x, LazyDataset))
    # A source marks those that it holds.
    if any(columns.CLIENT_MARK not in vars(dataset) for dataset in made):
        yield (
            "TensorFlow's own constructors made these datasets, at a millisecond or more each. "
            "If each round makes new ones, make them once for a `program.DatasetDataSource`, or "
            "start from `simulation.datasets.ClientData.from_arrays`."
        )


def mark_of(dataset: object, mark: str) -> object:
    listed_inputs.require()
    while isinstance(dataset, tf.data.Dataset):
        if (found := vars(dataset).get(mark)) is not None:
            return found
        inputs = dataset_inputs(dataset)
        dataset = inputs[0] if len(inputs) == 1 else None
    return None


def reorder(given: SequenceType, wanted: SequenceType) -> LocalFunction:
    return LocalFunction("reorder_fields", _mapping(given, wanted, list), [given])


def narrow(given: Sequence[Type], wanted: Sequence[Type]) -> LocalFunction:
    shapes = [spec.shape for spec in specs.leaf_specs(wanted)]

    def body(*leaves: Tensor) -> list[Tensor]:
        return [tf.ensure_shape(*pair) for pair in zip(leaves, shapes, strict=True)]

    return LocalFunction("narrow", body, given)


def map_elements(given: SequenceType, wanted: SequenceType, block: Block) -> LocalFunction:
    body = _mapping(given, wanted, _caller(block))
    return LocalFunction("sequence_map", body, [given, *_captured(block)])


def select(keys: Type, wanted: SequenceType, block: Block) -> LocalFunction:
    look_up = _mapping(SequenceType(np.int32), wanted, _caller(block))

    def body(keys: Tensor, *captured: Tensor) -> list[Tensor]:
        return look_up(specs.to_variant(tf.data.Dataset.from_tensor_slices(keys)), *captured)

    return LocalFunction("federated_select", body, [keys, *_captured(block)])


def reduce_elements(given: SequenceType, zero: Sequence[Type], block: Block) -> LocalFunction:
    body = _reducing(given, len(zero), _caller(block))
    return LocalFunction("sequence_reduce", body, [given, *zero, *_captured(block)])


def sum_elements(given: SequenceType) -> LocalFunction:
    leaves = list(nests.leaves(given.element, ("value",)))
    carried = [
        (index, spec)
        for index, (_, kind) in enumerate(leaves)
        for spec in specs.leaf_specs(sums.carried_types(kind))
    ]

    def add(both: Sequence[Tensor]) -> list[Tensor]:
        element = both[len(carried) :]
        pairs = zip(both, carried, strict=False)
        return [total + tf.cast(element[index], total.dtype) for total, (index, _) in pairs]

    def body(variant: Tensor) -> list[Tensor]:
        zeros = (tf.zeros(spec.shape, spec.dtype) for _, spec in carried)
        totals = iter(_reducing(given, len(carried), add)(variant, *zeros))
        return [
            sums.total(totals, kind, "sequence_sum", containers.path_text(path))
            for path, kind in leaves
        ]

    return LocalFunction("sequence_sum", body, [given])


# A function of an element's leaves, followed by the values that it closes over.
_Inner = Callable[[Sequence[Tensor]], list[Tensor]]


def _captured(block: Block) -> list[Type]:
    return [slot.type for slot in block.captured]


def _caller(block: Block) -> _Inner:
    return lambda values: block.replay(values, lambda step, inputs: step.concrete(*inputs))


def _mapping(
    given: SequenceType, wanted: SequenceType, inner: _Inner
) -> Callable[..., list[Tensor]]:
    def body(variant: Tensor, *captured: Tensor) -> list[Tensor]:
        dataset = specs.to_dataset(variant, given)
        mapped = sequences.map_elements(
            dataset, given, wanted, lambda *element: inner([*element, *captured])
        )
        return [specs.to_variant(mapped)]

    return body


def _reducing(given: SequenceType, state_size: int, inner: _Inner) -> Callable[..., list[Tensor]]:
    def body(variant: Tensor, *rest: Tensor) -> list[Tensor]:
        zero, captured = rest[:state_size], rest[state_size:]

        @tf.autograph.experimental.do_not_convert
        def step(state: Any, element: Tensor) -> Any:
            return tuple(inner([*state, *sequences.element_leaves(element, given), *captured]))

        return list(specs.to_dataset(variant, given).reduce(zero, step))

    return body
