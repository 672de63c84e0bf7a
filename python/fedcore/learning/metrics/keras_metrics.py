"""Keras metrics as pure functions, and two that count."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from fedcore.tensorflow import private
from fedcore.types.nests import Where


def rows_of(batch: Any) -> Any:
    """The number of examples in a nest of batched tensors, as an int64 tensor."""
    first = tf.nest.flatten(batch)[0]
    if isinstance(first, tf.RaggedTensor):
        return first.nrows(tf.int64)
    return tf.shape(first, tf.int64)[0]


class NumExamplesCounter(keras.metrics.Sum):
    """Counts examples, by the first dimension of the labels."""

    def __init__(self, name: str = "num_examples", dtype: Any = "int64") -> None:
        super().__init__(name, tf.as_dtype(dtype).name)

    def update_state(self, y_true: Any, y_pred: Any = None, sample_weight: Any = None) -> None:
        super().update_state(rows_of(y_true))


class NumBatchesCounter(keras.metrics.Sum):
    """Counts batches."""

    def __init__(self, name: str = "num_batches", dtype: Any = "int64") -> None:
        super().__init__(name, tf.as_dtype(dtype).name)

    def update_state(self, y_true: Any, y_pred: Any = None, sample_weight: Any = None) -> None:
        super().update_state(1)


def as_metric(given: Any, where: Where) -> Any:
    """The Keras metric that `given` is, or that it makes."""
    metric = given if isinstance(given, keras.Metric) or not callable(given) else given()
    if not isinstance(metric, keras.Metric):
        raise where.mismatch("a keras.metrics.Metric, or a function that makes one", repr(metric))
    for name, value in vars(metric).items():
        if isinstance(value, tf.Variable):
            advice = "Keras 3 does not track it, so it cannot be summed. Use self.add_variable."
            raise where.mismatch("a metric with Keras variables", f"the tf.Variable {name}", advice)
    return metric


def stable_names(metrics: Sequence[Any]) -> list[str]:
    """The metrics' names, as if they were the first of their classes in this process.

    Keras numbers unnamed metrics across the process, so that the same `model_fn` would report
    `precision` in training and `precision_1` in evaluation. A number is taken for Keras's own only
    if it is among the last that Keras gave out.
    """
    names = [metric.name for metric in metrics]
    numbered = collections.defaultdict(list)
    for index, metric in enumerate(metrics):
        found: Any = re.fullmatch(r"(.*?)(?:_(\d+))?", metric.name, re.DOTALL)
        if found[1].replace("_", "") == type(metric).__name__.replace("_", "").lower():
            numbered[found[1]].append((int(found[2] or 0), index))
    for stem, group in numbered.items():
        first = private.keras_names_issued(stem) - len(group)
        if first > 0 and sorted(number - first for number, _ in group) == list(range(len(group))):
            for number, index in group:
                names[index] = stem if number == first else f"{stem}_{number - first}"
    return names


def first_state(metric: Any) -> list[Any]:
    """The values of a metric's variables before any batch."""
    return [tf.convert_to_tensor(value) for value in metric.stateless_reset_state()]


def next_state(metric: Any, values: Sequence[Any], labels: Any, predictions: Any) -> list[Any]:
    """The values of a metric's variables after one more batch."""
    updated = metric.stateless_update_state(values, labels, predictions)
    # Some updates lose their static shape, and Keras would refuse them at the next batch.
    return [
        value if value.shape.is_fully_defined() else tf.ensure_shape(value, variable.shape)
        for value, variable in zip(
            map(tf.convert_to_tensor, updated), metric.variables, strict=True
        )
    ]


def create_keras_metric_finalizer(metric: Any) -> Callable[[Sequence[Any]], Any]:
    """A function from the values of a Keras metric's variables to the metric's result.

    `metric` is a metric, which is left as it is, or a function that makes one.
    """
    made = as_metric(metric, Where("metric"))
    return lambda values: made.stateless_result(list(values))


def create_functional_metric_fns(metrics_constructor: Any) -> tuple[Any, Any, Any]:
    """The `metrics_fns` of a `FunctionalModel`: initialize, update and finalize.

    `metrics_constructor` makes a Keras metric or a mapping of them, or is a mapping of functions
    that each make one.
    """
    return functions_of(construct(metrics_constructor))


def construct(constructor: Any) -> Any:
    where = Where("metrics_constructor")
    if not isinstance(constructor, Mapping) and not callable(constructor):
        raise where.mismatch("a function, or a mapping of functions", repr(constructor))
    with tf.init_scope():
        made = constructor if isinstance(constructor, Mapping | keras.Metric) else constructor()
        return tf.nest.map_structure(lambda item: as_metric(item, where), made)


def functions_of(metrics: Any) -> tuple[Any, Any, Any]:
    def for_each(function: Callable[[Any, Any], Any], state: Any) -> Any:
        values = iter(tf.nest.flatten(state))
        return tf.nest.map_structure(
            lambda metric: function(metric, [next(values) for _ in metric.variables]), metrics
        )

    def initialize() -> Any:
        return tf.nest.map_structure(lambda metric: tuple(first_state(metric)), metrics)

    def update(state: Any, labels: Any, batch_output: Any, sample_weight: Any = None) -> Any:
        def one(metric: Any, values: list[Any]) -> tuple[Any, ...]:
            return tuple(next_state(metric, values, labels, batch_output.predictions))

        return for_each(one, state)

    def finalize(state: Any) -> Any:
        return for_each(lambda metric, values: metric.stateless_result(values), state)

    plain = tf.autograph.experimental.do_not_convert
    return plain(initialize), plain(update), plain(finalize)
