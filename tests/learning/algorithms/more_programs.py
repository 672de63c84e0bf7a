"""Programs that run on fedcore and on TFF 0.87, whose results are in more_results.json.

To record them again, where TFF is: `PYTHONPATH=tests python -m learning.algorithms.more_programs`.
"""

import inspect
import json
import operator
import pathlib
import types

import numpy as np
import tensorflow as tf

from learning.programs import (
    OD,
    SPEC,
    clients,
    keras_model_fn,
    keras_net,
    plain,
    rounds,
    sgd,
)

RESULTS = pathlib.Path(__file__).with_name("more_results.json")
PROGRAMS = {}
SIGNATURES = """
    algorithms.build_weighted_fed_avg_with_optimizer_schedule algorithms.build_weighted_mime_lite
    algorithms.build_unweighted_mime_lite algorithms.build_mime_lite_with_optimizer_schedule
    algorithms.build_fed_recon algorithms.build_fed_recon_eval algorithms.build_fed_kmeans
    algorithms.build_personalization_eval_computation optimizers.build_adafactor
    models.ReconstructionModel.build_dataset_split_fn
    models.ReconstructionModel.from_keras_model_and_layers
    models.ReconstructionModel.from_keras_model_and_variables
"""


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def falling_rate(round_number):
    return 0.2 / tf.cast(round_number + 1, tf.float32)


def functional_model(tff):
    return tff.learning.models.FunctionalModel(
        initial_weights=([np.full((3, 1), 0.5, np.float32)], [np.float32([0.25])]),
        predict_on_batch_fn=tf.function(lambda w, x, training: x @ w[0][0] + w[1][0]),
        loss_fn=lambda output, label, sample_weight: tf.reduce_mean((output - label) ** 2),
        metrics_fns=(
            lambda: OD(loss=0.0),
            lambda state, labels, output, weight=None: OD(loss=state["loss"] + output.loss),
            lambda state: state,
        ),
        input_spec=SPEC,
    )


@program
def signatures(tff):
    def describe(p):
        default = p.default if isinstance(p.default, (int, float)) else p.default is not p.empty
        return f"{p.name} {p.kind.name} {default}"

    def is_ours(p):
        ours = ("client_learning_rate_fn", "average_batch_statistics")
        return p.kind is p.KEYWORD_ONLY and p.name in ours

    found = (inspect.signature(operator.attrgetter(n)(tff.learning)) for n in SIGNATURES.split())
    return [", ".join(describe(p) for p in s.parameters.values() if not is_ours(p)) for s in found]


@program
def scheduled_fed_avg(tff):
    process = tff.learning.algorithms.build_weighted_fed_avg_with_optimizer_schedule(
        keras_model_fn(tff), falling_rate, lambda rate: sgd(tff, rate, 0.5), sgd(tff, 0.9, 0.1)
    )
    return rounds(process, clients(6, 9), clients(3, 0, 5, poisoned=2))


@program
def mime_with_a_schedule(tff):
    process = tff.learning.algorithms.build_mime_lite_with_optimizer_schedule(
        keras_model_fn(tff),
        falling_rate,
        tff.learning.optimizers.build_adam(0.3, epsilon=0.1),
        client_weighting=tff.learning.ClientWeighting.UNIFORM,
    )
    return [process.initialize(), rounds(process)]


@program
def mime_of_a_functional_model(tff):
    process = tff.learning.algorithms.build_weighted_mime_lite(
        functional_model(tff), sgd(tff, 0.1, 0.9), sgd(tff, 0.5)
    )
    return rounds(process)


@program
def unweighted_mime(tff):
    clipped = tff.aggregators.clipping_factory(0.5, tff.aggregators.UnweightedMeanFactory())
    process = tff.learning.algorithms.build_unweighted_mime_lite(
        functional_model(tff), sgd(tff, 0.1, 0.9), full_gradient_aggregator=clipped
    )
    return rounds(process)


@program
def k_means(tff):
    points = [data.unbatch().map(lambda example: example["x"]) for data in clients(6, 0, 9)]
    return rounds(tff.learning.algorithms.build_fed_kmeans(4, (3,), (5, 6)), points, points[:1])


@program
def adafactor_steps(tff):
    build, results = tff.learning.optimizers.build_adafactor, []
    options = OD(beta_2_decay=-0.5, epsilon_1=0.01, epsilon_2=0.9, clip_threshold=0.6)
    for optimizer in [build(0.8), build(0.9, relative_step=False, **options)]:
        rng = np.random.RandomState(0)
        shapes = OD(c=(2, 3, 2), b=(), a=(3,), d=(1, 2))
        weights = OD((name, tf.constant(rng.randn(*s), tf.float32)) for name, s in shapes.items())
        state = optimizer.initialize(tf.nest.map_structure(tf.TensorSpec.from_tensor, weights))
        for step in range(3):
            gradients = tf.nest.map_structure(tf.cos, weights)
            if step == 1:
                gradients["a"] = None
            state, weights = optimizer.next(state, weights, gradients)
        moments = [[moment.r, moment.c, moment.v] for moment in state["moments"]]
        results.append(
            [list(state), state["steps"], moments, optimizer.get_hparams(state), weights]
        )
    return results


