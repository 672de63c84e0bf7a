"""Notices a fork after TensorFlow has started its threads, which the child does not inherit."""

import os
import sys

_is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = "tensorflow" in sys.modules and _may_have_started()


def _may_have_started() -> bool:
    """Importing TensorFlow starts no threads; its first op does."""
    try:
        context = sys.modules["tensorflow.python.eager.context"].context_safe()
        return context is not None and bool(context._initialized)
    except (KeyError, AttributeError):
        return True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def refuse_after_fork(name: str) -> None:
    if _is_forked:
        raise RuntimeError(
            f"{name} cannot run in this process, which was forked after TensorFlow had started: "
            "it would wait for ever for threads that a fork leaves behind. Start processes with "
            'the "spawn" method, as in multiprocessing.get_context("spawn").'
        )
