"""From llama.cpp's settings and tensors to those of transformers, for each family."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from shard.checkpoint.gguf.container import Container
from shard.checkpoint.headers import Restore, TensorHeader
from shard.checkpoint.jsonfile import validated
from shard.errors import CheckpointError

_MODEL_TYPES = {
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "llama": "llama",  # also Mistral and Mixtral
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen2moe": "qwen2_moe",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
}
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_OWN_NAMES = {
    "gemma2": _GEMMA_NORMS,
    "gemma3": _GEMMA_NORMS,
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}
# These divide RoPE's frequencies, and become part of the config.
_ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# The file does not say that the 27B models scale their scores by another width than the head's.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


class _Settings(BaseModel):
    """The metadata whose keys start with the architecture's name."""

    layers: PositiveInt = Field(alias="block_count")
    context: PositiveInt = Field(alias="context_length")
    hidden: PositiveInt = Field(alias="embedding_length")
    width: NonNegativeInt = Field(0, alias="feed_forward_length")
    heads: PositiveInt = Field(alias="attention.head_count")
    kv_heads: PositiveInt | None = Field(None, alias="attention.head_count_kv")
    key_length: PositiveInt | None = Field(None, alias="attention.key_length")
    eps: float = Field(alias="attention.layer_norm_rms_epsilon")
    causal: bool = Field(True, alias="attention.causal")
    window: NonNegativeInt = Field(0, alias="attention.sliding_window")
    theta: PositiveFloat = Field(10_000, alias="rope.freq_base")
    window_theta: PositiveFloat = Field(10_000, alias="rope.freq_base_swa")
    rotated: PositiveInt | None = Field(None, alias="rope.dimension_count")
    scaling: str = Field("linear", alias="rope.scaling.type")
    factor: float = Field(0, alias="rope.scaling.factor")
    gain: float = Field(1, alias="rope.scaling.attn_factor")
    original_context: PositiveInt | None = Field(None, alias="rope.scaling.original_context_length")
    experts: NonNegativeInt = Field(0, alias="expert_count")
    chosen_experts: NonNegativeInt = Field(0, alias="expert_used_count")
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None

    @property
    def head_size(self) -> int:
        return self.key_length or self.hidden // self.heads


