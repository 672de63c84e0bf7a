"""How a private factory tells a run's account of its noise."""

import math
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.aggregators import value_types
from fedcore.aggregators.encodings import Floats
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.aggregators.means import SumFactory
from fedcore.aggregators.secure import SecureSumFactory
from fedcore.arrays import xp
from fedcore.arrays.typing import Tensor
from fedcore.privacy.bounds import DECLARED
from fedcore.runtime.formulas import formula
from fedcore.tracing.intrinsics import federated_map, federated_value
from fedcore.tracing.operands import Operands
from fedcore.tracing.own_intrinsics import federated_private
from fedcore.tracing.values import Value
from fedcore.types import SERVER, TensorType, tensors
from fedcore.types.core import member_of

# Rounding is charged in such steps of the logarithm, so that few multipliers differ.
_STEPS_PER_LOG = 100_000


def declare_noise(value: object, noise_multiplier: float | Value) -> Value:
    """Declares, in a factory of your own, that `value` is a sum with Gaussian noise.

    The training loop then accounts for it, and a client that is given twice counts once.

    Args:
        value: At the server. Of the clients it must hold nothing but one sum, to each element of
            which noise has been added. It may be computed from that sum, as a mean is.
        noise_multiplier: The noise's standard deviation, over the largest L2 norm by which one
            client can move the sum. A number, or a floating-point scalar at the server.

    Returns:
        `value`.
    """
    call = Operands("declare_noise")
    call.placed(value, "value", SERVER)
    if not isinstance(noise_multiplier, Value):
        number = checks.nonnegative(noise_multiplier, "noise_multiplier")
        noise_multiplier = federated_value(np.float64(number), SERVER)
    kind = call.placed(noise_multiplier, "noise_multiplier", SERVER).type.member
    if not (isinstance(kind, TensorType) and kind.shape == () and tensors.is_floating(kind.dtype)):
        raise call.where("noise_multiplier").mismatch("a floating-point scalar", kind)
    return federated_private(value, noise_multiplier, mechanism=DECLARED)


def declare_sum(
    factory: UnweightedAggregationFactory, total: Value, noisy: Value, scales: Value, *noise: Any
) -> None:
    """For noise on the `total` that `factory` made of clipped records.

    `scales` holds the noise's multiplier, and the least clip of any part of a record. `noise` is
    the rest of the arguments of `federated_private`.
    """
    if type(factory) is SumFactory:
        federated_private(noisy, scales[0], *noise)
    elif type(factory) is SecureSumFactory:
        size, measured = (
            value_types.size(member_of(total.result.type_signature)),
            total.measurements,
        )

        @formula
        def after_rounding(
            multiplier: Tensor, clip: Tensor, lower: Tensor, upper: Tensor
        ) -> Tensor:
            _, _, origin, step, _ = Floats(spans_zero=False).grid(lower, upper)
            growth = math.sqrt(size) * (xp.abs(origin) + step / 2) / xp.astype(clip, np.float64)
            steps = xp.floor(xp.log1p(growth) * _STEPS_PER_LOG)
            return multiplier * xp.exp(-(steps + xp.sign(steps)) / _STEPS_PER_LOG)

        bounds = measured.secure_lower_threshold, measured.secure_upper_threshold
        federated_private(
            noisy, federated_map(after_rounding, (scales[0], scales[1], *bounds)), *noise
        )
    else:
        # One client may move another kind of aggregate by more than the clip. So nothing is
        # covered, and nothing is spent.
        federated_private(federated_value((), SERVER), federated_value(math.inf, SERVER))
