"""`validate`, against plain Python and NumPy."""

import collections
import copy
import dataclasses
import enum
import json
import pickle
import random
import subprocess
import sys
import tracemalloc
import weakref

import flax.linen
import jax
import ml_dtypes
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import safetensors.numpy
import scipy.sparse
import tensorflow as tf
import torch
from flax.training.train_state import TrainState

import fedcore as tff
from fedcore import structure as st
from fedcore.structure import Struct
from structure.nests import Layer, Point

F4 = np.zeros(2, np.float32)


def findings(reference, candidate, **options):
    """Of one candidate. It follows a good one and itself, so that the learnt paths run too."""
    first = st.validate(reference, [candidate], **options)
    later = st.validate(reference, [reference, candidate, candidate], **options)
    repeated = {g.difference for g in later.groups if {1, 2} <= set(g.candidates)}
    groups = [group for group in first.groups if group.candidates]
    assert {group.difference for group in groups} == repeated
    return [(group.difference.path, group.difference.kind) for group in groups]


def random_nest(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        shape = [rng.randint(0, 3) for _ in range(rng.randint(0, 2))]
        arrays = [np.ones(shape, dtype) for dtype in ("f4", "f8", "f2", "i4", "c8", "?")]
        return rng.choice([*arrays, 1, 2.0, None, "text"])
    children = [random_nest(rng, depth - 1) for _ in range(rng.randint(0, 4))]
    kind = rng.choice([list, tuple, dict, collections.OrderedDict])
    keys = rng.sample(["a", "b", "kernel", "é", 7], len(children))
    return kind(children if kind in (list, tuple) else zip(keys, children, strict=True))


def changed(rng, nest):
    if rng.random() < 0.04:
        return random_nest(rng, 1)
    if isinstance(nest, dict):
        items = [(key, changed(rng, v)) for key, v in nest.items() if rng.random() < 0.97]
        items += [("new", 0)] * (rng.random() < 0.03)
        return dict(rng.sample(items, len(items)))
    if isinstance(nest, list | tuple):
        return type(nest)(changed(rng, child) for child in nest if rng.random() < 0.97)
    nest = copy.deepcopy(nest)
    if isinstance(nest, np.ndarray) and nest.dtype.kind in "fc" and nest.size:
        nest.flat[rng.randrange(nest.size)] = rng.choice([np.nan, -np.inf, *[1] * 20])
    return nest


def plainly(a, b, path=()):
    sorts = [next((k for k in (dict, list, tuple) if isinstance(x, k)), None) for x in (a, b)]
    if sorts[0] is not sorts[1]:
        yield path, "container"
    elif sorts[0] is dict:
        yield from (((*path, key), "missing") for key in a if key not in b)
        for key in b.keys() - a.keys():
            yield (*path, key), "extra"
            if isinstance(b[key], np.ndarray) and not np.isfinite(b[key]).all():
                yield (*path, key), "non_finite"
        for key in a.keys() & b.keys():
            yield from plainly(a[key], b[key], (*path, key))
    elif sorts[0]:
        yield from [(path, "length")] * (len(a) != len(b))
        for index, pair in enumerate(zip(a, b, strict=False)):
            yield from plainly(*pair, (*path, index))
    elif type(a) is not type(b):
        yield path, "leaf"
    elif isinstance(a, np.ndarray):
        wrong = [name for name in ("dtype", "shape") if getattr(a, name) != getattr(b, name)]
        yield from ((path, kind) for kind in wrong + ["non_finite"] * (not np.isfinite(b).all()))


@pytest.mark.parametrize("seed", range(60))
def test_it_finds_what_a_plain_walk_finds(seed):
    rng = random.Random(seed)
    reference = [np.ones(1), random_nest(rng, 3)]
    candidates = [[np.ones(1), changed(rng, reference[1])] for _ in range(40)]
    expected = {(n, *found) for n, c in enumerate(candidates) for found in plainly(reference, c)}
    for given in (candidates, iter(pickle.loads(pickle.dumps(candidates)))):
        report = st.validate(reference, given, check_finite=True)
        groups = [(g.difference, g.candidates) for g in report.groups]
        assert {(n, d.path, d.kind) for d, names in groups for n in names} == expected
        assert report.failed == tuple(sorted({n for n, *_ in expected}))
        tiers = {"non_finite": 0, "missing": 2, "extra": 2}
        order = [(tiers.get(d.kind, 1), -len(names)) for d, names in groups]
        assert order == sorted(order) and report.total == 40
        assert len({d for d, _ in groups}) == len(groups)
        assert all(list(names) == sorted(set(names)) for _, names in groups)


@pytest.mark.parametrize(
    ("reference", "candidate", "expected"),
    [
        (Struct.named(a=F4, b=1), Struct.named(a=F4, b=2), []),
        (Struct.named(a=F4, b=1), Struct.named(b=1, a=F4), [((), "order")]),
        (Struct.named(a=F4), Struct.unnamed(F4), [((0,), "name")]),
        (Struct.named(a=F4), {"a": F4}, [((), "container")]),
        (Point(F4, 1), Point(F4[:1], 1), [(("x",), "shape")]),
        (Point(F4, 1), (F4, 1), [((), "container")]),
        (Layer([F4], 1), Layer([F4.astype("i4")], 1), [(("w", 0), "dtype")]),
        ([1], [True], [((0,), "leaf")]),
        ([1], [np.int64(1)], [((0,), "leaf")]),
        ([np.float32(0)], [np.zeros((), ">f4")], []),
        ([np.zeros(1, np.longlong)], [np.zeros(1, np.int64)], []),
        ([np.zeros(1, "M8[s]")], [np.zeros(1, "M8[D]")], [((0,), "dtype")]),
        ([np.zeros(1, "i4,f4")], [np.zeros(1, "f4,i4")], [((0,), "dtype")]),
        ([np.zeros(1, "V2")], [np.zeros(1, "V4")], [((0,), "dtype")]),
        ([np.zeros(1, ml_dtypes.bfloat16)], [np.zeros(1, "f2")], [((0,), "dtype")]),
        ([np.array(["a"])], [np.array([b"longer"], object)], []),
        ([np.array(["a"], object)], [np.array([None], object)], [((0,), "dtype")]),
        ([tf.TensorSpec([None, 2])], [np.zeros((7, 2), "f4")], []),
        ([tf.TensorSpec(None)], [np.zeros((7, 2), "f4")], []),
        ([tf.TensorSpec([None])], [np.zeros((7, 2), "f4")], [((0,), "shape")]),
        ([F4], [tf.TensorSpec([None])], [((0,), "shape")]),
        ([jax.ShapeDtypeStruct((2,), "float32")], [tf.Variable(F4)], []),
        ([jax.numpy.zeros(2)], [tf.zeros(3)], [((0,), "shape")]),
        ([tf.zeros(2)], [jax.numpy.zeros(2, "int8")], [((0,), "dtype")]),
    ],
)
def test_what_matches(reference, candidate, expected):
    assert findings(reference, candidate) == expected


def test_a_type_takes_any_container_that_a_computation_would():
    vector = tff.TensorType(np.float32, [None])
    kind = tff.StructType([("x", vector), ("y", [vector, np.str_])])
    good = [F4, np.array("text")]
    for reference in (kind, tff.FederatedType(kind, tff.CLIENTS)):
        candidates = [
            {"y": good, "x": F4},
            Point(F4, tuple(good)),
            Struct.named(y=Struct.unnamed(*good), x=F4),
            [F4, good],
            {"x": F4, "z": good},
            {"x": F4, "y": {"a": F4, "b": good[1]}},
            {"x": F4, "y": F4},
            [F4],
        ]
        report = st.validate(reference, candidates * 2)
        assert report.failed == (4, 5, 6, 7, 12, 13, 14, 15)
        kinds = [group.difference.kind for group in report.groups]
        assert kinds == ["container", "length", "missing", "extra", "name", "name"]
    with pytest.raises(TypeError, match=r"At \['data'\]: .* found int32\*"):
        st.validate({"data": tff.SequenceType(np.int32)}, [])


def test_what_may_hide_arrays_is_reported():
    class Box:
        pass

    class Text(str):
        pass

    tagged, boxed = Text("a"), np.empty(1, object)
    tagged.weights, boxed[0] = F4, F4
    for leaf in (Box(), tagged, boxed, {Box()}):
        assert findings([leaf], [leaf]) == [((0,), "opaque")]
        assert [d.kind for d in st.diff([leaf], [leaf], check_leaves=True)] == ["opaque"]
        assert [d.kind for d in st.compare([leaf], [leaf]).differences] == ["opaque"]
        assert st.diff([leaf], [leaf]) == []
    assert "register_container" in str(st.validate([Box()], [[Box()]]))
    colour = enum.Enum("Colour", "RED")
    plain = [colour.RED, np.dtype("f4"), tf.float32, np.float32, len, {1, "a"}, Text("a"), 1j]
    assert findings(plain, plain, check_finite=True) == []


def spoilt(dtype, bad, shape=(5, 6)):
    array = np.ones(shape, np.float32)
    array.flat[-1] = bad
    return array.astype(dtype)


@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda bad, dtype=dtype: spoilt(dtype, bad)
            for dtype in ("f2", "f4", "f8", ">f4", "g", "c8", "c16", "bfloat16", "float8_e5m2")
        ),
        lambda bad: spoilt("f4", bad, (1500, 1001)),
        lambda bad: spoilt("f4", bad).T,
        lambda bad: spoilt("f4", bad)[::-2, 1:],
        lambda bad: np.broadcast_to(spoilt("f4", bad, 3), (10**7, 10**7, 3)),
        lambda bad: np.frombuffer(b"x" + spoilt("f8", bad).tobytes(), "f8", offset=1),
        lambda bad: np.array([(1, bad)], "i4,f4"),
        lambda bad: np.array([complex(0, bad)]),
        lambda bad: np.array([None, bad], object),
        lambda bad: pd.Series(spoilt("f4", bad, 4)),
        lambda bad: tf.constant(spoilt("f4", bad)),
        lambda bad: tf.constant(spoilt("bfloat16", bad)),
        lambda bad: tf.Variable(spoilt("f8", bad)),
        lambda bad: tf.ragged.constant([[1.0], [2.0, bad]]),
        lambda bad: tf.SparseTensor([[1]], [bad], [4]),
        lambda bad: jax.numpy.asarray(spoilt("bfloat16", bad)),
        lambda bad: pd.Series([1.0, bad], dtype="Float64"),
        lambda bad: pd.Series([1.0, bad], dtype="double[pyarrow]"),
        lambda bad: pd.Series([1.0, bad], dtype="category"),
        lambda bad: pd.Series([0.0, bad], dtype="Sparse[float]"),
        lambda bad: pd.Series([[1.0], [bad]], dtype=pd.ArrowDtype(pa.list_(pa.float32()))),
        lambda bad: pd.DataFrame({"name": ["a", None], "x": [1.0, bad]}),
        lambda bad: pa.array([1.0, bad], pa.float32()),
        lambda bad: pa.chunked_array([[1.0], [bad]]),
        lambda bad: pa.array([{"x": [1.0, bad], "name": "a"}]),
        lambda bad: pa.table({"x": [1.0, bad], "name": ["a", None]}),
        lambda bad: pl.Series([1.0, bad], dtype=pl.Float32),
        lambda bad: pl.Series([[1.0], [2.0, bad]]),
        lambda bad: pl.DataFrame({"x": [1.0, bad], "n": [1, None], "name": ["a", "b"]}),
        lambda bad: scipy.sparse.csr_array(spoilt("f4", bad)),
        lambda bad: torch.tensor(spoilt("f4", bad)),
        lambda bad: torch.nn.Parameter(torch.tensor(spoilt("f4", bad)).bfloat16()),
        lambda bad: torch.tensor(spoilt("f4", bad)).bfloat16().T,
        lambda bad: torch.tensor(spoilt("f2", bad))[1:, ::5],
        lambda bad: torch.tensor(spoilt("f4", bad)).to(torch.float8_e5m2),
        lambda bad: torch.tensor(spoilt("f4", bad)).to_sparse(),
        lambda bad: torch.tensor(spoilt("f4", bad)).cfloat().conj(),
        np.float32,
        float,
        lambda bad: complex(1, bad),
    ],
)
def test_values_that_are_not_finite(make):
    candidates = [[make(value), F4] for value in (2.0, np.nan, np.inf, 1.0, -np.inf)]
    assert st.validate(candidates[0], candidates).ok
    report = st.validate(candidates[0], candidates, check_finite=True)
    found = [(g.difference.kind, g.difference.b, g.candidates) for g in report.groups]
    assert found == [("non_finite", "infinity", (2, 4)), ("non_finite", "NaN", (1,))]
    if getattr(candidates[0][0], "size", 0) != 3 * 10**14:
        assert st.compare(candidates[0], [make(2.0), F4]).ok
        kinds = [st.compare(candidates[0], other).differences[0].kind for other in candidates[1:4]]
        assert kinds == ["non_finite", "non_finite", "value"]


