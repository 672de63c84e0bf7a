"""Imports the libraries that are extras."""

import importlib
from typing import Any


def load(module: str, extra: str, user: str) -> Any:
    """The module, or an ImportError that says how to install what `user` needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(advice(extra, user), name=error.name) from error


def advice(extra: str, user: str) -> str:
    return (
        f"{user} needs the extra `fedcore[{extra}]`. In fedcore's source folder, run "
        f'`pip install ".[{extra}]"`.'
    )
