"""What training needs of the insides of Keras's models, layers, losses and variables."""

import contextlib
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from fedcore.tensorflow.internals import patches
from fedcore.tensorflow.internals.assumptions import PrivateModule, assumption
from fedcore.tensorflow.internals.keras_masks import attached_masks

_compiling = PrivateModule("keras.src.trainers.compile_utils")
_state = PrivateModule("keras.src.backend.common.global_state")
_backend_2 = PrivateModule("tf_keras.src.backend")
_versions_2 = PrivateModule("tf_keras.src.utils.version_utils")


def library_of(value: object) -> str:
    """`tf_keras` for an object of Keras 2, and `keras` for any other."""
    is_old = any(kind.__module__.startswith("tf_keras.") for kind in type(value).__mro__)
    return "tf_keras" if is_old else "keras"


def resolve_loss(identifier: Any, labels: Any, predictions: Any) -> Any:
    """The `keras.Loss` that `compile` makes of a name or a function, for this output."""
    resolved_losses.require()
    return _compiling.get_loss(identifier, labels, predictions)


@assumption("how Keras makes a loss of a name or a function")
def resolved_losses() -> bool:
    labels, predictions = tf.constant([[1.0], [0.0]]), tf.constant([[0.5], [0.5]])
    return float(resolve_loss("mse", labels, predictions)(labels, predictions)) == 0.25


def compiled_with(
    model: Any, given: Any, compute: Callable[..., Any] | None
) -> contextlib.AbstractContextManager[None]:
    """For a while, `model.loss` is `given`, and Keras's own `compute_loss` calls `compute`."""
    lent_losses.require(library := library_of(model))
    if library == "keras":
        return patches.attributes_replaced(model, loss=given, _compile_loss=compute)

    def of_keras_2(
        y_true: Any, y_pred: Any, sample_weight: Any = None, regularization_losses: Any = None
    ) -> Any:
        loss = 0.0 if compute is None else compute(y_true, y_pred, sample_weight)
        if not regularization_losses:
            return loss
        # Keras 2 adds them in the widest of their dtypes.
        terms = list(map(tf.convert_to_tensor, (loss, *regularization_losses)))
        dtype = max((term.dtype for term in terms), key=lambda dtype: dtype.size)
        return sum(tf.cast(term, dtype) for term in terms)

    return patches.attributes_replaced(model, loss=given, compiled_loss=of_keras_2)


@assumption("how a Keras model's compute_loss finds the loss of compile()")
def lent_losses(library: str) -> bool:
    model = importlib.import_module(library).Sequential(name="probe")
    with compiled_with(model, "given", lambda y, y_pred, weight: (y - y_pred) * weight):
        return model.loss == "given" and float(model.compute_loss(None, 5.0, 2.0, 4.0)) == 12


def is_compiled(model: Any) -> bool:
    return bool(vars(model).get("compiled")) or vars(model).get("compiled_loss") is not None


def keras_2_mask(tensor: Any) -> Any:
    """The mask that a layer of Keras 2 attached to it, or None."""
    attached_masks.require("tf_keras")
    return getattr(tensor, "_keras_mask", None)


def keras_names_issued(stem: str) -> int:
    """How many objects Keras has named `stem`, `stem_1`, ... in this thread."""
    counted_names.require("keras")
    return (_state.get_global_attribute("object_name_uids") or {}).get(stem, 0)


def keras_2_names_issued(stem: str) -> int:
    """How many objects Keras 2 has named `stem`, `stem_1`, ... in the default graph."""
    counted_names.require("tf_keras")
    return _backend_2.get_default_graph_uid_map().get(("", stem), 0)


@assumption("how Keras numbers the names of its metrics")
def counted_names(library: str) -> bool:
    issued = keras_names_issued if library == "keras" else keras_2_names_issued
    methods = dict.fromkeys(("update_state", "result"), lambda _: None)
    kind = type("FedcoreProbe", (importlib.import_module(library).metrics.Metric,), methods)
    kind()
    count = issued("fedcore_probe")
    return kind().name == f"fedcore_probe_{count}"


def set_constraint(variable: Any, constraint: Any) -> None:
    """Gives a `tf.Variable` the constraint that only its constructor takes."""
    if variable.constraint is not constraint:
        settable_constraints.require()
        variable._constraint = constraint


@assumption("where a tf.Variable keeps its constraint")
def settable_constraints() -> bool:
    set_constraint(variable := tf.Variable(1.0), tf.abs)
    return variable.constraint is tf.abs


def without_casting(variable: Any) -> Any:
    """Under mixed precision, Keras 2 wraps each variable in one that casts."""
    if library_of(variable) != "tf_keras":
        return variable
    casting_variables.require()
    return vars(variable).get("_variable", variable)


@assumption("how Keras 2 wraps a variable under mixed precision")
def casting_variables() -> bool:
    keras = importlib.import_module("tf_keras")
    layer = keras.layers.Layer(name="probe", dtype=keras.mixed_precision.Policy("mixed_bfloat16"))
    weight = layer.add_weight("probe", (), initializer="zeros")
    inner = without_casting(weight)
    inner.assign(3.0)
    return library_of(inner) != "tf_keras" and float(weight.numpy()) == 3


def restore_keras_2_classes(layers: Iterable[Any]) -> None:
    """A layer made in a plain `tf.Graph` changes the bases of its class, for all its instances."""
    swapped_classes.require()
    _restore({type(layer) for layer in layers})


def _restore(kinds: Iterable[type]) -> None:
    module = _versions_2
    wanted = module.should_use_v2()
    for kind in kinds:
        module.swap_class(kind, module.training.Model, module.training_v1.Model, wanted)
        module.swap_class(kind, module.base_layer.Layer, module.base_layer_v1.Layer, wanted)


@assumption("how Keras 2 changes its classes in a tf.Graph")
def swapped_classes() -> bool:
    base = importlib.import_module("tf_keras").layers.Layer
    kind = type("FedcoreProbe", (base,), {})
    with tf.Graph().as_default():
        kind(name="probe")
    _restore([kind])
    return kind.__bases__ == (base,)