def test_the_largest_finite_numbers_pass():
    largest = [np.full(67, -ml_dtypes.finfo(d).max, d) for d in ("f2", "f4", "f8", "bfloat16")]
    assert findings(largest, largest, check_finite=True) == []


def test_a_spec_has_no_values_to_pass():
    assert findings([F4], [tf.TensorSpec([2])], check_finite=True) == [((0,), "unreadable")]


def test_lazy_slices_are_read_only_for_their_values(tmp_path):
    arrays = {"w": spoilt("bfloat16", np.nan), "s": np.array(1.0), "e": np.zeros((0, 2), "f4")}
    safetensors.numpy.save_file({**arrays, "n": np.zeros(3, "u1")}, tmp_path / "m")
    with safetensors.safe_open(tmp_path / "m", "np") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        reference = {**arrays, "w": spoilt("bfloat16", 0), "n": np.zeros(3, "i1")}
        assert findings(reference, slices) == [(("n",), "dtype")]
        assert findings(reference, slices, check_finite=True)[0] == (("w",), "non_finite")


def test_pytorch_tensors_that_follow_a_good_one_are_still_looked_at():
    good = torch.zeros(2, 3)
    changed = [good.T, good[0], good.double(), good.int(), good.to("meta")[:1], good.to_sparse()[0]]
    report = st.validate([good], [[good], [good], *([x] for x in changed), [good.to("meta")]])
    assert report.failed == tuple(range(2, 8))
    assert findings([good], [good.to("meta")], check_finite=True) == [((0,), "unreadable")]


