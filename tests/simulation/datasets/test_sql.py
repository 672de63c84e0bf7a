import contextlib
import lzma
import pathlib
import sqlite3

import numpy as np
import pytest
import tensorflow as tf

from fedcore.simulation.datasets import (
    SqlClientData,
    load_and_parse_sql_client_data,
    save_to_sql_client_data,
)

Dataset = tf.data.Dataset
TEXT = {"x": tf.TensorSpec([], tf.string)}


def named(client):
    return Dataset.from_tensor_slices({"x": [f"{client}\0"]})


def test_ids_splits_and_paths_may_hold_any_character(tmp_path):
    ids = sorted(["o'k", "x' OR '1'='1", 'a"; --', "%", "é", "007", "7"])
    path, split = tmp_path / "a?b#c %20.sqlite", "it's"
    save_to_sql_client_data(ids, named, path, split_names_by_client_id=dict.fromkeys(ids, split))
    data = load_and_parse_sql_client_data(path, TEXT, split)
    assert data.client_ids == ids
    for create in data.create_tf_dataset_for_client, data.dataset_computation:
        assert [[x["x"].numpy().decode() for x in create(i)] for i in ids] == [
            [f"{client}\0"] for client in ids
        ]
    for unknown in "", 7, ["7"]:
        with pytest.raises(ValueError, match="client_id: expected one of `client_ids`"):
            data.create_tf_dataset_for_client(unknown)


NUMBERS = {
    "u": np.array([2**64 - 1, 0], np.uint64),
    "i": np.array([-128, 127], np.int8),
    "f": np.array([[[1 / 3, 1e300]], [[5e-324, np.nan]]]),
    "h": np.array([1 / 3, -0.0], np.float16),
}


@pytest.fixture
def numbers(tmp_path):
    dataset = Dataset.from_tensor_slices(NUMBERS)
    save_to_sql_client_data([0, 2], dataset.take, tmp_path / "file")
    return tmp_path / "file", dataset.element_spec


def test_numbers_keep_every_bit(numbers):
    data = load_and_parse_sql_client_data(*numbers)
    for create in data.create_tf_dataset_for_client, data.dataset_computation:
        assert create("2").element_spec == numbers[1]
        (found,) = create("2").batch(2).as_numpy_iterator()
        assert {x: found[x].tobytes() for x in found} == {x: NUMBERS[x].tobytes() for x in NUMBERS}
        assert not list(create("0"))


def test_float64_is_also_stored_where_tff_reads_it(numbers):
    first, _ = SqlClientData(numbers[0]).create_tf_dataset_for_client("2").as_numpy_iterator()
    stored = tf.train.Example.FromString(first).features.feature["f"].float_list.value
    assert list(stored) == [np.float32(1 / 3), np.inf]


@pytest.mark.parametrize(
    ("name", "dtype"), [("u", tf.int64), ("u", tf.int8), ("i", tf.uint64), ("f", tf.float32)]
)
def test_loading_neither_wraps_nor_overflows(numbers, name, dtype):
    path, spec = numbers
    data = load_and_parse_sql_client_data(path, {name: tf.TensorSpec(spec[name].shape, dtype)})
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=f"field {name}: .* {dtype.name} holds"
    ):
        data.create_tf_dataset_for_client("2")


def test_a_later_layout_and_an_unknown_split_are_refused(numbers):
    with pytest.raises(
        ValueError, match=r"split_name: expected one of \['default_split'\].*'tran'"
    ):
        SqlClientData(numbers[0], "tran")
    with contextlib.closing(sqlite3.connect(numbers[0])) as connection, connection:
        connection.execute("UPDATE fedcore_format SET version = 2")
    with pytest.raises(ValueError, match="expected version 1, found 2"):
        SqlClientData(numbers[0])


@pytest.mark.parametrize(("name", "third"), [("c9fb3b1", np.float32(1 / 3)), ("v1", 1 / 3)])
def test_files_of_earlier_releases_open(tmp_path, name, third):
    packed = pathlib.Path(__file__).with_name("fixtures") / f"clients_{name}.sqlite.lzma"
    (path := tmp_path / "file").write_bytes(lzma.decompress(packed.read_bytes()))
    spec = {"f": tf.TensorSpec([], tf.float64), "u": tf.TensorSpec([], tf.uint64)}
    data = load_and_parse_sql_client_data(path, spec)
    assert data.client_ids == (["al", "al "] if name == "c9fb3b1" else ["al", "bo"])
    for client in data.client_ids:
        found = list(data.create_tf_dataset_for_client(client).as_numpy_iterator())
        assert found == [{"f": float(third), "u": 2**64 - 1}]
    if name == "c9fb3b1":
        with pytest.raises(ValueError, match="one spelling of each id"):
            data.as_data_source()


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"allow_overwrite": False}, FileExistsError, "allow_overwrite=True"),
        ({"client_ids": []}, ValueError, "at least one id"),
        ({"client_ids": [1, "1"]}, ValueError, "distinct ids, found '1' 2 times"),
        ({"split_names_by_client_id": {"a": "x"}}, ValueError, "client 'b': expected a split's"),
        ({"dataset_fn": lambda c: [1]}, TypeError, "expected a `tf.data.Dataset`"),
        ({"dataset_fn": lambda c: Dataset.range(1)}, TypeError, "expected a mapping"),
        ({"dataset_fn": lambda c: Dataset.from_tensors({"x": (1, 2)})}, TypeError, "field x"),
        ({"dataset_fn": lambda c: Dataset.from_tensors({"x": True})}, TypeError, "found bool"),
        ({"dataset_fn": lambda c: Dataset.from_tensors({c: 1})}, TypeError, "'b': .* the first"),
        ({"dataset_fn": lambda c: named(c).repeat()}, ValueError, "an endless one"),
    ],
)
def test_a_refused_save_keeps_the_old_file(tmp_path, change, error, text):
    path = tmp_path / "file"
    path.write_text("old")
    arguments = {"client_ids": ["a", "b"], "dataset_fn": named, "allow_overwrite": True}
    with pytest.raises(error, match=text):
        save_to_sql_client_data(database_filepath=path, **arguments | change)
    assert [found.read_text() for found in tmp_path.iterdir()] == ["old"]
    save_to_sql_client_data(database_filepath=path, **arguments)
    assert SqlClientData(path).client_ids == ["a", "b"]


def test_files_and_specs_that_cannot_be_read(tmp_path):
    path = tmp_path / "file"
    with pytest.raises(FileNotFoundError, match="No such database"):
        SqlClientData(path)
    assert not path.exists()
    path.touch()
    with pytest.raises(ValueError, match=r"expected a table `examples` .* found no such table"):
        SqlClientData(path)
    path.write_text("text" * 100)
    with pytest.raises(sqlite3.DatabaseError, match="file: expected an SQLite database"):
        SqlClientData(path)
    with pytest.raises(ValueError, match="element_spec, field x: expected a shape that is fully"):
        load_and_parse_sql_client_data(path, {"x": tf.TensorSpec([None])})
    with pytest.raises(TypeError, match="element_spec: expected a mapping"):
        load_and_parse_sql_client_data(path, (tf.TensorSpec([]),))
