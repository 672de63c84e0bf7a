"""Selections against the tf.data pipelines that they stand for, on both evaluators."""

import collections
import functools
import gc
import hashlib
import pickle

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
import shorthand
from fedcore.simulation.datasets import ClientData
from fedcore.types.nests import Where

IDS = np.random.default_rng(0).permutation(np.repeat([40, -3, 7, 12, 9], [1, 4, 6, 7, 2]))
ARRAYS = collections.OrderedDict(
    y=np.arange(len(IDS)),
    x=np.random.default_rng(1).integers(0, 9, (len(IDS), 2, 3)).astype(np.float32),
    s=np.array([f"é{row}" for row in range(len(IDS))]),
)
DATA = ClientData.from_arrays(ARRAYS, IDS)
PLAIN_DATA = DATA.preprocess(lambda dataset: dataset)


@pytest.fixture(params=["fused", "plain"])
def evaluator(request):
    context = tff.backends.native.create_sync_local_cpp_execution_context(evaluator=request.param)
    with tff.framework.get_context_stack().install(context):
        yield


def splitmix(state, index):
    word = (state + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def documented_order(count, seed, round_number, position, epoch):
    digest = hashlib.sha256(f"fedcore-shuffle:{seed:x}:{round_number:x}".encode()).digest()
    stream = splitmix(splitmix(int.from_bytes(digest[:8], "little"), position), epoch)
    return sorted(range(count), key=lambda row: splitmix(stream, row) >> 32)


def pipelines(client_ids, batch_size, epochs, shuffle, seed, round_number):
    for position, client_id in enumerate(client_ids):
        passes = []
        for epoch in range(epochs):
            rows = np.flatnonzero(client_id == IDS)
            if shuffle:
                rows = rows[documented_order(len(rows), seed, round_number, position, epoch)]
            own = collections.OrderedDict((name, array[rows]) for name, array in ARRAYS.items())
            dataset = tf.data.Dataset.from_tensor_slices(own)
            passes.append(dataset.batch(batch_size) if batch_size else dataset)
        yield functools.reduce(tf.data.Dataset.concatenate, passes)


def listed(dataset):
    return [
        [np.asarray(leaf).tolist() for leaf in tf.nest.flatten(element)]
        for element in dataset.as_numpy_iterator()
    ]


@functools.cache
def transcript(member):
    """A computation that writes out every value and shape that each client sees, in order."""

    def add(text, element):
        for name in "sxy":
            leaf = element[name]
            values = leaf if name == "s" else tf.as_string(leaf)
            shape = tf.as_string(tf.shape(leaf))
            text += tf.strings.reduce_join(
                tf.concat([shape, tf.reshape(values, [-1])], 0), 0, separator=","
            )
        return text + ";"

    local = tff.tensorflow.computation(lambda data: data.reduce(tf.constant(""), add), member)
    return tff.federated_computation(
        lambda clients: tff.federated_map(local, clients), tff.FederatedType(member, tff.CLIENTS)
    )


PLANS = [(3, 1, False), (2, 3, False), (3, 2, True), (100, 2, True), (1, 1, True)]
PLANS += [(None, 1, False), (None, 2, False), (None, 2, True)]


def test_splitmix_is_the_published_generator():
    assert splitmix(1234567, 0) == 6457827717110365317


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "epochs", "shuffle"), PLANS)
def test_a_cohort_is_its_pipelines(batch_size, epochs, shuffle):
    source = DATA.as_data_source(batch_size, epochs=epochs, shuffle=shuffle, seed=5)
    cohort = source.selection_fn(9)(2)
    expected = list(pipelines(cohort.client_ids, batch_size, epochs, shuffle, 5, 2))
    assert [d.element_spec for d in cohort] == [d.element_spec for d in expected]
    assert list(map(listed, cohort)) == list(map(listed, expected))
    assert source.federated_type == tff.program.DatasetDataSource(expected).federated_type
    run = transcript(source.federated_type.member)
    wanted = run(expected)
    assert run(cohort) == wanted
    with shorthand.using(evaluator="plain"):
        assert run(cohort) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("data", [DATA, PLAIN_DATA], ids=["arrays", "datasets"])
@pytest.mark.parametrize(
    ("batch_size", "container", "shapes"),
    [
        (3, dict, {"s": [None], "y": [None], "x": [None, 2, 3]}),
        (3, collections.OrderedDict, {"x": [None, None, 3], "s": None, "y": [None]}),
        (None, collections.OrderedDict, {"y": None, "x": [None, 3], "s": []}),
        (None, collections.OrderedDict, {"y": [], "x": [2, None], "s": []}),
    ],
)
def test_fields_go_by_name_into_looser_types(evaluator, data, batch_size, container, shapes):
    dtypes = {"s": np.str_, "x": np.float32, "y": np.int64}
    fields = container((name, tff.TensorType(dtypes[name], s)) for name, s in shapes.items())
    run = transcript(tff.SequenceType(fields))
    cohort = data.as_data_source(batch_size, epochs=2, seed=1).selection_fn(4)(0)
    assert run(cohort) == run(list(pipelines(cohort.client_ids, batch_size, 2, False, 1, 0)))


