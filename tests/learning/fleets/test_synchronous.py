import numpy as np
import pytest

import fedcore as tff
from fedcore.learning import algorithms
from fedcore.simulation import Devices, SynchronousRounds
from learning import eager
from learning.fleets.small_fleet import SGD, fall, kernel_of, population, run

ROWS, SOURCE = population(8)
EVERYONE = SOURCE.cohort([7, 6, 5, 4, 3, 2, 1, 0])
FED_AVG = algorithms.build_unweighted_fed_avg(eager.Linear, SGD)
# The kernel, and one statistic.
BYTES = 12 + 8


@pytest.mark.parametrize(
    ("options", "reporters", "seconds", "late"),
    [
        ({}, [0, 3, 4, 5, 6, 7], 8, 0),
        ({"wait_for": 3}, [0, 3, 4], 5, 3),
        ({"wait_for": 7}, [0, 3, 4, 5, 6, 7], 8, 0),
        ({"deadline": 6}, [0, 3, 4, 5], 6, 2),
        ({"deadline": 99}, [0, 3, 4, 5, 6, 7], 8, 0),
        ({"wait_for": 3, "deadline": 4.5}, [0, 3], 4.5, 4),
    ],
)
def test_who_reports_and_when_a_round_closes(options, reporters, seconds, late):
    devices = Devices(np.arange(1, 9), np.arange(8) != 1, np.arange(8) == 2)
    process = SynchronousRounds(FED_AVG, devices, **options)
    state, weights = process.initialize(), np.zeros((3, 1))
    for number in (1, 2):
        state, metrics = process.next(state, EVERYONE)
        weights = weights - np.mean([fall(weights, ROWS[client]) for client in reporters], 0)
        np.testing.assert_allclose(kernel_of(process, state), weights, atol=1e-6)
        count = len(reporters)
        assert list(metrics["devices"].values()) == [7, count, 1, late, 7 * BYTES, count * BYTES]
        assert metrics["simulated_seconds"] == number * seconds
        assert metrics["simulated_bytes"] == number * (7 + count) * BYTES


def test_a_round_that_nobody_reports_in_takes_time_and_changes_nothing():
    state, (metrics,) = run(
        SynchronousRounds(FED_AVG, Devices(9), deadline=2), lambda _: EVERYONE, 1
    )
    assert not state.global_model_weights.trainable[0].any()
    assert (metrics["simulated_seconds"], metrics["devices/late"]) == (2, 8)


class Echo:
    """Its state is the last cohort's ids."""

    def initialize(self):
        return []

    def next(self, state, cohort):
        return cohort.client_ids, {}


def reporters(devices, *cohorts, **options):
    process = SynchronousRounds(Echo(), devices, bytes_per_client=(2, 1), **options)
    state = process.initialize()
    for cohort in cohorts:
        state, _ = process.next(state, cohort)
        yield set(state.process)


def test_chances_are_those_given_and_independent_of_rounds_and_of_company():
    ids = np.arange(40_000)
    source = tff.simulation.datasets.ClientData.from_arrays(ids, ids).as_data_source(1)
    devices, everyone = Devices(1, availability=0.5, dropout=0.2), source.cohort(ids)
    first, second = reporters(devices, everyone, everyone)
    sizes = [len(first), len(second), len(first & second), len(first & {x + 1 for x in first})]
    np.testing.assert_allclose(sizes, [16_000, 16_000, 6400, 6400], rtol=0.04)
    assert next(reporters(devices, everyone[::-3])) == first & set(ids[::-3])
    # A tie favours no place in the cohort.
    assert 18_000 < np.mean(list(*reporters(Devices(1), everyone, wait_for=1000))) < 22_000


