"""Noise that partly cancels from round to round: how each kind is made, and what it hides.

Each kind is a Gaussian mechanism on a linear function of all rounds' sums. Its sensitivity is for
a client that adds at most a unit vector to a round.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedcore import checks

MAX_ROUNDS = 1_000_000
_BUFFERS = 4
# Any nearer to 1, and a float32 buffer would not decay as it should.
_LEAST_LEAK = 1e-6


class Schedule(NamedTuple):
    """In so many rounds, how often one client comes at most, and how soon again."""

    rounds: int
    participations: int
    separation: int

    @classmethod
    def checked(cls, rounds: int, max_participations: int | None, separation: int) -> "Schedule":
        rounds = checks.integer(rounds, "rounds", 1, MAX_ROUNDS)
        separation = min(checks.integer(separation, "min_separation", 1), rounds)
        most = math.ceil(rounds / separation)
        if max_participations is not None:
            most = min(most, checks.integer(max_participations, "max_participations", 1))
        return cls(rounds, most, separation)


@dataclasses.dataclass(frozen=True)
class Tree:
    """Noise on each node of a binary tree whose leaves are the rounds (Kairouz et al., 2021).

    An efficient one estimates a node from its children too (Honaker, 2015). With a `period`, a new
    tree begins whenever the count of rounds leaves the remainder `warmup`.
    """

    name: ClassVar = "tree"
    buffers: ClassVar = None

    is_efficient: bool = True
    warmup: int = 0
    period: int = 0

    @property
    def parameters(self) -> list[float]:
        return list(map(float, dataclasses.astuple(self)))

    def step(self, position: int, memory: NDArray[Any], fresh: NDArray[Any]) -> list[NDArray[Any]]:
        """A round's noise, and then the rows of the next memory: the nodes that tile the past."""
        leaves = self._since_restart(position)
        height = (leaves ^ (leaves + 1)).bit_length() - 1
        nodes = list(memory[: leaves.bit_count()])
        joined, kept = nodes[:height], nodes[height:]
        node = fresh
        if self.is_efficient:
            # The new nodes from the leaf up are only ever seen in this sum, so one draw serves.
            own = math.sqrt((4 - 0.25**height) / 3)
            shares = [(2 - 0.5**level) * 0.5 ** (height - level) for level in range(height)]
            parts = (share * left for share, left in zip(shares, joined, strict=True))
            node = sum(parts, own * fresh) / (2 - 0.5**height)
        memory_after = [node, *kept] if self._since_restart(position + 1) else []
        return [functools.reduce(np.subtract, joined, node), *memory_after]

    def squared_sensitivity(self, schedule: Schedule) -> float:
        """A bound: on each level, a client fills as few nodes as its separation allows."""
        rounds, participations, separation = schedule
        total = 0
        for width in (2**level for level in range(rounds.bit_length())):
            nodes, room = self._nodes(rounds, width), math.ceil(width / separation)
            reach = rounds - self._since_restart(rounds) % width
            visits = min(participations, nodes * room, math.ceil(reach / separation))
            full, rest = divmod(visits, room)
            total += full * room**2 + rest**2
        return total

    def _since_restart(self, rounds: int) -> int:
        is_first = not self.period or rounds < self.warmup
        return rounds if is_first else (rounds - self.warmup) % self.period

    def _nodes(self, rounds: int, width: int) -> int:
        """How many nodes over `width` leaves are complete."""
        if not self.period or rounds < self.warmup:
            return rounds // width
        whole, rest = divmod(rounds - self.warmup, self.period)
        return self.warmup // width + whole * (self.period // width) + rest // width


@dataclasses.dataclass(frozen=True)
class BufferedToeplitz:
    """Independent noise times the inverse of a Toeplitz matrix (McMahan, Xu and Zhang, 2024).

    The matrix's first column is 1, and then `sum(scales * decays**t)` for t from 0.
    """

    name: ClassVar = "buffered_toeplitz"
    buffers: ClassVar = _BUFFERS

    decays: tuple[float, ...]
    scales: tuple[float, ...]

    @property
    def parameters(self) -> list[float]:
        return [*self.decays, *self.scales]

    def step(self, position: int, memory: NDArray[Any], fresh: NDArray[Any]) -> list[NDArray[Any]]:
        """A round's noise, and then the rows of the next memory."""
        rows = memory if position else np.zeros_like(memory)
        noise = fresh - sum(scale * row for scale, row in zip(self.scales, rows, strict=True))
        return [noise, *(decay * row + noise for decay, row in zip(self.decays, rows, strict=True))]

    def squared_sensitivity(self, schedule: Schedule) -> float:
        """Exact. As the column never rises, it is worst to come first and as soon as allowed.

        That is Theorem 2 of Kalinin and Lampert (2024). Between two visits the sum of those
        columns is geometric in each buffer.
        """
        rounds, participations, separation = schedule
        decays = np.array(self.decays)
        visits = np.arange(1, participations + 1)[:, None]
        held = self.scales * _geometric(np.log(decays) * separation, visits)
        pairs = np.log(np.outer(decays, decays))
        between = np.einsum("vi,vj->ij", held[:-1], held[:-1]) * _geometric(pairs, separation)
        rest = rounds - 1 - (participations - 1) * separation
        after = np.outer(held[-1], held[-1]) * _geometric(pairs, rest)
        at_visits = participations + 2 * (held[:-1] * decays ** (separation - 1)).sum()
        return float(between.sum() + after.sum() + at_visits)


