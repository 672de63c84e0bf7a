"""Each mechanism against its paper's rule, and its sensitivity against brute force."""

import itertools

import numpy as np
import pytest

import fedcore as tff
from fedcore.privacy import correlations
from fedcore.privacy.correlations import Schedule, Tree

Private = tff.aggregators.DifferentiallyPrivateFactory


def weights_of_draws(correlation, rounds):
    """Row t is how round t's noise depends on each round's independent draw."""
    memory, rows = np.ones((correlation.buffers or 0, rounds)), []
    for position, fresh in enumerate(np.eye(rounds)):
        noise, *memory = correlation.step(position, np.array(memory), fresh)
        rows.append(noise)
    return np.array(rows)


def nodes_of(lengths):
    """A row for each complete node of trees with so many leaves, with ones at its leaves."""
    rounds, starts = np.arange(sum(lengths)), np.cumsum([0, *lengths])
    return np.array(
        [
            (start + first <= rounds) & (rounds < start + first + width)
            for start, length in zip(starts, lengths, strict=False)
            for width in 2 ** np.arange(8)
            for first in range(0, length - width + 1, width)
        ],
        float,
    )


def toeplitz_of(correlation, rounds):
    column = [1] + [
        np.dot(correlation.scales, np.power(correlation.decays, t)) for t in range(rounds)
    ]
    return np.array([[column[i - j] * (i >= j) for j in range(rounds)] for i in range(rounds)])


def tree_covariance(rounds, is_efficient):
    """Of the running totals, with a draw for every node as the papers have it."""
    draws = iter(np.eye(2 * rounds))
    estimates = {}
    for height in range(rounds.bit_length()):
        for index in range(rounds >> height):
            own, variance = next(draws), 1.0
            if is_efficient and height:
                (left, below), (right, _) = (estimates[height - 1, 2 * index + x] for x in (0, 1))
                variance = 1 / (1 + 1 / (2 * below))
                own = variance * (own + (left + right) / (2 * below))
            estimates[height, index] = own, variance
    totals = np.array(
        [
            sum(estimates[h, (t >> h) - 1][0] for h in range(t.bit_length()) if t >> h & 1)
            for t in range(1, rounds + 1)
        ]
    )
    return totals @ totals.T


def outputs(factory, cohorts, kind):
    process = factory.create(kind)
    state, found = process.initialize(), []
    for cohort in cohorts:
        found.append(process.next(state, cohort))
        state = found[-1].state
    return found


@pytest.mark.parametrize("is_efficient", [False, True])
def test_a_tree_has_the_covariance_of_the_papers(is_efficient):
    totals = np.cumsum(weights_of_draws(Tree(is_efficient), 37), axis=0)
    np.testing.assert_allclose(totals @ totals.T, tree_covariance(37, is_efficient), atol=1e-12)


def test_restarted_trees_are_independent():
    weights = weights_of_draws(Tree(True, 3, 5), 13)
    expected = np.zeros((13, 13))
    for start, length in [(0, 3), (3, 5), (8, 5)]:
        part = slice(start, start + length)
        expected[part, part] = weights_of_draws(Tree(), length)
    np.testing.assert_array_equal(weights, expected)


def test_toeplitz_noise_is_the_inverse_matrix_times_independent_noise():
    best = correlations.best_toeplitz(Schedule(40, 4, 10))
    inverse = np.linalg.inv(toeplitz_of(best, 40))
    np.testing.assert_allclose(weights_of_draws(best, 40), inverse, atol=1e-12)


@pytest.mark.parametrize("rounds", [1, 2, 5, 8, 11, 13])
def test_no_pattern_of_rounds_exceeds_the_sensitivity(rounds):
    patterns = np.array(list(itertools.product([0, 1], repeat=rounds)))[1:]
    gaps = np.array([np.diff(np.flatnonzero(x)).min(initial=rounds) for x in patterns])
    lengths = np.diff([0, *range(3, rounds, 5), rounds])
    best = correlations.best_toeplitz(Schedule(12, 3, 4))
    for correlation, matrix, slack in [
        (best, toeplitz_of(best, rounds), 1 + 1e-9),
        (Tree(), nodes_of([rounds]), 1.2),
        (Tree(True, 3, 5), nodes_of(lengths), 2),
    ]:
        squares = np.square(patterns @ matrix.T).sum(axis=1)
        for most, apart in itertools.product(range(1, rounds + 1), repeat=2):
            worst = squares[(patterns.sum(axis=1) <= most) & (gaps >= apart)].max()
            bound = correlation.squared_sensitivity(Schedule.checked(rounds, most, apart))
            assert worst * (1 - 1e-9) <= bound <= worst * slack


