"""A Flax model's clients on a cluster's workers. `test_ray.py` runs this file."""

import sys

import jax
import numpy as np
import optax
import pytest

import fedcore as tff

nnx = pytest.importorskip("flax.nnx")
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
    "ignore:Tip. In future versions of Ray:FutureWarning",
)


def test_workers_train_as_the_driver_does(shared_context):
    rng, rngs = np.random.default_rng(0), nnx.Rngs(0)
    rows = rng.standard_normal((90, 3), np.float32), rng.standard_normal((90, 2), np.float32)
    data = tff.simulation.datasets.ClientData.from_arrays(rows, np.arange(90) % 6)
    source = data.as_data_source(4)
    module = nnx.Sequential(
        nnx.Linear(3, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
    )
    spec = source.federated_type.member.element
    model = tff.learning.models.from_jax(module, None, optax.squared_error, spec)
    process = tff.learning.algorithms.build_weighted_fed_avg(model, optax.sgd(0.1, momentum=0.5))
    first, cohort = process.initialize(), source.cohort(range(6))
    wanted = process.next(first, cohort).state.global_model_weights
    with tff.framework.get_context_stack().install(shared_context):
        found = process.next(first, cohort).state.global_model_weights
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), found, wanted)
    assert shared_context.traffic.stored and "tensorflow" not in sys.modules
