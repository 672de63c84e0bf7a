"""Seeded programs, and what they mean: eager TensorFlow client by client, and NumPy.

`make oracle` runs a long search. The meaning uses nothing of fedcore's.

A local function is a list of statements on int64[3] registers, two variables and a dataset. Random
statements give values that do not depend on the draw, so results can be compared exactly; the
draws themselves are returned beside them, and must all differ.
"""

import argparse
import contextlib
import functools
import random

import keras
import numpy as np
import tensorflow as tf

Dataset = tf.data.Dataset
MODULUS = 10_007
BATCHES = tf.TensorSpec([None], tf.int64)
plain = tf.autograph.experimental.do_not_convert


def mix(a, b):
    return (a * 31 + b) % MODULUS


def digest(batch):
    """Depends on the order of a batch's values and on its size."""
    return tf.reduce_sum(batch * tf.range(1, tf.size(batch, tf.int64) + 1))


def look_up(values, key):
    entries = tf.lookup.KeyValueTensorInitializer(tf.range(3, dtype=tf.int64), values)
    return tf.lookup.StaticHashTable(entries, -1).lookup(key % 4)


def remembered(a, b):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 7)
    table.insert(a[:1] % 3, b[:1])
    return table.lookup(b % 3) + table.size()


PURE = [
    mix,
    lambda a, b: tf.where(a > b, a - b, tf.reduce_max(b)),
    lambda a, b: tf.cumsum(tf.concat([a[1:], b[:1]], 0), reverse=True) % MODULUS,
    lambda a, b: tf.gather(a, b % 3),
    lambda a, b: tf.math.unsorted_segment_sum(a, b % 4 - 1, 3) % MODULUS,
    lambda a, b: tf.math.bincount(tf.cast(a % 3, tf.int32), b, 3, 3, tf.int64) % MODULUS,
    lambda a, b: tf.matmul(a[:, None] % 9 * b, a[:, None] % 5)[:, 0] % MODULUS,
    lambda a, b: tf.tensor_scatter_nd_add(a, b[:2, None] % 3, b[1:]),
]
AWKWARD = [
    lambda a, b: b + tf.reduce_sum(tf.boolean_mask(a, a % 2 == 0)) % MODULUS,
    lambda a, b: b + tf.cast(tf.strings.length(tf.strings.as_string(a)), tf.int64),
    lambda a, b: tf.sort(tf.random.shuffle(a)) + b,
    lambda a, b: a + tf.random.stateless_uniform([3], b[:2], 0, 99, tf.int64),
    lambda a, b: a + tf.random.uniform([3], 0, 1, tf.int64),
    remembered,
]


