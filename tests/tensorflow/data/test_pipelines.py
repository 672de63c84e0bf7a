"""Pipelines that are followed on arrays give the elements that tf.data gives."""

import random
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.runtime.sequences.column import DatasetColumn, Reading
from fedcore.tensorflow.data import lazy
from shorthand import mapped

Dataset = tf.data.Dataset
ClientData = tff.simulation.datasets.ClientData
local = tff.tensorflow.computation
plain = tf.autograph.experimental.do_not_convert


def rows(count):
    numbers = np.arange(count, dtype=np.int64)
    return {"n": numbers, "v": np.stack([numbers, -numbers], 1), "s": numbers.astype(str)}


def of_one_client(count):
    return ClientData.from_arrays(rows(count), np.zeros(count, int)).create_tf_dataset_for_client(0)


def doubled(element):
    return {**element, "n": element["n"] * 2}


def uneven(element):
    return {**element, "v": tf.range(element["n"] % 4)}


def is_wanted(element):
    return tf.reduce_sum(element["n"]) % 3 != 0


def random_chain(rng, own=None):
    """`own` draws the steps' numbers, in which clients of one chain differ."""
    own = own or rng

    def choices():
        size, seed, flag = own.randint(1, 6), own.randint(0, 3), rng.random() < 0.7
        return rng.choice(
            [
                lambda d: d.shuffle(size, seed),
                lambda d: d.shuffle(size * 9, seed, reshuffle_each_iteration=flag),
                lambda d: d.repeat(size % 4),
                lambda d: d.repeat().take(size * 3),
                lambda d: d.repeat().shuffle(size, seed).skip(1).take(size * 2),
                lambda d: d.take(size * 2 - 3),
                lambda d: d.skip(size - 2 if flag else 1),
                lambda d: d.shard(2, seed % 2),
                lambda d: d.map(doubled, 2 if flag else None),
                lambda d: d.filter(is_wanted),
                lambda d: d.cache(),
                lambda d: d.prefetch(size),
            ]
        )

    size, drops = own.randint(1, 4), rng.random() < 0.3
    batching = rng.choice(
        [
            lambda d: d,
            lambda d: d.batch(size, drops),
            lambda d: d.batch(size, drop_remainder=True).batch(2),
            lambda d: d.map(uneven).padded_batch(size, drop_remainder=drops),
            lambda d: d.padded_batch(
                size, {"n": [], "v": [3], "s": []}, {"n": N, "v": N, "s": "-"}
            ),
        ]
    )
    steps = [choices() for _ in range(rng.randint(0, 4))]
    steps.insert(rng.randint(0, len(steps)), batching)

    def chain(dataset):
        for step in steps:
            dataset = step(dataset)
        return dataset

    return chain


N = np.int64(7)


def flat(dataset):
    return [tf.nest.flatten(element) for element in dataset.as_numpy_iterator()]


def followed(datasets):
    """Each one's elements, worked out for all at once."""
    recipes = list(map(lazy.recipe_of, datasets))
    kind = tff.SequenceType(datasets[0].element_spec)
    (found,) = DatasetColumn(kind, recipes).passes(Reading(kind))
    settled = found.settled()
    elements = [
        [(one := x.at(np.array([i]))).values().reshape(one.shapes()[0]) for x in settled.tensors]
        for i in range(found.counts.sum())
    ]
    return [elements[i : i + count] for i, count in zip(settled.firsts, found.counts, strict=True)]


@pytest.mark.parametrize(
    "seeds",
    [range(10), *(pytest.param(range(n, n + 30), marks=pytest.mark.slow) for n in (10, 40, 70))],
)
def test_chains_of_steps_in_any_order(seeds):
    refused = 0
    for seed in seeds:
        chains = [random_chain(random.Random(seed), random.Random(seed + i)) for i in range(3)]
        counts = random.Random(seed).sample([1, 2, 9, 23], 3)
        pairs = list(zip(chains, counts, strict=True))
        real = [chain(Dataset.from_tensor_slices(rows(count))) for chain, count in pairs]
        noted = [chain(of_one_client(count)) for chain, count in pairs]
        assert isinstance(noted[0], lazy.LazyDataset)
        assert noted[0].element_spec == real[0].element_spec
        expected = list(map(flat, real))
        np.testing.assert_equal(flat(noted[0]), expected[0], f"seed {seed}")
        if any(lazy.recipe_of(dataset).chain.why_not_followed for dataset in noted):
            refused += 1
            continue
        alike = [i for i in range(3) if real[i].element_spec == real[0].element_spec]
        for datasets in (real, noted):
            found = followed([datasets[i] for i in alike])
            np.testing.assert_equal(found, [expected[i] for i in alike], f"seed {seed}")
        rebuilt = lazy.LazyDataset(lazy.recipe_of(noted[1]))
        np.testing.assert_equal(flat(rebuilt), expected[1], f"seed {seed}")
    assert refused < len(seeds) / 4


def joined(data):
    def add(text, element):
        numbers = tf.strings.as_string(tf.reshape(element["n"], [-1]))
        return text + tf.strings.reduce_join(numbers, separator=",") + ";"

    return data.reduce("", plain(add))


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 8))]
)
@pytest.mark.parametrize("place", ["outside", "inside"])
def test_chains_in_computations_need_no_iterator(place, seed):
    chain = random_chain(random.Random(seed))
    counts = [1, 2, 9, 23]
    expected = [joined(chain(Dataset.from_tensor_slices(rows(n)))).numpy() for n in counts]
    data = list(map(of_one_client, counts))
    if place == "outside":
        data, function = list(map(chain, data)), joined
    else:
        function = lambda dataset: joined(chain(dataset))  # noqa: E731
    comp = mapped(local(function, tff.SequenceType(data[0].element_spec)))
    givens = (
        [data, data] if place == "outside" else [data, [list(d.as_numpy_iterator()) for d in data]]
    )
    for given in givens:
        is_followed = not lazy.recipe_of(chain(of_one_client(1))).chain.why_not_followed
        assert ("tf.data" not in tff.explain(comp, given)) == is_followed
        assert comp(given) == expected


