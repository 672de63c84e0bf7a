import gc
import os
import signal
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# A shell starts background jobs with Ctrl-C ignored, and the tests of interruption would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # The frameworks' modules hold millions of objects, which each full collection would walk.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """The oldest TensorFlow, and Python 3.10, hold JAX below the version that fedcore needs."""
    try:
        return (yield)
    except ImportError as error:
        is_about_jax = str(error).startswith("JAX: expected version")
        if is_about_jax and sys.modules["jax"].__version_info__ < (0, 8):
            pytest.skip(str(error))
        raise


def pytest_unconfigure():
    # Or nanobind, in JAX, would report its frozen objects as leaks.
    gc.unfreeze()
