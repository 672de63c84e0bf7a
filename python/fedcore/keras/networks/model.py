"""`from_keras_model`: a Keras model, its losses and its metrics as a `VariableModel`."""

import warnings
from collections.abc import Mapping, Sequence

import tensorflow as tf

from fedcore import structure
from fedcore.keras import versions
from fedcore.keras.functions import inlined_method, unconverted
from fedcore.keras.metrics import keras_metrics
from fedcore.keras.metrics.keras_metrics import rows_of
from fedcore.keras.models.variable import Batch, BatchOutput, VariableModel, as_tensor, split_batch
from fedcore.keras.networks import batches, graphs, objectives, overrides, pitfalls
from fedcore.keras.networks.losses import Losses
from fedcore.keras.networks.network import Network, Output, OwnLoss, network_of
from fedcore.keras.typing import Finalizer, Metric, Model, Nest, PlainVariable, Specs, Training
from fedcore.tensorflow.typing import Tensor
from fedcore.types.nests import Where


def from_keras_model(
    keras_model: Model,
    loss: object,
    input_spec: Specs,
    loss_weights: Sequence[float] | Mapping[str, float] | None = None,
    metrics: Sequence[object] | None = None,
    *,
    weighted_metrics: Sequence[object] | None = None,
) -> VariableModel:
    """A model for the algorithms, from a Keras model.

    An algorithm calls `model_fn` once. In FedAvg a client ends with the weights of one epoch of
    `fit`. In detail:

    - Sample weights: as in `fit`, they weigh the loss and `weighted_metrics=`, and not `metrics=`.
      A `FunctionalModel` gets them in its loss and all its metrics. A client still counts by its
      number of examples. FedRecon refuses them.
    - Several inputs: a mapping is matched to the inputs by name, and a tuple by position.
    - Optional inputs: a batch may have `None` for one, or leave its key out.
    - Batches of unknown rank: inputs take the shape of the model's `keras.Input`, and labels that
      of its output.
    - Losses: a `keras.losses.Loss`, a function of labels and predictions, or a name such as
      `"mse"`. `None` is for an output without a loss, or a model with its own. With
      `reduction="none"`, the examples' sum is minimised and their mean is reported.
    - Several outputs: give a list of losses or a mapping by name, and optionally `loss_weights` in
      the same form. Outputs in a mapping need mappings. Labels are matched like inputs. A lone loss
      is applied to each output, as in Keras. A `Loss` of your own that takes the outputs apart
      itself gets them all, and so does each metric.
    - Regularisers and `add_loss`: they are minimised, but left out of the `loss` metric.
    - The model's own `compute_loss`: its result is minimised, and is the `loss` metric.
      `super().compute_loss` uses the `loss` that you give here.
    - Metrics: objects, names such as `"accuracy"`, or functions of labels and predictions. A round
      reports yours, then `loss`, `num_examples` and `num_batches`. Their variables are summed over
      clients before the result is taken. `Mean` and `Sum` do not compare labels with predictions,
      and are refused: use `MeanMetricWrapper`.
    - Metrics that the model updates itself: they are reported if you list them in `metrics`.
      Otherwise there is a warning.
    - Metrics' names: Keras's process-wide numbering is undone: the first `Precision()` is always
      `precision`. A name of yours changes only if it is one that Keras has just given out.
    - Frozen layers and other non-trainable weights: the floats that training changes come back as
      batch statistics do. The others are held once: large ones are read-only arrays that a run's
      states and checkpoints share.
    - `Normalization`: it computes with the statistics in the state.
    - Weights without a gradient: as in Keras: a warning, or an error if that is all of them.
    - A `tf.Variable` in a layer or metric: Keras 3 does not track it. In a layer it is not trained,
      with a warning; in a metric it is refused.
    - Constraints: they are applied after each step of any optimizer, at the clients and at the
      server.
    - Float8 layers, and other weights with `overwrite_with_gradient`: with any optimizer, a client
      sets such a weight to its gradient. The server takes the aggregate of the clients' values,
      whatever its optimizer. In FedSGD a client's value is the mean over its batches.

    A `LossScaleOptimizer` or a `loss_scale_factor` on the clients scales the loss before the
    gradient is taken. As `compile` does, a model whose policy is `mixed_float16` gets a
    `LossScaleOptimizer`, here with either kind of optimizer. The scale starts anew, at 2**15, for
    each client and round, and a step whose gradients overflow is skipped and halves it. If clients
    have few batches, choose a scale that fits from the start: `LossScaleOptimizer(optimizer,
    initial_scale=256.0)`.

    FedSGD takes the first scale of the server's optimizer, or 2**15 for `mixed_float16`. It skips
    no batch: it takes each gradient with and without the scale, and uses the second if the first
    overflows. In FedAvg, a loss scale at the server changes nothing.

    A model normally runs as a pure function of its weights. These cannot: stateful recurrent
    layers; layers that change a trainable weight (`SpectralNormalization`) or a metric of their
    own; dropout or batch normalisation in a recurrent cell of your own; weights used inside a
    `tf.function` or a recomputed block; and metrics that are updated inside a `tf.function`, a loop
    or a branch. fedcore detects them and, as TFF does for every model, calls `model_fn` again to
    give each client new variables. That is slower, and `model_fn` must build or clone the model.
    `functional_model_from_keras` refuses them.

    Keras's `LSTM` and `GRU` run in a faster form with the same results, up to rounding. That holds
    with masks, inside `Bidirectional`, and in your own computations. They keep Keras's loop with
    recurrent dropout, `unroll=True`, mixed precision, a cell of your own, gates other than the
    sigmoid, an activation other than tanh, relu, sigmoid or linear, and on a GPU. A `tf.function`
    keeps the form in which it was first traced. `tf.autodiff.ForwardAccumulator` cannot pass
    through the faster form, and is refused.

    A layer's random numbers come from its seed and from a fingerprint of the round's weights and
    the client's batches so far. They differ for each client, step and round, and do not depend on
    the order in which clients run. So two clients with identical batches, such as one that is drawn
    twice and not shuffled, draw the same numbers in a round. The `tf.random` functions without
    `stateless_` in their names keep a position that no state holds, so a run with them does not
    resume exactly.

    Args:
        keras_model: A sequential, functional or subclassed model, not compiled.
        loss: A `keras.losses.Loss`, a function or a name, or a list or mapping with one for each
            output. It may be None if the model adds losses or has its own `compute_loss`.
        input_spec: The specs of a batch, such as a dataset's `element_spec`: `(x, y)`,
            `(x, y, sample_weight)`, or a mapping with those keys.
        loss_weights: A factor for each of several losses.
        metrics: Keras metrics, their names, or functions that make them. `loss`, `num_examples`
            and `num_batches` are added. Regularisers are minimised but are no part of `loss`.
        weighted_metrics: More metrics. As in Keras's `compile`, only these get the sample weights.

    Returns:
        The model. An algorithm's `model_fn` is a function that returns it.

    Examples:
        >>> network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        >>> batch = tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1])
        >>> model = tff.learning.models.from_keras_model(network, "mse", batch)
        >>> len(model.trainable_variables)
        2
    """
    network = network_of(keras_model, input_spec)
    if versions.of(keras_model).is_compiled(keras_model):
        # TFF refuses these, but in Keras 3 a clone of a compiled model is compiled too.
        warnings.warn(
            "keras_model is compiled. The optimizer, loss and metrics of compile() are ignored.",
            stacklevel=2,
        )
    pitfalls.warn_of_dropped_masks(keras_model)
    overrides.refuse_uncalled_methods(keras_model)
    losses = Losses(keras_model, loss, loss_weights, "loss")
    weighted = keras_metrics.listed(weighted_metrics, "weighted_metrics")
    return KerasModel(
        network, losses, keras_metrics.by_name(metrics, "metrics", weighted), weighted
    )


