"""Tests on a real cluster. `test_ray.py` runs them, in this order, in a network namespace."""

import collections
import concurrent.futures
import contextlib
import gc
import os
import pathlib
import re
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from backends.ray_cluster.helpers import RAYS_OWN_WARNINGS, as_local, in_python, process_ids
from shorthand import after, clients, interrupted_after, mapped, needs_jax, server

pytestmark = RAYS_OWN_WARNINGS
local = tff.tensorflow.computation
install = tff.framework.get_context_stack().install
create = tff.backends.ray.create_ray_execution_context
BATCHES = tff.SequenceType(tff.TensorType(np.int64, [None]))


def summed(function):
    return tff.federated_computation(
        lambda x: tff.federated_sum(tff.federated_map(function, x)),
        clients(function.type_signature.parameter),
    )


def elements(datasets):
    return [[element.numpy().tolist() for element in dataset] for dataset in datasets]


def batches(count, start=0):
    return tf.data.Dataset.from_tensor_slices(np.arange(start, start + count)).batch(3)


@local(BATCHES)
def add_up(dataset):
    return dataset.reduce(np.int64(0), lambda total, batch: total + tf.reduce_sum(batch))


total = summed(add_up)


def test_clients_run_on_both_nodes(context):
    def node(_):
        import ray

        return int(ray.get_runtime_context().get_node_id()[:12], 16)

    first, second, third, fourth = mapped(in_python(node))([0] * 4)
    assert first == second != third == fourth


def test_a_worker_that_reserves_no_gpu_is_shown_none(context):
    is_hidden = mapped(in_python(lambda _: os.environ.get("CUDA_VISIBLE_DEVICES") == ""))
    assert is_hidden([0, 0]) == [1, 1]


def test_a_container_keeps_what_cannot_travel(context):
    lock = threading.Lock()

    def count(dataset):
        counts = collections.defaultdict(lambda: lock, n=dataset.reduce(0, lambda n, _: n + 1))
        return counts, dataset.map(lambda x: collections.defaultdict(lambda: lock, x=x))

    data = [tf.data.Dataset.range(size) for size in (1, 2)]
    results = mapped(tff.tensorflow.computation(count, tff.SequenceType(np.int64)))(data)
    assert [(counts["n"], counts["absent"]) for counts, _ in results] == [(1, lock), (2, lock)]


@pytest.mark.parametrize("count", [0, 1, 2, 101])
def test_aggregations_and_two_passes(context, count):
    distance = local(lambda a, b: (a - b) ** 2, np.float32, np.float32)

    @tff.federated_computation(clients(np.float32), clients(np.int32), clients(np.str_))
    def statistics(x, n, text):
        mean = tff.federated_mean(x)
        distances = tff.federated_map(distance, (x, tff.federated_broadcast(mean)))
        extremes = tff.federated_min(n), tff.federated_max(x)
        shouts = tff.federated_map(local(lambda s: tf.strings.upper(s), np.str_), text)
        return tff.federated_sum(n), extremes, tff.federated_mean(distances), distances, shouts

    rng = np.random.default_rng(count)
    numbers = rng.integers(-(2**24), 2**24, count, np.int32)
    as_local(statistics, rng.random(count, np.float32), numbers, [f"a{n}" for n in numbers])


def test_only_the_whole_total_must_fit(context):
    kind = tff.FederatedType(np.int64, tff.CLIENTS)
    total = tff.federated_computation(lambda x: tff.federated_sum(x), kind)
    assert total([2**62] * 4 + [-(2**62)] * 3 + [5]) == 2**62 + 5
    with pytest.raises(OverflowError, match="int64"):
        total([2**62, 0, 0, 2**62])


def test_a_zero_that_is_not_neutral_counts_once(context):
    add, same = local(lambda a, b: a + b), local(lambda a: a)
    total = tff.federated_computation(
        lambda x: tff.federated_aggregate(x, 100, add, add, same),
        tff.FederatedType(np.int32, tff.CLIENTS),
    )
    with pytest.warns(RuntimeWarning, match="two `zero`s"):
        assert total([1, 2, 3, 4]) == 110


