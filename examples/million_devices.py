"""Accuracy against simulated time and traffic, for synchronous rounds and FedBuff.

    python examples/million_devices.py [--devices 1000000] [--minutes 60] [--out out]

The data is made up: ten overlapping clouds of points, of which each device sees two.
The model is PyTorch's.
"""

import argparse
import pathlib

import matplotlib.pyplot as plt
import numpy as np
import torch

import fedcore as tff

CLASSES, FEATURES, ROWS = 10, 16, 6
AT_ONCE, AVAILABILITY = 1000, 0.4
rng = np.random.default_rng(0)
CENTRES = rng.standard_normal((CLASSES, FEATURES), np.float32)
# Features of very different scales make the problem take many steps.
SCALES = np.geomspace(1, 0.1, FEATURES, dtype=np.float32)


def points_of(labels):
    return (CENTRES[labels] + rng.standard_normal((len(labels), FEATURES), np.float32)) * SCALES


def make_source(count):
    labels = rng.integers(CLASSES, size=(count, 2)).repeat(ROWS // 2)
    owners = np.arange(count).repeat(ROWS)
    data = tff.simulation.datasets.ClientData.from_arrays((points_of(labels), labels), owners)
    return data.as_data_source(batch_size=ROWS, replace=False, seed=0)


def make_runs(source, count):
    """By name, a process and its selection function. About as many devices start in each."""
    devices = tff.simulation.Devices(
        seconds=lambda rng, n: rng.lognormal(np.log(30), 0.8, n),
        availability=lambda rng, n: rng.uniform(0, 2 * AVAILABILITY, n),
        dropout=0.05,
        population=count,
    )
    torch.manual_seed(0)
    model = tff.learning.models.from_torch(
        torch.nn.Linear(FEATURES, CLASSES),
        torch.nn.CrossEntropyLoss(),
        source.federated_type.member,
    )
    sgd = tff.learning.optimizers.build_sgdm(1.0)
    fed_avg = tff.learning.algorithms.build_unweighted_fed_avg(model, sgd)
    asked = source.selection_fn(round(AT_ONCE / AVAILABILITY))
    fed_buff = tff.learning.algorithms.build_fed_buff(
        model, sgd, buffer_size=200, concurrency=AT_ONCE, devices=devices, data_source=source
    )
    rounds = tff.simulation.SynchronousRounds
    return {
        "wait for all": (rounds(fed_avg, devices), asked),
        "deadline of 2 minutes": (rounds(fed_avg, devices, deadline=120), asked),
        "wait for the first 700": (rounds(fed_avg, devices, wait_for=700), asked),
        "FedBuff, buffer of 200": (fed_buff, None),
    }


def train(process, select, held_out, minutes):
    """A row for each round: the minutes, the megabytes and the accuracy."""
    curve = []

    def evaluate(state, data):
        weights = process.get_model_weights(state).trainable
        guesses = np.argmax(data[0] @ weights["weight"].T + weights["bias"], 1)
        return {"accuracy": np.mean(guesses == data[1])}

    def note(metrics, round_number):
        seconds, sent = metrics.get("simulated_seconds", 0), metrics.get("simulated_bytes", 0)
        curve.append((seconds / 60, sent / 1e6, metrics["evaluation/accuracy"]))

    tff.simulation.run_training_process(
        process,
        select,
        total_rounds=100_000,
        evaluation_fn=evaluate,
        evaluation_selection_fn=lambda round_number: held_out,
        metrics_managers=[note],
        stop_when=lambda metrics: metrics["simulated_seconds"] >= 60 * minutes,
    )
    return np.array(curve)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=1_000_000)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--out", type=pathlib.Path, default="out", help="folder for the plot")
    options = parser.parse_args(arguments)
    labels = rng.integers(CLASSES, size=10_000)
    held_out = points_of(labels), labels

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for name, run in make_runs(make_source(options.devices), options.devices).items():
        minutes, megabytes, accuracy = train(*run, held_out, options.minutes).T
        last = np.flatnonzero(minutes <= options.minutes)[-1]
        print(f"{name}: {accuracy[last]:.1%} after {last} rounds and {megabytes[last]:.0f} MB")
        for axis, spent in zip(axes, (minutes, megabytes), strict=True):
            axis.step(spent, accuracy, where="post", label=name)
            axis.grid(True, alpha=0.3)
    axes[0].set(xlabel="simulated minutes", ylabel="held-out accuracy")
    axes[0].set(xlim=(0, options.minutes), ylim=(0.5, 1))
    axes[1].set(xlabel="megabytes sent, both ways")
    axes[1].legend(loc="lower right")
    figure.suptitle(f"{options.devices:,} devices, about {AT_ONCE:,} at a time")
    options.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out / "fleets.png", dpi=110)


if __name__ == "__main__":
    main()
