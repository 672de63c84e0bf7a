"""The account of runs with correlated noise, and their cohorts."""

import collections
import hashlib
import json

import dp_accounting
import numpy as np
import pytest

import fedcore as tff
from fedcore.privacy.participation import Participation
from fedcore.privacy.record import Record

Private = tff.aggregators.DifferentiallyPrivateFactory
DELTA = 1e-6
ROWS = np.ones((40, 1), np.float32)
DATA = tff.simulation.datasets.ClientData.from_arrays((ROWS, ROWS), [f"c{x}" for x in range(40)])
SOURCE = DATA.as_data_source(1, replace=False, seed=0)
IN_TURN = SOURCE.min_separation_selection_fn(10, min_separation=4)


def tree(seed=None):
    return Private.tree_aggregation(5.0, 10, 1.0, noise_seed=seed)


def toeplitz(seed=None):
    return Private.buffered_toeplitz(5.0, 10, 1.0, rounds=12, min_separation=4, seed=seed)


def means(*factories):
    """A process that keeps each factory's state and latest mean."""
    inner = [factory.create(tff.TensorType(np.float32)) for factory in factories]

    @tff.federated_computation
    def initialize():
        zero = tff.federated_value(0.0, tff.SERVER)
        return tff.federated_zip([(process.initialize(), zero) for process in inner])

    @tff.federated_computation(initialize.type_signature.result, SOURCE.federated_type)
    def one_round(state, _):
        ones = tff.federated_value(1.0, tff.CLIENTS)
        found = [process.next(state[at][0], ones) for at, process in enumerate(inner)]
        metrics = collections.OrderedDict(mean=found[0].result)
        return tff.federated_zip([(x.state, x.result) for x in found]), metrics

    return tff.templates.IterativeProcess(initialize, one_round)


def with_next(process, function):
    return collections.namedtuple("Process", "initialize next")(process.initialize, function)


def run(process, cohorts, rounds, folder=None, **options):
    seen = []
    tff.simulation.run_training_process(
        *(process, cohorts, rounds),
        program_state_manager=folder and tff.program.FileProgramStateManager(folder),
        metrics_managers=[lambda metrics, _: seen.append(metrics)],
        **{"delta": DELTA, **options},
    )
    return seen


def spent(squared_sensitivity, multiplier=5.0):
    event = dp_accounting.GaussianDpEvent(multiplier / squared_sensitivity**0.5)
    return pytest.approx(dp_accounting.rdp.RdpAccountant().compose(event).get_epsilon(DELTA))


def listed(*cohorts):
    return lambda number: SOURCE.cohort([f"c{x}" for x in cohorts[number - 1]])


@pytest.mark.parametrize(("name", "factory"), [("tree", tree), ("buffered_toeplitz", toeplitz)])
def test_a_run_that_keeps_to_its_plan_spends_what_was_planned(name, factory):
    plan = {"rounds": 12, "min_separation": 4, "delta": DELTA}
    planned = tff.privacy.correlated_epsilon(name, noise_multiplier=5.0, **plan)
    assert run(means(factory()), IN_TURN, 12)[-1]["epsilon"] == pytest.approx(planned)
    found = tff.privacy.correlated_noise_multiplier(name, epsilon=planned, **plan)
    assert 5 <= found < 5.001


@pytest.mark.parametrize(
    ("cohorts", "squared_sensitivity"),
    [
        ([[0], [1], [2], [3]], 1 + 1 + 1),
        ([[0], [1], [], [0, 3]], 2 + 2 + 4),
        ([[0], [0], [2], [3]], 2 + 4 + 4),
        ([[0], [0], [0], [0]], 4 + 8 + 16),
    ],
)
def test_the_account_follows_who_really_came(cohorts, squared_sensitivity):
    for form in (lambda x: x, list, lambda x: x.as_numpy()):
        seen = run(means(tree()), lambda n, form=form: form(listed(*cohorts)(n)), 4)
        assert seen[-1]["epsilon"] == spent(squared_sensitivity)


def test_clients_without_ids_may_all_be_the_same():
    with pytest.warns(UserWarning, match="cannot tell who"):
        seen = run(means(tree()), lambda n: [[(ROWS[:1] * n, ROWS[:1])]], 4)
    assert seen[-1]["epsilon"] == spent(4 + 8 + 16)


def test_a_dataset_that_is_known_only_by_its_address_has_no_id():
    tf = pytest.importorskip("tensorflow")
    datasets = [tf.data.Dataset.from_tensor_slices((ROWS, ROWS)).batch(1) for _ in range(4)]
    in_turn = tff.program.DatasetDataSource(datasets).min_separation_selection_fn(
        1, min_separation=4
    )
    with pytest.warns(UserWarning, match="cannot tell who"):
        assert run(means(tree()), in_turn, 4)[-1]["epsilon"] == spent(4 + 8 + 16)


def test_a_tree_resumes_in_a_process_that_has_no_types(tmp_path):
    process = means(tree())
    untyped = with_next(process, process.next)
    run(untyped, IN_TURN, 3, tmp_path)
    assert run(untyped, IN_TURN, 4, tmp_path)[-1]["epsilon"] == spent(1 + 1 + 1)


