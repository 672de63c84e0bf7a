"""The standard data sets' copies as arrays, and the paths that their clients take."""

import collections
import contextlib
import errno
import lzma
import os
import sqlite3
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import fedcore as tff
from fedcore.simulation.datasets import cifar100, emnist, shakespeare, stackoverflow
from fedcore.simulation.datasets.sql import database
from fedcore.simulation.datasets.standard import copies, whole_files
from simulation.datasets import recorded

COPY = "emnist_all.digits_only_train.fedcore"


def add_rows(cache, rows, listed=()):
    """Appends EMNIST examples of (split, client, label), and lists clients of (client, split)."""

    def serialized(label):
        example = tf.train.Example()
        example.features.feature["label"].int64_list.value.append(label)
        example.features.feature["pixels"].float_list.value.extend([label] * 784)
        return example.SerializeToString()

    blobs = {label: serialized(label) for label in {row[2] for row in rows}}
    with contextlib.closing(sqlite3.connect(cache / "emnist_all.sqlite")) as file, file:
        file.executemany(
            "INSERT INTO examples VALUES (?, ?, ?)",
            ((f"digits_only_{split}", client, blobs[label]) for split, client, label in rows),
        )
        file.executemany("INSERT INTO client_metadata VALUES (?, 'digits_only_' || ?, 1)", listed)


def labels(cache, client="fd7", split=0):
    data = emnist.load_data(cache_dir=cache)[split]
    return [int(example["label"]) for example in data.create_tf_dataset_for_client(client)]


def test_the_copy_is_built_once_and_the_database_is_unchanged(cache, monkeypatch):
    before = (cache / "emnist_all.sqlite").read_bytes()
    assert labels(cache) == [5, 1, 3]
    monkeypatch.delattr(database.Split, "examples")
    assert labels(cache) == [5, 1, 3]
    assert (cache / "emnist_all.sqlite").read_bytes() == before


def test_a_changed_database_is_copied_again(cache, monkeypatch):
    monkeypatch.setattr(database, "_BLOCK_ROWS", 2)
    held = emnist.load_data(cache_dir=cache)[0]
    rows = [("train", "fd7", 8), ("test", "fd7", 9), ("train", "unlisted", 2), ("train", "fd7", 0)]
    add_rows(cache, rows, [("fd7", "test")])
    assert (labels(cache), labels(cache, split=1)) == ([5, 1, 3, 8, 0], [9])
    assert emnist.load_data(cache_dir=cache)[0].client_ids == ["fd10", "fd7"]
    assert [example["label"] for example in held.create_tf_dataset_for_client("fd7")] == [5, 1, 3]


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:-9], lambda x: x.replace(b'"version": 1', b'"version": 2')],
    ids=["empty", "cut", "of another version"],
)
def test_a_copy_that_cannot_be_used_is_built_again(cache, damage):
    labels(cache)
    whole = (cache / COPY).read_bytes()
    (cache / COPY).write_bytes(damage(whole))
    assert labels(cache) == [5, 1, 3]
    assert (cache / COPY).read_bytes() == whole


def test_a_copy_of_version_1_opens(cache, monkeypatch):
    os.utime(cache / "emnist_all.sqlite", (1_700_000_000, 1_700_000_000))
    stored = recorded.PACKED.with_name("emnist_copy_v1.lzma")
    (cache / COPY).write_bytes(lzma.decompress(stored.read_bytes()))
    monkeypatch.delattr(database.Split, "examples")
    split = database.Split(cache / "emnist_all.sqlite", "digits_only_train")
    rows = copies.mapped(split, emnist._FIELDS)
    assert (rows.client_ids, rows.owners.tolist()) == (["fd10", "fd7"], [1, 1, 1, 0, 0])
    assert rows.fields[0].tolist() == [5, 1, 3, 5, 1]
    assert np.array_equal(
        rows.fields[1] * 256, recorded.pattern(np.array([5, 1, 3, 15, 11]), 28, 28)
    )


