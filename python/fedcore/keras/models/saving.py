"""Models as SavedModels, which load without the Python code that made them."""

import collections
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from fedcore import checks, structure
from fedcore.keras.functions import unconverted
from fedcore.keras.internals.keras_models import set_constraint
from fedcore.keras.models.functional import FunctionalModel
from fedcore.keras.models.layered import Forward, LayeredModel
from fedcore.keras.models.saving_functions import Reader, Writer, as_specs
from fedcore.keras.models.variable import Batch, BatchOutput, VariableModel, split_batch
from fedcore.keras.models.weights import specs_of
from fedcore.keras.optimizers.traits import Traits
from fedcore.keras.typing import Constraint, Finalizer, Nest, Specs, Training
from fedcore.tensorflow.typing import Tensor

_VARIABLE_MODEL = "fedcore-variable-model"
_FUNCTIONAL_MODEL = "fedcore-functional-model"
_GROUPS = ("trainable_variables", "non_trainable_variables", "local_variables")


def _mode(name: str, training: object) -> str:
    return f"{name}_{'training' if training else 'inference'}"


def save(model: VariableModel, path: str | os.PathLike[str], input_type: Specs = None) -> None:
    """Saves a model's variables and methods as a SavedModel, whose signature predicts.

    The model then loads without the code that made it, and `lambda: load(path)` is a `model_fn`. A
    SavedModel is a program: load only those that you trust.

    Args:
        model: The model.
        path: The folder. A model that is in it already is replaced.
        input_type: The specs of the argument of `predict_on_batch`; by default, those of the inputs
            in the model's `input_spec`.
    """
    checks.instance(model, VariableModel, "model")
    folder = checks.local_path(path, "path")
    batch = as_specs(model.input_spec)
    inputs = split_batch(batch)[0] if input_type is None else as_specs(input_type)
    writer = Writer(model)

    def forward_pass(
        batch_input: Nest, training: bool
    ) -> tuple[Tensor | None, Nest, Tensor | None]:
        output = model.forward_pass(batch_input, training=training)
        return output.loss, output.predictions, output.num_examples

    for training in (True, False):
        forward = functools.partial(forward_pass, training=training)
        writer.add_function(_mode("forward", training), forward, batch_input=batch)
        predict = functools.partial(model.predict_on_batch, training=training)
        writer.add_function(_mode("predict", training), predict, x=inputs)
    metrics = writer.add_function("report", model.report_local_unfinalized_metrics)
    writer.add_if_possible("reset_metrics", model.reset_metrics)
    finalizers = model.metric_finalizers()
    for number, (name, finalize) in enumerate(finalizers.items()):
        writer.add_function(f"finalize_{number}", finalize, unfinalized=metrics[name])
    traits = map(Traits.of, structure.flatten(model.trainable_variables))
    _add_constraints(writer, traits, model.trainable_variables)
    for group in _GROUPS:
        writer.add_variables(group, getattr(model, group))
    writer.write(folder, _VARIABLE_MODEL, _mode("predict", False), metrics=list(finalizers))


def _add_constraints(writer: Writer, traits: Iterable[Traits], trainable: Nest) -> None:
    specs = structure.flatten(specs_of(trainable))
    for place, (item, spec) in enumerate(zip(traits, specs, strict=True)):
        if item.constraint is not None:
            writer.add_function(f"constraint_{place}", item.constrained, weight=spec)


def _constraint(saved: Reader, place: int) -> Constraint | None:
    name = f"constraint_{place}"
    return _saved_function(saved, name) if name in saved.manifest["functions"] else None


def load(path: str | os.PathLike[str]) -> VariableModel:
    """The model that `save` wrote, with variables of its own: `lambda: load(path)` is a `model_fn`.

    A SavedModel is a program. Load only those that you trust.
    """
    return _LoadedModel(Reader(checks.local_path(path, "path"), _VARIABLE_MODEL))


class _LoadedModel(VariableModel):
    def __init__(self, saved: Reader) -> None:
        saved.make_own_variables()
        self._saved = saved
        for place, variable in enumerate(structure.flatten(self.trainable_variables)):
            set_constraint(variable, _constraint(saved, place))

    @property
    def trainable_variables(self) -> Nest:
        return self._saved.variables("trainable_variables")

    @property
    def non_trainable_variables(self) -> Nest:
        return self._saved.variables("non_trainable_variables")

    @property
    def local_variables(self) -> Nest:
        return self._saved.variables("local_variables")

    @property
    def input_spec(self) -> Specs:
        return self._saved.first_parameter_spec(_mode("forward", True))

    def forward_pass(self, batch_input: Nest, training: bool = True) -> BatchOutput:
        return BatchOutput(*self._saved.call(_mode("forward", training), batch_input))

    def predict_on_batch(self, x: Nest, training: bool = True) -> Nest:
        return self._saved.call(_mode("predict", training), x)

    def report_local_unfinalized_metrics(self) -> Nest:
        return self._saved.call("report")

    def metric_finalizers(self) -> Mapping[str, Finalizer]:
        return collections.OrderedDict(
            (name, _saved_function(self._saved, f"finalize_{number}"))
            for number, name in enumerate(self._saved.manifest["metrics"])
        )

    def reset_metrics(self) -> None:
        self._saved.call("reset_metrics")


