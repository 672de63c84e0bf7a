"""Runs the function of a `map` or a `filter` for each dataset, for far less than a trace costs.

The function runs once, in the graph of its last trace. As long as it asks for the ops and calls
that it asked for then, it gets the tensors that they gave. If it does so to the end, the trace
holds. Otherwise the ops that it asked for are copied into a new one.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.runtime.sequences.chains import Link
from fedcore.tensorflow.data import parsing
from fedcore.tensorflow.data.forms import ElementForm
from fedcore.tensorflow.graph import inlining
from fedcore.tensorflow.internals import retracing as hooks
from fedcore.tensorflow.internals.graphs import global_seed
from fedcore.tensorflow.internals.keras_masks import has_keras_mask
from fedcore.tensorflow.typing import Dataset, Operation, Tensor

# A graph keeps whatever each way through it closed over, so it takes only a few.
_MAX_WAYS = 3
_MAX_ARRAY_BYTES = 1 << 16
_PLAIN = frozenset({type(None), type(...), bool, int, str, bytes, range, tf.DType})
_TEXTUAL = frozenset({float, complex, tf.TensorShape})
_autograph = tf.__internal__.autograph
_plain = tf.autograph.experimental.do_not_convert


class _Identical:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, item: object) -> None:
        self._item = item

    def __hash__(self) -> int:
        return id(self._item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identical) and self._item is other._item


def key_of(value: object, takes_tensors: bool = True) -> Hashable | None:
    """Equal for plain data and tensors that TensorFlow cannot tell apart; None for all else."""
    try:
        return _key(value, takes_tensors)
    except (LookupError, RecursionError):
        return None


def _key(value: Any, takes_tensors: bool) -> Hashable:
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind in _TEXTUAL:
        # Since 0.0 equals -0.0.
        return kind, repr(value)
    if kind is slice:
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list | dict):
        items = value.items() if isinstance(value, dict) else value
        return kind, *[_key(item, takes_tensors) for item in items]
    if isinstance(value, type) and issubclass(value, np.generic):
        return _Identical(value)
    if isinstance(value, np.ndarray | np.generic):
        if not value.dtype.hasobject and value.nbytes <= _MAX_ARRAY_BYTES:
            return kind, value.dtype, value.shape, value.tobytes()
    # A variable is the same object after it has changed.
    elif takes_tensors and (isinstance(value, tf.Tensor) or tf.is_tensor(value)):
        return _Identical(value)
    raise LookupError


@dataclasses.dataclass(eq=False)
class _Event:
    """An op or a call, and what has followed it."""

    result: Any = None
    ops: Sequence[Operation] = ()
    # The tensors that it gave, as they were then.
    tensors: Sequence[tuple[Tensor, Any]] = ()
    seeding: Any = None
    following: dict[Hashable, _Event] = dataclasses.field(default_factory=dict)
    # The steps of the functions that ended here, by what they returned.
    links: dict[Hashable, Link] = dataclasses.field(default_factory=dict)


class _Run:
    """One call of a function in a graph."""

    def __init__(self, graph: Any, start: _Event) -> None:
        self._graph, self._events = graph, [start]
        self.ops: list[Operation] = []
        self._is_inside_call = False
        self._has_failed_call = False
        # Such as one with branches or loops of its own, which are traced anew each time.
        self.never_matches = False

    @property
    def last(self) -> _Event:
        return self._events[-1]

    def of(self, function: Callable[..., Any], arguments: Sequence[Tensor], status: Any) -> Any:
        with hooks.watching(self._graph, self):
            return hooks.call_converted(function, arguments, status)

    def op(self, essence: Hashable, make: Callable[[], Operation]) -> Operation:
        if self._is_inside_call:
            self.ops.append(made := make())
            return made
        if (event := self.last.following.get(essence)) is None:
            made = make()
            self.never_matches |= made.type in (*inlining.LOOPS, *inlining.BRANCHES)
            event = self.last.following[essence] = _Event(made, [made], _as_they_are(made.outputs))
        return self._after(event)

    def call(self, function: Any, arguments: object, make: Callable[[], Any]) -> Any:
        if self._is_inside_call or (key := key_of(arguments)) is None:
            return make()
        if (event := self.last.following.get((function, key))) is None:
            done, self._is_inside_call = len(self.ops), True
            try:
                result = make()
            except BaseException:
                self._has_failed_call = True
                raise
            finally:
                self._is_inside_call = False
            given = _as_they_are(tf.nest.flatten(result, expand_composites=True))
            event = _Event(result, self.ops[done:], given, hooks.seeding_of(self._graph))
            self.last.following[function, key] = event
            del self.ops[done:]
        hooks.set_seeding(self._graph, event.seeding)
        result = self._after(event)
        return copy.copy(result) if isinstance(result, list | dict) else result

    def depart(self) -> None:
        if not self._is_inside_call:
            # Nothing has followed this event, so all later ops are new.
            self._after(_Event())
            self.never_matches = True

    def _after(self, event: _Event) -> Any:
        self._events.append(event)
        self.ops += event.ops
        return event.result

    @property
    def is_clean(self) -> bool:
        """Whether it left every tensor as it was made, as a later run must find them."""
        pairs = (pair for event in self._events for pair in event.tensors)
        return not self._has_failed_call and all(
            tensor.shape == shape and not has_keras_mask(tensor) for tensor, shape in pairs
        )


def _as_they_are(items: Sequence[Any]) -> list[tuple[Tensor, Any]]:
    return [(hooks.watched(item), item.shape) for item in items if tf.is_symbolic_tensor(item)]


def _copied(nest: Any) -> Any:
    """With new containers. For the usual ones, `tf.nest` would take as long as a small function."""
    if isinstance(nest, tf.Tensor):
        return nest
    if type(nest) is tuple:
        return tuple(map(_copied, nest))
    if type(nest) in (dict, collections.OrderedDict):
        return type(nest)(zip(nest, map(_copied, nest.values()), strict=True))
    return tf.nest.map_structure(lambda leaf: leaf, nest)


class _Trace:
    """The graph of a function, with each way that its runs have taken."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self._tensors = tf.nest.flatten(arguments)
        # A copy, since the function may change the containers that it is given.
        self._arguments = _copied(arguments)
        self._start = _Event(tensors=_as_they_are(self._tensors))
        self._seeding = hooks.seeding_of(self._graph)
        self.lock = threading.Lock()
        self.ways = 0
        # It owns the graph.
        self.dataset: Dataset | None = None

    def run(self, function: Any, status: object) -> tuple[_Run, Any]:
        run = _Run(self._graph, self._start)
        hooks.set_seeding(self._graph, self._seeding)
        with self._graph.as_default():
            return run, run.of(function, _copied(self._arguments), status)

    def copier(self, run: _Run, result: Any) -> Callable[..., Any]:
        """A function that does what the run did."""

        def copy_ops(*arguments: Tensor) -> Any:
            copies = dict(zip(map(id, self._tensors), tf.nest.flatten(arguments), strict=True))
            outside = {id(inner): outer for outer, inner in self._graph.captures}

            def moved(item: object) -> object:
                return copies.get(id(item), outside.get(id(item), item))

            for op in run.ops:
                inputs = [tf.convert_to_tensor(moved(tensor)) for tensor in op.inputs]
                waits = [copies[id(other)] for other in op.control_inputs if id(other) in copies]
                made = copies[id(op)] = hooks.copy_op(op, inputs, waits)
                copies.update(zip(map(id, op.outputs), made.outputs, strict=True))
            for original, copied in zip(self._tensors, tf.nest.flatten(arguments), strict=True):
                copied.set_shape(original.shape)
            # Python that the copied ops call lives as long as their first graph.
            tf.compat.v1.get_default_graph().fedcore_original = self.dataset
            return tf.nest.map_structure(moved, result, expand_composites=True)

        return _plain(copy_ops)

    def keep(self, run: _Run, result: Any, link: Link) -> bool:
        """Whether it is worth running in again."""
        self.ways += 1
        if (key := key_of(result)) is None or not link.step.function.is_movable:  # type: ignore[attr-defined]
            return False
        run.last.links[key] = link
        return not run.never_matches and run.is_clean and self.ways <= _MAX_WAYS


