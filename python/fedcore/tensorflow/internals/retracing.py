"""Lets Python run again in a graph that has been traced, and sees each op or call before it is."""

import contextlib
import contextvars
import functools
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf

from fedcore.tensorflow.internals import graphs, patches
from fedcore.tensorflow.internals.assumptions import PrivateModule, assumption
from fedcore.tensorflow.typing import Operation, Tensor

_autograph = PrivateModule("tensorflow.python.autograph.impl.api")
_handles = PrivateModule("tensorflow.python.ops.handle_data_util")
_record = PrivateModule("tensorflow.python.eager.record")
_seeds = PrivateModule("tensorflow.python.framework.random_seed")

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_OPERATORS = ("getitem", "neg", "invert", "lt", "le", "gt", "ge")


class Watcher(Protocol):
    """`op` and `call` give what `make()` would."""

    def op(self, essence: Hashable, make: Callable[[], Operation]) -> Operation:
        """An op, which `essence` tells from all others."""

    def call(self, function: Any, arguments: object, make: Callable[[], Any]) -> Any:
        """A call of an operator or, in code that AutoGraph has converted, of an op function."""

    def depart(self) -> None:
        """From here on, no op of an earlier run will do."""


_watched: contextvars.ContextVar[tuple[Any, Watcher] | None] = contextvars.ContextVar(
    "fedcore_watched", default=None
)


@contextlib.contextmanager
def watching(graph: Any, watcher: Watcher) -> Iterator[None]:
    """Tensors from outside the graph are taken in unseen."""
    _watch_converted_calls()
    create, capture = graph._create_op_internal, graph.capture
    is_capturing = False

    def create_op(
        kind: str, inputs: Any, dtypes: Any = None, input_types: Any = None, name: Any = None,
        attrs: Any = None, *more: Any, **options: Any,
    ) -> Any:  # fmt: skip
        given = (dtypes, input_types, name, attrs, *more)
        if is_capturing:
            return create(kind, inputs, *given, **options)
        inputs = list(map(capture_tensor, inputs))
        values = (attrs or {}).items()
        settings = tuple(
            (key, value.SerializeToString(deterministic=True)) for key, value in values
        )
        essence = kind, tuple(map(id, inputs)), settings, _scopes(graph)
        return watcher.op(essence, functools.partial(create, kind, inputs, *given, **options))

    def capture_tensor(*args: Any, **options: Any) -> Any:
        nonlocal is_capturing
        was_capturing, is_capturing = is_capturing, True
        try:
            return capture(*args, **options)
        finally:
            is_capturing = was_capturing

    def list_ops() -> Any:
        # That is how `tf.vectorized_map` learns which ops its function adds.
        watcher.depart()
        return type(graph).get_operations(graph)

    token = _watched.set((graph, watcher))
    graph._create_op_internal, graph.capture = create_op, capture_tensor
    graph.get_operations = list_ops
    try:
        yield
    finally:
        del graph._create_op_internal, graph.capture, graph.get_operations
        _watched.reset(token)


def _scopes(graph: Any) -> Hashable:
    """What the `with` blocks around it add to an op."""
    waits = (id(op) for scope in graph._control_dependencies_stack for op in scope.control_inputs)
    devices = (spec.display_name for spec in graph._device_function_stack.peek_objs())
    return *waits, *devices


@functools.cache
def _watch_converted_calls() -> None:
    patches.wrap_once(_autograph._TRANSPILER.get_extra_locals()["ag__"], "converted_call", _watch)


