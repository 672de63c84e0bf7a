"""Computations in JAX, against NumPy and against plain JAX called client by client."""

import collections
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedcore as tff
from fedcore.jax import chunks, windows
from fedcore.jax.local import wide_numbers
from shorthand import needs_jax

pytestmark = needs_jax
local = tff.jax.computation
VECTOR = tff.TensorType(np.float32, [3])


def clients(member):
    return tff.FederatedType(member, tff.CLIENTS)


@pytest.fixture(params=["fused", "plain", "small chunks", "as on a device"])
def _each_path(request, monkeypatch):
    if request.param == "small chunks":
        monkeypatch.setattr(chunks, "_MOST_CLIENTS", 2)
    if request.param == "as on a device":
        monkeypatch.setattr(windows, "is_on_host", lambda: False)
    evaluator = "plain" if request.param == "plain" else "fused"
    context = tff.backends.test.create_sync_test_cpp_execution_context(evaluator=evaluator)
    with tff.framework.get_context_stack().install(context):
        yield


each_path = pytest.mark.usefixtures("_each_path")


def test_a_call_keeps_containers_and_gives_numpy():
    Pair = dataclasses.make_dataclass("Pair", ["a", "b"])
    swap = local(lambda x, y: collections.OrderedDict(p=Pair(y * 2, x), n=3, c=np.int64(2**40)))
    result = swap(np.float32([1, 2]), 5)
    assert result["p"].a == 10 and type(result["p"].b) is np.ndarray and result["c"] == 2**40
    signature = swap.fn_for_argument_type(tff.to_type((VECTOR, np.int32))).type_signature
    assert str(signature.result) == "<p=<a=int32,b=float32[3]>,n=int32,c=int64>"


def test_the_function_is_traced_once():
    calls = []
    double = local(lambda x: calls.append(0) or x * 2, np.float32)
    total = tff.federated_computation(
        lambda x: tff.federated_sum(tff.federated_map(double, x)), clients(np.float32)
    )
    assert [double(1.0), total([1.0] * 5), total([1.0] * 70), len(calls)] == [2, 10, 140, 1]


def branching(shared, x):
    """Clients take different numbers of steps, and different branches."""
    grown = jax.lax.while_loop(lambda v: v.sum() < 9, lambda v: v * 2 + shared, jnp.abs(x))
    return jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, grown), (x[1] > 0).astype(np.int32) + 1


@pytest.mark.slow
@each_path
def test_maps_and_aggregations():
    @tff.federated_computation(tff.FederatedType(np.float32, tff.SERVER), clients(VECTOR))
    def program(shared, x):
        y, n = tff.federated_map(local(branching), (tff.federated_broadcast(shared), x))
        return [
            tff.federated_sum(y),
            tff.federated_min(y),
            tff.federated_max(n),
            tff.federated_mean(y, n),
            tff.federated_secure_sum(n, 2),
            tff.backends.mapreduce.federated_secure_modular_sum(n, 7),
            tff.federated_sum(x),
            y,
        ]

    alone = jax.jit(branching)
    for count, given_as in itertools.product([1, 2, 5, 37], [list, np.asarray, jnp.asarray]):
        x = np.random.default_rng(count).standard_normal((count, 3), np.float32)
        y, n = map(np.array, zip(*(alone(np.float32(0.5), row) for row in x), strict=True))
        mean = np.average(y, 0, n)
        expected = [y.sum(0), y.min(0), n.max(), mean, n.sum(), n.sum() % 7, x.sum(0), y]
        for found, wanted in zip(program(0.5, given_as(x)), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5, err_msg=f"{count}, {given_as}")


@each_path
def test_totals_alone_go_from_chunk_to_chunk():
    square = local(lambda x: x * x, np.int32)
    total = tff.federated_computation(
        lambda x: tff.federated_sum(tff.federated_map(square, x)), clients(np.int32)
    )
    for count in (0, 1, 3, 4, 17, 100):
        assert total(np.arange(count, dtype=np.int32)) == sum(n * n for n in range(count))


@each_path
def test_64_bit_values_are_kept_and_the_setting_is_not_touched():
    plus = local(lambda x: {"i": x["i"] + 1, "f": x["f"] + 1e-12})
    narrow = local(lambda x: jnp.zeros(2) + x, np.float32)

    @tff.federated_computation(clients({"i": np.int64, "f": np.float64}))
    def program(x):
        return tff.federated_sum(tff.federated_map(plus, x))

    result = program([{"i": 2**60, "f": 1.0}] * 3)
    assert result["i"] == 3 * 2**60 + 3 and result["f"] == pytest.approx(3 + 3e-12, abs=1e-14)
    assert narrow(1.0).dtype == jnp.zeros(1).dtype == np.float32
    with wide_numbers():
        assert local(lambda x: jnp.zeros(2) + x, np.float32)(1.0).dtype == np.float64


