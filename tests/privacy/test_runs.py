"""The epsilon that the loop reports, against `dp-accounting` given what the run really did."""

import asyncio
import functools
import hashlib
import math
import shutil
import types

import dp_accounting
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import fedcore as tff
from fedcore import aggregators as agg
from fedcore.privacy import declare_sampling, epsilon_by_round, observing
from fedcore.privacy.record import Record
from privacy.runs import DATA, FIXTURES, SOURCE, STORED, Private, epsilons, fed_avg, model_fn

DELTA, SCALAR = 1e-5, tff.TensorType(np.float32)
HALF = SOURCE.poisson_selection_fn(0.5)
POSITIONS = {hashlib.sha256(b"fedcore-poisson-stream:0").hexdigest()[:16]: 2}


@pytest.fixture(autouse=True)
def secure_sums():
    with tff.framework.get_context_stack().install(tff.backends.test.local_context()):
        yield


@functools.cache
def spent(*spans, accountant=dp_accounting.rdp.RdpAccountant):
    """For (multiplier, rate, rounds) in turn."""
    account = accountant()
    for multiplier, rate, rounds in spans:
        noise = dp_accounting.GaussianDpEvent(multiplier)
        account.compose(dp_accounting.PoissonSampledDpEvent(rate, noise), rounds)
    return pytest.approx(account.get_epsilon(DELTA), rel=1e-4)


def claim(multiplier, rate):
    return epsilon_by_round(noise_multiplier=multiplier, sampling_rate=rate, delta=DELTA)


def adding(*factories, kind=SOURCE.federated_type):
    """A process that adds up aggregates of the clients' counts of batches, or of their ids."""
    parts = [
        factory.create(*[SCALAR] * (1 + isinstance(factory, agg.WeightedAggregationFactory)))
        for factory in factories
    ]

    @tff.tensorflow.computation(kind.member)
    def measure(data):
        return data.reduce(0.0, lambda n, _: n + 1) if hasattr(data, "reduce") else 1.0

    @tff.federated_computation
    def initialize():
        total = tff.federated_value(0.0, tff.SERVER)
        return tff.federated_zip({"total": total, "parts": [p.initialize() for p in parts]})

    @tff.federated_computation(initialize.type_signature.result, kind)
    def step(state, data):
        value = tff.federated_map(measure, data)
        pairs = zip(parts, state.parts, strict=True)
        outputs = [p.next(own, *[value] * (1 + p.is_weighted)) for p, own in pairs]
        terms = [state.total, *(output.result for output in outputs)]
        total = tff.federated_map(tff.tensorflow.computation(lambda x: sum(x)), terms)
        state = tff.federated_zip({"total": total, "parts": [output.state for output in outputs]})
        return state, {"exact": tff.federated_sum(value)}

    return tff.templates.IterativeProcess(initialize, step)


def gaussian(multiplier=2.0, **options):
    return Private.gaussian_fixed(multiplier, 20, 1.0, **options)


def last(process, cohorts=HALF, rounds=2, **options):
    return epsilons(
        process, cohorts, rounds, **({} if "epsilon_fn" in options else {"delta": DELTA}), **options
    )[-1]


@pytest.fixture(scope="module")
def plain():
    return adding(gaussian())


class Own(agg.UnweightedAggregationFactory):
    """Its multiplier halves in each round. Its measurement may go back to the clients."""

    def __init__(self, feeds_back=False):
        self.feeds_back = feeds_back

    def create(self, value_type):
        first = tff.federated_computation(lambda: tff.federated_value(4.0, tff.SERVER))
        clip = tff.tensorflow.computation(lambda x, shift: tf.clip_by_value(x - shift, -1, 1))
        noisy = tff.tensorflow.computation(lambda x, z: (x + z * tf.random.normal([]), z / 2))

        @tff.federated_computation(
            first.type_signature.result, tff.FederatedType(SCALAR, tff.CLIENTS)
        )
        def step(state, value):
            shift = tff.federated_broadcast(tff.federated_mean(value) if self.feeds_back else state)
            total = tff.federated_sum(tff.federated_map(clip, (value, shift)))
            result, after = agg.declare_noise(tff.federated_map(noisy, (total, state)), state)
            return tff.templates.MeasuredProcessOutput(after, result, total)

        return tff.templates.AggregationProcess(first, step)


