"""What needs no cluster, and the test that runs the other files where they can reach nothing."""

import itertools
import os
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from backends.ray_cluster import loopback
from fedcore.backends.ray import balancing, parcels, pools, worker
from shorthand import needs_jax

pytestmark = pytest.mark.slow

create = tff.backends.ray.create_ray_execution_context


@pytest.mark.parametrize(
    "file",
    [
        "on_cluster.py",
        pytest.param("jax_models.py", marks=needs_jax),
        "torch_models.py",
        "on_uneven_workers.py",
        "without_tensorflow.py",
    ],
)
def test_on_a_cluster_of_two_nodes(file):
    if not shutil.which("unshare") or subprocess.run(loopback.in_new_namespace("true")).returncode:
        give_up = pytest.fail if os.environ.get("FEDCORE_REQUIRE_CLUSTER") else pytest.skip
        give_up("Ray is started only in a network namespace, and none can be made here.")
    inner = pathlib.Path(__file__).with_name(file)
    command = loopback.in_new_namespace(sys.executable, "-m", "pytest", "-q", str(inner))
    assert subprocess.run(command, timeout=1200).returncode == 0


@pytest.mark.parametrize(
    ("required", "outcome"), [("1", pytest.fail.Exception), ("", pytest.skip.Exception)]
)
def test_ci_fails_where_a_developer_skips(monkeypatch, required, outcome):
    monkeypatch.setenv("FEDCORE_REQUIRE_CLUSTER", required)
    monkeypatch.setattr(loopback, "in_new_namespace", lambda *command: ["false"])
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as raised:
        test_on_a_cluster_of_two_nodes("on_cluster.py")
    assert raised.type is outcome


def test_ray_is_never_started():
    with pytest.raises(RuntimeError, match=r"Call ray\.init"):
        create()
    assert not sys.modules["ray"].is_initialized()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"fedcore\[ray\]"):
        create()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("num_workers", 0, ValueError),
        ("num_workers", 2.0, TypeError),
        ("num_cpus_per_worker", 0, ValueError),
        ("num_cpus_per_worker", 1.5, ValueError),
        ("num_gpus_per_worker", -1, ValueError),
        ("num_gpus_per_worker", True, TypeError),
        ("num_gpus_per_worker", 1e-5, ValueError),
        ("worker_timeout", float("nan"), ValueError),
        ("evaluator", "quick", ValueError),
    ],
)
def test_bad_options(name, value, error):
    with pytest.raises(error, match=f"{name}: expected"):
        create(**{name: value})


@pytest.mark.parametrize(
    ("cpus", "gpus", "node", "workers"),
    [
        (1, 0.4, {"CPU": 64, "GPU": 2}, 4),
        (1, 0.6, {"CPU": 64, "GPU": 8}, 8),
        (1, 1 / 3, {"CPU": 64, "GPU": 2}, 6),
        (1, 0.1, {"CPU": 64, "GPU": 3}, 30),
        (1, 0.25, {"CPU": 3, "GPU": 2}, 3),
        (1, 2, {"CPU": 64, "GPU": 5}, 2),
        (1, 0.5, {"CPU": 64}, 0),
        (0.4, 0, {"CPU": 2}, 5),
        (1, 0, {"GPU": 2}, 0),
    ],
)
def test_no_worker_is_counted_across_two_gpus(cpus, gpus, node, workers):
    assert pools.Options(None, cpus, gpus, 60).workers_on(node) == workers


@pytest.mark.parametrize(("has_gpu", "variable", "seen"), [(False, "", []), (True, "3", ["gpu"])])
def test_a_worker_sees_a_gpu_only_if_it_reserved_one(monkeypatch, has_gpu, variable, seen):
    visible, growing = {"GPU": ["gpu"]}, []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr(tf.config, "get_visible_devices", visible.get)
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda d, kind: visible.update({kind: d}))
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda d, _: growing.append(d))
    worker._limit_gpus(has_gpu)
    worker._limit_tensorflow_gpus(tf, has_gpu)
    assert (os.environ["CUDA_VISIBLE_DEVICES"], visible["GPU"], growing) == (variable, seen, seen)


def shares(measures, workers):
    return balancing.even_shares(balancing.estimate_work(measures, len(measures[0])), workers)


def test_shares_cover_the_cohort_in_order_and_are_balanced():
    rng = np.random.default_rng(0)
    for _ in range(300):
        clients, workers = int(rng.integers(1, 60)), int(rng.integers(1, 9))
        sizes = np.floor(rng.pareto(2, clients) * 20)
        found = shares([sizes], workers)
        assert list(itertools.chain(*found)) == list(range(clients))
        assert len(found) == min(clients, workers)
        largest = max(sizes[share].sum() for share in found)
        assert largest <= 1.1 * sizes.sum() / workers + 2 * sizes.max()


def test_a_huge_client_gets_a_worker_and_unknown_sizes_count_as_average():
    huge = np.array([1000.0, 1, 1, 1, 1])
    assert shares([huge], 3) == [range(1), range(1, 3), range(3, 5)]
    unknown = np.array([2, 2, np.nan, np.nan])
    assert shares([unknown, np.full(4, np.nan)], 2) == [range(2), range(2, 4)]


def test_pieces_cover_a_share_in_order_and_none_is_too_small():
    rng = np.random.default_rng(0)
    for _ in range(300):
        clients, least = int(rng.integers(1, 80)), int(rng.integers(1, 9))
        work = balancing.estimate_work([np.floor(rng.pareto(1, clients) * 20)], clients)
        found = balancing.shrinking_pieces(work, least)
        assert list(itertools.chain(*found)) == list(range(clients))
        assert min(map(len, found)) >= min(least, clients)
        assert (len(found) > 1) == (clients >= 2 * least)


def test_pieces_halve_the_work_that_is_left():
    assert list(map(len, balancing.shrinking_pieces(np.ones(800), 2))) == [400, 200, 100, 100]
    front_loaded = np.array([8.0, 8, *[1] * 16])
    assert list(map(len, balancing.shrinking_pieces(front_loaded, 2))) == [2, 8, 4, 4]


TEN = tf.data.Dataset.range(10)


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: TEN.shuffle(5, seed=seed),
        lambda seed: TEN.shuffle(5, seed=seed).repeat(2).batch(3),
        lambda seed: TEN.concatenate(TEN.shuffle(5, seed=seed)),
        lambda seed: tf.data.Dataset.random(seed, rerandomize_each_iteration=True).take(3),
        lambda seed: tf.data.Dataset.sample_from_datasets([TEN, TEN], seed=seed),
        lambda seed: TEN.map(lambda _: tf.random.uniform([], seed=seed)),
    ],
)
@pytest.mark.parametrize("seed", [None, 0, 7])
def test_a_dataset_has_state_if_it_is_seeded(make, seed):
    # Another test's global seed would seed them all.
    tf.random.set_seed(None)
    variant = tf.data.experimental.to_variant(make(seed))
    assert parcels.wrap(variant).has_state == (seed is not None)


def test_a_workers_cache_drops_what_was_used_longest_ago():
    cache = worker._Cache(10)
    for key in range(3):
        cache.add(key, str(key), 5)
    assert cache.touch(0)
    cache.trim()
    assert cache.items == {0: "0", 2: "2"}