class Translation:
    """One GGUF model, in transformers' terms."""

    def __init__(self, path: Path, container: Container) -> None:
        self._path, self._stored = path, container.tensors
        self._name = name = str(container.metadata.get("general.architecture"))
        if container.metadata.get("general.type") == "adapter":
            raise CheckpointError(f"{path} is a LoRA adapter: serve its base model")
        if name not in _MODEL_TYPES:
            raise CheckpointError(
                f"{path} has the GGUF architecture {name!r}, which is not supported. Use a "
                f"safetensors checkpoint of the model, or one of {', '.join(_MODEL_TYPES)}"
            )
        own = {key.removeprefix(f"{name}."): value for key, value in container.metadata.items()}
        self._settings = validated(_Settings, own, path)

    def config(self, read: Callable[[TensorHeader], Tensor]) -> dict[str, Any]:
        """Return the content of config.json. `read` is for a few small tensors."""
        settings, stored = self._settings, self._stored
        config = {
            "model_type": _MODEL_TYPES[self._name],
            "vocab_size": self._shape("token_embd.weight")[0],
            "hidden_size": settings.hidden,
            "intermediate_size": settings.width,
            "num_hidden_layers": settings.layers,
            "num_attention_heads": settings.heads,
            "num_key_value_heads": settings.kv_heads or settings.heads,
            "head_dim": settings.head_size,
            "max_position_embeddings": settings.context,
            "rms_norm_eps": settings.eps,
            "tie_word_embeddings": "output.weight" not in stored,
            "rope_parameters": self._rope(read),
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        }
        if not settings.causal:
            config["is_causal"] = False
        if quantized := any(header.block_type for header in stored.values()):
            config["quantization_config"] = {"quant_method": "gguf"}
        dense = {header.dtype for header in stored.values()}
        # A block's scales are float16, and the kernels decode to that type in fewer instructions.
        if (quantized or torch.float16 in dense) and torch.bfloat16 not in dense:
            config["dtype"] = "float16"
        if self._name in ("gemma2", "gemma3", "phi3"):
            config["sliding_window"] = settings.window or None
        if self._name in _LAYERS_OF_27B:
            config |= self._gemma(config["rope_parameters"])
        return config | self._experts() if settings.experts else config

    def headers(self) -> dict[str, TensorHeader]:
        """Return the tensors under transformers' names. Any that is unknown keeps its own."""
        headers = {}
        names = _IN_A_LAYER | _OWN_NAMES.get(self._name, {})
        for stored, header in self._stored.items():
            if stored in _ROPE_FACTORS:
                continue
            part, _, suffix = stored.rpartition(".")
            name = _OUTSIDE_LAYERS.get(part, part)
            if block := re.fullmatch(r"blk\.(\d+)\.(.*)", part):
                part = block[2]
                name = f"model.layers.{block[1]}.{names.get(part, part)}"
            header = replace(header, restore=self._restore(part))
            if part == "ffn_gate_inp_shexp":
                header = replace(header, shape=(1, header.shape[-1]))
            if not part.endswith("_exps"):
                headers[f"{name}.{suffix}"] = header
                continue
            one = replace(header, shape=header.shape[1:])
            for expert in range(min(header.shape[0], self._settings.experts)):
                offset = (header.offset or 0) + expert * one.nbytes
                headers[f"{name.format(expert)}.{suffix}"] = replace(one, offset=offset)
        return headers

    def _restore(self, part: str) -> Restore | None:
        if self._name == "llama" and part in ("attn_q", "attn_k"):
            # llama.cpp rotates neighbouring rows together, where transformers pairs two halves.
            size = self._settings.head_size
            return Restore(
                size, lambda x: x.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)
            )
        if self._name in _LAYERS_OF_27B and part.endswith("norm"):
            return Restore(1, lambda weight: weight.float() - 1)  # Gemma's layers add it again
        return None

    def _rope(self, read: Callable[[TensorHeader], Tensor]) -> dict[str, Any]:
        settings = self._settings
        rope: dict[str, Any] = {"rope_type": "default", "rope_theta": settings.theta}
        if settings.rotated not in (None, settings.head_size):
            rope["partial_rotary_factor"] = (settings.rotated or 0) / settings.head_size
        original = {
            "original_max_position_embeddings": settings.original_context or settings.context
        }
        # Llama 3's scaling, too, is stored as a factor for each frequency, as in LongRoPE.
        if factors := [
            read(self._stored[name]).tolist() for name in _ROPE_FACTORS if name in self._stored
        ]:
            return (
                rope
                | original
                | {
                    "rope_type": "longrope",
                    "short_factor": factors[0],
                    "long_factor": factors[-1],
                    "factor": 1.0,
                    "attention_factor": settings.gain,
                }
            )
        if settings.scaling == "none" or settings.factor in (0, 1):
            return rope
        rope |= {"rope_type": settings.scaling, "factor": settings.factor}
        return rope | original if settings.scaling == "yarn" else rope

    def _gemma(self, rope: object) -> dict[str, Any]:
        settings = self._settings
        is_27b = settings.layers == _LAYERS_OF_27B[self._name]
        windowed = {"rope_type": "default", "rope_theta": settings.window_theta}
        both = {"full_attention": rope, "sliding_attention": windowed}
        return {
            "query_pre_attn_scalar": settings.hidden // settings.heads
            if is_27b
            else settings.head_size,
            "attn_logit_softcapping": settings.attn_logit_softcapping or None,
            "final_logit_softcapping": settings.final_logit_softcapping or None,
            "rope_parameters": both if self._name == "gemma3" else rope,
        }

    def _experts(self) -> dict[str, Any]:
        settings = self._settings
        width = self._shape("blk.0.ffn_up_exps.weight")[-2]
        config: dict[str, Any] = {"num_experts_per_tok": settings.chosen_experts}
        if self._name == "llama":
            return config | {"model_type": "mixtral", "num_local_experts": settings.experts}
        if self._name == "qwen2moe":
            config["shared_expert_intermediate_size"] = self._shape("blk.0.ffn_up_shexp.weight")[0]
        return config | {
            "num_experts": settings.experts,
            "moe_intermediate_size": width,
            "norm_topk_prob": self._name == "qwen3moe",
        }

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self._stored or len(self._stored[name].shape) < 2:
            raise CheckpointError(f"{self._path} is missing the matrix {name}")
        return self._stored[name].shape
