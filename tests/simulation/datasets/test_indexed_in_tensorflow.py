"""A map-style data set under tf.data and TensorFlow's computations."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff

ClientData = tff.simulation.datasets.ClientData
OWNERS = np.arange(60) % 20


class Noisy:
    def __len__(self):
        return len(OWNERS)

    def __getitem__(self, row):
        return {"row": row, "noise": np.random.random(2), "name": f"n{row}"}


def noise_of(elements):
    return np.concatenate([np.ravel(element["noise"]) for element in elements])


def sums(kind):
    @tff.tensorflow.computation(kind.member)
    def add_up(dataset):
        return dataset.reduce(np.float64(0), lambda total, x: total + tf.reduce_sum(x["noise"]))

    return tff.federated_computation(lambda x: tff.federated_map(add_up, x), kind)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_every_path_reads_the_same_random_examples(batch_size):
    data = ClientData.from_dataset(Noisy(), OWNERS)
    source = data.as_data_source(batch_size, epochs=2, shuffle=True, seed=0)
    cohort, computation = source.selection_fn(18)(3), sums(source.federated_type)
    wanted = [noise_of(client).sum() for client in cohort.as_numpy()]
    assert isinstance(cohort[0], tf.data.Dataset)
    np.testing.assert_equal(list(cohort[5].as_numpy_iterator()), list(cohort.as_numpy()[5]))
    for given in (cohort, list(cohort), cohort.as_numpy(), [cohort[0], *cohort.as_numpy()[1:]]):
        np.testing.assert_allclose(computation(given), wanted)
    plain = tff.backends.native.local_context(evaluator="plain")
    with tff.framework.get_context_stack().install(plain):
        np.testing.assert_allclose(computation(cohort[:3]), wanted[:3])


@pytest.mark.parametrize("reads_length", [False, True])
def test_under_preprocess_each_epoch_draws_anew_and_rounds_repeat(reads_length):
    def prepare(dataset):
        return dataset.take(len(dataset) if reads_length else 3).map(lambda x: dict(x))

    source = ClientData.from_dataset(Noisy(), OWNERS).preprocess(prepare)
    source = source.as_data_source(2, epochs=2, seed=0)
    select, computation = source.selection_fn(4), sums(source.federated_type)
    assert len(set(noise_of(select(1).as_numpy()[0]))) == 3 * 2 * 2
    assert computation(select(1)) == computation(select(1))
    assert len({*computation(select(1)), *computation(select(2))}) == 8


def test_the_members_from_tff_load_their_rows():
    data = ClientData.from_dataset(Noisy(), OWNERS)
    own = data.create_tf_dataset_for_client(3)
    assert own.element_spec == data.element_type_structure
    assert not set(noise_of(own)) & set(noise_of(own))
    traced, everyone = data.dataset_computation(3), data.create_tf_dataset_from_all_clients(seed=0)
    del data
    gc.collect()
    for dataset in (own, traced):
        assert [x["name"] for x in dataset.as_numpy_iterator()] == [b"n3", b"n23", b"n43"]
    assert sorted(x["row"] for x in everyone.as_numpy_iterator()) == list(range(60))


def test_any_data_is_read_as_numpy():
    data = ClientData.from_clients_and_tf_fn([2, 3], tf.data.Dataset.range)
    assert list(data.as_numpy(3)) == [0, 1, 2]
    cohort = data.as_data_source(2).cohort([3, 2])
    assert [[x.tolist() for x in one] for one in cohort.as_numpy()] == [[[0, 1], [2]], [[0, 1]]]
