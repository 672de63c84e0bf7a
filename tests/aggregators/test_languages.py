"""Aggregators join the map before them, in any language, and give the same results."""

import functools
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from aggregators import behind_maps
from aggregators.behind_maps import CASES, agg, behind, quantized
from aggregators.test_compression import Nonzeros
from shorthand import needs_jax

LANGUAGES = ["tensorflow", "jax", "torch"]
# Large tensors take another path than small ones.
SIZED = ["robust", "secure_floats", "private"]
in_numpy = functools.cache(lambda name, size: behind_maps.run(name, None, size))


@pytest.mark.slow
@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize(("name", "size"), [(x, 8) for x in CASES] + [(x, 1500) for x in SIZED])
def test_every_language_gives_numpys_result_in_one_streamed_pass(name, size, language):
    state, expected, _ = in_numpy(name, size)
    _, found, plan = behind_maps.run(name, language, size, state)
    assert plan.count("a pass over the clients") == 1
    assert ("memory grows" in plan) == (name == "median")
    if name == "sample":
        found, expected = ((x.result, x.measurements) for x in (found, expected))
    for a, b in zip(*map(tff.structure.flatten, (found, expected)), strict=True):
        assert np.asarray(a).dtype == np.asarray(b).dtype
        if np.asarray(a).dtype.kind == "f":
            np.testing.assert_allclose(
                a, b, rtol=1e-6, atol=CASES[name][2] * max(np.max(np.abs(b), initial=0), 1)
            )
        else:
            np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("language", [None, *LANGUAGES])
def test_bfloat16_is_clipped_in_float32(language):
    kind = tff.TensorType(ml_dtypes.bfloat16, [2])
    process, one_round = behind(language, agg.clipping_factory(5.0, agg.MeanFactory()), kind)
    values = np.array([[3 * 2.0**100, 4 * 2.0**100], [1, 0]], kind.dtype)
    result = one_round(process.initialize(), values, [1.0, 1.0]).result
    assert (result.dtype, result.tolist()) == (kind.dtype, [2, 2])


@pytest.mark.parametrize("language", [None, *LANGUAGES])
def test_clients_that_share_a_value_still_round_by_themselves(language):
    process = quantized(1, 0, min_max=(0, 1)).create(tff.TensorType(np.float32, [400]))

    @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
    def total(unused):
        halves = np.full(400, 0.5, np.float32)
        if language:
            same = getattr(tff, language).computation(lambda _: halves, np.float32)
        value = (
            tff.federated_map(same, unused)
            if language
            else tff.federated_value(halves, tff.CLIENTS)
        )
        return process.next(process.initialize(), value).result

    first, second = total([0.0] * 64), total([0.0] * 64)
    assert first.std() == pytest.approx(4, rel=0.25)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.3


@pytest.mark.parametrize("language", [None, *LANGUAGES])
def test_an_integer_that_is_too_large_to_rotate_is_refused(language):
    process, one_round = behind(language, agg.HadamardTransformFactory(), tff.TensorType(np.int64))
    # JAX wraps what is raised inside its code.
    error = RuntimeError if language == "jax" else OverflowError
    with pytest.raises(error, match="expected int64 values from -1099511627776"):
        one_round(process.initialize(), [1, 2**41], [1.0, 1.0])


@pytest.mark.parametrize("language", [None, "tensorflow"])
def test_rotations_and_rounding_repeat_after_tensorflows_seed(language):
    def result(seed):
        tf.random.set_seed(seed)
        factory = agg.HadamardTransformFactory(quantized(2, 0))
        process, one_round = behind(language, factory, tff.TensorType(np.float32, [64]))
        return one_round(
            process.initialize(), [np.arange(64.0, dtype=np.float32)], [1.0]
        ).result.tolist()

    try:
        assert result(1) == result(1) != result(2)
    finally:
        tf.random.set_seed(None)


@needs_jax
@pytest.mark.slow
def test_no_aggregator_loads_tensorflow():
    subprocess.run([sys.executable, behind_maps.__file__], check=True, timeout=300)


@pytest.mark.parametrize("language", LANGUAGES)
def test_an_encoder_in_tensorflow_takes_any_languages_values(language):
    kind = tff.TensorType(np.float32, [4])
    process, one_round = behind(language, agg.MeanFactory(agg.EncodedSumFactory(Nonzeros)), kind)
    output = one_round(process.initialize(), np.float32([[0, 0, 4, 0], [4, 8, 0, 4]]), [1.0, 3.0])
    assert output.result.tolist() == [3, 6, 1, 3]
