"""Text where numbers belong. One odd cell makes a file's reader take its whole column for text."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from fedcore.program.sources import spellings
from fedcore.simulation.datasets.storage import cells
from fedcore.simulation.datasets.storage.cells import Origin
from fedcore.types.arrays import Array

Cells: TypeAlias = Sequence[Any] | Array

_GAP = re.compile(r"\s+|\s*([?.\u2013\u2014]|-+|n/?a|nan|null|none|#[a-z/0]+[!?]?)\s*", re.I)
# No number is written so, but postal codes and the like are.
_CODE = re.compile(r"0\d+")
_CAUSES = {
    r"[\u2212\u2013][\d.,]+|\([\d.,]+\)|[\d.,]+-": "Write negative numbers with a plain - sign.",
    r"[-+]?\d[\d.,' ]*[.,' ]\d+(e[-+]?\d+)?": (
        "It probably has a decimal comma or a mark between thousands. Read the file with "
        "`decimal=` or `thousands=`."
    ),
    r"\d+([-/:]\d+)+.*": "It looks like a date or a time. Convert it to a number.",
    r"true|false|yes|no": "It looks like a boolean. Map the column's words to 0 and 1.",
    r"\W*\d.*|[a-z]{3} \d.*": "It probably has a unit, a symbol or a typing error. Correct it.",
}
# A column of words shows what it is in this many cells.
_SAMPLE = 100


def check(items: Cells, origin: Origin) -> None:
    """Refuses a column of text that should be numbers, or is numbers but for its marked gaps."""
    if origin.needs_numbers:
        raise error(items, origin)
    sample = items[:_SAMPLE]
    if not are_mostly_numbers(sample) or any(_CODE.fullmatch(_text(item)) for item in sample):
        return
    others = [_text(item) for item in set(items) if not _is_number(item)]
    if others and all(_GAP.fullmatch(text) or _is_header(text, origin) for text in others):
        raise error(items, origin, " If the column is meant as text, encode it as bytes.")


def error(items: Cells, origin: Origin, otherwise: str = "", width: int = 1) -> Exception:
    """For the first cell that is no number. `items` has `width` of them for each row."""
    index = next((i for i, item in enumerate(items) if not _is_number(item)), None)
    if index is None:
        index = next(i for i, item in enumerate(items) if isinstance(item, str | bytes))
        cause = "Its numbers are stored as text. Convert them, as with pd.to_numeric."
    else:
        cause = _cause(_text(items[index]), origin, are_mostly_numbers(items[:_SAMPLE]))
    row, column = divmod(index, width)
    found = cells.describe(_text(items[index])) + (f" at position {column}" if width > 1 else "")
    return ValueError(origin.mismatch(row, "a number", found, cause + otherwise))


def are_mostly_numbers(items: Cells) -> bool:
    return 2 * sum(map(_is_number, items)) >= max(len(items), 1)


def _cause(text: str, origin: Origin, is_among_numbers: bool) -> str:
    if _is_header(text, origin):
        return "The header is probably repeated there. Drop that row."
    if not text or _GAP.fullmatch(text):
        return "It probably marks a missing value. Fill or drop such rows."
    if _is_number(spellings.plain(text)):
        return (
            "It has wide or unseen Unicode characters. Normalise the column to NFKC, and strip it."
        )
    for pattern, cause in _CAUSES.items():
        if re.fullmatch(pattern, spellings.plain(text), re.I):
            return cause
    if is_among_numbers:
        return "Most cells are numbers, so it is probably a note or a typing error. Correct it."
    return (
        "The column is text. Encode it as numbers: classes as with pd.factorize(column, sort=True),"
        " and a feature as with pd.get_dummies, unless you leave it out of `features`."
    )


def _is_header(text: str, origin: Origin) -> bool:
    return origin.name == f"column {text.lstrip(spellings.UNSEEN)!r}"


def _text(item: Any) -> str:
    return item.decode(errors="replace") if isinstance(item, bytes) else str(item)


def _is_number(item: Any) -> bool:
    try:
        float(item)
    except (ValueError, TypeError, OverflowError):
        return False
    return True
