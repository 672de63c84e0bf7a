"""A PyTorch model's clients on a cluster's workers. `test_ray.py` runs this file."""

import os

import numpy as np
import pytest

import fedcore as tff

torch = pytest.importorskip("torch")
torchmetrics = pytest.importorskip("torchmetrics")
nn = torch.nn
install = tff.framework.get_context_stack().install
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
    "ignore:Tip. In future versions of Ray:FutureWarning",
)


@pytest.mark.parametrize("width", [4, 20_000])
def test_workers_train_as_the_driver_does_and_frozen_weights_are_stored_once(shared_context, width):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((96, 3), np.float32), rng.standard_normal((96, 2), np.float32)
    source = tff.simulation.datasets.ClientData.from_arrays(rows, np.arange(96) % 6).as_data_source(
        4
    )
    torch.manual_seed(0)
    frozen = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 2)).requires_grad_(False)
    module = nn.Sequential(frozen, nn.BatchNorm1d(2), nn.Dropout(0.3), nn.Linear(2, 2))
    spec, metrics = source.federated_type.member.element, {"mae": torchmetrics.MeanAbsoluteError()}
    model = tff.learning.models.from_torch(module, nn.MSELoss(), spec, metrics)
    process = tff.learning.algorithms.build_weighted_fed_avg(
        model, lambda parameters: torch.optim.SGD(parameters, 0.1, 0.5)
    )
    first, cohort = process.initialize(), source.cohort(range(6))
    wanted = process.next(first, cohort)
    with install(shared_context):
        found, before = process.next(first, cohort), sum(shared_context.traffic)
        process.next(found.state, cohort)
    assert 0 < sum(shared_context.traffic) - before < 200_000
    for ours, theirs in zip(*map(tff.structure.flatten, (found, wanted)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_workers_run_local_computations_with_numbers_of_their_own(shared_context):
    draw = tff.torch.computation(lambda _: (os.getpid(), torch.rand(())), np.int32)
    at_clients = tff.FederatedType(np.int32, tff.CLIENTS)
    with install(shared_context):
        found = tff.federated_computation(lambda x: tff.federated_map(draw, x), at_clients)([0] * 8)
    processes, numbers = map(set, zip(*found, strict=True))
    assert os.getpid() not in processes and len(numbers) == 8
