"""A checkpoint: a file, or a folder with its shards, configuration and optimizer state."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedcore import checks
from fedcore.structure.files import torch_file, weights
from fedcore.structure.files.stored import UNSAFE, Contents, size_of

# A folder of such a name is a checkpoint of its own, and never part of another.
NUMBERED = re.compile(r"(checkpoint|ckpt|step|epoch|round|iter|iteration)[-_=]?\d+", re.I)
INNER = "a checkpoint inside another, and no part of it"
_STATE = re.compile(
    r"(optim(izer)?|(lr_)?scheduler|scaler|sampler|rng_state|random_states|train(er|ing)_(args|state))"
    r"([-_]\w+)?\.\w+"
)
_MODEL = re.compile(r"((adapter|pytorch|diffusion_pytorch|tf)_)?model(\.weights)?\.\w+")


class Checkpoint(Mapping[Any, Any]):
    """A checkpoint's weights by name, as `open_checkpoint` gives them.

    Attributes:
        path: Its file or folder.
        files: The paths of a folder's other files, by their names inside it.
    """

    def __init__(self, path: str, contents: Contents, files: Mapping[str, str], main: str) -> None:
        self.path, self.files = path, files
        self._contents, self._main, self._tensors = contents, main, contents.tensors or {}

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tensors)

    def __getitem__(self, name: Any) -> Any:
        return self._tensors[name]

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r} with {len(self):,} entries>"


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a file or a folder as a mapping from names to tensors, without reading their values.

    Each tensor has a `dtype` and a `shape`. Those of PyTorch's files are its own tensors, and
    `np.asarray` reads any other. Shards are merged, and checked against their index. A file that
    holds a bare array has the one key "value". No file's code is run, and no file is kept open.

    A folder's weights are its only file of tensors besides the optimizer's, or else the one that
    is called `model`, `pytorch_model` or `adapter_model`. Failing both, it maps each file's name to
    that file's tensors.

    Raises:
        ValueError: It is damaged, lacks a shard or has no weights.
    """
    if not isinstance(path, str | os.PathLike):
        raise checks.mismatch("path", "a path", checks.brief(path))
    path = os.path.abspath(path)
    if not os.path.isdir(path):
        return Checkpoint(path, _read_weights(path), {}, os.path.basename(path))
    skipped: dict[str, str] = {}
    files = dict(_files_below(path, "", skipped))
    models = [name for name in files if is_model(name)]
    on_top = [name for name in models if "/" not in name]
    if not models:
        raise ValueError("it has no weights")
    if (main := main_model(on_top)) is not None:
        contents = _read_weights(files.pop(main), main)
    else:
        parts = {name: _read_weights(files.pop(name), name) for name in models}
        contents = Contents({name: dict(part.tensors or {}) for name, part in parts.items()})
        for name, part in parts.items():
            contents.checks += part.checks
            skipped.update({f"{name}/{what}": why for what, why in part.skipped.items()})
            skipped.update({f"{name}/config": "not read"} if part.config else {})
    contents.skipped.update(skipped)
    return Checkpoint(path, contents, files, main or "")


def is_model(name: str) -> bool:
    return weights.holds_tensors(name) and not is_training_state(name)


def is_training_state(name: str) -> bool:
    return _STATE.fullmatch(name.rpartition("/")[2]) is not None


def has_usual_name(name: str) -> bool:
    return _MODEL.fullmatch(name) is not None


def is_foreign(name: str, path: str) -> bool:
    """Whether it is another program's `.bin`, such as OpenVINO's."""
    if not name.endswith(".bin") or has_usual_name(name) or is_training_state(name):
        return False
    return size_of(path) > 0 and not torch_file.is_torchs(path)


def main_model(models: Sequence[str]) -> str | None:
    named = models if len(models) == 1 else list(filter(has_usual_name, models))
    order = [*weights.READERS, ".json"]
    return min(named, key=lambda name: order.index(weights.suffix(name)), default=None)


def list_folder(folder: str) -> tuple[dict[str, str], list[str]]:
    """The paths of its files by name, with a set of shards as one file, and its folders' names."""
    with os.scandir(folder) as entries:
        is_folder = {x.name: x.is_dir() for x in sorted(entries, key=lambda x: _in_order(x.name))}
    files: dict[str, str] = {}
    for name in weights.without_shards(folder, (n for n in is_folder if not is_folder[n])):
        whole = weights.whole_name(name) if weights.holds_tensors(name) else name
        files[name if whole in is_folder else whole] = os.path.join(folder, name)
    return files, [name for name in is_folder if is_folder[name]]


def _in_order(name: str) -> list[tuple[str, int]]:
    """So that round 9 comes before round 10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", name)]


def _files_below(folder: str, prefix: str, skipped: dict[str, str]) -> Iterator[tuple[str, str]]:
    files, folders = list_folder(folder)
    for name in [*files, *folders]:
        if name.startswith("."):
            skipped[prefix + name] = "hidden"
        elif name in files:
            yield prefix + name, files[name]
        elif NUMBERED.fullmatch(name):
            skipped[prefix + name] = INNER
        elif os.path.islink(os.path.join(folder, name)):
            skipped[prefix + name] = "a link to a folder"
        else:
            yield from _files_below(os.path.join(folder, name), f"{prefix}{name}/", skipped)


def _read_weights(path: str, name: str = "") -> Contents:
    try:
        contents = weights.read(path)
        if contents.tensors is None:
            raise ValueError(UNSAFE)
    except (FileNotFoundError, ModuleNotFoundError):
        raise
    except Exception as error:  # The libraries raise many classes, by which byte is wrong.
        # A set of shards names the one that is at fault.
        is_named = os.path.basename(name) == os.path.basename(path)
        raise ValueError(f"{name}: " * is_named + (str(error) or repr(error))) from error
    return contents