class KerasModel(VariableModel):
    """The algorithms use its `network` as a pure function if they can."""

    def __init__(
        self,
        network: Network,
        losses: Losses,
        metrics: Mapping[str, Metric],
        weighted: Sequence[Metric] = (),
    ) -> None:
        self.network = network
        self.losses = losses
        self.own_metrics = metrics
        self._weighted = set(map(id, weighted))
        self._loss_metric = versions.chosen().metrics.Mean("loss", "float32")
        counters = (keras_metrics.NumExamplesCounter(), keras_metrics.NumBatchesCounter())
        self._metrics = {**metrics, "loss": self._loss_metric}
        for counter in counters:
            self._metrics.setdefault(counter.name, counter)
        graph = network.trace_trial_batch(self._check, self.own_loss_of)
        self.has_linear_gradients = graphs.has_linear_gradients(graph)
        self._warn_of_unreported_metrics()

    def own_loss_of(self, batch: Batch, training: Training) -> OwnLoss:
        return objectives.own_loss_of(self.network.model, self.losses, batch, training)

    def weight_for(self, metric: Metric, batch: Batch) -> Nest:
        return batch.sample_weight if id(metric) in self._weighted else None

    def _check(self, output: Output, batch: Batch) -> None:
        _, labels, sample_weight = batch
        both = (
            f"the labels {batches.describe(labels)} with the model's output "
            f"{batches.describe(output.predictions)}"
        )
        if sample_weight is not None:
            both += f", weighted by {batches.describe(sample_weight)}"
        if output.own_loss is None:
            if self.losses.is_empty and not output.penalties:
                raise ValueError("loss: found None, and the model has no loss of its own.")
            self.losses.pair(labels, output.predictions, sample_weight)
            with batches.explained(f"The loss cannot compare {both}"):
                self.losses(labels, output.predictions, sample_weight)
        # The others are the model's own, which it feeds when it is called.
        self._fed = {n: m for n, m in self.own_metrics.items() if not self.network.updates(m)}
        for name, metric in self._fed.items():
            keras_metrics.check_compares(metric, Where("metrics", (name,)))
            with batches.explained(f"The metric {name} cannot compare {both}"):
                weight = self.weight_for(metric, batch)
                if not keras_metrics.try_update(metric, labels, output.predictions, weight):
                    self.network.impurity = f"has a metric, {name}, that {keras_metrics.IMPURITY}"

    def _warn_of_unreported_metrics(self) -> None:
        reported = {id(v) for metric in self.own_metrics.values() for v in metric.variables}
        names = [
            metric.name
            for metric in self.network.model.metrics
            if self.network.updates(metric)
            and metric.name != "loss"
            and not reported.issuperset(map(id, metric.variables))
        ]
        if names:
            warnings.warn(
                f"The model's own metrics {names} are reported only if you list them in metrics=.",
                stacklevel=4,
            )

    @property
    def trainable_variables(self) -> list[PlainVariable]:
        return list(map(versions.value_of, self.network.trainable))

    @property
    def non_trainable_variables(self) -> list[PlainVariable]:
        return list(map(versions.value_of, self.network.non_trainable))

    @property
    def local_variables(self) -> list[PlainVariable]:
        return keras_metrics.variables_of(self._metrics)

    @property
    def input_spec(self) -> Specs:
        return self.network.input_spec

    @inlined_method
    @unconverted
    def predict_on_batch(self, x: Nest, training: bool = True) -> Nest:
        return self.network.on_variables(
            structure.map_structure(as_tensor, x), training
        ).predictions

    @inlined_method
    @unconverted
    def forward_pass(self, batch_input: Nest, training: bool = True) -> BatchOutput:
        batch = inputs, labels, weight = structure.map_structure(
            as_tensor, split_batch(batch_input)
        )
        own_loss = self.own_loss_of(batch, training)
        predictions, _, penalties, loss = self.network.on_variables(inputs, training, own_loss)
        rows = tf.cast(rows_of(inputs), tf.int32)
        if labels is None:
            return BatchOutput(None, predictions, rows)
        if loss is None:
            loss = self.losses(labels, predictions, weight)
        for name, metric in self._metrics.items():
            if metric is self._loss_metric:
                metric.update_state(objectives.reported(loss), rows)
            elif name in self._fed or name not in self.own_metrics:
                keras_metrics.feed(metric, labels, predictions, self.weight_for(metric, batch))
        return BatchOutput(objectives.minimised(loss, penalties), predictions, rows)

    @inlined_method
    def report_local_unfinalized_metrics(self) -> Mapping[str, list[Tensor]]:
        return keras_metrics.values_of(self._metrics)

    def metric_finalizers(self) -> Mapping[str, Finalizer]:
        return keras_metrics.finalizers_of(self._metrics)

    @inlined_method
    def reset_metrics(self) -> None:
        for metric in self._metrics.values():
            metric.reset_state()
