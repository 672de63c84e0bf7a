"""Packed datasets and real ones mean the same."""

import gc
import itertools

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.runtime.sequences import tensors
from fedcore.tensorflow import unrolling
from fedcore.tensorflow.data import read_once
from shorthand import mapped, on_both_evaluators, using

Dataset = tf.data.Dataset
assert_cardinality = tf.data.experimental.assert_cardinality
BATCHES = tff.SequenceType((np.int64, [None]))
ZERO = np.int64(0)


def digest(state, batch):
    """Depends on the order of the elements and on where the batches end."""
    return (
        state * 31 + tf.reduce_sum(batch * tf.range(1, tf.size(batch, tf.int64) + 1))
    ) % 1_000_003


def by_reduce(data):
    return data.reduce(ZERO, digest)


@tf.function
def by_loop(data):
    state = tf.constant(ZERO)
    for batch in data:
        state = digest(state, batch)
    return state


@tf.function
def with_break_and_continue(data):
    state = tf.constant(ZERO)
    for batch in data:
        if batch[0] % 3 == 0:
            continue
        if batch[0] > 12:
            break
        state = digest(state, batch)
    return state


@tf.function
def over_epochs(data):
    state = tf.constant(ZERO)
    for epoch in tf.range(3):
        if epoch != 1:
            state += by_loop(data)
    return state


def in_pairs(data):
    return data.reduce(ZERO, lambda a, outer: a + data.reduce(tf.reduce_sum(outer), digest))


def through_stages(data):
    offset = by_reduce(data) % 7
    staged = data.map(lambda b: b + offset, num_parallel_calls=2).filter(lambda b: b[0] % 2 == 0)
    return by_reduce(staged.prefetch(1).take(2).map(lambda b: b[::-1]))


def with_a_variable(data):
    total = tf.Variable(ZERO)

    @tf.function
    def run():
        for batch in data:
            total.assign(digest(total, batch))

    total.assign(5)
    run()
    total.assign_add(1)
    run()
    return total


def with_a_growing_state(data):
    return data.reduce(tf.zeros([0], tf.int64), lambda seen, b: tf.concat([seen, b], 0))


@tf.function
def by_iterator(data):
    state = tf.constant(ZERO)
    for batch in iter(data):
        state = digest(state, batch)
    return state


@tf.function
def by_two_iterators(data):
    """They keep their own places, through stages, branches and a break."""
    offset = by_reduce(data) % 7
    first = iter(data.map(lambda b: b + offset).take(5).prefetch(1).map(lambda b: b[::-1]).take(-1))
    second, state = iter(data), tf.constant(ZERO)
    for batch in first:
        state = digest(state, batch)
        if batch[0] % 2 == 0:
            state = digest(state, next(second))
        if batch[0] > 15:
            break
    for batch in first:
        state = digest(state, -batch)
    return state + tf.cast(second.get_next_as_optional().has_value(), tf.int64)


@tf.function
def by_an_iterator_each_epoch(data):
    total = tf.constant(ZERO)
    for _ in tf.range(2):
        total = total * 3 + by_iterator(data)
    return total


@tf.function
def by_an_iterator_inside_a_reduction(data):
    ahead, state = iter(data), tf.constant(ZERO)
    for batch in data:
        state = digest(state, batch * next(ahead))
    return state


def by_a_filtered_iterator(data):
    return by_iterator(data.filter(lambda b: b[0] % 2 == 0))


def rebatched(data):
    return by_reduce(data.unbatch().batch(2))


def by_cardinality(data):
    return data.cardinality()


PACKED = [with_break_and_continue, over_epochs, in_pairs, through_stages]
PACKED += [with_a_variable, with_a_growing_state, by_two_iterators]
PACKED += [by_an_iterator_each_epoch, by_an_iterator_inside_a_reduction, by_a_filtered_iterator]
REAL = [rebatched, by_cardinality]


@pytest.fixture(scope="module")
def datasets():
    rng = np.random.default_rng(0)
    slices = [Dataset.from_tensor_slices(rng.integers(0, 20, n)) for n in (0, 1, 30, 7)]
    return [
        *(rows.batch(4) for rows in slices[:3]),
        slices[3].map(lambda x: x + 1).batch(3, drop_remainder=True).repeat(2).prefetch(1),
        Dataset.range(9).batch(2).skip(1),
    ]


