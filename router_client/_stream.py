"""Requests over one nibble.v1 stream, and their form on the wire."""

import asyncio
import itertools
import time
from bisect import insort
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass, field

from nibble_proto import nibble_pb2 as pb
from router_client.client import Capacity, ShardClient
from router_client.errors import (
    InvalidRequestError,
    RouterError,
    ShardCallError,
    ShardUnavailableError,
)
from router_client.messages import (
    Candidate,
    FinishReason,
    Load,
    OnStart,
    Options,
    Prompt,
    PromptInfo,
    Token,
)

_FINISH_REASONS: dict[int, FinishReason] = {
    pb.Finish.REASON_LENGTH: "length",
    pb.Finish.REASON_EOS_TOKEN: "eos",
    pb.Finish.REASON_STOP_SEQUENCE: "stop",
}
_ERRORS: dict[int, type[RouterError]] = {
    pb.Error.KIND_INVALID_REQUEST: InvalidRequestError,
    pb.Error.KIND_UNAVAILABLE: ShardUnavailableError,
}


@dataclass(eq=False)
class _Entry:
    request: pb.Request
    outbox: asyncio.Queue[pb.Generation | RouterError] = field(default_factory=asyncio.Queue)
    arrived_at: float = field(default_factory=time.monotonic)
    waited: float = 0.0
    """Seconds from then until it was sent."""


class Stream:
    """Keeps up to `max_running` requests on the shard. The others wait here, by priority."""

    busy = True  # The stream is always read, so that a lost shard is noticed at once.

    def __init__(self, client: ShardClient, capacity: Capacity, max_running: int) -> None:
        self.capacity = capacity
        self._max_running = max_running
        self._ids = itertools.count()
        self._waiting: list[_Entry] = []
        self._sent: dict[int, _Entry] = {}
        self._aborts: list[int] = []
        self._preemptions = 0
        self._changed = asyncio.Event()
        self._latest, self._heard_at = pb.GenerateResponse(), time.monotonic()
        self._responses = client.generate(self._messages())

    @property
    def load(self) -> Load:
        queued = min(self._latest.waiting, len(self._sent))
        usage = self._latest.kv_usage if self._sent else 0.0
        return Load(len(self._waiting) + queued, len(self._sent) - queued, usage, self._preemptions)

    def silent_for(self) -> float:
        """Seconds since the shard last sent anything."""
        return time.monotonic() - self._heard_at

    async def answer(
        self, prompt: Prompt, options: Options, max_new_tokens: int, on_start: OnStart | None
    ) -> AsyncGenerator[Token, None]:
        entry = _Entry(_to_request(next(self._ids), prompt, options, max_new_tokens))
        insort(self._waiting, entry, key=lambda each: each.request.priority)
        self._changed.set()
        try:
            while True:
                if isinstance(item := await entry.outbox.get(), RouterError):
                    raise item
                if on_start and item.tokens:
                    on_start(_to_prompt_info(item.prompt, options, entry.waited))
                    on_start = None
                for token in _to_tokens(item):
                    yield token
                    if token.finish_reason:
                        return
        finally:
            self._remove(entry)

    async def step(self) -> None:
        """Hands the next response's generations to their requests."""
        try:
            response = self._latest = await anext(self._responses)
        except (ShardCallError, StopAsyncIteration) as error:  # Either way, the stream is over.
            raise ShardUnavailableError(str(error) or "The shard ended the stream.") from None
        self._heard_at = time.monotonic()
        for generation in response.generations:
            if entry := self._sent.get(generation.request_id):
                entry.outbox.put_nowait(generation)
                if generation.HasField("end"):
                    self._preemptions += generation.finish.preemptions
                    del self._sent[generation.request_id]
                    self._changed.set()

    def fail(self, error: RouterError, *, waiting_too: bool = False) -> None:
        for entry in [*self._sent.values(), *(self._waiting if waiting_too else ())]:
            self._remove(entry)
            entry.outbox.put_nowait(type(error)(*error.args))

    def _remove(self, entry: _Entry) -> None:
        if self._sent.pop(entry.request.id, None):
            self._aborts.append(entry.request.id)
            self._changed.set()
        elif entry in self._waiting:
            self._waiting.remove(entry)

    async def _messages(self) -> AsyncGenerator[pb.GenerateRequest, None]:
        """Requests that come together go together, so that they start in the same step."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            room = self._max_running - len(self._sent)
            starting, self._waiting = self._waiting[:room], self._waiting[room:]
            aborts, self._aborts = self._aborts, []
            for entry in starting:
                self._sent[entry.request.id] = entry
                entry.waited = time.monotonic() - entry.arrived_at
            if starting or aborts:
                yield pb.GenerateRequest(requests=[e.request for e in starting], aborts=aborts)


def _to_request(id_: int, prompt: Prompt, options: Options, max_new_tokens: int) -> pb.Request:
    try:
        token_ids = pb.TokenIds(ids=prompt.ids)
    except (TypeError, ValueError):
        raise InvalidRequestError("The prompt's ids must be from 0 to 2^32 - 1.") from None
    return pb.Request(
        id=id_,
        token_ids=token_ids,
        sampling=pb.Sampling(
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            min_p=options.min_p,
            typical_p=options.typical_p,
            seed=options.seed,
            logit_bias=options.logit_bias,
            repetition_penalty=options.repetition_penalty,
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
            openai_penalties=options.openai_penalties,
            regex=options.regex,
            json_schema=options.json_schema,
            lark=options.lark,
            top_tokens=options.top_tokens,
            raw_logprobs=options.raw_logprobs,
        ),
        stopping=pb.Stopping(
            max_new_tokens=max_new_tokens,
            min_tokens=options.min_tokens,
            stop_strings=options.stop,
            stop_token_ids=options.stop_token_ids,
            ignore_eos=options.ignore_eos,
        ),
        adapter=options.adapter,
        priority=options.priority,
        cache_salt=options.cache_salt,
        label=options.label,
        prompt_logprobs=options.prompt_top_tokens if options.prompt_logprobs else None,
    )


def _to_tokens(generation: pb.Generation) -> Iterator[Token]:
    """The tokens of one step, and then its error if it has one."""
    end, tokens = generation.WhichOneof("end"), generation.tokens[:]
    last = len(tokens) - 1 if end == "finish" else None
    has_prompt = generation.HasField("prompt")
    for index, token in enumerate(tokens):
        yield Token(
            token.id,
            token.text,
            token.logprob,
            token.special,
            _FINISH_REASONS[generation.finish.reason] if index == last else None,
            _candidates(top) if (top := token.top) else (),
            _candidates(generation.prompt.tokens) if has_prompt and index == 0 else (),
        )
    if end == "error":
        error = _ERRORS.get(generation.error.kind, ShardCallError)(generation.error.message)
        error.code = generation.error.code
        raise error


def _to_prompt_info(prompt: pb.PromptInfo, options: Options, waited: float) -> PromptInfo:
    top = tuple(_candidates(t.top) for t in prompt.tokens) if options.prompt_top_tokens else ()
    return PromptInfo(prompt.length, prompt.cached_tokens, top, waited + prompt.queue_seconds)


def _candidates(tokens: Sequence[pb.Token]) -> tuple[Candidate, ...]:
    """A repeated field is quicker to slice than to iterate over."""
    return tuple([Candidate(token.id, token.text, token.logprob) for token in tokens[:]])
