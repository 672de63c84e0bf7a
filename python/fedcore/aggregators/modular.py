"""The secure sum of integers that wraps. fedcore simulates it, and gives no privacy."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.aggregators import nested, stateless, value_types
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.aggregators.protocol import Protocol
from fedcore.arrays import xp
from fedcore.arrays.typing import Nest, Tensor
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess
from fedcore.tracing.intrinsics import (
    federated_map,
    federated_secure_modular_sum,
)
from fedcore.tracing.values import Value
from fedcore.types import TensorType, Type, nests, tensors
from fedcore.types.core import member_of


class SecureModularSumFactory(UnweightedAggregationFactory):
    """A secure sum of any integers that wraps into the range from 0 to `modulus - 1`.

    With `symmetric_range` it wraps into the range from `-(modulus - 1)` to `modulus - 1`.

    With fewer than `min_clients` clients nothing is released: a call raises a ValueError, and a
    round of learning is skipped. `measure_bytes` reports `client_bytes`, with each number as wide
    as the modulus of its sum, and `uncompressed_client_bytes`.

    A `modulus` is at most one more than the dtype's largest value, and below `2**64`; with
    `symmetric_range`, at most `2**62`.
    """

    def __init__(
        self,
        modulus: int | np.integer[Any],
        symmetric_range: bool = False,
        *,
        min_clients: int | None = None,
        measure_bytes: bool = False,
    ) -> None:
        self._protocol = Protocol(min_clients, measure_bytes)
        checks.flag(symmetric_range, "symmetric_range")
        self._modulus: int = checks.integer(modulus, "modulus")
        self._is_symmetric: bool = symmetric_range
        # The period of the symmetric range, 2 * modulus - 1, is an int64.
        self._check_modulus(2**62 if symmetric_range else 2**64 - 1, "")

    def _check_modulus(self, largest: int, context: str) -> None:
        if not 1 <= self._modulus <= largest:
            raise ValueError(
                f"modulus: expected an integer from 1 to {largest}{context}, found {self._modulus}."
            )

    def create(self, value_type: Any) -> AggregationProcess:
        return self._protocol.create(self._create, value_type)

    def _create(self, value_type: Type) -> AggregationProcess:
        if self._is_symmetric:
            kind = value_types.tensors_of(
                value_type, lambda dtype: dtype.kind == "i", "signed integer", "value_type"
            )
        else:
            kind = value_types.tensors_of(value_type, tensors.is_integer, "integer", "value_type")
        for leaf in nests.leaf_types(kind):
            self._check_modulus(np.iinfo(leaf.dtype).max + 1, f" for {leaf.dtype} values")
        return stateless.process(kind, self._symmetric_sum if self._is_symmetric else self._sum)

    def _sum(self, value: Value) -> Value:
        return federated_secure_modular_sum(value, np.uint64(self._modulus))

    def _symmetric_sum(self, value: Value) -> Value:
        kind = member_of(value.type_signature)
        leaves: list[TensorType] = nests.leaf_types(kind)
        period = 2 * self._modulus - 1

        @formula(kind)
        def widen(value: Nest) -> list[Tensor]:
            """A residue can be too large for a dtype that holds the whole range."""
            flat = nested.flatten(value, kind)
            return [
                x if period <= np.iinfo(xp.dtype(x)).max else xp.astype(x, np.int64) for x in flat
            ]

        @formula(widen.type_signature.result)
        def centre(residues: Iterable[Tensor]) -> Nest:
            centred = (xp.where(x < self._modulus, x, x - period) for x in residues)
            return nested.pack(kind, map(xp.astype, centred, (leaf.dtype for leaf in leaves)))

        residues = federated_secure_modular_sum(federated_map(widen, value), np.int64(period))
        return federated_map(centre, residues)
