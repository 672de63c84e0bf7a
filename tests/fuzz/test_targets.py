"""Runs each fuzz target briefly, without atheris."""

import random

import pytest

from fuzz import targets

pytestmark = pytest.mark.slow

MUTATIONS = 300


def mutated_bytes(data, rng):
    start = rng.randrange(len(data) + 1)
    end = start + rng.choice([0, 1, 1, 1, 8, len(data)])
    source = rng.randrange(len(data) + 1)
    middle = rng.choice([b"", rng.randbytes(1), data[source : source + rng.choice([1, 1, 8])]])
    return data[:start] + middle + data[end:]


# NumPy warns of some of the odd headers that mutation makes.
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", targets.MODULES)
def test_target(name):
    target, rng = targets.load(name), random.Random(0)
    seeds = target.seeds()
    assert all(map(target, seeds))
    for _ in range(MUTATIONS):
        data = rng.choice(seeds)
        for _ in range(rng.choice([1, 1, 3])):
            changed = targets.mutated_json(data, rng) if rng.random() < 0.6 else None
            data = changed or mutated_bytes(data, rng)
        target(data)
