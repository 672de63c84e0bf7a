import collections
import time

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from analytics.recorded import TREES, batches, crowd, pairs
from fedcore.runtime.context import ExecutionContext
from shorthand import using

iblt = tff.analytics.heavy_hitters.iblt
WORDS = tff.SequenceType(tff.TensorType(np.str_, [None]))
PAIRS = tff.SequenceType(collections.OrderedDict(key=np.str_, value=(np.int64, [1])))
CLIENTS = [*crowd(40, clients=9, words=8), []]


def counted(found):
    assert found.num_not_decoded == 0
    return dict(zip(found.heavy_hitters, found.heavy_hitters_counts, strict=True))


def expected(clients, first=None):
    return collections.Counter(word.encode() for words in clients for word in words[:first])


def factory(**options):
    return tff.analytics.IbltFactory(capacity=50, string_max_bytes=3, repetitions=3, **options)


def one_round(process, clients):
    found = process.next(process.initialize(), clients).result
    return dict(zip(found.output_strings, found.string_values[:, 0], strict=True))


@pytest.fixture(scope="module")
def first_six():
    return iblt.build_iblt_computation(max_words_per_user=7, batch_size=2, secure_sum_bitwidth=8)


@pytest.mark.parametrize(
    "make",
    [
        lambda words: batches(words, 2),
        lambda words: batches(words, 2).repeat(),
        lambda words: batches(words).unbatch().batch(2),
        lambda words: tf.data.Dataset.from_tensor_slices(np.reshape(words, (-1, 2)).astype("S")),
        lambda words: [words[at : at + 2] for at in range(0, len(words), 2)],
    ],
    ids=["arrays", "endless", "through tf.data", "known shapes", "lists"],
)
def test_every_form_of_data_gives_the_exact_counts(first_six, make):
    assert counted(first_six(list(map(make, CLIENTS)))) == expected(CLIENTS, 6)


@pytest.mark.parametrize("options", [{"evaluator": "plain"}, {"use_kernels": False}])
def test_the_slow_paths_agree(first_six, options):
    with using(**options):
        found = first_six([batches(words, 2) for words in CLIENTS])
    assert counted(found) == expected(CLIENTS, 6)


def test_a_cohort_of_arrays_is_streamed_through_rust(first_six):
    owners = [client for client, words in enumerate(CLIENTS) for _ in words]
    words = np.array([word for words in CLIENTS for word in words])
    data = tff.simulation.datasets.ClientData.from_arrays(words, owners)
    cohort = data.as_data_source(batch_size=2, replace=False, seed=0).iterator().select(9)
    assert counted(first_six(cohort)) == expected(CLIENTS, 6)
    text = tff.explain(first_six, cohort)
    assert "in Rust" in text and "as packed arrays" in text and "keep" not in text
    assert "client 1" in tff.explain(first_six, [batches(TREES), batches(TREES).unbatch().batch(1)])


def test_a_pass_survives_the_pickling_that_takes_it_to_a_worker(first_six, monkeypatch):
    from fedcore.backends.ray import parcels
    from fedcore.runtime.plan.plans import compile_pass

    def run_copy(self, plan, step, values, clients):
        step, values = parcels.unwrap(parcels.wrap((step, {s: values[s] for s in step.inputs})))
        return compile_pass(step).run(values, clients, 1)

    monkeypatch.setattr(ExecutionContext, "run_pass", run_copy)
    datasets = [batches(CLIENTS[0], 2), batches(CLIENTS[1]).unbatch().batch(2)]
    assert counted(first_six(datasets)) == expected(CLIENTS[:2], 6)


def test_larger_batches_than_declared_do_not_pass_the_limit(first_six):
    assert counted(first_six([batches(TREES, 5)])) == expected([TREES], 7)


def test_results_come_greatest_first_with_any_bytes_kept(first_six):
    words = [b"a\0", b"", b"\xff", b"a", b"", b"a\0b"]
    found = first_six([batches(words, 2), batches([b"\xff", b"\xff"], 2)])
    assert list(found.heavy_hitters) == [b"\xff", b"", b"a", b"a\0", b"a\0b"]
    assert list(found.heavy_hitters_unique_counts) == [2, 1, 1, 1, 1]
    assert abs(found.round_timestamp - time.time()) < 3600
    assert (first_six([]).clients, counted(first_six([]))) == (0, {})


def test_the_sums_are_secure_and_checked():
    find = iblt.build_iblt_computation(capacity=5, secure_sum_bitwidth=1)
    tff.test.assert_not_contains_unsecure_aggregation(find)
    with pytest.raises(ValueError, match=r"client 1, federated_secure_sum: .* 0 and 1, found 2"):
        find([[["oak"]], [["elm", "elm"]]])
    with pytest.raises(ValueError, match="client 1, dataset: expected one that ends"):
        find([batches(["oak"]), batches(["elm"]).repeat()])


