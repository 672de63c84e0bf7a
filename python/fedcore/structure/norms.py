"""What the candidates' norms and hashes say, once all have been read. They go by position."""

import collections
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from fedcore.structure.differences import Difference

Findings: TypeAlias = list[tuple[Difference, Sequence[int]]]

# Of two candidates, neither is the odd one.
FEWEST = 3


def norms(walked: dict[str, Any], found: Findings) -> dict[int, float]:
    """Of those whose values could all be read, and are finite."""
    spoilt = ("non_finite", "unreadable", "container", "length")
    unknown = {n for difference, positions in found if difference.kind in spoilt for n in positions}
    squares = collections.defaultdict(float, enumerate(total for total, _ in walked["totals"]))
    return {n: math.sqrt(squares[n]) for n in range(walked["total"]) if n not in unknown}


def above(norms: dict[int, float], limit: float) -> Findings:
    return _worst_first("norm", f"a norm of at most {limit:g}", norms, lambda x: x - limit)


def outliers(norms: dict[int, float], factor: float) -> Findings:
    if len(norms) < FEWEST:
        return []
    ordered = sorted(norms.values())
    median = (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2

    def excess(norm: float) -> float:
        small, large = sorted((norm, median))
        return large / small - factor if small else large

    return _worst_first("outlier", f"a norm within {factor:g}x of {median:.6g}", norms, excess)


def _worst_first(
    kind: str, expected: str, norms: dict[int, float], excess: Callable[[float], float]
) -> Findings:
    groups = collections.defaultdict(list)
    for position in sorted(norms, key=lambda position: -excess(norms[position])):
        if excess(norms[position]) > 0:
            groups[f"a norm of {norms[position]:.6g}"].append(position)
    return [(Difference((), kind, expected, found), sorted(n)) for found, n in groups.items()]


def duplicates(
    norms: dict[int, float], walked: dict[str, Any], names: Sequence[Hashable]
) -> Findings:
    alike = collections.defaultdict(list)
    for position, (_, digest) in enumerate(walked["totals"]):
        if digest and position in norms:
            alike[digest].append(position)
    return [
        (Difference((), "duplicate", "values of its own", f"those of {names[first]}"), copies)
        for first, *copies in alike.values()
        if copies
    ]
