"""Federated training and evaluation of Keras, PyTorch and JAX models, and models of your own."""

from typing import TYPE_CHECKING

from fedcore._lazy import lazy_attributes
from fedcore.learning import algorithms, metrics, models, optimizers, templates
from fedcore.learning.model_aggregators import dp_aggregator, robust_aggregator, secure_aggregator
from fedcore.learning.options import ClientWeighting, LoopImplementation

if TYPE_CHECKING:
    from fedcore.learning import model_update_aggregator, programs
    from fedcore.learning.compressing_aggregators import (
        compression_aggregator,
        ddp_secure_aggregator,
    )
    from fedcore.learning.debug_measurements import (
        add_debug_measurements,
        add_debug_measurements_with_mixed_dtype,
    )

__all__ = [
    "ClientWeighting",
    "LoopImplementation",
    "add_debug_measurements",
    "add_debug_measurements_with_mixed_dtype",
    "algorithms",
    "compression_aggregator",
    "ddp_secure_aggregator",
    "dp_aggregator",
    "metrics",
    "model_update_aggregator",
    "models",
    "optimizers",
    "programs",
    "robust_aggregator",
    "secure_aggregator",
    "templates",
]
__getattr__, __dir__ = lazy_attributes(
    __name__,
    {
        "model_update_aggregator": None,
        "programs": None,
        "add_debug_measurements": f"{__name__}.debug_measurements",
        "add_debug_measurements_with_mixed_dtype": f"{__name__}.debug_measurements",
        "compression_aggregator": f"{__name__}.compressing_aggregators",
        "ddp_secure_aggregator": f"{__name__}.compressing_aggregators",
    },
)
