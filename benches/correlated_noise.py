"""The noise that each mechanism leaves in a running total, at the same epsilon.

The factories run on zeros, so all that they give is noise. The unit is one client's clip.
"""

import numpy as np

import fedcore as tff

POPULATION, COHORT, ROUNDS, SEPARATION = 250_000, 1000, 1000, 250
DELTA, ELEMENTS = 1e-6, 20_000
Private = tff.aggregators.DifferentiallyPrivateFactory


def factories(epsilon):
    budget, visits = {"epsilon": epsilon, "delta": DELTA}, ROUNDS // SEPARATION
    plan = {"rounds": ROUNDS, "min_separation": SEPARATION}
    in_turn = tff.privacy.noise_multiplier(sampling_rate=1, rounds=visits, **budget)
    tree = tff.privacy.correlated_noise_multiplier("tree", **plan, **budget)
    toeplitz = tff.privacy.correlated_noise_multiplier("buffered_toeplitz", **plan, **budget)
    rate = COHORT / POPULATION
    by_chance = tff.privacy.noise_multiplier(sampling_rate=rate, rounds=ROUNDS, **budget)
    return {
        "independent": Private.gaussian_fixed(in_turn, 1, 1.0, seed=0),
        "tree": Private.tree_aggregation(tree, 1, 1.0, noise_seed=0),
        "buffered_toeplitz": Private.buffered_toeplitz(toeplitz, 1, 1.0, **plan, seed=0),
        "independent, with Poisson sampling": Private.gaussian_fixed(by_chance, 1, 1.0, seed=0),
    }


def error(factory):
    """The root mean square of the running total, over all rounds and elements."""
    process = factory.create(tff.TensorType(np.float32, [ELEMENTS]))
    state, total, squares = process.initialize(), np.zeros(ELEMENTS), []
    for _ in range(ROUNDS):
        output = process.next(state, np.zeros((1, ELEMENTS), np.float32))
        state, total = output.state, total + output.result
        squares.append(np.square(total).mean())
    return np.sqrt(np.mean(squares))


if __name__ == "__main__":
    for epsilon in (2.0, 8.0):
        for name, factory in factories(epsilon).items():
            print(f"epsilon {epsilon:g}, {name}: {error(factory):.1f}")
