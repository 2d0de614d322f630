"""What a router asks for, the limits it is given, and the arithmetic of the bytes behind them."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from shard.config import Settings
from shard.kernels.batch import BLOCK_SIZE, blocks_held
from shard.memory.budget import Budget
from shard.memory.estimate import (
    GRAPHED_PROMPT_TOKENS,
    MOST_DRAFTED_TOKENS,
    Footprint,
    Purpose,
    StepSize,
)
from shard.sizes import MIB, format_size, round_up

SMALLEST_POOL = 256
"""Tokens that must fit even if no limit asks for them."""

MOST_TOKENS = 2**31 - 1
"""Slots are 32-bit integers, on the wire and on the device."""

OFFLOAD_BUFFERS = 2
"""A layer is computed from one buffer while the next arrives in the other."""

_SWAP_BUFFER = 64 * MIB  # takes the bus a millisecond, in which the host queues the next
_LONGEST_STEP = {"cuda": 8192, "cpu": 512}  # in prompt tokens; a longer one would be no faster


@dataclass(frozen=True)
class Wanted:
    """The limits that a router insists on. Those it leaves out are derived."""

    max_prefill_tokens: int | None = None
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None

    @classmethod
    def expected(cls, settings: Settings) -> "Wanted":
        """What a router is likely to ask for, going by the shard's own flags."""
        return cls(
            settings.max_prefill_tokens, settings.max_input_tokens, settings.max_total_tokens
        )


@dataclass(frozen=True)
class Limits:
    """The bounds of every buffer. They are the same on all ranks."""

    kv_blocks: int
    """How many blocks' worth of tokens the pool holds, of requests that are as long as allowed."""
    max_prefill_tokens: int
    max_input_tokens: int
    max_total_tokens: int
    step_tokens: int
    """The most tokens in one forward pass. A larger call runs as several."""
    rows: int
    """The most requests in one forward pass."""
    logit_rows: int
    """The most rows of logits alive at once."""
    pool_blocks: int
    """The same as `kv_blocks`, unless windows make groups of layers with blocks of their own."""
    windows: tuple[int | None, ...]
    """Of each of those groups."""
    snapshots: int
    """Recurrent states that the prefix cache holds. If it has any, every hit needs one."""
    host_blocks: int = 0
    """Evicted blocks that host memory holds."""
    graphed_tokens: int = GRAPHED_PROMPT_TOKENS
    """The most tokens in a graph with prompt chunks."""

    @property
    def kv_tokens(self) -> int:
        """The size of the pool, block 0 included."""
        return self.kv_blocks * BLOCK_SIZE

    @property
    def host_kv_tokens(self) -> int:
        """What host memory holds, with a block of every group for each of them."""
        return self.host_blocks // len(self.windows) * BLOCK_SIZE


@dataclass(frozen=True)
class MemoryPlan:
    """How one rank spends its budget."""

    budget: Budget
    limits: Limits
    kv_dtype: torch.dtype
    bytes: Mapping[Purpose, int]
    offloaded: int
    """Bytes of weights in host memory, which the budget does not count."""
    cached_experts: tuple[int, int] | None = None
    """How many of a layer's experts the device caches, and of how many. None if it holds all."""
    host_kv: int = 0
    """Bytes of evicted blocks in host memory, which the budget does not count either."""

    def table(self) -> str:
        limits = self.limits
        lines = [
            tabulate(self.bytes, self.budget),
            f"The KV pool holds {limits.kv_tokens} tokens, and a request at most "
            f"{limits.max_total_tokens}. One forward pass takes up to {limits.step_tokens} tokens "
            f"of {limits.rows} requests.",
        ]
        if self.offloaded:
            lines.append(f"{format_size(self.offloaded)} of weights stay in host memory.")
        if self.host_kv:
            lines.append(
                f"{format_size(self.host_kv)} of host memory keep {limits.host_kv_tokens} tokens "
                "that the pool has evicted."
            )
        if self.cached_experts:
            lines.append(
                "The device caches {} of each layer's {} experts.".format(*self.cached_experts)
            )
        return "\n".join(lines)


