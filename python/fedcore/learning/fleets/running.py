"""The clients that are at work between two steps of asynchronous training."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedcore import checks
from fedcore.learning.fleets.arrivals import JOB
from fedcore.program.checkpoints.growing import GrowingState
from fedcore.types import TensorType
from fedcore.types.arrays import Array
from fedcore.types.core import known_shape

# Of its fields in a checkpoint.
_FORMAT = 1
_JOB_FIELDS = JOB.names or ()


class Running(GrowingState):
    """A client trains only when its update is due. Until then it is one row of `jobs`."""

    def __init__(
        self,
        population: int,
        kinds: Sequence[TensorType],
        jobs: Array,
        weights: Mapping[int, Sequence[Array]],
    ) -> None:
        self.population, self.kinds, self.jobs = population, kinds, jobs
        # The flat trainable weights of each version that an update is still to come from.
        self.weights = weights

    def __repr__(self) -> str:
        return f"<{len(self.jobs):,} running clients, from {len(self.weights):,} versions>"

    def _fields(
        self, jobs: Sequence[object], versions: object, weights: object
    ) -> dict[str, object]:
        return {
            "format": _FORMAT,
            "population": self.population,
            "jobs": dict(zip(_JOB_FIELDS, jobs, strict=True)),
            "versions": versions,
            "weights": weights,
        }

    def _stored_fields(self) -> Mapping[str, object]:
        held = list(self.weights.values())
        weights = [
            np.array([flat[at] for flat in held], kind.dtype).reshape(len(held), *known_shape(kind))
            for at, kind in enumerate(self.kinds)
        ]
        jobs = [self.jobs[name].copy() for name in _JOB_FIELDS]
        return self._fields(jobs, np.array(list(self.weights), np.int64), weights)

    def _expected_fields(self) -> Mapping[str, object]:
        jobs = [TensorType(JOB[name], [None]) for name in _JOB_FIELDS]
        weights = [TensorType(kind.dtype, [None, *known_shape(kind)]) for kind in self.kinds]
        return self._fields(jobs, TensorType(np.int64, [None]), weights)

    def _restored(self, fields: Mapping[str, Any]) -> "Running":
        if fields["format"] != _FORMAT:
            advice = "A newer fedcore wrote it."
            raise checks.invalid("FedBuff's state", f"format {_FORMAT}", fields["format"], advice)
        jobs = np.empty(len(fields["jobs"]["client"]), JOB)
        for name in _JOB_FIELDS:
            jobs[name] = fields["jobs"][name]
        # Copies, so that each version's memory is freed with its last client.
        weights = {
            version: [stack[at, ...].copy() for stack in fields["weights"]]
            for at, version in enumerate(fields["versions"].tolist())
        }
        return Running(int(fields["population"]), self.kinds, jobs, weights)
