import asyncio
import collections
import concurrent.futures
import dataclasses
import functools

import attrs
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from shorthand import assert_same, clients, server, using

OD = collections.OrderedDict
Pair = collections.namedtuple("Pair", "b a")
local = tff.tensorflow.computation
federated = tff.federated_computation


@dataclasses.dataclass(frozen=True)
class Frozen:
    b: object
    a: object


@attrs.define
class Slotted:
    b: object
    a: object


@local(np.int32, np.int32)
def subtract(a, b):
    return a - b


@pytest.mark.parametrize("wrapper", [local, federated])
@pytest.mark.parametrize("container", [dict, OD, Pair, Frozen, Slotted])
def test_results_come_in_the_users_container(wrapper, container):
    identity = wrapper(lambda x: x, container(b=np.int32, a=np.float32))
    assert str(identity.type_signature.result) == "<b=int32,a=float32>"
    for given in (container(b=1, a=2.0), {"a": 2.0, "b": 1}, (1, 2.0)):
        result = identity(given)
        assert type(result) is container
        assert result == container(b=1, a=2.0)


def test_structs_without_a_container():
    def identity(fields, value):
        return federated(lambda x: x, tff.StructType(fields))(value)

    assert identity([("a", np.int32)], [1]) == OD(a=1)
    assert identity([np.int32], [1]) == (1,)
    assert str(identity([("a", np.int32), np.int32], [1, 2])) == "<a=1,2>"


def test_ways_to_pass_arguments():
    nested = federated(lambda x, y: subtract(b=y, a=x), np.int32, np.int32)
    for comp, (first, second) in ((subtract, "ab"), (nested, "xy")):
        assert comp(5, 3) == comp((5, 3)) == comp(5, **{second: 3}) == 2
        assert comp(**{second: 3, first: 5}) == comp({second: 3, first: 5}) == 2
    assert local(lambda self: self + 1, np.int32)(self=1) == 2


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((1, 2, 3), {}), ((1,), {"c": 2}), ((1,), {"a": 2})]
)
def test_wrong_arguments(args, kwargs):
    with pytest.raises(TypeError, match=r"subtract: expected arguments for <a=int32,b=int32>"):
        subtract(*args, **kwargs)


def test_declarations():
    assert (
        str(local(lambda a, b: a, OD(b=np.int32, a=np.float32)).type_signature.result) == "float32"
    )
    assert local(lambda pair: pair[0] - pair[1], np.int32, np.int32)(5, 3) == 2
    assert local(functools.partial(lambda x, by: x * by, by=3), np.int32)(2) == 6
    assert local()(lambda: 4)() == 4
    assert subtract.__name__ == "subtract"
    with pytest.raises(TypeError, match="cannot take a value of int32"):
        local(lambda a, b: a, np.int32)
    with pytest.raises(ValueError, match="returned None"):
        federated(lambda: None)
    with pytest.raises(TypeError, match="federated_map"):
        local(lambda x: x, clients(np.int32))


def test_polymorphic_functions_are_traced_once_for_each_type():
    traces = []

    @local
    def scale(x, by):
        traces.append(x.dtype)
        return x * by

    assert (scale(2, 3), scale(by=4, x=2), scale(0.5, 3.0)) == (6, 8, 1.5)
    assert traces == [tf.int32, tf.float32]
    total = federated(lambda x: tff.federated_sum(tff.federated_map(scale, (x, x))))
    assert federated(lambda x: total(x), clients(np.int64))([2, 3]) == 13


def test_python_runs_once_even_with_datasets():
    calls, comps = [], []
    for factor in (2, 3):

        @local(tff.SequenceType(np.int64))
        def scaled(data):
            calls.append(factor)  # noqa: B023 - a second, later trace would see the last factor
            return data.reduce(np.int64(0), lambda a, b: a + b * factor)  # noqa: B023

        comps.append(scaled)
    both = federated(
        lambda x: [tff.federated_map(comp, x) for comp in comps],
        clients(tff.SequenceType(np.int64)),
    )
    assert both([tf.data.Dataset.range(3)]) == [[6], [9]]
    assert calls == [2, 3]


def test_closures_and_computations_as_arguments():
    @federated(np.int32, clients(np.int32))
    def shift(by, x):
        doubled = subtract(by, subtract(0, by))
        return tff.federated_map(federated(lambda v: subtract(v, doubled), np.int32), x)

    assert shift(2, [10, 20]) == [6, 16]
    twice = federated(lambda f, x: f(f(x, 1), 1), subtract.type_signature, np.int32)
    assert twice(subtract, 5) == 3
    assert twice(local(lambda a, b: a + b), 5) == 7


