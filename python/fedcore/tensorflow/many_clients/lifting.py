"""Traces a function of one client's tensors again, for many clients on a leading axis.

The clients' tensors have the same shapes, and their loops the same number of steps. Where that
turns out not to hold, the graph fails, and the caller runs the clients one by one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fedcore.tensorflow.graph import calls, editing, effects, graphs, inlining, packing
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.many_clients import keyed_draws
from fedcore.tensorflow.many_clients.rules import RANDOM, RULES
from fedcore.tensorflow.many_clients.stacked import Layout, NeedsLoopError, Op, Value, of_many
from fedcore.tensorflow.typing import Spec, Tensor

_UPDATES = ("AssignAddVariableOp", "AssignSubVariableOp")


class _MoreStackedError(Exception):
    """A branch or a loop's body stacks a value that was taken for shared."""


class Lifting:
    """Adds the ops of an inlined `graph`, for `count` clients, to the graph being traced."""

    def __init__(self, graph: Graph, count: Tensor) -> None:
        self.graph = graph
        self.count = count
        self._waiting = graph.reaching(lambda node: node.op in inlining.LOOPS)
        self._writing = graph.reaching(
            lambda node: node.op.startswith(("Assign", "Resource")) or node.op in effects.CHECKS
        )
        # What is known of one client's part of each stacked tensor, by the node that made it.
        self.specs: dict[tuple[str, str, int], tuple[str, Spec]] = {}

    def call(self, name: str, arguments: Sequence[Value]) -> list[Value]:
        function = self.graph.definitions[name]
        parameters = (argument.name for argument in function.signature.input_arg)
        values = dict(zip(parameters, arguments, strict=True))
        for node in function.node_def:
            op = Op(node, [values[item] for item in inlining.data_inputs(node)], self.count)
            outputs = [x if isinstance(x, Value) else Value(x, True) for x in self.outputs(op)]
            values.update(zip(editing.output_names(node), outputs, strict=False))
            for index, value in enumerate(outputs):
                if value.is_stacked:
                    spec = tf.TensorSpec(value.shape, value.tensor.dtype)
                    self.specs[name, node.name, index] = node.op, spec
        return [values[function.ret[output.name]] for output in function.signature.output_arg]

    def outputs(self, op: Op) -> Sequence[Tensor | Value]:
        kind = op.node.op
        if kind == "NoOp":
            return []
        if kind in inlining.LOOPS:
            return self._loop(op)
        if kind in ("If", "StatelessIf"):
            return self._branches(op)
        if kind in _HOLDERS:
            return _HOLDERS[kind](op)
        if any(graphs.function_attrs(op.node)) or "Dataset" in kind:
            raise NeedsLoopError(f"it uses {kind}")
        if kind not in (*RANDOM, *effects.CHECKS) and not effects.is_pure_op(kind):
            raise NeedsLoopError(f"it uses {kind}, which has state")
        if kind in RANDOM or any(value.is_stacked or value.contents for value in op.inputs):
            if kind.startswith("Stateless"):
                return keyed_draws.lifted(op)
            if kind not in RULES:
                raise NeedsLoopError(f"it uses {kind}")
            return RULES[kind](op)
        return list(map(Value, op.again(*(value.tensor for value in op.inputs))))

    def _loop(self, op: Op) -> list[Value]:
        condition, body = (op.attr(key).func.name for key in ("cond", "body"))
        kept = calls.loop_invariants(self.graph.definitions[body])
        changing = [index for index in range(len(op.inputs)) if index not in kept]
        if any(op.inputs[index].contents is not None for index in changing):
            raise NeedsLoopError("its loop changes an optional")
        stacked = {index for index in changing if op.inputs[index].is_stacked}
        # A size that the body changes is forgotten, and the body traced again.
        shapes = {index: op.inputs[index].shape for index in changing}

        def values(tensors: Sequence[Tensor]) -> list[Value]:
            state = {i: Value(x, i in stacked) for i, x in zip(changing, tensors, strict=True)}
            return [state.get(index, value) for index, value in enumerate(op.inputs)]

        def tensors(state: Sequence[Value]) -> list[Tensor]:
            return [
                state[i].stacked(self.count) if i in stacked else state[i].tensor for i in changing
            ]

        def step(*state: Tensor) -> list[Tensor]:
            results = self.call(body, values(state))
            more = {index for index in changing if results[index].is_stacked} - stacked
            wider = {i: shapes[i].most_specific_compatible_shape(results[i].shape) for i in shapes}
            if more or wider != shapes:
                stacked.update(more)
                shapes.update(wider)
                raise _MoreStackedError
            return tensors(results)

        def traced() -> list[Tensor]:
            return tf.while_loop(
                lambda *state: self.call(condition, values(state))[0].agreed(),
                step,
                tensors(op.inputs),
                [of_many(shapes[i]) if i in stacked else shapes[i] for i in changing],
                parallel_iterations=1,
            )

        return values(_until_settled(traced))

    def _branches(self, op: Op) -> list[Value]:
        names = [op.attr(key).func.name for key in ("then_branch", "else_branch")]
        choice, *operands = op.inputs
        if choice.tensor.dtype != tf.bool or choice.shape.num_elements() != 1:
            raise NeedsLoopError("it branches on something other than one boolean")
        choice = Value(
            tf.reshape(choice.tensor, [-1] if choice.is_stacked else []), choice.is_stacked
        )
        then, otherwise = (functools.partial(self.call, name, operands) for name in names)
        # Every client may take both branches only if they end and change nothing.
        if not choice.is_stacked or not (self._waiting | self._writing).isdisjoint(names):
            return self._choose(choice.agreed(), then, otherwise)

        def mixed() -> list[Value]:
            return [self._merged(choice, *pair) for pair in zip(then(), otherwise(), strict=True)]

        return self._choose(tf.reduce_all(choice.tensor), then, mixed)

    def _merged(self, choice: Value, first: Value, second: Value) -> Value:
        if first is second:
            return first
        if first.shape.rank is None or first.shape.rank != second.shape.rank:
            raise NeedsLoopError("its branches give tensors of different ranks")
        tensors = first.stacked(self.count), second.stacked(self.count)
        # Unlike `tf.where`, this op refuses to broadcast a size that the branches disagree on.
        return Value(tf.raw_ops.Select(condition=choice.tensor, x=tensors[0], y=tensors[1]), True)

    def _choose(self, condition: Tensor, *branches: Callable[[], list[Value]]) -> list[Value]:
        stacked: set[int] = set()
        contents: dict[int, Any] = {}
        seen: list[set[int]] = []

        def tensors(branch: Callable[[], list[Value]]) -> list[Tensor]:
            results = branch()
            stacked.update(index for index, value in enumerate(results) if value.is_stacked)
            seen.append(set(stacked))
            if seen[0] != stacked:
                seen.clear()
                raise _MoreStackedError
            for index, value in enumerate(results):
                if value.contents is not None:
                    _check_same(contents.setdefault(index, value.contents), value.contents)
            found = [
                value.stacked(self.count) if index in stacked else value.tensor
                for index, value in enumerate(results)
            ]
            # A branch must give something.
            return [*found, condition]

        def traced() -> list[Tensor]:
            return tf.cond(condition, *(lambda f=f: tensors(f) for f in branches))

        results = tf.nest.flatten(_until_settled(traced))[:-1]
        return [Value(x, i in stacked, contents.get(i)) for i, x in enumerate(results)]


