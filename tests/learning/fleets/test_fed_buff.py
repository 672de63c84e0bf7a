"""FedBuff against the paper's loop, in which each client trains as soon as it starts."""

import collections

import numpy as np
import pytest

import fedcore as tff
from fedcore.learning.fleets import arrivals
from fedcore.simulation import Devices
from learning import eager
from learning.fleets.small_fleet import RATE, SGD, fall, kernel_of, population, run
from shorthand import needs_jax, using

build = tff.learning.algorithms.build_fed_buff
ROWS, SOURCE = population(12)
UNEQUAL = np.random.default_rng(1).lognormal(0, 1, 12)
TIED = 1.0 + np.arange(12) % 3
CORRELATED = tff.aggregators.DifferentiallyPrivateFactory.buffered_toeplitz(
    1.0, clients_per_round=3, clip=1.0, rounds=4, min_separation=2
)


def fed_buff(model=eager.Linear, devices=None, source=SOURCE, **options):
    options = {"buffer_size": 3, "concurrency": 7, **options}
    return build(model, SGD, devices=devices or Devices(UNEQUAL), data_source=source, **options)


@pytest.fixture
def starts(monkeypatch):
    """Each client that starts, with its end: chance decides those, so the oracle is told them."""
    noted, sorted_out = collections.deque(), arrivals.Arrivals._sorted_out

    def note(self, running, started, *rest):
        noted.extend(started[["client", "end"]].tolist())
        return sorted_out(self, running, started, *rest)

    monkeypatch.setattr(arrivals.Arrivals, "_sorted_out", note)
    return noted


def by_the_paper(starts, seconds, size=3, concurrency=7, *, fails=(), join=None, limit=np.inf):
    """After each step: the time, the weights, and the numbers that started and dropped out."""
    weights, step, now, at_work, buffer = np.zeros((3, 1)), 0, 0.0, [], []
    started = dropped = 0
    while True:
        while len(at_work) < concurrency and all(job[0] > now for job in at_work):
            client, end = starts.popleft()
            assert client not in [job[1] for job in at_work]
            whole = now + seconds[client]
            assert now < end < whole if client in fails else end == whole
            at_work.append((end, client, step, fall(weights, ROWS[client])))
            started += 1
        now, client, version, update = at_work.pop(np.argmin([job[0] for job in at_work]))
        if client in fails:
            dropped += 1
            continue
        buffer.append((update / np.sqrt(1 + step - version), len(ROWS[client][0])))
        if len(buffer) == size:
            updates, examples = zip(*buffer, strict=True)
            weights = weights - (join(updates, examples) if join else sum(updates) / size)
            step, buffer = step + 1, []
            at_work = [job for job in at_work if step - job[2] <= limit]
            yield now, weights, started, dropped
            started = dropped = 0


def assert_follows(process, oracle, steps=12):
    state, total = process.initialize(), 0
    for _ in range(steps):
        state, metrics = process.next(state)
        now, weights, started, dropped = next(oracle)
        np.testing.assert_allclose(kernel_of(process, state), weights, atol=2e-5)
        counts = metrics["devices"]
        total += counts["bytes_down"] + counts["bytes_up"]
        assert (metrics["simulated_seconds"], metrics["simulated_bytes"]) == (now, total)
        assert (counts["started"], counts["dropped"]) == (started, dropped)


@pytest.mark.parametrize("seconds", [UNEQUAL, TIED], ids=["unequal", "tied"])
@pytest.mark.parametrize(("size", "concurrency"), [(3, 7), (1, 12), (5, 2), (4, 11)])
def test_the_papers_rule(starts, seconds, size, concurrency):
    devices = Devices(seconds, dropout=np.arange(12) < 2)
    process = fed_buff(devices=devices, buffer_size=size, concurrency=concurrency)
    assert_follows(process, by_the_paper(starts, seconds, size, concurrency, fails=(0, 1)))


@pytest.mark.parametrize("limit", [0, 2])
def test_stale_clients_are_stopped(starts, limit):
    assert_follows(fed_buff(max_staleness=limit), by_the_paper(starts, UNEQUAL, limit=limit))


