"""Cohorts that users choose and shape."""

import random

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.runtime.values import columns
from shorthand import mapped

datasets = tff.simulation.datasets
OWNERS = np.repeat(np.arange(9), np.arange(9) + 1)
ROWS = np.arange(len(OWNERS))


def array_backed(ids=OWNERS):
    return datasets.ClientData.from_arrays(ROWS, ids)


def written_out():
    return datasets.TestClientData({i: {"n": ROWS[i == OWNERS]} for i in range(9)}).preprocess(
        lambda d: d.map(lambda e: e["n"])
    )


@pytest.fixture(scope="module")
def text():
    def add(text, batch):
        return text + tf.strings.reduce_join(tf.strings.as_string(batch), separator=",") + ";"

    kind = tff.SequenceType((np.int64, [None]))
    return mapped(tff.tensorflow.computation(lambda data: data.reduce("", add), kind))


def as_text(dataset):
    return "".join(",".join(map(str, b)) + ";" for b in dataset.as_numpy_iterator()).encode()


@pytest.mark.parametrize("make", [array_backed, written_out])
def test_a_part_of_a_cohort_has_the_same_datasets(make, text):
    cohort = make().as_data_source(2, epochs=2, shuffle=True, seed=1).iterator().select(7)
    whole, ids = np.array(text(cohort), object), np.array(cohort.client_ids)
    mask = ids % 2 == 0
    for index in (slice(4), slice(None, None, -2), slice(0), mask, list(mask), [5, -1, 5], []):
        part = cohort[index]
        assert isinstance(part, columns.Cohort) and part.client_ids == list(ids[index])
        assert text(part) == list(whole[index]) == list(map(as_text, part))
    assert text(cohort[::-1][[0, 2]]) == list(whole[[6, 4]])
    assert (cohort[5:] + cohort[:1]).client_ids == list(ids[[5, 6, 0]])
    for index in ([7], [-8], mask[1:], [0.5], [[1]]):
        with pytest.raises(IndexError, match="index: expected "):
            cohort[index]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [np.arange, lambda size: np.arange(size).astype(bytes).tolist()])
def test_a_population_in_one_table_gives_each_client_its_own_rows(rows):
    slices = {str(size): {"x": rows(size)} for size in range(1, 40)}
    toy = tff.simulation.datasets.TestClientData(slices).as_data_source(3, replace=True, seed=0)
    own = [tf.data.Dataset.from_tensor_slices(x).batch(3) for x in slices.values()]
    for source in toy, tff.program.DatasetDataSource(own, replace=True, seed=0):

        @tff.tensorflow.computation(source.federated_type.member)
        def text(dataset):
            def add(text, batch):
                x = batch["x"] if batch["x"].dtype == tf.string else tf.as_string(batch["x"])
                return text + tf.strings.reduce_join(x)

            return dataset.reduce("", add)

        job = tff.federated_computation(lambda d: tff.federated_map(text, d), source.federated_type)
        cohort = source.iterator().select(20)
        sizes = [sum(len(each["x"]) for each in dataset) for dataset in cohort]
        assert job(cohort) == ["".join(map(str, range(size))).encode() for size in sizes]


def test_a_slice_still_serves_as_a_list(text):
    cohort = array_backed().as_data_source(2, seed=1).iterator().select(5)
    whole, extra = text(cohort), tf.data.Dataset.range(1).batch(1)
    assert cohort[:2] == [cohort[0], cohort[1]]
    assert text(cohort[:2] + [extra]) == [*whole[:2], b"0;"]  # noqa: RUF005
    assert text([extra] + cohort[:1] * 2) == [b"0;", whole[0], whole[0]]
    part = cohort[:3]
    part.append(extra)
    del part[0]
    random.Random(0).shuffle(part)
    assert sorted(text(part)) == sorted([*whole[1:3], b"0;"])
    assert text(cohort) == whole
    with pytest.raises(ValueError, match="changed in place"):
        part.client_ids  # noqa: B018


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shuffle", "epochs"),
    [
        (array_backed, False, 1),
        (array_backed, True, 3),
        (written_out, False, 3),
        (written_out, True, 1),
    ],
)
def test_a_budget_takes_the_first_batches(make, shuffle, epochs, text):
    def cohort(**options):
        source = make().as_data_source(2, epochs=epochs, shuffle=shuffle, seed=3, **options)
        return source.cohort(range(9), round_number=2)

    unlimited = [found.split(b";")[:-1] for found in text(cohort())]
    for most in (1, 2, 4):
        expected = [b";".join(batches[:most]) + b";" for batches in unlimited]
        limited = cohort(max_batches=most)
        assert text(limited) == expected == list(map(as_text, limited))


def test_a_budget_is_stored_with_an_iterator(text):
    stream = array_backed().as_data_source(2, seed=0, max_batches=1).iterator()
    assert text(stream.from_bytes(stream.to_bytes()).select(4)) == text(stream.select(4))
    with pytest.raises(ValueError, match="max_batches"):
        array_backed().as_data_source(max_batches=0)


@pytest.mark.parametrize(
    "make", [array_backed, written_out, lambda: array_backed(OWNERS.astype(str))]
)
def test_a_cohort_by_id_is_the_one_that_a_round_would_draw(make, text):
    source = make().as_data_source(2, shuffle=True, seed=5)
    drawn = source.selection_fn(6)(4)
    for ids in (drawn.client_ids, np.array(drawn.client_ids), iter(drawn.client_ids)):
        assert text(source.cohort(ids, round_number=4)) == text(drawn)
    assert text(source.cohort(drawn.client_ids, round_number=5)) != text(drawn)
    assert len(source.cohort([])) == 0
    for unknown in (99, "x", 1.5):
        with pytest.raises(ValueError, match=r"client_ids\[1\]: expected the id of a client"):
            source.cohort([drawn.client_ids[0], unknown])


def test_preprocess_runs_once_for_a_cohort_unless_it_looks_at_its_dataset():
    data = tff.simulation.datasets.ClientData.from_arrays(
        np.arange(10), [0, 0, 1, 1, 1, 2, 2, 2, 2, 2]
    )
    calls = []

    def elements(function):
        cohort = (
            data.preprocess(lambda d: calls.append(1) or function(d))
            .as_data_source()
            .cohort([0, 1, 2])
        )
        calls.clear()
        return [[x.tolist() for x in dataset.as_numpy_iterator()] for dataset in cohort]

    assert elements(lambda d: d.batch(2).take(1)) == [[[0, 1]], [[2, 3]], [[5, 6]]]
    assert len(calls) == 1
    assert elements(lambda d: d.skip(len(d) - 1)) == [[1], [4], [9]]


def test_a_shuffle_in_preprocess_differs_by_client_and_round_after_a_global_seed():
    data = tff.simulation.datasets.ClientData.from_arrays(
        np.tile(np.arange(20), 3), np.arange(60) // 20
    )

    def orders():
        tf.random.set_seed(1)
        try:
            source = data.preprocess(lambda d: d.shuffle(20).batch(20)).as_data_source()
            return [
                next(iter(d)).numpy().tobytes() for _ in range(2) for d in source.cohort([0, 1, 2])
            ]
        finally:
            tf.random.set_seed(None)

    assert len(set(orders())) == 6 and orders() == orders()
