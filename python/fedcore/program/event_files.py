"""TensorBoard's event files. Importing this needs the `tensorboard` extra.

`tf.summary` only appends, so it can neither mend a cut record nor take back repeated rounds.
"""

# mypy: disable-error-code="import-untyped"

import io
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from fedcore.program import durable

_OWNER = "events"
# A record is its length, that length's checksum, an Event and the Event's checksum.
_HEAD = struct.Struct("<Q4x")
_FOOT_SIZE = 4


def create(folder: Path) -> Path:
    """A new file, whose name sorts after those of earlier ones."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    path = folder / f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.fedcore"
    durable.make_folder(folder)
    with durable.replacing(path, _OWNER) as file:
        file.write(_framed([Event(wall_time=time.time(), file_version="brain.Event:2")]))
    return path


def append(path: Path, arrays: Mapping[str, NDArray[np.float64]], step: int) -> None:
    events = [
        Event(wall_time=time.time(), step=step, summary=_summary(tag, array))
        for tag, array in arrays.items()
    ]
    durable.write_from(path, path.stat().st_size, _framed(events))


def mend_and_index(folder: Path) -> dict[Path, dict[str, int]]:
    """For each file that `create` made, the last step of each tag. Cut records are removed."""
    index: dict[Path, dict[str, int]] = {}
    for path in folder.glob("events.out.tfevents.*.fedcore"):
        steps = index[path] = {}
        size = 0
        for record, event in _records(path):
            size += len(record)
            for value in event.summary.value:
                steps[value.tag] = max(event.step, steps.get(value.tag, event.step))
        if size < path.stat().st_size:
            durable.write_from(path, size, b"")
    return index


def remove_from_step(path: Path, tags: set[str], step: int) -> None:
    with durable.replacing(path, _OWNER) as file:
        for record, event in _records(path):
            if event.step < step or tags.isdisjoint(value.tag for value in event.summary.value):
                file.write(record)


def _summary(tag: str, array: NDArray[np.float64]) -> Any:
    # TensorBoard's scalars are float32, in which a larger value is infinite.
    with np.errstate(all="ignore"):
        if array.ndim == 0:
            return scalar_pb(tag, array)
        return histogram_pb(tag, array[np.isfinite(array)])


def _framed(events: Iterable[Any]) -> bytes:
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()


def _records(path: Path) -> Iterator[tuple[bytes, Any]]:
    """Each record's bytes and Event, up to the first that is not whole."""
    size = path.stat().st_size
    with open(path, "rb") as file:
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            (length,) = _HEAD.unpack(head)
            if not 0 < length <= size - file.tell() - _FOOT_SIZE:
                return
            body = file.read(length + _FOOT_SIZE)
            try:
                event = Event.FromString(body[:length])
            except DecodeError:
                return
            yield head + body, event
