"""The traced function of a `map` or a `filter`. Equal functions are one object, compiled once."""

from __future__ import annotations

import functools
import hashlib
import itertools
import threading
import uuid
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore.runtime import optimisations
from fedcore.runtime.sequences import tensors
from fedcore.runtime.sequences.tensors import CannotPackError, Tensors, check_size
from fedcore.runtime.values import layouts
from fedcore.tensorflow import specs
from fedcore.tensorflow.executable import Executable
from fedcore.tensorflow.graph import effects, graphs
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.local import LocalFunction
from fedcore.tensorflow.many_clients.across_clients import ClientFunction, ClientLoop, Feeding
from fedcore.tensorflow.many_clients.stacked import NeedsLoopError
from fedcore.tensorflow.many_clients.vectorising import Vectorised
from fedcore.tensorflow.semantics import element_keys
from fedcore.tensorflow.stopping import Progress
from fedcore.tensorflow.typing import Concrete, Node, Tensor
from fedcore.types import TensorType

# Ops with state that may run anywhere, as long as they run once for each element.
_HARMLESS = frozenset({*effects.CHECKS, "LookupTableFindV2", "LookupTableSizeV2", "ReadVariableOp"})
_BYTES_AT_ONCE = 8 << 20
# Results of unknown size are taken for a few elements first, and then for so many times more.
_GROWTH = 8

_known: weakref.WeakValueDictionary[Hashable, ElementFunction] = weakref.WeakValueDictionary()
_compiling = threading.RLock()
_thread = threading.local()


class ElementFunction:
    """A function from an element's tensors to another's.

    One that draws from seeded ops or generators becomes a `graph` that takes a key in their place.
    """

    def __init__(self, graph: Graph, concrete: Concrete | None = None) -> None:
        self.concrete, self._name = concrete, uuid.uuid4()
        self._captures = graph.captures
        self._compiled: dict[frozenset[str], _Compiled] = {}
        self.generators = [] if concrete is None else element_keys.generators_of(graph, concrete)
        # A generator's ops act on a new variable for each element.
        local = element_keys.GENERATOR_OPS if self.generators else frozenset()
        stateful = [node for node in graph.nodes() if not _is_pure(node)]
        self.is_movable = all(
            node.op in _HARMLESS or node.op in local or effects.takes_seed_attrs(node.op)
            for node in stateful
        )
        keyed = element_keys.keyed(graph, self.generators) if self.is_movable else graph
        self.is_movable &= keyed is not None
        self.graph = keyed or graph
        self.key_rows = 0 if self.graph is graph else 1 + len(self.generators)
        # A check gives the same verdict each time.
        self.is_pure = all(node.op in effects.CHECKS for node in stateful)

    @classmethod
    def of(cls, concrete: Concrete) -> ElementFunction:
        has_callees = any(any(graphs.function_attrs(n)) for n in concrete.function_def.node_def)
        graph = graphs.from_concrete(concrete, has_callees)
        key = (_digest(graph), graph.inputs, *map(id, graph.captures))
        return _known.get(key) or _known.setdefault(key, cls(graph, concrete))

    def __reduce__(self) -> tuple[object, ...]:
        function = LocalFunction.from_graph("map", self.graph, ())
        return _arrive, (self._name, function, self.key_rows)

    @functools.cached_property
    def results(self) -> list[TensorType]:
        return [TensorType(spec.dtype, spec.shape) for spec in self.graph.outputs]

    def stage(self, op: str, variant: Tensor, is_keyed: bool, **attrs: object) -> Tensor:
        """A dataset op with this function: as it was traced, or as the `graph`."""
        if self.concrete is not None and not (is_keyed and self.key_rows):
            function, captures = self.concrete, self._captures
        else:
            name = self._registered.graph.main.signature.name
            function, captures = tf.compat.v1.NameAttrList(name=name), self.graph.captures
        attrs["predicate" if op == "FilterDataset" else "f"] = function
        return getattr(tf.raw_ops, op)(input_dataset=variant, other_arguments=[*captures], **attrs)

    @functools.cached_property
    def _registered(self) -> Executable:
        return Executable(self.graph)

    def apply(self, elements: Sequence[Tensors]) -> list[Tensors]:
        """Each of its results for all the elements. Raises `CannotPackError`."""
        fixed = (kind for kind in self.results if layouts.is_fixed(kind))
        check_size(len(elements[0]) * sum(map(layouts.fixed_size, fixed)))
        with _compiling:
            if (key := optimisations.disabled()) not in self._compiled:
                self._compiled[key] = _Compiled(self.graph, self.results)
        try:
            pieces = list(self._compiled[key].pieces(elements))
        except tf.errors.OpError:
            # The computation may never reach that element; if it does, it will say so.
            raise CannotPackError("a map or a filter fails for one of its elements") from None
        return list(map(tensors.joined, zip(*pieces, strict=True)))


