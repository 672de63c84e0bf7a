"""Samples of the clients, and statistics of their values."""

import numpy as np
import pytest

import fedcore as tff
from aggregators.running import create, first_round
from shorthand import clients, using

agg = tff.aggregators


def test_a_sample_is_uniform_without_repeats_and_keeps_each_clients_fields_together():
    kind = clients((np.int32, (np.float32, [2])))
    sample = tff.federated_computation(lambda x: agg.federated_sample(x, 300), kind)
    cohort = [(number, np.float32([number, -number])) for number in range(1000)]
    numbers, rows = sample(cohort)
    assert len(set(numbers)) == 300
    np.testing.assert_array_equal(rows, np.stack([numbers, -numbers], 1))
    # Each fifth of the cohort has 60, with a deviation below 6.
    assert abs(np.bincount(numbers // 200, minlength=5) - 60).max() < 32
    assert numbers.tolist() != sorted(numbers)
    assert set(sample(cohort)[0]) != set(numbers)
    assert sample([])[1].shape == (0, 2)


def test_a_reservoir_counts_the_bad_values_of_clients_that_it_does_not_keep():
    process = create(agg.UnweightedReservoirSamplingFactory(2))
    output = first_round(process, [1.0, np.nan, np.inf, np.nan, 2.0])
    assert (len(output.result), output.measurements) == (2, 3)


def test_debug_measurements_are_numpys_weighted_statistics():
    values = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    weights = np.float32([1, 0, 2, 5, 0.5])
    factory = tff.learning.add_debug_measurements(agg.MeanFactory())
    process = factory.create(tff.TensorType(np.float32, [3]), tff.TensorType(np.float32))
    norms, mean = np.linalg.norm(values, axis=1), np.average(values, 0, weights)
    expected = {
        "average_client_norm": np.average(norms, weights=weights),
        "std_dev_client_norm": np.cov(norms, aweights=weights) ** 0.5,
        "server_update_max": mean.max(),
        "server_update_norm": np.linalg.norm(mean),
        "server_update_min": mean.min(),
    }
    found = first_round(process, values, weights).measurements
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert np.isnan(first_round(process, [], []).measurements["std_dev_client_norm"])


def sampler(size, seed):
    return tff.federated_computation(
        lambda x: tff.aggregators.federated_sample(x, size, seed=seed),
        tff.FederatedType(np.int32, tff.CLIENTS),
    )


def test_a_seed_fixes_the_sample_on_any_evaluator():
    clients = np.arange(50, dtype=np.int32)
    first = sampler(9, 3)(clients)
    with using(evaluator="plain"):
        np.testing.assert_array_equal(sampler(9, 3)(clients), first)
    assert len(set(first)) == 9 and set(first) != set(sampler(9, 4)(clients))
    by_round = tff.federated_computation(
        lambda x, seed: tff.aggregators.federated_sample(x, 9, seed=seed),
        tff.FederatedType(np.int32, tff.CLIENTS),
        tff.FederatedType(np.int32, tff.SERVER),
    )
    np.testing.assert_array_equal(by_round(clients, 3), first)
    with pytest.raises(ValueError, match="seed: expected"):
        sampler(9, -1)


def test_a_sample_of_half_a_million_is_uniform():
    found = sampler(500_000, 0)(np.arange(1_000_000, dtype=np.int32))
    assert len(np.unique(found)) == 500_000
    assert abs(np.bincount(found // 100_000) - 50_000).max() < 800