def _until_settled(trace: Callable[[], list[Tensor]]) -> list[Tensor]:
    while True:
        try:
            return trace()
        except _MoreStackedError:
            continue


def _check_same(first: Sequence[Layout], second: Sequence[Layout]) -> None:
    def outline(layouts: Any) -> Any:
        return layouts and [(item.is_stacked, outline(item.contents)) for item in layouts]

    if outline(first) != outline(second):
        raise NeedsLoopError("it keeps values of different kinds in one place")


def optional(values: Sequence[Value]) -> Value:
    held = tf.raw_ops.OptionalFromValue(components=[value.tensor for value in values])
    return Value(held, contents=tuple(value.layout for value in values))


def _unwrapped(op: Op) -> list[Value]:
    (held,) = op.inputs
    if held.contents is None:
        raise NeedsLoopError("it reads an optional that comes from elsewhere")
    declared = map(tf.TensorShape, op.attr("output_shapes").list.shape)
    specs = [
        tf.TensorSpec(of_many(shape) if item.is_stacked else shape, item.spec.dtype)
        for item, shape in zip(held.contents, declared, strict=True)
    ]
    return contents_of(held, specs)


def contents_of(held: Value, specs: Sequence[Spec]) -> list[Value]:
    pairs = zip(packing.held_tensors(held.tensor, specs), held.contents or (), strict=True)
    return [Value(tensor, *layout[1:]) for tensor, layout in pairs]


def _new_variable(op: Op) -> list[Value]:
    """A variable holds stacked values, or else optionals."""
    dtype, shape = tf.as_dtype(op.attr("dtype").type), tf.TensorShape(op.attr("shape").shape)
    if dtype == tf.variant:
        return [Value(tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape), contents=[])]
    spec = tf.TensorSpec(of_many(shape), dtype)
    handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=spec.shape)
    return [Value(handle, contents=[Layout(spec, True, None)])]


def _own(op: Op) -> Any:
    if op.inputs[0].contents is None:
        raise NeedsLoopError(f"it uses {op.node.op} on a variable that comes from elsewhere")
    return op.inputs[0].contents


def _assign(op: Op) -> list[Value]:
    contents, value = _own(op), op.inputs[1]
    if value.tensor.dtype != tf.variant:
        op.again(op.inputs[0].tensor, op.stacked(1))
        return []
    contents[:] = contents or [value.layout]
    _check_same(contents, [value.layout])
    op.again(op.inputs[0].tensor, value.tensor)
    return []


def _read(op: Op) -> list[Value]:
    (tensor,) = op.again(op.inputs[0].tensor)
    if op.inputs[0].contents is None:
        # One that was made outside, which no client writes to.
        return [Value(tensor)]
    (layout,) = op.inputs[0].contents
    tensor.set_shape(layout.spec.shape)
    return [Value(tensor, *layout[1:])]


_HOLDERS: dict[str, Callable[[Op], Sequence[Value]]] = {
    "OptionalFromValue": lambda op: [optional(op.inputs)],
    "OptionalGetValue": _unwrapped,
    "OptionalHasValue": lambda op: list(map(Value, op.again(op.inputs[0].tensor))),
    "VarHandleOp": _new_variable,
    "VarIsInitializedOp": lambda op: list(map(Value, op.again(op.inputs[0].tensor))),
    "ReadVariableOp": _read,
    "AssignVariableOp": _assign,
    **dict.fromkeys(_UPDATES, _assign),
}
