"""How far the values of two nests or checkpoints are apart."""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from fedcore import _core, checks
from fedcore.structure import values
from fedcore.structure.files.stored import UNSAFE
from fedcore.structure.filters import Filters, Named, Path, Patterns, in_file
from fedcore.structure.inspection import Signature, error_text, signature
from fedcore.structure.reports import Comparison, Skipped, ValueDifference, gravity
from fedcore.structure.sides import Side, is_on_disk

_ABSENT = object()


def compare(
    a: object,
    b: object,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    ignore: Patterns = (),
    strip_prefixes: Patterns = (),
    any_float: bool = False,
    tied: bool | Mapping[str, Patterns] = False,
    allow_infinite: Patterns = (),
) -> Comparison:
    """Says which tensors differ and by how much, worst first. It reads a piece at a time.

    Leaves are matched by names like `layers.0.w`, whatever their containers, formats and
    frameworks. Floats are close if `|a - b| <= atol + rtol * |b|`. NaN and infinity are findings
    even where both sides have them. Integers, text and configuration must be equal. Each file of a
    folder `a` is required of `b`, and one of no known format is compared byte for byte.

    Args:
        a: A nest, a `torch.nn.Module`, or a checkpoint or its path.
        b: The same.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        ignore: As in `validate`, like all that follow. A setting has a name like
            `config.json/dtype`.
        strip_prefixes: Taken off the start of every key.
        any_float: Let any dtype of floats stand for any other.
        tied: Let tied weights be stored once.
        allow_infinite: Patterns for the leaves that may hold infinity, at the same places.

    Examples:
        >>> result = tff.structure.compare({"w": np.ones(3)}, {"w": np.array([1, 1, 1.5])})
        >>> result.ok, result.differences[0].path, result.differences[0].max_error
        (False, ('w',), 0.5)
    """
    for value, name in (rtol, "rtol"), (atol, "atol"):
        checks.number(value, name, lambda x: 0 <= x < math.inf, "a finite number, 0 or more")
    filters = Filters(ignore, strip_prefixes, any_float, tied, allow_infinite)
    judge = _Judge(filters, float(rtol), float(atol))
    found = sorted(judge.whole(a, b), key=judge.rank)
    return Comparison(judge.total, tuple(found), tuple(Skipped(*x) for x in judge.skipped.items()))


