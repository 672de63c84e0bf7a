"""SCAFFOLD against Algorithm 1 of its paper, with option II."""

import numpy as np
import pytest

import fedcore as tff
from learning import linear

build = tff.learning.algorithms.build_scaffold
ROWS = linear.clients(4, 7, 2, 5, 6)
DATA = linear.datasets(ROWS)


@pytest.fixture(scope="module")
def process():
    return build(linear.model_fn, 0.05, len(ROWS))


def by_the_paper(cohorts, rate_at, server_rate):
    x, c = np.zeros((3, 1)), np.zeros((3, 1))
    controls = np.zeros((len(ROWS), 3, 1))
    for number, cohort in enumerate(cohorts):
        moves, changes, rate = [], [], rate_at(number)
        for i in cohort:
            y, steps = linear.descend(x, ROWS[i], rate, lambda _, term=c - controls[i]: term)
            new = controls[i] - c + (x - y) / (steps * rate)
            moves.append(y - x)
            changes.append(new - controls[i])
            controls[i] = new
        x = x + server_rate * np.mean(moves, 0)
        c = c + len(cohort) / len(ROWS) * np.mean(changes, 0)
    return x, c, controls


@pytest.mark.parametrize("is_functional", [False, True])
def test_the_papers_rule(process, is_functional):
    cohorts, rate_at, server_rate = [[0, 1], [1, 3, 2], [0, 3], [1]], lambda n: 0.05, 1.0
    if is_functional:
        rate_at, server_rate = lambda n: [0.1, 0.02][n >= 2], 0.5
        server = tff.learning.optimizers.build_sgdm(server_rate)
        process = build(linear.functional(), lambda n: 0.1 if n < 2 else 0.02, len(ROWS), server)
    state = process.initialize()
    for cohort in cohorts:
        state, metrics = process.next(state, [DATA[i] for i in cohort], cohort)
    x, c, controls = by_the_paper(cohorts, rate_at, server_rate)
    np.testing.assert_allclose(linear.weights_of(process, state), x, atol=1e-5)
    np.testing.assert_allclose(state.server_control["weight_0"], c, atol=1e-4)
    np.testing.assert_allclose(state.client_controls.get(range(5))["weight_0"], controls, atol=1e-4)
    assert state.client_controls.client_ids == [0, 1, 3, 2]
    assert metrics["client_work"]["client_learning_rate"] == pytest.approx(rate_at(3))


def test_clients_without_a_usable_update_have_no_part(process):
    first = process.next(process.initialize(), DATA[:3], [0, 1, 2]).state
    alone = process.next(first, DATA[:1], [0]).state
    unusable = linear.datasets([[part[:0] for part in ROWS[1]], [ROWS[2][0] * np.nan, ROWS[2][1]]])
    with pytest.warns(RuntimeWarning, match="dropped the updates of 1 of"):
        joined = process.next(first, [DATA[0], *unusable], [0, 1, 2]).state
    for part in (lambda s: s[:3], lambda s: s.client_controls.get([0, 1, 2])):
        np.testing.assert_equal(part(joined), part(alone))
    after_nobody = process.next(first, [], []).state
    np.testing.assert_equal(after_nobody.global_model_weights, first.global_model_weights)


@pytest.mark.slow
def test_a_run_over_a_million_clients_resumes(tmp_path):
    rng, count = np.random.default_rng(0), 1_000_000
    x = rng.standard_normal((count, 3), np.float32)
    data = tff.simulation.datasets.ClientData.from_arrays((x, x[:, :1]), np.arange(count))
    draw = data.as_data_source(1, seed=0).poisson_selection_fn(50 / count)
    process = build(linear.model_fn, 0.1, count)

    def run(rounds, folder):
        manager = tff.program.FileProgramStateManager(tmp_path / folder)
        return tff.simulation.run_training_process(
            process, draw, rounds, program_state_manager=manager
        )

    run(2, "cut")
    resumed, whole = run(4, "cut"), run(4, "whole")
    ids = whole.client_controls.client_ids
    assert len(ids) == len({i for number in range(1, 5) for i in draw(number).client_ids}) > 150
    np.testing.assert_equal(resumed[:3], whole[:3])
    np.testing.assert_equal(resumed.client_controls.get(ids), whole.client_controls.get(ids))


def test_mistakes_are_named(process):
    state = process.initialize()
    with pytest.raises(TypeError, match="cohort: expected one with client_ids"):
        process.next(state, DATA)
    with pytest.raises(ValueError, match="distinct clients, found 0 twice"):
        process.next(state, DATA[:2], [0, 0])
    with pytest.raises(ValueError, match="clients"):
        process.next(state, DATA[:2], [0, 1, 2])
    with pytest.raises(ValueError, match="population: expected at least the 10 clients"):
        process.next(state, DATA * 2, range(10))
    private = tff.aggregators.DifferentiallyPrivateFactory(1.0, 2, 1.0)
    with pytest.raises(ValueError, match="controls without noise"):
        build(
            linear.model_fn,
            0.1,
            5,
            model_aggregator=tff.aggregators.as_weighted_aggregator(private),
        )
