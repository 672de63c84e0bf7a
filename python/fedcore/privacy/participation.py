"""How often, and how soon again, any client has taken part. See docs/formats.md."""

import base64
import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore import checks
from fedcore.privacy.correlations import Schedule

_MAX_DIGITS = 18
_NEVER = -(2**62)
_COUNTERS = ("rounds", "most", "separation", "unnamed_rounds", "last_unnamed", "last_named")


class Participation:
    """Rounds are counted from 0. One whose clients have no names counts for every client."""

    def __init__(self) -> None:
        self.rounds = self.most = self.unnamed_rounds = 0
        self.separation = -_NEVER
        self.last_unnamed = self.last_named = _NEVER
        # For each client that has come, in the order of their keys.
        self._keys = np.empty(0, np.int64)
        self._visits, self._latest = np.empty((2, 0), np.int32)
        # What has been stored is kept as text, so that a checkpoint encodes only the changes.
        self._blocks: list[str] = []
        self._rounds_in_blocks = self._rows_in_blocks = 0

    @property
    def schedule(self) -> Schedule:
        return Schedule(
            self.rounds, self.most + self.unnamed_rounds, min(self.separation, self.rounds)
        )

    def add(self, clients: Sequence[int | str] | None) -> None:
        previous = _NEVER
        if clients is None:
            previous = max(self.last_unnamed, self.last_named)
            self.unnamed_rounds, self.last_unnamed = self.unnamed_rounds + 1, self.rounds
        elif clients:
            previous = max(self.last_unnamed, self._visit(clients))
            self.last_named = self.rounds
        self.separation = min(self.separation, self.rounds - previous)
        self.rounds += 1

    def _visit(self, clients: Sequence[int | str]) -> int:
        """Gives the latest round that any of them was in before."""
        keys = np.unique(np.fromiter(map(_key, clients), np.int64, len(clients)))
        places = np.searchsorted(self._keys, keys)
        is_new = places == np.searchsorted(self._keys, keys, "right")
        known = places[~is_new]
        previous = int(self._latest[known].max()) if len(known) else _NEVER
        self._visits[known] += 1
        self._latest[known] = self.rounds
        self.most = max(self.most, int(self._visits[known].max(initial=1)))
        if is_new.any():
            self._keys = np.insert(self._keys, places[is_new], keys[is_new])
            self._visits = np.insert(self._visits, places[is_new], 1)
            self._latest = np.insert(self._latest, places[is_new], self.rounds)
        return previous

    def stored(self) -> dict[str, Any]:
        changed = np.flatnonzero(self._latest >= self._rounds_in_blocks)
        if self._rows_in_blocks + len(changed) > 1.5 * len(self._keys):
            self._blocks, self._rows_in_blocks, changed = [], 0, np.arange(len(self._keys))
        if len(changed):
            gaps = np.diff(self._keys[changed], prepend=0)
            self._blocks.append(
                _encode_columns([gaps, self._visits[changed], self._latest[changed]])
            )
        self._rounds_in_blocks = self.rounds
        self._rows_in_blocks += len(changed)
        return {**{name: getattr(self, name) for name in _COUNTERS}, "clients": list(self._blocks)}

    @classmethod
    def from_stored(cls, stored: Any) -> "Participation":
        made = cls()
        for name in _COUNTERS:
            least = _NEVER if name.startswith("last") else int(name in ("rounds", "separation"))
            setattr(made, name, checks.integer(stored[name], name, least))
        made._blocks = list(stored["clients"])
        newest_first = [_decode_block(block) for block in reversed(made._blocks)]
        keys, visits, latest = np.concatenate([np.empty((3, 0), np.int64), *newest_first], axis=1)
        made._keys, newest = np.unique(keys, return_index=True)
        made._visits, made._latest = (x[newest].astype(np.int32) for x in (visits, latest))
        made._rounds_in_blocks, made._rows_in_blocks = made.rounds, len(keys)
        if made._visits.max(initial=0) != made.most:
            raise checks.invalid("most", made._visits.max(initial=0), made.most)
        return made


def _key(name: int | str) -> int:
    """A number and its text are one client. Two that share a key are charged more, never less."""
    text = str(name)
    digits = text.removeprefix("-")
    if len(digits) <= _MAX_DIGITS and digits.isascii() and digits.isdecimal():
        return int(text)
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def _encode_columns(columns: Sequence[NDArray[Any]]) -> str:
    # Bytes of one significance go together, since most of them are zero.
    planes = np.array(columns, "<i8").view(np.uint8).reshape(3, -1, 8).transpose(0, 2, 1)
    return base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode()


def _decode_block(block: str) -> NDArray[np.int64]:
    try:
        planes = np.frombuffer(zlib.decompress(base64.b64decode(block)), np.uint8)
    except zlib.error as error:
        raise ValueError(f"clients: {error}") from error
    gaps, visits, latest = planes.reshape(3, 8, -1).transpose(0, 2, 1).copy().view("<i8")[..., 0]
    return np.array([np.cumsum(gaps), visits, latest])
