"""Notices a resumed run that was built with other settings than its checkpoint holds.

A builder's arguments go into the first state, which a checkpoint replaces. The run itself may have
changed them since, so a checkpoint's notes keep what they were at first.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from fedcore import checks
from fedcore.program import references, values
from fedcore.program.checkpoints.state_manager import ProgramStateManager

NOTE = "first_settings"
Settings: TypeAlias = dict[str, str]

# A model's first weights are often random, and a resume is meant to replace them.
_WEIGHTS = frozenset({"global_model_weights", "trainable", "non_trainable"})
_MAX_LISTED = 16
# What no round changes in a private aggregator's state.
_CONSTANTS = (
    "noise_multiplier",
    "denominator",
    "target_quantile",
    "numerator_state/stddev",
    "numerator_state/l2_norm_clip",
    "quantile_estimator_state/learning_rate",
)


def of(state: object) -> Settings:
    """By path, the text of each leaf that could be a setting."""
    return {name: text for name, text, _ in _candidates(state)}


async def first_saved(
    manager: ProgramStateManager[Any], structure: object, notes: Mapping[str, values.JsonData]
) -> Any:
    """For a checkpoint without the note, version 0 if that is still there."""
    if NOTE in notes or not hasattr(manager, "get_versions"):
        return None
    if 0 not in (await manager.get_versions() or ()):
        return None
    try:
        return await manager.load(0, structure)
    except ValueError:  # It is damaged, and the run does not need it.
        return None


async def recorded(
    notes: Mapping[str, values.JsonData], first: object, state: object, process: object
) -> Mapping[str, object]:
    """The run's first settings: from its notes, its `first` state, or else its latest."""
    if NOTE in notes:
        if not isinstance(noted := notes[NOTE], Mapping):
            raise ValueError(f"The checkpoint's settings are damaged: {checks.brief(noted)}.")
        return noted
    if first is not None:
        return of(first)
    hparams = process.get_hparams(state) if hasattr(process, "get_hparams") else ()
    offered = of(await references.materialize_value(hparams))
    return {
        name: text
        for name, text in of(state).items()
        if name in offered or name.endswith(_CONSTANTS)
    }


async def refuse_changes(
    before: Mapping[str, object],
    state: object,
    built: object,
    build_again: Callable[[], Awaitable[object]],
) -> None:
    """Raises a ValueError if going on from `state` would ignore a setting in the state `built`."""
    latest = of(state)
    changed = {
        name: text
        for name, text, may_be_learnt in _candidates(built)
        if text not in (before.get(name, text), latest.get(name))
        and not (may_be_learnt and before[name] != latest.get(name))
    }
    # What is drawn anew for each first state, as a rotation's seed is, was no argument.
    first, again = [of(await build_again()) if changed else {} for _ in range(2)]
    if lines := [
        checks.message(name, before[name], text)
        for name, text in changed.items()
        if again.get(name) == first.get(name)
    ]:
        raise ValueError(
            "The checkpoint's run was built with other settings, and resuming it would ignore "
            "these. Build the process as before, or keep the new run in another folder.\n  "
            + "\n  ".join(lines[:_MAX_LISTED])
        )


def _candidates(state: object) -> Iterator[tuple[str, str, bool]]:
    """Each with its path, its text, and whether it could as well be a few random weights."""
    leaves = list(values.leaves(state))
    # An array filled with one number is a setting. One of a single element may also be a weight.
    least_filled = 2 if all(_WEIGHTS.isdisjoint(path) for path, _ in leaves) else 1
    for path, leaf in leaves:
        is_data = isinstance(leaf, int | float | str | bytes) or hasattr(leaf, "__array__")
        if not is_data or not _WEIGHTS.isdisjoint(path):
            continue
        name, array = "/".join(map(str, path)), np.asarray(leaf)
        if array.ndim == 0 or (array.size >= least_filled and (array == array.flat[0]).all()):
            yield name, str(array.flat[0]), False
        elif array.size <= _MAX_LISTED:
            yield name, f"[{', '.join(map(str, array.flat))}]", array.dtype.kind not in "iu"
