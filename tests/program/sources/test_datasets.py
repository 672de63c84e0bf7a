"""The source of datasets, and what survives `to_bytes`."""

import collections
import json
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest
import tensorflow as tf

from fedcore import types
from fedcore.program import DatasetDataSource, DatasetDataSourceIterator

Dataset = tf.data.Dataset
Batch = collections.namedtuple("Batch", "y x")
X, Y = np.arange(6, dtype=np.float32).reshape(3, 2), np.array([3, 1, 2], np.uint8)


@attrs.frozen
class Record:
    y: object
    x: object


def plain(dataset):
    flat = (tf.nest.flatten(element, expand_composites=True) for element in dataset)
    return [[np.asarray(part).tolist() for part in parts] for parts in flat]


def numbers(dataset):
    return [int(number) for number in dataset]


def stored_and_restored(dataset):
    stored = DatasetDataSource([dataset]).iterator().to_bytes()
    return DatasetDataSourceIterator.from_bytes(stored).select(1)[0]


def test_cohorts_hold_the_given_datasets():
    datasets = [Dataset.range(size).batch(2) for size in range(5)]
    source = DatasetDataSource(datasets, replace=False, seed=0)
    assert str(source.federated_type) == "{int64[?]*}@CLIENTS"
    cohort = source.iterator().select(5)
    assert type(cohort) is list
    assert sorted(map(id, cohort)) == sorted(map(id, datasets))
    assert cohort == source.selection_fn(5)(0)


def test_bad_datasets_are_refused():
    good, other = Dataset.range(2), Dataset.from_tensors(1.0)
    kind = DatasetDataSource([good]).federated_type
    for build in (DatasetDataSource, lambda datasets: DatasetDataSourceIterator(datasets, kind)):
        with pytest.raises(ValueError, match="at least one"):
            build([])
        with pytest.raises(ValueError, match=r"datasets\[2\].*int64.*float32"):
            build([good, good, other, other])
        with pytest.raises(TypeError, match=r"datasets\[1\].*list"):
            build([good, [1, 2]])
        with pytest.raises(TypeError, match="sequence"):
            build(good)
    with pytest.raises(TypeError, match="federated_type"):
        DatasetDataSourceIterator([good], np.int64)


def element_structures():
    local = collections.namedtuple("Renamed", "b a")
    return [
        X,
        collections.OrderedDict(y=Y, x=X),
        {"y": Y, "x": (X, {"text": ["a", "é", b"\xff\0"]})},
        Batch(Y, X),
        local(Y, X),
        Record(Y, X),
        {"ragged": tf.ragged.constant([[[1], []], [], [[2, 3]]], row_splits_dtype=tf.int32)},
        (tf.sparse.from_dense(X), tf.constant([1, 2, 3], tf.bfloat16), [True, False, True]),
    ]


def test_element_structures_survive():
    for elements in element_structures():
        dataset = Dataset.from_tensor_slices(elements).batch(2)
        iterator = DatasetDataSource([dataset]).iterator()
        restored = DatasetDataSourceIterator.from_bytes(iterator.to_bytes())
        restored = DatasetDataSourceIterator.from_bytes(restored.to_bytes())
        assert restored.federated_type == iterator.federated_type
        assert restored == iterator
        (copy,) = restored.select(1)
        assert repr(copy.element_spec) == repr(dataset.element_spec)
        assert plain(copy) == plain(dataset)


def test_a_type_given_by_hand_survives():
    element = types.StructType([("y", np.uint8), (None, types.TensorType(np.float32, None))])
    kind = types.FederatedType(types.SequenceType(element), types.CLIENTS)
    iterator = DatasetDataSourceIterator([Dataset.from_tensor_slices((Y, X))], kind)
    assert DatasetDataSourceIterator.from_bytes(iterator.to_bytes()).federated_type == kind


def test_bytes_resume_the_stream_and_store_a_shared_dataset_once():
    large = Dataset.from_tensor_slices(np.arange(10_000)).take(1)
    iterator = DatasetDataSource([large] * 9 + [Dataset.range(n) for n in range(9)]).iterator()
    iterator.select(3)
    stored = iterator.to_bytes()
    assert len(stored) < 2 * 80_000
    restored = DatasetDataSourceIterator.from_bytes(stored)
    assert list(map(numbers, restored.select(12))) == list(map(numbers, iterator.select(12)))


