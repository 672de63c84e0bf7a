"""New seeds at the server, for randomness that is no secret."""

import secrets
from collections.abc import Callable

import numpy as np

from fedcore import _providers
from fedcore.arrays import randomness, xp
from fedcore.arrays.typing import Tensor
from fedcore.runtime.formulas import formula
from fedcore.tracing.computation import Computation
from fedcore.types import TensorType


def drawing(make: Callable[[Callable[[int], Tensor]], Tensor], name: str) -> Computation:
    """The computation of `make(draw)`, where `draw(stop)` gives a new int64 below `stop`.

    After `tf.random.set_seed` it repeats from run to run, in the stream that `name` chooses.
    """
    local, draw = formula, _fresh_integer
    if randomness.follows_tensorflow():
        local, draw = _providers.tensorflow().computation, _providers.tensorflow().random_integer

    def drawn() -> Tensor:
        return make(draw)

    drawn.__name__ = name
    return local(drawn)


def _fresh_integer(stop: int) -> Tensor:
    return xp.call_numpy(lambda: secrets.randbelow(stop), TensorType(np.int64), is_pure=False)
