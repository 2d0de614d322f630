"""FP8 activations: which GEMMs take them, and the scales that both backends use.

The tensor cores want both sides of such a GEMM in E4M3. So each token of x is divided by a scale
of its own and rounded, and so is each row of W, from its value in bfloat16. The products are
summed in float32, and the sums are rounded to bfloat16 before the two scales multiply them.

Routed experts differ, since kernels of our own multiply them. Their weights keep the scale that
they have for each 128 inputs, so only FP4 values are rounded, and the sums stay in float32. Hopper
multiplies other FP8 weights in that way too, where it is faster.
"""

from operator import itemgetter
from typing import TypeGuard

import torch
from torch import Tensor

from shard.kernels.experts import Experts, Router
from shard.kernels.weights import Encoding, PackedWeight, QuantizedWeight, Weight

OLDEST_CARD = (8, 9)
FEWEST_TOKENS = {"cuda": 512, "cpu": 1}
"""A GPU unpacks the whole matrix to FP8, which a smaller step does not repay. A CPU gains nothing
in any step, and only shows what the rounding costs at worst."""

PACKED_TOKENS = range(64, 1024)
"""Hopper multiplies FP8 weights as they are packed in these steps. In larger ones cuBLAS wins."""

INPUTS_PER_SCALE = 128  # of an expert

_EXPERT_SHARE = 8  # the mean expert must get one in this many of `fp8_from` tokens: 64 on a GPU
_LARGEST_E4M3 = 448
_SMALLEST_SCALE = 2.0**-100  # of a row of zeros
_OUTPUT_MULTIPLE = 16  # as cuBLAS demands
_SLAB_WEIGHTS = 1 << 22  # widened at a time


def suits(weight: Weight | None, tokens: int, fp8_from: int | None) -> TypeGuard[PackedWeight]:
    """Whether a GEMM takes FP8 activations, given `Backend.fp8_from`."""
    return (
        fp8_from is not None
        and tokens >= fp8_from
        and isinstance(weight, PackedWeight)
        and weight.shape[0] % _OUTPUT_MULTIPLE == 0
    )


def suits_packed(weight: Weight | None, tokens: int) -> TypeGuard[PackedWeight]:
    """Whether Hopper takes FP8 activations for a matrix as it is packed, as for an expert."""
    return (
        suits(weight, tokens, PACKED_TOKENS.start)
        and tokens in PACKED_TOKENS
        and weight.format.encoding is Encoding.E4M3
        and _needs_no_scale_of_ours(weight)
    )


def suits_experts(experts: Experts, router: Router, tokens: int, fp8_from: int | None) -> bool:
    """The same for routed experts. With few tokens each, they would wait for memory anyway."""
    return (
        fp8_from is not None
        and tokens >= fp8_from
        and tokens * router.top_k // len(router.weight) >= fp8_from // _EXPERT_SHARE
        and all(map(_needs_no_scale_of_ours, experts.first_slot))
    )


def _needs_no_scale_of_ours(weight: Weight) -> bool:
    if isinstance(weight, Tensor):
        return False
    encoding, size = weight.format.encoding, weight.format.group_size
    fits = encoding is Encoding.E4M3 or (encoding is Encoding.INTEGER and weight.format.bits <= 4)
    one_scale = size % INPUTS_PER_SCALE == 0 or size >= weight.shape[1]
    return (fits and one_scale) or encoding is Encoding.E2M1


def row_scales(rows: Tensor) -> Tensor:
    """Return the float32 scales that make each row's largest value the largest E4M3."""
    return (rows.abs().amax(dim=1).float() * (1 / _LARGEST_E4M3)).clamp_(min=_SMALLEST_SCALE)


def channel_scales(weight: QuantizedWeight) -> Tensor:
    """Return a scale for each output, [N] float32.

    An FP8 matrix takes the largest of its own, so that the weights which have it stay as they are.
    """
    if weight.encoding is Encoding.E4M3:
        return weight.scales.abs().amax(dim=1).float().clamp_(min=_SMALLEST_SCALE)
    channels, inputs = weight.shape
    step = max(1, _SLAB_WEIGHTS // inputs)
    slabs = (weight.map_rows(itemgetter(slice(at, at + step))) for at in range(0, channels, step))
    return torch.cat([row_scales(slab.dequantize()) for slab in slabs])
