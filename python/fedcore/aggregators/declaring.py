"""How a private factory tells a run's account of its noise."""

import math

import numpy as np

from fedcore import checks
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.aggregators.means import SumFactory
from fedcore.aggregators.secure import SecureSumFactory
from fedcore.tracing.intrinsics import federated_value
from fedcore.tracing.operands import Operands
from fedcore.tracing.own_intrinsics import federated_private
from fedcore.tracing.values import Value
from fedcore.types import SERVER, TensorType, tensors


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
        return federated_private(value, federated_value(np.float64(number), SERVER))
    kind = call.placed(noise_multiplier, "noise_multiplier", SERVER).type.member
    if not (isinstance(kind, TensorType) and kind.shape == () and tensors.is_floating(kind.dtype)):
        raise call.where("noise_multiplier").mismatch("a floating-point scalar", kind)
    return federated_private(value, noise_multiplier)


def declare_sum(
    factory: UnweightedAggregationFactory, noisy: Value, noise_multiplier: Value, key: Value
) -> None:
    """For noise on what `factory` made of clipped records."""
    if type(factory) in (SumFactory, SecureSumFactory):
        federated_private(noisy, noise_multiplier, key)
    else:
        # One client may move another kind of aggregate by more than the clip. So nothing is
        # covered, and nothing is spent.
        federated_private(federated_value((), SERVER), federated_value(math.inf, SERVER))
