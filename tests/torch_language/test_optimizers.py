"""PyTorch's optimizers and fedcore's, at the clients and at the server."""

import copy
import functools

import numpy as np
import pytest
from torch import nn, optim

import fedcore as tff
from torch_language import by_hand
from torch_language.by_hand import assert_close, clients, fed_avg, network, path_of

# They reach batches of one shape after different numbers of steps.
DATA = [client[::-1] if number % 2 else client for number, client in enumerate(clients())]
OURS = tff.learning.optimizers


def groups(parameters):
    matrices, others = ([p for p in parameters if (p.ndim > 1) == wide] for wide in (True, False))
    return optim.AdamW([{"params": matrices}, {"params": others, "lr": 0.1, "weight_decay": 0}])


ELEMENTWISE = {
    "nesterov": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "amsgrad": functools.partial(optim.Adam, lr=0.01, amsgrad=True),
    "fused": functools.partial(optim.Adam, lr=0.01, fused=True),
    "foreach": functools.partial(optim.RMSprop, momentum=0.5, centered=True, foreach=True),
    "adagrad": functools.partial(optim.Adagrad, lr_decay=0.3, initial_accumulator_value=0.5),
    "groups": groups,
    "some": lambda parameters: optim.Adam(parameters[:2]),
    **{x.__name__: x for x in (optim.Adamax, optim.NAdam, optim.RAdam, optim.Adadelta)},
    **{x.__name__: x for x in (optim.Rprop, optim.ASGD)},
}


class Normalised(optim.SGD):
    """It also counts in Python, in its state and in its groups."""

    def step(self, closure=None):
        if closure:
            closure()
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            for p in group["params"]:
                self.state[p]["steps"] = self.state[p].get("steps", 0) + 1
                p.grad /= p.grad.norm() * (group["steps"] + self.state[p]["steps"])
        super().step()


OTHERS = {"Adafactor": optim.Adafactor, "Normalised": functools.partial(Normalised, lr=0.1)}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_the_usual_optimizers_step_in_lockstep(name, never_looped):
    module = network()
    found = by_hand.trained(fed_avg(module, DATA, ELEMENTWISE[name]), module, DATA)
    assert_close(found, by_hand.plain_round(module, DATA, ELEMENTWISE[name]))


@pytest.mark.parametrize("name", [*OTHERS, "LBFGS"])
def test_any_other_is_looped(name):
    optimizer = OTHERS.get(name, functools.partial(optim.LBFGS, lr=0.1, max_iter=3))
    process = fed_avg(module := network(), DATA, optimizer)
    assert f"because the optimizer, {name}," in path_of(process)
    found = by_hand.trained(process, module, DATA)
    assert_close(found, by_hand.plain_round(module, DATA, optimizer), 1e-4)


@pytest.mark.parametrize("middle", [nn.Identity(), nn.BatchNorm1d(5, momentum=None)])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (OURS.build_sgdm(0.1), by_hand.sgd),
        (OURS.build_sgdm(0.1, 0.9), functools.partial(optim.SGD, lr=0.1, momentum=0.9)),
        (OURS.build_rmsprop(0.01, 0.9, 0.1), lambda p: optim.RMSprop(p, 0.01, 0.9, 0.1)),
    ],
)
def test_fedcores_optimizers(middle, ours, theirs):
    module = network(middle)
    found = by_hand.trained(fed_avg(module, DATA, ours), module, DATA)
    assert_close(found, by_hand.plain_round(module, DATA, theirs))


@pytest.mark.parametrize("ours", [OURS.build_adam(0.01), OURS.build_adafactor(0.01)])
def test_fedcores_optimizers_give_in_lockstep_what_they_give_in_a_loop(ours, request):
    looped = network()
    looped[0].bias.register_hook(lambda gradient: gradient)
    wanted = by_hand.trained(fed_avg(looped, DATA, ours), network(), DATA)
    request.getfixturevalue("never_looped")
    assert_close(by_hand.trained(fed_avg(network(), DATA, ours), network(), DATA), wanted)


def test_groups_may_name_the_modules_own_parameters():
    def by_layer(net):
        return optim.Adagrad([{"params": net[0].parameters(), "lr": 0.3}, {"params": net[2].bias}])

    def by_place(p):
        return optim.Adagrad([{"params": p[:2], "lr": 0.3}, {"params": p[3]}])

    module = network()
    found = by_hand.trained(fed_avg(module, DATA, lambda _: by_layer(module)), module, DATA)
    assert_close(module.state_dict(), network().state_dict(), 0)
    assert_close(found, by_hand.plain_round(module, DATA, by_place))


def test_a_schedule_keeps_the_groups_rates_in_proportion():
    def at(rate):
        return lambda p: optim.SGD([{"params": p[:2]}, {"params": p[2:], "lr": rate * 3}], rate)

    module = network()
    process = fed_avg(module, DATA, at(0.1), client_learning_rate_fn=lambda number: 0.02)
    assert_close(
        by_hand.trained(process, module, DATA), by_hand.plain_round(module, DATA, at(0.02))
    )


@pytest.mark.parametrize("name", ["nesterov", "adagrad", "groups", "some", "NAdam", *OTHERS])
def test_at_the_server(name):
    optimizer_of, module = (ELEMENTWISE | OTHERS)[name], network()
    found = by_hand.trained(
        fed_avg(module, DATA, server_optimizer_fn=optimizer_of), module, DATA, 3
    )
    server = copy.deepcopy(module)
    optimizer = optimizer_of(list(server.parameters()))
    for _ in range(3):
        mean = by_hand.plain_round(server, DATA)
        for key, parameter in server.named_parameters():
            parameter.grad = parameter.detach() - mean[key]
        optimizer.step()
    assert_close(found, server.state_dict(), 1e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (optim.SGD(network().parameters()), r"Write `lambda parameters: torch.optim.SGD"),
        (lambda parameters: 3, "one that gives 3"),
        (lambda _: optim.SGD(network().parameters()), "one of other tensors"),
    ],
)
def test_what_is_no_optimizer_of_the_parameters_is_refused(given, message):
    with pytest.raises((TypeError, ValueError), match=f"client_optimizer_fn: .*{message}"):
        fed_avg(network(), DATA, given)


def test_the_server_refuses_an_optimizer_that_needs_the_loss():
    with pytest.raises(ValueError, match=r"server_optimizer_fn: .*LBFGS, which needs a closure"):
        fed_avg(network(), DATA, server_optimizer_fn=optim.LBFGS)


def test_set_hparams_changes_the_rate():
    process = fed_avg(module := network(), DATA)
    hparams = process.get_hparams(state := process.initialize())
    hparams["client_work"]["learning_rate"] = np.float32(0.3)
    state = process.next(process.set_hparams(state, hparams), DATA).state
    wanted = by_hand.plain_round(module, DATA, functools.partial(optim.SGD, lr=0.3))
    assert_close(by_hand.tensors(process.get_model_weights(state).trainable), wanted)