def test_secure_sums_are_exact_and_checked(context):
    kind = clients(tff.TensorType(np.int32, [2000]))
    bounded = tff.federated_computation(lambda x: tff.federated_secure_sum(x, 2**30), kind)
    modular_sum = tff.backends.mapreduce.federated_secure_modular_sum
    modular = tff.federated_computation(lambda x: modular_sum(x, 1009), kind)
    values = np.random.default_rng(0).integers(0, 2**20, (9, 2000), np.int32)
    np.testing.assert_array_equal(bounded(list(values)), values.sum(0))
    np.testing.assert_array_equal(modular(values), values.sum(0) % 1009)
    for client in (7, 2):
        values[client, 5] = -1
        with pytest.raises(ValueError, match=rf"^client {client}, .*\[5\].*found -1"):
            bounded(values)
    # Neither worker's own total overflows.
    with pytest.raises(OverflowError, match="wider dtype"):
        bounded(np.full((2, 2000), 2**30, np.int32))


def test_an_error_keeps_its_class_and_names_the_first_client(context):
    divide = summed(local(lambda x: 12 // x, np.int32))
    for values, client in ([1, 2, 3, 4, 0, 0], 4), ([1, 2, 0, 0, 0, 0], 2):
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"client {client}, ") as caught:
            divide(values)
        assert type(caught.value) is tf.errors.InvalidArgumentError
    assert divide([1, 2]) == 18


def test_datasets_of_every_kind(context):
    shuffled = tf.data.Dataset.range(20).shuffle(20).batch(4)
    data = [batches(7), shuffled, batches(0), batches(30).map(lambda x: x * 2), shuffled]
    assert as_local(total, data) == 21 + 190 + 870 + 190
    assert total([[[1, 2], [3]], [], [[4]]]) == 10
    second = local(lambda d: next(iter(d.skip(1))), BATCHES)
    as_local(mapped(second), [batches(4), batches(6, 10), batches(9)])


def test_shares_are_balanced_by_examples(context):
    where = in_python(lambda _: os.getpid())
    ids = mapped(local(lambda d: where(add_up(d)), BATCHES))([batches(n) for n in (90, 30, 30, 30)])
    assert ids[0] != ids[1] == ids[2] == ids[3]


def test_datasets_are_sent_once_and_released(context):
    data = [batches(20_000, start) for start in range(4)]
    before = context.traffic
    expected = total(data)
    first = context.traffic
    assert total(data) == expected
    assert first.to_workers - before.to_workers > 4 * 160_000
    assert context.traffic.stored == first.stored
    assert context.traffic.to_workers - first.to_workers < 4000
    assert total(data[::-1]) == expected
    assert context.traffic.stored == first.stored

    store = context._pool.store
    gc.collect()
    held = len(store._entries)
    del data
    gc.collect()
    assert len(store._entries) == held - 4


def test_a_broadcast_is_stored_once_for_two_passes(context):
    model = tff.TensorType(np.float32, [50_000])
    score = local(lambda w, x, shift: tf.reduce_sum(w * x) - shift, model, np.float32, np.float32)

    @tff.federated_computation(server(model), clients(np.float32))
    def twice(weights, x):
        weights = tff.federated_broadcast(weights)
        mean = tff.federated_mean(tff.federated_map(score, (weights, x, x)))
        return tff.federated_map(score, (weights, x, tff.federated_broadcast(mean)))

    as_local(twice, np.ones(50_000, np.float32), [1.0, 2.0, 4.0, 5.0])
    before = context.traffic.stored
    twice(np.zeros(50_000, np.float32), [1.0, 2.0])
    assert 200_000 < context.traffic.stored - before < 202_000


@pytest.mark.parametrize("fits", [True, False])
def test_array_backed_data(context, fits, tmp_path, monkeypatch):
    np.save(tmp_path / "rows.npy", np.arange(100_000))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    data = tff.simulation.datasets.ClientData.from_arrays(rows, np.arange(100_000) % 1000)
    cohorts = data.as_data_source(batch_size=8, shuffle=True, seed=0).iterator()
    total([batches(1)])
    if not fits:
        monkeypatch.setattr(context._pool, "max_array_bytes", 100_000)
    before = context.traffic.stored
    for _ in range(3):
        as_local(total, cohorts.select(9))
    assert (context.traffic.stored - before) // 10**6 == fits
    first = mapped(local(lambda d: next(iter(d)), BATCHES))
    as_local(first, cohorts.select(5))


def test_sequences_as_broadcasts_results_and_state(context):
    scale = local(lambda d, k: d.map(lambda x: x * k), BATCHES, np.int64)

    @tff.federated_computation(server(BATCHES), clients(np.int64))
    def scaled(dataset, k):
        return tff.federated_map(scale, (tff.federated_broadcast(dataset), k))

    assert elements(scaled(batches(4), [1, 3])) == [[[0, 1, 2], [3]], [[0, 3, 6], [9]]]

    join = local(lambda a, b: a.concatenate(b), BATCHES, BATCHES)
    nothing = local(lambda: batches(0))

    @tff.federated_computation(clients(BATCHES))
    def joined(datasets):
        return tff.federated_aggregate(datasets, nothing(), join, join, local(lambda d: d, BATCHES))

    assert elements([joined([[[1]], [[2], [3]], [[4, 5]]])]) == [[[1], [2], [3], [4, 5]]]
    assert elements([joined([batches(1), batches(2), batches(1, 7)])]) == [[[0], [0, 1], [7]]]


def test_lookup_tables(context):
    def table():
        entries = tf.lookup.KeyValueTensorInitializer(["a", "b"], np.array([1, 2], np.int64))
        return tf.lookup.StaticHashTable(entries, -1)

    outside = table()
    both = local(lambda s: (outside.lookup(s), table().lookup(s)), np.str_)
    assert mapped(both)(["b", "z", "a"]) == [(2, 2), (-1, -1), (1, 1)]


def test_python_functions_see_what_they_close_over_now(context):
    settings = {"factor": 2}

    @local(np.int64)
    def scale(x):
        return tf.reshape(tf.py_function(lambda v: v * settings["factor"], [x], tf.int64), [])

    comp = summed(scale)
    assert comp([1, 2]) == 6
    stored = context.traffic.stored
    assert comp([1, 2]) == 6
    assert context.traffic.stored == stored
    settings["factor"] = 3
    assert comp([1, 2]) == 9


@needs_jax
def test_a_map_in_jax_runs_in_the_driver(context):
    with pytest.warns(RuntimeWarning, match="runs in the driver.*written in JAX"):
        assert summed(tff.jax.computation(lambda x: x + 1, np.int64))([1, 2]) == 5


def test_what_cannot_leave_runs_in_the_driver_with_one_warning(context):
    variable = tf.Variable(np.int64(5))
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 5)
    lock = threading.Lock()
    spec = tf.TensorSpec([None], tf.int64)
    generated = tf.data.Dataset.from_generator(lambda: [[4, 6]], output_signature=spec)
    for comp, argument, reason in (
        (summed(local(lambda x: x + variable, np.int64)), [0, 0], "variable"),
        (
            summed(local(lambda x: tf.reshape(table.lookup(x), []), np.int64)),
            [0, 0],
            "mutable table",
        ),
        (summed(in_python(lambda _: 5 + lock.locked())), [0, 0], "cannot be pickled"),
        (summed(add_up), [batches(1), generated], "from_generator"),
        (summed(add_up), [batches(1).map(lambda x: x + variable)] * 2, "variable"),
        (
            summed(add_up),
            [batches(1).map(lambda x: tf.reshape(table.lookup(x), [-1]))] * 2,
            "mutable table",
        ),
    ):
        with pytest.warns(RuntimeWarning, match=f"runs in the driver.*{reason}"):
            assert comp(argument) == 10
        assert comp(argument) == 10


