"""`from_jax` against a plain optax loop at each client."""

import collections
import dataclasses
import functools
import subprocess
import sys

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedcore as tff
from shorthand import needs_jax

pytestmark = needs_jax
algorithms, optimizers = tff.learning.algorithms, tff.learning.optimizers
SIZES, BATCH = [6, 1, 13, 4, 3], 4
rng = np.random.default_rng(0)
X = rng.standard_normal((sum(SIZES), 3), np.float32)
Y = (X.sum(1) > 0).astype(np.int32)
OWNERS = np.repeat(np.arange(len(SIZES)), SIZES)
SOURCE = tff.simulation.datasets.ClientData.from_arrays((X, Y), OWNERS).as_data_source(BATCH)
SPEC, COHORT = SOURCE.federated_type.member.element, SOURCE.cohort(range(len(SIZES)))
CLIENTS = [
    [(X[rows], Y[rows]) for rows in np.split(own, range(BATCH, len(own), BATCH))]
    for own in np.split(np.arange(len(X)), np.cumsum(SIZES)[:-1])
]
PARAMS = {"w": rng.standard_normal((3, 2), np.float32), "b": np.float32([0.1, -0.1])}
# Shared, so that the plain loops compile their steps once.
ADAM, SGD = optax.adam(0.1), optax.sgd(0.1)
entropy = optax.softmax_cross_entropy_with_integer_labels


def linear(params, x):
    return x @ params["w"] + params["b"]


def accuracy(outputs, labels):
    return outputs.argmax(-1) == labels


def model(params=PARAMS, apply_fn=linear, loss=entropy, spec=SPEC, metrics=None):
    return tff.learning.models.from_jax(params, apply_fn, loss, spec, metrics)


@functools.cache
def slope_of(apply_fn):
    return jax.jit(jax.grad(lambda params, x, y: entropy(apply_fn(params, x), y).mean()))


@functools.cache
def step_of(optimizer):
    def step(params, state, slopes):
        updates, state = optimizer.update(slopes, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step)


def trained(params, optimizer, batches, apply_fn=linear, extra=lambda params: None):
    state = optimizer.init(params)
    for batch in batches:
        slopes = slope_of(apply_fn)(params, *batch)
        if (term := extra(params)) is not None:
            slopes = jax.tree.map(jnp.add, slopes, term)
        params, state = step_of(optimizer)(params, state, slopes)
    return params


def mean(trees, weights=SIZES):
    return jax.tree.map(lambda *x: np.average(x, 0, weights).astype(x[0].dtype), *trees)


def by_hand(params, optimizer, apply_fn=linear, **options):
    return mean([trained(params, optimizer, own, apply_fn, **options) for own in CLIENTS])


def after(process, cohorts=(COHORT,)):
    state = process.initialize()
    for cohort in cohorts:
        state = process.next(state, cohort).state
    return process.get_model_weights(state)


def assert_close(found, wanted, atol=1e-5):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=atol), found, wanted)


OPTAX = {
    "clipped, masked and scheduled": optax.chain(
        optax.clip_by_global_norm(0.3),
        optax.adamw(
            optax.linear_schedule(0.1, 0.01, 3), weight_decay=0.5, mask={"w": True, "b": False}
        ),
    ),
    "accumulating": optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 2),
    "with a key and the first weights": optax.chain(
        optax.add_noise(0.01, 0.5, 0), optax.contrib.schedule_free_sgd(0.1)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTAX)
def test_optax_at_the_clients_and_at_the_server(name):
    optimizer, params = OPTAX[name], PARAMS
    state = optimizer.init(params)
    for _ in range(2):
        change = jax.tree.map(np.subtract, params, by_hand(params, optimizer))
        params, state = step_of(optimizer)(params, state, change)
    process = algorithms.build_weighted_fed_avg(model(), optimizer, optimizer)
    assert_close(after(process, [COHORT, CLIENTS]).trainable, params, 1e-4)


def test_fedcores_optimizers_with_a_schedule_in_python():
    ours = optimizers.schedule_learning_rate(
        optimizers.build_sgdm(1.0, momentum=0.5), lambda step: 0.2 if step < 2 else 0.05
    )
    theirs = optax.sgd(lambda step: jnp.where(step < 2, 0.2, 0.05), momentum=0.5)
    assert_close(
        after(algorithms.build_weighted_fed_avg(model(), ours)).trainable, by_hand(PARAMS, theirs)
    )


