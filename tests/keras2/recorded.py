"""Keras 2 programs that run on both libraries. Run this file with TFF to record its results."""

import collections
import json
import pathlib

import numpy as np
import tensorflow as tf

RESULTS = pathlib.Path(__file__).with_name("tff_results.json")


def numbers(value):
    return [np.asarray(leaf, np.float64).round(7).tolist() for leaf in tf.nest.flatten(value)]


@tf.keras.utils.register_keras_serializable()
class Wave(tf.keras.initializers.Initializer):
    """Gives the same numbers in every version of TensorFlow."""

    def __call__(self, shape, dtype=None):
        return tf.constant(0.4 * np.sin(1 + np.arange(np.prod(shape))).reshape(shape), "float32")


wave = Wave()


def dense(units, **options):
    return tf.keras.layers.Dense(units, kernel_initializer=wave, **options)


def points():
    random = np.random.RandomState(0)
    return [
        tf.data.Dataset.from_tensor_slices(
            collections.OrderedDict(
                x=random.randn(size, 4).astype("float32"),
                y=random.randint(0, 3, (size, 1)).astype("int32"),
            )
        ).batch(2)
        for size in (4, 5, 3)
    ]


def texts():
    tokens = np.random.RandomState(1).randint(1, 6, (2, 4, 6))
    tokens[:, ::2, 4:] = 0
    return [
        tf.data.Dataset.from_tensor_slices((rows[:, :-1], rows[:, 1:])).batch(2, True)
        for rows in tokens
    ]


def classifier():
    return tf.keras.models.Sequential(
        [tf.keras.layers.InputLayer(input_shape=(4,)), dense(3), tf.keras.layers.Softmax()]
    )


def normalised():
    first = dense(3, kernel_regularizer=tf.keras.regularizers.l2(0.1))
    inputs = tf.keras.Input((4,))
    hidden = tf.keras.layers.BatchNormalization(momentum=0.5)(tf.tanh(first(inputs)))
    return tf.keras.Model(inputs, dense(3, activation="softmax")(hidden))


def subclassed():
    class Gated(tf.keras.Model):
        def __init__(self):
            super().__init__()
            self.kernel = self.add_weight("kernel", (4, 3), initializer=wave)
            self.scale = tf.Variable(1.5)

        def call(self, inputs):
            scores = inputs @ self.kernel
            if tf.reduce_sum(inputs) > 0:
                scores *= self.scale
            return tf.nn.softmax(scores)

    return Gated()


def text_model(kind, mask_zero=False, **options):
    layers = tf.keras.layers
    first = layers.Embedding(6, 3, wave, mask_zero=mask_zero, batch_input_shape=[2, None])
    weights = {"kernel_initializer": wave, "recurrent_initializer": wave}
    recurrent = getattr(layers, kind)(2, return_sequences=True, **weights, **options)
    return tf.keras.Sequential([first, recurrent, dense(6)])


def flattened_accuracy():
    class Flattened(tf.keras.metrics.SparseCategoricalAccuracy):
        def __init__(self, name="accuracy", dtype=tf.float32):
            super().__init__(name, dtype=dtype)

        def update_state(self, y_true, y_pred, sample_weight=None):
            y_true, y_pred = tf.reshape(y_true, [-1, 1]), tf.reshape(y_pred, [-1, 6, 1])
            return super().update_state(y_true, y_pred, sample_weight)

    return Flattened()


def wrapped(tff, make, data, metric=None, from_logits=False):
    return lambda: tff.learning.models.from_keras_model(
        make(),
        input_spec=data[0].element_spec,
        loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits),
        metrics=[(metric or tf.keras.metrics.SparseCategoricalAccuracy)()],
    )


def rounds(process, data):
    state, found = process.initialize(), []
    for _ in range(2):
        output = process.next(state, data)
        state, metrics = output.state, output.metrics["client_work"]
        found.append([[name, *numbers(value)] for name, value in metrics["train"].items()])
    return [str(process.next.type_signature), found, numbers(process.get_model_weights(state))]


def fed_avg(tff, model, data):
    sgd = tff.learning.optimizers.build_sgdm
    return rounds(tff.learning.algorithms.build_weighted_fed_avg(model, sgd(0.2), sgd(1.0)), data)


def text_generation(tff, metric=flattened_accuracy, **options):
    model_fn = wrapped(tff, lambda: text_model(**options), texts(), metric, from_logits=True)
    return fed_avg(tff, model_fn, texts())


def other_algorithms(tff):
    algorithms, model_fn = tff.learning.algorithms, wrapped(tff, classifier, points())
    trained = rounds(algorithms.build_fed_sgd(model_fn), points())
    evaluation = algorithms.build_fed_eval(model_fn)
    metrics = evaluation.next(evaluation.initialize(), points()).metrics
    return [trained, numbers(metrics["client_work"]["eval"])]


