"""What `train_model` saves after each round, and how it finds it again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fedcore.arrays.typing import State
from fedcore.program import (
    FederatedDataSourceIterator,
    FileProgramStateManager,
    ProgramStateManager,
    ReleaseManager,
    ResumableStateManager,
    materialize_value,
    values,
)
from fedcore.program.release import wrappers
from fedcore.types import TensorType


class ProgramState(NamedTuple):
    """A checkpoint of `train_model`. The timestamp is None unless evaluation goes by the clock."""

    state: Any
    round_number: int
    next_evaluation_timestamp_seconds: int | None
    data_iterator: FederatedDataSourceIterator | None

    def _other_form(self) -> "ProgramState":
        """Lets a `FileProgramStateManager` load a checkpoint with or without a timestamp."""
        timestamp = 0 if self.next_evaluation_timestamp_seconds is None else None
        return self._replace(next_evaluation_timestamp_seconds=timestamp)


def note(manager: ProgramStateManager[Any], notes: Mapping[str, values.JsonData]) -> None:
    if isinstance(manager, ResumableStateManager):
        manager.set_notes(notes)


def notes_of(manager: ProgramStateManager[Any]) -> Mapping[str, Any]:
    return manager.get_notes() if isinstance(manager, ResumableStateManager) else {}


async def save(
    manager: ProgramStateManager[Any],
    checkpoint: ProgramState,
    outputs: Mapping[str, ReleaseManager[Any, Any] | None],
    notes: Mapping[str, values.JsonData],
) -> None:
    """Saves the progress of the release managers too, each under its name in `outputs`."""
    progress = {name: wrappers.progress_of([each]) for name, each in outputs.items()}
    note(manager, {**progress, **notes})
    iterator = checkpoint.data_iterator
    may_keep_it = not isinstance(manager, FileProgramStateManager)
    if may_keep_it and iterator is not None and values.is_serializable(iterator):
        checkpoint = checkpoint._replace(data_iterator=iterator.from_bytes(iterator.to_bytes()))
    await manager.save(checkpoint, checkpoint.round_number)


async def structure_of(state: State) -> State:
    """To load a state with. Only references can tell that a size may change between rounds."""
    for _, leaf in values.leaves(state):
        kind = getattr(leaf, "type_signature", None)
        if isinstance(kind, TensorType) and (kind.shape is None or None in kind.shape):
            return state
    return await materialize_value(state)
