"""Keras metrics as pure functions, and two that count."""

import collections
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from fedcore import structure
from fedcore.keras import tracing, versions
from fedcore.keras.functions import is_in_function_within, traceable, unconverted
from fedcore.keras.legacy.advice import pointing_to_keras_2
from fedcore.keras.metrics import identifiers, targets
from fedcore.keras.models.variable import BatchOutput
from fedcore.keras.stateless import StatelessScope
from fedcore.keras.typing import Finalizer, Metric, MetricsFns, Nest, PlainVariable, Weight
from fedcore.keras.versions import is_metric
from fedcore.tensorflow.typing import Tensor
from fedcore.types import containers, nests
from fedcore.types.arrays import Array
from fedcore.types.nests import Where

_Sum: Any = versions.chosen().metrics.Sum
IMPURITY = "uses its variables inside a tf.function, or changes them in a loop or a branch"


@unconverted
def rows_of(batch: Nest) -> Tensor:
    """The number of examples in a nest of batched tensors, as an int64 tensor."""
    first = next(leaf for leaf in structure.flatten(batch) if leaf is not None)
    if isinstance(first, tf.RaggedTensor):
        return first.nrows(tf.int64)
    return tf.shape(first, tf.int64)[0]


class NumExamplesCounter(_Sum):
    """Counts examples, by the first dimension of the labels."""

    def __init__(self, name: str = "num_examples", dtype: object = "int64") -> None:
        super().__init__(name, tf.as_dtype(dtype).name)

    def update_state(self, y_true: Nest, y_pred: Nest = None, sample_weight: Nest = None) -> None:
        super().update_state(rows_of(y_true))


class NumBatchesCounter(_Sum):
    """Counts batches."""

    def __init__(self, name: str = "num_batches", dtype: object = "int64") -> None:
        super().__init__(name, tf.as_dtype(dtype).name)

    def update_state(self, y_true: Nest, y_pred: Nest = None, sample_weight: Nest = None) -> None:
        super().update_state(1)


def as_metric(given: object, where: Where) -> Metric:
    """The Keras metric that `given` is, names, computes or makes."""
    metric = identifiers.resolved(given, where)
    if not is_metric(metric):
        expected = "a keras.metrics.Metric, or a function that makes one, or a name"
        raise where.mismatch(expected, repr(metric))
    tracing.require_backend()
    versions.of(metric).check_metric(metric, where)
    return metric


def listed(given: Sequence[object] | None, argument: str) -> list[Metric]:
    """Metrics, from a list of them or of functions that make them."""
    if not isinstance(given, list | tuple | None):
        raise Where(argument).mismatch("a list", repr(given))
    return [as_metric(item, Where(argument, (i,))) for i, item in enumerate(given or ())]


def by_name(
    given: Sequence[object] | None, argument: str, weighted: Sequence[Metric] = ()
) -> dict[str, Metric]:
    """As in Keras, a weighted metric whose name is taken gets the prefix `weighted_`."""
    plain = listed(given, argument)
    metrics = [*plain, *weighted]
    names = stable_names(metrics)
    taken = set(names[: len(plain)])
    names[len(plain) :] = (f"weighted_{n}" if n in taken else n for n in names[len(plain) :])
    for name, count in collections.Counter([*names, "loss"]).items():
        if count > 1:
            raise ValueError(f"{argument}: the name {name!r} is taken. Give each its own name=.")
    return dict(zip(names, metrics, strict=True))


def variables_of(metrics: Mapping[str, Metric]) -> list[PlainVariable]:
    return [versions.value_of(v) for metric in metrics.values() for v in metric.variables]


@unconverted
def values_of(metrics: Mapping[str, Metric]) -> collections.OrderedDict[str, list[Tensor]]:
    """The unfinalized metrics."""
    return collections.OrderedDict(
        (name, [tf.convert_to_tensor(variable) for variable in metric.variables])
        for name, metric in metrics.items()
    )


def finalizers_of(metrics: Mapping[str, Metric]) -> collections.OrderedDict[str, Finalizer]:
    return collections.OrderedDict(
        (name, create_keras_metric_finalizer(metric)) for name, metric in metrics.items()
    )


