"""`from_torch`: weights, metrics, refusals, the algorithms and other libraries' models."""

import copy
import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import fedcore as tff
from fedcore.learning import algorithms
from fedcore.runtime.values.columns import ListedSequences
from fedcore.torch import jobs, lockstep, looping, namespace, optimizers
from fedcore.torch.metrics import Metrics
from fedcore.torch.replicas import Blueprint
from torch_language import by_hand
from torch_language.by_hand import assert_close, clients, fed_avg, model_of, network, sgd

DATA = clients()
X, Y = (torch.tensor(np.concatenate(x)) for x in zip(*(b for c in DATA for b in c), strict=True))
ENTROPY = nn.functional.cross_entropy


def looped():
    """The hook changes only the path."""
    module = network()
    module[0].bias.register_hook(lambda gradient: gradient)
    return module


BOTH_PATHS = pytest.mark.parametrize("make", [network, looped])


def evaluated(model, data=DATA):
    process = algorithms.build_fed_eval(model)
    metrics = process.next(process.initialize(), data).metrics
    return metrics["client_work"]["eval"]["current_round_metrics"]


def test_weights_are_keyed_by_name_and_are_the_modules_when_it_was_given():
    module = network(nn.BatchNorm1d(5))
    module[0].bias.requires_grad_(False)
    process, wanted = fed_avg(module, DATA), copy.deepcopy(module.state_dict())
    nn.init.zeros_(module[0].weight), nn.init.zeros_(module[0].bias)
    weights = process.get_model_weights(process.initialize())
    assert list(weights.trainable) == ["0.weight", "1.weight", "1.bias", "3.weight", "3.bias"]
    assert next(iter(weights.non_trainable)) == "0.bias"
    weights.assign_weights_to(module)
    assert_close(module.state_dict(), wanted, 0)


def test_weights_of_another_module_are_refused_whole():
    weights, module = model_of(network(), DATA).first_weights(), network()
    module[2] = nn.Linear(5, 3)
    nn.init.zeros_(module[0].weight)
    with pytest.raises(TypeError, match=r"2\.weight.*float32\[3,5\]"):
        weights.assign_weights_to(module)
    assert not module[0].weight.any()
    with pytest.raises(ValueError, match="expected the module's weights, found also"):
        weights.assign_weights_to(network(nn.Tanh()))


def test_threads_and_rounds_read_the_one_copy_of_a_frozen_weight():
    addresses = set()
    module = network(nn.Linear(5, 9000).requires_grad_(False), nn.Linear(9000, 5))
    module[1].register_forward_pre_hook(lambda layer, _: addresses.add(layer.weight.data_ptr()))
    process = fed_avg(module, DATA)
    addresses.clear()
    state = process.next(process.next(process.initialize(), DATA).state, DATA).state
    assert addresses == {state.global_model_weights.non_trainable["1.weight"].ctypes.data}
    assert len(pickle.dumps(model_of(network(module[2].requires_grad_(False)), DATA))) < 50_000


@BOTH_PATHS
def test_metrics_are_those_of_all_the_examples(make):
    torchmetrics = pytest.importorskip("torchmetrics")
    metrics = {
        "f1": torchmetrics.F1Score("multiclass", num_classes=2, average="macro"),
        "right": lambda outputs, labels: outputs.argmax(-1) == labels,
        "confusion": torchmetrics.ConfusionMatrix("multiclass", num_classes=2),
        "area": torchmetrics.AUROC("multiclass", num_classes=2, thresholds=9),
        "batch's mean": lambda outputs, labels: outputs.mean(),
        "each output": lambda outputs, labels: outputs.abs(),
    }
    found, outputs = evaluated(model_of(make(), DATA, metrics=metrics)), make()(X).detach()
    assert list(found) == [*metrics, "loss", "num_examples", "num_batches"]
    assert (found["num_examples"], found["num_batches"]) == (50, 14)
    for name, metric in {**metrics, "loss": ENTROPY}.items():
        wanted = metric(outputs, Y)
        wanted = wanted if name == "confusion" else wanted.float().mean()
        np.testing.assert_allclose(found[name], wanted, rtol=1e-5, err_msg=name)


