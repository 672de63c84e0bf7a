"""Lifts a function whose sequence is packed in the turns of a `runtime.sequences.turns.Call`."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from fedcore.tensorflow.graph import calls, inlining
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.many_clients import lifting
from fedcore.tensorflow.many_clients.stacked import NeedsLoopError, Op, Value, of_many
from fedcore.tensorflow.optimise.dataset_loops import OVER_PACKED
from fedcore.tensorflow.typing import Tensor

# In the state of a loop over packed elements: TensorFlow's count of its steps, and the cursor.
_COUNTER, _CURSOR = 0, 2


class InTurns(lifting.Lifting):
    """Unless it `mixes_groups`, every client takes every turn."""

    def __init__(
        self, graph: Graph, count: Tensor, members: Tensor, edges: Tensor, mixes_groups: bool
    ) -> None:
        super().__init__(graph, count)
        self._members, self._edges, self._mixes_groups = members, edges, mixes_groups
        # How many clients have rows in this turn, and which of those are still in their loop.
        self._turn: tuple[Any, Any] | None = None if mixes_groups else (count, None)

    def outputs(self, op: Op) -> Sequence[Tensor | Value]:
        if op.node.op in ("StridedSlice", "GatherV2") and op.inputs[0].is_in_turns:
            return [self._element(op)]
        is_over_elements = op.node.op in inlining.LOOPS and op.node.name.endswith(OVER_PACKED)
        if is_over_elements and self._mixes_groups:
            if self._turn is not None:
                raise NeedsLoopError("it reads its dataset inside a loop over it")
            return self._over_turns(op)
        return super().outputs(op)

    def _element(self, op: Op) -> Tensor:
        """What `packing.item` reads, for each client of the turn."""
        if self._turn is None:
            raise NeedsLoopError("it reads its dataset through an iterator")
        (count, going), rows = self._turn, op.inputs[0].tensor
        if op.node.op == "GatherV2":
            found = self._of_turn(rows, op.shared(1))
        else:
            # TensorFlow would copy a matrix's rows one by one.
            row, first, last = list(rows.shape[1:]), op.shared(1), op.shared(2)
            width = math.prod(row)
            flat = tf.strided_slice(tf.reshape(rows, [-1]), first * width, last * width)
            each = tf.cast(last - first, tf.int32) // count
            found = tf.reshape(flat, tf.concat([[count], each, tf.constant(row, tf.int32)], 0))
            found.set_shape(of_many(rows.shape))
        return found if going is None else tf.gather(found, going)

    def _of_turn(self, items: Tensor, turn: Tensor) -> Tensor:
        first, last = tf.split(tf.gather(self._edges, turn + tf.constant([0, 1], tf.int64)), 2)
        return tf.strided_slice(items, first, last)

    def _over_turns(self, op: Op) -> list[Value]:
        """In each turn, the loop's body takes the state of that turn's clients."""
        condition, body = (op.attr(key).func.name for key in ("cond", "body"))
        kept = {_COUNTER, _CURSOR, *calls.loop_invariants(self.graph.definitions[body])}
        changing = [index for index in range(len(op.inputs)) if index not in kept]
        if not all(op.inputs[index].shape.is_fully_defined() for index in changing):
            raise NeedsLoopError("the state of its loop changes in size")
        variables = [
            x for x in op.inputs if x.tensor.dtype == tf.resource and x.contents is not None
        ]
        if not all(x.contents and x.contents[0].is_stacked for x in variables):
            raise NeedsLoopError("it reads its dataset through an iterator")

        def values(cursor: Tensor, state: Sequence[Tensor]) -> list[Value]:
            own = {i: Value(x, True) for i, x in zip(changing, state, strict=True)}
            own[_CURSOR] = Value(cursor)
            return [own.get(index, value) for index, value in enumerate(op.inputs)]

        def step(members: Tensor, given: list[Value], state: Sequence[Tensor]) -> list[Tensor]:
            is_everyone, count = tf.equal(tf.size(members), self.count), tf.size(members)
            whole = [_read(variable) for variable in variables]
            own = _of_members([*given, *(Value(x, True) for x in whole)], members, is_everyone)
            _write(variables, [value.tensor for value in own[len(given) :]])
            with self._among(count):
                results = self.call(body, own[: len(given)])
            for index in changing:
                if results[index].shape != op.inputs[index].shape:
                    raise NeedsLoopError("the state of its loop changes in size")
            after = [*(results[i].stacked(count) for i in changing), *map(_read, variables)]
            pairs = zip([*state, *whole], after, strict=True)
            put = tf.tensor_scatter_nd_update
            after = _either(
                is_everyone, after, lambda: [put(a, members[:, None], b) for a, b in pairs]
            )
            _write(variables, after[len(state) :])
            return after[: len(state)]

        def turn(cursor: Tensor, *state: Tensor) -> list[Tensor]:
            members = self._of_turn(self._members, cursor)
            given = values(cursor, state)
            (goes_on,) = self.call(condition, given)
            # A client may have left the loop, by a `break` or a `take`.
            going = (
                tf.where(tf.gather(goes_on.tensor, members))[:, 0] if goes_on.is_stacked else None
            )
            self._turn = tf.size(members), going
            if going is None:
                return [cursor + 1, *step(members, given, state)]
            members = tf.gather(members, going)
            is_nobody = tf.equal(tf.size(members), 0)
            return [cursor + 1, *_either(is_nobody, state, lambda: step(members, given, state))]

        first = [op.inputs[_CURSOR].tensor, *map(op.stacked, changing)]
        cursor, *state = tf.while_loop(
            lambda cursor, *_: cursor < tf.size(self._edges, tf.int64) - 1,
            turn,
            first,
            [tf.TensorShape([]), *(of_many(op.inputs[index].shape) for index in changing)],
            parallel_iterations=1,
        )
        self._turn = None
        return values(cursor, state)

    @contextlib.contextmanager
    def _among(self, count: Tensor) -> Iterator[None]:
        whole, self.count = self.count, count
        yield
        self.count = whole


def _either(
    condition: Tensor, usual: Sequence[Tensor], other: Callable[[], list[Tensor]]
) -> list[Tensor]:
    # A branch must give something.
    chosen = tf.cond(condition, lambda: [*usual, condition], lambda: [*other(), condition])
    for tensor, like in zip(tf.nest.flatten(chosen), usual, strict=False):
        tensor.set_shape(like.shape)
    return tf.nest.flatten(chosen)[:-1]


def _of_members(values: Sequence[Value], members: Tensor, is_everyone: Tensor) -> list[Value]:
    if any(x.tensor.dtype == tf.variant and _has_stacked(x.contents) for x in values):
        raise NeedsLoopError("it takes an optional into its loop")
    stacked = [value.tensor for value in values if value.is_stacked]
    own = iter(_either(is_everyone, stacked, lambda: [tf.gather(x, members) for x in stacked]))
    return [Value(next(own), True) if value.is_stacked else value for value in values]


def _has_stacked(layouts: Any) -> bool:
    return any(layout.is_stacked or _has_stacked(layout.contents) for layout in layouts or ())


def _read(variable: Value) -> Tensor:
    assert variable.contents
    spec = variable.contents[0].spec
    value = tf.raw_ops.ReadVariableOp(resource=variable.tensor, dtype=spec.dtype)
    value.set_shape(spec.shape)
    return value


def _write(variables: Sequence[Value], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        tf.raw_ops.AssignVariableOp(resource=variable.tensor, value=value)