def test_fields_of_one_type_are_not_swapped(evaluator):
    pair = collections.namedtuple("Pair", "b a")
    data = ClientData.from_arrays({"a": np.array([1, 2]), "b": np.array([10, 20])}, ["u", "u"])
    member = tff.SequenceType(pair(np.int64, np.int64))
    local = tff.tensorflow.computation(
        lambda d: d.reduce(np.int64(0), lambda total, e: total + e.b - e.a), member
    )
    run = tff.federated_computation(
        lambda c: tff.federated_sum(tff.federated_map(local, c)),
        tff.FederatedType(member, tff.CLIENTS),
    )
    assert run(data.as_data_source().iterator().select(2)) == 54


@pytest.mark.parametrize("data", [DATA, PLAIN_DATA], ids=["arrays", "datasets"])
def test_a_wrong_type_names_the_field(data):
    specs = dict(data.as_data_source(2).iterator().select(1)[0].element_spec)
    wrong = tff.SequenceType({**specs, "x": tf.TensorSpec([None, 2, 3], tf.float64)})
    cohort = data.as_data_source(2).iterator().select(2)
    with pytest.raises(TypeError, match=r"field x: expected float64\[\?,2,3\], found float32"):
        cohort.column(wrong, Where("argument"))
    del specs["s"]
    with pytest.raises(TypeError, match="the fields y, x, s"):
        cohort.column(tff.SequenceType(specs), Where("argument"))


def test_an_empty_cohort(evaluator):
    source = DATA.as_data_source(3, shuffle=True)
    cohort = source.iterator().select(0)
    assert (
        list(cohort) == cohort.client_ids == transcript(source.federated_type.member)(cohort) == []
    )


def unpacked(column):
    packed = shorthand.packed(column)
    rows, starts, stops = packed.parts
    return [
        [rows[starts[i, 0] : stops[i, 0]].tolist() for i in range(start, stop)]
        for start, stop in zip(packed.starts, packed.stops, strict=True)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_any_chunks_give_the_documented_batches(seed):
    random = np.random.default_rng(seed)
    ids = random.integers(0, random.integers(1, 12), random.integers(1, 80))
    batch_size, epochs, shuffle = random.integers(1, 9), random.integers(1, 4), seed % 4 > 0
    data = ClientData.from_arrays(np.arange(len(ids)), np.sort(ids) if seed % 3 == 0 else ids)
    ids = np.sort(ids) if seed % 3 == 0 else ids
    source = data.as_data_source(batch_size, epochs=epochs, shuffle=shuffle, seed=seed)
    cohort = source.selection_fn(20)(seed)
    expected = []
    for position, client_id in enumerate(cohort.client_ids):
        own, batches = np.flatnonzero(ids == client_id), []
        for epoch in range(epochs):
            rows = own[documented_order(len(own), seed, seed, position, epoch)] if shuffle else own
            batches += [rows[i : i + batch_size].tolist() for i in range(0, len(own), batch_size)]
        expected.append(batches)
    column = cohort.column(source.federated_type.member, Where("argument"))
    start, stop = sorted(random.choice(21, 2, replace=False))
    chunk = column.chunk(start, stop)
    assert unpacked(column) == expected
    assert unpacked(chunk) == expected[start:stop]
    shipped = pickle.loads(pickle.dumps(shorthand.trimmed(chunk)))
    for copy in chunk, shipped:
        assert len(copy) == len(copy.sizes()) == stop - start
        assert unpacked(copy.chunk(1, len(copy))) == expected[start + 1 : stop]
    assert [batch.tolist() for batch in cohort[start].as_numpy_iterator()] == expected[start]


def test_a_pickled_chunk_leaves_the_data_set_behind():
    data = ClientData.from_arrays(np.zeros((100_000, 8)), np.arange(100_000) % 20_000)
    source = data.as_data_source(2, shuffle=True)
    column = source.iterator().select(5000).column(source.federated_type.member, Where("argument"))
    assert (
        len(pickle.dumps(shorthand.trimmed(column.chunk(10, 20))))
        < 3 * column.chunk(10, 20).sizes().sum()
    )


def test_no_dataset_is_made_for_any_client(monkeypatch):
    source = DATA.as_data_source(3, epochs=2, shuffle=True, seed=1)
    run = transcript(source.federated_type.member)
    expected = run(list(source.selection_fn(8)(0)))
    monkeypatch.delattr(tf.data.Dataset, "from_tensor_slices")
    assert run(source.selection_fn(8)(0)) == expected


def test_every_order_is_equally_likely_and_independent():
    source = ClientData.from_arrays(np.arange(4), [0] * 4).as_data_source(
        4, epochs=2, shuffle=True, seed=0
    )

    def orders(round_number):
        cohort = source.selection_fn(24_000)(round_number)
        rows = shorthand.packed(
            cohort.column(source.federated_type.member, Where("argument"))
        ).parts[0]
        return np.unique(rows.reshape(-1, 4) @ 4 ** np.arange(4), return_inverse=True)[1]

    first, second = orders(0), orders(1)
    neighbours = {
        "epochs": (first[::2], first[1::2]),
        "positions": (first[::4], first[2::4]),
        "rounds": (first, second),
    }
    for name, (a, b) in neighbours.items():
        counts = np.bincount(a * 24 + b, minlength=576)
        # Chi-squared with 575 degrees of freedom has a deviation of 34.
        assert abs(((counts - counts.mean()) ** 2).sum() / counts.mean() - 575) < 140, name


def test_a_cohort_is_a_sequence():
    cohort = DATA.as_data_source(3, seed=0, replace=False).iterator().select(5)
    assert sorted(cohort.client_ids) == DATA.client_ids
    assert cohort[-1] is cohort[np.int64(4)] and cohort[1:3] == [cohort[1], cohort[2]]
    with pytest.raises(IndexError, match="5 clients, found 5"):
        cohort[5]


def test_real_datasets_are_made_lazily_and_shuffled_by_the_seed_alone(evaluator):
    made = []

    def create(client_id):
        made.append(client_id)
        return tf.data.Dataset.from_generator(
            lambda: range(12), output_signature=tf.TensorSpec([], tf.int64)
        )

    data = ClientData.from_clients_and_tf_fn(["a", "b", "c"], create)
    source = data.as_data_source(5, epochs=2, shuffle=True, seed=3)
    cohort_of = source.selection_fn(2)
    cohort = cohort_of(0)
    assert made == ["a"]
    batches = listed(cohort[0])
    assert made == ["a", cohort.client_ids[0]]
    assert [len(batch) for (batch,) in batches] == [5, 5, 2] * 2
    seen = [row for (batch,) in batches for row in batch]
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(12)) and seen[:12] != seen[12:]
    assert batches != listed(cohort[1]) and batches != listed(cohort_of(1)[0])
    tf.random.set_seed(11)
    try:
        assert listed(cohort[0]) == listed(cohort_of(0)[0]) == batches
    finally:
        tf.random.set_seed(None)
    local = tff.tensorflow.computation(
        lambda d: d.reduce(np.int64(0), lambda total, batch: total * 12 + batch[0]),
        source.federated_type.member,
    )
    run = tff.federated_computation(lambda c: tff.federated_map(local, c), source.federated_type)
    assert run(cohort_of(0))[0] == np.polyval([batch[0] for (batch,) in batches], 12)


