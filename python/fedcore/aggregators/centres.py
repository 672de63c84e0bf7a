"""Krum and the geometric median, which take each client's value as one point."""

import abc
import functools
from collections.abc import Sequence

import numpy as np

from fedcore import checks
from fedcore.aggregators import stateless, value_types
from fedcore.aggregators.factory import UnweightedAggregationFactory
from fedcore.ir import nodes
from fedcore.runtime.eager import NUMPY
from fedcore.templates import AggregationProcess
from fedcore.tracing.intrinsics import federated_map
from fedcore.tracing.operands import Operands
from fedcore.tracing.own_intrinsics import federated_gather
from fedcore.tracing.values import Value
from fedcore.types import FunctionType, TensorType, nests
from fedcore.types.arrays import Array
from fedcore.types.core import known_shape, member_of

# Distances are worked out for about so many pairs at once.
_BLOCK_PAIRS = 1 << 22


class _Centre(UnweightedAggregationFactory):
    def create(self, value_type: object) -> AggregationProcess:
        kind = value_types.floats(value_type)
        Operands(f"{type(self).__name__}.create").summable(kind, "value_type")

        def aggregate(value: Value) -> Value:
            gathered = federated_gather(value)
            given, name = member_of(gathered.type_signature), type(self).__name__
            body = functools.partial(self._of_tensors, nests.leaf_types(kind))
            function = NUMPY.each_client(name, body, nests.leaf_types(given))
            local = nodes.Local(FunctionType(given, kind), name, lambda: function)
            return federated_map(Value(local), gathered)

        return stateless.process(kind, aggregate)

    def _of_tensors(self, kinds: Sequence[TensorType], *stacked: Array) -> list[Array]:
        sizes = list(map(value_types.size, kinds))
        count = max(map(len, stacked), default=0)
        flat = [x.reshape(count, size) for x, size in zip(stacked, sizes, strict=True)]
        points = np.concatenate([np.empty((count, 0)), *flat], axis=1, dtype=np.float64)
        is_finite = np.isfinite(points).all(axis=1)
        centre = np.full(sum(sizes), np.nan)
        if is_finite.any():
            centre = self._of_points(points if is_finite.all() else points[is_finite], count)
        parts = zip(np.split(centre, np.cumsum(sizes)), kinds, strict=False)
        return [x.reshape(known_shape(kind)).astype(kind.dtype) for x, kind in parts]

    @abc.abstractmethod
    def _of_points(self, points: Array, count: int) -> Array:
        """`points` are the finite ones of `count` clients."""


class KrumFactory(_Centre):
    """Krum (Blanchard et al., 2017): the value that lies closest to most of the others.

    Of `n` clients, each one's score is the sum of its squared distances to its
    `n - num_attackers - 2` nearest others. The server holds every value, and time grows with the
    square of `n`. A value that is not finite is never chosen, and no clients give NaN.

    Args:
        num_attackers: How many it withstands. A round needs `2 * num_attackers + 3` clients, and
            raises a ValueError with fewer.
        num_selected: With more than 1 it is Multi-Krum: the mean of so many with the least scores.
    """

    def __init__(self, num_attackers: int, num_selected: int = 1) -> None:
        self._attackers = checks.integer(num_attackers, "num_attackers", minimum=0)
        self._selected = checks.integer(num_selected, "num_selected", minimum=1)

    def _of_points(self, points: Array, count: int) -> Array:
        least = max(2 * self._attackers + 3, self._attackers + self._selected)
        if count < least:
            settings = f"num_attackers={self._attackers} and num_selected={self._selected}"
            raise checks.invalid("KrumFactory", f"at least {least} clients, for {settings}", count)
        # Near the median, squares lose no digits that honest clients' distances need.
        centred = points - np.median(points, axis=0)
        squares = np.einsum("ij,ij->i", centred, centred)
        # Each is its own nearest.
        nearest = min(count - self._attackers - 1, len(points))
        scores, step = [], max(_BLOCK_PAIRS // len(points), 1)
        for start in range(0, len(points), step):
            rows = slice(start, start + step)
            distances = squares[rows, None] + squares - 2 * centred[rows] @ centred.T
            distances[~np.isfinite(distances)] = np.inf
            distances.partition(nearest - 1, axis=1)
            scores.append(distances[:, :nearest].sum(axis=1))
        chosen = np.argsort(np.concatenate(scores), kind="stable")[: self._selected]
        return points[chosen].mean(axis=0)


class GeometricMedianFactory(_Centre):
    """The point with the least sum of distances to the clients' values, by Weiszfeld's iteration.

    Fewer than half of the clients cannot drag it away. The server holds every value. One that is
    not finite is left out, and no clients give NaN.

    Args:
        max_iterations: The most steps, each of which is a pass over all the values.
        tolerance: It stops at a step shorter than this times the median distance.
    """

    def __init__(self, max_iterations: int = 200, tolerance: float = 1e-6) -> None:
        self._iterations = checks.integer(max_iterations, "max_iterations", minimum=1)
        self._tolerance = checks.nonnegative(tolerance, "tolerance")

    def _of_points(self, points: Array, count: int) -> Array:
        centre, offsets = np.median(points, axis=0), np.empty_like(points)
        for _ in range(self._iterations):
            np.subtract(points, centre, out=offsets)
            distances = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
            weights = np.divide(1, distances, out=np.zeros(len(points)), where=distances > 0)
            pull = weights @ offsets
            # Vardi and Zhang's rule: each point that the centre is on holds it with a force of 1.
            force, held = np.linalg.norm(pull), np.sum(distances == 0)
            if not force > held:
                break
            step = (1 - held / force) * pull / weights.sum()
            centre = centre + step
            if np.linalg.norm(step) <= self._tolerance * np.median(distances):
                break
        return centre
