"""Applies the masks of grammars to the logits, which it only writes."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(2048)


@triton.jit(
    do_not_specialize=["logits_stride", "masks_stride", "vocabulary"],
    do_not_specialize_on_alignment=["logits", "masks"],
)
def forbid_kernel(
    logits,  # [S, V] float32
    masks,  # [M, 1 + V / 32] int32: a row of the logits or -1, and then its mask
    logits_stride,
    masks_stride,
    vocabulary,
):
    masks += tl.program_id(0).to(tl.int64) * masks_stride
    row = tl.load(masks).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(masks + 1 + (ids >> 5), mask=(ids < vocabulary) & (row >= 0), other=-1)
    logits += row * logits_stride
    tl.store(logits + ids, -float("inf"), mask=((words >> (ids & 31)) & 1) == 0)