def test_a_call_is_evaluated_once_however_often_it_is_used():
    draw = local(lambda: tf.random.uniform([]))

    @federated
    def program():
        first = draw()
        return first, federated(lambda: first)(), draw()

    a, b, c = program()
    assert a == b != c


def test_selection_and_matching_by_name():
    @federated(clients(OD(b=np.int32, a=np.int32)))
    def pick(x):
        first, _ = x
        return x.a, x["b"], x[-1], first, x[:1][0], tff.federated_map(subtract, x), len(x)

    assert pick([(1, 5)]) == ([5], [1], [5], [1], [1], [4], 2)


def test_nested_calls_zip_and_convert_constants():
    inner = federated(lambda x: tff.federated_sum(x), clients([np.int32, np.int32]))
    assert federated(lambda x: inner((x, x)), clients(np.int32))([1, 2]) == [3, 3]
    wide = local(lambda x: x, (np.float64, [2]))
    assert_same(federated(lambda: wide([0.1, 2]))(), np.array([0.1, 2.0]))


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        (lambda x: 1 if x else 2, TypeError, "Branch inside"),
        (lambda x: x.nothing, AttributeError, "no field 'nothing'"),
        (lambda x: x[2], IndexError, "no element 2"),
        (lambda x: tff.federated_map(lambda v: v, x), TypeError, "Wrap it in"),
        (lambda x: tff.federated_broadcast(x), TypeError, "expected a value at SERVER, found {<"),
        (lambda x: tff.federated_mean(x), TypeError, "field n: expected a floating-point tensor"),
        (lambda x: tff.federated_sum(x), TypeError, r"field v: .* known shape, found int32\[\?\]"),
        (
            lambda x: tff.federated_zip([x, 1]),
            TypeError,
            r"field \[1\]: expected a value at CLIENTS",
        ),
        (
            lambda x: tff.federated_map(subtract, OD(a=x.n, b=x.v)),
            TypeError,
            r"argument arg, field b: expected {int32}@CLIENTS, found {int32\[\?\]}@CLIENTS",
        ),
        (
            lambda x: subtract(1, x.n),
            TypeError,
            "subtract, argument b: expected int32, found {int32}",
        ),
        (lambda x: {"k": None}, TypeError, "result, field k: .* found None"),
    ],
)
def test_mistakes_are_named_while_tracing(body, error, words):
    with pytest.raises(error, match=words):
        federated(body, clients(OD(n=np.int32, v=(np.int32, [None]))))


def test_values_and_intrinsics_out_of_place():
    leaked = []
    federated(lambda x: leaked.append(x) or x, np.int32)
    with pytest.raises(ValueError, match="outside the federated computation"):
        federated(lambda: leaked[0])()
    with pytest.raises(TypeError, match="only in the body of a federated_computation"):
        tff.federated_value(1, tff.SERVER)
    with pytest.raises(RuntimeError, match="building a graph"):
        tf.function(lambda: subtract(1, 2), autograph=False)()


def test_printing():
    @federated(server(np.int32), clients(np.int32))
    def spread(centre, x):
        return tff.federated_sum(tff.federated_map(subtract, (x, tff.federated_broadcast(centre))))

    assert str(spread).splitlines() == [
        "def spread(args: <centre=int32@SERVER,x={int32}@CLIENTS>) -> int32@SERVER:",
        "  v1 = federated_broadcast(args.centre)",
        "  v2 = federated_zip(args.x, v1)",
        "  v3 = federated_map(tensorflow[subtract], v2)",
        "  v4 = federated_sum(v3)",
        "  return v4",
    ]


def test_a_long_chain_of_calls():
    def chain(x):
        for _ in range(3000):
            x = subtract(x, 1)
        return x

    assert federated(chain, np.int32)(3000) == 0


def test_threads_and_event_loops():
    total = federated(
        lambda x: tff.federated_sum(tff.federated_map(subtract, x)), clients([np.int32] * 2)
    )

    def work(n):
        traced_here = federated(lambda x: total(x), total.type_signature.parameter)
        return traced_here([(n, 1)] * n)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(16))) == [n * (n - 1) for n in range(16)]

    async def main():
        return total([(3, 1)])

    assert asyncio.run(main()) == 2


def test_an_installed_context_belongs_to_its_thread():
    stack = tff.framework.get_context_stack()
    count = federated(lambda: tff.federated_sum(tff.federated_value(1, tff.CLIENTS)))
    with using(default_num_clients=3), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert (count(), pool.submit(count).result()) == (3, 0)
    assert count() == 0
    with pytest.raises(TypeError, match="SyncContext"), stack.install("plain"):
        pass
    with pytest.raises(ValueError, match="evaluator"):
        using(evaluator="quick")