def test_a_metric_that_needs_examples_is_nan_without_them():
    torchmetrics = pytest.importorskip("torchmetrics")
    data = [[(x, x[:, :2]) for x, _ in client] for client in DATA]
    model = model_of(network(), data, nn.MSELoss(), metrics={"r2": torchmetrics.R2Score()})
    wanted = torchmetrics.functional.r2_score(network()(X), X[:, :2]).item()
    assert evaluated(model, data)["r2"] == pytest.approx(wanted, abs=1e-4)
    assert np.isnan(evaluated(model, [[], []])["r2"])
    with pytest.raises(ValueError, match=r"metrics, area: .*pass `thresholds`"):
        model_of(network(), DATA, metrics={"area": torchmetrics.AUROC("binary")})


@BOTH_PATHS
def test_fed_sgd_steps_along_the_gradient_of_all_examples(make):
    module = make()
    found = by_hand.trained(algorithms.build_fed_sgd(model_of(module, DATA)), module, [*DATA, []])
    assert_close(found, by_hand.one_client(module, [(X.numpy(), Y.numpy())]).state_dict())


@BOTH_PATHS
def test_fed_prox_is_training_with_the_term_in_the_loss(make):
    def loss(both, labels):
        pairs = zip(both[0].parameters(), module.parameters(), strict=True)
        return ENTROPY(both[1], labels) + sum((p - q.detach()).square().sum() for p, q in pairs)

    process = algorithms.build_weighted_fed_prox(model_of(module := make(), DATA), 2.0, sgd)
    wanted = by_hand.plain_round(module, DATA, sgd, loss, lambda local, x: (local, local(x)))
    assert_close(by_hand.trained(process, module, DATA), wanted)


def with_slopes(slopes, share=1.0):
    """A loss and a call, whose gradient is `share` of the usual one, and `slopes`."""

    def loss(both, labels):
        term = sum((p * slopes[name]).sum() for name, p in both[0].named_parameters())
        return share * ENTROPY(both[1], labels) + term

    return loss, lambda local, x: (local, local(x))


@BOTH_PATHS
def test_scaffold_corrects_each_client_in_its_second_round(make):
    server, data = make(), DATA[:2]
    process = algorithms.build_scaffold(model_of(server, data), 0.1, 2)
    state = process.initialize()
    own = [dict.fromkeys(server.state_dict(), 0.0) for _ in data]
    for _ in range(2):
        state = process.next(state, data, [0, 1]).state
        start, ends = copy.deepcopy(server.state_dict()), []
        shared = {name: (own[0][name] + own[1][name]) / 2 for name in start}
        for batches, control in zip(data, own, strict=True):
            slopes = {name: shared[name] - control[name] for name in start}
            end = by_hand.one_client(server, batches, sgd, *with_slopes(slopes)).state_dict()
            for name in start:
                control[name] += (start[name] - end[name]) / (0.1 * len(batches)) - shared[name]
            ends.append(end)
        server.load_state_dict({name: (ends[0][name] + ends[1][name]) / 2 for name in start})
    assert_close(by_hand.tensors(state.global_model_weights.trainable), server.state_dict())


@BOTH_PATHS
def test_mime_lite_steps_with_the_servers_momentum(make):
    server, optimizer = make(), tff.learning.optimizers.build_sgdm(0.1, 0.5)
    process = algorithms.build_weighted_mime_lite(model_of(server, DATA), optimizer)
    found = by_hand.trained(process, server, DATA, rounds=2)
    ENTROPY(server(X), Y).backward()
    slopes = {name: 0.5 * parameter.grad for name, parameter in server.named_parameters()}
    server.load_state_dict(by_hand.plain_round(server, DATA))
    assert_close(found, by_hand.plain_round(server, DATA, sgd, *with_slopes(slopes)))


@BOTH_PATHS
def test_a_client_with_nan_is_dropped_and_harms_no_other(make):
    spoilt = by_hand.with_inputs(DATA[:1], lambda x: x * np.nan)
    with pytest.warns(Warning, match="dropped the updates of 1"):
        found = by_hand.trained(fed_avg(make(), DATA), network(), [*spoilt, *DATA])
    assert_close(found, by_hand.plain_round(network(), DATA))


