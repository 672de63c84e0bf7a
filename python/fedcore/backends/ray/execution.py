"""The context that runs passes over the clients on Ray, and everything else in the driver."""

import functools
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedcore.backends.ray import parcels
from fedcore.backends.ray.dispatch import Dispatch
from fedcore.backends.ray.pools import Options, Pool
from fedcore.backends.ray.shares import Division
from fedcore.backends.ray.travel import CannotTravelError
from fedcore.backends.secure_rewrite import replace_secure_nodes
from fedcore.runtime import passes
from fedcore.runtime.context import Evaluator, ExecutionContext, refuse_secure_intrinsics
from fedcore.runtime.plan.plans import Plan
from fedcore.runtime.plan.scheduling import Pass
from fedcore.runtime.plan.steps import Slot
from fedcore.runtime.reducers.folding import Fold
from fedcore.runtime.values.columns import Column, host_array
from fedcore.types import tensors


class Traffic(NamedTuple):
    """Bytes of payload, without Ray's own framing."""

    stored: int
    to_workers: int
    from_workers: int


class RayContext(ExecutionContext):
    """Made by `create_ray_execution_context`."""

    def __init__(
        self,
        options: Options,
        simulate_secure_intrinsics: bool,
        default_num_clients: int,
        max_concurrent_computation_calls: int,
        evaluator: Evaluator,
        use_kernels: bool,
    ) -> None:
        rewrite = replace_secure_nodes if simulate_secure_intrinsics else refuse_secure_intrinsics
        limit = max_concurrent_computation_calls
        super().__init__(rewrite, default_num_clients, limit, evaluator, use_kernels)
        cpus = max(int(options.num_cpus_per_worker), 1)
        threads = min(int(limit), cpus) if limit > 0 else cpus
        self._new_pool = functools.partial(Pool, options, threads, evaluator)
        # A pass uses every worker, so passes from several threads take turns.
        self._turn = threading.Lock()
        self._warned: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._connect()

    def _connect(self) -> None:
        self._pool = self._new_pool()
        self._abandon = weakref.finalize(self, self._pool.abandon)

    @property
    def traffic(self) -> Traffic:
        """The bytes put into the object store, read by workers and returned by them so far."""
        pool = self._pool
        return Traffic(pool.store.bytes_put, pool.bytes_to_workers, pool.bytes_from_workers)

    def close(self) -> None:
        """Ends the workers and frees what is stored. A round that is running fails."""
        self._pool.is_closed = True
        with self._turn:
            self._pool.close()

    def run_pass(
        self, plan: Plan, step: Pass, values: Mapping[Slot, Any], clients: range
    ) -> list[Any]:
        if not clients:
            return super().run_pass(plan, step, values, clients)
        try:
            _check_zeros(step, values)
            results = self._run_shares(plan, step, values, clients)
            # A share's pieces are joined first, as its worker does, so that floats round the same
            # way whoever ran them.
            return step.merge(
                values, (step.merge(values, map(parcels.unwrap, parts)) for parts in results)
            )
        except CannotTravelError as error:
            reason = str(error)
        if step not in self._warned:
            name = step.block.name or "An aggregation"
            message = f"{name} runs in the driver and not on Ray, because {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._warned.add(step)
        return super().run_pass(plan, step, values, clients)

    def _run_shares(
        self, plan: Plan, step: Pass, values: Mapping[Slot, Any], clients: range
    ) -> list[list[parcels.Parcel]]:
        with self._turn:
            if not self._pool.is_closed and not self._pool.connection.is_open:
                abandon = self._abandon
                self._connect()
                abandon()
            pool = self._pool
            pool.gather()
            return Dispatch(pool, Division(step, plan.constants, values, clients, pool)).run()


def _check_zeros(step: Pass, values: Mapping[Slot, Any]) -> None:
    """Each piece of a cohort starts from `zero`, which must then not count once for each."""
    for item, given in zip(step.reductions, passes.parameters(step, values), strict=True):
        if isinstance(item.reducer, Fold) and not _merges_to_itself(item.reducer, given):
            raise CannotTravelError("the `merge` of two `zero`s of its aggregation is not `zero`")


def _merges_to_itself(fold: Fold, parameters: Sequence[Any]) -> bool:
    zero = fold.start(parameters)
    op_error = tensors.tensorflow_class("errors.OpError") or ValueError
    try:
        merged = fold.merge(parameters, zero, zero)
    except (op_error, ValueError):
        return False
    pairs = [pair for pair in zip(zero, merged, strict=True) if not _is_dataset(pair[0])]
    return all(
        np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
        for a, b in (map(host_array, pair) for pair in pairs)
    )


def _is_dataset(buffer: Any) -> bool:
    return isinstance(buffer, Column) or (
        tensors.is_tensorflow(buffer, "Tensor") and buffer.dtype.name == "variant"
    )
