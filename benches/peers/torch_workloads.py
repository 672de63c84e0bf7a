"""Four PyTorch models with their clients' data, and FedAvg on them by hand.

The forms by hand have their batches ready and keep no metric, which flatters them.
"""

import concurrent.futures
import copy
import os

import torch
from torch import nn
from torch.func import functional_call, grad, vmap

RATE, CORES = 0.05, len(os.sched_getaffinity(0))
torch.manual_seed(0)


class Residual(nn.Module):
    def __init__(self, before, width, stride, dropout):
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(before, width, 3, stride, 1),
            nn.GroupNorm(2, width),
            *activation(dropout),
            nn.Conv2d(width, width, 3, 1, 1),
            nn.GroupNorm(2, width),
        )
        self.skip = nn.Conv2d(before, width, 1, stride)

    def forward(self, h):
        return torch.relu(self.main(h) + self.skip(h))


class Transformer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.table, self.head = nn.Embedding(1000, 96), nn.Linear(96, 1000)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(96, 4, 384, dropout, "gelu", batch_first=True)
            for _ in range(2)
        )

    def forward(self, tokens):
        h, mask = self.table(tokens), nn.Transformer.generate_square_subsequent_mask(32)
        for block in self.blocks:
            h = block(h, mask, is_causal=True)
        return self.head(h)


def activation(dropout):
    return [nn.ReLU(), nn.Dropout(dropout)] if dropout else [nn.ReLU()]


def crowd(dropout=0.0, clients=5000):
    net = nn.Sequential(nn.Linear(20, 16), *activation(dropout), nn.Linear(16, 2))
    return net, torch.randn(clients, 2, 8, 20), torch.randint(2, (clients, 2, 8))


def perceptron(dropout=0.0):
    net = nn.Sequential(nn.Linear(784, 64), *activation(dropout), nn.Linear(64, 10))
    return net, torch.randn(100, 3, 20, 784), torch.randint(10, (100, 3, 20))


def resnet(dropout=0.0):
    blocks = (Residual(*sizes, dropout) for sizes in ((16, 16, 1), (16, 32, 2), (32, 64, 2)))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    net = nn.Sequential(nn.Conv2d(1, 16, 3, 1, 1), *blocks, *head)
    return net, torch.randn(10, 3, 20, 1, 28, 28), torch.randint(10, (10, 3, 20))


def transformer(dropout=0.0):
    return Transformer(dropout), *torch.randint(1000, (2, 10, 4, 8, 32))


# Each gives the model, and its inputs and labels as [clients, steps, batch, ...].
WORKLOADS = {make.__name__: make for make in (crowd, perceptron, resnet, transformer)}


def loss(outputs, labels):
    return nn.functional.cross_entropy(outputs.flatten(0, -2), labels.flatten())


def sgd(parameters):
    return torch.optim.SGD(parameters, RATE)


def looped(net, x, y):
    net = copy.deepcopy(net)
    local = list(net.parameters())
    server, optimizer = [p.detach().clone() for p in local], sgd(local)

    def one_round():
        totals = [torch.zeros_like(p) for p in server]
        for inputs, labels in zip(x, y, strict=True):
            with torch.no_grad():
                torch._foreach_copy_(local, server)
            for batch, label in zip(inputs, labels, strict=True):
                optimizer.zero_grad()
                loss(net(batch), label).backward()
                optimizer.step()
            with torch.no_grad():
                torch._foreach_add_(totals, local)

    return one_round


def threaded(net, x, y):
    shares = [looped(net, *share) for share in zip(x.chunk(CORES), y.chunk(CORES), strict=True)]
    pool = concurrent.futures.ThreadPoolExecutor(CORES, "", torch.set_num_threads, (1,))
    return lambda: list(pool.map(lambda share: share(), shares))


def vectorised(net, x, y):
    def batch_loss(weights, batch, label):
        return loss(functional_call(net, weights, (batch,)), label)

    def client(inputs, labels):
        weights = {name: p.detach() for name, p in net.named_parameters()}
        for batch, label in zip(inputs, labels, strict=True):
            slopes = grad(batch_loss)(weights, batch, label)
            weights = {name: torch.add(w, slopes[name], alpha=-RATE) for name, w in weights.items()}
        return weights

    chunks = list(zip(x.split(1000), y.split(1000), strict=True))
    together = vmap(client, randomness="different")
    return lambda: [[w.sum(0) for w in together(*chunk).values()] for chunk in chunks]
