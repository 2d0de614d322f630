"""Plans for the 8B and 70B shapes, from headers alone, and the advice when they do not fit."""

import json
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

from shard.cli import create_app
from shard.config import Settings, parse_size
from shard.errors import BudgetError, SettingsError
from shard.kernels.batch import BLOCK_SIZE
from shard.memory import Planner, Purpose, Wanted, forecast
from shard.memory.budget import Budget
from shard.memory.plan import Share, choose_offload, spread
from shard.models import model_spec
from shard.sizes import GIB, MIB
from tests.support.checkpoints import CHECKPOINTS
from tests.support.shards import local_shard

H100 = 81090 * MIB
KV_PER_TOKEN = 32 * 2 * 8 * 128 * 2


@pytest.fixture(scope="module")
def planner_for(hollow_8b):
    """A planner for the 8B shape, with one rank for each budget."""
    footprint = forecast(Settings(str(hollow_8b), max_memory=H100)).share.footprint

    def make(*budgets, **flags):
        settings = Settings("8b", world_size=len(budgets), **flags)
        shares = [
            Share(footprint, Budget(size, "--max-memory", H100, runtime=GIB)) for size in budgets
        ]
        chosen = [choose_offload(share, settings, Wanted.expected(settings)) for share in shares]
        return Planner(settings, chosen)

    return make


def test_a_whole_card_goes_to_kv(planner_for, hollow_8b):
    plan = planner_for(H100).plan(Wanted(4096))
    files = (hollow_8b / "model.safetensors").stat().st_size
    assert files < plan.bytes[Purpose.WEIGHTS] < 1.03 * files
    assert plan.bytes[Purpose.KV] == plan.limits.kv_tokens * KV_PER_TOKEN
    assert plan.bytes[Purpose.KV] >= 0.95 * (H100 - plan.bytes[Purpose.WEIGHTS])
    assert plan.limits.max_total_tokens == 131072


@pytest.mark.parametrize("dtype", ["fp8_e4m3fn", "fp8_e5m2"])
def test_fp8_doubles_the_pool(planner_for, dtype):
    plain, fp8 = (planner_for(H100, kv_cache_dtype=d).plan(Wanted()) for d in ("auto", dtype))
    assert fp8.limits.kv_tokens == pytest.approx(2 * plain.limits.kv_tokens, abs=BLOCK_SIZE)
    assert str(fp8.kv_dtype) == "torch.float8" + dtype.removeprefix("fp8")


@pytest.mark.parametrize(
    ("model_type", "layers", "kv_heads", "window", "gain"),
    [("gemma3_text", 62, 16, 1024, 4), ("gpt_oss", 24, 8, 128, 1.9)],
)
def test_windows_leave_room_for_more_of_long_requests(
    planner_for, model_type, layers, kv_heads, window, gain
):
    """The layers of Gemma 3 27B and of gpt-oss-20b, with 25 GiB for their keys and values."""
    sizes = {"num_hidden_layers": layers, "num_attention_heads": 32, "head_dim": 128}
    sizes |= {"num_key_value_heads": kv_heads, "max_position_embeddings": 131072}
    planner = planner_for(34 * GIB)

    def plan(wanted, **changes):
        spec = model_spec(AutoConfig.for_model(model_type, **sizes, **changes))
        share = replace(planner.share, footprint=replace(planner.share.footprint, spec=spec))
        return replace(planner, shares=[share]).plan(wanted)

    without = plan(Wanted(), layer_types=["full_attention"] * layers).limits.kv_tokens
    long, short = (plan(Wanted(256, None, n), sliding_window=window) for n in (None, window))
    assert long.limits.kv_tokens > gain * without
    assert long.limits.max_total_tokens == 131072
    assert sum(long.bytes.values()) <= 34 * GIB
    assert 0.85 * without < short.limits.kv_tokens <= without


