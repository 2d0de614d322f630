"""Launches the Triton LoRA kernels: a shrink (x @ A.T, split over K), then an expand."""

import torch
import triton
from torch import Tensor

from shard.kernels.lora import by_tile, by_token
from shard.kernels.lora.layout import PARTIAL_ROWS, LoraSite, padded

MOST_SINGLE_TOKENS = 128
"""Up to here a step is mostly decoding, and neighbouring tokens share no adapter."""


def add_lora(site: LoraSite, x: Tensor, slots: Tensor, addend: Tensor | None) -> Tensor:
    """See `LoraKernel`. Which kernels are compiled depends on T only through MOST_SINGLE_TOKENS."""
    x, slots = x.contiguous(), slots.contiguous()
    tokens, inputs = x.shape
    parts, rank_room = len(site.spans), padded(site.max_rank)
    splits = triton.cdiv(inputs, by_token.BLOCK_K.value)
    kernels = (
        by_token if tokens <= MOST_SINGLE_TOKENS and tokens * splits <= PARTIAL_ROWS else by_tile
    )
    splits = min(splits, max(PARTIAL_ROWS // tokens, 1))
    groups = triton.cdiv(tokens, kernels.TOKENS.value)

    fits = tokens <= PARTIAL_ROWS
    partials = site.partials if fits else site.partials.new_empty(tokens, parts, rank_room)
    y = x.new_empty(tokens, site.outputs)
    # Dependent launch lets a kernel fetch its weights while the one before is still running.
    early = x.is_cuda and kernels is by_token and torch.cuda.get_device_capability(x.device)[0] >= 9
    launch = {"EARLY": early, "launch_pdl": early} if kernels is by_token else {"tokens": tokens}
    shared = (site.values, site.directory, slots, partials, site.directory.stride(0), inputs)
    settled = (int(addend is not None and site.follows_gemm),) if kernels is by_token else ()
    kernels.shrink_kernel[parts, splits, groups](
        *shared, rank_room, x, *settled, num_warps=4, **launch
    )
    if kernels is by_tile:
        launch |= {"GATED": site.gated, "VECTOR": site.vector}
    kernels.expand_kernel[parts, triton.cdiv(site.widest_part, kernels.BLOCK_N.value), groups](
        *shared,
        rank_room,
        splits,
        site.spans,
        y if addend is None else _aligned(addend),
        int(addend is not None),
        y,
        site.outputs,
        num_warps=kernels.EXPAND_WARPS,
        **launch,
    )
    return y


def _aligned(tensor: Tensor) -> Tensor:
    """Triton would compile a kernel anew for an address that is no multiple of 16."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