def test_calls_from_several_threads(context):
    def call(count):
        with install(context):
            return total([batches(count)] * 3)

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(call, range(12))) == [3 * sum(range(n)) for n in range(12)]


def test_ctrl_c_stops_the_workers_loops(context):
    @local(np.int64)
    def spin(x):
        return tf.while_loop(lambda i: i > 0, lambda i: (i + 1,), (x,))[0]

    comp, before = summed(spin), process_ids([0, 0])
    assert comp([0, 0]) == 0
    with interrupted_after(1):
        comp([1, 1])
    # A worker whose loop went on would have to be restarted.
    assert process_ids([0, 0]) == before


def test_a_death_loses_no_client_and_repeats_no_random_number(context, tmp_path):
    marker = tmp_path / "died"

    def die_once(x):
        if x == 10 and not marker.exists():
            marker.touch()
            os._exit(1)
        return x

    draw = mapped(local(lambda _: tf.random.uniform([], 0, 2**62, tf.int64, seed=1), np.int64))
    numbers, before = draw([0] * 4), process_ids([0, 0])
    fragile = in_python(die_once)
    comp = summed(local(lambda d: fragile(add_up(d)), BATCHES))
    data = [batches(1, start) for start in range(12)]
    assert comp(data[:10]) == 45
    assert comp(data) == 66
    after = process_ids([0, 0])
    assert (after[0] == before[0], after[1] == before[1]) == (True, False)
    assert len({*numbers, *draw([0] * 4)}) == 8


