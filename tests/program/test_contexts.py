"""Asynchronous contexts, references, and the managers that read them."""

import asyncio
import collections
import csv
import json
import logging
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from program import recorded
from shorthand import needs_jax

EXPECTED = json.loads(recorded.RESULTS.read_text())
CLIENTS = tff.FederatedType(np.int32, tff.CLIENTS)
total = tff.federated_computation(lambda v: tff.federated_sum(v), CLIENTS)
add = tff.tensorflow.computation(lambda a, b: a + b, np.int32, np.int32)
materialize = tff.program.materialize_value
install = tff.framework.get_context_stack().install


def run(coroutine):
    return recorded.run(tff, coroutine)


class Later(tff.program.MaterializableValueReference):
    """Is ready after so many turns of the event loop."""

    type_signature = tff.TensorType(np.int32)

    def __init__(self, value, turns=1):
        self.value, self.turns = value, turns

    async def get_value(self):
        for _ in range(self.turns):
            await asyncio.sleep(0)
        if self.value is None:
            raise ArithmeticError
        return np.int32(self.value)


@pytest.mark.parametrize("program", recorded.PROGRAMS)
def test_a_program_gives_what_tff_gave(program, tmp_path):
    assert run(program(tff, tmp_path)) == EXPECTED[program.__name__]


def test_only_the_async_test_context_runs_secure_sums():
    secure = tff.federated_computation(lambda v: tff.federated_secure_sum(v, 9), CLIENTS)
    ones = tff.federated_computation(lambda: tff.federated_sum(tff.federated_value(1, tff.CLIENTS)))
    with install(tff.backends.test.create_async_test_cpp_execution_context(default_num_clients=4)):
        assert (asyncio.run(secure([1, 2])), asyncio.run(ones())) == (3, 4)
    with install(tff.backends.native.create_async_local_cpp_execution_context()) as context:
        assert isinstance(context, tff.framework.AsyncContext)
        with pytest.raises(NotImplementedError, match="federated_secure_sum"):
            asyncio.run(secure([1, 2]))


def endless(started):
    @tff.tensorflow.computation(np.int32)
    def spin(x):
        with tf.control_dependencies([tf.numpy_function(started.set, [], [])]):
            return tf.while_loop(lambda y: y >= 0, lambda y: [y % 5 + 1], [tf.identity(x)])[0]

    return tff.federated_computation(lambda v: total(tff.federated_map(spin, v)), CLIENTS)


def test_the_loop_runs_beside_a_call_and_cancelling_stops_the_whole_chain():
    started = threading.Event()
    spin = endless(started)

    async def program():
        first = spin([1, 2])
        waiter = asyncio.ensure_future(materialize(add(add(first, 1), 1)))
        assert await asyncio.to_thread(started.wait, 60)
        assert await materialize(total([5])) == 5
        waiter.cancel()
        while len(asyncio.all_tasks()) > 1:
            await asyncio.sleep(0)
        with pytest.raises(RuntimeError, match="was cancelled"):
            await first.get_value()

    run(program())  # It returns only when the call's thread has ended.


def test_a_task_goes_on_while_anyone_waits_for_it():
    async def program():
        future = asyncio.get_running_loop().create_future()
        reference = tff.program.NativeValueReference(future, tff.TensorType(np.int32))
        gone, staying = (asyncio.ensure_future(reference.get_value()) for _ in range(2))
        await asyncio.sleep(0)
        gone.cancel()
        await asyncio.wait([gone])
        future.set_result(7)
        return await staying

    assert asyncio.run(program()) == 7


@needs_jax
def test_a_pass_that_the_runtime_tries_again_is_not_taken_for_cancelled():
    kind = tff.FederatedType(np.float32, tff.CLIENTS)
    same = tff.jax.computation(lambda x: x * 1, np.float32)
    summed = tff.federated_computation(
        lambda v: tff.federated_sum(tff.federated_map(same, v)), kind
    )
    numbers = np.float32([3e38, 3e38, -3e38, 1e-44])
    with install(tff.backends.native.create_async_local_cpp_execution_context()):
        assert asyncio.run(summed(numbers)) == np.float32(3e38)


def test_arguments_are_taken_as_they_stand_at_the_call():
    kind = collections.OrderedDict(a=np.int32, b=np.int32)
    minus = tff.tensorflow.computation(lambda pair: pair["a"] - pair["b"], kind)

    async def program():
        pair, clients = {"b": 1, "a": Later(10)}, [1, 2]
        results = minus(pair), total(clients)
        pair["b"], clients[0] = 100, 100
        return await materialize(results)

    assert run(program()) == (9, 3)


