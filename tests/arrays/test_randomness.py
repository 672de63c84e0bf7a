"""Keyed numbers are those of TensorFlow's stateless ops, which seeded runs have always had."""

import numpy as np
import pytest
import tensorflow as tf

from fedcore.arrays import randomness

KEYS = [np.int64([7, 0]), np.int64([-(2**63) + 5, 2**40])]


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("shape", [(), (0,), (3, 333)])
def test_uniform_and_normal_numbers(key, shape):
    assert np.array_equal(randomness.uniform(key, shape), tf.random.stateless_uniform(shape, key))
    for dtype, error in ((np.float32, 1e-6), (np.float64, 1e-14)):
        expected = tf.random.stateless_normal(shape, key, dtype=dtype, alg="philox").numpy()
        found = randomness.normal(key, shape, dtype)
        assert (found.dtype, found.shape) == (dtype, shape)
        np.testing.assert_allclose(found, expected, rtol=0, atol=error)


@pytest.mark.parametrize("rate", [0.0, 0.3, 9.9, 10.0, 500.0, 1e9])
def test_poisson_numbers(rate):
    shape = (2, 20_000)
    expected = tf.random.stateless_poisson(shape, KEYS[1], np.float64(rate), tf.int64)
    assert np.array_equal(randomness.poisson(KEYS[1], shape, rate), expected)
