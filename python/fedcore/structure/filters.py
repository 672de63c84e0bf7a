"""Leaves by name, and the filters that `validate` and `compare` share."""

import collections
import dataclasses
import fnmatch
import functools
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

from fedcore import _core, checks
from fedcore.structure import values

Path: TypeAlias = tuple[Hashable, ...]
Patterns: TypeAlias = str | Iterable[str]

# PyTorch's schedulers and Lightning's callbacks keep infinity in these, for "nothing better yet".
_NO_SCORE_YET = re.compile(r"(.*scheduler.*\.(best|mode_worse)|callbacks\..*\.kth_value)")


@dataclasses.dataclass
class Named:
    """A nest's leaves by names like `layers.0.w`, which are the same in any format."""

    leaves: dict[str, Any]
    # Of those whose path is not just their name.
    paths: dict[str, Path] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)

    def path(self, name: str) -> Path:
        return self.paths.get(name, (name,))


class Filters:
    def __init__(
        self,
        ignore: Patterns,
        strip_prefixes: Patterns,
        any_float: bool,
        tied: bool | Mapping[str, Patterns],
        allow_infinite: Patterns,
    ) -> None:
        self._ignored = _pattern(_texts(ignore, "ignore"))
        self._infinite = _pattern(_texts(allow_infinite, "allow_infinite"))
        prefixes = sorted(_texts(strip_prefixes, "strip_prefixes"), key=len, reverse=True)
        self._prefixes = prefixes and re.compile(f"^(?:{'|'.join(map(re.escape, prefixes))})+")
        self.any_float = checks.flag(any_float, "any_float")
        if not isinstance(tied, bool | Mapping):
            raise checks.mismatch("tied", "True, False or a mapping of names", checks.brief(tied))
        self._finds_ties = bool(tied)
        self._ties: list[list[str]] = []
        for first, others in tied.items() if isinstance(tied, Mapping) else ():
            tie = [self._name((name,)) for name in _texts(first, "tied") + _texts(others, "tied")]
            joined = [each for each in self._ties if set(each) & set(tie)]
            self._ties = [each for each in self._ties if each not in joined]
            self._ties.append([name for each in (*joined, tie) for name in each])
        self.need_names = bool(self._ignored or prefixes or tied)
        self._judged = functools.lru_cache(1 << 16, typed=True)(self._judge)

    def ignores(self, name: str) -> bool:
        return bool(self._ignored and self._ignored.match(name))

    def allows_infinity(self, path: Path) -> bool:
        if _NO_SCORE_YET.fullmatch(dotted(path)):
            return True
        names = self._name(path), dotted(path), in_file(path)
        return bool(self._infinite and any(map(self._infinite.match, names)))

    def named(self, nest: object, file: str = "") -> Named:
        """The leaves that are not ignored. `file` is the nest's, if that is not the weights'."""
        found = Named({})
        for path, leaf in _core.find_leaves(nest):
            name, is_ignored = self._judged(file, *path)
            if is_ignored:
                found.skipped[name] = "ignored"
            elif name in found.leaves:
                first, second = map(_core.format_path, (found.path(name), path))
                raise ValueError(f"both {first} and {second} have the name {name!r}")
            else:
                found.leaves[name], found.paths[name] = leaf, path
        for tie in self._ties:
            _fill(found, tie, tie)
        return found

    def untie(self, reference: Named, other: Named) -> None:
        """Gives `other` the reference's names for tensors that share their memory on one side."""
        if not self._finds_ties or reference.leaves.keys() == other.leaves.keys():
            return
        ties = _ties(other)
        for tie in _ties(reference) + ties:
            _fill(other, tie, [name for name in tie if name in reference.leaves])
        for tie in ties:
            if not reference.leaves.keys().isdisjoint(tie):
                for name in set(tie).difference(reference.leaves):
                    del other.leaves[name]
                    other.skipped[name] = "tied to another tensor, and stored once"

    def _judge(self, file: str, *path: Hashable) -> tuple[str, bool]:
        name, start = self._name(path), f"{file}/" * bool(file)
        return name, any(self.ignores(start + x) for x in (name, dotted(path), in_file(path)))

    def _name(self, path: Path) -> str:
        if not self._prefixes or not path:
            # A bare array has the name that it gets in a file.
            return dotted(path or ("value",))
        # A prefix may start at any level, as in {"model": {"module.w": w}}.
        steps = [*(f"{step}." for step in path[:-1]), str(path[-1])]
        return self._prefixes.sub("", "".join(self._prefixes.sub("", step) for step in steps))


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def in_file(path: Path) -> str:
    """The name of a path whose first step is a file."""
    return f"{dotted(path[:1])}/{dotted(path[1:])}".removesuffix("/")


def _texts(given: Patterns, argument: str) -> list[str]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    texts = list(given) if is_many else [given]
    if not all(isinstance(text, str) and text for text in texts):
        raise checks.mismatch(argument, "strings that are not empty", checks.brief(given))
    return [str(text) for text in texts]


def _pattern(patterns: list[str]) -> re.Pattern[str] | None:
    """Matches a name, and all below it."""
    whole = [fnmatch.translate(each + below) for each in patterns for below in ("", "[./]*")]
    return re.compile("|".join(whole)) if whole else None


def _fill(named: Named, tie: list[str], wanted: list[str]) -> None:
    stored = [name for name in tie if name in named.leaves]
    for name in set(wanted).difference(stored) if stored else ():
        named.leaves[name] = named.leaves[stored[0]]
        named.skipped[name] = "tied to another tensor, and stored once"


def _ties(named: Named) -> list[list[str]]:
    sharing = collections.defaultdict(list)
    for name, leaf in named.leaves.items():
        if hasattr(leaf, "shape") and all(leaf.shape or ()):
            sharing[_memory(leaf)].append(name)
    return [names for names in sharing.values() if len(names) > 1]


def _memory(leaf: Any) -> Hashable:
    if values.is_instance(leaf, "numpy", "ndarray"):
        return leaf.ctypes.data, leaf.dtype, leaf.shape, leaf.strides
    is_tensor = values.is_instance(leaf, "torch", "Tensor")
    if is_tensor and str(leaf.layout) == "torch.strided" and leaf.data_ptr():
        return leaf.device, leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride()
    return id(leaf)
