"""Clients one after another, each by a plain PyTorch loop."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcore.runtime import workers
from fedcore.runtime.sequences.reading import ClientBatches
from fedcore.torch import internals, jobs, randomness
from fedcore.torch.jobs import Job, Outcome
from fedcore.torch.replicas import Blueprint, Replica
from fedcore.types.arrays import Array


def blank(blueprint: Blueprint, job: Job) -> Outcome:
    """Room for the job's outcome."""
    count, device = len(job.data), blueprint.device
    trained = job.weights[: job.trainable_count] if job.training else ()
    make = torch.empty if job.stepper else torch.zeros
    return Outcome(
        [make((count, *x.shape[1:]), dtype=x.dtype, device=device) for x in trained],
        np.zeros(count, np.int64),
        np.zeros(count, np.int64),
        blueprint.metrics.zeros(count, device),
        {i: job.weights[i].new_empty((count, *job.weights[i].shape[1:])) for i in blueprint.moving},
    )


def run(blueprint: Blueprint, job: Job, has_global_generators: bool = False) -> Outcome:
    """With the global generators, which it then seeds for each step, no other thread may draw."""
    outcome = blank(blueprint, job)
    are_shared = all(len(tensor) == 1 for tensor in job.weights)
    start: Sequence[Tensor] = ()
    for client, elements in enumerate(ClientBatches(job.data).each()):
        if not (start and are_shared):
            start = [jobs.row(tensor, client) for tensor in job.weights]
        with blueprint.replica(job.training) as replica:
            _Client(blueprint, job, outcome, client, replica, start, has_global_generators).run(
                elements
            )
    return outcome


class _Client:
    """It writes its row of `outcome`."""

    def __init__(
        self,
        blueprint: Blueprint,
        job: Job,
        outcome: Outcome,
        client: int,
        replica: Replica,
        start: Sequence[Tensor],
        has_global_generators: bool,
    ) -> None:
        self._blueprint, self._job, self._outcome, self._client = blueprint, job, outcome, client
        self._replica, self._start = replica, start
        self._has_global_generators = has_global_generators
        self._totals = [total[client] for total in outcome.totals]
        self._steps = self._examples = self._tallied = 0

    def run(self, elements: Iterable[list[Array]]) -> None:
        job, replica, outcome, client = self._job, self._replica, self._outcome, self._client
        replica.load(self._start)
        changes = [change[client] for change in outcome.changes]
        step = job.stepper and job.stepper.alone(replica.trainable)
        for leaves in elements:
            workers.check_stopped()
            if not (rows := self._blueprint.form.rows([leaf.shape for leaf in leaves])):
                continue
            closure = functools.partial(self._evaluate, leaves, rows)
            with self._drawing(leaves):
                step(closure) if step else closure()
            if job.training and not step:
                for total, parameter in zip(changes, replica.trainable, strict=True):
                    if parameter.grad is not None:
                        total.add_(parameter.grad, alpha=rows)
            self._steps, self._examples = self._steps + 1, self._examples + rows

        outcome.examples[client], outcome.batches[client] = self._examples, self._steps
        now = replica.unload()
        with torch.no_grad():
            for place, rows_of_all in outcome.statistics.items():
                rows_of_all[client] = now[place]
            for change, start, end in zip(changes, self._start, replica.trainable, strict=False):
                torch.sub(start, end, out=change) if step else change.div_(max(self._examples, 1))
                end.grad = None

    def _drawing(self, leaves: Sequence[Array]) -> contextlib.AbstractContextManager[Any]:
        own = slice(self._client, self._client + 1)
        stream = randomness.Stream(
            lambda: self._job.step_keys(own, self._steps, [leaf[None] for leaf in leaves])
        )
        if not self._has_global_generators:
            return randomness.drawing(stream)
        randomness.seed_global_generators(int(stream.keys()[0]), self._blueprint.device)
        return contextlib.nullcontext()

    def _evaluate(self, leaves: Sequence[Array], rows: int) -> Tensor:
        job, replica = self._job, self._replica
        repeats = job.stepper is not None and job.stepper.repeats_steps
        batch = [self._blueprint.library.from_host(x.copy() if repeats else x) for x in leaves]
        with torch.set_grad_enabled(job.training):
            loss, outputs, labels = replica.forward(batch)
        if job.training:
            for parameter in replica.trainable:
                parameter.grad = None
            loss.backward()
            if job.proximal_strength or job.correction:
                self._adjust_gradients()
        if self._tallied == self._steps:
            self._tallied += 1
            with torch.no_grad():
                parts = replica.metrics.of_functions(loss, outputs, labels, rows)
                parts += replica.metrics.of_stateful(outputs, labels)
                internals.add_all(self._totals, parts)
        return loss + self._terms() if repeats else loss

    def _adjust_gradients(self) -> None:
        job = self._job
        for place, weight in enumerate(self._replica.trainable):
            correction = jobs.row(job.correction[place], self._client) if job.correction else None
            start, strength = self._start[place], job.proximal_strength
            weight.grad = jobs.adjusted(weight.grad, weight, start, strength, correction)

    def _terms(self) -> Tensor:
        """What a line search must see in the loss, for the gradients to be its own."""
        job, total = self._job, 0.0
        for place, weight in enumerate(self._replica.trainable):
            moved = weight.detach() - self._start[place]
            slope = jobs.row(job.correction[place], self._client) if job.correction else 0.0
            total += ((job.proximal_strength / 2 * moved + slope) * moved).sum()
        return total
