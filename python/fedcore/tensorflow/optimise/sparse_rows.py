"""Keeps a large table that is zero outside a few rows as those rows, from its making to its sum.

Each such tensor is also made densely, for the ops that know no better. Unread, that is dropped.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from fedcore.tensorflow import placement
from fedcore.tensorflow.graph import editing, graphs, inlining
from fedcore.tensorflow.graph.editing import Editor
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.graph.inlining import control_inputs, data_inputs, producer
from fedcore.tensorflow.internals.graphs import op_definition
from fedcore.tensorflow.optimise import row_loops
from fedcore.tensorflow.typing import Node, Spec, Tensor

_SOURCES = ("ScatterNd", "UnsortedSegmentSum")
_KEEPING_ZERO = ("Identity", "Cast", "Neg", "Abs", "Square")
# These keep it for most values of their other operands.
_WITH_SCALARS = ("Mul", "RealDiv", "DivNoNan", "SelectV2")
_IDS = tf.TensorSpec([None], tf.int64)


class _Rows(NamedTuple):
    """A table's distinct ids, and their rows. The others are zero, or else those of `base`."""

    ids: str
    rows: str
    base: str | None = None


def may_apply(graph: Graph) -> bool:
    """Whether the graph has both a scatter and a large table. It is quick to tell."""
    # A hash table lives on the host, and an accelerator makes short work of a dense pass.
    if placement.has_accelerator():
        return False
    if not any(map(editing.is_table, (*graph.inputs, *graph.outputs))):
        return False
    ops = {node.op for node in graph.nodes()}
    has_scatter = not ops.isdisjoint((*_SOURCES, *row_loops.SCATTERS))
    return has_scatter and all(map(op_definition, ops))


def kept_sparse(graph: Graph, carried: int) -> tuple[Graph, list[int]]:
    """An inlined graph that gives the same results, up to rounding.

    Its first `carried` results are the next call's first inputs. Also gives the positions of those
    that it changes in place: the first call must have its own copy of each.
    """
    flat = inlining.inline(graph)
    library = dict(flat.library)
    editor = Editor(flat.main, library)
    rewrite = _Rewrite(editor, carried)
    rewrite.run()
    return dataclasses.replace(flat, main=editor.done(), library=library), rewrite.overwritten