Correlation: TypeAlias = Tree | BufferedToeplitz
NAMES = (Tree.name, BufferedToeplitz.name)


def from_parameters(name: str, parameters: Sequence[float]) -> Correlation:
    """The inverse of `parameters`. It refuses those for which the sensitivity is not known."""
    if name == Tree.name and len(parameters) == 3 and min(parameters) >= 0:
        return Tree(bool(parameters[0]), int(parameters[1]), int(parameters[2]))
    if name == BufferedToeplitz.name and len(parameters) == 2 * _BUFFERS:
        decays, scales = tuple(parameters[:_BUFFERS]), tuple(parameters[_BUFFERS:])
        if all(0 < decay < 1 for decay in decays) and min(scales) >= 0 and sum(scales) <= 1:
            return BufferedToeplitz(decays, scales)
    raise checks.invalid(f"The parameters of {name} noise", "those it was built with", parameters)


@functools.lru_cache(maxsize=64)
def best_toeplitz(schedule: Schedule) -> BufferedToeplitz:
    """The one with the least noise in the last running total, for a given privacy.

    A pattern search moves the poles of the matrix and of its inverse. It keeps to a grid, so that
    no processor's rounding leads it elsewhere and a checkpoint's parameters are found again.
    """
    leak = max(schedule.participations / schedule.rounds / 4, 2 * _LEAST_LEAK)
    start = np.linspace(math.log(leak), -0.2, 2 * _BUFFERS)
    point = np.round(start * 256) / 256
    least = _loss(point, schedule)
    spans = itertools.combinations(range(len(point) + 1), 2)
    moves = [np.isin(range(len(point)), range(*span)) for span in spans]
    stride = 0.5
    while stride >= 1 / 256:
        before = least
        for move, sign in itertools.product(moves, (1, -1)):
            if (loss := _loss(tried := point + sign * stride * move, schedule)) < least * 0.99999:
                point, least = tried, loss
        stride /= 2 if least == before else 1
    decays, inverse_decays = _poles(point)
    rounded = np.array([decays, _residues(decays, inverse_decays)], np.float32)
    return BufferedToeplitz(*map(tuple, rounded.tolist()))


def _loss(point: NDArray[Any], schedule: Schedule) -> float:
    # Poles that alternate give positive scales, with a sum below 1.
    if point[0] < math.log(_LEAST_LEAK) or (np.diff(point, append=0) <= 0).any():
        return math.inf
    decays, inverse = _poles(point)
    matrix = BufferedToeplitz(tuple(decays), tuple(_residues(decays, inverse)))
    # The running total weighs the draw of t rounds ago by `floor + sum(weights * inverse**t)`.
    weights = -_residues(inverse, decays) / (1 - inverse)
    floor, rounds = 1 - weights.sum(), schedule.rounds
    pairs = np.outer(weights, weights) * _geometric(np.log(np.outer(inverse, inverse)), rounds)
    crossed = 2 * floor * (weights * _geometric(np.log(inverse), rounds)).sum()
    return float(rounds * floor**2 + crossed + pairs.sum()) * matrix.squared_sensitivity(schedule)


def _poles(point: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    return -np.expm1(point[0::2]), -np.expm1(point[1::2])


def _residues(poles: NDArray[Any], zeros: NDArray[Any]) -> NDArray[Any]:
    """The scales of the matrix that is generated by `prod((1 - zeros x) / (1 - poles x))`."""
    apart = poles[:, None] - poles + np.eye(len(poles))
    return np.asarray(np.prod((poles[:, None] - zeros) / apart, axis=1))


def _geometric(log_ratio: NDArray[Any], terms: Any) -> NDArray[Any]:
    return np.asarray(np.expm1(log_ratio * terms) / np.expm1(log_ratio))
