"""A quick check, before any weights load, that the kernels run on this card and are right."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from shard.errors import KernelError
from shard.kernels.backend import AttentionSpec, Backend, Gate
from shard.kernels.batch import Batch, CacheSpec, KVCache
from shard.kernels.experts import Experts, ExpertStore, Router, SlotLayout
from shard.kernels.fp8 import PACKED_TOKENS
from shard.kernels.reference import TorchBackend
from shard.kernels.weights import Encoding, PackedWeight, QuantizedWeight

_WIDTH, _HEAD_SIZE, _GROUP_SIZE = 512, 64, 128
_TOLERANCE = 0.05  # of the largest value: far above rounding, far below a wrong layout
_FP8_TOLERANCE = 0.25  # a value that rounds the other way moves by up to an eighth


def self_test(backend: Backend) -> None:
    """Run a norm, a GEMM and attention here and on the CPU, and compare each result."""
    plain = TorchBackend("cpu", torch.float32, fp8_from=backend.fp8_from)
    for (name, found), (_, expected) in zip(_run(backend), _run(plain), strict=True):
        error = (found.cpu().float() - expected).abs().max() / expected.abs().max()
        if not error < (_FP8_TOLERANCE if name.startswith("FP8") else _TOLERANCE):
            raise KernelError(f"the {name} kernel is off by {error:.0%}")


def _run(backend: Backend) -> Iterator[tuple[str, Tensor]]:
    random = torch.Generator().manual_seed(0)
    device, dtype = backend.device, backend.dtype
    groups = (4 * _HEAD_SIZE, _WIDTH // _GROUP_SIZE)
    weight = QuantizedWeight(
        values=torch.randint(16, (groups[0], _WIDTH), generator=random, dtype=torch.uint8),
        scales=torch.rand(groups, generator=random) / 100,
        zeros=torch.randint(6, 10, groups, generator=random, dtype=torch.uint8),
        group_size=_GROUP_SIZE,
        bits=4,
    )
    zero = torch.zeros(1, dtype=torch.int32).to(device)
    cache = KVCache([CacheSpec(1, _HEAD_SIZE)], 1, dtype, device)
    steps = [Batch(zero + at, zero, zero[None], cache, decode_tokens=1) for at in range(3)]
    spec = AttentionSpec(layer=0, heads=2, kv_heads=1, head_size=_HEAD_SIZE, scale=0.125)
    x = torch.randn(3, _WIDTH, generator=random).to(device, dtype)
    ones, packed = torch.ones(_WIDTH).to(device), backend.pack(weight)
    yield "norm", (normed := backend.rms_norm(x, ones, 1e-5))
    yield "GEMM", backend.linear(normed, packed)
    attended = [
        backend.attend(backend.linear(token, packed), spec, step)
        for token, step in zip(normed.split(1), steps, strict=True)
    ]
    yield "attention", torch.cat(attended)
    if backend.fp8_from:
        x = torch.randn(backend.fp8_from + 1, _WIDTH, generator=random).to(device, dtype)
        yield from _run_in_fp8(backend, x, ones, packed)
        yield "FP8 weights", _multiply_fp8_weights(backend, random)
        yield "FP8 experts", _mix_two_experts(backend, x, weight)


def _run_in_fp8(
    backend: Backend, x: Tensor, norm: Tensor, packed: PackedWeight
) -> Iterator[tuple[str, Tensor]]:
    yield "FP8 GEMM", backend.linear(x, packed)
    # Four copies outgrow the room that one has left to unpack in, so cuBLAS gets them in pieces.
    copies = tuple(torch.cat([tensor] * 4) for tensor in packed.tensors)
    tall = replace(packed, tensors=copies, shape=(2 * _WIDTH, _WIDTH))
    normed = backend.rms_norm(x, norm, 1e-5, feeds=tall)
    inner = backend.linear(normed, tall, gate=Gate.SILU, feeds=packed)
    yield "FP8 MLP", backend.linear(inner, packed)


def _multiply_fp8_weights(backend: Backend, random: torch.Generator) -> Tensor:
    """With as many tokens as Hopper needs to leave such a matrix packed."""
    values = torch.randn(_HEAD_SIZE, _WIDTH, generator=random).to(torch.float8_e4m3fn)
    scales = torch.rand(_HEAD_SIZE, 1, generator=random)
    weight = QuantizedWeight(
        values.view(torch.uint8), scales, None, _WIDTH, 8, encoding=Encoding.E4M3
    )
    x = torch.randn(PACKED_TOKENS.start, _WIDTH, generator=random)
    return backend.linear(x.to(backend.device, backend.dtype), backend.pack(weight))


def _mix_two_experts(backend: Backend, x: Tensor, weight: QuantizedWeight) -> Tensor:
    """Every token takes both, so that no rounding can change its choice."""
    gate_up = weight.map_rows(lambda rows: torch.stack([rows, rows.flip(0)]))
    down = gate_up.map_rows(lambda stack: stack.reshape(2, 4 * len(stack[0]), -1)[:, :_WIDTH])
    packed = backend.pack_experts(gate_up), backend.pack_experts(down)
    layout = SlotLayout(*packed)
    store, tally = ExpertStore.resident(layout.fill(*packed)), x.new_zeros(4, dtype=torch.int64)
    experts, router = Experts(0, down.shape[1], layout, store, tally), Router(x[:2] / _WIDTH, 2)
    return backend.mix_experts(x, router, experts, x.new_zeros(len(x), dtype=torch.int32))
