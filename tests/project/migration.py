"""The tables of `docs/coming-from-tff.md`. Run this file to write them anew."""

import pathlib
import re

from fedcore._removed import table

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "coming-from-tff.md"


def with_current_tables(page):
    """Each table follows a comment with its name."""
    return re.sub(r"<!-- ([A-Z]+) -->\n(\n(\|.*\n)+)?", lambda found: _table(found[1]), page)


def _table(name):
    rows = getattr(table, name)
    head = "of | keyword" if name == "KEYWORDS" else "in | name"
    lines = [f"| {head} | write instead |", "|---|---|---|"]
    for places, names, code, note in rows:
        advice = ". ".join(filter(None, [code and f"`{code}`", note]))
        lines.append(f"| {_listed(places or 'tff')} | {_listed(names)} | {advice} |")
    return f"<!-- {name} -->\n\n" + "".join(f"{line}\n" for line in lines)


def _listed(names):
    return ", ".join(f"`{name}`" for name in names.split())


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text("utf-8")), "utf-8")
