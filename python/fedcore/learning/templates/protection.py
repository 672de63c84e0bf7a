"""How an aggregator protects the clients' updates, for values that travel beside them."""

from collections.abc import Sequence

import numpy as np

from fedcore import structure
from fedcore.aggregators import nested
from fedcore.aggregators.factory import uses
from fedcore.aggregators.secure import UnclippedSumFactory
from fedcore.arrays import xp
from fedcore.arrays.typing import Nest, Tensor
from fedcore.ir import secure
from fedcore.runtime.formulas import formula
from fedcore.templates import AggregationProcess
from fedcore.tracing.intrinsics import federated_map
from fedcore.tracing.values import Value
from fedcore.types import nests
from fedcore.types.core import member_of


def is_private(aggregation: AggregationProcess) -> bool:
    return uses(aggregation, ["federated_private"])


def is_secure(aggregation: AggregationProcess) -> bool:
    return uses(aggregation, secure.INTRINSICS)


def secure_sum(value: Value) -> Value:
    """The sum of floats, with no bounds to clip to and no state."""
    kind = member_of(value.type_signature)
    leaves = nests.leaf_types(kind)

    @formula(kind)
    def widen(value: Nest) -> list[Tensor]:
        return [xp.astype(tensor, np.float64) for tensor in nested.flatten(value, kind)]

    @formula(widen.type_signature.result)
    def narrow(totals: Sequence[Tensor]) -> Nest:
        pairs = zip(structure.flatten(totals), leaves, strict=True)
        return nested.pack(kind, [xp.astype(total, leaf.dtype) for total, leaf in pairs])

    factory = UnclippedSumFactory(1.0, -1.0, range(len(leaves)))
    process = factory.create(widen.type_signature.result)
    return federated_map(
        narrow, process.next(process.initialize(), federated_map(widen, value)).result
    )
