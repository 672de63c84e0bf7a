"""Gives each call of a local computation its own variables and tables."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import tensorflow as tf

from fedcore.tensorflow import graphs, private, variable_writes

_Maker: TypeAlias = Callable[[], Any]


def trace_with_fresh_state(function: Callable[..., Any], specs: Iterable[Any], name: str) -> Any:
    """A concrete function in which nothing that `function` creates outlives a call."""
    specs = list(specs)

    def with_local_variables(*arguments: Any) -> Any:
        creator = functools.partial(_create_variable, tf.compat.v1.get_default_graph())
        with tf.variable_creator_scope(creator):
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


def _create_variable(graph: Any, create: Callable[..., Any], **options: Any) -> Any:
    # One made in a nested function must outlive that function's call, so TensorFlow hoists it.
    if tf.compat.v1.get_default_graph() is graph:
        options["experimental_enable_variable_lifting"] = False
        if tf.is_symbolic_tensor(value := options.get("initial_value")):
            # TensorFlow refuses a bare tensor of the graph even when it does not have to lift it.
            options["initial_value"] = lambda: value
    return create(**options)


def _makers_of_hoisted_state(concrete: Any, start: int, name: str) -> dict[int, _Maker]:
    """TensorFlow hoists tables, and variables made in a nested tf.function, out of the graph."""
    makers = {}
    graph = functools.cache(lambda: graphs.from_concrete(concrete))
    first_capture = len(concrete.inputs) - len(concrete.captured_inputs)
    for index, capture in enumerate(concrete.captured_inputs):
        if capture.dtype != tf.resource:
            continue
        position = first_capture + index
        spec = private.variable_spec(concrete.inputs[position])
        if spec is None:
            for op in concrete.inputs[position].consumers():
                if op.type == "LookupTableImportV2" and not _has_constant_entries(op, concrete):
                    makers[index] = _table_maker(op)
        elif variable_writes.may_write(graph(), position):
            if private.tensor_id(capture) < start:
                names = [f" {v.name!r}" for v in concrete.variables if v.handle is capture]
                raise ValueError(
                    f"{name} writes to a variable{''.join(names[:1])} that was made outside it, "
                    "which all clients would share. Create it inside the computation, or pass "
                    "its value in and return the new one."
                )
            makers[index] = _variable_maker(capture, tf.as_dtype(spec[0]), tf.TensorShape(spec[1]))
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


def _variable_maker(hoisted: Any, dtype: Any, shape: Any) -> _Maker:
    value = None
    with tf.init_scope():
        # Otherwise the graph itself initialises the variable when it finds it empty.
        if tf.raw_ops.VarIsInitializedOp(resource=hoisted):
            value = tf.raw_ops.ReadVariableOp(resource=hoisted, dtype=dtype)

    def make() -> Any:
        handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape)
        if value is not None:
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        return handle

    return make