def test_an_unseeded_shuffle_keeps_its_buffers_meaning():
    kind = tff.SequenceType((np.int64, [None]))
    first = mapped(local(lambda data: next(iter(data)), kind))
    data = [Dataset.range(50).shuffle(4).batch(50)] * 600
    assert "tf.data" not in tff.explain(first, data)
    orders = np.array([*first(data), *first(data)])
    assert len({order.tobytes() for order in orders}) == len(orders)
    np.testing.assert_array_equal(np.sort(orders), [np.arange(50)] * len(orders))
    # No element comes more than the buffer ahead of its place, and any of the first four is first.
    assert (orders - np.arange(50)).max() == 3
    assert np.bincount(orders[:, 0]).min() > 220


def twice(data):
    return joined(data) + joined(data)


@tf.function
def over_epochs(data):
    text = tf.constant("")
    for _ in tf.range(5):
        text += joined(data.take(1)) + tf.strings.as_string(next(iter(data))["n"][0])
    return text


def shuffled_inside(data):
    return over_epochs(data.shuffle(2, seed=3))


@pytest.mark.slow
@pytest.mark.parametrize("function", [twice, over_epochs, shuffled_inside])
def test_several_passes_over_a_shuffle_take_tf_datas_orders(function):
    def make():
        data = [of_one_client(n).shuffle(9, seed=n).batch(4) for n in (9, 3)]
        return [*data, of_one_client(5).batch(4)]

    comp = mapped(local(lambda d: function(d), tff.SequenceType(make()[0].element_spec)))
    assert "datasets: as packed arrays" in tff.explain(comp, make())
    tf.config.run_functions_eagerly(True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = [function(data).numpy() for data in make()]
    finally:
        tf.config.run_functions_eagerly(False)
    assert comp(make()) == comp(make()) == expected
    repeated = [data.repeat(2) for data in make()]
    assert "either `repeat` or a loop" in tff.explain(comp, repeated)


def test_random_maps_variables_and_tables_are_read_for_each_element_and_call():
    offset = tf.Variable(0, dtype=tf.int64)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["0"], np.int64([7])), 0)

    def noisy(element):
        noise = tf.random.uniform([], 0, 2**40, tf.int64)
        return tf.stack([table.lookup(element["s"]) + offset, noise])

    every = local(
        lambda data: data.reduce(tf.zeros([0, 2], tf.int64), lambda a, b: tf.concat([a, b], 0)),
        tff.SequenceType((np.int64, [None, 2])),
    )
    data = [of_one_client(2).map(noisy).repeat(2).batch(3) for _ in range(4)]
    assert "as packed arrays" in tff.explain(mapped(every), data)
    found = []
    for value in (0, 10, 20):
        offset.assign(value)
        found += mapped(every)(data)
        np.testing.assert_array_equal(found[-1][:, 0], np.array([7, 0, 7, 0]) + value)
    assert len(np.unique(np.array(found)[..., 1])) == 48


def test_a_failing_map_names_its_client_and_only_if_it_is_reached():
    def invert(element):
        return {"n": 60 // (element["n"] - 3)}

    data = [of_one_client(n).map(invert).batch(1) for n in (1, 2, 3, 9, 2)]
    kind = tff.SequenceType(data[0].element_spec)
    assert mapped(local(lambda d: joined(d.take(1)), kind))(data) == [b"-20;"] * 5
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"^client 3, "):
        mapped(local(joined, kind))(data)


def test_it_is_a_real_dataset_to_other_code(tmp_path):
    x = np.arange(12, dtype=np.float32).reshape(6, 2)
    data = ClientData.from_arrays((x, x[:, :1]), [0] * 6).create_tf_dataset_for_client(0)
    batches = data.shuffle(6, seed=1).batch(4).map(lambda x, y: (x + 1, y))
    assert isinstance(batches, Dataset) and len(batches) == 2
    first, second = ([y.numpy().tolist() for _, y in batches] for _ in range(2))
    assert first != second
    assert tf.function(lambda d: d.batch(6).get_single_element()[0])(data).shape == (6, 2)
    assert tf.function(lambda: data.skip(1).reduce(0, lambda n, _: n + 1))() == 5
    assert len(list(Dataset.zip(data, batches.unbatch().enumerate()))) == 6
    assert len(list(data.cache(str(tmp_path / "cache")).with_options(tf.data.Options()))) == 6
    batches.save(str(tmp_path / "saved"))
    assert len(list(Dataset.load(str(tmp_path / "saved")))) == 2
    source = tff.program.DatasetDataSource([batches], seed=0).iterator()
    assert len(list(type(source).from_bytes(source.to_bytes()).select(1)[0])) == 2
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    assert np.isfinite(model.evaluate(batches, verbose=0))
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"[Bb]atch"):
        data.batch(0)


def test_a_global_seed_gives_each_shuffle_the_seed_that_tensorflow_would():
    def orders(make):
        tf.random.set_seed(4)
        try:
            return [flat(make().shuffle(9).map(lambda e: e["n"])) for _ in range(3)]
        finally:
            tf.random.set_seed(None)

    assert orders(lambda: of_one_client(9)) == orders(lambda: Dataset.from_tensor_slices(rows(9)))
