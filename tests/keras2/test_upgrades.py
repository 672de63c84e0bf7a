"""What fedcore assumes of Keras 2 holds, and a change to it is noticed."""

import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import fedcore as tff
from fedcore.keras.legacy import variables
from fedcore.keras.legacy.internals import models, optimizers, seeds
from fedcore.keras.networks import shortcuts
from fedcore.tensorflow.internals import keras_masks


@pytest.mark.parametrize(
    ("check", "arguments"),
    [
        (models.lent_losses, ()),
        (keras_masks.attached_masks, ("tf_keras",)),
        (models.counted_names, ()),
        (models.casting_variables, ()),
        (models.swapped_classes, ()),
        (optimizers.decay_exclusions, ()),
        (optimizers.built_optimizers, (True,)),
        (optimizers.built_optimizers, (False,)),
        (seeds.random_generators, ()),
        (variables.wrapped_variables, ()),
    ],
)
def test_it_holds_inside_a_trace(check, arguments, monkeypatch):
    monkeypatch.setattr(check, "_verdicts", {})
    tf.function(lambda: check.require(*arguments), autograph=False).get_concrete_function()
    assert check._verdicts == {arguments: True}


def test_the_shortcuts_equal_its_loss_and_metric():
    with tf.Graph().as_default():
        scores = tf.nn.softmax(tf.ones([1, 2]))
    loss = tf_keras.losses.SparseCategoricalCrossentropy()
    assert shortcuts.crossentropy_logits(loss, scores) is scores.op.inputs[0]
    assert shortcuts.is_accuracy(tf_keras.metrics.SparseCategoricalAccuracy())


def test_a_renamed_generator_stops_only_programs_that_draw(monkeypatch):
    kind = tf_keras.layers.Dropout.__base__
    moved = property(lambda self: vars(self)["_rng"], lambda self, x: vars(self).update(_rng=x))
    monkeypatch.setattr(kind, "_random_generator", moved, raising=False)
    monkeypatch.setattr(seeds.random_generators, "_verdicts", {})
    with pytest.raises(RuntimeError, match=f"tf_keras {tf_keras.__version__}"):
        tff.tensorflow.computation(
            lambda: tf_keras.layers.Dropout(0.5)(tf.ones([9]), training=True)
        )
    assert tff.tensorflow.computation(lambda: tf_keras.layers.Dense(1)(tf.zeros([1, 1])))() == 0


def test_a_changed_loop_is_run_as_it_is(monkeypatch):
    from fedcore.keras.legacy import recurrent as recurrent_2

    module = sys.modules["tf_keras.src.layers.rnn.gru"]
    own = module.standard_gru

    def doubled(inputs, **others):
        return own(2 * inputs, **others)

    monkeypatch.setattr(module, "standard_gru", doubled)
    monkeypatch.setattr(recurrent_2.same_as_keras_2, "_verdicts", {})
    layer, x = tf_keras.layers.GRU(2), np.ones((1, 3, 2), np.float32)
    wanted = layer(x)
    found = tff.tensorflow.computation(lambda x: layer(x), tff.TensorType(np.float32, x.shape))(x)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