def test_it_works_where_gradients_are_off():
    module = network()
    with torch.inference_mode():
        found = by_hand.trained(fed_avg(module, DATA), module, DATA)
    assert_close(found, by_hand.plain_round(module, DATA))


def test_a_constant_buffer_does_not_stand_in_a_private_aggregators_way():
    module = network(nn.BatchNorm1d(5).eval())
    private = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.1, len(DATA), 9.0)
    build = functools.partial(algorithms.build_unweighted_fed_avg, model_aggregator=private)
    assert (
        by_hand.trained(build(model_of(module, DATA), sgd), module, DATA)["1.running_var"]
        .eq(1)
        .all()
    )
    with pytest.raises(ValueError, match="without moving statistics"):
        build(model_of(module.train(), DATA), sgd)


class Record(nn.Sequential):
    def forward(self, x):
        if x.max() > self.largest:
            self.largest.fill_(x.max())
        return super().forward(x)


def test_a_buffer_that_only_some_data_moves_is_not_lost_in_silence():
    module = Record(*network())
    module.largest = nn.Buffer(torch.tensor(1.0))
    process = fed_avg(module, DATA)
    with pytest.raises(ValueError, match=r"module, largest: .*moved only on some"):
        process.next(process.initialize(), DATA)


def test_a_moving_buffer_that_starts_at_infinity_is_refused():
    module = Record(*network())
    module.largest = nn.Buffer(torch.tensor(-np.inf))
    with pytest.raises(ValueError, match="module, largest: expected finite first values"):
        model_of(module, DATA)


NETWORK = network()


def penalised(outputs, labels):
    return ENTROPY(outputs, labels) + sum(p.square().sum() for p in NETWORK.parameters())


def test_a_loss_that_names_the_module_gets_the_clients_own():
    process = fed_avg(NETWORK, DATA, loss=penalised)
    decayed = functools.partial(torch.optim.SGD, lr=0.1, weight_decay=2.0)
    assert_close(
        by_hand.trained(process, NETWORK, DATA), by_hand.plain_round(NETWORK, DATA, decayed)
    )
    with pytest.raises(ValueError, match=r"holds the original's 0\.bias.*Pass a method"):
        model_of(NETWORK, DATA, lambda *both: penalised(*both))
    assert NETWORK[0].weight.grad is None


def test_a_hook_that_closes_over_the_module_gets_the_clients_own():
    class Hooked(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, _, self.last = network(nn.BatchNorm1d(5))
            self.first.register_forward_hook(lambda layer, inputs, h: self.norm(h))

        def forward(self, x):
            return self.last(self.first(x).tanh())

    found = by_hand.trained(fed_avg(module := Hooked(), DATA), module, DATA)
    wanted = by_hand.plain_round(network(nn.BatchNorm1d(5)), DATA)
    torch.testing.assert_close(list(found.values()), list(wanted.values()))
    assert not module.norm.running_mean.any()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch has dropped TorchScript.")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_torchscript():
    module = network(nn.BatchNorm1d(5))
    process = fed_avg(torch.jit.script(module), DATA)
    assert_close(by_hand.trained(process, module, DATA), by_hand.plain_round(module, DATA))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"module": network}, "module: expected an instance of Module"),
        ({"module": nn.LazyLinear(2)}, "module, weight: .*Call the module on a batch first"),
        ({"module": network(nn.Linear(5, 5, device="meta"))}, "weights on one device"),
        ({"loss": nn.CrossEntropyLoss}, "loss: .*the class CrossEntropyLoss"),
        ({"metrics": [abs]}, "metrics: expected a mapping"),
        ({"metrics": {"loss": abs}}, "the name 'loss' is taken"),
        ({"input_spec": (np.str_, np.int64)}, "input_spec, field .*no strings"),
        ({"input_spec": (np.float32, np.float32, np.int64)}, r"the inputs suit \(input\)"),
    ],
)
def test_bad_arguments_are_named(change, message):
    usual = {"module": network(), "loss": ENTROPY, "input_spec": by_hand.spec_of(DATA)}
    with pytest.raises((TypeError, ValueError), match=message):
        tff.learning.models.from_torch(**usual | change)


