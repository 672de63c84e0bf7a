"""Programs that run on fedcore and on TFF alike, and the results that TFF 0.87 gave.

To record them again, run this file with a Python that has `tensorflow_federated`.
"""

import collections
import json
import math
import pathlib

import numpy as np

RESULTS = pathlib.Path(__file__).with_name("recorded.json")
ROUNDS = 3


def quantile(tff, *args, **kwargs):
    return tff.aggregators.PrivateQuantileEstimationProcess.no_noise(*args, **kwargs)


def negated(tff, process):
    negate = tff.tensorflow.computation(lambda x: -x, np.float32)
    at_server = tff.FederatedType(np.float32, tff.SERVER)
    return process.map(tff.federated_computation(lambda x: tff.federated_map(negate, x), at_server))


def factories(tff):
    """For each name, a function that makes the factory, and the dtype of its values."""
    agg, learning = tff.aggregators, tff.learning
    private, secure = agg.DifferentiallyPrivateFactory, agg.SecureSumFactory
    plain, modular = agg.SumFactory(), agg.SecureModularSumFactory
    float32 = {
        "sum": lambda: plain,
        "mean": agg.MeanFactory,
        "ignored_weights": lambda: agg.as_weighted_aggregator(agg.UnweightedMeanFactory()),
        "secure_mean": lambda: agg.MeanFactory(secure(8.0), secure(64.0, 0.0)),
        "clip_fixed": lambda: agg.clipping_factory(3.0, plain),
        "clip_adaptive": lambda: agg.clipping_factory(
            quantile(tff, 2.0, 0.7, 0.5), agg.MeanFactory(), secure(1, 0)
        ),
        "zero_l1": lambda: agg.zeroing_factory(6.0, plain, 1.0),
        "zero_l2": lambda: agg.zeroing_factory(3.0, plain, 2.0),
        "zero_adaptive": lambda: agg.zeroing_factory(
            quantile(tff, 1.0, 0.9, math.log(3), 2.0, 0.5), agg.UnweightedMeanFactory()
        ),
        "secure_numpy_float": lambda: secure(np.float32(3), np.float32(0.5)),
        "secure_two_processes": lambda: secure(
            quantile(tff, 1.0, 0.8, 0.5, 2.0), negated(tff, quantile(tff, 2.0, 0.5, 0.5))
        ),
        "dp_fixed": lambda: private.gaussian_fixed(0.0, 4, 2.0),
        "dp_adaptive": lambda: private.gaussian_adaptive(0.0, 6, 2.0, 0.7, 0.4),
        "robust": learning.robust_aggregator,
        "robust_unweighted": lambda: learning.robust_aggregator(weighted=False, zeroing=False),
        "robust_unclipped": lambda: learning.robust_aggregator(clipping=False),
        "secure_aggregator": learning.secure_aggregator,
        "secure_aggregator_bare": lambda: learning.secure_aggregator(
            weighted=False, zeroing=False, clipping=False
        ),
        "dp_aggregator": lambda: learning.dp_aggregator(0.0, 5),
        "dp_aggregator_unzeroed": lambda: learning.dp_aggregator(0.0, 5, zeroing=False),
    }
    return {name: (make, np.float32) for name, make in float32.items()} | {
        "clip_float64": (lambda: agg.clipping_factory(3.0, plain), np.float64),
        "secure_float64": (lambda: secure(5.0, -2.0), np.float64),
        "secure_one_process": (lambda: secure(quantile(tff, 1.0, 0.8, 0.5)), np.float64),
        "secure_int32": (lambda: secure(40), np.int32),
        "secure_int64": (lambda: secure(np.int64(50), np.int64(-7)), np.int64),
        "modular": (lambda: modular(17), np.int32),
        "modular_symmetric": (lambda: modular(9, symmetric_range=True), np.int32),
    }


def value_type(tff, dtype):
    return tff.to_type(collections.OrderedDict(w=tff.TensorType(dtype, [3]), b=dtype))


def cohort(dtype, seed):
    """Five clients, whose magnitudes lie on both sides of every bound above."""
    rows = np.random.RandomState(seed).randn(5, 4) * [[0.05], [0.5], [1.5], [4], [30]]
    rows = (rows * (20 if np.issubdtype(dtype, np.integer) else 1)).astype(dtype)
    return [collections.OrderedDict(w=row[:3], b=row[3]) for row in rows]


def plain_data(value):
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: plain_data(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item) for item in value]
    found = np.asarray(value).tolist()
    if isinstance(found, float) and not math.isfinite(found):
        return str(found)
    return found.decode() if isinstance(found, bytes) else found


def create(tff, name):
    make, dtype = factories(tff)[name]
    factory = make()
    is_weighted = isinstance(factory, tff.aggregators.WeightedAggregationFactory)
    return factory.create(value_type(tff, dtype), *[tff.TensorType(np.float32)] * is_weighted)


def run_process(tff, name, process):
    _, dtype = factories(tff)[name]
    state = process.initialize()
    found = {"type": str(process.next.type_signature), "first": plain_data(state), "rounds": []}
    for seed in range(ROUNDS):
        weights = [[1.0, 2.0, 0.5, 3.0, 1.5]] * process.is_weighted
        output = process.next(state, cohort(dtype, seed), *weights)
        state = output.state
        found["rounds"].append(plain_data([state, output.result, output.measurements]))
    return found


def run_quantile(tff, **options):
    process = quantile(tff, 1.0, 0.75, 0.8, **options)
    state, estimates = process.initialize(), []
    for _ in range(6):
        estimates.append(process.report(state))
        state = process.next(state, [0.2, 1.0, 1.7, 2.5, 9.0])
    types = [str(comp.type_signature) for comp in (process.next, process.report)]
    return plain_data([types, estimates, state])


def run_quantized(tff, dtype, lower, upper, scale=1):
    @tff.federated_computation(tff.FederatedType(value_type(tff, dtype), tff.CLIENTS))
    def total(value):
        return tff.aggregators.secure_quantized_sum(value, lower, upper)

    clients = [
        collections.OrderedDict((name, item * dtype(scale)) for name, item in client.items())
        for client in cohort(dtype, 0)
    ]
    return plain_data([str(total.type_signature), total(clients)])


def _each(w, b):
    return collections.OrderedDict(w=w, b=b)


PROGRAMS = {
    "quantile": run_quantile,
    "quantile_affine": lambda tff: run_quantile(tff, multiplier=2.0, increment=1.0),
    "quantile_secure": lambda tff: run_quantile(tff, secure_estimation=True),
    "quantized_int32": lambda tff: run_quantized(tff, np.int32, -30, 100),
    "quantized_int64": lambda tff: run_quantized(tff, np.int64, np.int64(-30), np.int64(100)),
    "quantized_float32": lambda tff: run_quantized(tff, np.float32, -2.0, 5.0),
    "quantized_float32_coarse": lambda tff: run_quantized(tff, np.float32, -1e8, 1e8),
    "quantized_float64": lambda tff: run_quantized(tff, np.float64, np.float64(1), np.float64(3)),
    "quantized_equal_bounds": lambda tff: run_quantized(tff, np.float32, 1.5, 1.5),
    "quantized_each_tensor": lambda tff: run_quantized(
        tff, np.float32, _each(-1.0, 0.0), _each(1.0, 9.0)
    ),
}


if __name__ == "__main__":
    import tensorflow_federated as tff

    tff.backends.test.set_sync_test_cpp_execution_context()
    results = {name: run_process(tff, name, create(tff, name)) for name in factories(tff)}
    results |= {name: program(tff) for name, program in PROGRAMS.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in results.items())
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
