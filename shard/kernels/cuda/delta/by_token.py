"""The delta rule for decoding tokens, one at a time.

A step with drafts takes `try_drafts` in place of `decode`, and later `accept` for all layers.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from shard.kernels.cuda.delta.parts import (
    VARYING,
    convolve,
    gates,
    head_channels,
    norm_and_gate,
    unit,
)


@triton.jit
def _copy_input(
    target: tl.tensor, source: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor
) -> None:
    """Copy a head's channels of one token's input to the convolution."""
    tl.store(target + query, tl.load(source + query).to(tl.float32))
    tl.store(target + key, tl.load(source + key).to(tl.float32))
    tl.store(target + value, tl.load(source + value).to(tl.float32))


@triton.jit(do_not_specialize=VARYING[:2])
def decode(
    qkvz: tl.tensor,
    ba: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    rings: tl.tensor,
    filters: tl.tensor,
    rate: tl.tensor,
    rate_bias: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    slot_stride: tl.constexpr,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    channels: tl.constexpr,
    taps: tl.constexpr,
    early: tl.constexpr,
) -> None:
    """One head of one token, which reads and writes its state once.

    With `early` it starts during the previous kernel, under the rules of csrc/common/launch.cuh.
    """
    head, token = tl.program_id(0), tl.program_id(1)
    row, at, values = tl.load(rows + token), tl.load(positions + token), tl.arange(0, value_size)
    out += (token * heads + head) * value_size + values
    real = row >= 0
    if early:
        gdc_launch_dependents()
    if row < 0:
        if early:
            gdc_wait()
        tl.store(out, tl.zeros([value_size], out.dtype.element_ty))
        return
    width: tl.constexpr = channels + heads * value_size
    inputs, ring = qkvz + token * width, rings + row.to(tl.int64) * slot_stride
    matrices += row.to(tl.int64) * slot_stride
    matrices += (head * value_size + values[:, None]) * key_size + tl.arange(0, key_size)[None, :]
    state = tl.load(matrices, mask=at > 0, other=0.0)  # which an earlier step wrote
    if early:
        gdc_wait()

    query, key, value = head_channels(head, key_heads, heads, key_size, value_size)
    q = unit(convolve(inputs, ring, filters, query, at, at, real, width, channels, taps))
    k = unit(convolve(inputs, ring, filters, key, at, at, real, width, channels, taps))
    v = convolve(inputs, ring, filters, value, at, at, real, width, channels, taps)
    b = ba + token * 2 * heads + head
    strength, log_kept = gates(b, rate + head, rate_bias + head, real, heads)
    state *= tl.exp(log_kept)
    state += (strength * (v - tl.sum(state * k[None, :], 1)))[:, None] * k[None, :]
    y = tl.sum(state * q[None, :], 1) * key_size**-0.5
    z = tl.load(inputs + channels + head * value_size + values)
    y = norm_and_gate(y, z, tl.load(norm + values), eps, value_size)
    tl.store(out, y.to(out.dtype.element_ty))

    tl.debug_barrier()  # several warps may each have loaded the whole of a small state
    tl.store(matrices, state)
    _copy_input(ring + at % taps * channels, inputs, query, key, value)


@triton.jit
def _update_places(
    head: tl.tensor,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    channels: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where an update has a head's k, what it writes, and its decay. The input comes first."""
    key = head // (heads // key_heads) * key_size + tl.arange(0, key_size)
    written = key_heads * key_size + head * value_size + tl.arange(0, value_size)
    decay = key_heads * key_size + heads * value_size + head
    return channels + key, channels + written, channels + decay


