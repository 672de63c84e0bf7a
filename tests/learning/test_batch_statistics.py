"""BatchNormalization's statistics reach the server, as protected as the updates are."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.ir import nodes
from fedcore.learning import algorithms, models, templates
from fedcore.tracing.computation import node_of
from learning import fitting, linear

pytestmark = pytest.mark.filterwarnings("ignore:This round dropped")
SGD = tff.learning.optimizers.build_sgdm(0.01)
ROWS = linear.clients(2, 6)
COHORT = linear.datasets([*ROWS, [part * np.nan for part in ROWS[0]]])
FIRST = np.array([np.zeros(3), np.ones(3)])
PRIVATE = tff.aggregators.DifferentiallyPrivateFactory(1.0, 2, 1.0)


def network(training=None):
    x = keras.Input((3,))
    options = {} if training is None else {"trainable": training}
    normalised = keras.layers.BatchNormalization(momentum=0.6, **options)(x)
    return keras.Model(x, keras.layers.Dense(1, kernel_initializer="ones")(normalised))


def model_fn(**options):
    return models.from_keras_model(network(**options), "mse", linear.SPEC)


def functional():
    return models.functional_model_from_keras(network(), "mse", linear.SPEC)


def recon_model():
    net = network()
    return models.ReconstructionModel.from_keras_model_and_layers(
        net, global_layers=net.layers[:2], local_layers=net.layers[2:], input_spec=linear.SPEC
    )


def moved(start, x):
    for batch in x.reshape(-1, 2, 3):
        start = 0.6 * start + 0.4 * np.array([batch.mean(0), batch.var(0)])
    return start


def by_hand(factory=None, wrap=lambda work: work, **options):
    first = tff.tensorflow.computation(lambda: models.ModelWeights.from_model(model_fn()))
    kind, weighting = first.type_signature.result, tff.learning.ClientWeighting.NUM_EXAMPLES
    return templates.compose_learning_process(
        first,
        templates.build_broadcast_process(kind),
        wrap(templates.build_model_delta_client_work(model_fn, SGD, weighting, **options)),
        (factory or tff.aggregators.MeanFactory()).create(kind.trainable, tff.to_type(np.float32)),
        templates.build_apply_optimizer_finalizer(SGD, kind),
    )


def statistics_after(process, rounds=2, cohort=COHORT):
    state = process.initialize()
    ids = [range(len(cohort))] if hasattr(state, "client_controls") else []
    for _ in range(rounds):
        state, metrics = process.next(state, cohort, *ids)
    assert "statistics" not in metrics["client_work"]
    return np.array(process.get_model_weights(state).non_trainable)


def assert_averaged(process, cohort=COHORT):
    expected = FIRST
    for _ in range(2):
        expected = np.average([moved(expected, x) for x, _ in ROWS], 0, [2, 6])
    np.testing.assert_allclose(statistics_after(process, 2, cohort), expected, atol=1e-5)


BUILDS = {
    "FedSGD on variables": lambda: algorithms.build_fed_sgd(lambda: fitting.Wrapped(model_fn())),
    "SCAFFOLD": lambda: algorithms.build_scaffold(model_fn, 0.01, 3),
    "functional": lambda: algorithms.build_unweighted_fed_avg(functional(), SGD),
    "variables again": lambda: algorithms.build_fed_sgd(
        lambda model=functional(): models.model_from_functional(model)  # noqa: B008
    ),
    "Mime Lite": lambda: algorithms.build_mime_lite_with_optimizer_schedule(
        model_fn, lambda _: 0.01, SGD
    ),
    "FedRecon": lambda: algorithms.build_fed_recon(
        recon_model,
        loss_fn=keras.losses.MeanSquaredError,
        dataset_split_fn=lambda data: (data.take(0), data),
        client_weighting=lambda metrics: metrics["loss"][1],
    ),
    "by hand": by_hand,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDS)
def test_by_default(name):
    assert_averaged(BUILDS[name]())


@pytest.mark.slow
def test_of_saved_models(tmp_path):
    models.save(model_fn(), tmp_path / "a")
    assert_averaged(algorithms.build_fed_sgd(lambda: models.load(tmp_path / "a")))
    models.save_functional_model(functional(), tmp_path / "b")
    assert_averaged(algorithms.build_fed_sgd(models.load_functional_model(tmp_path / "b")))


def test_a_user_may_leave_them_out():
    process = algorithms.build_fed_sgd(model_fn, average_batch_statistics=False)
    np.testing.assert_equal(statistics_after(process, 1), FIRST)


@pytest.mark.slow
def test_a_secure_run_makes_no_plain_sum():
    secure = {
        "model_aggregator": tff.learning.secure_aggregator(clipping=False),
        "metrics_aggregator": tff.learning.metrics.secure_sum_then_finalize,
    }
    averaging = algorithms.build_weighted_fed_avg(model_fn, SGD, **secure)
    scaffold = algorithms.build_scaffold(model_fn, 0.01, 3, **secure)
    for one_round in (averaging.next, scaffold._round):
        steps = nodes.walk(node_of(one_round))
        assert "federated_sum" not in {x.name for x in steps if isinstance(x, nodes.Intrinsic)}
    with tff.framework.get_context_stack().install(tff.backends.test.local_context()):
        assert_averaged(averaging)
        assert_averaged(scaffold)


def test_one_wild_client_cannot_move_them_past_a_median():
    median = tff.aggregators.MedianFactory()
    process = algorithms.build_unweighted_fed_avg(model_fn, SGD, model_aggregator=median)
    rows = [*ROWS, (1e6 * ROWS[0][0], ROWS[0][1])]
    expected = np.median([moved(FIRST, x) for x, _ in rows], 0)
    found = statistics_after(process, 1, linear.datasets(rows))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_equal(statistics_after(process, 1, []), FIRST)


@pytest.mark.slow
@pytest.mark.parametrize(
    "factory",
    [
        tff.learning.robust_aggregator(),
        tff.learning.secure_aggregator(),
        tff.aggregators.clipping_factory(1.0, tff.aggregators.MeanFactory()),
    ],
    ids=["robust", "secure", "clipping"],
)
def test_a_wild_client_cannot_move_them_behind_zeroing_or_clipping(factory):
    process = algorithms.build_weighted_fed_prox(model_fn, 0.1, SGD, model_aggregator=factory)
    wild = linear.datasets([[1e4 * part for part in ROWS[0]]])
    with tff.framework.get_context_stack().install(tff.backends.test.local_context()):
        with pytest.warns(RuntimeWarning, match="batch statistics of 1 of"):
            assert_averaged(process, [*COHORT, *wild, *[wild[0].take(0)] * 3])
        # Data that is large at every client is no outlier.
        large = [(1e3 * x, y) for x, y in ROWS]
        expected = np.average([moved(FIRST, x) for x, _ in large], 0, [2, 6])
        found = statistics_after(process, 1, linear.datasets(large))
        np.testing.assert_allclose(found, expected, 1e-4)
        np.testing.assert_equal(statistics_after(process, 1, []), FIRST)


def test_a_private_run_refuses_them():
    asked = {"average_batch_statistics": True}
    for model, chosen in (
        (model_fn, asked),
        (functional(), {}),
        (lambda: fitting.Wrapped(model_fn()), {}),
    ):
        with pytest.raises(ValueError, match=r"without noise\. Use GroupNormalization"):
            algorithms.build_unweighted_fed_avg(model, SGD, model_aggregator=PRIVATE, **chosen)
    for chosen in ({}, asked):
        with pytest.raises(ValueError, match="GroupNormalization"):
            by_hand(tff.aggregators.as_weighted_aggregator(PRIVATE), **chosen)


@pytest.mark.slow
def test_a_private_run_takes_those_that_stay():
    for model, chosen in ((model_fn, False), (lambda: model_fn(training=False), None)):
        process = algorithms.build_unweighted_fed_avg(
            model, SGD, model_aggregator=PRIVATE, average_batch_statistics=chosen
        )
        np.testing.assert_equal(statistics_after(process, 1)[-2:], FIRST)


def test_client_work_that_loses_them_is_refused():
    def wrap(inner):
        @tff.federated_computation(*inner.next.type_signature.parameter)
        def work(state, weights, data):
            output = inner.next(state, weights, data)
            kept = tff.federated_zip(collections.OrderedDict(train=output.measurements.train))
            return tff.templates.MeasuredProcessOutput(output.state, output.result, kept)

        return templates.ClientWorkProcess(inner.initialize, work)

    with pytest.raises(ValueError, match="client_work: expected measurements that keep"):
        by_hand(wrap=wrap)


def test_those_of_a_layer_of_ones_own():
    class Level(keras.layers.Layer):
        def build(self, shape):
            self.level = self.add_weight((), "zeros", trainable=False)

        def call(self, x, training=False):
            if training:
                self.level.assign(tf.reduce_mean(x))
            return x

    def own():
        net = keras.Sequential([keras.Input((3,)), Level(), keras.layers.Dense(1)])
        return models.from_keras_model(net, "mse", linear.SPEC)

    expected = np.average([x[-2:].mean() for x, _ in ROWS], 0, [2, 6])
    np.testing.assert_allclose(statistics_after(algorithms.build_fed_sgd(own), 1), expected, 1e-5)


@pytest.mark.parametrize(
    ("protected", "plain"),
    [
        ("model_aggregator", "full_gradient_aggregator"),
        ("full_gradient_aggregator", "model_aggregator"),
    ],
)
def test_mime_lite_protects_both_of_its_values_or_neither(protected, plain):
    secure = tff.learning.secure_aggregator(zeroing=False, clipping=False, weighted=False)
    for word, factory in (("private", PRIVATE), ("secure", secure)):
        with pytest.raises(ValueError, match=f"^{plain}: expected a {word} one"):
            algorithms.build_unweighted_mime_lite(linear.model_fn, SGD, **{protected: factory})
    algorithms.build_unweighted_mime_lite(
        linear.model_fn, SGD, **{protected: PRIVATE, plain: PRIVATE}
    )
