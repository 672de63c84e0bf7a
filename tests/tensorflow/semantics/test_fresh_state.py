"""Every client and call has its own tables, variables and random numbers."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import stateful_random_ops

import fedcore as tff
from shorthand import clients, mapped, on_both_evaluators, server, using

local = tff.tensorflow.computation
Dataset = tf.data.Dataset
PAIR = tff.TensorType(np.int64, [2])
ZERO = np.int64(0)


def table_of(values):
    keys = tf.range(tf.size(values, tf.int64))
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), -1)


def second(values):
    return table_of(values).lookup(tf.constant(1, tf.int64))


def twice(values):
    function = tf.function(second)
    return function(values) * 100 + function(values + 1)


def in_each_step(values):
    def step(index, total):
        return index + 1, total * 100 + second(values + index)

    return tf.while_loop(lambda index, _: index < 3, step, (ZERO, ZERO))[1]


def kept_after_its_function(values):
    kept = []

    @tf.function
    def build():
        kept.append(table_of(values))

    build()
    return tf.raw_ops.LookupTableFindV2(
        table_handle=kept[0].resource_handle, keys=np.int64(1), default_value=np.int64(-1)
    )


def with_buckets(values):
    @tf.function
    def look_up():
        entries = tf.lookup.KeyValueTensorInitializer(tf.constant([5, 6], tf.int64), values)
        return tf.lookup.StaticVocabularyTable(entries, 1).lookup(tf.constant(6, tf.int64))

    return look_up()


def from_a_dataset(values):
    entries = Dataset.zip(Dataset.range(2), Dataset.from_tensor_slices(values))
    table = tf.lookup.StaticHashTable(tf.data.experimental.DatasetInitializer(entries), -1)
    return table.lookup(tf.constant(1, tf.int64))


TABLES = {
    "function": twice,
    "branch": lambda v: tf.cond(v[0] > 1, lambda: second(v), lambda: second(-v)),
    "case": lambda v: tf.switch_case(tf.cast(v[0] % 2, tf.int32), [lambda: second(v)] * 2),
    "loop": in_each_step,
    "kept": kept_after_its_function,
    "buckets": with_buckets,
    "dataset": from_a_dataset,
}


@pytest.mark.parametrize("place", TABLES)
def test_a_table_holds_its_own_clients_data(place):
    function = TABLES[place]
    expected_of = twice_eagerly if place == "function" else function
    inner = local(function, PAIR)
    for comp in (mapped(inner), mapped(local(lambda v: inner(v), PAIR))):
        for data in ([[1, 2], [3, 4], [6, 5]], [[9, 8], [1, 7]]):
            expected = [int(expected_of(tf.constant(v, tf.int64))) for v in data]
            assert on_both_evaluators(comp, data) == expected


def twice_eagerly(values):
    return second(values) * 100 + second(values + 1)


@pytest.mark.parametrize("where", ["map", "reduce"])
def test_a_table_for_each_element(where):
    def digits(data):
        if where == "map":
            return data.map(second).reduce(ZERO, lambda total, x: total * 10 + x)
        return data.reduce(ZERO, lambda total, pair: total * 10 + second(pair))

    comp = mapped(local(digits, tff.SequenceType(PAIR)))
    data = [[[0, 1], [0, 2]], [[0, 3], [0, 4], [0, 5]]]
    assert on_both_evaluators(comp, data) == [12, 345]
    assert comp([Dataset.from_tensor_slices(np.int64(v)).ignore_errors() for v in data]) == [
        12,
        345,
    ]


def test_a_table_from_each_clients_file(tmp_path):
    def line_of_b(path):
        index = tf.lookup.TextFileIndex
        lines = tf.lookup.TextFileInitializer(
            path, tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
        )
        return tf.lookup.StaticHashTable(lines, -1).lookup(tf.constant("b"))

    for name in ("ab", "ba", "acb"):
        (tmp_path / name).write_text("\n".join(name))
    paths = [str(tmp_path / name) for name in ("ab", "ba", "acb")]
    assert on_both_evaluators(mapped(local(line_of_b, np.str_)), paths) == [1, 0, 2]


def test_what_was_made_outside_cannot_be_changed():
    key = tf.constant([1], tf.int64)
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    dense = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, 0, -1, -2)
    numbers, queue = iter(Dataset.range(9)), tf.queue.FIFOQueue(9, tf.int64)
    changes = {
        "writes to a table": [
            lambda: table.insert(key, key),
            lambda: table.remove(key),
            tf.function(lambda: [dense.insert(key, key), key][1]),
        ],
        "advances an iterator": [lambda: next(numbers)],
        "changes a queue": [lambda: queue.enqueue(ZERO)],
    }
    for words, functions in changes.items():
        for change in functions:
            with pytest.raises(ValueError, match=f"{words} that was made outside"):
                local(lambda x, change=change: [change(), x][1], np.int32)
    read = mapped(local(table.lookup, np.int64))
    table.insert(key, key + 4)
    assert read([1, 2]) == [5, 0]


def test_a_queue_inside_is_refused():
    def through(queue):
        queue.enqueue(ZERO)
        return queue.dequeue()

    for kind in (tf.queue.FIFOQueue, tf.queue.PaddingFIFOQueue):
        with pytest.raises(ValueError, match=r"Queue\w+, on contents that TensorFlow keeps"):
            local(lambda kind=kind: through(kind(9, tf.int64, [[]])))()


def made_in_a_function(first_value):
    made = []

    @tf.function
    def read():
        if not made:
            made.append(first_value())
        return tf.convert_to_tensor(getattr(made[0], "state", made[0]))

    return read()


def noise(*_):
    return tf.random.uniform([4])


def first_of(dataset):
    return next(iter(dataset.batch(16)))


def in_a_loop(draw):
    return tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, x + draw()), (0, tf.zeros([4])))[
        1
    ]


ROW = np.ones((1, 64), np.float32)
DRAWS = {
    "op": noise,
    "dropout": lambda: keras.layers.Dropout(0.5)(ROW, training=True),
    "noise layer": lambda: tf.function(keras.layers.GaussianNoise(1.0))(ROW, training=True),
    "keras.random": lambda: keras.random.normal([4]),
    "seed generator": lambda: keras.random.normal([4], seed=keras.random.SeedGenerator()),
    "variable": lambda: made_in_a_function(lambda: tf.Variable(noise())),
    "variable of a function": lambda: made_in_a_function(lambda: tf.Variable(noise)),
    "shuffle": lambda: first_of(Dataset.range(99).shuffle(99)),
    "inner shuffle": lambda: first_of(Dataset.range(1).flat_map(shuffled)),
    "random dataset": lambda: first_of(Dataset.random()),
    "sampling": lambda: first_of(Dataset.sample_from_datasets([Dataset.range(99)] * 9)),
    "loop in a map": lambda: first_of(Dataset.range(2).map(lambda _: in_a_loop(noise))),
    "filter": lambda: first_of(Dataset.range(999).filter(lambda _: noise()[0] < 0.1)),
    "reduce": lambda: Dataset.range(2).reduce(tf.zeros([4]), lambda a, _: a + noise()),
    "other ops in a map": lambda: tf.nest.flatten(first_of(Dataset.range(2).map(other_ops))),
}


def shuffled(_):
    return Dataset.range(99).shuffle(99)


def other_ops(_):
    return (
        tf.random.normal([2], dtype=tf.float64),
        tf.random.truncated_normal([2]),
        tf.random.uniform([2], 0, 10**9, tf.int32),
        tf.random.categorical(tf.zeros([1, 99]), 9),
        tf.ensure_shape(tf.random.gamma([3], [1.0, 2.0]), [3, 2]),
        tf.ensure_shape(tf.random.poisson([3], [1e4, 2e4]), [3, 2]),
        tf.random.shuffle(tf.range(20)),
    )


@pytest.fixture
def global_seed():
    yield keras.utils.set_random_seed
    tf.random.set_seed(None)


def draws_of(name):
    """From two computations of one function: in two rounds of three clients, and called alone."""
    found = []
    for _ in range(2):
        draw = local(lambda _: DRAWS[name](), np.int32)
        comp = mapped(draw)
        found += [*comp([0] * 3), *comp([0] * 3), draw(0), draw(0)]
    return [array.tobytes() for result in found for array in tf.nest.flatten(result)]


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAWS)
def test_every_client_call_and_computation_draws_its_own_numbers(name, global_seed):
    global_seed(0)
    seeded = draws_of(name)
    assert len(set(seeded)) == len(seeded)
    global_seed(0)
    assert draws_of(name) == seeded
    if "variable" in name or "keras" in name or name == "dropout":
        tf.random.set_seed(None)
        unseeded = draws_of(name)
        assert len(set(unseeded)) == len(unseeded)


def test_the_global_generators_work_inside_and_afterwards(monkeypatch):
    monkeypatch.setattr(stateful_random_ops, "global_generator", None)
    keras.backend.clear_session()
    for draw in (lambda: tf.random.get_global_generator().normal([4]), DRAWS["keras.random"]):
        for _ in range(2):
            comp = mapped(local(lambda _, draw=draw: draw(), np.int32))
            found = [*comp([0] * 3), *comp([0] * 3), draw().numpy(), draw().numpy()]
            assert len({array.tobytes() for array in found}) == 8


def test_a_generator_made_in_a_function():
    def first_state(_):
        return made_in_a_function(tf.random.Generator.from_non_deterministic_state)

    assert len({state.tobytes() for state in mapped(local(first_state, np.int32))([0] * 3)}) == 3


def test_one_function_draws_anew_wherever_it_is_called(global_seed):
    global_seed(5)
    shared = tf.function(lambda: in_a_loop(noise))
    inner = local(noise, np.int32)
    drawn = local(lambda: [shared(), shared(), noise(), inner(0), inner(0), in_a_loop(noise)])()
    assert len({array.tobytes() for array in drawn}) == 6


@pytest.mark.parametrize("seed", [None, 3])
def test_a_seed_of_its_own_means_what_it_does_in_eager_tensorflow(seed, global_seed):
    tf.random.set_seed(seed)
    for draw in (
        lambda: first_of(Dataset.range(99).shuffle(99, seed=0)),
        lambda: first_of(Dataset.range(99).shuffle(99, seed=1)),
        lambda: keras.layers.Dropout(0.5, seed=1)(ROW, training=True),
        lambda: keras.random.normal([4], seed=keras.random.SeedGenerator(1)),
        lambda: tf.random.Generator.from_seed(1).normal([4]),
    ):
        comp = mapped(local(lambda _, draw=draw: draw(), np.int32))
        np.testing.assert_allclose([*comp([0, 0]), *comp([0])], [draw()] * 3, rtol=1e-5)


def test_ops_with_one_seed_stay_alike_in_a_map():
    def flip(*_):
        return tf.random.uniform([], seed=4)

    def pairs(_):
        both = Dataset.range(9).map(lambda _: (flip(), flip()))
        return tf.nest.flatten(first_of(Dataset.zip(both, Dataset.range(9).map(flip))))

    first, other = mapped(local(pairs, np.int32))([0, 0])
    np.testing.assert_equal(first[1:], first[:-1])
    assert not np.array_equal(first[0], other[0])


def test_an_op_that_cannot_keep_its_seed_in_a_map_says_so():
    def sample(_):
        return tf.random.uniform_candidate_sampler([[ZERO]], 1, 9, False, 10**6, seed=1)[0]

    comp = local(lambda: first_of(Dataset.range(1).map(sample)))
    with pytest.warns(UserWarning, match="UniformCandidateSampler ignores its seed"):
        assert not np.array_equal(comp(), comp())


def digits(data):
    return data.reduce(ZERO, lambda total, x: total * 10 + x)


def seeded_datasets(tmp_path):
    (tmp_path / "lines").write_text("\n".join("123456"))
    six, offset = Dataset.range(1, 7), tf.Variable(ZERO)
    spec = tf.TensorSpec([], tf.int64)
    return [
        lambda: six.shuffle(6, seed=1),
        lambda: six.cache().shuffle(3, seed=2).map(lambda x: x + offset).prefetch(1),
        lambda: Dataset.zip(six, six.shuffle(6, seed=3)).map(lambda _, x: x),
        lambda: tf.function(lambda: six.shuffle(6, seed=4))(),
        lambda: Dataset.from_generator(lambda: range(6), output_signature=spec).shuffle(6, seed=5),
        lambda: (
            tf.data.TextLineDataset(str(tmp_path / "lines"))
            .shuffle(6, seed=6)
            .map(lambda line: tf.strings.to_number(line, tf.int64))
        ),
        lambda: Dataset.random(7, rerandomize_each_iteration=True).take(6).map(lambda x: x % 9),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("evaluator", "count"), [("fused", None), ("plain", 2)])
def test_a_seeded_shuffle_starts_anew_for_each_call_client_and_step(evaluator, count, tmp_path):
    numbers = tff.SequenceType(np.int64)
    epochs = local(lambda data: [digits(data), digits(data)], numbers)
    at_each = local(lambda data, _: epochs(data), numbers, numbers)

    @tff.federated_computation(server(numbers), clients(numbers))
    def everywhere(one, each):
        sent = tff.federated_map(at_each, (tff.federated_broadcast(one), each))
        return tff.federated_map(epochs, one), sent, [tff.federated_map(epochs, each) for _ in "ab"]

    for make in seeded_datasets(tmp_path)[:count]:
        reference, given = make(), make()
        expected = [int(digits(reference)) for _ in range(2)]
        assert expected[0] != expected[1]
        digits(given)
        with using(evaluator=evaluator):
            assert epochs(given) == expected
            found = everywhere(given, [given] * 2)
            assert found == (expected, [expected] * 2, [[expected] * 2] * 2)
            assert epochs(given) == expected


def test_a_restarted_dataset_sees_a_variables_new_value():
    offset = tf.Variable(ZERO)
    data = Dataset.range(3).shuffle(3, seed=1).map(lambda x: x * 0 + offset)
    comp = local(digits, tff.SequenceType(np.int64))
    assert comp(data) == 0
    offset.assign(2)
    assert comp(data) == 222


def test_a_computation_outlives_the_python_objects_of_its_variables():
    def add_one(x):
        # A cycle, as in a model, which lasts until a collection.
        holder = [tf.Variable(1.0)]
        holder.append(holder)
        return holder[0].assign_add(x)

    gc.disable()
    try:
        inner = local(add_one, np.float32)
        gc.collect(0)
    finally:
        gc.enable()
    assert local(lambda x: inner(x) + inner(x), np.float32)(2.0) == 6.0
