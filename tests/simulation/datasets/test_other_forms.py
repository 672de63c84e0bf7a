"""Frames of other libraries, named columns, rows of unequal lengths and arrays on disk."""

import dataclasses
import pickle

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf

import fedcore as tff
import shorthand
from fedcore.types.nests import Where
from shorthand import assert_same, mapped

ClientData = tff.simulation.datasets.ClientData
COLUMNS = {
    "user": ["bo", "al", "bo", "cy"],
    "age": [31, 58, 32, 7],
    "score": [0.5, 1.5, 2.5, 3.5],
    "is_new": [True, False, True, True],
    "town": ["Oslo", "Lima", "Oslo", "Ås"],
    "point": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0]],
    "words": [["a"], ["b", "c"], [], ["d"]],
}


def everything(data):
    return {
        client: [
            tf.nest.map_structure(lambda x: np.asarray(x).tolist(), example)
            for example in data.create_tf_dataset_for_client(client).as_numpy_iterator()
        ]
        for client in data.client_ids
    }


def in_pieces():
    """Sliced, in several chunks, and with the types that files and Polars bring."""
    table = pa.table(COLUMNS)
    table = table.set_column(0, "user", table["user"].dictionary_encode())
    table = table.set_column(4, "town", table["town"].cast(pa.string_view()))
    table = table.set_column(5, "point", table["point"].cast(pa.list_(pa.float64(), 2)))
    return pa.concat_tables([table.slice(0, 1), table.slice(1)])


FRAMES = {
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "arrow": lambda: pa.table(COLUMNS),
    "pieces": in_pieces,
    "polars": lambda: pl.DataFrame(COLUMNS, schema_overrides={"town": pl.Categorical}),
}


@pytest.mark.parametrize("library", FRAMES)
def test_every_library_gives_the_same_clients(library):
    data = ClientData.from_dataframe(FRAMES[library](), "user")
    names = list(COLUMNS)[1:]
    assert everything(data)["bo"] == [
        dict(zip(names, [31, 0.5, True, b"Oslo", [1, 2], [b"a"]], strict=True)),
        dict(zip(names, [32, 2.5, True, b"Oslo", [5, 6], []], strict=True)),
    ]
    assert str(data.as_data_source(2).federated_type.member.element) == (
        "<age=int64[?],score=float64[?],is_new=bool[?],town=str[?],point=float64[?,2],words=str[?,?]>"
    )
    named = ClientData.from_dataframe(
        FRAMES[library](), "user", features=["point", "is_new"], label="age", sample_weight="score"
    )
    assert everything(named)["al"] == [([3, 4, 0], 58, 1.5)]
    assert named.element_type_structure[0] == tf.TensorSpec([3])


@pytest.mark.parametrize(
    ("columns", "roles", "error", "message"),
    [
        ({"a": [1, None]}, {}, ValueError, "column 'a', row 1: expected a value"),
        ({"a": [[1, 2], [3, None]]}, {}, ValueError, "column 'a', row 1: expected a value"),
        ({"a": [[[1]], [[2], [3, 4]]]}, {}, ValueError, "row 1: expected inner lists of 1 items"),
        ({"a": [{"b": 1}, {"b": 2}]}, {}, TypeError, "column 'a'.*found struct"),
        ({"a": [1, 2]}, {"label": "b"}, ValueError, r"label: expected one of \['a'\]"),
        ({"a": [1, 2]}, {"label": "a"}, ValueError, "features: expected at least one"),
        ({"a": [1, 2]}, {"label": "a", "features": ["a"]}, ValueError, "no other use"),
        ({"a": [1, 2]}, {"sample_weight": "a"}, ValueError, "label: expected a column"),
        ({"a": ["x", "y"]}, {"features": ["a"]}, ValueError, "column 'a', row 0.*is text"),
        ({"a": [1, np.nan]}, {"features": ["a"]}, ValueError, "column 'a', row 1.*missing"),
        ({"a": [1, 1e39]}, {"features": ["a"]}, ValueError, "row 1.*float32 holds"),
    ],
)
def test_unusable_columns(columns, roles, error, message):
    with pytest.raises(error, match=message):
        ClientData.from_dataframe(pa.table({"user": [1, 2], **columns}), "user", **roles)


