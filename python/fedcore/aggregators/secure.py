"""The secure sum of values between bounds. fedcore simulates it, and gives no privacy."""

import math
import numbers
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

import numpy as np

from fedcore.aggregators import nested, quantized, stateless, value_types
from fedcore.aggregators.encodings import (
    Encoding,
    Floats,
    Integers,
    ScaledFloats,
    ordered,
    unclipped,
)
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.aggregators.protocol import Protocol
from fedcore.arrays import xp
from fedcore.arrays.typing import Nest, Tensor
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess, EstimationProcess, MeasuredProcessOutput
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_value,
    federated_zip,
)
from fedcore.tracing.operands import at_clients
from fedcore.tracing.values import Value
from fedcore.types import SERVER, Type, nests, tensors
from fedcore.types.nests import Where
from fedcore.types.tensors import DType

_UPPER, _LOWER = "upper_bound_threshold", "lower_bound_threshold"


class SecureSumFactory(UnweightedAggregationFactory):
    """A secure sum of values that are first clipped, element by element, to two bounds.

    The bounds are both integers, for integer values, whose sum is exact; or both floats or both
    `EstimationProcess`es, for float32 or float64 values, which are rounded to 2**32 levels. The
    lower bound defaults to minus the upper. One process learns from each client's largest
    magnitude; two learn from its largest and its smallest element.

    The measurements are the bounds and how many clients passed each. NaN raises a ValueError, and
    an integer total that does not fit raises an OverflowError.

    With fewer than `min_clients` clients nothing is released: a call raises a ValueError, and a
    round of learning is skipped. `measure_bytes` reports `client_bytes`, with each number as wide
    as the modulus of its sum, and `uncompressed_client_bytes`.

    A float is rounded by at most `(upper - lower) / (2**32 - 1) / 2`, and zero stays exact. A round
    takes at most `2**28` clients.
    """

    # The positions of the tensors that are summed whole, though the bounds are measured on all.
    _unclipped: Collection[int] = ()

    def __init__(
        self,
        upper_bound_threshold: float | np.number[Any] | EstimationProcess,
        lower_bound_threshold: float | np.number[Any] | EstimationProcess | None = None,
        *,
        min_clients: int | None = None,
        measure_bytes: bool = False,
    ) -> None:
        self._protocol = Protocol(min_clients, measure_bytes)
        upper, lower = upper_bound_threshold, lower_bound_threshold
        if lower is not None and _sort_of(lower, _LOWER) != _sort_of(upper, _UPPER):
            raise Where(_LOWER).mismatch(f"{_sort_of(upper, _UPPER)}, as {_UPPER} is", repr(lower))
        self._bounds = (
            _LearnedBounds(upper, lower)
            if isinstance(upper, EstimationProcess)
            else _FixedBounds(upper, lower)
        )

    def create(self, value_type: Any) -> AggregationProcess:
        return self._protocol.create(self._create, value_type)

    def _create(self, value_type: Type) -> AggregationProcess:
        bounds, are_integers = self._bounds, self._bounds.are_integers
        kind, dtype = _of_one_dtype(value_type, are_integers)
        leaves = nests.leaf_types(kind)
        choices = [int(index in self._unclipped) for index in range(len(leaves))]
        encodings = [self._encoding(dtype), unclipped(dtype)][: max(choices) + 1]

        @formula(kind, dtype, dtype)
        def find_extremes(
            value: Nest, lower: Tensor, upper: Tensor
        ) -> tuple[Tensor, Tensor, Tensor]:
            lower, upper, *flat = map(ordered, [lower, upper, *nested.flatten(value, kind)])
            peaks = xp.stack([nested.greatest(tensor) for tensor in flat])
            lowest = xp.min(xp.stack([nested.least(tensor) for tensor in flat]))
            highest = xp.max(peaks)
            has_nan = xp.zeros([len(flat)], np.bool_) if are_integers else xp.isnan(peaks)
            is_beyond = xp.stack([highest > upper, lowest < lower])
            return lowest, highest, xp.concat([has_nan, is_beyond])

        initialize = federated_computation(bounds.initialize)

        @federated_computation(initialize.type_signature.result, at_clients(kind))
        def secure_sum(state: Value, value: Value) -> MeasuredProcessOutput:
            lower, upper = bounds.report(state, dtype)
            lowest, highest, flags = federated_map(
                find_extremes, (value, federated_broadcast(lower), federated_broadcast(upper))
            )
            pairs = [(lower, upper)] * len(encodings)
            total, clipped = quantized.clipped_sum(
                "SecureSumFactory", value, flags, pairs, encodings, choices
            )
            measurements = OrderedDict(
                secure_upper_clipped_count=clipped[0],
                secure_lower_clipped_count=clipped[1],
                secure_upper_threshold=upper,
                secure_lower_threshold=lower,
            )
            state = bounds.next(state, lowest, highest)
            return MeasuredProcessOutput(state, total, federated_zip(measurements))

        return AggregationProcess(initialize, secure_sum)

    def _encoding(self, dtype: DType) -> Encoding:
        return self._bounds.encoding(dtype)


