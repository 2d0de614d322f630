"""Decides what each step computes, and which requests hold the rows and blocks of the device."""

import time
from bisect import insort
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from shard.config import Settings
from shard.engine.block_manager import BlockManager
from shard.engine.drafting import Drafting
from shard.engine.sequence import Sequence
from shard.engine.sharing import PrefixFinder
from shard.engine.snapshots import Snapshots
from shard.engine.types import Fault, FaultKind
from shard.kernels.batch import BLOCK_SIZE
from shard.memory import Limits
from shard.metrics import Metrics
from shard.runner import (
    NO_ADAPTER,
    Chunk,
    NewBlock,
    NewRequest,
    SharedPrefix,
    Speculation,
    StateCopy,
    Step,
)

IDLE_SECONDS = 2.0
"""A request that its caller has left paused for this long gives way to any that needs its room."""

_FETCHED_PER_COMPUTED = 8  # about so many tokens come from host memory while one is computed


class Work(NamedTuple):
    """A step, and the sequences that it is for."""

    step: Step
    sampled: list[Sequence]
    """Those that get a token, in the order of the step's samples."""
    prefilled: list[Sequence]
    """The owner of each chunk."""


@dataclass(slots=True)
class _Plan:
    decoding: list[Sequence] = field(default_factory=list)
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    new_requests: list[NewRequest] = field(default_factory=list)
    new_blocks: list[NewBlock] = field(default_factory=list)
    restored: list[StateCopy] = field(default_factory=list)


