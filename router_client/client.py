"""A typed asyncio client with one method for each call of TGI's protocol and of nibble.v1."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import grpc

from nibble_proto import lorax_pb2, lorax_pb2_grpc, nibble_pb2, nibble_pb2_grpc, tgi_pb2_grpc
from nibble_proto import tgi_pb2 as pb
from router_client.errors import (
    InvalidRequestError,
    RouterError,
    ShardCallError,
    ShardUnavailableError,
)

_Response = TypeVar("_Response")

_FAULTS_KEY = "nibble-faults-bin"
_HEALTH_TIMEOUT = 10.0
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # A retried Decode would skip a token.
    ("grpc.enable_retries", 0),
    # gRPC would otherwise wait for up to two minutes before it noticed a restarted shard.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    # Unread responses would pile up by the megabyte. Held back, a shard sends a reader that is
    # behind several steps at once, which costs both less.
    ("grpc.http2.bdp_probe", 0),
)


@dataclass(frozen=True)
class Tls:
    """The PEM files for mutual TLS with a shard that was started with --listen."""

    ca: Path
    """Signed the shard's certificate."""
    cert: Path
    key: Path


@dataclass(frozen=True)
class Limits:
    """What a router asks of the shard at Warmup. The shard chooses those left unset."""

    max_prefill_tokens: int = 4096
    """The tokens in one forward pass."""
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    """The prompt and the answer of one request together."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 1 <= value < 2**32:
                raise RouterError(f"{name} is {value}; it must be from 1 to 2^32 - 1.")
        longest, total = self.max_input_tokens, self.max_total_tokens
        if longest and total and longest >= total:
            raise RouterError(
                f"max_input_tokens ({longest}) must be below max_total_tokens ({total})."
            )


@dataclass(frozen=True)
class Capacity:
    """What a warmed-up shard can do."""

    dtype: str
    device: str
    block_size: int
    block_count: int
    chunking: bool
    prefix_caching: bool
    speculate: int
    max_prefill_tokens: int
    max_input_tokens: int
    max_total_tokens: int


@dataclass(frozen=True)
class ShardInfo:
    """Which model a shard serves, and how."""

    model: str
    """The folder or hub id that it was given."""
    revision: str | None
    """The commit on the hub."""
    config_digest: str
    vocabulary_sample: Mapping[int, str]
    adapters: tuple[str, ...]
    dtype: str
    device: str
    prefix_caching: bool
    speculate: int
    loaded_adapters: tuple[str, ...] = ()
    """Those from `load_adapter`. The shard's flags name the other `adapters`."""


class Step(NamedTuple):
    """The answer to a Prefill or a Decode."""

    generations: Sequence[pb.Generation]
    batch: pb.CachedBatch | None
    """What to name in the next call, unless every request has ended."""
    faults: Mapping[int, str]
    """Why the shard gave up on a request, by its id."""


