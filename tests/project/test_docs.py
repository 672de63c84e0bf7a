"""The code in the manual runs, and its links lead somewhere."""

import pathlib
import re

import pytest
import tensorflow as tf

import fedcore as tff
from shorthand import needs_jax

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def pages_of_code():
    for page in PAGES:
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
            marks = [] if page.stem in ("README", "tutorial") else [pytest.mark.slow]
            yield pytest.param(
                blocks, id=page.name, marks=marks + [needs_jax] * ("jax" in page.name)
            )


@pytest.mark.parametrize("blocks", list(pages_of_code()))
def test_code_blocks(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    try:
        for number, block in enumerate(blocks):
            # In a file, because AutoGraph reads the source of the functions that it converts.
            script = tmp_path / f"block_{number}.py"
            script.write_text(block, "utf-8")
            exec(compile(block, str(script), "exec"), namespace)
    finally:
        tf.random.set_seed(None)
        tff.backends.native.set_sync_local_cpp_execution_context()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