def test_a_client_that_always_kills_its_worker_is_an_error(context):
    comp = summed(in_python(lambda x: os._exit(1) if x == 3 else x))
    with pytest.raises(RuntimeError, match=r"clients 2 to 3.*dies each time"):
        comp([0, 1, 2, 3])
    assert comp([1, 2]) == 3


def test_a_lost_nodes_share_goes_to_another_worker(context, cluster, monkeypatch):
    nodes, _ = cluster
    slow = summed(in_python(lambda x: time.sleep(x) or 1))
    assert slow([0, 0]) == 2
    monkeypatch.setitem(vars(context._pool.options), "worker_timeout", 4)
    with (
        pytest.warns(RuntimeWarning, match="Another takes them"),
        after(0.5, nodes.remove_node, *nodes.worker_nodes, False),
    ):
        assert slow([2, 2]) == 2
    assert total([batches(3), batches(4)]) == 9
    context.close()
    with pytest.raises(RuntimeError, match="closed"):
        total([batches(3)])


def test_the_manual(cluster):
    import ray

    # The page asks for all the workers that fit, so Ray must know of the lost node.
    while sum(node["Alive"] for node in ray.nodes()) > 1 + len(cluster[0].worker_nodes):
        time.sleep(0.5)
    page = (pathlib.Path(__file__).parents[3] / "docs" / "ray.md").read_text("utf-8")
    (block,) = re.findall(r'^```python title="needs Ray"\n(.*?)^```', page, re.M | re.S)
    exec(block, {"__name__": "__main__"})


def test_workers_that_can_never_be_placed(cluster):
    with pytest.raises(RuntimeError, match="No node"):
        create(num_gpus_per_worker=1)
    with pytest.warns(RuntimeWarning, match="room for 0 of the 1"):
        hopeless = create(num_workers=1, num_cpus_per_worker=64, worker_timeout=0.5)
    with (
        contextlib.closing(hopeless),
        install(hopeless),
        pytest.warns(RuntimeWarning, match="has not started"),
        pytest.raises(RuntimeError, match="No Ray worker"),
    ):
        total([batches(3)])


def test_a_new_connection_gets_new_workers(cluster):
    import ray

    data = [batches(3), batches(4)]
    with contextlib.closing(create(num_workers=1, evaluator="plain")) as made, install(made):
        secure = tff.federated_computation(
            lambda x: tff.federated_secure_sum(x, 1), clients(np.int32)
        )
        with pytest.raises(NotImplementedError, match="federated_secure_sum"):
            secure([1])
        assert total(data) == 9
        ray.shutdown()
        with pytest.raises(RuntimeError, match=r"Call ray\.init"):
            total(data)
        assert not ray.is_initialized()
        cluster[1]()
        assert total(data) == 9
