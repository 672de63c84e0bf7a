"""Flax's linen and NNX models, against plain loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedcore as tff
from fedcore.runtime.values import frozen
from jax_language.test_training import (
    ADAM,
    CLIENTS,
    COHORT,
    SGD,
    SOURCE,
    X,
    Y,
    after,
    algorithms,
    assert_close,
    by_hand,
    entropy,
    mean,
    model,
)
from shorthand import needs_jax

pytestmark = needs_jax
nn, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
OPTIMIZER = optax.chain(
    optax.add_decayed_weights(0.1, lambda params: {name: name == "Dense_0" for name in params}),
    optax.sgd(0.1, momentum=0.9),
)


def evaluated(made, weights):
    process = algorithms.build_fed_eval(made)
    state = process.set_model_weights(process.initialize(), weights)
    return process.next(state, COHORT).metrics["client_work"]["eval"]["current_round_metrics"][
        "loss"
    ]


class Linen(nn.Module):
    rate: float = 0.0

    @nn.compact
    def __call__(self, x, train):
        x = x * self.variable("constants", "scale", lambda: jnp.float32([1, 2, 3])).value
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5, epsilon=0.1)(nn.Dense(4)(x))
        return nn.Dense(2)(nn.Dropout(self.rate, deterministic=not train)(jnp.tanh(x)))


@functools.cache
def linen_by_hand():
    first = jax.jit(Linen().init, static_argnums=2)(jax.random.key(0), X, False)

    @jax.jit
    def step(variables, state, x, y):
        def loss(params):
            outputs, new = Linen().apply(
                {**variables, "params": params}, x, True, mutable=["batch_stats"]
            )
            return entropy(outputs, y).mean(), new

        slopes, new = jax.grad(loss, has_aux=True)(variables["params"])
        updates, state = OPTIMIZER.update(slopes, state, variables["params"])
        return {
            **variables,
            **new,
            "params": optax.apply_updates(variables["params"], updates),
        }, state

    start = first, OPTIMIZER.init(first["params"])
    return first, mean(
        [functools.reduce(lambda s, b: step(*s, *b), own, start)[0] for own in CLIENTS]
    )


def own_apply(variables, x, train):
    return Linen().apply(variables, x, train, mutable=["batch_stats"] if train else False)


@pytest.mark.slow
@pytest.mark.parametrize("apply_fn", [Linen().apply, own_apply])
def test_linen_with_statistics_and_constants(apply_fn):
    first, wanted = linen_by_hand()
    made = model(first, apply_fn)
    process = algorithms.build_weighted_fed_avg(made, OPTIMIZER)
    assert_close(made.params_from(weights := after(process)), wanted)
    assert list(weights.trainable) == ["params"] and "each size" not in tff.explain(process.next)
    assert_close(evaluated(made, weights), entropy(Linen().apply(wanted, X, False), Y).mean())


@pytest.mark.slow
def test_linen_in_other_forms():
    from flax.core import FrozenDict

    layer = nn.Dense(2)
    variables = layer.init(jax.random.key(0), X)
    wanted = by_hand(variables, SGD, layer.apply)
    for params, result in (
        (FrozenDict(variables), FrozenDict(wanted)),
        (variables["params"], wanted["params"]),
    ):
        made = model(params, layer)
        assert_close(
            made.params_from(after(algorithms.build_weighted_fed_avg(made, optax.sgd(0.1)))), result
        )


def test_only_linens_collections_are_kept_from_training():
    params = {
        "params": {"kernel": np.ones((3, 2), np.float32)},
        "more": {"b": np.ones(2, np.float32)},
    }
    plain = model(params, lambda p, x: x @ p["params"]["kernel"] + p["more"]["b"])
    wrapped = model(params, lambda p, x: nn.Dense(2, use_bias=False).apply(p, x))
    assert [list(x.first_weights().trainable) for x in (plain, wrapped)] == [
        ["params", "more"],
        ["params"],
    ]


class Table(nnx.Variable):
    pass


class Nnx(nnx.Module):
    def __init__(self, rate=0.0):
        rngs = nnx.Rngs(0)
        self.table = Table(jnp.linspace(1, 2, 3000).reshape(-1, 3))
        self.layers = nnx.Sequential(
            nnx.Linear(3, 3, rngs=rngs),
            nnx.BatchNorm(3, momentum=0.5, epsilon=0.1, rngs=rngs),
            nnx.Dropout(rate, rngs=rngs),
            jnp.tanh,
        )
        self.tied, self.last = self.layers.layers[0], nnx.Linear(3, 2, rngs=rngs)

    def __call__(self, x):
        return self.last(self.tied(self.layers(x * self.table[-1])))


def floats(module):
    return nnx.state(module, nnx.Not(nnx.RngState))


@pytest.mark.slow
def test_nnx_with_statistics_and_tied_and_frozen_weights():
    @nnx.jit
    def step(module, optimizer, x, y):
        optimizer.update(module, nnx.grad(lambda m: entropy(m(x), y).mean())(module))

    def kernels(params):
        return jax.tree.map_with_path(lambda path, _: "kernel" in str(path), params)

    transformation, ends = (
        optax.chain(optax.add_decayed_weights(0.1, kernels), optax.sgd(0.1, 0.9)),
        [],
    )
    for batches in CLIENTS:
        optimizer = nnx.Optimizer(module := Nnx(), transformation, wrt=nnx.Param)
        for batch in batches:
            step(module, optimizer, *batch)
        ends.append(floats(module))
    made = model(module := Nnx(), None)
    weights = after(algorithms.build_weighted_fed_avg(made, transformation))
    assert_close(floats(module), floats(Nnx()), 0)
    assert_close(floats(made.params_from(weights)), mean(ends))
    assert frozen.is_frozen(weights.non_trainable["table"])
    weights.assign_weights_to(module)
    assert_close(floats(module), mean(ends))
    module.eval()
    assert_close(evaluated(made, weights), entropy(module(X), Y).mean())


def test_private_rounds_refuse_statistics():
    private = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 3, 1.0)
    with pytest.raises(ValueError, match="statistics"):
        algorithms.build_unweighted_fed_avg(
            model(Nnx(), None), optax.sgd(0.1), model_aggregator=private
        )


class LinenMask(nn.Module):
    @nn.compact
    def __call__(self, x, deterministic):
        weights = self.param("w", nn.initializers.zeros, (64,))
        return weights * nn.Dropout(0.5)(jnp.ones((len(x), 64)), deterministic)


def test_a_function_that_passes_on_no_keys():
    with pytest.raises(ValueError, match="parameter `rngs`"):
        model({"params": {"w": jnp.zeros(64)}}, lambda v, x: LinenMask().apply(v, x, False))


class NnxMask(nnx.Module):
    def __init__(self):
        self.w, self.drop = nnx.Param(jnp.zeros(64)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.w * self.drop(jnp.ones((len(x), 64)))


def plain_mask(w, x, key):
    return w * 2 * jax.random.bernoulli(key, 0.5, (len(x), 64))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("params", "apply_fn"),
    [
        ({"params": {"w": jnp.zeros(64)}}, LinenMask().apply),
        (NnxMask(), None),
        (jnp.zeros(64), plain_mask),
    ],
    ids=["linen", "nnx", "plain"],
)
def test_draws_differ_by_client_step_and_round_and_not_by_company(params, apply_fn):
    made = model(params, apply_fn, lambda outputs, _: -outputs.sum(1))
    process = algorithms.build_unweighted_fed_avg(made, optax.sgd(0.5))

    def kept(*cohorts):
        """How often each weight was kept, for each example."""
        return jax.tree.leaves(after(process, cohorts).trainable)[0]

    first, second, long = [(X[:1], Y[:1])], [(X[1:2], Y[:1])], [(X[:6], Y[:6])] * 2
    assert set(kept([first])) == {0, 1} and (kept([first]) != kept([second])).any()
    assert set(kept([first * 2])) == set(kept([first], [first])) == {0, 1, 2}
    assert 0.5 in kept([first, first])
    short = [(X[:3], Y[:3])]
    assert_close(kept([short, long, first]), (kept([short]) + kept([long]) + kept([first])) / 3)


@pytest.mark.slow
def test_a_run_with_dropout_resumes_bit_for_bit(tmp_path):
    first, rebuilt = (
        algorithms.build_weighted_fed_avg(model(Nnx(0.3), None), SGD, ADAM) for _ in range(2)
    )

    def run(process, folder, rounds):
        manager = tff.program.FileProgramStateManager(tmp_path / folder)
        state = tff.simulation.run_training_process(
            process,
            lambda number: SOURCE.cohort([number % 2, 2]),
            rounds,
            program_state_manager=manager,
        )
        return [x.tobytes() for x in jax.tree.leaves(process.get_model_weights(state))]

    assert run(first, "stopped", 1) != run(rebuilt, "stopped", 3) == run(first, "whole", 3)