def test_datasets_and_ragged_tensors_pass_through_references_on_a_sync_context():
    make = tff.tensorflow.computation(
        lambda: (tf.data.Dataset.range(4), tf.ragged.constant([[1], [2, 3]]))
    )
    use = tff.tensorflow.computation(
        lambda numbers, rows: (numbers.reduce(np.int64(0), tf.add), tf.reduce_sum(rows, 1)),
        *make.type_signature.result,
    )

    async def program():
        return await materialize(use(*make()))

    with install(tff.program.NativeFederatedContext(tff.backends.native.local_context())):
        assert recorded.plain(asyncio.run(program())) == ["tuple", [6, [1, 5]]]


def test_errors_of_calls():
    async def program():
        tff.program.check_in_federated_context()
        with pytest.raises(ValueError, match=r"result: expected only data .* found {int32}@CL"):
            tff.federated_computation(lambda v: v, CLIENTS)([1])
        with pytest.raises(TypeError, match="argument v, client 0"):
            await materialize(add(total(["one"]), 1))

    run(program())
    with pytest.raises(ValueError, match=r"expected a program\.FederatedContext"):
        tff.program.check_in_federated_context()
    context = tff.program.NativeFederatedContext(tff.backends.native.local_context())
    with install(context), pytest.raises(RuntimeError, match="no running event loop"):
        total([1])
    with pytest.raises(TypeError, match="context: expected an execution context"):
        tff.program.NativeFederatedContext(context)


def test_what_counts_as_server_placed():
    only = tff.program.contains_only_server_placed_data
    assert only(tff.to_type([tff.FederatedType(np.int32, tff.SERVER), tff.SequenceType(np.int32)]))
    assert not only(tff.to_type([np.int32, CLIENTS]))
    assert not only(tff.FunctionType(None, np.int32))


def test_releases_keep_their_order_whenever_their_values_are_ready(tmp_path, caplog):
    memory = tff.program.MemoryReleaseManager()
    managers = [
        memory,
        tff.program.CSVFileReleaseManager(tmp_path / "m.csv"),
        tff.program.LoggingReleaseManager(),
        tff.program.TensorBoardReleaseManager(tmp_path / "board"),
    ]
    group = tff.program.GroupingReleaseManager(managers)
    manager = tff.program.FilteringReleaseManager(group, lambda path: path == ("kept",))
    given = [Later(1, turns=30), Later(None), Later(3), 4]

    async def program():
        releases = (
            manager.release({"kept": value, "dropped": Later(None)}, key)
            for key, value in enumerate(given, 1)
        )
        return await asyncio.gather(*releases, return_exceptions=True)

    with caplog.at_level(logging.INFO, "fedcore.program"):
        errors = asyncio.run(program())
    assert [type(error) for error in errors if error] == [ArithmeticError]
    assert list(memory.values().items()) == [(key, {"kept": key}) for key in (1, 3, 4)]
    rows = list(csv.reader((tmp_path / "m.csv").read_text().splitlines()))
    assert rows == [["key", "kept"], ["1", "1"], ["3", "3"], ["4", "4"]]
    assert "Later" not in caplog.text and caplog.text.count("kept") == 3
    (events,) = (tmp_path / "board").iterdir()
    assert events.read_bytes().count(b"kept") == 3


def test_a_checkpoint_of_references_is_that_of_their_values(tmp_path):
    waited, plain = (tff.program.FileProgramStateManager(tmp_path / name) for name in "ab")
    source = tff.program.ClientIdDataSource(list("abcdef"), seed=1)

    async def program():
        iterator = source.iterator()
        saving = asyncio.ensure_future(waited.save({"n": Later(5, 9), "at": iterator}, 1))
        await asyncio.sleep(0)
        iterator.select(2)
        await saving
        await plain.save({"n": np.int32(5), "at": source.iterator()}, 1)
        return await waited.load_latest({"n": total([1]), "at": iterator})

    state, version = run(program())
    assert (state["n"], version) == (5, 1)
    first, second = ((tmp_path / name / "program_state_1.npz").read_bytes() for name in "ab")
    assert first == second


@pytest.mark.slow
def test_an_async_program_needs_no_tensorflow():
    script = """
import asyncio, sys
import numpy as np
import fedcore as tff
total = tff.federated_computation(tff.federated_sum, tff.FederatedType(np.int32, tff.CLIENTS))
context = tff.backends.native.create_async_local_cpp_execution_context()
tff.framework.set_default_context(tff.program.NativeFederatedContext(context))
manager = tff.program.MemoryReleaseManager()
async def program():
    await manager.release(total([1, 2]), 0)
asyncio.run(program())
assert manager.values() == {0: 3} and "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
