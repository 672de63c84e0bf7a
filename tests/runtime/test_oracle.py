"""Generated programs against eager TensorFlow and NumPy. `PROGRAMS=0:500` picks other seeds."""

import os

import pytest

import fedcore as tff
from fedcore.tensorflow.chunks import lockstep
from fedcore.tensorflow.compile import OPTIONAL
from runtime import generated

# 125 has a loop that reads a variable after a write. 160 and 265 pass over a shuffle several times.
SEEDS = [*range(len(OPTIONAL) - 3), 125, 160, 265]
QUICK = [1, 2]
if chosen := os.environ.get("PROGRAMS"):
    SEEDS = range(*map(int, chosen.split(":")))
CASES = [pytest.param(seed, marks=() if seed in QUICK else pytest.mark.slow) for seed in SEEDS]


@pytest.mark.filterwarnings("ignore:Seed .* from outer graph")
@pytest.mark.parametrize("seed", CASES)
def test_a_generated_program_gives_what_eager_tensorflow_gives(seed, monkeypatch):
    """With every optional pass, and without one. The seeds take them in turn."""
    monkeypatch.setattr(lockstep, "MIN_CLIENTS", 2)
    monkeypatch.setattr(lockstep, "_MIN_CLIENTS_PER_TURN", 1)
    turn = SEEDS.index(seed) % len(OPTIONAL)
    others = [{"evaluator": "plain"}] if seed % 5 == 0 else []
    generated.check(tff, seed, [{}, {"disabled_passes": [list(OPTIONAL)[turn]]}, *others])
