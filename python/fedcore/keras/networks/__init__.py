"""A Keras model and its losses as pure functions."""

from fedcore.keras import tracing

tracing.import_keras()
