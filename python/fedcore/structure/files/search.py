"""Finds the checkpoints in a run's folder."""

import os
import re
from collections.abc import Callable

from fedcore.structure.files import weights
from fedcore.structure.files.checkpoint import (
    NUMBERED,
    Checkpoint,
    is_model,
    list_folder,
    main_model,
)

_SIGNS = {"config.json", "adapter_config.json", "trainer_state.json", "optimizer.pt"}


class Search:
    """With a folder as the reference, the candidates are folders; with anything else, files.

    A folder without weights is a candidate too, if it looks like one that has lost them.
    """

    def __init__(self, reference: object, is_ignored: Callable[[str], bool]) -> None:
        self.skipped: dict[str, str] = {}
        self._is_ignored, self._seen = is_ignored, set[str]()
        path = reference.path if isinstance(reference, Checkpoint) else ""
        self._wants_folders = os.path.isdir(path)
        self._name = os.path.basename(path)
        self._signs, self._parts = set(_SIGNS), set[str]()
        if self._wants_folders and isinstance(reference, Checkpoint):
            names = [*reference.files, *([reference._main] if reference._main else reference)]
            self._parts = {name.partition("/")[0] for name in names if "/" in name}
            self._signs.update(name for name in names if "/" not in name)
        home = self._name if self._wants_folders else os.path.basename(os.path.dirname(path))
        self._families = {_family(home)}

    def find(self, path: str) -> list[str]:
        """The path itself, if no checkpoint is in or below it."""
        if not os.path.isdir(path):
            return [path]
        return [] if os.path.realpath(path) in self._seen else self._below(path) or [path]

    def _below(self, folder: str) -> list[str]:
        self._seen.add(os.path.realpath(folder))
        try:
            files, folders = list_folder(folder)
        except OSError:
            return [folder]  # Opening it gives the finding.
        names = [name for name in files if self._is_wanted(files[name])]
        models = [name for name in names if self._is_like_reference(name)]
        parts = self._parts.intersection(folders)
        # fedcore's checkpoints read their frozen weights themselves.
        read = {re.sub(r"\d+\.npz$", "frozen", x) for x in models if x.endswith(".npz")} | parts
        others = [os.path.join(folder, name) for name in folders if name not in read]
        # A link such as `latest` comes last, so that a checkpoint goes by its own name.
        others = sorted(filter(self._is_wanted, others), key=os.path.islink)
        below = {x: self._below(x) for x in others if os.path.realpath(x) not in self._seen}
        families = self._families | {_family(path) for path in below if below[path]}
        # A link that leads nowhere is listed as a file.
        inner = [files[x] for x in names if NUMBERED.fullmatch(x) and not os.path.exists(files[x])]
        for path, found in below.items():
            has_lost_all = not found and _family(path) in families - {None}
            inner += [path] if has_lost_all else found
            if not found and not has_lost_all:
                self.skipped[path] = "a folder without weights"
        has_signs = not self._signs.isdisjoint(files)
        if self._wants_folders and (parts or main_model(models) or self._signs & set(models)):
            return [folder, *inner]
        if not models and not inner:
            is_checkpoint = has_signs or NUMBERED.fullmatch(os.path.basename(folder))
            return [folder] if is_checkpoint else []
        rest = {files[name] for name in set(names).difference(models)}.difference(inner)
        self.skipped.update(dict.fromkeys(sorted(rest), "no part of any candidate"))
        return [*(files[name] for name in models), *inner]

    def _is_wanted(self, path: str) -> bool:
        name = os.path.basename(path)
        # A hidden file of tensors may be an update all the same.
        is_hidden = name.startswith(".") and not weights.holds_tensors(name)
        if is_hidden or self._is_ignored(name):
            self.skipped[path] = "hidden" if is_hidden else "ignored"
            return False
        return True

    def _is_like_reference(self, name: str) -> bool:
        if weights.holds_tensors(self._name) and not is_model(self._name):
            return name == self._name
        return is_model(name)


def _family(path: str) -> str | None:
    """What numbered folders have in common."""
    pattern, count = re.subn(r"\d+", "#", os.path.basename(path))
    return pattern if count else None
