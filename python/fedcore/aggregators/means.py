"""Plain sums, and means over any way of summing."""

import operator
from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from fedcore import checks
from fedcore.aggregators import nested, stateless, value_types
from fedcore.aggregators.factory import UnweightedAggregationFactory, WeightedAggregationFactory
from fedcore.arrays import stacks, xp
from fedcore.arrays.typing import Nest, Tensor
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing.computation import PolymorphicComputation
from fedcore.tracing.dropping import federated_map_keeping_zeros
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_map, federated_sum, federated_value, federated_zip
from fedcore.tracing.operands import at_clients
from fedcore.tracing.values import Value
from fedcore.types import CLIENTS, TensorType, Type, tensors


class SumFactory(UnweightedAggregationFactory):
    """`federated_sum` as a process, with no state and no measurements."""

    def create(self, value_type: object) -> AggregationProcess:
        kind = value_types.tensors_of(value_type, tensors.is_numeric, "numeric", "value_type")
        return stateless.process(kind, federated_sum)


def sum_or_default(
    factory: UnweightedAggregationFactory | None, argument: str
) -> UnweightedAggregationFactory:
    if factory is None:
        return SumFactory()
    checks.instance(factory, UnweightedAggregationFactory, argument)
    return factory


class MeanFactory(WeightedAggregationFactory):
    """The weighted mean, `sum(weight * value) / sum(weight)`.

    Each sum is made by its own factory, `SumFactory` by default. Weights that add up to zero give
    NaN, or zeros with `no_nan_division`.

    Args:
        value_sum_factory: Sums the weighted values.
        weight_sum_factory: Sums the weights.
        no_nan_division: Whether a total weight of zero gives zeros.

    Examples:
        >>> scalar = tff.TensorType(np.float32)
        >>> process = tff.aggregators.MeanFactory().create(scalar, scalar)
        >>> print(process.next(process.initialize(), [0.0, 4.0], [3.0, 1.0]).result)
        1.0
    """

    def __init__(
        self,
        value_sum_factory: UnweightedAggregationFactory | None = None,
        weight_sum_factory: UnweightedAggregationFactory | None = None,
        no_nan_division: bool = False,
    ) -> None:
        self._value_sum_factory = sum_or_default(value_sum_factory, "value_sum_factory")
        self._weight_sum_factory = sum_or_default(weight_sum_factory, "weight_sum_factory")
        checks.flag(no_nan_division, "no_nan_division")
        self._no_nan_division = no_nan_division

    def create(self, value_type: object, weight_type: object) -> AggregationProcess:
        value_type, weight_type = value_types.floats(value_type), value_types.weight(weight_type)
        value_sum = self._value_sum_factory.create(value_type)
        weight_sum = self._weight_sum_factory.create(weight_type)
        weigh = _with_each_tensor(operator.mul, value_type)
        divide = _with_each_tensor(
            xp.divide_no_nan if self._no_nan_division else operator.truediv, value_type
        )

        def joint_state(of_values: Value, of_weights: Value) -> Value:
            return federated_zip(
                OrderedDict(value_sum_process=of_values, weight_sum_process=of_weights)
            )

        @federated_computation
        def initialize() -> Value:
            return joint_state(value_sum.initialize(), weight_sum.initialize())

        @federated_computation(
            initialize.type_signature.result, at_clients(value_type), at_clients(weight_type)
        )
        def weighted_mean(state: Value, value: Value, weight: Value) -> MeasuredProcessOutput:
            weighed = federated_map_keeping_zeros(weigh, (value, weight))
            values = value_sum.next(state.value_sum_process, weighed)
            weights = weight_sum.next(state.weight_sum_process, weight)
            measured = OrderedDict(mean_value=values.measurements, mean_weight=weights.measurements)
            return MeasuredProcessOutput(
                joint_state(values.state, weights.state),
                federated_map(divide, (values.result, weights.result)),
                federated_zip(measured),
            )

        return AggregationProcess(initialize, weighted_mean)


class UnweightedMeanFactory(UnweightedAggregationFactory):
    """The mean, `sum(value) / sum(1)`; NaN for no clients.

    Each sum is made by its own factory, `SumFactory` by default. The count is an int32.
    """

    def __init__(
        self,
        value_sum_factory: UnweightedAggregationFactory | None = None,
        count_sum_factory: UnweightedAggregationFactory | None = None,
    ) -> None:
        self._value_sum_factory = sum_or_default(value_sum_factory, "value_sum_factory")
        self._count_sum_factory = sum_or_default(count_sum_factory, "count_sum_factory")

    def create(self, value_type: object) -> AggregationProcess:
        value_type = value_types.floats(value_type)
        value_sum = self._value_sum_factory.create(value_type)
        count_sum = self._count_sum_factory.create(TensorType(np.int32))
        divide = _with_each_tensor(operator.truediv, value_type)

        @federated_computation
        def initialize() -> Value:
            return federated_zip((value_sum.initialize(), count_sum.initialize()))

        @federated_computation(initialize.type_signature.result, at_clients(value_type))
        def mean(state: Value, value: Value) -> MeasuredProcessOutput:
            values = value_sum.next(state[0], value)
            count = count_sum.next(state[1], federated_value(1, CLIENTS))
            measured = OrderedDict(mean_value=values.measurements, mean_count=count.measurements)
            return MeasuredProcessOutput(
                federated_zip((values.state, count.state)),
                federated_map(divide, (values.result, count.result)),
                federated_zip(measured),
            )

        return AggregationProcess(initialize, mean)


def _with_each_tensor(
    op: Callable[[Tensor, Tensor], Tensor], value_type: Type
) -> PolymorphicComputation:
    """The computation from a value and a number to `op(tensor, number)` for each tensor."""

    def apply(tensor: Tensor, number: Tensor) -> Tensor:
        # A count or a weight soon overflows float16, and bfloat16 would round it.
        wide = nested.widened(tensor)
        return xp.astype(op(wide, xp.astype(number, xp.dtype(wide))), xp.dtype(tensor))

    @formula
    def scale(value: Nest, number: Tensor) -> Nest:
        flat = nested.flatten(value, value_type)
        return nested.pack(value_type, stacks.map_tensors(lambda x: apply(x, number), flat))

    return scale