class Scheduler:
    """First come, first served, within each priority.

    A request starts once there are blocks for its prompt, and takes more as its answer grows. When
    none is left, the youngest request is preempted: it gives up its blocks and waits, and later
    computes again whatever the prefix cache has lost. So the oldest always advances.
    """

    def __init__(
        self, limits: Limits, speculation: Speculation, settings: Settings, metrics: Metrics
    ) -> None:
        self.limits = limits
        self.block_manager = BlockManager(
            limits.pool_blocks,
            limits.windows,
            prefix_caching=settings.prefix_caching,
            host_blocks=limits.host_blocks,
            lookahead=speculation.lookahead,
        )
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.full = False
        """Whether the next request in line has found no room."""
        self.drafting: Drafting | None = None
        if speculation.counts:
            self.drafting = Drafting(speculation, limits, self.block_manager, metrics)
        self._most_drafts, self._metrics = max(speculation.counts, default=0), metrics
        cascades = settings.cascades and None in limits.windows
        self._prefixes = PrefixFinder() if cascades else None
        self._slides = any(limits.windows)
        slots = range(limits.rows, limits.rows + limits.snapshots)
        self._snapshots = Snapshots(slots) if slots else None
        self._free_rows = list(reversed(range(min(limits.rows, limits.step_tokens))))

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_seniority)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, wherever it is. Its steps in flight are wasted, but harmless."""
        if sequence.row is not None:
            self._vacate(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        ending = sequence.ending
        if isinstance(ending, Fault) and ending.kind in (FaultKind.NAN, FaultKind.STEP):
            self.block_manager.distrust(sequence.table)
            if self._snapshots:
                self._snapshots.distrust(sequence.table)

    def schedule(self) -> Work | None:
        """The next step, which the caller must launch: a token for all who decode, then prompts."""
        plan = _Plan()
        self._schedule_tokens(plan)
        self._schedule_prompts(plan)
        if not (plan.decoding or plan.chunks):
            return None
        shared: list[SharedPrefix] = []
        if self._prefixes and not plan.chunks:
            plan.decoding, shared = self._prefixes.arrange(plan.decoding)
        sampled = plan.decoding + [each for each, chunk in plan.chunks.items() if chunk.final]
        top_n, guided = {}, False
        for index, sequence in enumerate(sampled):
            sampling = sequence.request.sampling
            guided = guided or sampling.guided
            if sampling.top_n:
                top_n[index] = sampling.top_n
        drafts, catch_up = 0, list[Chunk]()
        if self.drafting:
            may_draft = not (guided or plan.chunks)
            drafts, catch_up = self.drafting.plan(plan.decoding, may_draft=may_draft)
        for sequence in sampled:
            sequence.steps += 1
            sequence.in_flight += 1
            sequence.drafts_in_flight += drafts
        step = Step(
            decoding=[each.row for each in plan.decoding if each.row is not None],
            chunks=list(plan.chunks.values()),
            new_requests=plan.new_requests,
            new_blocks=plan.new_blocks,
            swaps=self.block_manager.host.take_swaps(),
            restored=plan.restored,
            saved=self._snapshots.save(plan.chunks) if self._snapshots else [],
            drafts=drafts,
            shared=[] if drafts else shared,
            catch_up=catch_up,
            top_n=top_n,
            prompt_top_n=max((e.request.prompt_top_n for e in plan.chunks if e.scoring), default=0),
            adapted=any(each.adapter_slot != NO_ADAPTER for each in (*sampled, *plan.chunks)),
            guided=guided,
        )
        if step.shared:
            self._metrics.cascade_steps.inc()
        return Work(step, sampled, list(plan.chunks))

    def _schedule_tokens(self, plan: _Plan) -> None:
        drafts, last_position = self._most_drafts, self.limits.max_total_tokens - 1
        for sequence in self.running.copy():
            if not sequence.decoding or sequence.paused:
                continue
            # The host has not seen the steps in flight, so it allows for every draft being right.
            if (longest := sequence.longest) >= sequence.max_length:
                continue
            positions = min(longest + drafts, last_position)
            while sequence.row is not None and not self._grow(sequence, positions, plan):
                self._preempt(self._idle() or self.running[-1])
            if sequence.row is not None:
                plan.decoding.append(sequence)

    def _grow(self, sequence: Sequence, positions: int, plan: _Plan) -> bool:
        """Give a running sequence blocks for `positions` tokens, if that many are free."""
        assert sequence.row is not None
        table, manager = sequence.table, self.block_manager
        if self._slides and (computed := _computed(sequence)) >= table.position + BLOCK_SIZE:
            manager.slide(table, sequence.tokens, computed)
        if len(table.groups[-1]) * BLOCK_SIZE >= positions:
            return True
        places = manager.grow(table, positions)
        for group, at in places or ():
            plan.new_blocks.append(NewBlock(sequence.row, group, at, table.groups[group][at]))
        return places is not None

    def _schedule_prompts(self, plan: _Plan) -> None:
        limits = self.limits
        budget = min(limits.max_prefill_tokens, limits.step_tokens - len(plan.decoding))
        begun = [sequence for sequence in self.running if sequence.to_prefill]
        while budget > 0 and (sequence := begun.pop(0) if begun else self._admit(plan, budget)):
            end = sequence.length - max(sequence.to_prefill - budget, 0)
            end = min([end, *sequence.snapshots_due])
            # Only layers with a window can lack blocks here. The prompt then waits for them.
            while not self._grow(sequence, end, plan):
                if (idle := self._idle()) is None:
                    return
                self._preempt(idle)
            chunk = plan.chunks[sequence] = self._next_chunk(sequence, end)
            budget -= chunk.end - chunk.start
            if chunk.start == sequence.cached_tokens:  # Fetching holds up those who decode, too.
                budget -= sequence.table.fetched // _FETCHED_PER_COMPUTED

    def _admit(self, plan: _Plan, budget: int) -> Sequence | None:
        """Start the next request in line, if there is room. No later one may overtake it."""
        sequence = next((each for each in self.waiting if not each.paused), None)
        if sequence is None or sequence.in_flight:  # preempted, with tokens still on their way
            self.full = False
            return None
        tokens = sequence.tokens
        # The last token is always computed, for its logits, and so is any whose logprob is owed.
        reusable = len(sequence.prompt_scores) if sequence.scoring else len(tokens) - 1
        if self._snapshots:
            known = self.block_manager.cached_prefix(sequence.table, tokens, reusable)
            reusable = self._snapshots.plan(sequence, known)
        allocate = partial(self.block_manager.allocate, sequence.table, tokens, reusable, budget)
        while not self._free_rows or (cached := allocate()) is None:
            if (idle := self._idle()) is None:
                self.full = True
                return None
            self._preempt(idle)
        self.full = False
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_seniority)
        sequence.to_prefill = len(tokens) - cached
        sequence.row = row = self._free_rows.pop()
        sequence.cached_tokens = cached
        if self.drafting:
            self.drafting.admit(sequence)
        if self._snapshots and cached:
            plan.restored.append(self._snapshots.restore(sequence.table, cached, row))
        sequence.started_at = sequence.started_at or time.perf_counter()
        blocks, sampling = list(map(list, sequence.table.groups)), sequence.request.sampling
        plan.new_requests.append(NewRequest(row, tokens, blocks, sampling, sequence.adapter_slot))
        return sequence

    def _next_chunk(self, sequence: Sequence, end: int) -> Chunk:
        assert sequence.row is not None
        start = sequence.length - sequence.to_prefill
        sequence.to_prefill -= end - start
        # A step stores all its tokens before any attends, so even its later chunks can share these.
        self.block_manager.publish(sequence.table, sequence.tokens, end)
        final = not sequence.to_prefill
        return Chunk(
            sequence.row, start, end, final, end - start - final if sequence.scoring else 0
        )

    def _idle(self) -> Sequence | None:
        """The youngest running request that its caller seems to have forgotten."""
        before = time.perf_counter() - IDLE_SECONDS
        paused = (each for each in reversed(self.running) if each.paused and not each.in_flight)
        return next((each for each in paused if each.allowed_at <= before), None)

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self.add(sequence)
        sequence.preemptions += 1
        self._metrics.preemptions.inc()

    def _vacate(self, sequence: Sequence) -> None:
        """Steps run in order, so a row or block can be lent again while some are still queued."""
        assert sequence.row is not None
        self.block_manager.publish(sequence.table, sequence.tokens, _computed(sequence))
        if self.drafting:
            self.drafting.vacate(sequence)
        self.block_manager.free(sequence.table)
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)
        sequence.row = None


def _computed(sequence: Sequence) -> int:
    """The tokens that are surely in the cache once the queued steps have run."""
    return sequence.length - max(sequence.to_prefill, 1)


def _seniority(sequence: Sequence) -> tuple[int, float]:
    return sequence.request.priority, sequence.arrived_at
