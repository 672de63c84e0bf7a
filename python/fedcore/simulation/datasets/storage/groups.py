"""Groups rows by their client id or label, without moving them."""

import dataclasses
import functools
import itertools
import sys
from typing import Any

import numpy as np

from fedcore.program.sources import spellings
from fedcore.runtime.sequences.tensors import spans
from fedcore.simulation.datasets.storage import cells
from fedcore.simulation.datasets.storage.cells import Origin
from fedcore.types.arrays import Array

_KEY = "a string or an integer"
_AS_TEXT = "To group by such values, convert them with .astype(str)."
_INT64_END = 2**63
_MOST_PADDING = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Groups:
    """Group `i` is called `keys[i]`, and has the rows `order[starts[i]:][:counts[i]]`."""

    # Sorted and distinct: integers, or strings of NumPy's or Python's own.
    keys: Array
    starts: Array
    counts: Array
    # None if the rows are in order already.
    order: Array | None

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def has_integer_keys(self) -> bool:
        return self.keys.dtype.kind in "iu"

    @functools.cached_property
    def largest(self) -> int:
        return int(self.counts.max(initial=0))

    def subset(self, positions: Array) -> "Groups":
        kept = np.sort(positions)
        return Groups(self.keys[kept], self.starts[kept], self.counts[kept], self.order)

    def renumbered(self, rows: Array) -> "Groups":
        """With `rows[i]` in place of row `i`."""
        return dataclasses.replace(self, order=rows if self.order is None else rows[self.order])

    def find(self, key: Any) -> int | None:
        """The position of the group called `key`."""
        if isinstance(key, bool) or not isinstance(key, int if self.has_integer_keys else str):
            return None
        if not self.keys[:1].item() <= key <= self.keys[-1:].item():
            return None
        # In the keys' own dtype, since NumPy would otherwise convert them all.
        position = int(np.searchsorted(self.keys, np.array(key, self.keys.dtype)))
        return position if self.keys[position : position + 1].tolist() == [key] else None

    def rows(
        self, positions: Array, most: int = sys.maxsize, streams: Array | None = None
    ) -> Array:
        """The first `most` rows of the groups at `positions`, end to end.

        With `streams`, each group's rows are first shuffled by its own.
        """
        return spans(self.starts[positions], self.counts[positions], self.order, most, streams)


def group_rows(column: Any, origin: Origin, allow_bool: bool = False) -> Groups:
    """Groups the rows that have equal values in `column`, keeping their order."""
    values = cells.as_scalars(column, origin, _KEY)
    if values.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{origin.name}: expected {_KEY} for each row, found an array of shape {values.shape}."
        )
    if not len(values):
        raise ValueError(f"{origin.name}: expected at least one row, found none.")
    # pandas' are an index. Polars' come with no codes.
    categories: Any = getattr(getattr(column, "dtype", None), "categories", None)
    if hasattr(categories, "get_loc") and set(map(type, names := categories.tolist())) == {str}:
        # Each name is then read once, and not once for each row.
        values = _fixed_width(names, np.array(names, object))[
            getattr(column, "array", column).codes
        ]
    values = _strings_or_integers(values.reshape(-1), origin, allow_bool)
    if values.dtype.kind in "iu":
        codes = values
    else:
        codes = _object_codes(values) if values.dtype == object else _text_codes(values)
    order, ordered = _stable_sort(codes)
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    keys = values[starts if order is None else order[starts]]
    if keys.dtype.kind not in "iu":
        _check_spellings(keys, values, origin)
    return Groups(keys, starts, np.diff(starts, append=len(values)), order)


def _check_spellings(keys: Array, values: Array, origin: Origin) -> None:
    """`keys` are the distinct strings among the rows' `values`."""
    if keys.dtype != object and _are_plain(keys):
        return
    texts = keys.tolist()
    if any(map(_is_blank, texts)):
        blank = cells.where_true(_is_blank, values.tolist())
        origin.refuse_missing(blank, "a string that is not blank")
    if pair := spellings.two_of_one(texts):
        first, second = map(values.tolist().index, pair)
        expected = f"{pair[0]!a}, as in {origin.row(first)}"
        raise ValueError(origin.mismatch(second, expected, ascii(pair[1]), spellings.advice(*pair)))


def _is_blank(text: str) -> bool:
    return not text.strip(spellings.UNSEEN)


def _are_plain(strings: Array) -> bool:
    """Whether NumPy's strings are all ASCII, with a visible character at each end."""
    codes = _characters(strings)
    lasts = codes[np.arange(len(codes)), np.char.str_len(strings) - 1]
    return bool(codes.max() < 128 and min(codes[:, 0].min(), lasts.min()) > ord(" "))


def _characters(strings: Array) -> Array:
    native = np.ascontiguousarray(strings, strings.dtype.newbyteorder("="))
    return native.view(np.uint32).reshape(len(strings), -1)


def _strings_or_integers(values: Array, origin: Origin, allow_bool: bool) -> Array:
    kind = values.dtype.kind
    if kind in "iu":
        return values if kind == "u" and values.itemsize == 8 else values.astype(np.int64)
    if kind == "b" and allow_bool:
        return values.astype(np.int64)
    if kind == "U":
        return values
    if kind == "f":
        return _whole_numbers(values, origin)
    if kind in "OS":
        return _from_objects(values.astype(object, copy=False), origin, allow_bool)
    raise TypeError(
        f"{origin.name}: expected strings or integers, found {values.dtype}. {_AS_TEXT}"
    )