def _watch(converted_call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(converted_call)
    def call(function: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> Any:
        graph, watcher = _watched.get() or (None, None)
        if watcher is None or not _is_op_function(function) or not _is_plain(graph):
            return converted_call(function, args, kwargs, *more, **options)
        make = functools.partial(converted_call, function, args, kwargs, *more, **options)
        return watcher.call(function, (args, kwargs, _scopes(graph), seeding_of(graph)), make)

    return call


def call_converted(function: Any, arguments: Sequence[object], status: Any) -> Any:
    """As tf.data calls it. AutoGraph takes long to decide on code, so it decides only once."""
    is_plain = type(function) is types.FunctionType and not vars(function)
    may_be_known = is_plain and status.status.name != "DISABLED" and _conversions.holds()
    if not (converted := may_be_known and _known_conversion(function)):
        return tf.__internal__.autograph.tf_convert(function, status)(*arguments)
    try:
        with status:
            return converted(*arguments)
    except Exception as error:
        _autograph._attach_error_metadata(error, converted)
        notes = getattr(error, "ag_error_metadata", None)
        raise (notes.to_exception(error) if notes else error)  # noqa: B904


def _known_conversion(function: Any) -> Any:
    options = _autograph.converter.ConversionOptions(True, False, optional_features=None)
    is_known = _autograph._TRANSPILER._cache.has(function, options)
    program = _autograph.converter.ProgramContext(options)
    return _autograph._convert_actual(function, program) if is_known else None


@assumption("how AutoGraph keeps what it has converted")
def _conversions() -> bool:
    def add(x: int) -> int:
        return x + 1

    autograph, error = tf.__internal__.autograph, ValueError()
    autograph.tf_convert(add, autograph.control_status_ctx())(1)
    _autograph._attach_error_metadata(error, _known_conversion(add))
    is_right = _known_conversion(add)(2) == 3 and _known_conversion(_is_plain) is None
    return is_right and hasattr(error, "ag_error_metadata")


def watched(tensor: Tensor) -> Any:
    """The same tensor of a graph, whose indexing and operators are now calls that are watched."""
    with contextlib.suppress(TypeError):
        tensor.__class__ = _watched_class()
    return tensor


@functools.cache
def _watched_class() -> type:
    base = tf.__internal__.SymbolicTensor

    def operator(name: str) -> Callable[..., Any]:
        def call(*operands: Tensor) -> Any:
            # NumPy's behaviour, once enabled, replaces the methods.
            method, (graph, watcher) = getattr(base, name), _watched.get() or (None, None)
            if name.startswith("__r") and type(operands[1]) is base:
                # Python asks a subclass first, even on the right.
                return NotImplemented
            if watcher is None or not _is_plain(graph):
                return method(*operands)
            make = functools.partial(method, *operands)
            return watcher.call(method, (operands, _scopes(graph), seeding_of(graph)), make)

        return call

    def set_shape(tensor: Tensor, shape: Any) -> None:
        before, (_, watcher) = tensor.shape, _watched.get() or (None, None)
        base.set_shape(tensor, shape)
        if watcher is not None and tensor.shape != before:
            watcher.depart()

    both = (f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r"))
    methods = {name: operator(name) for name in (*both, *(f"__{name}__" for name in _OPERATORS))}
    return type(base.__name__, (base,), {"__slots__": (), "set_shape": set_shape, **methods})


def _is_op_function(function: Any) -> bool:
    """Such as `tf.reshape` or a table's `lookup`, whose ops follow from their arguments."""
    if isinstance(function, types.MethodType):
        is_of_table = function.__module__ == tf.lookup.StaticHashTable.__module__
        return is_of_table and function.__name__ == "lookup"
    is_dispatched = isinstance(function, types.FunctionType) and hasattr(
        function, "_tf_fallback_dispatchers"
    )
    return is_dispatched and function.__module__.startswith("tensorflow.python.ops.")


def _is_plain(graph: Any) -> bool:
    """A tape must see each op, and a branch has a graph of its own."""
    return tf.compat.v1.get_default_graph() is graph and not _record.could_possibly_record()


def seeding_of(graph: Any) -> tuple[Any, int]:
    """What the seeds of a graph's next random op follow from."""
    return graph.seed, graphs.seeds_numbered(graph)


def set_seeding(graph: Any, seeding: tuple[Any, int]) -> None:
    graph.seed, _seeds._graph_to_seed_dict[graph] = seeding


def copy_op(op: Operation, inputs: list[Tensor], waits: list[Operation]) -> Operation:
    """The same op in the graph being traced, on other inputs."""
    graph, definition = tf.compat.v1.get_default_graph(), op.node_def
    for attr in definition.attr.values():
        for name in filter(None, (attr.func.name, *(item.name for item in attr.list.func))):
            graph._add_function_recursive(op.graph._get_function(name))
    with graph.control_dependencies(waits), graph.device(op.device or None):
        dtypes = [tensor.dtype for tensor in op.outputs]
        made = graph.create_op(op.type, inputs, dtypes, attrs=dict(definition.attr))
    for original, copy in zip(op.outputs, made.outputs, strict=True):
        copy.set_shape(original.shape)
        _handles.copy_handle_data(original, copy)
    return made


class _Probe:
    def __init__(self) -> None:
        self.seen: list[Hashable] = []

    def op(self, essence: Hashable, make: Callable[[], Operation]) -> Operation:
        self.seen.append(essence)
        return make()

    def call(self, function: Any, arguments: object, make: Callable[[], Any]) -> Any:
        return make()

    def depart(self) -> None:
        pass


@assumption("how TensorFlow adds an op to a graph")
def watched_ops() -> bool:
    probe, outside = _Probe(), tf.constant(2)
    graph = tf.function(lambda: outside, autograph=False).get_concrete_function().graph
    with graph.as_default(), watching(graph, probe):
        first = tf.raw_ops.Neg(x=outside)
        tf.raw_ops.Neg(x=outside)
        tf.raw_ops.Neg(x=first)
        with tf.control_dependencies([first]):
            tf.raw_ops.Neg(x=outside)
        set_seeding(graph, (3, 5))
        is_seeded = tf.compat.v1.random.get_seed(None) == (3, 5) and _is_plain(graph)
    copy = tf.function(lambda x: copy_op(first.op, [x], []).outputs[0], autograph=False)
    seen = probe.seen
    return is_seeded and seen[0] == seen[1] and len(set(seen)) == 3 and int(copy(outside)) == -2
