"""What training needs of the insides of Keras 2's models, layers and variables."""

import contextlib
import importlib
from collections.abc import Iterable, Sequence

import tensorflow as tf

from fedcore.keras.typing import Layer, LossFunction, Model, Nest, PlainVariable, Weight
from fedcore.tensorflow.internals import patches
from fedcore.tensorflow.internals.assumptions import PrivateModule, assumption
from fedcore.tensorflow.internals.keras_masks import attached_masks
from fedcore.tensorflow.typing import Tensor

_backend = PrivateModule("tf_keras.src.backend")
_versions = PrivateModule("tf_keras.src.utils.version_utils")


def is_compiled(model: Model) -> bool:
    return vars(model).get("compiled_loss") is not None


def compiled_with(
    model: Model, given: object, compute: LossFunction | None
) -> contextlib.AbstractContextManager[None]:
    lent_losses.require()

    def compiled_loss(
        y_true: Nest,
        y_pred: Nest,
        sample_weight: Nest = None,
        regularization_losses: Sequence[Tensor] | None = None,
    ) -> Tensor | float:
        loss = 0.0 if compute is None else compute(y_true, y_pred, sample_weight)
        if not regularization_losses:
            return loss
        # Keras 2 adds them in the widest of their dtypes.
        terms = list(map(tf.convert_to_tensor, (loss, *regularization_losses)))
        dtype = max((term.dtype for term in terms), key=lambda dtype: dtype.size)
        return sum(tf.cast(term, dtype) for term in terms)

    return patches.attributes_replaced(model, loss=given, compiled_loss=compiled_loss)


@assumption("how a Keras 2 model's compute_loss finds the loss of compile()")
def lent_losses() -> bool:
    model = importlib.import_module("tf_keras").Sequential(name="probe")
    with compiled_with(model, "given", lambda y, y_pred, weight: (y - y_pred) * weight):
        return model.loss == "given" and float(model.compute_loss(None, 5.0, 2.0, 4.0)) == 12


def mask_of(tensor: Tensor) -> Tensor | None:
    """The mask that a layer of Keras 2 attached to it, or None."""
    attached_masks.require("tf_keras")
    return getattr(tensor, "_keras_mask", None)


def names_issued(stem: str) -> int:
    """How many objects Keras 2 has named `stem`, `stem_1`, ... in the default graph."""
    counted_names.require()
    return _backend.get_default_graph_uid_map().get(("", stem), 0)


@assumption("how Keras 2 numbers the names of its metrics")
def counted_names() -> bool:
    methods = dict.fromkeys(("update_state", "result"), lambda _: None)
    kind = type("FedcoreProbe", (importlib.import_module("tf_keras").metrics.Metric,), methods)
    kind()
    count = names_issued("fedcore_probe")
    return kind().name == f"fedcore_probe_{count}"


def without_casting(variable: Weight) -> PlainVariable:
    """Under mixed precision, Keras 2 wraps each variable in one that casts."""
    casting_variables.require()
    return vars(variable).get("_variable", variable)


@assumption("how Keras 2 wraps a variable under mixed precision")
def casting_variables() -> bool:
    keras = importlib.import_module("tf_keras")
    layer = keras.layers.Layer(name="probe", dtype=keras.mixed_precision.Policy("mixed_bfloat16"))
    weight = layer.add_weight("probe", (), initializer="zeros")
    inner = without_casting(weight)
    inner.assign(3.0)
    return type(inner) is type(tf.Variable(0.0)) and float(weight.numpy()) == 3


def restore_classes(layers: Iterable[Layer]) -> None:
    """A layer made in a plain `tf.Graph` changes the bases of its class, for all its instances."""
    swapped_classes.require()
    _restore({type(layer) for layer in layers})


def _restore(kinds: Iterable[type]) -> None:
    module = _versions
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
