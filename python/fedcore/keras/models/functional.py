"""Models made of pure functions."""

import collections
import contextlib
from collections.abc import Callable

import tensorflow as tf

from fedcore import structure
from fedcore.keras.functions import inlined_method, unconverted
from fedcore.keras.metrics import keras_metrics
from fedcore.keras.models.variable import BatchOutput, split_batch
from fedcore.keras.typing import MetricsFns, Nest, Specs
from fedcore.tensorflow.typing import Tensor
from fedcore.types import to_type, type_to_tf_tensor_specs
from fedcore.types.nests import Where


def _no_metrics(*_: object) -> collections.OrderedDict[str, Nest]:
    return collections.OrderedDict()


class FunctionalModel:
    """A model without variables: its weights are an argument.

    It goes in place of a `model_fn`, and is faster than a `VariableModel`. Weights and metrics may
    be in any container that `fedcore.structure` knows. A state holds a list, named tuple or
    `Struct` that is directly in `initial_weights` as a plain tuple.
    `metrics.create_functional_metric_fns` makes `metrics_fns` of Keras metrics.

    Args:
        initial_weights: A pair of nests of NumPy arrays: the trainable weights, and the rest.
        predict_on_batch_fn: `(weights, x, training)` gives the output.
        loss_fn: `(output, label, sample_weight)` gives a scalar.
        metrics_fns: `initialize()`, `update(state, labels, batch_output, sample_weight)` and
            `finalize(state)`. The states are summed over clients.
        input_spec: The specs of a batch, such as a dataset's `element_spec`.
    """

    def __init__(
        self,
        *,
        initial_weights: Nest,
        predict_on_batch_fn: Callable[[Nest, Nest, bool], Nest],
        loss_fn: Callable[[Nest, Nest, Nest], Tensor],
        metrics_fns: MetricsFns = (_no_metrics, _no_metrics, _no_metrics),
        input_spec: Specs,
    ) -> None:
        where = Where("initial_weights")
        if not isinstance(initial_weights, tuple | list) or len(initial_weights) != 2:
            raise where.mismatch("a pair (trainable, non_trainable)", repr(initial_weights))
        for weight in filter(tf.is_tensor, structure.flatten(initial_weights)):
            raise where.mismatch("NumPy arrays", type(weight).__name__)
        self._initial_weights = initial_weights
        self._predict = predict_on_batch_fn
        self._loss = loss_fn
        self._initialize_metrics, self._update_metrics, self._finalize_metrics = metrics_fns
        self._input_spec = input_spec
        self._are_metrics_sized = self._update_metrics is _no_metrics

    @property
    def initial_weights(self) -> Nest:
        """The trainable and non-trainable weights that training starts from."""
        return self._initial_weights

    @property
    def input_spec(self) -> Specs:
        """The nest of `tf.TensorSpec`s that describes a batch."""
        return self._input_spec

    @inlined_method
    def predict_on_batch(self, model_weights: Nest, x: Nest, training: bool = True) -> Nest:
        """The model's output for the inputs `x`."""
        return self._predict(model_weights, x, training)

    def loss(self, output: Nest, label: Nest, sample_weight: Nest = None) -> Tensor:
        """The scalar to minimise."""
        return self._loss(output, label, sample_weight)

    @inlined_method
    @unconverted
    def initialize_metrics_state(self) -> Nest:
        """The metrics' state before any batch."""
        if not self._are_metrics_sized:
            self._are_metrics_sized = True
            # A model that cannot take its input_spec gives its error where it is really used.
            with tf.init_scope(), contextlib.suppress(Exception):
                self._size_metrics()
        return structure.map_structure(tf.convert_to_tensor, self._initialize_metrics())

    def _size_metrics(self) -> None:
        """Traces a batch, since metrics such as `F1Score` take their shapes from the first."""

        def trial(batch: Nest) -> None:
            inputs, labels, _ = split_batch(batch)
            weights = structure.map_structure(tf.convert_to_tensor, self._initial_weights)
            predictions = self.predict_on_batch(weights, inputs, False)
            rows = tf.cast(keras_metrics.rows_of(predictions), tf.int32)
            output = BatchOutput(self.loss(predictions, labels), predictions, rows)
            self.update_metrics_state(self.initialize_metrics_state(), labels, output)

        spec = self._input_spec
        if not all(isinstance(leaf, tf.TypeSpec) for leaf in structure.flatten(spec)):
            spec = type_to_tf_tensor_specs(to_type(spec))
        tf.function(trial).get_concrete_function(spec)

    @inlined_method
    def update_metrics_state(
        self, state: Nest, labels: Nest, batch_output: BatchOutput, sample_weight: Nest = None
    ) -> Nest:
        """The metrics' state after one more batch."""
        return self._update_metrics(state, labels, batch_output, sample_weight)

    @inlined_method
    def finalize_metrics(self, state: Nest) -> Nest:
        """The metrics of a state."""
        return self._finalize_metrics(state)
