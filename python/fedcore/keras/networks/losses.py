"""The losses of a Keras model's outputs, in the forms that `compile` takes."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from fedcore.keras import versions
from fedcore.keras.internals.keras_models import resolve_loss
from fedcore.keras.metrics import targets
from fedcore.keras.networks import batches, whole_losses
from fedcore.keras.typing import Model, Nest
from fedcore.tensorflow.internals.graphs import autograph_enabled
from fedcore.tensorflow.typing import Tensor
from fedcore.types.nests import Where


class _Term(NamedTuple):
    # A `keras.Loss`, a function, a name, or None for an output without a loss.
    loss: Any
    weight: float
    # Whether a function is the whole loss, where Keras would weigh and reduce its result.
    is_bare: bool = False

    def __call__(self, labels: Nest, predictions: Nest, sample_weight: Nest) -> Tensor:
        loss = self.loss
        if self.is_bare:
            return loss(labels, predictions, sample_weight=sample_weight)
        if not versions.is_loss(loss):
            loss = resolve_loss(loss, labels, predictions)
        labels, sample_weight = targets.fitted(loss, labels, predictions, sample_weight)
        weighting = () if sample_weight is None else (sample_weight,)
        with autograph_enabled():
            value = loss(labels, predictions, *weighting)
        value = value if value.dtype == tf.float64 else tf.cast(value, tf.float32)
        return value if self.weight == 1 else self.weight * value


class Losses:
    """The weighted sum of the outputs' losses, without penalties."""

    def __init__(
        self,
        model: Model,
        given: object,
        weights: object,
        argument: str,
        takes_whole_functions: bool = False,
    ) -> None:
        """With `takes_whole_functions`, one that takes `sample_weight` is called as it is."""
        self.given = given
        self._model = model
        self._argument = argument
        losses = _by_output(given)
        factors = dict.fromkeys(losses, 1.0) if weights is None else _by_output(weights)
        if factors.keys() != losses.keys() or (None in losses and weights is not None):
            raise ValueError(
                "loss_weights: expected one for each of a list or mapping of losses, "
                f"found {weights}."
            )
        # By the output's name or position, or by None for a lone loss.
        self._terms = {}
        for key, loss in losses.items():
            where = Where(argument, () if key is None else (key,))
            self._terms[key] = _Term(_as_loss(loss, where), float(factors[key]))
        self.lone = self._terms[None].loss if None in self._terms else None
        self.is_empty = all(term.loss is None for term in self._terms.values())
        self._is_whole: bool | None = None
        if takes_whole_functions and _takes_sample_weight(given):
            self._terms[None], self._is_whole = _Term(given, 1.0, is_bare=True), True

    def __call__(self, labels: Nest, predictions: Nest, sample_weight: Nest = None) -> Tensor:
        pairs = self.pair(labels, predictions, sample_weight)
        values = [term(*arguments) for term, *arguments in pairs if term.loss is not None]
        if len({value.dtype for value in values}) > 1:
            values = [tf.cast(value, tf.float64) for value in values]
        return sum(values[1:], values[0]) if values else tf.constant(0.0)

    def pair(
        self, labels: Nest, predictions: Nest, sample_weight: Nest = None
    ) -> list[tuple[_Term, Nest, Nest, Nest]]:
        """Each term with its labels, predictions and sample weights."""
        if self.is_empty:
            return []
        terms = self._terms
        is_for_one = list(terms) == [0] and len(tf.nest.flatten(predictions)) == 1
        is_for_each = self._is_for_each(labels, predictions)
        if is_for_one or (None in terms and not is_for_each):
            if isinstance(predictions, list) and isinstance(labels, tuple):
                labels = list(labels)
            return [(term, labels, predictions, sample_weight) for term in terms.values()]
        if isinstance(predictions, Mapping):
            names, outputs = list(predictions), list(predictions.values())
        else:
            outputs = tf.nest.flatten(predictions)
            names = list(getattr(self._model, "output_names", None) or range(len(outputs)))
        if is_for_each:
            terms = dict.fromkeys(names, terms[None])
            if not tf.nest.is_nested(labels):
                labels = dict.fromkeys(names, labels)
        by_position = 0 in terms and not is_for_each
        keys = list(range(len(outputs))) if by_position else names
        # Keras and its users disagree on the order of a mapping, so there it must not matter.
        is_unordered = isinstance(predictions, Mapping)
        if set(keys) != set(terms) or (by_position and is_unordered):
            form = "a mapping" if is_unordered else "a list or a mapping"
            found = f"a list of {len(terms)}" if by_position else list(terms)
            raise ValueError(
                f"{self._argument}: expected {form} with one for each of the outputs {names}, "
                f"found {found}."
            )
        where = Where("input_spec", ("y",))
        if is_unordered and len(names) > 1 and not isinstance(labels, Mapping):
            raise where.mismatch(f"a mapping with the keys {names}", batches.describe(labels))
        if isinstance(labels, Mapping):
            # An output without a loss needs no labels.
            unused = (n for n, key in zip(names, keys, strict=True) if terms[key].loss is None)
            labels = {**dict.fromkeys(unused), **labels}
        weights = [sample_weight] * len(names)
        if isinstance(sample_weight, Mapping | list | tuple):
            weights = batches.in_order(sample_weight, names, Where("sample_weight"))
        columns = (batches.in_order(labels, names, where), outputs, weights)
        return list(zip((terms[key] for key in keys), *columns, strict=True))

    def _is_for_each(self, labels: Nest, predictions: Nest) -> bool:
        """As in Keras, a lone loss goes to each output, unless it takes them apart itself."""
        if self.lone is None or not tf.nest.is_nested(predictions):
            return False
        if self._is_whole is None:
            if not versions.is_loss(self.lone) or targets.is_keras_own(self.lone):
                return True
            self._is_whole = whole_losses.takes_outputs_apart(self.lone, labels, predictions)
        return not self._is_whole


def _takes_sample_weight(loss: object) -> bool:
    if not callable(loss) or inspect.isclass(loss) or versions.is_loss(loss):
        return False
    parameters = inspect.signature(loss).parameters.values()
    return any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in parameters)


def _by_output(given: Any) -> dict[Any, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    is_list = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim == 1)
    return dict(enumerate(given)) if is_list else {None: given}


def _as_loss(loss: Any, where: Where) -> object:
    if inspect.isclass(loss) and issubclass(loss, versions.classes("losses.Loss")):
        return loss()
    if isinstance(loss, str):
        # What these two mean depends on the output's shape.
        if loss.lower() not in ("crossentropy", "ce"):
            try:
                keras.losses.get(loss)
            except ValueError:
                raise ValueError(f"{where}: Keras has no loss named {loss!r}.") from None
    elif versions.is_metric(loss) or not (loss is None or callable(loss)):
        raise where.mismatch("a keras.losses.Loss, a function or a name", repr(loss))
    return loss
