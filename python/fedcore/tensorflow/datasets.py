"""The runtime's `Datasets`: sequences as `tf.data`'s variants, and the intrinsics on them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.runtime.language import Buffer, Language
from fedcore.runtime.plan.steps import Block
from fedcore.runtime.values import columns
from fedcore.runtime.values.columns import Column
from fedcore.runtime.values.layouts import PackedSequences
from fedcore.tensorflow import absent_parts, private, specs, sums
from fedcore.tensorflow.chunks import feeds
from fedcore.tensorflow.data import packing, records, sequences
from fedcore.tensorflow.internals.datasets import listed_inputs
from fedcore.tensorflow.language import TENSORFLOW
from fedcore.tensorflow.local import LocalFunction
from fedcore.types import SequenceType, Type, containers, nests
from fedcore.types.nests import Where

language: Language = TENSORFLOW


def read(
    members: Sequence[Any],
    kind: SequenceType,
    place: Callable[[int], Where],
    read_listed: Callable[[int], Buffer],
) -> Column:
    known, members = records.known(kind), absent_parts.without_nones(members, kind)
    are_all = all(issubclass(found, tf.data.Dataset) for found in set(map(type, members)))
    found = [
        known.get(item) or records.record_dataset(item, kind, place(client))
        if are_all or isinstance(item, tf.data.Dataset)
        else records.DatasetRecord(read_listed(client))
        for client, item in enumerate(members)
    ]
    return feeds.DatasetColumn(kind, found)


def column(kind: SequenceType, buffers: Sequence[Buffer]) -> Column:
    return feeds.DatasetColumn(kind, list(map(records.DatasetRecord, buffers)))


def unpack(one_client: PackedSequences, kind: SequenceType) -> Buffer:
    arrays = (one_client.starts[0, ...], one_client.stops[0, ...], *one_client.parts)
    start, stop, *parts = map(specs.to_tensor, arrays)
    return feeds.dataset_of_bundle(packing.bundle(parts, start, stop), kind)


def to_dataset(buffer: Buffer, kind: SequenceType) -> object:
    return specs.to_dataset(buffer, kind)


def client_of(dataset: object) -> object:
    listed_inputs.require()
    source = dataset
    while isinstance(source, tf.data.Dataset):
        if (client := vars(source).get(columns.CLIENT_MARK)) is not None:
            return client
        inputs = private.dataset_inputs(source)
        source = inputs[0] if len(inputs) == 1 else None
    return id(dataset)


def reorder(given: SequenceType, wanted: SequenceType) -> LocalFunction:
    return LocalFunction("reorder_fields", _mapping(given, wanted, list), [given])


def narrow(given: Sequence[Type], wanted: Sequence[Type]) -> LocalFunction:
    shapes = [spec.shape for spec in specs.leaf_specs(wanted)]

    def body(*leaves: Any) -> list[Any]:
        return [tf.ensure_shape(*pair) for pair in zip(leaves, shapes, strict=True)]

    return LocalFunction("narrow", body, given)


def map_elements(given: SequenceType, wanted: SequenceType, block: Block) -> LocalFunction:
    body = _mapping(given, wanted, _caller(block))
    return LocalFunction("sequence_map", body, [given, *_captured(block)])


def select(keys: Type, wanted: SequenceType, block: Block) -> LocalFunction:
    look_up = _mapping(SequenceType(np.int32), wanted, _caller(block))

    def body(keys: Any, *captured: Any) -> list[Any]:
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

    def add(both: Sequence[Any]) -> list[Any]:
        element = both[len(carried) :]
        pairs = zip(both, carried, strict=False)
        return [total + tf.cast(element[index], total.dtype) for total, (index, _) in pairs]

    def body(variant: Any) -> list[Any]:
        zeros = (tf.zeros(spec.shape, spec.dtype) for _, spec in carried)
        totals = iter(_reducing(given, len(carried), add)(variant, *zeros))
        return [
            sums.total(totals, kind, "sequence_sum", containers.path_text(path))
            for path, kind in leaves
        ]

    return LocalFunction("sequence_sum", body, [given])


# A function of an element's leaves, followed by the values that it closes over.
_Inner = Callable[[Sequence[Any]], list[Any]]


def _captured(block: Block) -> list[Type]:
    return [slot.type for slot in block.captured]


def _caller(block: Block) -> _Inner:
    return lambda values: block.replay(values, lambda step, inputs: step.concrete(*inputs))


def _mapping(given: SequenceType, wanted: SequenceType, inner: _Inner) -> Callable[..., list[Any]]:
    def body(variant: Any, *captured: Any) -> list[Any]:
        dataset = specs.to_dataset(variant, given)
        mapped = sequences.map_elements(
            dataset, given, wanted, lambda *element: inner([*element, *captured])
        )
        return [specs.to_variant(mapped)]

    return body


def _reducing(given: SequenceType, state_size: int, inner: _Inner) -> Callable[..., list[Any]]:
    def body(variant: Any, *rest: Any) -> list[Any]:
        zero, captured = rest[:state_size], rest[state_size:]

        @tf.autograph.experimental.do_not_convert
        def step(state: Any, element: Any) -> Any:
            return tuple(inner([*state, *sequences.element_leaves(element, given), *captured]))

        return list(specs.to_dataset(variant, given).reduce(zero, step))

    return body