@pytest.fixture(scope="module")
def other_forms(datasets):
    """As lists, and behind a step that changes no element but rules packing out."""
    return (
        [list(data.as_numpy_iterator()) for data in datasets],
        [data.apply(assert_cardinality(len(data))) for data in datasets],
    )


@pytest.mark.slow
@pytest.mark.parametrize("function", PACKED + REAL, ids=lambda function: function.__name__)
def test_functions_of_datasets(function, datasets, other_forms):
    comp = mapped(tff.tensorflow.computation(lambda data: function(data), BATCHES))
    assert ("tf.data" in tff.explain(comp, datasets)) == (function in REAL)
    expected = on_both_evaluators(comp, datasets)
    for given in other_forms:
        np.testing.assert_equal(comp(given), expected)


@pytest.mark.parametrize("evaluator", ["fused", "plain"])
def test_reading_past_the_end_names_the_client(evaluator):
    first = mapped(tff.tensorflow.computation(lambda data: next(iter(data)), BATCHES))
    with using(evaluator=evaluator):
        np.testing.assert_equal(first([[[1, 2], [3]], [[4]]]), [[1, 2], [4]])
        with pytest.raises(tf.errors.OutOfRangeError, match=r"^client 1, in lambda: End of seq"):
            first([[[1]], [], [[2]]])


def test_a_loop_that_autograph_does_not_convert_is_refused(monkeypatch):
    monkeypatch.setattr(unrolling, "MAX_READS", 5)

    def unrolled(count):
        @tf.function
        def add_up(data):
            return tf.add_n([batch[0] for batch in itertools.islice(data, count)])

        return tff.tensorflow.computation(lambda data: add_up(data), BATCHES)

    assert unrolled(5)([[1]] * 9) == 5
    for count in (6, None):
        with pytest.raises(ValueError, match=r"at most 5 reads of one iterator.*AutoGraph"):
            unrolled(count)


@pytest.fixture(scope="module")
def elements():
    """Each client's first elements, flattened."""
    return mapped(tff.tensorflow.computation(lambda d: with_a_growing_state(d.take(20)), BATCHES))


def test_shuffles_random_maps_generators_files_and_variables_are_read_anew(elements, tmp_path):
    # Under a global seed, tf.data itself repeats a map's random numbers.
    tf.random.set_seed(None)
    counter, offset, path = itertools.count(), tf.Variable(ZERO), tmp_path / "number"

    def read(name):
        return tf.strings.to_number(tf.io.read_file(name), tf.int64)

    changing = [
        Dataset.range(50).shuffle(50).batch(10),
        Dataset.range(5).map(lambda x: tf.random.uniform([], 0, 2**40, tf.int64)).batch(5),
        Dataset.from_generator(
            lambda: [[next(counter)]], output_signature=tf.TensorSpec([None], tf.int64)
        ),
        Dataset.range(3).map(lambda x: x + offset).batch(3),
        Dataset.from_tensors(str(path)).map(read).batch(1),
        tf.data.TextLineDataset(str(path))
        .map(lambda s: tf.strings.to_number(s, tf.int64))
        .batch(1),
    ]
    for dataset in changing:
        path.write_text("1")
        (first,) = elements([dataset])
        offset.assign_add(1)
        path.write_text("2")
        (second,) = elements([dataset])
        assert list(first) != list(second)
    assert "2 of 6 datasets go through tf.data" in tff.explain(elements, changing)


def test_explain_advises_only_those_who_build_their_own_datasets(elements):
    def made():
        return [Dataset.range(size).batch(2) for size in (3, 4)]

    data = tff.simulation.datasets.ClientData.from_arrays(np.arange(4), [0, 0, 1, 1])
    source = tff.program.DatasetDataSource(made(), replace=False)
    assert "make them once for a `program.DatasetDataSource`" in tff.explain(elements, made())
    for cohort in source.iterator().select(2), [each.batch(2) for each in data.datasets()]:
        assert "make them once" not in tff.explain(elements, cohort)


