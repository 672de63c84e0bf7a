"""Programs that run on fedcore and on TFF 0.87, whose results are in tff_results.json.

To record them again, in an environment that has TFF: `python programs.py tff_results.json`.
"""

import collections
import inspect
import json
import operator
import sys

import numpy as np
import tensorflow as tf

OD = collections.OrderedDict
PROGRAMS = {}
SPEC = OD(x=tf.TensorSpec([None, 3], tf.float32), y=tf.TensorSpec([None, 1], tf.float32))


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def tffs_sign(tff):
    return {"as_published": False} if tff.__name__ == "fedcore" else {}


def plain(value):
    """`value` as JSON, with its containers' names and its arrays' dtypes."""
    if isinstance(value, str):
        return value
    if hasattr(value, "_asdict"):
        return {type(value).__name__: [[k, plain(v)] for k, v in value._asdict().items()]}
    if isinstance(value, dict):
        return {"mapping": [[k, plain(v)] for k, v in value.items()]}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    array = tf.convert_to_tensor(value).numpy()
    return {"dtype": array.dtype.name, "value": np.asarray(array).tolist()}


def clients(*sizes, poisoned=None):
    rng = np.random.RandomState(0)
    rows = [OD(x=rng.randn(n, 3), y=rng.randn(n, 1)) for n in sizes]
    if poisoned is not None:
        rows[poisoned]["x"][-1, 0] = np.inf
    rows = tf.nest.map_structure(np.float32, rows)
    return [tf.data.Dataset.from_tensor_slices(r).batch(4) for r in rows]


def keras_net(regulariser=None, frozen=True):
    def dense(units, value, **options):
        first = tf.keras.initializers.Constant(value)
        return tf.keras.layers.Dense(units, kernel_initializer=first, **options)

    hidden = dense(2, 0.3, activation="tanh", kernel_regularizer=regulariser)
    return tf.keras.Sequential([tf.keras.Input((3,)), hidden, dense(1, -0.7, trainable=not frozen)])


def keras_model_fn(tff, regulariser=None, metrics=None):
    return lambda: tff.learning.models.from_keras_model(
        keras_net(regulariser),
        tf.keras.losses.MeanSquaredError(),
        SPEC,
        metrics=metrics() if metrics else [tf.keras.metrics.MeanAbsoluteError()],
    )


def variable_model_fn(tff):
    class Linear(tff.learning.models.VariableModel):
        def __init__(self):
            self.w = tf.Variable(lambda: tf.fill([3, 1], 0.5))
            self.unused = tf.Variable(2.0)
            self.offset = tf.Variable(0.25, trainable=False)
            self.total = tf.Variable(0.0, trainable=False)
            self.count = tf.Variable(0.0, trainable=False)

        trainable_variables = property(lambda self: [self.w, self.unused])
        non_trainable_variables = property(lambda self: [self.offset])
        local_variables = property(lambda self: [self.total, self.count])
        input_spec = property(lambda self: SPEC)

        def predict_on_batch(self, x, training=True):
            return x @ self.w + self.offset

        @tf.function
        def forward_pass(self, batch, training=True):
            predictions = self.predict_on_batch(batch["x"])
            rows = tf.shape(predictions)[0]
            loss = tf.reduce_mean((predictions - batch["y"]) ** 2)
            if rows < 4:  # needs AutoGraph
                loss = loss / 2
            self.total.assign_add(loss)
            self.count.assign_add(1.0)
            if training:
                self.offset.assign_add(0.1)
            return tff.learning.models.BatchOutput(loss, predictions, rows)

        def report_local_unfinalized_metrics(self):
            return OD(loss=[self.total.read_value(), self.count.read_value()])

        def metric_finalizers(self):
            return OD(loss=lambda sums: sums[0] / sums[1])

        def reset_metrics(self):
            self.total.assign(0.0)
            self.count.assign(0.0)

    return Linear


def functional_model(tff):
    def update(state, labels, batch_output, sample_weight=None):
        return OD(loss=state["loss"] + batch_output.loss, n=state["n"] + batch_output.num_examples)

    return tff.learning.models.FunctionalModel(
        initial_weights=([np.full((3, 1), 0.5, np.float32)], [np.float32([0.25])]),
        predict_on_batch_fn=tf.function(lambda w, x, training: x @ w[0][0] + w[1][0]),
        loss_fn=lambda output, label, sample_weight: tf.reduce_mean((output - label) ** 2),
        metrics_fns=(
            lambda: OD(loss=0.0, n=0),
            update,
            lambda state: OD(mean=state["loss"] / tf.cast(state["n"], tf.float32)),
        ),
        input_spec=SPEC,
    )


def rounds(process, *cohorts, state=None):
    state = process.initialize() if state is None else state
    history = []
    for cohort in cohorts or [clients(6, 9), clients(3, 0, 5)]:
        state, metrics = process.next(state, cohort)
        history.append(metrics)
    return [str(process.next.type_signature), state, history, process.get_hparams(state)]


def sgd(tff, *args):
    return tff.learning.optimizers.build_sgdm(*(args or [0.1]))


