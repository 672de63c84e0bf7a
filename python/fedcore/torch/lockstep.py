"""A chunk's clients take each step together, under `vmap`.

Whatever it cannot do as a plain loop would, it raises an error for, and the caller then loops.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcore import structure
from fedcore.runtime import workers
from fedcore.runtime.sequences.reading import ClientBatches, Turn
from fedcore.torch import internals, jobs, randomness, vectorising
from fedcore.torch.jobs import Job, Outcome
from fedcore.torch.replicas import Blueprint, Replica, are_equal
from fedcore.torch.rows import Rows, taken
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
        self._trainable, self._states = Rows(trainable, count), Rows(state, count)
        self._statistics = Rows([self._weights[place] for place in self._moving], count)
        self._has_state = bool(state)
        summed = trainable if job.training and not job.stepper else ()
        self._sums = [x.new_zeros(count, *x.shape[1:]) for x in summed]
        self._examples, self._batches = np.zeros((2, count), np.int64)
        self._totals = blueprint.metrics.zeros(count, blueprint.device)
        self._reached: list[bool] | None = None

    def take(self, clients: Array, leaves: Sequence[Array]) -> None:
        """One step of these clients."""
        job = self._job
        if not (rows := self._blueprint.form.rows([leaf.shape[1:] for leaf in leaves])):
            return
        members = self._members(clients)
        trainable = self._trainable.get(members)
        flat = [*trainable, *(taken(x, members) for x in self._weights[job.trainable_count :])]
        for place, tensor in zip(self._moving, self._statistics.get(members), strict=True):
            flat[place] = tensor.expand(len(clients), *tensor.shape[1:])

        gradients, statistics, parts = self._evaluate(flat, leaves, rows, clients)
        self._statistics.put(members, statistics)
        for total, part in zip(self._totals, parts, strict=True):
            _add(total, members, part.to(total.dtype))
        for total, gradient in zip(self._sums, gradients, strict=False):
            if gradient is not None:
                _add(total, members, gradient, rows)
        if job.stepper:
            self._descend(clients, trainable, self._adjusted(gradients, trainable, members))
        self._examples[clients] += rows
        self._batches[clients] += 1

    def _members(self, clients: Array) -> Tensor | None:
        is_everyone = len(clients) == len(self._job.data)
        return None if is_everyone else self._blueprint.library.from_host(clients)

    def _descend(self, clients: Array, trainable: list[Tensor], gradients: list[Any]) -> None:
        """Clients share an optimizer's call if they have taken as many steps."""
        steps = self._batches[clients] * self._has_state
        if (steps != steps[0]).any():
            for number in np.unique(steps):
                rows = self._blueprint.library.from_host(own := np.flatnonzero(steps == number))
                both = ([taken(x, rows) for x in each] for each in (trainable, gradients))
                self._descend(clients[own], *both)
            return
        members, number = self._members(clients), int(steps[0])
        state = self._states.get(members, number)
        state, trainable = self._step(state, trainable, gradients, len(clients))
        self._states.put(members, state, number + self._has_state)
        self._trainable.put(members, list(trainable))

    def _evaluate(
        self, flat: list[Tensor], leaves: Sequence[Array], rows: int, clients: Array
    ) -> tuple[list[Tensor | None], list[Tensor], list[Tensor]]:
        """The gradients, the statistics, and the batches' parts of the totals."""
        job, replica = self._job, self._replica
        batch = [self._blueprint.library.from_host(leaf) for leaf in leaves]
        writes = list(map(internals.writes_to, flat))
        keys = functools.partial(job.step_keys, clients, self._batches[clients], leaves)
        of_one = functools.partial(_evaluate, self._blueprint, replica, job, rows, keys)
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
                taken(job.weights[place], members),
                job.proximal_strength,
                taken(job.correction[place], members) if job.correction else None,
            )
            for place, gradient in enumerate(gradients)
        ]

    def outcome(self) -> Outcome:
        job, changes = self._job, self._sums
        if not all(are_equal(self._weights[i], job.weights[i]) for i in self._constants):
            raise RefusedError("writes to its weights")
        if job.stepper:
            changes = list(map(torch.sub, job.weights, self._trainable.get(None)))
        elif job.training:
            divisors: Tensor = self._blueprint.library.from_host(np.maximum(self._examples, 1))
            for total in changes:
                total.div_(divisors.reshape(-1, *[1] * (total.ndim - 1)))
        statistics = dict(zip(self._moving, self._statistics.get(None), strict=True))
        return Outcome(changes, self._examples, self._batches, self._totals, statistics)


def _add(total: Tensor, members: Tensor | None, part: Tensor, factor: int = 1) -> None:
    if members is None:
        total.add_(part, alpha=factor)
    else:
        total.index_add_(0, members, part, alpha=factor)


def _evaluate(
    blueprint: Blueprint,
    replica: Replica,
    job: Job,
    rows: int,
    keys: randomness.Keys,
    weights: list[Tensor],
    batch: list[Tensor],
) -> Any:
    """Under `vmap`: gradients, statistics, totals, and what torchmetrics compares."""
    stream, moving = randomness.Stream(keys, under_vmap=True), blueprint.moving

    def evaluate(trainable: list[Tensor]) -> Any:
        given = [*trainable, *weights[len(trainable) :]]
        # A transform lets a function write only to the tensors that were made inside it.
        for place in moving:
            given[place] = given[place].clone()
        held, leaves = list(given), [x.clone() for x in batch] if blueprint.writes_inputs else batch
        with replica.holding(held), randomness.drawing(stream):
            loss, outputs, labels = replica.forward(leaves)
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
