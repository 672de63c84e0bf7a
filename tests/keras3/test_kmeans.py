"""A centroid is the mean of its points, and stays where it is without any."""

import numpy as np
import pytest

import fedcore as tff


def started(counts, **options):
    process = tff.learning.algorithms.build_fed_kmeans(2, (1,), **options)
    state = process.set_model_weights(process.initialize(), [[0.1], [10.0]])
    return process, state._replace(finalizer=np.float32(counts))


def assert_state(state, centroids, counts):
    np.testing.assert_array_equal(state.global_model_weights[:, 0], np.float32(centroids))
    np.testing.assert_array_equal(state.finalizer, counts)


def test_a_count_of_zero_keeps_its_centroid_until_it_gets_points():
    process, state = started([0, 0])
    state = process.next(state, [[[11.0], [13.0]]]).state
    assert_state(state, [0.1, 12], [0, 2])
    assert_state(process.next(state, [[[3.0]]]).state, [3, 12], [1, 2])


@pytest.mark.parametrize("factory", [None, tff.aggregators.UnweightedMeanFactory()])
def test_an_empty_round_changes_nothing(factory):
    process, state = started([0, 3], sum_aggregator=factory)
    for cohort in ([], [[]]):
        assert_state(process.next(state, cohort).state, [0.1, 10], [0, 3])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "factory", [None, tff.aggregators.MedianFactory(), tff.aggregators.UnweightedMeanFactory()]
)
def test_a_dropped_client_leaves_every_count(factory, bad):
    process, state = started([1, 1], sum_aggregator=factory)
    with pytest.warns(RuntimeWarning, match="left out 1"):
        output = process.next(state, [[[12.0]], [[1.0], [bad]]])
    assert_state(output.state, [0.1, 11], [1, 2])
    assert output.metrics["client_work"]["num_examples"] == 1


def test_a_count_past_float32s_integers_does_not_push_its_centroid():
    process, state = started([1, 2**24])
    assert_state(process.next(state, [[[10.0]]]).state, [0.1, 10], [1, 2**24])
