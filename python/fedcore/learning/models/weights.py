"""A model's weights, apart from the model."""

from __future__ import annotations

from types import ModuleType
from typing import NamedTuple

import numpy as np

from fedcore import checks, structure
from fedcore.arrays import xp
from fedcore.arrays.typing import Weights
from fedcore.learning import bridges
from fedcore.learning.optimizers.base import unconverted


class ModelWeights(NamedTuple):
    """The weights that training changes, and the rest."""

    trainable: Weights
    non_trainable: Weights

    @classmethod
    @unconverted
    def from_model(cls, model: object) -> ModelWeights:
        """The weights of a PyTorch module or a Flax NNX model, or a TensorFlow model's variables.

        That is a `VariableModel` or a Keras model, whose random seeds are left out. Of what
        `from_torch` and `from_jax` give, they are the first weights.
        """
        if first_weights := getattr(type(model), "first_weights", None):
            return first_weights(model)
        return cls(*_bridge_to(model).weights_of(model))

    @classmethod
    def from_tff_result(cls, struct: structure.Struct) -> ModelWeights:
        """The weights in a `Struct` with the fields `trainable` and `non_trainable`, as lists."""
        checks.instance(struct, structure.Struct, "struct")
        return cls(list(struct.trainable), list(struct.non_trainable))

    @unconverted
    def assign_weights_to(self, model: object) -> None:
        """Copies these weights into a framework's model or a `VariableModel`: all, or none."""
        _bridge_to(model).assign_weights(self, model)

    def convert_variables_to_arrays(self) -> ModelWeights:
        """A copy in NumPy arrays."""
        return structure.map_structure(lambda x: np.array(xp.to_host(xp.asarray(x))), self)


def _bridge_to(model: object) -> ModuleType:
    if (package := bridges.package_for(model)) is None:
        expected = "a VariableModel or a keras.Model, a torch.nn.Module or a flax.nnx.Module"
        raise checks.mismatch("model", expected, checks.brief(model))
    return bridges.load(package)
