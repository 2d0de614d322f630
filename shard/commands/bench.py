"""`shard bench`: end-to-end measurements of a private shard, through its socket."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from shard.commands.options import LoggerLevel, to_arguments, with_settings
from shard.commands.routing import model_flags_without
from shard.commands.spawn import ShardProcess
from shard.config import Settings
from shard.errors import SettingsError, ShardError

_DRAFTS = "speculate", "draft", "draft_revision", "draft_quantize", "adaptive_drafts"


# The method has no drafts, and its own defaults for prefix caching and for the step.
@with_settings(model_flags_without(*_DRAFTS, "prefix_caching", "max_prefill_tokens"))
def bench(
    settings: Settings,
    cases: Annotated[
        str,
        typer.Option(
            help="With commas between, and * as a wildcard: decode-1, decode-8, decode-32, "
            "decode-64, decode-128, long-context, long-context-8, sampled-32, first-512, "
            "first-2048, first-8192, first-32768, prefill-32, throughput, shared-64, "
            "host-kv-8192, adapter-1, adapter-32, adapter-prefill."
        ),
    ] = "*",
    check: Annotated[
        str,
        typer.Option(help="The greedy cases of the base model to compare with --kernels torch."),
    ] = "decode-1,decode-128",
    repeats: Annotated[
        int | None, typer.Option(min=1, help="Runs of each case. Default: 1 to 7, by case.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Decode steps in a run. Default: 256.")
    ] = None,
    max_prefill_tokens: Annotated[int, typer.Option(help="Tokens in one step.")] = 8192,
    protocol: Annotated[
        Literal["tgi", "nibble"],
        typer.Option(help="tgi sends text and calls for each step; nibble sends ids and streams."),
    ] = "tgi",
    output: Annotated[
        Path | None, typer.Option("--json", help="Also write the results to this file.")
    ] = None,
    logger_level: LoggerLevel = "INFO",
    prefix_caching: Annotated[
        bool, typer.Option(help="For shared-64. --host-kv turns it on too.")
    ] = False,
) -> None:
    """Start a shard and time its start, decode steps, first tokens and throughput."""
    from router_client import Limits, Router, RouterError, StreamRouter
    from shard.bench.cases import select_cases
    from shard.bench.report import Report
    from shard.bench.session import check_logprobs, time_cases

    chosen = select_cases(cases, repeats, steps)
    spare = 2 * (settings.steps_per_call - 1)
    chosen = [replace(c, spare_steps=spare) if c.kind == "decode" else c for c in chosen]
    checked_names = {c.name for c in select_cases(check) if not (c.temperature or c.adapted)}
    to_check = [case for case in chosen if case.name in checked_names]
    caching = prefix_caching or bool(settings.host_kv)
    settings = replace(settings, prefix_caching=caching, max_prefill_tokens=max_prefill_tokens)
    limits = Limits(max_prefill_tokens, settings.max_input_tokens, settings.max_total_tokens)
    try:
        report = Report(output, to_arguments(settings))
    except OSError as error:
        raise SettingsError(f"--json: cannot write {output}: {error.strerror}.") from None

    plain = replace(settings, kernels="torch", cuda_graphs=False, chunked_prefill=True)
    plain = replace(plain, prefix_caching=False, host_kv=0, activations="16bit")
    with ExitStack() as stack:
        shard = stack.enter_context(ShardProcess(settings, logger_level, metrics=True))
        if to_check:
            reference = stack.enter_context(ShardProcess(plain, "WARN", standby=True))
        try:
            kind = Router if protocol == "tgi" else StreamRouter
            measured = asyncio.run(time_cases(shard, kind, limits, chosen, report))
            if checked := {case: measured[case] for case in to_check if case in measured}:
                shard.stop()  # Its KV cache fills the device.
                asyncio.run(check_logprobs(reference, checked, report, in_fp8=_rounds(settings)))
        except RouterError as error:
            raise ShardError(str(error)) from None
    if report.failed:
        raise ShardError(f"These figures do not count: {', '.join(dict.fromkeys(report.failed))}.")


def _rounds(settings: Settings) -> bool:
    """Whether the shard used FP8 activations, by the shard's own rule."""
    from shard.checkpoint.activations import choose_fp8_from
    from shard.kernels.select import resolve_device
    from shard.memory import open_model

    device = resolve_device(settings.device, settings.device_index)
    return choose_fp8_from(settings.activations, open_model(settings), device) is not None
