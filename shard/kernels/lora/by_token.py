"""LoRA for decoding: each program serves one token, and latency is all that counts.

A program's first tile of weights does not depend on the kernel before, so with dependent launch
(EARLY) it is on its way before that kernel ends. Each kernel waits, even with nothing to add:
the next waits only for this one.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from shard.kernels.lora.lookup import RANKS, find, load_tile, padded

TOKENS = tl.constexpr(1)
BLOCK_K = tl.constexpr(512)
BLOCK_N = tl.constexpr(256)
EXPAND_WARPS = 1  # each thread then holds whole columns of a tile, and sums them alone
_SPLITS = tl.constexpr(32)


@triton.jit(
    do_not_specialize=["directory_stride", "settled"],
    do_not_specialize_on_alignment=["directory", "slots"],
)
def shrink_kernel(
    values,
    directory,
    slots,  # [T]
    partials,  # [T, parts, splits, rank_room] float32, written up to each rank
    directory_stride,
    inputs,
    rank_room,
    x,  # [T, inputs]
    settled,  # 1 if x is older than the kernel before, which this one can then run beside
    EARLY: tl.constexpr,
):
    if EARLY and settled == 1:
        gdc_launch_dependents()
    part, split, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    a, rank = find(values, directory, directory_stride, tl.load(slots + token), part)
    columns = split * BLOCK_K + tl.arange(0, BLOCK_K)
    tile = load_tile(a, rank, inputs, 0, columns)
    if EARLY and settled == 0:
        gdc_wait()
        gdc_launch_dependents()
    own = tl.load(x + token * inputs + columns[None, :], mask=columns[None, :] < inputs, other=0.0)
    partials += ((token * tl.num_programs(0) + part) * tl.num_programs(1) + split) * rank_room
    for first in range(0, rank, RANKS):
        sums = tl.sum(tile.to(tl.float32) * own.to(tl.float32), axis=1)
        tile = load_tile(a, rank, inputs, first + RANKS, columns)
        tl.store(partials + first + tl.arange(0, RANKS), sums)
    if EARLY and (part + split + token == 0):
        gdc_wait()


@triton.jit(
    do_not_specialize=["directory_stride", "splits", "has_addend", "outputs"],
    do_not_specialize_on_alignment=["directory", "slots", "addend"],
)
def expand_kernel(
    values,
    directory,
    slots,
    partials,
    directory_stride,
    inputs,
    rank_room,
    splits,
    spans,
    addend,  # [T, outputs]
    has_addend,  # 1 or 0
    y,  # [T, outputs], written
    outputs,
    EARLY: tl.constexpr,
):
    if EARLY:
        gdc_launch_dependents()  # the GEMM that follows has its own weights to fetch
    part, block, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start, step = tl.load(spans + part * 3), tl.load(spans + part * 3 + 1)
    count = tl.load(spans + part * 3 + 2)
    a, rank = find(values, directory, directory_stride, tl.load(slots + token), part)
    b = a + rank * padded(inputs)
    rank = tl.where(block * BLOCK_N < count, rank, 0)
    columns = block * BLOCK_N + tl.arange(0, BLOCK_N)
    tile = load_tile(b, rank, count, 0, columns)
    if EARLY:
        gdc_wait()
    places = token * outputs + start + step * columns
    base = tl.load(addend + places, mask=columns < count * has_addend, other=0.0)
    partials += (token * tl.num_programs(0) + part) * splits * rank_room
    total = tl.zeros((BLOCK_N,), tl.float32)
    for first in range(0, rank, RANKS):
        shrunk = _sum_splits(partials + first, splits, rank_room)
        total += tl.sum(tile.to(tl.float32) * shrunk[:, None], axis=0)
        tile = load_tile(b, rank, count, first + RANKS, columns)
    tl.store(y + places, total + base.to(tl.float32), mask=columns < count)


@triton.jit
def _sum_splits(partials, splits, rank_room):
    sums = tl.zeros((_SPLITS, RANKS), tl.float32)
    for first in range(0, splits, _SPLITS):
        split = first + tl.arange(0, _SPLITS)[:, None]
        places = partials + split * rank_room + tl.arange(0, RANKS)[None, :]
        sums += tl.load(places, mask=split < splits, other=0.0)
    return tl.sum(sums, axis=0)
