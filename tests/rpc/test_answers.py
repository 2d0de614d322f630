"""Every checkpoint gives its expected tokens and logprobs through the socket, however batched."""

import math
import time

import pytest

from shard.runner.prefiller import Prefiller
from tests.support.checkpoints import MODEL_FOLDERS, assert_logprobs_close, expected_cases
from tests.support.devices import DEVICES, marks_for
from tests.support.routers import BLOCK, TgiRouter
from tests.support.shards import local_shard

MAIN_FOLDERS = ["base-bf16", "awq-gemm", "gptq-4bit-g128"]


def shards(folders):
    return [
        pytest.param(
            (folder, device, dtype), id=f"{folder}-{device}-{dtype}", marks=marks_for(device)
        )
        for device, dtype in DEVICES
        for folder in folders
    ]


class Served:
    """A warmed-up shard, a router for it, and the folder's cases from shortest to longest."""

    def __init__(self, shard, router, folder, dtype):
        self.shard, self.router, self.dtype = shard, router, dtype
        self.cases = sorted(expected_cases(folder), key=lambda case: len(case["prompt_ids"]))

    def check(self, requests, cases):
        """Compares all that these finished requests were sent, as the limits are for a folder."""
        actual, expected = [], []
        for request, case in zip(requests, cases, strict=True):
            answer = self.router.answers[request.id]
            assert answer.ids == case["greedy_ids"]
            assert answer.text == answer.summary.text == case["greedy_text"]
            actual += answer.logprobs
            expected += case["greedy_logprobs"]
            if request.prefill_logprobs:
                prompt = answer.generations[0].prefill_tokens
                assert list(prompt.ids) == case["prompt_ids"]
                assert math.isnan(prompt.logprobs[0])
                actual += prompt.logprobs[1:]
                expected += case["prompt_logprobs"][1:]
        assert_logprobs_close(actual, expected, self.dtype)


@pytest.fixture(scope="module")
def served(request):
    folder, device, dtype = request.param
    with (
        local_shard(folder, device=device, dtype=dtype) as shard,
        TgiRouter(shard.socket) as router,
    ):
        router.warmup()
        yield Served(shard, router, folder, dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    "served", shards(sorted(set(MODEL_FOLDERS) - set(MAIN_FOLDERS))), indirect=True
)
def test_every_other_format(served):
    requests = [served.router.request(case, prefill_logprobs=True) for case in served.cases]
    served.router.run(*requests)
    served.check(requests, served.cases)


@pytest.mark.slow
@pytest.mark.parametrize("served", shards(MAIN_FOLDERS), indirect=True)
class TestBatching:
    def test_alone(self, served):
        requests = [served.router.request(case, prefill_logprobs=True) for case in served.cases]
        for request in requests:
            served.router.run(request)
        served.check(requests, served.cases)

    def test_a_chunked_prompt_shares_steps_with_decoding(self, served, monkeypatch):
        def as_in_a_real_model(self, step, may_replay):
            time.sleep(0.03)  # chunks wait for no call, and a toy's would all end within one
            return run(self, step, may_replay)

        router, (*short, long), run = served.router, served.cases, Prefiller.run
        router.warmup(max_prefill_tokens=32)
        monkeypatch.setattr(Prefiller, "run", as_in_a_real_model)
        running = [router.request(case, prefill_logprobs=True) for case in short]
        chunked = router.request(long, chunk_len=13, prefill_logprobs=True)

        batch = router.prefill(chunked, running=router.prefill(*running))
        assert {g.request_id for g in router.response.generations} == {r.id for r in running}
        while not router.answers[chunked.id].ids:
            assert batch.current_tokens <= 32
            batch = router.decode(batch)
        assert len(router.answers[running[0].id].ids) >= len(long["prompt_ids"]) // 32
        monkeypatch.undo()
        router.finish(batch)
        router.warmup()
        served.check([*running, chunked], served.cases)

    def test_merged(self, served):
        router = served.router
        first, *others = requests = [router.request(case) for case in served.cases]
        running = router.decode(router.prefill(first))
        merged = router.decode(running, *(router.prefill(request) for request in others))
        assert sorted(merged.request_ids) == [request.id for request in requests]
        assert router.response.HasField("concat_ns")
        router.finish(merged)
        served.check(requests, served.cases)

    def test_filtered(self, served):
        router = served.router
        cancelled = router.request(served.cases[-1])
        kept = [router.request(case) for case in served.cases[:-1]]
        batch = router.filter(router.decode(router.prefill(cancelled, *kept)), *kept)
        assert batch.size == len(kept)

        heir = router.request(served.cases[-1], prefix=cancelled.blocks[::-1])
        router.finish(router.prefill(heir, running=batch))
        assert len(router.answers[cancelled.id].ids) == 2
        served.check([*kept, heir], served.cases)

    def test_a_cached_prefix_is_used_whatever_blocks_the_router_names(self, served):
        router, case = served.router, served.cases[-1]
        whole_blocks = (len(case["prompt_ids"]) - 1) // BLOCK
        cached = whole_blocks * BLOCK
        first = router.request(case)
        router.run(first)
        hits = served.shard.metric("shard_prefix_hit_tokens_total")

        true = router.request(case, prefix=first.blocks[:whole_blocks], cache_len=cached)
        router.run(true)
        assert served.shard.metric("shard_prefix_hit_tokens_total") == hits + cached

        false = router.request(case, prefix=first.blocks[:whole_blocks][::-1], cache_len=cached)
        router.run(false)
        assert served.shard.metric("shard_prefix_hit_tokens_total") == hits + 2 * cached
        served.check([first, true, false], [case] * 3)
