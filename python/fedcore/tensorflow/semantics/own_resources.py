"""TensorFlow finds variables and tables by name, so all calls of a graph would share them."""

from fedcore.tensorflow.internals.running import ANONYMOUS
from fedcore.tensorflow.typing import Definition

_ANONYMOUS_TABLES = {
    "HashTableV2": "AnonymousHashTable",
    "MutableHashTableV2": "AnonymousMutableHashTable",
    "MutableHashTableOfTensorsV2": "AnonymousMutableHashTableOfTensors",
    "MutableDenseHashTableV2": "AnonymousMutableDenseHashTable",
}


def make_anew(definition: Definition) -> None:
    """Makes the variables and tables that a function creates new ones in each call."""
    for node in definition.node_def:
        if node.op == "VarHandleOp":
            node.attr["shared_name"].s = ANONYMOUS.encode()
            node.attr["container"].s = b""
        elif node.op in _ANONYMOUS_TABLES:
            node.op = _ANONYMOUS_TABLES[node.op]
            for key in ("container", "shared_name", "use_node_name_sharing"):
                if key in node.attr:
                    del node.attr[key]