def test_a_schedule_sets_the_clients_rate(starts):
    options = {"buffer_size": 3, "concurrency": 7, "client_learning_rate_fn": lambda number: RATE}
    other = tff.learning.optimizers.build_sgdm(9.0)
    process = build(eager.Linear, other, devices=Devices(UNEQUAL), data_source=SOURCE, **options)
    assert_follows(process, by_the_paper(starts, UNEQUAL), 4)


def clipped_mean(updates, examples):
    return np.mean([x * min(1, 0.1 / np.linalg.norm(x)) for x in updates], 0)


def with_momentum(velocity):
    def join(updates, examples):
        velocity[:] = 0.9 * velocity + np.mean(updates, 0)
        return 0.5 * velocity

    return join


@pytest.mark.parametrize(
    ("options", "join"),
    [
        ({"model_aggregator": tff.aggregators.MedianFactory()}, lambda x, _: np.median(x, 0)),
        (
            {
                "model_aggregator": tff.aggregators.clipping_factory(
                    0.1, tff.aggregators.MeanFactory()
                )
            },
            clipped_mean,
        ),
        (
            {"model_aggregator": tff.learning.secure_aggregator(zeroing=False, clipping=False)},
            None,
        ),
        (
            {"client_weighting": tff.learning.ClientWeighting.NUM_EXAMPLES},
            lambda x, examples: np.average(x, 0, examples),
        ),
        (
            {"server_optimizer_fn": tff.learning.optimizers.build_sgdm(0.5, 0.9)},
            with_momentum(np.zeros((3, 1))),
        ),
    ],
    ids=["median", "clipped", "secure", "by_examples", "momentum"],
)
def test_other_ways_to_join_a_buffer(starts, options, join):
    with using():
        assert_follows(fed_buff(**options), by_the_paper(starts, UNEQUAL, join=join), 6)


def in_torch():
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(3, 1)
    for weight in module.parameters():
        torch.nn.init.zeros_(weight)
    module.bias.requires_grad_(False)
    return tff.learning.models.from_torch(module, torch.nn.MSELoss(), eager.Linear.data_type)


def in_jax():
    first = {"kernel": np.zeros((3, 1), np.float32)}
    return tff.learning.models.from_jax(
        first, lambda w, x: x @ w["kernel"], lambda a, b: (a - b) ** 2, eager.Linear.data_type
    )


def in_keras():
    from learning import linear

    return linear.model_fn


@pytest.mark.parametrize("make", [in_torch, pytest.param(in_jax, marks=needs_jax), in_keras])
def test_every_framework(starts, make):
    process = fed_buff(make())
    assert_follows(process, by_the_paper(starts, UNEQUAL))
    counts = process.next(process.initialize()).metrics["devices"]
    assert (counts["bytes_down"], counts["bytes_up"]) == (12 * counts["started"], 12 * 3)


def test_a_source_of_keras_datasets(starts):
    from learning import linear

    source = tff.program.DatasetDataSource(linear.datasets(ROWS), seed=0)
    assert_follows(fed_buff(in_keras(), source=source), by_the_paper(starts, UNEQUAL), 4)


