"""A user's code for the server as TensorFlow code, and Keras's optimizers there."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from fedcore.keras.functions import with_autograph
from fedcore.keras.legacy.advice import pointing_to_keras_2
from fedcore.keras.optimizers import adapting
from fedcore.keras.optimizers.traits import Traits
from fedcore.learning.frameworks import AnyOptimizer, Framework, Function
from fedcore.tensorflow import computation
from fedcore.tracing.computation import Computation


class TensorFlow(Framework):
    """`traits` are what a Keras optimizer would see of each of the flat trainable weights."""

    def __init__(self, traits: Sequence[Traits]) -> None:
        self.traits = traits

    def server_computation(self, function: Function, *types: object) -> Computation:
        return computation(function, *types)

    def user_function(self, function: Function) -> Function:
        return with_autograph(function)

    def user_schedule(self, schedule: Function) -> Function:
        return with_autograph(schedule)

    def server_optimizer(self, given: object, argument: str) -> AnyOptimizer:
        return adapting.AtServer(adapting.as_optimizer(given, argument, self.traits), self.traits)

    def callable_optimizer(self, optimizer: AnyOptimizer) -> AnyOptimizer:
        is_ready = isinstance(optimizer, adapting.AtServer)
        return optimizer if is_ready else adapting.AtServer(optimizer, ())

    @contextlib.contextmanager
    def outside_traces(self) -> Iterator[None]:
        with tf.init_scope(), pointing_to_keras_2():
            yield