@pytest.mark.parametrize(
    ("shape", "ranks", "flags", "tokens"),
    [
        ("8b", 1, {}, 640),
        ("8b", 2, {}, 1237),
        ("8b", 1, {"activations": "fp8"}, 2048),
        ("8b", 1, {"activations": "fp8", "cpu_offload": GIB}, 640),
        ("70b", 1, {"activations": "fp8"}, 640),
    ],
)
def test_longer_prompts_are_graphs_where_launches_outlast_them(
    request, shape, ranks, flags, tokens
):
    folder = str(request.getfixturevalue(f"hollow_{shape}"))
    settings = Settings(folder, max_memory=H100, world_size=ranks, **flags)
    assert forecast(settings).plan(Wanted()).limits.graphed_tokens == tokens


def test_the_plan_counts_longer_graphs(hollow_8b):
    plain, fp8 = (
        forecast(Settings(str(hollow_8b), max_memory=H100, activations=flag)).plan(Wanted()).bytes
        for flag in ("16bit", "fp8")
    )
    inputs_of_the_gate = (2048 - 640) * 2 * 14336 * 2
    assert fp8[Purpose.GRAPHS] - plain[Purpose.GRAPHS] > 1.5 * inputs_of_the_gate


def test_a_token_is_multiplied_only_by_the_experts_that_it_chooses():
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=2, vocab_size=16)
    with torch.device("meta"):
        layer = AutoModelForCausalLM.from_config(config).model.layers[0]
    attention, experts = (
        sum(each.numel() for each in part.parameters() if each.ndim > 1)
        for part in (layer.self_attn, layer.mlp.experts)
    )
    chosen = config.num_experts_per_tok / config.num_experts
    assert model_spec(config).products_per_layer == attention + chosen * experts


def test_a_long_prefill_takes_no_more_memory_than_a_short_one(planner_for):
    short, long = (planner_for(H100).plan(w) for w in (Wanted(256), Wanted(131072, 131071)))
    assert long.bytes == short.bytes
    assert long.limits.step_tokens < 10_000


def test_unset_limits_follow_the_pool(planner_for):
    limits = planner_for(10 * GIB).plan(Wanted(4096)).limits
    assert limits.max_total_tokens == limits.kv_tokens - BLOCK_SIZE + 1 < 131072
    assert limits.max_input_tokens == limits.max_total_tokens - 1
    unchunked = planner_for(10 * GIB, chunked_prefill=False).plan(Wanted(4096)).limits
    assert unchunked.max_input_tokens == 4096


def test_the_largest_limit_that_fits_is_the_one_named(planner_for):
    planner = planner_for(10 * GIB)
    with pytest.raises(BudgetError) as refusal:
        planner.plan(Wanted(4096, None, 131072))
    largest = int(re.search(r"--max-total-tokens (\d+)", str(refusal.value))[1])
    assert planner.plan(Wanted(4096, None, largest)).limits.max_total_tokens == largest
    with pytest.raises(BudgetError):
        planner.plan(Wanted(4096, None, largest + 1))


def test_weights_that_fill_the_card_are_not_blamed_on_a_limit(planner_for):
    with pytest.raises(BudgetError) as refusal:
        planner_for(5 * GIB).plan(Wanted(256))
    message = str(refusal.value)
    for line in ("weights +5.47 GiB", "activations", "kv +32.00 MiB", "budget +5.00 GiB"):
        assert re.search(line, message)
    assert "-tokens" not in message


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (Wanted(4096, None, 131073), "--max-total-tokens is 131073; it must be 2 to 131072"),
        (Wanted(4096, 131072), "--max-input-tokens is 131072; it must be 1 to 131071"),
        (Wanted(4096, 100, 100), "--max-input-tokens is 100; it must be 1 to 99"),
        (Wanted(0), "--max-batch-prefill-tokens is 0"),
    ],
)
def test_limits_that_no_memory_would_allow(planner_for, wanted, words):
    with pytest.raises(SettingsError, match=words):
        planner_for(H100).plan(wanted)