def functional(tff):
    model = tff.learning.models.functional_model_from_keras(
        classifier,
        tf.keras.losses.SparseCategoricalCrossentropy(),
        points()[0].element_spec,
        collections.OrderedDict(accuracy=tf.keras.metrics.SparseCategoricalAccuracy),
    )
    return fed_avg(tff, model, points())


def two_heads(tff):
    """With a regulariser, a frozen layer, weighted losses and a metric of its own."""

    class Distance(tf.keras.metrics.Metric):
        def __init__(self, name="distance", dtype=None):
            super().__init__(name, dtype)
            self.largest = self.add_weight("largest", initializer="ones")
            self.positive = tf.Variable(0.0, trainable=False)

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.largest.assign(tf.maximum(self.largest, tf.reduce_max(y_pred[1])))
            if tf.reduce_sum(y_pred[1]) > 0:
                self.positive.assign_add(1.0)

        def result(self):
            return self.largest + self.positive

    def model_fn():
        inputs = tf.keras.Input((4,))
        hidden = dense(3, bias_regularizer="l2")(dense(4, trainable=False)(tf.square(inputs)))
        model = tf.keras.Model(inputs, [dense(3)(hidden), dense(1)(hidden)])
        losses = tf.keras.losses
        return tff.learning.models.from_keras_model(
            model,
            [losses.SparseCategoricalCrossentropy(True), losses.Huber()],
            data[0].element_spec,
            [1.0, 0.5],
            [Distance()],
        )

    data = [d.map(lambda batch: (batch["x"], (batch["y"], batch["x"][:, :1]))) for d in points()]
    return fed_avg(tff, model_fn, data)


def binary(tff):
    """Words, with a lookup table, a mask that a layer uses, and metrics with arrays for state."""

    def model_fn():
        layers, metrics = tf.keras.layers, tf.keras.metrics
        words = layers.TextVectorization(vocabulary=["a", "b", "c"], output_sequence_length=3)
        inputs = tf.keras.Input((1,), dtype=tf.string)
        embedded = layers.Embedding(5, 2, wave, mask_zero=True)(words(inputs))
        outputs = dense(1, activation="sigmoid")(layers.GlobalAveragePooling1D()(embedded))
        return tff.learning.models.from_keras_model(
            tf.keras.Model(inputs, outputs),
            tf.keras.losses.BinaryCrossentropy(),
            data[0].element_spec,
            metrics=[metrics.AUC(5, name="area"), metrics.Recall(name="found")],
        )

    rows = ([["a b"], ["c"], ["b x c"], ["c c"], ["a"]], [[1], [0], [1], [0], [1]])
    data = [tf.data.Dataset.from_tensor_slices(rows).skip(count).batch(2) for count in (0, 2)]
    return fed_avg(tff, model_fn, data)


def relatives(tff):
    algorithms, optimizers = tff.learning.algorithms, tff.learning.optimizers
    model_fn, sgd = wrapped(tff, classifier, points()), optimizers.build_sgdm
    processes = [
        algorithms.build_unweighted_fed_avg(model_fn, sgd(0.2), optimizers.build_adam(0.1)),
        algorithms.build_weighted_mime_lite(model_fn, sgd(0.2, 0.5), sgd(1.0)),
    ]
    return [rounds(process, points()) for process in processes]


def reconstruction(tff):
    class User(tf.keras.layers.Layer):
        def build(self, shape):
            self.taste = self.add_weight(shape=(1, 3), initializer=wave, name="taste")
            super().build(shape)

        def call(self, inputs):
            return self.taste

    def model_fn():
        item, items, user = tf.keras.Input([1]), tf.keras.layers.Embedding(3, 3, wave), User()
        rating = tf.keras.layers.Dot(1)([user(item), tf.keras.layers.Flatten()(items(item))])
        return tff.learning.models.ReconstructionModel.from_keras_model_and_layers(
            tf.keras.Model(item, rating),
            global_layers=[items],
            local_layers=[user],
            input_spec=data[0].element_spec,
        )

    data = [dataset.map(lambda batch: (batch["y"], batch["x"][:, :1])) for dataset in points()]
    sgd, algorithms = tff.learning.optimizers.build_sgdm, tff.learning.algorithms
    options = {
        "loss_fn": tf.keras.losses.MeanSquaredError,
        "metrics_fn": lambda: [tf.keras.metrics.MeanAbsoluteError()],
        "reconstruction_optimizer_fn": sgd(0.1),
    }
    process = algorithms.build_fed_recon(model_fn, client_optimizer_fn=sgd(0.2), **options)
    evaluation = algorithms.build_fed_recon_eval(model_fn, **options)
    metrics = evaluation.next(evaluation.initialize(), data).metrics
    return [rounds(process, data), numbers(metrics["client_work"]["eval"])]


