"""The kernels against Python's integers, over dtypes, shapes and memory layouts."""

import numpy as np
import pytest

from fedcore import kernels

DTYPES = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
SHAPES = [
    (0, 3), (3, 0), (1,), (7,), (300,), (5, 1), (37, 3), (1500, 3), (41, 20), (23, 200),
    (6, 2100), (3, 4, 5), (19, 2, 1, 3, 4), (2, 9, 50, 7),
]  # fmt: skip


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def spread(array):
    wide = np.full([2 * size + 1 for size in array.shape], 77, array.dtype)
    view = wide[(slice(1, None, 2),) * array.ndim]
    view[...] = array
    return view


def cropped(array):
    return np.pad(array, 1, constant_values=77)[(slice(1, -1),) * array.ndim]


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


def backwards(array):
    return np.flip(np.flip(array).copy())


def rotated(array):
    return np.moveaxis(np.moveaxis(array, -1, 0).copy(), 0, -1)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


STORAGE = [np.copy, np.asfortranarray, unaligned, spread, cropped, swapped, backwards, rotated]


def presentations(array):
    """The same values, stored in every way that the kernels accept."""
    stored = [store(array) for store in STORAGE]
    yield from stored
    yield read_only(array)
    yield swapped(np.asfortranarray(array))
    if len(array):
        yield list(array)
        yield tuple(stored[1])
        yield [stored[(client + 7) % len(stored)][client, ...] for client in range(len(array))]


def exact_totals(array):
    return np.asarray(array.astype(object).sum(axis=0), object)


def assert_result(result, expected, dtype):
    assert type(result) is np.ndarray
    assert result.dtype == dtype
    assert result.shape == np.shape(expected)
    assert result.tolist() == np.asarray(expected, object).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_bounded_sum_is_exact(dtype):
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        bound = max(1, np.iinfo(dtype).max // max(1, shape[0]))
        array = rng.integers(0, bound, shape, dtype, endpoint=True)
        array[100:] *= bound > 1
        expected = exact_totals(array)
        for values in presentations(array):
            assert_result(kernels.bounded_sum(values, bound), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_modular_sum_is_exact(dtype):
    rng, limits = np.random.default_rng(1), np.iinfo(dtype)
    for shape in SHAPES:
        array = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        totals = exact_totals(array)
        for modulus in (1, 7, 64, limits.max - 2, limits.max + 1):
            for values in presentations(array):
                assert_result(kernels.modular_sum(values, modulus), totals % modulus, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_first_offender_is_reported(dtype):
    rng, limits = np.random.default_rng(2), np.iinfo(dtype)
    for shape in (shape for shape in SHAPES if all(shape)):
        array = np.full(shape, 9, dtype)
        offenders = np.array([10, limits.max, limits.min or 11], dtype)
        array.flat[rng.integers(array.size, size=3)] = rng.permutation(offenders)
        first = tuple(np.argwhere(array != 9)[0].tolist())
        for values in presentations(array):
            with pytest.raises(kernels.InputRangeError) as caught:
                kernels.bounded_sum(values, 9)
            error = caught.value
            assert (error.client, error.index) == (first[0], first[1:])
            assert (error.value, error.bound) == (int(array[first]), 9)


@pytest.mark.parametrize("dtype", DTYPES)
def test_overflow_starts_just_past_the_maximum(dtype):
    top = np.iinfo(dtype).max
    assert kernels.bounded_sum(np.array([top - 1, 1], dtype), 2**200) == top
    for clients in ([top, 1], [top, top, 2], [top] * 70_000):
        with pytest.raises(OverflowError, match=rf"fit {np.dtype(dtype)},.*wider"):
            kernels.bounded_sum(np.array(clients, dtype), top)


def test_broadcast_values_count_once_for_each_client():
    row = np.array([1, 0, 3], np.int64)
    many = np.broadcast_to(row, (10**15, 3))
    assert kernels.bounded_sum(many, 3).tolist() == [10**15, 0, 3 * 10**15]
    assert kernels.modular_sum(many, 7).tolist() == [10**15 % 7, 0, 3 * 10**15 % 7]
    with pytest.raises(kernels.InputRangeError, match="client 0"):
        kernels.bounded_sum(many, 2)
    inner = np.broadcast_to(np.arange(120).reshape(40, 1, 3), (40, 5, 3))
    assert_result(kernels.bounded_sum(inner, 119), inner.sum(axis=0), inner.dtype)


@pytest.mark.parametrize("shape", [(3_000_000,), (1_000_000, 3), (3000, 1000), (3, 1_000_000)])
@pytest.mark.parametrize("order", "CF")
def test_inputs_large_enough_for_threads(shape, order):
    array = np.asarray(np.random.default_rng(3).integers(0, 256, shape, np.int32), order=order)
    totals = array.sum(axis=0, dtype=np.int64)
    np.testing.assert_array_equal(kernels.bitwidth_sum(array, 8), totals)
    np.testing.assert_array_equal(kernels.modular_sum(array, 251), totals % 251)
    array[-1] = 256
    array[len(array) // 2] = -1
    with pytest.raises(kernels.InputRangeError) as caught:
        kernels.bitwidth_sum(array, 8)
    assert (caught.value.client, caught.value.value) == (len(array) // 2, -1)
