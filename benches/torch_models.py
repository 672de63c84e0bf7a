"""FedAvg on PyTorch models, beside the quickest hand-written form, pfl and Flower.

    torch_models.py [hand] [memory] [pfl] [flower] [--peers PYTHON]

fedcore's clock includes drawing the cohort. Each contender has a process of its own, since
PyTorch's thread settings are global. Flower's has a network namespace with loopback alone.
"""

import argparse
import functools
import json
import os
import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests/backends/ray_cluster"))

import loopback
import numpy as np
import torch

import fedcore as tff
from peers import torch_workloads as workloads
from processes import FEDCORE, HERE, PEERS, last_json
from timing import race, report

BARS = {"crowd": 0.5, "perceptron": 0.8, "resnet": 0.9, "transformer": 0.9}
SMALL = ("crowd", "perceptron")
PARTS = ["hand", "memory", "pfl", "flower"]
# Flower takes minutes for a round of the whole crowd, so its time is scaled up from a tenth.
FLOWER_CLIENTS = {
    "crowd": (500, 10),
    "perceptron": (100, 1),
    "resnet": (10, 1),
    "transformer": (10, 1),
}
MANY_CLIENTS, MOST_MIB = 100_000, 2048


def on_fedcore(net, x, y, optimizer=None):
    clients, steps, batch_size = x.shape[:3]
    owners = np.repeat(np.arange(clients), steps * batch_size)
    rows = x.flatten(0, 2), y.flatten(0, 2)
    data = tff.simulation.datasets.ClientData.from_arrays(rows, owners)
    source = data.as_data_source(batch_size, replace=False, seed=0)
    element = source.federated_type.member.element
    process = tff.learning.algorithms.build_weighted_fed_avg(
        tff.learning.models.from_torch(net, workloads.loss, element),
        optimizer or tff.learning.optimizers.build_sgdm(workloads.RATE),
    )
    state, cohorts = process.initialize(), source.iterator()

    def one_round():
        nonlocal state
        state, metrics = process.next(state, cohorts.select(clients))
        assert metrics["client_work"]["train"]["num_examples"] == len(owners)

    return one_round


FORMS = {
    "fedcore": on_fedcore,
    "torch.optim": functools.partial(on_fedcore, optimizer=workloads.sgd),
    "loop": workloads.looped,
    "threads": workloads.threaded,
    "vmap": workloads.vectorised,
}


def measure(form, name, dropout, clients):
    sizes = {"clients": int(clients)} if int(clients) else {}
    torch.set_num_threads(workloads.CORES)
    one_round = FORMS[form](*workloads.WORKLOADS[name](float(dropout), **sizes))
    one_round()
    is_slow = sizes or name not in SMALL or (name == "crowd" and form in ("loop", "threads"))
    print(json.dumps(race({"round_s": one_round}, repeats=3 if is_slow else 15)))


def in_new_process(form, name, dropout=0.0, clients=0):
    return last_json(FEDCORE, __file__, "--measure", form, name, dropout, clients)


@functools.cache
def seconds(*arguments):
    return in_new_process(*arguments)["round_s"]


def in_turns(forms, name):
    """The median of three processes for each form, since the machine drifts between processes."""
    return np.median([[in_new_process(x, name)["round_s"] for x in forms] for _ in range(3)], 0)


def against_hand(name):
    forms = ["loop", "threads", *["vmap"] * (name in SMALL)]
    quickest = min(forms, key=lambda form: seconds(form, name))
    ours, with_optim, by_hand = in_turns(["fedcore", "torch.optim", quickest], name)
    report(name, ours, quickest, by_hand, BARS[name])
    report(f"{name}, with torch.optim", with_optim, quickest, by_hand, None)
    ours, theirs = (seconds(form, name, 0.1) for form in ("fedcore", quickest))
    report(f"{name}, with dropout", ours, quickest, theirs, None)


def memory():
    found = in_new_process("fedcore", "crowd", 0.0, MANY_CLIENTS)
    verdict = "met" if found["peak_mib"] < MOST_MIB else "MISSED"
    print(
        f"{MANY_CLIENTS:,} clients: {found['round_s']:.3g} s a round, and a peak of "
        f"{found['peak_mib']:,.0f} MiB with their data  bar {MOST_MIB:,} MiB {verdict}"
    )


def flower_seconds(python, name):
    clients, factor = FLOWER_CLIENTS[name]
    command = (
        FEDCORE,
        __file__,
        "--isolated",
        python,
        HERE / "peers/flower_fedavg.py",
        name,
        clients,
    )
    return factor * last_json(*loopback.in_new_namespace(*command))["round_s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--peers", default=PEERS)
    parser.add_argument("--workloads", nargs="+", default=list(BARS), choices=list(BARS))
    parser.add_argument("--measure", nargs=4, help=argparse.SUPPRESS)
    parser.add_argument("--isolated", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure)
    if options.isolated:
        loopback.bring_up()
        return os.execv(options.isolated[0], options.isolated)
    for name in options.workloads:
        if "hand" in options.parts:
            against_hand(name)
        if "pfl" in options.parts:
            pfl = last_json(options.peers, HERE / "peers/pfl_fedavg.py", name)["round_s"]
            report(name, seconds("fedcore", name), "pfl", pfl, None)
        if "flower" in options.parts:
            flower = flower_seconds(options.peers, name)
            report(name, seconds("fedcore", name), "Flower", flower, None)
    return memory() if "memory" in options.parts else None


if __name__ == "__main__":
    main()