def test_chance_hides_nobody_from_any_noise_of_a_correlated_round():
    process = means(tree(), Private.gaussian_fixed(5.0, 10, 1.0), toeplitz())
    assert run(process, SOURCE.poisson_selection_fn(0.5), 1)[-1]["epsilon"] == spent(3)
    declared = tff.privacy.declare_sampling(IN_TURN, 0.01)
    assert run(process, declared, 1)[-1]["epsilon"] == spent(3)


def test_a_plan_for_independent_noise_does_not_lower_epsilon():
    plan = tff.privacy.epsilon_by_round(noise_multiplier=5.0, sampling_rate=1, delta=DELTA)
    assert run(means(tree()), listed(*[[0]] * 4), 4, epsilon_fn=plan)[-1]["epsilon"] == spent(28)


def test_an_adaptive_tree_is_charged_for_its_count_and_its_restarts():
    factory = Private.tree_adaptive(5.0, 10, None, 1.0, 2, 4, clipped_count_stddev=4.0)
    seen = run(means(factory), listed(*[[0]] * 6), 6)
    assert seen[-1]["epsilon"] == spent((2 + 4) + (4 + 8 + 16))


def test_two_calls_in_a_round_are_two_steps():
    process = means(tree())
    twice = with_next(process, lambda state, x: process.next(process.next(state, x)[0], x))
    assert run(twice, listed([0], [0]), 2)[-1]["epsilon"] == spent(28)


def test_a_stream_that_starts_anew_is_charged_anew(tmp_path):
    def restarting(seed):
        process = means(toeplitz(seed))
        return with_next(process, lambda _, cohort: process.next(process.initialize(), cohort))

    run(restarting(None), IN_TURN, 18, tmp_path)
    assert run(restarting(None), IN_TURN, 20, tmp_path)[-1]["epsilon"] == spent(20)
    with pytest.raises(ValueError, match="same seeded noise"):
        run(restarting(1), IN_TURN, 2)


@pytest.mark.parametrize("factory", [tree, toeplitz])
def test_a_stream_that_is_reused_changed_or_of_unknown_past_is_refused(factory):
    process, states = means(factory()), []

    def stuck(state, cohort):
        states.append(state)
        return process.next(states[:2][-1], cohort)

    def forgetful(state, cohort):
        ((own, mean),) = state
        stream = own.noise_stream._replace(memory=own.noise_stream.memory * 0)
        return process.next([(own._replace(noise_stream=stream), mean)], cohort)

    for number, function in [(3, stuck), (2, forgetful)]:
        with pytest.raises(ValueError, match=f"round {number}, correlated noise went on"):
            run(with_next(process, function), IN_TURN, 3)
    with pytest.raises(ValueError, match="round 1, correlated noise went on"):
        run(process, IN_TURN, 1, initial_state=states[1])


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("factory", [tree, toeplitz])
def test_a_resumed_run_remembers_its_noise_and_its_clients(tmp_path, factory, seed):
    cohorts = listed([0], [1], [2], [3], [1], [4], [1])
    whole = run(means(factory(seed)), cohorts, 7)
    run(means(factory(seed)), cohorts, 3, tmp_path, delta=None)
    rest = run(means(factory(seed)), cohorts, 7, tmp_path)
    for name in ["epsilon"] if seed is None else ["epsilon", "mean"]:
        assert [x[name] for x in rest] == [x[name] for x in whole[3:]]


def test_participation_matches_a_plain_count_through_any_number_of_resumes():
    random = np.random.default_rng(0)
    names = [*range(-50, 50), *(f"c{x}" for x in range(100)), 2**63, "\udcff"]
    for unnamed in (0, 0.1):
        seen, rounds = Participation(), collections.defaultdict(list)
        for number in range(60):
            chosen = [names[x] for x in random.permutation(len(names))[: random.integers(5)]]
            is_named = random.random() >= unnamed
            spelt = [str(x) if number % 2 else x for x in chosen]
            seen.add(spelt if is_named else None)
            for name in chosen if is_named else names:
                rounds[name].append(number)
            stored = json.dumps(seen.stored())
            seen = seen if number % 7 else Participation.from_stored(json.loads(stored))
            gaps = [gap for visits in rounds.values() for gap in np.diff(visits)]
            most = max(map(len, rounds.values()), default=0)
            assert seen.schedule == (number + 1, most, min(gaps, default=number + 1))


def test_the_record_takes_a_few_bytes_for_each_client():
    source = tff.program.ClientIdDataSource(range(50_000), seed=0)
    draw, seen = source.min_separation_selection_fn(1000, min_separation=10), Participation()
    for number in range(200):
        seen.add(draw(number))
        assert len(json.dumps(seen.stored())) < 4 * 50_000
    assert seen.schedule == (200, 4, 10)


def test_a_record_that_has_lost_its_streams_is_refused():
    span = {"noise_multiplier": 1, "sampling_rate": 1, "mechanism": "correlated", "rounds": 1}
    with pytest.raises(ValueError, match="damaged"):
        Record.from_stored(
            {"version": 1, "spans": [{**span, "is_observed": True}], "positions": {}}
        )