@pytest.mark.parametrize("rounds", [1, 30, 1000])
def test_the_fitted_matrix_is_within_a_percent_of_the_best_for_one_visit(rounds):
    """The best Toeplitz matrix is the square root of that of the running totals."""
    root = np.cumprod([1, *(1 - 0.5 / np.arange(1, rounds))])
    schedule = Schedule(rounds, 1, rounds)
    best = correlations.best_toeplitz(schedule)
    error = np.square(weights_of_draws(best, rounds).sum(axis=0)).sum()
    assert np.sqrt(error * best.squared_sensitivity(schedule)) <= 1.01 * np.square(root).sum()


FACTORIES = {
    "tree": lambda seed: Private.tree_aggregation(1.5, 4, 2.0, noise_seed=seed),
    "adaptive": lambda seed: Private.tree_adaptive(
        1.5, 4, None, 2.0, 3, 5, clip_learning_rate=0, clipped_count_stddev=1e4, noise_seed=seed
    ),
    "toeplitz": lambda seed: Private.buffered_toeplitz(
        1.5, 4, 2.0, rounds=12, min_separation=4, seed=seed
    ),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_a_factory_adds_that_noise_to_the_clipped_mean(name):
    kind = {"a": tff.TensorType(np.float32, [100, 200]), "b": tff.TensorType(np.float16, [20_000])}
    value = {"a": np.ones((100, 200), np.float32), "b": np.ones(20_000, np.float16)}
    found = outputs(FACTORIES[name](3), [[value] * 50] * 9, tff.to_type(kind))
    rows = np.array([np.append(x.result["a"], x.result["b"]) for x in found]) - 50 * 0.01 / 4
    rule = {
        "tree": Tree(),
        "adaptive": Tree(True, 3, 5),
        "toeplitz": correlations.best_toeplitz(Schedule(12, 3, 4)),
    }[name]
    weights = weights_of_draws(rule, 9) * 1.5 * 2 / 4
    np.testing.assert_allclose(np.cov(rows), weights @ weights.T, atol=0.04)
    assert abs(rows.mean(axis=1)).max() < 0.02
    assert abs(np.corrcoef(rows[-1].reshape(2, -1))[0, 1]) < 0.03
    assert found[-1].result["b"].dtype == np.float16


@pytest.mark.parametrize("name", FACTORIES)
def test_only_a_seed_makes_a_state_tell_its_next_noise(name):
    for seed in (None, 1):
        process = FACTORIES[name](seed).create(tff.TensorType(np.float64, [3]))
        state = process.initialize()
        for _ in range(4):
            first, again = (process.next(state, [np.zeros(3)]) for _ in range(2))
            assert (first.result == again.result).all() == (seed is not None)
            state = first.state


def test_an_adaptive_tree_takes_its_estimate_only_at_a_restart():
    factory = Private.tree_adaptive(0.0, 4, None, 1.0, 2, 3, clipped_count_stddev=0.0)
    norms = np.float32([0.5, 1.02, 3.0, 4.0])
    clip = estimate = 1.0
    for number, found in enumerate(outputs(factory, [norms] * 9, tff.TensorType(np.float32)), 1):
        assert found.result == pytest.approx(np.minimum(norms, clip).mean())
        estimate *= np.exp(-0.2 * ((norms <= estimate).mean() - 0.5))
        clip = estimate if number % 3 == 2 else clip
        expected = {"current_clip": clip, "estimate_clip": estimate}
        assert dict(found.measurements["dp_query_metrics"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: Private.tree_aggregation(1.0, 1, 0.0), "l2_norm_clip"),
        (lambda: Private.tree_aggregation(1.0, 1, 1.0, noise_seed=-1), "noise_seed"),
        (lambda: Private.tree_adaptive(1.0, 100, restart_frequency=100), "restart_warmup"),
        (lambda: Private.tree_adaptive(1.0, 100, clip_learning_rate=-1), "clip_learning_rate"),
        (lambda: Private.buffered_toeplitz(1.0, 1, 1.0, rounds=0, min_separation=1), "rounds"),
        (lambda: Private.buffered_toeplitz(1.0, 1, 1.0, rounds=5, min_separation=0), "min_sep"),
    ],
)
def test_a_bad_argument_is_named(build, name):
    with pytest.raises(ValueError, match=name):
        build()


def test_two_uses_of_one_first_state_have_noise_of_their_own():
    kind = tff.TensorType(np.float32)
    process = FACTORIES["tree"](None).create(kind)

    @tff.federated_computation(tff.FederatedType(kind, tff.CLIENTS))
    def twice(value):
        state = process.initialize()
        return [process.next(state, value).result for _ in range(2)]

    assert len({*twice([0.0]), *twice([0.0])}) == 4
