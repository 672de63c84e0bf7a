"""A Keras optimizer as a pure step. On TensorFlow it has none, so each step loads variables."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from fedcore import structure
from fedcore.keras import versions
from fedcore.keras.optimizers import keras_copies
from fedcore.keras.optimizers.traits import Traits
from fedcore.keras.typing import Gradient, Nest, Specs, StatefulOptimizer, Weight
from fedcore.learning.optimizers import base
from fedcore.learning.optimizers.base import LEARNING_RATE_KEY, Optimizer
from fedcore.tensorflow.typing import Tensor

# A list under `variables`, and maybe a learning rate.
State: TypeAlias = Mapping[str, Nest]


@dataclasses.dataclass(frozen=True, eq=False)
class KerasOptimizer(Optimizer[State, Nest, Nest]):
    """The state is the optimizer's variables, with a constant learning rate under its own name."""

    make: Callable[[], StatefulOptimizer]
    argument: str
    # One for each trainable weight, or none if they are unknown.
    traits: Sequence[Traits]
    # Whether it has `scale_loss` and `with_loss_scaling`.
    scales_loss: ClassVar[bool] = True

    @staticmethod
    def is_usable(given: object, argument: str) -> bool:
        """Whether it is an optimizer of this version. One that fedcore cannot use is refused."""
        return isinstance(given, keras.Optimizer)

    def built(self, specs: Specs, fill: str = "zeros", values: Sequence[Tensor] = ()) -> "Built":
        """A new optimizer, for stand-ins that hold `values` or else `fill`."""
        flat = structure.flatten(specs)
        pairs = zip(self.traits or [Traits()] * len(flat), flat, strict=True)
        weights = [traits.stand_in(spec, i, fill) for i, (traits, spec) in enumerate(pairs)]
        optimizer = self._new_optimizer_for(weights, values)
        optimizer.build(weights)
        keras_copies.refuse_listed_variables(optimizer, self.argument)
        return Built(optimizer, weights)

    def _new_optimizer_for(
        self, weights: Sequence[Weight], values: Sequence[Tensor]
    ) -> StatefulOptimizer:
        for weight, value in zip(weights, values, strict=False):
            weight.assign(value)
        optimizer = self.make()
        _use_python_floats(optimizer)
        keras_copies.refuse_listed_variables(optimizer, self.argument)
        return optimizer

    def initialize(self, specs: Specs) -> State:
        with tf.init_scope():
            return self.built(specs).state()

    def start(self, state: State, weights: Nest) -> tuple["Built", State]:
        """A new optimizer for the computation being traced, and the state to step from.

        Some slots, such as those of `ScheduleFreeAdamW`, start as copies of the weights, which
        `initialize` does not know. They are filled in here, until the first step is taken.
        """
        with tf.init_scope():
            firsts = (self.built(weights, fill).state()["variables"] for fill in ("zeros", "ones"))
            same = [np.array_equal(a, b) for a, b in zip(*firsts, strict=True)]
        if all(same):
            return self.built(weights), state
        built = self.built(weights, values=structure.flatten(weights))
        has_stepped = built.has_stepped(state)
        slots = zip(same, state["variables"], built.state()["variables"], strict=True)
        filled = [old if keep else tf.where(has_stepped, old, new) for keep, old, new in slots]
        return built, collections.OrderedDict({**state, "variables": filled})

    def next(self, state: State, weights: Nest, gradients: Nest) -> tuple[State, Nest]:
        built, state = self.start(state, weights)
        flat = structure.flatten(base.handle_indexed_slices_gradients(gradients))
        # The step divides by the loss scale, if the optimizer has one.
        if (scale := built.loss_scale(state)) is not None:
            flat = [None if g is None else g * tf.cast(scale, g.dtype) for g in flat]
        state, stepped = built.step(state, structure.flatten(weights), flat)
        return state, structure.pack_sequence_as(weights, stepped)

    def get_hparams(self, state: State) -> collections.OrderedDict[str, Tensor]:
        return collections.OrderedDict(item for item in state.items() if item[0] != "variables")

    def set_hparams(self, state: State, hparams: Nest) -> State:
        return base.with_hparams(state, self.get_hparams(state), hparams)

    def with_loss_scaling(self) -> "KerasOptimizer":
        """As `compile` wraps the optimizer of a `mixed_float16` model."""
        scaling = keras.optimizers.LossScaleOptimizer

        def make() -> StatefulOptimizer:
            optimizer = self.make()
            return optimizer if isinstance(optimizer, scaling) else scaling(optimizer)

        return dataclasses.replace(self, make=make)

    def require_names(self) -> None:
        with tf.init_scope():
            needs_names = keras_copies.chooses_by_name(self.make())
        if needs_names and not any(traits.path for traits in self.traits):
            raise ValueError(
                f"{self.argument}: the optimizer picks weights by name, as "
                "exclude_from_weight_decay and MultiOptimizer do, but these weights have no names. "
                "Put them in a mapping."
            )

    def refuse_unused_average(self) -> None:
        with tf.init_scope():
            parts = list(keras_copies.parts(self.make()))
        if any(_uses_ema(part) and not part.ema_overwrite_frequency for part in parts):
            raise ValueError(
                f"{self.argument}: use_ema would have no effect at the server, whose training has "
                "no last step. Set ema_overwrite_frequency to take it every so many rounds."
            )


