"""Compares ways of adapting a shared model to each client."""

import collections
from collections.abc import Callable, Mapping
from typing import TypeAlias

import tensorflow as tf

from fedcore import aggregators, checks, structure
from fedcore.keras.models.variable import VariableModel
from fedcore.keras.models.weights import type_of
from fedcore.keras.typing import Nest
from fedcore.learning.models.resolving import refuse_other_frameworks
from fedcore.learning.models.weights import ModelWeights
from fedcore.tensorflow import computation
from fedcore.tensorflow.typing import Dataset
from fedcore.tracing.computation import Computation
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_broadcast, federated_map
from fedcore.tracing.values import Value
from fedcore.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    SequenceType,
    TensorType,
    Type,
    structure_from_tensor_type_tree,
    to_type,
)

# From a model and a client's training and test sets to a nest of metrics.
Strategy: TypeAlias = Callable[[VariableModel, Dataset, Dataset], Nest]

_NAME = "build_personalization_eval_computation"
_BASELINE = "baseline_metrics"


def build_personalization_eval_computation(
    model_fn: Callable[[], VariableModel],
    personalize_fn_dict: Mapping[str, Callable[[], Strategy]],
    baseline_evaluate_fn: Callable[[VariableModel, Dataset], Nest],
    max_num_clients: int = 100,
) -> Computation:
    """Has each client try every strategy, each on a new model with the server's weights.

    Args:
        model_fn: A function that builds a new `VariableModel` on each call.
        personalize_fn_dict: For each name, a function that makes a strategy and its optimizer. A
            strategy is TensorFlow code from `(model, train_data, test_data)` to metrics.
        baseline_evaluate_fn: TensorFlow code from `(model, test_data)` to metrics.
        max_num_clients: If there are more clients, the metrics are those of a random sample.

    Returns:
        A computation on the weights and, for each client, a mapping with the unbatched datasets
        `train_data` and `test_data`. It gives the metrics under `baseline_metrics` and under each
        name, as arrays with a row for each client. The rows are in one random order.
    """
    refuse_other_frameworks(model_fn, "model_fn", _NAME)
    checks.function(model_fn, "model_fn")
    checks.function(baseline_evaluate_fn, "baseline_evaluate_fn")
    _check_strategies(personalize_fn_dict)
    max_num_clients = checks.integer(max_num_clients, "max_num_clients", 1)
    with tf.init_scope():
        first = model_fn()
        refuse_other_frameworks(first, "model_fn, result", _NAME)
        checks.instance(first, VariableModel, "model_fn, result")
        weights_type = type_of(ModelWeights.from_model(first))
    examples = SequenceType(_one_example(to_type(first.input_spec)))
    data_type = to_type(collections.OrderedDict(train_data=examples, test_data=examples))
    first_variables = set(map(id, structure.flatten(first.trainable_variables)))

    def model_with(weights: ModelWeights) -> VariableModel:
        model = model_fn()
        if not first_variables.isdisjoint(map(id, structure.flatten(model.trainable_variables))):
            advice = "Each client needs its own, so build it inside model_fn."
            raise checks.invalid("model_fn", "a new model from each call", "the same one", advice)
        weights.assign_weights_to(model)
        return model

    @computation(weights_type, data_type)
    def try_strategies(weights: ModelWeights, data: Mapping[str, Dataset]) -> dict[str, Nest]:
        metrics = collections.OrderedDict()
        metrics[_BASELINE] = baseline_evaluate_fn(model_with(weights), data["test_data"])
        for name, make in personalize_fn_dict.items():
            strategy = make()
            checks.function(strategy, f"personalize_fn_dict, field {name}, result")
            metrics[name] = strategy(model_with(weights), data["train_data"], data["test_data"])
        return metrics

    @federated_computation(FederatedType(weights_type, SERVER), FederatedType(data_type, CLIENTS))
    def personalization_eval(server_model_weights: Value, federated_client_input: Value) -> Value:
        sent = federated_broadcast(server_model_weights)
        metrics = federated_map(try_strategies, (sent, federated_client_input))
        return aggregators.federated_sample(metrics, max_num_clients)

    return personalization_eval


def _check_strategies(strategies: Mapping[str, Callable[[], Strategy]]) -> None:
    argument = "personalize_fn_dict"
    checks.instance(strategies, Mapping, argument)
    for name, make in strategies.items():
        checks.instance(name, str, f"{argument}, key")
        if name == _BASELINE:
            raise checks.invalid(f"{argument}, key", "a name of your own", repr(name))
        checks.function(make, f"{argument}, field {name}")


def _one_example(batch: Type) -> Type:
    def unbatched(leaf: TensorType) -> TensorType:
        if not leaf.shape:
            raise checks.invalid("model_fn, input_spec", "tensors with a batch axis", batch)
        return TensorType(leaf.dtype, leaf.shape[1:])

    return to_type(structure_from_tensor_type_tree(unbatched, batch))
