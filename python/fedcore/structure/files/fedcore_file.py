"""The state in one of fedcore's own `.npz` checkpoints, which docs/formats.md specifies."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedcore.structure.files.stored import StoredTensor, without_repeats

MANIFEST = "manifest.json"


def is_ours(manifest: Any) -> bool:
    if not isinstance(manifest, dict) or manifest.get("format") != "fedcore-checkpoint":
        return False
    if (version := manifest["format_version"]) not in (1, 2):
        raise ValueError(f"it has format version {version!r}, which needs a newer fedcore")
    return True


def frozen(path: str, manifest: Any) -> dict[str, str]:
    """The files beside the checkpoint, by the names of the members that they stand for."""
    files = {}
    for number, name in manifest.get("frozen", {"arrays": {}})["arrays"].items():
        folder = manifest["frozen"]["folder"]
        if any(part != os.path.basename(part) or part == ".." for part in (folder, name)):
            raise ValueError("its manifest leads out of its folder")
        files[f"{number}.npy"] = file = os.path.join(os.path.dirname(path), folder, name)
        if not os.path.exists(file):
            raise ValueError(f"its frozen weights, {folder}/{name}, are missing")
    return files


def verify(frozen_file: str) -> None:
    digest = hashlib.sha256()
    with open(frozen_file, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    if digest.hexdigest() != os.path.basename(frozen_file):
        raise ValueError(f"its frozen weights, {frozen_file}, have changed")


def state(manifest: Any, array: Callable[..., StoredTensor]) -> dict[Any, Any]:
    """`array` opens a member by its name, and perhaps as another dtype."""
    nest = _nest(manifest["state"], array)
    return nest if "fields" in manifest["state"] else {"value": nest}


def _nest(node: dict[str, Any], array: Callable[..., StoredTensor]) -> Any:
    if "fields" in node:
        # A key that is no string is stored as its `repr`, in a list.
        pairs = [(key[0] if isinstance(key, list) else key, child) for key, child in node["fields"]]
        return {key: _nest(child, array) for key, child in without_repeats(pairs).items()}
    if node["form"] == "none" or "hex" in node:
        return int(node["hex"], 16) if "hex" in node else None
    names = [f"{number}.npy" for number in node["arrays"]]
    if node["form"] == "object":
        return {str(node["class"]): np.asarray(array(*names)).tobytes()}
    if node["encoding"] == "bits":
        import ml_dtypes

        leaf = array(*names, getattr(ml_dtypes, node["dtype"]))
    elif node["encoding"] == "npy":
        leaf = array(*names)
    else:
        parts = [array(name) for name in names]
        leaf = StoredTensor("string", tuple(node["shape"]), lambda: _strings(*parts))
    name = getattr(leaf.dtype, "name", leaf.dtype)
    is_named = node["form"] != "python" and not name.startswith(("void", "str", "bytes"))
    if list(leaf.shape) != node["shape"] or (is_named and name != node["dtype"]):
        raise ValueError("an array is not what its manifest says")
    return np.asarray(leaf).item() if node["form"] == "python" else leaf


def _strings(data: StoredTensor, lengths: StoredTensor, is_text: StoredTensor) -> Iterator[Any]:
    joined = np.asarray(data).tobytes()
    ends = itertools.accumulate(np.asarray(lengths).tolist(), initial=0)
    items = [
        joined[start:end].decode("utf-8", "surrogatepass") if text else joined[start:end]
        for (start, end), text in zip(itertools.pairwise(ends), np.asarray(is_text), strict=True)
    ]
    yield np.array(items, object)
