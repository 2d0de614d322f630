"""Checks the memory promise, on a GPU that nothing else is using.

    python -m benchmarks.memory FOLDER[=BUDGET]... [--kernels auto sm80] [--max-batch-size N] ...

There is a shard for each folder and kernel set, and they run side by side. Each is filled in every
shape of benchmarks/traffic.py while the driver's count of used memory is watched. A folder without
a budget takes the whole card.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager
from pathlib import Path
from typing import Any

from benchmarks import traffic
from router_client import Limits, ShardClient
from shard.commands.spawn import ShardProcess
from shard.config import Settings, parse_size
from shard.sizes import MIB, format_size


class Verdicts:
    def __init__(self) -> None:
        self.failed = False

    def check(self, holds: bool, claim: str) -> None:
        self.failed |= not holds
        print(f"{'ok    ' if holds else 'FAILED'} {claim}", flush=True)


def _query(field: str, *options: str) -> list[str]:
    query = [f"--query-gpu=memory.{field}", "--format=csv,noheader,nounits"]
    return ["nvidia-smi", "--id=0", *query, *options]


def card_bytes(field: str, device: str) -> int:
    return 0 if device == "cpu" else int(subprocess.check_output(_query(field))) * MIB


@contextmanager
def watching_the_card(device: str) -> Iterator[list[int]]:
    """Yields a list that, afterwards, holds the bytes in use beyond those at the start."""
    samples = [0]
    if device == "cpu":
        yield samples
        return
    before = card_bytes("used", device)
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(_query("used", "--loop-ms=20"), stdout=log) as watcher:
            try:
                yield samples
            finally:
                watcher.terminate()
        log.seek(0)
        samples += [int(used) * MIB - before for used in log.read().split()]


def _label(case: Settings) -> str:
    return f"{Path(case.model).name} on {case.kernels} kernels"


async def _warm_and_fill(shard: ShardProcess, case: Settings, limits: Limits) -> int:
    """Return the tokens in the shard's pool."""
    async with aclosing(ShardClient(await shard.listening())) as client:
        capacity = await client.start(limits)
        for name, shape in traffic.worst_shapes(capacity).items():
            started = time.perf_counter()
            await traffic.serve(client, capacity, shape)
            size = f"{len(shape.prompts)} requests, {sum(shape.prompts)} prompt tokens"
            seconds = time.perf_counter() - started
            print(f"ok     {_label(case)}, {name}: {size}, {seconds:.1f} s", flush=True)
    return capacity.block_count * capacity.block_size


def _start_planning(case: Settings, budget: int) -> subprocess.Popen[bytes]:
    """`shard plan`, where it sees no GPU."""
    command = [sys.executable, "-m", "shard", "plan", case.model, "--json"]
    command += [f"--max-memory={budget}", f"--device={case.device}", f"--kernels={case.kernels}"]
    command += [f"--max-batch-size={case.max_batch_size}", f"--cpu-offload={case.cpu_offload}"]
    command += [f"--activations={case.activations}"]
    command += [f"--draft={case.draft}"] if case.draft else []
    blind = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(command, env=blind, stdout=subprocess.PIPE)


def _compare(plan: dict[str, Any], pool: int, whole_card: bool, verdicts: Verdicts) -> None:
    print(f"       KV tokens: {pool} at Warmup, {plan['kv_tokens']} planned with no GPU")
    if whole_card:
        error = plan["kv_tokens"] / pool - 1
        verdicts.check(abs(error) <= 0.03, f"the plan is off by {error:+.2%} (at most 3%)")
        sizes = plan["bytes"]
        share = sizes["kv"] / (1 + error) / (plan["budget"] - sizes["weights"])
        verdicts.check(share >= 0.95, f"KV takes {share:.1%} of what weights leave (at least 95%)")


async def check(cases: Sequence[Settings], limits: Limits, verdicts: Verdicts) -> None:
    device = cases[0].device
    # The driver keeps part of the card for itself, where no process can allocate.
    card = card_bytes("total", device) - card_bytes("reserved", device)
    budgets = [case.max_memory or card for case in cases]
    with watching_the_card(device) as used, ExitStack() as stack:
        plans = [stack.enter_context(each) for each in map(_start_planning, cases, budgets)]
        shards = [stack.enter_context(ShardProcess(case, "INFO")) for case in cases]
        fills = (_warm_and_fill(*pair, limits) for pair in zip(shards, cases, strict=True))
        pools = await asyncio.gather(*fills, return_exceptions=True)
        for case, shard, budget, plan, pool in zip(
            cases, shards, budgets, plans, pools, strict=True
        ):
            # Containers hide each process's memory, but not what the card gets back when it ends.
            before = card_bytes("used", device)
            shard.stop()
            held = before - card_bytes("used", device)
            claim = f"{_label(case)} held {format_size(held)} of {format_size(budget)}"
            verdicts.check(held <= budget, claim)
            if isinstance(pool, BaseException):
                verdicts.check(False, repr(pool))
            else:
                _compare(json.loads(plan.communicate()[0]), pool, not case.max_memory, verdicts)
    peak, allowed = max(used), sum(budgets)
    verdicts.check(peak <= allowed, f"peak {format_size(peak)} of {format_size(allowed)} in all")


def main() -> None:
    parser = argparse.ArgumentParser(description="Fill shards to their limits.")
    parser.add_argument("models", nargs="+", metavar="FOLDER[=BUDGET]")
    parser.add_argument("--kernels", nargs="+", default=["auto"], choices=("auto", "sm80", "torch"))
    parser.add_argument("--max-batch-size", type=int, default=Settings.max_batch_size)
    parser.add_argument("--max-prefill-tokens", type=int, default=Settings.max_prefill_tokens)
    parser.add_argument("--max-total-tokens", type=int)
    parser.add_argument("--activations", default=Settings.activations)
    parser.add_argument("--draft")
    parser.add_argument("--cpu-offload", action="store_const", const="auto", default=0)
    parser.add_argument("--device", default="cuda", help="cpu only tries the script out")
    flags = vars(parser.parse_args())
    models, kernel_sets = flags.pop("models"), flags.pop("kernels")
    cases = [
        Settings(folder, kernels=kernels, max_memory=parse_size(size) if size else None, **flags)
        for folder, _, size in (model.partition("=") for model in models)
        for kernels in kernel_sets
    ]
    if len(cases) > 1 and not all(case.max_memory for case in cases):
        parser.error("shards that run side by side each need a budget")
    limits = Limits(
        max_prefill_tokens=flags["max_prefill_tokens"], max_total_tokens=flags["max_total_tokens"]
    )
    verdicts = Verdicts()
    asyncio.run(check(cases, limits, verdicts))
    sys.exit(verdicts.failed)


if __name__ == "__main__":
    main()
