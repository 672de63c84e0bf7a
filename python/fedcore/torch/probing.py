"""Watches a module train on made-up batches, to learn what it moves and how it can be run.

The batches follow from the type alone, so a resumed run takes the same path.
"""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcore import checks, structure
from fedcore.runtime.values import layouts
from fedcore.runtime.values.columns import ListedSequences
from fedcore.torch import internals, lockstep, looping, made_up, randomness
from fedcore.torch.jobs import Job, Outcome
from fedcore.torch.replicas import Blueprint, Replica, are_equal
from fedcore.types import SequenceType, nests
from fedcore.types.arrays import Array

# Above this for one client's step, a CPU's kernels are busy without `vmap`, and its cache is full.
_SMALL_HOST_BYTES = 1 << 19
_SMALL_DEVICE_BYTES = 1 << 26
# What the tensors of one call under `vmap` may take.
_HOST_CALL_BYTES = 1 << 26
_DEVICE_CALL_BYTES = 1 << 31
# No model is likely to give a global generator this one.
_SEED = 0x5EED_0F_A_7E57


@dataclasses.dataclass(frozen=True)
class Findings:
    # Why clients must take turns at the global generators, if they must.
    needs_generators: str | None
    # Why they cannot go in lockstep, in training and in evaluation.
    obstacles: dict[bool, str | None]
    # How many numbers of data one call under `vmap` may take.
    most_numbers: int = 0


