"""Private aggregators with a seed, and with a client that comes twice."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import fedcore as tff
from aggregators.running import create
from fedcore.aggregators import DifferentiallyPrivateFactory as Private
from fedcore.aggregators import PrivateQuantileEstimationProcess

SIZE = 4096
FACTORIES = {
    "fixed": lambda **seed: Private.gaussian_fixed(1.0, 40, 0.1, **seed),
    "adaptive": lambda **seed: tff.learning.dp_aggregator(1.0, 40, **seed),
    "distributed": lambda **seed: tff.learning.ddp_secure_aggregator(
        1.0, 40, zeroing=False, **seed
    ),
}


def rounds(process, state, values, count):
    outputs = []
    for _ in range(count):
        outputs.append(process.next(state, values))
        state = outputs[-1].state
    return outputs


@pytest.mark.parametrize("name", FACTORIES)
def test_a_seed_repeats_a_run_and_resumes_it(name):
    values = np.random.default_rng(0).normal(0, 1e-4, (40, SIZE)).astype(np.float32)
    first, again, other = (create(FACTORIES[name](seed=s), shape=[SIZE]) for s in (7, 7, 8))
    run = rounds(first, first.initialize(), values, 3)
    np.testing.assert_equal(again.initialize(), first.initialize())
    np.testing.assert_equal(rounds(again, run[0].state, values, 2)[-1].result, run[2].result)

    # The clip of 0.1 times the multiplier, over 40 clients. The adaptive ones pay for their count.
    stddev = 0.1 / 40 * (1 if name == "fixed" else (1 - 1 / 16) ** -0.5)
    noises = [o.result - values.mean(0) for o in [*run, other.next(other.initialize(), values)]]
    assert stats.kstest(noises[0] / stddev, "norm").pvalue > 1e-3
    assert np.abs(np.corrcoef(noises) - np.eye(4)).max() < 0.07


def test_each_tensor_has_noise_of_its_own_even_without_clients():
    process = FACTORIES["fixed"](seed=0).create(tff.to_type([(np.float32, [SIZE])] * 3))
    draws = process.next(process.initialize(), []).result
    assert np.abs(np.corrcoef(draws) - np.eye(3)).max() < 0.07


def test_a_seeded_quantile_repeats():
    def estimates(seed):
        process = PrivateQuantileEstimationProcess(1.0, 0.5, 1.0, 5.0, 100, seed=seed)
        states = [process.initialize()]
        for _ in range(3):
            states.append(process.next(states[-1], []))
        return np.diff(np.log([process.report(state) for state in states])).tolist()

    assert estimates(1) == estimates(1) != estimates(2)
    assert np.ptp(estimates(1)) > 1e-3


@pytest.mark.parametrize(("seed", "error"), [(-1, ValueError), (1.5, TypeError), (True, TypeError)])
def test_a_bad_seed_is_named(seed, error):
    with pytest.raises(error, match="seed: expected"):
        Private.gaussian_fixed(1.0, 1, 1.0, seed=seed)


def private_total(factory, kind):
    process = factory.create(tff.TensorType(np.float32))
    total = tff.tensorflow.computation(lambda d: d.reduce(0.0, lambda s, x: s + x[0]), kind.member)

    @tff.federated_computation(kind)
    def one_round(data):
        return process.next(process.initialize(), tff.federated_map(total, data)).result

    return one_round


@pytest.mark.parametrize("multiplier", [0.0, 1.0])
def test_a_client_that_comes_twice_counts_once(multiplier):
    data = tff.simulation.datasets.ClientData.from_arrays(np.float32([1, 2, 3]), [0, 1, 2])
    source = data.as_data_source(1)
    factory = Private.gaussian_fixed(multiplier, 1, 9.0, seed=0)
    one_round = private_total(factory, source.federated_type)
    noise = one_round(source.cohort([]))
    own = [tf.data.Dataset.from_tensor_slices([x]) for x in (3.0, 2.0)]
    tff.program.DatasetDataSource(own)
    batched = [dataset.batch(1) for dataset in own]
    made = [data.create_tf_dataset_for_client(data.client_ids[i]).batch(1) for i in (2, 1, 2)]
    for cohort in (
        source.cohort([2, 1, 2]),
        [*batched, batched[0]],
        [*batched, own[0].batch(1)],
        made,
    ):
        with pytest.warns(RuntimeWarning, match=r"counts it once \(1 of its 3"):
            assert one_round(cohort) - noise == pytest.approx(5)
        assert one_round(cohort[:2]) - noise == pytest.approx(5)


def test_one_id_in_two_data_sets_is_refused():
    kinds = tff.simulation.datasets
    arrays = kinds.ClientData.from_arrays(np.float32([1, 2]), ["a", "b"])
    toy = kinds.TestClientData({"a": [3.0]})
    source = arrays.preprocess(lambda rows: rows.take(1)).as_data_source(1)
    one_round = private_total(Private.gaussian_fixed(0.0, 1, 9.0), source.federated_type)
    with pytest.raises(ValueError, match=r"Clients 0 and 2 .* the id 'a', in two `ClientData`"):
        one_round(source.cohort(["a", "b"]) + toy.as_data_source(1).cohort(["a"]))
    with pytest.warns(RuntimeWarning, match="counts it once"):
        assert one_round(source.cohort(["a", "b"]) + arrays.as_data_source(1).cohort(["a"])) == 3


def test_a_repeat_leaves_every_part_of_the_argument_and_gets_the_first_ones_result():
    process = create(Private.gaussian_fixed(0.0, 1, 1000.0))
    rows = tff.FederatedType(tff.SequenceType(np.float32), tff.CLIENTS)
    add = tff.tensorflow.computation(
        lambda own, public, listed, factor: (
            factor * sum(d.reduce(0.0, tf.add) for d in (own, public, listed))
        )
    )

    @tff.federated_computation(rows, rows, rows, tff.FederatedType(np.float32, tff.CLIENTS))
    def one_round(*parts):
        values = tff.federated_map(add, parts)
        return process.next(process.initialize(), values).result, values

    a, b, public = (tf.data.Dataset.from_tensors(x) for x in (1.0, 2.0, 10.0))
    with pytest.warns(RuntimeWarning, match="counts it once"):
        total, each = one_round([a, a, b], [public] * 3, [[0.0], [7.0], [3.0]], [1.0, 5.0, 2.0])
    assert (total, each) == (41, [11, 11, 30])


@pytest.mark.parametrize("ids", [["ab", "c", "ab"], [2, 1, 2]])
def test_an_id_that_comes_twice_counts_once(ids):
    process, is_text = create(Private.gaussian_fixed(0.0, 1, 9.0)), isinstance(ids[0], str)
    rows = tff.tensorflow.computation(
        lambda name: tf.data.Dataset.from_tensors(tf.strings.length(name) if is_text else name)
    )
    total = tff.tensorflow.computation(lambda d: tf.cast(d.reduce(0, tf.add), tf.float32))

    @tff.federated_computation(tff.FederatedType(np.str_ if is_text else np.int32, tff.CLIENTS))
    def one_round(ids):
        values = tff.federated_map(total, tff.federated_map(rows, ids))
        return process.next(process.initialize(), values).result

    with pytest.warns(RuntimeWarning, match="counts it once"):
        assert one_round(ids) == 3


@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.parametrize("size", [4, SIZE])
def test_a_client_that_is_not_finite_counts_as_zero(name, size):
    process = create(FACTORIES[name](seed=1), shape=[size])
    values, state = np.full((3, size), 0.001, np.float32), process.initialize()
    values[0] = 0
    expected = process.next(state, values)
    for odd in (np.nan, np.inf, -np.inf):
        values[0, :2] = odd, 5
        output = process.next(state, values)
        np.testing.assert_equal((output.result, output.state), (expected.result, expected.state))


@pytest.mark.parametrize("dtype", [np.float16, tf.bfloat16.as_numpy_dtype])
@pytest.mark.parametrize("name", ["fixed", "adaptive"])
def test_half_precision_is_rounded_last(name, dtype):
    values = np.random.default_rng(0).normal(0.01, 0.01, (3000, 64)).astype(dtype)
    half, single = (create(FACTORIES[name](seed=1), kind, [64]) for kind in (dtype, np.float32))
    expected = single.next(single.initialize(), values.astype(np.float32)).result.astype(dtype)
    assert half.next(half.initialize(), values).result.tobytes() == expected.tobytes()


@pytest.mark.parametrize("seed", [None, 0])
def test_a_distributed_mean_has_the_same_noise_and_divisor_however_many_clients_come(seed):
    process = create(FACTORIES["distributed"](seed=seed), shape=[SIZE])
    stddev = 0.1 / 40 * (1 - 1 / 16) ** -0.5
    for clients in (0, 10, 80):
        values = np.full((clients, SIZE), 0.001, np.float32)
        result = process.next(process.initialize(), values).result
        assert result.std() == pytest.approx(stddev, rel=0.07)
        assert result.mean() == pytest.approx(0.001 * clients / 40, abs=stddev / 10)
    with pytest.raises(ValueError, match="twice expected_clients_per_round, found 81"):
        process.next(process.initialize(), np.ones((81, SIZE), np.float32))


def test_private_zeroing_drops_what_has_diverged_and_nothing_else():
    process = create(FACTORIES["adaptive"](seed=0))
    output = process.next(process.initialize(), [0.1, 1000.0, 1e9])
    assert output.measurements["zeroed_count"] == 1
    np.testing.assert_equal(output.state["zeroing_norm"], process.initialize()["zeroing_norm"])