def private_median():
    return agg.PrivateQuantileEstimationProcess(1.0, 0.5, 0.2, 1.0, 20)


@pytest.mark.parametrize(
    ("factories", "multiplier"),
    [
        (lambda: [tff.learning.dp_aggregator(1.3, 40)], 1.3),
        (lambda: [agg.clipping_factory(0.5, agg.concat_factory(gaussian()))], 2),
        (lambda: [gaussian(record_aggregation_factory=agg.SecureSumFactory(1.0))], 2),
        (lambda: [gaussian(3.0, seed=0), gaussian(4.0, seed=1)], 2.4),
        (lambda: [agg.zeroing_factory(private_median(), gaussian())], 2 / math.sqrt(2)),
    ],
)
def test_delta_alone_gives_the_epsilon_of_the_noise(factories, multiplier):
    found = epsilons(adding(*factories()), HALF, 2, delta=DELTA)
    assert found == [spent((multiplier, 0.5, rounds)) for rounds in (1, 2)]


@pytest.mark.slow
def test_mime_lite_is_one_gaussian():
    process = tff.learning.algorithms.build_unweighted_mime_lite(
        model_fn,
        tff.learning.optimizers.build_sgdm(0.1, momentum=0.9),
        model_aggregator=gaussian(),
        full_gradient_aggregator=gaussian(),
    )
    assert last(process) == spent((math.sqrt(2), 0.5, 2))
    with pytest.raises(ValueError, match=r"noise_multiplier: expected 1\.41421"):
        last(process, epsilon_fn=claim(2.0, 0.5))


@pytest.mark.slow
@pytest.mark.parametrize("accountant", ["rdp", "pld"])
def test_a_factory_of_the_users_own_declares_each_rounds_noise(accountant):
    library = {"rdp": dp_accounting.rdp.RdpAccountant, "pld": dp_accounting.pld.PLDAccountant}
    expected = spent((4, 0.5, 1), (2, 0.5, 1), accountant=library[accountant])
    assert last(adding(Own()), accountant=accountant) == expected


def test_distributed_noise_costs_a_little_more_than_gaussian():
    found = last(adding(tff.learning.ddp_secure_aggregator(2.0, 40)), accountant="pld")
    assert claim(2.0, 0.5)(2) < found < claim(1.9, 0.5)(2)


@pytest.mark.parametrize(
    ("factories", "reason"),
    [
        (lambda: [agg.SumFactory()], "no private aggregator"),
        (lambda: [gaussian(0.0)], "no private aggregator"),
        (lambda: [gaussian(), agg.SumFactory()], "state's total was learnt"),
        (lambda: [agg.MeanFactory(gaussian())], "state's total was learnt"),
        (lambda: [agg.UnweightedMeanFactory(gaussian())], "state's total was learnt"),
        (lambda: [gaussian(record_aggregation_factory=agg.MedianFactory())], "was learnt"),
        (
            lambda: [agg.zeroing_factory(private_median().no_noise(1.0, 0.5, 0.2), gaussian())],
            "zeroing_norm",
        ),
        (lambda: [Own(feeds_back=True)], "was learnt"),
        (lambda: [gaussian(seed=0)] * 2, "same seeded noise"),
    ],
)
def test_a_run_without_a_bound_is_refused(factories, reason):
    with pytest.raises(ValueError, match=f"no finite epsilon: in round 1, .*{reason}"):
        last(adding(*factories()))


