"""Checkpoints with odd shapes, mixed precision, and tensors that are missing or surplus."""

import pytest
import torch

from shard.checkpoint import open_checkpoint
from shard.config import Settings
from shard.errors import CheckpointError, SettingsError
from shard.kernels.cuda.bindings import Bindings
from shard.memory import forecast
from shard.models import choose_dtype
from tests.checkpoint.folders import log_lines
from tests.kernels.test_select import pretend_card
from tests.models.harness import load, load_on_gpu, logprobs
from tests.models.toys import SEQUENCES, Packing, assert_close, make_toy
from tests.support.checkpoints import CHECKPOINTS

ORDERS = {"q_proj": 1, "k_proj": 2, "v_proj": 3, "gate_proj": 4, "up_proj": 5, "down_proj": 6}
MIXED = {
    "q_proj": Packing(bits=8),
    "k_proj": Packing(),
    "o_proj": Packing(bits=2, group_size=32),
    "up_proj": Packing(),
    "down_proj": Packing(shuffle=1),
}


def by_projection(table):
    return lambda name: table.get(name.rpartition(".")[2])


PACKINGS = {
    "act-order": Packing(shuffle=1),
    "an order for each": by_projection({k: Packing(shuffle=seed) for k, seed in ORDERS.items()}),
    "mixed bits and dense": by_projection(MIXED),
    "quantized head": lambda name: Packing(bits=8 if name == "lm_head" else 4),
}


def check(toy, dtype=torch.float32):
    assert_close(logprobs(load(toy.folder, dtype), SEQUENCES), toy.expected(), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("packing", PACKINGS)
def test_layers_may_be_packed_differently(tmp_path, packing, dtype):
    check(make_toy(tmp_path, "llama", PACKINGS[packing], vocab_size=216), dtype)


@pytest.mark.gpu
@pytest.mark.usefixtures("card")
@pytest.mark.parametrize("packing", PACKINGS)
def test_layers_may_be_packed_differently_on_the_gpu(tmp_path, packing):
    toy = make_toy(tmp_path, "llama", PACKINGS[packing], vocab_size=216)
    model = load_on_gpu(toy.folder, torch.float16)
    assert_close(logprobs(model, SEQUENCES), toy.expected(), torch.float16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("group_size", [32, 64, 128, -1])
def test_sizes_need_not_suit_a_tile(tmp_path, group_size, dtype):
    packing = Packing(group_size=group_size)
    check(make_toy(tmp_path, "llama", packing, hidden_size=192, intermediate_size=200), dtype)


def test_neighbours_of_one_format_stay_fused():
    """This file's first layer has q and up in 5 bits, and k, v and gate in 4."""
    layer = load(CHECKPOINTS / "formats/gguf-q4_k_m").layers[0]
    qkv, gate_up = layer.attention.qkv, layer.mlp.up
    assert [weight.shape[0] for weight in qkv.weights] == [256, 128 + 128]
    assert [qkv.weight_of(part).format.bits for part in qkv.parts] == [5, 4, 4]
    assert [gate_up.weight_of(part).format.bits for part in gate_up.parts] == [4, 5]


def test_harmless_extra_tensors_are_ignored(tmp_path):
    extras = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32),
        "model.layers.0.mlp.up_proj.bias": torch.zeros(192),
    }
    toy = make_toy(tmp_path, "mistral", Packing())
    toy.edit_tensors(lambda tensors: tensors.update(extras))
    check(toy)


