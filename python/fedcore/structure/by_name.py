"""Checkpoints and filtered nests as flat dicts for `validate`'s walk, and its findings back.

A dict has the weights first, which is how the walk knows them. Then each of the reference's other
files has an entry: a dict of its tensors, or else `None`.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fedcore.structure.differences import Difference
from fedcore.structure.files import weights
from fedcore.structure.files.checkpoint import (
    INNER,
    NUMBERED,
    Checkpoint,
    has_usual_name,
    is_training_state,
)
from fedcore.structure.filters import Filters, Named
from fedcore.structure.inspection import Failure, error_text
from fedcore.structure.sides import Side, is_on_disk

_NOT_WANTED = "the reference has no such file"
_PARSED = "it must parse, but only diff compares it"


def among_nests(
    checkpoint: Checkpoint, filters: Filters, reads_values: bool
) -> tuple[object, Side | None]:
    """As `Reference.candidate`, in a stream that began with nests, where containers count."""
    try:
        side = Side(checkpoint, filters, reads_values)
    except Exception as error:  # It is a finding.
        return Failure(error), None
    side.skipped.update(dict.fromkeys(side.files, _NOT_WANTED))
    return checkpoint, side


class Reference:
    def __init__(self, value: object, filters: Filters, reads_values: bool) -> None:
        self._filters, self._reads_values = filters, reads_values
        self._files: dict[str, Named | None] = {}
        # The positions of candidates, and the files that they may lack.
        self._excused: set[tuple[int, str]] = set()
        place = value
        try:
            self.side = side = Side(value, filters, reads_values)
            for name, place in side.files.items():  # noqa: B007
                found = side.read(name)
                self._files[name] = found if isinstance(found, Named) else None
                if not isinstance(found, Named):
                    side.skipped.setdefault(name, _PARSED if found else "it must only exist")
        except Exception as error:  # The libraries raise many classes.
            if not is_on_disk(value) or isinstance(error, ImportError | FileNotFoundError):
                raise
            words = error_text(error).removeprefix("ValueError: ")
            raise ValueError(f"The reference {place} cannot be read: {words}") from error
        self.nest = self._as_nest(side, self._files)

    def is_at(self, path: object) -> bool:
        own = self.side.checkpoint
        is_path = isinstance(path, str | os.PathLike)
        return own is not None and is_path and os.path.abspath(str(path)) == own.path

    def candidate(self, value: object, position: int) -> tuple[object, Side | None]:
        """Its dict, and the side that it was made from, unless it cannot be opened."""
        like = None if self._reads_values else self.side
        try:
            side = Side(value, self._filters, self._reads_values, like)
            self._filters.untie(self.side.weights, side.weights)
        except ImportError:
            raise
        except Exception as error:  # It is a finding.
            return Failure(error), None
        files = {name: self._file(side, name) for name in self._files if name in side.files}
        if self._is_stand_in(side):
            return Failure(ValueError(f"{self.side.main} is missing")), None
        folder = os.path.basename(side.checkpoint.path) if side.checkpoint is not None else ""
        if INNER in side.skipped.values() and not NUMBERED.fullmatch(folder):
            for name in filter(is_training_state, self._files):
                if name not in files:
                    side.skipped[name] = "a run's final model needs no training state"
                    self._excused.add((position, name))
        others = (name for name in side.files if name not in self._files)
        side.skipped.update(dict.fromkeys(others, _NOT_WANTED))
        return self._as_nest(side, files), side

    def finding(
        self, found: Difference, positions: Sequence[int]
    ) -> tuple[Difference, Sequence[int]] | None:
        """In the terms of what the user gave. `None` if every candidate is excused."""
        path, kind, expected = found.path, found.kind, found.a
        match [str(step) for step in found.path]:
            case []:
                expected = "a checkpoint" if kind == "unreadable" else expected
            case [name] if name in self._files:
                expected = "a file"
                if kind == "missing":
                    kind = "no_file"
                    positions = [n for n in positions if (n, name) not in self._excused]
                    if not positions:
                        return None
            case [name, inner] if file := self._files.get(name):
                path = (name, *file.path(inner))
            case [name, *_]:
                path = self.side.weights.path(name)
        return Difference(path, kind, expected, found.b), positions

    def _is_stand_in(self, side: Side) -> bool:
        """Whether a folder lacks its weights, so that another of its files was taken for them."""
        own, main = self.side.main, side.main
        if main in self._files:
            return True
        is_odd = main != own and has_usual_name(own) and not has_usual_name(main)
        if not is_odd or weights.suffix(main) != weights.suffix(own):
            return False
        both = self.side.checkpoint, side.checkpoint
        return all(each is not None and os.path.isdir(each.path) for each in both)

    def _file(self, side: Side, name: str) -> Named | Failure | None:
        try:
            found = side.read(name)
        except Exception as error:  # It is a finding.
            return Failure(error)
        if self._files[name] is None:
            return None
        if isinstance(found, Named):
            return found
        return Failure(ValueError(side.skipped.pop(name, "it is no file of PyTorch's")))

    def _as_nest(self, side: Side, files: Mapping[str, Named | Failure | None]) -> dict[str, Any]:
        side.note(side.weights.skipped)
        if side.config is not None:
            side.skipped["config"] = _PARSED
        nest = {**side.weights.leaves, **files}
        for name, file in files.items():
            if isinstance(file, Named):
                side.note(file.skipped, name)
                nest[name] = file.leaves
        if self._reads_values and side.checkpoint is not None:
            for name, file in ("", side.weights), *files.items():
                leaves = file.leaves.items() if isinstance(file, Named) else ()
                unknown = (key for key, leaf in leaves if isinstance(leaf, bytes | bytearray))
                side.note(dict.fromkeys(unknown, "bytes of unknown type"), name)
        return nest
