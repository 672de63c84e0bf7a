"""What is worked out on arrays at once is bounded, and the rest is read as it is needed."""

import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.runtime.sequences import tensors
from shorthand import mapped

Dataset = tf.data.Dataset
ClientData = tff.simulation.datasets.ClientData


def totals(spec):
    def add(total, x):
        return total + tf.reduce_sum(tf.cast(x, tf.int64))

    kind = tff.SequenceType(spec)
    return mapped(tff.tensorflow.computation(lambda d: d.reduce(np.int64(0), add), kind))


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(tensors, "MAX_BYTES", 20_000)


def test_a_chunk_whose_elements_grow_is_halved_until_it_fits(small_limit):
    def grown(size):
        return Dataset.from_tensors(size).repeat(3).map(lambda n: tf.ones([n])).padded_batch(2)

    sizes = [500, 1, 400, 450, 5000, 480, 2, 3]
    clients = list(map(grown, sizes))
    comp = totals(clients[0].element_spec)
    assert comp(clients) == [3 * size for size in sizes]
    assert "1 of 8 datasets go through tf.data" in tff.explain(comp, clients)


@pytest.mark.parametrize(
    ("is_uneven", "options"),
    [(False, {"batch_size": 7}), (True, {}), (True, {"batch_size": 7, "max_batches": 80})],
)
def test_shuffled_epochs_past_the_limit_keep_their_orders(is_uneven, options, monkeypatch):
    rows = [np.arange(n, n + (n % 3 + 1 if is_uneven else 2)) for n in range(60)]
    data = ClientData.from_arrays(rows, [0] * 60)
    source = data.as_data_source(epochs=10, shuffle=True, seed=0, **options)
    whole = list(source.cohort([0])[0].as_numpy_iterator())
    monkeypatch.setattr(tensors, "MAX_BYTES", 4000)
    (dataset,) = cohort = source.cohort([0])
    assert len(dataset) == len(whole)
    np.testing.assert_equal(list(dataset.as_numpy_iterator()), whole)
    comp = totals(dataset.element_spec)
    assert "tf.data" in tff.explain(comp, cohort) and comp(cohort) == [sum(map(np.sum, whole))]


def test_shards_share_their_dataset():
    texts = Dataset.from_tensor_slices([f"{i:01000d}" for i in range(1000)])
    clients = [texts.shard(50, i).map(tf.strings.length).batch(10) for i in range(50)]
    comp = totals(clients[0].element_spec)
    comp(clients[:4])
    tracemalloc.start()
    try:
        assert comp(clients) == [20_000] * 50
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(("is_noted", "steps"), [(False, 600), (True, 1200)])
def test_a_long_chain_of_steps(is_noted, steps):
    """TensorFlow's own classes cannot make a chain of 1,000."""
    numbers = np.arange(1500)
    stream = Dataset.from_tensor_slices(numbers)
    if is_noted:
        stream = ClientData.from_arrays(numbers, 0 * numbers).create_tf_dataset_for_client(0)
    for _ in range(steps):
        stream = stream.skip(1)
    assert totals(stream.element_spec)([stream.take(2)]) == [2 * steps + 1]
    assert next(iter(stream)) == steps
