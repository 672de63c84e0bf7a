"""Every use of TensorFlow's and Keras's private API. `test_private.py` watches each one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorflow.core.framework import dataset_options_pb2, function_pb2
from tensorflow.python.eager import cancellation, context, execute
from tensorflow.python.framework import constant_op, function_def_to_graph, op_def_registry, ops
from tensorflow.python.ops import handle_data_util, script_ops

FunctionDef: Any = function_pb2.FunctionDef
Cancellation: Any = cancellation.CancellationManager

# The shared_name that makes a VarHandleOp give a new variable each time it runs.
ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


def register_function(definition: Any) -> None:
    context.context().add_function_def(definition)


def unregister_function(name: str) -> None:
    context.context().remove_function(name)


def default_config() -> Any:
    """The ConfigProto that reflects the user's `tf.config` settings."""
    return context.context().config


def run_op(
    name: str, outputs: int, inputs: Sequence[Any], attrs: tuple[Any, ...], cancel: Any = None
) -> list[Any]:
    """Runs an op or a registered function at once, for a tenth of the public route's overhead."""
    if cancel is None:
        return execute.quick_execute(name, outputs, inputs, attrs, context.context()) or []
    return (
        execute.execute_with_cancellation(name, outputs, inputs, attrs, context.context(), cancel)
        or []
    )


@contextlib.contextmanager
def watching_traced_ops(watch: Callable[[str, Sequence[Any]], None]) -> Iterator[None]:
    """Gives `watch` the type and inputs of each op that this thread adds to a graph."""

    def callback(op: str, inputs: Any, *_: Any, graph: Any = None, **__: Any) -> None:
        if graph is not None:
            watch(op, inputs)

    state = context.context()
    if state.op_callbacks:
        # Callbacks hand each op's outputs on to the next, so a second would disturb the first.
        yield
        return
    state.add_op_callback(callback)
    try:
        yield
    finally:
        state.remove_op_callback(callback)


def is_stateless_op(name: str) -> bool:
    definition = op_def_registry.get(name)
    return definition is not None and not definition.is_stateful


def eager_tensor(value: Any, dtype: Any) -> Any:
    return constant_op.convert_to_eager_tensor(value, context.context(), dtype)


def array_view(tensor: Any) -> Any:
    """The tensor's memory as an array, uncopied. It must not be written to."""
    return tensor._numpy()


def next_tensor_id() -> int:
    return ops.uid()


def tensor_id(tensor: Any) -> int:
    """Eager tensors are numbered as they are made, by the counter behind `next_tensor_id`."""
    return tensor._id


def call_with_captures(concrete: Any, arguments: Sequence[Any], captures: Sequence[Any]) -> Any:
    return concrete._call_flat(list(arguments), list(captures))


def variable_spec(handle: Any) -> tuple[int, Any] | None:
    """The dtype and shape, as in protocol buffers, behind a graph's resource; None for a table."""
    held = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return (held[0].dtype, held[0].shape) if len(held) == 1 else None


def to_graph_def(definition: Any, shapes: Sequence[Any]) -> tuple[Any, dict[str, str]]:
    """A function's body as a GraphDef, and each of its tensors' names there."""
    return function_def_to_graph.function_def_to_graph_def(definition, list(shapes))


def python_function(token: str) -> Any:
    """The callable behind the `token` attribute of a PyFunc op."""
    return script_ops._py_funcs.get(token)


def register_python_function(function: Any) -> str:
    """A token for `function`, valid for as long as the caller keeps the function alive."""
    return script_ops._py_funcs.insert(function)


def dataset_class(dataset: Any) -> str:
    """The name of a built-in dataset's class, such as `BatchDataset`; empty for users' classes."""
    kind = type(dataset)
    return kind.__name__.lstrip("_") if kind.__module__.startswith("tensorflow.") else ""


def dataset_inputs(dataset: Any) -> list[Any]:
    return dataset._inputs()


def dataset_functions(dataset: Any) -> list[Any]:
    """The concrete functions that one step of a pipeline calls."""
    return [wrapper.function for wrapper in dataset._functions()]


def sliced_tensors(dataset: Any) -> list[Any]:
    """The tensors behind `Dataset.from_tensor_slices`."""
    return dataset._tensors


def batching(dataset: Any) -> tuple[int, bool]:
    """The `batch_size` and `drop_remainder` of `Dataset.batch`."""
    return int(array_view(dataset._batch_size)), bool(array_view(dataset._drop_remainder))


def untuned_options() -> bytes:
    """Serialised `tf.data.Options` that turn off autotuning and the default rewrites."""
    options = dataset_options_pb2.Options()
    options.autotune_options.enabled = False
    options.optimization_options.apply_default_optimizations = False
    return options.SerializeToString()


def has_custom_gradient(node: Any) -> bool:
    """Whether a NodeDef's gradient is overridden, as by `tf.custom_gradient`."""
    return "_gradient_op_type" in node.attr


def keras_names_issued(stem: str) -> int:
    """How many objects Keras has named `stem`, `stem_1`, ... in this thread."""
    from keras.src.backend.common import global_state  # Keras is slow to import.

    return (global_state.get_global_attribute("object_name_uids") or {}).get(stem, 0)


def has_keras_mask(tensor: Any) -> bool:
    return getattr(tensor, "_keras_mask", None) is not None


def weight_decay_exclusions(optimizer: Any) -> tuple[str | None, bool]:
    """The pattern of names that a Keras optimizer exempts, and whether it lists variables too."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return pattern and pattern.pattern, bool(getattr(optimizer, "_exclude_from_weight_decay", None))
