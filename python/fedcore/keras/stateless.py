"""Keras 3's `StatelessScope`, for plain `tf.Variable`s as well."""

import contextlib
from collections.abc import Iterable

import keras
import tensorflow as tf

from fedcore.keras import versions
from fedcore.keras.typing import Weight
from fedcore.tensorflow.internals.assumptions import assumption
from fedcore.tensorflow.typing import Tensor


class StatelessScope(keras.StatelessScope):
    """Inside it, values stand in for variables, and assignments only change those values."""

    def __init__(
        self,
        pairs: Iterable[tuple[Weight, object]] = (),
        *,
        version: versions.Version = versions.KERAS_3,
        **options: bool,
    ) -> None:
        keras_scopes.require()
        pairs = list(pairs)
        super().__init__([pair for pair in pairs if isinstance(pair[0], keras.Variable)], **options)
        self._version = version
        for variable, value in pairs:
            if not isinstance(variable, keras.Variable):
                variable = versions.value_of(variable)
                super().add_update((variable, fitted(value, variable)))

    def __enter__(self) -> "StatelessScope":
        self._exits = contextlib.ExitStack()
        self._exits.enter_context(self._version.consulting(self))
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        self._exits.close()
        super().__exit__(*error)


@assumption("how Keras's variables and layers consult a StatelessScope")
def keras_scopes() -> bool:
    asked: list[Weight] = []

    class Watching(StatelessScope):
        def get_current_value(self, variable: Weight) -> Tensor | None:
            asked.append(variable)
            return super().get_current_value(variable)

        def add_update(self, update: tuple[Weight, Tensor]) -> None:
            super().add_update((update[0], 10 * update[1]))

    variable, layer = keras.Variable(1, dtype="int64"), keras.layers.Identity()
    with Watching([(variable, 2)], collect_losses=True, initialize_variables=False):
        variable.assign(3 + variable.value)
        inside = int(variable.value)
        layer.add_loss(tf.constant(1.0))
        losses = len(layer.losses)
    return bool(asked) and (inside, losses, int(variable.value), layer.losses) == (50, 1, 1, [])


def fitted(value: object, variable: Weight) -> Tensor:
    if not tf.is_tensor(value):
        value = tf.convert_to_tensor(value, variable.dtype)
    tensor = tf.cast(tf.convert_to_tensor(value), variable.dtype)
    if not tensor.shape.is_compatible_with(variable.shape):
        raise ValueError(
            f"{variable.name}: expected the shape {variable.shape}, found {tensor.shape}."
        )
    return tensor if tensor.shape == variable.shape else tf.ensure_shape(tensor, variable.shape)
