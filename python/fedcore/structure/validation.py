"""Many nests or checkpoints against one reference."""

import collections
import itertools
import math
import os
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fedcore import _core, checks
from fedcore.structure import by_name
from fedcore.structure import norms as across
from fedcore.structure.differences import Difference
from fedcore.structure.files.checkpoint import Checkpoint
from fedcore.structure.files.search import Search
from fedcore.structure.filters import Filters, Patterns, dotted
from fedcore.structure.inspection import Failure
from fedcore.structure.reports import DifferenceGroup, Skipped, ValidationReport, gravity
from fedcore.structure.sides import is_on_disk

# These hold all their candidates at once, so the values of several can be read together.
_HOLDERS = (list, tuple, dict, collections.OrderedDict)


class _Wishes(NamedTuple):
    """As in rust/bindings/src/structure/validation/values.rs."""

    norms: bool = False
    zeros: bool = False
    hashes: bool = False
    last_weight: int = sys.maxsize


def validate(
    reference: object,
    candidates: Iterable[object] | Mapping[Any, object] | os.PathLike[str],
    *,
    check_finite: bool = False,
    max_norm: float | None = None,
    outlier_factor: float | None = None,
    check_zeros: bool = False,
    check_duplicates: bool = False,
    keep_norms: bool = False,
    ignore: Patterns = (),
    strip_prefixes: Patterns = (),
    any_float: bool = False,
    tied: bool | Mapping[str, Patterns] = False,
    allow_infinite: Patterns = (),
    progress: bool = False,
) -> ValidationReport:
    """Checks the names, dtypes and shapes of many nests or checkpoints, and groups what is wrong.

    Nests in memory must have matching containers, as in `diff`. With a checkpoint, `ignore`,
    `strip_prefixes` or `tied`, leaves are matched by names like `layers.0.w` instead, whatever
    holds them. A container with over 10,000 more children than the reference's is reported by its
    length alone, and a reference may have 2,000,000 containers and leaves.

    Args:
        reference: A nest of arrays or specs, a fedcore type, or a checkpoint or its path. An
            unknown size takes any size. A struct type takes any container with its names in any
            order, or one of its length with no names. A placed type stands for one member.
        candidates: An iterable of nests or checkpoints, which is read once, or a mapping from
            names to them. A path, or a list of paths, is searched for checkpoints. What a
            candidate raises is a finding. What the iterable itself raises comes through, so to
            load candidates that may fail, give a mapping that loads in its `__getitem__`.
        check_finite: Read the values and verify the checksums, and report NaN and infinity. A null
            in a column of floats counts as NaN. The next five arguments each imply this one, and
            are about the weights, not a folder's other files.
        max_norm: Report a candidate whose float arrays, taken together, have a larger L2 norm.
        outlier_factor: Report one whose norm is over so many times the median, or as far below it.
        check_zeros: Report each array of floats that holds only zeros.
        check_duplicates: Report a candidate whose arrays have the bits of an earlier one's.
        keep_norms: Fill the report's `norms`, even if no other argument needs them.
        ignore: Shell patterns for the names of leaves or files. Each also covers all below it.
        strip_prefixes: These are taken off the start of every key, on both sides.
        any_float: Let any dtype of floats stand for any other.
        tied: With `True`, a tensor may be absent if on the other side it shares its memory with one
            that is present. A mapping like `{"lm_head.weight": "wte.weight"}` names more pairs;
            a list in it ties several to one.
        allow_infinite: Patterns for the leaves that may hold infinity, such as masks.
        progress: Show a progress bar, if the standard error is a terminal.

    Examples:
        >>> updates = [{"w": np.ones(3)}, {"w": np.ones(4)}]
        >>> report = tff.structure.validate({"w": np.zeros(3)}, updates)
        >>> report.failed, str(report.groups[0].difference)
        ((1,), "['w']: shape: [3] vs [4]")
    """
    filters = Filters(ignore, strip_prefixes, any_float, tied, allow_infinite)
    if max_norm is not None:
        checks.number(max_norm, "max_norm", lambda x: x >= 0, "a number, 0 or more")
    if outlier_factor is not None:
        checks.number(outlier_factor, "outlier_factor", lambda x: x > 1, "a number above 1")
    wants_norms = bool(keep_norms) or max_norm is not None or outlier_factor is not None
    wishes = _Wishes(wants_norms, bool(check_zeros), bool(check_duplicates))
    run = _Run(reference, filters, wishes if check_finite or any(wishes[:3]) else None)
    walked, found = run.walk(run.take(candidates), progress)
    names = run.names if run.names is not None else range(walked["total"])
    norms = across.norms(walked, found) if wants_norms or check_duplicates else {}
    found += across.above(norms, max_norm) if max_norm is not None else []
    if outlier_factor is not None:
        found += across.outliers(norms, outlier_factor)
        if len(norms) < across.FEWEST:
            run.skipped["outliers", f"they need {across.FEWEST} candidates that can be read"] = []
    found += across.duplicates(norms, walked, names) if check_duplicates else []
    found.sort(key=lambda finding: gravity(finding[0]))

    def named(positions: Iterable[int]) -> tuple[Hashable, ...]:
        return tuple(positions if run.names is None else map(names.__getitem__, positions))

    return ValidationReport(
        walked["total"],
        named(sorted(set[int]().union(*(positions for _, positions in found)))),
        tuple(DifferenceGroup(difference, named(positions)) for difference, positions in found),
        tuple(Skipped(*what, named(positions)) for what, positions in run.skipped.items()),
        {name: norms.get(n, math.nan) for n, name in enumerate(names)} if wants_norms else {},
    )


