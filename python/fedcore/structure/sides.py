"""One side of a check, by name: a nest in memory, or a checkpoint with its other files."""

import os
from typing import Any

from fedcore.structure.files import weights
from fedcore.structure.files.checkpoint import Checkpoint, is_foreign, open_checkpoint
from fedcore.structure.files.stored import UNSAFE, Contents, read_json, size_of
from fedcore.structure.filters import Filters, Named


def is_on_disk(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Checkpoint)


class Side:
    """With `verify`, each file's checksums are verified as it is read.

    Weights that are laid out `like` another side's are taken for those, so give that only where no
    values will be read.

    Attributes:
        weights: The leaves of the nest, or of the checkpoint's weights.
        main: The name of the file that the weights are in, if that is one.
        files: The paths of its other files that are not ignored, by name.
        skipped: What of it has been left out so far, and why.
    """

    def __init__(
        self, value: Any, filters: Filters, verify: bool, like: "Side | None" = None
    ) -> None:
        self._filters, self._verify = filters, verify
        self.skipped: dict[str, str] = {}
        self.files: dict[str, str] = {}
        self.checkpoint: Checkpoint | None = None
        self.config = self.layout = None
        self.main = ""
        if not is_on_disk(value):
            self.weights = filters.named(value)
            return
        self.checkpoint = value if isinstance(value, Checkpoint) else open_checkpoint(value)
        self.config = self.checkpoint._contents.config
        contents = self.checkpoint._contents
        self.layout, self.main = contents.layout, self.checkpoint._main
        if like is not None and self.layout is not None and self.layout is like.layout:
            self.weights = like.weights
            self.skipped.update(contents.skipped)
        else:
            self.weights = self._named(contents, "")
        for name, path in self.checkpoint.files.items():
            if filters.ignores(name):
                self.skipped[name] = "ignored"
            else:
                self.files[name] = path

    def read(self, name: str) -> Named | dict[str, Any] | None:
        """A file's tensors; or `{"value": ...}` for JSON; or `None` if it is of no known format."""
        path = self.files[name]
        if weights.holds_tensors(name) and not is_foreign(name, path):
            contents = weights.read(path)
            found = self._named(contents, name)
            if contents.tensors is not None:
                return found
            self.skipped[name] = UNSAFE
        elif weights.suffix(name) == ".json":
            return {"value": read_json(path)}
        size_of(path)
        return None

    def note(self, skipped: dict[str, str], file: str = "") -> None:
        start = f"{file}/" * bool(file)
        self.skipped.update({start + name: why for name, why in skipped.items()})

    def _named(self, contents: Contents, file: str) -> Named:
        for check in contents.checks if self._verify else ():
            check()
        self.note(contents.skipped, file)
        self.note({"config": "not read"} if file and contents.config else {}, file)
        if contents.layout is not None and not self._filters.need_names:
            return Named(dict(contents.tensors or {}))
        return self._filters.named(dict(contents.tensors or {}), file)
