import os
import signal

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# A shell starts background jobs with Ctrl-C ignored, and the tests of interruption would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)
