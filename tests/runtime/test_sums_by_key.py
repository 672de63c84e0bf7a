"""`federated_sum_by_key`, against Python's own arithmetic."""

import ml_dtypes
import numpy as np
import pytest

import fedcore as tff
from shorthand import clients


def by_key(member, count, key_dtype=np.int32, before=lambda value: value):
    return tff.federated_computation(
        lambda value, keys: tff.federated_sum_by_key(before(value), keys, count),
        clients(member),
        clients(key_dtype),
    )


@pytest.mark.parametrize("shape", [(), (2, 3), (0,)])
@pytest.mark.parametrize(
    "dtype",
    [np.float32, np.float64, ml_dtypes.bfloat16, np.complex64, np.int16, np.uint32, np.int64],
)
def test_each_key_has_its_clients_sum(dtype, shape):
    rng = np.random.default_rng(0)
    values = rng.integers(0 if dtype is np.uint32 else -4, 5, (300, *shape)).astype(dtype)
    values *= dtype(1 + 2j if dtype is np.complex64 else 1)
    keys = rng.integers(0, 6, 300, np.uint8)
    found = by_key({"x": tff.TensorType(dtype, shape)}, 7, np.uint8)({"x": values[::-1]}, keys)["x"]
    want = [sum(values[::-1][keys == key], np.zeros(shape, dtype)) for key in range(7)]
    assert found.dtype == dtype
    np.testing.assert_array_equal(found, np.array(want))


def test_behind_a_map_and_in_double_precision():
    halve = tff.tensorflow.computation(lambda x: x / 2, np.float32)
    totals = by_key(np.float32, 2, before=lambda value: tff.federated_map(halve, value))
    found = totals(np.full(400_000, 0.2, np.float32), np.arange(400_000, dtype=np.int32) % 2)
    assert found.tolist() == [20_000, 20_000]
    assert totals([], []).tolist() == [0, 0]


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint64])
def test_integers_are_exact_and_only_a_total_must_fit(dtype):
    limits, totals = np.iinfo(dtype), by_key(dtype, 2)
    values = [limits.max, limits.max, limits.min, limits.min] if limits.min else [limits.max - 1, 1]
    assert totals(values, [1] * len(values)).tolist() == [0, sum(values)]
    with pytest.raises(OverflowError, match="value for the key 1"):
        totals([limits.max, 1, 1], [1, 0, 1])


@pytest.mark.parametrize("key", [-1, 3, 2**40])
@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("count", [1, 999])
def test_a_key_out_of_range_names_its_client(key, shape, count):
    totals = by_key(tff.TensorType(np.float32, shape), 3, np.int64)
    with pytest.raises(
        ValueError, match=f"client {count}: expected a key from 0 to 2, found {key}"
    ):
        totals(np.ones((count + 1, *shape), np.float32), [0] * count + [key])


def test_keys_are_integer_scalars():
    with pytest.raises(TypeError, match="argument keys: expected an integer scalar, found float32"):
        by_key(np.float32, 2, np.float32)


def test_small_and_large_integers_of_either_sign_in_several_chunks():
    rng = np.random.default_rng(0)
    values, keys = rng.integers(-9, 9, (600_000, 2)), rng.integers(0, 3, 600_000, np.int32)
    values[-50:] = rng.integers(-(2**55), 2**55, (50, 2))
    found = by_key(tff.TensorType(np.int64, [2]), 3)(values, keys)
    np.testing.assert_array_equal(found, [values[keys == key].sum(0) for key in range(3)])
