"""A round with dropped clients equals the round without them, whatever the aggregator."""

import collections
import functools

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore import aggregators
from fedcore.backends.explaining import explain
from fedcore.learning import algorithms, templates
from learning import linear

pytestmark = pytest.mark.filterwarnings("ignore:This round dropped")
SGD = tff.learning.optimizers.build_sgdm(0.05)
ROWS = linear.clients(2, 4, 6)
GOOD = linear.datasets(ROWS)
BAD = linear.datasets([(ROWS[0][0], ROWS[0][1] * odd) for odd in (np.nan, np.inf)])
MIXED = [BAD[0], *GOOD[:2], BAD[1], GOOD[2]]


@pytest.fixture(autouse=True)
def secure_sums():
    with tff.framework.get_context_stack().install(tff.backends.test.local_context()):
        yield


def assert_same(found, expected):
    pairs = zip(*map(tff.structure.flatten, (found, expected)), strict=True)
    for ours, theirs in pairs:
        if np.asarray(ours).dtype.kind in "fiub":
            np.testing.assert_allclose(np.float64(ours), np.float64(theirs), 1e-5, 1e-6)


def assert_left_out(process):
    state = process.initialize()
    assert_same(process.next(state, MIXED), process.next(state, GOOD))


class OwnFactory(aggregators.UnweightedAggregationFactory):
    """It uses every kind of aggregation, on values that are not zero for zeros."""

    def create(self, value_type):
        local = tff.tensorflow.computation
        initialize = tff.federated_computation(lambda: tff.federated_value((), tff.SERVER))
        unit = local(lambda value: [value[0] / tf.norm(value[0])], value_type)
        large = local(lambda value: tf.fill([5000], 1 + tf.norm(value[0])), value_type)
        append = local(
            lambda seen, size: tf.concat([seen, size[:1]], 0),
            (np.float32, [None]),
            large.type_signature.result,
        )
        join = local(lambda a, b: tf.concat([a, b], 0), *[(np.float32, [None])] * 2)

        @tff.federated_computation(
            initialize.type_signature.result, tff.FederatedType(value_type, tff.CLIENTS)
        )
        def aggregate(state, value):
            sizes, one = tff.federated_map(large, value), tff.federated_value(1, tff.CLIENTS)
            measured = collections.OrderedDict(
                count=tff.federated_sum(one),
                secure_count=tff.federated_secure_sum(one, 1),
                total=tff.federated_sum(sizes),
                least=tff.federated_min(sizes),
                weighted=tff.federated_mean(sizes, tff.federated_value(2.0, tff.CLIENTS)),
                each=tff.federated_aggregate(
                    sizes,
                    np.zeros(0, np.float32),
                    append,
                    join,
                    local(tf.sort, (np.float32, [None])),
                ),
            )
            mean = tff.federated_mean(tff.federated_map(unit, value))
            return tff.templates.MeasuredProcessOutput(state, mean, tff.federated_zip(measured))

        return tff.templates.AggregationProcess(initialize, aggregate)


FACTORIES = {
    "the default": lambda: None,
    "one's own": OwnFactory,
    "adaptive norms": lambda: tff.learning.robust_aggregator(weighted=False),
    "secure": lambda: tff.learning.secure_aggregator(weighted=False),
    "a rotated median": lambda: aggregators.concat_factory(
        aggregators.zeroing_factory(9.0, aggregators.MedianFactory())
    ),
    "private": lambda: aggregators.DifferentiallyPrivateFactory.gaussian_adaptive(
        0.1, 5, clipped_count_stddev=1.0, seed=0
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FACTORIES)
def test_behind_any_unweighted_factory(name):
    factory = FACTORIES[name]()
    assert_left_out(algorithms.build_unweighted_fed_avg(linear.model_fn, SGD, None, None, factory))


def test_the_plain_evaluator_and_secure_bodies_leave_them_out_too():
    process = algorithms.build_unweighted_fed_avg(linear.model_fn, SGD, None, None, OwnFactory())
    context = tff.backends.test.local_context(evaluator="plain", use_kernels=False)
    with tff.framework.get_context_stack().install(context):
        assert process.next(process.initialize(), MIXED).metrics["aggregator"]["secure_count"] == 3
        assert_left_out(process)


def test_an_unweighted_mean_is_that_of_the_others():
    process = algorithms.build_unweighted_fed_avg(linear.model_fn, SGD)
    expected = np.mean([linear.descend(np.zeros((3, 1)), rows, 0.05)[0] for rows in ROWS], 0)
    state = process.next(process.initialize(), MIXED).state
    np.testing.assert_allclose(linear.weights_of(process, state), expected, 1e-5)


def test_a_private_mean_keeps_its_divisor():
    factory = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.0, 5, 100.0)
    process = algorithms.build_unweighted_fed_avg(linear.model_fn, SGD, model_aggregator=factory)
    expected = sum(linear.descend(np.zeros((3, 1)), rows, 0.05)[0] for rows in ROWS) / 5
    state = process.next(process.initialize(), MIXED).state
    np.testing.assert_allclose(linear.weights_of(process, state), expected, 1e-5)


def recon_model():
    network = linear.network()
    return tff.learning.models.ReconstructionModel.from_keras_model_and_layers(
        network, global_layers=network.layers, local_layers=[], input_spec=linear.SPEC
    )


