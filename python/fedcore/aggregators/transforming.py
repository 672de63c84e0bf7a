"""A user's own Python on each client's value, for attackers and local noise."""

import dataclasses
import hashlib
import inspect
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.aggregators import value_types, wrapping
from fedcore.aggregators.factory import AggregationFactory
from fedcore.aggregators.means import MeanFactory
from fedcore.arrays import Tensor
from fedcore.arrays.stacked import Stacked
from fedcore.ir import nodes
from fedcore.runtime import workers
from fedcore.runtime.eager import NUMPY, EagerLanguage
from fedcore.runtime.formulas import Formula, formula
from fedcore.runtime.language import Function, Language
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_value,
    federated_zip,
)
from fedcore.tracing.operands import Operands
from fedcore.tracing.own_intrinsics import federated_client_ids
from fedcore.tracing.values import Value
from fedcore.types import SERVER, FunctionType, TensorType, Type, arrays, nests, tensors
from fedcore.types.arrays import Array
from fedcore.types.core import member_of
from fedcore.types.nests import Where


def transforming_factory(
    client_fn: Callable[..., object],
    inner_agg_factory: AggregationFactory | None = None,
    *,
    seed: int | None = None,
) -> Any:
    """Aggregates `client_fn(value, client_id)` in place of each client's value.

    As a learning algorithm's `model_aggregator`, it changes the updates, which are how far each
    trainable weight fell. It does not see what travels beside them: metrics, batch statistics and
    SCAFFOLD's controls. Behind a TensorFlow map, all the cohort's values are held at once.

    In FedBuff the update is already scaled for its staleness. Give Mime Lite's gradients a factory
    of their own, with another seed. A dataset that two sources list at different places is refused.

    Args:
        client_fn: Plain Python, from the client's own copy of the value, in NumPy, to one of the
            same shapes. The id is the client's in its `ClientData`, or its index in its
            `DatasetDataSource`. Other datasets are refused. In a call without datasets it is the
            client's place. A third parameter gets a `np.random.Generator` of this client and
            round. Several threads may call it at once.
        inner_agg_factory: Aggregates the results; by default, a `MeanFactory`.
        seed: Makes the generators repeat from run to run, and after a resume.

    Returns:
        A factory that is weighted if the inner one is, with its measurements.

    Examples:
        >>> def attack(update, client_id):
        ...     return -update if client_id == 2 else update
        >>> factory = tff.aggregators.transforming_factory(attack, tff.aggregators.SumFactory())
        >>> process = factory.create(tff.TensorType(np.float32))
        >>> print(process.next(process.initialize(), [1.0, 2.0, 4.0]).result)
        -1.0
    """
    checks.function(client_fn, "client_fn")
    parameters = inspect.signature(client_fn).parameters.values()
    count = sum(x.default is x.empty and x.kind < x.VAR_POSITIONAL for x in parameters)
    if count not in (2, 3):
        raise checks.invalid("client_fn", "2 or 3 parameters without defaults", count)
    seed = None if seed is None else checks.integer(seed, "seed", 0)
    inner = MeanFactory() if inner_agg_factory is None else inner_agg_factory
    return wrapping.around(inner, _Transforming(client_fn, count == 3, seed))


class _InPython(Formula):
    """It joins an eager map. A compiled language cannot call it."""

    def moved_to(self, language: Language) -> Function:
        return super().moved_to(language if isinstance(language, EagerLanguage) else NUMPY)


@dataclasses.dataclass(frozen=True)
class _Transforming:
    client_fn: Callable[..., object]
    takes_generator: bool
    seed: int | None

    def create(
        self, create_inner: Callable[..., AggregationProcess], value_type: Type, *weight_type: Type
    ) -> AggregationProcess:
        kind = value_types.tensors_of(value_type, tensors.is_numeric, "numeric", "value_type")
        Operands("transforming_factory.create").summable(kind, "value_type")
        inner = create_inner(kind, *weight_type)

        @federated_computation
        def initialize() -> Value:
            return federated_zip((federated_value(np.int64(0), SERVER), inner.initialize()))

        def one_round(state: Value, value: Value, *weight: Value) -> MeasuredProcessOutput:
            given = federated_zip(
                (federated_client_ids(value), federated_broadcast(state[0]), value)
            )
            parameter = member_of(given.type_signature)

            def body(*leaves: Any) -> list[Tensor]:
                return self._of_chunk(kind, *leaves)

            function = _InPython("client_fn", body, nests.leaf_types(parameter), is_pure=False)
            local = nodes.Local(FunctionType(parameter, kind), function.name, lambda: function)
            output = inner.next(state[1], federated_map(Value(local), given), *weight)
            number = federated_map(formula(lambda number: number + 1), state[0])
            after = federated_zip((number, output.state))
            return MeasuredProcessOutput(after, output.result, output.measurements)

        return wrapping.process(initialize, one_round, kind, *weight_type)

    def _of_chunk(
        self, kind: Type, spans: Stacked, text: Stacked, number: Stacked, *leaves: Stacked
    ) -> list[Tensor]:
        library = spans.space.library
        ids, round_number = library.to_host(text.data[0]), int(number.data[0])
        changed = [np.array(library.to_host(leaf.for_all())) for leaf in leaves]
        for row, (start, stop) in enumerate(library.to_host(spans.for_all()).tolist()):
            workers.check_stopped()
            client_id = json.loads(spelt := ids[start:stop].tobytes())
            given = [nests.pack_result(kind, (x[row, ...] for x in changed)), client_id]
            if self.takes_generator:
                key = round_number, int.from_bytes(hashlib.sha256(spelt).digest()[:16], "little")
                given.append(
                    np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))
                )
            where = Where(f"client_fn, result for the client {client_id!r}")
            results = [
                _as_array_of_type(*x) for x in nests.flatten(self.client_fn(*given), kind, where)
            ]
            for rows, result in zip(changed, results, strict=True):
                rows[row] = result
        return [Stacked(spans.space, library.from_host(rows)) for rows in changed]


def _as_array_of_type(value: Any, kind: TensorType, where: Where) -> Array:
    """A copy. NumPy's noise is in single or double precision, whatever it is added to."""
    is_wide = isinstance(value, np.ndarray | np.generic) and value.dtype in (np.float32, np.float64)
    if is_wide and tensors.is_floating(kind.dtype):
        value = value.astype(kind.dtype)
    return np.array(arrays.to_array(value, kind, where))
