"""A worker that falls behind hands pieces over. `test_ray.py` runs this in a network namespace."""

import contextlib
import math
import os
import signal

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from backends.ray_cluster.helpers import RAYS_OWN_WARNINGS, as_local, process_ids
from shorthand import assert_same, clients, mapped

pytestmark = [RAYS_OWN_WARNINGS, pytest.mark.usefixtures("context")]
local = tff.tensorflow.computation
BATCHES = tff.SequenceType(tff.TensorType(np.float32, [None]))
INDICES = np.arange(32)
ROWS = np.random.default_rng(0).normal(size=(32, 6)).astype(np.float32)
HELD = 16
LATER_PIECES = [range(30, 32), range(28, 30), range(24, 28)]


class Gate:
    """Keeps the second worker at its first client until it has handed over its later pieces."""

    def __init__(self, folder, monkeypatch):
        self._file, self._monkeypatch = folder / str(HELD), monkeypatch
        self._file.touch()

    def wait(self, index):
        """In TensorFlow's own ops, because a share that calls Python is never cut."""
        deadline = tf.timestamp() + 300

        def is_held(index):
            # With a constant name, TensorFlow would look only once.
            name = f"{self._file.parent}/" + tf.as_string(index)
            is_shut = tf.size(tf.io.matching_files(name)) == 0
            return (index == HELD) & is_shut & (tf.timestamp() < deadline)

        return tf.while_loop(is_held, lambda index: (index,), (index,))[0]

    @contextlib.contextmanager
    def shut(self, before_opening=lambda: None):
        from fedcore.backends.ray.dispatch import Dispatch

        handed, hand_over = [], Dispatch._hand_over

        def note(dispatch, piece):
            hand_over(dispatch, piece)
            if piece in LATER_PIECES and piece not in handed:
                handed.append(piece)
                if handed == LATER_PIECES:
                    before_opening()
                    self._file.touch()

        self._file.unlink()
        with self._monkeypatch.context() as patch:
            patch.setattr(Dispatch, "_hand_over", note)
            yield
        assert handed == LATER_PIECES

    @contextlib.contextmanager
    def nothing_handed_over(self):
        with self._monkeypatch.context() as patch:
            patch.setattr("fedcore.backends.ray.dispatch.PATIENCE_SECONDS", math.inf)
            yield


@pytest.fixture
def gate(tmp_path, monkeypatch):
    return Gate(tmp_path, monkeypatch)


def datasets():
    return [tf.data.Dataset.from_tensor_slices(row).batch(4) for row in ROWS]


def array_backed():
    data = tff.simulation.datasets.ClientData.from_arrays(ROWS.ravel(), np.repeat(INDICES, 6))
    return data.as_data_source(batch_size=4, replace=False, seed=0).iterator().select(32)


def every_aggregation(gate):
    @local(np.int64, BATCHES)
    def work(index, dataset):
        total = dataset.reduce(0.0, lambda total, batch: total + tf.reduce_sum(batch))
        return gate.wait(index), total

    # Adding floats of such different sizes in another order changes the last bits.
    accumulate = local(lambda total, x: total + tf.exp(3 * x), np.float32, np.float32)
    merge = local(lambda a, b: a + b, np.float32, np.float32)
    report = local(lambda total: total, np.float32)

    @tff.federated_computation(clients(np.int64), clients(BATCHES))
    def comp(indices, data):
        made = tff.federated_map(work, (indices, data))
        index, total = made[0], made[1]
        return (
            made,
            tff.federated_sum(made),
            tff.federated_secure_sum(index, 31),
            tff.federated_max(total),
            tff.federated_mean(total),
            tff.federated_aggregate(total, np.float32(0), accumulate, merge, report),
        )

    return comp


@pytest.mark.parametrize("make_data", [datasets, array_backed, lambda: [[row] for row in ROWS]])
def test_who_ran_a_piece_changes_no_bit(gate, make_data):
    comp, data = every_aggregation(gate), make_data()
    with gate.nothing_handed_over():
        expected = as_local(comp, INDICES, data)
    with gate.shut():
        assert_same(comp(INDICES, data), expected, rtol=0)


@pytest.mark.parametrize(("faulty", "first"), [([29, 31], 29), ([19, 31], 19)])
def test_an_error_names_the_first_client_whoever_met_it(gate, faulty, first):
    comp = mapped(local(lambda index, x: gate.wait(index) // x, np.int64, np.int64))
    divisors = np.where(np.isin(INDICES, faulty), 0, 1)
    with gate.shut(), pytest.raises(tf.errors.InvalidArgumentError, match=f"client {first}, "):
        comp(list(zip(INDICES, divisors, strict=True)))


def seeded_draw():
    return tf.cast(tf.random.uniform([], seed=1), BATCHES.element.dtype)


@pytest.mark.parametrize(
    ("draw", "data", "pieces"),
    [
        (lambda: tf.random.uniform([]), tf.data.Dataset.shuffle, 4),
        (lambda: tf.random.uniform([], seed=1), tf.data.Dataset.shuffle, 1),
        (lambda: tf.numpy_function(np.float32, [], tf.float32), tf.data.Dataset.shuffle, 1),
        (lambda: tf.random.uniform([]), lambda d, size: d.shuffle(size, seed=1), 4),
        (lambda: tf.random.uniform([]), lambda d, _: d.map(lambda x: x + seeded_draw()), 4),
    ],
)
def test_a_share_with_state_stays_whole(monkeypatch, draw, data, pieces):
    from fedcore.backends.ray.dispatch import Dispatch

    sent, send = [], Dispatch._send
    monkeypatch.setattr(
        Dispatch, "_send", lambda *args, **rest: sent.append(args[1]) or send(*args, **rest)
    )
    comp = mapped(local(lambda d: next(iter(d)) + tf.reshape(draw(), []), BATCHES))
    comp([data(dataset, 2) for dataset in datasets()])
    assert [len(share.pieces) for share in sent[:2]] == [pieces, pieces]


def test_a_restart_after_handing_over_counts_no_client_twice(gate):
    comp, data = every_aggregation(gate), datasets()
    with gate.nothing_handed_over():
        expected = comp(INDICES, data)
    _, held = process_ids([0, 0])
    with gate.shut(lambda: os.kill(held, signal.SIGKILL)):
        assert_same(comp(INDICES, data), expected, rtol=0)