def test_python_between_the_calls_is_followed(plain):
    def wrapped(step):
        return types.SimpleNamespace(initialize=plain.initialize, next=step)

    def leaking(state, cohort):
        state, metrics = plain.next(state, cohort)
        return {**state, "total": state["total"] + metrics["exact"]}, {}

    twice = wrapped(lambda state, cohort: plain.next(plain.next(state, cohort)[0], cohort))
    assert last(twice) == spent((math.sqrt(2), 0.5, 2))
    assert last(wrapped(lambda state, cohort: plain.next(state, cohort[1:]))) == spent((2, 1, 2))
    for step in (leaking, lambda state, cohort: plain.next(leaking(state, cohort)[0], cohort)):
        with pytest.raises(ValueError, match="was learnt from the clients without noise"):
            last(wrapped(step))


IDS = tff.program.ClientIdDataSource(range(40)).poisson_selection_fn(0.5)


def changed_in_place(number):
    cohort = HALF(number)
    del cohort[0]
    return cohort


@pytest.mark.parametrize(
    ("cohorts", "rates"),
    [
        (lambda n: HALF(n + 7), (0.5, 0.5)),
        (lambda n: [dataset.take(1) for dataset in HALF(n)], (0.5, 0.5)),
        (lambda n: [DATA.create_tf_dataset_for_client(i).batch(1) for i in IDS(n)], (0.5, 0.5)),
        (lambda n: [DATA.dataset_computation(i).batch(1) for i in IDS(n)], (0.5, 0.5)),
        (lambda n: SOURCE.poisson_selection_fn(n / 4)(n), (0.25, 0.5)),
        (declare_sampling(lambda n: list(SOURCE.cohort([n])), 0.1), (0.1, 0.1)),
        (lambda n: HALF(1), (0.5, 1)),
        (lambda n: HALF(n)[:5], (1, 1)),
        (changed_in_place, (1, 1)),
        (lambda n: max(HALF(2 * n), HALF(2 * n + 1), key=len), (1, 1)),
        (lambda n: SOURCE.cohort(DATA.client_ids[: len(HALF(n))]), (1, 1)),
        (SOURCE.selection_fn(4), (1, 1)),
    ],
)
def test_only_a_whole_new_draw_amplifies(plain, cohorts, rates):
    assert last(plain, cohorts) == spent(*((2, rate, 1) for rate in rates))


@pytest.mark.parametrize(
    "source",
    [
        tff.program.ClientIdDataSource(range(30), seed=0),
        tff.program.ClientIdDataSource([f"é{n}" for n in range(30)], seed=0),
        tff.program.DatasetDataSource([tf.data.Dataset.range(1) for _ in range(30)], seed=0),
    ],
)
def test_each_source_tells_of_its_draws_also_of_empty_ones(source):
    process, cohorts = (
        adding(gaussian(), kind=source.federated_type),
        source.poisson_selection_fn(0.03),
    )
    assert {bool(cohorts(number)) for number in range(1, 9)} == {False, True}
    assert last(process, cohorts, 8) == spent((2, 0.03, 8))


def test_a_claim_is_held_to_the_run(plain):
    true = claim(2.0, 0.5)
    assert last(plain, epsilon_fn=true) == last(plain, epsilon_fn=lambda n: true(n)) == true(2)
    assert epsilons(plain, HALF, 1, epsilon_fn=lambda n: 50, delta=DELTA) == [50]
    for options, message in [
        (
            {"epsilon_fn": claim(3.0, 0.5)},
            "epsilon_fn, noise_multiplier: expected 2, which round 1",
        ),
        ({"epsilon_fn": lambda n: claim(2.0, 0.1)(n)}, r"sampling_rate: expected 0\.5"),
        ({"epsilon_fn": lambda n: true(n - 1)}, "epsilon_fn: expected an epsilon of at least"),
        ({"epsilon_fn": lambda n: 0.1, "delta": DELTA}, "expected an epsilon of at least"),
        ({"epsilon_fn": lambda n: 0.1}, "delta: expected a number, to check"),
        ({"epsilon_fn": true, "delta": 0.1}, "delta: expected that of epsilon_fn"),
        ({"delta": 2}, "delta: expected a number between"),
    ]:
        with pytest.raises(ValueError, match=message):
            epsilons(plain, HALF, 1, **options)


