"""Paged attention: which kernels a batch needs, and how far its contexts are split."""

from torch import Tensor

from shard.errors import KernelError
from shard.kernels.backend import AttentionSpec
from shard.kernels.batch import MOST_SHARERS, Batch
from shard.kernels.cuda.bindings import (
    DTYPE_CODES,
    Attention,
    HeadTransform,
    Runs,
    SharedPrefixes,
    address,
)
from shard.kernels.cuda.chunk_attention import attend_chunks
from shard.kernels.cuda.context import WORKSPACE_COUNTERS, WORKSPACE_FLOATS, CudaContext, aligned
from shard.kernels.cuda.tiles import ceil_div

_GROUP_HEADS = 8  # query heads per block of the decode kernel
_RUN_ROWS = 64  # and per block of the kernel for runs, counted over their tokens
_MOST_SPLITS = 32
_SPLITS_FOR_LONG_CONTEXTS = 4  # so that one long request does not hold up a large batch


def attend(context: CudaContext, qkv: Tensor, spec: AttentionSpec, batch: Batch) -> Tensor:
    if spec.head_size % 8 or spec.head_size > 256:
        raise KernelError(
            f"A head size of {spec.head_size} does not suit the CUDA kernels, which take "
            "multiples of 8 up to 256. `--kernels torch` runs it, slowly."
        )
    qkv = aligned(qkv)
    tokens = qkv.shape[0]
    out = context.empty(tokens, spec.heads * spec.head_size)
    pool = batch.cache.layers[spec.layer]
    call = _describe(qkv, out, spec, batch)
    prefixes = _shared_prefixes(context, spec, batch)
    # When no token attends to another of this batch, the decode kernel can store its own.
    stores = batch.decode_tokens == tokens and not (batch.drafts or prefixes)
    if not stores:
        context.launch("store_kv", call, tokens)
    if batch.drafts:
        runs = _drafted_runs(context, spec, batch)
        context.launch("attend_runs", call, runs, batch.causal, context.workspace)
    elif decoding := batch.decode_tokens:
        blocks = decoding * spec.kv_heads * ceil_div(spec.heads // spec.kv_heads, _GROUP_HEADS)
        room = _room(spec, decoding) - (prefixes.runs.max_splits if prefixes else 0)
        usual, most = _splits(context, blocks, room)
        if prefixes:
            context.launch("attend_prefixes", call, prefixes, most, context.workspace)
        context.launch(
            "attend_decode", call, decoding, stores, usual, most, prefixes, context.workspace
        )
    if (bounds := batch.chunk_bounds) is not None:
        chunks = bounds.data_ptr(), len(bounds) - 1, batch.longest_chunk
        if context.has_wgmma and _suits_wgmma(spec, pool):
            context.launch("sm90_attend_chunks", call, *chunks, pool.shape[1])
        elif context.is_turing:
            context.launch("attend_runs", call, Runs(*chunks, 1, 1), True, context.workspace)
        else:
            attend_chunks(out, spec, batch, bounds)
    return out


def _suits_wgmma(spec: AttentionSpec, pool: Tensor) -> bool:
    return spec.head_size in (64, 128, 256) and spec.soft_cap is None and pool.itemsize == 2


def _shared_prefixes(
    context: CudaContext, spec: AttentionSpec, batch: Batch
) -> SharedPrefixes | None:
    """They get up to half of the workspace. If that is too little, each request reads its own."""
    sharing, tokens = batch.sharing, batch.decode_tokens
    if sharing is None or batch.drafts or spec.window or (room := _room(spec, tokens) // 2) == 0:
        return None
    blocks = ceil_div(tokens, MOST_SHARERS) * _blocks_of_run(spec, MOST_SHARERS)
    shape = sharing.bounds.data_ptr(), len(sharing.bounds) - 1, MOST_SHARERS
    return SharedPrefixes(Runs(*shape, *_splits(context, blocks, room)), sharing.lengths.data_ptr())


def _drafted_runs(context: CudaContext, spec: AttentionSpec, batch: Batch) -> Runs:
    """A run for each request."""
    length = 1 + batch.drafts
    count, room = batch.decode_tokens // length, _room(spec, batch.decode_tokens)
    return Runs(None, count, length, *_splits(context, count * _blocks_of_run(spec, length), room))


def _blocks_of_run(spec: AttentionSpec, tokens: int) -> int:
    return spec.kv_heads * ceil_div(tokens * (spec.heads // spec.kv_heads), _RUN_ROWS)


def _room(spec: AttentionSpec, tokens: int) -> int:
    """How many records the workspace holds for each head. Each split leaves one."""
    record = max(64, 1 << (spec.head_size - 1).bit_length()) + 4
    return WORKSPACE_FLOATS // (tokens * spec.heads * record)


def _splits(context: CudaContext, blocks: int, room: int) -> tuple[int, int]:
    """Return the splits that occupy the card, and the most that a long context may use."""
    usual = max(1, min(2 * context.processors // blocks, _MOST_SPLITS))
    most = min(max(usual, _SPLITS_FOR_LONG_CONTEXTS), room) if blocks <= WORKSPACE_COUNTERS else 1
    return usual, max(1, most)


def _describe(qkv: Tensor, out: Tensor, spec: AttentionSpec, batch: Batch) -> Attention:
    pool, rotary, norm = batch.cache.layers[spec.layer], spec.rotary, spec.head_norm
    keys = pool.data_ptr()
    key_scale, value_scale = spec.scales_in(pool)
    transform = HeadTransform(
        rotary_table=address(rotary.table if rotary else None),
        query_norm=address(norm.query_weight if norm else None),
        key_norm=address(norm.key_weight if norm else None),
        rotary_size=rotary.table.shape[1] if rotary else 0,
        interleaved=rotary.interleaved if rotary else False,
        eps=norm.eps if norm else 0,
        key_gain=1 / key_scale,
        value_gain=1 / value_scale,
    )
    return Attention(
        qkv=qkv.data_ptr(),
        out=out.data_ptr(),
        keys=keys,
        values=keys + pool.stride(0) * pool.element_size(),
        positions=batch.positions.data_ptr(),
        rows=batch.rows.data_ptr(),
        block_table=batch.blocks_of(spec.layer).data_ptr(),
        sinks=address(spec.sinks),
        table_width=batch.block_table.stride(0),
        kv_dtype=DTYPE_CODES[pool.dtype],
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_size=spec.head_size,
        window=spec.window or 0,
        scale=spec.scale * key_scale,
        soft_cap=spec.soft_cap or 0,
        transform=transform,
    )
