"""The noise has no seed, so each statistical bound is six or more standard errors wide."""

import math

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from aggregators.running import aggregate, create, first_round
from fedcore.aggregators import DifferentiallyPrivateFactory as Private
from fedcore.aggregators import PrivateQuantileEstimationProcess, SecureSumFactory

SIZE = 20_000


def assert_standard_normal(sample):
    sample = np.asarray(sample, float)
    error = 6 / math.sqrt(sample.size)
    assert abs(sample.mean()) < error
    assert abs(sample.std() - 1) < error / math.sqrt(2)
    assert abs(np.mean(np.abs(sample) < 1) - 0.6827) < error / 2


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_noise_has_the_stated_scale_however_many_clients_come(dtype):
    process = create(Private.gaussian_fixed(1.5, 10, 4.0), dtype, [SIZE])
    for clients in (0, 3):
        assert_standard_normal(first_round(process, np.zeros((clients, SIZE), dtype)).result / 0.6)


def test_adaptive_noise_follows_the_clip_and_pays_for_the_count():
    factory = Private.gaussian_adaptive(1.0, 4, 2.0, learning_rate=2.0, clipped_count_stddev=0.625)
    process = create(factory, shape=[SIZE])
    state, clip = process.initialize(), 2.0
    for _ in range(4):
        output = process.next(state, np.zeros((4, SIZE), np.float32))
        assert_standard_normal(output.result / (clip / 0.6 / 4))
        state, clip = output.state, output.measurements["dp_query_metrics"]["clip"]
    assert clip < 2
    assert sum(event.noise_multiplier**-2 for event in state.dp_event.events) == pytest.approx(1)


def test_the_count_has_the_stated_noise():
    adaptive = create(Private.gaussian_adaptive(1.0, 100, 1.0, learning_rate=1.0))
    estimator = PrivateQuantileEstimationProcess(1.0, 0.5, 1.0, 5.0, 100)
    first, start, values = adaptive.initialize(), estimator.initialize(), [0.5, 2.0]
    clips = [
        adaptive.next(first, values).measurements["dp_query_metrics"]["clip"] for _ in range(400)
    ]
    estimates = [estimator.next(start, values)[0].current_estimate for _ in range(400)]
    assert_standard_normal(np.log(clips) / 0.05)
    assert_standard_normal(np.log(estimates) / 0.05)


@pytest.mark.parametrize("seed", ["none", "tensorflow", "keras"])
def test_noise_is_fresh_for_each_round_tensor_and_process(seed):
    set_seed = {"tensorflow": tf.random.set_seed, "keras": tf.keras.utils.set_random_seed}.get(seed)
    kind, draws = tff.to_type([tff.TensorType(np.float32, [SIZE])] * 2), []
    try:
        for _ in range(2):
            set_seed and set_seed(7)
            process = Private.gaussian_fixed(1.0, 1, 1.0).create(kind)
            state = process.initialize()
            for _ in range(2):
                set_seed and set_seed(7)
                draws += process.next(state, []).result
    finally:
        tf.random.set_seed(None)
    assert np.abs(np.corrcoef(draws) - np.eye(8)).max() < 7 / math.sqrt(SIZE)


def test_records_can_be_summed_securely():
    factory = Private.gaussian_adaptive(
        0.0, 2, 1.0, record_aggregation_factory=SecureSumFactory(9.0)
    )
    output = aggregate(factory, np.float32([[3, 4], [0.1, 0]]))
    np.testing.assert_allclose(output.result, [0.35, 0.4], rtol=1e-6)
    assert output.measurements["dp"]["secure_upper_clipped_count"] == 0


def test_too_little_noise_for_the_count_is_refused_or_warned_of():
    with pytest.raises(ValueError, match="clipped_count_stddev: expected more than half"):
        Private.gaussian_adaptive(1.0, 10)
    with pytest.warns(UserWarning, match=r"2\.4 times the noise"):
        Private.gaussian_adaptive(1.0, 11)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Private.gaussian_fixed(-1.0, 1, 1.0), ValueError, "noise_multiplier"),
        (lambda: Private.gaussian_fixed(1.0, 0, 1.0), ValueError, "clients_per_round"),
        (lambda: Private.gaussian_fixed(1.0, 1, math.inf), ValueError, "clip"),
        (lambda: Private.gaussian_adaptive(0.0, 1, math.nan), ValueError, "initial_l2_norm_clip"),
        (lambda: create(Private(1.0, 1, 1.0), np.int32), TypeError, "floating-point"),
        (lambda: PrivateQuantileEstimationProcess(1, 0.5, 1, 2), TypeError, "expected_num_records"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
