"""The partitioners' guarantees, distributions and streams."""

import decimal
import fractions
import functools

import ml_dtypes
import numpy as np
import pandas as pd
import pytest

from fedcore.simulation.datasets import dirichlet_partition, iid_partition, shard_partition

LABELS = np.arange(12) % 3


def table(owners, labels):
    counts = np.zeros((owners.max() + 1, labels.max() + 1), int)
    np.add.at(counts, (owners, labels), 1)
    return counts


@pytest.mark.parametrize("seed", range(30))
def test_every_row_has_a_client_and_every_client_a_row(seed):
    random = np.random.default_rng(seed)
    labels = random.integers(0, 5, random.integers(2, 60))
    clients = len(labels) if seed % 5 == 0 else random.integers(1, len(labels))
    alpha = [5e-324, 1e-3, 1, 1e308][seed % 4]
    per_client = len(labels) // clients
    even = iid_partition(len(labels), clients, seed=seed)
    shards = shard_partition(labels, clients, shards_per_client=per_client, seed=seed)
    for owners in even, shards, dirichlet_partition(labels, clients, alpha=alpha, seed=seed):
        assert owners.shape == labels.shape and owners.dtype == np.int64
        assert np.unique(owners).tolist() == list(range(clients))
    assert np.ptp(np.bincount(even)) <= 1 and np.ptp(np.bincount(shards)) <= per_client


def test_iid_clients_see_the_whole_distribution():
    labels = np.repeat(np.arange(10), 10_000)
    counts = table(iid_partition(len(labels), 100, seed=0), labels)
    # Chi-squared with 891 degrees of freedom has a deviation of 42.
    assert abs(((counts - 100) ** 2).sum() / 100 - 891) < 170


@pytest.mark.parametrize("alpha", [0.05, 0.5, 5, 500])
def test_a_labels_counts_are_dirichlet_multinomial(alpha):
    labels, random = np.tile(np.arange(4000), 40), np.random.default_rng(0)
    counts = table(dirichlet_partition(labels, 5, alpha=alpha, seed=1), labels).T
    expected = random.multinomial(40, random.dirichlet([alpha] * 5, 40_000))
    assert counts.var() == pytest.approx(8 * 0.8 * (40 + 5 * alpha) / (1 + 5 * alpha), rel=0.05)
    np.testing.assert_allclose(np.sort(counts).mean(0), np.sort(expected).mean(0), atol=0.4)
    np.testing.assert_allclose(counts.mean(0), 8, atol=0.8)


def test_dirichlet_does_not_follow_the_order_of_the_rows():
    labels = np.repeat(np.arange(20_000), 6)
    owners = dirichlet_partition(labels, 4, alpha=0.5, seed=0).reshape(-1, 6)
    for a, b in (0, 1), (0, 5), (4, 5):
        assert (owners[:, a] == owners[:, b]).mean() == pytest.approx(1.5 / 3, abs=0.015)


def test_shards_give_each_client_few_labels():
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(10), 600))
    counts = table(shard_partition(labels, 100, seed=0), labels)
    assert (counts.sum(axis=1) == 60).all() and set(counts.ravel()) <= {0, 30, 60}
    assert 80 <= ((counts > 0).sum(axis=1) == 2).sum() < 100


def test_streams_are_fixed():
    assert iid_partition(12, 3, seed=1).tolist() == [1, 0, 0, 2, 2, 2, 0, 1, 2, 0, 1, 1]
    assert dirichlet_partition(LABELS, 3, alpha=0.5, seed=1).tolist() == [
        0,
        2,
        2,
        1,
        0,
        0,
        0,
        2,
        0,
        1,
        0,
        2,
    ]
    assert shard_partition(LABELS, 3, seed=1).tolist() == [2, 0, 2, 2, 0, 0, 1, 1, 0, 1, 1, 2]
    assert iid_partition(12, 3, seed=2**70).tolist() != iid_partition(12, 3, seed=1).tolist()


@pytest.mark.parametrize(
    "labels",
    [LABELS[:, None], LABELS * 1.0, [f"c{x}" for x in LABELS], pd.Series(LABELS, range(12, 0, -1))],
)
def test_labels_in_any_form(labels):
    for deal, options in (dirichlet_partition, {"alpha": 1}), (shard_partition, {}):
        assert (deal(labels, 3, seed=0, **options) == deal(LABELS, 3, seed=0, **options)).all()


def test_boolean_labels():
    expected = shard_partition((LABELS > 0) * 1, 3, seed=0).tolist()
    for labels in LABELS > 0, (LABELS > 0).tolist():
        assert shard_partition(labels, 3, seed=0).tolist() == expected


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: iid_partition(3, 4, seed=0), ValueError, "at most the number of rows, 3"),
        (lambda: iid_partition(3, 0, seed=0), ValueError, "num_clients: expected at least 1"),
        (lambda: iid_partition(3, 1, seed=None), TypeError, "seed: expected"),
        (lambda: shard_partition(LABELS, 7, seed=0), ValueError, "rows, 12, found 14"),
        (lambda: shard_partition(np.eye(4), 2, seed=0), ValueError, r"labels: .*\(4, 4\)"),
        (lambda: shard_partition([1, np.nan], 1, seed=0), ValueError, "labels, row 1: .*missing"),
        (lambda: shard_partition([0.5, None], 1, seed=0), ValueError, "row 1: .*missing"),
        (lambda: shard_partition([0.5, "1"], 1, seed=0), TypeError, "row 1"),
        (lambda: dirichlet_partition(LABELS, 2, alpha=0, seed=0), ValueError, "alpha: expected"),
        (
            lambda: dirichlet_partition(LABELS, 2, alpha=np.nan, seed=0),
            ValueError,
            "alpha: expected",
        ),
        (lambda: dirichlet_partition(LABELS, 2, alpha="1", seed=0), TypeError, "alpha: expected"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.parametrize(
    "convert",
    [
        list,
        np.float16,
        lambda values: values.astype(ml_dtypes.bfloat16)[:, None],
        lambda values: values * 1e300,
        lambda values: [int(x) if x % 1 == 0 else fractions.Fraction(x) for x in values],
        lambda values: [decimal.Decimal(x) for x in values],
        lambda values: pd.Series(values, dtype="Float64"),
        lambda values: pd.Series(values, dtype="category"),
    ],
)
def test_fractional_labels_are_dealt_as_integers_in_the_same_order(convert):
    ranks = np.random.default_rng(0).integers(6, size=60)
    labels = convert(np.array([-10.5, -2.25, 0.5, 2.0, 3.5, 10.5])[ranks])
    for deal in (shard_partition, functools.partial(dirichlet_partition, alpha=0.5)):
        assert deal(labels, 5, seed=1).tolist() == deal(ranks, 5, seed=1).tolist()


def test_a_continuous_target_has_no_classes_to_skew():
    target = np.random.default_rng(0).normal(size=100)
    with pytest.raises(ValueError, match=r"labels: .* 100 distinct values in 100 rows.* bins"):
        dirichlet_partition(target, 4, alpha=0.1, seed=0)
