"""Each algorithm is written once: an eager model gets from it what a Keras model does."""

import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest

import fedcore as tff
from fedcore.learning import algorithms, templates
from learning import eager, linear

ROWS = linear.clients(5, 0, 2, 8)
DATA = eager.batched(ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("name", eager.BUILDERS)
def test_an_eager_model_trains_as_the_same_keras_model(name):
    weights, metrics = eager.run(eager.BUILDERS[name](eager.Linear()), DATA)
    expected, of_keras = eager.run(eager.BUILDERS[name](linear.model_fn), linear.datasets(ROWS))
    np.testing.assert_allclose(weights.trainable[0], expected.trainable[0], rtol=1e-4, atol=1e-6)
    assert metrics == pytest.approx({**of_keras, "rmse": of_keras["loss"] ** 0.5}, rel=1e-4)


def test_a_bad_client_is_dropped_and_an_integer_statistic_is_rounded():
    bad = [(np.full((1, 3), np.nan, np.float32), np.ones((1, 1), np.float32))]
    process = algorithms.build_weighted_fed_avg(eager.Linear, eager.SGD)
    with pytest.warns(match="dropped the updates of 1"):
        weights, metrics = eager.run(process, [bad, DATA[0], DATA[2], DATA[2]], 1)
    ends = [linear.descend(np.zeros((3, 1)), ROWS[i], 0.05)[0] for i in (0, 2)]
    np.testing.assert_allclose(weights.trainable[0], np.average(ends, 0, [5, 4]), rtol=1e-5)
    assert (metrics["num_examples"], weights.non_trainable) == (9, [round((5 * 3 + 4 * 1) / 9)])


def test_both_evaluations_give_nan_without_examples():
    model = eager.Linear()
    found = algorithms.build_per_client_eval(model)(eager.ModelWeights.from_model(model), DATA)
    losses = [np.mean(y**2) if len(y) else np.nan for _, y in ROWS]
    np.testing.assert_allclose([found["loss"], found["rmse"] ** 2], [losses] * 2, rtol=1e-5)
    process = algorithms.build_fed_eval(model)
    state, _ = process.next(process.initialize(), DATA)
    current, total = process.next(state, [[]]).metrics["client_work"]["eval"].values()
    assert np.isnan(current["rmse"])
    assert (current["num_examples"], total["num_examples"]) == (0, 15)


def test_a_finalizer_for_a_model_runs_plain_python_and_a_rate_may_change_its_class():
    def reject(state, update):
        return bool(np.linalg.norm(update[0]) > 2), {"largest": np.max(update[0])}

    model = eager.Linear()
    finalizer = templates.build_apply_optimizer_finalizer(eager.Signs(), model, reject)
    for size, moved in ((1, -0.1), (2, 0)):
        update = [np.full((3, 1), size, np.float32)]
        output = finalizer.next(finalizer.initialize(), model.first_weights(), update)
        np.testing.assert_allclose(output.result.trainable[0], moved)
        assert output.measurements == {"largest": size}
    rates = {0: 0, 1: np.float64(0.05)}
    process = algorithms.build_weighted_fed_avg(model, eager.SGD, client_learning_rate_fn=rates.get)
    expected, _ = linear.descend(np.zeros((3, 1)), ROWS[0], 0.05)
    np.testing.assert_allclose(eager.run(process, DATA[:1])[0].trainable[0], expected, rtol=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda model: algorithms.build_fed_recon(model, loss_fn=lambda: None),
        lambda model: algorithms.build_fed_recon_eval(lambda: model, loss_fn=lambda: None),
        lambda model: algorithms.build_personalization_eval_computation(model, {}, print),
    ],
)
def test_tensorflows_own_algorithms_refuse_other_models(build):
    with pytest.raises(TypeError, match=r"(FedRecon|personalization\w+) runs only TensorFlow"):
        build(eager.Linear())


@pytest.mark.slow
def test_no_algorithm_loads_a_framework():
    script = """
import sys, numpy as np, fedcore as tff
from learning import eager
data = eager.batched([(np.ones((3, 3), np.float32), np.ones((3, 1), np.float32))] * 2)
for build in eager.BUILDERS.values():
    assert eager.run(build(eager.Linear()), data)[1]["loss"] < 1
evaluation = tff.learning.algorithms.build_fed_eval(eager.Linear())
evaluation.next(evaluation.initialize(), data)
mean = tff.learning.metrics.sum_then_finalize({"mean": lambda x: max(x[0] / x[1], 0)})
kind = tff.FederatedType({"mean": [np.float32] * 2}, tff.CLIENTS)
assert tff.federated_computation(lambda x: mean(x), kind)([{"mean": [1.0, 2.0]}]) == {"mean": 0.5}
assert not {"tensorflow", "keras", "torch", "jax"} & set(sys.modules)
"""
    folders = (pathlib.Path(path).parents[1] for path in (tff.__file__, __file__))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300, env=environment)
