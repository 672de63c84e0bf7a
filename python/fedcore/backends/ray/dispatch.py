"""Gets every share of a pass run, and takes exactly one result for each."""

import collections
import dataclasses
import time
import warnings
from collections.abc import Sequence
from typing import Any

import ray

from fedcore.backends.ray.parcels import Parcel
from fedcore.backends.ray.pools import TICK_SECONDS, Member, Pool
from fedcore.backends.ray.shares import Share
from fedcore.backends.ray.worker import Request

_MAX_MOVES = 3


@dataclasses.dataclass(frozen=True)
class _Attempt:
    share: int
    member: Member
    number: int


class Dispatch:
    def __init__(self, pool: Pool, shares: Sequence[Share]) -> None:
        self._pool = pool
        self._shares = shares
        self._waiting = collections.deque(range(len(shares)))
        self._running: dict[Any, _Attempt] = {}
        self._replies: dict[int, Parcel | Exception] = {}
        self._moves: collections.Counter[int] = collections.Counter()
        # The shares that Ray has given up on once.
        self._suspects: set[int] = set()

    def run(self) -> list[Parcel]:
        """Each share's states. Raises the error of the first share that has one."""
        self._pool.note_released()
        results = []
        try:
            for share in range(len(self._shares)):
                while share not in self._replies:
                    self._advance()
                reply = self._replies.pop(share)
                if isinstance(reply, Exception):
                    raise reply
                results.append(reply)
        finally:
            self._stop()
        return results

    def _advance(self) -> None:
        self._pool.gather()
        busy = {attempt.member for attempt in self._running.values()}
        for member in self._pool.active:
            if self._waiting and member not in busy:
                self._send(self._waiting.popleft(), member, everything=False)
        done, _ = ray.wait(list(self._running), timeout=TICK_SECONDS)
        self._pool.check()
        if done:
            self._receive(done[0])
            return
        for reference, attempt in list(self._running.items()):
            silence = 0 if attempt.member.answers() else time.monotonic() - attempt.member.heard
            if silence > self._pool.options.worker_timeout:
                self._move(self._running.pop(reference))

    def _send(self, index: int, member: Member, *, everything: bool) -> None:
        share, number = self._shares[index], next(self._pool.request_numbers)
        new = [item for item in share.needs if everything or item.key not in member.sent]
        references = {item.key: item.reference for item in new}
        keys = [item.key for item in share.needs]
        request = Request(number, share.task, keys, references, member.forget)
        run = member.actor.run
        if index in self._suspects:
            run = run.options(max_task_retries=0)
        reply = run.remote(request, *(item.reference for item in share.broadcasts))
        self._running[reply] = _Attempt(index, member, number)
        member.sent.update(references)
        member.forget, member.heard = [], time.monotonic()
        sizes = (item.size for item in (*new, *share.broadcasts))
        self._pool.bytes_to_workers += share.task.size + sum(sizes)

    def _receive(self, reference: Any) -> None:
        attempt = self._running.pop(reference)
        try:
            reply = ray.get(reference)
        except ray.exceptions.RayError as error:
            if attempt.share not in self._suspects:
                # Ray also spends its retries on a node that it does not yet know is lost. So the
                # share runs once more, when this ping shows that the worker is back.
                self._suspects.add(attempt.share)
                ping = attempt.member.actor.ping.options(max_task_retries=-1).remote()
                self._running[ping], attempt.member.heard = attempt, time.monotonic()
                return
            self._pool.replace(attempt.member, is_placeable=True)
            reply = RuntimeError(
                f"Ray could not run {self._clients(attempt)}. Their worker cannot start, or dies "
                f"each time; a client may crash it or use up its memory. Ray says: {error}"
            )
        if reply is None:
            # It has restarted, or dropped something from its cache.
            self._send(attempt.share, attempt.member, everything=True)
            return
        self._replies[attempt.share] = reply
        self._pool.bytes_from_workers += reply.size if isinstance(reply, Parcel) else 0

    def _move(self, attempt: _Attempt) -> None:
        """Ray would wait for ever to place an actor again, so its share goes to another."""
        self._pool.replace(attempt.member, is_placeable=False)
        self._suspects.discard(attempt.share)
        self._moves[attempt.share] += 1
        problem = (
            f"The Ray worker for {self._clients(attempt)} has not started or answered within "
            f"worker_timeout ({self._pool.options.worker_timeout:g} s)"
        )
        if self._moves[attempt.share] > _MAX_MOVES:
            raise RuntimeError(f"{problem}, and neither had the {_MAX_MOVES} before it.")
        warnings.warn(f"{problem}. Another takes them.", RuntimeWarning, stacklevel=2)
        self._waiting.append(attempt.share)

    def _clients(self, attempt: _Attempt) -> str:
        clients = self._shares[attempt.share].clients
        return f"clients {clients[0]} to {clients[-1]}"

    def _stop(self) -> None:
        self._pool.connection.let_go(*self._running)
        if self._pool.connection.is_open:
            for reference, attempt in self._running.items():
                # Cancelling keeps Ray from retrying the share, but does not interrupt it.
                ray.cancel(reference)
                attempt.member.actor.stop.remote(attempt.number)
        self._running.clear()