class _Rewrite:
    def __init__(self, editor: Editor, carried: int = 0) -> None:
        self.editor = editor
        self.overwritten: list[int] = []
        self._carried = editor.arguments[:carried]
        self._nodes = list(editor.nodes.values())
        self._sparse: dict[str, _Rows] = {}
        self._patched: dict[str, _Rows] = {}

    def run(self) -> None:
        for node in self._nodes:
            inputs = data_inputs(node)
            if node.op in _SOURCES:
                self._source(node, inputs)
            elif node.op in inlining.LOOPS:
                self._loop(node, inputs)
            elif not self._patched.keys().isdisjoint(inputs):
                self._on_patched(node, inputs)
            elif not self._sparse.keys().isdisjoint(inputs):
                self._on_sparse(node, inputs)
            if node.op in ("If", "StatelessIf") and not self._sparse.keys().isdisjoint(inputs):
                self._branch(node, inputs)

    def _output(self, node: Node) -> tuple[str, Spec]:
        name = next(editing.output_names(node))
        return name, self.editor.spec(name)

    def _dense(self, rows: _Rows, spec: Spec) -> str:
        if rows.base is None:
            return self.editor.add(lambda *x: [_scattered(spec, *x)], rows[:2])[0]
        return self.editor.add(
            lambda ids, values, base: [tf.tensor_scatter_nd_update(base, ids[:, None], values)],
            [rows.ids, rows.rows, rows.base],
        )[0]

    def _give_rows(
        self, node: Node, function: Callable[..., Sequence[Tensor]], inputs: Sequence[str]
    ) -> None:
        """Replaces a node by `function`, which gives the ids and the rows of its output."""
        name, spec = self._output(node)
        ids, values = self.editor.add(function, inputs, control_inputs(node))
        self._sparse[name] = rows = _Rows(ids, values)
        self.editor.replace(node, self._dense(rows, spec), values)

    def _give(self, node: Node, function: Callable[..., Tensor], inputs: Sequence[str]) -> None:
        (result,) = self.editor.add(lambda *x: [function(*x)], inputs, control_inputs(node))
        self.editor.replace(node, result, result)

    def _take_over(self, name: str, rows: _Rows, spec: Spec) -> None:
        """Has the readers of an argument, or of a loop's or branch's output, read `rows`."""
        dense = f"{graphs.unique_name('table')}:output:0"
        for node in self._nodes:
            for position, given in enumerate(node.input):
                if given == name:
                    node.input[position] = dense
        results = self.editor.results
        results[:] = [dense if result == name else result for result in results]
        self.editor.aliases[dense] = self._dense(rows, spec)
        self.editor.declare(dense, spec)
        (self._sparse if rows.base is None else self._patched)[dense] = rows

    def _source(self, node: Node, inputs: list[str]) -> None:
        _, spec = self._output(node)
        if not editing.is_table(spec):
            return
        if node.op == "UnsortedSegmentSum":
            self._give_rows(node, functools.partial(_segments, spec), inputs[:2])
        elif self.editor.is_column(inputs[0]):
            self._give_rows(node, functools.partial(_merged, spec), inputs[:2])

    def _loop(self, node: Node, inputs: list[str]) -> None:
        if len(node.attr["output_shapes"].list.shape) != len(inputs):
            return
        for index, first in enumerate(inputs):
            if changed := row_loops.keep_changes_apart(self.editor, node, index):
                rows = _Rows(changed[0], changed[1], None if self.editor.is_zeros(first) else first)
                self._take_over(f"{node.name}:output:{index}", rows, self.editor.spec(first))

    def _origin(self, name: str) -> str:
        """The tensor that this one is a copy of."""
        while (node := self.editor.nodes.get(producer(name))) and node.op == "Identity":
            name = node.input[0]
        return name

    def _on_patched(self, node: Node, inputs: list[str]) -> None:
        position = next(i for i, name in enumerate(inputs) if name in self._patched)
        ids, values, base = rows = self._patched[inputs[position]]
        if node.op == "Identity":
            self._patched[self._output(node)[0]] = rows
            self.editor.replace(node, inputs[0], values)
        elif node.op == "Sub" and base and self._origin(inputs[1 - position]) == self._origin(base):
            difference = functools.partial(_difference, position == 0)
            self._give_rows(node, difference, [ids, values, base])

    def _on_sparse(self, node: Node, inputs: list[str]) -> None:
        editor = self.editor
        position = max(i for i, name in enumerate(inputs) if name in self._sparse)
        rows, spec = self._sparse[inputs[position]][:2], editor.spec(inputs[position])
        others = [*inputs[:position], *inputs[position + 1 :]]
        shapes = [editor.spec(name).shape for name in others]
        if node.op in (*_KEEPING_ZERO, *_WITH_SCALARS):
            if editing.is_table(self._output(node)[1]) and all(s.rank == 0 for s in shapes):
                each = functools.partial(_elementwise, node, position, spec)
                self._give_rows(node, each, [*rows, *others])
        elif node.op in ("L2Loss", "Sum", "Max", "Min") and self._output(node)[1].shape.rank == 0:
            self._give(node, functools.partial(_reduced, node, spec), [*rows, *others])
        elif (node.op == "AddV2" or (node.op, position) == ("Sub", 1)) and shapes == [spec.shape]:
            if node.op == "AddV2" and self._is_running_sum(node, others[0]):
                self.overwritten.append(self._carried.index(others[0]))
                self._give(node, _add_in_place, [*others, *rows])
                return
            scatter = tf.tensor_scatter_nd_sub if node.op == "Sub" else tf.tensor_scatter_nd_add
            self._give(node, lambda t, ids, x: scatter(t, ids[:, None], x), [*others, *rows])

    def _is_running_sum(self, node: Node, before: str) -> bool:
        """Whether the node takes a carried table to the next call, and nothing else sees either."""
        if before not in self._carried:
            return False
        after, results = self._output(node)[0], self.editor.results
        uses = [*results, *(name for other in self._nodes for name in other.input)]
        is_returned = results[self._carried.index(before)] == after
        return is_returned and uses.count(before) == uses.count(after) == 1

    def _rows_of(self, name: str) -> _Rows:
        """Those of a sparse tensor, or none for one of zeros."""
        if name in self._sparse:
            return self._sparse[name]
        spec = self.editor.spec(name)
        empty = self.editor.add(
            lambda: [tf.zeros([0], tf.int64), tf.zeros([0, spec.shape[1]], spec.dtype)], []
        )
        return _Rows(*empty)

    def _branch(self, node: Node, inputs: list[str]) -> None:
        """Rows take a table's place among the operands or results, and their ids come last."""
        editor = self.editor
        attrs = list(graphs.function_attrs(node))
        branches = [_Rewrite(Editor(editor.library[a.name], editor.library)) for a in attrs]
        for index, name in enumerate(inputs[1:]):
            if (rows := self._sparse.get(name)) is None:
                continue
            node.input[index + 1] = rows.rows
            editing.add_operand(node, "Tin", rows.ids, _IDS)
            for branch in branches:
                argument, spec = branch.editor.arguments[index], editor.spec(name)
                ids = branch.editor.add_argument("ids", _IDS)
                branch.editor.retype_argument(index, _rows_spec(spec))
                branch._take_over(argument, _Rows(ids, argument), spec)
        for branch in branches:
            branch.run()
        shapes = node.attr["output_shapes"].list.shape
        for index in range(len(shapes)):
            name = f"{node.name}:output:{index}"
            spec, given = editor.spec(name), [(b, b.editor.results[index]) for b in branches]
            if not editing.is_table(spec) or not all(
                result in branch._sparse or branch.editor.is_zeros(result)
                for branch, result in given
            ):
                continue
            for branch, result in given:
                ids, branch.editor.results[index], _ = branch._rows_of(result)
                branch.editor.add_result(ids)
            ids = f"{node.name}:output:{len(shapes)}"
            node.attr["Tout"].list.type.append(tf.int64.as_datatype_enum)
            shapes[index].CopyFrom(_rows_spec(spec).shape.as_proto())
            shapes.append(_IDS.shape.as_proto())
            editor.declare(ids, _IDS)
            editor.declare(name, _rows_spec(spec))
            self._take_over(name, _Rows(ids, name), spec)
        for attr, branch in zip(attrs, branches, strict=True):
            attr.name = branch.editor.done().signature.name
            if branch.editor.is_stateful:
                node.op, editor.is_stateful = "If", True


