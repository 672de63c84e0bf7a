"""Optimizers as pure functions of a state, weights and gradients.

`initialize(specs)` gives a state, and `next(state, weights, gradients)` gives the new state and
weights. These may be in any container that `fedcore.structure` knows, such as a `Struct` or a
dataclass, and mappings are matched by key. They take the tensors of any library, and give that
library's.

A Keras optimizer, or a function that returns one, goes wherever these do for a Keras model, with
its schedule, clipping, weight decay and gradient accumulation. It is slower on clients, because it
works on variables. An instance is copied and left untouched.

- `exclude_from_weight_decay`: give `var_names`; `var_list` is refused. A `FunctionalModel`'s arrays
  are named by their keys, and the optimizer is refused if they have none.
- `use_ema` on clients: a client sends its average, as `fit` ends with it. One that took no step
  keeps its weights, where `fit` would end with zeros.
- `use_ema` at the server: the average is in the state, and replaces the weights every
  `ema_overwrite_frequency` rounds. Without that setting it is refused.
- `ScheduleFreeAdamW`, and other slots that start from the weights: they start from the weights
  before the first batch, as when you `build` the optimizer before `fit`.
- `MultiOptimizer`: it sees the weights' paths. Its rates are not among the hyperparameters.

In a `tensorflow.computation` of your own, a Keras optimizer's learning rate, and the first value of
any Keras variable, may be a tensor of the computation.
"""

from typing import TYPE_CHECKING

from fedcore._lazy import lazy_attributes
from fedcore.learning.optimizers.base import (
    LEARNING_RATE_KEY,
    Optimizer,
    check_weights_gradients_match,
    handle_indexed_slices_gradients,
)
from fedcore.learning.optimizers.rules import (
    build_adagrad,
    build_adam,
    build_adamw,
    build_rmsprop,
    build_sgdm,
    build_yogi,
)
from fedcore.learning.optimizers.scheduling import schedule_learning_rate

if TYPE_CHECKING:
    from fedcore.learning.optimizers.adafactor import build_adafactor

__all__ = [
    "LEARNING_RATE_KEY",
    "Optimizer",
    "build_adafactor",
    "build_adagrad",
    "build_adam",
    "build_adamw",
    "build_rmsprop",
    "build_sgdm",
    "build_yogi",
    "check_weights_gradients_match",
    "handle_indexed_slices_gradients",
    "schedule_learning_rate",
]
__getattr__, __dir__ = lazy_attributes(__name__, {"build_adafactor": f"{__name__}.adafactor"})
