"""Frozen weights are held once: by rounds, and by a run's checkpoints."""

import asyncio
import shutil
from pathlib import Path

import keras
import ml_dtypes
import numpy as np
import pytest

import fedcore as tff
from fedcore.runtime.formulas import formula
from fedcore.runtime.values import frozen
from fedcore.tracing.own_intrinsics import federated_frozen

TABLE = np.random.default_rng(0).standard_normal((200, 100), np.float32)


def saved(folder, states, **options):
    manager = tff.program.FileProgramStateManager(folder, **options)
    for version, state in enumerate(states):
        asyncio.run(manager.save(state, version))
    return manager


def test_a_call_hands_them_on_and_nothing_can_change_them():
    kind = tff.FederatedType(
        {"step": np.int32, "table": tff.TensorType(np.float32, [200, 100])}, tff.SERVER
    )
    count = formula(lambda state: {**state, "step": state["step"] + 1})

    @tff.federated_computation(kind)
    def one_round(state):
        after = tff.federated_map(count, state)
        return tff.federated_zip({"step": after["step"], "table": federated_frozen(after["table"])})

    own = TABLE.copy()
    first = one_round({"step": 0, "table": own})
    own[:] = 0
    second = one_round(first)
    assert second["step"] == 2 and second["table"] is first["table"]
    np.testing.assert_array_equal(second["table"], TABLE)
    with pytest.raises(ValueError, match="WRITEABLE"):
        second["table"].flags.writeable = True
    assert not frozen.is_frozen(second["table"][::-1])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_run_writes_them_once(tmp_path, dtype):
    table = frozen.freeze(TABLE.astype(dtype))
    states = [{"step": step, "table": table} for step in range(4)]
    manager = saved(tmp_path, states)
    assert sum(x.stat().st_size for x in tmp_path.rglob("*") if x.is_file()) < 1.1 * table.nbytes
    state, version = asyncio.run(manager.load_latest({"step": 0, "table": np.zeros_like(table)}))
    assert (state["step"], version, state["table"].dtype) == (3, 3, dtype)
    assert state["table"].tobytes() == table.tobytes()


def test_those_that_no_checkpoint_needs_are_removed(tmp_path):
    states = [frozen.freeze(TABLE + step) for step in range(4)]
    manager = saved(tmp_path, states, keep_total=2)
    assert len(list((tmp_path / "program_state_frozen").iterdir())) == 2
    for version in (0, 3):
        np.testing.assert_array_equal(asyncio.run(manager.load(version, TABLE)), states[version])
    asyncio.run(manager.remove_all())
    assert not list(tmp_path.iterdir())


def test_missing_or_changed_ones_are_named_and_a_later_run_mends_them(tmp_path):
    manager = saved(tmp_path, [frozen.freeze(TABLE)])
    (file,) = (tmp_path / "program_state_frozen").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(ValueError, match=r"frozen weights, .* have changed"):
        asyncio.run(manager.load(0, TABLE))
    asyncio.run(manager.save(frozen.freeze(TABLE), 1))
    np.testing.assert_array_equal(asyncio.run(manager.load(0, TABLE)), TABLE)
    shutil.rmtree(file.parent)
    with pytest.raises(ValueError, match=r"frozen weights, .* are missing"):
        asyncio.run(manager.load(1, TABLE))


def test_version_2_as_it_was_first_written():
    manager = tff.program.FileProgramStateManager(Path(__file__).parent / "fixtures/version_2")
    state = asyncio.run(manager.load(1, {"step": 0, "table": np.zeros(1024, np.float32)}))
    assert (state["step"], state["table"].tolist()) == (7, list(range(1024)))


@pytest.mark.parametrize("algorithm", ["FedAvg", "SCAFFOLD"])
def test_a_keras_run_with_a_frozen_layer_and_moving_statistics(tmp_path, algorithm):
    x = TABLE[:8]
    data = tff.simulation.datasets.ClientData.from_arrays((x, x[:, :1]), np.arange(8) % 2)
    source = data.as_data_source(4, replace=False, seed=0)

    def model_fn():
        keras.utils.set_random_seed(0)
        layers = keras.layers.Dense(2000, trainable=False), keras.layers.Dense(2, trainable=False)
        after = keras.layers.BatchNormalization(), keras.layers.Dense(1)
        network = keras.Sequential([keras.Input((100,)), *layers, *after])
        spec = source.federated_type.member.element
        return tff.learning.models.from_keras_model(network, "mse", spec)

    algorithms, sgd = tff.learning.algorithms, tff.learning.optimizers.build_sgdm(0.1)
    process = (
        algorithms.build_weighted_fed_avg(model_fn, sgd)
        if algorithm == "FedAvg"
        else algorithms.build_scaffold(model_fn, 0.1, 2)
    )

    def run(folder, rounds):
        manager = tff.program.FileProgramStateManager(tmp_path / folder)
        return tff.simulation.run_training_process(
            process, source.selection_fn(2), rounds, program_state_manager=manager
        )

    state = run("stopped", 2)
    kernel = process.get_model_weights(state).non_trainable[0]
    after = process.set_model_weights(state, process.get_model_weights(state))
    assert process.next(after, source.cohort([0])).state[0].non_trainable[0] is kernel
    resumed, whole = (tff.structure.flatten(run(name, 4)[0]) for name in ("stopped", "whole"))
    assert all(map(np.array_equal, resumed, whole))
    files = [path for path in (tmp_path / "stopped").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 1.2 * kernel.nbytes
