"""Rotations and concatenation, seen from the inner aggregation and from outside."""

import collections

import numpy as np
import pytest

import fedcore as tff
from aggregators.running import aggregate, create, first_round
from shorthand import assert_same

agg = tff.aggregators
Pair = collections.namedtuple("Pair", ["z", "a"])


def watched_sum():
    return agg.add_measurements(agg.SumFactory(), server_measurement_fn=lambda r: {"seen": r})


def test_the_hadamard_rotation_is_sylvesters_matrix_after_signs_that_change_each_round():
    size, matrix = 128, np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    vector = np.arange(1, 101, dtype=np.float32)
    process = create(agg.HadamardTransformFactory(watched_sum()), shape=[100])
    first = first_round(process, [vector])
    outputs = first, process.next(first.state, [vector])
    signed = [matrix @ output.measurements["hd"]["seen"] / size**0.5 for output in outputs]
    for found in signed:
        np.testing.assert_allclose(abs(found), np.pad(vector, (0, 28)), atol=1e-3)
    assert (np.sign(signed[0][:100]) != np.sign(signed[1][:100])).any()


def test_the_fourier_rotation_is_numpys_transform_after_phases():
    vector = np.arange(1, 12, dtype=np.float32)
    output = aggregate(agg.DiscreteFourierTransformFactory(watched_sum()), vector[None])
    real, imaginary = output.measurements["dft"]["seen"].reshape(2, 6)
    phased = np.fft.ifft(real + 1j * imaginary, norm="ortho")
    np.testing.assert_allclose(abs(phased), np.hypot(*np.append(vector, 0).reshape(2, 6)), 1e-5)


@pytest.mark.parametrize(
    "make", [agg.HadamardTransformFactory, agg.DiscreteFourierTransformFactory]
)
def test_a_rotation_is_undone_for_nested_values_of_mixed_dtypes(make):
    def value(scale):
        table = np.arange(15, dtype=np.float32).reshape(3, 5) * scale
        return {"table": table, "rest": Pair(np.float64(scale), np.zeros(0, np.float16))}

    kind = {"table": (np.float32, [3, 5]), "rest": Pair(np.float64, (np.float16, [0]))}
    process = make(num_repeats=3).create(tff.to_type(kind))
    assert_same(first_round(process, [value(1), value(-3)]).result, value(-2), 1e-4)
    assert_same(first_round(process, []).result, value(0))
    assert np.isnan(first_round(process, [value(1), value(np.nan)]).result["table"]).all()


def test_concatenation_sorts_a_mappings_tensors_and_keeps_a_tuples_order():
    kind = collections.OrderedDict(y=(np.int32, [2]), x=Pair(np.int32, (np.int32, [1, 1])))
    process = agg.concat_factory(watched_sum()).create(tff.to_type(kind))
    output = first_round(process, [{"y": [1, 2], "x": Pair(3, [[4]])}] * 2)
    assert output.measurements["seen"].tolist() == [6, 8, 2, 4]
    expected = collections.OrderedDict(y=np.int32([2, 4]), x=Pair(np.int32(6), np.int32([[8]])))
    assert_same(output.result, expected)


@pytest.mark.parametrize(
    "make",
    [tff.aggregators.HadamardTransformFactory, tff.aggregators.DiscreteFourierTransformFactory],
)
def test_a_rotated_sum_of_integers_is_exact_or_refused(make):
    def total(values):
        process = make().create(tff.TensorType(values.dtype, values.shape[1:]))
        return process.next(process.initialize(), values).result

    values = np.random.default_rng(0).integers(-(2**40), 2**40, (20, 100))
    np.testing.assert_array_equal(total(values), values.sum(0))
    for values in (np.int32([[2**30, 1]] * 2), np.int64([[2**60, 1], [-(2**60), 1]])):
        with pytest.raises(OverflowError, match=f"Factory.*: expected {values.dtype} values"):
            total(values)
