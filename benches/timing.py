"""What every benchmark shares: interleaved timing and one way to report a ratio."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from fedcore import _core

if _core.DEBUG_BUILD:
    raise SystemExit("fedcore was built without optimisation; `make bench` makes a release build.")


def race(
    contenders: Mapping[str, Callable[..., object]],
    *,
    setups: Mapping[str, Callable[[], tuple[Any, ...]]] | None = None,
    repeats: int = 15,
) -> dict[str, float]:
    """Returns each contender's median seconds. They take turns, so drift hits all alike.

    A contender with an entry in `setups` gets fresh, untimed arguments for every call.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            arguments = setups[name]() if setups and name in setups else ()
            gc.collect()
            start = time.perf_counter()
            result = run(*arguments)
            samples[name].append(time.perf_counter() - start)
            del result, arguments
    return {name: statistics.median(times) for name, times in samples.items()}


def report(work: str, seconds: float, peer: str, peer_seconds: float, bar: float | None) -> None:
    """Prints one line: both times, how many times faster fedcore is, and the bar if any."""
    ratio = peer_seconds / seconds
    verdict = "" if bar is None else f"  bar {bar:g}x {'met' if ratio >= bar else 'MISSED'}"
    print(
        f"{work:<52} {seconds * 1e3:>10.4g} ms  {peer:<14} {peer_seconds * 1e3:>10.4g} ms"
        f"  {ratio:>9.2f}x{verdict}",
        flush=True,
    )
