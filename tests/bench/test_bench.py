"""The benchmark's arithmetic, its checks, and one short run of the command."""

import asyncio
import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from router_client import Limits, Router, ShardClient, StreamRouter, Tokenizer
from shard.bench.cases import Case, random_prompts, select_cases
from shard.bench.checks import compare_logprobs, output_problems
from shard.bench.measure import Answer, Measurement, figure, measure
from shard.bench.report import Report
from shard.bench.session import time_cases
from shard.config import PreloadedAdapter
from shard.errors import SettingsError
from tests.compatibility.surface import bench_json, released
from tests.support.checkpoints import CHECKPOINTS
from tests.support.shards import local_shard, run_shard

CASE = Case("two", "decode", requests=2, prompt_tokens=40, steps=19, repeats=1)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_transformers(AutoTokenizer.from_pretrained(CHECKPOINTS / "awq-gemm"))


def _answer(first_id=0, **changes):
    ids = list(range(first_id, first_id + 20))
    return replace(Answer(None, ids, [-1.0] * 20, list(range(20)), characters=20), **changes)


def test_selecting_cases():
    chosen = select_cases("first-5*, decode-1", repeats=2, steps=9)
    assert [(c.name, c.repeats, c.steps) for c in chosen] == [
        ("decode-1", 2, 9),
        ("first-512", 2, 0),
    ]
    assert [case.name for case in select_cases("shared-64")] == ["decode-64", "shared-64"]
    with pytest.raises(SettingsError, match="decode-2"):
        select_cases("decode-2")


def test_prompts_have_the_stated_length_and_differ(tokenizer):
    prompts = [p for run in random_prompts(tokenizer, replace(CASE, repeats=5)) for p in run]
    assert len({prompt.text for prompt in prompts}) == 10
    assert all(prompt.ids == tokenizer.encode(prompt.text).ids[-40:] for prompt in prompts)
    assert all(len(prompt.ids) == 40 for prompt in prompts)


def test_figures():
    early, late = _answer(times=[1, 3, 3.002, 3.006, 3.007]), _answer(times=[3, 3.002, 3.006, 4])
    assert figure(replace(CASE, steps=2), [early, late]) == pytest.approx(3)
    assert figure(replace(CASE, kind="first-token"), [late]) == 3000
    assert figure(replace(CASE, kind="throughput"), [early, late]) == 40 / 4


@pytest.mark.parametrize(
    ("answers", "problem"),
    [
        ([_answer(), _answer(20)], None),
        ([_answer(), _answer(ids=[30])], "wrong number of tokens"),
        ([_answer(), _answer(20, logprobs=[math.nan])], "not finite"),
        ([_answer(characters=0), _answer(20, characters=0)], "no text"),
        ([_answer(ids=[1] * 20), _answer(ids=[2] * 20)], "hardly varies"),
        ([_answer(), _answer()], "one answer"),
        ([_answer(), _answer(20, times=list(range(1, 21)))], "not full"),
    ],
)
def test_each_fault_in_the_output_is_named(answers, problem):
    found = output_problems(CASE, Measurement("ms", [1.0], [answers], new_tokens=20))
    assert [problem in text for text in found] == ([True] if problem else [])


def test_other_weights_fail_the_comparison(tokenizer):
    async def main(shard, other):
        client, other_client = ShardClient(shard.socket), ShardClient(other.socket)
        async with Router(client, tokenizer, Limits(32)) as router:
            measurement = await measure(router, CASE, random_prompts(tokenizer, CASE))
            assert "not full" not in str(output_problems(CASE, measurement))
            same = await compare_logprobs(client, router.capacity, measurement)
        async with Router(other_client, tokenizer, Limits(32)) as router:
            return same.passed, (
                await compare_logprobs(other_client, router.capacity, measurement)
            ).passed

    with local_shard("awq-gemm") as shard, local_shard("gptq-4bit-g128") as other:
        assert asyncio.run(main(shard, other)) == (True, False)