def flattened(kind):
    """Gives each client's elements as their shapes and values, end to end."""

    def step(seen, element):
        leaves = tf.nest.flatten(element)
        found = [
            tf.reshape(x, [-1])
            for leaf in leaves
            for x in (tf.shape(leaf), tf.cast(leaf, tf.int32))
        ]
        return tf.concat([seen, *found], 0)

    start = np.zeros(0, np.int32)
    return mapped(tff.tensorflow.computation(lambda data: data.reduce(start, step), kind))


def by_hand(elements):
    return [
        int(x)
        for element in elements
        for leaf in element
        for x in (*np.shape(leaf), *np.ravel(leaf))
    ]


@pytest.mark.parametrize(
    ("batch_size", "options"),
    [
        (3, {}),
        (None, {"epochs": 2}),
        (3, {"epochs": 3, "shuffle": True, "max_batches": 5}),
        (None, {"epochs": 3, "shuffle": True, "max_batches": 5}),
    ],
)
def test_uneven_rows_are_padded_for_each_batch(batch_size, options):
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 9, (rng.integers(0, 5), 2)) for _ in range(40)]
    owners, numbers = rng.integers(0, 6, 40), np.arange(40)
    even, uneven = (
        ClientData.from_arrays(arrays, owners).as_data_source(batch_size, seed=1, **options)
        for arrays in (numbers, (rows, numbers))
    )
    expected = []
    for dataset in even.cohort(range(6)):
        elements = []
        for chosen in dataset.as_numpy_iterator():
            width = max(len(rows[row]) for row in np.ravel(chosen))
            padded = [
                np.pad(rows[row], [(0, width - len(rows[row])), (0, 0)]) for row in np.ravel(chosen)
            ]
            elements.append((np.stack(padded) if batch_size else padded[0], chosen))
        expected.append(by_hand(elements))
    cohort, read = uneven.cohort(range(6)), flattened(uneven.federated_type.member)
    assert [by_hand(dataset.as_numpy_iterator()) for dataset in cohort] == expected
    assert (
        [x.tolist() for x in read(cohort)] == [x.tolist() for x in read(list(cohort))] == expected
    )


def test_uneven_rows_by_other_routes():
    rows = [[1, 2, 3], [], [4], [5, 6]]
    for given in (rows, tf.ragged.constant(rows)):
        data = ClientData.from_arrays(given, ["a", "b", "a", "b"])
        assert everything(data) == {"a": [[1, 2, 3], [4]], "b": [[], [5, 6]]}
    assert [x.tolist() for x in data.dataset_computation("b").as_numpy_iterator()] == [[], [5, 6]]
    assert sorted(
        x.tolist() for x in data.create_tf_dataset_from_all_clients().as_numpy_iterator()
    ) == sorted(rows)
    batched = data.preprocess(lambda examples: examples.skip(1).repeat(2).padded_batch(2))
    assert everything(batched) == {"a": [[[4], [4]]], "b": [[[5, 6], [5, 6]]]}
    padded, _ = data.as_data_source().cohort(["b"]).padded()
    assert padded.tolist() == [[[0, 0, 0], [5, 6, 0]]]
    with pytest.raises(ValueError, match="arrays, row 2: expected a number"):
        ClientData.from_arrays([[1, 2], [3, 4, 5], [None]], [1, 2, 3])


@dataclasses.dataclass(init=False, eq=False)  # as Zarr's array is
class Counted:
    """An array on disk that notes which rows are read."""

    def __init__(self, array):
        self._array, self.dtype, self.shape, self.read = array, array.dtype, array.shape, []

    def __getitem__(self, key):
        self.read += np.arange(len(self._array))[key].tolist()
        return self._array[key]

    def __array__(self, dtype=None, copy=None):
        return self[:]


