"""Static lookup tables that are filled from a call's own data.

TensorFlow hoists such a table out of the function that builds it, and fills it only once.
"""

from collections.abc import Sequence

import tensorflow as tf

from fedcore.tensorflow.graph import graphs, resources
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.graph.resources import Use
from fedcore.tensorflow.typing import Definition, Node, Tensor

_FILLS = (
    "LookupTableImportV2",
    "InitializeTableV2",
    "InitializeTableFromTextFileV2",
    "InitializeTableFromDataset",
)
_DTYPE_ATTRS = (("Tin", "Tout"), ("Tkeys", "Tvalues"), ("Tkey", "Tval"))


def has_own_entries(uses: Sequence[Use]) -> bool:
    """A table with constant entries can be shared, which spares filling it for each client."""
    return any(use.op in _FILLS and not use.is_constant for use in uses)


def new_table(uses: Sequence[Use]) -> Tensor:
    """An empty table for these uses."""
    pairs = [
        (use.node.attr[keys].type, use.node.attr[values].type)
        for use in uses
        for keys, values in _DTYPE_ATTRS
        if keys in use.node.attr
    ]
    # Nothing is read from a table whose dtypes no op states, and any text can be a string.
    keys, values = pairs[0] if pairs else (tf.string, tf.int64)
    return tf.raw_ops.AnonymousHashTable(key_dtype=keys, value_dtype=values)


def made_where_filled(graph: Graph) -> Graph:
    """`graph`, in which a loop's body or another function that builds a table has a new one."""
    if not any(node.op == "AnonymousHashTable" for node in graph.nodes()):
        return graph
    library = {name: graphs.copy_of(item, name) for name, item in graph.definitions.items()}
    for table, uses in resources.uses(graph).items():
        fills = {(use.function, use.handle) for use in uses if use.op in _FILLS}
        builders = {function for function, _ in fills}
        # A table that is used after its function has returned stays where it is.
        if isinstance(table, int) or any(builders.isdisjoint(use.within) for use in uses):
            continue
        maker = next(node for node in library[table[0]].node_def if node.name == table[1])
        for function, handle in fills:
            if function != table[0]:
                _replace(library[function], handle, maker)
    return graphs.replace_library(graph, library)


def _replace(function: Definition, handle: str, maker: Node) -> None:
    name = f"{handle.partition(':')[0]}/own_table"
    if any(node.name == name for node in function.node_def):
        return
    for node in function.node_def:
        node.input[:] = [f"{name}:table_handle:0" if x == handle else x for x in node.input]
    function.node_def.insert(0, tf.compat.v1.NodeDef(name=name, op=maker.op, attr=maker.attr))