def probe(blueprint: Blueprint, originals: Sequence[Tensor]) -> Findings:
    """It also tells `blueprint` what moves. `originals` are the user's flat weights."""
    with (
        randomness.keeping_global_generators(blueprint.device),
        warnings.catch_warnings(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        warnings.simplefilter("ignore")
        makers = made_up.maker(8), made_up.maker(64, 1), made_up.maker(2, 0)
        try:
            trial = made_up.first_that_works(lambda x: _Trial(blueprint, originals, x), *makers)
        except Exception as error:
            places = range(blueprint.trainable_count, len(originals))
            blueprint.moving = [i for i in places if not _is_parameter(originals[i])]
            reason = f"a made-up batch raised {_brief(error)}"
            return Findings(reason, dict.fromkeys((True, False), reason))
        if trial.foreign is not None:
            raise checks.invalid(
                "loss and module",
                "ones that can be pointed at a copy of the module",
                f"a function they call that holds the original's {blueprint.names[trial.foreign]}",
                "Clients train copies of the module. Pass a method of it as the loss, or have "
                "`forward` return the term.",
            )
        for place in trial.moving:
            if not originals[place].isfinite().all():
                raise checks.invalid(
                    f"module, {blueprint.names[place]}",
                    "finite first values, since the server averages the changes to them",
                    "an infinity or NaN",
                    "Call the module on a batch first, or make the buffer with persistent=False.",
                )
        blueprint.moving, blueprint.writes_inputs = trial.moving, trial.writes_inputs
        blueprint.metrics.learn_shapes(trial.states)
        is_host = blueprint.device.type == "cpu"
        calls = (_HOST_CALL_BYTES if is_host else _DEVICE_CALL_BYTES) / max(trial.size, 1)
        most_numbers = int(calls * sum(leaf.size for leaf in trial.batches[0]))
        obstacle = trial.needs_generators
        if trial.size > (_SMALL_HOST_BYTES if is_host else _SMALL_DEVICE_BYTES):
            obstacle = obstacle or "the model is large"
        if any(blueprint.hooks):
            obstacle = obstacle or "a parameter has a hook"
        obstacles = {
            training: obstacle or _obstacle(blueprint, originals, trial.batches, training)
            for training in (True, False)
        }
        return Findings(trial.needs_generators, obstacles, most_numbers)


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _brief(error: BaseException) -> str:
    text = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
    return f"{type(error).__name__} ({text[:160]})"


class _Measuring(torch.overrides.TorchFunctionMode):
    """Adds up the bytes of the tensors that functions make."""

    size = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for item in result if isinstance(result, tuple) else (result,):
            if isinstance(item, torch.Tensor) and not internals.is_view(item):
                self.size += item.numel() * item.element_size()
        return result


class _Trial:
    """Two steps of one client, on a copy of all the weights."""

    def __init__(self, blueprint: Blueprint, originals: Sequence[Tensor], make: made_up.Maker):
        self._blueprint, self._originals = blueprint, originals
        kinds = nests.leaf_types(blueprint.form.element)
        self.batches = [list(map(make, kinds)) for _ in range(4)]
        # The place of a weight of the user's own module that the loss depends on.
        self.foreign: int | None = None
        self.needs_generators: str | None = None
        self._replica = replica = Replica(blueprint, True, range(len(originals)))
        replica.load(originals)
        writes = list(map(internals.writes_to, replica.weights))
        called: set[int] = set()
        for part in replica.module.modules():
            if not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_pre_hook(lambda part, _: called.add(id(part)))
        self._seed: int | None = None
        self._step(self.batches[0])
        # The first step may have imported modules, which may draw.
        randomness.seed_global_generators(_SEED, blueprint.device)
        self._seed, before = torch.initial_seed(), randomness.global_states()
        self._step(self.batches[1])
        if randomness.global_states() != before:
            self.needs_generators = self.needs_generators or "the model uses a global generator"

        now = replica.put_back()
        moved = {
            id(tensor)
            for place, tensor in enumerate(replica.weights)
            if place in now
            and (
                now[place] is not tensor
                or internals.writes_to(tensor) != writes[place]
                or not are_equal(tensor, originals[place])
            )
        }
        # Other data may reach a normalization that this did not, or move a module's other buffers.
        for part in replica.module.modules():
            own = set(map(id, part.buffers(recurse=False)))
            is_idle = part.training and id(part) not in called
            if own & moved or (is_idle and getattr(part, "track_running_stats", False)):
                moved |= own
        self.moving = [place for place in sorted(now) if id(replica.weights[place]) in moved]

    def _step(self, leaves: Sequence[Array]) -> None:
        replica, stream = self._replica, randomness.Stream(self._keys)
        batch = [self._blueprint.library.from_host(leaf.copy()) for leaf in leaves]
        with randomness.drawing(stream):
            with _Measuring() as measured:
                loss, outputs, labels = replica.forward(batch)
            self.writes_inputs = any(map(internals.writes_to, batch))
            self.size = measured.size + sum(tensor.nbytes for tensor in replica.trainable)
            with torch.no_grad():
                self.states = replica.metrics.of_stateful(outputs, labels)
            reached = set(map(id, _leaves_of(loss)))
            foreign = (i for i, tensor in enumerate(self._originals) if id(tensor) in reached)
            self.foreign = next(foreign, None)
            if self.foreign is not None or not loss.requires_grad:
                return
            draws = stream.draws
            loss.backward()
            # It may have rewound `torch.default_generator` itself, which a stream does not see.
            if stream.draws != draws and not stream.saved:
                self.needs_generators = "the backward pass draws random numbers"
        with torch.no_grad():
            for parameter in replica.trainable:
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad.to_dense().sign().nan_to_num(), alpha=1e-2)
                parameter.grad = None

    def _keys(self) -> Array:
        if self._seed not in (None, torch.default_generator.initial_seed()):
            self.needs_generators = "the model seeds PyTorch's generator"
        return np.zeros(1, np.uint64)


def _leaves_of(loss: Tensor) -> Iterator[Tensor]:
    """The tensors whose `grad` a backward pass would write."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (following for following, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable


def _obstacle(
    blueprint: Blueprint, originals: Sequence[Tensor], batches: list[list[Array]], training: bool
) -> str | None:
    """Why `vmap` does not give two clients what the loop does; None if it does."""
    kind = SequenceType(blueprint.form.element)
    elements = [[batch[place] for place in layouts.component_order(kind)] for batch in batches]
    data = ListedSequences(kind, [elements[:2], elements[2:]])
    weights = [tensor.detach().clone()[None] for tensor in originals]
    job = Job(weights, blueprint.trainable_count, data, training)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            together, alone = lockstep.run(blueprint, job, 1 << 62), looping.run(blueprint, job)
        except lockstep.RefusedError as error:
            return f"the model {error}"
        except Exception as error:
            return f"vmap raised {_brief(error)}"
    for text in (str(warning.message) for warning in caught):
        if "batching rule for " in text:
            return f"vmap has no rule for {text.partition('rule for ')[2].partition('. ')[0]}"
    return None if _agree(together, alone) else "vmap changes the model's results"


def _agree(first: Outcome, second: Outcome) -> bool:
    """Rounding is judged against the largest gradient, since some are nothing but rounding."""
    for field in ("changes", "totals", "statistics"):
        found, wanted = (structure.flatten(getattr(x, field)) for x in (first, second))
        if tensors := [x for x in wanted if x.numel() and not x.is_meta]:
            scale = max(float(x.float().abs().nan_to_num(0, 0, 0).max()) for x in tensors)
            is_short = any(x.element_size() < 4 for x in first.changes)
            tolerance = scale * (1e-1 if is_short else 1e-4)
            pairs = ((a.float(), b.float()) for a, b in zip(found, wanted, strict=True))
            if not all(torch.isclose(a, b, 0, tolerance, equal_nan=True).all() for a, b in pairs):
                return False
    return True
