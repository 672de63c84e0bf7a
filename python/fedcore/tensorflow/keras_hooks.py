"""Any TensorFlow code may use Keras, so traces call up to `fedcore.keras`. That loads no Keras."""

import contextlib
import importlib


def surrounding_users_code() -> contextlib.AbstractContextManager[None]:
    return importlib.import_module("fedcore.keras.tracing").surrounded()


def fast_recurrent_layers() -> contextlib.AbstractContextManager[None]:
    return importlib.import_module("fedcore.keras.recurrent.substitution").active()
