"""What `--activations` decides, and whole models under FP8 activations."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from shard.checkpoint import open_checkpoint
from shard.checkpoint.activations import choose_fp8_from
from shard.config import Settings
from shard.errors import SettingsError
from shard.kernels import fp8
from shard.kernels.cuda import fp8 as cuda_fp8
from shard.kernels.cuda import tiles
from shard.kernels.reference import TorchBackend
from shard.kernels.spec import BackendSpec
from shard.layers.linear import only_reader
from shard.memory.estimate import Purpose, StepSize
from shard.memory.loading import forecast
from shard.models import load_model
from tests.checkpoint.folders import LAYER, in_transformers, log_lines, write_folder
from tests.kernels.test_select import pretend_card
from tests.models.harness import load, logprobs, skip_without_fp8
from tests.support import exact
from tests.support.checkpoints import CHECKPOINTS, expected_cases
from tests.support.routers import TgiRouter
from tests.support.shards import local_shard

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
E4M3 = torch.float8_e4m3fn
FP8_LAYER = {"weight": torch.ones(16, 32).to(E4M3), "weight_scale": torch.ones(1)}
FOUR_BIT_LAYER = {"weight_packed": torch.zeros(16, 4).int(), "weight_scale": torch.ones(16, 1)}
FP8_INPUTS = {"num_bits": 8, "type": "float"}


def compressed(*inputs):
    groups = {str(index): {"input_activations": each} for index, each in enumerate(inputs)}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


@pytest.mark.parametrize(
    ("folder", "quantize", "automatic"),
    [
        ("formats/fp8-dynamic", None, True),
        ("formats/fp8-block", None, True),
        ("formats/int8-w8a8", None, False),
        ("formats/nvfp4", None, False),
        ("formats/gguf-q4_k_m", None, False),
        ("awq-gemm", None, False),
        ("experts/qwen3-moe-awq", None, False),
        ("experts/gpt-oss-mxfp4", None, False),
        ("base-bf16", "fp8", False),
    ],
)
def test_auto_takes_only_checkpoints_that_were_made_for_it(
    monkeypatch, folder, quantize, automatic
):
    pretend_card(monkeypatch, "NVIDIA L4", (8, 9))
    checkpoint = open_checkpoint(CHECKPOINTS / folder, quantize=quantize)
    with log_lines() as lines:
        found = [choose_fp8_from(flag, checkpoint, CUDA) for flag in ("16bit", "auto", "fp8")]
    assert found == [None, 512 if automatic else None, 512]
    assert ["512 tokens or more" in line for line in lines] == [True] * (1 + automatic)


@pytest.mark.parametrize(
    ("settings", "layer", "automatic"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, FP8_LAYER, True),
        ({"quant_method": "fbgemm_fp8"}, FP8_LAYER, True),
        ({"quantization": {"quant_algo": "FP8"}}, FP8_LAYER, True),
        ({"quantization": {"quant_algo": "NVFP4"}}, FP8_LAYER, False),
        (compressed({"NUM_BITS": "8", "type": "QuantizationType.FLOAT"}), FP8_LAYER, True),
        (compressed(None), FP8_LAYER, False),
        (compressed(FP8_INPUTS, None), FP8_LAYER, False),
        (compressed({"num_bits": 8, "type": "int"}), FP8_LAYER, False),
        (compressed(FP8_INPUTS), FOUR_BIT_LAYER, False),
    ],
)
def test_how_each_tool_says_so(monkeypatch, tmp_path, settings, layer, automatic):
    pretend_card(monkeypatch, "NVIDIA H200", (9, 0))
    checkpoint = open_checkpoint(write_folder(tmp_path, {LAYER: layer}, settings))
    assert bool(choose_fp8_from("auto", checkpoint, CUDA)) == automatic


def test_auto_leaves_4_bit_experts_alone_beside_fp8_matrices(monkeypatch, tmp_path):
    pretend_card(monkeypatch, "NVIDIA H200", (9, 0))
    layers = {LAYER: FP8_LAYER, "model.layers.0.mlp.experts.0.down_proj": FOUR_BIT_LAYER}
    checkpoint = open_checkpoint(write_folder(tmp_path, layers, compressed(FP8_INPUTS)))
    assert not choose_fp8_from("auto", checkpoint, CUDA)


@pytest.mark.parametrize(
    ("folder", "capability", "cause"),
    [
        ("formats/fp8-dynamic", (8, 6), "Card has no FP8 tensor cores.* 8.9"),
        ("base-bf16", (9, 0), "dense, and would need --quantize"),
    ],
)
def test_where_it_cannot_apply_fp8_is_refused_and_auto_is_not(
    monkeypatch, folder, capability, cause
):
    pretend_card(monkeypatch, "Card", capability)
    checkpoint = open_checkpoint(CHECKPOINTS / folder)
    with pytest.raises(SettingsError, match=cause):
        choose_fp8_from("fp8", checkpoint, CUDA)
    assert not choose_fp8_from("auto", checkpoint, CUDA)


@pytest.mark.slow
def test_a_cpu_rounds_to_fp8_only_when_told_to(monkeypatch):
    def served(flag):
        with (
            log_lines("WARNING") as lines,
            local_shard("formats/fp8-dynamic", activations=flag) as shard,
            TgiRouter(shard.socket) as router,
        ):
            router.warmup()
            (answer,) = router.run(router.request(expected_cases("formats/fp8-dynamic")[0]))
        return answer.logprobs[0], " ".join(lines)

    (plain, _), (rounded, warnings) = served("auto"), served("fp8")
    assert 1e-4 < abs(plain - rounded) < 0.3
    assert "no faster" in warnings and "FP8 activations need" not in warnings
    monkeypatch.setitem(fp8.FEWEST_TOKENS, "cpu", 100_000)
    unrounded, warnings = served("fp8")
    assert unrounded == plain and "FP8 activations need steps of 100000" in warnings


@pytest.mark.slow
def test_a_model_follows_transformers_with_each_token_rounded():
    """One value that rounds the other way changes all that follows, so only most must agree."""

    def in_fp8(weight, weight_scales, x):
        scales = x.abs().amax(-1, keepdim=True) / 448
        sums = (x / scales).to(E4M3).float() @ weight.float().T
        return sums.bfloat16() * scales * weight_scales.T

    folder = CHECKPOINTS / "formats/fp8-dynamic"
    checkpoint, stored = open_checkpoint(folder), load_file(folder / "model.safetensors")
    reference = in_transformers(checkpoint).requires_grad_(False)
    for name, module in reference.named_modules():
        if f"{name}.weight_scale" in stored:
            module.forward = partial(
                in_fp8, stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
            )
    model = load_model(checkpoint, TorchBackend("cpu", torch.float32, fp8_from=1))
    prompts = torch.arange(5, 85).view(10, 8)
    expected = reference(prompts).logits.log_softmax(-1)
    assert (torch.stack(logprobs(model, prompts.tolist())) - expected).abs().median() < 1e-4
    assert (torch.stack(logprobs(load(folder), prompts.tolist())) - expected).abs().median() > 1e-2


@pytest.mark.slow
def test_a_model_whose_experts_alone_are_quantized_gets_it():
    folder, prompts = CHECKPOINTS / "experts/gpt-oss-mxfp4", [list(range(5, 25))]
    model = load_model(open_checkpoint(folder), TorchBackend("cpu", torch.float32, fp8_from=1))
    (found,), (expected,) = logprobs(model, prompts), logprobs(load(folder), prompts)
    assert 1e-3 < (found - expected).abs().median() < 0.2


def test_what_an_adapter_reads_is_not_quantized_ahead():
    layer = load(CHECKPOINTS / "awq-gemm").layers[0]
    makers = layer.attention_norm, layer.mlp_norm, layer.mlp.up
    for maker, reader in zip(
        makers, (layer.attention.qkv, layer.mlp.up, layer.mlp.down), strict=True
    ):
        assert only_reader(maker.feeds) is reader.weights[0]
        reader.correction = lambda x, slots, addend: addend
        assert only_reader(maker.feeds) is None


def test_the_plan_knows_the_size_of_a_packed_matrix():
    weight = exact.random_weight(144, 256, group_size=256)
    for kernels, packed in (
        ("torch", TorchBackend(CPU, torch.bfloat16, fp8_from=1).pack(weight)),
        ("sm90", cuda_fp8.with_channel_scales(tiles.pack(weight, CPU), weight)),
    ):
        spec = BackendSpec("cpu", torch.bfloat16, kernels, fp8_from=1)
        assert spec.packed_bytes(weight) == sum(tensor.nbytes for tensor in packed.tensors)


def test_the_plan_for_hopper_counts_the_room_to_unpack(monkeypatch):
    pretend_card(monkeypatch, "NVIDIA H200", (9, 0))

    def scratch(flag):
        folder = str(CHECKPOINTS / "formats/fp8-dynamic")
        settings = Settings(folder, device="cuda", max_memory=8 << 30, activations=flag)
        footprint = forecast(settings).shares[0].footprint
        return footprint.scratch(settings, StepSize(2048, 1, 1), 2048), footprint.largest_packed

    (plain, largest), (quantized, _) = scratch("16bit"), scratch("auto")
    assert quantized[Purpose.WORKSPACE] - plain[Purpose.WORKSPACE] == 2 * largest
    assert quantized[Purpose.ACTIVATIONS] > plain[Purpose.ACTIVATIONS]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_by_default_an_fp8_checkpoint_gets_it_on_a_gpu(dtype):
    skip_without_fp8("cuda:0")
    folder, default = "formats/fp8-dynamic", Settings.activations
    case = expected_cases(folder)[-1]
    with (
        local_shard(folder, device="cuda", dtype=dtype, activations=default) as shard,
        TgiRouter(shard.socket) as router,
    ):
        router.warmup()
        answers = router.run(*(router.request(case, prefill_logprobs=True) for _ in range(6)))
        assert shard.engine._runner.model.backend.fp8_from == 512
    for answer in answers:
        assert answer.ids[0] == case["greedy_ids"][0]
        assert answer.logprobs[0] == pytest.approx(case["greedy_logprobs"][0], abs=0.3)
