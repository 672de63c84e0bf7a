"""The fast form of Keras's recurrent layers, against eager Keras."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import fedcore as tff
from fedcore.keras.networks import graphs as model_graphs
from fedcore.keras.recurrent import gradients, substitution
from fedcore.tensorflow.graph.inlining import inline
from fedcore.tensorflow.optimise import sequential
from fedcore.tracing.computation import node_of

# Some releases of Keras say this of their own recurrent layers.
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")

BATCH, TIME, FEATURES, UNITS = 4, 5, 2, 3
# Holes, padding on either side, and nothing at all.
MASK = np.array([[1, 0, 1, 0, 1], [0, 0, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 0, 0, 0]], bool)
KINDS = {
    "lstm": lambda **options: layers.LSTM(UNITS, **options),
    "gru": lambda **options: layers.GRU(UNITS, **options),
    "gru_reset_before": lambda **options: layers.GRU(UNITS, reset_after=False, **options),
}


def built(layer, seed=0):
    rng = np.random.default_rng(seed)
    layer.build((None, None, FEATURES))
    layer.set_weights([rng.normal(0, 0.6, weight.shape) for weight in layer.weights])
    return layer


def normal(*shape, seed=1, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def is_fast(nodes):
    return any(map(gradients.is_exact, nodes))


def graph_of(computation):
    return node_of(computation).traced().graph


def compare(function, *arguments, fast=True, sized=False):
    """Holds `function` in a computation equal to itself run eagerly."""

    def shape(array):
        return array.shape if sized else [None] * (array.ndim - 1) + [array.shape[-1]]

    types = [tff.TensorType(array.dtype, shape(array)) for array in arguments]
    computation = tff.tensorflow.computation(lambda given: function(*given), tff.to_type(types))
    assert is_fast(graph_of(computation).nodes()) == fast
    expected = tf.nest.flatten(function(*map(tf.constant, arguments)))
    for found, wanted in zip(tf.nest.flatten(computation(arguments)), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=2e-4, atol=2e-5)
    return computation


def score(outputs):
    return sum(tf.reduce_sum(tf.sin(output + 1)) for output in tf.nest.flatten(outputs))


def with_gradients(layer, call):
    def function(*given):
        sources = [x for x in given if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = call(*given)
            loss = score(outputs)
        return outputs, tape.gradient(loss, [*sources, *(v.value for v in layer.trainable_weights)])

    return function


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 12))]
)
def test_combinations_of_options(seed):
    kind = list(KINDS)[seed % 3]
    # Each kind meets each option both ways.
    rng = np.random.default_rng([seed % 3, seed // 6])
    flags = iter((rng.integers(2, size=9) ^ (seed // 3 % 2)).astype(bool).tolist())
    names = ("return_sequences", "return_state", "go_backwards", "zero_output_for_mask", "use_bias")
    options = {name: next(flags) for name in names}
    has_mask, has_states, sized, is_double = flags
    dtype = "float64" if is_double else "float32"
    activation = ("tanh", "relu", "linear", "sigmoid")[seed % 4]
    layer = built(KINDS[kind](activation=activation, dtype=dtype, **options), seed)
    count = len(layer.state_size) if has_states else 0
    states = [normal(BATCH, UNITS, seed=index, dtype=dtype) for index in range(count)]

    def call(x, mask, *states):
        return layer(x, mask=mask if has_mask else None, initial_state=list(states) or None)

    x = normal(BATCH, TIME, FEATURES, dtype=dtype)
    compare(with_gradients(layer, call), x, MASK, *states, sized=sized)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_both_directions_with_masks_and_states(kind):
    layer = built(layers.Bidirectional(KINDS[kind](return_sequences=True, return_state=True)))
    count = 2 * len(layer.forward_layer.state_size)
    call = with_gradients(layer, lambda x, m, state: layer(x, [state] * count, mask=m))
    compare(call, normal(BATCH, TIME, FEATURES), MASK, normal(BATCH, UNITS))


def test_input_dropout_draws_what_keras_draws():
    layer = built(layers.LSTM(UNITS, dropout=0.5, seed=3))
    weights = [v.value for v in layer.trainable_variables]

    def call(x):
        return layer.stateless_call(weights, [tf.constant([3, 0], "int64")], x, training=True)[0]

    x = normal(BATCH, TIME, FEATURES)
    compare(with_gradients(layer, call), x)
    assert not np.allclose(call(x), layer(x))


class Doubling(layers.LSTMCell):
    def call(self, inputs, states, training=False):
        return super().call(2 * inputs, states, training)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.RNN(Doubling(UNITS)),
        lambda: layers.GRU(UNITS, activation="softsign"),
        lambda: layers.LSTM(UNITS, recurrent_activation="hard_sigmoid"),
        lambda: layers.LSTM(UNITS, recurrent_dropout=0.5),
        lambda: layers.LSTM(UNITS, dtype="mixed_bfloat16"),
    ],
)
def test_other_layers_take_keras_path(make):
    layer = built(make())
    with substitution.active():
        assert not traces_fast(lambda x: layer(x, training=True))


def traces_fast(call):
    spec = tf.TensorSpec([None, TIME, FEATURES])
    function = tf.function(lambda x: call(x), autograph=False).get_concrete_function(spec)
    return is_fast(function.function_def.node_def)


def test_keras_is_as_before_on_other_threads_and_afterwards():
    layer, seen = built(layers.LSTM(UNITS)), []
    layer(normal(BATCH, TIME, FEATURES))
    before = dict(vars(layer)), dict(vars(layer.cell))

    @tff.tensorflow.computation(tff.TensorType(np.float32, [None, TIME, FEATURES]))
    def computation(x):
        thread = threading.Thread(target=lambda: seen.append(traces_fast(layer)))
        thread.start()
        thread.join()
        return layer(x)

    assert is_fast(graph_of(computation).nodes())
    assert [*seen, traces_fast(layer)] == [False, False]
    assert (vars(layer), vars(layer.cell)) == before


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_second_order_gradients(kind):
    layer = built(KINDS[kind](return_sequences=True))
    first = with_gradients(layer, lambda x: layer(x, mask=tf.constant(MASK)))
    compare(with_gradients(layer, lambda x: first(x)[1]), normal(BATCH, TIME, FEATURES))


@pytest.mark.slow
def test_jacobians():
    layer = built(layers.LSTM(UNITS))

    def jacobian(x):
        with tf.GradientTape(persistent=True) as tape:
            outputs = layer(x)
        kernel = layer.cell.recurrent_kernel.value
        return tape.jacobian(outputs, kernel, experimental_use_pfor=not tf.executing_eagerly())

    compare(jacobian, normal(2, TIME, FEATURES))


def test_forward_mode_is_refused():
    layer = built(layers.LSTM(UNITS))

    def derivative(x):
        with tf.autodiff.ForwardAccumulator(x, x) as accumulator:
            return accumulator.jvp(layer(x) + x[:, 0, :1])

    with pytest.raises(NotImplementedError, match="ForwardAccumulator"):
        compare(derivative, normal(BATCH, TIME, FEATURES), sized=True)


def test_a_stateful_layer_goes_on_where_it_stopped():
    def twice(x):
        layer = layers.GRU(
            2, stateful=True, kernel_initializer="ones", recurrent_initializer="ones"
        )
        return layer(x), layer(x)

    compare(twice, normal(BATCH, 2, FEATURES), sized=True)


def in_function(layer, x):
    return layer(x) if tf.executing_eagerly() else tf.function(lambda x: layer(x))(x)


def in_loop(layer, x):
    def step(index, total):
        return index + 1, total + tf.reduce_mean(layer(x * total))

    return tf.while_loop(lambda index, _: index < 2, step, (0, tf.constant(1.0)))[1]


def in_branch(layer, x):
    return tf.cond(tf.size(x) > 0, lambda: layer(x), lambda: tf.zeros([BATCH, UNITS]))


@pytest.mark.parametrize("within", [in_function, in_loop, in_branch])
def test_gradients_through_control_flow(within):
    layer = built(layers.LSTM(UNITS))
    compare(with_gradients(layer, lambda x: within(layer, x)), normal(BATCH, TIME, FEATURES))


def test_each_loop_has_one_product_and_suits_one_thread():
    layer = built(layers.LSTM(UNITS))
    graph = inline(graph_of(compare(with_gradients(layer, layer), normal(BATCH, TIME, FEATURES))))
    assert sequential.is_possible(graph)
    loops = [node for node in graph.nodes() if "While" in node.op]
    bodies = [graph.definitions[node.attr["body"].func.name].node_def for node in loops]
    assert [sum(node.op == "MatMul" for node in body) for body in bodies] == [1, 1]


def test_the_gradients_count_as_linear():
    layer = built(layers.GRU(UNITS))
    with substitution.active():
        traced = tf.function(lambda x: layer(x)).get_concrete_function(normal(1, 1, FEATURES))
    assert is_fast(traced.function_def.node_def)
    assert model_graphs.has_linear_gradients(traced.graph)
    assert not model_graphs.has_custom_gradients(traced.graph)


@pytest.mark.slow
def test_a_round_of_fed_avg_is_fit(monkeypatch):
    from fedcore.keras.recurrent import recurrence

    backward, traced = recurrence.backward_loop, []
    monkeypatch.setattr(recurrence, "backward_loop", lambda *x: traced.append(1) or backward(*x))

    def network():
        stack = [layers.Embedding(6, 2, mask_zero=True), layers.LSTM(3, return_sequences=True)]
        stack[1].supports_masking = True
        return keras.Sequential([keras.Input((TIME,), dtype="int32"), *stack, layers.GRU(2)])

    tokens = np.random.default_rng(0).integers(0, 6, (6, TIME), np.int32)
    data = tf.data.Dataset.from_tensor_slices((tokens, normal(6, 2))).batch(4)
    process = tff.learning.algorithms.build_weighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(
            network(), input_spec=data.element_spec, loss=keras.losses.MeanSquaredError()
        ),
        tff.learning.optimizers.build_sgdm(0.5),
    )
    state, model = process.initialize(), network()
    model.set_weights(process.get_model_weights(state).trainable)
    model.compile(keras.optimizers.SGD(0.5), "mse", run_eagerly=True)
    model.fit(data, verbose=0, shuffle=False)
    trained = process.get_model_weights(process.next(state, [data, data]).state).trainable
    assert traced
    for found, wanted in zip(trained, model.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
