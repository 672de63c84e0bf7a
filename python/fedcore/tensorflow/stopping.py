"""Gives TensorFlow's work on a worker thread its share of the cores, and a way to be stopped."""

import contextlib
import threading
from collections.abc import Iterator

import tensorflow as tf

from fedcore.runtime import workers
from fedcore.tensorflow import placement
from fedcore.tensorflow.internals.running import ANONYMOUS, Cancellation, limit_kernel_threads
from fedcore.tensorflow.internals.tensors import eager_tensor

STOP = 2**62

_thread = threading.local()


class Progress:
    """Counts the clients that loops have started, and lets another thread stop them.

    It can serve one loop after another, until one of them fails or is stopped.
    """

    def __init__(self) -> None:
        self.cancellation = Cancellation()
        self.finished = 0
        with placement.on_host():
            self.handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=ANONYMOUS)
        self._set(0)

    def _set(self, count: int) -> None:
        with placement.on_host():
            value = eager_tensor(count, tf.int64)
            tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)

    def stop(self) -> None:
        self._set(STOP)
        self.cancellation.start_cancel()

    @property
    def current_client(self) -> int:
        """Its index in the current loop."""
        with placement.on_host():
            started = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=tf.int64)
        return max(int(started) - self.finished - 1, 0)


def share_cores() -> None:
    """Kernels that spread over busy cores only wait for one another."""
    cores = tf.config.threading.get_intra_op_parallelism_threads() or workers.available_cores()
    limit_kernel_threads(max(cores // workers.busy_threads(), 1))


@contextlib.contextmanager
def progress(stopper: workers.Stopper) -> Iterator[Progress]:
    # Taken from the thread, so that only a loop that ends well gives it back.
    counter = vars(_thread).pop("progress", None) or Progress()
    with stopper.calling(counter.stop):
        yield counter
    if not stopper.is_stopped:
        _thread.progress = counter
