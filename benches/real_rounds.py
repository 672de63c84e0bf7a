"""Rounds as users write them, and crowds of small clients, beside the fastest peer.

    python real_rounds.py [WORKLOAD ...]

A round's time includes making its datasets. Each contender runs in a fresh process, fedcore before
and after each peer, and the medians of those runs are reported.
"""

import statistics
import sys

from processes import FEDCORE, HERE, PEERS, TFF, last_json
from timing import report

# For each workload, its peers and how many times faster fedcore should be.
BARS = {
    "pipeline": {"TFF": 15},
    "preprocessed": {"TFF": 30},
    "config_object": {"TFF": 15},
    "seeded_augmentation": {"TFF": 10},
    "own_constructors": {"TFF": None},
    "other_steps": {"TFF": None},
    "handwritten": {"TFF": 8},
    "embedding": {"PyTorch": 1.2, "TFF": None},
    "emnist_cnn": {"PyTorch": 1.2, "TFF": None},
    "shakespeare_lstm": {"PyTorch": 0.8, "TFF": None},
    "histogram": {"JAX": 0.5},
    "regression": {"JAX": 0.8},
}
MAX_CROWD_MIB = 2048
# A close peer runs several times, since one run can be off by a quarter.
REPEATS = {"PyTorch": 5}


def run(contender: str, workload: str) -> dict[str, float]:
    script = "crowd.py" if "JAX" in BARS[workload] else "real_workloads.py"
    command = {
        "fedcore": (FEDCORE, HERE / script, "fedcore"),
        "TFF": (TFF, HERE / script, "tensorflow_federated"),
        "JAX": (PEERS, HERE / script, "jax"),
        "PyTorch": (PEERS, HERE / "peers" / "plain_training.py", "torch"),
    }
    found = last_json(*command[contender], workload)
    return {**found, "round_s": found["round_s"] + found.get("datasets_s", 0)}


def main() -> None:
    for workload in sys.argv[1:] or BARS:
        ours, theirs = [run("fedcore", workload)], {}
        for peer in BARS[workload]:
            runs = []
            for _ in range(REPEATS.get(peer, 1)):
                runs.append(run(peer, workload))
                ours.append(run("fedcore", workload))
            theirs[peer] = sorted(runs, key=lambda found: found["round_s"])[len(runs) // 2]
        first, later = (statistics.median(r[key] for r in ours) for key in ("first_s", "round_s"))
        for peer, bar in BARS[workload].items():
            report(workload, later, peer, theirs[peer]["round_s"], bar)
        if "TFF" in theirs:
            report(f"{workload}, first call", first, "TFF", theirs["TFF"]["first_s"], 1)
        else:
            peak = max(found["peak_mib"] for found in ours)
            verdict = "met" if peak < MAX_CROWD_MIB else "MISSED"
            print(f"{workload}, peak memory {peak:.0f} MiB  bar {MAX_CROWD_MIB} {verdict}")


if __name__ == "__main__":
    main()
