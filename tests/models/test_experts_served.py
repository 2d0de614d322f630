"""The toys with experts, through the socket."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from shard.kernels import fp8
from tests.adapters.harness import AdapterRouter, RandomAdapter, assert_answers_like
from tests.distributed.harness import group
from tests.distributed.test_answers import assert_expected
from tests.models.harness import skip_without_fp8
from tests.rpc.test_answers import shards
from tests.support.checkpoints import EXPERT_FOLDERS, assert_logprobs_close, expected_cases
from tests.support.routers import LoraxRouter, TgiRouter, error_of
from tests.support.shards import local_shard, wait_until

DENSE = "experts/qwen3-moe-bf16"


@pytest.mark.slow
@pytest.mark.parametrize("target", shards(EXPERT_FOLDERS))
def test_a_toy_matches_its_answers(target):
    folder, device, dtype = target
    with (
        local_shard(folder, device=device, dtype=dtype) as shard,
        TgiRouter(shard.socket) as router,
    ):
        router.warmup()
        assert_expected(router, expected_cases(folder), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "dtype"),
    [
        ("experts/gpt-oss-mxfp4", "float32"),
        ("experts/qwen2-moe-bf16", "float32"),
        pytest.param("experts/gpt-oss-mxfp4", "bfloat16", marks=pytest.mark.gpu),
        pytest.param("experts/glm4-moe-bf16", "float16", marks=pytest.mark.gpu),
    ],
)
def test_two_ranks(folder, dtype):
    flags = ["--device=cuda", f"--dtype={dtype}", "--max-memory=2560MiB"] * (dtype != "float32")
    with group(folder, 2, *flags) as ranks, TgiRouter(ranks[0].socket) as router:
        router.warmup()
        assert_expected(router, expected_cases(folder), dtype)


@pytest.mark.parametrize("target", shards([DENSE])[:2])
def test_drafts_cached_prefixes_and_a_cache_of_experts(target):
    folder, device, dtype = target
    settings = {"device": device, "dtype": dtype, "speculate": 3, "cpu_offload": 150_000}
    with local_shard(folder, **settings) as shard, TgiRouter(shard.socket) as router:
        router.warmup()
        cases = expected_cases(folder)
        for _ in range(2):
            answers = router.run(*map(router.request, cases))
            for answer, case in zip(answers, cases, strict=True):
                assert answer.ids == case["greedy_ids"]
                assert_logprobs_close(answer.logprobs, case["greedy_logprobs"], dtype)
        assert shard.metric("shard_prefix_hit_tokens_total") > 0
        assert shard.metric("shard_draft_tokens_total") > 0
        wait_until(lambda: shard.metric("shard_expert_misses_total") > 0)
        assert shard.metric("shard_expert_misses_total") < shard.metric("shard_expert_uses_total")
        assert 1 <= shard.metric("shard_expert_imbalance_ratio", layer="1") <= 4
        assert shard.metric("shard_memory_bytes", purpose="expert_cache") > 0


@pytest.mark.slow
@pytest.mark.parametrize("target", shards(["experts/gpt-oss-mxfp4", DENSE]))
def test_fp8_activations_move_the_logprobs_a_little_with_and_without_a_graph(target, monkeypatch):
    def note(*arguments):
        answers.append(suits_experts(*arguments))
        return answers[-1]

    def served(**settings):
        """The logprobs of long prompts, and those of their first tokens in a step of its own."""
        with (
            local_shard(folder, device=device, dtype=dtype, **sizes, **settings) as shard,
            LoraxRouter(shard.socket) as router,
        ):
            router.warmup(max_prefill_tokens=1024)
            scored, plain = (
                router.run(*(router.request(case, 1, prefill_logprobs=score) for _ in range(4)))[0]
                for score in (True, False)
            )
        return torch.tensor(scored.generations[0].prefill_tokens.logprobs[1:]), plain.logprobs

    folder, device, dtype = target
    if device == "cuda":
        skip_without_fp8("cuda:0")
    case = {"prompt_ids": (expected_cases(folder)[2]["prompt_ids"] * 2)[:180]}
    answers, suits_experts = [], fp8.suits_experts
    sizes = {"max_prefill_tokens": 1024, "max_batch_size": 4, "prefix_caching": False}
    sizes["quantize"] = "fp8" if folder == DENSE else None
    monkeypatch.setattr(fp8, "suits_experts", note)
    unrounded, _ = served(activations="16bit", cuda_graphs=False)
    assert not any(answers)
    rounded, first = served(activations="fp8", cuda_graphs=False)
    assert any(answers) and 0 < (rounded - unrounded).abs().mean() < 0.3
    if device == "cuda":
        assert served(activations="fp8")[1] == pytest.approx(first, abs=0.02)


def test_an_adapter_may_change_attention_but_not_the_experts(tmp_path):
    adapter = RandomAdapter(tmp_path, DENSE, target_modules=["q_proj", "v_proj", "o_proj"])
    case = expected_cases(DENSE)[0]
    with local_shard(DENSE, adapter_memory=1 << 20) as shard, AdapterRouter(shard.socket) as lorax:
        lorax.warmup()
        lorax.load(1, adapter.path)
        assert_answers_like(adapter.model, case, *lorax.ask(case, 1))

        copy = tmp_path / "with-experts"
        adapter.model.save_pretrained(copy)
        tensors = load_file(adapter.path / "adapter_model.safetensors")
        name = "base_model.model.model.layers.0.mlp.experts.3.up_proj.lora_A.weight"
        save_file(tensors | {name: torch.ones(8, 128)}, copy / "adapter_model.safetensors")
        assert "adapts routed experts" in error_of(lorax.download, copy).details()
