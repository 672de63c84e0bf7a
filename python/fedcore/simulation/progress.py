"""The training loop's progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tqdm

from fedcore.program import values


@contextlib.contextmanager
def progress_bar(done: int, total: int) -> Iterator[Callable[[Any, float, Any], None]]:
    """Gives `advance(cohort, seconds, metrics)`, to be called after each round."""
    if done >= total or not _is_watched():
        yield lambda cohort, seconds, metrics: None
        return
    # The text bar works in notebooks too, where the graphical one needs ipywidgets.
    with tqdm.tqdm(initial=done, total=total, unit="round", dynamic_ncols=True) as bar:

        def advance(cohort: Any, seconds: float, metrics: Any) -> None:
            notes = []
            is_listed = isinstance(cohort, Sequence) or getattr(cohort, "ndim", 0) > 0
            if is_listed and seconds > 0:
                notes.append(f"{tqdm.tqdm.format_sizeof(len(cohort) / seconds)} clients/s")
            if (loss := _loss(metrics)) is not None:
                notes.append(f"loss={loss:.4g}")
            bar.set_postfix_str(", ".join(notes), refresh=False)
            bar.update()

        yield advance


def _is_watched() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel") or getattr(sys.stderr, "isatty", lambda: False)()


def _loss(metrics: Any) -> float | None:
    for path, leaf in values.leaves(metrics):
        if path[-1] == "loss" and np.ndim(leaf) == 0:
            with contextlib.suppress(TypeError, ValueError):
                return float(leaf)
    return None
