"""What TensorFlow knows of a graph that it traces: its ops, seeds, captures and gradients."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from fedcore.tensorflow.internals.assumptions import PrivateModule, assumption
from fedcore.tensorflow.typing import Concrete, Node, Tensor, Variable

_autograph = PrivateModule("tensorflow.python.autograph.core.ag_ctx")
_context = PrivateModule("tensorflow.python.eager.context")
_handles = PrivateModule("tensorflow.python.ops.handle_data_util")
_lifting = PrivateModule("tensorflow.python.eager.lift_to_graph")
_record = PrivateModule("tensorflow.python.eager.record")
_seeds = PrivateModule("tensorflow.python.framework.random_seed")

FunctionDef: Any = type(tf.compat.v1.GraphDef().library.function.add())

# What TensorFlow takes for the global seed when only the op has one.
NO_GLOBAL_SEED = 87654321


def op_definition(name: str) -> Any:
    """The OpDef; None for a name that is no op's."""
    try:
        return _empty_graph().op_def_for_type(name)
    except (RuntimeError, tf.errors.NotFoundError):
        return None


@functools.cache
def _empty_graph() -> Any:
    return tf.Graph()


def is_stateless_op(name: str) -> bool:
    definition = op_definition(name)
    return definition is not None and not definition.is_stateful


@contextlib.contextmanager
def watching_traced_ops(
    watch: Callable[[str, Sequence[Tensor], Sequence[Tensor]], None],
) -> Iterator[None]:
    """Gives `watch` the type, inputs and outputs of each op that this thread adds to a graph."""

    def callback(op: str, inputs: Any, _: Any, outputs: Any, graph: Any = None, **__: Any) -> Any:
        if graph is None or outputs is None:
            return outputs
        watch(op, inputs, outputs)
        # Each callback hands the outputs on to the next, and the last to the op's caller.
        return list(outputs)

    op_callbacks.require()
    state = _context.context()
    state.add_op_callback(callback)
    try:
        yield
    finally:
        state.remove_op_callback(callback)


@assumption("how TensorFlow reports the ops that it traces")
def op_callbacks() -> bool:
    seen: list[tuple[str, Sequence[Tensor], Sequence[Tensor]]] = []
    with tf.Graph().as_default():
        given = tf.raw_ops.Placeholder(dtype=tf.float32)
        with watching_traced_ops(lambda *report: seen.append(report)):
            result = tf.raw_ops.Neg(x=given)
    ((op, (taken,), (made,)),) = seen
    return op == "Neg" and taken is given and made is result


def global_seed() -> int | None:
    the_global_seed.require()
    return _context.global_seed()


@assumption("where TensorFlow keeps its global seed")
def the_global_seed() -> bool:
    with tf.Graph().as_default():
        stand_in = tf.compat.v1.random.get_seed(1)[0]
    seed = global_seed()
    wanted = stand_in if seed is None else seed % (2**31 - 1)
    return stand_in == NO_GLOBAL_SEED and tf.compat.v1.random.get_seed(1)[0] == wanted


def seeds_numbered(graph: Any) -> int:
    """How many of a graph's ops have taken their seeds from the global one."""
    numbered_seeds.require()
    return _seeds._graph_to_seed_dict.get(graph, 0)


def set_flag(op: Any, name: str, value: bool) -> None:
    """Sets an attribute, whose name begins with an underscore, of an op that has been traced."""
    numbered_seeds.require()
    op._set_attr(name, tf.compat.v1.AttrValue(b=value))


@assumption("how TensorFlow seeds the random ops of a function")
def numbered_seeds() -> bool:
    found = []

    def draw() -> None:
        graph = tf.compat.v1.get_default_graph()
        graph.seed = 3
        for seed in (None, 9, None):
            op = tf.random.uniform([], seed=seed).op
            found.append((op.get_attr("seed2"), seeds_numbered(graph)))
        set_flag(op, "_probe", True)

    nodes = _traced(draw).function_def.node_def
    return found == [(0, 1), (9, 1), (1, 2)] and sum("_probe" in n.attr for n in nodes) == 1


@assumption("the name of the state of a tf.random.Generator")
def named_generator_state() -> bool:
    return "StateVar" in tf.random.Generator.from_seed(1).state.name


def copy_ops(tensor: Tensor, graph: Any) -> Tensor:
    """`tensor` as computed by copies of its ops in another graph."""
    copied_ops.require()
    return _lifting.lift_to_graph([tensor], graph)[tensor]


@assumption("how TensorFlow copies ops between graphs")
def copied_ops() -> bool:
    first = _traced(lambda: tf.constant(2) * 3).outputs[0]
    return int(_traced(lambda: copy_ops(first, tf.compat.v1.get_default_graph()))()) == 6