@each_path
def test_secure_sums_keep_their_checks():
    same = local(lambda x: x + 0)

    def program(dtype, bound):
        return tff.federated_computation(
            lambda x: tff.federated_secure_sum(tff.federated_map(same, x), np.int64(bound)),
            clients(dtype),
        )

    for bad in (-1, 10):
        with pytest.raises(ValueError, match=f"client 6, .*found {bad}"):
            program(np.int32, 9)([1] * 6 + [bad, 1, bad])
    with pytest.raises(ValueError, match=r"client 1, .*found -5"):
        program(np.int32, 2**40)([1, -5])
    with pytest.raises(OverflowError):
        program(np.int32, 2**30)([2**30] * 2)
    assert program(np.int64, 2**60)([2**60] * 3) == 3 * 2**60


@each_path
def test_a_custom_aggregation_takes_the_clients_in_order():
    step = local(lambda state, x: (state * 3 + x) % 1009, np.int32, np.int32)
    fold = tff.federated_computation(
        lambda x: tff.federated_aggregate(x, 1, step, step, local(lambda state: -state)),
        clients(np.int32),
    )
    state = 1
    for value in range(23):
        state = (state * 3 + value) % 1009
    assert fold(list(range(23))) == -state


@each_path
def test_both_languages_in_one_computation():
    tf = pytest.importorskip("tensorflow")
    count = tff.tensorflow.computation(lambda data: data.reduce(0.0, tf.add))
    root, negate = local(jnp.sqrt, np.float32), tff.tensorflow.computation(lambda x: -x)

    @tff.federated_computation(clients(tff.SequenceType(np.float32)), clients(np.float32))
    def program(data, x):
        sums, roots = tff.federated_map(count, data), tff.federated_map(root, x)
        back = tff.federated_map(negate, tff.federated_map(root, sums))
        mean = tff.federated_map(root, tff.federated_mean(sums, roots))
        return back, tff.federated_sum((sums, roots)), tff.federated_map(negate, mean)

    back, totals, mean = program([[1.0, 3.0], [9.0]], [16.0, 1.0])
    assert (back, list(totals)) == ([-2, -3], [13, 5]) and mean == pytest.approx(-(5**0.5))


@each_path
def test_a_map_without_values_at_the_clients():
    one = local(lambda: jnp.ones(2))

    @tff.federated_computation(clients(np.int32))
    def program(_):
        return tff.federated_sum(tff.federated_eval(one, tff.CLIENTS))

    assert program([0] * 5).tolist() == [5, 5]


def test_an_effect_happens_once_for_each_client():
    seen = []
    noted = local(lambda x: jax.debug.callback(lambda v: seen.append(int(v)), x) or x, np.int32)
    total = tff.federated_computation(
        lambda x: tff.federated_sum(tff.federated_map(noted, x)), clients(np.int32)
    )
    assert total(list(range(7))) == 21
    jax.effects_barrier()
    assert sorted(seen) == list(range(7))


def test_computations_call_each_other_and_hold_optax_state():
    optimizer = optax.adam(0.1)
    loss = local(lambda w: jnp.sum((w - 3) ** 2), VECTOR)

    def step(w, state):
        updates, state = optimizer.update(jax.grad(loss)(w), state)
        return optax.apply_updates(w, updates), state

    w = np.float32([0, 3, 6])
    found, state = local(step)(w, optimizer.init(w))
    np.testing.assert_allclose(found, [0.1, 3, 5.9], atol=1e-5)
    assert type(state[0]) is optax.ScaleByAdamState and state[0].count == 1


def test_cohorts_of_any_size_compile_a_few_programs():
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: compiled.extend([event] * ("backend_compile" in event))
    )
    total = tff.federated_computation(
        lambda x: tff.federated_sum(tff.federated_map(local(lambda v: v + 1), x)), clients(np.int32)
    )
    for count in range(1, 1000, 7):
        assert total(np.zeros(count, np.int32)) == count
    assert 0 < len(compiled) <= 5


def test_an_argument_may_change_after_the_call():
    same, x = local(lambda x: x, VECTOR), np.float32([1, 2, 3])
    result = same(x)
    x[:] = 0
    result[0] = 7
    assert result.tolist() == [7, 2, 3]


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (tff.TensorType(np.float32, [None]), r"known shapes.*found float32\[\?\]"),
        (np.str_, "found str"),
        (tff.SequenceType(np.int32), "padded"),
        (clients(np.int32), "federated_map"),
    ],
)
def test_types_that_jax_cannot_take(kind, words):
    with pytest.raises(TypeError, match=words):
        local(lambda x: x, kind)


def test_what_cannot_be_mixed():
    in_jax = local(lambda x: x + 1, np.int32)
    pytest.importorskip("tensorflow")
    in_tensorflow = tff.tensorflow.computation(lambda x: x + 1, np.int32)
    with pytest.raises(ValueError, match=r"TensorFlow computation .* inside a jax\.computation"):
        local(lambda x: in_tensorflow(x), np.int32)
    with pytest.raises(ValueError, match=r"JAX computation .* inside a tensorflow\.computation"):
        tff.tensorflow.computation(lambda x: in_jax(x), np.int32)
    with pytest.raises(TypeError, match=r"sequence_map: expected a function in TensorFlow.*JAX"):
        tff.federated_computation(
            lambda s: tff.sequence_map(in_jax, s), tff.SequenceType(np.int32)
        )([1])
    with pytest.raises(TypeError, match="key_data"):
        local(lambda seed: jax.random.key(seed), np.uint32)


