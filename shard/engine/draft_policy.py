"""How many drafts a step checks: as many as pay, going by acceptance and step times as measured.

Only rank 0 decides, and the others read the number in each `Step`.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul

from shard.runner import Outcome, Speculation, Step, padded_size

ALLOWANCE = 0.01
"""The share of the time that may go to drafts that do not pay, to see whether they do by now."""

_MOST_CREDIT = 32  # plain steps' worth of time
_MEMORY = 32  # steps with drafts, in which old acceptance fades to a third
_STALE_AFTER = 128  # steps


@dataclass(slots=True)
class _Cost:
    """Of one number of drafts at one size of batch."""

    latest: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    chosen_at: int = 0

    @property
    def seconds(self) -> float:
        return min(self.latest, default=math.inf)  # a disturbance only ever adds time


class DraftPolicy:
    """Keeps an account of the time that drafts have saved or lost, against plain steps.

    While it is in credit, steps check the number that promises the most tokens a second. In debt,
    they do so only if that beats plain steps. The allowance pays the debt off, and so drafts are
    tried again: the sooner, the less they lost.
    """

    def __init__(self, speculation: Speculation) -> None:
        self._speculation = speculation
        self._costs: defaultdict[tuple[int, int], _Cost] = defaultdict(_Cost)
        self._acceptance = _Acceptance(max(speculation.counts, default=0))
        self._steps = 0
        self._credit = 0.0
        self._unbilled = 0.0  # seconds of a catching up that is not finished

    def choose(self, requests: int, room: int, *, far_behind: bool = False) -> int:
        """For a step that only decodes, where no request has `room` for more drafts than that.

        If a draft model is `far_behind`, drafts mean a long pass first, which takes credit.
        """
        speculation = self._speculation
        counts = [
            count
            for count in speculation.counts
            if count <= room and requests <= speculation.most_requests(count)
        ]
        if not (counts and speculation.adaptive):
            return max(counts, default=0)
        costs = {count: self._cost(requests, count) for count in (counts[-1], 0, *counts)}
        speeds = {n: self._acceptance.tokens[n] / cost.seconds for n, cost in costs.items()}
        choice = max(counts, key=speeds.__getitem__)
        self._steps += 1
        if self._credit < 0 and (far_behind or speeds[choice] <= speeds[0]):
            choice = 0
        else:
            choice = next((count for count, cost in costs.items() if self._is_stale(cost)), choice)
        costs[choice].chosen_at = self._steps
        return choice

    def record(self, step: Step, outcome: Outcome) -> None:
        """Learn from a step that has finished."""
        if outcome.seconds is None:
            return
        requests, seconds = len(step.decoding), outcome.seconds
        accepted = outcome.accepted[:requests]
        if accepted:
            self._acceptance.record(step.drafts, accepted)
        if not step.catch_up:
            cost = self._cost(requests, step.drafts)
            cost.latest.append(seconds)
            seconds = cost.seconds
        baseline = self._cost(requests, 0)
        if (plain := baseline.seconds) == math.inf:
            return
        if seconds < plain:  # which cannot be, so plain steps have become faster
            plain, baseline.chosen_at = seconds, -_STALE_AFTER
        self._unbilled += seconds - plain * (1 + sum(accepted) / requests + ALLOWANCE)
        if step.drafts or not step.catch_up:
            self._credit = min(self._credit - self._unbilled, _MOST_CREDIT * plain)
            self._unbilled = 0.0

    def _cost(self, requests: int, count: int) -> _Cost:
        """Batches that are padded to one size cost about the same."""
        return self._costs[padded_size(requests), count]

    def _is_stale(self, cost: _Cost) -> bool:
        return len(cost.latest) < 2 or self._steps - cost.chosen_at > _STALE_AFTER


class _Acceptance:
    """How often each draft of a run has lately been right, when those before it were."""

    def __init__(self, most: int) -> None:
        self._reached, self._right = [0.0] * most, [0.0] * most
        self.tokens = [1.0] * (1 + most)
        """What a request may expect of a step, for each number of drafts."""

    def record(self, count: int, accepted: list[int]) -> None:
        chances, fading = [0.5], 1 - 1 / _MEMORY
        for depth in range(len(self._right)):
            reached = [each > depth for each in accepted if depth <= each and depth < count]
            self._reached[depth] = self._reached[depth] * fading + len(reached)
            self._right[depth] = self._right[depth] * fading + sum(reached)
            # With little to go on, a draft is taken to be as good as the one before it.
            chances.append((self._right[depth] + chances[-1]) / (self._reached[depth] + 1))
        self.tokens = list(accumulate(accumulate(chances[1:], mul), initial=1.0))
