"""The HTTP server: its paths, its key, its start and its stop."""

import asyncio
import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from router_client.errors import RouterError
from router_client.front import _records, failures
from router_client.front._catalog import Catalog, LoadBody, UnloadBody
from router_client.front._chat import ChatBody
from router_client.front._completions import CompletionBody
from router_client.front._events import LAST_WORDS_SECONDS
from router_client.front._generation import Generations
from router_client.front._intake import Intake
from router_client.front._metrics import RequestMetrics
from router_client.front._responses import STATELESS, ResponsesBody
from router_client.front._settings import FrontSettings
from router_client.front._tokens import DetokenizeBody, TokenizeBody, tokenizer_info
from router_client.router import Router

_Change = TypeVar("_Change", bound=UnloadBody)


@asynccontextmanager
async def serving(router: Router, settings: FrontSettings) -> AsyncIterator[int]:
    """Serves HTTP for the length of an `async with` block, and gives the port."""
    runner = web.AppRunner(
        _Front(router, settings).application(),
        access_log=None,
        logger=failures.ServerLog(),
        handler_cancellation=True,  # A client that hangs up cancels its generation.
        shutdown_timeout=settings.drain_timeout + 2 * LAST_WORDS_SECONDS,
        auto_decompress=False,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, settings.host, settings.port, backlog=1024).start()
        except OSError as error:
            # asyncio's own text repeats the address. A failed look-up has a negative number.
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            where = f"{settings.host}:{settings.port}"
            raise RouterError(f"Cannot listen on {where}: {cause or error}.") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


class _Front:
    def __init__(self, router: Router, settings: FrontSettings) -> None:
        self._router, self._settings = router, settings
        self._catalog = Catalog(router, settings)
        self._intake = Intake(router, self._catalog, settings)
        self._metrics = RequestMetrics(router, settings.model, self._catalog, self._intake)
        recorder = _records.Recorder(self._metrics, settings.tracer)
        self._generations = Generations(router, self._intake, recorder)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[failures.as_json, self._authorize])
        generate = self._generations.handle
        app.add_routes(
            [
                web.post("/v1/chat/completions", partial(generate, ChatBody)),
                web.post("/v1/completions", partial(generate, CompletionBody)),
                web.post("/v1/responses", partial(generate, ResponsesBody)),
                web.route("*", "/v1/responses/{id:.+}", self._stored_response),
                web.get("/v1/models", self._catalog.list),
                web.get("/v1/models/{name:.+}", self._catalog.retrieve),
                web.post("/v1/load_lora_adapter", self._load_adapter),
                web.post("/v1/unload_lora_adapter", self._unload_adapter),
                web.post("/tokenize", self._tokenize),
                web.post("/detokenize", self._detokenize),
                web.get("/tokenizer_info", self._tokenizer_info),
                web.get("/version", self._version),
                web.get("/metrics", self._scrape),
                web.get("/healthz", self._alive),
                web.get("/readyz", self._ready),
                web.get("/health", self._ready),
            ]
        )
        app.on_response_prepare.append(_records.return_request_id)
        app.on_shutdown.append(self._drain)
        app.on_cleanup.append(self._close)
        return app

    async def _drain(self, app: web.Application) -> None:
        self._generations.drain(self._settings.drain_timeout)

    async def _close(self, app: web.Application) -> None:
        self._intake.close()

    @web.middleware
    async def _authorize(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Probes and scrapes need no key."""
        key = self._settings.api_key
        if key and request.match_info.handler not in (self._scrape, self._alive, self._ready):
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            matches = hmac.compare_digest(given.encode(errors="replace"), key.encode())
            if not (matches and scheme.lower() == "bearer"):
                raise web.HTTPUnauthorized(text="The API key is missing or wrong.")
        return await handler(request)

    async def _alive(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _ready(self, request: web.Request) -> web.Response:
        if not self._router.ready:
            raise web.HTTPServiceUnavailable(text="Waiting for the shard.")
        return web.Response(text="ok\n")

    async def _scrape(self, request: web.Request) -> web.Response:
        page = generate_latest(self._metrics.registry)
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": version("nibble-shard")})

    async def _stored_response(self, request: web.Request) -> web.Response:
        raise web.HTTPNotFound(text=STATELESS)

    async def _load_adapter(self, request: web.Request) -> web.Response:
        body = await self._adapter_change(request, LoadBody)
        # If the client hangs up, the shard still loads it, so the catalog must learn of it.
        await asyncio.shield(self._catalog.load(body.lora_name, body.lora_path))
        return web.Response(text=f"Loaded {body.lora_name}.\n")

    async def _unload_adapter(self, request: web.Request) -> web.Response:
        body = await self._adapter_change(request, UnloadBody)
        await asyncio.shield(self._catalog.unload(body.lora_name))
        return web.Response(text=f"Unloaded {body.lora_name}.\n")

    async def _adapter_change(self, request: web.Request, kind: type[_Change]) -> _Change:
        if not self._settings.allow_adapter_loading:
            raise web.HTTPNotFound(text="The server was started without --allow-adapter-loading.")
        body, _ = await self._intake.take(request, kind, lambda *_: None)
        return body

    async def _tokenize(self, request: web.Request) -> web.Response:
        _, reply = await self._intake.take(request, TokenizeBody, TokenizeBody.reply)
        return web.json_response(reply)

    async def _detokenize(self, request: web.Request) -> web.Response:
        _, reply = await self._intake.take(request, DetokenizeBody, DetokenizeBody.reply)
        return web.json_response(reply)

    async def _tokenizer_info(self, request: web.Request) -> web.Response:
        return web.json_response(tokenizer_info(self._router.tokenizer))
