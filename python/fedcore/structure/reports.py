"""What `validate` and `compare` found, for a terminal, a notebook and other programs."""

import collections
import dataclasses
import math
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from fedcore import _core
from fedcore.structure import page
from fedcore.structure.differences import Difference, StructureError
from fedcore.structure.escaping import printable, tagged

_ROWS_SHOWN = 10
_NAMES_SHOWN = 3
_MAX_CELL = 110
# Gravest first. Any other kind comes before the last of these, since names are often harmless.
_GRAVITY = {
    "non_finite": 0,
    **dict.fromkeys(("empty", "unreadable", "no_file", "opaque"), 1),
    **dict.fromkeys(("value", "norm", "outlier"), 2),
    **dict.fromkeys(("zero", "duplicate"), 3),
    **dict.fromkeys(("missing", "extra", "name", "order"), 5),
}


def gravity(difference: Difference) -> int:
    return _GRAVITY.get(difference.kind, 4)


@dataclasses.dataclass(frozen=True, slots=True)
class DifferenceGroup:
    """A difference, in which `a` is the reference's side, and the candidates that have it."""

    difference: Difference
    candidates: tuple[Hashable, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class ValueDifference(Difference):
    """A difference that `compare` found.

    Attributes:
        max_error: The largest absolute gap among numbers that are not close, or else `None`.
        count: How many values are not close.
    """

    max_error: float | None = None
    count: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Skipped:
    """Something that was not checked, why, and in which `candidates` if not in all."""

    name: str
    reason: str
    candidates: tuple[Hashable, ...] = ()


class _Report:
    """A headline, a table of the gravest findings, and notes."""

    skipped: tuple[Skipped, ...]

    @property
    def ok(self) -> bool:
        """Whether there are no findings."""
        return not self._findings()

    def __bool__(self) -> bool:
        return self.ok

    def raise_if_failed(self) -> None:
        """Raises a `StructureError` that shows this report, unless it is `ok`."""
        if not self.ok:
            error = StructureError(str(self))
            error.differences = [group.difference for group in self._shown()]
            raise error

    def to_records(self) -> list[dict[str, Any]]:
        """A dict of plain values for each finding, for `json.dumps` or `pandas.DataFrame`."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """All of the report in plain values, as `--json` prints it."""
        skipped = [
            {"name": x.name, "reason": x.reason, "candidates": list(map(_plain, x.candidates))}
            for x in self.skipped
        ]
        return {"ok": self.ok, **self._fields(), "skipped": skipped, "hints": self.hints()}

    def hints(self) -> list[str]:
        """Sentences on what may explain the findings."""
        differences = [group.difference for group in self._findings()]
        hints = [*_prefix_hint(differences)]
        if any(difference.kind == "opaque" for difference in differences):
            hints.append("`register_container` opens a class of your own.")
        return hints

    def __repr__(self) -> str:
        rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([self._headline(), *table, *self._notes()])

    def _repr_html_(self) -> str:
        rows = [tagged("td" if n else "th", row) for n, row in enumerate(self._table())]
        table = f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>" * bool(rows)
        body = tagged("p", [self._headline()]) + table + tagged("p", self._notes())
        # Notebooks would take the text between dollar signs for a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'

    def _findings(self) -> Sequence[DifferenceGroup]:
        raise NotImplementedError

    def _fields(self) -> dict[str, Any]:
        raise NotImplementedError

    def _headline(self) -> str:
        raise NotImplementedError

    def _table(self) -> list[tuple[str, ...]]:
        raise NotImplementedError

    def _shown(self) -> list[DifferenceGroup]:
        """Each kind gets a row, and then each candidate, before any gets a second."""
        findings, kinds, named, ranks = self._findings(), set(), set[Hashable](), []
        for group in findings:
            kind = group.difference.kind
            ranks.append((kind in kinds, named.issuperset(group.candidates)))
            kinds.add(kind)
            named.update(group.candidates)
        chosen = sorted(range(len(findings)), key=ranks.__getitem__)[:_ROWS_SHOWN]
        return [findings[index] for index in sorted(chosen)]

    def _notes(self) -> list[str]:
        hidden = len(self._findings()) - _ROWS_SHOWN
        notes = [f"Differences that are not shown: {hidden:,}."] * (hidden > 0) + self.hints()
        by_reason = collections.defaultdict(list)
        for skipped in self.skipped:
            by_reason[skipped.reason].append(skipped.name)
        notes += [f"Skipped {_some(names)}: {reason}." for reason, names in by_reason.items()]
        return list(map(printable, notes))


@dataclasses.dataclass(frozen=True, repr=False)
class ValidationReport(_Report):
    """The result of `validate`. A candidate goes by its name or path, or else by its position.

    Attributes:
        total: How many candidates were checked.
        failed: Those with any difference, in their order.
        groups: Each distinct difference, gravest first and then commonest first. One without
            candidates is a fault of the reference, or says that there was nothing to check.
        skipped: What was not checked.
        norms: Each candidate's norm, if norms were asked for. It is NaN where none could be taken.
    """

    total: int
    failed: tuple[Hashable, ...]
    groups: tuple[DifferenceGroup, ...]
    skipped: tuple[Skipped, ...] = ()
    norms: Mapping[Hashable, float] = dataclasses.field(default_factory=dict, compare=False)

    def to_records(self) -> list[dict[str, Any]]:
        """A dict of plain values for each group, for `json.dumps` or `pandas.DataFrame`."""
        return [
            {
                "count": len(group.candidates),
                "path": list(map(_plain, group.difference.path)),
                "kind": group.difference.kind,
                "expected": group.difference.a,
                "found": group.difference.b,
                "candidates": list(map(_plain, group.candidates)),
            }
            for group in self.groups
        ]

    def to_html(self) -> str:
        """A whole page. With `keep_norms` it has a row for each candidate, and a plot of norms."""
        return page.render(self)

    def _findings(self) -> Sequence[DifferenceGroup]:
        return self.groups

    def _fields(self) -> dict[str, Any]:
        fields = {"total": self.total, "failed": list(map(_plain, self.failed))}
        norms = {str(name): _finite(norm) for name, norm in self.norms.items()}
        return {**fields, "groups": self.to_records(), "norms": norms}

    def _headline(self) -> str:
        if not self.total:
            return "There were no candidates."
        differ = f"{len(self.failed):,} of {self.total:,} candidates differ from the reference"
        is_sound = all(group.candidates for group in self.groups)
        return f"{differ}." if is_sound else f"The reference is at fault, and {differ}."

    def _table(self) -> list[tuple[str, ...]]:
        rows = [
            (f"{len(group.candidates):,}", *_cells(group.difference), _some(group.candidates))
            for group in self._shown()
        ]
        return rows and [("count", "path", "kind", "expected", "found", "candidates"), *rows]


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(_Report):
    """The result of `compare`.

    Attributes:
        total: How many leaves both sides have.
        differences: Gravest first, and then by `max_error`, the weights' before other files'.
        skipped: What was not compared.
    """

    total: int
    differences: tuple[ValueDifference, ...]
    skipped: tuple[Skipped, ...] = ()

    def to_records(self) -> list[dict[str, Any]]:
        """A dict of plain values for each difference, for `json.dumps` or `pandas.DataFrame`."""
        return [
            {
                "path": list(map(_plain, each.path)),
                **{name: getattr(each, name) for name in ("kind", "a", "b", "count")},
                "max_error": _finite(each.max_error),
            }
            for each in self.differences
        ]

    def _findings(self) -> Sequence[DifferenceGroup]:
        return [DifferenceGroup(difference, ()) for difference in self.differences]

    def _fields(self) -> dict[str, Any]:
        return {"total": self.total, "differences": self.to_records()}

    def _headline(self) -> str:
        return f"Leaves compared: {self.total:,}. Differences: {len(self.differences):,}."

    def _table(self) -> list[tuple[str, ...]]:
        rows = [_cells(group.difference) for group in self._shown()]
        return rows and [("path", "kind", "A", "B"), *rows]


def _prefix_hint(differences: Sequence[Difference]) -> Iterable[str]:
    """If one prefix turns most missing names into extra ones, or the other way round."""
    missing, extra = (
        {".".join(map(str, each.path)): each.path for each in differences if each.kind == kind}
        for kind in ("missing", "extra")
    )
    explained = collections.Counter[str]()
    for longer, shorter in (extra, missing), (missing, extra):
        for name, path in longer.items():
            # It starts the whole name, or the last key.
            for start in {0, len(name) - len("".join(map(str, path[-1:])))}:
                ends = [at + 1 for at in range(start, len(name))[:200] if name[at] in "./"]
                explained.update(name[start:n] for n in ends if name[:start] + name[n:] in shorter)
    for prefix, count in explained.most_common(1):
        if 2 * count > min(len(missing), len(extra)):
            yield (
                f"The prefix {prefix!r} explains {2 * count:,} of the differences: "
                "give it to strip_prefixes, or --strip-prefix."
            )


def _cells(found: Difference) -> tuple[str, ...]:
    place = _core.format_path(found.path) or "top level"
    return tuple(map(_cell, (place, found.kind, found.a, found.b.removeprefix("ValueError: "))))


def _some(names: Sequence[Hashable]) -> str:
    shown, more = [_cell(str(name)) for name in names[:_NAMES_SHOWN]], len(names) - _NAMES_SHOWN
    return ", ".join(shown) + f" and {more:,} more" * (more > 0)


def _cell(text: str) -> str:
    if len(text) > _MAX_CELL:
        text = f"{text[: _MAX_CELL // 2]}...{text[-_MAX_CELL // 2 :]}"
    return printable(text)


def _finite(number: float | None) -> float | None:
    """JSON has no NaN and no infinity."""
    return number if number is not None and math.isfinite(number) else None


def _plain(name: Any) -> object:
    if name is None or type(name) in (bool, int, str):
        return name
    # NumPy's integers are no `int`s.
    return operator.index(name) if hasattr(name, "__index__") else str(name)
