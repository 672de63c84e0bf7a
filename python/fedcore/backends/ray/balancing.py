"""Where a cohort is cut. Only the data decides, never the timing, so a round can be repeated."""

import itertools
from collections.abc import Sequence

import numpy as np

from fedcore.types.arrays import Array

# The part of a round's work that is taken to be the same for every client, however small.
_FIXED_COST = 0.05
# Each costs a worker one more call of TensorFlow, and one more merge. With four, the last is an
# eighth of the share, so a worker that is that much behind gets help.
_MAX_PIECES = 4


def estimate_work(measures: Sequence[Array], clients: int) -> Array:
    """Each client's relative work. A measure has a size or NaN for each client."""
    work = np.full(clients, _FIXED_COST / clients)
    for measure in measures:
        is_known = ~np.isnan(measure)
        if measure[is_known].any():
            sizes = np.where(is_known, measure, measure[is_known].mean())
            work += sizes / sizes.sum()
    return work


def even_shares(work: Array, workers: int) -> list[range]:
    """At most `workers` ranges of about equal work."""
    clients, ends = len(work), np.cumsum(work)
    middles = ends - work / 2
    cuts = [0]
    for left in range(workers, 1, -1):
        # Aiming at a part of what is left keeps the others busy beside one huge client.
        done = ends[cuts[-1] - 1] if cuts[-1] else 0
        cut = int(np.searchsorted(middles, done + (ends[-1] - done) / left))
        cuts.append(min(max(min(cut, clients - left + 1), cuts[-1] + 1), clients))
    return [range(*pair) for pair in itertools.pairwise([*cuts, clients]) if pair[0] < pair[1]]


def shrinking_pieces(work: Array, least: int) -> list[range]:
    """Half of the work, then half of the rest, and so on. A cut leaves `least` on either side."""
    cuts = [0]
    while len(cuts) < _MAX_PIECES and (left := len(work) - cuts[-1]) >= 2 * least:
        half = even_shares(work[cuts[-1] :], 2)[0]
        cuts.append(cuts[-1] + min(max(len(half), least), left - least))
    return [range(*pair) for pair in itertools.pairwise([*cuts, len(work)])]
