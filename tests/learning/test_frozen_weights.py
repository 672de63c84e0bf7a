"""Weights that no round changes are held once, by a process's states and by its checkpoints."""

import keras
import numpy as np
import pytest

import fedcore as tff
from fedcore.learning import algorithms
from learning import linear

DATA = linear.datasets(linear.clients(4, 2))


def model_fn():
    middle = [keras.layers.Dense(2048, trainable=False), keras.layers.BatchNormalization()]
    network = keras.Sequential([keras.Input((3,)), *middle, keras.layers.Dense(1)])
    return tff.learning.models.from_keras_model(network, "mse", linear.SPEC)


@pytest.mark.parametrize("is_scaffold", [False, True])
def test_rounds_and_evaluations_share_them_while_statistics_move(is_scaffold):
    sgd, ids = tff.learning.optimizers.build_sgdm(0.001), [[0, 1]] * is_scaffold
    build = algorithms.build_scaffold if is_scaffold else algorithms.build_weighted_fed_avg
    process = build(model_fn, *((0.001, 2) if is_scaffold else (sgd,)))
    first = process.initialize()
    last = process.next(process.next(first, DATA, *ids).state, DATA, *ids).state
    before, after = map(process.get_model_weights, (first, last))
    (kernel, _, mean, _), (same, _, moved, _) = before.non_trainable, after.non_trainable
    assert same is kernel
    assert not np.any(mean) and np.any(moved)
    evaluation = algorithms.build_fed_eval(model_fn)
    state = evaluation.set_model_weights(evaluation.initialize(), after)
    state = evaluation.next(state, DATA).state
    assert state.global_model_weights.non_trainable[0] is kernel
