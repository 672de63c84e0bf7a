"""Where the ops that fedcore adds would go on a machine with a GPU.

TensorFlow's wheels for Linux list their GPU kernels even without one. The CPU stands in for the
accelerator: fedcore is told that there is one, and the graphs that it then makes are run and read.
"""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import fedcore as tff
from fedcore.runtime.sequences.column import DatasetColumn
from fedcore.tensorflow import executable, placement, stopping
from fedcore.tensorflow.chunks import feeds
from fedcore.tensorflow.data import records
from fedcore.tensorflow.graph import inlining
from fedcore.tensorflow.internals.graphs import op_definition
from shorthand import mapped

pytestmark = pytest.mark.skipif(not tf.test.is_built_with_gpu_support(), reason="no GPU kernels")
local = tff.tensorflow.computation
WORDS = tff.SequenceType((np.str_, [None]))
HANDLES = (tf.variant.as_datatype_enum, tf.resource.as_datatype_enum)


def has_gpu_kernel(op, attrs):
    def fits(constraint):
        given = attrs.get(constraint.name)
        types = [] if given is None else [given.type] if given.type else given.list.type
        return all(dtype in constraint.allowed_values.list.type for dtype in types)

    found = kernels.get_registered_kernels_for_op(op).kernel
    return any(k.device_type in ("GPU", "DEFAULT") and all(map(fits, k.constraint)) for k in found)


def touches_handles(node):
    definition = op_definition(node.op)
    for argument in (*definition.input_arg, *definition.output_arg):
        attr = node.attr.get(argument.type_attr or argument.type_list_attr)
        if {argument.type, *([attr.type, *attr.list.type] if attr else ())} & set(HANDLES):
            return True
    return False


def letters(total, batch):
    return total + tf.reduce_sum(tf.strings.length(batch))


@tf.function
def over_epochs(data):
    total = 0
    for _ in tf.range(2):
        total = letters(total, next(iter(data)))
    return total


def run_every_path():
    batches = [tf.data.Dataset.from_tensor_slices(["a", "bc", "d"]).batch(2)] * 2
    comp = mapped(local(lambda d: d.reduce(0, letters), WORDS))
    for data in (batches, [[["a", "bc"], ["d"]]] * 2, [d.ignore_errors() for d in batches]):
        assert comp(data) == [4] * 2
    assert mapped(local(lambda d: over_epochs(d), WORDS))(batches) == [6] * 2
    assert [len(list(d)) for d in mapped(local(lambda d: d.take(1), WORDS))(batches)] == [1, 1]
    assert mapped(local(lambda x: x + 1, np.int32))([1, 2]) == [2, 3]
    assert mapped(local(tf.strings.as_string, np.int32))([1, 2]) == [b"1", b"2"]


@pytest.fixture
def compiled(monkeypatch):
    """The executables of a run in which fedcore believes in an accelerator."""
    made, build = [], executable.Executable.__init__

    def recorded(self, *args, **options):
        build(self, *args, **options)
        made.append(self)

    monkeypatch.setattr(placement, "has_accelerator", lambda: True)
    monkeypatch.setattr(executable.Executable, "__init__", recorded)
    run_every_path()
    return made


def test_the_registry_is_as_assumed():
    assert has_gpu_kernel("VarHandleOp", {}) and has_gpu_kernel("OptionalFromValue", {})
    assert not has_gpu_kernel("StringLength", {})


def test_no_handle_is_left_for_a_gpu_to_take(compiled):
    nodes = [node for item in compiled for node in item.graph.nodes()]
    assert {"ResourceCountUpTo", "OptionalGetValue", "GatherV2"} <= {node.op for node in nodes}
    # A call or a copy goes wherever its input is, and TensorFlow itself keeps datasets on the CPU.
    placed_by_others = (*inlining.CALLS, "Identity")
    free = {
        node.op
        for node in nodes
        if touches_handles(node) and "CPU" not in node.device and has_gpu_kernel(node.op, node.attr)
    }
    assert {op for op in free if "Dataset" not in op and "Iterator" not in op} <= {
        *placed_by_others
    }
    assert all("CPU" in node.device for node in nodes if node.op == "ResourceCountUpTo")


def test_the_executor_of_one_device_is_not_used(compiled):
    assert {item._attrs[1] for item in compiled} == {""}


def test_what_is_made_eagerly_asks_for_the_cpu(monkeypatch):
    monkeypatch.setattr(placement, "has_accelerator", lambda: True)
    kind = tff.SequenceType(np.int64)
    record = records.record_of(data := tf.data.Dataset.range(3))
    tf.config.set_soft_device_placement(False)
    try:
        # An op that followed the default device would fail, since this one does not exist.
        with tf.device("/device:GPU:99"):
            with pytest.raises((RuntimeError, tf.errors.InvalidArgumentError)):
                tf.raw_ops.OptionalNone()
            assert stopping.Progress().current_client == 0
            assert "CPU" in feeds.feed(DatasetColumn(kind, [record] * 2))[1][0].device
    finally:
        tf.config.set_soft_device_placement(True)
    del data