@pytest.mark.slow
def test_rates_by_round():
    wanted = by_hand(by_hand(PARAMS, optax.sgd(0.2)), SGD)
    rate, injected = lambda n: 0.2 / (n + 1), optax.inject_hyperparams(optax.sgd)(1.0)
    for process in (
        algorithms.build_weighted_fed_avg(model(), injected, client_learning_rate_fn=rate),
        algorithms.build_weighted_fed_avg_with_optimizer_schedule(
            model(), rate, optimizers.build_sgdm
        ),
        algorithms.build_weighted_fed_avg_with_optimizer_schedule(model(), rate, optax.sgd),
    ):
        assert_close(after(process, [COHORT] * 2).trainable, wanted)


def test_fed_prox():
    pull = lambda params: jax.tree.map(lambda x, first: 0.7 * (x - first), params, PARAMS)  # noqa: E731
    process = algorithms.build_weighted_fed_prox(model(), 0.7, optax.sgd(0.2))
    assert_close(after(process).trainable, by_hand(PARAMS, optax.sgd(0.2), extra=pull))


def test_fed_sgd():
    process = algorithms.build_fed_sgd(model(), optax.sgd(0.5))
    assert_close(after(process).trainable, trained(PARAMS, optax.sgd(0.5), [(X, Y)]))


@pytest.mark.slow
@pytest.mark.parametrize("base", [optimizers.build_sgdm(0.1, 0.5), optax.sgd(0.1, 0.5)])
def test_mime_lite(base):
    momentum = jax.tree.map(lambda x: 0.5 * x, slope_of(linear)(PARAMS, X, Y))
    wanted = by_hand(by_hand(PARAMS, SGD), SGD, extra=lambda _: momentum)
    assert_close(
        after(algorithms.build_weighted_mime_lite(model(), base), [COHORT] * 2).trainable, wanted
    )


def test_scaffold():
    params, server = PARAMS, jax.tree.map(np.zeros_like, PARAMS)
    controls = [server] * len(CLIENTS)
    for _ in range(2):
        ends = []
        for client, batches in enumerate(CLIENTS):
            term = jax.tree.map(np.subtract, server, controls[client])
            ends.append(trained(params, SGD, batches, extra=lambda _, term=term: term))
            span = 0.1 * len(batches)
            controls[client] = jax.tree.map(
                lambda x, y, t, span=span: (x - y) / span - t, params, ends[-1], term
            )
        params, server = mean(ends, None), mean(controls, None)
    assert_close(after(algorithms.build_scaffold(model(), 0.1, 5), [COHORT] * 2).trainable, params)


@pytest.mark.slow
@pytest.mark.parametrize("is_on_host", [True, False])
def test_large_clients_and_a_devices_path(is_on_host, monkeypatch):
    monkeypatch.setattr("fedcore.jax.vectorising._HOST_STEP_BYTES", 1)
    monkeypatch.setattr("fedcore.jax.training.steps._HOST_CALL_BYTES", 128)
    monkeypatch.setattr("fedcore.jax.windows.is_on_host", lambda: is_on_host)
    process = algorithms.build_weighted_fed_avg(model(), ADAM)
    assert_close(after(process).trainable, by_hand(PARAMS, ADAM))
    assert ("clients are large" in tff.explain(process.next)) == is_on_host


def test_a_finalizer_in_jax_that_sorts_the_weights_keys():
    made, templates = model(), tff.learning.templates
    step = tff.jax.computation(
        lambda w, update: w._replace(trainable=jax.tree.map(jnp.subtract, w.trainable, update))
    )
    kinds = (), made.weights_type, made.weights_type.trainable

    @tff.federated_computation(*(tff.FederatedType(kind, tff.SERVER) for kind in kinds))
    def finalize(state, weights, update):
        return tff.templates.MeasuredProcessOutput(
            state, tff.federated_map(step, (weights, update)), state
        )

    nothing = tff.federated_computation(lambda: tff.federated_value((), tff.SERVER))
    process = templates.compose_learning_process(
        tff.jax.computation(made.first_weights),
        templates.build_broadcast_process(made.weights_type),
        templates.build_model_delta_client_work(
            made, SGD, tff.learning.ClientWeighting.NUM_EXAMPLES
        ),
        tff.aggregators.MeanFactory().create(kinds[2], tff.TensorType(np.float32)),
        templates.FinalizerProcess(nothing, finalize),
    )
    found = after(process, [COHORT] * 2).trainable
    assert_close(found, by_hand(by_hand(PARAMS, SGD), SGD))
    assert list(found) == ["w", "b"]


