import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

from program.release.outputs import csv_rows, events
from simulation import killed_training

pytestmark = pytest.mark.slow


def start(folder, *stop):
    command = [sys.executable, killed_training.__file__, folder, *map(str, stop)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def outcome(folder):
    with np.load(folder / "weights.npz") as file:
        weights = [array.tobytes() for array in file.values()]
    tables = [csv_rows(folder / name) for name in ("all.csv", "some.csv")]
    checkpoints = {path.name: path.read_bytes() for path in (folder / "checkpoints").iterdir()}
    return weights, tables, sorted(events(folder / "board")), checkpoints


def test_a_killed_run_ends_as_an_undisturbed_one(tmp_path):
    rng, folder = random.Random(5), tmp_path / "killed"
    stops = [
        (rng.choice([2, 4]), "all.csv", rng.randrange(3, 12)),
        (rng.choice([7, 8, 10]), "board/*", rng.randrange(1, 30)),
        # After the round's metrics, with its checkpoint not yet in place.
        (rng.choice([15, 18, 21]), "checkpoints/.*", rng.randrange(1, 500)),
    ]
    for stop in stops:
        with start(folder, *stop) as process:
            said = process.stdout.readline()
            os.kill(process.pid, signal.SIGKILL)
        assert (said, process.returncode) == ("stalled\n", -signal.SIGKILL)
    assert len(list(folder.glob("checkpoints/.*"))) == 1
    newest = folder / "checkpoints" / f"program_state_{stops[-1][0] - 3}.npz"
    os.truncate(newest, rng.randrange(newest.stat().st_size))

    with start(folder) as process:
        killed_training.train(tmp_path / "undisturbed")
    assert process.returncode == 0
    expected = outcome(tmp_path / "undisturbed")
    assert [int(row[0]) for row in expected[1][0][1:]] == list(range(killed_training.ROUNDS + 1))
    assert outcome(folder) == expected
