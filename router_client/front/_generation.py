"""The course of a request for generated text, whichever endpoint it came to."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

from aiohttp import web

from router_client.front import failures
from router_client.front._answers import Choice
from router_client.front._bodies import GenerationBody
from router_client.front._intake import Intake
from router_client.front._records import ID_HEADER, Record, Recorder
from router_client.router import Router

LAST_WORDS_SECONDS = 1.0
"""How long a client gets to take the error that ends its stream."""

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Generations:
    """Runs requests on the router, and sends their answers whole or as streams."""

    def __init__(self, router: Router, intake: Intake, recorder: Recorder) -> None:
        self._router, self._intake, self._recorder = router, intake, recorder
        self._deadlines: set[asyncio.Timeout] = set()
        self._end: float | None = None

    async def handle(self, kind: type[GenerationBody], request: web.Request) -> web.StreamResponse:
        """Answers one request, or tells it why not."""
        with self._recorder.record(request) as record:
            stream = web.StreamResponse(headers=_STREAM_HEADERS | {ID_HEADER: record.id})
            try:
                async with self._until_drained():
                    response = await self._answer(kind, request, record, stream)
                record.status = 200
            except ConnectionError:
                return web.Response(status=record.status)
            except Exception as error:
                record.error = error
                record.status, body = failures.describe(error)
                if stream.prepared and record.answer:
                    return await _end_early(stream, record.answer.last_events(body["error"]))
                response = failures.as_response(error)
            if not response.prepared:
                response.headers[ID_HEADER] = record.id
            return response

    def drain(self, seconds: float) -> None:
        """Requests that are still open after `seconds` end with an error."""
        self._end = asyncio.get_running_loop().time() + seconds
        for deadline in self._deadlines:
            deadline.reschedule(self._end)

    async def _answer(
        self,
        kind: type[GenerationBody],
        request: web.Request,
        record: Record,
        stream: web.StreamResponse,
    ) -> web.StreamResponse:
        body, answer = await self._intake.take(request, kind, kind.answer, record.id)
        self._intake.check_room(len(answer.choices))
        self._recorder.note_answer(record, answer)

        async def run(index: int, choice: Choice) -> None:
            tokens = self._router.generate(choice.prompt, choice.options, on_start=choice.start)
            async with aclosing(tokens):
                async for token in tokens:
                    self._recorder.note_token(record, index)
                    delta = choice.push(token, keep=not body.stream)
                    if body.stream:
                        events = answer.events(index, delta).encode()
                        if choice.count == 1:
                            # Until now, a failure could still have a status of its own.
                            async with starting:
                                await stream.prepare(request)
                        await stream.write(events)

        starting = asyncio.Lock()
        try:
            # Started together, the choices of a prompt reach the shard together and share its KV.
            async with asyncio.TaskGroup() as group:
                for index, choice in enumerate(answer.choices):
                    group.create_task(run(index, choice))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if not body.stream:
            # With logprobs, this can be megabytes.
            return await asyncio.to_thread(lambda: web.json_response(answer.whole()))
        await stream.write_eof(answer.last_events(None).encode())
        return stream

    @asynccontextmanager
    async def _until_drained(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout_at(self._end) as deadline:
                self._deadlines.add(deadline)
                try:
                    yield
                finally:
                    self._deadlines.remove(deadline)
        except TimeoutError:
            raise web.HTTPServiceUnavailable(text="The server stopped before the end.") from None


async def _end_early(stream: web.StreamResponse, events: str) -> web.StreamResponse:
    with suppress(ConnectionError, TimeoutError):
        async with asyncio.timeout(LAST_WORDS_SECONDS):
            await stream.write_eof(events.encode())
    return stream
