"""Sequential graphs run on the caller's thread, and leave nothing behind."""

import concurrent.futures
import ctypes
import gc
import pathlib

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from fedcore.runtime import workers
from fedcore.tensorflow import stopping
from fedcore.tensorflow.executable import Executable
from fedcore.tensorflow.graph import graphs


def sequential(function):
    graph = graphs.trace(lambda x: [function(x)], [tf.TensorSpec([])], "probe")
    return Executable(graph, prefer_sequential=True)


def test_a_dropped_graph_is_forgotten_and_others_keep_their_state():
    def draw(x):
        return tf.raw_ops.RandomUniform(shape=[1], dtype=tf.float32, seed=1, seed2=2) + x

    def call_ops():
        names = context.context().list_function_names()
        return {name for name in names if name.startswith("__wrapped__StatefulPartitionedCall")}

    gc.collect()
    zero, kept = tf.constant(0.0), sequential(draw)
    first, before = kept([zero])[0], call_ops()
    dropped = sequential(lambda x: x + 1)
    assert dropped([zero])[0] == 1 and len(call_ops() - before) == 1
    del dropped
    gc.collect()
    assert call_ops() == before
    assert kept([zero])[0] != first
    assert sequential(lambda x: x + 2)([zero])[0] == 2


def test_numbers_are_those_of_eager_tensorflow():
    for function, value in [(lambda x: ~(x <= 1), np.nan), (lambda x: x * 1e-10, 1e-30)]:
        assert sequential(function)([tf.constant(value)])[0] == function(tf.constant(value))


@pytest.mark.parametrize(("tasks", "expected"), [(1, 8), (2, 4), (3, 2), (9, 2)])
def test_threads_that_run_at_once_share_the_cores(tasks, expected, monkeypatch):
    monkeypatch.setattr(workers, "available_cores", lambda: 8)
    path = next(pathlib.Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework*"))
    limit = ctypes.CDLL(str(path))["_ZN10tensorflow26GetPerThreadMaxParallelismEv"]
    assert set(
        workers.in_order(lambda *_: stopping.share_cores() or limit(), range(tasks), threads=4)
    ) == {expected}
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        assert limit() == other.submit(limit).result() > 8