def test_metrics_in_training_and_evaluation():
    made = model(metrics=[accuracy])
    wanted = [accuracy(linear(PARAMS, X), Y).mean(), entropy(linear(PARAMS, X), Y).mean(), 27, 9]
    training = algorithms.build_weighted_fed_avg(made, optax.sgd(0.0))
    evaluation = algorithms.build_fed_eval(made)
    for metrics in (
        training.next(training.initialize(), COHORT).metrics["client_work"]["train"],
        evaluation.next(evaluation.initialize(), COHORT).metrics["client_work"]["eval"][
            "current_round_metrics"
        ],
    ):
        assert list(metrics) == ["accuracy", "loss", "num_examples", "num_batches"]
        assert_close(list(metrics.values()), wanted)
    each = algorithms.build_per_client_eval(made)(made.first_weights(), COHORT)
    assert_close(each["loss"], np.bincount(OWNERS, entropy(linear(PARAMS, X), Y)) / SIZES)


def centred(params, x):
    """Rows of zeros would make it NaN, and any other padding would move its mean."""
    y = linear(params, x / jnp.linalg.norm(x, axis=1, keepdims=True))
    return jnp.tanh(y - y.mean(0) / 2)


def running(params, x):
    return jnp.cumsum(linear(params, x)[::-1], 0)


def calling_back(params, x):
    return linear(params, jax.pure_callback(lambda v: np.float32(v / len(v)), x, x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("apply_fn", "words"),
    [
        (centred, "vectorised, in JAX on the cpu\n"),
        (running, "each size of batch"),
        (calling_back, "looped, because it has calls of code outside JAX"),
    ],
)
def test_short_batches_change_nothing(apply_fn, words):
    process = algorithms.build_weighted_fed_avg(model(apply_fn=apply_fn), ADAM)
    assert_close(after(process).trainable, by_hand(PARAMS, ADAM, apply_fn))
    assert words in tff.explain(process.next)


@pytest.mark.slow
def test_batches_of_other_lengths_and_clients_without_any():
    def pooled(params, x):
        return linear(params, x["tokens"].mean(1) * x["scale"])

    def batch(rows, length):
        tokens = np.random.default_rng(length).standard_normal((rows, length, 3), np.float32)
        return {"tokens": tokens, "scale": np.float32(length)}, Y[:rows]

    clients = [[batch(3, 2), batch(0, 2), batch(3, 5), batch(3, 2)], [], [batch(2, 5)]]
    spec = {"tokens": (np.float32, [None, None, 3]), "scale": np.float32}, (np.int32, [None])
    process = algorithms.build_weighted_fed_avg(model(apply_fn=pooled, spec=spec), ADAM)
    own = [trained(PARAMS, ADAM, [b for b in c if len(b[1])], pooled) for c in clients]
    assert_close(after(process, [clients]).trainable, mean(own, [9, 0, 2]))


@pytest.mark.slow
def test_other_forms_of_batches():
    wanted = by_hand(PARAMS, SGD)
    spec = {
        "label": jax.ShapeDtypeStruct((4,), "int32"),
        "image": jax.ShapeDtypeStruct((4, 3), "float32"),
    }
    clients = [[{"image": x, "label": y} for x, y in own] for own in CLIENTS]
    process = algorithms.build_weighted_fed_avg(model(spec=spec), SGD)
    assert_close(after(process, [clients]).trainable, wanted)

    def loss(outputs, batch):
        return entropy(outputs, (batch.sum(1) > 0).astype(int))

    process = algorithms.build_weighted_fed_avg(model(loss=loss, spec=SPEC[0]), SGD)
    assert_close(after(process, [[[x for x, _ in own] for own in CLIENTS]]).trainable, wanted)


def test_a_client_too_large_to_pack(monkeypatch):
    monkeypatch.setattr("fedcore.runtime.sequences.tensors.MAX_BYTES", 100)
    monkeypatch.setattr("fedcore.jax.training.batches._BLOCK_BATCHES", 2)
    process = algorithms.build_weighted_fed_avg(model(), ADAM)
    assert_close(after(process).trainable, by_hand(PARAMS, ADAM))


@pytest.mark.slow
def test_unequal_clients_and_cohorts_compile_a_few_programs():
    sizes = np.random.default_rng(1).lognormal(3, 1.3, 600).astype(int) + 1
    owners = np.repeat(np.arange(600), sizes)
    rows = np.arange(len(owners)) % len(X)
    source = tff.simulation.datasets.ClientData.from_arrays(
        (X[rows], Y[rows]), owners
    ).as_data_source(32)
    process, compiled = (
        algorithms.build_weighted_fed_avg(model(apply_fn=centred), ADAM),
        [],
    )
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: compiled.extend([event] * ("backend_compile" in event))
    )
    after(process, [source.cohort(range(count)) for count in (600, 333, 70, 21, 9)])
    assert 0 < len(compiled) <= 8


