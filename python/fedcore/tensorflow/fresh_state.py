"""Gives each call of a local computation its own variables and tables."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import tensorflow as tf

from fedcore.tensorflow import graphs, private

_Maker: TypeAlias = Callable[[], Any]


def trace_with_fresh_state(function: Callable[..., Any], specs: Iterable[Any], name: str) -> Any:
    """A concrete function in which nothing that `function` creates outlives a call."""
    specs = list(specs)

    def with_local_variables(*arguments: Any) -> Any:
        with tf.variable_creator_scope(_create_in_graph):
            return function(*arguments)

    start = private.next_tensor_id()
    concrete = graphs.concrete_function(with_local_variables, specs, name)
    makers = _makers_of_hoisted_state(concrete, start, name)
    if not makers:
        return concrete

    def with_new_state(*arguments: Any) -> Any:
        captures = [
            makers[index]() if index in makers else capture
            for index, capture in enumerate(concrete.captured_inputs)
        ]
        return private.call_with_captures(concrete, arguments, captures)

    return graphs.concrete_function(with_new_state, specs, name)


def _create_in_graph(create: Callable[..., Any], initial_value: Any = None, **options: Any) -> Any:
    options["experimental_enable_variable_lifting"] = False
    if tf.is_symbolic_tensor(initial_value):
        # TensorFlow refuses a bare tensor of the graph even when it does not have to lift it.
        return create(initial_value=lambda: initial_value, **options)
    return create(initial_value=initial_value, **options)


def _makers_of_hoisted_state(concrete: Any, start: int, name: str) -> dict[int, _Maker]:
    """TensorFlow hoists tables, and variables made in a nested tf.function, out of the graph."""
    makers = {}
    variables = {private.tensor_id(v.handle): v for v in concrete.variables}
    read_only = set(private.read_only_inputs(concrete.graph))
    first_capture = len(concrete.inputs) - len(concrete.captured_inputs)
    for index, capture in enumerate(concrete.captured_inputs):
        if capture.dtype != tf.resource:
            continue
        variable = variables.get(private.tensor_id(capture))
        if variable is None:
            for op in concrete.inputs[first_capture + index].consumers():
                if op.type == "LookupTableImportV2" and not _has_constant_entries(op, concrete):
                    makers[index] = _table_maker(op)
        elif first_capture + index not in read_only:
            if private.tensor_id(capture) < start:
                raise ValueError(
                    f"{name} writes to the variable {variable.name!r}, which was made outside it, "
                    "so all clients would share it. Create it inside the computation, or pass "
                    "its value in and return the new one."
                )
            makers[index] = _variable_maker(variable)
    return makers


def _has_constant_entries(op: Any, concrete: Any) -> bool:
    """Such a table is filled once and can be shared, which spares refilling it for each client."""
    captured = concrete.inputs[len(concrete.inputs) - len(concrete.captured_inputs) :]
    return all(
        tensor.op.type == "Const" or any(tensor is item for item in captured)
        for tensor in op.inputs[1:]
    )


def _table_maker(op: Any) -> _Maker:
    _, keys, values = op.inputs
    return lambda: tf.raw_ops.AnonymousHashTable(key_dtype=keys.dtype, value_dtype=values.dtype)


def _variable_maker(variable: Any) -> _Maker:
    with tf.init_scope():
        # Without a value, the graph itself initialises the variable when it finds it empty.
        value = variable.read_value() if variable.is_initialized() else None

    def make() -> Any:
        handle = tf.raw_ops.VarHandleOp(dtype=variable.dtype, shape=variable.shape)
        if value is not None:
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        return handle

    return make
