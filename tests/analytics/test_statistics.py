import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from analytics.recorded import TREES, batches
from shorthand import mapped, on_both_evaluators

data_processing = tff.analytics.data_processing
count_distinct = tff.analytics.count_distinct
analytic_gauss_stddev = tff.analytics.differential_privacy.analytic_gauss_stddev


def test_data_processing_works_inside_a_computation():
    @tff.tensorflow.computation(tff.SequenceType(tff.TensorType(np.str_, [None])))
    def summarise(words):
        capped = data_processing.get_capped_elements(words, 3)
        return capped, data_processing.get_top_multi_elements(words, 1)

    found = on_both_evaluators(mapped(summarise), [batches(TREES, 5), batches([])])
    assert [[list(words) for words in client] for client in found] == [
        [[b"yew", b"oak", b"elm"], [b"elm"] * 3],
        [[], []],
    ]


@pytest.mark.parametrize(
    ("name", "arguments", "error", "text"),
    [
        ("get_all_elements", lambda: [batches(TREES).unbatch()], ValueError, "vectors"),
        ("get_all_elements", lambda: [batches(TREES).repeat()], ValueError, "endless"),
        ("get_all_elements", lambda: [batches(TREES), 0], ValueError, "string_max_bytes"),
        ("get_unique_elements", lambda: [tf.data.Dataset.range(2).batch(1)], TypeError, "strings"),
        ("get_top_elements", lambda: [batches(TREES), 0], ValueError, "max_user_contribution"),
        ("get_capped_elements", lambda: [batches(TREES), 1, 0], ValueError, "batch_size"),
        ("to_stacked_tensor", lambda: [batches(TREES)], ValueError, "drop_remainder"),
        ("to_stacked_tensor", lambda: [TREES], TypeError, "ds"),
    ],
)
def test_data_processing_refuses_bad_input(name, arguments, error, text):
    with pytest.raises(error, match=text):
        getattr(data_processing, name)(*arguments())


def test_a_histogram_needs_a_value_for_each_key():
    with pytest.raises(ValueError, match="histogram_values"):
        tff.analytics.histogram_processing.threshold_histogram(["oak"], [1.0, 2.0], 1.0)


def test_sketches_keep_the_highest_rank_and_refuse_what_is_out_of_range():
    greatest = count_distinct.build_federated_secure_max_computation()
    tff.test.assert_not_contains_unsecure_aggregation(greatest)
    ranks = np.arange(32) % 29
    np.testing.assert_array_equal(greatest([ranks, ranks[::-1]]), np.maximum(ranks, ranks[::-1]))
    with pytest.raises(
        ValueError, match="client 1, sketch: expected values from 0 to 28, found 29"
    ):
        greatest([ranks, ranks + 1])
    with pytest.raises(ValueError, match=r"hashes: .* found -1"):
        count_distinct.build_client_hyperloglog_computation()([5, -1])


@pytest.mark.parametrize(("epsilon", "delta"), [(0.01, 0.5), (1, 1e-5), (1, 1e-20), (500, 1e-9)])
def test_the_noise_spends_exactly_delta(epsilon, delta):
    stddev = analytic_gauss_stddev(epsilon, delta, 3) / 3
    # The integral of how far one neighbour's density exceeds exp(epsilon) times the other's.
    points, step = np.linspace(-40 * stddev, 1 + 40 * stddev, 400_001, retstep=True)
    first, second = (-(((points - mean) / stddev) ** 2) / 2 for mean in (0, 1))
    excess = np.maximum(np.exp(first) - np.exp(epsilon + second), 0)
    assert excess.sum() * step / (stddev * np.sqrt(2 * np.pi)) == pytest.approx(delta, 1e-4, 0)


def test_a_loose_tolerance_only_adds_noise():
    exact = analytic_gauss_stddev(1, 0.1, 1, tol=1e-300)
    assert exact <= analytic_gauss_stddev(1, 0.1, 1, tol=0.01) <= 1.01 * exact


@pytest.mark.parametrize("arguments", [(0, 0.1, 1), (501, 0.1, 1), (1, 1, 1), (1, 0.1, 0)])
def test_privacy_parameters_are_checked(arguments):
    with pytest.raises(ValueError, match="expected a"):
        analytic_gauss_stddev(*arguments)


@pytest.mark.parametrize("use_secagg", [False, True])
def test_distinct_counts_are_near_the_size_of_the_set(use_secagg):
    count = count_distinct.create_federated_hyperloglog_computation(use_secagg=use_secagg)
    assert count([]) == count([[]]) == 0
    for size, error in [*((n, 0) for n in range(1, 11)), (80, 0.06), (1000, 0.08), (30_000, 0.5)]:
        words = [f"word {number}" for number in range(size)]
        halves = (words[: size * 2 // 3], words[size // 3 :])
        assert count(list(halves)) == pytest.approx(size, rel=error)


def test_a_limit_below_one_batch_is_refused():
    with pytest.raises(ValueError, match="max_user_contribution: expected at least the batch_size"):
        data_processing.get_capped_elements(batches(TREES, 4), 3, 4)
    with pytest.raises(ValueError, match="max_words_per_user: expected at least the batch_size"):
        tff.analytics.heavy_hitters.iblt.build_iblt_computation(max_words_per_user=3, batch_size=4)