def _rows_spec(spec: Spec) -> Spec:
    return tf.TensorSpec([None, spec.shape[1]], spec.dtype)


def _scattered(spec: Spec, ids: Tensor, rows: Tensor) -> Tensor:
    return tf.scatter_nd(ids[:, None], rows, tf.constant(spec.shape.as_list(), tf.int64))


def _add_in_place(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    # On a CPU, `tensor_scatter_nd_add` copies its table even if nothing else reads it.
    return tf.raw_ops.InplaceAdd(x=table, i=tf.cast(ids, tf.int32), v=rows)


def _merged(spec: Spec, ids: Tensor, rows: Tensor) -> list[Tensor]:
    distinct, places = tf.unique(tf.cast(tf.reshape(ids, [-1]), tf.int64))
    rows = tf.reshape(rows, [-1, spec.shape[1]])
    with tf.control_dependencies([editing.require_rows(distinct, spec)]):
        return [distinct, tf.math.unsorted_segment_sum(rows, places, tf.size(distinct))]


def _segments(spec: Spec, rows: Tensor, ids: Tensor) -> list[Tensor]:
    ids, rows = tf.reshape(ids, [-1]), tf.reshape(rows, [-1, spec.shape[1]])
    # A segment sum leaves out negative ids.
    kept = tf.where(ids >= 0)[:, 0]
    return _merged(spec, tf.gather(ids, kept), tf.gather(rows, kept))


def _all_rows(spec: Spec) -> Tensor:
    return tf.range(spec.shape[0], dtype=tf.int64)


def _difference(is_increase: bool, ids: Tensor, rows: Tensor, base: Tensor) -> list[Tensor]:
    # An unchanged row differs from itself unless it is finite. `invariants` does this sum once.
    ids, rows = tf.cond(
        tf.math.is_finite(tf.reduce_sum(base)),
        lambda: (ids, rows),
        lambda: (_all_rows(base), tf.tensor_scatter_nd_update(base, ids[:, None], rows)),
    )
    first = tf.gather(base, ids)
    return [ids, rows - first if is_increase else first - rows]


def _elementwise(
    node: Node, position: int, spec: Spec, ids: Tensor, rows: Tensor, *scalars: Tensor
) -> list[Tensor]:
    def apply(tensor: Tensor) -> Tensor:
        return editing.replay(node, [*scalars[:position], tensor, *scalars[position:]])[0]

    if scalars:
        ids, rows = tf.cond(
            tf.equal(apply(tf.zeros([], spec.dtype)), 0),
            lambda: (ids, rows),
            lambda: (_all_rows(spec), _scattered(spec, ids, rows)),
        )
    return [ids, apply(rows)]


def _reduced(node: Node, spec: Spec, ids: Tensor, rows: Tensor, *axes: Tensor) -> Tensor:
    if node.op in ("Max", "Min"):
        has_zeros = tf.cast(tf.size(ids) < spec.shape[0], tf.int32)
        rows = tf.pad(rows, [[0, has_zeros], [0, 0]])
    return editing.replay(node, [rows, *axes])[0]
