"""A model of many small tensors, whose elementwise steps are taken on stacks."""

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.arrays import stacks
from fedcore.tensorflow.graph import graphs

# Two shapes that are stacked, mixed with one that is not.
SHAPES = [(3,), (2, 2)] * 9 + [(5,), (3,)]


def test_stacking_keeps_the_order_and_spares_ops():
    specs = [tf.TensorSpec(shape) for shape in SHAPES]
    traced = graphs.concrete_function(lambda *x: stacks.map_tensors(tf.square, x), specs, "squares")
    values = [np.full(shape, index, np.float32) for index, shape in enumerate(SHAPES)]
    for found, value in zip(traced(*values), values, strict=True):
        np.testing.assert_array_equal(found, value**2)
    assert [op.type for op in traced.graph.get_operations()].count("Square") == 3


def test_a_round_with_momentum_and_a_dropped_client():
    start = [np.full(shape, index / 20, np.float32) for index, shape in enumerate(SHAPES)]
    model = tff.learning.models.FunctionalModel(
        initial_weights=(tuple(start), ()),
        predict_on_batch_fn=lambda w, x, training: x * tf.add_n(list(map(tf.nn.l2_loss, w[0]))),
        loss_fn=lambda output, label, sample_weight: tf.reduce_sum(output),
        input_spec=(tf.TensorSpec([None]), tf.TensorSpec([None])),
    )
    process = tff.learning.algorithms.build_weighted_fed_avg(
        model, tff.learning.optimizers.build_sgdm(0.1, momentum=0.5)
    )
    examples = [np.float32(x) for x in ([1, 2], [np.nan], [3])]
    data = [tf.data.Dataset.from_tensor_slices((x, x)).batch(1) for x in examples]
    with pytest.warns(RuntimeWarning, match="updates of 1 of"):
        state = process.next(process.initialize(), data).state

    def shrinkage(xs):
        weight, velocity = 1.0, 0.0
        for x in xs:
            velocity = 0.5 * velocity + x * weight
            weight -= 0.1 * velocity
        return weight

    factor = np.average([shrinkage([1, 2]), shrinkage([3])], weights=[2, 1])
    for found, first in zip(process.get_model_weights(state).trainable, start, strict=True):
        np.testing.assert_allclose(found, factor * first, rtol=1e-5)
