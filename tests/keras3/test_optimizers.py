"""Keras optimizers mean on clients and at the server what they mean in Keras."""

import keras
import numpy as np
import pytest
from keras import layers, optimizers

from learning.reference import (
    assert_agree,
    clients,
    eager_fed_avg,
    fed_avg,
    floats,
    ints,
    run,
    stack,
)

DATA = clients(floats(4), ints(3), sizes=(11, 6))


def network():
    keras.utils.set_random_seed(0)
    return stack(
        layers.Dense(5, "tanh", kernel_constraint=keras.constraints.MaxNorm(0.9)), layers.Dense(3)
    )


def decaying_kernels_only():
    optimizer = optimizers.AdamW(0.05, weight_decay=0.5, global_clipnorm=0.05, epsilon=1e-3)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


MAKERS = {
    "schedule": lambda: optimizers.SGD(
        optimizers.schedules.ExponentialDecay(0.5, 1, 0.5), momentum=0.9, nesterov=True
    ),
    "clipping and weight decay": decaying_kernels_only,
    "accumulation": lambda: optimizers.Adagrad(0.1, gradient_accumulation_steps=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MAKERS)
def test_instances_are_fresh_on_clients_and_last_at_the_server(name):
    make, net = MAKERS[name], network()
    shared = make()
    found = run(fed_avg(net, DATA, client=shared, server=shared), DATA, rounds=3)
    assert not shared.built and shared.iterations.numpy() == 0
    assert_agree(found, eager_fed_avg(net, DATA, client=make, server=make(), rounds=3))


def test_an_optimizer_sees_the_paths_of_the_weights():
    class Selective(optimizers.SGD):
        def apply(self, gradients, variables):
            pairs = zip(gradients, variables, strict=True)
            super().apply([g * float("head/" in v.path) for g, v in pairs], variables)

    net = stack(layers.Dense(5), layers.Dense(3, name="head"))
    found = run(fed_avg(net, DATA, client=Selective), DATA)
    assert_agree(found, eager_fed_avg(net, DATA, client=Selective))


class Halving(optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.3 * 0.5 ** keras.ops.cast(step, "float32")


def test_a_function_serves_where_an_instance_cannot_be_copied():
    def make():
        return optimizers.SGD(Halving(), loss_scale_factor=64.0)

    net = network()
    with pytest.raises(TypeError, match=r"client_optimizer_fn: .* Pass a function"):
        fed_avg(net, DATA, client=make())
    plain = optimizers.SGD(1.0)
    found = run(fed_avg(net, DATA, client=make, server=lambda: plain), DATA)
    assert not plain.built
    assert_agree(found, eager_fed_avg(net, DATA, client=make))


def test_learning_rates_are_hparams_and_a_state_can_be_replayed():
    net = network()
    process = fed_avg(net, DATA, client=optimizers.SGD(9.0), server=optimizers.SGD(9.0, 0.9))
    rates = {"client_work": {"learning_rate": 0.1}, "finalizer": {"learning_rate": 0.5}}
    first = process.next(process.set_hparams(process.initialize(), rates), DATA).state
    second, metrics = process.next(first, DATA)
    np.testing.assert_equal(process.next(first, DATA).state, second)
    found = (second.global_model_weights, metrics["client_work"]["train"])
    assert_agree(found, eager_fed_avg(net, DATA, server=optimizers.SGD(0.5, 0.9)))


def test_variables_of_one_model_cannot_be_excluded_from_decay():
    net, optimizer = network(), optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_list=net.trainable_weights[:1])
    with pytest.raises(ValueError, match="Use var_names"):
        fed_avg(net, DATA, client=optimizer)