def test_a_module_stands_for_its_state_dict():
    small, wide = torch.nn.Linear(2, 3), torch.nn.Linear(5, 3)
    assert findings(small, wide) == findings(small.state_dict(), wide) == [(("weight",), "shape")]
    assert [d.path for d in st.diff([small], [wide], check_leaves=True)] == [(0, "weight")]
    assert st.validate(small, [small.state_dict()], check_finite=True).ok


@pytest.mark.parametrize(
    "make",
    [
        dataclasses.make_dataclass("Entry", ["dtype", "shape", ("note", str, "")]),
        collections.namedtuple("Entry", ["dtype", "shape"]),
    ],
)
def test_a_record_with_a_dtype_and_a_shape_is_a_spec(make):
    assert findings([make("F32", [2])], [F4]) == findings([F4], [make(np.float32, (2,))]) == []
    a, b = [make(F4.dtype, (3, 4))], [make(F4.dtype, (5, 6))]
    assert findings(a, b) == [((0,), "shape")]
    assert [d.kind for d in st.diff(a, b, check_leaves=True)] == ["shape"]


def test_a_record_that_holds_values_too_hides_neither():
    packed = dataclasses.make_dataclass("Packed", ["dtype", "shape", "scales"])
    found = findings(packed("int8", (8,), F4), packed("int8", (9,), F4 + np.inf), check_finite=True)
    assert found == [(("scales",), "non_finite"), (("shape",), "shape")]