OUR_KEYWORDS = (
    "as_published",
    "local_weights",
    "client_learning_rate_fn",
    "average_batch_statistics",
    "weighted_metrics",
    "seed",
)
SIGNATURES = """
    algorithms.build_weighted_fed_avg algorithms.build_unweighted_fed_avg algorithms.build_fed_sgd
    algorithms.build_weighted_fed_prox algorithms.build_unweighted_fed_prox
    algorithms.build_fed_eval
    models.from_keras_model models.functional_model_from_keras models.FunctionalModel
    models.weights_type_from_model models.BatchOutput models.ModelWeights
    optimizers.build_sgdm optimizers.build_adam optimizers.build_adamw optimizers.build_adagrad
    optimizers.build_rmsprop optimizers.build_yogi optimizers.schedule_learning_rate
    metrics.sum_then_finalize metrics.SumThenFinalizeFactory metrics.create_functional_metric_fns
    metrics.create_keras_metric_finalizer templates.compose_learning_process
    templates.LearningProcess templates.ClientWorkProcess templates.FinalizerProcess
    templates.DistributionProcess templates.build_broadcast_process
    templates.build_apply_optimizer_finalizer templates.build_model_delta_client_work
    templates.build_functional_model_delta_client_work templates.reject_non_finite_update
"""


@program
def signatures(tff):
    def describe(p):
        default = p.default if isinstance(p.default, float) else p.default is not p.empty
        return f"{p.name} {p.kind.name} {default}"

    found = OD()
    for name in SIGNATURES.split():
        parameters = inspect.signature(operator.attrgetter(name)(tff.learning)).parameters
        found[name] = ", ".join(
            describe(p) for p in parameters.values() if p.name not in OUR_KEYWORDS
        )
    return found


@program
def optimizer_steps(tff):
    o = tff.learning.optimizers
    results = []
    for optimizer in [
        o.build_sgdm(),
        o.build_sgdm(0.1, 0.0),
        o.build_sgdm(0.1, 0.8),
        o.build_adagrad(0.1),
        o.build_adagrad(0.1, 0.5, 0.01),
        o.build_rmsprop(0.1),
        o.build_rmsprop(0.1, 0.5, 0.01),
        o.build_adam(0.1),
        o.build_adam(0.1, 0.5, 0.7, 0.01),
        o.build_adamw(0.1),
        o.build_adamw(0.1, 0.5, 0.7, 0.01, 0.3),
        o.build_yogi(0.1),
        o.build_yogi(0.1, 0.5, 0.7, 0.01, 0.4),
        o.schedule_learning_rate(o.build_adam(0.1), lambda n: 0.5 ** tf.cast(n, tf.float32)),
    ]:
        weights = OD(b=tf.constant([1.0, -2.0]), a=[tf.constant(0.5)])
        state = optimizer.initialize(tf.nest.map_structure(tf.TensorSpec.from_tensor, weights))
        for step in range(4):
            sparse = tf.IndexedSlices(
                tf.constant([0.5, 1.0]), tf.constant([1, 1]), tf.constant([2])
            )
            gradients = OD(
                b=sparse if step == 1 else weights["b"] * (step - 1.5),
                a=[None if step == 2 else tf.constant(0.3)],
            )
            state, weights = optimizer.next(state, weights, gradients)
            hparams = optimizer.get_hparams(state)
            state = optimizer.set_hparams(state, OD((k, v * 0.9) for k, v in hparams.items()))
        results.append([state, weights, optimizer.get_hparams(state)])
    return results


@program
def regularisers_and_hparams(tff):
    model_fn = keras_model_fn(tff, tf.keras.regularizers.L2(0.3))
    adam = tff.learning.optimizers.build_adam(0.1)
    process = tff.learning.algorithms.build_weighted_fed_avg(model_fn, sgd(tff, 0.1, 0.5), adam)
    state = process.initialize()
    hparams = process.get_hparams(state)
    hparams["client_work"]["momentum"] = 0.9
    hparams["finalizer"]["learning_rate"] = 0.02
    return rounds(process, state=process.set_hparams(state, hparams))


@program
def uniform_weights_counters_and_schedules(tff):
    learning = tff.learning
    schedule = learning.optimizers.schedule_learning_rate(
        sgd(tff), lambda n: 0.3 / tf.cast(n + 1, tf.float32)
    )
    counters = [learning.metrics.NumBatchesCounter, learning.metrics.NumExamplesCounter]
    process = learning.algorithms.build_weighted_fed_avg(
        keras_model_fn(tff, metrics=lambda: counters),
        schedule,
        schedule,
        client_weighting=learning.ClientWeighting.UNIFORM,
        loop_implementation=learning.LoopImplementation.DATASET_ITERATOR,
    )
    return rounds(process)


def troubled(process):
    """Rounds with one update that is not finite, with no examples, and with no finite update.

    The metrics are left out, since TFF's count dropped clients, and are 0 for no examples.
    """
    return rounds(process, clients(6, 9, poisoned=1), clients(0, 0), clients(5, poisoned=0))[:2]