@pytest.mark.slow
def test_fp8_activations_pass_only_the_comparison_that_allows_for_them(tokenizer):
    async def main(shard, other):
        async with Router(ShardClient(shard.socket), tokenizer, Limits(32)) as router:
            measurement = await measure(router, CASE, random_prompts(tokenizer, CASE))
        client = ShardClient(other.socket)
        async with Router(client, tokenizer, Limits(32)) as router:
            return [
                (await compare_logprobs(client, router.capacity, measurement, in_fp8=each)).passed
                for each in (False, True)
            ]

    with local_shard("awq-gemm", activations="fp8") as shard, local_shard("awq-gemm") as other:
        assert asyncio.run(main(shard, other)) == [False, True]


# Without spare steps, a client that stalls briefly reads one whole answer before the other begins.
FEATURES = [
    replace(CASE, steps=2, spare_steps=40),
    replace(CASE, name="shared", steps=2, spare_steps=40, shared_tokens=100, baseline="two"),
    Case("host", "first-token", 1, 100, 0, repeats=2, from_host=True),
    replace(CASE, name="adapted", requests=1, steps=2, adapted=True),
]


def _time_features(tokenizer, path, kind, **fields):
    async def ready(value):
        return value

    with local_shard("base-bf16", max_kv_tokens=320, max_total_tokens=200, **fields) as shard:
        process = SimpleNamespace(
            settings=shard.engine._settings,
            started=0,
            listening=lambda: ready(shard.socket),
            tokenizer=lambda: ready(tokenizer),
            start_phases=dict,
            fetched_tokens=lambda: shard.metric("shard_host_kv_hit_tokens_total"),
        )
        measured = asyncio.run(time_cases(process, kind, Limits(256), FEATURES, Report(path, [])))
    return json.loads(path.read_text())["cases"], measured


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host_kv", "problems"), [(2**22, []), (2**15, ["--host-kv did not keep the prompts"])]
)
def test_the_cases_of_the_cache_and_of_adapters(tokenizer, tmp_path, host_kv, problems):
    adapters = (PreloadedAdapter("mine", str(CHECKPOINTS / "lora-adapter")),)
    path = tmp_path / "results.json"
    cases, measured = _time_features(
        tokenizer, path, StreamRouter, host_kv=host_kv, adapters=adapters
    )
    assert [case["problems"] for case in cases.values()] == [[], [], problems, []]
    assert cases["shared"]["over_baseline"] == cases["shared"]["value"] / cases["two"]["value"]
    first, second = measured[FEATURES[1]].answers[0]
    assert (first.cached_tokens, second.cached_tokens) == (0, 96)
    second.cached_tokens = 0
    assert "more than once" in str(output_problems(FEATURES[1], measured[FEATURES[1]]))


def test_a_case_names_the_flags_that_it_lacks(tokenizer, tmp_path):
    cases, _ = _time_features(tokenizer, tmp_path / "results.json", Router, prefix_caching=False)
    assert [case.get("skipped") for case in cases.values()] == [
        None,
        "It needs --prefix-caching and --protocol nibble.",
        "It needs --host-kv and --protocol nibble.",
        "It needs 1 in --lora-adapters.",
    ]


@pytest.mark.slow
def test_the_command(tmp_path):
    done = run_shard(
        *("bench", CHECKPOINTS / "awq-gemm", "--device=cpu", "--dtype=float32"),
        *("--cases=decode-1,decode-8,first-8192", "--check=decode-*", "--steps=4", "--repeats=2"),
        *("--max-kv-tokens=8192", f"--json={tmp_path / 'results.json'}"),
    )
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert {fact for fact in released() if fact.startswith("bench ")} <= set(bench_json(results))
    assert 0 < results["start"]["listening_seconds"] < results["start"]["warm_seconds"]
    assert {"import", "load", "warmup"} <= set(results["start"]["phases"])
    assert "too long" in results["cases"].pop("first-8192")["skipped"]
    assert list(results["cases"]) == ["decode-1", "decode-8"]
    for name, case in results["cases"].items():
        assert (len(case["runs"]), case["problems"], case["logprobs"]["passed"]) == (2, [], True)
        assert f"{name:13}{case['value']:9.2f} ms a step" in done.stdout
