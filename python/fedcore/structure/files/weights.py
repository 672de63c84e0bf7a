"""Files of tensors, each whole or in shards."""

import contextlib
import functools
import importlib
import os
import pathlib
import re
from collections.abc import Iterable
from typing import Any

from fedcore.structure.files.stored import UNSAFE, Contents, read_json, size_of, without_repeats

# Where a folder has its model in several formats, the first of these is its weights.
READERS = {
    ".safetensors": "safetensors_file",
    **dict.fromkeys((".bin", ".pt", ".pth", ".ckpt"), "torch_file"),
    **dict.fromkeys((".keras", ".h5", ".hdf5"), "keras_file"),
    ".gguf": "gguf_file",
    **dict.fromkeys((".npz", ".npy"), "numpy_file"),
}
_INDEX = re.compile(r"(.*\.(?:safetensors|bin|pt|pth|h5))\.index(\.\w+)?\.json", re.DOTALL)
_KERAS_INDEX = ".weights.json"
_SHARD = re.compile(r"(.*)-(\d{5,6})-of-(\d{5,6})(\.\w+)", re.DOTALL)


def suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def holds_tensors(name: str) -> bool:
    return suffix(name) in READERS or _is_index(name)


def _is_index(name: str) -> bool:
    return name.endswith(_KERAS_INDEX) or _INDEX.fullmatch(name) is not None


def whole_name(name: str) -> str:
    """What a file of tensors would be called if it had no shards."""
    if name.endswith(_KERAS_INDEX):
        return name.removesuffix(".json") + ".h5"
    if index := _INDEX.fullmatch(name):
        stem, ending = os.path.splitext(index[1])
        return f"{stem}{index[2] or ''}{ending}"
    return f"{shard[1]}{shard[4]}" if (shard := _SHARD.fullmatch(name)) else name


def without_shards(folder: str, names: Iterable[str]) -> list[str]:
    """These files, with each set of shards as its index, or else as one of the shards."""
    names = list(names)
    indexes = [name for name in names if _is_index(name)]
    sets, listed, kept = set(map(whole_name, indexes)), set[str](), []
    for index in indexes:
        # What is wrong with an index is reported when it is read.
        with contextlib.suppress(OSError, ValueError, RecursionError):
            listed.update(*_weight_map(os.path.join(folder, index)).values())
    for name in names:
        is_shard = suffix(name) in READERS and _SHARD.fullmatch(name)
        if name in indexes or not (name in listed or (is_shard and whole_name(name) in sets)):
            kept.append(name)
            sets.update([whole_name(name)] if is_shard else [])
    return kept


def read(path: str) -> Contents:
    """Of a file, an index, or the whole set that a shard belongs to."""
    folder, name = os.path.split(path)
    if _is_index(name):
        return _read_indexed(path)
    if not (shard := _SHARD.fullmatch(name)):
        return _read_file(path)
    stem, _, count, ending = shard.groups()
    if ending.lower() == ".gguf":
        numbers = range(1, int(count) + 1)
        names = (f"{stem}-{number:0{len(count)}}-of-{count}{ending}" for number in numbers)
        return _merged(folder, names)[0]
    for other in sorted(os.listdir(folder)):
        if _INDEX.fullmatch(other) and whole_name(other) == whole_name(name):
            contents = _read_indexed(os.path.join(folder, other))
            if name in contents.skipped:
                raise ValueError(f"{other} does not list {name}")
            return contents
    raise ValueError(f"the index {whole_name(name)}.index.json is missing")


def _read_file(path: str) -> Contents:
    size = size_of(path)
    if (reader := READERS.get(suffix(path))) is None:
        raise ValueError(f"it ends in none of {', '.join(READERS)}")
    return _reader(reader).read(path, size)


@functools.cache
def _reader(name: str) -> Any:
    return importlib.import_module(f"fedcore.structure.files.{name}")


def _weight_map(path: str) -> dict[str, set[str]]:
    """The shard of each tensor, or in Keras's, the shards of each layer."""
    index = read_json(path, object_pairs_hook=without_repeats)
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if isinstance(shards, dict):
        listed = {
            key: files if isinstance(files, list) else [files] for key, files in shards.items()
        }
        if all(isinstance(name, str) for files in listed.values() for name in files):
            return {key: set(files) for key, files in listed.items()}
    raise ValueError("its index has no `weight_map` from tensors to files")


def _read_indexed(path: str) -> Contents:
    (folder, index), listed = os.path.split(path), _weight_map(path)
    shards = sorted(set[str]().union(*listed.values()))
    # In Hugging Face's cache, the index and its shards are links to one other folder.
    homes = os.path.realpath(folder), os.path.dirname(os.path.realpath(path))
    for name in shards:
        target = pathlib.Path(folder, name).resolve()
        is_plain = not os.path.isabs(name) and ".." not in pathlib.Path(name).parts
        if not (is_plain and any(map(target.is_relative_to, homes))):
            raise ValueError(f"its index leads out of its folder, through {name!r}")
    (contents, places), found = _merged(folder, shards), dict[str, set[str]]()
    for name, shard in places.items():
        key = "/" + name.rpartition("/")[0] if index.endswith(_KERAS_INDEX) else name
        found.setdefault(key, set()).add(shard)
    for name in {**listed, **found}:
        if listed.get(name) != found.get(name):
            said, held = (", ".join(sorted(x.get(name, ["no shard"]))) for x in (listed, found))
            raise ValueError(f"its index has {name!r} in {said}, but it is in {held}")
    for name in os.listdir(folder):
        if name not in shards and _SHARD.fullmatch(name) and whole_name(name) == whole_name(index):
            contents.skipped[name] = "a shard that the index does not list"
    return contents


def _merged(folder: str, shards: Iterable[str]) -> tuple[Contents, dict[str, str]]:
    """Also returns the shard that each tensor is in."""
    tensors: dict[str, object] = {}
    whole, homes = Contents(tensors), dict[str, str]()
    for shard in shards:
        try:
            part = _read_file(os.path.join(folder, shard))
        except FileNotFoundError:
            raise ValueError(f"{shard} is missing") from None
        except ModuleNotFoundError:
            raise
        except Exception as error:  # The libraries raise many classes, by which byte is wrong.
            raise ValueError(f"{shard}: {error}") from error
        if part.tensors is None:
            raise ValueError(f"{shard}: {UNSAFE}")
        for name in part.tensors:
            if homes.setdefault(name, shard) != shard:
                raise ValueError(f"{name!r} is in both {homes[name]} and {shard}")
        tensors.update(part.tensors)
        whole.config = whole.config or part.config
        whole.skipped.update(part.skipped)
        whole.checks += part.checks
    return whole, homes
