"""Tells Keras 3's objects from those of Keras 2, which is the package `tf_keras`.

Each object is taken for what it is, so one program may use both.
"""

import contextlib
import importlib
import importlib.util
import operator
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, TypeGuard, TypeVar

import tensorflow as tf

from fedcore.keras.internals import keras_models, keras_optimizers
from fedcore.keras.legacy.advice import KERAS_2_ROUTE
from fedcore.keras.typing import (
    Config,
    Loss,
    LossFunction,
    Metric,
    Model,
    Nest,
    PlainVariable,
    StatefulOptimizer,
    Weight,
)
from fedcore.tensorflow.typing import Tensor
from fedcore.types.arrays import Array
from fedcore.types.nests import Where

if TYPE_CHECKING:
    from fedcore.keras.stateless import StatelessScope

_T = TypeVar("_T")


class Version:
    """Keras 3's ways, wherever those of Keras 2 differ. `legacy.version` overrides them."""

    # Whether its models and metrics are pure functions only inside a `tf.function`.
    needs_graph = False

    def subclass_of(self, kind: type[_T]) -> type[_T]:
        """This version's `Network` or `KerasOptimizer`."""
        return kind

    def calling_users_code(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def consulting(self, scope: "StatelessScope") -> contextlib.AbstractContextManager[None]:
        """Inside it, this version's variables ask a `StatelessScope` for their values."""
        return contextlib.nullcontext()

    def value_of(self, weight: Weight) -> PlainVariable:
        return weight if isinstance(weight, tf.Variable) else weight.value

    def is_compiled(self, model: Model) -> bool:
        return keras_models.is_compiled(model)

    def compiled_with(
        self, model: Model, given: object, compute: LossFunction | None
    ) -> contextlib.AbstractContextManager[None]:
        """For a while, `model.loss` is `given`, and Keras's own `compute_loss` calls `compute`."""
        return keras_models.compiled_with(model, given, compute)

    def is_inherited(self, function: object, method: str) -> bool:
        """Whether `function` is that method of Keras's `Model`."""
        return function is getattr(sys.modules["keras"].Model, method)

    def loss_dtype(self, model: Model) -> str | None:
        return sys.modules["keras"].config.floatx()

    def loss_config(self, loss: Loss) -> Config:
        return loss.get_config()

    def targets(
        self, consumer: Loss | Metric, labels: Tensor, predictions: Tensor, weight: Nest
    ) -> tuple[Tensor, Nest]:
        """The labels and sample weights that `fit` gives a loss or a metric."""
        return labels, weight

    def names_issued(self, stem: str) -> int:
        """How many objects it has named `stem`, `stem_1`, ..."""
        return keras_models.names_issued(stem)

    def update_method(self, metric: Metric) -> Callable[..., None]:
        return metric.update_state

    def check_metric(self, metric: Metric, where: Where) -> None:
        for name, value in vars(metric).items():
            if isinstance(value, tf.Variable):
                expected = "a metric with Keras variables"
                advice = "Keras 3 does not track it, so it cannot be summed. Use self.add_variable."
                advice += f" {KERAS_2_ROUTE}"
                raise where.mismatch(expected, f"the tf.Variable {name}", advice)

    def restart(self, metric: Metric) -> None:
        metric.reset_state()

    def first_state(
        self, metric: Metric, scope_of: Callable[[list[Array]], "StatelessScope"]
    ) -> list[Tensor]:
        """Its variables' values before any batch. `scope_of(values)` stands in for them."""
        return [tf.convert_to_tensor(value) for value in metric.stateless_reset_state()]

    def decay_exclusions(self, optimizer: StatefulOptimizer) -> tuple[list[str], bool]:
        """The patterns of names that it exempts from decay, and whether it lists variables too."""
        return keras_optimizers.weight_decay_exclusions(optimizer)


KERAS_3 = Version()


def of(value: object) -> Version:
    """That of a model, loss, metric, optimizer or weight; Keras 3 for anything else."""
    if any(kind.__module__.startswith("tf_keras.") for kind in type(value).__mro__):
        return importlib.import_module("fedcore.keras.legacy.version").KERAS_2
    return KERAS_3


def chosen() -> ModuleType:
    """The Keras that `tf.keras` stands for."""
    is_asked_for = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    has_keras_2 = is_asked_for and importlib.util.find_spec("tf_keras")
    return importlib.import_module("tf_keras" if has_keras_2 else "keras")


def classes(path: str) -> tuple[type, ...]:
    """The class at a path such as `layers.Layer`, in each Keras that is loaded."""
    loaded = (sys.modules.get(name) for name in ("keras", "tf_keras"))
    return tuple(operator.attrgetter(path)(module) for module in loaded if module)


def is_stock(definition: object) -> bool:
    """Whether a class or a function is Keras's, and not a user's."""
    return str(getattr(definition, "__module__", "")).startswith(("keras.", "tf_keras."))


def is_model(value: object) -> TypeGuard[Model]:
    return isinstance(value, classes("Model"))


def is_metric(value: object) -> TypeGuard[Metric]:
    return isinstance(value, classes("metrics.Metric"))


def is_loss(value: object) -> TypeGuard[Loss]:
    return isinstance(value, classes("losses.Loss"))


def value_of(weight: Weight) -> PlainVariable:
    """The `tf.Variable` behind a weight. In a stateless scope, Keras 3 gives what stands for it."""
    return of(weight).value_of(weight)


def path_of(weight: Weight) -> str:
    return getattr(weight, "path", None) or weight.name.partition(":")[0]
