import gc
import os
import signal

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# A shell starts background jobs with Ctrl-C ignored, and the tests of interruption would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # The frameworks' modules hold millions of objects, which each full collection would walk.
    gc.freeze()
    gc.set_threshold(20_000)
