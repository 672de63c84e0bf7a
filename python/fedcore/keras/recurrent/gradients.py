"""Hand-written gradients that are exact, and so leave a model as linear in its loss as it was.

`tf.custom_gradient` would keep every traced graph alive in its registry, and could not be told
from a user's own, which may clip.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import tensorflow as tf

from fedcore.keras.typing import Gradient
from fedcore.tensorflow.internals import graphs
from fedcore.tensorflow.typing import Node, Operation, Tensor

Tensors: TypeAlias = Sequence[Tensor]

_PREFIX = "FedcoreExact_"
_registered: set[str] = set()
_registering = threading.Lock()


class Rule(Protocol):
    """A function and its gradient, both in ops that TensorFlow can differentiate."""

    @property
    def name(self) -> str:
        """Rules of one name are interchangeable."""

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        """The results, and the values that `backward` needs besides."""

    def backward(
        self, inputs: Tensors, results: Tensors, kept: Tensors, slopes: Tensors
    ) -> Tensors:
        """The gradients of the floating-point inputs, which come first, from the results'."""


def is_exact(node: Node) -> bool:
    """Whether a NodeDef's custom gradient is one of these."""
    return graphs.custom_gradient_name(node).startswith(_PREFIX)


def can_be_attached() -> bool:
    return graphs.tape_records.holds() and graphs.marked_gradients.holds()


def apply(rule: Rule, inputs: Tensors) -> Tensors:
    """The rule's results. They can be differentiated to any order."""
    if tf.executing_eagerly():
        return rule.forward(inputs)[0]
    with graphs.not_recording():
        results, kept = rule.forward(inputs)
    gradient = functools.partial(_first_order, rule)
    return _attach(rule.name, gradient, inputs, results, kept)


def _first_order(
    rule: Rule, inputs: Tensors, results: Tensors, kept: Tensors, slopes: Tensors
) -> Tensors:
    with graphs.not_recording():
        gradients = rule.backward(inputs, results, kept, slopes)
    gradient = functools.partial(_second_order, rule, len(inputs))
    return _attach(f"{rule.name}_backward", gradient, [*inputs, *slopes], gradients, [])


def _second_order(
    rule: Rule, count: int, given: Tensors, _: Tensors, __: Tensors, slopes: Tensors
) -> Tensors:
    """Runs both passes again under a tape, since the kept values depend on the inputs too."""
    # Copies, because a tape adds up the gradients of a tensor that is given twice.
    given = [tf.identity(tensor) for tensor in given]
    inputs, first_slopes = given[:count], given[count:]
    floats = [tensor for tensor in given if tensor.dtype.is_floating]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(floats)
        gradients = rule.backward(inputs, *rule.forward(inputs), first_slopes)
    found = tape.gradient(list(gradients), floats, list(slopes))
    # TensorFlow mutes new tapes while it works for an accumulator, which would take None for zero.
    if all(gradient is None for gradient in found):
        raise NotImplementedError(
            "tf.autodiff.ForwardAccumulator cannot pass through a recurrent layer's loop. "
            "Use tf.GradientTape, or give the layer unroll=True."
        )
    return found


def _attach(
    name: str,
    gradient: Callable[[Tensors, Tensors, Tensors, Tensors], Tensors],
    inputs: Tensors,
    results: Tensors,
    kept: Tensors,
) -> Tensors:
    """Copies of `results` whose gradient is `gradient(inputs, results, kept, slopes)`."""
    count, first_input = len(results), len(results) + len(kept)

    def of_inputs(op: Operation, given: Tensors, slopes: Sequence[Gradient]) -> list[Gradient]:
        made = op.outputs[:count]
        dense = [_dense(slope, like) for slope, like in zip(slopes, made, strict=True)]
        found = iter(gradient(given, made, op.outputs[count:first_input], dense))
        return [next(found) if tensor.dtype.is_floating else None for tensor in given]

    def of_op(op: Operation, *slopes: Gradient) -> list[Gradient]:
        return [*[None] * first_input, *of_inputs(op, op.inputs[first_input:], slopes[:count])]

    # Tapes ask for the recorded function. Loops, branches and tf.functions ask for the op's.
    name = _PREFIX + name
    with _registering:
        if name not in _registered:
            tf.RegisterGradient(name)(of_op)
            _registered.add(name)
    graph = tf.compat.v1.get_default_graph()
    with graphs.not_recording(), graph.gradient_override_map({"IdentityN": name}):
        copies = tf.identity_n([*results, *kept, *inputs])[:count]
    graphs.record_on_tapes(
        name, copies, inputs, lambda *slopes: of_inputs(copies[0].op, inputs, slopes)
    )
    return copies


def _dense(slope: Gradient, like: Tensor) -> Tensor:
    slope = tf.zeros_like(like) if slope is None else tf.convert_to_tensor(slope)
    slope.set_shape(like.shape)
    return slope
