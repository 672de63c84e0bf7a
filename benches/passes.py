"""What each optional pass gains: a round's time without it, as a multiple of the time with it.

python passes.py [WORKLOAD:PASS,PASS ...]
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import crowd_edits
import fedcore as tff
import real_workloads
from timing import race

# Each pass, under the workload on which it gains most.
TRIED = {
    "pipeline": ["trailing_maps", "packing", "inlining", "sequential"],
    "handwritten": ["overwritten"],
    "other_steps": ["plain_loops", "untuned_datasets"],
    "embedding": ["sparse_rows"],
    "crowd": ["lockstep", "inline_calls"],
    "batched_inside": ["hoisting"],
    "floats": ["vectorising"],
}


def crowd() -> Callable[[], Any]:
    return crowd_edits.rounds(crowd_edits.Crowd().select())[0]


def batched_inside() -> Callable[[], Any]:
    source = crowd_edits.Crowd().data.as_data_source(replace=False, seed=0)

    @tff.tensorflow.computation(source.federated_type.member)
    def total(data: Any) -> Any:
        return data.shuffle(30).batch(8).reduce(0.0, lambda total, batch: total + batch[1][0, 0])

    job = tff.federated_computation(
        lambda data: tff.federated_sum(tff.federated_map(total, data)), source.federated_type
    )
    return lambda: job(source.iterator().select(2000))


def floats() -> Callable[[], Any]:
    square = tff.tensorflow.computation(lambda x: x * x, np.float32)
    job = tff.federated_computation(
        lambda x: tff.federated_mean(tff.federated_map(square, x)),
        tff.FederatedType(np.float32, tff.CLIENTS),
    )
    return functools.partial(job, np.ones(100_000, np.float32))


def training(workload: str) -> Callable[[], Any]:
    real_workloads.ROUNDS = sys.maxsize
    rounds = getattr(real_workloads, workload)()

    def on_the_same_cohort() -> None:
        real_workloads.rng = np.random.default_rng(0)
        next(rounds)

    return on_the_same_cohort


def compare(workload: str, passes: Sequence[str]) -> None:
    run = globals()[workload]() if workload in globals() else training(workload)

    def without(*names: str) -> Callable[[], None]:
        context = tff.backends.native.local_context(disabled_passes=names)

        def timed() -> None:
            with tff.framework.get_context_stack().install(context):
                run()

        timed()
        return timed

    times = race({"": without(), **{name: without(name) for name in passes}}, repeats=7)
    for name in passes:
        on, off = times[""] * 1e3, times[name] * 1e3
        print(
            f"{name:<17} {workload:<15} {on:7.1f} ms  without {off:7.1f} ms  {off / on:6.2f} times"
        )


if __name__ == "__main__":
    chosen = [word.split(":") for word in sys.argv[1:]]
    for workload, passes in [(w, p.split(",")) for w, p in chosen] or TRIED.items():
        compare(workload, passes)
