"""Registers, runs and cancels functions that exist only as protocol buffers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import pathlib
import uuid
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedcore.tensorflow.internals import graphs
from fedcore.tensorflow.internals.assumptions import PrivateModule, assumption
from fedcore.tensorflow.typing import Definition, Tensor

_cancellation = PrivateModule("tensorflow.python.eager.cancellation")
_context = PrivateModule("tensorflow.python.eager.context")
_execute = PrivateModule("tensorflow.python.eager.execute")

_scripts = PrivateModule("tensorflow.python.ops.script_ops")

# The shared_name that makes a VarHandleOp give a new variable each time it runs.
ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


def register_function(definition: Definition) -> None:
    registered_functions.require()
    anonymous_variables.require()
    _context.context().add_function_def(definition)


def unregister_function(name: str) -> None:
    _context.context().remove_function(name)


def default_config() -> Any:
    """The ConfigProto that reflects the user's `tf.config` settings."""
    registered_functions.require()
    return _context.context().config


def run_op(
    name: str,
    outputs: int,
    inputs: Sequence[Tensor],
    attrs: tuple[object, ...],
    cancel: Cancellation | None = None,
) -> list[Tensor]:
    """Runs an op or a registered function at once, for a tenth of the public route's overhead."""
    registered_functions.require()
    given = (name, outputs, inputs, attrs, _context.context())
    if cancel is None or cancel.manager is None:
        return _execute.quick_execute(*given) or []
    return _execute.execute_with_cancellation(*given, cancel.manager) or []


@assumption("how TensorFlow registers and runs a function")
def registered_functions() -> bool:
    definition = graphs.FunctionDef(ret={"y": "negate:y:0"})
    definition.signature.input_arg.add(name="x", type=tf.float32.as_datatype_enum)
    definition.signature.output_arg.add(name="y", type=tf.float32.as_datatype_enum)
    node = definition.node_def.add(name="negate", op="Neg", input=["x"])
    node.attr["T"].type = tf.float32.as_datatype_enum
    return float(_run_once(definition, [tf.constant(2.0)])[0]) == -2


def _run_once(definition: Definition, inputs: Sequence[Tensor]) -> list[Tensor]:
    name = definition.signature.name = f"fedcore_probe_{uuid.uuid4().hex}"
    config = default_config()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    attrs = ("executor_type", "", "config_proto", config.SerializeToString())
    _context.context().add_function_def(definition)
    try:
        with tf.device("CPU"):
            return run_op(name, len(definition.signature.output_arg), inputs, attrs)
    finally:
        unregister_function(name)


@assumption("the name that makes TensorFlow create a new variable in each call")
def anonymous_variables() -> bool:
    first, second = (
        tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name=ANONYMOUS) for _ in range(2)
    )
    tf.raw_ops.AssignVariableOp(resource=first, value=1)
    return not tf.raw_ops.VarIsInitializedOp(resource=second)


def forget_call_op(op: str, inputs: int, outputs: int) -> None:
    """Frees what was compiled for eager runs of a call op with so many inputs and outputs."""
    host = "/job:localhost/replica:0/task:0/device:CPU:0"
    name = f"__wrapped__{op}_Tin_{inputs}_Tout_{outputs}_device_{host}"
    # Only memory is at stake, and a finalizer is no place to wait for a probe.
    with contextlib.suppress(ImportError, AttributeError):
        if _context.context().has_function(name):
            unregister_function(name)


class Cancellation:
    """Interrupts the ops that `run_op` was given it for. Failing that, they run to their end."""

    def __init__(self) -> None:
        self.manager = _cancellation.CancellationManager() if cancellable_ops.holds() else None

    def start_cancel(self) -> None:
        if self.manager is not None:
            self.manager.start_cancel()


@assumption("how TensorFlow cancels an op")
def cancellable_ops() -> bool:
    cancel = Cancellation()
    (result,) = run_op("Neg", 1, [tf.constant(2.0)], ("T", tf.float32.as_datatype_enum), cancel)
    cancel.start_cancel()
    return float(result) == -2 and cancel.manager.is_cancelled  # type: ignore[union-attr]


def limit_kernel_threads(most: int) -> None:
    """Sets how many threads a kernel that this thread runs may spread over, where that can be."""
    if kernel_thread_limit.holds():
        _framework()["_ZN10tensorflow26SetPerThreadMaxParallelismEi"](most)


@assumption("how TensorFlow limits a kernel's threads")
def kernel_thread_limit() -> bool:
    limit_kernel_threads(3)
    return _framework()["_ZN10tensorflow26GetPerThreadMaxParallelismEv"]() == 3


@functools.cache
def _framework() -> Any:
    # Windows has no such library, and its kernels stay unlimited.
    path = next(pathlib.Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework*"))
    return ctypes.CDLL(str(path))


def python_function(token: str) -> Any:
    """The callable behind the `token` attribute of a PyFunc op."""
    python_tokens.require()
    return _scripts._py_funcs.get(token)


def register_python_function(function: object) -> str:
    """A token for `function`, valid for as long as the caller keeps the function alive."""
    python_tokens.require()
    return _scripts._py_funcs.insert(function)


@assumption("how TensorFlow keeps the functions of tf.py_function")
def python_tokens() -> bool:
    def negate(value: Any) -> Any:
        return -value

    token = register_python_function(negate)
    (result,) = tf.raw_ops.PyFunc(input=[tf.constant(2)], token=token, Tout=[tf.int32])
    return python_function(token) is negate and int(result) == -2
