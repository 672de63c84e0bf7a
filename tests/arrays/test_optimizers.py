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