class _Compiled:
    def __init__(self, graph: Graph, results: Sequence[TensorType]) -> None:
        kinds = tuple(TensorType(spec.dtype, spec.shape) for spec in graph.inputs)
        self._function = ClientFunction(graph, 0, kinds, tuple(results))
        self._vectorised: Vectorised | None = None
        try:
            Vectorised.check_types([*kinds, *results])
            self._vectorised = Vectorised(self._function)
        except NeedsLoopError:
            self._loop = ClientLoop(self._function, [Feeding.TENSORS] * len(kinds), False)

    def pieces(self, elements: Sequence[Tensors]) -> Iterator[list[Tensors]]:
        """The results for some elements at a time, so that neither they nor those are too many."""
        count, kinds = len(elements[0]), self._function.outputs
        if not count:
            yield _as_tensors([[] for _ in kinds], kinds)
            return
        each = sum(item.nbytes for item in elements) // count
        each += self._vectorised.bytes_per_client if self._vectorised else 0
        are_known = all(layouts.is_fixed(kind) and kind.dtype.kind in "biufc" for kind in kinds)
        done, made, most = 0, 0, count if are_known else 1
        while done < count:
            size = max(
                min(most, count - done, _BYTES_AT_ONCE // max(each + made // max(done, 1), 1)), 1
            )
            chosen = np.arange(done, done + size)
            results = _as_tensors(self._run([item.at(chosen) for item in elements]), kinds)
            made += sum(item.nbytes + tensors.text_bytes(item.tables[0]) for item in results)
            check_size(made)
            yield results
            done, most = done + size, most * _GROWTH

    def _run(self, elements: Sequence[Tensors]) -> list[Any]:
        pairs = zip(elements, self._function.inputs, strict=True)
        parts = [specs.lent(part) for item, kind in pairs for part in item.parts(kind)]
        if self._vectorised is not None:
            return self._vectorised(len(elements[0]), parts)
        progress = vars(_thread).pop("progress", None) or Progress()
        _, results = self._loop(len(elements[0]), parts, progress)
        _thread.progress = progress
        return results


def _as_tensors(results: Sequence[Any], kinds: Sequence[TensorType]) -> list[Tensors]:
    pairs = zip(results, kinds, strict=True)
    return [Tensors.from_parts(iter(layouts.pack(items, kind)), kind) for items, kind in pairs]


def _is_pure(node: Node) -> bool:
    # The functions of a call, a loop or a branch speak for themselves.
    is_control_flow = any(graphs.function_attrs(node)) and "Dataset" not in node.op
    return is_control_flow or effects.is_pure_op(node.op)


def _digest(graph: Graph) -> bytes:
    """Tells graphs apart, whatever their functions are called."""
    numbers = dict(zip(graph.definitions, map(str, itertools.count()), strict=False))
    digest = hashlib.sha256()
    for name, definition in graph.definitions.items():
        copy = graphs.copy_of(definition, numbers[name])
        for attr in (attr for node in copy.node_def for attr in graphs.function_attrs(node)):
            attr.name = numbers.get(attr.name, attr.name)
        digest.update(copy.SerializeToString(deterministic=True))
    return digest.digest()


def _arrive(name: uuid.UUID, function: LocalFunction, key_rows: int) -> ElementFunction:
    if (found := _known.get(name)) is None:
        found = _known[name] = ElementFunction(function.graph)
        found.is_movable, found.key_rows = True, key_rows
    return found
