"""A PyTorch module behind the seam."""

import collections
import concurrent.futures
import contextvars
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fedcore import checks, structure
from fedcore.arrays import namespace_of, using
from fedcore.arrays.stacked import Stacked, StackedNamespace
from fedcore.learning import model as seam
from fedcore.learning.metrics import usual
from fedcore.learning.models.weights import ModelWeights
from fedcore.learning.optimizers.base import LEARNING_RATE_KEY
from fedcore.learning.optimizers.rules import Rule
from fedcore.runtime import formulas
from fedcore.runtime.eager import Pace
from fedcore.torch import language, lockstep, looping, optimizers, probing, randomness, weights
from fedcore.torch.jobs import Job, Outcome
from fedcore.torch.metrics import Metrics
from fedcore.torch.replicas import Blueprint
from fedcore.torch.server import ServerOptimizer
from fedcore.torch.weights import assign_weights as assign_weights
from fedcore.torch.weights import weights_of as weights_of
from fedcore.tracing.computation import Computation, node_of
from fedcore.types import SequenceType, to_type

# A chunk's calls cost about as much as a pass over 10 MiB.
_HOST_CHUNK_BYTES = 32 << 20
_DEVICE_CHUNK_BYTES = 1 << 30

# While a client's function is tried out: why each of its passes must be looped, or None.
_obstacles: contextvars.ContextVar[list[str | None]] = contextvars.ContextVar("fedcore_obstacles")


def from_torch(
    module: Any,
    loss: Callable[[Any, Any], Any],
    input_spec: Any,
    metrics: Mapping[str, Any] | None = None,
) -> seam.Model:
    """A model for `learning.algorithms`, where it goes in place of a `model_fn`.

    The module is copied, and never changed. Its parameters that require a gradient are the
    trainable weights. The frozen ones and the buffers are the others. All are keyed by name.

    A batch gives this call, and these labels:

    - `(x, y)` or `{"x": x, "y": y}`: `module(x)`. A mapping or tuple `x` is spread over the
      parameters of `forward`, if it suits them. The labels are `y`.
    - `(a, b, y)`: `module(a, b)`. The labels are `y`.
    - A mapping with the key `y`, `labels`, `label` or `target`: The other items by name, or a lone
      one by position. A `forward` with the parameter `labels` gets those too, so the loss can be
      `outputs.loss`. The labels are that item.
    - A tensor, or any other mapping: As for `x`. The labels are the batch.

    A tied weight has its first name. The server averages the buffers that training moves, and
    rounds those of integers. Python attributes and buffers with `persistent=False` start afresh at
    each client.

    Parameter groups may name your module's own parameters, and `client_learning_rate_fn` keeps
    their rates in proportion. Mime Lite takes only `learning.optimizers`. A metric of torchmetrics
    gets an output's `logits` if it has them.

    Random numbers follow from the round's weights and the client's batches, so each step has its
    own. Other clients matter only if they begin with the very same batch: those are told apart by
    their order, on Ray within each worker's part.

    `from_torch` runs copies of the module on a few made-up batches, and chooses a path by what it
    sees. A saved buffer that moves only on some data, and did not on those batches, raises an error
    that names it.

    - Clients take each step together, under `vmap`, if the trainable weights and a batch's
      activations take under 512 KiB, `vmap` gave the loop's results, and the optimizer is fedcore's
      or an elementwise one of `torch.optim`, such as SGD or AdamW. A chunk that `vmap` then refuses
      is looped.
    - A plain loop, on a thread for each core, runs otherwise, as with `.item()`, a branch on the
      data, an LSTM or state in Python.
    - A plain loop on one thread, whose kernels use all cores, runs if the module needs a global
      generator: NumPy's, Python's, or `torch.default_generator` by that name. So it does if the
      module refused the made-up batches.

    Args:
        module: A `torch.nn.Module`. Clients run on the device of its weights.
        loss: From the module's outputs and the labels to a batch's mean loss.
        input_spec: The type of a batch: `(inputs, labels)`, or a mapping with its labels under
            `y`, `labels`, `label` or `target`. Inputs that are a mapping or a tuple are spread
            over the parameters of `forward`, if they suit those.
        metrics: By name, functions from outputs and labels to a value for each example, whose
            mean is reported, or metrics of torchmetrics.

    Returns:
        A model whose first weights are those that the module has now.
    """
    checks.instance(module, torch.nn.Module, "module")
    checks.function(loss, "loss")
    if isinstance(loss, type):
        raise checks.mismatch("loss", "a function", f"the class {loss.__name__}", "Call it first.")
    kind = to_type(input_spec)
    element = kind.element if isinstance(kind, SequenceType) else kind
    with torch.inference_mode(False):
        return TorchModel(module, loss, element, Metrics(metrics))


