"""The metrics that Keras's `compile` makes of a name, or of a function of labels and outputs."""

import inspect
from collections.abc import Callable
from types import ModuleType

from fedcore import checks
from fedcore.keras import versions
from fedcore.keras.typing import Metric
from fedcore.tensorflow.typing import Tensor
from fedcore.types.nests import Where

_BY_SHAPE = {
    "accuracy": "accuracy",
    "acc": "accuracy",
    "crossentropy": "crossentropy",
    "ce": "crossentropy",
}


def resolved(given: object, where: Where) -> object:
    """The metric that `given` names, computes or makes. Anything else is left as it is."""
    metrics = versions.chosen().metrics
    if isinstance(given, str):
        found = _look_up_metric(metrics, given, where)
        if versions.is_metric(found):
            return type(found)(name=given)
        return _mean_of(metrics, found, given)
    if versions.is_metric(given) or not callable(given):
        return given
    if _needs_two_arguments(given):
        name = getattr(given, "name", None) or getattr(given, "__name__", type(given).__name__)
        return _mean_of(metrics, given, name)
    return given()


def is_chosen_by_shape(metric: object) -> bool:
    """Whether it takes classes or one-hot labels, whichever it is given, as "accuracy" does."""
    return getattr(getattr(metric, "fn", None), "__module__", None) == __name__


def _mean_of(metrics: ModuleType, function: object, name: str) -> Metric:
    metric = metrics.MeanMetricWrapper(function, name=name)
    # Keras's losses show their function so, and its metrics do not.
    vars(metric)["fn"] = function
    return metric


def _look_up_metric(metrics: ModuleType, name: str, where: Where) -> object:
    if name.lower() in _BY_SHAPE:
        return _chosen_by_shape(metrics, _BY_SHAPE[name.lower()])
    try:
        found = metrics.get(name)
    except ValueError:
        found = None
    if not callable(found):
        raise checks.invalid(where, "the name of one of Keras's metrics", repr(name))
    return found() if inspect.isclass(found) else found


def _chosen_by_shape(metrics: ModuleType, measure: str) -> Callable[[Tensor, Tensor], Tensor]:
    def compare(labels: Tensor, predictions: Tensor) -> Tensor:
        kind = "categorical"
        if predictions.shape[-1] == 1:
            kind = "binary"
        elif len(labels.shape) < len(predictions.shape) or labels.shape[-1] == 1:
            kind = "sparse_categorical"
        return getattr(metrics, f"{kind}_{measure}")(labels, predictions)

    return compare


def _needs_two_arguments(function: Callable[..., object]) -> bool:
    if inspect.isclass(function):
        return False
    parameters = inspect.signature(function).parameters.values()
    starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return sum(p.default is p.empty and p.kind not in starred for p in parameters) == 2