def test_the_record_outlives_a_resume(plain, tmp_path):
    epsilons(plain, HALF, 2, tmp_path)
    quarter = SOURCE.poisson_selection_fn(0.25)
    with pytest.raises(ValueError, match=r"sampling_rate: expected 0\.5, which round 1 had"):
        last(plain, quarter, 3, folder=tmp_path, epsilon_fn=claim(2.0, 0.25))
    assert last(plain, quarter, 3, folder=tmp_path) == spent((2, 0.5, 2), (2, 0.25, 1))
    again = last(plain, lambda n: quarter(3), 4, folder=tmp_path)
    assert again == spent((2, 0.5, 2), (2, 0.25, 1), (2, 1, 1))

    states = tff.program.FileProgramStateManager(tmp_path)
    asyncio.run(states.load(2, plain.initialize()))
    span = {"noise_multiplier": 2.0, "sampling_rate": 0.5, "mechanism": "gaussian", "rounds": 2}
    stored = {"version": 1, "spans": [span | {"is_observed": True}], "positions": POSITIONS}
    assert states.get_notes()["privacy"] == stored
    with pytest.raises(ValueError, match="expected version 1 or 2, found 3"):
        Record.from_stored(stored | {"version": 3})
    with pytest.raises(ValueError, match="is damaged"):
        Record.from_stored(stored | {"spans": [span]})


@pytest.mark.slow
@pytest.mark.parametrize("name", STORED)
def test_the_last_releases_checkpoints_resume_and_are_not_understated(tmp_path, name):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "run")
    with pytest.raises(ValueError, match=r"stddev: expected [0-9.]+, found"):
        last(fed_avg(STORED[name](3.0)), rounds=3, folder=folder)
    process = fed_avg(STORED[name](2.0))
    with pytest.warns(UserWarning, match="no record of 2 of its rounds"):
        last(process, rounds=3, folder=folder)
    found = last(process, rounds=4, folder=folder)
    assert found == (spent((2, 1, 2), (2, 0.5, 2)) if name == "fixed" else math.inf)


def test_an_old_checkpoint_alone_keeps_its_settings_and_can_be_vouched_for(tmp_path):
    shutil.copy(FIXTURES / "fixed/program_state_2.npz", tmp_path)
    with pytest.raises(ValueError, match=r"(?s)learning_rate: expected 0\.1.*stddev: expected 2"):
        last(fed_avg(STORED["fixed"](3.0), rate=0.2), rounds=3, folder=tmp_path)
    process, vouched = fed_avg(STORED["fixed"](2.0)), declare_sampling(HALF, 0.5)
    found = last(process, vouched, 3, folder=tmp_path, epsilon_fn=claim(2.0, 0.5))
    assert found == spent((2, 0.5, 3))


@pytest.mark.filterwarnings("ignore:A private round was given the same client")
def test_a_repeat_is_left_out_or_else_refused(plain):
    assert last(plain, DATA.as_data_source(1, seed=0).selection_fn(30)) == spent((2, 1, 2))
    ids = tff.program.ClientIdDataSource(range(40), seed=0)
    by_id, sample = (
        adding(gaussian(), kind=ids.federated_type),
        tff.simulation.build_uniform_sampling_fn(range(40), True, 0),
    )
    for cohorts in (ids.selection_fn(30), lambda number: sample(number, 30)):
        with pytest.raises(ValueError, match="a client was drawn twice"):
            last(by_id, cohorts)


def test_training_with_empty_rounds_and_dropped_clients_is_accounted_for():
    rows = np.float32([[1], [np.nan], [2]])
    data = tff.simulation.datasets.ClientData.from_arrays((rows, np.ones_like(rows)), np.arange(3))
    cohorts = data.as_data_source(1, seed=0).poisson_selection_fn(0.3)
    assert {(), (1,)} <= {tuple(cohorts(number).client_ids) for number in range(1, 13)}
    with pytest.warns(RuntimeWarning, match="dropped"):
        found = last(fed_avg(tff.learning.dp_aggregator(2.0, 40)), cohorts, 12)
    assert found == spent((2, 0.3, 12))


