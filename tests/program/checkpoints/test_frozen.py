"""Frozen weights are held once: by rounds, and by a run's checkpoints."""

import asyncio
import shutil
from pathlib import Path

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
