"""The seam between models and kernels. A model never learns which backend it has."""

from dataclasses import dataclass
from enum import Enum
from typing import Protocol

import torch
from torch import Tensor

from shard.kernels.batch import Batch, KVCache
from shard.kernels.delta import DeltaShape, DeltaSpec
from shard.kernels.experts import Experts, Router
from shard.kernels.weights import PackedWeight, QuantizedWeight, Weight


class Gate(Enum):
    """The activation of a gated MLP."""

    SILU = "silu"
    GELU_TANH = "gelu_tanh"


@dataclass(frozen=True)
class Rotary:
    """Rotary position embedding of the first R dimensions of each head."""

    table: Tensor  # [positions, R] float32: R / 2 cosines, then R / 2 sines
    interleaved: bool = False  # pair dimension 2i with 2i + 1, rather than i with i + R / 2


@dataclass(frozen=True)
class HeadNorm:
    """RMS norm of each query and key head, applied before the rotation."""

    query_weight: Tensor  # [head size] float32
    key_weight: Tensor  # [head size] float32
    eps: float


@dataclass(frozen=True)
class AttentionSpec:
    """What one layer's attention computes, with the head counts of this rank."""

    layer: int  # index into `KVCache.layers`
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None = None
    head_norm: HeadNorm | None = None
    window: int | None = None  # a token sees this many positions, its own included
    soft_cap: float | None = None  # scaled scores become `soft_cap * tanh(score / soft_cap)`
    sinks: Tensor | None = None  # [heads] float32: one more score in each softmax, with no value
    kv_scales: tuple[float, float] = (1.0, 1.0)  # an fp8 cache holds keys and values over these

    def scales_in(self, pool: Tensor) -> tuple[float, float]:
        """Return what the keys and the values in this pool are to be multiplied by."""
        return self.kv_scales if pool.itemsize == 1 else (1.0, 1.0)


class Backend(Protocol):
    """Activations are [T, width] in `dtype`, sums are taken in float32, and no input is changed."""

    name: str
    device: torch.device
    dtype: torch.dtype
    fp8_from: int | None  # with this many tokens or more, `linear` quantizes x, as fp8.py describes

    def pack(self, weight: QuantizedWeight) -> PackedWeight:
        """Put a matrix, from any device, on this one in the layout that `linear` reads."""

    def linear(
        self,
        x: Tensor,
        weight: Weight,
        *,
        bias: Tensor | None = None,
        addend: Tensor | None = None,
        gate: Gate | None = None,
        feeds: Weight | None = None,
    ) -> Tensor:
        """Return `x @ W.T + bias + addend`, for a bias [N] and an addend [T, N].

        The addend carries the residual stream, an adapter's correction, or their sum. With a
        `gate`, outputs come in pairs and the result is `gate(y[:, 0::2]) * y[:, 1::2]`.

        `feeds` promises that the result will only be the x of `linear` with that matrix. It may
        then come quantized already, which saves a pass over it and changes no value.
        """

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        """Return `x @ W.T` in float32. x is never quantized."""

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor,
        eps: float,
        *,
        addend: Tensor | None = None,
        order: Tensor | None = None,
        feeds: Weight | None = None,
    ) -> Tensor:
        """Return `x / rms(x) * weight + addend`, for a float32 weight [width].

        With an `order` [width] int32, column j of the result is column `order[j]` of that.
        `feeds` is as in `linear`.
        """

    def attend(self, qkv: Tensor, spec: AttentionSpec, batch: Batch) -> Tensor:
        """Norm and rotate the heads, store keys and values in the pool, and attend causally.

        `qkv` is [T, (heads + 2 * kv_heads) * head_size]. The result is [T, heads * head_size], and
        zero for padding. Every token is stored before any chunk attends, so one chunk may read
        blocks that another writes.

        A GPU reads the batch and the keys of earlier steps while the previous kernel still runs.
        So that kernel must write neither, as the GEMM that makes `qkv` does not.
        """

    def delta_rule(self, qkvz: Tensor, ba: Tensor, spec: DeltaSpec, batch: Batch) -> Tensor:
        """Take each request's state through its tokens. With drafts, only note their updates.

        `qkvz` is [T, channels + value width] and `ba` [T, 2 * value heads]. The result is
        [T, value width], and zero for padding. At position 0, a row's old state is ignored.
        """

    def accept_drafts(
        self, shape: DeltaShape, cache: KVCache, rows: Tensor, positions: Tensor, accepted: Tensor
    ) -> None:
        """After a step with drafts, move the states of all layers, which have one `shape`.

        `rows` and `positions` are the batch's. Each of its S requests advances by its own token
        and by as many drafts as `accepted` [S] int32 says.
        """

    def pack_experts(self, stack: QuantizedWeight | Tensor) -> Weight:
        """Pack matrices [n, N, K] for `mix_experts`. Each tensor of the result has n rows."""

    def mix_experts(
        self,
        x: Tensor,
        router: Router,
        experts: Experts,
        batch_rows: Tensor,
        *,
        addend: Tensor | None = None,
    ) -> Tensor:
        """Route each token, and return its experts' weighted results plus `addend`.

        Experts that other ranks hold add nothing, and neither do any for a token that
        `batch_rows` [T] marks as padding. This updates the tally and the cache of `experts`.
        fp8.py says when activations are quantized.
        """
