"""What goes into the engine and what comes out, in terms that suit every router."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shard.decoding import FinishReason, SamplingOptions, StopOptions
from shard.errors import ShardError


class UnknownBatchError(ShardError):
    """A call names a batch that the shard does not hold."""


class UnavailableError(ShardError):
    """The shard is draining or has failed, and does not take the call."""


@dataclass(frozen=True)
class Request:
    """One request, as a router sends it in Prefill."""

    id: int
    prompt: str | Sequence[int]
    """Text, or token ids with the special tokens already in."""
    stopping: StopOptions
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    add_special_tokens: bool = True
    truncate: int = 0
    """Keep only this many tokens from the end of the prompt. 0 keeps all."""
    prompt_logprobs: bool = False
    streamed_alternatives: bool = False
    """LoRAX's form: no ties beyond `top_n`, and each text as the stream would have had it."""
    adapter: int | str | None = None
    """An index that the router has loaded, or the name of a preloaded adapter."""
    blocks: Sequence[int] = ()
    """With neither blocks nor slots, the shard picks free blocks itself."""
    slots: Sequence[int] = ()
    cache_len: int = 0
    """Leading tokens that the router believes are in those blocks already."""
    chunk_len: int | None = None
    """Tokens after `cache_len` to compute in this call. None is the rest of the prompt."""
    fault: str | None = None
    """Why the router's message made no sense. The request then ends at once, alone."""


class Token(NamedTuple):
    """A token and the text that it adds."""

    id: int
    logprob: float
    text: str
    special: bool


@dataclass(frozen=True, slots=True)
class Finish:
    """The summary that comes with a request's last token."""

    reason: FinishReason
    text: str
    generated_tokens: int
    seed: int | None = None
    """Set only if the request sampled."""
    accepted_drafts: int = 0
    fault: str | None = None
    """Why the request was cut short. The protocols cannot say this, so its reason is EOS."""


@dataclass(slots=True)
class Generation:
    """What one call gave one request: at least one token."""

    request_id: int
    tokens: list[Token]
    top_tokens: list[list[Token]] | None = None
    """For each token, the likeliest ones at its position, best first."""
    prompt_length: int = 0
    """Set on a request's first Generation only."""
    prompt_tokens: list[Token] | None = None
    """On the first Generation, if asked for. The first logprob is NaN."""
    finish: Finish | None = None


@dataclass(frozen=True, slots=True)
class CachedBatch:
    """A batch that the shard holds. Finished requests have already left it."""

    id: int
    request_ids: list[int]
    max_tokens: int
    """Slots that its requests hold, counting a shared block once."""
    current_tokens: int
    """Tokens in its next step."""


@dataclass(frozen=True, slots=True)
class Reply:
    """The answer to Prefill or Decode."""

    generations: list[Generation]
    batch: CachedBatch | None
    """None once every request has finished."""
    forward_ns: int = 0
    """Time spent launching steps and waiting for them."""
    decode_ns: int = 0
    """Time spent turning tokens into text."""
    concat_ns: int | None = None
    """Set if batches were merged."""


@dataclass(frozen=True)
class EngineInfo:
    """What a router may know before Warmup."""

    dtype: str
    device_type: str
    kernels: str
    format: str
    block_size: int
    speculate: int
    prefix_caching: bool
    """Whether a router whose prefix tree ignores adapters may use it."""
    chunked_prefill: bool
