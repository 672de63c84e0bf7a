"""The metrics that Keras's `compile` makes of a name, or of a function of labels and outputs."""

import inspect
from collections.abc import Callable
from typing import Any

from fedcore import checks
from fedcore.keras import versions
from fedcore.types.nests import Where

_BY_SHAPE = {
    "accuracy": "accuracy",
    "acc": "accuracy",
    "crossentropy": "crossentropy",
    "ce": "crossentropy",
}


def resolved(given: Any, where: Where) -> Any:
    """The metric that `given` names, computes or makes. Anything else is left as it is."""
    metrics = versions.chosen().metrics
    if isinstance(given, str):
        found = _named(metrics, given, where)
        if versions.is_metric(found):
            return type(found)(name=given)
        return _mean_of(metrics, found, given)
    if versions.is_metric(given) or not callable(given):
        return given
    if _needs_two_arguments(given):
        name = getattr(given, "name", None) or getattr(given, "__name__", type(given).__name__)
        return _mean_of(metrics, given, name)
    return given()


def is_chosen_by_shape(metric: Any) -> bool:
    """Whether it takes classes or one-hot labels, whichever it is given, as "accuracy" does."""
    return getattr(getattr(metric, "fn", None), "__module__", None) == __name__


def _mean_of(metrics: Any, function: Any, name: str) -> Any:
    metric = metrics.MeanMetricWrapper(function, name=name)
    # Keras's losses show their function so, and its metrics do not.
    vars(metric)["fn"] = function
    return metric


def _named(metrics: Any, name: str, where: Where) -> Any:
    if name.lower() in _BY_SHAPE:
        return _chosen_by_shape(metrics, _BY_SHAPE[name.lower()])
    try:
        found = metrics.get(name)
    except ValueError:
        found = None
    if not callable(found):
        raise checks.invalid(where, "the name of one of Keras's metrics", repr(name))
    return found() if inspect.isclass(found) else found


def _chosen_by_shape(metrics: Any, measure: str) -> Callable[[Any, Any], Any]:
    def compare(labels: Any, predictions: Any) -> Any:
        kind = "categorical"
        if predictions.shape[-1] == 1:
            kind = "binary"
        elif len(labels.shape) < len(predictions.shape) or labels.shape[-1] == 1:
            kind = "sparse_categorical"
        return getattr(metrics, f"{kind}_{measure}")(labels, predictions)

    return compare


def _needs_two_arguments(function: Callable[..., Any]) -> bool:
    if inspect.isclass(function):
        return False
    parameters = inspect.signature(function).parameters.values()
    starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return sum(p.default is p.empty and p.kind not in starred for p in parameters) == 2