def test_a_read_only_cache(cache, monkeypatch):
    def refuse(path):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(whole_files, "writing", refuse)
    with pytest.warns(UserWarning, match=r"cannot be written \(Read-only file system\)"):
        assert labels(cache) == [5, 1, 3]


def test_a_copy_stands_beside_a_link_to_the_database(cache, tmp_path):
    (tmp_path / "emnist_all.sqlite").symlink_to(cache / "emnist_all.sqlite")
    assert labels(tmp_path) == [5, 1, 3]
    assert (tmp_path / COPY).exists() and not (cache / COPY).exists()


def test_building_holds_only_a_block_in_memory(cache, monkeypatch):
    monkeypatch.setattr(database, "_BLOCK_ROWS", 64)
    labels(cache)
    add_rows(cache, [("train", "fd7", 1)] * 2000)
    tracemalloc.start()
    try:
        emnist.load_data(cache_dir=cache)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (cache / COPY).stat().st_size / 4


def test_a_file_of_other_data_is_named_and_leaves_no_copy(cache):
    os.replace(cache / "shakespeare.sqlite", cache / "cifar100.sqlite")
    with pytest.raises(ValueError, match=r"cifar100\.sqlite, split train: expected examples of"):
        cifar100.load_data(cache)
    assert list(cache.glob("*fedcore*")) == []
    with pytest.raises(ValueError, match="expected clients in the split 'heldout', found none"):
        os.replace(cache / "cifar100.sqlite", cache / "stackoverflow.sqlite")
        stackoverflow.load_data(cache)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "number", "expected"),
    [
        (cifar100, lambda batch: batch["label"], [26, 9, 69, 0]),
        (shakespeare, lambda batch: tf.strings.length(batch["snippets"]), [18, 24, 27, 0]),
        (stackoverflow, lambda batch: batch["score"], [-20, 0, -60, 0]),
    ],
    ids=["mapped", "in memory", "by client"],
)
def test_clients_are_packed_in_every_form_even_if_empty(cache, module, number, expected):
    data = module.load_data(cache)[0]
    source, batched = data.as_data_source(2, shuffle=True), data.preprocess(lambda x: x.batch(2))

    @tff.tensorflow.computation(source.federated_type.member)
    def add_up(dataset):
        return dataset.reduce(0, lambda sum, x: sum + tf.cast(tf.reduce_sum(number(x)), tf.int32))

    each = tff.federated_computation(lambda x: tff.federated_map(add_up, x), source.federated_type)
    ids = data.client_ids
    for cohort in source.cohort(ids), list(map(batched.create_tf_dataset_for_client, ids)):
        assert each(cohort) == expected
        assert "datasets: as packed arrays" in tff.explain(each, cohort)
    assert each(source.cohort(ids * 70)) == expected * 70
    by_id = tff.simulation.compose_dataset_computation_with_computation(
        batched.dataset_computation, each
    )
    assert by_id(ids) == expected
    assert add_up(batched.create_tf_dataset_from_all_clients()) == sum(expected)
    with pytest.raises(tf.errors.InvalidArgumentError, match="expected one of `client_ids`"):
        by_id(["9", "B"])


def test_synthetic_counts_describe_the_synthetic_posts():
    posts = list(stackoverflow.get_synthetic().create_tf_dataset_from_all_clients())
    for counts, field, separator in (
        (stackoverflow.get_synthetic_word_counts(), "tokens", " "),
        (stackoverflow.get_synthetic_tag_counts(), "tags", "|"),
    ):
        found = (x for post in posts for x in post[field].numpy().decode().split(separator))
        assert dict(counts) == collections.Counter(found)
        assert list(counts.values()) == sorted(counts.values(), reverse=True)


def test_synthetic_digits_are_ink_on_paper_and_all_differ():
    examples = emnist.get_synthetic().create_tf_dataset_from_all_clients()
    pixels = np.stack([example["pixels"] for example in examples])
    assert (pixels.min(), np.median(pixels), pixels.max()) == (0, 1, 1)
    assert len(np.unique(pixels, axis=0)) == 20
