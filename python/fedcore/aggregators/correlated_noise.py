"""Correlated noise at the server: what a state remembers of it, and each round's draw."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fedcore.aggregators import value_types
from fedcore.aggregators.noise import Key, Noise
from fedcore.arrays import xp
from fedcore.arrays.typing import Tensor
from fedcore.privacy import correlations
from fedcore.privacy.correlations import Correlation
from fedcore.program.checkpoints.growing import GrowingState
from fedcore.runtime.formulas import formula, with_result
from fedcore.tracing.intrinsics import federated_eval, federated_map
from fedcore.tracing.values import Value
from fedcore.types import SERVER, TensorType, Type, nests, to_type
from fedcore.types.arrays import Array

# By so many columns of its memory, a run's account knows a stream again.
_SAMPLED_COLUMNS = 64


@GrowingState.register
class StreamState(NamedTuple):
    """`memory` has a column for each element. It is of past noise only, and unscaled."""

    parameters: Any
    position: Any
    memory: Any

    def _stored_fields(self) -> Mapping[str, object]:
        return self._asdict()

    def _expected_fields(self) -> Mapping[str, object]:
        rows = TensorType(self.memory.dtype, [None, self.memory.shape[1]])
        return self._replace(memory=rows)._asdict()

    def _restored(self, fields: Mapping[str, object]) -> "StreamState":
        return StreamState(**fields)


class Drawn(NamedTuple):
    """One round's noise for all the elements of a record. It is handed out as `Noise` would."""

    values: Any
    # Whether the next round's noise owes nothing to this.
    is_last: Any
    key: Any


class DrawnNoise(Noise):
    def __init__(self, drawn: Drawn) -> None:
        self._values, self.is_last, self.key = drawn

    def normal(self, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        size = math.prod(shape)
        taken, self._values = self._values[:size], self._values[size:]
        return xp.astype(xp.reshape(taken, shape), dtype)


class Stream:
    """The federated steps of `correlation`'s noise, for records of the type `kind`."""

    def __init__(self, correlation: Correlation, kind: Type) -> None:
        size = value_types.size(kind)
        is_double = any(leaf.dtype == np.float64 for leaf in nests.leaf_types(kind))
        dtype = np.float64 if is_double else np.float32
        parameters, name = np.array(correlation.parameters), correlation.name
        row, rows = TensorType(dtype, [size]), TensorType(dtype, [None, size])
        memory = TensorType(dtype, [correlation.buffers, size])
        state = to_type(
            StreamState(TensorType(np.float64, parameters.shape), TensorType(np.int64), memory)
        )
        stride = max(size // _SAMPLED_COLUMNS, 1)

        def step(parameters: Array, position: Array, memory: Array, fresh: Array) -> list[Array]:
            stored = correlations.from_parameters(name, parameters.tolist())
            return stored.step(int(position), memory, fresh)

        @with_result(state)
        def first_stream() -> StreamState:
            empty = xp.zeros([correlation.buffers or 0, size], dtype)
            return StreamState(parameters, np.int64(0), empty)

        @formula
        def draw(_: Tensor, key: Key) -> tuple[Tensor, Key]:
            noise = Noise(key)
            return noise.normal([size], dtype), noise.key

        @with_result(to_type((row, TensorType(np.bool_), state)), state, row)
        def correlate(before: StreamState, fresh: Tensor) -> tuple[Tensor, np.bool_, StreamState]:
            found = xp.call_numpy(step, rows, *before, fresh)
            after = StreamState(before.parameters, before.position + 1, found[1:])
            return found[0], np.bool_(xp.shape(found)[0] == 1), after

        @formula(state)
        def sample(stream: StreamState) -> StreamState:
            return stream._replace(memory=stream.memory[:, ::stride])

        self._first, self._draw, self._correlate = first_stream, draw, correlate
        self._sample = sample

    def initialize(self) -> Value:
        return federated_eval(self._first, SERVER)

    def next(self, before: Value, key: Value) -> tuple[Drawn, Value, tuple[Value, ...]]:
        """The round's noise, the next state, and the samples of both states for the account."""
        fresh, key = federated_map(self._draw, (before.position, key))
        values, is_last, after = federated_map(self._correlate, (before, fresh))
        samples = tuple(federated_map(self._sample, state) for state in (before, after))
        return Drawn(values, is_last, key), after, samples