def personalisation(tff):
    """The optimizer makes its slots inside a dataset's `reduce`."""

    @tf.function
    def evaluate(model, dataset):
        model.reset_metrics()
        count = dataset.batch(2).reduce(0, lambda n, x: n + model.forward_pass(x, False)[2])
        return collections.OrderedDict(n=count, sums=model.report_local_unfinalized_metrics())

    def strategy():
        optimizer = tf.keras.optimizers.Adam(0.1)

        @tf.function
        def personalise(model, train_data, test_data, context=None):
            def step(count, batch):
                with tf.GradientTape() as tape:
                    loss = model.forward_pass(batch).loss
                optimizer.minimize(loss, model.trainable_variables, tape)
                return count + 1

            steps = train_data.batch(2).reduce(0, step)
            return collections.OrderedDict(steps=steps, after=evaluate(model, test_data))

        return personalise

    model_fn = wrapped(tff, classifier, points())
    computation = tff.learning.algorithms.build_personalization_eval_computation(
        model_fn, collections.OrderedDict(adam=strategy), evaluate
    )
    weights = tff.learning.models.ModelWeights.from_model(model_fn()).convert_variables_to_arrays()
    unbatched = [dataset.unbatch() for dataset in points()]
    data = [collections.OrderedDict(train_data=d, test_data=d.take(3)) for d in unbatched]
    return [sorted(column) for column in numbers(computation(weights, data))]


def own_algorithm(tff, make_optimizer, make=classifier, data=points, **options):
    """Clients train a `VariableModel` at a rate from the server, which has momentum."""
    model_fn = wrapped(tff, make, data(), **options)

    def server_parts():
        model, optimizer = model_fn(), tf.keras.optimizers.SGD(1.0, momentum=0.5)
        optimizer.build(model.trainable_variables)
        return model.trainable_variables, optimizer

    @tff.tensorflow.computation
    def first():
        variables, optimizer = server_parts()
        return variables, list(optimizer.variables())

    state_type = first.type_signature.result
    data_type = tff.SequenceType(tff.types.tensorflow_to_type(model_fn().input_spec))

    @tf.function
    def train(model, dataset, weights, optimizer):
        variables = model.trainable_variables
        tf.nest.map_structure(lambda v, w: v.assign(w), variables, weights)
        for batch in dataset:
            with tf.GradientTape() as tape:
                output = model.forward_pass(batch)
            optimizer.apply_gradients(zip(tape.gradient(output.loss, variables), variables))  # noqa: B905
        change = tf.nest.map_structure(tf.subtract, weights, variables)
        return change, model.report_local_unfinalized_metrics()

    @tf.function
    def update(variables, optimizer, state, change):
        both = (variables, list(optimizer.variables()))
        tf.nest.map_structure(lambda v, value: v.assign(value), both, state)
        optimizer.apply_gradients(zip(change, variables))  # noqa: B905
        return both

    @tff.tensorflow.computation(data_type, state_type[0], np.float32)
    def at_client(dataset, weights, rate):
        return train(model_fn(), dataset, weights, make_optimizer(rate))

    @tff.tensorflow.computation(state_type, state_type[0])
    def at_server(state, change):
        return update(*server_parts(), state, change)

    @tff.federated_computation(
        tff.FederatedType(state_type, tff.SERVER),
        tff.FederatedType(data_type, tff.CLIENTS),
        tff.FederatedType(np.float32, tff.SERVER),
    )
    def one_round(state, datasets, rate):
        sent = (datasets, tff.federated_broadcast(state[0]), tff.federated_broadcast(rate))
        change, metrics = tff.federated_map(at_client, sent)
        state = tff.federated_map(at_server, (state, tff.federated_mean(change)))
        return state, tff.federated_sum(metrics)

    state = first()
    for rate in (0.2, 0.1):
        state, metrics = one_round(state, data(), rate)
    return numbers([state, metrics])


PROGRAMS = {
    "classifier": lambda tff: fed_avg(tff, wrapped(tff, classifier, points()), points()),
    "subclassed": lambda tff: fed_avg(tff, wrapped(tff, subclassed, points()), points()),
    "stateful_gru": lambda tff: text_generation(tff, kind="GRU", stateful=True),
    "relu_gru": lambda tff: text_generation(tff, None, kind="GRU", activation="relu"),
    "other_algorithms": other_algorithms,
    "functional": functional,
    "two_heads": two_heads,
    "binary": binary,
    "relatives": relatives,
    "reconstruction": reconstruction,
    "personalisation": personalisation,
    "own_sgd": lambda tff: own_algorithm(tff, tf.keras.optimizers.SGD),
    "own_adam": lambda tff: own_algorithm(tff, lambda _: tf.keras.optimizers.Adam(0.05)),
    "own_legacy_adam": lambda tff: own_algorithm(tff, tf.keras.optimizers.legacy.Adam),
    "own_stateful_gru": lambda tff: own_algorithm(
        tff,
        tf.keras.optimizers.legacy.SGD,
        lambda: text_model("GRU", stateful=True),
        texts,
        from_logits=True,
    ),
}


if __name__ == "__main__":
    import tensorflow_federated as tff

    lines = (f'"{name}": {json.dumps(program(tff))}' for name, program in PROGRAMS.items())
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