def check_compares(metric: Metric, where: Where) -> None:
    """Refuses the likes of `Mean` and `Sum`, which would take the predictions for weights."""
    update = versions.of(metric).update_method(metric)
    if list(inspect.signature(update).parameters)[1:2] == ["sample_weight"]:
        raise where.mismatch(
            "a metric that compares labels with predictions",
            f"a {type(metric).__name__}, whose update_state takes values and their weights",
            "For the mean of a function of both, use keras.metrics.MeanMetricWrapper.",
        )


def stable_names(metrics: Sequence[Metric]) -> list[str]:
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
        first = versions.of(metrics[group[0][1]]).names_issued(stem) - len(group)
        if first > 0 and sorted(number - first for number, _ in group) == list(range(len(group))):
            for number, index in group:
                names[index] = stem if number == first else f"{stem}_{number - first}"
    return names


class _Scope(StatelessScope):
    """Stands in for a metric's variables during an update, or says that it cannot."""

    def __init__(self, metric: Metric, values: Sequence[Tensor | Array] | None = None) -> None:
        mapping = [] if values is None else list(zip(metric.variables, values, strict=True))
        super().__init__(mapping, version=versions.of(metric), initialize_variables=False)
        self._name = metric.name
        self._graph = tf.compat.v1.get_default_graph()
        self.is_impure = False

    def get_current_value(self, variable: Weight) -> Tensor | None:
        if is_in_function_within(self._graph):
            self._refuse()
        return super().get_current_value(variable)

    def add_update(self, update: tuple[Weight, Tensor]) -> None:
        if tf.compat.v1.get_default_graph() is not self._graph:
            self._refuse()
        # The value may be another variable, which stands for its tensor only in this scope.
        super().add_update((update[0], tf.convert_to_tensor(update[1])))

    def _refuse(self) -> None:
        self.is_impure = True
        raise ValueError(f"The metric {self._name} {IMPURITY}. Use it with from_keras_model.")


def weighting(sample_weight: Nest) -> dict[str, Nest]:
    """The keyword for a loss or a metric, which need not take it if the batches have none."""
    return {} if sample_weight is None else {"sample_weight": sample_weight}


@unconverted
def feed(metric: Metric, labels: Nest, predictions: Nest, sample_weight: Nest = None) -> None:
    """Updates a metric with a batch, as `fit` does."""
    labels, sample_weight = targets.fitted(metric, labels, predictions, sample_weight)
    with versions.of(metric).calling_users_code():
        metric.update_state(labels, predictions, **weighting(sample_weight))


def try_update(metric: Metric, labels: Nest, predictions: Nest, sample_weight: Nest = None) -> bool:
    """Lets a metric size itself, and changes no value. Says whether its update is pure."""
    scope = _Scope(metric)
    try:
        with scope:
            feed(metric, labels, predictions, sample_weight)
    except Exception:  # AutoGraph may change the error's class.
        if not scope.is_impure:
            raise
    return not scope.is_impure


def restart(metric: Metric) -> None:
    versions.of(metric).restart(metric)


def first_state(metric: Metric) -> list[Tensor]:
    """The values of a metric's variables before any batch."""
    return versions.of(metric).first_state(metric, functools.partial(_Scope, metric))


def next_state(
    metric: Metric,
    values: Sequence[Tensor],
    labels: Nest,
    predictions: Nest,
    sample_weight: Nest = None,
) -> list[Tensor]:
    """The values of a metric's variables after one more batch."""
    with _Scope(metric, values):
        feed(metric, labels, predictions, sample_weight)
        updated = [tf.convert_to_tensor(variable) for variable in metric.variables]
    # Some updates lose their static shape, and Keras would refuse them at the next batch.
    return [
        value if value.shape.is_fully_defined() else tf.ensure_shape(value, variable.shape)
        for value, variable in zip(updated, metric.variables, strict=True)
    ]


@unconverted
def result(metric: Metric, values: Sequence[Tensor]) -> Nest:
    """The metric's result if its variables had these values."""
    if len(values) != len(metric.variables):
        raise ValueError(
            f"The metric {metric.name}: expected a value for each of its {len(metric.variables)} "
            f"variables, found {len(values)}."
        )
    with StatelessScope(zip(metric.variables, values, strict=True), version=versions.of(metric)):
        return _read(metric.result())