@pytest.mark.parametrize(
    ("population", "k", "apart"),
    [(1, 1, 1), (12, 3, 4), (50, 10, 4), (101, 3, 7), (1000, 7, 1), (2**62, 50, 1000)],
)
def test_cohorts_keep_their_distance_and_depend_only_on_seed_and_round(population, k, apart):
    def drawing(seed):
        source = tff.program.ClientIdDataSource(range(population), seed=seed)
        return source.min_separation_selection_fn(k, min_separation=apart)

    draw, last = drawing(5), {}
    for number in range(400):
        for client in draw(number):
            assert number - last.get(client, -apart) >= apart
            last[client] = number
    assert len(last) == min(population, 400 * k)
    assert drawing(5)(10**15) == draw(10**15)
    assert (drawing(6)(3) != draw(3)) == (population > 1)


def test_every_pair_of_clients_is_as_likely_in_a_cohort():
    sources = (tff.program.ClientIdDataSource(range(7), seed=seed) for seed in range(4200))
    drawn = (source.min_separation_selection_fn(2, min_separation=2)(3) for source in sources)
    counts = np.array(list(collections.Counter(map(tuple, drawn)).values()))
    assert len(counts) == 42
    assert np.square(counts - 100).sum() / 100 < 75


def test_a_separation_that_cannot_be_kept_is_refused():
    with pytest.raises(ValueError, match="min_separation: expected at most 4"):
        SOURCE.min_separation_selection_fn(10, min_separation=5)
    with pytest.raises(ValueError, match="listed 2 times"):
        tff.program.ClientIdDataSource(["a", "b", "a"]).min_separation_selection_fn(
            1, min_separation=2
        )


def keras_model(spec):
    keras = pytest.importorskip("keras")

    def model_fn():
        layer = keras.layers.Dense(1, kernel_initializer="zeros")
        network = keras.Sequential([keras.Input((1,)), layer])
        return tff.learning.models.from_keras_model(network, keras.losses.MeanSquaredError(), spec)

    return model_fn


def torch_model(spec):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return tff.learning.models.from_torch(torch.nn.Linear(1, 1), torch.nn.MSELoss(), spec)


def jax_model(spec):
    pytest.importorskip("jax")
    return tff.learning.models.from_jax(
        np.zeros(1, np.float32), lambda w, x: w * x, lambda a, b: ((a - b) ** 2).sum(-1), spec
    )


@pytest.mark.parametrize("model", [keras_model, torch_model, jax_model])
def test_a_model_trains_and_resumes_exactly(tmp_path, model):
    process = tff.learning.algorithms.build_unweighted_fed_avg(
        model(SOURCE.federated_type.member.element),
        tff.learning.optimizers.build_sgdm(0.1),
        model_aggregator=Private.tree_adaptive(5.0, 10, None, 0.1, 2, 8, 0.5, 0.2, 4.0, 1),
    )
    whole = run(process, IN_TURN, 7)
    run(process, IN_TURN, 5, tmp_path)
    rest = run(process, IN_TURN, 7, tmp_path)
    assert rest[-1]["client_work/train/loss"] == whole[-1]["client_work/train/loss"]
    assert rest[-1]["epsilon"] == whole[-1]["epsilon"] == spent(2 + 2 + 1)


def test_a_resume_with_another_plan_is_refused(tmp_path):
    run(means(toeplitz()), IN_TURN, 2, tmp_path)
    other = Private.buffered_toeplitz(5.0, 10, 1.0, rounds=100, min_separation=4)
    with pytest.raises(ValueError, match="noise_stream/parameters"):
        run(means(other), IN_TURN, 3, tmp_path)


def test_cohorts_are_as_the_format_says():
    def mix(state, index):
        word = (state + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return word ^ word >> 31

    def permuted(size, key, place):
        bits = max((size - 1).bit_length(), 8)
        widths, parts = [bits - bits // 2, bits // 2], list(divmod(place, 2 ** (bits // 2)))
        for j in range(8):
            parts[j % 2] ^= mix(mix(key, j), parts[1 - j % 2]) >> 64 - widths[j % 2]
        place = parts[0] << widths[1] | parts[1]
        return place if place < size else permuted(size, key, place)

    def word(a, d):
        total = (a + d) % 2**64
        return ((total << 23 | total >> 41) + a) % 2**64

    a, b, _, d = np.frombuffer(hashlib.sha256(b"fedcore-turns:2a:0").digest(), "<u8").tolist()
    u, v = word(a, d), word(a ^ d ^ b, ((d ^ b) << 45 | (d ^ b) >> 19) % 2**64)
    source = tff.program.ClientIdDataSource(range(1031), seed=42)
    for number in (0, 6, 1000):
        visit, group = divmod(number, 7)
        members = len(range(group, 1031, 7))
        sweep, turn = divmod(visit, members // 20)
        places = (permuted(members, mix(mix(v, group), sweep), turn * 20 + i) for i in range(20))
        expected = [permuted(1031, u, 7 * place + group) for place in places]
        assert source.min_separation_selection_fn(20, min_separation=7)(number) == expected
