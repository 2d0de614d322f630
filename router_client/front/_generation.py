"""The course of a request for generated text, whichever endpoint it came to."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from aiohttp import web

from router_client.front import failures
from router_client.front._answers import Choice
from router_client.front._bodies import GenerationBody
from router_client.front._events import EventStream
from router_client.front._intake import Intake
from router_client.front._records import ID_HEADER, Record, Recorder
from router_client.router import Router


class Generations:
    """Runs requests on the router, and sends their answers whole or as streams."""

    def __init__(self, router: Router, intake: Intake, recorder: Recorder) -> None:
        self._router, self._intake, self._recorder = router, intake, recorder
        self._deadlines: set[asyncio.Timeout] = set()
        self._end: float | None = None

    async def handle(self, kind: type[GenerationBody], request: web.Request) -> web.StreamResponse:
        """Answers one request, or tells it why not."""
        with self._recorder.record(request) as record:
            stream = EventStream(request, {ID_HEADER: record.id})
            try:
                async with self._until_drained():
                    response = await self._answer(kind, request, record, stream)
                record.status = 200
            except ConnectionError:
                return web.Response(status=record.status)
            except Exception as error:
                record.error = error
                record.status, body = failures.describe(error)
                if stream.response.prepared and record.answer:
                    return await stream.end_early(record.answer.last_events(body["error"]))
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
        stream: EventStream,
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
                        if choice.count == 1:
                            await stream.start()
                        await stream.put(answer.events(index, delta))

        try:
            # Started together, the choices of a prompt reach the shard together and share its KV.
            async with asyncio.TaskGroup() as group:
                sending = group.create_task(stream.keep_sending())
                await asyncio.wait([group.create_task(run(*c)) for c in enumerate(answer.choices)])
                sending.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if not body.stream:
            # With logprobs, this can be megabytes.
            return await asyncio.to_thread(lambda: web.json_response(answer.whole()))
        return await stream.end(answer.last_events(None))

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
