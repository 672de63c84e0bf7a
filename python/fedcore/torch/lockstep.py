"""A chunk's clients take each step together, under `vmap`.

Whatever it cannot do as a plain loop would, it raises an error for, and the caller then loops.
"""

import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fedcore import structure
from fedcore.arrays import Tensor
from fedcore.runtime import workers
from fedcore.runtime.sequences.reading import ClientBatches, Turn
from fedcore.torch import internals, jobs, randomness, vectorising
from fedcore.torch.jobs import Job, Outcome
from fedcore.torch.replicas import Blueprint, Replica, are_equal
from fedcore.torch.vectorising import has_axis
from fedcore.types.arrays import Array


class RefusedError(Exception):
    """Its text says what the module does."""


def run(blueprint: Blueprint, job: Job, most_numbers: int) -> Outcome:
    """A call of the module takes batches of at most `most_numbers` in all, or one client's."""
    with blueprint.replica(job.training) as replica:
        chunk = _Chunk(blueprint, job, replica)
        for turn in ClientBatches(job.data).turns():
            for part in _parts(turn, most_numbers):
                workers.check_stopped()
                chunk.take(*part)
        return chunk.outcome()


def _parts(turn: Turn, most_numbers: int) -> Iterator[Turn]:
    size = max(most_numbers // max(sum(leaf[0].size for leaf in turn.leaves), 1), 1)
    for start in range(0, len(turn.members), size):
        part = slice(start, start + size)
        yield Turn(turn.members[part], [leaf[part] for leaf in turn.leaves])


class _Rows:
    """A nest for each client, whose tensors with an axis are rows of tensors for all the clients.

    Its other leaves, and its structure, are the same for all who have taken as many steps.
    """

    def __init__(self, first: Any, count: int) -> None:
        self._count = count
        self._tensors: dict[Any, Tensor] = {}
        self._forms: dict[int, Any] = {}
        # The paths of the tensors that have all rows, and share no memory.
        self._writable: set[Any] = set()
        self.put(0, None, first)

    def get(self, steps: int, members: Tensor | None) -> Any:
        """`members` is None for everyone. A tensor with a row for each may be written to."""

        def leaf(path: Any, noted: Any) -> Any:
            if noted is not ...:
                return noted.clone() if isinstance(noted, torch.Tensor) else copy.copy(noted)
            if members is None:
                return self._tensors[path]
            return _taken(self._tensors[path], members)

        form = self._forms[steps]
        flat = [leaf(*pair) for pair in structure.flatten_with_path(form)]
        return structure.pack_sequence_as(form, flat)

    def put(self, steps: int, members: Tensor | None, nest: Any) -> None:
        self._forms[steps] = structure.map_structure(lambda x: ... if has_axis(x) else x, nest)
        if members is None:
            self._forms = {steps: self._forms[steps]}
        for path, leaf in structure.flatten_with_path(nest):
            if has_axis(leaf) and members is None:
                self._tensors[path] = leaf
                self._writable.discard(path)
            elif has_axis(leaf):
                if path not in self._writable:
                    old = self._tensors.get(path, leaf[:1])
                    self._tensors[path] = old.expand(self._count, *old.shape[1:]).clone()
                    self._writable.add(path)
                rows = leaf.expand(len(members), *leaf.shape[1:])  # type: ignore[arg-type]
                self._tensors[path].index_copy_(0, members, rows)

    def last(self, field: int) -> list[Tensor]:
        """Everyone's tensors in a field that is always a list of them."""
        return [x for path, x in self._tensors.items() if path[0] == field]


def _taken(tensor: Tensor, members: Tensor | None) -> Tensor:
    if members is None or (len(tensor) == 1 and len(members) > 1):
        return tensor
    return tensor.clone() if len(tensor) == 1 else tensor.index_select(0, members)


class _Chunk:
    def __init__(self, blueprint: Blueprint, job: Job, replica: Replica) -> None:
        self._blueprint, self._job, self._replica = blueprint, job, replica
        count, self._moving = len(job.data), list(blueprint.moving)
        private = blueprint.private_places()
        self._constants = sorted(private.difference(range(job.trainable_count), self._moving))
        self._weights = [x.clone() if i in private else x for i, x in enumerate(job.weights)]
        trainable, state = self._weights[: job.trainable_count], ()
        if job.stepper:
            replica.load([tensor[0] for tensor in job.weights])
            state, self._step = job.stepper.together(replica.trainable)
        statistics = [self._weights[place] for place in self._moving]
        self._rows = _Rows((trainable, statistics, state), count)
        summed = trainable if job.training and not job.stepper else ()
        self._sums = [x.new_zeros(count, *x.shape[1:]) for x in summed]
        self._examples, self._batches = np.zeros((2, count), np.int64)
        self._totals = blueprint.metrics.zeros(count, blueprint.device)
        self._reached: list[bool] | None = None

    def take(self, clients: Array, leaves: Sequence[Array]) -> None:
        """One step of these clients."""
        job, library, count = self._job, self._blueprint.library, len(clients)
        if not (rows := self._blueprint.form.rows([leaf.shape[1:] for leaf in leaves])):
            return
        members = None if count == len(job.data) else library.from_host(clients)
        steps = int(self._batches[clients[0]])
        if (self._batches[clients] != steps).any():
            raise RefusedError("has clients that are out of step")
        trainable, statistics, state = self._rows.get(steps, members)
        flat = [*trainable, *(_taken(x, members) for x in self._weights[job.trainable_count :])]
        for place, tensor in zip(self._moving, statistics, strict=True):
            flat[place] = vectorising.for_each(tensor, count)

        gradients, statistics, parts = self._evaluate(flat, leaves, rows, clients, steps)
        for total, part in zip(self._totals, parts, strict=True):
            _add(total, members, part.to(total.dtype))
        for total, gradient in zip(self._sums, gradients, strict=False):
            if gradient is not None:
                _add(total, members, gradient, rows)
        if job.stepper:
            gradients = self._adjusted(gradients, trainable, members)
            state, trainable = self._step(state, trainable, gradients, count)
        self._rows.put(steps + 1, members, (list(trainable), statistics, state))
        self._examples[clients] += rows
        self._batches[clients] += 1

    def _evaluate(
        self, flat: list[Tensor], leaves: Sequence[Array], rows: int, clients: Array, steps: int
    ) -> tuple[list[Tensor | None], list[Tensor], list[Tensor]]:
        """The gradients, the statistics, and the batches' parts of the totals."""
        job, replica = self._job, self._replica
        batch = [self._blueprint.library.from_host(leaf) for leaf in leaves]
        writes = list(map(internals.writes_to, flat))
        keys = functools.partial(job.step_keys, clients, steps, leaves)
        of_one = functools.partial(_evaluate, replica, job, self._moving, rows, keys)
        gradients, statistics, parts, compared = vectorising.over_clients(
            of_one, (flat, batch), len(clients)
        )
        if replica.watch.has_changed():
            raise RefusedError("keeps state in Python")
        if writes != list(map(internals.writes_to, flat)):
            raise RefusedError("writes to its weights")
        if replica.metrics.stateful:
            rows_of = zip(*structure.flatten(compared), strict=True)
            pairs = (structure.pack_sequence_as(compared, own) for own in rows_of)
            each = itertools.starmap(replica.metrics.of_stateful, pairs)
            parts += map(torch.stack, zip(*each, strict=True))
        return gradients, statistics, parts

    def _adjusted(
        self, gradients: list[Tensor | None], trainable: Sequence[Tensor], members: Tensor | None
    ) -> list[Tensor | None]:
        job, reached = self._job, [gradient is not None for gradient in gradients]
        # An optimizer counts the steps of each weight.
        if self._reached not in (None, reached):
            raise RefusedError("uses other weights for some batches")
        self._reached = reached
        if not (job.proximal_strength or job.correction):
            return gradients
        return [
            jobs.adjusted(
                gradient,
                trainable[place],
                _taken(job.weights[place], members),
                job.proximal_strength,
                _taken(job.correction[place], members) if job.correction else None,
            )
            for place, gradient in enumerate(gradients)
        ]

    def outcome(self) -> Outcome:
        job, changes = self._job, self._sums
        if not all(are_equal(self._weights[i], job.weights[i]) for i in self._constants):
            raise RefusedError("writes to its weights")
        if job.stepper:
            changes = list(map(torch.sub, job.weights, self._rows.last(0)))
        elif job.training:
            divisors = self._blueprint.library.from_host(np.maximum(self._examples, 1))
            for total in changes:
                total.div_(divisors.reshape(-1, *[1] * (total.ndim - 1)))
        statistics = dict(zip(self._moving, self._rows.last(1), strict=True))
        return Outcome(changes, self._examples, self._batches, self._totals, statistics)


def _add(total: Tensor, members: Tensor | None, part: Tensor, factor: int = 1) -> None:
    if members is None:
        total.add_(part, alpha=factor)
    else:
        total.index_add_(0, members, part, alpha=factor)


def _evaluate(
    replica: Replica,
    job: Job,
    moving: Sequence[int],
    rows: int,
    keys: randomness.Keys,
    weights: list[Tensor],
    batch: list[Tensor],
) -> Any:
    """Under `vmap`: gradients, statistics, totals, and what torchmetrics compares."""
    stream = randomness.Stream(keys, under_vmap=True)

    def evaluate(trainable: list[Tensor]) -> Any:
        given = [*trainable, *weights[len(trainable) :]]
        # A transform lets a function write only to the tensors that were made inside it.
        for place in moving:
            given[place] = given[place].clone()
        held = list(given)
        with replica.holding(held), randomness.drawing(stream):
            loss, outputs, labels = replica.forward([leaf.clone() for leaf in batch])
            with stream.going_backward():
                # Unlike `torch.func.grad`, this tells of the weights that have no gradient.
                found = job.training and torch.autograd.grad(loss, trainable, allow_unused=True)
            with torch.no_grad():
                parts = replica.metrics.of_functions(loss, outputs, labels, rows)
        if any(x is not given[place] and place not in moving for place, x in enumerate(held)):
            raise RefusedError("writes to its weights")
        compared = (getattr(outputs, "logits", outputs), labels) if replica.metrics.stateful else ()
        return list(found or ()), [held[place] for place in moving], parts, compared

    if job.training:
        return vectorising.with_autograd(evaluate, weights[: job.trainable_count])
    with torch.no_grad():
        return evaluate(weights[: job.trainable_count])