def test_stale_statistics_do_not_overshoot():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(1, momentum=0.9), torch.nn.Linear(1, 1))
    x = np.tile(np.float32([[4.9], [5.1]]), (12, 1))
    data = tff.simulation.datasets.ClientData.from_arrays((x, x), np.arange(24) // 2)
    source = data.as_data_source(2, seed=0)
    model = tff.learning.models.from_torch(module, torch.nn.MSELoss(), source.federated_type.member)
    process = fed_buff(model, source=source, buffer_size=1)
    state = process.initialize()
    for step in range(1, 6):
        state, metrics = process.next(state)
        found, left = state.global_model_weights.non_trainable, 0.1**step
        np.testing.assert_allclose(found["0.running_mean"], 5 - 5 * left, rtol=1e-5)
        np.testing.assert_allclose(found["0.running_var"], 0.02 + 0.98 * left, rtol=1e-4)
    assert metrics["devices"]["bytes_up"] == 4 * 4 + 2 * 4 + 8


def test_an_update_that_is_not_finite_is_left_out():
    x = np.float32([[1, 0, 0], [np.nan] * 3, [0, 1, 0]])
    data = tff.simulation.datasets.ClientData.from_arrays((x, np.ones_like(x[:, :1])), range(3))
    process = fed_buff(devices=Devices(1), source=data.as_data_source(2), concurrency=3)
    with pytest.warns(match="dropped the updates of 1"):
        state, _ = process.next(process.initialize())
    np.testing.assert_allclose(kernel_of(process, state).ravel(), [0.05, 0.05, 0], rtol=1e-6)


@pytest.mark.parametrize("concurrency", [1, 3], ids=["redrawn", "by_turns"])
def test_clients_come_by_their_availability_and_drop_out_by_their_chance(concurrency):
    # The last two never end, once they have started.
    devices = Devices([1, 1, 1, 1e9, 1e9], [0.1, 0.3, 0, 1, 1], [0.5, 0, 0, 0, 0])
    if concurrency == 1:
        devices = Devices(1, [0.1, 0.3, 0, 0, 0], devices.dropout)
    schedule = arrivals.Arrivals(devices, 5, 7000, concurrency, None)
    buffer = schedule.fill(np.empty(0, arrivals.JOB), 0.0, 0, np.random.default_rng(0))
    counts = [*np.bincount(buffer.jobs["client"]), buffer.turnout.dropped, buffer.seconds]
    np.testing.assert_allclose(counts, [1000, 6000, 1000, 7500], rtol=0.1)


def test_a_resumed_run_is_the_same_and_a_state_can_be_used_twice(tmp_path):
    def again():
        devices = Devices(UNEQUAL, lambda rng, n: rng.random(n), 0.2, seed=3)
        source = population(12)[1]
        adam = tff.learning.optimizers.build_adam(0.1)
        return fed_buff(devices=devices, source=source, server_optimizer_fn=adam)

    whole, expected = run(again(), None, 10)
    seen = []
    for rounds in (0, 4, 10):
        manager = tff.program.FileProgramStateManager(tmp_path)
        state, more = run(process := again(), None, rounds, program_state_manager=manager)
        seen += more
    assert seen == expected
    assert np.array_equal(kernel_of(process, state), kernel_of(process, whole))
    assert process.next(state).metrics == process.next(state).metrics
    with pytest.raises(ValueError, match="the 12 clients that the run began with, found 13"):
        fed_buff(devices=Devices(1), source=population(13)[1]).next(state)


def test_new_weights_reach_only_the_clients_that_start_later():
    process = fed_buff(
        devices=Devices([2, 3]),
        source=population(2)[1],
        buffer_size=1,
        concurrency=2,
        staleness_weight=lambda staleness: 0.25 if staleness else 1,
    )
    rows, ones = population(2)[0], np.ones((3, 1), np.float32)
    state = process.next(process.initialize()).state
    state = process.set_model_weights(state, eager.ModelWeights([ones], [0]))
    state, metrics = process.next(process.set_hparams(state, process.get_hparams(state)))
    expected = ones - 0.25 * fall(0 * ones, rows[1])
    assert metrics["devices"]["staleness"] == 1
    found = kernel_of(process, process.next(state).state)
    np.testing.assert_allclose(found, expected - 0.25 * fall(ones, rows[0]), rtol=1e-5)


def test_only_the_versions_that_are_awaited_are_held():
    process = fed_buff(
        devices=Devices(lambda rng, n: rng.uniform(1, 2, n), population=2000),
        source=population(2000)[1],
        buffer_size=50,
        concurrency=200,
    )
    state, _ = run(process, None, 20)
    assert len(state.running.jobs) == 199 and len(state.running.weights) <= 6


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"buffer_size": 0}, "buffer_size: expected at least 1"),
        ({"concurrency": 13}, "concurrency: expected at most the 12 clients"),
        ({"devices": Devices(1, np.arange(12) < 5)}, "at most the 5 clients that are ever"),
        ({"devices": Devices(1, dropout=1)}, "devices: expected one that can report"),
        ({"devices": Devices([1, 2])}, "devices: expected one for each of the data's 12 clients"),
        ({"devices": 3}, "devices: expected an instance of Devices"),
        ({"source": ROWS}, "data_source: expected one from"),
        ({"model_aggregator": tff.learning.dp_aggregator(0.1, 100)}, "one that is not private"),
        ({"model_aggregator": CORRELATED}, "one that is not private"),
        ({"client_learning_rate_fn": 0.1}, "client_learning_rate_fn: expected a function"),
        ({"staleness_weight": lambda staleness: -1}, r"staleness_weight\(0\): expected a number"),
    ],
)
def test_refusals(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        run(fed_buff(**options), None, 1)