def _read(value: Nest) -> Nest:
    """`value` with tensors for its variables, and without the containers that track them."""
    if isinstance(value, keras.Variable):
        return tf.convert_to_tensor(value)
    if isinstance(value, dict):
        kind = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        return kind((key, _read(item)) for key, item in value.items())
    if isinstance(value, list):
        return [_read(item) for item in value]
    is_nested = containers.fields(value) is not None and not tf.is_tensor(value)
    return structure.map_structure(_read, value) if is_nested else value


def create_keras_metric_finalizer(metric: object) -> Finalizer:
    """A function from the values of a Keras metric's variables to the metric's result.

    `metric` is a metric, which is left as it is, or a function that makes one.
    """
    made = as_metric(metric, Where("metric"))

    def finalize(values: Sequence[Tensor]) -> Nest:
        return result(made, list(values))

    return traceable(finalize, versions.of(made).needs_graph)


def create_functional_metric_fns(metrics_constructor: object) -> MetricsFns:
    """The `metrics_fns` of a `FunctionalModel`: initialize, update and finalize.

    `metrics_constructor` makes a Keras metric or a mapping of them, or is a mapping of functions
    that each make one.
    """
    return functions_of(construct(metrics_constructor))


def construct(constructor: Any) -> Nest:
    where = Where("metrics_constructor")
    if not isinstance(constructor, Mapping) and not callable(constructor):
        raise where.mismatch("a function, or a mapping of functions", repr(constructor))
    with tf.init_scope(), pointing_to_keras_2():
        is_made = isinstance(constructor, Mapping) or is_metric(constructor)
        made = constructor if is_made else constructor()
        metrics = structure.map_structure(lambda item: as_metric(item, where), made)
    for metric in structure.flatten(metrics):
        check_compares(metric, where)
    return metrics


def _states_of(metrics: Nest, state: Nest) -> Iterator[tuple[Metric, list[Tensor]]]:
    """Each metric with the flat values of its part of `state`. Named parts go by name."""
    if is_metric(metrics):
        yield metrics, structure.flatten(state)
        return
    names, items = containers.fields(metrics) or ((), ())
    given, parts = containers.fields(state) or ((), ())
    if None not in given and set(given) == set(names):
        parts = [parts[given.index(name)] for name in names]
    elif len(given) != len(names) or any(given):
        raise Where("state").mismatch(nests.describe_fields(names), nests.describe_fields(given))
    for item, part in zip(items, parts, strict=True):
        yield from _states_of(item, part)


def functions_of(metrics: Nest) -> MetricsFns:
    flat = structure.flatten(metrics)
    # Metrics such as F1Score make more variables when they first see a batch.
    first_sizes = {metric: len(metric.variables) for metric in flat}
    are_sized = False

    def for_each(function: Callable[[Metric, list[Tensor]], Nest], state: Nest) -> Nest:
        results = {}
        for metric, values in _states_of(metrics, state):
            is_unsized = len(values) == first_sizes[metric] < len(metric.variables)
            results[metric] = function(metric, first_state(metric) if is_unsized else values)
        return structure.map_structure(results.__getitem__, metrics)

    @unconverted
    def initialize() -> Nest:
        return structure.map_structure(lambda metric: tuple(first_state(metric)), metrics)

    @unconverted
    def update(
        state: Nest, labels: Nest, batch_output: BatchOutput, sample_weight: Nest = None
    ) -> Nest:
        nonlocal are_sized
        batch = (labels, batch_output.predictions)
        if not are_sized:
            for metric in flat:
                try_update(metric, *batch)
            with keras.StatelessScope():
                pass  # When it ends, Keras makes the variables that are waiting.
            are_sized = True
        return for_each(
            lambda m, values: tuple(next_state(m, values, *batch, sample_weight)), state
        )

    @unconverted
    def finalize(state: Nest) -> Nest:
        return for_each(result, state)

    needs_graph = any(versions.of(metric).needs_graph for metric in flat)
    function = functools.partial(traceable, needs_graph=needs_graph)
    return function(initialize), function(update), function(finalize)
