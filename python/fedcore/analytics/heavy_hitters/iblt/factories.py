"""Aggregators that sum values by string keys, through any factory of plain or secure sums."""

import dataclasses
import enum
from collections import OrderedDict
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.aggregators.means import sum_or_default
from fedcore.analytics import chunked
from fedcore.analytics.heavy_hitters.iblt import encoders
from fedcore.analytics.heavy_hitters.iblt.encoders import Contribution, PairEncoder, WordEncoder
from fedcore.analytics.heavy_hitters.iblt.tables import Table
from fedcore.ir import nodes
from fedcore.templates import AggregationProcess, MeasuredProcessOutput
from fedcore.tracing.computation import node_of
from fedcore.tracing.federated import federated_computation
from fedcore.tracing.intrinsics import federated_map, federated_zip
from fedcore.tracing.operands import at_clients
from fedcore.tracing.values import Value
from fedcore.types import SequenceType, StructType, TensorType, to_type
from fedcore.types.arrays import Array


class CharacterEncoding(enum.Enum):
    """What is known of the keys' bytes. fedcore's tables hold any bytes, and treat both alike."""

    UNKNOWN = 0
    UTF8 = 1


@dataclasses.dataclass(frozen=True, eq=False)
class ServerOutput:
    """The keys in the order of their bytes, each one's summed values, and the pairs lost."""

    output_strings: Any
    string_values: Any
    num_not_decoded: Any


class IbltFactory(UnweightedAggregationFactory):
    """Sums vectors by key, so that the server sees only the sum of the clients' tables.

    Each client has a sequence of `OrderedDict(key=string, value=int64 vector)`. The result has
    `output_strings`, `string_values` and `num_not_decoded`.

    A cell past int64 is an OverflowError. A factory that has local code, such as
    `SecureSumFactory`, has the tables filled one client at a time, which is slower.

    Args:
        capacity: How many distinct keys all the clients may have. With more, most are lost.
        string_max_bytes: A longer key is a ValueError.
        encoding: Without effect, since any bytes can be a key.
        repetitions: Into how many cells each key goes; 3 or more.
        seed: Chooses the hash functions.
        sketch_agg_factory: Sums the sketches of the keys, whose numbers are from 0 to `2**31 - 2`.
            It must be exact, or exact modulo `2**31 - 1`. The default is `SumFactory`.
        value_tensor_agg_factory: Sums the tables of values; by default `SumFactory`. If it clips or
            wraps a cell that several keys share, the round is a ValueError.
    """

    def __init__(
        self,
        *,
        capacity: int,
        string_max_bytes: int,
        encoding: CharacterEncoding = CharacterEncoding.UTF8,
        repetitions: int,
        seed: int = 0,
        sketch_agg_factory: UnweightedAggregationFactory | None = None,
        value_tensor_agg_factory: UnweightedAggregationFactory | None = None,
    ) -> None:
        checks.instance(encoding, CharacterEncoding, "encoding")
        self._table = Table.checked(capacity, string_max_bytes, repetitions, seed)
        self._sketch_factory = sum_or_default(sketch_agg_factory, "sketch_agg_factory")
        self._values_factory = sum_or_default(value_tensor_agg_factory, "value_tensor_agg_factory")

    def create(self, value_type: object) -> AggregationProcess:
        kind: Any = to_type(value_type)
        expected = encoders.pairs_type(None)
        if not expected.is_assignable_from(kind) or not kind.element[1].shape[0]:
            raise checks.invalid("value_type", f"{expected} with a known length above 0", kind)
        table = dataclasses.replace(self._table, values=kind.element[1].shape[0])
        return self._process(PairEncoder(table), kind)

    def _process(
        self, encoder: PairEncoder | WordEncoder, kind: SequenceType
    ) -> AggregationProcess:
        table = encoder.table
        sketch_type, values_type = table.types
        sketch_sum = self._sketch_factory.create(sketch_type)
        values_sum = self._values_factory.create(values_type)
        # A map in another language than the encoder's would have every client's table kept for it.
        has_maps = _has_local_code(sketch_sum) or _has_local_code(values_sum)
        encode = encoder.in_tensorflow() if has_maps else encoder.in_chunks()

        def peel(sketch: Array, sums: Array) -> list[Array]:
            keys, _counts, values, lost = table.peel(sketch, sums)
            return [keys, values, lost]

        decoded = TensorType(np.str_, [None]), TensorType(np.int64, [None, table.values]), np.int64
        decode = chunked.on_host(
            "decode_pairs", peel, StructType.unnamed(*table.types), StructType.unnamed(*decoded)
        )

        @federated_computation
        def initialize() -> Value:
            return federated_zip((sketch_sum.initialize(), values_sum.initialize()))

        def next_fn(state: Value, dataset: Value) -> MeasuredProcessOutput:
            tables = federated_map(encode, dataset)
            sketch = sketch_sum.next(state[0], tables[0])
            values = values_sum.next(state[1], tables[1])
            keys, sums, lost = federated_map(decode, (sketch.result, values.result))
            measurements = OrderedDict(
                num_not_decoded=lost, sketch=sketch.measurements, value_tensor=values.measurements
            )
            return MeasuredProcessOutput(
                federated_zip((sketch.state, values.state)),
                federated_zip(ServerOutput(keys, sums, lost)),
                federated_zip(measurements),
            )

        state_type = initialize.type_signature.result
        return AggregationProcess(
            initialize, federated_computation(next_fn, state_type, at_clients(kind))
        )


class ClippingIbltFactory(UnweightedAggregationFactory):
    """Counts strings with an `IbltFactory`, after limiting what each client contributes.

    Each client has a sequence of batches of strings. The limits are `build_iblt_computation`'s.
    Without `string_max_bytes` no string is cut, and one that the table cannot hold is a ValueError.
    A string's values are `[count]`, or with `unique_counts`, `[count, number of clients]`.
    """

    def __init__(
        self,
        inner_iblt_agg: IbltFactory,
        max_words_per_user: int | None = None,
        multi_contribution: bool = True,
        batch_size: int = 1,
        string_max_bytes: int | None = None,
        unique_counts: bool = False,
    ) -> None:
        checks.instance(inner_iblt_agg, IbltFactory, "inner_iblt_agg")
        self._inner = inner_iblt_agg
        self._limits = Contribution.checked(
            max_words_per_user, multi_contribution, batch_size, string_max_bytes
        )
        self._values = 2 if checks.flag(unique_counts, "unique_counts") else 1

    def create(self, value_type: object) -> AggregationProcess:
        if (kind := to_type(value_type)) != encoders.WORDS:
            raise checks.invalid("value_type", encoders.WORDS, kind)
        table = dataclasses.replace(self._inner._table, values=self._values)
        inner = self._inner._process(WordEncoder(table, self._limits), encoders.WORDS)

        @federated_computation(inner.state_type, at_clients(kind))
        def next_fn(state: Value, client_data: Value) -> MeasuredProcessOutput:
            return inner.next(state, client_data)

        return AggregationProcess(inner.initialize, next_fn)


def _has_local_code(process: AggregationProcess) -> bool:
    return any(isinstance(node, nodes.Local) for node in nodes.walk(node_of(process.next)))
