"""Gives each call of a local computation its own variables, tables and random generators."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from fedcore.tensorflow import keras_hooks
from fedcore.tensorflow.graph import graphs, resources
from fedcore.tensorflow.graph.resources import Use
from fedcore.tensorflow.internals.graphs import (
    call_with_captures,
    copy_ops,
    living_variables,
    variable_spec,
)
from fedcore.tensorflow.internals.keras_seeds import KERAS_SEED, keras_is_making_seeded_generator
from fedcore.tensorflow.internals.tensors import next_tensor_id, tensor_id
from fedcore.tensorflow.semantics import generators, streams, tables
from fedcore.tensorflow.typing import Concrete, Spec, Tensor, Variable

_Maker: TypeAlias = Callable[[], Tensor]

# How the names of the ops that change something other than a variable begin.
_CHANGES = {
    ("LookupTableInsert", "LookupTableRemove"): "writes to a table",
    ("IteratorGetNext", "MakeIterator"): "advances an iterator",
    ("QueueEnqueue", "QueueDequeue"): "changes a queue",
}
# These keep one object for all calls of their graph, and TensorFlow has no form that does not.
_LASTING_OPS = frozenset(
    {
        "FIFOQueueV2",
        "PaddingFIFOQueueV2",
        "PriorityQueueV2",
        "RandomShuffleQueueV2",
        "Stage",
        "MapStage",
        "OrderedMapStage",
        "ResourceConditionalAccumulator",
    }
)


def trace_with_fresh_state(
    function: Callable[..., Any], specs: Iterable[Spec], name: str
) -> Concrete:
    """A concrete function in which nothing that `function` creates outlives a call."""
    specs = list(specs)
    state = _State(name)

    def with_local_variables(*arguments: Tensor) -> Any:
        creator = functools.partial(state.create_variable, tf.compat.v1.get_default_graph())
        fast_layers = keras_hooks.fast_recurrent_layers()
        with tf.variable_creator_scope(creator), streams.noting_own_seeds(), fast_layers:
            return function(*arguments)

    concrete = graphs.concrete_function(with_local_variables, specs, name)
    state.others = list(living_variables(concrete))
    if makers := state.makers(concrete):
        concrete = _with_new_state(concrete, makers, specs, name)
    # TensorFlow refuses to call a function once a variable that it saw has been collected.
    vars(concrete)["fedcore_state"] = state
    return concrete


def _with_new_state(
    concrete: Concrete, makers: dict[int, _Maker], specs: list[Spec], name: str
) -> Concrete:
    def with_new_state(*arguments: Tensor) -> Any:
        with streams.noting_own_seeds():
            captures = [
                makers[index]() if index in makers else capture
                for index, capture in enumerate(concrete.captured_inputs)
            ]
        return call_with_captures(concrete, arguments, captures)

    return graphs.concrete_function(with_new_state, specs, name)


def refuse_lasting_state(graph: graphs.Graph, name: str) -> None:
    for node in graph.nodes():
        if node.op in _LASTING_OPS:
            raise _lasting(name, node.op)


def _lasting(name: str, op: str) -> ValueError:
    return ValueError(
        f"{name} uses {op}, on contents that TensorFlow keeps for all clients and calls. "
        "Hold the values in a tf.TensorArray or a variable."
    )


class _State:
    """What one trace creates.

    TensorFlow hoists static tables, and variables made in a nested tf.function, out of the graph.
    Generators are hoisted here, since they may outlive the trace, as Keras's global one does.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._start = next_tensor_id()
        # The hoisted variables, each with the tensor that it starts from if that is in a graph.
        self._hoisted: list[tuple[Any, Any]] = []
        # The rest, so that none is collected before the trace has been asked which ones it uses.
        self.others: list[Variable] = []

    def create_variable(self, graph: Any, create: Callable[..., Any], **options: Any) -> Any:
        value = options.get("initial_value")
        if options.get("name") == KERAS_SEED:
            with tf.init_scope():
                variable = create(**{**options, "experimental_enable_variable_lifting": False})
            if keras_is_making_seeded_generator():
                generators.keep_seed(variable)
            self._hoisted.append((variable, None))
            return variable
        if tf.compat.v1.get_default_graph() is graph:
            options["experimental_enable_variable_lifting"] = False
            if tf.is_symbolic_tensor(value):
                # TensorFlow refuses a bare tensor of the graph even when it need not lift it.
                options["initial_value"] = lambda: value
            self.others.append(create(**options))
            return self.others[-1]
        # One made in a nested function must outlive that function's call.
        value = value() if callable(value) else value
        variable = create(**{**options, "initial_value": value})
        self._hoisted.append((variable, value if tf.is_symbolic_tensor(value) else None))
        return variable

    def makers(self, concrete: Concrete) -> dict[int, _Maker]:
        """A function that makes a new one, for each of the captures that a call must not share."""
        captures = concrete.captured_inputs
        if not any(capture.dtype == tf.resource for capture in captures):
            return {}
        known = [*((v, None) for v in living_variables(concrete)), *self._hoisted]
        variables = {id(variable.handle): (variable, value) for variable, value in known}
        makers = {}
        for index, uses in resources.uses(graphs.from_concrete(concrete)).items():
            if not isinstance(index, int):
                continue
            if spec := variable_spec(concrete.inputs[index - len(captures)]):
                found = variables.get(id(captures[index]), (None, None))
                maker = self._variable_maker(captures[index], spec, uses, *found)
            else:
                maker = self._table_maker(captures[index], uses)
            if maker:
                makers[index] = maker
        return makers

    def _table_maker(self, handle: Tensor, uses: Sequence[Use]) -> _Maker | None:
        for ops, change in _CHANGES.items():
            for use in (use for use in uses if use.op.startswith(ops)):
                raise _lasting(self._name, use.op) if self._owns(handle) else self._shared(change)
        return functools.partial(tables.new_table, uses) if tables.has_own_entries(uses) else None

    def _variable_maker(
        self,
        handle: Tensor,
        spec: tuple[int, object],
        uses: Sequence[Use],
        variable: Variable,
        first: Tensor | None,
    ) -> _Maker | None:
        dtype, shape = tf.as_dtype(spec[0]), tf.TensorShape(spec[1])
        is_own = self._owns(handle)
        is_written = any(use.may_write_variable for use in uses)
        draw = None if variable is None else generators.first_state(variable, is_own)
        if is_written and not is_own and not draw:
            raise self._shared(
                "writes to a variable" + ("" if variable is None else f" {variable.name!r}")
            )
        value = None
        with tf.init_scope():
            # Otherwise the graph itself initialises the variable when it finds it empty.
            if is_own and tf.raw_ops.VarIsInitializedOp(resource=handle):
                value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        if value is not None and first is not None and _has_state(first):
            draw = functools.partial(_computed_again, first)
        if not is_written and not draw:
            return None

        def make() -> Tensor:
            made = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape)
            if draw or value is not None:
                tf.raw_ops.AssignVariableOp(resource=made, value=draw() if draw else value)
            return made

        return make

    def _owns(self, handle: Tensor) -> bool:
        return tensor_id(handle) >= self._start

    def _shared(self, change: str) -> ValueError:
        return ValueError(
            f"{self._name} {change} that was made outside it, which all clients would share. "
            "Create it inside the computation, or pass its value in and return the new one."
        )


def _has_state(tensor: Tensor) -> bool:
    """Whether computing it again may give another value."""
    seen, pending = set(), [tensor.op]
    while pending:
        if (op := pending.pop()) not in seen:
            seen.add(op)
            pending += [item.op for item in op.inputs]
    return any(op.op_def.is_stateful for op in seen)


def _computed_again(tensor: Tensor) -> Tensor:
    """A copy, in the graph being traced, of the ops behind a variable's first value."""
    return copy_ops(tensor, tf.compat.v1.get_default_graph())
