"""Joins graphs into one without tracing, which would make two ops for each tensor that passes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from fedcore.tensorflow import placement
from fedcore.tensorflow.graph import graphs, inlining
from fedcore.tensorflow.graph.graphs import Graph
from fedcore.tensorflow.internals.graphs import FunctionDef
from fedcore.tensorflow.typing import Node, Spec, Tensor


class Wire(NamedTuple):
    """A tensor of the function that is being put together."""

    name: str
    spec: Spec


class Wiring:
    """A function of calls and loops. Those that have effects run in the order of their making."""

    def __init__(self, name: str, inputs: Sequence[Spec]) -> None:
        self._main = FunctionDef()
        self._main.signature.name = graphs.unique_name(name)
        self._callees: list[Graph] = []
        self._arguments: dict[str, Any] = {}
        self._captures: list[Tensor] = []
        self.inputs = list(map(self._argument, inputs))

    def _argument(self, spec: Spec) -> Wire:
        index = len(self._main.signature.input_arg)
        name, dtype = f"input{index}", spec.dtype.as_datatype_enum
        self._arguments[name] = self._main.signature.input_arg.add(name=name, type=dtype)
        self._main.arg_attr[index].attr["_output_shapes"].list.shape.append(spec.shape.as_proto())
        return Wire(name, spec)

    def captured(self, graph: Graph) -> list[Wire]:
        """The tensors that `graph` closes over, which this function now closes over too."""
        self._captures += graph.captures
        return [self._argument(tf.TensorSpec(x.shape, x.dtype)) for x in graph.captures]

    def call(self, graph: Graph, inputs: Sequence[Wire], waits: bool = False) -> list[Wire]:
        """`inputs` may leave out the tensors that `graph` closes over.

        With `waits`, even a graph without effects starts only after the earlier ones' effects.
        """
        if len(inputs) == len(graph.inputs):
            inputs = [*inputs, *self.captured(graph)]
        node = self._add(inlining.CALLS, inputs, waits, f=graph)
        node.attr["Tin"].list.type[:] = _dtypes([wire.spec for wire in inputs])
        node.attr["Tout"].list.type[:] = _dtypes(graph.outputs)
        for key in ("Tin", "Tout"):
            node.attr[key].list.SetInParent()
        return _outputs(node, graph.outputs)

    def trace(
        self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Wire]
    ) -> list[Wire]:
        """Calls TensorFlow code, from these tensors to a list of others."""
        return self.call(graphs.trace(function, (wire.spec for wire in inputs), "piece"), inputs)

    def loop(self, condition: Graph, body: Graph, inputs: Sequence[Wire]) -> list[Wire]:
        """One step after another. Neither graph may close over a tensor."""
        node = self._add(("StatelessWhile", "While"), inputs, False, cond=condition, body=body)
        node.attr["T"].list.type[:] = _dtypes(body.inputs)
        node.attr["output_shapes"].list.shape.extend(spec.shape.as_proto() for spec in body.inputs)
        node.attr["parallel_iterations"].i = 1
        node.attr["_lower_using_switch_merge"].b = True
        return _outputs(node, body.inputs)

    def _add(
        self, ops: Sequence[str], inputs: Sequence[Wire], waits: bool, **functions: Graph
    ) -> Node:
        """`ops` are the op for functions without effects, and the one for the others."""
        main, effects = self._main, self._main.signature.control_output
        is_stateful = any(graph.main.signature.is_stateful for graph in functions.values())
        node = main.node_def.add(name=f"step{len(main.node_def)}", op=ops[is_stateful])
        node.input.extend(wire.name for wire in inputs)
        for key, graph in functions.items():
            node.attr[key].func.name = graph.main.signature.name
            self._callees.append(graph)
            for wire, theirs in zip(inputs, graph.main.signature.input_arg, strict=True):
                if theirs.handle_data and (ours := self._arguments.get(wire.name)):
                    # What a variable holds, which the ops on it must know.
                    ours.ClearField("handle_data")
                    ours.handle_data.extend(theirs.handle_data)
        if is_stateful or waits:
            node.input.extend(f"^{name}" for name in effects[-1:])
        if is_stateful:
            effects.append(node.name)
            main.control_ret[node.name] = node.name
            main.signature.is_stateful = True
        return node

    def finish(self, outputs: Sequence[Wire], held: int = 0) -> Graph:
        """The first `held` outputs wait for the effects, as a lowered loop's next step must."""
        main = self._main
        waits = [f"^{name}" for name in main.signature.control_output]
        for index, (name, spec) in enumerate(outputs):
            main.signature.output_arg.add(name=f"output{index}", type=spec.dtype.as_datatype_enum)
            main.ret[f"output{index}"] = name
            if waits and index < held:
                node = main.node_def.add(name=f"held{index}", op="Identity", input=[name, *waits])
                node.attr["T"].type = spec.dtype.as_datatype_enum
                main.ret[f"output{index}"] = f"{node.name}:output:0"
        placement.pin_handles(main)
        library = {k: item for graph in self._callees for k, item in graph.definitions.items()}
        return Graph(
            main,
            library,
            tuple(wire.spec for wire in self.inputs),
            tuple(wire.spec for wire in outputs),
            tuple(self._captures),
            tuple(graph.owners for graph in self._callees),
        )


def _dtypes(specs: Sequence[Spec]) -> list[int]:
    return [spec.dtype.as_datatype_enum for spec in specs]


def _outputs(node: Node, specs: Sequence[Spec]) -> list[Wire]:
    return [Wire(f"{node.name}:output:{index}", spec) for index, spec in enumerate(specs)]
