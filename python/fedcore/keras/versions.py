"""Tells Keras 3's objects from those of Keras 2, which is the package `tf_keras`.

Each object is taken for what it is, so one program may use both.
"""

import contextlib
import importlib
import importlib.util
import operator
import os
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from fedcore.keras.internals import keras_models

KERAS_2_ROUTE = (
    "If this code was written for Keras 2, install the extra `fedcore[keras2]` (or run "
    "`pip install tf_keras`), and set the environment variable TF_USE_LEGACY_KERAS=1 before "
    "TensorFlow is imported."
)
# The tracebacks with which Keras 3 answers code that Keras 2 took.
_KERAS_2_IDIOMS = (
    r"Unrecognized keyword arguments",
    r"not recognized.*'(lr|decay|jit_compile)'",
    r"has no attribute '(reset_states|get_slot|get_updates|lr|minimize|compute_gradients)'",
    r"has no attribute '(_create_all_weights|input_shape|output_shape)'",
    r"(module|No module named|cannot import name '\w+' from) '(tensorflow\.)?keras",
    r"add_(weight|variable)\(\) got multiple values|Received: add_weight\(",
    r"add_metric\(\)` method is deprecated|\.add_loss\(.*NotImplementedError",
    r"\.variables\(\).*object is not callable",
    r"A KerasTensor cannot be used as input to a TensorFlow function",
    r"Only input tensors may be passed as positional arguments",
    r"Invalid value for argument `reduction`",
    r"File format not supported",
)


def chosen() -> Any:
    """The Keras that `tf.keras` stands for."""
    is_asked_for = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    has_keras_2 = is_asked_for and importlib.util.find_spec("tf_keras")
    return importlib.import_module("tf_keras" if has_keras_2 else "keras")


def classes(path: str) -> tuple[type, ...]:
    """The class at a path such as `layers.Layer`, in each Keras that is loaded."""
    loaded = (sys.modules.get(name) for name in ("keras", "tf_keras"))
    return tuple(operator.attrgetter(path)(module) for module in loaded if module)


def is_keras_2(value: object) -> bool:
    return keras_models.library_of(value) == "tf_keras"


def is_model(value: object) -> bool:
    return isinstance(value, classes("Model"))


def is_metric(value: object) -> bool:
    return isinstance(value, classes("metrics.Metric"))


def is_loss(value: object) -> bool:
    return isinstance(value, classes("losses.Loss"))


def value_of(weight: Any) -> Any:
    """The `tf.Variable` behind a weight. In a stateless scope, Keras 3 gives what stands for it."""
    return keras_models.without_casting(weight) if isinstance(weight, tf.Variable) else weight.value


def path_of(weight: Any) -> str:
    return getattr(weight, "path", None) or weight.name.partition(":")[0]


@contextlib.contextmanager
def pointing_to_keras_2() -> Iterator[None]:
    """Surrounds a user's code, and adds advice to an error that Keras 2 would not have raised."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, ImportError, NotImplementedError) as error:
        if "tf_keras" in sys.modules or "TF_USE_LEGACY_KERAS" in str(error) or not _is_idiom(error):
            raise
        # AutoGraph's classes cannot be made from a message.
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        raise kind(f"{error}\n\n{KERAS_2_ROUTE}".lstrip()) from error


def _is_idiom(error: Exception) -> bool:
    text = "".join(traceback.format_exception(error, chain=False))
    return any(re.search(idiom, text, re.DOTALL) for idiom in _KERAS_2_IDIOMS)