def by_hand():
    first = tff.tensorflow.computation(
        lambda: tff.learning.models.ModelWeights.from_model(linear.model_fn())
    )
    kind, uniform = first.type_signature.result, tff.learning.ClientWeighting.UNIFORM
    mean = aggregators.as_weighted_aggregator(aggregators.UnweightedMeanFactory())
    return templates.compose_learning_process(
        first,
        templates.build_broadcast_process(kind),
        templates.build_model_delta_client_work(linear.model_fn, SGD, uniform),
        mean.create(kind.trainable, tff.TensorType(np.float32)),
        templates.build_apply_optimizer_finalizer(SGD, kind),
    )


ALGORITHMS = {
    "FedProx": lambda: algorithms.build_weighted_fed_prox(
        linear.model_fn, 0.5, SGD, model_aggregator=tff.learning.robust_aggregator()
    ),
    "FedSGD": lambda: algorithms.build_fed_sgd(
        linear.model_fn, metrics_aggregator=tff.learning.metrics.secure_sum_then_finalize
    ),
    "Mime Lite": lambda: algorithms.build_unweighted_mime_lite(
        linear.model_fn, tff.learning.optimizers.build_sgdm(0.05, 0.5)
    ),
    "FedRecon": lambda: algorithms.build_fed_recon(
        recon_model,
        loss_fn=tf.keras.losses.MeanSquaredError,
        dataset_split_fn=tff.learning.models.ReconstructionModel.simple_dataset_split_fn,
    ),
    "by hand": by_hand,
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_in_every_algorithm(name):
    assert_left_out(ALGORITHMS[name]())


def test_a_sample_of_metrics_has_no_row_for_them():
    sample = tff.learning.metrics.finalize_then_sample
    process = algorithms.build_fed_sgd(linear.model_fn, metrics_aggregator=sample)
    found = process.next(process.initialize(), MIXED).metrics["client_work"]["train"]
    assert sorted(found["num_examples"]) == [2, 4, 6]


def test_the_default_round_has_no_step_for_leaving_out():
    process = algorithms.build_weighted_fed_avg(linear.model_fn, SGD)
    assert "leave_out" not in explain(process.next)
    assert "leave_out" in explain(by_hand().next)


def test_learned_norms_outlast_a_round_in_which_all_are_dropped():
    robust = tff.learning.robust_aggregator()
    process = algorithms.build_weighted_fed_avg(linear.model_fn, SGD, model_aggregator=robust)
    state = process.initialize()
    assert_same(process.next(state, BAD).state, state)


def measuring():
    metrics = ["mae", tf.keras.metrics.FalseNegatives(name="missed")]
    return tff.learning.models.from_keras_model(linear.network(), "mse", linear.SPEC, None, metrics)


def assert_undefined(metrics):
    assert np.isnan([metrics["loss"], metrics["mae"]]).all()
    assert [metrics[name] for name in ("missed", "num_examples", "num_batches")] == [0, 0, 0]


def test_a_round_without_examples_has_counts_of_0_and_no_loss():
    process = algorithms.build_fed_sgd(measuring)
    for cohort in ([], BAD, [GOOD[0].take(0)]):
        assert_undefined(process.next(process.initialize(), cohort).metrics["client_work"]["train"])


@functools.cache
def measuring_evaluation():
    return algorithms.build_fed_eval(measuring)


def test_so_has_an_evaluation():
    process = measuring_evaluation()
    state, metrics = process.next(process.initialize(), [])
    for found in metrics["client_work"]["eval"].values():
        assert_undefined(found)
    state, before = process.next(state, GOOD)
    after = process.next(state, []).metrics["client_work"]["eval"]
    assert_undefined(after["current_round_metrics"])
    assert_same(
        after["total_rounds_metrics"], before["client_work"]["eval"]["total_rounds_metrics"]
    )


def test_a_true_loss_of_0_is_reported():
    process, zeros = measuring_evaluation(), np.zeros((2, 3), np.float32)
    metrics = process.next(process.initialize(), linear.datasets([(zeros, zeros[:, :1])])).metrics
    assert metrics["client_work"]["eval"]["current_round_metrics"]["loss"] == 0


def test_metrics_that_stay_at_0_on_real_data_are_reported():
    metrics = {"precision": tf.keras.metrics.Precision}
    model = tff.learning.models.functional_model_from_keras(
        linear.network(), "mse", linear.SPEC, metrics
    )
    zeros = np.zeros((2, 3), np.float32)
    (negatives,) = linear.datasets([(zeros, zeros[:, :1])])
    training, evaluation = algorithms.build_fed_sgd(model), algorithms.build_fed_eval(model)
    for cohort, expected in ([negatives], 0), ([negatives.take(0)], np.nan), ([], np.nan):
        trained = training.next(training.initialize(), cohort).metrics["client_work"]["train"]
        both = evaluation.next(evaluation.initialize(), cohort).metrics["client_work"]["eval"]
        np.testing.assert_equal([x["precision"] for x in (trained, *both.values())], [expected] * 3)
    weights = training.get_model_weights(training.initialize())
    columns = algorithms.build_per_client_eval(model)(weights, [negatives, negatives.take(0)])
    np.testing.assert_equal(columns["precision"], [0, np.nan])
