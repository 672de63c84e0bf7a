"""Keeps a program's state in a folder, one file for each version."""

import contextlib
import json
import os
import re
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedcore import checks
from fedcore.program import durable, references, values
from fedcore.program.checkpoints import checkpoint_file, checkpoint_tree, shared_arrays
from fedcore.program.checkpoints.checkpoint_file import DamagedError
from fedcore.program.checkpoints.state_manager import (
    ProgramStateExistsError,
    ProgramStateNotFoundError,
    ProgramStateStructure,
    ResumableStateManager,
)
from fedcore.program.values import JsonData
from fedcore.structure import StructureError
from fedcore.types import TensorType

# Shared, so that managers hold no lock and can be copied.
_SAVING = threading.Lock()


class FileProgramStateManager(ResumableStateManager[ProgramStateStructure]):
    """Saves each version atomically, as `{root_dir}/{prefix}{version}.npz`.

    State is any nest of arrays, tensors, numbers, strings, None, references to these, and data
    sources' iterators. A model's frozen weights are written once, into `{prefix}frozen/`.

    What is in a state comes back so:

    - `None`, Python's and NumPy's numbers and strings, arrays (bfloat16 and object arrays of
      strings too), tensors: the same. Quantized tensors, and record dtypes whose `descr` has over
      9,000 characters, raise `TypeError`.
    - A `tf.Variable`; a Keras variable: a tensor; an array.
    - An object with `to_bytes` and `from_bytes`, such as an iterator: what `from_bytes` of its
      class in `structure` gives.
    - A `ClientStates`: the same, with however many clients it had.
    - Mappings, lists, tuples, namedtuples, `Struct`s, attrs and dataclass instances, to 100 levels:
      the containers of `structure`, in their form. Fields are matched by name, or else by position.

    Dtypes and shapes must be those of `structure`. There, a Python number stands for any scalar of
    its kind, and `TensorType(np.float32, [None])` for an array of any length. The loop leaves open
    the sizes that the process's `state_type` does.

    When something goes wrong:

    - A kill or a power cut during `save`: the version is whole or absent. The next `save` removes
      the temporary file.
    - A full disk: `OSError`, and the folder is as it was.
    - A damaged or truncated file: `load` raises `ValueError`. `load_latest` warns and takes the
      version before. `save` replaces the file.
    - Every file damaged: `load_latest` raises `ValueError`, unless the only version is 0.
    - Another structure, dtype or shape: `structure.StructureError`, which lists the paths. No older
      version is tried.
    - A newer format version: `ValueError`, which names it. No older version is tried.
    - A version saved twice; one not saved: `ProgramStateExistsError`; `ProgramStateNotFoundError`.

    Args:
        root_dir: The folder, which is made if need be. Other files in it are left alone.
        prefix: The start of the files' names.
        keep_total: The most versions to keep, or 0 for no limit. The newest is always kept.
        keep_first: Whether the oldest version is kept too.
        keep_every_k: Between those two, only multiples of this are kept.
    """

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        prefix: str = "program_state_",
        keep_total: int = 5,
        keep_first: bool = True,
        keep_every_k: int = 1,
    ) -> None:
        self._root = checks.local_path(root_dir, "root_dir")
        if not isinstance(prefix, str):
            raise TypeError(f"prefix: expected a string, found {prefix!r}.")
        if os.path.dirname(prefix):
            raise ValueError(f"prefix: expected a name without a folder, found {prefix!r}.")
        checks.flag(keep_first, "keep_first")
        self._prefix = prefix
        self._frozen = self._root / f"{prefix}frozen"
        self._keep_total = checks.integer(keep_total, "keep_total")
        self._keep_first = keep_first
        self._keep_every_k = checks.integer(keep_every_k, "keep_every_k", minimum=1)
        self._notes: dict[str, JsonData] = {}
        durable.make_folder(self._root)

    async def get_versions(self) -> list[int] | None:
        """Returns the versions that have a file, in rising order, or None if there are none."""
        return self._versions() or None

    async def load(self, version: int, structure: ProgramStateStructure) -> ProgramStateStructure:
        """Returns a saved state.

        Args:
            version: Which one.
            structure: A state of the same fields, dtypes and shapes, such as the initial one. It
                gives the containers' and iterators' classes. A `TensorType` may stand for an array.

        Raises:
            ProgramStateNotFoundError: If `version` is not saved.
            structure.StructureError: If the state differs from `structure`.
            ValueError: If the file is damaged, or of a newer format.
        """
        path = self._path(checks.integer(version, "version"))
        like = await references.materialize_value(references.replace_leaves(structure, _as_type))
        try:
            tree, notes = checkpoint_file.read(path, _parse)
        except FileNotFoundError:
            raise ProgramStateNotFoundError(version) from None
        state = _restore(tree, like, path)
        self._notes = notes
        return state

    async def load_latest(
        self, structure: ProgramStateStructure
    ) -> tuple[ProgramStateStructure | None, int]:
        """Returns the newest undamaged state and its version, or `(None, 0)` if none is saved.

        Each damaged file on the way gives a warning. Any other error of `load` is raised, and so
        is a ValueError if progress was saved and none of it can be read.
        """
        versions = await self.get_versions() or []
        for version in reversed(versions):
            try:
                return await self.load(version, structure), version
            except ProgramStateNotFoundError:
                if version in self._versions():
                    raise
                return await self.load_latest(structure)  # A running writer has pruned it.
            except DamagedError as error:
                warnings.warn(f"{error} Going back to the one before.", stacklevel=2)
        if any(versions):
            raise ValueError(
                f"Every checkpoint in {self._root} is damaged: versions {versions}. Restore one, "
                "or remove them to start again."
            )
        if any(path.parent.name.startswith(self._prefix) for path in self._saved_models()):
            raise ValueError(
                f"{self._root} holds TFF's checkpoints, which are SavedModels that fedcore does "
                "not read. Use another folder."
            )
        return None, 0

    async def save(self, program_state: ProgramStateStructure, version: int) -> None:
        """Saves `program_state`, and only then removes the versions that are not to be kept.

        Raises:
            ProgramStateExistsError: If `version` is saved already. A damaged file is replaced.
            TypeError: If a leaf cannot be stored.
            OSError: If the write fails, as on a full disk. The folder is then as it was.
        """
        version = checks.integer(version, "version")
        # The program may draw more cohorts, and set other notes, while this waits.
        state, notes = references.replace_leaves(program_state, _frozen), self._notes
        async with references.in_turn(self, state) as known:
            self._write(known, version, notes)

    def _write(self, program_state: Any, version: int, notes: Mapping[str, JsonData]) -> None:
        path = self._path(version)
        with _SAVING:
            if _is_sound(path):
                raise ProgramStateExistsError(version=version, path=str(self._root))
            tree, arrays, frozen = checkpoint_tree.encode(program_state)
            content: dict[str, Any] = {"state": tree, "notes": notes}
            durable.make_folder(self._root)
            if names := {
                str(number): shared_arrays.write(self._frozen, leaf, arrays[number])
                for number, leaf in frozen.items()
            }:
                content["frozen"] = {"folder": self._frozen.name, "arrays": names}
            with durable.replacing(path, owner=self._prefix) as file:
                checkpoint_file.write(file, content, arrays)
            versions = self._versions()
            # Newer files may be damaged ones, so that this is the only good one.
            for old in set(versions) - self._kept(versions) - {version}:
                self._path(old).unlink(missing_ok=True)
            self._remove_unused_frozen()

    def _remove_unused_frozen(self) -> None:
        # While any checkpoint cannot be read, nobody knows what it needs.
        with contextlib.suppress(Exception):
            if self._frozen.exists():
                manifests = map(checkpoint_file.manifest_of, map(self._path, self._versions()))
                used = {
                    x for each in manifests for x in checkpoint_file.frozen_names(each).values()
                }
                shared_arrays.remove_unused(self._frozen, used)

    def set_notes(self, notes: Mapping[str, JsonData]) -> None:
        """Sets the JSON data that each later `save` stores beside the state."""
        self._notes = json.loads(json.dumps(dict(notes)))

    def get_notes(self) -> Mapping[str, JsonData]:
        """The notes of the state that was loaded last."""
        return self._notes

    async def remove_all(self) -> None:
        """Removes every saved version."""
        for version in self._versions():
            self._path(version).unlink(missing_ok=True)
        self._remove_unused_frozen()

    def _path(self, version: int) -> Path:
        return self._root / f"{self._prefix}{version}.npz"

    def _versions(self) -> list[int]:
        if not self._root.exists():
            return []
        pattern = re.compile(re.escape(self._prefix) + r"(0|-?[1-9][0-9]*)\.npz")
        with os.scandir(self._root) as entries:
            matches = [pattern.fullmatch(entry.name) for entry in entries if entry.is_file()]
        return sorted(int(match[1]) for match in matches if match)

    def _saved_models(self) -> list[Path]:
        return list(self._root.glob("*[0-9]/saved_model.pb"))

    def _kept(self, versions: list[int]) -> set[int]:
        first = versions[:1] if self._keep_first else []
        between = [v for v in versions[len(first) : -1] if v % self._keep_every_k == 0]
        if self._keep_total > 0:
            room = max(self._keep_total - len(first) - 1, 0)
            between = between[::-1][:room]
        return {*first, *between, *versions[-1:]}


