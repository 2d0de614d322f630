"""GEMMs with FP8 activations: by Hopper's kernel, or by cuBLAS on a matrix unpacked to FP8.

Quantized activations are a tensor of E4M3 with a row for each token, as csrc/fp8/tokens.cuh draws.
"""

from dataclasses import replace
from typing import TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import pad

from shard.kernels import fp8
from shard.kernels.cuda import gemm
from shard.kernels.cuda.bindings import Output, ScaledSums, address
from shard.kernels.cuda.context import CudaContext, aligned
from shard.kernels.cuda.gemm import Epilogue
from shard.kernels.cuda.tiles import TILE
from shard.kernels.weights import PackedWeight, QuantizedWeight, Weight
from shard.sizes import round_up

E4M3 = torch.float8_e4m3fn


def with_channel_scales(packed: PackedWeight, weight: QuantizedWeight) -> PackedWeight:
    """Put the scales of a matrix's FP8 form after its tiles, padded as those are."""
    (tiles,) = packed.tensors
    scales = pad(fp8.channel_scales(weight).to(tiles.device), (0, -weight.shape[0] % TILE), value=1)
    return replace(packed, tensors=(tiles, scales))


def channel_scale_bytes(channels: int) -> int:
    """What `with_channel_scales` adds."""
    return round_up(channels, TILE) * torch.float32.itemsize


def quantize(context: CudaContext, x: Tensor) -> Tensor:
    """For aligned rows of a multiple of 8 values."""
    out = _empty_tokens(context, *x.shape)
    context.launch("fp8_quantize", x.data_ptr(), out.data_ptr(), *x.shape)
    return out


def _empty_tokens(context: CudaContext, tokens: int, width: int) -> Tensor:
    return context.empty(tokens, round_up(width, TILE) + TILE, E4M3)


class Fp8Gemms:
    def __init__(self, context: CudaContext, fp8_from: int) -> None:
        self._context = context
        self._fp8_from = fp8_from
        self._one = torch.ones((), dtype=torch.float32, device=context.device)

    def suits(self, weight: Weight | None, tokens: int) -> TypeGuard[PackedWeight]:
        """Whether this GEMM takes FP8 activations."""
        return self._stays_packed(weight, tokens) or fp8.suits(weight, tokens, self._fp8_from)

    def _stays_packed(self, weight: Weight | None, tokens: int) -> bool:
        return self._context.has_wgmma and fp8.suits_packed(weight, tokens)

    def can_feed(self, weight: Weight | None, tokens: int) -> bool:
        """Whether the kernel that makes this matrix's inputs can quantize them too."""
        return self.suits(weight, tokens) and weight.input_order is None and not weight.shape[1] % 8

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """`quantize` of a norm's result, in one launch."""
        x, weight, out = aligned(x), aligned(weight), _empty_tokens(self._context, *x.shape)
        self._context.launch("fp8_rms_norm", *map(address, (x, weight, out)), *x.shape, eps)
        return out

    def multiply(
        self,
        x: Tensor,
        weight: PackedWeight,
        epilogue: Epilogue,
        bias: Tensor | None,
        addend: Tensor | None,
        feeds: Weight | None,
    ) -> Tensor:
        """Return `epilogue(x @ W.T + bias + addend)`. x may be quantized already."""
        context, tokens, channels = self._context, x.shape[0], weight.shape[0]
        if x.dtype != E4M3:
            x = quantize(context, gemm.in_column_order(context, aligned(x), weight))
        bias, addend = (None if t is None else aligned(t.to(context.dtype)) for t in (bias, addend))
        width = channels if epilogue is Epilogue.PLAIN else channels // 2
        packed = self._stays_packed(weight, tokens)
        quantized = not packed and self.can_feed(feeds, tokens)
        out = _empty_tokens(context, tokens, width) if quantized else context.empty(tokens, width)
        output = Output(*map(address, (out, bias, addend)), tokens, channels, epilogue)
        if packed:
            matrix = gemm.describe(weight, context.dtype)
            for tiling in context.tilings(tokens, matrix, fp8=True):
                context.launch("sm90_fp8_gemm", x.data_ptr(), matrix, output, tiling)
        else:
            product = self._product(x, weight)
            sums = ScaledSums(*map(address, (product, x, weight.tensors[1])), weight.shape[1])
            context.launch("fp8_finish", sums, output, quantized)
        return out

    def _product(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """Return the sums without their scales. They can pass float16's range.

        Only with one scale for each side does torch call cuBLAS on every card. cuBLAS wants rows
        along the inputs on both sides, sizes and strides of a multiple of 16, and aligned starts.
        """
        context, scales = self._context, weight.tensors[1]
        (tokens, width), channels = x.shape, weight.shape[0]
        values, room = x[:, : width - TILE], context.unpacked.view(E4M3)
        product = context.empty(tokens, channels, torch.bfloat16)
        for span, matrix in gemm.pieces(weight, room, channels, torch.bfloat16):
            own_scales = scales.data_ptr() + span.start * scales.itemsize
            context.launch("fp8_unpack", matrix, own_scales, room.data_ptr())
            torch._scaled_mm(
                values,
                gemm.transposed(room, span, matrix, width - TILE),
                scale_a=self._one,
                scale_b=self._one,
                out_dtype=torch.bfloat16,
                use_fast_accum=False,  # which would keep the sums in fewer bits than float32's
                out=product[:, span],
            )
        return product
