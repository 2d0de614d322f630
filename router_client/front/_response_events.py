"""The answer of /v1/responses: a list of items, and the events that build it up."""

import itertools
import uuid
from collections.abc import Iterable, Iterator, Sequence

from router_client.front._answers import Answer, Choice, Delta, Json, ToolCall, as_ascii

_Event = tuple[str, Json]


class ResponseAnswer(Answer):
    """The whole answer is what its stream would end with, so the two cannot differ."""

    _ID_PREFIX = "resp_"

    def __init__(self, model: str, choices: Sequence[Choice], repeated: Json) -> None:
        """`repeated` are the fields of the request that a response shows again."""
        super().__init__(model, choices, 1)
        self._repeated = repeated
        self._items: list[Json] = []
        self._open: Json | None = None  # The part of the last item that text still goes to.
        self._numbers = itertools.count()

    def whole(self) -> Json:
        self._format(self._add(self.choices[0].whole()))
        return self._response(self._outcome())

    def events(self, index: int, delta: Delta) -> str:
        start = ""
        if self.choices[0].count == 1:
            begun = {"response": self._response("in_progress")}
            start = self._format([("created", begun), ("in_progress", begun)])
        return start + self._format(self._add(delta))

    def last_events(self, error: Json | None) -> str:
        status = "failed" if error else self._outcome()
        response = self._response(status)
        if error:
            response["error"] = {"code": "server_error", "message": error["message"]}
        return self._format([(status, {"response": response})])

    def _format(self, events: Iterable[_Event]) -> str:
        """Each event is written out before the next changes the items."""
        text = ""
        for name, fields in events:
            event = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
            text += f"event: response.{name}\ndata: {as_ascii(event)}\n\n"
        return text

    def _add(self, delta: Delta) -> Iterator[_Event]:
        if delta.reasoning:
            yield from self._add_text("reasoning_text", delta.reasoning)
        finished = self.choices[0].finish_reason
        if delta.content or (finished and not (self._items or delta.calls)):
            yield from self._add_text("output_text", delta.content)
        if finished:
            yield from self._close_text("completed" if delta.calls else self._outcome())
        for call in delta.calls:  # They come with the last token.
            yield from self._add_call(call)

    def _add_text(self, kind: str, text: str) -> Iterator[_Event]:
        if not (self._open and self._open["type"] == kind):
            yield from self._close_text("completed")
            self._open = {"type": kind, "text": ""}
            if kind == "reasoning_text":
                yield self._begin("rs", type="reasoning", summary=[], content=[])
            else:
                yield self._begin("msg", type="message", role="assistant", content=[])
                self._open |= {"annotations": [], "logprobs": []}
            self._items[-1]["content"].append(self._open)
            yield "content_part.added", self._place(content_index=0, part=self._open)
        self._open["text"] += text
        yield f"{kind}.delta", self._place(content_index=0, delta=text, logprobs=[])

    def _close_text(self, status: str) -> Iterator[_Event]:
        part, self._open = self._open, None
        if part:
            done = self._place(content_index=0, text=part["text"], logprobs=[])
            yield f"{part['type']}.done", done
            yield "content_part.done", self._place(content_index=0, part=part)
            yield self._finish(status=status)

    def _add_call(self, call: ToolCall) -> Iterator[_Event]:
        id_, name, arguments = call
        yield self._begin("fc", type="function_call", call_id=id_, name=name, arguments="")
        yield "function_call_arguments.delta", self._place(delta=arguments)
        yield "function_call_arguments.done", self._place(name=name, arguments=arguments)
        yield self._finish(status="completed", arguments=arguments)

    def _begin(self, prefix: str, **item: object) -> _Event:
        self._items.append({"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **item})
        return "output_item.added", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _finish(self, **changes: object) -> _Event:
        self._items[-1] |= changes
        return "output_item.done", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _place(self, **fields: object) -> Json:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1, **fields}

    def _outcome(self) -> str:
        return "incomplete" if self.choices[0].finish_reason == "length" else "completed"

    def _response(self, status: str) -> Json:
        options = self.choices[0].options
        return self._repeated | {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": self._items,
            "store": False,
            "temperature": options.temperature,
            "top_p": options.top_p,
            **({} if status == "in_progress" else {"usage": self._usage()}),
        }

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