def test_endless_huge_and_failing_datasets_are_read_only_as_far_as_asked(elements):
    failing = Dataset.range(100).map(lambda x: 50 // (50 - x)).batch(1)
    rare = Dataset.range(10**15).filter(lambda x: x < 30).batch(1)
    found = elements(
        [Dataset.range(2).repeat().batch(1), Dataset.range(10**15).batch(1), failing, rare]
    )
    assert [len(numbers) for numbers in found] == [20] * 4


def test_one_unpackable_dataset_among_packed_ones(elements, datasets):
    shuffled = Dataset.range(6).shuffle(6).batch(2).ignore_errors()
    found = elements([*datasets, shuffled] * 3)
    np.testing.assert_equal(found[: len(datasets)], elements(datasets))
    assert sorted(found[-1]) == list(range(6))


@pytest.mark.slow
@pytest.mark.parametrize("function", [by_loop, by_iterator])
def test_maps_that_all_clients_end_in_run_inside_the_computation(function):
    comp = mapped(tff.tensorflow.computation(lambda data: function(data), BATCHES))

    def preprocessed(size, factor, shuffled=False):
        rows = Dataset.from_tensor_slices({"z": np.arange(size), "a": np.arange(size) % 3})
        rows = rows.shuffle(9, seed=size, reshuffle_each_iteration=False) if shuffled else rows
        pairs = rows.batch(2).map(lambda row: (row["z"] * factor, row["a"])).prefetch(1)
        return pairs.map(lambda z, a: z - a, num_parallel_calls=2).prefetch(1)

    for factors, shuffled in (([2] * 5, False), ([3] * 5, True), ([2, 2, 2, 2, 3], False)):
        data = [preprocessed(size, factor, shuffled) for size, factor in enumerate(factors, 3)]
        on_both_evaluators(comp, data)
        assert ("dataset.map" in tff.explain(comp, data)) == (len(set(factors)) == 1)


def test_strings_and_elements_of_changing_shape():
    words = Dataset.from_tensor_slices(["é a", "b", "c d e\0"]).map(tf.strings.split)
    data = [words.padded_batch(2), words.take(0).padded_batch(1), words.padded_batch(1)]

    @tff.tensorflow.computation(tff.SequenceType(data[0].element_spec))
    def joined(batches):
        return batches.reduce(
            "", lambda text, b: text + tf.strings.reduce_join(b, separator="|") + ";"
        )

    assert mapped(joined)(data) == ["é|a|b|;c|d|e\0;".encode(), b"", "é|a;b;c|d|e\0;".encode()]
    assert "tf.data" not in tff.explain(mapped(joined), data)


def test_the_limits_on_one_packed_dataset_at_their_edges(elements, monkeypatch):
    def is_packed(dataset):
        np.testing.assert_equal(elements([dataset])[0][:1], [0])
        return "tf.data" not in tff.explain(elements, [dataset])

    def zipped(length):
        return Dataset.zip(Dataset.range(length)).batch(1)

    longest, most = 30, 2500
    monkeypatch.setattr(read_once, "MAX_ELEMENTS", longest)
    monkeypatch.setattr(tensors, "MAX_BYTES", 8 * most)
    assert is_packed(zipped(longest))
    assert not is_packed(zipped(longest + 1))
    assert is_packed(Dataset.from_tensor_slices(np.zeros(most, np.int64)).batch(most))
    assert not is_packed(Dataset.from_tensor_slices(np.zeros(most + 1, np.int64)).batch(most + 1))


def test_the_cache_is_bounded_and_ends_with_the_dataset(elements, monkeypatch):
    gc.collect()
    before = read_once.budget.used
    monkeypatch.setattr(read_once, "MAX_TOTAL_BYTES", before + 20_000)
    data = [Dataset.zip(Dataset.from_tensors(np.full(1000, n))) for n in range(5)]
    for _ in range(3):
        assert [numbers[0] for numbers in elements(data)] == list(range(5))
    assert 0 < read_once.budget.used - before <= 20_000
    del data
    gc.collect()
    assert read_once.budget.used == before