class ScaledSumFactory(SecureSumFactory):
    """Rounds floats as finely as their bounds allow, but clips none."""

    def _encoding(self, dtype: DType) -> Encoding:
        return ScaledFloats(spans_zero=True)


class UnclippedSumFactory(SecureSumFactory):
    """Leaves the tensors at `positions` whole, at the cost of up to four digits an element."""

    def __init__(
        self,
        upper: float | EstimationProcess,
        lower: float | EstimationProcess | None,
        positions: Collection[int],
    ) -> None:
        super().__init__(upper, lower)
        self._unclipped = positions


def _sort_of(bound: object, argument: str) -> str:
    if isinstance(bound, EstimationProcess):
        return "an EstimationProcess"
    if isinstance(bound, bool) or not isinstance(bound, numbers.Real):
        raise Where(argument).mismatch("an integer, a float or an EstimationProcess", repr(bound))
    return "an integer" if isinstance(bound, numbers.Integral) else "a float"


def _of_one_dtype(value_type: Type, are_integers: bool) -> tuple[Type, DType]:
    if are_integers:
        kind = value_types.tensors_of(value_type, tensors.is_integer, "integer", "value_type")
    else:
        accepted = (np.dtype(np.float32), np.dtype(np.float64)).__contains__
        kind = value_types.tensors_of(value_type, accepted, "float32 or float64", "value_type")
    return kind, value_types.only_dtype(kind)


class _FixedBounds:
    def __init__(self, upper: Any, lower: Any) -> None:
        self.are_integers = _sort_of(upper, _UPPER) == "an integer"
        # Python's numbers, since NumPy's wrap when they are negated or subtracted.
        convert: Any = int if self.are_integers else float
        self._upper = convert(upper)
        self._lower = -self._upper if lower is None else convert(lower)
        if not -math.inf < self._lower < self._upper < math.inf:
            raise ValueError(
                f"{_UPPER}: expected a finite bound above {_LOWER}, which defaults to minus "
                f"{_UPPER}, found {self._upper} and {self._lower}."
            )

    def encoding(self, dtype: DType) -> Encoding:
        limits: Any = np.iinfo(dtype) if self.are_integers else np.finfo(dtype)
        for argument, bound in ((_UPPER, self._upper), (_LOWER, self._lower)):
            if not np.array(limits.min).item() <= bound <= np.array(limits.max).item():
                raise ValueError(f"{argument}: expected a number that fits {dtype}, found {bound}.")
        if self.are_integers:
            return Integers(self._upper - self._lower)
        return Floats(spans_zero=self._lower <= 0 <= self._upper)

    def initialize(self) -> Value:
        return stateless.nothing()

    def report(self, state: Value, dtype: DType) -> list[Value]:
        return [federated_value(dtype.type(x), SERVER) for x in (self._lower, self._upper)]

    def next(self, state: Value, lowest: Value, highest: Value) -> Value:
        return state


class _LearnedBounds:
    are_integers = False

    def __init__(self, upper: EstimationProcess, lower: Any) -> None:
        value_types.estimator(upper, _UPPER)
        if lower is not None:
            value_types.estimator(lower, _LOWER)
        self._upper, self._lower = upper, lower

    def encoding(self, dtype: DType) -> Encoding:
        return Floats(spans_zero=self._lower is None)

    def initialize(self) -> Value:
        if self._lower is None:
            return self._upper.initialize()
        return federated_zip((self._upper.initialize(), self._lower.initialize()))

    def report(self, state: Value, dtype: DType) -> list[Value]:
        @formula
        def bounds(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
            return xp.astype(-lower if self._lower is None else lower, dtype), xp.astype(
                upper, dtype
            )

        if self._lower is None:
            estimates = (self._upper.report(state),) * 2
        else:
            estimates = (self._lower.report(state[1]), self._upper.report(state[0]))
        both = federated_map(bounds, estimates)
        return [both[0], both[1]]

    def next(self, state: Value, lowest: Value, highest: Value) -> Value:
        is_symmetric = self._lower is None

        @formula
        def records(lowest: Tensor, highest: Tensor) -> tuple[Tensor, Tensor]:
            if is_symmetric:
                highest = xp.maximum(highest, -lowest)
            return xp.astype(highest, np.float32), xp.astype(lowest, np.float32)

        seen = federated_map(records, (lowest, highest))
        if self._lower is None:
            return self._upper.next(state, seen[0])
        return federated_zip(
            (self._upper.next(state[0], seen[0]), self._lower.next(state[1], seen[1]))
        )
