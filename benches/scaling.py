"""Time and memory as cohorts and runs grow. Each measurement has a process of its own.

It saves a plot of time against clients in out/.
"""

import argparse
import json
import os
import statistics
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np

import fedcore as tff
import timing  # noqa: F401 - refuses a debug build
from processes import FEDCORE, HERE, last_json, resident_mib

BINS = 2048


def histogram_job(clients: int):
    """Array-backed clients of 4 to 12 values, each giving an int32[2048] to a secure sum."""
    import tensorflow as tf

    rng = np.random.default_rng(0)
    owners = np.repeat(np.arange(clients, dtype=np.int32), rng.integers(4, 13, clients))
    values = rng.integers(0, BINS, len(owners), dtype=np.int32)
    data = tff.simulation.datasets.ClientData.from_arrays(values, owners)
    source = data.as_data_source(batch_size=8, replace=False, seed=0)

    @tff.tensorflow.computation(source.federated_type.member)
    def count(dataset):
        def add(counts, batch):
            return counts + tf.math.bincount(batch, minlength=BINS, maxlength=BINS)

        return dataset.reduce(tf.zeros([BINS], tf.int32), add)

    total = tff.federated_computation(
        lambda x: tff.federated_secure_sum(tff.federated_map(count, x), 12), source.federated_type
    )
    return tff.backends.test.replace_secure_intrinsics_with_bodies(total), source.iterator(), values


def one_round(clients: int) -> dict[str, float]:
    total, cohorts, values = histogram_job(clients)
    total(cohorts.select(10))
    times = []
    for _ in range(3 if clients < 1_000_000 else 1):
        start = time.perf_counter()
        result = total(cohorts.select(clients))
        times.append(time.perf_counter() - start)
    np.testing.assert_array_equal(result, np.bincount(values, minlength=BINS))
    return {"round_s": statistics.median(times)}


def many_rounds(rounds: int) -> dict[str, list[float]]:
    total, cohorts, _ = histogram_job(10_000)
    resident = []
    for number, size in enumerate(np.random.default_rng(1).integers(1, 2000, rounds), start=1):
        total(cohorts.select(size))
        if number % (rounds // 10) == 0:
            resident.append(resident_mib())
    return {"resident_mib": resident}


def training_round(clients: int) -> dict[str, float]:
    """`fedavg` with clients drawn from a population of 100, so that the data does not grow."""
    import training
    from peers import tasks

    source = training.client_data(tff).as_data_source(tasks.BATCH, replace=True, seed=0)
    process = training.build_process(tff, "fedavg", source.federated_type.member.element)
    cohorts = source.iterator()
    state = process.next(process.initialize(), cohorts.select(10)).state
    start = time.perf_counter()
    metrics = process.next(state, cohorts.select(clients)).metrics
    seconds = time.perf_counter() - start
    assert metrics["client_work"]["train"]["num_examples"] == 60 * clients
    return {"round_s": seconds}


MEASUREMENTS = {job.__name__: job for job in (one_round, many_rounds, training_round)}


def measure(job, size: int):
    return last_json(FEDCORE, __file__, "--only", job.__name__, size)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def plot(found: dict[int, dict[str, float]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.loglog(list(found), [row["round_s"] for row in found.values()], "o-")
    left.set(xlabel="clients in the round", ylabel="seconds")
    right.semilogx(list(found), [row["peak_mib"] for row in found.values()], "o-")
    right.set(xlabel="clients in the round", ylabel="peak memory, MiB", ylim=(0, 2048))
    for axis in (left, right):
        axis.grid(alpha=0.3)
    figure.suptitle("One secure sum of an int32[2048] from each client")
    figure.savefig(path, dpi=100)


PLOT = HERE.parent / "out/time-against-clients.png"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=2, metavar=("JOB", "SIZE"), help=", ".join(MEASUREMENTS))
    options = parser.parse_args()
    if options.only:
        print(json.dumps(MEASUREMENTS[options.only[0]](int(options.only[1]))))
        return

    found = {10**power: measure(one_round, 10**power) for power in range(2, 7)}
    for clients, row in found.items():
        print(f"{clients:>9,} clients: {row['round_s']:8.3f} s, peak {row['peak_mib']:.0f} MiB")
    growth = found[10**6]["round_s"] / found[10**5]["round_s"]
    print(f"1,000,000 take {growth:.1f}x the time of 100,000: bar 13x {verdict(growth <= 13)}")
    print(f"peak memory: bar 2 GiB {verdict(found[10**6]['peak_mib'] < 2048)}")
    PLOT.parent.mkdir(exist_ok=True)
    plot(found, str(PLOT))

    resident = ", ".join(f"{mib:.0f}" for mib in measure(many_rounds, 1000)["resident_mib"])
    print(f"MiB resident after each 100 of 1,000 rounds of 1 to 2,000 clients: {resident}")
    for clients in (1000, 10_000):
        row = measure(training_round, clients)
        print(
            f"fedavg, {clients:>6,} clients: {row['round_s']:.2f} s, peak {row['peak_mib']:.0f} MiB"
        )


if __name__ == "__main__":
    main()