@pytest.mark.parametrize(
    ("family", "missing"),
    [
        ("llama", "model.layers.1.mlp.down_proj.scales"),
        ("llama", "model.norm.weight"),
        ("llama", "lm_head.weight"),
        ("qwen2", "model.layers.0.self_attn.k_proj.bias"),
        ("gpt2", "transformer.h.1.ln_2.bias"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, family, missing):
    toy = make_toy(tmp_path, family, Packing())
    toy.edit_tensors(lambda tensors: tensors.pop(missing))
    with pytest.raises(CheckpointError, match=missing):
        load(toy.folder)


def test_a_misshapen_tensor_is_named_with_the_shape_expected(tmp_path):
    toy = make_toy(tmp_path)
    toy.edit_config(intermediate_size=256)
    with pytest.raises(CheckpointError, match=r"gate_proj.*256, 128"):
        load(toy.folder)


@pytest.mark.parametrize(
    "kept", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]]
)
def test_a_tied_table_loads_under_either_name_and_is_held_once(tmp_path, kept):
    def store(tensors):
        table = tensors.pop("model.embed_tokens.weight")
        tensors.update({f"{name}.weight": table.clone() for name in kept})

    toy = make_toy(tmp_path, tie_word_embeddings=True)
    toy.edit_tensors(store)
    check(toy)
    model = load(toy.folder)
    assert model.head.weight is model.embedding.table


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_head_that_was_trained_apart_overrules_the_config(tmp_path, family):
    toy = make_toy(tmp_path, family, tie_word_embeddings=False)
    head = toy.reference.lm_head.weight
    head[:-1] = toy.reference.get_input_embeddings().weight[:-1]  # only an added token differs
    toy.reference.save_pretrained(tmp_path)
    toy.edit_config(tie_word_embeddings=True)
    check(toy)


def test_quantizing_at_load_leaves_what_is_outside_the_blocks(tmp_path):
    model = load(make_toy(tmp_path, "opt").folder, quantize="int4")
    dense = {each.parts[0].name for each in model.projections if torch.is_tensor(each.weights[0])}
    assert dense == {"model.decoder.project_in", "model.decoder.project_out"}


def test_the_log_names_the_kernel_of_each_layer(tmp_path):
    def packing(name):
        return None if name == "lm_head" else Packing(8 if "1.mlp.up_proj" in name else 4)

    toy = make_toy(tmp_path, "llama", packing, num_hidden_layers=4)
    with log_lines() as lines:
        load(toy.folder, torch.bfloat16)
    fast, slow, dense, unfused = lines[-4:]
    assert fast.startswith("4 bits in groups of 64, by torch's int4 product: self_attn.q_proj, ")
    assert fast.endswith("mlp.down_proj in layers 0-3; mlp.up_proj in layers 0, 2-3")
    assert slow.startswith("8 bits in groups of 64, by unpacking")
    assert slow.endswith(": mlp.up_proj in layers 1")
    assert dense == "Dense, by torch's matmul: the output head"
    assert unfused.endswith("differ: mlp.gate_proj, mlp.up_proj in layers 1")


@pytest.mark.parametrize("family", ["qwen2", "opt"])
def test_files_saved_from_the_trunk_alone(tmp_path, family):
    toy = make_toy(tmp_path, family)
    toy.reference.model.save_pretrained(tmp_path)
    check(toy)


@pytest.mark.parametrize(
    "settings",
    [{"num_hidden_layers": 0}, {"vocab_size": -1}, {"num_key_value_heads": 3}, {"hidden_act": "?"}],
)
def test_impossible_settings_are_refused(tmp_path, settings):
    toy = make_toy(tmp_path)
    toy.edit_config(**settings)
    with pytest.raises(CheckpointError, match=r"config\.json"):
        load(toy.folder)


def test_an_unknown_type_of_layer_is_refused(tmp_path):
    toy = make_toy(tmp_path, "qwen2")
    toy.edit_config(layer_types=["chunked_attention"] * 2)
    with pytest.raises(CheckpointError, match="chunked_attention"):
        load(toy.folder)


def test_a_quantized_embedding_table_is_refused_by_name(tmp_path):
    def pack(tensors):
        tensors["model.embed_tokens.qweight"] = tensors.pop("model.embed_tokens.weight").int()

    toy = make_toy(tmp_path, "llama", Packing())
    toy.edit_tensors(pack)
    with pytest.raises(CheckpointError, match="embed_tokens is quantized"):
        load(toy.folder)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen2", {"attention_bias": True, "mlp_bias": True}),
        ("phi3", {"attention_bias": True, "mlp_bias": True}),
        ("gemma3_text", {"attn_logit_softcapping": 2.0}),
        ("gpt2", {"return_dict": False}),
    ],
)
def test_keys_that_mean_nothing_to_a_family_are_ignored(tmp_path, family, keys):
    toy = make_toy(tmp_path, family)
    toy.edit_config(**keys)
    check(toy)


