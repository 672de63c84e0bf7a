"""A `Form` as tf.data has it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from fedcore.runtime.sequences.forms import Form
from fedcore.tensorflow import specs
from fedcore.tensorflow.internals.datasets import dataset_attrs
from fedcore.tensorflow.typing import Dataset
from fedcore.types import TensorType

_MAX_CALLS = 256

_known: weakref.WeakValueDictionary[Hashable, ElementForm] = weakref.WeakValueDictionary()


class ElementForm(Form):
    """Equal specs of dense tensors in plain containers have one form."""

    def __init__(self, spec: object) -> None:
        super().__init__(spec)
        self.leaves = tf.nest.flatten(spec)
        self.is_dense = bool(self.leaves) and all(
            isinstance(leaf, tf.TensorSpec) and leaf.dtype not in (tf.variant, tf.resource)
            for leaf in self.leaves
        )
        # What calls on such a dataset have made, by what is known of the call.
        self.calls: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, spec: object) -> ElementForm:
        key = _key(spec)
        if (form := _known.get(key)) is None:
            form = _known[key] = cls(tf.nest.map_structure(lambda leaf: leaf, spec))
        return form

    def __reduce__(self) -> tuple[object, ...]:
        return _arrive, (self.example,)

    def remember(self, key: Hashable | None, made: object) -> None:
        if len(self.calls) >= _MAX_CALLS:
            self.calls.clear()
        if key is not None:
            self.calls[key] = made

    @functools.cached_property
    def flat(self) -> ElementForm:
        """The form of the same tensors in a tuple."""
        return ElementForm.of(tuple(self.leaves))

    @functools.cached_property
    def batched(self) -> ElementForm:
        return ElementForm.of(self.stand_in.batch(1).element_spec)

    def spec(self) -> Any:
        """A copy, which its user may change."""
        return tf.nest.pack_sequence_as(self.example, self.leaves)

    @functools.cached_property
    def components(self) -> tuple[TensorType, ...]:
        return tuple(TensorType(leaf.dtype, leaf.shape) for leaf in self.leaves)

    @functools.cached_property
    def stand_in(self) -> Dataset:
        """An empty dataset of this form."""
        with tf.init_scope():
            variant = tf.data.experimental.to_variant(tf.data.Dataset.range(0))
            if self.is_dense:
                # Some ops compare their settings with the tensors that their input says it has.
                shapes = [leaf.shape for leaf in self.leaves]
                sizes = [
                    [0, *(size or 0 for size in (shape if shape.rank else ()))] for shape in shapes
                ]
                rows = [
                    tf.zeros(size, leaf.dtype)
                    for size, leaf in zip(sizes, self.leaves, strict=True)
                ]
                variant = tf.raw_ops.TensorSliceDataset(components=rows, output_shapes=shapes)
            return tf.data.experimental.from_variant(variant, self.spec())

    @functools.cached_property
    def attrs(self) -> dict[str, Any]:
        """The `output_types` and `output_shapes` of an op that makes such a dataset."""
        return dataset_attrs(self.stand_in)


def tf_form(form: Form) -> ElementForm:
    if isinstance(form, ElementForm):
        return form
    if (found := vars(form).get("tf_form")) is None:
        spec = tf.nest.map_structure(specs.leaf_spec, form.example)
        found = vars(form)["tf_form"] = ElementForm.of(spec)
    return found


def _arrive(spec: object) -> ElementForm:
    return ElementForm.of(spec)


def _key(spec: Any) -> Hashable:
    if type(spec) is tf.TensorSpec:
        return spec.dtype, spec.name, None if spec.shape.rank is None else tuple(spec.shape)
    if isinstance(spec, dict) and type(spec).__name__ in ("dict", "OrderedDict"):
        return type(spec), *((name, _key(item)) for name, item in spec.items())
    if isinstance(spec, tuple):
        return type(spec), *map(_key, spec)
    return object()