@pytest.mark.parametrize("run", [looping.run, functools.partial(lockstep.run, most_numbers=32)])
def test_all_of_a_chunks_work_stays_on_the_modules_device(run):
    """PyTorch refuses to mix its `meta` device with the host, as it does a GPU."""
    module, kind = network(nn.BatchNorm1d(5)).to("meta"), tff.SequenceType(by_hand.spec_of(DATA))
    metrics = Metrics({"right": lambda outputs, labels: outputs.argmax(-1) == labels})
    blueprint = Blueprint(module, ENTROPY, metrics, kind.element)
    blueprint.moving = range(6, 9)
    weights, data = [x[None] for x in blueprint.layouts], ListedSequences(kind, DATA)
    outcome = run(blueprint, jobs.Job(weights, 6, data, True, optimizers.Descent(0.1), 0.5))
    made = [*outcome.changes, *outcome.totals, *outcome.statistics.values()]
    assert len(made) == 12 and all(x.is_meta and len(x) == len(DATA) for x in made)


def test_a_frozen_weight_goes_to_a_device_once():
    module = network(nn.Linear(5, 900).requires_grad_(False), nn.Linear(900, 5))
    process, library = fed_avg(module, DATA), namespace.on_device(torch.device("meta"))
    first, later = process.initialize(), process.next(process.initialize(), DATA).state
    one, other = (state.global_model_weights.non_trainable["1.weight"] for state in (first, later))
    assert library.from_host(one) is library.from_host(other)


def test_a_hugging_face_model_with_lora_and_its_own_loss():
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    torch.manual_seed(0)
    sizes = {"vocab_size": 7, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes, **dropouts)
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    module = peft.get_peft_model(transformers.BertForSequenceClassification(config), lora)

    def columns(x):
        tokens = np.clip(x * 2 + 3, 0, 6).astype(np.int64)
        return {
            "input_ids": tokens,
            "attention_mask": (tokens + np.arange(3) != 5).astype(np.int64),
        }

    data = [[{**columns(x), "label": y} for x, y in client] for client in DATA]
    process = fed_avg(module, data, loss=lambda outputs, labels: outputs.loss)
    pairs = by_hand.with_inputs(DATA, columns)
    wanted = by_hand.plain_round(module, pairs, call=lambda local, x: local(**x).logits)
    assert_close(by_hand.trained(process, module, data), wanted)


def test_padded_labels_are_tried_without_tensorflow_too():
    rows = [np.array(row) for row in ([1, 2, 3], [2])]
    source = tff.simulation.datasets.ClientData.from_arrays((rows, rows), [0, 0]).as_data_source(2)
    module, tokens = nn.Embedding(4, 4), torch.tensor(np.concatenate(rows))

    def loss_ignoring(index):
        def loss(logits, labels):
            return ENTROPY(logits.mT, labels, ignore_index=index)

        model = tff.learning.models.from_torch(module, loss, source.federated_type.member.element)
        return evaluated(model, source.cohort([0]))["loss"]

    assert loss_ignoring(0) == pytest.approx(ENTROPY(module(tokens), tokens).item(), rel=1e-5)
    with pytest.raises(ValueError, match="labels: expected rows of one length"):
        loss_ignoring(-100)


BESIDE_TENSORFLOW = """
import {}, {}
import numpy as np, fedcore as tff
data = [tensorflow.data.Dataset.from_tensors((np.ones((2, 1), np.float32),) * 2)] * 3
layer = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(layer.weight)
model = tff.learning.models.from_torch(layer, torch.nn.MSELoss(), data[0].element_spec)
process = tff.learning.algorithms.build_weighted_fed_avg(model, lambda p: torch.optim.SGD(p, 0.25))
weights = process.next(process.initialize(), data).state.global_model_weights
assert tff.tensorflow.computation(tensorflow.square)(weights.trainable["weight"]) == 0.25
"""


@pytest.mark.slow
@pytest.mark.parametrize("order", [("torch", "tensorflow"), ("tensorflow", "torch")])
def test_it_shares_a_process_with_tensorflow(order):
    pytest.importorskip("tensorflow")
    subprocess.run(
        [sys.executable, "-c", BESIDE_TENSORFLOW.format(*order)], check=True, timeout=300
    )
