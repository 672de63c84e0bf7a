import math

import numpy as np
import pytest

import fedcore as tff
from aggregators.running import aggregate, create, first_round
from fedcore import aggregators as agg
from fedcore.learning import model_aggregators

SUM = agg.SumFactory()
quantile = agg.PrivateQuantileEstimationProcess.no_noise
# Large values take another path than small ones.
SIZES = [4, 2500]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("dtype", "limit", "scales"),
    [
        (np.float16, 2.0, [0, 1e-3, 300, 3e4]),
        (np.float32, 0.01, [0, 1e-6, 1, 1e17, 1e25, 1e38]),
        (np.float32, 1e-28, [1e-33, 1e-25]),
        (np.float64, 2.0, [0, 1e-200, 1, 1e30, 1e200]),
    ],
)
def test_clipping_is_right_where_squares_overflow_or_underflow(dtype, limit, scales, size):
    process = create(agg.clipping_factory(limit, SUM), dtype, [size])
    direction = np.random.default_rng(0).uniform(0.5, 1, size)
    length = float(np.linalg.norm(direction))
    for scale in scales:
        output = first_round(process, [(direction * scale).astype(dtype)])
        expected = direction * min(scale, limit / length)
        np.testing.assert_allclose(output.result, expected, 2e-3 if dtype == np.float16 else 1e-5)
        assert output.measurements["clipped_count"] == (scale * length > limit)


@pytest.mark.parametrize("size", SIZES)
def test_nothing_gets_past_clipping_beside_a_nan(size):
    values = np.full((1, size), 1e6, np.float32)
    values[0, 1] = np.nan
    assert np.isnan(aggregate(agg.clipping_factory(1.0, SUM), values).result).all()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("order", [1, 2.0, math.inf])
def test_zeroing_drops_large_and_corrupt_values(order, size):
    values = np.random.default_rng(1).normal(size=(9, size)).astype(np.float32)
    values[0, 2], values[1, 0], values[2, -1] = np.nan, -np.inf, -1e30
    norms = np.linalg.norm(values.astype(float), order, axis=1)
    limit = np.median(norms[3:])
    output = aggregate(agg.zeroing_factory(limit, SUM, order), values)
    np.testing.assert_allclose(output.result, values[norms < limit].sum(0), atol=1e-5)
    assert output.measurements["zeroed_count"] == 6


@pytest.mark.parametrize("wrap", [agg.clipping_factory, agg.zeroing_factory])
@pytest.mark.parametrize("size", SIZES)
def test_mixed_dtypes_and_no_tensors(wrap, size):
    kind = tff.to_type([np.float16, tff.TensorType(np.float64, [size]), np.float32])
    value = [1.5, np.full(size, 1 + 2.0**-40), 2.0]
    result = first_round(wrap(math.inf, SUM).create(kind), [value]).result
    for found, expected in zip(result, value, strict=True):
        np.testing.assert_array_equal(found, expected)
    assert first_round(wrap(1.0, SUM).create(tff.StructType([])), [()]).result == ()


def test_the_estimate_converges_and_ignores_a_round_without_clients():
    process = quantile(1.0, 0.7, 1.0)
    state = process.initialize()
    for _ in range(60):
        state = process.next(state, np.arange(1, 101, dtype=np.float32))
    assert 70 <= process.report(state) <= 71
    assert process.report(process.next(state, [])) == process.report(state)


def test_the_estimate_comes_back_after_many_rounds_of_zeros():
    process = quantile(1.0, 0.5, 40.0)
    state = process.initialize()
    for value in [0.0] * 10 + [1e30] * 6:
        state = process.next(state, [value])
    assert 1 < process.report(state) < math.inf


@pytest.mark.parametrize("name", ["robust_aggregator", "secure_aggregator", "dp_aggregator"])
def test_model_aggregators_stream_large_updates(name):
    arguments = (0.0, 3) if name == "dp_aggregator" else ()
    options = {} if arguments else {"weighted": False}
    process = create(getattr(model_aggregators, name)(*arguments, **options), shape=[2500])
    plan = tff.explain(process.next)
    assert plan.count("a pass over the clients") == 1
    assert "memory grows" not in plan
    values = np.float32([[1e-3], [1e9], [2e-3]]).repeat(2500, axis=1)
    np.testing.assert_allclose(first_round(process, values).result, 1e-3, rtol=1e-4)


def test_debug_measurements_wrap_the_mean():
    def debugged(wrap):
        return model_aggregators.robust_aggregator(
            zeroing=False, weighted=False, debug_measurements_fn=wrap
        )

    output = aggregate(debugged(lambda mean: agg.zeroing_factory(0.5, mean)), np.float32([9, 0.25]))
    assert output.measurements["clipping"]["zeroed_count"] == 1
    with pytest.raises(TypeError, match="debug_measurements_fn, result"):
        debugged(agg.as_weighted_aggregator)


def unplaced_report():
    process = quantile(1.0, 0.5, 1.0)
    report = tff.federated_computation(lambda state: 1.0, process.state_type)
    return tff.templates.EstimationProcess(process.initialize, process.next, report)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: agg.clipping_factory(-1.0, SUM), ValueError, "clipping_norm"),
        (lambda: agg.clipping_factory(math.nan, SUM), ValueError, "clipping_norm"),
        (lambda: agg.clipping_factory(unplaced_report(), SUM), TypeError, "float32@SERVER"),
        (lambda: agg.clipping_factory(1.0, agg.SumFactory), TypeError, "inner_agg_factory"),
        (lambda: agg.zeroing_factory(1.0, SUM, 3), TypeError, "norm_order"),
        (lambda: create(agg.zeroing_factory(1.0, SUM), np.int32), TypeError, "floating-point"),
        (lambda: quantile(0.0, 0.5, 1.0), ValueError, "initial_estimate"),
        (lambda: quantile(1.0, 1.5, 1.0), ValueError, "target_quantile"),
        (lambda: quantile(1.0, 0.5, None), TypeError, "learning_rate"),
        (lambda: agg.MeanFactory(agg.MeanFactory()), TypeError, "value_sum_factory"),
        (lambda: agg.MeanFactory().create({"a": np.int32}, np.float32), TypeError, "field a"),
        (lambda: agg.MeanFactory().create(np.float32, np.str_), TypeError, "weight_type"),
        (lambda: agg.as_weighted_aggregator(agg.MeanFactory()), TypeError, "Unweighted"),
        (lambda: SUM.create(tff.FederatedType(np.int32, tff.CLIENTS)), TypeError, "unplaced"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_float16_mean_takes_counts_and_weights_that_float16_cannot_hold():
    assert aggregate(agg.UnweightedMeanFactory(), np.full(70_000, 0.5, np.float16)).result == 0.5
    process = agg.MeanFactory().create(tff.TensorType(np.float16), tff.TensorType(np.float32))
    assert first_round(process, np.float16([0.125, 0.375]), [2.0**16] * 2).result == 0.25