def _as_type(leaf: object) -> object:
    """A reference's type describes it without waiting, and leaves open the sizes that may vary."""
    is_reference = isinstance(leaf, references.MaterializableValueReference)
    kind = getattr(leaf, "type_signature", None) if is_reference else None
    return kind if isinstance(kind, TensorType) else leaf


def _frozen(leaf: Any) -> object:
    """For an object that stores itself, one of the same name that keeps its present bytes."""
    if not values.is_serializable(leaf):
        return leaf
    data, kind = leaf.to_bytes(), type(leaf)
    return type(kind.__name__, (), {"to_bytes": lambda _: data, "from_bytes": kind.from_bytes})()


def _restore(tree: Any, like: Any, path: Path) -> Any:
    """A state with an optional field gives its second form through `_other_form()`."""
    try:
        return checkpoint_tree.restore(tree, like, path)
    except StructureError:
        if hasattr(type(like), "_other_form"):
            with contextlib.suppress(StructureError):
                return checkpoint_tree.restore(tree, like._other_form(), path)
        raise


def _parse(manifest: dict[str, Any], arrays: list[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    return checkpoint_tree.parse(manifest["state"], dict(enumerate(arrays))), {**manifest["notes"]}


def _is_sound(path: Path) -> bool:
    try:
        checkpoint_file.read(path, _parse)
    except (FileNotFoundError, DamagedError):
        return False
    return True