def keras_reconstruction(tff):
    def model_fn():
        net = keras_net(frozen=False)
        return tff.learning.models.ReconstructionModel.from_keras_model_and_layers(
            net, global_layers=net.layers[1:], local_layers=net.layers[:1], input_spec=SPEC
        )

    return model_fn


def own_reconstruction(tff):
    class Shifted(tff.learning.models.ReconstructionModel):
        def __init__(self):
            self.slopes = tf.Variable(lambda: tf.fill([3, 1], 0.5))
            self.scale = tf.Variable(0.9, trainable=False)
            self.shift = tf.Variable(0.25)
            self.drift = tf.Variable(0.0, trainable=False)

        global_trainable_variables = property(lambda self: [self.slopes])
        global_non_trainable_variables = property(lambda self: [self.scale])
        local_trainable_variables = property(lambda self: [self.shift])
        local_non_trainable_variables = property(lambda self: [self.drift])
        input_spec = property(lambda self: SPEC)

        def forward_pass(self, batch_input, training=True):
            if training:
                self.drift.assign_add(0.1)
            predictions = self.scale * batch_input["x"] @ self.slopes + self.shift + self.drift
            return types.SimpleNamespace(
                predictions=predictions,
                labels=batch_input["y"],
                num_examples=tf.shape(predictions)[0],
            )

    return Shifted


def objective(tff):
    return OD(
        loss_fn=tf.keras.losses.MeanSquaredError,
        metrics_fn=lambda: [
            tf.keras.metrics.MeanAbsoluteError(),
            tff.learning.metrics.NumExamplesCounter(),
        ],
    )


@program
def fed_recon(tff):
    process = tff.learning.algorithms.build_fed_recon(keras_reconstruction(tff), **objective(tff))
    return rounds(process, clients(6, 14), clients(3, 0, 9))


@program
def fed_recon_of_a_model_of_ones_own(tff):
    process = tff.learning.algorithms.build_fed_recon(
        own_reconstruction(tff),
        **objective(tff),
        client_optimizer_fn=sgd(tff, 0.1, 0.5),
        reconstruction_optimizer_fn=tff.learning.optimizers.build_adam(0.1),
        dataset_split_fn=tff.learning.models.ReconstructionModel.build_dataset_split_fn(2, 5, 2, 3),
        client_weighting=lambda metrics: 1 + metrics["loss"][0],
        metrics_aggregator=lambda finalizers, kind: tff.learning.metrics.sum_then_finalize(
            finalizers
        ),
    )
    return rounds(process)


@program
def fed_recon_eval(tff):
    process = tff.learning.algorithms.build_fed_recon_eval(
        own_reconstruction(tff), **objective(tff)
    )
    return rounds(process, clients(6, 14), clients(3, 0, 9))


def evaluate(model, dataset):
    model.reset_metrics()
    rows = dataset.batch(4).reduce(0, lambda n, b: n + model.forward_pass(b, False).num_examples)
    total, count = model.report_local_unfinalized_metrics()["loss"]
    return OD(rows=rows, loss=total / count)


def fine_tuning(rate):
    def make():
        optimizer = tf.keras.optimizers.SGD(rate, momentum=0.5)

        @tf.function
        def personalise(model, train_data, test_data):
            def step(steps, batch):
                with tf.GradientTape() as tape:
                    loss = model.forward_pass(batch).loss
                variables = model.trainable_variables
                optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))  # noqa: B905
                return steps + 1

            steps = train_data.repeat(2).batch(4).reduce(0, step)
            return OD(steps=steps, after=evaluate(model, test_data))

        return personalise

    return make


@program
def personalisation(tff):
    model_fn = keras_model_fn(tff)
    compare = tff.learning.algorithms.build_personalization_eval_computation(
        model_fn, OD(slow=fine_tuning(0.01), fast=fine_tuning(0.2)), tf.function(evaluate)
    )
    weights = tff.learning.models.ModelWeights.from_model(model_fn()).convert_variables_to_arrays()
    weights.trainable[1][:] = 0.2
    data = [OD(train_data=d.unbatch().skip(2), test_data=d.unbatch()) for d in clients(5, 9, 7)]
    metrics = compare(weights, data)
    order = np.argsort(metrics["baseline_metrics"]["rows"])
    return [str(compare.type_signature), tf.nest.map_structure(lambda x: x[order], metrics)]


if __name__ == "__main__":
    import tensorflow_federated

    lines = [
        f"{json.dumps(name)}: {json.dumps(plain(function(tensorflow_federated)))}"
        for name, function in PROGRAMS.items()
    ]
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