@pytest.mark.parametrize("owners", [np.arange(200) // 20, np.arange(200) % 10])
def test_a_lazy_array_is_read_where_clients_are_selected(owners):
    values = np.arange(400).reshape(200, 2)
    lazy = Counted(values)
    cohorts = [
        ClientData.from_arrays(array, owners)
        .as_data_source(7, epochs=2, shuffle=True, seed=0)
        .cohort([8, 1])
        for array in (lazy, values)
    ]
    assert lazy.read.pop() == 0 and not lazy.read
    read = flattened(tff.SequenceType((np.int64, [None, 2])))
    assert_same(*map(read, cohorts))
    assert sorted(lazy.read) == np.flatnonzero(np.isin(owners, [8, 1])).tolist()


def test_an_hdf5_file_may_be_closed_once_the_data_is_made(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"], file["town"], file["user"] = (
            np.arange(4, dtype=">i4"),
            COLUMNS["town"],
            COLUMNS["user"],
        )
        # Read whole, this would take 32 GB.
        file.create_dataset("large", (4, 10**9), "f8", chunks=(1, 1000))
        ClientData.from_arrays(file["large"], file["user"])
        data = ClientData.from_arrays((file["x"], file["town"]), file["user"])
    assert everything(data) == {
        "al": [(1, b"Lima")],
        "bo": [(0, b"Oslo"), (2, b"Oslo")],
        "cy": [(3, "Ås".encode())],
    }
    source = data.as_data_source(2)
    column = source.cohort(["bo"]).column(source.federated_type.member, Where("cohort"))
    assert not column.lasting_arrays()
    assert shorthand.packed(pickle.loads(pickle.dumps(shorthand.trimmed(column)))).parts[
        0
    ].tolist() == [0, 2]


def sized_clients(is_array):
    owners = np.repeat(np.arange(4), [1, 2, 10, 25])
    data = ClientData.from_arrays(np.arange(38), owners)
    return data if is_array else data.preprocess(lambda rows: rows.filter(lambda row: row >= 0))


@pytest.mark.slow
@pytest.mark.parametrize("is_array", [True, False])
def test_each_clients_rows_are_split(is_array):
    data = sized_clients(is_array)
    whole = everything(data)
    train, test = map(everything, data.split_rows(0.2, seed=3))
    assert [len(test[client]) for client in range(4)] == [0, 1, 2, 5]
    assert {client: sorted(train[client] + test[client]) for client in whole} == whole
    assert (
        everything(data.split_rows(0.2, seed=3)[1]) == test != everything(data.split_rows(0.2)[1])
    )
    assert everything(data.split_rows(0.99, shuffle=False)[0]) == {0: [0], 1: [1], 2: [3], 3: [13]}
    tested = data.split_rows(0.2, seed=3)[1]
    assert list(tested.dataset_computation(3).as_numpy_iterator()) == test[3]
    assert 0 not in ClientData.train_test_client_split(tested, 3, seed=0)[1].client_ids


def test_clients_without_test_rows_go_through_a_round():
    owners = np.repeat(np.arange(600), np.arange(600) % 3 + 1)
    source = (
        ClientData.from_arrays(np.ones(len(owners), np.int32), owners)
        .split_rows(0.5)[1]
        .as_data_source(2, shuffle=True)
    )
    count = tff.tensorflow.computation(
        lambda d: d.reduce(0, lambda n, x: n + tf.reduce_sum(x)), source.federated_type.member
    )
    assert mapped(count)(source.cohort(range(600))) == [0, 1, 2] * 200


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"reshuffle_each_iteration": False}])
@pytest.mark.parametrize("is_opaque", [False, True])
def test_shuffled_data_is_not_split(options, is_opaque):
    def shuffled(rows):
        rows = rows.shuffle(25, **options)
        return rows.concatenate(rows.take(0)) if is_opaque else rows

    with pytest.raises(ValueError, match="before you shuffle"):
        sized_clients(True).preprocess(shuffled).split_rows(0.5)


@pytest.mark.parametrize("options", [{}, {"driver": "core", "backing_store": False}])
def test_views_of_a_closed_hdf5_file(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("data.h5", "w", **options) as file:
        file["x"], file["town"] = [1, 2], ["Oslo", "Lima"]
        data = ClientData.from_arrays((file["town"].asstr(), file["x"].astype("f4")), [0, 1])
    monkeypatch.chdir(tmp_path.parent)
    assert data.element_type_structure[1].dtype == np.float32
    assert everything(data) == {0: [(b"Oslo", 1)], 1: [(b"Lima", 2)]}
