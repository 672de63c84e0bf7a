"""Whole rounds of `workloads.py`, beside TFF and the other simulators.

    python rounds.py [WORKLOAD ...]

Each contender runs in a fresh process. fedcore runs before and after each peer, and the median of
those runs is reported.
"""

import statistics
import sys

from processes import FEDCORE, HERE, PEERS, TFF, last_json
from timing import report

# For each workload, its peers and how many times faster fedcore should be.
BARS = {
    "secure_sum": {"TFF": 200},
    "map_mean": {"TFF": 500},
    "histogram": {"TFF": 30},
    "fedavg": {"TFF": 45, "pfl": 4, "drjax": 1.5, "jax": 1},
    "fedavg_secure": {"plain round": 0.5},
    "cnn": {"TFF": 1, "pfl": 1},
    "unequal": {"TFF": 1, "pfl": 1},
}
# A close peer runs several times, since one run can be off by a quarter.
REPEATS = {"jax": 3}


def run(contender: str, workload: str) -> dict[str, float]:
    if contender == "plain round":
        return run("fedcore", "fedavg")
    if contender == "fedcore":
        return last_json(FEDCORE, HERE / "workloads.py", "fedcore", workload)
    if contender == "TFF":
        return last_json(TFF, HERE / "workloads.py", "tensorflow_federated", workload)
    return last_json(PEERS, HERE / "peers" / f"{contender}_fedavg.py", workload)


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


if __name__ == "__main__":
    main()