@program
def trouble_in_weighted_fed_avg(tff):
    build = tff.learning.algorithms.build_weighted_fed_avg
    return troubled(build(keras_model_fn(tff), sgd(tff), sgd(tff, 1.0, 0.9)))


@program
def trouble_in_fed_sgd(tff):
    return troubled(tff.learning.algorithms.build_fed_sgd(keras_model_fn(tff)))


@program
def evaluation(tff):
    model_fn = keras_model_fn(tff, tf.keras.regularizers.L2(0.3))
    return rounds(tff.learning.algorithms.build_fed_eval(model_fn))


def every_algorithm(tff, model):
    algorithms = tff.learning.algorithms
    return [
        rounds(algorithms.build_weighted_fed_avg(model, sgd(tff)), clients(6, 9, 5, poisoned=2)),
        rounds(algorithms.build_fed_sgd(model)),
        rounds(algorithms.build_fed_eval(model)),
    ]


@program
def own_variable_model(tff):
    return every_algorithm(tff, variable_model_fn(tff))


@program
def own_functional_model(tff):
    return every_algorithm(tff, functional_model(tff))


@program
def functional_model_from_keras(tff):
    metrics = OD(mae=tf.keras.metrics.MeanAbsoluteError, mse=tf.keras.metrics.MeanSquaredError)
    model = tff.learning.models.functional_model_from_keras(
        keras_net(frozen=False), tf.keras.losses.MeanSquaredError(), SPEC, metrics
    )
    return rounds(
        tff.learning.algorithms.build_weighted_fed_prox(model, 0.5, sgd(tff), **tffs_sign(tff))
    )


@program
def own_distributor_and_metrics_aggregator(tff):
    model_fn = keras_model_fn(tff)
    kind = tff.learning.models.weights_type_from_model(model_fn)
    halve = tff.tensorflow.computation(lambda w: tf.nest.map_structure(lambda x: x / 2, w), kind)
    count = tff.tensorflow.computation(lambda n: n + 1, np.int32)
    start = tff.federated_computation(lambda: tff.federated_value(0, tff.SERVER))

    @tff.federated_computation(start.type_signature.result, tff.FederatedType(kind, tff.SERVER))
    def send(state, weights):
        sent = tff.federated_broadcast(tff.federated_map(halve, weights))
        return tff.templates.MeasuredProcessOutput(tff.federated_map(count, state), sent, state)

    def raw_sums(finalizers):
        return tff.federated_computation(lambda metrics: tff.federated_sum(metrics))

    process = tff.learning.algorithms.build_weighted_fed_avg(
        model_fn,
        sgd(tff),
        model_distributor=tff.learning.templates.DistributionProcess(start, send),
        metrics_aggregator=raw_sums,
    )
    return rounds(process)


@program
def composed_from_parts(tff):
    templates, model_fn = tff.learning.templates, keras_model_fn(tff)
    first = tff.tensorflow.computation(
        lambda: tff.learning.models.ModelWeights.from_model(model_fn())
    )
    kind = first.type_signature.result

    def too_long(state, update):
        norm = tf.linalg.global_norm(update)
        return norm > 0.15, OD(norm=norm)

    process = templates.compose_learning_process(
        first,
        templates.build_broadcast_process(kind),
        templates.build_model_delta_client_work(
            model_fn, sgd(tff), tff.learning.ClientWeighting.NUM_EXAMPLES
        ),
        tff.aggregators.MeanFactory().create(kind.trainable, tff.TensorType(np.float32)),
        templates.build_apply_optimizer_finalizer(sgd(tff, 1.0, 0.5), kind, too_long),
    )
    return rounds(process, clients(4), clients(30, 20), clients(2, 3))


@program
def keras_model_in_an_algorithm_of_ones_own(tff):
    model_fn = keras_model_fn(tff, tf.keras.regularizers.L2(0.3))
    kind = tff.learning.models.weights_type_from_model(model_fn)

    @tff.tensorflow.computation(kind, tff.SequenceType(tff.types.tensorflow_to_type(SPEC)))
    def train(weights, dataset):
        model = model_fn()
        weights.assign_weights_to(model)

        @tf.function
        def loop():
            for batch in dataset:
                with tf.GradientTape() as tape:
                    loss = model.forward_pass(batch).loss
                variables = model.trainable_variables
                for index, gradient in enumerate(tape.gradient(loss, variables)):
                    variables[index].assign_sub(0.1 * gradient)
            return model.trainable_variables, model.report_local_unfinalized_metrics()

        return loop()

    @tff.federated_computation(
        tff.FederatedType(kind, tff.SERVER),
        tff.FederatedType(train.type_signature.parameter[1], tff.CLIENTS),
    )
    def train_all(weights, data):
        return tff.federated_map(train, (tff.federated_broadcast(weights), data))

    weights = tff.learning.models.ModelWeights.from_model(model_fn()).convert_variables_to_arrays()
    return train_all(weights, clients(6, 9, 6))


if __name__ == "__main__":
    import tensorflow_federated

    with open(sys.argv[1], "w") as file:
        lines = [
            f"{json.dumps(name)}: {json.dumps(plain(function(tensorflow_federated)))}"
            for name, function in PROGRAMS.items()
        ]
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