def test_an_array_that_python_changes_in_place_is_followed():
    def step(state, cohort):
        state, metrics = training.next(state, cohort)
        state.global_model_weights.trainable[0][...] += metrics["client_work"]["train"]["loss"]
        return state, metrics

    training = fed_avg(gaussian())
    with pytest.raises(ValueError, match=r"trainable\[0\] was learnt"):
        last(types.SimpleNamespace(initialize=training.initialize, next=step))


@pytest.mark.filterwarnings("ignore:A private round was given the same client")
def test_a_client_that_is_listed_thrice_has_three_chances(plain):
    datasets = tff.program.DatasetDataSource([*SOURCE.cohort([0, 0, 0, 1, 2])], seed=0)
    assert last(plain, datasets.poisson_selection_fn(0.5), 4) == spent((2, 0.875, 4))
    ids = tff.program.ClientIdDataSource(list("00012"), seed=0).poisson_selection_fn(0.1)
    by_id = adding(gaussian(), kind=tff.FederatedType(np.str_, tff.CLIENTS))
    assert last(by_id, ids) == spent((2, 0.271, 2))


@pytest.mark.parametrize("bounds", [(9.0, 5.0), (3e9,)])
def test_a_secure_sum_that_lengthens_updates_is_charged_for_it(bounds):
    secure = agg.SecureSumFactory(*bounds)
    alone = secure.create(SCALAR)
    moved = alone.next(alone.initialize(), [1.0]).result
    assert moved > 1.3
    found = last(adding(gaussian(record_aggregation_factory=secure)))
    assert claim(2 / moved, 0.5)(2) < found < claim(1.5 / moved, 0.5)(2)


class WithoutNotes(tff.program.ProgramStateManager):
    def __init__(self):
        self.states = {}

    async def get_versions(self):
        return sorted(self.states) or None

    async def load(self, version, structure):
        return self.states[version]

    async def save(self, program_state, version):
        self.states[version] = program_state


@pytest.mark.parametrize(
    ("factory", "multiplier"),
    [
        (lambda: tff.learning.dp_aggregator(2.0, 40), 2),
        (lambda: agg.zeroing_factory(private_median(), gaussian()), math.sqrt(2)),
        (Own, 0),
    ],
)
def test_rounds_without_a_record_cost_what_the_state_shows(factory, multiplier):
    process, kept = adding(factory()), tff.program.MemoryReleaseManager()
    options = {"program_state_manager": WithoutNotes(), "metrics_managers": [kept], "delta": DELTA}
    tff.simulation.run_training_process(process, HALF, 2, **options)
    with pytest.warns(UserWarning, match="no record of 2 of its rounds"):
        tff.simulation.run_training_process(process, HALF, 3, **options)
    assert kept.values()[3]["epsilon"] == spent((multiplier, 1, 2), (multiplier, 0.5, 1))


def test_an_old_checkpoint_alone_keeps_its_clip(tmp_path):
    shutil.copy(FIXTURES / "fixed/program_state_2.npz", tmp_path)
    with pytest.raises(ValueError, match="l2_norm_clip: expected 1"):
        last(fed_avg(Private.gaussian_fixed(4.0, 20, 0.5, seed=1)), rounds=3, folder=tmp_path)


def test_distributed_noise_is_charged_at_least_its_exact_divergences():
    process = tff.learning.ddp_secure_aggregator(2.0, 40, 9, zeroing=False).create(SCALAR)
    state, calls = process.initialize(), []
    with observing.listening(calls.append):
        process.next(state, [0.0])
    charged = next(n.multiplier for n in calls[-1].noises if n.mechanism == "skellam")
    query = state[0][0]["inner_agg"]["inner_agg_process"].query_state
    variance, shift = 40 * float(query.local_stddev) ** 2, int(query.l2_norm_bound)
    totals = np.arange(-40, 41)
    without, with_one = (scipy.special.ive(totals - moved, variance) for moved in (0, shift))
    for order in (2, 3, 8):
        exact = math.log(np.sum(without * (with_one / without) ** order)) / (order - 1)
        assert 0 < exact <= order / charged**2 / 2
