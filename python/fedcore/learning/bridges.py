"""Reaches the frameworks' packages, which are layers above this one, only for their own objects."""

import importlib
from types import ModuleType

# From where a model's class is defined to the package of fedcore that knows it.
_PACKAGES = {
    **dict.fromkeys(("keras.", "tf_keras.", "fedcore.keras."), "keras"),
    "torch.": "torch",
    "flax.": "jax",
}


def package_for(value: object) -> str | None:
    """`keras`, `torch` or `jax` for a model of that framework, and None for anything else."""
    for base in type(value).__mro__:
        for prefix, package in _PACKAGES.items():
            if base.__module__.startswith(prefix):
                return package
    return None


def load(package: str) -> ModuleType:
    """Its module `model`, which has `weights_of(model)` and `assign_weights(weights, model)`."""
    return importlib.import_module(f"fedcore.{package}.model")
