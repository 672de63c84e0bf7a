"""Points the authors of code for Keras 2 to it, when Keras 3 refuses that code."""

import contextlib
import re
import sys
import traceback
from collections.abc import Iterator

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