def test_unequal_ranks_all_take_the_smallest_limits(planner_for):
    planner = planner_for(20 * GIB, 9 * GIB)
    plans = [
        replace(planner, settings=replace(planner.settings, rank=rank)).plan(Wanted(4096))
        for rank in range(2)
    ]
    assert plans[0].limits == plans[1].limits == planner_for(9 * GIB, 9 * GIB).plan(Wanted()).limits
    with pytest.raises(BudgetError, match="budget of rank 1"):
        planner.plan(Wanted(4096, None, 50_000))


def test_a_token_cap_shrinks_the_allocation(planner_for):
    planner = planner_for(H100, max_kv_tokens=5000)
    plan = planner.plan(Wanted(4096))
    assert plan.bytes[Purpose.KV] == 4992 * KV_PER_TOKEN
    with pytest.raises(SettingsError, match="--max-kv-tokens 8208"):
        planner.plan(Wanted(4096, None, 8192))


def test_host_kv_costs_the_device_two_buffers(planner_for):
    without, plan = (planner_for(H100, host_kv=n).plan(Wanted()) for n in (0, 32 * GIB + 5))
    assert plan.host_kv == plan.limits.host_kv_tokens * KV_PER_TOKEN == 32 * GIB
    assert plan.bytes[Purpose.SWAP_BUFFERS] == without.bytes[Purpose.KV] - plan.bytes[Purpose.KV]
    assert plan.bytes[Purpose.SWAP_BUFFERS] == 128 * MIB
    assert "32.00 GiB of host memory keep 262144 tokens" in plan.table()


def test_host_kv_that_cannot_work_is_refused(planner_for, hollow_8b):
    with pytest.raises(SettingsError, match=r"--host-kv is 32 B, .* take 2\.00 MiB"):
        planner_for(H100, host_kv=32).plan(Wanted())
    with pytest.raises(SettingsError, match="--no-prefix-caching"):
        planner_for(H100, host_kv=GIB, prefix_caching=False)
    with pytest.raises(BudgetError, match=r"--host-kv needs 2097152\.00 GiB of host memory"):
        forecast(Settings(str(hollow_8b), device="cpu", host_kv=2**50, world_size=2))


def apply(remedy, budget, flags, wanted):
    """What a user would do with one line of advice."""
    for flag, value in re.findall(r"--(\S+) (\S+)", remedy):
        name = flag.replace("-batch", "").replace("-", "_")
        if name == "max_memory":
            budget = parse_size(value)
        elif name.endswith("tokens"):
            wanted = replace(wanted, **{name: int(value)})
        else:
            flags = flags | {name: parse_size(value) if name == "cpu_offload" else value}
    return budget, flags, wanted


@given(
    budget=st.integers(2 * 1024, 30 * 1024).map(lambda mib: mib * MIB),
    prefill=st.integers(1, 40_000),
    total=st.none() | st.integers(2, 131072),
    set_input=st.booleans(),
    speculate=st.sampled_from([0, 3]),
    adapters=st.sampled_from([0, 0.1]),
)
def test_a_plan_suits_the_router_or_every_remedy_does(
    planner_for, budget, prefill, total, set_input, speculate, adapters
):
    flags = {"speculate": speculate, "adapter_memory_fraction": adapters}
    attempts = [(budget, flags, Wanted(prefill, total - 1 if total and set_input else None, total))]
    try:
        planner_for(budget, **flags).plan(attempts[0][2])
    except BudgetError as refusal:
        remedies = str(refusal).split("Any one of these fits:\n")[1].splitlines()
        attempts = [apply(remedy, *attempts[0]) for remedy in remedies]
    for size, flags, wanted in attempts:
        plan = planner_for(size, **flags).plan(wanted)
        limits = plan.limits
        assert sum(plan.bytes.values()) <= size
        assert limits.max_input_tokens < limits.max_total_tokens
        assert limits.max_total_tokens + speculate - 1 <= limits.kv_tokens - BLOCK_SIZE
        assert wanted.max_prefill_tokens <= limits.kv_tokens
        assert wanted.max_input_tokens in (None, limits.max_input_tokens)
        assert wanted.max_total_tokens in (None, limits.max_total_tokens)