def tabulate(sizes: Mapping[Purpose, int], budget: Budget) -> str:
    """One line for each purpose that takes memory, then their sum and the budget."""
    rows = [(purpose.value, size) for purpose, size in sizes.items() if size]
    rows += [("total", sum(sizes.values())), ("budget", budget.size)]
    lines = [f"  {name:<16}{format_size(size):>12}" for name, size in rows]
    return "\n".join(lines) + f"  ({budget.source})"


@dataclass(frozen=True)
class Share:
    """One rank's part of the model, and the memory it has for it."""

    footprint: Footprint
    budget: Budget
    offloaded: tuple[int, ...] = ()
    """The layers that stay in host memory."""
    embedding_offloaded: bool = False
    cached_experts: int | None = None
    """How many of each layer's experts the device caches. With None they are not offloaded."""

    @property
    def streamed_bytes(self) -> int:
        """What every forward pass copies to the device."""
        return sum(self.footprint.layers[layer] for layer in self.offloaded)

    @property
    def offloaded_bytes(self) -> int:
        """What lives in host memory."""
        experts = 0 if self.cached_experts is None else self.footprint.expert_bytes
        embedding = self.footprint.embedding if self.embedding_offloaded else 0
        return self.streamed_bytes + experts + embedding

    @property
    def expert_slots(self) -> int:
        """Every layer's own slots, and enough spare ones for any layer to have all its experts."""
        if self.cached_experts is None:
            return 0
        return (len(self.footprint.expert_sizes) - 1) * self.cached_experts + self.footprint.experts

    @property
    def expert_cache(self) -> int:
        return self.expert_slots * max(self.footprint.expert_sizes, default=0)

    @property
    def saved_bytes(self) -> int:
        """What --cpu-offload counts: the weights in host memory, less the cache of experts."""
        return self.offloaded_bytes - self.expert_cache

    @property
    def offload_buffer(self) -> int:
        return max((self.footprint.layers[layer] for layer in self.offloaded), default=0)

    def host_blocks(self, settings: Settings) -> int:
        return settings.host_kv // self.footprint.kv_block(settings)

    def swap_buffers(self, settings: Settings) -> int:
        """Bytes for blocks on their way to host memory, and as many for those on their way back."""
        block = self.footprint.kv_block(settings)
        return 2 * block * min(max(_SWAP_BUFFER // block, 1), self.host_blocks(settings))

    def adapter_room(self, settings: Settings) -> int:
        """Bytes for the adapters that a router loads."""
        if settings.adapter_memory is not None:
            return settings.adapter_memory
        return int(self.budget.size * settings.adapter_memory_fraction)

    def fixed(self, settings: Settings) -> dict[Purpose, int]:
        """The bytes that no limit changes."""
        footprint = self.footprint
        return {
            Purpose.RUNTIME: self.budget.runtime,
            Purpose.WEIGHTS: footprint.weights - self.offloaded_bytes,
            Purpose.DRAFT_WEIGHTS: footprint.draft.weights if footprint.draft else 0,
            Purpose.OFFLOAD_BUFFERS: OFFLOAD_BUFFERS * self.offload_buffer,
            Purpose.EXPERT_CACHE: self.expert_cache,
            Purpose.SWAP_BUFFERS: self.swap_buffers(settings),
            Purpose.ADAPTERS: footprint.adapters + self.adapter_room(settings),
        }

    def pool_blocks(self, step: StepSize, blocks: int, longest: int | None = None) -> int:
        """The pool that holds `blocks` of tokens, in requests of `longest` or the context."""
        spec = self.footprint.spec
        requests = -(-blocks * BLOCK_SIZE // (longest or spec.max_positions))
        return sum(
            blocks_held(each, blocks, requests, step.tokens) for each in spec.cache_layout.windows
        )

    def sizes(self, settings: Settings, step: StepSize, blocks: int) -> dict[Purpose, int]:
        """Every purpose's bytes, with a pool of `blocks` and the longest request that it holds."""
        longest = min(self.footprint.spec.max_positions, blocks * BLOCK_SIZE)
        positions = round_up(longest + settings.most_drafts + 1, BLOCK_SIZE)
        return {
            **self.fixed(settings),
            **self.footprint.scratch(settings, step, positions),
            Purpose.KV: self.pool_blocks(step, blocks) * self.footprint.kv_block(settings),
        }

    def fits(self, settings: Settings, step: StepSize, blocks: int) -> bool:
        return sum(self.sizes(settings, step, blocks).values()) <= self.budget.size

    def steps(self, settings: Settings) -> list[StepSize]:
        """The sizes of step to choose from, largest first. A small one costs speed, not a limit."""
        longest, choices = _LONGEST_STEP[self.footprint.backend.device_type], []
        recurrent = self.footprint.spec.cache_layout.state_bytes > 0
        fewest = 8 if recurrent else 32  # a row with a state takes tens of megabytes
        for halvings in range(5):
            rows = min(settings.max_batch_size, max(settings.max_batch_size >> halvings, fewest))
            samples = max(rows, MOST_DRAFTED_TOKENS if settings.most_drafts else 0)
            snapshots = max(rows // 2, 2) if recurrent and settings.prefix_caching else 0
            choices.append(StepSize((longest >> halvings) + rows, rows, samples, snapshots))
        return choices

    def can_serve(self, settings: Settings, wanted: Wanted) -> bool:
        return self.fits(settings, self.steps(settings)[-1], blocks_needed(wanted, settings))


def blocks_needed(wanted: Wanted, settings: Settings) -> int:
    """The smallest pool with which a router accepts the limits that it asked for."""
    total = wanted.max_total_tokens or (wanted.max_input_tokens or 1) + 1
    # Routers keep block 0 for health checks, and a request has no slot for its last token.
    request = BLOCK_SIZE + total - 1 + settings.most_drafts
    floor = min(SMALLEST_POOL, settings.max_kv_tokens or SMALLEST_POOL) // BLOCK_SIZE
    tokens = max(request, wanted.max_prefill_tokens or 0, max(floor, 2) * BLOCK_SIZE)
    return round_up(tokens, BLOCK_SIZE) // BLOCK_SIZE


def longest_request(blocks: int, settings: Settings) -> int:
    """The most tokens, prompt and answer together, of a request in a pool of `blocks`."""
    return (blocks - 1) * BLOCK_SIZE + 1 - settings.most_drafts


def most_blocks(share: Share, settings: Settings, step: StepSize) -> int:
    """The largest pool that fits, which may be empty."""
    # Neither the tables nor the blocks of windows grow in step with the pool, so search for it.
    sizes = range(1, MOST_TOKENS // BLOCK_SIZE + 1)
    return bisect_left(sizes, True, key=lambda blocks: not share.fits(settings, step, blocks))


def spread(count: int, layers: int) -> tuple[int, ...]:
    """`count` of the layers, evenly spaced, so that the others are computed while they arrive."""
    return tuple((place + 1) * layers // count - 1 for place in range(count))


def choose_offload(share: Share, settings: Settings, wanted: Wanted) -> Share:
    """Apply --cpu-offload: the least that reaches its size, or that makes `wanted` fit."""
    size, footprint = settings.cpu_offload, share.footprint
    # A step reads only a few rows of the embedding table, so moving it costs no time.
    embedding = footprint.embedding > 0 and (size == "auto" or size >= footprint.embedding)
    layers = len(footprint.layers)
    choices = [Share(footprint, share.budget)]
    choices.append(replace(choices[-1], embedding_offloaded=embedding))
    # Experts go before whole layers, since a step fetches only those that it needs and lacks.
    choices += [replace(choices[-1], cached_experts=n) for n in reversed(range(footprint.experts))]
    choices += [replace(choices[-1], offloaded=spread(n, layers)) for n in range(1, layers + 1)]
    if size == "auto":
        enough = (choice for choice in choices if choice.can_serve(settings, wanted))
    else:
        enough = (choice for choice in choices if choice.saved_bytes >= size)
    return next(enough, choices[-1])
