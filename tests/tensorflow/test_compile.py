"""Optional passes can be turned off, and no pass changes a result."""

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from shorthand import mapped, using

local = tff.tensorflow.computation
VECTOR = tff.TensorType(np.float32, [200])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / 0.1,
        lambda x: x / tf.cast(tf.size(x) - 197, tf.float32),
        lambda x: (x + 1e8) + -1e8,
        lambda x: (x * 0.3) * 0.7,
        lambda x: tf.add_n([tf.fill([200], 1e8), x, tf.fill([200], -1e8)]),
        lambda x: 1 / (-x * 0 + tf.zeros([200])),
    ],
)
def test_arithmetic_with_constants_is_that_of_eager_tensorflow(function):
    readings = (np.arange(200) * 0.1).astype(np.float32)
    expected = function(tf.constant(readings)).numpy()
    direct = local(function, VECTOR)
    looped = local(lambda x: tf.cond(x[1] > 0, lambda: function(x), lambda: x), VECTOR)
    for found in (direct(readings), *mapped(direct)([readings]), *mapped(looped)([readings])):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("name", "path"),
    [("lockstep", "in lockstep"), ("packing", "in lockstep"), ("trailing_maps", "dataset.map")],
)
def test_a_pass_that_is_turned_off_is_not_taken(name, path):
    data = tff.simulation.datasets.ClientData.from_arrays(np.arange(60), np.arange(60) // 3)
    source = data.preprocess(lambda d: d.batch(2).map(lambda x: x * 2)).as_data_source()
    total = local(
        lambda d: d.reduce(np.int64(0), lambda a, b: a + tf.reduce_sum(b)),
        source.federated_type.member,
    )
    comp, cohort = mapped(total), source.cohort(range(20))
    assert path in tff.explain(comp, cohort)
    with using(disabled_passes=[name]):
        assert path not in tff.explain(comp, cohort)
        assert comp(cohort) == (np.arange(60) * 2).reshape(20, 3).sum(1).tolist()


def test_only_optional_passes_can_be_named():
    with pytest.raises(
        ValueError, match=r"disabled_passes: expected some of .*'lockstep'.*'ordering'"
    ):
        tff.backends.native.local_context(disabled_passes=["ordering"])
    with pytest.raises(TypeError, match="disabled_passes: expected a list of names"):
        tff.backends.native.local_context(disabled_passes="lockstep")