@dataclasses.dataclass(frozen=True, eq=False)
class _Native(seam.ClientOptimizer):
    factory: optimizers.Factory


class TorchModel(seam.Model):
    def __init__(self, module: Any, loss: Any, element: Any, metrics: Metrics) -> None:
        usual.check_names(metrics.names)
        self._blueprint = blueprint = Blueprint(module, loss, metrics, element)
        both = weights_of(module)
        self._originals = [tensor for part in both for _, tensor in sorted(part.items())]
        self._findings = probing.probe(blueprint, self._originals)
        self._first = ModelWeights(*(_mapped(weights.snapshot, part) for part in both))
        self.weights_type = to_type(ModelWeights(*(_mapped(weights.type_of, x) for x in both)))
        self._specs = tuple(map(weights.type_of, blueprint.trainable_layouts))
        self.data_type = SequenceType(element)
        self.statistics = [place - blueprint.trainable_count for place in blueprint.moving]
        own = dict.fromkeys(metrics.names, usual.mean)
        own.update((name, seam.on_arrays(metrics.finalizer(name))) for name in metrics.stateful)
        self.finalizers = usual.finalizers(own)

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the weights with each round."""
        return {k: v for k, v in vars(self).items() if k not in ("_originals", "_first")}

    def first_weights(self) -> ModelWeights:
        return self._first

    def client_optimizer(self, given: object, argument: str) -> seam.ClientOptimizer:
        if factory := self._factory(given, argument):
            return _Native(argument, factory.hparams, factory)
        return super().client_optimizer(given, argument)

    def server_optimizer(self, given: object, argument: str) -> seam.AnyOptimizer:
        if factory := self._factory(given, argument):
            names = self._blueprint.names[: self._blueprint.trainable_count]
            return ServerOptimizer(factory, argument, names, self._blueprint.stand_ins)
        return super().server_optimizer(given, argument)

    def _factory(self, given: Any, argument: str) -> optimizers.Factory | None:
        if isinstance(given, torch.optim.Optimizer):
            name = type(given).__name__
            advice = f"Write `lambda parameters: torch.optim.{name}(parameters, ...)`."
            raise checks.mismatch(argument, "a function that makes one", f"a {name}", advice)
        if not callable(given) or _takes_nothing(given):
            return None
        order, stand_ins = self._blueprint.parameter_order, self._blueprint.stand_ins()
        return optimizers.Factory(given, argument, order, self._originals, stand_ins)

    def computation(self, client_fn: Callable[..., Any], *types: Any) -> Computation:
        token = _obstacles.set(found := list[str | None]())
        try:
            made = formulas.in_language(
                language.on_device(self._blueprint.device), client_fn, *types
            )
        finally:
            _obstacles.reset(token)
        cast(Any, node_of(made)).traced().pace = self._pace(next(filter(None, found), None))
        return made

    def _pace(self, obstacle: str | None) -> Pace:
        device = self._blueprint.device
        takes_turns = device.type != "cpu" or self._findings.needs_generators
        threads = "one thread" if takes_turns else "a thread for each core"
        path = "vectorised, because the model is small"
        if obstacle:
            path = f"looped on {threads}, because {obstacle}"
        size = _HOST_CHUNK_BYTES if device.type == "cpu" else _DEVICE_CHUNK_BYTES
        kind = language.InTurn if takes_turns else Pace
        return kind(f"{path}; in PyTorch on {device}", size, is_looped=bool(obstacle))

    def train(
        self,
        weights: ModelWeights,
        data: seam.Batches,
        optimizer: seam.ClientOptimizer,
        hparams: seam.Hparams,
        proximal_strength: float = 0.0,
        correction: Sequence[Tensor] | None = None,
    ) -> tuple[list[Tensor], seam.Tally]:
        if not self._blueprint.trainable_count:
            raise checks.invalid("module", "a parameter that requires a gradient", "none")
        obstacle = None
        if isinstance(optimizer, _Native) and not optimizer.factory.is_elementwise:
            obstacle = f"the optimizer, {optimizer.factory.name}, may not treat all numbers alike"
        job = dataclasses.replace(
            self._job(weights, data, training=True),
            stepper=self._stepper(optimizer, hparams),
            proximal_strength=proximal_strength,
            correction=None if correction is None else _data_of(correction),
        )
        return self._run(job, obstacle)

    def gradient(
        self, weights: ModelWeights, data: seam.Batches, optimizer: seam.AnyOptimizer
    ) -> tuple[list[Tensor], seam.Tally]:
        return self._run(self._job(weights, data, training=True))

    def evaluate(self, weights: ModelWeights, data: seam.Batches) -> seam.Tally:
        return self._run(self._job(weights, data, training=False))[1]

    def _job(self, weights: ModelWeights, data: seam.Batches, training: bool) -> Job:
        flat = _data_of(structure.flatten((weights.trainable, weights.non_trainable)))
        return Job(flat, self._blueprint.trainable_count, data, training)

    def _stepper(self, optimizer: seam.ClientOptimizer, hparams: Any) -> optimizers.Stepper:
        space, library = _space(), self._blueprint.library
        own = structure.map_structure(lambda x: space.asarray(x).data[0].clone(), hparams)
        if isinstance(optimizer, _Native):
            rate = dict(own).get(LEARNING_RATE_KEY)
            return optimizers.Native(optimizer.factory, None if rate is None else float(rate))
        with using(library):
            pure, first = cast(seam.PureOptimizer, optimizer).start(own, self._specs)
        if isinstance(pure, Rule) and pure.is_plain_sgd:
            return optimizers.Descent(float(first[LEARNING_RATE_KEY]))

        def on_device(leaf: Any) -> Any:
            return library.from_host(leaf) if isinstance(leaf, np.ndarray) else leaf

        return optimizers.Pure(pure, structure.map_structure(on_device, first))

    def _run(self, job: Job, obstacle: str | None = None) -> tuple[list[Tensor], seam.Tally]:
        space, blueprint = _space(), self._blueprint
        obstacle = self._findings.obstacles[job.training] or obstacle
        if space.is_trial:
            _obstacles.get([]).append(obstacle)
            space.has_drawn = True
            outcome = looping.blank(blueprint, job)
        else:
            with using(blueprint.library), torch.inference_mode(False), torch.enable_grad():
                outcome = self._outcome(job, obstacle)

        def stacked(tensors: Sequence[Tensor]) -> list[Stacked]:
            return [Stacked(space, tensor) for tensor in tensors]

        totals = stacked(outcome.totals)
        examples, batches = stacked([space.library.from_host(x) for x in outcome[1:3]])
        loss = totals[0], space.astype(examples, np.float32)
        metrics = usual.unfinalized(blueprint.metrics.by_name(totals), loss, examples, batches)
        moved = stacked([outcome.statistics[place] for place in blueprint.moving])
        statistics = dict(zip(self.statistics, moved, strict=True))
        return stacked(outcome.changes), seam.Tally(examples, batches, metrics, statistics)

    def _outcome(self, job: Job, obstacle: str | None) -> Outcome:
        """Each path is tried afresh, so no result depends on what ran before."""
        blueprint = self._blueprint
        if not obstacle:
            try:
                return lockstep.run(blueprint, job, self._findings.most_numbers)
            except concurrent.futures.CancelledError:
                raise
            except Exception:  # If the fault is the user's, the loop raises it in plain words.
                pass
        if blueprint.device.type == "cpu" and not self._findings.needs_generators:
            return looping.run(blueprint, job)
        with randomness.keeping_global_generators(blueprint.device):
            return looping.run(blueprint, job, has_global_generators=True)


def _space() -> StackedNamespace:
    return cast(StackedNamespace, namespace_of())


def _data_of(flat: Sequence[Tensor]) -> list[Tensor]:
    return [_space().asarray(leaf).data for leaf in flat]


def _mapped(function: Callable[[Tensor], Any], named: Mapping[str, Tensor]) -> dict[str, Any]:
    return collections.OrderedDict((name, function(tensor)) for name, tensor in named.items())


def _takes_nothing(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True
