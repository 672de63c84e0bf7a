"""Each optimizer takes in every library the steps that it takes in TensorFlow, which are TFF's."""

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

import fedcore as tff
from fedcore.runtime.formulas import formula

built = tff.learning.optimizers
OPTIMIZERS = {
    "momentum": built.build_sgdm(0.1, 0.9),
    "adagrad": built.build_adagrad(0.1),
    "rmsprop": built.build_rmsprop(0.1),
    "adamw": built.build_adamw(0.1),
    "yogi": built.build_yogi(0.1),
    "adafactor": built.build_adafactor(0.1),
    "scheduled": built.schedule_learning_rate(
        built.build_adam(1.0), lambda step: 0.1 if step < 1 else 0.01
    ),
}
rng = np.random.default_rng(0)
# Enough alike tensors to be stacked.
WEIGHTS = [rng.standard_normal(shape, np.float32) for shape in [(3, 2), (), *[(2,)] * 8]]
WEIGHTS = list(map(np.asarray, WEIGHTS))


def descended(optimizer, weights):
    state = optimizer.initialize(weights)
    for _ in range(3):
        state, weights = optimizer.next(state, weights, [w * w for w in weights])
    return weights


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("library", ["NumPy", "PyTorch", "JAX", "a formula"])
def test_the_same_steps(name, library):
    optimizer = OPTIMIZERS[name]
    convert = {"PyTorch": torch.from_numpy, "JAX": jnp.asarray}.get(library, np.asarray)
    if library == "a formula":
        found = formula(lambda weights: descended(optimizer, weights))(WEIGHTS)
    else:
        found = descended(optimizer, list(map(convert, WEIGHTS)))
        assert type(found[0]) is type(convert(WEIGHTS[0]))
    for got, want in zip(found, descended(optimizer, list(map(tf.constant, WEIGHTS))), strict=True):
        assert np.asarray(got).dtype == np.float32
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("library", ["PyTorch", "JAX", "TensorFlow"])
def test_16_bits_take_the_steps_of_32(name, dtype, library):
    def ended(dtype):
        convert = {
            "PyTorch": lambda x: torch.tensor(x, dtype=getattr(torch, dtype)),
            "JAX": lambda x: jnp.asarray(x, dtype),
            "TensorFlow": lambda x: tf.cast(x, dtype),
        }[library]
        weight = first = convert([0.0, 0.0, 0.0])
        state = OPTIMIZERS[name].initialize(weight)
        for gradient in [1.0, 0.1, 0.0], [-0.5, 0.1, 0.0], [0.25, 0.0, 0.0]:
            state, weight = OPTIMIZERS[name].next(state, weight, convert(gradient))
        assert weight.dtype == first.dtype
        return list(map(float, weight))

    np.testing.assert_allclose(ended(dtype), ended("float32"), rtol=0.05)


def test_a_square_that_float16_cannot_hold_makes_no_leap():
    adam, weight = built.build_adam(0.1), np.zeros(1, np.float16)
    state = adam.initialize(weight)
    for gradient in 1e-3, 0.0:
        state, weight = adam.next(state, weight, np.full(1, gradient, np.float16))
    assert -0.2 < weight[0] < -0.09
