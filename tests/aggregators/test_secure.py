import collections
import dataclasses
import math

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from aggregators.running import aggregate, create, first_round, slow_context
from fedcore.aggregators import (
    SecureModularSumFactory,
    SecureSumFactory,
    encodings,
    secure_quantized_sum,
)

quantile = tff.aggregators.PrivateQuantileEstimationProcess.no_noise


def quantized(kind, lower, upper):
    return tff.federated_computation(
        lambda value: secure_quantized_sum(value, lower, upper),
        tff.FederatedType(kind, tff.CLIENTS),
    )


@pytest.mark.parametrize(
    ("dtype", "lower", "upper", "size"),
    [
        (np.float32, -8.0, 8.0, 5),
        (np.float32, -8.0, 8.0, 3000),
        (np.float32, -3e38, 3e38, 3000),
        (np.float32, -1e-3, 1e5, 3000),
        (np.float32, 1e6, 1e6 + 1, 3000),
        (np.float64, -0.3, 7.1, 3000),
        (np.float64, -1e12 - 1e-2, -1e12, 5),
        (np.float64, -1.7e308, 1.7e308, 5),
        (np.float64, 0.0, 1e-200, 5),
    ],
)
def test_floats_are_within_half_a_step_of_the_clipped_values(dtype, lower, upper, size):
    process = create(SecureSumFactory(upper, lower), dtype, [size])
    mix = np.random.default_rng(0).random(size)
    value = (lower * mix + upper * (1 - mix)).astype(dtype)
    value[4::2] = (value[4::2] * 1e-6).clip(lower, upper)
    value[:4] = lower, upper, -np.inf, np.inf
    output = first_round(process, [value])
    clipped = value.clip(dtype(lower), dtype(upper))
    half_step = (upper / 2 - lower / 2) / (2**32 - 1)
    slack = 1.001 * half_step + np.abs(np.spacing(clipped)).astype(float)
    assert (np.abs(output.result - clipped) <= slack).all()
    assert list(output.measurements.values())[:2] == [1, 1]


@pytest.mark.parametrize("size", [3, 3000])
def test_zeros_stay_exact_and_the_slow_path_agrees(size):
    process = create(SecureSumFactory(5.0, -0.7), np.float64, [size])
    values = np.random.default_rng(1).normal(size=(9, size))
    values[:, 0] = 0
    result = first_round(process, values).result
    assert result[0] == 0
    np.testing.assert_allclose(result, values.clip(-0.7, 5).sum(0), rtol=0, atol=9 * 5.7 / 2**33)
    with slow_context():
        np.testing.assert_array_equal(first_round(process, values).result, result)
    np.testing.assert_array_equal(first_round(process, []).result, np.zeros(size))


def test_large_float32_tensors_add_up_over_many_clients():
    values = np.random.default_rng(4).normal(size=(300, 2100)).astype(np.float32) * 1e-3
    values[:, :3] = -9, 0, 9
    process = create(SecureSumFactory(8.0), shape=[2100])
    result = first_round(process, values).result
    assert result[:3].tolist() == [-2400, 0, 2400]
    np.testing.assert_allclose(result, values.clip(-8, 8).sum(0, float), 1e-7, 300 * 2.0**-29)
    with slow_context():
        slow = first_round(process, values[:4]).result
    np.testing.assert_array_equal(slow, first_round(process, values[:4]).result)
    assert (quantized(tff.TensorType(np.float32, [2100]), 1.5, 1.5)(values) == 450).all()


