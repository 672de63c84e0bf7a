"""Models of Keras, PyTorch and JAX, and those of your own in TensorFlow."""

from typing import TYPE_CHECKING

from fedcore._lazy import lazy_attributes
from fedcore.learning.models.weights import ModelWeights

if TYPE_CHECKING:
    from fedcore.jax.model import from_jax
    from fedcore.keras.models.functional import FunctionalModel
    from fedcore.keras.models.functional_variables import model_from_functional
    from fedcore.keras.models.saving import load, load_functional_model, save, save_functional_model
    from fedcore.keras.models.variable import BatchOutput, VariableModel
    from fedcore.keras.networks.functional import functional_model_from_keras
    from fedcore.keras.networks.model import from_keras_model
    from fedcore.keras.reconstruction.model import ReconstructionDatasetSplitFn, ReconstructionModel
    from fedcore.learning.models.resolving import weights_type_from_model
    from fedcore.torch.model import from_torch

__all__ = [
    "BatchOutput",
    "FunctionalModel",
    "ModelWeights",
    "ReconstructionDatasetSplitFn",
    "ReconstructionModel",
    "VariableModel",
    "from_jax",
    "from_keras_model",
    "from_torch",
    "functional_model_from_keras",
    "load",
    "load_functional_model",
    "model_from_functional",
    "save",
    "save_functional_model",
    "weights_type_from_model",
]
__getattr__, __dir__ = lazy_attributes(
    __name__,
    {
        "FunctionalModel": "fedcore.keras.models.functional",
        "model_from_functional": "fedcore.keras.models.functional_variables",
        "load": "fedcore.keras.models.saving",
        "load_functional_model": "fedcore.keras.models.saving",
        "save": "fedcore.keras.models.saving",
        "save_functional_model": "fedcore.keras.models.saving",
        "BatchOutput": "fedcore.keras.models.variable",
        "VariableModel": "fedcore.keras.models.variable",
        "functional_model_from_keras": "fedcore.keras.networks.functional",
        "from_keras_model": "fedcore.keras.networks.model",
        "ReconstructionDatasetSplitFn": "fedcore.keras.reconstruction.model",
        "ReconstructionModel": "fedcore.keras.reconstruction.model",
        "weights_type_from_model": f"{__name__}.resolving",
        "from_jax": "fedcore.jax.model",
        "from_torch": "fedcore.torch.model",
    },
    {"from_jax": "jax", "from_torch": "torch"},
)
