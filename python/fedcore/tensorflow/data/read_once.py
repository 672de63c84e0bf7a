"""Makes rows of a small dataset that never changes, by reading it once through tf.data."""

import threading
import weakref

import tensorflow as tf

from fedcore.runtime.sequences import tensors
from fedcore.runtime.sequences.elements import Elements
from fedcore.runtime.sequences.forms import Form
from fedcore.runtime.sequences.recipes import Recipe
from fedcore.runtime.sequences.tensors import CannotPackError
from fedcore.runtime.values import layouts
from fedcore.tensorflow import specs
from fedcore.tensorflow.data import lazy, restarting
from fedcore.tensorflow.data.element_functions import ElementFunction
from fedcore.tensorflow.data.forms import tf_form
from fedcore.tensorflow.internals.datasets import dataset_class, dataset_functions, untuned
from fedcore.tensorflow.typing import Dataset, Tensor

MAX_ELEMENTS = 10_000
"""A dataset with more elements than this is not read."""
MAX_TOTAL_BYTES = 2 << 30
"""The copies that are kept for living datasets stay below this."""

_MAX_SOURCE_ELEMENTS = 1_000_000
_REPEATABLE = frozenset(
    f"{step}Dataset"
    for step in (
        *("TensorSlice", "Tensor", "Range", "Batch", "PaddedBatch", "ParallelBatch"),
        *("Map", "ParallelMap", "Filter", "Take", "Skip", "Repeat", "Shard"),
        *("Zip", "Concatenate", "Prefetch", "Options"),
    )
)


class _Budget:
    def __init__(self) -> None:
        self.used = 0
        # Reentrant, because the garbage collector may release from inside `admit`.
        self._lock = threading.RLock()

    def admit(self, copy: Recipe) -> bool:
        """Whether there is room to keep it. If so, it counts for as long as it lives."""
        size = size_of(copy)
        with self._lock:
            if self.used + size > MAX_TOTAL_BYTES:
                return False
            self.used += size
        weakref.finalize(copy, self._release, size)
        return True

    def _release(self, size: int) -> None:
        with self._lock:
            self.used -= size


budget = _Budget()


def size_of(copy: Recipe) -> int:
    return int(copy.table.element_bytes * copy.numbers[1])


def is_repeatable(dataset: Dataset) -> bool:
    """Whether it is small, and provably gives the same elements every time."""
    return all(map(_is_repeatable_step, restarting.steps(dataset)))


def _is_repeatable_step(step: Dataset) -> bool:
    if isinstance(step, lazy.LazyDataset):
        if (recipe := lazy.recipe_of(step)) is not None:
            return is_repeatable_recipe(recipe)
        return step.link is not None and not step.link.step.changes and _is_small(step)
    if dataset_class(step) not in _REPEATABLE or not _is_small(step):
        return False
    return all(ElementFunction.of(function).is_pure for function in dataset_functions(step))


def is_repeatable_recipe(recipe: Recipe) -> bool:
    is_small = max(recipe.numbers[1], recipe.length) <= _MAX_SOURCE_ELEMENTS
    return is_small and not recipe.chain.changes


def _is_small(step: Dataset) -> bool:
    length = int(step.cardinality())
    if length == tf.data.UNKNOWN_CARDINALITY:
        # That comes from a filter, which the steps before it bound, unless it is repeated.
        return dataset_class(step) not in ("RepeatDataset", "")
    return 0 <= length <= _MAX_SOURCE_ELEMENTS


def copy_of(variant: Tensor, form: Form) -> Recipe:
    """Raises `CannotPackError`."""
    form, found, size = tf_form(form).flat, [], 0
    try:
        for element in untuned(tf.data.experimental.from_variant(variant, form.spec())):
            found.append(list(map(specs.to_array, element)))
            size += sum(array.nbytes + tensors.text_bytes(array) for array in found[-1])
            tensors.check_size(size)
            if len(found) > MAX_ELEMENTS:
                raise CannotPackError(f"it has more than {MAX_ELEMENTS:,} elements")
    except tf.errors.OpError:
        # The computation may never reach the element that fails; if it does, it will say so.
        raise CannotPackError("one of its elements fails") from None
    packed = layouts.pack_sequences([found], form.flat_kind)
    return Recipe.of_rows(form, Elements.unpacked(packed, form.components).tensors)