class Built:
    """A built Keras optimizer and the variables that it trains. Weights go in and out flat."""

    def __init__(self, optimizer: StatefulOptimizer, weights: list[Weight]) -> None:
        self._optimizer = optimizer
        self._weights = weights
        rate = getattr(optimizer, "learning_rate", None)  # a MultiOptimizer has none
        self._own: dict[str, Nest] = collections.OrderedDict()
        if any(variable is rate for variable in optimizer.variables):
            self._own[LEARNING_RATE_KEY] = rate
        self._own["variables"] = [v for v in optimizer.variables if v is not rate]

    def state(self) -> State:
        return structure.map_structure(tf.convert_to_tensor, self._own)

    def loss_scale(self, state: State) -> Tensor | None:
        """The factor that `step` expects in the gradients; None if there is none."""
        one = tf.constant(1.0)
        with self._scope_with_state(state):
            scale = self._optimizer.scale_loss(one)
        return None if scale is one else scale

    def has_stepped(self, state: State) -> Tensor:
        with self._scope_with_state(state):
            return tf.convert_to_tensor(self._optimizer.iterations) > 0

    def step(
        self, state: State, weights: Sequence[Tensor], gradients: Sequence[Gradient]
    ) -> tuple[State, tuple[Tensor, ...]]:
        if not self._accepts_gradients(gradients):
            gradients = base.handle_indexed_slices_gradients(gradients)
        self._load(state, weights)
        self._apply(gradients)
        return self.state(), tuple(map(tf.convert_to_tensor, self._weights))

    def _apply(self, gradients: Sequence[Gradient]) -> None:
        self._optimizer.apply(list(gradients), self._weights)

    def finish(self, state: State, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """The weights as `fit` leaves them, which with `use_ema` is their average."""
        if not any(map(_finalizes_weights, keras_copies.parts(self._optimizer))):
            return weights
        self._load(state, weights)
        self._optimizer.finalize_variable_values(self._weights)
        # Before the first step, the averages are zeros.
        has_stepped = self.has_stepped(state)
        pairs = zip(self._weights, weights, strict=True)
        return [tf.where(has_stepped, tf.convert_to_tensor(new), old) for new, old in pairs]

    def _accepts_gradients(self, gradients: Sequence[Gradient]) -> bool:
        """Sparse gradients stay sparse, as in `fit`, but some of Keras's options fail on them."""
        if not any(isinstance(gradient, tf.IndexedSlices) for gradient in gradients):
            return True
        trial = tf.function(lambda: self._apply(gradients), autograph=False)
        try:
            trial.get_concrete_function()
        except (TypeError, ValueError, AttributeError):
            return False
        return True

    def _scope_with_state(self, state: State) -> AbstractContextManager[object]:
        pairs = zip(structure.flatten(self._own), structure.flatten(state), strict=True)
        return keras.StatelessScope(list(pairs), initialize_variables=False)

    def _load(self, state: State, weights: Sequence[Tensor]) -> None:
        targets = (*structure.flatten(self._own), *self._weights)
        for variable, value in zip(targets, (*structure.flatten(state), *weights), strict=True):
            variable.assign(value)


def _use_python_floats(optimizer: StatefulOptimizer) -> None:
    """Keras would make a float64 tensor of such a setting, and then fail on the mix of dtypes."""
    for part in keras_copies.parts(optimizer):
        for name, value in list(vars(part).items()):
            if isinstance(value, np.float64):
                setattr(part, name, float(value))


def _uses_ema(optimizer: StatefulOptimizer) -> bool:
    return getattr(optimizer, "use_ema", False)


def _finalizes_weights(optimizer: StatefulOptimizer) -> bool:
    finalize = getattr(optimizer, "finalize_variable_values", None)
    is_users = finalize is not None and not versions.is_stock(finalize)
    return _uses_ema(optimizer) or is_users
