"""A metric without a range of its own comes through a secure sum whole."""

import math

import numpy as np
import pytest

import fedcore as tff
from shorthand import clients, using

metrics = tff.learning.metrics


@pytest.fixture(autouse=True)
def simulated():
    with using():
        yield


def by_function(kind, **options):
    aggregate = metrics.secure_sum_then_finalize(lambda totals: totals, **options)
    return tff.federated_computation(lambda values: aggregate(values), clients(kind))


def by_factory(kind, **options):
    process = metrics.SecureSumFactory(**options).create(tff.to_type(kind))
    return lambda values: process.next(process.initialize(), values).result


@pytest.mark.parametrize("build", [by_function, by_factory])
def test_negative_large_and_tiny_values_are_summed_as_they_are(build):
    columns = {
        "small": np.float32([[-1.5, 1e-9, 3e9, 1e18], [0.25, 2e-9, 260, -1e18], [-7, 0, 1, 3]]),
        "double": np.float64([-1 / 3, 1e15, 0.1]),
        "int": np.int32([-(2**31), 2**31 - 1, -5]),
        "long": np.int64([2**62, 2**62, -(2**62) - 1]),
    }
    found = build({name: (x.dtype, x.shape[1:]) for name, x in columns.items()})(columns)
    np.testing.assert_allclose(found["small"], list(map(math.fsum, columns["small"].T)), 1e-7)
    assert found["double"] == pytest.approx(math.fsum(columns["double"]), rel=1e-15)
    assert (found["int"], found["long"]) == (-6, 2**62 - 1)


@pytest.mark.parametrize("build", [by_function, by_factory])
def test_what_cannot_be_summed_is_refused_by_name(build):
    total = build({"loss": np.float32, "seen": np.int32})
    for loss in (1e30, -np.inf):
        with pytest.raises(OverflowError, match="field loss: expected magnitudes below"):
            total([{"loss": loss, "seen": 1}])
    with pytest.raises(ValueError, match="field loss: expected numbers, found NaN"):
        total([{"loss": np.nan, "seen": 1}])
    with pytest.raises(OverflowError, match=r"field seen: .* int32"):
        total([{"loss": 0.0, "seen": 2**30}] * 2)


def test_only_a_given_range_clips_even_if_it_is_the_usual_one():
    total = by_function({"a": np.int32, "b": np.int32}, metric_value_ranges={"a": (0, 2**20 - 1)})
    found = total([{"a": -4, "b": -4}, {"a": 2**21, "b": 2**21}])
    assert (found["a"], found["b"]) == (2**20 - 1, 2**21 - 4)


def test_a_range_for_no_metric_is_refused():
    with pytest.raises(ValueError, match=r"metric_value_ranges: .*'loss'.*'los'"):
        by_function({"loss": np.float32}, metric_value_ranges={"los": (0.0, 1.0)})
