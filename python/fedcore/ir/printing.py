"""Computations as readable text."""

import collections
import sys

import numpy as np

from fedcore.ir import nodes
from fedcore.types import nests

_LITERAL_ELEMENTS_SHOWN = 8


def to_text(root: nodes.Node) -> str:
    """Python-like text: each federated function once, before its first use."""
    printer = _Printer()
    text = printer.expression(root)
    if isinstance(root, nodes.Lambda):
        return "\n\n".join(printer.definitions)
    return f"{text}: {root.type}" if isinstance(root, nodes.Local) else text


class _Printer:
    def __init__(self) -> None:
        self.definitions: list[str] = []
        self._names: dict[nodes.Node, str] = {}
        self._uses: collections.Counter[str] = collections.Counter()

    def _name(self, node: nodes.Node, wanted: str) -> str:
        if node not in self._names:
            self._uses[wanted] += 1
            count = self._uses[wanted]
            if wanted:
                self._names[node] = wanted if count == 1 else f"{wanted}_{count}"
            else:
                self._names[node] = f"v{count}"
        return self._names[node]

    def expression(self, node: nodes.Node) -> str:
        match node:
            case nodes.Reference():
                return self._name(node, node.name)
            case nodes.Literal():
                return _literal(node)
            case nodes.Intrinsic():
                return node.name + (f"[kernel={node.kernel.intrinsic}]" if node.kernel else "")
            case nodes.Local():
                return f"tensorflow[{self._name(node, node.name)}]"
            case nodes.Selection():
                struct = nodes.struct_of(node.source.type)
                assert struct is not None
                name = nests.names_of(struct)[node.index]
                key = f"[{node.index}]" if name is None else f".{name}"
                return self.expression(node.source) + key
            case nodes.Tuple():
                return f"<{self._fields(node)}>"
            case nodes.Call():
                return f"{self.expression(node.function)}({self._arguments(node.argument)})"
            case nodes.Lambda():
                if node not in self._names:
                    self._define(node)
                return self._names[node]
        raise AssertionError(type(node))

    def _arguments(self, argument: nodes.Node | None) -> str:
        if isinstance(argument, nodes.Tuple) and len(argument.elements) > 1:
            return self._fields(argument)
        return "" if argument is None else self.expression(argument)

    def _fields(self, node: nodes.Tuple) -> str:
        return ", ".join(
            ("" if name is None else f"{name}=") + self.expression(element)
            for name, element in zip(nests.names_of(node.type), node.elements, strict=True)
        )

    def _define(self, node: nodes.Lambda) -> None:
        name = self._name(node, node.name)
        parameter = node.parameter and f"{self.expression(node.parameter)}: {node.parameter.type}"
        lines = [f"def {name}({parameter or ''}) -> {node.type.result}:"]
        for local, value in node.bindings:
            text = self.expression(value)
            lines.append(f"  {self.expression(local)} = {text}")
        lines.append(f"  return {self.expression(node.result)}")
        self.definitions.append("\n".join(lines))


def _literal(node: nodes.Literal) -> str:
    if node.value.size > _LITERAL_ELEMENTS_SHOWN:
        return f"constant({node.type})"
    text = np.array2string(node.value, separator=", ", max_line_width=sys.maxsize)
    return text.replace("\n", "")