class Writer:
    """Makes a local function from `rng`. Each part is `f(scope, registers) -> registers`."""

    def __init__(self, rng):
        self.rng = rng
        # Only programs without awkward parts can take the fastest paths.
        self.is_tame = rng.random() < 0.5

    def function(self, reads_data):
        body = self.block(0, reads_data, self.rng.randint(2, 4))
        if reads_data:
            body = chained([self.over_data(0), body])
        draw = None if self.is_tame else self.rng.choice(DRAWS)

        def function(a, b, data=None):
            scope = Scope(data, [tf.Variable(a), tf.Variable(b % 5)])
            a, b = body(scope, (a, b))
            result = mix(mix(a, b), mix(*scope.variables))
            return tf.ensure_shape(result, [3]), draw() if draw else tf.zeros([0], tf.float64)

        return function

    def block(self, depth, reads_data, length=None):
        kinds = [self.arithmetic, self.arithmetic, self.state]
        if depth < 2:
            kinds += [self.branch, self.loop, self.call]
        count = length or self.rng.randint(1, 2)
        return chained(
            [
                self.over_data(depth)
                if reads_data and depth < 2 and self.rng.random() < 0.25
                else self.rng.choice(kinds)(depth, reads_data)
                for _ in range(count)
            ]
        )

    def arithmetic(self, *_):
        op = self.rng.choice(PURE if self.is_tame else [*PURE, *AWKWARD, look_up, look_up])
        return lambda scope, r: (r[1], tf.ensure_shape(op(*r), [3]))

    def state(self, *_):
        index, move = self.rng.randrange(2), self.rng.randrange(3)

        def part(scope, r):
            variable = scope.variables[index]
            before = variable.read_value()
            if move == 0:
                variable.assign(mix(before, r[0]))
            elif move == 1:
                variable.assign_add(r[1] % 7)
            return mix(r[0], before), mix(r[1], variable)

        return part

    def branch(self, depth, reads_data):
        count = 2 if self.is_tame else self.rng.randint(2, 3)
        parts = [self.block(depth + 1, reads_data) for _ in range(count)]

        def part(scope, r):
            branches = [lambda p=p: p(scope, r) for p in parts]
            if count == 2:
                return tuple(tf.cond(r[0][0] % 2 == 0, *branches))
            return tuple(tf.switch_case(tf.cast(r[0][0] % 3, tf.int32), branches))

        return part

    def loop(self, depth, reads_data):
        body, is_fixed = self.block(depth + 1, reads_data), self.rng.random() < 0.6

        def part(scope, r):
            steps = 2 if is_fixed else r[1][0] % 3
            start = (tf.constant(0, tf.int64), *r)
            found = tf.while_loop(
                lambda i, *_: i < steps, lambda i, *r: (i + 1, *body(scope, r)), start
            )
            return tuple(found[1:])

        return part

    def call(self, depth, reads_data):
        body = self.block(depth + 1, reads_data)

        def part(scope, r):
            function = lambda *r: body(scope, r)  # noqa: E731
            if not tf.executing_eagerly():
                function = tf.function(function, autograph=False)
            return function(*function(*r))

        return part

    def over_data(self, depth):
        stages = [self.stage() for _ in range(self.rng.randint(0, 2 if self.is_tame else 4))]
        body, by_iterator = self.block(depth + 1, False), self.rng.random() < 0.4

        def part(scope, r):
            def step(r, batch):
                return body(scope, (mix(r[0], digest(batch)), r[1]))

            data = scope.data
            for stage in stages:
                data = stage(data, scope, r)
            if tf.executing_eagerly():
                # Every element is made when it is asked for, and not before.
                for batch in data.with_options(unhurried()):
                    r = step(r, batch)
                return r
            return (iterated if by_iterator else reduced)(data, r, step)

        return part

    def stage(self):
        rng = self.rng
        size, seed, index = rng.randint(1, 4), rng.randint(0, 9), rng.randrange(2)
        tame = [
            lambda d, scope, r: d.map(plain(lambda b: (b + r[0][0]) % MODULUS)),
            lambda d, scope, r: d.map(plain(lambda b: b[::-1] + scope.variables[index][0])),
            lambda d, scope, r: d.take(size),
        ]
        others = [
            lambda d, scope, r: d.filter(plain(lambda b: digest(b) % 3 != r[1][0] % 3)),
            lambda d, scope, r: d.take_while(plain(lambda b: digest(b) % 5 != 0)),
            lambda d, scope, r: d.scan(r[0][0], plain(lambda s, b: (mix(s, digest(b)), b + s))),
            lambda d, scope, r: d.skip(size - 1),
            lambda d, scope, r: d.repeat(size % 3),
            lambda d, scope, r: d.shuffle(size, seed=seed),
            lambda d, scope, r: d.unbatch().batch(size),
            lambda d, scope, r: d.cache(),
        ]
        return rng.choice(tame if self.is_tame else tame + others)


class Scope:
    def __init__(self, data, variables):
        self.data, self.variables = data, variables


def chained(parts):
    def whole(scope, registers):
        for part in parts:
            registers = part(scope, registers)
        return tuple(registers)

    return whole


def unhurried():
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.shuffle_and_repeat_fusion = True
    return options


def reduced(data, r, step):
    return data.reduce(tuple(r), plain(step))


def iterated(data, r, step):
    batches = iter(data)

    def body(_, *r):
        found = batches.get_next_as_optional()
        r = tf.cond(found.has_value(), lambda: step(r, found.get_value()), lambda: r)
        return found.has_value(), *r

    return tuple(tf.while_loop(lambda more, *_: more, body, (True, *r))[1:])


