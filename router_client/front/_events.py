"""A response of server-sent events, with which a server that is behind can catch up."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from aiohttp import web

LAST_WORDS_SECONDS = 1.0
"""How long a client gets to take the error that ends its stream."""

_MOST_UNSENT = 64
_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class EventStream:
    """A write costs more than making a token's event, so events that come together go together."""

    def __init__(self, request: web.Request, headers: Mapping[str, str]) -> None:
        self.response = web.StreamResponse(headers={**_HEADERS, **headers})
        self._request = request
        self._starting = asyncio.Lock()
        self._unsent: asyncio.Queue[str] = asyncio.Queue(_MOST_UNSENT)

    async def start(self) -> None:
        """Sends the headers, if that is still to do. Until then, a failure has its own status."""
        async with self._starting:
            await self.response.prepare(self._request)

    async def put(self, events: str) -> None:
        """Waits only for a client that does not read."""
        await self._unsent.put(events)

    async def keep_sending(self) -> None:
        """Run this as a task, and cancel it before the end."""
        while True:
            first = await self._unsent.get()
            await self.response.write((first + self._take()).encode())

    async def end(self, events: str) -> web.StreamResponse:
        await self.response.write_eof((self._take() + events).encode())
        return self.response

    async def end_early(self, events: str) -> web.StreamResponse:
        with suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(LAST_WORDS_SECONDS):
                await self.end(events)
        return self.response

    def _take(self) -> str:
        return "".join([self._unsent.get_nowait() for _ in range(self._unsent.qsize())])
