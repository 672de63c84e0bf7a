"""Spares a loop its copy of a table that it only reads and changes by rows.

The loop then carries the table as it was at the start, and a hash table of the changed rows.
"""

import functools

import tensorflow as tf

from fedcore.tensorflow.graph import editing, inlining
from fedcore.tensorflow.graph.editing import Editor
from fedcore.tensorflow.graph.inlining import control_inputs, data_inputs, producer
from fedcore.tensorflow.typing import Node, Spec, Tensor

SCATTERS = ("TensorScatterAdd", "TensorScatterSub")
_HANDLE = tf.TensorSpec([], tf.resource)


def keep_changes_apart(outer: Editor, loop: Node, index: int) -> list[str] | None:
    """Makes the loop give back its table at `index` unchanged, if it can.

    The results are the distinct ids of the rows that it would have changed, and their values.
    """
    first = loop.input[index]
    spec, is_zeros = outer.spec(first), outer.is_zeros(first)
    if not editing.is_table(spec) or spec.dtype not in (tf.float32, tf.float64):
        return None
    body, condition = (
        Editor(outer.library[loop.attr[key].func.name], outer.library) for key in ("body", "cond")
    )
    tested = {name for node in condition.nodes.values() for name in node.input}
    uses = None if condition.arguments[index] in tested else _row_uses(body, index)
    if uses is None:
        return None

    condition.add_argument("changes", _HANDLE)
    changes = body.add_argument("changes", _HANDLE)
    body.add_result(changes)
    if is_zeros:
        # No row need be read, so an empty stand-in keeps the steps in order.
        (loop.input[index],) = outer.add(lambda: [tf.zeros([0, 0], spec.dtype)], [])
        loop.attr["output_shapes"].list.shape[index].CopyFrom(tf.TensorShape([0, 0]).as_proto())
        for function in (body, condition):
            function.retype_argument(index, tf.TensorSpec([0, 0], spec.dtype))
    zeros = spec if is_zeros else None
    reads, writes = uses
    waits = []
    for node in reads:
        inputs = [changes, *node.input[:2]]
        (rows,) = body.add(functools.partial(_read, zeros), inputs, control_inputs(node))
        body.replace(node, rows, rows)
        waits.append(f"^{node.name}")
    for node in writes:
        write = functools.partial(_write, zeros, node)
        (table,) = body.add(write, [changes, *data_inputs(node)], [*waits, *control_inputs(node)])
        body.replace(node, table, table)

    (handle,) = outer.add(functools.partial(_no_changes, spec), [])
    editing.add_operand(loop, "T", handle, _HANDLE)
    loop.attr["output_shapes"].list.shape.add()
    loop.op = "While"
    loop.attr["body"].func.name = body.done().signature.name
    loop.attr["cond"].func.name = condition.done().signature.name
    # Only this output of a lowered loop is sure to wait for the last write.
    ended = inlining.make_node(f"{loop.name}/ended{index}", "Size", [f"{loop.name}:output:{index}"])
    ended.attr["T"].type = spec.dtype.as_datatype_enum
    ended.attr["out_type"].type = tf.int64.as_datatype_enum
    outer.nodes[ended.name] = ended
    return outer.add(functools.partial(_export, spec), [handle], [f"^{ended.name}"])


def _row_uses(body: Editor, index: int) -> tuple[list[Node], list[Node]] | None:
    """The lookups and then the scatters of a loop's step; None if it does more with the table."""
    # Each version of the table is named by the number of scatters that led to it.
    versions = {body.arguments[index]: 0}
    reads: list[Node] = []
    writes: list[Node] = []
    after_a_write: set[str] = set()
    for node in body.nodes.values():
        inputs = data_inputs(node)
        if not after_a_write.isdisjoint(map(producer, node.input)):
            after_a_write.add(node.name)
        if versions.keys().isdisjoint(inputs):
            continue
        if not versions.keys().isdisjoint(inputs[1:]):
            return None
        version = versions[inputs[0]]
        if node.op == "Identity":
            versions[f"{node.name}:output:0"] = version
        elif node.op in SCATTERS and version == len(writes) and body.is_column(inputs[1]):
            writes.append(node)
            after_a_write.add(node.name)
            versions[f"{node.name}:output:0"] = len(writes)
        elif _is_lookup(body, node) and node.name not in after_a_write:
            reads.append(node)
        else:
            return None
    returned = {i: versions[name] for i, name in enumerate(body.results) if name in versions}
    return (reads, writes) if writes and returned == {index: len(writes)} else None


def _is_lookup(body: Editor, node: Node) -> bool:
    if node.op != "GatherV2" or ("batch_dims" in node.attr and node.attr["batch_dims"].i):
        return False
    return bool(body.constant(node.input[2]) == 0)


def _no_changes(spec: Spec) -> list[Tensor]:
    return [
        tf.raw_ops.AnonymousMutableHashTableOfTensors(
            key_dtype=tf.int64, value_dtype=spec.dtype, value_shape=spec.shape[1:]
        )
    ]


def _read(zeros: Spec | None, changes: Tensor, table: Tensor, ids: Tensor) -> list[Tensor]:
    """`zeros` is the table's spec if it started as zeros, and otherwise None."""
    flat = tf.cast(tf.reshape(ids, [-1]), tf.int64)
    if zeros is None:
        # This also refuses an id that is out of range.
        first = tf.gather(table, flat)
    else:
        with tf.control_dependencies([tf.identity(table), editing.require_rows(flat, zeros)]):
            first = tf.zeros([tf.size(flat), zeros.shape[1]], zeros.dtype)
    rows = tf.raw_ops.LookupTableFindV2(table_handle=changes, keys=flat, default_value=first)
    return [tf.reshape(rows, tf.concat([tf.shape(ids), [first.shape[1]]], 0))]


def _write(
    zeros: Spec | None, node: Node, changes: Tensor, table: Tensor, ids: Tensor, steps: Tensor
) -> list[Tensor]:
    distinct, places = tf.unique(tf.reshape(ids, [-1]), ids.dtype)
    (rows,) = _read(zeros, changes, table, distinct)
    (rows,) = editing.replay(node, [rows, tf.reshape(places, tf.shape(ids)), steps])
    keys = tf.cast(distinct, tf.int64)
    written = tf.raw_ops.LookupTableInsertV2(table_handle=changes, keys=keys, values=rows)
    with tf.control_dependencies([written]):
        return [tf.identity(table)]


def _export(spec: Spec, changes: Tensor) -> list[Tensor]:
    ids, rows = tf.raw_ops.LookupTableExportV2(
        table_handle=changes, Tkeys=tf.int64, Tvalues=spec.dtype
    )
    return [tf.reshape(ids, [-1]), tf.reshape(rows, [-1, spec.shape[1]])]