def test_a_train_state_matches_one_that_was_made_alike():
    def state(width):
        model = flax.linen.Dense(width)
        weights = {"w": np.ones(width, "f4")}
        return TrainState.create(apply_fn=model.apply, params=weights, tx=optax.sgd(0.1))

    assert findings(state(2), state(2), check_finite=True) == []
    assert findings(state(2), state(3)) == [(("params", "w"), "shape")]
    st.assert_same_structure(state(2), state(2), check_leaves=True)


def test_checking_nothing_or_against_nan_is_no_pass():
    for reference, candidates in [([F4], []), ([F4], iter(())), ({}, [{}]), ([1], [[1]])]:
        report = st.validate(reference, candidates)
        assert not report.ok and [g.difference.kind for g in report.groups] == ["empty"]
    report = st.validate({"w": F4 * np.nan}, [{"w": F4}], check_finite=True)
    assert not report.ok and not report.failed and "NaN, in the reference" in str(report)
    assert st.validate({"w": tf.TensorSpec([2])}, [{"w": F4}], check_finite=True).ok


def test_bytes_of_unknown_type_do_not_pass():
    raw = [np.zeros(4, "V2")]
    assert findings(raw, raw, check_finite=True) == [((0,), "unreadable")]


def test_a_stream_may_reuse_its_memory_and_is_not_kept():
    buffer, seen = np.zeros(4), []

    def stream():
        for value in (0, np.nan, 0):
            assert all(reference() is None for reference in seen)
            buffer[:] = value
            yield (nest := Layer(buffer, [np.ones(1)]))
            seen.append(weakref.ref(nest.b[0]))
            del nest

    assert st.validate(Layer(buffer, [np.ones(1)]), stream(), check_finite=True).failed == (1,)


