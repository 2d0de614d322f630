"""An answer in the making: its choices, and what each token adds to one."""

import secrets
import string
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from json import dumps
from typing import Any, ClassVar, NamedTuple

import msgspec
from pydantic import BaseModel

from router_client.front._tools.parser import Parsed, Parser
from router_client.front.stops import StopTrimmer
from router_client.messages import Options, Prompt, PromptInfo, Token

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # JSON has no infinity.
_CALL_ID_LENGTH = 9  # Mistral's templates take no other.


class ToolCall(NamedTuple):
    """A call as clients see it."""

    id: str
    name: str
    arguments: str


class Delta(NamedTuple):
    """What some tokens add to a choice."""

    tokens: Sequence[Token]
    reasoning: str
    content: str
    calls: Sequence[ToolCall]


@dataclass
class Choice:
    """One generation, which takes its tokens in order."""

    prompt: Prompt
    options: Options
    parser: Parser | None = None
    skip_special_tokens: bool = True
    keep_stop: bool = False
    info: PromptInfo = field(default_factory=lambda: PromptInfo(0, 0, ()))
    count: int = 0  # of its tokens
    reasoning_tokens: int = 0
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        self._trimmer = StopTrimmer(self.options.stop, keep=self.keep_stop)
        self._kept: list[Delta] = []

    def start(self, info: PromptInfo) -> None:
        """Takes what the shard says of the prompt."""
        self.info = info

    def push(self, token: Token, *, keep: bool = True) -> Delta:
        """Takes the next token. Only `whole` needs it kept, which burdens the garbage collector."""
        last = token.finish_reason is not None
        text = self._trimmer.feed(token.text if self.shows(token) else "", last=last)
        parsed = self.parser.feed(text, last=last) if self.parser else Parsed(content=text)
        calls = [
            ToolCall(_call_id(), call.name, dumps(call.arguments, ensure_ascii=False))
            for call in parsed.calls
        ]
        delta = Delta((token,), parsed.reasoning, parsed.content, calls)
        self.count += 1
        if keep:
            self._kept.append(delta)
        if self.parser and self.parser.is_thinking:
            self.reasoning_tokens = self.count
        if token.finish_reason == "length" and not self._trimmer.stopped:
            self.finish_reason = "length"
        elif last:
            self.finish_reason = "tool_calls" if calls else "stop"
        return delta

    def shows(self, token: Token) -> bool:
        """Whether a token's text is part of the answer."""
        if token.finish_reason == "eos":
            return self.keep_stop or not token.special
        if token.special and self.skip_special_tokens:
            return self.parser is not None and token.text in self.parser.markers
        return True

    def whole(self) -> Delta:
        """All that the tokens have added."""
        return Delta(
            [token for delta in self._kept for token in delta.tokens],
            "".join(delta.reasoning for delta in self._kept),
            "".join(delta.content for delta in self._kept),
            [call for delta in self._kept for call in delta.calls],
        )


class Usage(NamedTuple):
    """Counts of tokens. A prompt counts once, however many choices follow it."""

    prompt: int
    cached: int
    completion: int
    reasoning: int


class Answer(ABC):
    """The answer to one request, in the shape of one endpoint. Each prompt has `n` choices."""

    _ID_PREFIX: ClassVar[str]

    def __init__(self, model: str, choices: Sequence[Choice], n: int) -> None:
        self.model, self.choices, self._n = model, choices, n
        self._id, self._created = self._ID_PREFIX + uuid.uuid4().hex, int(time.time())

    def usage(self) -> Usage:
        """The tokens so far."""
        leaders = self.choices[:: self._n]
        return Usage(
            sum(len(choice.prompt.ids) for choice in leaders),
            sum(choice.info.cached_tokens for choice in leaders),
            sum(choice.count for choice in self.choices),
            sum(choice.reasoning_tokens for choice in self.choices),
        )

    @abstractmethod
    def whole(self) -> Json:
        """The body for a request that is not streamed, once every choice has ended."""

    @abstractmethod
    def events(self, index: int, delta: Delta) -> str:
        """The server-sent events for the latest token of a choice."""

    @abstractmethod
    def last_events(self, error: Json | None) -> str:
        """Those that end the stream, after the last token or at a failure."""


class StreamOptions(BaseModel):
    """Whether a stream tells its `usage` at the end, and in every event too."""

    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class ChunkedAnswer(Answer):
    """What the answers to chats and to completions share: a list of choices, and `usage`."""

    _WHOLE: ClassVar[str]
    _CHUNK: ClassVar[str]

    def __init__(self, model: str, choices: Sequence[Choice], n: int, told: StreamOptions) -> None:
        super().__init__(model, choices, n)
        self._last_usage = bool(told.include_usage)
        self._live_usage = bool(told.include_usage and told.continuous_usage_stats)

    def whole(self) -> Json:
        choices = [self._choice(i, choice.whole(), False) for i, choice in enumerate(self.choices)]
        return self._body(self._WHOLE, choices, with_usage=True)

    def chunk(self, index: int, delta: Delta) -> Json:
        """What a stream sends for the latest token of a choice."""
        choices = [self._choice(index, delta, True)]
        return self._body(self._CHUNK, choices, with_usage=self._live_usage)

    def usage_chunk(self) -> Json:
        """What may follow the last token."""
        return self._body(self._CHUNK, [], with_usage=True)

    def events(self, index: int, delta: Delta) -> str:
        return _event(self.chunk(index, delta))

    def last_events(self, error: Json | None) -> str:
        if error:
            return _event({"error": error})
        return (_event(self.usage_chunk()) if self._last_usage else "") + "data: [DONE]\n\n"

    def _body(self, kind: str, choices: list[Json], *, with_usage: bool) -> Json:
        body = {"id": self._id, "created": self._created, "model": self.model, "object": kind}
        if with_usage:
            usage = self.usage()
            body["usage"] = {
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.completion,
                "total_tokens": usage.prompt + usage.completion,
                "prompt_tokens_details": {"cached_tokens": usage.cached},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
            }
        return body | {"choices": choices}

    def _choice(self, index: int, delta: Delta, streamed: bool) -> Json:
        first = not streamed or self.choices[index].count == 1
        content = self._content(index, delta, streamed=streamed, first=first)
        return {"index": index, "finish_reason": self.choices[index].finish_reason, **content}

    @abstractmethod
    def _content(self, index: int, delta: Delta, *, streamed: bool, first: bool) -> Json:
        """The part of a choice that differs between the two."""


def finite(logprob: float) -> float | None:
    """A logprob as JSON can hold it."""
    if logprob > _IMPOSSIBLE:
        return logprob
    return _IMPOSSIBLE if logprob == logprob else None


def as_ascii(data: Json) -> str:
    """JSON in ASCII, since some clients read a stream as Latin-1, or end its lines at U+2028."""
    with suppress(UnicodeError):  # msgspec is much the quicker, but cannot escape.
        return msgspec.json.encode(data).decode("ascii")
    return dumps(data)


def _event(data: Json) -> str:
    return f"data: {as_ascii(data)}\n\n"


def _call_id() -> str:
    letters = string.ascii_letters + string.digits
    return "".join(secrets.choice(letters) for _ in range(_CALL_ID_LENGTH))
