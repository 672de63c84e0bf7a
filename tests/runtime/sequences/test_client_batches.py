"""`ClientBatches` gives what tf.data gives, for clients of every origin."""

import collections
import itertools
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.runtime.sequences import streaming, tensors
from fedcore.runtime.sequences.reading import ClientBatches
from fedcore.runtime.values.arguments import Arguments
from fedcore.types import nests
from fedcore.types.nests import Where

ClientData = tff.simulation.datasets.ClientData
OWNERS = np.random.default_rng(0).permutation(np.repeat(np.arange(6), [1, 4, 9, 9, 13, 30]))
ROWS = np.arange(len(OWNERS))
ARRAYS = collections.OrderedDict(
    y=ROWS,
    x=np.arange(len(ROWS) * 3, dtype=np.float32).reshape(-1, 3),
    words=[list(range(row % 4)) for row in ROWS],
    name=[f"n{row}" for row in ROWS],
)


def batches_of(clients, kind):
    at_clients = tff.FederatedType(kind, tff.CLIENTS)
    return ClientBatches(Arguments(clients, at_clients, Where("clients")).leaves[0])


def plain(leaves):
    return [(np.shape(leaf), np.asarray(leaf).tolist()) for leaf in leaves]


def through_tf_data(clients, kind):
    where = Where("element")
    return [
        [plain(x for x, *_ in nests.flatten(e, kind.element, where)) for e in x.as_numpy_iterator()]
        for x in clients
    ]


def by_each(batches):
    return [list(map(plain, client)) for client in batches.each()]


def by_turns(batches):
    found = [[] for _ in range(len(batches))]
    for members, leaves in batches.turns():
        assert (np.diff(members) > 0).all()
        for row, member in enumerate(members):
            found[member].append(plain(leaf[row, ...] for leaf in leaves))
    return found


@pytest.mark.parametrize("limit", [None, 2000, 40])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"epochs": 2, "shuffle": True},
        {"batch_size": 4, "epochs": 3, "max_batches": 7},
        {"batch_size": 4, "epochs": 3, "max_batches": 7, "shuffle": True},
    ],
    ids=str,
)
def test_a_cohort_is_read_as_its_datasets_are(options, limit, monkeypatch):
    source = ClientData.from_arrays(ARRAYS, OWNERS).as_data_source(seed=1, **options)
    cohort, kind = source.cohort([4, 0, 5, 2, 3, 1]), source.federated_type.member
    wanted = through_tf_data(cohort, kind)
    if limit:
        monkeypatch.setattr(tensors, "MAX_BYTES", limit)
        monkeypatch.setattr(streaming, "BLOCK_BYTES", 500)
    batches = batches_of(cohort, kind)
    assert by_each(batches) == by_turns(batches) == wanted
    # A type without names takes the fields as they were given, and not as tf.data sorts them.
    assert by_turns(batches_of(cohort, tff.SequenceType(tuple(kind.element)))) == wanted


def test_lists_and_all_kinds_of_datasets_are_read():
    kind = tff.SequenceType(tff.TensorType(np.int64, [None]))
    spec = tf.TensorSpec([], tf.int64)
    clients = [
        tf.data.Dataset.range(5).batch(2),
        tf.data.Dataset.range(0).batch(2),
        tf.data.Dataset.range(7).map(lambda x: x * x).batch(3),
        tf.data.Dataset.from_generator(lambda: [1, 2, 3], output_signature=spec).batch(2),
    ]
    wanted = through_tf_data(clients, kind)
    listed = [list(client.as_numpy_iterator()) for client in clients]
    for given in (clients, clients[:3], listed, [*clients[:2], *listed[2:]]):
        batches = batches_of(given, kind)
        assert by_each(batches) == by_turns(batches) == wanted[: len(given)]
    assert by_each(batches_of([], kind)) == by_turns(batches_of([], kind)) == []


def test_each_pass_over_a_seeded_shuffle_has_its_next_order():
    kind, dataset = tff.SequenceType(np.int64), tf.data.Dataset.range(9).shuffle(9, seed=3)
    batches = batches_of([dataset], kind)
    found = [by_each(batches), by_turns(batches), by_each(batches)]
    assert found == [through_tf_data([dataset], kind) for _ in range(3)]


def test_clients_with_full_batches_take_them_together():
    source = ClientData.from_arrays(ROWS, OWNERS).as_data_source(4)
    turns = batches_of(source.cohort(range(1, 6)), source.federated_type.member).turns()
    assert [leaves[0].shape for _, leaves in turns] == [
        *[(5, 4), (4, 4), (2, 4), (1, 4), (1, 4), (1, 4), (1, 4)],
        *[(1, 2), (3, 1)],
    ]


def test_writing_to_a_batch_changes_nothing_else():
    rows = np.arange(4.0)
    source = ClientData.from_arrays(rows, [0] * 4).as_data_source(4)
    for clients in (source.cohort([0]), [[rows]]):
        batches = batches_of(clients, source.federated_type.member)
        next(next(batches.each()))[0][...] = -1
        next(batches.turns()).leaves[0][...] = -1
        assert by_each(batches) == [[plain([np.arange(4.0)])]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_huge_client_takes_little_memory(shuffle):
    data = ClientData.from_arrays(np.zeros((20_000, 64), np.float32), np.zeros(20_000, int))
    source = data.as_data_source(8, epochs=10_000, shuffle=shuffle)
    batches = batches_of(source.cohort([0]), source.federated_type.member)
    tracemalloc.start()
    count = sum(len(x) for (x,) in itertools.islice(next(batches.each()), 6000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 48_000
    assert peak < 16 << 20
