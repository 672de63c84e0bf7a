"""Nothing hangs: not a loop without an end, and not a forked child."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.runtime import workers
from shorthand import clients, interrupted_after, server, using

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends signals and forks")
local = tff.tensorflow.computation
NUMBERS = tff.SequenceType(np.int64)


def halve(n):
    """Never ends for an odd number."""
    return tf.while_loop(lambda i: 2 * i != n, lambda i: [i + 1], [0])[0]


def length(data):
    return data.reduce(0, lambda count, _: count + 1)


def at_the_server(function):
    kind = server(function.type_signature.parameter)
    return tff.federated_computation(lambda x: tff.federated_map(function, x), kind)


def at_one_client(function):
    kind = clients(function.type_signature.parameter)
    comp = tff.federated_computation(lambda x: tff.federated_map(function, x), kind)
    return lambda value: comp([value])[0]


def test_ctrl_c_gets_past_a_handler_that_restarts_waits():
    """Polars installs one."""
    signal.siginterrupt(signal.SIGINT, False)
    try:
        with interrupted_after(0.3):
            local(halve, np.int32)(1)
    finally:
        signal.siginterrupt(signal.SIGINT, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "evaluator"),
    [(None, "fused"), (at_the_server, "fused"), (at_one_client, "fused"), (at_one_client, "plain")],
)
@pytest.mark.parametrize("work", ["loop", "dataset"])
def test_ctrl_c_stops_a_computation_without_an_end(work, place, evaluator):
    if work == "loop":
        function, short, endless = local(halve, np.int32), 2, 1
    else:
        function, short = local(length, NUMBERS), tf.data.Dataset.range(1)
        endless = short.repeat()
    comp = place(function) if place else function
    with using(evaluator=evaluator):
        assert comp(short) == 1
        before = {t for t in threading.enumerate() if t.name.startswith("fedcore")}
        with interrupted_after(0.3):
            comp(endless)
        # The pool that ran it is given up, and its threads end once TensorFlow has stopped.
        given_up = [t for t in before if t not in idle_threads()]
        assert given_up
        for thread in given_up:
            thread.join(60)
            assert not thread.is_alive()
        assert comp(short) == 1


def idle_threads():
    pools = (pool for idle in workers._idle_pools.values() for pool in idle)
    return {thread for pool in pools for thread in pool._threads}


FORKS = """
import multiprocessing, warnings
import numpy as np, tensorflow
import fedcore as tff

def child(_):
    try:
        return int(tff.tensorflow.computation(lambda x: x + 1, np.int32)(1))
    except RuntimeError as error:
        return str(error)

warnings.simplefilter("ignore")
for _ in range(2):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply(child, [0]))
    child(0)
"""


@pytest.mark.slow
def test_a_fork_is_refused_once_tensorflow_has_started():
    done = subprocess.run(
        [sys.executable, "-c", FORKS], capture_output=True, text=True, timeout=200, check=True
    )
    before, after = done.stdout.splitlines()
    assert before == "2"
    assert "forked after TensorFlow had started" in after and '"spawn"' in after
