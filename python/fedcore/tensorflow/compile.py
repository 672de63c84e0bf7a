"""Every pass over a traced function, in order.

A user's Python is traced once, since a second trace would repeat its effects and could see a
closure's later values. All else works on the traced FunctionDefs. Each function below is one stage:
`with_meaning` comes first and `for_running` last, and those between are for the clients' loops.
"""

import contextlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

from fedcore.runtime import optimisations
from fedcore.runtime.sequences.column import Reading
from fedcore.runtime.values import layouts
from fedcore.tensorflow.graph import editing, graphs, inlining, packing
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.internals.running import default_config
from fedcore.tensorflow.optimise import (
    dataset_fusion,
    endless,
    hoisting,
    invariants,
    overwritten,
    sequential,
    sparse_rows,
    untuned_datasets,
)
from fedcore.tensorflow.optimise.dataset_fusion import NeedsRealDatasetError
from fedcore.tensorflow.optimise.inline_calls import InlineCall
from fedcore.tensorflow.semantics import (
    dataset_draws,
    fresh_state,
    ordering,
    own_resources,
    streams,
    tables,
)
from fedcore.tensorflow.typing import Concrete
from fedcore.types import SequenceType

OPTIONAL = {
    "trailing_maps": "the maps that all clients' datasets end in run inside the computation",
    "packing": "datasets are read as arrays: an iterator costs more than a small client's work",
    "hoisting": "a function's own first steps on a dataset are taken on those arrays too",
    "vectorising": "small functions run for a whole chunk of clients at once",
    "lockstep": "small clients take the steps of their dataset loops together",
    "plain_loops": "other datasets are read in a loop: tf.data compiles each reduction anew",
    "sparse_rows": "a large table's change stays its touched rows, from the gradient to the sum",
    "inlining": "calls are inlined, since one costs far more than a small kernel",
    "overwritten": "assignments that nothing reads are dropped, with their initialisers",
    "sequential": "a chunk runs on the single-threaded executor, where kernels cost less",
    "inline_calls": "a chunk runs on its own thread, so its kernels do not spread over busy cores",
    "untuned_datasets": "tf.data does not tune each iterator, which takes milliseconds",
}
"""The passes that are only for speed. A context can do without any, and the plain one has none."""


def is_on(name: str) -> bool:
    assert name in OPTIONAL
    return optimisations.is_on(name)


def why_off(name: str) -> str | None:
    return None if is_on(name) else f"the context has turned off the pass {name}"


def with_meaning(concrete: Concrete, name: str) -> Graph:
    """A trace of `fresh_state.trace_with_fresh_state`, as eager TensorFlow would run it."""
    graph = graphs.from_concrete(concrete)
    fresh_state.refuse_lasting_state(graph, name)
    graph = tables.made_where_filled(graph)
    graph = ordering.around_datasets(graph)
    return streams.separated(graph, name)


def on_packed_sequences(
    graph: Graph,
    kinds: Mapping[int, SequenceType],
    link_of: hoisting.LinkReader,
    in_passes: Collection[int] = (),
) -> tuple[Graph, dict[int, Reading]]:
    """With bundles in place of the datasets at these positions; and what each must hold.

    Those `in_passes` hold other elements for each pass. Raises `NeedsRealDatasetError`.
    """
    if reason := why_off("packing"):
        raise NeedsRealDatasetError(reason)
    if not all(map(layouts.can_pack, kinds.values())):
        raise NeedsRealDatasetError("its elements hold ragged or sparse tensors")
    # First, since the check is one more reader of the dataset.
    graph = endless.without_checks(inlining.inline(graph), list(kinds))
    readings = {}
    for position, kind in kinds.items():
        read = link_of if is_on("hoisting") else lambda *_: None
        graph, readings[position] = hoisting.hoist(graph, position, kind, read)
    counted = {index: packing.InPasses(readings[index].kind.element) for index in in_passes}
    graph = dataset_fusion.fuse(graph, {index: x.kind for index, x in readings.items()} | counted)
    return packing.counting_passes(graph, counted), readings


class Looped(NamedTuple):
    """One client's work, after what a chunk need only do once."""

    for_client: Graph
    for_chunk: Graph | None = None
    # The carried values that it changes in place.
    overwritten: Collection[int] = ()


def may_keep_sparse(graph: Graph) -> bool:
    return is_on("sparse_rows") and sparse_rows.may_apply(graph)


def for_client_loop(graph: Graph, carried: int, first_shared: int) -> Looped:
    """Its first inputs are `carried` from client to client, and its last are the same for all."""
    if may_keep_sparse(graph):
        with contextlib.suppress(editing.UnknownShapesError):
            # It must see the loops, and then leaves work on the whole table that can be split off.
            sparse, changed = sparse_rows.kept_sparse(with_plain_loops(graph), carried)
            for_chunk, for_client = invariants.split(sparse, first_shared)
            return Looped(for_client, for_chunk, changed)
    return Looped(graph)


def with_plain_loops(graph: Graph) -> Graph:
    reduces = is_on("plain_loops") and any(node.op == "ReduceDataset" for node in graph.nodes())
    return dataset_fusion.iterate_in_place(graph) if reduces else graph


def for_lifting(graph: Graph) -> Graph:
    """Lifting has no rule for a call, nor for many an initialiser."""
    graph = inlining.inline(graph)
    return overwritten.removed(graph) if is_on("overwritten") else graph


class Runnable(NamedTuple):
    graph: Graph
    attrs: tuple[object, ...]
    inline_call: InlineCall | None


def for_running(graph: Graph, prefer_sequential: bool) -> Runnable:
    """Its functions have new names, under which they can be registered."""
    # Needed for the meaning, but only for the dataset ops that no earlier stage has made a loop.
    graph = dataset_draws.keyed(graph)
    if is_on("inlining"):
        graph = for_lifting(graph)
    is_sequential = prefer_sequential and is_on("sequential") and sequential.is_possible(graph)
    if is_sequential:
        # After whatever adds a branch.
        graph = sequential.adapt(graph)
    graph = graph.rewritten(own_resources.make_anew)
    for definition in graph.definitions.values() if is_on("untuned_datasets") else ():
        untuned_datasets.untune(definition)
    inline_call = InlineCall(graph.main) if is_sequential and is_on("inline_calls") else None
    return Runnable(graph, _attrs(is_sequential), inline_call)


def _attrs(is_sequential: bool) -> tuple[object, ...]:
    config = default_config()
    # Grappler gains little, and changes results: `x / 0.1` becomes `x * 10`, `~(x <= 1)` `x > 1`.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    executor = config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR" * is_sequential
    return "executor_type", executor, "config_proto", config.SerializeToString()