def _whole_numbers(values: Array, origin: Origin) -> Array:
    origin.refuse_missing(np.isnan(values), _KEY)
    exact_below = 2.0 ** min(np.finfo(values.dtype).nmant + 1, 63)
    rounded = f"A {values.dtype} this large may have been rounded: read it as an integer or text."
    for wrong, advice in (
        (np.floor(values) != values, _AS_TEXT),
        (abs(values) >= exact_below, rounded),
    ):
        if wrong.any():
            row = int(wrong.argmax())
            raise ValueError(origin.mismatch(row, _KEY, cells.describe(values[row]), advice))
    return values.astype(np.int64)


def _from_objects(values: Array, origin: Origin, allow_bool: bool) -> Array:
    items = values.tolist()
    classes = set(map(type, items))
    if classes == {str}:
        return _fixed_width(items, values)
    if all(issubclass(found, str | bytes) for found in classes):
        return np.array([_text(item, row, origin) for row, item in enumerate(items)], object)
    if classes != {int}:
        origin.refuse_missing(cells.where_true(cells.is_missing, items), _KEY)
        _check_one_kind(items, origin, allow_bool)
        floats = [item if isinstance(item, float | np.floating) else 0.0 for item in items]
        _whole_numbers(np.array(floats), origin)
        items = list(map(int, items))
    low, high = min(items), max(items)
    if low >= -_INT64_END and high < (_INT64_END if low < 0 else 2 * _INT64_END):
        return np.array(items, np.int64 if high < _INT64_END else np.uint64)
    extreme = low if low < -_INT64_END else high
    expected = "an integer of at most 64 bits"
    raise ValueError(origin.mismatch(items.index(extreme), expected, str(extreme), _AS_TEXT))


def _fixed_width(items: list[str], values: Array) -> Array:
    """NumPy's strings, which group faster, unless they would be mostly padding or lose a NUL."""
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    if not 0 < lengths.max() <= _MOST_PADDING * lengths.mean():
        return values
    text = values.astype(f"U{lengths.max()}")
    return text if np.array_equal(np.char.str_len(text), lengths) else values


def _check_one_kind(items: list[Any], origin: Origin, allow_bool: bool) -> None:
    is_text = isinstance(items[0], str | bytes)
    for row, item in enumerate(items):
        is_number = isinstance(item, int | float | np.integer | np.floating)
        if isinstance(item, bool | np.bool_):
            is_number = allow_bool
        if not is_number and not isinstance(item, str | bytes):
            raise TypeError(origin.mismatch(row, _KEY, cells.describe(item), _AS_TEXT))
        if is_number == is_text:
            expected = f"{'a string' if is_text else 'an integer'}, as in {origin.row(0)}"
            advice = "Whether 1 and '1' are the same is unclear: convert all to one type."
            raise TypeError(origin.mismatch(row, expected, cells.describe(item), advice))


def _text(item: str | bytes, row: int, origin: Origin) -> str:
    try:
        return item.decode() if isinstance(item, bytes) else str.__str__(item)
    except UnicodeDecodeError:
        raise ValueError(origin.mismatch(row, "UTF-8 text", cells.describe(item))) from None


def _object_codes(values: Array) -> Array:
    """Integers that are ordered as the Python strings `values` are."""
    first_rows: dict[str, int] = {}
    firsts = map(first_rows.setdefault, values.tolist(), itertools.count())
    first_of_row = np.fromiter(firsts, np.int64, len(values))
    distinct = list(first_rows)
    in_order = np.array(sorted(range(len(distinct)), key=distinct.__getitem__))
    ranks = np.empty(len(values), np.int64)
    ranks[np.fromiter(first_rows.values(), np.int64)[in_order]] = np.arange(len(distinct))
    return ranks[first_of_row]


def _text_codes(values: Array) -> Array:
    """The same for NumPy's strings, which it sorts slowly: their characters become digits."""
    characters = _characters(values)
    codes, end = np.zeros(len(values), np.int64), 1
    lows, highs = characters.min(axis=0).tolist(), characters.max(axis=0).tolist()
    for digits, low, high in zip(characters.T, lows, highs, strict=True):
        base = high - low + 1
        if end * base >= _INT64_END:
            distinct, codes = np.unique(codes, return_inverse=True)
            end = len(distinct)
            examples = np.empty(end, values.dtype)
            examples[codes] = values
            # Random ids differ early, and then the other characters decide nothing.
            if np.array_equal(examples[codes], values):
                break
        if base > 1:
            codes *= base
            codes += digits - np.uint32(low)
            end *= base
    return codes


def _stable_sort(codes: Array) -> tuple[Array | None, Array]:
    """The order of the rows, or None if it is theirs, and values that change where theirs do."""
    if (codes[:-1] <= codes[1:]).all():
        return None, codes
    row_bits = len(codes).bit_length()
    low = codes.min()
    if (int(codes.max()) - int(low)) << row_bits >= _INT64_END:
        low, codes = 0, np.unique(codes, return_inverse=True)[1]
    # Sorting numbers that end in their row is several times faster than a stable argsort.
    tagged = (codes - low).astype(np.int64, copy=False) << row_bits
    tagged |= np.arange(len(codes))
    tagged.sort()
    return tagged & ((1 << row_bits) - 1), tagged >> row_bits
