"""Metrics that are summed securely or sampled."""

from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from learning import linear
from shorthand import using

metrics = tff.learning.metrics
KIND = tff.to_type(OrderedDict(seen=np.int64, loss=[np.float32, np.float32]))
FINALIZERS = OrderedDict(seen=lambda seen: seen, loss=lambda parts: parts[0] / parts[1])


def client(seen, loss=1.0):
    return OrderedDict(seen=seen, loss=[loss, 2.0])


def test_secure_sums_clip_each_metric_to_its_own_range_and_name_one_that_is_nan():
    process = metrics.SecureSumFactory({"seen": (0, 4), "loss": [(-1.0, 3.0), None]}).create(KIND)
    with using():
        state = process.initialize()
        output = process.next(state, [client(9, -7.0), client(1, 2.5), client(-3, 8.0)])
        with pytest.raises(ValueError, match=r"field loss\[0\]: expected numbers, found NaN"):
            process.next(state, [client(1), client(1, np.nan)])
    assert output.result["seen"] == np.clip([9, 1, -3], 0, 4).sum()
    assert output.result["loss"] == pytest.approx([np.clip([-7, 2.5, 8], -1, 3).sum(), 6])
    assert output.measurements["-1.0/3.0/float32"]["secure_lower_clipped_count"] == 1


def test_the_sample_of_all_rounds_is_uniform_over_their_clients():
    process = metrics.FinalizeThenSampleFactory(200).create(FINALIZERS, KIND)
    first = process.next(process.initialize(), [client(n, 2.0 * n) for n in range(750)])
    current, total = process.next(
        first.state, [client(n, 2.0 * n) for n in range(750, 1000)]
    ).result
    assert current["seen"].min() >= 750
    assert len(set(total["seen"])) == 200
    np.testing.assert_array_equal(total["loss"], total["seen"])
    # A quarter of the clients came in the second round: 50, with a deviation below 6.
    assert abs((total["seen"] >= 750).sum() - 50) < 30


def test_the_default_range_of_a_single_tensor():
    create_ranges = metrics.create_default_secure_sum_quantization_ranges
    assert create_ranges(tff.TensorType(np.int32), 0.5, 9.5) == (1, 9)


def test_an_evaluation_can_sample_its_clients_metrics():
    model, rows = linear.model_fn(), linear.clients(2, 4)
    specs = tf.nest.map_structure(tf.type_spec_from_value, model.report_local_unfinalized_metrics())
    sampling = metrics.FinalizeThenSampleFactory().create(
        model.metric_finalizers(), tff.to_type(specs)
    )
    process = tff.learning.algorithms.build_fed_eval(
        linear.model_fn, metrics_aggregation_process=sampling
    )
    state = process.next(process.initialize(), linear.datasets(rows[:1])).state
    found = process.next(state, linear.datasets(rows[1:])).metrics["client_work"]["eval"]
    losses = [np.mean(y**2) for _, y in rows]
    np.testing.assert_allclose(found["current_round_metrics"]["loss"], losses[1:], 1e-5)
    np.testing.assert_allclose(found["total_rounds_metrics"]["loss"], losses, 1e-5)


def test_the_total_of_all_rounds_does_not_wrap():
    process = metrics.SumThenFinalizeFactory(FINALIZERS).create(KIND)
    state = process.next(process.initialize(), [client(2**62)]).state
    assert process.next(state, [client(2**62 - 1)]).result[1]["seen"] == 2**63 - 1
    with pytest.raises(OverflowError, match=r"metrics\.seen does not fit in int64"):
        process.next(state, [client(2**62)])