def save_functional_model(functional_model: FunctionalModel, path: str | os.PathLike[str]) -> None:
    """Saves a model's initial weights, its prediction, its loss and its metrics as a SavedModel.

    Args:
        functional_model: The model.
        path: The folder. A model that is in it already is replaced.
    """
    checks.instance(functional_model, FunctionalModel, "functional_model")
    model, folder = functional_model, checks.local_path(path, "path")
    batch = as_specs(model.input_spec)
    inputs, labels, sample_weight = split_batch(batch)
    weights = structure.map_structure(tf.Variable, model.initial_weights)
    writer = Writer(model)
    writer.add_variables("initial_weights", weights)
    writer.add_function("input_spec", lambda _: (), batch=batch)
    for training in (False, True):
        predict = functools.partial(model.predict_on_batch, training=training)
        name = _mode("predict", training)
        output = writer.add_function(name, predict, model_weights=specs_of(weights), x=inputs)
    bare_loss = model.bare_loss if isinstance(model, LayeredModel) else model.loss
    loss = writer.add_function("loss", bare_loss, output=output, label=labels)
    model.initialize_metrics_state()  # Some metrics make their variables at the first call.
    state = writer.add_function("initialize_metrics", model.initialize_metrics_state)
    result = BatchOutput(loss, output, tf.TensorSpec([], tf.int32))
    update = {"state": state, "labels": labels, "batch_output": result}
    writer.add_function("update_metrics", model.update_metrics_state, **update)
    writer.add_function("finalize_metrics", model.finalize_metrics, state=state)
    rows = {"sample_weight": sample_weight or tf.TensorSpec([None], tf.float32)}
    writer.add_if_possible("weighted_loss", bare_loss, output=output, label=labels, **rows)
    writer.add_if_possible("weighted_update_metrics", model.update_metrics_state, **update, **rows)
    content = {}
    if isinstance(model, LayeredModel):
        content["layered"] = _add_layered(writer, model, weights, split_batch(batch), **rows)
    writer.write(folder, _FUNCTIONAL_MODEL, serving=None, **content)


def _add_layered(
    writer: Writer, model: LayeredModel, weights: Nest, batch: Batch, sample_weight: Specs
) -> dict[str, object]:
    """Gives the settings for the manifest."""

    def forward(
        model_weights: Nest, x: Nest, label: Nest, *weight: Nest, training: bool
    ) -> tuple[Nest, ...]:
        return tuple(model.forward(model_weights, Batch(x, label, *weight), training))

    specs = {"model_weights": specs_of(weights), "x": batch.x, "label": batch.y}
    for training in (False, True):
        step, name = functools.partial(forward, training=training), _mode("forward", training)
        writer.add_function(name, unconverted(step), **specs)
        writer.add_if_possible(f"weighted_{name}", unconverted(step), **specs, weight=sample_weight)
    _add_constraints(writer, model.traits, weights[0])
    return {
        "has_own_terms": model.has_own_terms,
        "paths": [item.path for item in model.traits],
        "overwritten": [item.is_overwritten for item in model.traits],
        "statistics": list(model.statistics),
        "is_mixed_float16": model.is_mixed_float16,
    }


def load_functional_model(path: str | os.PathLike[str]) -> FunctionalModel:
    """The model that `save_functional_model` wrote.

    A SavedModel is a program. Load only those that you trust.
    """
    saved = Reader(checks.local_path(path, "path"), _FUNCTIONAL_MODEL)

    def predict(model_weights: Nest, x: Nest, training: bool = True) -> Nest:
        return saved.call(_mode("predict", training), model_weights, x)

    def loss(output: Nest, label: Nest, sample_weight: Nest = None) -> Tensor:
        if sample_weight is None:
            return saved.call("loss", output, label)
        return saved.call("weighted_loss", output, label, sample_weight)

    def update(
        state: Nest, labels: Nest, batch_output: BatchOutput, sample_weight: Nest = None
    ) -> Nest:
        if sample_weight is None:
            return saved.call("update_metrics", state, labels, batch_output)
        return saved.call("weighted_update_metrics", state, labels, batch_output, sample_weight)

    def forward(weights: Nest, batch: Batch, training: Training) -> Forward:
        name = _mode("forward", training)
        if batch.sample_weight is None:
            return Forward(*saved.call(name, weights, batch.x, batch.y))
        return Forward(*saved.call(f"weighted_{name}", weights, *batch))

    parts: dict[str, Any] = {
        "initial_weights": saved.values("initial_weights"),
        "predict_on_batch_fn": unconverted(predict),
        "loss_fn": unconverted(loss),
        "metrics_fns": (
            _saved_function(saved, "initialize_metrics"),
            unconverted(update),
            _saved_function(saved, "finalize_metrics"),
        ),
        "input_spec": saved.first_parameter_spec("input_spec"),
    }
    if (layered := saved.manifest.get("layered")) is None:
        return FunctionalModel(**parts)
    pairs = enumerate(zip(layered["paths"], layered["overwritten"], strict=True))
    return LayeredModel(
        unconverted(forward),
        layered["has_own_terms"],
        [
            Traits(path, _constraint(saved, i), is_overwritten)
            for i, (path, is_overwritten) in pairs
        ],
        layered["statistics"],
        layered["is_mixed_float16"],
        **parts,
    )


def _saved_function(saved: Reader, name: str) -> Callable[..., Nest]:
    return unconverted(lambda *arguments: saved.call(name, *arguments))
