"""Gets every share of a pass run, and takes exactly one result for each client."""

import collections
import dataclasses
import time
import warnings
from typing import Any

import ray

from fedcore.backends.ray.parcels import Parcel
from fedcore.backends.ray.pools import TICK_SECONDS, Member, Pool
from fedcore.backends.ray.shares import Division, Share
from fedcore.backends.ray.travel import is_tensorflow_loaded
from fedcore.backends.ray.worker import Request, Result

PATIENCE_SECONDS = 0.2
"""A share that has run for less keeps its pieces: the last is as quickly run as handed over."""
_MAX_MOVES = 3


@dataclasses.dataclass(eq=False)
class _Attempt:
    share: Share
    member: Member
    number: int
    # When its worker may be asked for a piece. None while it is being asked, or without pieces.
    ask_at: float | None


class Dispatch:
    """Shares and handed-over pieces are known by their first clients."""

    def __init__(self, pool: Pool, division: Division) -> None:
        self._pool = pool
        self._division = division
        self._waiting = collections.deque(division.shares)
        self._running: dict[Any, _Attempt] = {}
        self._asked: dict[Any, _Attempt] = {}
        self._handed_over: set[int] = set()
        self._replies: dict[int, Result | Exception] = {}
        self._moves: collections.Counter[int] = collections.Counter()
        # The shares that Ray has given up on once.
        self._suspects: set[int] = set()

    def run(self) -> list[list[Parcel]]:
        """For each share, the states of its parts. Raises the first error in the clients' order."""
        self._pool.note_released()
        try:
            return [self._parts(share.clients) for share in self._division.shares]
        finally:
            self._stop()

    def _parts(self, clients: range) -> list[Parcel]:
        # A restarted worker also runs what it had given up. Going on from where each result stops
        # passes over the other copy.
        parts, client = [], clients.start
        while client < clients.stop:
            while client not in self._replies:
                self._advance()
            reply = self._replies.pop(client)
            if isinstance(reply, Exception):
                raise reply
            parts.append(reply.states)
            client = reply.stop
        return parts

    def _advance(self) -> None:
        self._pool.gather()
        busy = {attempt.member for attempt in self._running.values()}
        idle = [member for member in self._pool.active if member not in busy]
        while idle and self._waiting:
            self._send(self._waiting.popleft(), idle.pop(0), everything=False)
        # Replies that have come go first, so that nobody is asked who has finished.
        done, _ = ray.wait([*self._asked, *self._running], timeout=0)
        if not done:
            seconds = self._ask_for_pieces(len(idle))
            done, _ = ray.wait([*self._asked, *self._running], timeout=seconds)
        self._pool.check()
        if done:
            (self._take_piece if done[0] in self._asked else self._receive)(done[0])
            return
        for reference, attempt in list(self._running.items()):
            silence = 0 if attempt.member.answers() else time.monotonic() - attempt.member.heard
            if silence > self._pool.options.worker_timeout:
                self._move(self._running.pop(reference))

    def _ask_for_pieces(self, idle: int) -> float:
        """Asks for one for each idle worker. Returns the seconds until it may ask again."""
        due = [(item.ask_at, item) for item in self._running.values() if item.ask_at is not None]
        due.sort(key=lambda pair: pair[0])
        for ask_at, attempt in due[: max(idle - len(self._asked), 0)]:
            if (seconds := ask_at - time.monotonic()) > 0:
                return min(seconds, TICK_SECONDS)
            self._asked[attempt.member.actor.give_up_piece.remote(attempt.number)] = attempt
            attempt.ask_at = None
        return TICK_SECONDS

    def _take_piece(self, reference: Any) -> None:
        attempt = self._asked.pop(reference)
        try:
            piece = ray.get(reference)
        except ray.exceptions.RayError:
            # The share's own reply deals with the worker.
            return
        if piece is None:
            # It may still be starting, or fetching its data.
            attempt.ask_at = time.monotonic() + TICK_SECONDS
        else:
            self._hand_over(piece)
            attempt.ask_at = time.monotonic()

    def _hand_over(self, piece: range) -> None:
        if piece.start not in self._handed_over:
            self._handed_over.add(piece.start)
            self._waiting.append(self._division.share_of([piece]))

    def _send(self, share: Share, member: Member, *, everything: bool) -> None:
        number = next(self._pool.request_numbers)
        new = [item for item in share.needs if everything or item.key not in member.sent]
        references = {item.key: item.reference for item in new}
        keys = [item.key for item in share.needs]
        request = Request(
            number, share.task, keys, references, member.forget, is_tensorflow_loaded()
        )
        run = member.actor.run
        if share.clients.start in self._suspects:
            run = run.options(max_task_retries=0)
        reply = run.remote(request, *(item.reference for item in share.broadcasts))
        ask_at = time.monotonic() + PATIENCE_SECONDS if len(share.pieces) > 1 else None
        self._running[reply] = _Attempt(share, member, number, ask_at)
        # A node keeps what it has fetched, such as frozen weights.
        new += [item for item in share.broadcasts if item.key not in member.sent]
        member.sent.update(item.key for item in new)
        member.forget, member.heard = [], time.monotonic()
        self._pool.bytes_to_workers += share.task.size + sum(item.size for item in new)

    def _receive(self, reference: Any) -> None:
        attempt = self._running.pop(reference)
        first = attempt.share.clients.start
        try:
            reply = ray.get(reference)
        except ray.exceptions.RayError as error:
            if first not in self._suspects:
                # Ray also spends its retries on a node that it does not yet know is lost. So the
                # share runs once more, when this ping shows that the worker is back.
                self._suspects.add(first)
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
        self._replies[first] = reply
        if isinstance(reply, Result):
            self._pool.bytes_from_workers += reply.states.size
            # The answer that gave a piece up may still be on its way, or lost with the worker.
            for piece in attempt.share.pieces:
                if piece.start >= reply.stop:
                    self._hand_over(piece)

    def _move(self, attempt: _Attempt) -> None:
        """Ray would wait for ever to place an actor again, so its share goes to another."""
        self._pool.replace(attempt.member, is_placeable=False)
        first = attempt.share.clients.start
        self._suspects.discard(first)
        self._moves[first] += 1
        problem = (
            f"The Ray worker for {self._clients(attempt)} has not started or answered within "
            f"worker_timeout ({self._pool.options.worker_timeout:g} s)"
        )
        if self._moves[first] > _MAX_MOVES:
            raise RuntimeError(f"{problem}, and neither had the {_MAX_MOVES} before it.")
        warnings.warn(f"{problem}. Another takes them.", RuntimeWarning, stacklevel=2)
        self._waiting.append(attempt.share)

    def _clients(self, attempt: _Attempt) -> str:
        clients = attempt.share.clients
        return f"clients {clients[0]} to {clients[-1]}"

    def _stop(self) -> None:
        self._pool.connection.let_go(*self._running, *self._asked)
        if self._pool.connection.is_open:
            for reference, attempt in self._running.items():
                # Cancelling keeps Ray from retrying the share, but does not interrupt it.
                ray.cancel(reference)
                attempt.member.actor.stop.remote(attempt.number)
        self._running.clear()
        self._asked.clear()
