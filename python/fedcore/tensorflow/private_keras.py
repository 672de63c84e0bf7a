"""What training needs of Keras's private API. `internals` has each use, beside the check of it."""

from fedcore.tensorflow.internals.graphs import autograph_enabled
from fedcore.tensorflow.internals.keras_models import (
    compiled_with,
    is_compiled,
    keras_2_names_issued,
    resolve_loss,
    restore_keras_2_classes,
    set_constraint,
)
from fedcore.tensorflow.internals.keras_optimizers import (
    build_keras_2_optimizer,
    keras_2_decay_exclusions,
    optimizer_map,
)
from fedcore.tensorflow.internals.keras_seeds import keras_2_seeds_from
from fedcore.tensorflow.internals.patches import attributes_replaced

__all__ = [
    "attributes_replaced",
    "autograph_enabled",
    "build_keras_2_optimizer",
    "compiled_with",
    "is_compiled",
    "keras_2_decay_exclusions",
    "keras_2_names_issued",
    "keras_2_seeds_from",
    "optimizer_map",
    "resolve_loss",
    "restore_keras_2_classes",
    "set_constraint",
]
