"""`compare`, norms, filters and reports, against plain NumPy."""

import html.parser
import json

import ml_dtypes
import numpy as np
import pytest
import torch

from fedcore import structure as st
from fedcore.structure import values

FLOATS = ["f2", "f4", "f8", ">f4", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
W = np.arange(6, dtype="f4").reshape(2, 3)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(values, "PIECE_ELEMENTS", 64)


def kinds(report):
    return [(g.difference.kind, g.difference.path, g.candidates) for g in report.groups]


def found(comparison):
    return [(d.kind, d.path) for d in comparison.differences]


def laid_out(rng, array):
    """The same values, somewhere else in memory or in PyTorch."""
    layouts = [np.copy, np.asfortranarray, lambda x: np.repeat(x, 2, -1)[..., ::2]]
    array = layouts[rng.integers(3)](array)
    return torch.from_numpy(array) if array.dtype.char in "ed" and rng.random() < 0.5 else array


@pytest.mark.parametrize("seed", range(40))
def test_compare_counts_what_numpy_counts(seed):
    rng = np.random.default_rng(seed)
    shape = [(1000,), (7, 90), (3, 5, 70), (50, 3)][seed % 4]
    start = rng.normal(size=shape)
    a, b = ((start + rng.normal(0, 0.1, shape)).astype(FLOATS[rng.integers(6)]) for _ in "ab")
    far = ~np.isclose(a.astype("f8"), b.astype("f8"), rtol=0.07, atol=0.03)
    result = st.compare(laid_out(rng, a), laid_out(rng, b), rtol=0.07, atol=0.03, any_float=True)
    (difference,) = result.differences
    assert difference.count == far.sum()
    assert difference.max_error == np.abs(a.astype("f8") - b.astype("f8"))[far].max()
    assert st.compare(laid_out(rng, a), laid_out(rng, a)).ok


def test_the_gravest_and_the_worst_come_first():
    a = dict.fromkeys(["gone", "near", "far", "turned", "wide", "nan"], W)
    b = {"near": W + 1, "far": W + 9, "turned": W.T, "wide": W.astype("f8"), "nan": W * np.nan}
    result = st.compare(a, b)
    order = ["nan", "far", "near", "turned", "wide", "gone"]
    assert [d.path for d in result.differences] == [(name,) for name in order]
    assert result.differences[-1].a == "an array of float32 with shape [2, 3]"
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["differences"][1]["count"] == 6
    with pytest.raises(st.StructureError, match="by up to 9"):
        result.raise_if_failed()


def test_what_no_tolerance_covers():
    def differ(a, b):
        return [d.kind for d in st.compare([a], [b], atol=10).differences]

    assert differ(np.array([2**62]), np.array([2**62 + 1])) == ["value"]
    assert differ(np.array(["a"]), np.array(["b"], object)) == ["value"]
    assert differ(np.array(["é"]), np.array(["é".encode()], object)) == differ(1.0, 2.0) == []
    assert differ(torch.eye(2).to_sparse(), torch.eye(2).flip(0).to_sparse()) == ["value"]
    assert differ("relu", "gelu") == differ(1, 2) == ["setting"]
    assert differ(W * np.nan, W * np.nan) == differ(W + np.inf, W + np.inf) == ["non_finite"]
    assert differ(W, W.T * np.nan) == ["non_finite", "shape"]
    assert differ(*[np.broadcast_to(W, (10**7, 10**7, 2, 3))] * 2) == ["unreadable"]
    assert found(st.compare({}, {})) == [("empty", ())]


def test_containers_do_not_count_in_compare():
    assert st.compare({"a": [{"w": W}]}, {"a.0.w": torch.tensor(W)}).ok
    assert found(st.compare({"a": [{"w": W}]}, {"a.0.w": W + 1})) == [("value", ("a", 0, "w"))]
    with pytest.raises(ValueError, match=r"have the name 'a\.b'"):
        st.compare({"a": {"b": W}, "a.b": W}, {})


def test_norms_zeros_and_duplicates():
    rng = np.random.default_rng(0)

    def update(scale=1.0):
        return {"w": scale * rng.normal(size=(9, 40)), "b": scale * np.ones(3), "n": np.arange(2)}

    updates = [update(), update(), update(50), update(0.01), update(), update(), update(np.nan)]
    updates[4]["b"] *= 0
    updates[5]["w"][:8] = 0
    updates += [{k: laid_out(rng, v) for k, v in updates[1].items()}, {**updates[1], "n": W[0, :2]}]
    updates[-1]["n"] = np.array([1, 0])
    options = {"check_zeros": True, "check_duplicates": True, "outlier_factor": 5, "max_norm": 100}
    for given in updates, iter(updates):
        report = st.validate(update(), given, **options)
        assert [(kind, who) for kind, _, who in kinds(report)] == [
            *[("non_finite", (6,))] * 2,
            *[("norm", (2,)), ("outlier", (3,)), ("outlier", (2,))],
            *[("zero", (4,)), ("duplicate", (7,))],
        ]
        norms = [np.hypot(*(np.linalg.norm(np.asarray(x[k])) for k in "wb")) for x in updates]
        np.testing.assert_allclose(list(report.norms.values()), norms, rtol=1e-12)
    assert "outliers" in str(st.validate(update(), updates[:2], outlier_factor=2))


@pytest.mark.parametrize("by", ["validate", "compare"])
def test_filters(by):
    def check(a, b, **options):
        if by == "compare":
            return st.compare(a, b, **options)
        return st.validate(a, [b], check_finite=True, **options)

    plain = {"model": {"a.w": W, "b.w": W + 1}}
    wrapped = {"model": {f"module._orig_mod.{k}": v for k, v in plain["model"].items()}}
    assert "The prefix 'module._orig_mod.' explains 4" in str(check(plain, wrapped))
    assert "The prefix 'model.' explains 4" in str(check(plain, plain["model"], ignore="x"))
    assert check(wrapped, plain, strip_prefixes=["_orig_mod.", "module."]).ok
    assert not check({"w": W}, {"w": W, "module.w": W}, ignore="x").ok

    noisy = {"model": {**plain["model"], "cache": [W * np.nan], "b.w": W[0]}}
    result = check(plain, noisy, ignore=["*.cache", "model.b.*"])
    assert result.ok and {x.name for x in result.skipped} == {"model.cache.0", "model.b.w"}
    assert not check(plain, plain, ignore="*").ok

    assert check([W], [W.astype("f2")], any_float=True).ok and not check([W], [W.astype("f2")]).ok
    assert not check([W], [W.astype("i4")], any_float=True).ok
    assert not check([W], [W.astype("f2") * np.nan], any_float=True).ok

    mask = {"h": {"mask": W - np.inf}}
    assert check(mask, mask, allow_infinite="*.mask").ok and not check(mask, mask).ok
    assert not check(mask, {"h": {"mask": W * np.nan}}, allow_infinite="*.mask").ok

    shared = torch.tensor(W)
    both, once = {"in": shared, "out": shared.detach()}, {"in": W}
    assert check(both, once, tied=True).ok and check(once, both, tied=True).ok
    copies = {"in": W, "out": W.copy()}
    assert not check(both, once).ok and not check(copies, once, tied=True).ok
    for a, b in (copies, once), (once, copies), ({"out": W}, once):
        assert check(a, b, tied={"out": "in"}).ok


def test_names_that_a_prefix_would_merge_are_a_finding():
    report = st.validate({"w": W}, [{"w": W, "module.w": W}], strip_prefixes="module.")
    assert "have the name 'w'" in str(report) and not report.ok


def test_a_nan_is_shown_whatever_else_is_wrong():
    reference = {f"w{n}": W for n in range(30)}
    renamed = {f"module.{name}": W for name in reference}
    candidates = dict.fromkeys(range(5), renamed) | {"both": {**renamed, "module.w7": W * np.nan}}
    candidates |= {"all": dict.fromkeys(reference, W * np.nan), "short": {**reference, "w1": W[0]}}
    rows = str(st.validate(reference, candidates, check_finite=True)).splitlines()[2:12]
    assert "NaN" in rows[0] and all(any(x in row for row in rows) for x in ("both", "all", "short"))


def test_the_page_has_a_row_and_a_mark_for_each_candidate_and_names_stay_text():
    name = '"><script>alert(1)</script>'
    candidates = {name: {name: W * np.nan}, "huge": {name: W * 1e9}, "fine": {name: W}, "odd": 1}
    tags, texts = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(st.validate({name: W}, candidates, keep_norms=True).to_html())
    assert [tags.count(tag) for tag in ("script", "tr", "rect", "circle")] == [0, 5, 2, 2]
    assert name in texts and f"{np.linalg.norm(W):.6g}" in texts


@pytest.mark.parametrize(
    "options",
    [
        {"max_norm": np.nan},
        {"outlier_factor": 1},
        {"ignore": [1]},
        {"strip_prefixes": ""},
        {"tied": "w"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))}: expected"):
        st.validate([W], [[W]], **options)
