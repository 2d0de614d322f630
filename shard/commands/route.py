"""`shard route`: the OpenAI-compatible router, in front of a running shard."""

import asyncio
import os
import signal
import ssl
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from loguru import logger

from shard.commands.environment import collect_rarely
from shard.commands.options import JsonOutput, LoggerLevel
from shard.commands.routing import exiting_on_sigterm
from shard.config import MAX_SECONDS, Settings, parse_adapters, parse_size
from shard.errors import SettingsError, ShardError
from shard.logs import configure_logs

if TYPE_CHECKING:
    from router_client import Router, ShardClient
    from router_client.front import FrontSettings


def _option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **more)


def route(
    model: Annotated[
        str, typer.Argument(help="The shard's model, for its tokenizer.", show_default=False)
    ],
    revision: Annotated[str | None, _option("Model", "Its branch, tag or commit.")] = None,
    trust_remote_code: Annotated[
        bool, _option("Model", "Run Python code that comes with it.", "--trust-remote-code")
    ] = False,
    served_model_name: Annotated[
        str | None, _option("Model", "What clients call it. Default: MODEL.")
    ] = None,
    lora_adapters: Annotated[
        str, _option("Model", "The shard's adapters, offered as models.", envvar="LORA_ADAPTERS")
    ] = "",
    allow_adapter_loading: Annotated[
        bool,
        _option("Model", "Let clients with the API key load adapters.", "--allow-adapter-loading"),
    ] = False,
    generation_config: Annotated[
        bool, _option("Model", "Take the defaults for sampling from generation_config.json.")
    ] = True,
    chat_template: Annotated[
        Path | None, _option("Chat", "A Jinja file, instead of the model's template.")
    ] = None,
    default_chat_template_kwargs: Annotated[
        str, _option("Chat", "Variables for the template.", metavar="JSON")
    ] = "{}",
    tool_call_parser: Annotated[
        str, _option("Chat", "How the model writes calls, such as hermes.", metavar="NAME")
    ] = "auto",
    reasoning_parser: Annotated[
        str, _option("Chat", "How it writes its thinking, or none.", metavar="NAME")
    ] = "auto",
    escape_special_tokens: Annotated[
        bool, _option("Chat", "Keep special tokens that a user or a tool wrote as text.")
    ] = True,
    uds_path: Annotated[Path, _option("Shard", "The shard's --uds-path.")] = Settings.uds_path,
    connect: Annotated[
        str | None, _option("Shard", "Its --listen address, instead.", metavar="HOST:PORT")
    ] = None,
    tls_ca: Annotated[Path | None, _option("Shard", "Who signed the shard's certificate.")] = None,
    tls_cert: Annotated[Path | None, _option("Shard", "The router's certificate.")] = None,
    tls_key: Annotated[Path | None, _option("Shard", "Its private key.")] = None,
    host: Annotated[str, _option("HTTP", "The address to serve on.")] = "127.0.0.1",
    port: Annotated[int, _option("HTTP", "The port.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, _option("HTTP", "Require this bearer token.", envvar="NIBBLE_API_KEY")
    ] = None,
    max_body_size: Annotated[
        str, _option("HTTP", "Answer 413 to a larger request.", metavar="SIZE")
    ] = "16MiB",
    body_timeout: Annotated[
        float, _option("HTTP", "Seconds to send a request in.", min=0.001, max=MAX_SECONDS)
    ] = 60.0,
    drain_timeout: Annotated[
        float,
        _option("HTTP", "Seconds that open requests get after SIGTERM.", min=0, max=MAX_SECONDS),
    ] = 25.0,
    max_running: Annotated[int, _option("Limits", "Requests on the shard at once.", min=1)] = 256,
    max_waiting: Annotated[
        int, _option("Limits", "Requests in the queue; more get 429.", min=1)
    ] = 1024,
    max_prefill_tokens: Annotated[
        int, _option("Limits", "Tokens in one step.", min=1, max=2**31)
    ] = 4096,
    max_input_tokens: Annotated[
        int | None, _option("Limits", "The longest prompt. Default: what fits.", min=1, max=2**31)
    ] = None,
    max_total_tokens: Annotated[
        int | None, _option("Limits", "The longest prompt and answer together.", min=2, max=2**31)
    ] = None,
    default_max_tokens: Annotated[
        int | None,
        _option(
            "Limits", "The longest answer to a chat that sets none. Default: what fits.", min=1
        ),
    ] = None,
    otlp_endpoint: Annotated[
        str | None, _option("Traces", "Send a span for each request here.", metavar="URL")
    ] = None,
    otlp_service_name: Annotated[str, _option("Traces", "Under this name.")] = "nibble-router",
    logger_level: LoggerLevel = "INFO",
    json_output: JsonOutput = False,
) -> None:
    """Serve OpenAI's API from a shard, waiting for it if need be."""
    from router_client import Limits, RouterError, StreamRouter
    from router_client.front import FrontSettings
    from shard.commands import route_defaults, route_model
    from shard.rpc.tracing import Tracer

    configure_logs(logger_level, as_json=json_output)
    if api_key is not None and not api_key.strip():
        raise SettingsError("--api-key is empty. Leave it out to serve without a key.")
    if api_key is None and "NIBBLE_API_KEY" in os.environ:  # typer takes empty to mean unset.
        raise SettingsError("NIBBLE_API_KEY is empty. Unset it to serve without a key.")
    if allow_adapter_loading and not api_key:
        raise SettingsError("--allow-adapter-loading needs --api-key or NIBBLE_API_KEY.")
    template = chat_template and route_defaults.read_chat_template(chat_template)
    tracer = Tracer(otlp_endpoint, otlp_service_name) if otlp_endpoint else None
    front = FrontSettings(
        model=served_model_name or model,
        adapters=tuple(adapter.name for adapter in parse_adapters(lora_adapters)),
        host=host,
        port=port,
        api_key=api_key and api_key.strip(),  # A Secret often ends with a newline.
        max_waiting=max_waiting,
        max_body_bytes=max(parse_size(max_body_size), 1),
        drain_timeout=drain_timeout,
        body_timeout=body_timeout,
        chat_template_kwargs=route_defaults.read_template_variables(default_chat_template_kwargs),
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        escape_special_tokens=escape_special_tokens,
        allow_adapter_loading=allow_adapter_loading,
        tracer=tracer.spans if tracer else None,
    )
    client = _client(uds_path, connect, tls_ca, tls_cert, tls_key)
    try:
        limits = Limits(max_prefill_tokens, max_input_tokens, max_total_tokens)
        with exiting_on_sigterm(0):
            routed = route_model.read_model(model, revision, trust_remote_code)
        tokenizer = routed.tokenizer
        if template:
            tokenizer.chat_template, tokenizer.tool_template = template, None
        config = routed.generation_config if generation_config else {}
        defaults = route_defaults.sampling_defaults(config)
        longest_answer = defaults.pop("max_new_tokens", None)
        router = StreamRouter(
            client,
            tokenizer,
            limits,
            max_running=max_running,
            default_new_tokens=default_max_tokens or longest_answer,
            wait=True,
            revision=routed.commit,
            config_digest=routed.config_digest,
        )
        collect_rarely()
        asyncio.run(_serve(router, replace(front, sampling_defaults=defaults)))
    except RouterError as error:
        raise ShardError(str(error)) from None
    finally:
        if tracer:
            tracer.close()


def _client(
    uds_path: Path, connect: str | None, ca: Path | None, cert: Path | None, key: Path | None
) -> "ShardClient":
    from router_client import ShardClient, Tls

    if connect and not (":" in connect and connect.rpartition(":")[2].isdecimal()):
        raise SettingsError(f"--connect is {connect!r}; write it like 127.0.0.1:50051.")
    if not (ca or cert or key):
        return ShardClient(connect or f"{uds_path.absolute()}-0")
    if not (connect and ca and cert and key):
        raise SettingsError("Mutual TLS needs --connect, --tls-ca, --tls-cert and --tls-key.")
    try:
        client = ShardClient(connect, tls=Tls(ca, cert, key))
        # gRPC would report bad files only as a shard that never comes up.
        ssl.create_default_context(cafile=ca).load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise SettingsError(
            f"{ca} and {cert} must be certificates, and {key} the latter's unencrypted key, in PEM."
        ) from None
    except OSError as error:
        raise SettingsError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return client


async def _serve(router: "Router", front: "FrontSettings") -> None:
    """Runs until a signal comes or the router gives up."""
    from router_client.front import serving

    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    for signum in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signum, task.cancel)
    with suppress(asyncio.CancelledError):
        # The port comes first: if another router has it, that one's shard must be left alone.
        async with AsyncExitStack() as last, serving(router, front) as port:
            await last.enter_async_context(router)
            host = f"[{front.host}]" if ":" in front.host else front.host
            url = f"http://{host}:{port}/v1"
            logger.info("Serving {} at {}, once the shard has warmed up.", front.model, url)
            with suppress(asyncio.CancelledError):
                await router.watch()
            task.uncancel()
            loop.add_signal_handler(signal.SIGTERM, lambda: None)  # Only Ctrl-C skips the wait.
            logger.info("Stopping. Open requests have {:g} seconds.", front.drain_timeout)
