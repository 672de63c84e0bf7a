import concurrent.futures
import hashlib
import io
import lzma
import os
import socket
import subprocess
import sys
import threading
import urllib.error

import pytest

from fedcore.simulation.datasets import cifar100, emnist, shakespeare, stackoverflow
from fedcore.simulation.datasets.standard import copies, downloads, whole_files
from simulation.datasets import recorded

PACKED = "shakespeare.sqlite.lzma"


@pytest.fixture(params=["nameless", "named"])
def either_system(request, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def test_a_file_is_downloaded_once_to_tffs_folder(server, tmp_path, capsys, either_system):
    for _ in range(2):
        assert shakespeare.load_data()[1].client_ids == ["B"]
    assert server.asked == [f"/{PACKED}"]
    (path,) = (tmp_path / "home" / ".tff").iterdir()
    assert path.name == "shakespeare.sqlite"
    assert path.read_bytes() == lzma.decompress(server.files[PACKED])
    assert f"{PACKED}: 100%" in capsys.readouterr().err


FAULTS = {
    "cut": lambda handler, content: handler.send(content[:-40], len(content)),
    "cut, of no stated length": lambda handler, content: handler.send(content[:-40], None),
    "another page": lambda handler, content: handler.send(b"<html>Please sign in</html>", None),
    "refused": lambda handler, content: handler.send_error(403),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_download_leaves_nothing(server, tmp_path, fault, either_system):
    whole, server.answer = server.answer, FAULTS[fault]
    with pytest.raises(urllib.error.URLError, match=f"^{PACKED} could not be downloaded"):
        shakespeare.load_data(tmp_path)
    assert list(tmp_path.iterdir()) == []
    server.answer = whole
    assert shakespeare.load_data(tmp_path)[1].client_ids == ["B"]


def test_a_silent_server_is_given_up(server, tmp_path, monkeypatch):
    given_up = threading.Event()
    server.answer = lambda handler, content: (handler.send(b"", len(content)), given_up.wait(60))
    monkeypatch.setattr(downloads, "_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(OSError, match="timed out"):
        shakespeare.load_data(tmp_path)
    given_up.set()


def test_without_a_network_the_error_says_what_to_put_where(server, tmp_path, monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        monkeypatch.setattr(downloads, "ADDRESS", address)
        with pytest.raises(OSError) as caught:
            shakespeare.load_data(tmp_path)
    advice = f"Fetch {address}/{PACKED} in another way, and put it at {tmp_path / PACKED} or"
    assert advice in str(caught.value)

    (tmp_path / PACKED).write_bytes(server.files[PACKED][:-40])
    with pytest.raises(ValueError, match="expected an LZMA file, found a damaged one"):
        shakespeare.load_data(tmp_path)
    (tmp_path / PACKED).write_bytes(server.files[PACKED])
    assert shakespeare.load_data(tmp_path)[1].client_ids == ["B"]


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems have no nameless files.")
def test_a_killed_writer_would_leave_nothing(tmp_path):
    with whole_files.writing(tmp_path / "file") as file:
        file.write(bytes(100_000))
        assert list(tmp_path.iterdir()) == []


def test_two_writers_of_a_file_both_finish(tmp_path, either_system):
    path = tmp_path / "file"
    with whole_files.writing(path) as slower:
        slower.write(b"slower")
        with whole_files.writing(path) as quicker:
            quicker.write(b"quicker")
        assert path.read_bytes() == b"quicker"
    assert [found.read_bytes() for found in tmp_path.iterdir()] == [b"slower"]


@pytest.mark.parametrize("has_links", [True, False])
def test_the_first_writer_may_keep_its_file(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
        monkeypatch.setattr(os, "link", refuse)
    with whole_files.writing(tmp_path / "file", keeps_first=True) as slower:
        slower.write(b"slower")
        with whole_files.writing(tmp_path / "file", keeps_first=True) as quicker:
            quicker.write(b"quicker")
    assert [found.read_bytes() for found in tmp_path.iterdir()] == [b"quicker"]


LOADERS = [
    emnist.load_data,
    cifar100.load_data,
    shakespeare.load_data,
    stackoverflow.load_data,
    stackoverflow.load_word_counts,
    stackoverflow.load_tag_counts,
]


def loaded(load, folder):
    found = load(cache_dir=folder)
    return found if isinstance(found, dict) else list(map(recorded.contents, found))


@pytest.fixture
def digests(server, monkeypatch):
    found = {x: hashlib.sha256(server.files[f"{x}.tar.bz2"]).hexdigest() for x in recorded.COUNTS}
    monkeypatch.setattr(stackoverflow, "_ARCHIVE_SHA256", found)
    return found


def answer_in_pairs(server):
    """No download ends before a second has begun."""
    both, answer = threading.Barrier(2, timeout=120), server.answer
    server.answer = lambda handler, content: (both.wait(), answer(handler, content))


@pytest.mark.slow
@pytest.mark.parametrize("load", LOADERS)
def test_two_threads_download_at_once(server, digests, cache, tmp_path, load, either_system):
    answer_in_pairs(server)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        found = list(pool.map(loaded, [load] * 2, [tmp_path / "new"] * 2))
    assert found == [loaded(load, cache)] * 2
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_download_that_ends_while_another_reads_the_file(server, cache, tmp_path, monkeypatch):
    parse, folder = copies._parse, tmp_path / "new"

    def parse_after_a_late_download(split, *rest):
        downloads._unpack(io.BytesIO(server.files[f"{split.path.name}.lzma"]), split.path)
        return parse(split, *rest)

    expected = loaded(emnist.load_data, cache)
    monkeypatch.setattr(copies, "_parse", parse_after_a_late_download)
    assert loaded(emnist.load_data, folder) == expected


@pytest.mark.slow
def test_two_processes_download_at_once(server, digests, cache, tmp_path):
    answer_in_pairs(server)
    program = (
        "from simulation.datasets.test_downloads import *\n"
        f"downloads.ADDRESS, stackoverflow._ARCHIVE_SHA256 = {downloads.ADDRESS!r}, {digests}\n"
        f"print(ascii([loaded(load, {str(tmp_path / 'new')!r}) for load in LOADERS]))"
    )

    def run(_):
        paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", program]
        return subprocess.check_output(command, env=os.environ | paths, text=True, timeout=300)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        found = list(pool.map(run, range(2)))
    assert found == [f"{[loaded(load, cache) for load in LOADERS]!a}\n"] * 2


def test_counts_are_checked_and_kept_in_keras_folder(server, tmp_path, monkeypatch):
    name = "stackoverflow.tag_count"
    folder = tmp_path / "home" / ".keras" / "datasets"
    with pytest.raises(OSError, match="SHA-256: expected 6fe281"):
        stackoverflow.load_tag_counts()
    assert list(folder.iterdir()) == []

    digest = hashlib.sha256(server.files[f"{name}.tar.bz2"]).hexdigest()
    monkeypatch.setitem(stackoverflow._ARCHIVE_SHA256, name, digest)
    for _ in range(2):
        assert list(stackoverflow.load_tag_counts()) == ["rust", "c", "ada", "sql"]
    assert len(server.asked) == 2
    assert [path.name for path in folder.iterdir()] == [f"{name}.tar.bz2"]


def test_counts_that_are_unpacked_or_damaged(cache):
    words = cache / "datasets" / "stackoverflow.word_count"
    words.write_text("one 2\ntwo\n")
    assert stackoverflow.load_word_counts(cache, vocab_size=1) == {"one": 2}
    with pytest.raises(ValueError, match="word_count: expected a word and a count on each line"):
        stackoverflow.load_word_counts(cache)
    tags = words.with_name("stackoverflow.tag_count.tar.bz2")
    tags.write_bytes(tags.read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"tar\.bz2: expected a JSON object of counts"):
        stackoverflow.load_tag_counts(cache)


def test_bad_arguments_are_refused_before_any_download():
    with pytest.raises(ValueError, match="vocab_size: expected at least 1, found 0"):
        stackoverflow.load_word_counts(vocab_size=0)
    with pytest.raises(TypeError, match="vocab_size: expected an integer"):
        stackoverflow.load_word_counts(vocab_size=1.5)
    with pytest.raises(ValueError, match="cache_dir: expected a path on a mounted disk"):
        shakespeare.load_data("gs://bucket/cache")
    with pytest.raises(TypeError, match="cache_dir: expected"):
        shakespeare.load_data(True)