def test_shuffles_keep_their_meaning():
    rows = Dataset.range(40)
    anew = stored_and_restored(rows.shuffle(40))
    assert sorted(numbers(anew)) == numbers(rows)
    assert numbers(anew) != numbers(anew)
    fixed = rows.shuffle(40, seed=1, reshuffle_each_iteration=False)
    assert numbers(stored_and_restored(fixed)) == numbers(fixed)
    seeded = rows.shuffle(40, seed=1)
    copy = stored_and_restored(seeded)
    assert [numbers(copy), numbers(copy)] == [numbers(seeded), numbers(seeded)]
    assert numbers(stored_and_restored(rows.repeat()).take(42))[-3:] == [39, 0, 1]


def test_captured_variables_are_stored_by_value():
    offset = tf.Variable(3, dtype=tf.int64)
    dataset = Dataset.range(2).map(lambda number: number + offset)
    before = stored_and_restored(dataset)
    offset.assign(10)
    after = stored_and_restored(dataset)
    assert [numbers(before), numbers(after), numbers(dataset)] == [[3, 4], [10, 11], [10, 11]]


def test_python_code_cannot_be_stored():
    def through(wrapper, **options):
        def call(number):
            return tf.ensure_shape(wrapper(abs, [number], tf.int64, **options), [])

        return Dataset.range(2).map(call)

    generated = Dataset.from_generator(lambda: [1], output_signature=tf.TensorSpec([], tf.int64))
    for dataset in (generated, through(tf.py_function), through(tf.numpy_function, stateful=False)):
        with pytest.raises(ValueError, match=r"client 1.*Python code"):
            DatasetDataSource([Dataset.range(1), dataset]).iterator().to_bytes()


def test_a_dataset_too_large_for_a_graph_is_refused(monkeypatch):
    # What the op returns past 2 GiB, without the time and memory to get there.
    monkeypatch.setattr(tf.raw_ops, "DatasetToGraphV2", lambda **_: tf.constant(b""))
    with pytest.raises(ValueError, match=r"client 0.*2 GiB"):
        stored_and_restored(Dataset.range(1))


def test_equality_compares_data():
    def iterator(*datasets):
        return DatasetDataSource(datasets).iterator()

    two = Dataset.range(2)
    assert iterator(two) == iterator(Dataset.from_tensor_slices(np.arange(2)))
    assert iterator(two) != iterator(Dataset.range(3))
    assert iterator(two) != iterator(Dataset.range(1, 3))
    assert iterator(two) != iterator(two, two)
    assert iterator(two.repeat()) == iterator(two.repeat())


@pytest.mark.slow
def test_another_process_shares_no_state_with_its_own_datasets(tmp_path):
    # Both runs name their caches and seed generators alike, but fill them differently.
    script = """
import collections, json, pathlib, sys
import tensorflow as tf
from fedcore import program
path, start = pathlib.Path(sys.argv[1]), int(sys.argv[2])
Row = collections.namedtuple("Row", "number code") if start else lambda *fields: fields
keys = tf.range(start, start + 8, dtype=tf.int64)
table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, keys * 2), -1)
own = tf.data.Dataset.from_tensor_slices(keys).cache()
own = own.shuffle(8, seed=start + 1, reshuffle_each_iteration=False)
own = own.map(lambda number: Row(number, table.lookup(number)))
list(own)
if start:
    iterator = program.DatasetDataSource([own]).iterator()
    path.write_bytes(iterator.to_bytes())
else:
    iterator = program.DatasetDataSourceIterator.from_bytes(path.read_bytes())
rows = [[int(row.number), int(row.code)] for row in iterator.select(1)[0]]
print(json.dumps([str(iterator.federated_type), rows]))
"""
    (tmp_path / "run.py").write_text(script)
    command = [sys.executable, tmp_path / "run.py", tmp_path / "stored"]
    written, read = (
        json.loads(subprocess.check_output([*command, start], timeout=120)) for start in ("50", "0")
    )
    assert read == written
    assert sorted(read[1]) == [[number, 2 * number] for number in range(50, 58)]


def test_version_1_still_opens():
    stored = (Path(__file__).parent / "fixtures" / "datasets_v1.bin").read_bytes()
    iterator = DatasetDataSourceIterator.from_bytes(stored)
    assert str(iterator.federated_type) == "{<y=int64[?],x=str[?]>*}@CLIENTS"
    assert list(map(plain, iterator.select(2))) == [[[[b"b"], [1]]], [[[b"b"], [1]]]]


def test_a_class_whose_fields_have_changed_is_not_used():
    def define(*names):
        return attrs.make_class("Changing", list(names))

    dataset = Dataset.from_tensors(define("a", "b")(1, 2))
    stored = DatasetDataSource([dataset]).iterator().to_bytes()
    newer = define("b", "a")
    (element,) = DatasetDataSourceIterator.from_bytes(stored).select(1)[0]
    assert not isinstance(element, newer) and (element.a, element.b) == (1, 2)
