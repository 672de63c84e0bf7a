"""MkDocs hooks: adds the README, the changelog, the examples, a notebook and the API reference."""

import pathlib
import re

import jupytext
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import reference

ROOT = pathlib.Path(__file__).parents[1]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
README = (ROOT / "README.md").read_text("utf-8")


def on_config(config: MkDocsConfig) -> None:
    # The README's table lists the manual's pages in their order.
    guides = re.findall(r"^\| \[(.+?)\]\(docs/(.+?)\)", README, re.MULTILINE)
    config.nav = [
        {"Home": "index.md"},
        {"Manual": [{title: page} for title, page in guides]},
        {"API reference": [{name: f"api/{name}.md"} for name in reference.public_modules()]},
        {"Examples": [{path.name: f"examples/{path.stem}.md"} for path in EXAMPLES]},
        {"Changelog": "CHANGELOG.md"},
    ]


def on_files(files: Files, config: MkDocsConfig) -> None:
    at_top = {"index.md": README, "CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text("utf-8")}
    pages = {
        uri: text.replace("](docs/", "](").replace("](examples/", "](../examples/")
        for uri, text in at_top.items()
    }
    for path in EXAMPLES:
        code = path.read_text("utf-8")
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{code}```\n"
    for name, module in reference.public_modules().items():
        pages[f"api/{name}.md"] = reference.page(name, module)
    notebook = jupytext.read(ROOT / "docs/tutorial.md")
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    pages["tutorial.ipynb"] = jupytext.writes(notebook, "ipynb")
    pages["style.css"] = (ROOT / "site/style.css").read_text("utf-8")
    for uri, content in pages.items():
        files.append(File.generated(config, uri, content=content))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri == "tutorial.md":
        markdown = markdown.replace("`out/site/tutorial.ipynb`", "[tutorial.ipynb](tutorial.ipynb)")
    return re.sub(r"\]\(\.\./(examples/\w+)\.py\)", r"](\1.md)", markdown)
