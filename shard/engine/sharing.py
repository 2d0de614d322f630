"""Finds the decoding requests that start alike, so that a step can read their prefix once.

Requests are compared by the digests of their blocks, which cover the adapter and the salt too.
"""

from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

from shard.engine.sequence import Sequence
from shard.kernels.batch import BLOCK_SIZE, MOST_SHARERS
from shard.runner import SharedPrefix, most_shared_prefixes

_SHORTEST = 16  # blocks: a shorter prefix does not repay merging its result
_LEAST_SAVED = 1024  # blocks, which take about as long to read as the extra launches to run
_LEAST_SHARE = 0.7  # of all blocks. A plain step is not far behind, as it finds shared ones in L2


class _Run(NamedTuple):
    """Neighbours in the sorted requests, and the blocks that they all share."""

    start: int
    end: int
    blocks: int

    @property
    def saved(self) -> int:
        return (self.end - self.start - 1) * self.blocks


class PrefixFinder:
    """Works only when the batch has changed."""

    def __init__(self) -> None:
        self._batch: list[Sequence] = []
        self._found: tuple[list[Sequence], list[SharedPrefix]] = [], []

    def arrange(self, decoding: list[Sequence]) -> tuple[list[Sequence], list[SharedPrefix]]:
        """Put those that share first. If that would save too little, none does."""
        if decoding != self._batch:
            self._batch, self._found = decoding, _arrange(decoding)
        return self._found


def _arrange(decoding: list[Sequence]) -> tuple[list[Sequence], list[SharedPrefix]]:
    alike = sorted(decoding, key=lambda each: each.table.digests[_SHORTEST - 1 :: _SHORTEST])
    common = [_common(a.table.digests, b.table.digests) for a, b in pairwise(alike)]
    runs = sorted(_cut(common), key=lambda run: -run.saved)[: most_shared_prefixes(len(alike))]
    read = sum(each.length for each in decoding) // BLOCK_SIZE
    if sum(run.saved for run in runs) < max(_LEAST_SAVED, _LEAST_SHARE * read):
        return decoding, []
    sharers = [each for run in runs for each in alike[run.start : run.end]]
    prefixes = [SharedPrefix(run.end - run.start, run.blocks * BLOCK_SIZE) for run in runs]
    return list(dict.fromkeys(sharers + decoding)), prefixes


def _common(a: list[bytes], b: list[bytes]) -> int:
    """A digest covers all before it, so once two differ, the later ones do too."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda at: a[at] != b[at])


def _cut(common: list[int]) -> list[_Run]:
    """The runs that save the most, when requests i and i + 1 have `common[i]` blocks in common."""
    best: list[tuple[int, list[_Run]]] = [(0, []), (0, [])]  # for the first so many requests
    for end in range(2, len(common) + 2):
        choice, blocks = best[-1], common[end - 2]
        for start in reversed(range(max(0, end - MOST_SHARERS), end - 1)):
            if (blocks := min(blocks, common[start])) < _SHORTEST:
                break
            run, (saved, runs) = _Run(start, end, blocks), best[start]
            if saved + run.saved > choice[0]:
                choice = saved + run.saved, [*runs, run]
        best.append(choice)
    return best[-1][1]
