"""All that the engine asks of a device, as plain data that can be sent to every rank."""

from dataclasses import dataclass, field
from typing import NamedTuple

from shard.adapters import LoadAdapter, UnloadAdapter
from shard.decoding import Guide, SamplingOptions
from shard.memory import MemoryPlan

NO_ADAPTER = -1


@dataclass(frozen=True)
class Allocate:
    """Make the KV pool, the tables and the graphs, in place of any earlier ones."""

    plan: MemoryPlan


class NewRequest(NamedTuple):
    """A request moves into a row of the device tables."""

    row: int
    tokens: list[int]  # its prompt and what it has generated
    blocks: list[list[int]]  # for each group of layers
    options: SamplingOptions
    adapter_slot: int = NO_ADAPTER


class NewBlock(NamedTuple):
    """The request in `row` gets `block` at place `at` of the block table of `group`."""

    row: int
    group: int
    at: int
    block: int


class Swap(NamedTuple):
    """Copy a block of the pool to a slot of host memory, or the other way."""

    block: int
    slot: int
    to_host: bool


class StateCopy(NamedTuple):
    """Copy the state of every recurrent layer between two slots. A request's slot is its row."""

    source: int
    target: int


class Chunk(NamedTuple):
    """The prompt positions from `start` up to `end` of the request in `row`."""

    row: int
    start: int
    end: int
    final: bool  # the prompt ends here, so a token is chosen
    scored: int = 0  # this many leading positions report the logprob of the token after them


class SharedPrefix(NamedTuple):
    """So many neighbours among the decoding rows start with the same tokens, in whole blocks."""

    requests: int
    tokens: int


def most_shared_prefixes(decoding: int) -> int:
    """Those that a step of so many requests may have. Its graph launches blocks for all of them."""
    return decoding // 4


@dataclass(frozen=True, slots=True)
class Step:
    """One forward pass. Gives a StepFuture, unless it is guided.

    A token is chosen for each decoding row, then for each final chunk: these are its samples.
    """

    decoding: list[int]
    """Rows that feed their last token back. Only the device need know that token or its place."""
    chunks: list[Chunk] = field(default_factory=list)
    new_requests: list[NewRequest] = field(default_factory=list)
    new_blocks: list[NewBlock] = field(default_factory=list)
    swaps: list[Swap] = field(default_factory=list)
    """In this order, before anything else reads or writes a block."""
    restored: list[StateCopy] = field(default_factory=list)
    """From snapshots, before the forward pass. Only in a step with chunks, like the next."""
    saved: list[StateCopy] = field(default_factory=list)
    """To snapshots, after it."""
    drafts: int = 0
    """Guesses to check after each decoding row's token. Only in a step without chunks or guides."""
    shared: list[SharedPrefix] = field(default_factory=list)
    """From the first decoding row on. Only in a step without chunks or drafts."""
    catch_up: list[Chunk] = field(default_factory=list)
    """Tokens for a smaller model that drafts to read first. The target has read them already."""
    top_n: dict[int, int] = field(default_factory=dict)
    """For the samples that report alternatives, how many."""
    prompt_top_n: int = 0
    """How many alternatives each scored position reports."""
    adapted: bool = False
    """Whether any of the rows has an adapter."""
    guided: bool = False
    """Stop before the logits, and wait for ApplyMasks."""

    @property
    def plain(self) -> bool:
        """Whether it only decodes, one token for each row."""
        return not (self.chunks or self.drafts)


@dataclass(frozen=True)
class ApplyMasks:
    """Finish the guided step just before. Gives its StepFuture."""

    guides: list[Guide]


Command = Allocate | Step | ApplyMasks | LoadAdapter | UnloadAdapter
