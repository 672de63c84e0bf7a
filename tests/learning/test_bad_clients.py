"""Clients whose updates are not finite, and datasets that never end."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.aggregators import MedianFactory, TrimmedMeanFactory
from fedcore.learning import algorithms

SGD = tff.learning.optimizers.build_sgdm(0.5)


def client(label):
    """One step of `SGD` takes the weight from 0 to `label`."""
    return tf.data.Dataset.from_tensors((np.float32([[1]]), np.float32([[label]])))


def model_fn():
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    network = keras.Sequential([keras.Input((1,)), layer])
    return tff.learning.models.from_keras_model(network, "mse", client(0).element_spec)


def weight_after(process, clients):
    return process.next(process.initialize(), clients).state.global_model_weights[0][0].item()


def unweighted(aggregator):
    return algorithms.build_unweighted_fed_avg(model_fn, SGD, model_aggregator=aggregator)


def weighted(aggregator):
    aggregator = tff.aggregators.as_weighted_aggregator(aggregator)
    return algorithms.build_weighted_fed_prox(model_fn, 1.0, SGD, model_aggregator=aggregator)


@pytest.mark.parametrize(
    ("build", "aggregator", "expected"),
    [
        (unweighted, MedianFactory(), 3),
        (weighted, TrimmedMeanFactory(0.25), 3),
        (unweighted, tff.aggregators.clipping_factory(3.0, MedianFactory()), 2.5),
    ],
)
def test_they_have_no_vote(build, aggregator, expected):
    process, bad = build(aggregator), [client(np.nan), client(np.inf)] * 3
    with pytest.warns(RuntimeWarning, match="dropped the updates of 6 of its clients"):
        assert weight_after(process, [*map(client, (1, 2, 4, 9)), *bad]) == expected
    with pytest.warns(RuntimeWarning, match="updates of 6 of"):
        assert weight_after(process, bad) == 0


def test_each_round_warns_at_the_line_that_ran_it():
    process = algorithms.build_fed_sgd(model_fn)
    state, empty = process.initialize(), client(1).take(0)
    process.next(state, [client(1), empty])
    with pytest.warns(RuntimeWarning, match="updates of 1 of") as caught:
        for _ in range(2):
            process.next(state, [client(1), empty, client(np.nan)])
    assert [warning.filename for warning in caught] == [__file__] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda: algorithms.build_weighted_fed_avg(model_fn, SGD),
        lambda: algorithms.build_fed_sgd(model_fn),
        lambda: algorithms.build_fed_eval(model_fn),
    ],
)
def test_an_endless_dataset_is_refused(build):
    process = build()
    state = process.initialize()
    process.next(state, [client(1).repeat().take(3)])
    for endless in (client(1).repeat(), client(1).repeat().shuffle(2).map(lambda x, y: (x, -y))):
        with pytest.raises(ValueError, match=r"^client 2, dataset: expected one that ends"):
            process.next(state, [client(1), client(2), endless, client(3)])
