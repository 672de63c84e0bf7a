"""Released values as SavedModels, which TensorFlow alone can read."""

import asyncio
import os
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from fedcore import checks
from fedcore.program import durable, references, saved_models
from fedcore.program.release import earlier_runs
from fedcore.program.release.managers import Key, ReleasableStructure, ReleaseManager
from fedcore.tensorflow import transform_result
from fedcore.types import arrays
from fedcore.types.nests import Where

_FORMAT = "fedcore-released-value"


class ReleasedValueNotFoundError(LookupError):
    """Nothing was released under a key."""


class SavedModelFileReleaseManager(ReleaseManager[ReleasableStructure, Key]):
    """Writes each value to the folder `{root_dir}/{prefix}{key}`.

    One that another manager wrote there is kept beside it, with the ending `.earlier-1`.
    `tf.saved_model.load(folder)()` gives the value too, as tensors.

    `get_value` also reads those that TFF wrote.

    Args:
        root_dir: The folder, which is made if need be.
        prefix: The start of the names of the folders in it.
    """

    def __init__(self, root_dir: str | os.PathLike[str], prefix: str = "release_") -> None:
        self._root = checks.local_path(root_dir, "root_dir")
        checks.instance(prefix, str, "prefix")
        self._prefix = prefix
        self._written: set[Path] = set()
        durable.make_folder(self._root)

    async def release(self, value: ReleasableStructure, key: Key) -> None:
        """Writes a nest of arrays, tensors, numbers, strings, datasets and None."""
        folder = self._folder(key)
        async with references.in_turn(self, value) as known:
            leaves: list[tuple[Any, Where]] = []
            outline = saved_models.take_apart(known, leaves, Where("value"))
            stored = [_stored(*leaf) for leaf in leaves]
            if folder not in self._written and (folder / saved_models.GRAPH_FILE).exists():
                earlier_runs.move(folder, earlier_runs.beside(folder))
            self._written.add(folder)
            await asyncio.to_thread(_write, folder, outline, stored)

    async def get_value(self, key: Key) -> ReleasableStructure:
        """Returns what was released under `key`, in NumPy values. Text comes back as bytes.

        Raises:
            LookupError: If nothing was.
        """
        folder = self._folder(key)
        async with references.in_turn(self, None):
            if not (folder / saved_models.GRAPH_FILE).exists():
                raise ReleasedValueNotFoundError(
                    checks.message("key", f"one that was released to {self._root}", repr(key))
                )
            return await asyncio.to_thread(_read, folder)

    def _folder(self, key: object) -> Path:
        folder = Path(os.path.normpath(f"{self._root}/{self._prefix}{key}"))
        if self._root not in folder.parents:
            raise checks.invalid("key", "the name of a folder within root_dir", repr(key))
        return folder


def _stored(leaf: Any, where: Where) -> Any:
    """In a variable where it can be, since a graph's constants are limited to 2 GB."""
    if isinstance(leaf, tf.data.Dataset | tf.RaggedTensor | tf.SparseTensor):
        return leaf
    if type(leaf) is float:
        leaf = np.float64(leaf)  # float32 would lose digits.
    kind: Any = arrays.infer_type(leaf, where)
    return tf.Variable(arrays.to_array(leaf, kind, where), trainable=False)


def _write(folder: Path, outline: saved_models.Outline, leaves: list[Any]) -> None:
    def flat() -> list[Any]:
        return [leaf.read_value() if isinstance(leaf, tf.Variable) else leaf for leaf in leaves]

    def nested() -> Any:
        return saved_models.put_together(outline, iter(flat()))

    module = tf.Module()
    module.stored = leaves
    # Concrete, or TensorFlow would take a program's many releases for one function's retracing.
    module.leaves = tf.function(flat, autograph=False).get_concrete_function()
    module.__call__ = tf.function(nested, input_signature=[], autograph=False)
    saved_models.write(folder, module, _FORMAT, {"outline": outline}, signatures={})


def _read(folder: Path) -> Any:
    module, manifest = saved_models.read(folder, _FORMAT)
    if manifest is None:  # TFF wrote it.
        return transform_result(module())
    return saved_models.put_together(manifest["outline"], iter(transform_result(module.leaves())))
