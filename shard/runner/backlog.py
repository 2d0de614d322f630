"""Lets a head follow many plain steps in one pass, so that it costs little while it rests.

Following reads some of the head's largest matrices, and takes as long for one token as for a
hundred. So the taps of plain steps wait in their buffer, behind those of the latest pass:

    buffer   | step 4 | step 1 | step 2 | step 3 |
    age      |   1    |   4    |   3    |   2    |
"""

from typing import Any

import numpy as np
from torch import Tensor

from shard.decoding.drafter import Drafter
from shard.kernels.batch import PADDING_ROW
from shard.memory import GRAPHED_PROMPT_TOKENS
from shard.models.heads import Taps
from shard.runner.graphs import PaddedPasses, bucket_sizes
from shard.runner.transfer import Tables, Upload


class Backlog:
    """Holds steps of one batch only. While that stays the same, its rows and blocks are its own."""

    def __init__(self, taps: Taps, drafter: Drafter, tables: Tables, step_tokens: int) -> None:
        self._taps, self._drafter, self._tables = taps, drafter, tables
        self._device = tables.tokens.device
        self._capacity = min(step_tokens, GRAPHED_PROMPT_TOKENS)
        self._rows: list[int] = []
        self._steps = 0
        # Launching a pass takes the host longer than a step, so each is padded to fit a graph.
        self._passes: PaddedPasses[int, None] = PaddedPasses(self._follow, self._device)

    def prepare(self, *, capture: bool, pool: Any) -> int:
        """Capture, or just run, each size of pass on padding. Returns how many there are."""
        paddings = {size: list(_padding(size)) for size in bucket_sizes(self._capacity)}
        return self._passes.prepare(paddings, capture=capture, pool=pool)

    def make_way(self, rows: list[int]) -> None:
        """Call this before any step: with its padded `rows` if it is plain, or else with none."""
        if rows and rows == self._rows and (self._steps + 1) * len(rows) <= self._capacity:
            self._taps.set_aside(len(rows), self._steps * len(rows))
            self._steps += 1
            return
        waiting, steps = self._rows, self._steps
        self._rows, self._steps = rows, 1
        if waiting:
            self._queue(np.tile(waiting, steps), np.repeat([1, *range(steps, 1, -1)], len(waiting)))

    def _queue(self, rows: np.ndarray, ages: np.ndarray) -> None:
        size = self._passes.smallest(lambda size: size >= len(rows))
        parts = _padding(size or len(rows))
        parts[:, : len(rows)] = rows, ages * (rows != PADDING_ROW)
        if size:
            self._passes.run(size, list(parts))
        else:
            self._follow(len(rows), *Upload(list(parts), self._device).parts)

    def _follow(self, size: int, rows: Tensor, ages: Tensor) -> None:
        """Each plain step has moved its rows' cursors by one."""
        cursors = self._tables.cursors
        self._drafter.follow(self._tables.tokens, rows, cursors[rows] - ages, cursors)


def _padding(size: int) -> np.ndarray:
    """The rows and the ages of a pass that has nothing to follow."""
    return np.tile([[PADDING_ROW], [0]], size)