@pytest.mark.parametrize("name", eager.BUILDERS)
def test_every_algorithm_resumes(name, tmp_path):
    inner, select = eager.BUILDERS[name](eager.Linear()), SOURCE.selection_fn(6)
    process = SynchronousRounds(inner, Devices(np.arange(1, 9), 0.9, 0.1), wait_for=3)
    whole, expected = run(process, select, 4)
    manager = tff.program.FileProgramStateManager(tmp_path)
    (_, early), (state, late) = (
        run(process, select, rounds, program_state_manager=manager) for rounds in (2, 4)
    )
    assert early + late == expected
    assert np.array_equal(kernel_of(process, state), kernel_of(process, whole))
    sent = BYTES + 12 * ("mime" in name or name == "scaffold")
    assert late[0]["devices/bytes_up"] == sent * late[0]["devices/reported"]


FACTORIES = tff.aggregators.DifferentiallyPrivateFactory


def private(noisy=None, **options):
    noisy = noisy or FACTORIES.gaussian_fixed(1.0, 4, 1.0)
    inner = algorithms.build_unweighted_fed_avg(
        eager.Linear, SGD, model_aggregator=noisy, average_batch_statistics=False
    )
    return SynchronousRounds(inner, Devices(np.arange(1, 9), 0.8, 0.2), **options)


def test_thinning_keeps_a_private_runs_sampling_rate_and_tells_its_state_nothing(tmp_path):
    manager = tff.program.FileProgramStateManager(tmp_path)
    process, select = private(deadline=6.5), SOURCE.poisson_selection_fn(0.5)
    for rounds in (2, 5):
        state, seen = run(process, select, rounds, delta=1e-5, program_state_manager=manager)
    expected = tff.privacy.epsilon(noise_multiplier=1.0, sampling_rate=0.5, rounds=5, delta=1e-5)
    assert seen[-1]["epsilon"] == pytest.approx(expected)
    assert state.clock == (5, 5 * 6.5, 0) and "simulated_bytes" not in seen[-1]
    assert sum(metrics["devices/late"] for metrics in seen)


def test_correlated_noise_is_charged_for_the_clients_that_reported():
    plan = {"rounds": 4, "min_separation": 4}
    noisy = FACTORIES.buffered_toeplitz(1.0, clients_per_round=2, clip=1.0, **plan)
    # Client 7 is asked in every round, and is always late.
    process = SynchronousRounds(private(noisy)._process, Devices(np.arange(1, 9)), deadline=6.5)
    _, seen = run(process, lambda number: SOURCE.cohort([number, 7]), 4, delta=1e-5)
    expected = tff.privacy.correlated_epsilon(
        "buffered_toeplitz", noise_multiplier=1.0, delta=1e-5, **plan
    )
    assert seen[-1]["epsilon"] == pytest.approx(expected, rel=1e-3)


def test_thinning_does_not_vouch_for_a_cohort_that_was_cut_before():
    select = SOURCE.poisson_selection_fn(0.9)
    _, seen = run(private(deadline=6.5), lambda number: select(number)[:2], 2, delta=1e-5)
    expected = tff.privacy.epsilon(noise_multiplier=1.0, sampling_rate=1.0, rounds=2, delta=1e-5)
    assert seen[-1]["epsilon"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make", "cohort", "text"),
    [
        (lambda: private(wait_for=2, deadline=5), EVERYONE, "wait_for: expected None for a priv"),
        (private, EVERYONE, "deadline: expected a number for a private process"),
        (lambda: private(deadline=0), EVERYONE, "deadline: expected a positive number"),
        (lambda: SynchronousRounds(FED_AVG, Devices([1, 2])), EVERYONE, "the data's 8 clients"),
        (lambda: SynchronousRounds(FED_AVG, Devices(1)), eager.batched(ROWS), "cohort: expected"),
        (lambda: SynchronousRounds(Echo(), Devices(1)), EVERYONE, "bytes_per_client: expected"),
        (lambda: SynchronousRounds(private(), Devices(1)), EVERYONE, "no devices yet"),
    ],
)
def test_refusals(make, cohort, text):
    with pytest.raises((TypeError, ValueError), match=text):
        run(make(), lambda _: cohort, 1)