class _Judge:
    def __init__(self, filters: Filters, rtol: float, atol: float) -> None:
        self.total, self.skipped = 0, dict[str, str]()
        self._filters, self._tolerance = filters, (rtol, atol)
        self._files: set[str] = set()

    def rank(self, found: ValueDifference) -> tuple[int, bool, float]:
        """An optimizer's count of steps must not hide the weights."""
        return gravity(found), not self._files.isdisjoint(found.path[:1]), -(found.max_error or 0)

    def whole(self, *given: Any) -> Iterator[ValueDifference]:
        sides: list[Side] = []
        for index, value in enumerate(given):
            try:
                sides.append(Side(value, self._filters, verify=True))
            except Exception as error:  # The libraries raise many classes.
                if not is_on_disk(value) or isinstance(error, ImportError | FileNotFoundError):
                    raise
                yield _unreadable((), error, index)
        if len(sides) < 2:
            return
        a, b = sides
        self._files.update(a.files)
        yield from self._named(a.weights, b.weights, "")
        has_tensors = [any(hasattr(x, "shape") for x in s.weights.leaves.values()) for s in sides]
        has_files = a.checkpoint is not None or b.checkpoint is not None
        if not any(has_tensors) and (has_files or not self.total):
            yield ValueDifference((), "empty", "no tensors", "no tensors")
        if a.config is not None and b.config is not None:
            yield from self._settings(("config",), a.config, b.config)
        elif a.config is not None or b.config is not None:
            self.skipped["config"] = "only one side has it"
        for name in a.files:
            if name in b.files:
                yield from self._file(name, a, b)
            else:
                # It may be there, and stand in for the weights that are not.
                lost = a.main if name == b.main else name
                yield ValueDifference((lost,), "no_file", "a file", "nothing")
        self.skipped.update({name: "only B has it" for name in b.files if name not in a.files})
        # Equal bytes leave nothing unchecked.
        self.skipped.update(x for s in sides for x in s.skipped.items() if x[1] != UNSAFE)

    def _file(self, name: str, *sides: Side) -> Iterator[ValueDifference]:
        found: list[Any] = []
        for index, side in enumerate(sides):
            try:
                found.append(side.read(name))
            except ModuleNotFoundError:
                raise
            except Exception as error:  # The libraries raise many classes.
                yield _unreadable((name,), error, index)
                return
        a, b = found
        if isinstance(a, Named) and isinstance(b, Named):
            yield from self._named(a, b, name)
        elif isinstance(a, dict):
            yield from self._settings((name,), a["value"], b["value"])
        elif not _have_same_bytes(*(side.files[name] for side in sides)):
            sizes = (f"{os.path.getsize(side.files[name]):,} bytes" for side in sides)
            yield ValueDifference((name,), "bytes", next(sizes), f"another {next(sizes)}")

    def _settings(self, path: Path, a: Any, b: Any) -> Iterator[ValueDifference]:
        if a == b:
            return
        name = in_file(path)
        if self._filters.ignores(name):
            self.skipped[name] = "ignored"
        elif isinstance(a, dict) and isinstance(b, dict):
            for key in {**a, **b}:
                yield from self._settings((*path, key), a.get(key, _ABSENT), b.get(key, _ABSENT))
        elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            for index, pair in enumerate(zip(a, b, strict=True)):
                yield from self._settings((*path, index), *pair)
        else:
            words = ["nothing" if value is _ABSENT else checks.brief(value) for value in (a, b)]
            yield ValueDifference(path, "setting", words[0], words[1])

    def _named(self, a: Named, b: Named, file: str) -> Iterator[ValueDifference]:
        self._filters.untie(a, b)
        start = f"{file}/" * bool(file)
        self.skipped.update({start + n: why for x in (a, b) for n, why in x.skipped.items()})
        for name in {**a.leaves, **b.leaves}:
            path = (*[file] * bool(file), *(a if name in a.leaves else b).path(name))
            try:
                pair = a.leaves.get(name, _ABSENT), b.leaves.get(name, _ABSENT)
                yield from self._leaves(path, *pair, is_setting=bool(file))
            except ModuleNotFoundError:
                raise
            except Exception as error:  # It is a finding.
                yield ValueDifference(path, "unreadable", "values", error_text(error))

    def _leaves(self, path: Path, a: Any, b: Any, is_setting: bool) -> Iterator[ValueDifference]:
        left, right = signature(a), signature(b)
        self.total += a is not _ABSENT and b is not _ABSENT
        kind = None
        if a is _ABSENT or b is _ABSENT:
            kind = "missing" if b is _ABSENT else "extra"
        elif any(x is False or getattr(x, "is_opaque", False) for x in (left, right)):
            kind = "opaque"
        elif isinstance(left, Signature) and isinstance(right, Signature):
            are_floats = left.is_float and right.is_float
            if left.dtype != right.dtype and not (are_floats and self._filters.any_float):
                yield ValueDifference(path, "dtype", left.dtype, right.dtype)
            if left.shape != right.shape:
                yield ValueDifference(path, "shape", str(left.shape), str(right.shape))
            elif are_floats or left.dtype == right.dtype:
                yield from self._values(path, a, b)
                return
        elif type(a) is not type(b):
            kind = "leaf"
        elif isinstance(a, float | complex) and not is_setting:
            import numpy as np

            yield from self._values(path, np.asarray(a), np.asarray(b))
        elif a != b:
            kind = "setting"
        if kind is not None:
            yield ValueDifference(path, kind, _words(a, left), _words(b, right))
        yield from self._lone_values(path, (a, left), (b, right))

    def _lone_values(self, path: Path, *leaves: tuple[Any, Any]) -> Iterator[ValueDifference]:
        """A wrong name or shape must not hide a NaN."""
        nans, infinities = [False, False], [False, False]
        for index, (leaf, sign) in enumerate(leaves):
            if isinstance(sign, Signature) and sign.is_float and hasattr(leaf, "__array__"):
                for piece in values.pieces(leaf, in_order=False):
                    if piece[0] != "exact":
                        *_, has_nan, has_infinity = _core.measure_distance(piece, piece, 0, 0)
                        nans[index] |= has_nan[0]
                        infinities[index] |= has_infinity[0]
        for found in self._non_finite(path, nans, infinities):
            a, b = ("nothing" if leaf is _ABSENT else None for leaf, _ in leaves)
            yield dataclasses.replace(found, a=a or found.a, b=b or found.b)

    def _values(self, path: Path, a: Any, b: Any) -> Iterator[ValueDifference]:
        size, count, largest, nans, infinities = 0, 0, 0.0, [False, False], [False, False]
        is_complex = "complex" in str(getattr(a, "dtype", "")) and not getattr(a.dtype, "names", ())
        for x, y in zip_longest(values.pieces(a), values.pieces(b)):
            if (
                x is None
                or y is None
                or _length(x) != _length(y)
                or [x[0], y[0]].count("exact") == 1
            ):
                yield ValueDifference(path, "value", "its entries", "entries in other places")
                return
            if x[0] == "exact":
                far, gap = _exact_distance(x[1], y[1])
            else:
                far, gap, has_nan, has_infinity = _core.measure_distance(x, y, *self._tolerance)
                nans = [*map(max, nans, has_nan)]
                infinities = [*map(max, infinities, has_infinity)]
                if is_complex and not any(has_nan) and not any(has_infinity):
                    far, gap = _complex_distance(x[1], y[1], *self._tolerance)
            size, count = size + _length(x) // (1 + is_complex), count + far
            largest = max(largest, gap)
        spoilt = [*self._non_finite(path, nans, infinities, count)]
        yield from spoilt
        if count and not spoilt:
            words = f"{count:,} of them differ" + f", by up to {largest:.3g}" * bool(largest)
            yield ValueDifference(path, "value", f"{size:,} values", words, largest or None, count)

    def _non_finite(
        self, path: Path, nans: list[bool], infinities: list[bool], count: int = 0
    ) -> Iterator[ValueDifference]:
        if any(nans) or (any(infinities) and not self._filters.allows_infinity(path)):
            a, b = (
                "NaN" if has_nan else "infinity" if has_infinity else "finite values"
                for has_nan, has_infinity in zip(nans, infinities, strict=True)
            )
            yield ValueDifference(path, "non_finite", a, b, math.inf, count)


