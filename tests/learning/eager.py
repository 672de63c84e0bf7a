"""Least squares in NumPy behind the seam, and every algorithm on it. It loads no framework."""

import numpy as np

import fedcore as tff
from fedcore.arrays import namespace_of, using, xp
from fedcore.arrays.namespace import NUMPY
from fedcore.arrays.stacked import Stacked
from fedcore.learning import algorithms, optimizers
from fedcore.learning.metrics import usual
from fedcore.learning.model import Model, Tally, on_arrays
from fedcore.runtime import eager, formulas
from fedcore.runtime.sequences.reading import ClientBatches

ModelWeights = tff.learning.models.ModelWeights
SGD, MOMENTUM = optimizers.build_sgdm(0.05), optimizers.build_sgdm(0.05, 0.9)


def each_client(function, data, *values):
    space, flat = namespace_of(), tff.structure.flatten(values)
    columns = [xp.asarray(leaf).for_all() for leaf in flat]
    with using(NUMPY):
        rows = [
            function(
                list(batches), *tff.structure.pack_sequence_as(values, [x[i] for x in columns])
            )
            for i, batches in enumerate(ClientBatches(data).each())
        ]
    return tff.structure.map_structure(lambda *each: Stacked(space, np.stack(each)), *rows)


class Linear(Model):
    """Its one statistic counts the batches."""

    data_type = tff.SequenceType(tuple(tff.TensorType(np.float32, [None, n]) for n in (3, 1)))
    finalizers = usual.finalizers({"rmse": on_arrays(lambda x: float(x[0] / (x[1] or 1)) ** 0.5)})
    statistics = (0,)

    def __init__(self):
        kernel = tff.TensorType(np.float32, [3, 1])
        self.weights_type = tff.to_type(ModelWeights([kernel], [tff.TensorType(np.int64)]))

    def first_weights(self):
        return ModelWeights([np.zeros((3, 1), np.float32)], [np.int64(0)])

    def computation(self, client_fn, *types):
        return formulas.in_language(eager.NUMPY, client_fn, *types)

    def train(self, weights, data, optimizer, hparams, proximal_strength=0.0, correction=None):
        def client(batches, weights, hparams, correction):
            (start,), losses = weights.trainable, []
            (rule, state), now = optimizer.start(hparams, (start,)), start
            for x, y in batches:
                losses.append(np.sum((x @ now - y) ** 2))
                slope = 2 * x.T @ (x @ now - y) / len(x) + proximal_strength * (now - start)
                state, (now,) = rule.next(state, (now,), (slope + sum(correction),))
            return [start - now], tally(weights, batches, losses)

        return each_client(client, data, weights, hparams, correction or [])

    def gradient(self, weights, data, optimizer):
        def client(batches, weights):
            (now,) = weights.trainable
            total = sum((2 * x.T @ (x @ now - y) for x, y in batches), np.zeros_like(now))
            found = tally(weights, batches, [np.sum((x @ now - y) ** 2) for x, y in batches])
            return [total / np.float32(max(found.examples, 1))], found

        return each_client(client, data, weights)

    def evaluate(self, weights, data):
        return self.gradient(weights, data, None)[1]


def tally(weights, batches, losses):
    examples, count = np.int64(sum(len(x) for x, _ in batches)), np.int64(len(batches))
    loss = [np.float32(sum(losses)), np.float32(examples)]
    metrics = usual.unfinalized({"rmse": loss}, loss, examples, count)
    return Tally(examples, count, metrics, {0: weights.non_trainable[0] + count})


class Signs(optimizers.Optimizer):
    """A user's, with Python's control flow on its state."""

    def initialize(self, specs):
        return {"step": 0}

    def next(self, state, weights, gradients):
        rate = 0.1 if state["step"] < 1 else 0.01
        stepped = [w - rate * xp.sign(g) for w, g in zip(weights, gradients, strict=True)]
        return {"step": state["step"] + 1}, type(weights)(stepped)


def schedule(number):
    return 0.05 if number < 1 else 0.02


BUILDERS = {
    "fed_avg": lambda m: algorithms.build_weighted_fed_avg(m, MOMENTUM, optimizers.build_adam(0.1)),
    "own_optimizers": lambda m: algorithms.build_unweighted_fed_avg(m, Signs(), Signs()),
    "fed_prox": lambda m: algorithms.build_weighted_fed_prox(
        m, 0.5, SGD, client_learning_rate_fn=schedule
    ),
    "fed_sgd": algorithms.build_fed_sgd,
    "scaffold": lambda m: algorithms.build_scaffold(m, schedule, 10),
    "mime_lite": lambda m: algorithms.build_weighted_mime_lite(m, MOMENTUM),
    "scheduled_mime_lite": lambda m: algorithms.build_mime_lite_with_optimizer_schedule(
        m, schedule, optimizers.build_adam(0.1)
    ),
    "scheduled": lambda m: algorithms.build_weighted_fed_avg_with_optimizer_schedule(
        m, schedule, lambda rate: optimizers.build_sgdm(rate, 0.5)
    ),
}


def batched(rows):
    return [[(x[i : i + 2], y[i : i + 2]) for i in range(0, len(x), 2)] for x, y in rows]


def run(process, data, rounds=2):
    """The last weights, and the last round's training metrics."""
    state = process.initialize()
    ids = [range(len(data))] if hasattr(state, "client_controls") else []
    for _ in range(rounds):
        state, metrics = process.next(state, data, *ids)
    return process.get_model_weights(state), metrics["client_work"]["train"]
