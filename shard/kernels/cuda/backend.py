"""The Backend that runs on an NVIDIA GPU."""

import torch
from torch import Tensor

from shard.kernels import fp8
from shard.kernels.backend import AttentionSpec, Gate
from shard.kernels.batch import Batch, KVCache
from shard.kernels.cuda import attention, delta, mixture, tiles
from shard.kernels.cuda.bindings import Bindings, address
from shard.kernels.cuda.context import CudaContext, aligned
from shard.kernels.cuda.fp8 import Fp8Gemms, with_channel_scales
from shard.kernels.cuda.gemm import Epilogue, logits, multiply
from shard.kernels.delta import DeltaShape, DeltaSpec
from shard.kernels.experts import Experts, Router
from shard.kernels.weights import PackedWeight, QuantizedWeight, Weight

_EPILOGUES = {
    None: Epilogue.PLAIN,
    Gate.SILU: Epilogue.SILU_GATE,
    Gate.GELU_TANH: Epilogue.GELU_TANH_GATE,
}


class CudaBackend:
    """Every operation is safe to capture in a CUDA graph, and repeats bit for bit."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        portable: bool = False,
        fp8_from: int | None = None,
    ) -> None:
        """With `portable`, run the kernels for sm_80 to sm_89 even on a newer card."""
        self.name = "cuda"
        self.device = device
        self.dtype = dtype
        self.context = CudaContext(Bindings(), device, dtype, portable=portable)
        self.fp8_from = fp8_from
        self._fp8 = Fp8Gemms(self.context, fp8_from) if fp8_from else None

    def pack(self, weight: QuantizedWeight) -> PackedWeight:
        self.context.make_room_to_unpack(weight.shape, fp8=bool(self._fp8))
        packed = tiles.pack(weight, self.device)
        return with_channel_scales(packed, weight) if self._fp8 else packed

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
        if self._fp8 and self._fp8.suits(weight, x.shape[0]):
            return self._fp8.multiply(x, weight, _EPILOGUES[gate], bias, addend, feeds)
        return multiply(self.context, x, weight, _EPILOGUES[gate], bias, addend)

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        return logits(self.context, x, weight)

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
        if self._fp8 and addend is None and order is None and self._fp8.can_feed(feeds, len(x)):
            return self._fp8.rms_norm(x, weight, eps)
        x, weight = aligned(x), aligned(weight)
        addend, order = (None if each is None else aligned(each) for each in (addend, order))
        out = torch.empty_like(x)
        if len(x):
            pointers = (address(tensor) for tensor in (x, weight, addend, order, out))
            self.context.launch("rms_norm", *pointers, *x.shape, eps)
        return out

    def attend(self, qkv: Tensor, spec: AttentionSpec, batch: Batch) -> Tensor:
        return attention.attend(self.context, qkv, spec, batch)

    def delta_rule(self, qkvz: Tensor, ba: Tensor, spec: DeltaSpec, batch: Batch) -> Tensor:
        return delta.delta_rule(qkvz, ba, spec, batch, early=self.context.has_dependent_launch)

    def accept_drafts(
        self, shape: DeltaShape, cache: KVCache, rows: Tensor, positions: Tensor, accepted: Tensor
    ) -> None:
        delta.accept_drafts(shape, cache, rows, positions, accepted)

    def pack_experts(self, stack: QuantizedWeight | Tensor) -> Weight:
        return mixture.pack(stack, self.device)

    def mix_experts(
        self,
        x: Tensor,
        router: Router,
        experts: Experts,
        batch_rows: Tensor,
        *,
        addend: Tensor | None = None,
    ) -> Tensor:
        fp8_from = None if self.context.widens_fp8 else self.fp8_from
        in_fp8 = fp8.suits_experts(experts, router, len(x), fp8_from)
        return mixture.mix(self.context, x, router, experts, batch_rows, addend, in_fp8=in_fp8)