class ShardClient:
    """A connection to a shard at a Unix socket's path, or at HOST:PORT.

    Every failure is raised as a `ShardCallError`. A call that takes over `timeout` seconds fails.
    """

    def __init__(
        self, address: str | Path, *, tls: Tls | None = None, timeout: float = 600.0
    ) -> None:
        self.address = str(address)
        self._timeout = timeout
        self._credentials = tls and grpc.ssl_channel_credentials(
            tls.ca.read_bytes(), tls.key.read_bytes(), tls.cert.read_bytes()
        )

    @property
    def is_tcp(self) -> bool:
        """Whether the address is HOST:PORT."""
        return ":" in self.address and "/" not in self.address

    # A channel belongs to the event loop that it was made in, so it is made on first use.
    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        target = f"dns:///{self.address}" if self.is_tcp else f"unix:{quote(self.address)}"
        if self._credentials:
            return grpc.aio.secure_channel(target, self._credentials, _CHANNEL_OPTIONS)
        return grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)

    @cached_property
    def _stub(self) -> Any:
        return tgi_pb2_grpc.TextGenerationServiceStub(self._channel)

    @cached_property
    def _nibble(self) -> Any:
        return nibble_pb2_grpc.ShardStub(self._channel)

    async def aclose(self) -> None:
        """Ends the connection and any call in flight."""
        await self._channel.close()

    async def start(self, limits: Limits) -> Capacity:
        """Takes the shard over, as a router does at start-up: ClearCache, Info and Warmup."""
        await self.clear_cache()
        info = await self.info()
        warm = await self.warmup(limits)
        return Capacity(
            dtype=info.dtype.removeprefix("torch."),
            device=info.device_type,
            block_size=info.block_size,
            block_count=warm.max_supported_total_tokens // info.block_size,
            chunking=info.support_chunking,
            prefix_caching=info.use_prefix_caching,
            speculate=info.speculate,
            max_prefill_tokens=limits.max_prefill_tokens,
            max_input_tokens=warm.max_input_tokens,
            max_total_tokens=warm.max_total_tokens,
        )

    async def describe(self) -> ShardInfo:
        """nibble.v1's Info."""
        info = await self._answer(
            self._nibble.Info(nibble_pb2.InfoRequest(), timeout=self._timeout)
        )
        return ShardInfo(
            model=info.model,
            revision=info.revision or None,
            config_digest=info.config_digest,
            vocabulary_sample=dict(info.vocabulary_sample),
            adapters=tuple(info.adapters),
            dtype=info.dtype,
            device=info.device_type,
            prefix_caching=info.prefix_caching,
            speculate=info.speculate,
            loaded_adapters=tuple(info.loaded_adapters),
        )

    async def join(self, shard: ShardInfo, limits: Limits) -> Capacity:
        """nibble.v1's Warmup. Other routers' requests go on, if they asked for the same limits."""
        request = nibble_pb2.WarmupRequest(**vars(limits))
        warm = await self._answer(self._nibble.Warmup(request, timeout=self._timeout))
        return Capacity(
            dtype=shard.dtype,
            device=shard.device,
            block_size=warm.block_size,
            block_count=warm.block_count,
            chunking=True,
            prefix_caching=shard.prefix_caching,
            speculate=shard.speculate,
            max_prefill_tokens=warm.max_prefill_tokens,
            max_input_tokens=warm.max_input_tokens,
            max_total_tokens=warm.max_total_tokens,
        )

    async def generate(
        self, messages: AsyncIterable[nibble_pb2.GenerateRequest]
    ) -> AsyncGenerator[nibble_pb2.GenerateResponse, None]:
        """nibble.v1's Generate. Closing the iterator aborts the stream's requests."""
        call = self._nibble.Generate()

        async def write() -> None:
            with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # Reading reports it.
                async for message in messages:
                    await call.write(message)
                await call.done_writing()

        writing = asyncio.create_task(write())
        try:
            while (response := await self._answer(call.read())) is not grpc.aio.EOF:
                yield response
        finally:
            writing.cancel()
            call.cancel()

    async def load_adapter(self, name: str, path: str) -> None:
        """nibble.v1's LoadAdapter. A refusal is an `InvalidRequestError`."""
        request = nibble_pb2.LoadAdapterRequest(name=name, path=path)
        call = self._nibble.LoadAdapter(request, timeout=self._timeout)
        try:
            await self._answer(call)
        except ShardCallError:
            if await call.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise InvalidRequestError(await call.details()) from None
            raise

    async def unload_adapter(self, name: str) -> None:
        """nibble.v1's UnloadAdapter."""
        request = nibble_pb2.UnloadAdapterRequest(name=name)
        await self._answer(self._nibble.UnloadAdapter(request, timeout=self._timeout))

    async def info(self) -> pb.InfoResponse:
        """The shard's block size and features."""
        return await self._answer(self._stub.Info(pb.InfoRequest(), timeout=self._timeout))

    async def service_discovery(self) -> list[str]:
        """The addresses to call. A Nibble shard names one, however many ranks it has."""
        call = self._stub.ServiceDiscovery(pb.ServiceDiscoveryRequest(), timeout=self._timeout)
        return list((await self._answer(call)).urls)

    async def health(self) -> None:
        """Returns if the shard is well. It may overlap with other calls."""
        await self._answer(self._stub.Health(pb.HealthRequest(), timeout=_HEALTH_TIMEOUT))

    async def warmup(self, limits: Limits) -> pb.WarmupResponse:
        """Has the shard allocate its KV cache, and say how large that is."""
        request = pb.WarmupRequest(batch=pb.Batch(), **vars(limits))
        return await self._answer(self._stub.Warmup(request, timeout=self._timeout))

    async def prefill(self, batch: pb.Batch, running: pb.CachedBatch | None = None) -> Step:
        """Starts new requests, in one step with the `running` batch if that is given."""
        request = pb.PrefillRequest(batch=batch, cached_batch=running)
        return await self._step(self._stub.Prefill(request, timeout=self._timeout))

    async def decode(self, batches: Sequence[pb.CachedBatch]) -> Step:
        """Merges the batches and advances them by a step."""
        request = pb.DecodeRequest(batches=batches)
        return await self._step(self._stub.Decode(request, timeout=self._timeout))

    async def filter_batch(self, batch_id: int, keep: Sequence[int]) -> pb.CachedBatch:
        """Drops the batch's other requests."""
        request = pb.FilterBatchRequest(batch_id=batch_id, request_ids=keep)
        response: pb.FilterBatchResponse = await self._answer(
            self._stub.FilterBatch(request, timeout=self._timeout)
        )
        return response.batch

    async def clear_cache(self, batch_id: int | None = None) -> None:
        """Drops one batch, or all."""
        request = pb.ClearCacheRequest(id=batch_id)
        await self._answer(self._stub.ClearCache(request, timeout=self._timeout))

    async def score(self, ids: Sequence[int], capacity: Capacity) -> list[float]:
        """The logprob of each token but the first, given those before it.

        It runs as batch 0 of LoRAX's protocol, so no other router may be driving the shard.
        """
        size, slots = capacity.block_size, len(ids) + capacity.speculate
        request = lorax_pb2.Request(
            tokenized_inputs=lorax_pb2.TokenizedInputs(ids=ids),
            parameters=lorax_pb2.NextTokenChooserParameters(
                temperature=1.0, top_p=1.0, typical_p=1.0, repetition_penalty=1.0
            ),
            stopping_parameters=lorax_pb2.StoppingCriteriaParameters(max_new_tokens=1),
            prefill_logprobs=True,
            blocks=range(1, 1 + -(-slots // size)),
            slots=range(size, size + slots),
        )
        stub: Any = lorax_pb2_grpc.LoraxServiceStub(self._channel)
        prefill = lorax_pb2.PrefillRequest(batch=lorax_pb2.Batch(requests=[request], size=1))
        response = await self._answer(stub.Prefill(prefill, timeout=self._timeout))
        while not response.generations:  # A long prompt takes several chunks.
            decode = lorax_pb2.DecodeRequest(batches=[response.batch])
            response = await self._answer(stub.Decode(decode, timeout=self._timeout))
        return list(response.generations[0].prefill_tokens.logprobs[1:])

    async def _step(self, call: Any) -> Step:
        response = await self._answer(call)
        report = (await call.trailing_metadata()).get(_FAULTS_KEY)
        faults = _read_faults(report, response.generations) if report else {}
        return Step(
            response.generations, response.batch if response.HasField("batch") else None, faults
        )

    async def _answer(self, call: Awaitable[_Response]) -> _Response:
        try:
            return await call
        except grpc.aio.AioRpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                cause = error.details() or ""
                # Over TCP, gRPC's own words tell a wrong name from a refused certificate.
                if not self.is_tcp and re.search("No such file|Connection refused", cause):
                    cause = "it is still loading, or not running."
                message = f"The shard at {self.address} is not available: {cause}"
                raise ShardUnavailableError(message) from None
            raise ShardCallError(f"The shard failed: {error.details()}") from None


def _read_faults(report: bytes, generations: Sequence[pb.Generation]) -> dict[int, str]:
    """The report has room for about 80 reasons, but every fault ends with an EOS of no text."""
    faults = {
        generation.request_id: "The shard ended the request. Its log says why."
        for generation in generations
        if generation.generated_text.finish_reason == pb.FINISH_REASON_EOS_TOKEN
        and not generation.tokens.texts[-1]
    }
    return faults | {int(id_): why for id_, why in json.loads(report).items()}