@pytest.mark.parametrize("window", [0, -1])
def test_other_ways_to_say_that_there_is_no_window(tmp_path, window):
    toy = make_toy(tmp_path, "mistral", sliding_window=None)
    toy.edit_config(sliding_window=window)
    check(toy)


def test_large_activations_survive_float16(tmp_path):
    toy = make_toy(tmp_path, mlp_bias=False)
    mlp = toy.reference.model.layers[0].mlp
    mlp.gate_proj.weight *= 45
    mlp.up_proj.weight *= 45
    toy.reference.save_pretrained(tmp_path)
    peaks = []
    mlp.down_proj.register_forward_pre_hook(lambda _, x: peaks.append(x[0].abs().max()))
    check(toy, torch.float16)
    assert max(peaks) > 14000


@pytest.mark.parametrize(
    ("folder", "name", "device", "expected"),
    [
        ("base-bf16", "auto", "cpu", torch.float32),
        ("gptq-legacy", "auto", "cpu", torch.bfloat16),
        ("gptq-legacy", "auto", "cuda", torch.float16),
        ("awq-gemm", "auto", "cuda", torch.bfloat16),
        ("awq-gemm", "half", "cuda", torch.float16),
        ("formats/gguf-q4_k_m", "auto", "cuda", torch.float16),
    ],
)
def test_the_choice_of_dtype(folder, name, device, expected):
    assert choose_dtype(name, open_checkpoint(CHECKPOINTS / folder), device) == expected


def test_gemma_gets_float16_only_when_asked_and_then_with_a_warning(tmp_path):
    make_toy(tmp_path, "gemma3_text").edit_config(dtype="float16")
    checkpoint = open_checkpoint(tmp_path)
    assert choose_dtype("auto", checkpoint, "cuda") == torch.bfloat16
    with log_lines("WARNING") as lines:
        assert choose_dtype("half", checkpoint, "cuda") == torch.float16
    assert "may overflow float16" in lines[0]


@pytest.fixture
def turing(monkeypatch):
    pretend_card(monkeypatch, "Tesla T4", (7, 5))
    monkeypatch.setattr(Bindings, "architecture", lambda self, capability: 75)


@pytest.mark.parametrize(
    ("folder", "name", "kernels", "expected", "logged"),
    [
        ("base-bf16", "auto", "auto", torch.float16, True),
        ("awq-gemm", "auto", "sm80", torch.float16, True),
        ("gptq-legacy", "auto", "auto", torch.float16, False),
        ("base-bf16", "auto", "torch", torch.bfloat16, False),
        ("base-bf16", "bfloat16", "auto", torch.bfloat16, False),
    ],
)
@pytest.mark.usefixtures("turing")
def test_the_choice_of_dtype_on_turing(folder, name, kernels, expected, logged):
    checkpoint = open_checkpoint(CHECKPOINTS / folder)
    with log_lines("INFO") as lines:
        assert choose_dtype(name, checkpoint, "cuda", kernels) == expected
    assert any("runs in float16" in line for line in lines) == logged


@pytest.mark.usefixtures("turing")
def test_turing_refuses_gemma_and_plans_for_the_type_that_would_run(tmp_path):
    make_toy(tmp_path, "gemma2").edit_config(dtype="float16")

    def planned(folder, **options):
        settings = Settings(model=str(folder), max_memory=16 << 30, **options)
        return forecast(settings).share.footprint.backend.dtype

    with pytest.raises(SettingsError, match=r"gemma2 model overflows float16.*--kernels torch"):
        planned(tmp_path)
    assert planned(tmp_path, kernels="torch") == torch.bfloat16
    assert planned(tmp_path, dtype="float16") == torch.float16
    assert planned(CHECKPOINTS / "base-bf16") == torch.float16
