"""Keras 2's optimizers, new and legacy, step at clients and at the server as they do alone."""

import pytest
import tensorflow as tf

import fedcore as tff
from keras2 import recorded
from keras2.fitting import assert_close, fitted, pairs, sgd, trained

new, legacy = tf.keras.optimizers, tf.keras.optimizers.legacy


def sparing_biases():
    optimizer = new.AdamW(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


OPTIMIZERS = {
    "nesterov": lambda: new.SGD(0.1, momentum=0.5, nesterov=True, global_clipnorm=0.5),
    "sparing biases": sparing_biases,
    "averaged": lambda: new.Adagrad(0.1, use_ema=True, ema_momentum=0.5),
    "scheduled": lambda: new.RMSprop(new.schedules.ExponentialDecay(0.1, 1, 0.5)),
    "nadam": lambda: new.Nadam(0.1),
    "legacy decay": lambda: legacy.SGD(0.2, momentum=0.5, decay=0.5, clipvalue=0.1),
    "legacy nadam": lambda: legacy.Nadam(0.1),
    "legacy scheduled": lambda: legacy.Adam(new.schedules.ExponentialDecay(0.1, 1, 0.5)),
}


def with_a_table():
    """The table's gradient is sparse."""
    table = tf.keras.layers.Embedding(6, 3, recorded.wave)
    limit = tf.keras.constraints.MaxNorm(0.5)
    return tf.keras.Sequential([table, recorded.dense(6, kernel_constraint=limit)])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_at_clients(name):
    data = recorded.texts()[0]
    model_fn = recorded.wrapped(tff, with_a_table, [data], from_logits=True)
    expected = fitted(with_a_table, data, OPTIMIZERS[name](), from_logits=True)
    assert_close(trained(model_fn, [data] * 2, OPTIMIZERS[name]()), expected, 1e-4)


@pytest.mark.parametrize("name", ["sparing biases", "scheduled", "legacy decay", "legacy nadam"])
def test_at_the_server(name):
    """One step of rate 1 at a client hands the server the gradient."""
    batch = pairs().take(1)
    model_fn = recorded.wrapped(tff, recorded.classifier, [batch])
    found = trained(model_fn, [batch], sgd(1.0), OPTIMIZERS[name], rounds=3)
    assert_close(found, fitted(recorded.classifier, batch.repeat(3), OPTIMIZERS[name]()), 1e-4)


def test_a_loss_scale_optimizer_is_refused():
    model_fn = recorded.wrapped(tff, recorded.classifier, [pairs()])
    with pytest.raises(TypeError, match="client_optimizer_fn: expected an unwrapped optimizer"):
        trained(model_fn, [pairs()], tf.keras.mixed_precision.LossScaleOptimizer(new.SGD()))


@pytest.mark.parametrize(
    ("base", "method"), [(new.SGD, "compute_gradients"), (legacy.SGD, "_compute_gradients")]
)
def test_an_optimizers_own_gradients_are_refused(base, method):
    own = type("Own", (base,), {method: lambda self, *_, **__: []})
    model_fn = recorded.wrapped(tff, recorded.classifier, [pairs()])
    with pytest.raises(ValueError, match=f"client_optimizer_fn: .* Own with its own {method}"):
        trained(model_fn, [pairs()], own())
