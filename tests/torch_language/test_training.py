"""A client ends with what a plain PyTorch loop gives."""

import collections
import copy
import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import fedcore as tff
from torch_language import by_hand
from torch_language.by_hand import adamw, assert_close, clients, fed_avg, network, path_of, sgd

DATA = clients()
TOKENS = by_hand.with_inputs(DATA, lambda x: np.clip(x * 2 + 3, 0, 6).astype(np.int64))


class Around(nn.Module):
    """`function(self, h)` between two layers. `parts` become its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.function = nn.Linear(3, 5), nn.Linear(5, 2), function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.last(self.function(self, self.first(x)).tanh())


def check(module, path, data=DATA, optimizer=adamw, **options):
    before = copy.deepcopy(module.state_dict())
    process = fed_avg(module, data, optimizer, **options)
    assert path in path_of(process)
    found = by_hand.trained(process, module, data)
    assert_close(module.state_dict(), before, 0)
    assert all(parameter.grad is None for parameter in module.parameters())
    assert_close(found, by_hand.plain_round(module, data, optimizer, **options))


def counting(self, h):
    self.calls += 1
    return h * self.calls


def remembering(self, h):
    self.seen["sums"].append(h.detach().sum())
    return h + sum(self.seen["sums"]) / 10


def averaging(self, h):
    self.mean = 0.9 * self.mean + 0.1 * h.detach().mean(0)
    return h - self.mean


def following(self, h):
    self.shadow.data.mul_(0.5).add_(self.first.bias.data)
    return h + self.shadow


def clamping(self, h):
    with torch.no_grad():
        self.last.weight.mul_(0.9)
    return h


def hooking(self, h):
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient * 3)
    return h


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, h):
        return h.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def tied():
    module = network(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    module[3].weight = module[1].weight
    return module


def frozen():
    module = network(nn.BatchNorm1d(5))
    module[0].requires_grad_(False)
    return module


def aliased():
    module = Around(lambda self, h: h * self.listed[0])
    module.listed = [module.first.bias]
    return module


def ticking(persistent):
    module = Around(lambda self, h: h * self.ticks.add_(1).float())
    module.register_buffer("ticks", torch.tensor(0), persistent)
    return module


def flagging(self, h):
    self.is_used.fill_(True)
    self.left.sub_(1)
    return h


VECTORISED = {
    "boolean and unsigned buffers": lambda: Around(
        flagging, is_used=nn.Buffer(torch.tensor(False)), left=nn.Buffer(torch.tensor(99).byte())
    ),
    "plain": network,
    "tied": tied,
    "frozen": frozen,
    "batch statistics": lambda: network(nn.BatchNorm1d(5)),
    "statistics left in eval mode": lambda: network(nn.BatchNorm1d(5).eval(), nn.LayerNorm(5)),
    "dropout left in eval mode": lambda: network(nn.Dropout(0.5).eval()),
    "unused": lambda: Around(lambda self, h: h, spare=nn.Linear(2, 2)),
    "scalar": lambda: Around(lambda self, h: h * self.gain, gain=nn.Parameter(torch.tensor(2.0))),
    "rebound buffer": lambda: Around(averaging, mean=nn.Buffer(torch.zeros(5))),
    "integer buffer": lambda: ticking(True),
    "in place on inputs": lambda: nn.Sequential(nn.ReLU(inplace=True), network()),
    "hook on activations": lambda: Around(hooking),
    "attention": lambda: Around(
        lambda self, h: self.block(h[:, None])[:, 0],
        block=nn.TransformerEncoderLayer(5, 1, 4, 0.0, batch_first=True),
    ),
}
LOOPED = {
    "branch": (lambda: Around(lambda self, h: h if h.sum() > 0 else -h), "vmap raised"),
    "item": (lambda: Around(lambda self, h: h / h.abs().max().item()), "vmap raised"),
    "no momentum": (lambda: network(nn.BatchNorm1d(5, momentum=None)), "vmap raised"),
    "custom gradient": (lambda: Around(lambda self, h: Reversed.apply(h)), "vmap raised"),
    "counter": (lambda: Around(counting, calls=0), "keeps state in Python"),
    "list": (lambda: Around(remembering, seen={"sums": []}), "keeps state in Python"),
    "iterator": (
        lambda: Around(lambda self, h: h * next(self.left), left=iter(range(1, 99))),
        "keeps state in Python",
    ),
    "buffer that is not saved": (lambda: ticking(False), "looped"),
    "write to a parameter": (lambda: Around(clamping), "looped"),
    "moving frozen weight": (
        lambda: Around(following, shadow=nn.Parameter(torch.ones(5), requires_grad=False)),
        "",
    ),
    "parameter in a list": (aliased, "vmap changes the model's results"),
    "recurrent": (lambda: Around(lambda self, h: self.cell(h)[0], cell=nn.LSTM(5, 5)), "looped"),
    "weight norm": (lambda: network(nn.utils.parametrizations.weight_norm(nn.Linear(5, 5))), ""),
    "spectral norm": (
        lambda: network(nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))),
        "",
    ),
    "large": (
        lambda: network(nn.Linear(5, 400), nn.Linear(400, 400), nn.Linear(400, 5)),
        "a thread for each core, because the model is large",
    ),
}


@pytest.mark.parametrize("name", VECTORISED)
def test_a_small_model_takes_its_steps_together(name, never_looped):
    check(VECTORISED[name](), "vectorised, because the model is small")


@pytest.mark.parametrize("name", LOOPED)
def test_what_vmap_would_change_is_looped(name):
    make, path = LOOPED[name]
    check(make(), path)


def test_a_refusal_that_only_the_real_data_shows_is_looped():
    check(Around(lambda self, h: h / h.sum().item() if len(h) == 2 else h), "vectorised")


def test_a_weight_that_some_batches_leave_out_keeps_its_own_count_of_steps():
    module = Around(lambda self, h: self.extra(h) if len(h) == 2 else h, extra=nn.Linear(5, 5))
    check(module, "vectorised", [client[::-1] for client in DATA])


def test_a_model_that_refuses_made_up_data_still_trains():
    def demanding(self, h):
        assert len(h) in (3, 4)
        return self.norm(h)

    check(Around(demanding, norm=nn.BatchNorm1d(5)), "made-up batch", clients([7, 8, 3]))


def test_a_module_in_eval_mode_trains_in_training_mode():
    module = network(nn.BatchNorm1d(5)).eval()
    found = by_hand.trained(fed_avg(module, DATA), module, DATA)
    assert not module.training
    assert_close(found, by_hand.plain_round(module.train(), DATA))


@pytest.mark.parametrize("is_looped", [False, True])
def test_a_last_batch_of_one_row_is_normalized_by_the_running_statistics(is_looped, request):
    module, data = network(nn.BatchNorm1d(5)), clients((5, 1, 8, 9, 1))
    if is_looped:
        module[0].weight.register_hook(torch.clone)
    else:
        request.getfixturevalue("never_looped")
    wanted = by_hand.plain_round(module, data, call=lambda local, x: local.train(len(x) > 1)(x))
    assert_close(by_hand.trained(fed_avg(module, data), module, data), wanted)


def test_a_hook_on_a_parameter_is_kept():
    module = network()
    module[0].weight.register_hook(torch.zeros_like)
    found = by_hand.trained(fed_avg(module, DATA), module, DATA)
    assert found["0.weight"].equal(module[0].weight) and not found["0.bias"].equal(module[0].bias)


@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        ({"padding_idx": 3}, adamw),
        ({"scale_grad_by_freq": True}, sgd),
        ({"max_norm": 1.0}, sgd),
        ({"sparse": True}, sgd),
        ({"sparse": True}, lambda parameters: torch.optim.SparseAdam(parameters, 0.1)),
    ],
)
def test_embeddings(options, optimizer):
    torch.manual_seed(0)
    check(nn.Sequential(nn.Embedding(7, 2, **options), nn.Flatten()), "", TOKENS, optimizer)


def test_a_bad_index_does_not_reach_another_clients_table():
    module = nn.Sequential(nn.Embedding(7, 2), nn.Flatten())
    data = [[TOKENS[0][0], (np.full((4, 3), 7 * (n == 0)), TOKENS[0][0][1])] for n in range(8)]
    process = fed_avg(module, data)
    with pytest.raises(IndexError, match="out of range"):
        process.next(process.initialize(), data)


@pytest.mark.parametrize("middle", [nn.Identity(), nn.BatchNorm1d(5, momentum=None)])
def test_bfloat16(middle):
    module = network(middle).bfloat16()
    data = by_hand.with_inputs(DATA[:1], lambda x: x.astype(ml_dtypes.bfloat16))
    process = tff.learning.algorithms.build_unweighted_fed_avg(by_hand.model_of(module, data), sgd)
    wanted = by_hand.one_client(module, DATA[0], call=lambda local, x: local(x.bfloat16()))
    assert_close(by_hand.trained(process, module, data), wanted.state_dict(), 1e-2)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = network()

    def forward(self, values, scales=1.0):
        return self.inner(values * scales)


class OneMapping(TwoInputs):
    def forward(self, features):
        return super().forward(**features)


FORMS = {
    "tuple": (TwoInputs, lambda x, s, y: ((x, s), y)),
    "flat tuple": (TwoInputs, lambda x, s, y: (x, s, y)),
    "mapping": (TwoInputs, lambda x, s, y: ({"values": x, "scales": s}, y)),
    "flat mapping": (TwoInputs, lambda x, s, y: {"values": x, "labels": y, "scales": s}),
    "whole mapping": (OneMapping, lambda x, s, y: ({"values": x, "scales": s}, y)),
    "x and y": (network, lambda x, s, y: collections.OrderedDict(y=y, x=x * s)),
    "one column": (network, lambda x, s, y: {"image": x * s, "label": y}),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_forms_of_a_batch(name, never_looped):
    make, form = FORMS[name]
    data = [[form(x, x + 1, y) for x, y in client] for client in DATA]
    found = by_hand.trained(fed_avg(make(), data), make(), data)
    wanted = by_hand.plain_round(network(), by_hand.with_inputs(DATA, lambda x: x * (x + 1)))
    torch.testing.assert_close(list(found.values()), list(wanted.values()))


def test_the_loss_may_be_a_method_or_give_a_value_for_each_example():
    class Penalised(nn.Sequential):
        def loss(self, outputs, labels):
            each = nn.functional.cross_entropy(outputs, labels, reduction="none")
            return each + self[0].weight.square().sum()

    module = Penalised(*network())
    found = by_hand.trained(fed_avg(module, DATA, loss=module.loss), module, DATA)
    wanted = by_hand.plain_round(
        module,
        DATA,
        call=lambda local, x: (local, local(x)),
        loss=lambda both, y: both[0].loss(both[1], y).mean(),
    )
    assert_close(found, wanted)


def generated(rng):
    """A model from parts that interact: statistics, sharing, freezing, state and branches."""
    parts = [
        lambda: nn.Linear(5, 5, bias=bool(rng.integers(2))),
        lambda: nn.BatchNorm1d(5, 1e-1, [0.1, None][rng.integers(2)]),
        lambda: nn.GroupNorm(1, 5),
        lambda: nn.PReLU(),
        lambda: nn.Sequential(nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 1, 3, 1, 1), nn.Flatten()),
        *(lambda make=make: inside(make()) for make in VECTORISED.values()),
        *(lambda make=make: inside(make()) for make, _ in list(LOOPED.values())[:8]),
    ]

    def inside(module):
        return nn.Sequential(nn.Linear(5, 3), module, nn.Linear(2, 5))

    middle = [parts[index]() for index in rng.integers(len(parts), size=3)]
    for part in middle:
        part.requires_grad_(bool(rng.random() > 0.2))
    return network(*middle, *middle[: rng.integers(2)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_generated_models(seed):
    rng = np.random.default_rng(seed)
    optimizers = itertools.cycle([sgd, adamw, lambda p: torch.optim.SGD(p, 0.05, 0.9, 0, 0.1)])
    optimizer = next(itertools.islice(optimizers, seed, None))
    sizes = 4 * rng.integers(0, 3, 7) + rng.choice([0, 3], 7)
    check(generated(rng), "", clients(sizes, seed=seed), optimizer)