@triton.jit(do_not_specialize=["each", *VARYING[:2]])
def try_drafts(
    qkvz: tl.tensor,
    ba: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    rings: tl.tensor,
    updates: tl.tensor,
    filters: tl.tensor,
    rate: tl.tensor,
    rate_bias: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    each: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    slot_stride: tl.constexpr,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    channels: tl.constexpr,
    update_stride: tl.constexpr,
    taps: tl.constexpr,
) -> None:
    """One head of a request's `each` tokens. The state moves on only in registers."""
    head, first = tl.program_id(0), tl.program_id(1) * each
    row, start = tl.load(rows + first), tl.load(positions + first)
    real, values = row >= 0, tl.arange(0, value_size)
    out += head * value_size + values
    if row < 0:
        for token in range(first, first + each):
            tl.store(out + token * heads * value_size, tl.zeros([value_size], out.dtype.element_ty))
        return
    width: tl.constexpr = channels + heads * value_size
    ring = rings + row.to(tl.int64) * slot_stride
    matrices += row.to(tl.int64) * slot_stride
    matrices += (head * value_size + values[:, None]) * key_size + tl.arange(0, key_size)[None, :]
    state = tl.load(matrices, mask=start > 0, other=0.0)

    query, key, value = head_channels(head, key_heads, heads, key_size, value_size)
    k_at, written_at, decay_at = _update_places(
        head, key_heads, heads, key_size, value_size, channels
    )
    for token in range(first, first + each):
        inputs, at = qkvz + token * width, start + token - first
        q = unit(convolve(inputs, ring, filters, query, at, start, real, width, channels, taps))
        k = unit(convolve(inputs, ring, filters, key, at, start, real, width, channels, taps))
        v = convolve(inputs, ring, filters, value, at, start, real, width, channels, taps)
        b = ba + token * 2 * heads + head
        strength, log_kept = gates(b, rate + head, rate_bias + head, real, heads)
        state *= tl.exp(log_kept)
        written = strength * (v - tl.sum(state * k[None, :], 1))
        state += written[:, None] * k[None, :]
        y = tl.sum(state * q[None, :], 1) * key_size**-0.5
        z = tl.load(inputs + channels + head * value_size + values)
        y = norm_and_gate(y, z, tl.load(norm + values), eps, value_size)
        tl.store(out + token * heads * value_size, y.to(out.dtype.element_ty))

        update = updates + token * update_stride
        _copy_input(update, inputs, query, key, value)
        tl.store(update + k_at, k)
        tl.store(update + written_at, written)
        tl.store(update + decay_at, tl.exp(log_kept))


@triton.jit(do_not_specialize=["accepted", "each", *VARYING[:2]])
def accept(
    states: tl.tensor,
    updates: tl.tensor,
    accepted: tl.tensor,
    each: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    slot_stride: tl.constexpr,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    channels: tl.constexpr,
    layers: tl.constexpr,
    taps: tl.constexpr,
) -> None:
    """Apply the updates of a request's token and its accepted drafts to one head of one layer."""
    head, layer, request = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first = request * each
    row, start = tl.load(rows + first), tl.load(positions + first)
    if row < 0:
        return
    states += row.to(tl.int64) * slot_stride + layer * (slot_stride // layers)
    values, ring = tl.arange(0, value_size), states + heads * value_size * key_size
    states += (head * value_size + values[:, None]) * key_size + tl.arange(0, key_size)[None, :]
    state = tl.load(states, mask=start > 0, other=0.0)

    query, key, value = head_channels(head, key_heads, heads, key_size, value_size)
    k_at, written_at, decay_at = _update_places(
        head, key_heads, heads, key_size, value_size, channels
    )
    update_values: tl.constexpr = channels + key_heads * key_size + heads * (value_size + 1)
    last = tl.load(accepted + request)
    for index in range(last + 1):
        update = updates + ((first + index) * layers + layer) * update_values
        state *= tl.load(update + decay_at)
        state += tl.load(update + written_at)[:, None] * tl.load(update + k_at)[None, :]
        if index > last - taps:  # so heads that share a key never store different values there
            _copy_input(ring + (start + index) % taps * channels, update, query, key, value)
    tl.debug_barrier()  # as in `decode`
    tl.store(states, state)
