"""What the clients of every training algorithm share: screening, and reports to the server."""

import collections
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from fedcore import structure
from fedcore.arrays import Tensor, xp
from fedcore.arrays.typing import Metrics, Nest
from fedcore.learning import finite
from fedcore.learning.metrics.aggregation import sum_then_finalize, uncounted
from fedcore.learning.metrics.sampling import finalize_then_sample
from fedcore.learning.model import Batches, Hparams, Model, Tally
from fedcore.learning.models import statistics
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.options import ClientWeighting, MetricsAggregator
from fedcore.learning.padded_labels import client_computation
from fedcore.learning.templates import batch_statistics
from fedcore.learning.templates.processes import ClientResult
from fedcore.tracing import intrinsics
from fedcore.tracing.computation import Computation
from fedcore.tracing.dropping import federated_without
from fedcore.tracing.own_intrinsics import federated_warn
from fedcore.tracing.values import Value
from fedcore.types import CLIENTS, FederatedType, Type
from fedcore.types.core import member_of

# What a client sends, its report, and an int32 that is 1 if it was dropped. The first two are then
# zeros.
ClientOutput: TypeAlias = tuple[Nest, Metrics, Tensor]
# Written with `xp`, on what the server sent, the weights and the client's data.
ClientFn: TypeAlias = Callable[[Hparams, ModelWeights, Batches], ClientOutput]

_DROPPED = (
    "This round dropped the updates of {} of its clients, because they are not finite. Look for "
    "NaN in their data, or lower the clients' learning rate."
)


def weight_of(weighting: ClientWeighting, tally: Tally) -> Tensor:
    return xp.asarray(1.0 if weighting is ClientWeighting.UNIFORM else tally.examples, np.float32)


class Clients:
    """Clients that train `model`, and report metrics and statistics beside their updates."""

    def __init__(
        self,
        model: Model,
        metrics_aggregator: MetricsAggregator | None,
        average_batch_statistics: bool | None,
    ) -> None:
        self.model = model
        self._aggregator = metrics_aggregator or sum_then_finalize
        self.averaged = statistics.averaged(model, average_batch_statistics)

    def output(
        self,
        weights: ModelWeights,
        tally: Tally,
        update: Sequence[Tensor],
        weight: Tensor,
        beside: Sequence[Tensor] | None = None,
    ) -> ClientOutput:
        """For the flat `update` of `weights`. A client whose update is not finite is dropped.

        With flat tensors `beside`, which must be finite too, it sends a pair of a result and those.
        """
        report = structure.map_structure(xp.asarray, tally.metrics)
        if self.averaged:
            changes = statistics.changes_of(tally, weights, self.averaged)
            report = statistics.Report(report, changes)
        blank = structure.map_structure(lambda x: xp.zeros([], xp.dtype(x)), report)
        sent, (weight, report, is_dropped) = finite.unless_finite(
            [*update, *(beside or ())], (weight, report, xp.asarray(0)), (0.0, blank, 1)
        )
        packed = structure.pack_sequence_as(weights.trainable, sent[: len(update)])
        result = ClientResult(packed, weight)
        return result if beside is None else (result, sent[len(update) :]), report, is_dropped

    def parameters(self, initialize: Computation) -> list[Type]:
        """The types of a client work's state, weights and data."""
        members = self.model.weights_type, self.model.data_type
        return [initialize.type_signature.result, *(FederatedType(x, CLIENTS) for x in members)]

    def run(
        self, client_fn: ClientFn, sent: Value, weights: Value, client_data: Value
    ) -> tuple[Value, Value]:
        """Each client's result and report. `sent` goes from the server to all."""
        arguments = (intrinsics.federated_broadcast(sent), weights, client_data)
        types = (member_of(value.type_signature) for value in arguments)
        at_client = client_computation(self.model, client_fn, *types)
        result, report, is_dropped = intrinsics.federated_map(at_client, arguments)
        federated_warn(is_dropped, _DROPPED)
        return federated_without(result, is_dropped), federated_without(report, is_dropped)

    def measurements(self, reports: Value, **more: Value) -> Value:
        """A client work's: the finalized metrics, and `more`.

        `batch_statistics.move_into_weights` takes the statistics out of them again.
        """
        metrics = reports
        if self.averaged:
            more[batch_statistics.KEY] = batch_statistics.mean_of(reports.changes)
            metrics = reports.metrics
        if self._aggregator not in (sum_then_finalize, finalize_then_sample):
            metrics = uncounted(metrics)
        train = self._aggregator(self.model.finalizers)(metrics)
        return intrinsics.federated_zip(collections.OrderedDict(train=train, **more))
