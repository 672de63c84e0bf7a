"""Gives the metrics of training and of evaluation one name."""

from collections.abc import Mapping, Sequence

from fedcore import checks
from fedcore.arrays.typing import Metrics
from fedcore.program import values
from fedcore.types.nests import Where


def extract_and_rewrap_metrics(
    metrics_structure: Mapping[str, Metrics], *, path: Sequence[str]
) -> Mapping[str, Metrics]:
    """A copy of nested mappings, with the entry at `path` moved to the top as `model_metrics`.

    Raises:
        KeyError: If there is no such entry.
    """
    if isinstance(path, str):
        raise checks.mismatch("path", "a sequence of names", repr(path))
    if not path:
        raise checks.invalid("path", "at least one name", "none")
    rest, entry = _without(metrics_structure, list(path), Where("metrics_structure"))
    return values.rebuild(rest, [*rest.items(), ("model_metrics", entry)])


def _without(
    metrics: object, path: list[str], where: Where
) -> tuple[Mapping[str, Metrics], Metrics]:
    name, *deeper = path
    if not isinstance(metrics, Mapping) or name not in metrics:
        found = list(metrics) if isinstance(metrics, Mapping) else metrics
        raise KeyError(checks.message(where, f"the key {name!r}", checks.brief(found)))
    rest = dict(metrics)
    if deeper:
        rest[name], entry = _without(rest[name], deeper, where.field(name))
    else:
        entry = rest.pop(name)
    return values.rebuild(metrics, list(rest.items())), entry
