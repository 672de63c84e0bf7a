"""What training needs of the insides of Keras's models, layers, losses and variables."""

import contextlib
import importlib

import tensorflow as tf

from fedcore.keras.typing import Constraint, Loss, LossFunction, Model, Nest, PlainVariable
from fedcore.tensorflow.internals import patches
from fedcore.tensorflow.internals.assumptions import PrivateModule, assumption

_compiling = PrivateModule("keras.src.trainers.compile_utils")
_state = PrivateModule("keras.src.backend.common.global_state")


def resolve_loss(identifier: object, labels: Nest, predictions: Nest) -> Loss:
    """The `keras.Loss` that `compile` makes of a name or a function, for this output."""
    resolved_losses.require()
    return _compiling.get_loss(identifier, labels, predictions)


@assumption("how Keras makes a loss of a name or a function")
def resolved_losses() -> bool:
    labels, predictions = tf.constant([[1.0], [0.0]]), tf.constant([[0.5], [0.5]])
    return float(resolve_loss("mse", labels, predictions)(labels, predictions)) == 0.25


def compiled_with(
    model: Model, given: object, compute: LossFunction | None
) -> contextlib.AbstractContextManager[None]:
    lent_losses.require()
    return patches.attributes_replaced(model, loss=given, _compile_loss=compute)


@assumption("how a Keras model's compute_loss finds the loss of compile()")
def lent_losses() -> bool:
    model = importlib.import_module("keras").Sequential(name="probe")
    with compiled_with(model, "given", lambda y, y_pred, weight: (y - y_pred) * weight):
        return model.loss == "given" and float(model.compute_loss(None, 5.0, 2.0, 4.0)) == 12


def is_compiled(model: Model) -> bool:
    return bool(vars(model).get("compiled"))


def names_issued(stem: str) -> int:
    """How many objects Keras has named `stem`, `stem_1`, ... in this thread."""
    counted_names.require()
    return (_state.get_global_attribute("object_name_uids") or {}).get(stem, 0)


@assumption("how Keras numbers the names of its metrics")
def counted_names() -> bool:
    methods = dict.fromkeys(("update_state", "result"), lambda _: None)
    kind = type("FedcoreProbe", (importlib.import_module("keras").metrics.Metric,), methods)
    kind()
    count = names_issued("fedcore_probe")
    return kind().name == f"fedcore_probe_{count}"


def set_constraint(variable: PlainVariable, constraint: Constraint | None) -> None:
    """Gives a `tf.Variable` the constraint that only its constructor takes."""
    if variable.constraint is not constraint:
        settable_constraints.require()
        variable._constraint = constraint


@assumption("where a tf.Variable keeps its constraint")
def settable_constraints() -> bool:
    set_constraint(variable := tf.Variable(1.0), tf.abs)
    return variable.constraint is tf.abs