def test_explain():
    total = tff.federated_computation(
        lambda x: tff.federated_sum(tff.federated_map(local(jnp.sin, np.float32), x)),
        clients(np.float32),
    )
    assert "map sin: vectorised, in JAX on the cpu" in tff.explain(total)


def mapped(function, member):
    work = local(function, member)
    return tff.federated_computation(lambda x: tff.federated_map(work, x), clients(member))


def test_arrays_that_it_closed_over_may_change_afterwards():
    vector, scalar, inner, branch = (np.ones(shape, np.float32) for shape in (3, (), 3, 3))
    held = jnp.ones(3)
    nested = jax.jit(lambda x: x * inner)

    def work(x):
        chosen = jax.lax.cond(x[0] > 0, jax.jit(lambda: branch), lambda: x)
        return nested(x) * vector * scalar * chosen * held, scalar

    program = mapped(work, VECTOR)
    for array in (vector, scalar, inner, branch):
        array[...] = 5
    held.delete()
    for product, kept in program(np.ones((20, 3), np.float32)):
        assert product.tolist() == [1, 1, 1] and kept == 1


def halvings(n):
    return jax.lax.while_loop(lambda s: s[0] != 1, lambda s: (s[0] // 2, s[1] + 1), (n, 0))[1]


def halvings_down_to_zero(n):
    step = lambda s: (s[0] - 1, s[1] + halvings(s[0]))  # noqa: E731
    return jax.lax.while_loop(lambda s: s[0] > 0, step, (n, 0))[1]


def drawing(impl):
    return lambda n: jax.random.bits(jax.random.fold_in(jax.random.key(0, impl=impl), n))


def calling_back(n):
    return jax.pure_callback(lambda v: np.int32(int(v) + 1), jnp.int32(0), n)


with_own_rule = jax.custom_batching.custom_vmap(lambda n: n + 1)
with_own_rule.def_vmap(lambda size, is_batched, n: (n + n.sum(), True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda n: jax.lax.cond(n > 0, halvings, lambda n: 0, n), "only some clients may enter"),
        (halvings_down_to_zero, "only some clients may enter"),
        (lambda n: halvings(n + 1), "vectorised"),
        (drawing("rbg"), "random numbers"),
        (drawing("unsafe_rbg"), "random numbers"),
        (drawing("threefry2x32"), "vectorised"),
        (calling_back, "outside JAX"),
        (lambda n: with_own_rule(n), "own rule"),
        (lambda n: jax.debug.callback(lambda: None) or n, "effects"),
    ],
)
def test_clients_go_together_only_where_each_keeps_its_result(work, words):
    program, values = mapped(work, np.int32), [8, 0, 4, 2]
    assert words in tff.explain(program)
    assert program(values * 16) == [work(jnp.int32(n)) for n in values] * 16


def test_large_totals_are_added_in_double_precision():
    spread = local(lambda x: jnp.full(2000, x), np.float32)
    total = tff.federated_computation(
        lambda x: tff.federated_sum(tff.federated_map(spread, x)), clients(np.float32)
    )
    assert set(total(np.full(20_000, 0.1, np.float32))) == {2000}


UNSORTED = {"w": np.float32(1), "b": {"z": np.float32(2), "a": np.int32(3)}}


@pytest.mark.parametrize("sorts_first", [False, True])
def test_a_state_keeps_its_order_though_jax_sorts_keys(sorts_first):
    first = local(lambda: jax.tree.map(lambda x: x, UNSORTED) if sorts_first else UNSORTED)
    step = local(lambda state: jax.tree.map(lambda x: x + 1, state))
    kind = tff.FederatedType(local(lambda: UNSORTED).type_signature.result, tff.SERVER)

    @tff.federated_computation(kind, clients(np.int32))
    def one_round(state, value):
        total = tff.federated_sum(value)
        return tff.templates.MeasuredProcessOutput(tff.federated_map(step, state), total, total)

    start = tff.federated_computation(lambda: tff.federated_eval(first, tff.SERVER))
    process = tff.templates.AggregationProcess(start, one_round)
    state = process.next(process.next(process.initialize(), [1]).state, value=[1]).state
    assert state == {"w": 3, "b": {"z": 4, "a": 5}}
    assert (list(state), list(state["b"])) == (["w", "b"], ["z", "a"])


@each_path
def test_a_custom_aggregation_whose_keys_jax_sorts():
    add = local(lambda a, b: jax.tree.map(jnp.add, a, b))
    total = tff.federated_computation(
        lambda x: tff.federated_aggregate(x, UNSORTED, add, add, local(lambda state: state)),
        clients(local(lambda: UNSORTED).type_signature.result),
    )
    assert total([UNSORTED] * 3) == {"w": 4, "b": {"z": 8, "a": 12}}
