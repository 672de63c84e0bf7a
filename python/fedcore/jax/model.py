"""`from_jax`: a model in JAX or Flax, for the algorithms of `learning`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedcore import checks, structure
from fedcore.arrays import namespace_of
from fedcore.arrays.namespace import NUMPY
from fedcore.arrays.stacked import Stacked, StackedNamespace
from fedcore.jax import windows
from fedcore.jax.local import check_version
from fedcore.jax.training import networks
from fedcore.jax.training.objective import Forward, Objective
from fedcore.jax.training.optimizers import Optax, is_optax
from fedcore.jax.training.running import Outcome, Programs, Run
from fedcore.jax.training.tasks import Descent, Given, Gradient, Task
from fedcore.jax.training.trees import Tree, is_instance
from fedcore.learning.metrics import usual
from fedcore.learning.model import (
    AnyOptimizer,
    Batches,
    ClientOptimizer,
    Hparams,
    Model,
    PureOptimizer,
    Tally,
    Tensor,
    pure,
)
from fedcore.learning.models.weights import ModelWeights
from fedcore.runtime import formulas, twins
from fedcore.runtime.eager import EagerLanguage, Pace
from fedcore.runtime.language import CompiledPass
from fedcore.runtime.plan.scheduling import Pass
from fedcore.runtime.values import frozen
from fedcore.tracing.computation import Computation
from fedcore.types import SequenceType, TensorType, nests, tensors, to_type
from fedcore.types.nests import Where

_Measure = Callable[[Any, Any], Any]

_HOST_CHUNK_BYTES = 32 << 20
_DEVICE_CHUNK_BYTES = 512 << 20
# Before there is any data: a batch's rows, and what is tried for its other unknown sizes.
_MADE_UP_ROWS = 16
_MADE_UP_SIZES = (32, 224, 8, 1)


def from_jax(
    params: Any,
    apply_fn: Callable[..., Any] | None,
    loss: _Measure,
    input_spec: Any,
    metrics: Mapping[str, _Measure] | Sequence[_Measure] | None = None,
) -> "JaxModel":
    """A model in JAX or Flax, which goes wherever a `model_fn` goes. It needs the extra `jax`.

    For each batch, a client takes a step along the gradient of
    `loss(apply_fn(params, inputs), labels).mean()`.

    The floating-point arrays of `params` are trained, in the dtypes that JAX would give them. As
    under `jit`, `apply_fn` must be pure. A loss or metric with more axes is averaged over them.
    `apply_fn`, or a linen module's `__call__`, gets any of these that it has a parameter for:

    - `train`, `training`, `is_training`: true, except in evaluation.
    - `deterministic`, `use_running_average`, `inference`: the opposite.
    - `key`, `rng`, `rng_key`, `dropout_key`, `dropout_rng`: a random key.
    - `rngs`: the same as linen's streams, or as `nnx.Rngs` for an NNX module.
    - `mutable`: the linen collections that may change.

    A key comes from a fingerprint of the round's weights and the client's batches so far. It
    differs for each client, step and round, and is the same in a resumed run. It does not depend on
    the other clients, except that those with the same first batch are told apart by their order.

    An NNX module is put in `train()` or `eval()` mode. A function of your own around linen's
    `apply` returns what that does: the outputs, or a pair of them and the changed collections.
    optax sees the parameters as a plain loop would show them, so masks and labels have the usual
    form. That is `variables["params"]` if linen's variables have other collections too, and
    `nnx.state(module, nnx.Param)` for NNX. At the server, an optax schedule counts rounds.

    A short batch runs in the full batch's program, if a comparison of the two traces shows that the
    result stays the same. That holds for ordinary layers and losses, and for sums and means over
    the batch such as BatchNorm's. A model that sorts its examples, pairs them up or calls back to
    Python is compiled for each size of batch, and `explain` says so. Updates are aggregated on the
    host.

    Args:
        params: The first weights, which are copied: any pytree of arrays, the variables of a Flax
            linen module, or a Flax NNX module.
        apply_fn: From those and a batch's inputs to the outputs. It may be a linen module's
            `apply`, or None to call an NNX module. If it has a parameter `train`, `key`, `rngs` or
            `mutable`, it is given that too.
        loss: From the outputs and the labels to each example's loss.
        input_spec: The type of a batch: `(inputs, labels)`, or a mapping with its labels under
            `y`, `labels`, `label` or `target`. Any other is both the inputs and the labels.
        metrics: Functions like `loss`, by name or in a list. Each is averaged over the examples.

    Returns:
        The model. Its `params_from(weights)` gives a process's weights in the form of `params`.
    """
    check_version()
    checks.function(loss, "loss")
    named = _named(metrics)
    measures = {"loss": loss} | {f"metrics[{name!r}]": metric for name, metric in named.items()}
    element = _element(input_spec)
    network = networks.network_of(params, apply_fn)
    if networks.may_hide_linen(network, params):
        with networks.watching_linen() as calls, contextlib.suppress(Exception):
            _made_up(Programs(Objective(network, measures, element)))
        network = networks.network_of(params, apply_fn, runs_linen=bool(calls))
    if not network.tree.trainable:
        raise checks.invalid("params", "at least one floating-point array", checks.brief(params))
    first = network.tree.weights_of(networks.arrays_of(params))
    return JaxModel(Objective(network, measures, element), first, list(named))


def _named(metrics: Any) -> dict[str, _Measure]:
    if not isinstance(metrics, Mapping | list | tuple | None):
        raise checks.mismatch("metrics", "functions in a mapping or a list", checks.brief(metrics))
    named: dict[str, _Measure] = {}
    for key, metric in (
        metrics.items() if isinstance(metrics, Mapping) else enumerate(metrics or ())
    ):
        checks.function(metric, f"metrics[{key!r}]")
        name = key if isinstance(metrics, Mapping) else getattr(metric, "__name__", "<lambda>")
        if not isinstance(name, str) or name == "<lambda>" or name in named:
            advice = "Give a mapping from names to functions."
            raise checks.invalid(f"metrics[{key!r}]", "a name of its own", repr(name), advice)
        named[name] = metric
    usual.check_names(named)
    return named


def _element(input_spec: Any) -> Any:
    if all(isinstance(x, jax.ShapeDtypeStruct) for x in structure.flatten(input_spec)):
        input_spec = structure.map_structure(
            lambda x: TensorType(x.dtype, [None, *x.shape[1:]]), input_spec
        )
    kind = to_type(input_spec)
    element = (kind if isinstance(kind, SequenceType) else SequenceType(kind)).element
    for path, leaf in nests.leaves(element):
        if leaf.dtype == tensors.STRING or leaf.shape is None:
            expected = "numeric or boolean arrays with a known number of axes"
            raise Where("input_spec", path).mismatch(expected, leaf)
    return element


def _made_up(programs: Programs) -> Forward:
    """The forward pass of training, on a batch of some shape that the model takes."""
    kinds, errors = nests.leaf_types(programs.objective.element), []
    has_unknown = any(None in kind.shape[1:] for kind in kinds)
    for size in _MADE_UP_SIZES if has_unknown else _MADE_UP_SIZES[:1]:
        shapes = tuple(
            tuple(
                x if x is not None else size if axis else _MADE_UP_ROWS
                for axis, x in enumerate(kind.shape)
            )
            for kind in kinds
        )
        try:
            return programs.forward(shapes, training=True, pads=programs.objective.is_batched)
        except Exception as error:
            errors.append(error)
    if is_instance(errors[0], "flax.errors", "InvalidRngError"):
        advice = "Give it a parameter `rngs` to pass on, or give the module's `apply` itself."
        raise checks.invalid("apply_fn", "one with random keys", "none", advice) from errors[0]
    raise errors[0]


class _AroundJax(EagerLanguage):
    """An algorithm's own arithmetic at the clients is NumPy's."""

    def __reduce__(self) -> str:
        return "_LANGUAGE"

    def compile_pass(self, step: Pass) -> CompiledPass:
        return twins.PassWithTwins(step, self.library)


_LANGUAGE = _AroundJax("NumPy", NUMPY)


class JaxModel(Model):
    """What `from_jax` gives."""

    def __init__(self, objective: Objective, first: ModelWeights, metrics: Sequence[str]) -> None:
        self._network, self._metrics = objective.network, metrics
        self._programs, self._is_wide = Programs(objective), jax.config.jax_enable_x64
        self.weights_type = self._network.tree.weights_type
        self.data_type = SequenceType(objective.element)
        self.finalizers = usual.finalizers(dict.fromkeys(metrics, usual.mean))
        forward = _made_up(self._programs)
        if not objective.reads_weights(forward.program):
            advice = "Does it use a model that it has closed over?"
            raise checks.invalid("apply_fn", "outputs that depend on `params`", "others", advice)
        self._moved, others = forward.moved, structure.flatten(first.non_trainable)
        self.statistics = [x for x in self._moved if jnp.issubdtype(others[x].dtype, jnp.number)]
        others = [x if place in self._moved else frozen.freeze(x) for place, x in enumerate(others)]
        self._first = ModelWeights(
            first.trainable, structure.pack_sequence_as(first.non_trainable, others)
        )
        self._draws = forward.draws
        self._pace = self._pace_of(forward)

    def _pace_of(self, forward: Forward) -> Pace:
        trainable, others = map(structure.flatten, self._first)
        given = jax.tree.map(lambda x: x[None], Given(trainable, others, [], [], []))
        stepper = self._programs.stepper(Gradient(), forward, self._moved, given)
        path = f"{stepper.path}, in JAX on the {jax.default_backend()}"
        if forward.obstacle:
            path += (
                f"; compiled for each size of batch, since padding might change {forward.obstacle}"
            )
        budget = _HOST_CHUNK_BYTES if windows.is_on_host() else _DEVICE_CHUNK_BYTES
        return Pace(path, budget, is_looped=stepper.is_looped)

    def params_from(self, weights: ModelWeights) -> Any:
        """These weights in the form of the `params` that were given: a pytree or an NNX module."""
        with jax.enable_x64(self._is_wide):
            return self._network.filled(*_own_arrays(self._network.tree, weights, "params_from"))

    def first_weights(self) -> ModelWeights:
        return self._first

    def computation(self, client_fn: Callable[..., Any], *types: Any) -> Computation:
        return formulas.in_language(_LANGUAGE, client_fn, *types, pace=self._pace)

    def client_optimizer(self, given: object, argument: str) -> ClientOptimizer:
        return PureOptimizer.of(self.server_optimizer(given, argument), argument)

    def server_optimizer(self, given: object, argument: str) -> AnyOptimizer:
        made = given() if callable(given) and not is_optax(given) else given
        return pure(self.as_optimizer(made), argument)

    def as_optimizer(self, given: Any) -> Any:
        if not is_optax(given):
            return given
        first = structure.flatten(self._first.trainable)
        return Optax(given, self._network.as_optimized(), first, self._is_wide)

    def train(
        self,
        weights: ModelWeights,
        data: Batches,
        optimizer: ClientOptimizer,
        hparams: Hparams,
        proximal_strength: float = 0.0,
        correction: Sequence[Tensor] | None = None,
    ) -> tuple[list[Tensor], Tally]:
        assert isinstance(optimizer, PureOptimizer)
        given = _given(weights, hparams, correction or ())
        template = structure.map_structure(lambda x: 0, hparams)
        task = Descent(
            optimizer,
            proximal_strength,
            repr(template),
            functools.partial(structure.pack_sequence_as, template),
        )
        outcome = self._run(task, given, data, given.trainable)
        pairs = zip(given.trainable, outcome.result, strict=True)
        return [_stacked(np.subtract(x, y, out=y)) for x, y in pairs], self._tally(outcome)

    def gradient(
        self, weights: ModelWeights, data: Batches, optimizer: AnyOptimizer
    ) -> tuple[list[Tensor], Tally]:
        given = _given(weights)
        zeros = [
            np.zeros(x[:1].shape, jnp.promote_types(x.dtype, "float32")) for x in given.trainable
        ]
        outcome = self._run(Gradient(), given, data, zeros)
        counts = np.maximum(outcome.examples, 1)
        means = (np.divide(x.T, counts.astype(x.dtype), out=x.T).T for x in outcome.result)
        pairs = zip(means, given.trainable, strict=True)
        return [_stacked(x.astype(y.dtype, copy=False)) for x, y in pairs], self._tally(outcome)

    def evaluate(self, weights: ModelWeights, data: Batches) -> Tally:
        return self._tally(self._run(Task(), _given(weights), data, []))

    def _run(self, task: Task, given: Given, data: Batches, result: list[Any]) -> Outcome:
        moved = self._moved if task.is_training else []
        totals = np.zeros((1, 1 + len(self._metrics)), np.float64 if self._is_wide else np.float32)
        zeros = np.zeros(len(data), np.int64)
        first = Outcome(result, [given.others[place] for place in moved], totals, zeros, zeros)
        if self._draws:
            given = given._replace(rank=[twins.ranks_in_chunk().astype(np.uint32)])
        with jax.enable_x64(self._is_wide):
            return Run(self._programs, task, given, moved, first).over(data)

    def _tally(self, outcome: Outcome) -> Tally:
        count = _stacked(outcome.examples.astype(outcome.totals.dtype))
        loss, *others = ([_stacked(total), count] for total in outcome.totals.T)
        examples, batches = _stacked(outcome.examples), _stacked(outcome.batches)
        own = dict(zip(self._metrics, others, strict=True))
        moved = dict(zip(self._moved, map(_stacked, outcome.moved), strict=False))
        return Tally(examples, batches, usual.unfinalized(own, loss, examples, batches), moved)


def _given(
    weights: ModelWeights, hparams: Hparams = (), correction: Sequence[Tensor] = ()
) -> Given:
    space: Any
    space, nested = namespace_of(), (*weights, hparams, list(correction))
    return Given._make(
        [*([space.asarray(x).data for x in structure.flatten(nest)] for nest in nested), []]
    )


def _stacked(array: Any) -> Stacked:
    space = namespace_of()
    assert isinstance(space, StackedNamespace)
    return Stacked(space, array)


def _own_arrays(tree: Tree, weights: Any, caller: str) -> list[list[Any]]:
    return [list(map(jnp.array, flat)) for flat in tree.checked(weights, Where(caller))]


def weights_of(module: Any) -> ModelWeights:
    """Those of an NNX module."""
    state = _state_of(module)
    return Tree(state).weights_of(state)


def assign_weights(weights: ModelWeights, module: Any) -> None:
    tree = Tree(_state_of(module))
    state = tree.build(tree.leaves(*_own_arrays(tree, weights, "assign_weights_to")))
    sys.modules["flax.nnx"].update(module, state)


def _state_of(module: Any) -> Any:
    if not networks.is_module(module):
        advice = "For any other form, use `params_from` of the model that from_jax gave."
        raise checks.mismatch("model", "a flax.nnx.Module", checks.brief(module), advice)
    return networks.arrays_of(module)