def link_for(form: ElementForm, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What `method(dataset, function, ...)` makes of a dataset of this form: a `Link`."""
    options = dict(kwargs)
    function, *others = args or [
        options.pop("map_func" if "map_func" in options else "predicate", None)
    ]

    def traced(function: Any) -> Any:
        return method(form.stand_in, function, *others, **options)

    # This only chooses the graph to try, and nothing rests on it.
    inner = inspect.unwrap(getattr(function, "func", function))
    hint: Any = getattr(inner, "__code__", type(inner))
    settings = key_of((global_seed(), others, options), takes_tensors=False)
    key, status = (method, hint, settings), _autograph.control_status_ctx()
    if (
        settings is None
        or not form.is_dense
        or not callable(function)
        or not hooks.watched_ops.holds()
    ):
        return parsing.link_of(traced(function))
    trace: Any = form.calls.get(key)
    if trace is not None and trace.lock.acquire(blocking=False):
        is_kept = False
        try:
            run, result = trace.run(function, status)
            link = run.last.links.get(key_of(result)) if run.is_clean else None
            is_kept = link is not None
            if link is None:
                link = parsing.link_of(traced(trace.copier(run, result)))
                is_kept = link is not None and trace.keep(run, result, link)
            return link
        finally:
            if not is_kept:
                form.calls.pop(key, None)
            else:
                trace.lock.release()
    first: list[Any] = []

    def watched(*arguments: Tensor) -> Any:
        if tf.executing_eagerly():
            return function(*arguments)
        trace = _Trace(arguments)
        first[:] = trace, *trace.run(function, status)
        return first[-1]

    dataset = traced(_plain(watched))
    if (link := parsing.link_of(dataset)) is not None and first:
        trace, run, result = first
        trace.dataset = dataset
        if trace.keep(run, result, link):
            form.remember(key, trace)
    return link
