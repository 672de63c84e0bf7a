"""Small private runs. With the release c9fb3b1, this as a script made the folders in `fixtures`."""

import pathlib

import keras
import numpy as np

import fedcore as tff

Private = tff.aggregators.DifferentiallyPrivateFactory
FIXTURES = pathlib.Path(__file__).with_name("fixtures")
ROWS = np.ones((40, 1), np.float32)
DATA = tff.simulation.datasets.ClientData.from_arrays((ROWS, ROWS), np.arange(40))
SOURCE = DATA.as_data_source(1, replace=False, seed=0)
STORED = {
    "fixed": lambda multiplier: Private.gaussian_fixed(multiplier, 20, 1.0, seed=1),
    "zeroed": lambda multiplier: tff.learning.dp_aggregator(multiplier, 40, seed=1),
    "distributed": lambda multiplier: tff.learning.ddp_secure_aggregator(multiplier, 40, seed=1),
}


def model_fn():
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    element = SOURCE.federated_type.member.element
    return tff.learning.models.from_keras_model(network, keras.losses.MeanSquaredError(), element)


def fed_avg(aggregator, rate=0.1):
    sgd = tff.learning.optimizers.build_sgdm(rate)
    return tff.learning.algorithms.build_unweighted_fed_avg(
        model_fn, sgd, model_aggregator=aggregator
    )


def epsilons(process, cohorts, rounds, folder=None, **options):
    kept = tff.program.MemoryReleaseManager()
    tff.simulation.run_training_process(
        *(process, cohorts, rounds),
        program_state_manager=folder and tff.program.FileProgramStateManager(folder),
        metrics_managers=[kept],
        **options,
    )
    return [metrics.get("epsilon") for metrics in kept.values().values()]


if __name__ == "__main__":
    tff.backends.test.set_sync_test_cpp_execution_context()
    for name, factory in STORED.items():
        epsilons(fed_avg(factory(2.0)), SOURCE.poisson_selection_fn(0.5), 2, FIXTURES / name)
        (FIXTURES / name / "program_state_1.npz").unlink()