def test_passing_candidates_take_no_memory():
    tracemalloc.start()
    report = st.validate({"w": F4}, ({"w": F4.copy()} for _ in range(30_000)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert report.ok and report.total == 30_000 and peak < 50_000


def test_the_reference_is_read_once():
    reference = {"w": [F4]}

    def stream():
        yield {"w": [F4]}
        reference["w"].clear()
        yield {"w": [F4]}

    assert st.validate(reference, stream()).ok


class Hostile(collections.abc.Mapping):
    def __init__(self, length=1, error=RuntimeError):
        self.length, self.error = length, error

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(lambda: "w", None)

    def __getitem__(self, key):
        raise self.error("no")


def test_a_hostile_candidate_is_a_finding():
    class Speechless(Exception):
        def __str__(self):
            raise ValueError

    class Leaf:
        @property
        def dtype(self):
            raise Speechless

    class Key:
        __repr__ = None

    cycle = {}
    cycle["w"] = cycle
    bad = [Hostile(), Hostile(10**15), {"w": Leaf()}, {"w": F4, Key(): 0}, cycle, range(10**30)]
    report = st.validate({"w": F4}, [*bad, {"w": F4}])
    assert report.failed == tuple(range(6)) and report.total == 7
    kinds = [group.difference.kind for group in report.groups]
    assert kinds == ["unreadable"] * 3 + ["length", "container", "container"]
    assert "Speechless" in str(report)


def test_a_candidate_that_cannot_be_loaded_is_a_finding_but_ctrl_c_is_not():
    class Loader(Hostile):
        def __iter__(self):
            return iter("ab")

    (group,) = st.validate([F4], Loader(2, OSError)).groups
    assert (group.difference.b, group.candidates) == ("OSError: no", ("a", "b"))
    with pytest.raises(KeyboardInterrupt):
        st.validate([F4], Loader(2, KeyboardInterrupt))
    with pytest.raises(ZeroDivisionError):
        st.validate([F4], ([F4 * (1 / n)] for n in (1, 0)))


def test_bad_arguments():
    for candidates in (3, "abc"):
        with pytest.raises(TypeError, match="candidates: expected an iterable"):
            st.validate([F4], candidates)
    cycle = [[]]
    cycle[0].append(cycle)
    with pytest.raises(ValueError, match=r"At \[0\]\[0\]: This list contains itself"):
        st.validate(cycle, [])


@pytest.mark.slow
def test_a_reference_that_is_too_large():
    shared = [F4]
    for _ in range(60):
        shared = [shared, shared]
    with pytest.raises(ValueError, match="at most 2000000 containers and leaves"):
        st.validate(shared, [])


def test_deep_nests():
    good, bad = F4, F4[:1]
    for _ in range(50_000):
        good, bad = Struct.unnamed(good), Struct.unnamed(bad)
    assert findings(good, bad) == [((0,) * 50_000, "shape")]


def test_the_report_is_short_and_keeps_names_as_text():
    name = "<script>\x1b[2J\n$x$\u202e"
    candidates = {f"{name}{n}": {f"{name}{n % 50}": 1, "x" * 9999: 1} for n in range(3000)}
    report = st.validate({"w": F4}, candidates)
    text, page = str(report), report._repr_html_()
    assert text.startswith("3,000 of 3,000 candidates differ") and len(text.splitlines()) == 14
    assert text.replace("\n", "").isprintable() and len(text) < 4500 and repr(report) == text
    assert "<script>" not in page and "&lt;script&gt;" in page and page.count("<tr>") == 11
    with pytest.raises(st.StructureError) as caught:
        report.raise_if_failed()
    assert str(caught.value) == text and not report
    assert pickle.loads(pickle.dumps(report)) == report
    assert st.validate([F4], [[F4]]).raise_if_failed() is None


def test_records_are_plain():
    report = st.validate({(1, 2): F4}, {np.int64(4): {(1, 2): F4[:1]}, b"id": {(1, 2): F4[:1]}})
    record = {"path": ["(1, 2)"], "kind": "shape", "expected": "[2]", "found": "[1]"}
    records = json.loads(json.dumps(report.to_records()))
    assert records == [{"count": 2, **record, "candidates": [4, "b'id'"]}]
    assert len(pd.DataFrame(report.to_records()).explode("candidates")) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.total = 0


def test_it_imports_no_library():
    script = """
import sys
from fedcore import structure
class Box: pass
assert structure.validate({"a": [1, Box()]}, [{"a": [2, Box()]}], check_finite=True).failed == (0,)
assert not {"numpy", "tensorflow", "jax", "torch", "optree"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
