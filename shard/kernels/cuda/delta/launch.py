"""Launches the delta rule: one kernel for the decoding tokens, and three for the chunks."""

from typing import Any

import torch
import triton
from torch import Tensor

from shard.errors import KernelError
from shard.kernels.batch import Batch, KVCache
from shard.kernels.cuda.delta import by_tile, by_token
from shard.kernels.delta import DeltaShape, DeltaSpec

_HEAD_SIZES = (16, 32, 64, 128)
_SCANNED_VALUES = 32  # the rows of a state are independent, so several programs share a head


def delta_rule(
    qkvz: Tensor, ba: Tensor, spec: DeltaSpec, batch: Batch, *, early: bool = False
) -> Tensor:
    """`Backend.delta_rule`. `early` is for a card with dependent launch."""
    shape, tokens, bounds = spec.shape, len(qkvz), batch.chunk_bounds
    if shape.key_size not in _HEAD_SIZES or shape.value_size not in _HEAD_SIZES:
        raise KernelError(
            f"Delta-net heads of {shape.key_size} by {shape.value_size} do not suit the GPU "
            f"kernels, which take the sizes {_HEAD_SIZES}. `--kernels torch` runs them, slowly."
        )
    qkvz, ba, heads = qkvz.contiguous(), ba.contiguous(), shape.value_heads
    matrices, rings = shape.split(batch.cache.layers[spec.layer])
    weights = spec.filters, spec.rate, spec.rate_bias
    common = _common(shape, batch.cache, batch.rows, batch.positions)
    out = (qkvz.new_empty if bounds is None else qkvz.new_zeros)(tokens, shape.value_width)
    if batch.drafts:
        updates, each = batch.cache.layer_updates[spec.layer], 1 + batch.drafts
        if batch.decode_tokens > len(updates):
            raise KernelError(f"The cache has room for only {len(updates)} tokens with drafts.")
        by_token.try_drafts[heads, batch.decode_tokens // each](
            qkvz, ba, out, matrices, rings, updates, *weights, spec.norm, spec.eps, each,
            **common, update_stride=updates.stride(0), taps=shape.taps, num_warps=8,
        )  # fmt: skip
    elif batch.decode_tokens:
        by_token.decode[heads, batch.decode_tokens](
            qkvz, ba, out, matrices, rings, *weights, spec.norm, spec.eps,
            **common, taps=shape.taps, num_warps=8, early=early, launch_pdl=early,
        )  # fmt: skip
    if bounds is None:
        return out

    qkv, ungated = qkvz.new_empty(tokens, shape.channels), torch.empty_like(out)
    pairs = qkvz.new_empty(tokens, heads, 2, by_tile.TILE.value)
    log_kept = qkvz.new_empty(tokens, heads, dtype=torch.float32)
    chunks, scanned = len(bounds) - 1, min(_SCANNED_VALUES, shape.value_size)
    tiles = heads, triton.cdiv(batch.longest_chunk, by_tile.TILE.value), chunks
    common["bounds"] = bounds
    by_tile.prepare[tiles](
        qkvz, ba, qkv, pairs, log_kept, rings, *weights, **common, taps=shape.taps
    )
    by_tile.scan[shape.value_size // scanned, heads, chunks](
        qkv, pairs, log_kept, ungated, matrices, **common, scanned=scanned, num_stages=2
    )
    by_tile.finish[tiles](qkvz, ungated, out, rings, spec.norm, spec.eps, **common, taps=shape.taps)
    return out


def accept_drafts(
    shape: DeltaShape, cache: KVCache, rows: Tensor, positions: Tensor, accepted: Tensor
) -> None:
    """`Backend.accept_drafts`."""
    layers = cache.states.shape[1] // shape.state_values
    by_token.accept[shape.value_heads, layers, len(accepted)](
        cache.states, cache.updates, accepted, len(rows) // len(accepted),
        **_common(shape, cache, rows, positions), layers=layers, taps=shape.taps, num_warps=8,
    )  # fmt: skip


def _common(shape: DeltaShape, cache: KVCache, rows: Tensor, positions: Tensor) -> dict[str, Any]:
    """The arguments that every kernel takes."""
    return {
        "rows": rows,
        "positions": positions,
        "slot_stride": cache.states.stride(0),
        "key_heads": shape.key_heads,
        "heads": shape.value_heads,
        "key_size": shape.key_size,
        "value_size": shape.value_size,
        "channels": shape.channels,
    }
