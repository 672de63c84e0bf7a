"""What an optimizer may ask of a weight besides its value."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Mapping

import keras
import tensorflow as tf

from fedcore import structure
from fedcore.keras.typing import Constraint, PlainVariable, Weight
from fedcore.tensorflow.typing import Spec, Tensor
from fedcore.types import Type, nests


@dataclasses.dataclass(frozen=True)
class Traits:
    # Such as `dense/kernel`. Empty for a weight without a name.
    path: str = ""
    constraint: Constraint | None = None
    # Whether the gradient is the next value, as for the scales of float8 layers.
    is_overwritten: bool = False
    # The variable's other attributes, its user's own included.
    attributes: Mapping[str, object] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, variable: Weight) -> "Traits":
        """Those of a Keras or TensorFlow variable."""
        attributes = {name: x for name, x in vars(variable).items() if not name.startswith("_")}
        attributes.pop("overwrite_with_gradient", None)
        path = attributes.pop("path", None) or getattr(variable, "path", None)
        return cls(
            path or _valid_path(variable.name.partition(":")[0].split("/")),
            getattr(variable, "constraint", None),
            bool(getattr(variable, "overwrite_with_gradient", False)),
            {**attributes, "regularizer": getattr(variable, "regularizer", None)},
        )

    @classmethod
    def at(cls, keys: Iterable[str | int]) -> "Traits":
        """Those of an array, which is named by the fields that lead to it."""
        return cls(_valid_path(key for key in keys if isinstance(key, str)))

    def constrained(self, weight: Tensor) -> Tensor:
        if self.constraint is None:
            return weight
        return tf.ensure_shape(tf.cast(self.constraint(weight), weight.dtype), weight.shape)

    def stand_in(self, spec: Spec, index: int, fill: str = "zeros") -> Weight:
        """A new Keras variable with these traits."""
        *layers, name = (self.path or f"weight_{index}").split("/")
        with contextlib.ExitStack() as scopes:
            for layer in layers:
                scopes.enter_context(keras.name_scope(layer))
            variable = keras.Variable(fill, tuple(spec.shape), spec.dtype.name, name=name)
        if self.constraint is not None:
            variable.constraint = _Constraint(self.constraint)
        variable.overwrite_with_gradient = self.is_overwritten
        for attribute, value in self.attributes.items():
            setattr(variable, attribute, value)
        return variable

    def tf_variable(self, value: object) -> PlainVariable:
        """A new `tf.Variable` with this name and constraint."""
        return tf.Variable(value, name=self.path or None, constraint=self.constraint)


def by_field(kind: Type) -> list[Traits]:
    """For weights of this type that are no variables, in the order of `structure.flatten`."""
    paths = [path for path, _ in nests.leaves(kind)]
    order = structure.flatten(nests.pack(kind, iter(range(len(paths)))))
    return [Traits.at(paths[index]) for index in order]


def overwritten_among(traits: Iterable[Traits]) -> set[int]:
    return {place for place, item in enumerate(traits) if item.is_overwritten}


class _Constraint(keras.constraints.Constraint):
    """That of a `tf.Variable` may be any function, which Keras would refuse."""

    def __init__(self, function: Constraint) -> None:
        self._function = function

    def __call__(self, weight: Tensor) -> Tensor:
        return self._function(weight)


def _valid_path(names: Iterable[str]) -> str:
    """TensorFlow's graphs allow few characters in a name."""
    return "/".join(re.sub(r"[^A-Za-z0-9.]", "_", name).lstrip("_") or "unnamed" for name in names)
