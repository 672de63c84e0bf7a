"""Turns off tf.data's tuning and rewrites, which cost milliseconds for each iterator."""

from collections.abc import Mapping

import tensorflow as tf

from fedcore.tensorflow import placement
from fedcore.tensorflow.graph.inlining import control_inputs, producer
from fedcore.tensorflow.internals.datasets import untuned_options
from fedcore.tensorflow.semantics import ordering
from fedcore.tensorflow.typing import Definition, Node


def untune(definition: Definition) -> None:
    nodes = {node.name: node for node in definition.node_def}
    for node in nodes.values():
        join_shuffle_and_repeat(node, nodes)
        if node.op in ordering.PASSES:
            options = definition.node_def.add(
                name=f"{node.name}/untuned", op="OptionsDataset", input=node.input[:1]
            )
            options.attr["serialized_options"].s = untuned_options()
            # Required, but unused: the op takes both from its input.
            options.attr["output_types"].list.type.append(tf.variant.as_datatype_enum)
            options.attr["output_shapes"].list.shape.add(unknown_rank=True)
            placement.pin(options)
            node.input[0] = f"{options.name}:handle:0"


def join_shuffle_and_repeat(node: Node, nodes: Mapping[str, Node]) -> None:
    """The one rewrite that shows: joined, the two count one pass fewer than they do apart."""
    shuffle = nodes.get(producer(node.input[0])) if node.op == "RepeatDataset" else None
    if shuffle is None or shuffle.op != "ShuffleDatasetV3":
        return
    if "reshuffle_each_iteration" not in shuffle.attr or shuffle.attr["reshuffle_each_iteration"].b:
        node.op = "ShuffleAndRepeatDatasetV2"
        waits = [*control_inputs(shuffle), *control_inputs(node)]
        node.input[:] = [*shuffle.input[:4], node.input[1], shuffle.input[4], *waits]
