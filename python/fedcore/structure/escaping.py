"""Users' text, made safe for a terminal or a page."""

import html
from collections.abc import Iterable


def printable(text: str) -> str:
    """With escapes for whatever a terminal would act on, or could not show."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def tagged(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)
