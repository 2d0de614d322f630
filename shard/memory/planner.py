"""From the budgets of all ranks and a router's wishes to one set of limits."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from shard.config import Settings
from shard.errors import SettingsError
from shard.kernels.batch import BLOCK_SIZE
from shard.memory.advice import shortage
from shard.memory.budget import release_memory, verify_runtime
from shard.memory.estimate import Purpose, StepSize
from shard.memory.plan import (
    MOST_TOKENS,
    Limits,
    MemoryPlan,
    Share,
    Wanted,
    blocks_needed,
    longest_request,
    most_blocks,
)
from shard.sizes import format_size

_FULL_CONTEXTS = 256  # with no budget chosen, a small model takes room for this many and no more
_KV_PER_SCRATCH = 4  # a larger step is worth its memory only if the pool stays this much larger


@dataclass(frozen=True)
class Planner:
    """Plans are pure arithmetic on every rank's share, so all ranks reach the same limits."""

    settings: Settings
    shares: Sequence[Share]

    @property
    def share(self) -> Share:
        return self.shares[self.settings.rank]

    @property
    def adapter_bytes(self) -> int:
        """The size of this rank's adapter pool. What fits in rank 0's must fit in all."""
        room = min(share.adapter_room(self.settings) for share in self.shares)
        return self.share.footprint.adapters + room

    @property
    def host_blocks(self) -> int:
        """The evicted blocks that every rank has room for in host memory."""
        return min(share.host_blocks(self.settings) for share in self.shares)

    @property
    def host_kv_bytes(self) -> int:
        return self.host_blocks * self.share.footprint.kv_block(self.settings)

    def plan(self, wanted: Wanted) -> MemoryPlan:
        """Raise BudgetError, with the settings that would fit, if `wanted` does not."""
        self._check(wanted)
        step, blocks = self._choose_step(wanted)
        cached = self.share.cached_experts
        return MemoryPlan(
            budget=self.share.budget,
            limits=self._limits(wanted, step, blocks),
            kv_dtype=self.share.footprint.kv_dtype(self.settings),
            bytes=self.share.sizes(self.settings, step, blocks),
            offloaded=self.share.offloaded_bytes,
            cached_experts=None if cached is None else (cached, self.share.footprint.experts),
            host_kv=self.host_kv_bytes,
        )

    def release(self) -> None:
        """Hand the memory of a dropped pool back, so that the next one finds room."""
        release_memory(self.share.footprint.backend.device_type)

    def verify(self, plan: MemoryPlan) -> None:
        """Compare the runtime's reserve with what it holds once Warmup has run everything."""
        if self.share.footprint.backend.device_type == "cuda":
            verify_runtime(plan.bytes[Purpose.RUNTIME])

    def _check(self, wanted: Wanted) -> None:
        """Refuse the limits that no amount of memory would make possible."""
        spec = self.share.footprint.spec
        if self.settings.host_kv and self.host_blocks < (groups := len(spec.cache_layout.windows)):
            least = groups * max(share.footprint.kv_block(self.settings) for share in self.shares)
            raise SettingsError(
                f"--host-kv is {format_size(self.settings.host_kv)}, but the {BLOCK_SIZE} tokens "
                f"of one block take {format_size(least)}. Give a size with its unit, like 32GiB."
            )
        positions = spec.max_positions
        total = wanted.max_total_tokens
        bounds = (
            ("--max-total-tokens", total, 2, positions),
            ("--max-input-tokens", wanted.max_input_tokens, 1, (total or positions) - 1),
            ("--max-batch-prefill-tokens", wanted.max_prefill_tokens, 1, MOST_TOKENS),
        )
        for flag, asked, least, most in bounds:
            if asked is not None and not least <= asked <= most:
                raise SettingsError(
                    f"{flag} is {asked}; it must be {least} to {most}. "
                    f"The model has {positions} positions."
                )
        needed = blocks_needed(wanted, self.settings) * BLOCK_SIZE
        if needed > (self.settings.max_kv_tokens or needed):
            raise SettingsError(
                f"The limits asked for need a KV pool of {needed} tokens. "
                f"Lower them, or set --max-kv-tokens {needed}."
            )

    def _choose_step(self, wanted: Wanted) -> tuple[StepSize, int]:
        """The largest step that leaves most of the memory to KV, and the pool beside it."""
        needed = blocks_needed(wanted, self.settings)
        choices = self.share.steps(self.settings)
        for step in choices:
            blocks = min(most_blocks(share, self.settings, step) for share in self.shares)
            if blocks >= needed and (step == choices[-1] or self._is_thrifty(step, blocks)):
                return step, min(blocks, max(needed, self._useful_blocks()))
        raise shortage(self.shares, self.settings, wanted)

    def _is_thrifty(self, step: StepSize, blocks: int) -> bool:
        sizes = self.shares[0].sizes(self.settings, step, blocks)
        scratch = sizes[Purpose.ACTIVATIONS] + sizes[Purpose.LOGITS] + sizes[Purpose.GRAPHS]
        return sizes[Purpose.KV] >= _KV_PER_SCRATCH * scratch + sizes[Purpose.STATE]

    def _useful_blocks(self) -> int:
        tokens = min(self.settings.max_kv_tokens or MOST_TOKENS, MOST_TOKENS)
        if not self.shares[0].budget.chosen:
            tokens = min(tokens, _FULL_CONTEXTS * self.share.footprint.spec.max_positions)
        return tokens // BLOCK_SIZE

    def _limits(self, wanted: Wanted, step: StepSize, blocks: int) -> Limits:
        settings = self.settings
        longest = min(self.share.footprint.spec.max_positions, longest_request(blocks, settings))
        total = wanted.max_total_tokens or longest
        # Under windows, shorter requests need more blocks for the same number of tokens.
        share, needed = self.share, blocks_needed(wanted, settings)
        pool, more = share.pool_blocks(step, blocks), range(needed + 1, blocks + 1)
        blocks = needed + bisect_left(
            more, True, key=lambda n: share.pool_blocks(step, n, total) > pool
        )
        prefill = wanted.max_prefill_tokens or min(settings.max_prefill_tokens, blocks * BLOCK_SIZE)
        longest_input = total - 1 if settings.chunked_prefill else min(total - 1, prefill)
        return Limits(
            kv_blocks=blocks,
            max_prefill_tokens=prefill,
            max_input_tokens=wanted.max_input_tokens or longest_input,
            max_total_tokens=total,
            step_tokens=step.tokens,
            rows=step.rows,
            logit_rows=step.samples,
            pool_blocks=pool,
            windows=share.footprint.spec.cache_layout.windows,
            snapshots=step.snapshots,
            host_blocks=self.host_blocks,
            graphed_tokens=self.shares[0].footprint.graphed_tokens(settings),
        )
