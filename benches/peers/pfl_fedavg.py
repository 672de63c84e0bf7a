"""A training task on pfl (PyTorch backend, one process): pfl_fedavg.py TASK.

It is `fedavg`, `cnn`, `unequal`, or one of `torch_workloads`.
"""

import json
import sys
import time
from importlib.metadata import version

import numpy as np
import tasks
import torch
import torch_workloads
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import MinimizeReuseUserSampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel

TASK = sys.argv[1]
if TASK in torch_workloads.WORKLOADS:
    module, X, Y = torch_workloads.WORKLOADS[TASK]()
    BATCH, RATE, ROUNDS = X.shape[2], torch_workloads.RATE, 4
    X, Y = list(X.flatten(1, 2)), list(Y.flatten(1, 2))
else:
    pairs = ((torch.from_numpy(x), torch.from_numpy(y).long()) for x, y in tasks.make_clients(TASK))
    X, Y = zip(*pairs, strict=True)
    module, BATCH, RATE, ROUNDS = None, tasks.BATCH, tasks.LEARNING_RATE, 11
CLIENTS = len(X)


class Net(torch.nn.Sequential):
    def loss(self, x, y):
        return torch_workloads.loss(self(x), y)

    @torch.no_grad()
    def metrics(self, x, y):
        return {"loss": Weighted(self.loss(x, y).item() * len(y), len(y))}


class Clock(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        ends.append(time.perf_counter())
        return False, Metrics()


nn = torch.nn
net = Net(module) if module else Net(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
if TASK == "cnn":
    net = Net(
        nn.Unflatten(1, (1, 28, 28)),
        nn.Conv2d(1, 8, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(400, 10),
    )
first = [p.detach().clone() for p in net.parameters()]
users = FederatedDataset.from_slices(
    {i: (X[i], Y[i]) for i in range(CLIENTS)}, MinimizeReuseUserSampler(range(CLIENTS))
)
ends = []
FederatedAveraging().run(
    # pfl evaluates when round % frequency == 0, so the first round always evaluates.
    NNAlgorithmParams(
        central_num_iterations=ROUNDS,
        evaluation_frequency=ROUNDS + 1,
        train_cohort_size=CLIENTS,
        val_cohort_size=None,
    ),
    SimulatedBackend(users, None, postprocessors=[WeightByDatapoints()]),
    PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), lr=1.0)),
    NNTrainHyperParams(local_num_epochs=1, local_learning_rate=RATE, local_batch_size=BATCH),
    NNEvalHyperParams(local_batch_size=None),
    callbacks=[Clock()],
    send_metrics_to_platform=False,
)

after = net.loss(torch.cat(X), torch.cat(Y)).item()
net.load_state_dict(dict(zip(net.state_dict(), first, strict=True)))
before = net.loss(torch.cat(X), torch.cat(Y)).item()
assert after < before
print(
    json.dumps(
        {
            "peer": "pfl",
            "version": version("pfl"),
            "round_s": float(np.median(np.diff(ends))),
            "loss_before": before,
            "loss_after": after,
        }
    )
)
