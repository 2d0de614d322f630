"""Several ranks, through rank 0's socket, against expected.json."""

import math
import re

import pytest

from nibble_proto import tgi_pb2
from tests.distributed.harness import group
from tests.support.checkpoints import (
    CHECKPOINTS,
    MODEL_FOLDERS,
    assert_logprobs_close,
    expected_cases,
)
from tests.support.devices import on_each_device
from tests.support.routers import TgiRouter
from tests.support.shards import Addresses, free_port

pytestmark = pytest.mark.slow

ON_GPU = ("--device=cuda", "--dtype=float16", "--max-memory=2560MiB")


def assert_expected(router, cases, dtype="float32", **fields):
    requests = [router.request(case, prefill_logprobs=True, **fields) for case in cases]
    actual, expected = [], []
    for answer, case in zip(router.run(*requests), cases, strict=True):
        assert answer.ids == case["greedy_ids"]
        actual += [*answer.generations[0].prefill_tokens.logprobs[1:], *answer.logprobs]
        expected += [*case["prompt_logprobs"][1:], *case["greedy_logprobs"]]
    assert_logprobs_close(actual, expected, dtype)


@pytest.mark.parametrize(
    ("folder", "size"),
    [*((folder, 2) for folder in MODEL_FOLDERS), ("awq-gemm", 4), ("gptq-4bit-actorder", 4)],
)
def test_every_format(folder, size):
    with group(folder, size) as ranks, TgiRouter(ranks[0].socket) as router:
        router.warmup()
        assert_expected(router, expected_cases(folder))


@pytest.mark.gpu
@pytest.mark.parametrize("folder", ["awq-gemm", "gptq-4bit-actorder"])
def test_two_ranks_that_share_a_gpu(folder):
    with group(folder, 2, *ON_GPU) as ranks, TgiRouter(ranks[0].socket) as router:
        router.warmup()
        assert router.stub.Info(tgi_pb2.InfoRequest()).device_type == "cuda"
        assert_expected(router, expected_cases(folder), "float16")


@pytest.mark.parametrize("folder", ["base-bf16", "awq-gemm"])
def test_an_adapter_with_offload(folder):
    file = "expected.json" if folder == "base-bf16" else f"expected-{folder}.json"
    flags = [f"--lora-adapters=parrot={CHECKPOINTS / 'lora-adapter'}", "--cpu-offload=1GiB"]
    with group(folder, 2, *flags) as ranks, TgiRouter(ranks[0].socket) as router:
        router.warmup()
        assert_expected(router, expected_cases("lora-adapter", file), adapter_id="parrot")


def test_an_adapter_under_fp8_activations():
    """Rounding moves the logprobs, but far less than the adapter does."""
    flags = [f"--lora-adapters=parrot={CHECKPOINTS / 'lora-adapter'}", "--activations=fp8"]
    cases = expected_cases("lora-adapter", "expected-awq-gemm.json")
    expected = [logprob for case in cases for logprob in case["prompt_logprobs"][1:]]

    def distance(**fields):
        requests = [router.request(case, 1, prefill_logprobs=True, **fields) for case in cases]
        prompts = (answer.generations[0].prefill_tokens for answer in router.run(*requests))
        found = [logprob for prompt in prompts for logprob in prompt.logprobs[1:]]
        return math.dist(found, expected) / len(found) ** 0.5

    with group("awq-gemm", 2, *flags) as ranks, TgiRouter(ranks[0].socket) as router:
        router.warmup()
        assert 0.01 < distance(adapter_id="parrot") < distance() / 10


def test_every_rank_fetches_its_part_of_an_evicted_prefix():
    case, pages = expected_cases("awq-gemm")[2], Addresses()
    pages.port = free_port()
    flags = ["--host-kv=1MiB", "--max-kv-tokens=272", f"--metrics-port={pages.port}"]
    with group("awq-gemm", 2, *flags) as ranks, TgiRouter(ranks[0].socket) as router:
        for cut in (0, 3, 6, 9, 0):
            request = router.request(case, 4, truncate=len(case["prompt_ids"]) - cut)
            request.ClearField("blocks")
            request.ClearField("slots")
            (answer,) = router.run(request)
        assert pages.metric("shard_host_kv_hit_tokens_total") == 112
        assert_logprobs_close(answer.logprobs, case["greedy_logprobs"][:4], "float32")


def test_options_and_drafts_give_what_one_rank_does():
    def answers(size):
        cases = expected_cases("awq-gemm")
        sampled = {"do_sample": True, "temperature": 1.5, "seed": 7, "repetition_penalty": 1.2}
        grammar = {"grammar": "[0-9]{40}", "grammar_type": tgi_pb2.GRAMMAR_TYPE_REGEX}
        with (
            group("awq-gemm", size, "--speculate=2") as ranks,
            TgiRouter(ranks[0].socket) as router,
        ):
            requests = [
                router.request(cases[0], top_n_tokens=3, **sampled),
                router.request(cases[1], 8, watermark=True, **grammar),
                router.request(cases[2]),
            ]
            for request in requests:
                request.ClearField("blocks")  # The shard then finds blocks with room for drafts.
                request.ClearField("slots")
            return router.run(*requests)

    alone, split = answers(1), answers(2)
    assert [answer.ids for answer in split] == [answer.ids for answer in alone]
    assert [len(answer.ids) for answer in split] == [24, 8, 24]
    assert split[1].text.isdigit()


@on_each_device
def test_a_model_drafts_for_itself_on_two_ranks_and_is_never_wrong(device, dtype):
    pages = Addresses()
    pages.port = free_port()
    flags = [f"--draft={CHECKPOINTS / 'awq-gemm'}", f"--metrics-port={pages.port}"]
    flags += [*ON_GPU, f"--dtype={dtype}"] * (device == "cuda")
    with group("awq-gemm", 2, *flags) as ranks, TgiRouter(ranks[0].socket) as router:
        assert router.stub.Info(tgi_pb2.InfoRequest()).speculate == 7
        assert_expected(router, expected_cases("awq-gemm"), dtype)
        checked = pages.metric("shard_draft_tokens_total")
        assert pages.metric("shard_accepted_draft_tokens_total") == checked > 0


def test_the_rank_with_the_least_memory_sets_the_limit():
    def pool(*budgets):
        flags = {rank: [f"--max-memory={budget}"] for rank, budget in enumerate(budgets)}
        with (
            group("awq-gemm", 2, "--max-kv-tokens=1000000", own_flags=flags) as ranks,
            TgiRouter(ranks[0].socket) as router,
        ):
            tokens = router.warmup().max_supported_total_tokens
            last = tokens // 16 - 1
            case = expected_cases("awq-gemm")[0]
            (answer,) = router.run(router.request(case, 4, prefix=[last]))
            assert answer.ids == case["greedy_ids"][:4]
            return tokens

    assert pool("200MiB", "48MiB") == pytest.approx(pool("48MiB", "48MiB"), rel=0.01)


def test_a_rank_that_does_not_fit_is_named_by_all():
    with group("awq-gemm", 2, own_flags={1: ["--max-memory=1MiB"]}, wait=False) as ranks:
        for rank in ranks:
            assert rank.status() == 1
            assert re.search(r"budget of rank 1.*--max-memory \d+MiB", rank.stderr, re.DOTALL)
            assert "Traceback" not in rank.stderr