def test_factories_keep_no_table_for_each_client():
    modular = tff.aggregators.SecureModularSumFactory(2**31 - 1)
    clipping = tff.aggregators.SecureSumFactory(2**31)
    for sketch_sum in modular, clipping:
        process = iblt.ClippingIbltFactory(factory(sketch_agg_factory=sketch_sum)).create(WORDS)
        datasets = list(map(batches, CLIENTS))
        assert one_round(process, datasets) == expected(CLIENTS)
        assert "keep" not in tff.explain(process.next)
        with pytest.raises(ValueError, match=r"client 1, key: .* 3 bytes, found 4\."):
            one_round(process, [batches(["oak"]), batches(["pine"])])


def test_pairs_may_come_from_an_earlier_map_and_must_fit():
    process = factory().create(PAIRS)

    @tff.tensorflow.computation(np.int64)
    def to_pairs(number):
        columns = collections.OrderedDict(key=["oak"], value=[[number]])
        return tf.data.Dataset.from_tensor_slices(columns)

    @tff.federated_computation(tff.FederatedType(np.int64, tff.CLIENTS))
    def total(numbers):
        return process.next(process.initialize(), tff.federated_map(to_pairs, numbers)).result

    assert total([2**60, -5]).string_values.tolist() == [[2**60 - 5]]
    assert one_round(process, [[], [{"value": [3], "key": "elm"}]]) == {b"elm": 3}
    with pytest.raises(ValueError, match=r"client 1, key: .* 3 bytes, found 4\."):
        one_round(process, [pairs(["oak"], [[1]]), pairs(["pine"], [[1]])])


@pytest.mark.parametrize("evaluator", ["fused", "plain"])
def test_strings_are_cut_only_where_that_is_asked(evaluator):
    words = [b"org.example.mail", b"org.example.maps"]
    datasets = [batches(["oak"]), batches(words)]
    inner = tff.analytics.IbltFactory(capacity=50, string_max_bytes=16, repetitions=3)
    with using(evaluator=evaluator):
        with pytest.raises(ValueError, match=r"client 1, .* 10 bytes, found 16.* string_max_bytes"):
            iblt.build_iblt_computation()(datasets)
        cut = iblt.build_iblt_computation(string_max_bytes=10)(datasets)
        whole = one_round(iblt.ClippingIbltFactory(inner).create(WORDS), datasets)
    assert counted(cut) == {b"oak": 1, b"org.exampl": 2}
    assert whole == dict.fromkeys([b"oak", *words], 1)


def test_values_that_overflow_are_refused():
    process = factory().create(PAIRS)
    for cohort in ([pairs(["oak"] * 2, [[2**62]] * 2)], [pairs(["oak"], [[2**62]])] * 2):
        with pytest.raises(OverflowError, match="does not fit in int64"):
            one_round(process, cohort)


@pytest.mark.parametrize(
    "lossy", [tff.aggregators.SecureSumFactory(9), tff.aggregators.SecureModularSumFactory(10)]
)
def test_a_sum_that_spoils_shared_cells_is_refused(lossy):
    process = factory(value_tensor_agg_factory=lossy).create(PAIRS)
    with pytest.raises(ValueError, match=r"^value_tensor_agg_factory: expected an exact sum"):
        one_round(process, [pairs(list(map(str, range(20))), [[7]] * 20)])


def test_a_sketch_that_its_sum_damaged_is_reported_as_not_decoded():
    process = factory(sketch_agg_factory=tff.aggregators.SecureModularSumFactory(99)).create(PAIRS)
    found = process.next(process.initialize(), [pairs(["oak", "elm"], [[1], [2]])]).result
    assert (len(found.output_strings), found.num_not_decoded) == (0, 2)


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        *((name, 0, ValueError) for name in ("capacity", "string_max_bytes", "batch_size")),
        *((name, 0, ValueError) for name in ("max_words_per_user", "max_heavy_hitters")),
        ("k_anonymity", 0, ValueError),
        ("secure_sum_bitwidth", 63, ValueError),
        ("repetitions", 2, ValueError),
        ("seed", 0.5, TypeError),
        ("string_postprocessor", tf.strings.length, TypeError),
        ("decode_iblt_fn", print, NotImplementedError),
    ],
)
def test_a_bad_argument_is_named(argument, value, error):
    with pytest.raises(error, match=f"^{argument}"):
        iblt.build_iblt_computation(**{argument: value})


def test_factories_refuse_other_types():
    unknown = tff.SequenceType(collections.OrderedDict(key=np.str_, value=(np.int64, [None])))
    for kind in np.int32, WORDS, unknown:
        with pytest.raises(ValueError, match=r"^value_type"):
            factory().create(kind)
    with pytest.raises(ValueError, match=r"^value_type"):
        iblt.ClippingIbltFactory(factory()).create(PAIRS)
    with pytest.raises(TypeError, match=r"^inner_iblt_agg"):
        iblt.ClippingIbltFactory(tff.aggregators.SumFactory())