def uniform(*_):
    return tf.random.uniform([2], dtype=tf.float64)


DRAWS = [
    uniform,
    lambda: tf.cond(uniform()[0] < 0.5, uniform, tf.function(uniform, autograph=False)),
    lambda: Dataset.range(1).map(plain(uniform)).get_single_element(),
    lambda: tf.cast(next(iter(Dataset.range(999).shuffle(999).batch(9))), tf.float64),
    lambda: keras.random.uniform([2], dtype="float64"),
    lambda: tf.cast(keras.layers.GaussianNoise(1.0)(tf.zeros([4]), training=True), tf.float64),
]


def counting(dataset, state):
    """Its map reads and changes Python's state."""

    def add_count(x):
        state.calls += 1
        return tf.add(x, state.calls // 3)

    return dataset.map(add_count).map(add_count)


def enlarged(dataset, _):
    wide = dataset.map(plain(lambda x: tf.fill([600_000], x))).batch(2)
    return wide.map(plain(lambda b: b[:, -1])).unbatch()


NOISE = keras.layers.GaussianNoise(1.0, seed=1)
# Each draws, and changes nothing by it.
RANDOM_MAPS = [
    lambda x: x + tf.random.uniform([], 0, 1, tf.int64, seed=3),
    lambda x: tf.random.shuffle(tf.stack([x, x]))[0],
    lambda x: x + tf.cast(NOISE(tf.zeros([1]), training=True)[0] > 99, tf.int64),
]
FIRST_STEPS = [
    lambda dataset, _: dataset,
    counting,
    lambda d, _: (
        d.map(plain(lambda x: tf.fill([600_000], x))).shuffle(2, seed=1).map(tf.reduce_max)
    ),
    enlarged,
    *(lambda dataset, _, f=f: dataset.map(f) for f in RANDOM_MAPS),
]


def client_dataset(rng, rows, first_step, source):
    """For each client, a function that makes its dataset anew."""
    size, seed = rng.randint(1, 4), rng.randint(0, 9)
    before = [
        lambda d: d,
        lambda d: d.shuffle(size + 2, seed=seed),
        lambda d: d.repeat(2),
        lambda d: d.skip(1).take(size + 3),
        lambda d: d.map(plain(lambda x: x * 3 % 17)),
        lambda d: d.filter(plain(lambda x: x % 3 != 0)),
        lambda d: d.shuffle(9, seed=seed, reshuffle_each_iteration=False),
        lambda d: d.shard(2, seed % 2),
    ]
    after = [*before[:4], lambda d: d.map(plain(lambda b: b + 1)), prefetched]
    # No pipeline has this step, so the dataset goes through tf.data.
    after.append(lambda d: d.ignore_errors())
    steps = [
        *rng.choices(before, k=rng.randint(0, 2)),
        lambda d: d.batch(size),
        *rng.choices(after, k=rng.randint(0, 2)),
    ]

    def make(client, is_meaning=False):
        dataset = (Dataset.from_tensor_slices if is_meaning else source)(rows[client])
        dataset = first_step(dataset, argparse.Namespace(calls=client))
        for step in steps:
            dataset = dataset if is_meaning and step is prefetched else step(dataset)
        # A function's own steps are not joined with these.
        return dataset.take(99) if is_meaning else dataset

    return [functools.partial(make, client) for client in range(len(rows))]


def prefetched(dataset):
    """The meaning leaves it out: timing decides how many passes of a shuffle it begins."""
    return dataset.prefetch(1)


def fold(state, x):
    return (state * 5 + x) % MODULUS


# Each intrinsic for fedcore, and its meaning on an array with a row for each client.
AGGREGATES = [
    (lambda tff, x: tff.federated_sum(x), lambda x: x.sum(0)),
    (lambda tff, x: tff.federated_max(x), lambda x: x.max(0)),
    (lambda tff, x: tff.federated_min(x), lambda x: x.min(0)),
    (lambda tff, x: tff.federated_secure_sum(x, np.int64(MODULUS)), lambda x: x.sum(0)),
    (
        lambda tff, x: tff.backends.mapreduce.federated_secure_modular_sum(x, np.int64(13)),
        lambda x: x.sum(0) % 13,
    ),
    (
        lambda tff, x: tff.federated_aggregate(
            x, np.int64([0, 1, 2]), *map(tff.tensorflow.computation, (fold, fold, lambda s: s))
        ),
        lambda x: folded(x),
    ),
]


def folded(rows):
    state = np.int64([0, 1, 2])
    for row in rows:
        state = fold(state, row)
    return state


class Program:
    """Rounds of a map at the clients, an aggregation, and perhaps a map at the server."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.global_seed = rng.choice([None, seed])
        self.stages = [
            (
                Writer(rng).function(reads_data := rng.random() < 0.8),
                reads_data,
                rng.choice(AGGREGATES),
                Writer(rng).function(False) if rng.random() < 0.3 else None,
            )
            for _ in range(rng.randint(1, 2))
        ]

    def computation(self, tff):
        def local(function, reads_data):
            def with_data(a, b, data):
                return function(a, b, data)

            return tff.tensorflow.computation(
                with_data if reads_data else function_of_two(function)
            )

        def program(total, values, data):
            draws = []
            for at_client, reads_data, (aggregate, _), at_server in self.stages:
                given = (tff.federated_broadcast(total), values, *[data] * reads_data)
                values, drawn = tff.federated_map(local(at_client, reads_data), given)
                draws.append(drawn)
                total = aggregate(tff, values)
                if at_server:
                    total = tff.federated_map(local(at_server, False), (total, total))[0]
            return total, values, draws

        vector = tff.TensorType(np.int64, [3])
        return tff.federated_computation(
            program,
            tff.FederatedType(vector, tff.SERVER),
            tff.FederatedType(vector, tff.CLIENTS),
            tff.FederatedType(tff.SequenceType(BATCHES), tff.CLIENTS),
        )

    def meaning(self, total, values, makers):
        for at_client, _, (_, aggregate), at_server in self.stages:
            pairs = zip(values, makers, strict=True)
            values = np.array([at_client(*tensors(total, v), make(True))[0] for v, make in pairs])
            total = aggregate(values)
            if at_server:
                total = at_server(*tensors(total, total))[0].numpy()
        return total, values


def function_of_two(function):
    return lambda a, b: function(a, b)


def tensors(*arrays):
    return map(tf.constant, arrays)


@contextlib.contextmanager
def seeded(seed):
    tf.random.set_seed(seed)
    try:
        yield
    finally:
        tf.random.set_seed(None)


def check(tff, seed, settings=({},)):
    """Runs a program on different clients, twice in a context of each of these settings."""
    program, numbers, drawn = Program(seed), np.random.default_rng(seed), []

    def of_client_data(values):
        data = tff.simulation.datasets.ClientData.from_arrays(
            np.append(values, 0), [0] * (len(values) + 1)
        )
        return data.create_tf_dataset_for_client(0).take(len(values))

    first_step = FIRST_STEPS[seed % len(FIRST_STEPS)]
    source = of_client_data if seed % 2 else Dataset.from_tensor_slices
    with seeded(program.global_seed):
        computation = program.computation(tff)
        for count in (1, 4):
            total, values = numbers.integers(0, 99, 3), numbers.integers(0, 99, (count, 3))
            rows = [numbers.integers(0, 50, numbers.choice([0, 1, 5, 5, 6])) for _ in values]
            makers = client_dataset(program.rng, rows, first_step, source)
            expected = program.meaning(total, values, makers)
            datasets = [make() for make in makers]
            for options in 2 * [*settings[: None if count > 1 else 1]]:
                context = tff.backends.test.create_sync_test_cpp_execution_context(**options)
                with tff.framework.get_context_stack().install(context):
                    *found, draws = computation(total, values, datasets)
                np.testing.assert_equal(
                    [found[0], np.array(found[1])], list(expected), f"seed {seed}, {options}"
                )
                drawn += [draw.tobytes() for stage in draws for draw in stage if draw.size]
    assert len(set(drawn)) == len(drawn), f"seed {seed} repeats a draw"
