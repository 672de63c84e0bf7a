"""Finds one id or label that has been written in two ways, which would make two of it."""

import unicodedata
from collections.abc import Iterable, Sequence

from fedcore import checks

# Unicode's spaces, and the marks without width that editors and exports leave behind.
UNSEEN = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u200e\u200f\u2060\ufeff"


def plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip(UNSEEN)


def two_of_one(texts: Sequence[str]) -> tuple[str, str] | None:
    """Two of `texts` that differ only by outer spaces or Unicode form. The second is not plain."""
    odd: dict[str, str] = {}
    for text in (x for x in texts if not x.isascii() or x != x.strip()):
        if (key := plain(text)) != text and odd.setdefault(key, text) != text:
            return odd[key], text
    return next(((text, odd[text]) for text in texts if text in odd), None) if odd else None


def advice(first: str, second: str) -> str:
    if first.strip(UNSEEN) == second.strip(UNSEEN):
        cause = "outer spaces. Strip them"
    else:
        cause = "Unicode form. Apply unicodedata.normalize('NFKC', text).strip()"
    return f"They differ only by {cause}, or rename one if they are meant to differ."


def check(ids: Iterable[object], subject: str) -> None:
    texts = [
        x if isinstance(x, str) else x.decode(errors="surrogateescape")
        for x in ids
        if isinstance(x, (str, bytes))
    ]
    if pair := two_of_one(texts):
        found = " and ".join(ascii(str(text)) for text in pair)
        raise checks.invalid(subject, "one spelling of each id", found, advice(*pair))
