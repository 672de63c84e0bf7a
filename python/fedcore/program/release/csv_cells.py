"""The cells and records of a metrics CSV file. See docs/formats.md.

Python's `csv` gives no byte offsets, cannot tell a cut record from a whole one, and refuses long
cells unless a setting of the whole process is changed. Rewriting the file in each round would need
no offsets, but a run's time would grow with the square of its rounds.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

END = b"\r\n"

# What a spreadsheet would run, also in its full-width forms, and the mark that prevents it.
_FORMULA = re.compile(r"['\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# What it would turn into a number, a date, a time or a truth value.
_VALUE = re.compile(r"(?=\D*\d)[\d\s.,:/%$()eE+-]+|\s*(?i:true|false)\s*")
# With U+FEFF, which at the start of a file would be taken for a byte order mark.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n\ufeff]')
_CELL = re.compile(rb'(?:"[^"]*")+|[^",\r\n]*')
_OPEN_CELL = re.compile(rb'(?:"[^"]*")*"[^"]*')


def column_name(name: str) -> str:
    """`name` as it stands in the header."""
    name = _text(name)
    return f"'{name}" if _FORMULA.match(name) else name


def cell(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
        value = value.tolist()
    if value is None:
        return ""
    if isinstance(value, int | float | np.floating):
        return str(value)
    text = _text(_decoded(value))
    return f"'{text}" if _FORMULA.match(text) or _VALUE.fullmatch(text) else text


def record(cells: Iterable[str]) -> bytes:
    quoted = ('"' + c.replace('"', '""') + '"' if _NEEDS_QUOTES.search(c) else c for c in cells)
    return ",".join(quoted).encode() + END


def records(file: BinaryIO) -> Iterator[tuple[bytes, bool]]:
    """Each record, and whether it has its line ending. Only the last can lack one."""
    lines: list[bytes] = []
    quotes = 0
    for line in file:
        lines.append(line)
        quotes += line.count(b'"')
        if quotes % 2 == 0 and line.endswith(b"\n"):
            yield b"".join(lines), True
            lines.clear()
    if lines:
        yield b"".join(lines), False


def is_cut(data: bytes) -> bool:
    """Whether a record ends inside quotes or inside a character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(data[-4:])
    return bool(data.count(b'"') % 2 or decoder.getstate()[0])


def split(data: bytes) -> list[bytes]:
    """The cells of a record, or of the start of one. Raises ValueError if it is neither."""
    data = data.removesuffix(b"\n").removesuffix(b"\r")
    if b'"' not in data and b"\r" not in data:
        return data.split(b",")
    cells, start = [], 0
    while match := _CELL.match(data, start):
        cells.append(match[0][1:-1].replace(b'""', b'"') if match[0][:1] == b'"' else match[0])
        after = data[match.end() : match.end() + 1]
        if after == b",":
            start = match.end() + 1
        elif not after or _OPEN_CELL.fullmatch(data, start):
            return cells
        else:
            break
    raise ValueError("a quotation mark or a carriage return is out of place")


def _decoded(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return [_decoded(item) for item in value] if isinstance(value, list) else value


def _text(value: Any) -> str:
    # pandas ends a cell at a NUL, and UTF-8 has no lone surrogates.
    return str(value).encode(errors="backslashreplace").decode().replace("\0", "\\x00")
