"""A round whose secure sums have too few survivors changes nothing, and says so."""

import collections
from typing import Any

import numpy as np

from fedcore.aggregators import nested
from fedcore.arrays import Tensor, xp
from fedcore.ir import nodes
from fedcore.runtime.formulas import formula
from fedcore.tracing.computation import Computation, node_of
from fedcore.tracing.intrinsics import federated_map, federated_value, federated_zip
from fedcore.tracing.own_intrinsics import federated_unless_short
from fedcore.tracing.values import Value
from fedcore.types import SERVER, nests, tensors
from fedcore.types.core import member_of


def may_skip(*parts: Computation) -> bool:
    steps = (step for part in parts for step in nodes.walk(node_of(part)))
    return any(isinstance(x, nodes.Intrinsic) and x.name == "federated_quorum" for x in steps)


def unless_short(before: Value, after: Value, metrics: Value) -> tuple[Value, Value]:
    """The state and the metrics, with `skipped`. A skipped round's are NaN, or else zero."""
    kind: Any = member_of(metrics.type_signature)
    blank = federated_map(formula(lambda x: nested.map_tensors(_blank, x, kind), kind), metrics)
    flags = (federated_value(flag, SERVER) for flag in (0, 1))
    state, metrics, skipped = map(
        federated_unless_short, (after, metrics, next(flags)), (before, blank, next(flags))
    )
    named: Any = zip(nests.names_of(kind), metrics, strict=True)
    return state, federated_zip(collections.OrderedDict(named, skipped=skipped))


def _blank(tensor: Tensor) -> Tensor:
    dtype = xp.dtype(tensor)
    filler = b"" if dtype == tensors.STRING else np.nan if tensors.is_floating(dtype) else 0
    return xp.full(xp.shape(tensor), filler, tensors.storage_dtype(dtype))