def living_variables(concrete: Concrete) -> list[Variable]:
    """The variables that a function uses, without those that Python has let go of."""
    with contextlib.suppress(AssertionError):  # One has been collected.
        return list(concrete.variables)
    listed_variables.require()
    return _living(concrete)


def _living(concrete: Concrete) -> list[Variable]:
    found = (reference() for reference in concrete.graph._weak_variables)
    return [variable for variable in found if variable is not None]


@assumption("how TensorFlow lists a function's variables")
def listed_variables() -> bool:
    variable = tf.Variable(1)
    (found,) = _living(_traced(variable.read_value))
    return found is variable


def call_with_captures(
    concrete: Any, arguments: Sequence[Tensor], captures: Sequence[Tensor]
) -> Any:
    captured_variables.require()
    return concrete._call_flat(list(arguments), list(captures))


def variable_spec(handle: Tensor) -> tuple[int, Any] | None:
    """The dtype and shape, as in protocol buffers, behind a graph's resource; None for a table."""
    captured_variables.require()
    held = _handles.get_resource_handle_data(handle).shape_and_type
    return (held[0].dtype, held[0].shape) if len(held) == 1 else None


@assumption("how a TensorFlow function captures variables")
def captured_variables() -> bool:
    own, other = tf.Variable([1, 2]), tf.Variable([3, 4])
    concrete = _traced(own.read_value)
    spec: Any = variable_spec(concrete.inputs[0])
    (capture,) = _traced(lambda: call_with_captures(concrete, [], [other.handle])).captured_inputs
    return spec[0] == tf.int32 and tf.TensorShape(spec[1]) == [2] and capture is other.handle


def is_function_graph(graph: Any) -> bool:
    """Whether it is a `tf.function`'s. Loops and branches have graphs of other classes."""
    function_graphs.require()
    return type(graph).__name__ == "FuncGraph"


@assumption("the classes of TensorFlow's graphs")
def function_graphs() -> bool:
    seen = []

    def note(inner: bool = False) -> Tensor:
        seen.append(tf.compat.v1.get_default_graph())
        zero = tf.constant(0)
        return zero if inner else tf.cond(zero > 0, lambda: note(True), lambda: zero)

    _traced(note)
    outer, branch = seen
    return (
        is_function_graph(outer) and not is_function_graph(branch) and branch.outer_graph is outer
    )


def has_custom_gradient(node: Node) -> bool:
    """Whether a NodeDef's gradient may be overridden, as by `tf.custom_gradient`."""
    return "_gradient_op_type" in node.attr or not marked_gradients.holds()


def custom_gradient_name(node: Node) -> str:
    """The name under which a NodeDef's overriding gradient is registered; empty without one."""
    return node.attr["_gradient_op_type"].s.decode() if "_gradient_op_type" in node.attr else ""


@assumption("how TensorFlow marks a custom gradient")
def marked_gradients() -> bool:
    copy = tf.custom_gradient(lambda x: (x, lambda slope: slope))
    with tf.Graph().as_default() as graph:
        copy(tf.raw_ops.Placeholder(dtype=tf.float32))
    return any(map(custom_gradient_name, graph.as_graph_def().node))


def not_recording() -> contextlib.AbstractContextManager[None]:
    """Hides ops from all of this thread's gradient tapes."""
    tape_records.require()
    return _record.stop_recording()


def record_on_tapes(
    name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor], gradient: Callable[..., Any]
) -> None:
    """Tells the tapes of one step, whose `gradient` maps the outputs' gradients to the inputs'."""
    tape_records.require()
    _record.record_operation(name, list(outputs), list(inputs), gradient)


@assumption("how TensorFlow records an op on its gradient tapes")
def tape_records() -> bool:
    x = tf.constant(3.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        with not_recording():
            hidden, recorded = x * x, x * x
        record_on_tapes("probe", [recorded], [x], lambda slope: [10 * slope])
        total = hidden + recorded
    return float(tape.gradient(total, x)) == 10


@contextlib.contextmanager
def autograph_enabled() -> Iterator[None]:
    """Inside it, Keras 2 gives users' layers, losses and metrics AutoGraph, as in `fit`."""
    if autograph_status.holds():
        with _autograph.ControlStatusCtx(_autograph.Status.ENABLED):
            yield
        return
    try:
        yield
    except tf.errors.OperatorNotAllowedInGraphError:
        autograph_status.require()


@assumption("how AutoGraph is turned on")
def autograph_status() -> bool:
    with autograph_enabled():
        return _autograph.control_status_ctx().status == _autograph.Status.ENABLED


def _traced(function: Callable[[], object]) -> Concrete:
    return tf.function(lambda: function(), autograph=False).get_concrete_function()