class _Run:
    """Takes what the user gave to the Rust walk, and its findings back."""

    def __init__(self, reference: object, filters: Filters, wishes: _Wishes | None) -> None:
        self.names: list[Hashable] | None = None
        # By what and why. No positions stand for all candidates.
        self.skipped: dict[tuple[str, str], list[int]] = {}
        self._reference, self._filters, self._wishes = reference, filters, wishes
        self._by_name: by_name.Reference | None = None
        self._found_on_disk: set[str] = set()
        if wishes is None:
            self._skip({"values": "read only with check_finite, or --finite"})
        if filters.need_names or is_on_disk(reference):
            self._go_by_name()

    def take(self, candidates: Any) -> Iterable[object]:
        """The candidates themselves, with their names put aside. A list if all are at hand."""
        if isinstance(candidates, os.PathLike | str):
            if isinstance(candidates, str) and not os.path.lexists(candidates):
                raise _not_candidates(checks.brief(candidates))
            candidates = [candidates]
        elif isinstance(candidates, bytes | Checkpoint):
            raise _not_candidates(type(candidates).__name__)
        try:
            items = iter(candidates)
        except TypeError as error:
            raise _not_candidates(type(candidates).__name__) from error
        if type(candidates) not in _HOLDERS:
            items = self._loaded(candidates, items) if isinstance(candidates, Mapping) else items
            first = list(itertools.islice(items, 1))
            if any(map(is_on_disk, first)):
                self._go_by_name()
                if self.names is None and not isinstance(first[0], Checkpoint):
                    return self._named_by_path(_chained(first, items))
            return _chained(first, items)
        held = list(candidates)
        if isinstance(candidates, Mapping):
            self.names, held = list(candidates), list(candidates.values())
        classes = set(map(type, held))
        # Text among nests is a bad candidate, and no path.
        if held and all(issubclass(each, str | os.PathLike) for each in classes):
            reference = self._go_by_name()
            return held if self.names else self._searched(held, reference.side.checkpoint)
        if Checkpoint in classes:
            self._go_by_name()
        return held

    def walk(
        self, candidates: Iterable[object], progress: bool
    ) -> tuple[dict[str, Any], across.Findings]:
        named, wishes = self._by_name, self._wishes
        nest = named.nest if named else self._reference
        held = candidates if isinstance(candidates, list) else None
        records = [] if wishes is None else self._faults_of_reference(nest, held or [])
        if named and wishes:
            wishes = wishes._replace(last_weight=len(named.side.weights.leaves))
        if progress and sys.stderr.isatty():
            import tqdm

            candidates = tqdm.tqdm(candidates, unit="checkpoint", leave=False)
        if named or held is None:
            candidates = map(self._prepared, itertools.count(), candidates)
        # An open checkpoint may be all in memory, so only one is open at a time.
        are_held = held is not None and not (named and any(map(is_on_disk, held)))
        walked = _core.validate(nest, candidates, are_held, self._filters.any_float, wishes)
        found: across.Findings = []
        if not walked["total"]:
            found.append((Difference((), "empty", "a candidate", "no candidates"), ()))
        # An optimizer's tensors make up for no weights.
        if not walked["has_arrays"] or (named and not named.side.weights.leaves):
            found.append((Difference((), "empty", "a tensor", "no tensors in the reference"), ()))
        for *record, positions in [*records, *walked["groups"]]:
            finding = Difference(*record), positions
            if (told := named.finding(*finding) if named else finding) is not None:
                found += [told] * (not self._is_allowed(told[0]))
        return walked, found

    def _go_by_name(self) -> by_name.Reference:
        if self._by_name is None:
            reads_values = self._wishes is not None
            self._by_name = by_name.Reference(self._reference, self._filters, reads_values)
            self._skip(self._by_name.side.skipped)
        return self._by_name

    def _searched(self, paths: list[Any], reference: Checkpoint | None) -> list[str]:
        search = Search(reference, self._filters.ignores)
        found = list(dict.fromkeys(x for path in paths for x in search.find(os.fspath(path))))
        self.names, self._found_on_disk = [*found], set(map(os.path.abspath, found))
        self._skip(search.skipped)
        return found

    def _loaded(self, candidates: Mapping[Any, object], keys: Iterator[Any]) -> Iterator[object]:
        self.names = []
        for key in keys:
            self.names.append(key)
            try:
                yield candidates[key]
            except Exception as error:  # It is a finding.
                yield Failure(error)

    def _named_by_path(self, paths: Iterator[object]) -> Iterator[object]:
        self.names = []
        for position, path in enumerate(paths):
            self.names.append(os.fspath(path) if isinstance(path, str | os.PathLike) else position)
            yield path

    def _faults_of_reference(self, nest: object, held: list[object]) -> list[Any]:
        named = self._by_name
        if any(each is self._reference or (named and named.is_at(each)) for each in held):
            return []  # It will be read as a candidate.
        # One in memory may be made of specs, which have no values.
        kinds = ("non_finite", "unreadable") if is_on_disk(self._reference) else ("non_finite",)
        groups = _core.validate(nest, [nest], True, False, _Wishes())["groups"]
        return [(*x[:3], f"{x[3]}, in the reference", ()) for x in groups if x[1] in kinds]

    def _prepared(self, position: int, candidate: object) -> object:
        if self._by_name is not None:
            nest, side = self._by_name.candidate(candidate, position)
        elif isinstance(candidate, Checkpoint):
            nest, side = by_name.among_nests(candidate, self._filters, self._wishes is not None)
        else:
            return candidate
        if side is not None:
            root = side.checkpoint.path if side.checkpoint is not None else ""
            for name, why in side.skipped.items():
                # What one candidate leaves out may be another.
                is_checked = os.path.join(root, name.partition("/")[0]) in self._found_on_disk
                if not is_checked and self.skipped.get((name, why)) != []:
                    self.skipped.setdefault((name, why), []).append(position)
        return nest

    def _is_allowed(self, found: Difference) -> bool:
        is_infinite = found.kind == "non_finite" and found.b.startswith("infinity")
        if is_allowed := is_infinite and self._filters.allows_infinity(found.path):
            self._skip({dotted(found.path): "infinity is allowed in it"})
        return is_allowed

    def _skip(self, skipped: Mapping[str, str]) -> None:
        self.skipped.update({what: [] for what in skipped.items()})


def _chained(first: list[object], rest: Iterator[object]) -> Iterator[object]:
    """Unlike `itertools.chain`, it does not keep the first alive."""
    while first:
        yield first.pop()
    yield from rest


def _not_candidates(found: str) -> TypeError:
    expected = "an iterable of nests, a mapping from names to nests, or a path that exists"
    return checks.mismatch("candidates", expected, found)
