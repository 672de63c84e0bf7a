"""A context's actors, and who among them is able to work."""

import dataclasses
import itertools
import math
import numbers
import time
import warnings
from typing import Any

import ray

from fedcore.backends.ray.store import Connection, Store
from fedcore.backends.ray.travel import is_tensorflow_loaded
from fedcore.backends.ray.worker import Worker

MAX_SHARED_ARRAY_BYTES = 1 << 30
"""Array-backed data up to this size, and a quarter of a node's object store, is stored whole."""
TICK_SECONDS = 0.5
# Ray counts resources in whole ten-thousandths, and rounds a request down.
_UNITS = 10_000

# Every worker of this program has its own, and so its own random streams.
_serials = itertools.count()


@dataclasses.dataclass(frozen=True)
class Options:
    num_workers: int | None
    num_cpus_per_worker: float
    num_gpus_per_worker: float
    worker_timeout: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_count = name == "num_workers"
            if is_count and value is None:
                continue
            kind, words = (
                (numbers.Integral, "an integer") if is_count else (numbers.Real, "a number")
            )
            if isinstance(value, bool) or not isinstance(value, kind):
                raise TypeError(f"{name}: expected {words}, found {value!r}.")
            number, may_be_zero = float(value), name == "num_gpus_per_worker"
            if not (0 < number < math.inf or (may_be_zero and number == 0)):
                least = "0 or more" if may_be_zero else "more than 0"
                raise ValueError(f"{name}: expected a finite number, {least}; found {value}.")
            if name.endswith("per_worker") and number > 1 and not number.is_integer():
                raise ValueError(f"{name}: expected a whole number or less than 1, found {value}.")
            if name.endswith("per_worker") and 0 < number * _UNITS < 1:
                raise ValueError(f"{name}: expected at least {1 / _UNITS}, found {value}.")

    @property
    def resources(self) -> dict[str, float]:
        wanted = {"CPU": self.num_cpus_per_worker, "GPU": self.num_gpus_per_worker}
        return {name: float(amount) for name, amount in wanted.items() if amount}

    def workers_on(self, node: dict[str, float]) -> int:
        """How many workers a node with these resources can hold."""
        room = _times(self.num_cpus_per_worker, node.get("CPU", 0))
        if not (share := self.num_gpus_per_worker):
            return room
        gpus = int(node.get("GPU", 0))
        # Ray pools a node's CPUs, but takes a fraction of a GPU from a single one.
        return min(room, gpus * _times(share, 1) if share < 1 else _times(share, gpus))


def _times(part: float, whole: float) -> int:
    return round(whole * _UNITS) // int(part * _UNITS)


class Member:
    """An actor, and what the driver knows of it."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor
        # The keys that it was sent. It may have lost some since.
        self.sent: set[int] = set()
        self.forget: list[int] = []
        self.heard = time.monotonic()
        self._ping: Any = None

    def answers(self) -> bool:
        """Whether the latest ping has come back. Never waits."""
        if self._ping is None:
            self._ping = self.actor.ping.remote()
        if not ray.wait([self._ping], timeout=0)[0]:
            return False
        ping, self._ping = self._ping, None
        try:
            ray.get(ping)
        except ray.exceptions.RayError:
            return False
        self.heard = time.monotonic()
        return True


class Pool:
    def __init__(self, options: Options, threads: int, evaluator: str) -> None:
        self.connection = Connection()
        self.store = Store(self.connection)
        self.options = options
        self.threads = threads
        self.is_closed = False
        self.request_numbers = itertools.count()
        self.bytes_to_workers = self.bytes_from_workers = 0
        self._evaluator = evaluator
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        stores = [node.get("object_store_memory", math.inf) for node in nodes if "CPU" in node]
        self.max_array_bytes = min([MAX_SHARED_ARRAY_BYTES, *(size / 4 for size in stores)])
        self._class: Any = ray.remote(Worker)
        self.active = [self._start() for _ in range(self._size(nodes))]
        # Replacements for lost workers. They get work once they answer.
        self._joining: list[Member] = []

    def _size(self, nodes: list[dict[str, float]]) -> int:
        wanted, count = self.options.resources, self.options.num_workers
        room = sum(map(self.options.workers_on, nodes))
        if count is None and not room:
            raise RuntimeError(
                f"No node of the Ray cluster can hold a worker with {wanted}. Ask for less, or "
                "give num_workers if the cluster grows on demand."
            )
        if count is not None and count > room:
            warnings.warn(
                f"The Ray cluster has room for {room} of the {count} workers with {wanted}. "
                f"The first round waits {self.options.worker_timeout:g} s for it to grow.",
                RuntimeWarning,
                stacklevel=2,
            )
        return room if count is None else int(count)

    def _start(self) -> Member:
        actor = self._class.options(
            num_cpus=float(self.options.num_cpus_per_worker),
            num_gpus=float(self.options.num_gpus_per_worker),
            # A long run may see many deaths. It is each share's attempts that are bounded.
            max_restarts=-1,
            max_task_retries=1,
            max_concurrency=8,
        )
        has_gpu = bool(self.options.num_gpus_per_worker)
        settings = self.threads, self._evaluator, has_gpu, is_tensorflow_loaded()
        return Member(actor.remote(next(_serials), *settings))

    def check(self) -> None:
        if self.is_closed:
            raise RuntimeError("This Ray execution context is closed.")
        if not self.connection.is_open:
            raise RuntimeError("Ray was shut down during the round.")

    def replace(self, member: Member, *, is_placeable: bool) -> None:
        ray.kill(member.actor)
        self.active.remove(member)
        (self.active if is_placeable else self._joining).append(self._start())

    def gather(self) -> None:
        """Takes in the replacements that have started, and waits for one if nobody can work."""
        deadline = time.monotonic() + self.options.worker_timeout
        while True:
            self.check()
            for member in [member for member in self._joining if member.answers()]:
                self._joining.remove(member)
                self.active.append(member)
            if self.active:
                return
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"No Ray worker with {self.options.resources} has started within "
                    f"worker_timeout ({self.options.worker_timeout:g} s). The cluster has "
                    f"{ray.available_resources()} free; another context may hold the rest."
                )
            time.sleep(TICK_SECONDS)

    def note_released(self) -> None:
        """Tells the workers, with their next requests, what the user has let go of."""
        released = {self.store.released.popleft() for _ in range(len(self.store.released))}
        for member in self.active:
            member.forget += member.sent & released
            member.sent -= released

    def abandon(self) -> None:
        """Drops everything; Ray ends actors that nobody refers to. Safe during a collection."""
        self.is_closed = True
        self.store.clear()
        self.connection.let_go(*self.active, *self._joining)
        self.active, self._joining = [], []

    def close(self) -> None:
        self.is_closed = True
        if self.connection.is_open:
            for member in (*self.active, *self._joining):
                ray.kill(member.actor)
        self.abandon()
