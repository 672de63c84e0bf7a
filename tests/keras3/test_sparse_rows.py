"""Tables that clients touch by rows: the results of dense arithmetic, without its passes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.aggregators import value_types
from fedcore.tensorflow.graph import editing, inlining
from fedcore.tensorflow.many_clients import across_clients

ROWS, WIDTH, RATE = 50, 4, 0.5
SPEC = (tf.TensorSpec([None, 3], tf.int32), tf.TensorSpec([None, 1], tf.float32))
algorithms, layers = tff.learning.algorithms, keras.layers


@pytest.fixture(autouse=True)
def passes(monkeypatch):
    """Gives the ops that each client of the last loop applies to a whole table."""
    monkeypatch.setattr(editing, "MIN_TABLE_ELEMENTS", ROWS * WIDTH)
    loops = []
    build = across_clients.ClientLoop.__init__

    def noting(self, *arguments):
        build(self, *arguments)
        loops.append(self._for_client)

    def dense_ops():
        graph = inlining.inline(loops[-1])
        bodies = [n.attr["body"].func.name for n in graph.main.node_def if "While" in n.op]
        found = set()
        for function in (graph.main, *(graph.library[name] for name in bodies)):
            editor = editing.Editor(function, dict(graph.library))
            for node in function.node_def:
                names = [*editing.data_inputs(node), *editing.output_names(node)]
                if any(editor.spec(name).shape == [ROWS, WIDTH] for name in names):
                    found.add(node.op.removeprefix("Stateless"))
        return found - {"GatherV2", "Identity", "Size", "If", "While"}

    monkeypatch.setattr(across_clients.ClientLoop, "__init__", noting)
    return dense_ops


class Tied(layers.Embedding):
    def call(self, ids):
        return tf.matmul(super().call(ids), self.embeddings, transpose_b=True)[..., :WIDTH]


def network(kind="plain"):
    keras.utils.set_random_seed(0)
    ids = keras.Input((3,), dtype="int32")
    table = (Tied if kind == "tied" else layers.Embedding)(
        ROWS,
        WIDTH,
        mask_zero=kind == "several",
        embeddings_regularizer="l2" if kind == "regularised" else None,
    )
    pool = layers.GlobalAveragePooling1D()
    x = pool(table(ids))
    if kind == "several":
        x = x * pool(table(ids[:, ::-1])) + pool(layers.Embedding(ROWS, WIDTH)(ids))
    return keras.Model(ids, layers.Dense(1)(x))


def model_fn(kind="plain"):
    return lambda: tff.learning.models.from_keras_model(network(kind), "mse", SPEC)


def clients():
    rng = np.random.default_rng(0)
    made = [
        (rng.integers(0, 12, (n, 3), np.int32), rng.normal(size=(n, 1)).astype(np.float32))
        for n in (7, 0, 2)
    ]
    for ids, _ in made:
        ids[:, 0] = 5
    return made


def datasets(data):
    return [tf.data.Dataset.from_tensor_slices(pair).batch(2) for pair in data]


def fit(kind, data, batch_size=2):
    """The weights after a round, with each client trained by Keras."""
    model = network(kind)
    model.compile(keras.optimizers.SGD(RATE), "mse", run_eagerly=True)
    start, trained = model.get_weights(), []
    for ids, labels in data:
        model.set_weights(start)
        if len(ids):
            model.fit(ids, labels, batch_size=batch_size, shuffle=False, verbose=0)
        trained.append(model.get_weights())
    counts = [len(ids) for ids, _ in data]
    return [np.average(weights, 0, counts) for weights in zip(*trained, strict=True)]


def assert_weights(output, expected):
    for found, wanted in zip(output.state.global_model_weights.trainable, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def fed_avg(kind="plain", **options):
    optimizer = tff.learning.optimizers.build_sgdm(RATE)
    return algorithms.build_weighted_fed_avg(model_fn(kind), optimizer, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["several", "tied", "regularised"])
def test_a_round_is_like_fit(kind, passes):
    process = fed_avg(kind)
    assert_weights(process.next(process.initialize(), datasets(clients())), fit(kind, clients()))
    assert (passes() == {"InplaceAdd"}) == (kind == "several")


@pytest.mark.slow
def test_real_datasets_and_faulty_clients(passes):
    process, data = fed_avg(), clients()
    state, expected = process.initialize(), fit("plain", data)
    unpacked = [d.flat_map(lambda *b: tf.data.Dataset.from_tensors(b)) for d in datasets(data)]
    assert_weights(process.next(state, unpacked), expected)
    assert passes() == {"InplaceAdd"}

    ids, labels = data[0]
    with pytest.warns(RuntimeWarning, match="updates of 1 of"):
        assert_weights(process.next(state, datasets([(ids, labels * np.nan), *data])), expected)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"client 3.*not in \[0, 50\)"):
        process.next(state, datasets([*data, (ids + ROWS, labels)]))
    state.global_model_weights.trainable[0][-1] = np.inf
    with pytest.warns(RuntimeWarning, match="updates of 3 of"):
        process.next(state, datasets(data))


def test_fed_sgd_is_one_step_on_all_the_data(passes):
    process = algorithms.build_fed_sgd(model_fn(), tff.learning.optimizers.build_sgdm(RATE))
    pooled = tuple(map(np.concatenate, zip(*clients(), strict=True)))
    output = process.next(process.initialize(), datasets(clients()))
    assert_weights(output, fit("plain", [pooled], batch_size=100))
    assert passes() == {"InplaceAdd"}


def test_a_functional_model_with_the_unweighted_mean(passes):
    model = tff.learning.models.functional_model_from_keras(network(), "mse", SPEC)
    process = algorithms.build_unweighted_fed_avg(model, tff.learning.optimizers.build_sgdm(RATE))
    expected = [fit("plain", [pair]) for pair in clients()[::2]]
    output = process.next(process.initialize(), datasets(clients()[::2]))
    assert_weights(output, [np.mean(pair, 0) for pair in zip(*expected, strict=True)])
    assert passes() == {"InplaceAdd"}


@pytest.mark.parametrize("is_segments", [False, True])
def test_a_hand_written_scatter_through_zeroing_and_clipping(is_segments, passes, monkeypatch):
    monkeypatch.setattr(value_types, "is_small", lambda *_: False)
    clipped = tff.aggregators.clipping_factory(3.0, tff.aggregators.MeanFactory())
    table_type = tff.TensorType(np.float32, [ROWS, WIDTH])
    mean = tff.aggregators.zeroing_factory(20.0, clipped).create(
        table_type, tff.TensorType(np.float32)
    )

    @tff.tensorflow.computation
    def scatter(ids, rows):
        if is_segments:
            return tf.math.unsorted_segment_sum(rows, ids, ROWS)
        return tf.scatter_nd(ids[:, None], rows, [ROWS, WIDTH])

    kinds = (
        tff.TensorType(np.int32, [None]),
        tff.TensorType(np.float32, [None, WIDTH]),
        np.float32,
    )

    @tff.federated_computation(*(tff.FederatedType(kind, tff.CLIENTS) for kind in kinds))
    def average(ids, rows, weights):
        return mean.next(mean.initialize(), tff.federated_map(scatter, (ids, rows)), weights).result

    ids = [np.int32(x) for x in ([1, 1, 7], [], [7, 49], [3, 3])]
    rows = [np.full((len(i), WIDTH), x, "f") for i, x in zip(ids, (2, 0, -0.5, -11), strict=True)]
    tables = np.zeros((4, ROWS, WIDTH))
    for table, *update in zip(tables[:3], ids, rows, strict=False):
        np.add.at(table, *update)
        table *= 3 / max(np.linalg.norm(table), 3)
    weights = [1.0, 2.0, 3.0, 4.0]
    np.testing.assert_allclose(average(ids, rows, weights), np.average(tables, 0, weights), 1e-5)
    assert passes() == {"InplaceAdd"}
    with pytest.raises(tf.errors.InvalidArgumentError, match="client 2"):
        average([*ids[:2], np.int32([7, ROWS]), ids[3]], rows, weights)


def test_a_factor_that_is_not_finite_reaches_every_row():
    @tff.tensorflow.computation
    def scaled(ids, factor):
        return tf.scatter_nd(ids[:, None], tf.ones([tf.size(ids), WIDTH]), [ROWS, WIDTH]) * factor

    total = tff.federated_computation(
        lambda ids, factor: tff.federated_sum(tff.federated_map(scaled, (ids, factor))),
        tff.FederatedType(tff.TensorType(np.int32, [None]), tff.CLIENTS),
        tff.FederatedType(np.float32, tff.CLIENTS),
    )
    expected = np.full((ROWS, WIDTH), np.nan)
    expected[2] = np.inf
    np.testing.assert_array_equal(total([np.int32([2]), np.int32([3])], [np.inf, 1.0]), expected)
