"""`torch.computation`."""

import collections
import concurrent.futures
import functools

import ml_dtypes
import numpy as np
import pytest
import torch

import fedcore as tff

VECTOR = tff.TensorType(np.float32, [2])
ROWS = tff.TensorType(np.float32, [None, 2])


def at_clients(kind):
    return tff.FederatedType(kind, tff.CLIENTS)


def mapped(function, kind):
    return tff.federated_computation(lambda x: tff.federated_map(function, x), at_clients(kind))


def on_a_broadcast(function, kind):
    @tff.federated_computation(tff.FederatedType(kind, tff.SERVER), at_clients(np.int32))
    def run(value, _):
        return tff.federated_map(function, tff.federated_broadcast(value))

    return run


def test_it_takes_and_gives_structures():
    @tff.torch.computation(collections.OrderedDict(a=VECTOR, b=np.int64), np.float32)
    def combine(pair, scale):
        return {"sum": pair["a"].sum() * scale, "more": (pair["b"] + 1, 2.5)}

    assert str(combine.type_signature.result) == "<sum=float32,more=<int64,float32>>"
    assert combine({"a": [1.0, 2.0], "b": 4}, 2.0) == {"sum": 6.0, "more": (5, 2.5)}


def test_python_control_flow_sees_each_clients_value():
    @tff.torch.computation
    def halvings(x):
        count = 0
        while x.item() > 1:
            x, count = x / 2, count + 1
        return count

    assert mapped(halvings, np.float32)([1.0, 8.0, 5.0]) == [0, 3, 3]


def test_each_client_draws_its_own_numbers_from_the_users_seed():
    torch.manual_seed(3)
    noisy = on_a_broadcast(tff.torch.computation(lambda x: x + torch.randn(())), np.float32)
    found = noisy(0.0, [0] * 50)
    torch.manual_seed(3)
    assert found == [torch.randn(()).item() for _ in range(50)]


def test_a_write_in_place_reaches_neither_the_caller_nor_another_client():
    value = np.ones(2, np.float32)
    doubled = on_a_broadcast(tff.torch.computation(lambda x: x.mul_(2)), VECTOR)
    np.testing.assert_array_equal(doubled(value, [0] * 3), [[2, 2]] * 3)
    np.testing.assert_array_equal(value, [1, 1])


def test_clients_can_train_one_module_that_the_function_closes_over():
    layer = torch.nn.Linear(2, 1, bias=False)

    @tff.torch.computation(tff.SequenceType(ROWS))
    def train(batches):
        torch.nn.init.zeros_(layer.weight)
        optimizer = torch.optim.SGD(layer.parameters(), 1.0)
        for _ in range(2):
            for batch in batches:
                optimizer.zero_grad()
                layer(batch).sum().backward()
                optimizer.step()
        return layer.weight

    data = [[np.full((n % 3 + 1, 2), n, np.float32)] * (n % 4) for n in range(40)]
    want = [[[-2.0 * n * (n % 3 + 1) * (n % 4)] * 2] for n in range(40)]
    np.testing.assert_array_equal(mapped(train, tff.SequenceType(ROWS))(data), want)


def test_a_size_that_follows_the_data_is_unknown():
    large = tff.torch.computation(lambda x: x[x > 0.5], tff.TensorType(np.float32, [3]))
    assert str(large.type_signature.result) == "float32[?]"
    found = mapped(large, tff.TensorType(np.float32, [3]))([[1.0, 0.0, 2.0], [0.0, 0.0, 0.0]])
    assert [x.tolist() for x in found] == [[1.0, 2.0], []]


def test_a_result_of_another_type_than_at_first_is_refused():
    odd = tff.torch.computation(lambda x: x.long() if x > 5 else x, np.float32)
    with pytest.raises(TypeError, match="result: expected float32, found int64"):
        odd(6.0)


def test_bfloat16_goes_in_and_out():
    found = tff.torch.computation(lambda x: x * 2)(np.array([1.5], ml_dtypes.bfloat16))
    assert found.dtype == ml_dtypes.bfloat16 and found[0] == 3


def test_gradients_pass_through_a_call_of_another():
    cube = tff.torch.computation(lambda x: x**3, np.float32)
    assert tff.torch.computation(torch.func.grad(lambda x: cube(x)), np.float32)(2.0) == 12


def test_what_pytorch_cannot_hold_or_call_is_refused():
    with pytest.raises(TypeError, match="PyTorch has no strings"):
        tff.torch.computation(lambda x: x, np.str_)
    federated = tff.federated_computation(lambda x: x, np.float32)
    with pytest.raises(ValueError, match=r"cannot be called inside a torch\.computation"):
        tff.torch.computation(lambda x: federated(x), np.float32)


def test_the_users_threads_keep_their_settings():
    def of_a_new_thread():
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    before = torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        assert mapped(tff.torch.computation(lambda x: x + 1), np.float32)([1.0, 2.0]) == [2, 3]
        assert (torch.get_num_threads(), of_a_new_thread()) == (5, 5)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("how", ["load_state_dict", "copy", "rebind"])
def test_defining_one_leaves_the_module_that_it_trains_as_it_was(how):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}

    @tff.torch.computation(tff.TensorType(np.float32, [3]), tff.TensorType(np.float32, [None, 2]))
    def train(bias, x):
        if how == "load_state_dict":
            module.load_state_dict({"0.bias": bias}, strict=False)
        elif how == "copy":
            module[0].bias.data.copy_(bias)
        else:
            module[0].bias.data = bias
        module(x).exp().sum().backward()
        torch.optim.SGD(module.parameters(), 0.1, foreach=True).step()
        return torch.func.vmap(torch.func.grad(lambda row: module[0](row).sum()))(x)

    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in module.parameters())
    assert train(np.ones(3, np.float32), np.eye(2, dtype=np.float32)).shape == (2, 2)


def test_a_module_that_the_function_builds_once_keeps_its_first_values():
    @functools.cache
    def module():
        return torch.nn.LayerNorm(2)

    scales = tff.torch.computation(lambda x: x * module().weight, VECTOR)
    assert scales([2.0, 3.0]).tolist() == [2, 3]