@pytest.mark.parametrize("size", [2, 3001])
def test_nan_is_refused_by_field(size):
    kind = tff.to_type({"a": np.float32, "b": tff.TensorType(np.float32, [size])})
    process, total = SecureSumFactory(1.0).create(kind), quantized(kind, -1.0, 1.0)
    for index in (0, size // 2, size - 1):
        values = [{"a": 0.5, "b": np.ones(size, np.float32)} for _ in range(3)]
        values[1]["b"][index] = np.nan
        with pytest.raises(ValueError, match=r"SecureSumFactory, field b: .*NaN at 1 of 3"):
            first_round(process, values)
        with pytest.raises(ValueError, match=r"secure_quantized_sum, field b: .*NaN at 1 of 3"):
            total(values)


@pytest.mark.parametrize(
    "dtype", [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
)
def test_integers_over_the_whole_dtype_are_exact_or_overflow(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    process = create(SecureSumFactory(high, low), dtype)
    rng = np.random.default_rng(2)
    cohorts = [[high], [low], [high, 1], [high] * 3, [high, low, 0], [low] * 2, [high - 1, 1], []]
    cohorts += [rng.integers(low // 2, high // 2, 4, dtype).tolist() for _ in range(20)]
    for cohort in cohorts:
        if low <= sum(cohort) <= high:
            assert int(first_round(process, cohort).result) == sum(cohort)
        else:
            with pytest.raises(OverflowError, match=f"does not fit {np.dtype(dtype)}"):
                first_round(process, cohort)


def test_a_total_that_fits_is_given_though_the_shifted_one_does_not():
    assert aggregate(SecureSumFactory(2**30), np.full(100, -3, np.int32)).result == -300


def test_quantized_integers_do_not_wrap():
    with pytest.raises(OverflowError, match="over 2 clients does not fit int32"):
        quantized(np.int32, 0, 2**30)([2**30, 2**30])
    widest = quantized(np.int64, -(2**63), 2**63 - 1)
    assert widest([2**62, -(2**61), 5]) == 2**61 + 5
    with pytest.raises(OverflowError, match="int64"):
        widest([2**62] * 3)


def test_quantized_bounds_may_be_placed_structured_or_elementwise():
    kind = tff.to_type({"n": np.int32, "x": tff.TensorType(np.float64, [2])})
    values = [{"n": 9, "x": [0.25, -4.0]}, {"n": -1, "x": [3.0, 0.5]}]

    @tff.federated_computation(
        tff.FederatedType(kind, tff.CLIENTS), *[tff.FederatedType(kind, tff.SERVER)] * 2
    )
    def placed(value, lower, upper):
        return secure_quantized_sum(value, lower, upper)

    lower, upper = {"n": 0, "x": [0.0, -1.0]}, {"x": [1.0, 2.0], "n": 5}
    for result in (placed(values, lower, upper), quantized(kind, lower, upper)(values)):
        assert result["n"] == 5
        np.testing.assert_allclose(result["x"], [1.25, -0.5], atol=1e-9)
    assert quantized(kind, -2, 2)(values)["n"] == 1
    with pytest.raises(ValueError, match="finite bounds, the lower first, found 5 and 0"):
        placed(values, {**lower, "n": 5}, {**upper, "n": 0})
    with pytest.raises(ValueError, match="finite bounds"):
        placed(values, lower, {**upper, "x": [1.0, math.inf]})


def test_any_container_and_an_empty_tensor_are_summed():
    @dataclasses.dataclass
    class Update:
        empty: object
        rest: object

    kind = tff.to_type(Update(tff.TensorType(np.float32, [0]), {"z": np.float32, "a": np.float32}))
    value = Update(np.zeros(0, np.float32), {"z": 1.0, "a": 2.0})
    output = first_round(SecureSumFactory(quantile(4.0, 0.5, 1.0)).create(kind), [value] * 2)
    assert output.result.rest == {"z": 2.0, "a": 4.0}
    assert output.state[0].current_estimate == pytest.approx(4 * math.exp(-0.5))


@pytest.mark.parametrize(
    ("dtype", "modulus", "symmetric"),
    [
        (np.int8, 128, False),
        (np.int8, 128, True),
        (np.int32, 1, True),
        (np.int32, 2**31 - 1, True),
        (np.int64, 2**62, True),
        (np.uint64, 2**64 - 1, False),
    ],
)
def test_modular_sums_equal_pythons(dtype, modulus, symmetric):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(3).integers(limits.min, limits.max, (7, 40), dtype, True)
    low, period = (1 - modulus, 2 * modulus - 1) if symmetric else (0, modulus)
    result = aggregate(SecureModularSumFactory(modulus, symmetric), values).result
    assert result.dtype == dtype
    assert result.tolist() == [(sum(xs) - low) % period + low for xs in values.T.tolist()]


def test_a_round_of_more_than_the_most_clients_is_refused(monkeypatch):
    monkeypatch.setattr("fedcore.aggregators.quantized.MAX_CLIENTS", 3)
    total = quantized(np.float32, 0.0, 1.0)
    assert total([1.0] * 3) == 3
    with pytest.raises(OverflowError, match="at most 3 clients, found 4"):
        total([1.0] * 4)


@pytest.mark.parametrize("size", [1, 2048, 2049])
@pytest.mark.parametrize("value", [-1.99, 1.99])
def test_the_most_clients_at_a_bound_do_not_wrap(size, value):
    encoding = encodings.Floats(spans_zero=True)
    grid = encoding.grid(*(tf.constant(bound) for bound in sorted([0.0, value])))
    digit = int(encoding.encode(tf.fill([size], value), grid)[0])
    total = tf.fill([size], np.int64(digit * encodings.MAX_CLIENTS % encodings.MODULUS))
    found = encoding.decode(total, tf.constant(encodings.MAX_CLIENTS, tf.int64), grid, "")
    np.testing.assert_allclose(found, value * 2**28, rtol=1e-6)


@pytest.mark.parametrize("weight", [1e-4, 1.0, 2.0**21])
def test_the_secure_aggregator_neither_clips_nor_rounds_weights(weight):
    factory = tff.learning.secure_aggregator(zeroing=False, clipping=False)
    process = factory.create(*[tff.TensorType(np.float32)] * 2)
    values, weights = [2 / weight, 6 / weight], [weight, 3 * weight]
    found = first_round(process, values, weights).result
    np.testing.assert_allclose(found, np.average(values, weights=weights), rtol=1e-5)


@pytest.mark.parametrize("size", [3, 50_000])
def test_the_secure_aggregator_gives_the_mean_whatever_the_weights(size):
    scalar = tff.TensorType(np.float32)
    process = tff.learning.secure_aggregator().create(tff.TensorType(np.float32, [size]), scalar)
    values = np.random.default_rng(0).uniform(-1, 1, (3, size)).astype(np.float32) / size**0.5
    for weights in ([1.0, 2.0, 3.0], [10.0, 600.0, 90_000.0], [1.0, 2.0**20, 2.0**30]):
        found = first_round(process, list(values), weights).result
        np.testing.assert_allclose(found, np.average(values, 0, weights), 1e-5, 1e-7)
    with pytest.raises(OverflowError, match="Scale the values or their weights down"):
        first_round(process, list(values), [1.0, 1.0, 1e15])


MIXED = collections.OrderedDict(a=np.float32, b=np.float64)
PAIR = tff.TensorType(np.float32, [2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SecureSumFactory(0.0), ValueError, "above lower_bound_threshold"),
        (lambda: SecureSumFactory(1, 2), ValueError, "found 1 and 2"),
        (lambda: SecureSumFactory(math.inf), ValueError, "finite"),
        (lambda: SecureSumFactory(math.nan), ValueError, "finite"),
        (lambda: SecureSumFactory(1.0, 0), TypeError, "lower_bound_threshold: expected a float"),
        (lambda: SecureSumFactory("1"), TypeError, "upper_bound_threshold"),
        (lambda: create(SecureSumFactory(1)), TypeError, "integer tensor, found float32"),
        (lambda: create(SecureSumFactory(1.0), np.int32), TypeError, "float32 or float64"),
        (lambda: create(SecureSumFactory(2**40), np.int32), ValueError, "fits int32"),
        (lambda: create(SecureSumFactory(1e300)), ValueError, "fits float32"),
        (lambda: create(SecureSumFactory(np.uint8(3)), np.uint8), ValueError, "found -3"),
        (lambda: create(SecureSumFactory(1.0), shape=[None]), TypeError, "known shape"),
        (lambda: SecureSumFactory(1.0).create(MIXED), TypeError, "one dtype"),
        (lambda: SecureModularSumFactory(0), ValueError, "modulus"),
        (lambda: SecureModularSumFactory(2**64), ValueError, "modulus"),
        (lambda: SecureModularSumFactory(2**62 + 1, True), ValueError, "modulus"),
        (lambda: SecureModularSumFactory(2.0), TypeError, "modulus"),
        (lambda: create(SecureModularSumFactory(129), np.int8), ValueError, "128 for int8"),
        (lambda: create(SecureModularSumFactory(3, True), np.uint8), TypeError, "signed"),
        (lambda: quantized(np.float16, 0.0, 1.0), TypeError, "found float16"),
        (lambda: quantized(np.int32, 0.5, 1.5), TypeError, "lower_bound"),
        (lambda: quantized(MIXED, 0.0, {"a": 1.0}), TypeError, "upper_bound"),
        (lambda: quantized(PAIR, 0.0, [1.0, 2.0, 3.0]), TypeError, "broadcasts to float32"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