def _unreadable(path: Path, error: Exception, side: int) -> ValueDifference:
    a, b = (error_text(error) if index == side else "-" for index in range(2))
    return ValueDifference(path, "unreadable", a, b)


def _words(leaf: object, sign: Signature | bool) -> str:
    if isinstance(sign, Signature):
        return f"an array of {sign.dtype} with shape {sign.shape}"
    if leaf is _ABSENT:
        return "nothing"
    return checks.brief(leaf) if sign else f"{type(leaf).__name__}, which may hide arrays"


def _length(piece: values.Piece) -> int:
    name, data = piece
    return data[2] // values.WIDTHS[name] if isinstance(data, tuple) else len(data)


def _exact_distance(a: Any, b: Any) -> tuple[int, float]:
    import numpy as np

    if a.dtype.kind in "mM":
        a, b = a.view(np.int64), b.view(np.int64)
    if {a.dtype.kind, b.dtype.kind} & set("OSUT"):
        # Each format has its own kind of string.
        pairs = zip(map(_as_bytes, a.tolist()), map(_as_bytes, b.tolist()), strict=True)
        return sum(x is not y and (x == y) is not True for x, y in pairs), 0.0
    a, b = a[unequal := a != b], b[unequal]
    if not len(a):
        return 0, 0.0
    # Large integers that differ may be one float.
    return len(a), np.abs(a.astype(float) - b.astype(float)).max(initial=1).item()


def _complex_distance(a: Any, b: Any, rtol: float, atol: float) -> tuple[int, float]:
    """Their parts come in turns. The tolerance is about the modulus, as NumPy's is."""
    a, b = (parts.astype(float).view(complex) for parts in (a, b))
    gaps = abs(a - b)
    gaps = gaps[gaps > atol + rtol * abs(b)]
    return len(gaps), gaps.max(initial=0).item()


def _as_bytes(item: object) -> object:
    return item.encode("utf-8", "surrogatepass") if isinstance(item, str) else item


def _have_same_bytes(a: str, b: str) -> bool:
    with open(a, "rb") as left, open(b, "rb") as right:
        while (block := left.read(1 << 20)) == right.read(1 << 20):
            if not block:
                return True
    return False