def test_auto_offloads_the_fewest_layers_that_fit(planner_for):
    assert planner_for(H100, cpu_offload="auto").plan(Wanted(4096)).offloaded == 0
    planner = planner_for(4 * GIB, cpu_offload="auto")
    assert planner.plan(Wanted(4096)).offloaded > 3 * GIB
    fewer = replace(planner.share, offloaded=planner.share.offloaded[1:])
    with pytest.raises(BudgetError):
        replace(planner, shares=[fewer]).plan(Wanted(4096))


def test_the_70b_shape_fits_24_gib(hollow_70b):
    planner = forecast(Settings(str(hollow_70b), max_memory=24 * GIB, cpu_offload="auto"))
    assert 15 * GIB < planner.plan(Wanted(4096)).offloaded < 20 * GIB


@pytest.mark.parametrize("size", [300 * MIB, 2 * GIB, 4 * GIB])
def test_a_size_is_met_to_the_next_layer(planner_for, size):
    share = planner_for(H100, cpu_offload=size).share
    assert size <= share.offloaded_bytes < size + share.footprint.layers[0]


@given(st.integers(1, 130).flatmap(lambda n: st.tuples(st.integers(1, n), st.just(n))))
def test_offloaded_layers_are_spread_evenly(sizes):
    count, layers = sizes
    chosen = spread(count, layers)
    gaps = {after - before for before, after in zip((-1, *chosen), chosen, strict=False)}
    assert len(chosen) == count and chosen[-1] < layers
    assert min(gaps) >= 1 and max(gaps) - min(gaps) <= 1


def shard_plan(model, *flags):
    result = CliRunner().invoke(create_app(), ["plan", str(model), *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_command_needs_no_gpu_and_splits_over_ranks(hollow_8b):
    one, two = (
        json.loads(shard_plan(hollow_8b, "--max-memory=24GiB", f"--num-shard={n}", "--json"))
        for n in (1, 2)
    )
    assert one["device"] == "cuda"
    assert one["kv_tokens"] * KV_PER_TOKEN == one["bytes"]["kv"]
    assert two["kv_tokens"] * KV_PER_TOKEN == 2 * two["bytes"]["kv"]
    assert two["bytes"]["weights"] == pytest.approx(one["bytes"]["weights"] / 2, rel=0.02)
    assert f"holds {one['kv_tokens']} tokens" in shard_plan(hollow_8b, "--max-memory=24GiB")


def test_the_command_says_which_path_a_model_takes():
    fused, general = (CHECKPOINTS / "families" / name for name in ("gptj-gptq", "opt-awq"))
    assert "runs on fused layers" in shard_plan(fused, "--max-memory=4GiB")
    assert "runs on transformers' own code" in shard_plan(general, "--max-memory=4GiB")
    assert json.loads(shard_plan(general, "--max-memory=4GiB", "--json"))["fused"] is False


def test_the_command_says_what_warmup_and_the_metrics_then_do():
    flags = ["--max-memory=96MiB", "--device=cpu", "--dtype=float32", "--max-batch-size=16"]
    plan = json.loads(shard_plan(CHECKPOINTS / "gptq-4bit-actorder", *flags, "--json"))
    with local_shard("gptq-4bit-actorder", max_memory=96 * MIB, max_kv_tokens=None) as shard:
        assert shard.engine.warmup(Wanted(512, 100, 200)).kv_tokens == plan["kv_tokens"]
        for purpose, size in plan["bytes"].items():
            assert shard.metric("shard_memory_bytes", purpose=purpose) == size
