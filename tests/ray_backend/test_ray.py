"""What needs no cluster, and the one test that runs `on_cluster.py` where it can reach nothing."""

import itertools
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fedcore as tff
from fedcore.backends.ray import shares, worker
from ray_backend import loopback

create = tff.backends.ray.create_ray_execution_context


def test_on_a_cluster_of_two_nodes():
    if not shutil.which("unshare") or subprocess.run(loopback.in_new_namespace("true")).returncode:
        pytest.skip("Ray is started only in a network namespace, and none can be made here.")
    inner = pathlib.Path(__file__).with_name("on_cluster.py")
    command = loopback.in_new_namespace(sys.executable, "-m", "pytest", "-q", str(inner))
    assert subprocess.run(command, timeout=1200).returncode == 0


def test_ray_is_never_started():
    with pytest.raises(RuntimeError, match=r"Call ray\.init"):
        create()
    assert not sys.modules["ray"].is_initialized()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install '\.\[ray\]'"):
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
        ("worker_timeout", float("nan"), ValueError),
        ("evaluator", "quick", ValueError),
    ],
)
def test_bad_options(name, value, error):
    with pytest.raises(error, match=f"{name}: expected"):
        create(**{name: value})


def test_shares_cover_the_cohort_in_order_and_are_balanced():
    rng = np.random.default_rng(0)
    for _ in range(300):
        clients, workers = int(rng.integers(1, 60)), int(rng.integers(1, 9))
        sizes = np.floor(rng.pareto(2, clients) * 20)
        found = shares.balance([sizes], clients, workers)
        assert list(itertools.chain(*found)) == list(range(clients))
        assert len(found) == min(clients, workers)
        largest = max(sizes[share].sum() for share in found)
        assert largest <= 1.1 * sizes.sum() / workers + 2 * sizes.max()


def test_a_huge_client_gets_a_worker_and_unknown_sizes_count_as_average():
    huge = np.array([1000.0, 1, 1, 1, 1])
    assert shares.balance([huge], 5, 3) == [range(1), range(1, 3), range(3, 5)]
    unknown = np.array([2, 2, np.nan, np.nan])
    assert shares.balance([unknown, np.full(4, np.nan)], 4, 2) == [range(2), range(2, 4)]


def test_a_workers_cache_drops_what_was_used_longest_ago():
    cache = worker._Cache(10)
    for key in range(3):
        cache.add(key, str(key), 5)
    assert cache.touch(0)
    cache.trim()
    assert cache.items == {0: "0", 2: "2"}
