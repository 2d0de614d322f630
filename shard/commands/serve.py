"""`shard serve`: loads a model and answers a router."""

import gc
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shard.commands import launchers
from shard.commands.environment import collect_rarely, expand_segments, settle_in, starting
from shard.commands.front import Front, split_flags
from shard.commands.lifecycle import Lifecycle
from shard.commands.options import (
    SERVE_FLAGS,
    EmbeddingDim,
    JsonOutput,
    Launcher,
    LoggerLevel,
    Source,
    launcher_option,
    with_settings,
)
from shard.config import Settings
from shard.distributed.supervisor import supervise
from shard.errors import SettingsError
from shard.logs import configure_logs

if TYPE_CHECKING:
    from shard.rpc.server import Server
    from shard.runner import ModelRunner
    from shard.runner.ranks import Ranks

# A thread that wants the interpreter waits this long for one that computes. The default, 5 ms, is
# more than a whole step, and a call changes threads several times.
_SWITCH_SECONDS = 0.001


def _http_option(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="HTTP", **more)


@with_settings(SERVE_FLAGS)
def serve(
    settings: Settings,
    logger_level: LoggerLevel = "INFO",
    json_output: JsonOutput = False,
    port: Annotated[
        int | None, _http_option("Also serve the OpenAI API on this port.", min=0, max=65535)
    ] = None,
    host: Annotated[str, _http_option("The address to serve it on.")] = "127.0.0.1",
    route_flags: Annotated[
        str, _http_option("More flags for `shard route`, which serves it.", metavar="FLAGS")
    ] = "",
    sharded: Annotated[
        bool,
        launcher_option("--sharded", "Be rank RANK of WORLD_SIZE, meeting at MASTER_ADDR."),
    ] = False,
    preloaded_adapter_ids: Annotated[
        list[str] | None,
        launcher_option("--preloaded-adapter-ids", "An adapter to load at start-up. Repeatable."),
    ] = None,
    preloaded_adapter_source: Annotated[
        str | None, launcher_option("--preloaded-adapter-source", "Where those adapters are.")
    ] = None,
    merge_adapter_weights: Annotated[
        bool,
        launcher_option("--merge-adapter-weights", "No effect: adapters stay beside the weights."),
    ] = False,
    compile: Annotated[
        bool, launcher_option("--compile", "CUDA graphs, which only lorax-server leaves off.")
    ] = False,
    source: Source = "hub",
    embedding_dim: EmbeddingDim = None,
    launcher: Launcher = None,
    exit_on_eof: Annotated[bool, typer.Option("--exit-on-eof", hidden=True)] = False,
) -> None:
    """Serve a model to a router on a Unix socket, and with --port to OpenAI's clients too."""
    launchers.check_model_flags(source, embedding_dim)
    if port is None and route_flags:
        raise SettingsError("--route-flags needs --port.")
    front_flags = [f"--host={host}", f"--port={port}", f"--logger-level={logger_level}"]
    front_flags += ["--json-output"] * json_output + split_flags(route_flags)
    if sharded:
        settings = launchers.with_group(settings, os.environ)
        configure_logs(logger_level, as_json=json_output, rank=settings.rank)
    elif settings.world_size > 1:
        raise typer.Exit(supervise(sys.argv[1:], settings.world_size))
    settings = launchers.with_environment(settings, os.environ, launcher, compile)
    settings = launchers.with_preloaded(
        settings, preloaded_adapter_ids or (), preloaded_adapter_source
    )
    if merge_adapter_weights:
        launchers.report_no_effect("--merge-adapter-weights", launchers.ADAPTERS_STAY_APART)
    has_front = port is not None and settings.rank == 0
    _run(settings, exit_on_eof, front_flags if has_front else None)


def _run(settings: Settings, exit_on_eof: bool, front_flags: list[str] | None) -> None:
    settle_in(settings.uds_path.parent)
    front = None if front_flags is None else Front(settings, front_flags)
    expand_segments()
    lifecycle = Lifecycle(settings.drain_timeout, front, exit_on_eof=exit_on_eof)
    with lifecycle.ending_the_group_on_error():
        _load_and_serve(settings, lifecycle)


def _load_and_serve(settings: Settings, lifecycle: Lifecycle) -> None:
    with starting(settings):
        server, ranks, runner = _load(settings, lifecycle)
    gc.collect()
    collect_rarely()
    sys.setswitchinterval(_SWITCH_SECONDS)
    server.serve(lifecycle.engine)
    if settings.rank == 0:
        threading.Event().wait()
    ranks.follow(runner.run)
    lifecycle.exit(0)


def _load(settings: Settings, lifecycle: Lifecycle) -> tuple["Server", "Ranks", "ModelRunner"]:
    started = time.monotonic()
    from shard.engine import Engine
    from shard.metrics import Metrics
    from shard.rpc.server import Server
    from shard.runner.ranks import Ranks

    metrics = Metrics()
    metrics.load_seconds.labels("import").set(time.monotonic() - started)
    server = lifecycle.server = Server(settings, metrics)
    if lifecycle.front:
        server.health.watch(lifecycle.front.failure)

    started = time.monotonic()
    ranks = lifecycle.ranks = Ranks(settings)
    server.health.watch(ranks.failure)
    runner = ranks.load()
    if settings.rank == 0:
        lifecycle.engine = Engine(runner, metrics, ranks.broadcast if ranks.several else None)
    metrics.load_seconds.labels("load").set(time.monotonic() - started)
    return server, ranks, runner
