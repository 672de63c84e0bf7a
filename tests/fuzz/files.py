"""What the targets that read files share."""

import contextlib
import os
import pathlib
import tempfile
from unittest import mock


@contextlib.contextmanager
def scratch_folder():
    """An empty folder. Nothing waits for the disk meanwhile."""
    with tempfile.TemporaryDirectory() as name, mock.patch.object(os, "fsync", int):
        yield pathlib.Path(name)


def finish(call):
    """The result of a manager's call, without the cost of an event loop."""
    try:
        call.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("The call waits for something.")
