"""A plain PyTorch loop over the clients, and the same round on fedcore."""

import copy

import numpy as np
import torch
from torch import nn

import fedcore as tff
from fedcore import structure

SIZES, BATCH = (6, 8, 14, 4, 10, 8), 4


def clients(sizes=SIZES, features=3, seed=0):
    """Each client's batches, as pairs of arrays."""
    rng = np.random.default_rng(seed)
    made = []
    for size in sizes:
        x = rng.standard_normal((size, features), np.float32)
        y = (x.sum(1) > 0).astype(np.int64)
        made.append([(x[at : at + BATCH], y[at : at + BATCH]) for at in range(0, size, BATCH)])
    return made


def with_inputs(data, function):
    return [[(function(x), y) for x, y in client] for client in data]


def spec_of(data):
    batch = next(batch for client in data for batch in client)
    return structure.map_structure(lambda x: tff.TensorType(x.dtype, [None, *x.shape[1:]]), batch)


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), *middle, nn.Tanh(), nn.Linear(5, 2))


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.01, eps=1e-3, weight_decay=0.3)


def model_of(module, data, loss=nn.functional.cross_entropy, **options):
    return tff.learning.models.from_torch(module, loss, spec_of(data), **options)


def fed_avg(module, data, optimizer=sgd, loss=nn.functional.cross_entropy, **options):
    model = model_of(module, data, loss)
    return tff.learning.algorithms.build_weighted_fed_avg(model, optimizer, **options)


def trained(process, module, data, rounds=1):
    state = process.initialize()
    for _ in range(rounds):
        state = process.next(state, data).state
    result = copy.deepcopy(module)
    process.get_model_weights(state).assign_weights_to(result)
    return result.state_dict()


def tensors(batch):
    return structure.map_structure(torch.tensor, batch)


def one_client(module, batches, optimizer_of=sgd, loss=nn.functional.cross_entropy, call=None):
    local = copy.deepcopy(module)
    optimizer = optimizer_of([p for p in local.parameters() if p.requires_grad])
    for batch in batches:

        def closure(batch=batch):
            x, y = tensors(batch)
            optimizer.zero_grad()
            value = loss(call(local, x) if call else local(x), y)
            value.backward()
            return value

        optimizer.step(closure)
    return local


def plain_round(module, data, *args, **kwargs):
    """The mean of the clients' state dicts, weighted by their examples."""
    sizes = [sum(len(y) for _, y in batches) for batches in data]
    states = [one_client(module, batches, *args, **kwargs).state_dict() for batches in data]
    means = {}
    for name, first in module.state_dict().items():
        mean = sum(s[name].double() * n for s, n in zip(states, sizes, strict=True)) / sum(sizes)
        means[name] = (mean if first.is_floating_point() else mean.round()).to(first.dtype)
    return means


def assert_close(found, wanted, tolerance=2e-5):
    torch.testing.assert_close(dict(found), dict(wanted), atol=tolerance, rtol=tolerance)


def path_of(process):
    """What `explain` says of the clients' work."""
    (line,) = (x for x in tff.explain(process.next).splitlines() if "in PyTorch" in x)
    return line
