"""Builds the manual, the changelog, the examples, a notebook and the API reference as a site."""

import inspect
import pathlib
import re
import shutil
import subprocess
import sys
import types
from collections.abc import Iterator

import jupytext
import yaml

import fedcore

ROOT = pathlib.Path(__file__).resolve().parents[1]
# Zensical wants its pages and the site in the folder of its configuration.
OUT = ROOT / "out"
PAGES = OUT / "site-pages"


def public_modules(name: str, module: types.ModuleType) -> Iterator[tuple[str, list[str]]]:
    """Each public module, with its public names that are not modules."""
    members = {child: getattr(module, child) for child in sorted(module.__all__, key=str.lower)}
    yield name, [child for child, value in members.items() if not inspect.ismodule(value)]
    for child, value in members.items():
        if inspect.ismodule(value):
            yield from public_modules(f"{name}.{child}", value)


def main() -> None:
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES)
    shutil.copy(ROOT / "site/style.css", PAGES)
    readme = (ROOT / "README.md").read_text("utf-8")
    at_top = {"index.md": readme, "CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text("utf-8")}
    pages = {name: text.replace("](docs/", "](") for name, text in at_top.items()}
    pages |= {path.name: path.read_text("utf-8") for path in PAGES.glob("*.md")}
    pages = {
        name: re.sub(r"\]\((?:\.\./)?(examples/\w+)\.py\)", r"](\1.md)", text)
        for name, text in pages.items()
    }
    notebook = jupytext.read(ROOT / "docs/tutorial.md")
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    pages["tutorial.ipynb"] = jupytext.writes(notebook, "ipynb")
    link = "[tutorial.ipynb](tutorial.ipynb)"
    pages["tutorial.md"] = pages["tutorial.md"].replace("`out/site/tutorial.ipynb`", link)

    examples, reference = [], []
    for path in sorted((ROOT / "examples").glob("*.py")):
        examples.append({path.name: (page := f"examples/{path.stem}.md")})
        pages[page] = f"# {path.name}\n\n```python\n{path.read_text('utf-8')}```\n"
    for module, names in public_modules("fedcore", fedcore):
        title = module.removeprefix("fedcore.")
        reference.append({title: (page := f"api/{title}.md")})
        pages[page] = f"# {title}\n\n::: {module}\n    options:\n      members: {names}\n"
    for name, text in pages.items():
        (PAGES / name).parent.mkdir(exist_ok=True)
        (PAGES / name).write_text(text, "utf-8")

    config = yaml.safe_load((ROOT / "site/mkdocs.yml").read_text("utf-8"))
    # The README's table lists the manual's pages in their order.
    guides = re.findall(r"^\| \[(.+?)\]\(docs/(.+?)\)", readme, re.MULTILINE)
    config["nav"] = [
        {"Home": "index.md"},
        {"Manual": [{title: page} for title, page in guides]},
        {"API reference": reference},
        {"Examples": examples},
        {"Changelog": "CHANGELOG.md"},
    ]
    (OUT / "mkdocs.yml").write_text(yaml.safe_dump(config, sort_keys=False), "utf-8")
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    subprocess.run(command, cwd=OUT, check=True)


if __name__ == "__main__":
    main()
