"""The plan against what is really allocated, and the worst traffic against its limits."""

import asyncio
import gc
import re
import sys
import weakref
from contextlib import aclosing, contextmanager
from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import reference_model, traffic
from router_client import Limits, ShardClient
from shard.config import Settings, parse_size
from shard.decoding import SamplingOptions
from shard.errors import BudgetError
from shard.kernels.batch import KVCache
from shard.memory import Purpose, Wanted, slabs
from shard.rpc.batches import UnknownBatchError
from shard.runner import Allocate, Chunk, NewRequest, Step, load_runner
from shard.runner.rehearsal import rehearsal
from shard.sizes import MIB
from tests.engine.harness import TEXT, Router, reference_logprobs
from tests.support.checkpoints import CHECKPOINTS, EXPERT_FOLDERS, MODEL_FOLDERS
from tests.support.shards import local_shard


@contextmanager
def allocations():
    """Yields a list that, afterwards, holds torch's bytes in use after each change."""
    levels = []
    gc.collect()  # or what an earlier test left would be freed in this one's count
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        yield levels
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    levels += accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("folder", [*MODEL_FOLDERS, *EXPERT_FOLDERS])
def test_weights_take_what_their_headers_foretold(folder, dtype):
    runner = load_runner(Settings(str(CHECKPOINTS / folder), device="cpu", dtype=dtype))
    storages = [tensor.untyped_storage() for tensor in slabs.find(torch.Tensor, runner.model)]
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    assert runner.planner.plan(Wanted()).bytes[Purpose.WEIGHTS] == pytest.approx(held, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        reference_model.Shape(1, hidden=256, mlp=4096, heads=4, kv_heads=2, vocabulary=32000),
        reference_model.Shape(2, 256, 4096, 4, 2, 1024, "qwen3_moe", 64, experts=3, top_k=2),
    ],
    ids=["dense", "every token on the same experts"],  # since these steps repeat one token
)
@pytest.mark.parametrize("activations", ["16bit", "fp8"])
def test_the_largest_steps_stay_within_the_plan(tmp_path, shape, activations):
    folder = reference_model.write_reference_model(tmp_path, shape)
    flags = {"max_kv_tokens": 20_000, "max_batch_size": 32, "max_memory": 1024 * MIB}
    flags["activations"] = activations
    runner = load_runner(Settings(str(folder), device="cpu", dtype="float32", **flags))
    plan = runner.planner.plan(Wanted())
    limits, end = plan.limits, plan.limits.max_input_tokens
    seat = NewRequest(0, [0] * end, [list(range(1, limits.kv_blocks))], SamplingOptions())
    ending = Chunk(0, end - 100, end, final=True, scored=99)
    largest, *_, crowd, steer, _, _ = rehearsal(limits, shape.vocabulary, False)
    with allocations() as levels:
        for command in (Allocate(plan), largest, crowd, steer, Step([], [ending], [seat])):
            runner.run(command)
    planned = sum(plan.bytes.values()) - plan.bytes[Purpose.WEIGHTS]
    assert planned / 3 < max(levels) <= planned


@pytest.mark.parametrize("speculate", [0, 3])
def test_every_shape_of_the_worst_traffic_is_served(speculate):
    async def fill(socket):
        async with aclosing(ShardClient(socket)) as client:
            capacity = await client.start(Limits(max_prefill_tokens=1024))
            shapes = traffic.worst_shapes(capacity).values()
            return [len((await traffic.serve(client, capacity, shape)).ids) for shape in shapes]

    with local_shard(max_kv_tokens=1024, speculate=speculate) as shard:
        assert asyncio.run(fill(shard.socket)) == [2, 63, 1, 1, 63]
        assert shard.metric("shard_kv_cache_usage_ratio") == 0


@contextmanager
def router_with(**settings):
    router = Router(**settings)
    try:
        yield router
    finally:
        router.engine.close()


def test_prompt_logprobs_come_in_slices_and_match_transformers(monkeypatch):
    with router_with(max_batch_size=8) as router:
        model, heights = router.runner.model, []
        logits = model.logits
        monkeypatch.setattr(model, "logits", lambda x: heights.append(len(x)) or logits(x))
        request = router.request(TEXT, 1, prompt_logprobs=True)
        router.run(request)
    scores = [token.logprob for token in router.generations[request.id][0].prompt_tokens[1:]]
    expected = reference_logprobs(TEXT)[range(len(TEXT) - 1), TEXT[1:]]
    assert scores == pytest.approx(expected.tolist(), abs=1e-3)
    assert max(heights) == 8


def test_a_refusal_names_a_budget_with_which_the_model_then_serves():
    with pytest.raises(BudgetError, match="weights") as refusal:
        Router(max_memory=MIB, max_total_tokens=1000)
    advised = parse_size(re.search(r"--max-memory (\d+MiB)", str(refusal.value))[1])
    with router_with(max_memory=advised, max_total_tokens=1000) as router:
        request = router.request(TEXT[:30])
        router.run(request)
        router.assert_right(request)
    with pytest.raises(BudgetError):
        Router(max_memory=advised - MIB, max_total_tokens=1000)


def test_a_second_warmup_frees_the_first_pool_before_it_takes_another(monkeypatch):
    def make_pool(*arguments):
        assert all(pool() is None for pool in pools)
        cache = KVCache(*arguments)
        pools.append(weakref.ref(cache.storage))
        return cache

    pools = []
    monkeypatch.setattr("shard.runner.stepper.KVCache", make_pool)
    with router_with(max_batch_size=2, step_tokens=32, overlap=True) as router:
        router.warmup(32, None, 100)
        router.stream(router.request(TEXT[:9]))
        router.warmup(32, None, 200)
    assert len(pools) == 2


def test_another_error_in_warmup_keeps_its_cause(monkeypatch):
    def break_down(_):
        raise RuntimeError("shapes do not match")

    with router_with() as router:
        monkeypatch.setattr(router.runner.model, "limit_context", break_down)
        with pytest.raises(RuntimeError, match=r"^shapes do not match$"):
            router.warmup()


def test_memory_is_flat_over_ten_thousand_requests_that_end_badly():
    def cycle(router, index):
        router.reset()
        admitted = [router.request(TEXT[:2], 4) for _ in range(10)]
        faulty = [router.request([480]) for _ in range(20)]
        router.prefill(index, [*admitted, *faulty])
        router.batches.filter(index, [admitted[0].id])
        with pytest.raises(UnknownBatchError):
            router.prefill(-1, [router.request(TEXT[:2]) for _ in range(20)], cached=-2)
        router.batches.clear(index)

    with router_with(max_batch_size=16) as router:
        blocks = []
        for cycles in (range(20), range(20, 220)):
            for index in cycles:
                cycle(router, index)
            sys._clear_type_cache()  # it keeps up to 4096 attribute names alive
            gc.collect()
            blocks.append(sys.getallocatedblocks())
        router.assert_nothing_held()
    assert blocks[1] - blocks[0] < 1000  # one object left by each request would make it 10,000