def test_ragged_elements_shuffle_and_endless_ones_are_refused():
    rows = [[1], [2, 3], [], [4, 5, 6]]
    ragged = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(rows))
    data = ClientData.from_clients_and_tf_fn(["a"], lambda _: ragged)
    (batch,) = data.as_data_source(4, shuffle=True).iterator().select(1)[0]
    assert sorted(batch.to_list()) == sorted(rows)
    numbers = data.preprocess(lambda _: tf.data.Dataset.from_generator(lambda: range(30), tf.int64))
    alone = numbers.as_data_source(shuffle=True, seed=0).iterator().select(1)[0]
    gc.collect()
    assert sorted(listed(alone)) == [[row] for row in range(30)] != listed(alone) == listed(alone)
    endless = data.preprocess(lambda d: d.repeat()).as_data_source(shuffle=True)
    with pytest.raises(ValueError, match="endless"):
        endless.iterator().select(1)[0]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"batch_size": 0}, ValueError, "batch_size: expected at least 1"),
        ({"batch_size": 2.0}, TypeError, "batch_size: expected an integer"),
        ({"batch_size": 2**31}, ValueError, "batch_size: expected at most"),
        ({"epochs": 0}, ValueError, "epochs: expected at least 1"),
        ({"epochs": 10_001}, ValueError, "epochs: expected at most 10,000"),
        ({"shuffle": 100}, TypeError, "shuffle: expected True or False"),
        ({"seed": -1}, ValueError, "seed: expected"),
    ],
)
def test_bad_options(options, error, text):
    with pytest.raises(error, match=text):
        DATA.as_data_source(**options)


def test_the_largest_options_work():
    source = DATA.as_data_source(2**31 - 1, epochs=10_000, shuffle=True, seed=0)
    cohort = source.iterator().select(1)
    packed = shorthand.packed(cohort.column(source.federated_type.member, Where("argument")))
    assert packed.stops.tolist() == [10_000]
    whole = DATA.as_data_source(2**31 - 1, seed=0).iterator().select(1)
    assert len(listed(whole[0])) == 1


def test_selecting_everyone_with_replacement_warns_at_the_caller():
    with pytest.warns(UserWarning, match="with replacement") as caught:
        DATA.as_data_source().iterator().select(5)
    assert caught[0].filename == __file__
