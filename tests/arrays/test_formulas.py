"""A formula gives each client what NumPy's own functions give, behind a map in any language."""

import numpy as np
import pytest
import torch

import fedcore as tff
from fedcore.arrays import xp
from fedcore.runtime import formulas
from fedcore.runtime.eager import EagerLanguage
from fedcore.runtime.formulas import formula
from fedcore.torch.namespace import on_device

MATRIX = tff.TensorType(np.float32, [2, 3])
TORCH = EagerLanguage("PyTorch", on_device(torch.device("cpu")))
MAPS = {
    "none": None,
    "TensorFlow": lambda: tff.tensorflow.computation(lambda x: x + 0, MATRIX),
    "JAX": lambda: tff.jax.computation(lambda x: x + 0, MATRIX),
    "PyTorch": lambda: formulas.in_language(TORCH, lambda x: x + 0, MATRIX),
}


def written_once(x, row):
    total = xp.sum(x)
    return {
        "arithmetic": (2 * x - row) / (1 + xp.square(x)) ** 0.5,
        "reduced": xp.max(x, axis=-1, keepdims=True) + xp.mean(x, axis=0) + xp.min(total),
        "chosen": xp.where((x > row) & ~xp.isnan(x), x, 0),
        "branch": xp.cond(total > 0, lambda: x * total, lambda: xp.full((2, 3), 7, np.float32)),
        "joined": xp.concat([xp.reshape(x, (-1,)), row, xp.stack([total, total])]),
        "taken": xp.take(xp.permute_dims(x, (1, 0)), xp.astype(row > total, np.int32)),
        "sliced": xp.cumulative_sum(x[1, ::2]) + xp.unstack(x, axis=1)[1],
        "bits": xp.bitwise_right_shift(xp.bitcast(x, np.int32), 23) % 5,
        "count": xp.sum(xp.astype(x > 0, np.int32)),
        "constant": 1.5,
    }


def by_numpy(x, row):
    total = x.sum()
    return {
        "arithmetic": (2 * x - row) / np.sqrt(1 + x * x),
        "reduced": x.max(1, keepdims=True) + x.mean(0) + total,
        "chosen": np.where(x > row, x, np.float32(0)),
        "branch": x * total if total > 0 else np.full((2, 3), 7, np.float32),
        "joined": np.r_[x.ravel(), row, total, total],
        "taken": x.T[(row > total).astype(int)],
        "sliced": x[1, ::2].cumsum() + x[:, 1],
        "bits": (x.view(np.int32) >> 23) % 5,
        "count": np.int32((x > 0).sum()),
        "constant": np.float32(1.5),
    }


@pytest.mark.parametrize("language", MAPS)
def test_each_client_gets_its_own_result(language):
    @tff.federated_computation(
        tff.FederatedType(MATRIX, tff.CLIENTS),
        tff.FederatedType(tff.TensorType(np.float32, [3]), tff.SERVER),
    )
    def program(values, row):
        made = tff.federated_map(MAPS[language](), values) if MAPS[language] else values
        return tff.federated_map(formula(written_once), (made, tff.federated_broadcast(row)))

    rng = np.random.default_rng(0)
    values, row = rng.standard_normal((9, 2, 3), np.float32), np.float32([-1, 0, 1])
    for x, found in zip(values, program(values, row), strict=True):
        for name, want in by_numpy(x, row).items():
            assert found[name].dtype == want.dtype, name
            np.testing.assert_allclose(found[name], want, rtol=1e-5, atol=1e-6, err_msg=name)
    assert tff.explain(program).count("a pass over the clients") == 1


def test_a_size_that_follows_an_unknown_one_is_unknown():
    twice = formula(
        lambda x: (xp.concat([x, x]), xp.sum(x, axis=0)), tff.TensorType(np.int32, [None, 2])
    )
    assert str(twice.type_signature.result) == "<int32[?,2],int32[2]>"
    at_clients = tff.federated_computation(
        lambda x: tff.federated_map(twice, x),
        tff.FederatedType(twice.type_signature.parameter, tff.CLIENTS),
    )
    found = at_clients([[[1, 2]], [[1, 2], [3, 4]]])
    assert [(len(rows), total.tolist()) for rows, total in found] == [(2, [1, 2]), (4, [4, 6])]


def test_dtypes_never_mix():
    with pytest.raises(TypeError, match="one dtype, found float32 and float64"):
        formula(lambda x, y: x + y, np.float32, np.float64)


@pytest.mark.parametrize("caller", ["formula", "tensorflow", "jax"])
def test_any_local_computation_can_call_one(caller):
    double = formula(lambda x: {"twice": 2 * x}, np.float32)
    decorator = formula if caller == "formula" else getattr(tff, caller).computation
    assert decorator(lambda x: double(x)["twice"] + 1, np.float32)(3.0) == 7


def test_at_the_server_one_can_call_tensorflow():
    negate = tff.tensorflow.computation(lambda x: -x, np.float32)
    assert formula(lambda x: negate(x + 1), np.float32)(3.0) == -4