Pair = collections.namedtuple("Pair", "w b")


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["parts", "order"], meta_fields=["last"]
)
@dataclasses.dataclass
class Layer:
    parts: dict
    order: np.ndarray
    last: object

    def __call__(self, x):
        return self.last(x @ self.parts[0] + self.parts[1])[:, self.order]


@pytest.mark.slow
def test_any_pytree():
    wanted = by_hand(PARAMS, SGD)
    params = [(), Pair(PARAMS["w"].astype(np.float64), jnp.array(PARAMS["b"]))]
    made = model(params, lambda params, x: linear(params[1]._asdict(), x))
    params[1].w[:] = 0
    weights = after(algorithms.build_weighted_fed_avg(made, SGD))
    assert_close(weights.trainable, [(), Pair(wanted["w"], wanted["b"])])
    assert_close(made.params_from(weights), weights.trainable)

    made = model(Layer({0: PARAMS["w"], 1: PARAMS["b"]}, np.int32([0, 1]), jnp.positive), None)
    layer = made.params_from(after(algorithms.build_weighted_fed_avg(made, SGD)))
    assert_close(layer(X), linear(wanted, X))


@pytest.mark.slow
def test_64_bits_and_bfloat16():
    with jax.enable_x64(True):
        made = model(jax.tree.map(np.float64, PARAMS))
        wanted = by_hand(jax.tree.map(np.float64, PARAMS), ADAM)
    found = after(algorithms.build_weighted_fed_avg(made, ADAM, optax.sgd(1.0))).trainable
    assert found["w"].dtype == np.float64
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-12), found, wanted)

    made = model(jax.tree.map(jnp.bfloat16, PARAMS))
    found = after(algorithms.build_weighted_fed_avg(made, ADAM)).trainable
    assert found["w"].dtype == jnp.bfloat16
    assert_close(jax.tree.map(np.float32, found), wanted, 0.03)


@pytest.mark.slow
def test_a_process_can_go_to_another_worker():
    process = algorithms.build_weighted_fed_avg(model(), ADAM, optax.sgd(0.5))
    state = process.initialize()
    wanted = process.next(state, COHORT).state.global_model_weights
    found = cloudpickle.loads(cloudpickle.dumps(process.next))(state, COHORT).state
    assert_close(found.global_model_weights, wanted, 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"loss": lambda o, y: entropy(o, y).mean()}, r"loss, result: .*each of .*shape \(\)"),
        ({"metrics": {"hits": lambda o, y: (o > 0).sum()}}, r"metrics\['hits'\], result"),
        ({"metrics": [lambda o, y: y]}, "a name of its own"),
        ({"metrics": {"loss": accuracy}}, "is taken"),
        ({"apply_fn": lambda _, x: linear(PARAMS, x)}, "depend on `params`"),
        ({"apply_fn": None}, "apply_fn"),
        ({"params": {"n": 3}}, "floating-point"),
        ({"spec": ((np.float32, [3]), np.int32)}, "batch_size"),
        ({"spec": ((np.str_, [None]), SPEC[1])}, r"field \[0\]: expected numeric"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        model(**options)


@pytest.mark.slow
def test_tensorflow_is_not_loaded():
    program = """
import sys, numpy as np, optax, fedcore as tff
rows = np.ones((4, 1), np.float32)
data = tff.simulation.datasets.ClientData.from_arrays((rows, rows), [0, 1, 1, 1])
source = data.as_data_source(2, replace=False)
model = tff.learning.models.from_jax(
    rows[:1], lambda w, x: x @ w, optax.squared_error, source.federated_type.member.element)
process = tff.learning.algorithms.build_weighted_fed_avg(
    model, optax.sgd(0.1), optax.adam(0.1), model_aggregator=tff.learning.robust_aggregator())
tff.simulation.run_training_process(process, source.selection_fn(2), 2)
assert not {"tensorflow", "keras", "flax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
