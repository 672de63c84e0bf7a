"""Keras's metrics as pure functions."""

from fedcore.keras import tracing

tracing.import_keras()
