"""Every factory, behind a map in some language. As a script, it runs them without TensorFlow."""

import sys

import numpy as np

import fedcore as tff

agg, learning = tff.aggregators, tff.learning
quantile = agg.PrivateQuantileEstimationProcess.no_noise
Private, quantized = (
    agg.DifferentiallyPrivateFactory,
    agg.EncodedSumFactory.quantize_above_threshold,
)

# Each has the dtype of its values, and how far two languages' results may be apart.
CASES = {
    "robust": (
        lambda: learning.robust_aggregator(debug_measurements_fn=learning.add_debug_measurements),
        np.float32,
        1e-6,
    ),
    "robust_halves": (lambda: learning.robust_aggregator(), np.float16, 1e-3),
    "zeroing": (lambda: agg.zeroing_factory(50.0, agg.UnweightedMeanFactory(), 1), np.float64, 0),
    "secure": (learning.secure_aggregator, np.float32, 1e-6),
    "secure_floats": (
        lambda: agg.SecureSumFactory(quantile(1.0, 0.5, 1.0), quantile(0.01, 0.5, 1.0)),
        np.float32,
        1e-6,
    ),
    "secure_unsigned": (lambda: agg.SecureSumFactory(2**63 + 9, 2), np.uint64, 0),
    "modular": (lambda: agg.SecureModularSumFactory(100, True), np.int8, 0),
    "private": (lambda: learning.dp_aggregator(1.0, 40, seed=1), np.float32, 1e-6),
    "distributed": (lambda: learning.ddp_secure_aggregator(1.0, 40, seed=1), np.float32, 1e-4),
    "fourier": (
        lambda: agg.DiscreteFourierTransformFactory(quantized(12, 9, stochastic=False), 2),
        np.float32,
        2e-2,
    ),
    "hadamard": (lambda: agg.concat_factory(agg.HadamardTransformFactory()), np.int64, 0),
    "compression": (
        lambda: learning.compression_aggregator(threshold=9, measure_bytes=True),
        np.float32,
        1e-2,
    ),
    "sample": (lambda: agg.UnweightedReservoirSamplingFactory(9), np.float32, 0),
    "median": (lambda: agg.as_weighted_aggregator(agg.MedianFactory()), np.float32, 0),
}


def behind(language, factory, kind):
    """The process, and a round of it whose values and weights come from a map in `language`."""
    scalar = tff.TensorType(np.float32)
    is_weighted = isinstance(factory, agg.WeightedAggregationFactory)
    process = factory.create(kind, scalar) if is_weighted else factory.create(kind)

    @tff.federated_computation(
        process.state_type, *(tff.FederatedType(x, tff.CLIENTS) for x in (kind, scalar))
    )
    def one_round(state, value, weight):
        if language:
            same = getattr(tff, language).computation(lambda x, y: (x, y), kind, scalar)
            value, weight = tff.federated_map(same, (value, weight))
        return process.next(state, value, *[weight][:is_weighted])

    return process, one_round


def run(name, language, size, state=None):
    """A round's first state, its output and its plan."""
    make, dtype, _ = CASES[name]
    shapes = {"matrix": (size, 2), "empty": (0,), "scalar": ()}
    kind = tff.to_type({key: tff.TensorType(dtype, shape) for key, shape in shapes.items()})
    process, one_round = behind(language, make(), kind)
    random, is_float = np.random.default_rng(0), np.dtype(dtype).kind == "f"

    def draw(scale, shape):
        drawn = random.normal(0, scale, shape) if is_float else random.integers(0, 99, shape)
        return drawn.astype(dtype)

    scales = [0.001, 0.3, 0.0, 50.0, 0.02]
    values = [{key: draw(scale, shape) for key, shape in shapes.items()} for scale in scales]
    state = process.initialize() if state is None else state
    return state, one_round(state, values, [1.0, 2.0, 0.0, 1.0, 3.0]), tff.explain(one_round)


if __name__ == "__main__":
    tff.backends.test.set_sync_test_cpp_execution_context(use_kernels=False)
    for name in CASES:
        run(name, "torch", 8)
    run("secure", "jax", 8)
    assert "tensorflow" not in sys.modules
