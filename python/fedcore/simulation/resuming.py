"""Saves a run, and finds where an earlier one stopped."""

from collections.abc import Mapping
from typing import Any

from fedcore import checks
from fedcore.program import (
    FileProgramStateManager,
    ProgramStateManager,
    ResumableStateManager,
    values,
)
from fedcore.program.checkpoints import settings
from fedcore.program.release import wrappers
from fedcore.program.values import JsonData
from fedcore.types import FederatedType, StructType, TensorType, nests

_PROGRESS = "release_progress"


class Checkpoints:
    """The checkpoints of a run of `process`, which starts from `first`."""

    def __init__(
        self, manager: ProgramStateManager[Any], process: Any, first: Any, outputs: list[Any]
    ) -> None:
        self._manager = manager
        self._process = process
        self._outputs = outputs
        self._settings = settings.of(first)
        # Those of the checkpoint that was loaded.
        self.notes: Mapping[str, JsonData] = {}
        self.has_later_rounds = False

    async def save(self, state: Any, round_number: int, **notes: JsonData) -> None:
        if isinstance(self._manager, ResumableStateManager):
            own = {_PROGRESS: wrappers.progress_of(self._outputs), settings.NOTE: self._settings}
            self._manager.set_notes({**own, **notes})
        await self._manager.save(state, round_number)

    async def load(self, first: Any, last_round: int, releases_round_zero: bool) -> tuple[Any, int]:
        """The newest state up to `last_round`, or None. The metrics managers are put there too."""
        manager = self._manager
        is_file = isinstance(manager, FileProgramStateManager)
        kind = getattr(self._process, "state_type", None)
        structure = _with_open_sizes(first, kind) if is_file else first
        state, version = await manager.load_latest(structure)
        if state is not None and version > last_round:
            if last_round not in (versions := await manager.get_versions() or []):
                expected = f"at least {version}, or a round that is saved, {versions}"
                advice = "The checkpoints' run has gone further."
                raise checks.invalid("total_rounds", expected, last_round, advice)
            state, version = await manager.load(last_round, structure), last_round
            self.has_later_rounds = True
        if state is not None:
            state = _in_containers_of(first, state) if is_file else state
            self.notes = manager.get_notes() if isinstance(manager, ResumableStateManager) else {}
            oldest = await settings.first_saved(manager, structure, self.notes)
            before = await settings.recorded(self.notes, oldest, state, self._process)
            await settings.refuse_changes(before, state, first, self._initialize)
        releases = 0 if state is None else version + releases_round_zero
        wrappers.resume_all(self._outputs, releases, self.notes.get(_PROGRESS))
        wrappers.restore_counts(self._outputs, self.notes.get("release_counts"))
        return state, version

    async def _initialize(self) -> Any:
        return self._process.initialize()


def _with_open_sizes(state: Any, kind: Any) -> Any:
    """`state`, with their types in place of the arrays that may change shape between rounds."""
    if isinstance(kind, FederatedType):
        is_list = not kind.all_equal and isinstance(state, list)
        kind = StructType.unnamed(*[kind.member] * len(state)) if is_list else kind.member
    if isinstance(kind, TensorType) and (kind.shape is None or None in kind.shape):
        return kind
    items = values.children(state, ())
    if items is None or not isinstance(kind, StructType) or len(kind) != len(items):
        return state
    by_key = dict(nests.keyed(kind))
    opened = [
        (key, _with_open_sizes(child, by_key.get(key, kind[position])))
        for position, (key, child) in enumerate(items)
    ]
    # A ragged or sparse tensor cannot hold types, so a dict of its parts stands in for it.
    return dict(opened) if hasattr(state, "dtype") else values.rebuild(state, opened)


def _in_containers_of(like: Any, loaded: Any) -> Any:
    """`loaded`, with ragged and sparse tensors where `like` has them."""
    items, parts = values.children(loaded, ()), values.children(like, ())
    if items is None or parts is None:
        return loaded
    by_key = dict(parts)
    return values.rebuild(like, [(key, _in_containers_of(by_key[key], x)) for key, x in items])
