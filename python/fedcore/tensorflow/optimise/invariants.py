"""Takes the passes over a shared table, which are the same for all clients, out of their work."""

import dataclasses

from fedcore.tensorflow.graph import editing, graphs
from fedcore.tensorflow.graph.editing import Editor
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.graph.inlining import Body, producer
from fedcore.tensorflow.typing import Node, Spec

_VIEWS = ("Identity", "Reshape", "StopGradient")
# These cannot fail, so it does no harm to run them early.
_SUMMARIES = ("Sum", "Fingerprint")


def split(graph: Graph, shared: int) -> tuple[Graph, Graph]:
    """Two graphs from an inlined one, whose inputs from the position `shared` on are shared.

    The first takes those inputs. The second takes those of `graph`, then what that closes over,
    then the first's outputs.
    """
    library = dict(graph.library)
    count = len(graph.inputs)
    each = Editor(graph.main, library)
    tables = {name for name in each.arguments[shared:count] if editing.is_table(each.spec(name))}
    found: list[Node] = []
    for node in graph.main.node_def:
        if node.op in (*_VIEWS, *_SUMMARIES) and node.input[0] in tables:
            sources = (each.nodes.get(producer(name)) for name in node.input[1:])
            if all(item and item.op == "Const" and not item.input for item in sources):
                if node.op in _VIEWS:
                    tables.update(editing.output_names(node))
                else:
                    found.append(node)

    summaries = [next(editing.output_names(node)) for node in found]
    specs = tuple(map(each.spec, summaries))
    for node, spec in zip(found, specs, strict=True):
        argument = each.add_argument("summary", spec)
        each.replace(node, argument, argument)
    return _only(graph, each, shared, summaries), _taking(graph, each, specs)


def _only(graph: Graph, editor: Editor, shared: int, outputs: list[str]) -> Graph:
    main = type(graph.main)()
    main.signature.name = graphs.unique_name("shared_work")
    main.signature.input_arg.extend(graph.main.signature.input_arg[shared : len(graph.inputs)])
    main.node_def.extend(graph.main.node_def)
    specs = tuple(map(editor.spec, outputs))
    for index, (output, spec) in enumerate(zip(outputs, specs, strict=True)):
        main.signature.output_arg.add(name=f"summary{index}", type=spec.dtype.as_datatype_enum)
        main.ret[f"summary{index}"] = output
    return Graph(Body(main).finish(main.signature.name), {}, graph.inputs[shared:], specs)


def _taking(graph: Graph, editor: Editor, specs: tuple[Spec, ...]) -> Graph:
    """The tensors that it closed over become inputs, since the new ones come after them."""
    closed = editor.arguments[len(graph.inputs) : len(graph.inputs) + len(graph.captures)]
    inputs = (*graph.inputs, *map(editor.spec, closed), *specs)
    return dataclasses.replace(
        graph, main=editor.done(), library=editor.library, inputs=inputs, captures=()
    )
