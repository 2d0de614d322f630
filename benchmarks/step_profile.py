"""Where the time of a decode step and of a prefill goes, kernel by kernel.

    python -m benchmarks.step_profile FOLDER [--batches 1 32] [--prompts 512] [--dtype D] [--order]

It calls the runner in this process. Kernels overlap, so each is charged only with the time by which
it outlasts all before it. What is left is time in which the device had nothing to do. On a CPU the
rows are torch's operators.
"""

import argparse
import random
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice

import torch
from torch.profiler import ProfilerActivity, profile

from shard.config import Settings
from shard.decoding import SamplingOptions
from shard.kernels.batch import BLOCK_SIZE
from shard.memory import Wanted
from shard.runner import Allocate, Chunk, ModelRunner, NewRequest, Step, load_runner

CONTEXT = 512
REPEATS = 8
_IDLE = "(idle)"
_NAME_WIDTH = 90


def charges(runner: ModelRunner, work: Callable[[], object]) -> Iterator[tuple[str, float]]:
    """Yield each kernel of `work` in order, with its microseconds, and the gaps between them."""
    on_gpu = runner.device.type == "cuda"
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as profiler:
        work()
        runner.synchronize()
    kind = torch.autograd.DeviceType.CUDA if on_gpu else torch.autograd.DeviceType.CPU
    events = [e for e in profiler.events() if e.device_type == kind and e.cpu_parent is None]
    events.sort(key=lambda event: event.time_range.end)
    now = min(event.time_range.start for event in events)
    for event in events:
        start, end = event.time_range.start, event.time_range.end
        if start > now:
            yield _IDLE, start - now
        yield (
            re.sub(r"void |\(anonymous namespace\)::|at::native::", "", event.name),
            (end - max(start, now)),
        )
        now = end


def report(title: str, runner: ModelRunner, step: Step, in_order: bool) -> None:
    queueing, whole = [], []
    for _ in range(REPEATS):
        runner.synchronize()
        started = time.perf_counter()
        flight = runner.run(step)
        queueing.append(time.perf_counter() - started)
        flight.wait()
        whole.append(time.perf_counter() - started)
    host, total = (1000 * statistics.median(seconds) for seconds in (queueing, whole))
    print(f"{title}: {total:.3f} ms without the profiler, and the host queues it in {host:.3f} ms")

    rows = list(charges(runner, lambda: runner.run(step)))
    if not in_order:
        times, launches = Counter[str](), Counter(name for name, _ in rows)
        for name, microseconds in rows:
            times[name] += microseconds
        rows = [(f"{launches[name]:4} x {name}", spent) for name, spent in times.most_common()]
    for name, microseconds in rows:
        print(f"{microseconds:10.1f} us  {name[:_NAME_WIDTH]}")


def prefills(runner: ModelRunner, requests: int, length: int) -> Iterator[Step]:
    """A step for each of some random prompts, with room for the decode steps that follow."""
    rng, blocks = random.Random(0), count(1)
    for row in range(requests):
        tokens = rng.choices(range(runner.model.spec.vocab_size), k=length)
        groups = runner.model.spec.cache_layout.windows
        request = NewRequest(
            row, tokens, [list(islice(blocks, _blocks(length))) for _ in groups], SamplingOptions()
        )
        yield Step([], [Chunk(row, 0, length, final=True, scored=0)], [request])


def _blocks(length: int) -> int:
    return (length + REPEATS + 1) // BLOCK_SIZE + 1


def main() -> None:
    parser = argparse.ArgumentParser(description="Profile decode steps and prefills.")
    parser.add_argument("folder")
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 32])
    parser.add_argument("--prompts", type=int, nargs="*", default=[512])
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--activations", default="auto")
    parser.add_argument("--order", action="store_true", help="list launches in order, not summed")
    arguments = parser.parse_args()
    rows, longest = max([1, *arguments.batches]), max([CONTEXT, *arguments.prompts])
    pool = (1 + max(rows * _blocks(CONTEXT), _blocks(longest))) * BLOCK_SIZE
    settings = Settings(
        arguments.folder,
        dtype=arguments.dtype,
        activations=arguments.activations,
        max_batch_size=rows,
        max_kv_tokens=pool,
    )
    runner = load_runner(settings)
    plan = runner.planner.plan(Wanted(pool, None, _blocks(longest) * BLOCK_SIZE))
    if longest > plan.limits.step_tokens:
        parser.error(f"one step takes at most {plan.limits.step_tokens} tokens here")
    # With no scheduler to move the windows, every group of layers keeps all its blocks.
    limits = replace(plan.limits, pool_blocks=len(plan.limits.windows) * pool // BLOCK_SIZE)
    runner.run(Allocate(replace(plan, limits=limits)))

    for batch in arguments.batches:
        for step in prefills(runner, batch, CONTEXT):
            runner.run(step)
        report(f"Decode, batch {batch}", runner, Step(list(range(batch))), arguments.order)
    for length in arguments.prompts:
        (step,) = prefills(runner, 1, length)
        report(f"Prefill, {length} tokens", runner, step, arguments.order)


if __name__ == "__main__":
    main()
