"""The Rust kernels, the TensorFlow bodies and Python's integers agree, errors included."""

import collections
import random
import re

import numpy as np
import pytest

import fedcore as tff
from fedcore import kernels
from fedcore.runtime import eager
from shorthand import clients, using

OD = collections.OrderedDict
federated = tff.federated_computation
rewrite = tff.backends.test.replace_secure_intrinsics_with_bodies
INTRINSICS = {
    "max_input": tff.federated_secure_sum,
    "bitwidth": tff.federated_secure_sum_bitwidth,
    "modulus": tff.backends.mapreduce.federated_secure_modular_sum,
}
DTYPES = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]


def by_python(kind, rows, bound, limits):
    """The totals, or the class of the error and words that its message must hold."""
    totals = [sum(row[column] for row in rows) for column in range(3)]
    if kind == "modulus":
        if not 1 <= bound <= limits.max + 1:
            return ValueError, f"modulus.* found {bound}"
        return [total % bound for total in totals]
    if bound < 0 or (kind == "bitwidth" and bound > 62):
        return ValueError, f"{kind}.* found {bound}"
    highest = 2**bound - 1 if kind == "bitwidth" else bound
    for client, row in enumerate(rows):
        for field, value in zip(("value.v[0, 0]", "value.v[0, 1]", "value.n"), row, strict=True):
            if not 0 <= value <= highest:
                text = f"{field} to be between 0 and {highest}, found {value}."
                return ValueError, f"client {client}, .*{re.escape(text)}"
    return (OverflowError, f"fit in {limits.dtype}") if max(totals) > limits.max else totals


def draw_case(rng, kind, limits, bound_limits):
    if kind == "bitwidth":
        bound = rng.choice([-1, 0, 1, 5, limits.bits - 1, limits.bits, 62, 63])
    else:
        bound = rng.choice(
            [-3, 0, 1, 7, limits.max // 3, limits.max, limits.max + 1, limits.max + 2]
        )
    bound = min(max(bound, bound_limits.min), bound_limits.max)
    top = min(max(2**bound - 1 if kind == "bitwidth" and bound >= 0 else bound, 0), limits.max)
    wild = 0.7 if kind == "modulus" else rng.choice([0, 0, 0.1])

    def value():
        if rng.random() < wild:
            return rng.choice([limits.min, limits.max, rng.randint(limits.min, limits.max)])
        return rng.choice([0, top, rng.randint(0, top), top // 8])

    return [[value() for _ in range(3)] for _ in range(rng.choice([0, 1, 2, 3, 9]))], bound


def outcome(comp, *args, **options):
    with using(**options):
        try:
            result = comp(*args)
        except (ValueError, OverflowError) as error:
            return type(error), str(error)
    return [*result["v"][0].tolist(), int(result["n"])], result["v"].dtype, result["n"].dtype


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", INTRINSICS)
def test_all_ways_agree(kind, dtype, monkeypatch):
    # Tiny chunks, so that totals and errors cross between them.
    monkeypatch.setattr(eager, "_UNMAPPED_CHUNK_BYTES", 6 * np.dtype(dtype).itemsize)
    bound_dtype = np.uint64 if dtype == np.uint64 else np.int64
    member = OD(v=(dtype, [1, 2]), n=dtype)
    comp = rewrite(federated(INTRINSICS[kind], clients(member), bound_dtype))
    rng = random.Random(f"{kind} {dtype}")
    for _ in range(40):
        rows, bound = draw_case(rng, kind, np.iinfo(dtype), np.iinfo(bound_dtype))
        data = [OD(v=[row[:2]], n=row[2]) for row in rows]
        found = outcome(comp, data, bound)
        assert found == outcome(comp, data, bound, use_kernels=False)
        assert found == outcome(comp, data, bound, use_kernels=False, evaluator="plain")
        expected = by_python(kind, rows, bound, np.iinfo(dtype))
        if isinstance(expected, list):
            assert found == (expected, dtype, dtype)
        else:
            assert found[0] is expected[0]
            assert re.search(expected[1], found[1])


def test_the_kernels_are_the_default_path(monkeypatch):
    calls = []
    original = kernels.bounded_sum
    monkeypatch.setattr(kernels, "bounded_sum", lambda *a: calls.append(a) or original(*a))
    comp = rewrite(federated(lambda x: tff.federated_secure_sum(x, 9), clients(np.int32)))
    with using(use_kernels=False):
        assert comp([4, 5]) == 9
    assert not calls
    assert comp([4, 5]) == 9
    assert calls


@pytest.mark.parametrize("use_kernels", [True, False])
def test_bounds_by_name_and_for_whole_substructures(use_kernels):
    member = OD(a=np.int32, b=[np.int64, np.uint8], c=(), d=(np.int8, [0]))
    bounds = {"d": 3, "c": (), "b": np.array([7], np.int8), "a": 5}
    comp = federated(lambda x: INTRINSICS["modulus"](x, bounds), clients(member))
    with using(use_kernels=use_kernels):
        result = comp([(4, [4, 6], (), [])] * 2)
    assert (result["a"], result["b"], result["c"], result["d"].shape) == (3, [1, 5], (), (0,))


@pytest.mark.parametrize("use_kernels", [True, False])
def test_an_empty_struct(use_kernels):
    with using(use_kernels=use_kernels):
        assert federated(lambda x: tff.federated_secure_sum(x, 1), clients(()))([()]) == ()


@pytest.mark.parametrize(
    ("member", "bound", "words"),
    [
        (OD(w=np.float32), 5, "field w: expected an integer tensor, found float32"),
        (np.bool_, 1, "expected an integer tensor"),
        (np.int32, 2.5, "max_input: expected one integer, found float32"),
        (np.int32, np.int32([1, 2]), r"expected one integer, found int32\[2\]"),
        (OD(a=np.int32), OD(b=1), "one for each tensor of <a=int32>, found <b=int32>"),
        (np.int32, 2**64, "at most 64 bits"),
    ],
)
def test_type_errors(member, bound, words):
    with pytest.raises(TypeError, match=words):
        federated(lambda x: tff.federated_secure_sum(x, bound), clients(member))


def test_the_rewrite_reaches_every_depth_and_leaves_the_original():
    comp = federated(lambda x: tff.federated_secure_sum_bitwidth(x, 4), clients(np.int32))
    for _ in range(20):
        comp = federated(lambda x: comp(x), clients(np.int32))  # noqa: B023 - traced at once
    plain = rewrite(comp)
    assert plain.type_signature == comp.type_signature
    assert plain(x=[7, 8]) == 15
    tff.test.assert_contains_secure_aggregation(comp)
    tff.test.assert_not_contains_unsecure_aggregation(comp)
    tff.test.assert_not_contains_secure_aggregation(plain)
    tff.test.assert_contains_unsecure_aggregation(plain)
    for check, subject in (
        (tff.test.assert_contains_secure_aggregation, plain),
        (tff.test.assert_not_contains_unsecure_aggregation, plain),
        (tff.test.assert_not_contains_secure_aggregation, comp),
        (tff.test.assert_contains_unsecure_aggregation, comp),
    ):
        with pytest.raises(AssertionError, match="aggregation"):
            check(subject)
    with pytest.raises(NotImplementedError, match="replace_secure_intrinsics_with_bodies"):
        comp([1])
    with pytest.raises(TypeError, match="comp: expected a computation"):
        rewrite(lambda x: x)
