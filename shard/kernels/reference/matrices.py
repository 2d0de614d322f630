"""Packed matrices and their GEMMs.

There are two layouts. The plain one works everywhere, and is unpacked a slab of rows at a time:

    values [N, K] uint8, with the two halves of a row in the same bytes at 4 bits or fewer
    the format's companions, such as scales and zero points

The native one is that of torch's int4 CPU GEMM, which is fast only in bfloat16:

    values           [N, K / 2] uint8, in an order that depends on the CPU
    scales_and_zeros [K / group, N, 2] bfloat16, for `W = (values - 8) * scale + zero`
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from loguru import logger
from torch import Tensor

from shard.kernels import fp8
from shard.kernels.weights import Encoding, PackedWeight, QuantizedWeight, Weight, WeightFormat

_NATIVE_ROWS = 16  # the native GEMM wants N to be a multiple of this
_NATIVE_GROUPS = (256, 128, 64, 32)
# Weights widened at once: few enough for a CPU's cache, and enough to keep a GPU busy.
_SLAB_WEIGHTS = {"cpu": 1 << 20, "cuda": 1 << 26}
# Up to this many tokens, widening a dense bfloat16 matrix costs a CPU more than the GEMM does.
_FEW_TOKENS = 16
_EXACT_TOKENS = 64  # widened to float64 at once
_E2M1_ONE = 0b0010


def pack(
    weight: QuantizedWeight, device: torch.device, dtype: torch.dtype, *, plain: bool = False
) -> PackedWeight:
    """Put `weight` on `device`, in the `plain` layout or the best for activations of `dtype`."""
    group = 0 if plain else _native_group(weight.shape[1], weight.format, device.type, dtype)
    tensors = _pack_native(weight, group) if group else _pack_plain(weight, device)
    order = None if weight.input_order is None else weight.input_order.to(device)
    return PackedWeight(tensors, weight.shape, weight.format, order)


def scratch_bytes(weights: int, device: str) -> int:
    """The most that multiplying by a matrix of so many weights holds beside its result."""
    return 12 * min(weights, _SLAB_WEIGHTS[device])  # three float32 copies of a slab


def packed_bytes(
    shape: tuple[int, int],
    format: WeightFormat,
    dtype: torch.dtype = torch.bfloat16,
    device: str = "cpu",
    *,
    plain: bool = False,
) -> int:
    """The bytes in the tensors that `pack` makes of a matrix."""
    n, k = shape
    if not plain and (group := _native_group(k, format, device, dtype)):
        return _round_up(n, _NATIVE_ROWS) * (k // 2 + 4 * (k // group))
    row = math.ceil(k / 2) if format.bits <= 4 else k
    for name, kind in format.companions.items():
        size = format.super_group_size if name.startswith("super_") else format.group_size
        row += math.ceil(k / (size or k)) * kind.itemsize
    return n * row


def gemm(x: Tensor, weight: Weight) -> Tensor:
    """Return `x @ W.T`, summed in float32. Only the CPU's bfloat16 GEMMs round the result."""
    if isinstance(weight, Tensor):
        if x.dtype == torch.float32 or (
            x.is_cpu and x.dtype == torch.bfloat16 and len(x) <= _FEW_TOKENS
        ):
            return F.linear(x, weight)
        return _gemm_by_slabs(x, weight)
    if weight.input_order is not None:
        x = x.index_select(1, weight.input_order)
    if _is_native(weight):
        return _gemm_native(x, weight)
    return _gemm_by_slabs(x, weight)


def gemm_in_fp8(x: Tensor, weight: PackedWeight) -> Tensor:
    """Return `x @ W.T` in float32, as `shard.kernels.fp8` describes, for the plain layout."""
    if weight.input_order is not None:
        x = x.index_select(1, weight.input_order)
    token_scales = fp8.row_scales(x)
    x = _to_e4m3(x, token_scales)
    y = x.new_empty((len(x), weight.shape[0]))
    for rows in _slabs(weight, x.device):
        slab = _rows(weight, rows)
        scales = fp8.channel_scales(slab)
        y[:, rows] = _exact_product(x, _to_e4m3(slab.dequantize().bfloat16(), scales))
        y[:, rows].mul_(token_scales.unsqueeze(1)).mul_(scales)
    return y


def _exact_product(x: Tensor, weight: Tensor) -> Tensor:
    """In bfloat16. A CPU may order a token's sum by its place in x, which float32 would show."""
    weight = weight.double()
    return torch.cat(
        [F.linear(part.double(), weight).bfloat16() for part in x.split(_EXACT_TOKENS)]
    )


def expert_gemm_in_fp8(x: Tensor, weight: Weight) -> Tensor:
    """The same for a routed expert, in either layout."""
    scales = fp8.row_scales(x)
    x = _to_e4m3(x, scales).to(x.dtype)
    is_fp4 = isinstance(weight, PackedWeight) and weight.format.encoding is Encoding.E2M1
    sums = _gemm_by_slabs(x, weight, _fp4_in_e4m3) if is_fp4 else gemm(x, weight)
    return sums.float().mul_(scales.unsqueeze(1))


def _fp4_in_e4m3(weight: QuantizedWeight) -> Tensor:
    """Round each value times its scale, in units that put its run's largest scale below 1/4."""
    groups = fp8.INPUTS_PER_SCALE // weight.group_size
    largest = F.max_pool1d(weight.scales.float().abs(), groups, ceil_mode=True)
    units = torch.exp2(largest.frexp().exponent + 2.0).repeat_interleave(groups, 1)
    units = units[:, : weight.scales.shape[1]]
    in_units = replace(
        weight, scales=weight.scales / units, super_scales=None, super_group_size=None
    )
    rounded = in_units.dequantize().to(torch.float8_e4m3fn)
    ones = replace(weight, values=torch.full_like(weight.values, _E2M1_ONE), scales=units)
    return ones.dequantize().mul_(rounded.float())


def _to_e4m3(rows: Tensor, scales: Tensor) -> Tensor:
    """Divide each row by its scale, and return the nearest E4M3 numbers as float32."""
    scaled = rows * scales.reciprocal().unsqueeze(1)
    return scaled.copy_(scaled.to(torch.float8_e4m3fn))


def gemm_name(weight: Weight) -> str:
    """A few words for the log on how `gemm` multiplies this matrix."""
    if isinstance(weight, Tensor):
        return "torch's matmul"
    return "torch's int4 product" if _is_native(weight) else "unpacking, then torch's matmul (slow)"


def _is_native(weight: PackedWeight) -> bool:
    return weight.tensors[1].dim() == 3


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def _native_group(k: int, format: WeightFormat, device: str, dtype: torch.dtype) -> int:
    """The group size to run the native GEMM with, or 0 if it does not suit this matrix."""
    if device != "cpu" or dtype != torch.bfloat16:
        return 0
    if format.encoding is not Encoding.INTEGER or format.bits > 4:
        return 0
    run = math.gcd(k, min(format.group_size, k))
    return next((size for size in _working_groups() if run % size == 0), 0)


@cache
def _working_groups() -> tuple[int, ...]:
    """The GEMM is private to torch and differs between CPUs, so it is tried before use."""
    groups = tuple(filter(_native_works, _NATIVE_GROUPS))
    if not groups:
        logger.warning(
            "The int4 GEMM of torch {} does not work on this CPU, so weights are unpacked for "
            "each GEMM, which is much slower.",
            torch.__version__,
        )
    return groups


def _native_works(group: int) -> bool:
    # Odd multiples fail any stricter rule on shapes, and small integers make the sums exact.
    n, k = 5 * _NATIVE_ROWS, 3 * group
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(16, (n, k), dtype=torch.uint8, generator=generator)
    scales = torch.randint(1, 3, (n, 3), generator=generator).float()
    weight = QuantizedWeight(values, scales, values[:, :3], group, bits=4)
    x = torch.eye(k, dtype=torch.bfloat16)[::61]
    try:
        y = _gemm_native(x, PackedWeight(_pack_native(weight, group), (n, k), weight.format))
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.equal(y.float(), x.float() @ weight.dequantize().T)


def _pack_native(weight: QuantizedWeight, native_group: int) -> tuple[Tensor, ...]:
    assert weight.zeros is not None
    n, k = weight.shape
    padding = _round_up(n, _NATIVE_ROWS) - n
    # Fewer bits go in the middle of the range, where the offset is small and rounds the least.
    lift = 8 - 2 ** (weight.bits - 1)
    values = F.pad(weight.values.cpu() + lift, (0, 0, 0, padding)).to(torch.int32).contiguous()
    groups = torch.arange(0, k, native_group) // weight.group_size
    scales = weight.scales.cpu().bfloat16().float()[:, groups]
    zeros = (8 - lift - weight.zeros.cpu().float()[:, groups]) * scales
    scales_and_zeros = F.pad(torch.stack([scales.T, zeros.T], dim=2), (0, 0, 0, padding))
    return (
        torch.ops.aten._convert_weight_to_int4pack_for_cpu(values, 1),
        scales_and_zeros.bfloat16().contiguous(),
    )


def _gemm_native(x: Tensor, weight: PackedWeight) -> Tensor:
    values, scales_and_zeros = weight.tensors
    n, k = weight.shape
    group = k // scales_and_zeros.shape[0]
    y = torch._weight_int4pack_mm_for_cpu(x.contiguous(), values, group, scales_and_zeros)
    return y if y.shape[1] == n else y[:, :n].contiguous()


def _pack_plain(weight: QuantizedWeight, device: torch.device) -> tuple[Tensor, ...]:
    values, given = weight.values.to(device), weight.by_row()
    if weight.bits <= 4:
        low, high = F.pad(values, (0, weight.shape[1] % 2)).chunk(2, dim=1)
        values = low | (high << 4)
    companions = (given[name].to(device, kind) for name, kind in weight.format.companions.items())
    return tuple(
        tensor.clone(memory_format=torch.contiguous_format) for tensor in (values, *companions)
    )


def _rows(weight: PackedWeight, rows: slice) -> QuantizedWeight:
    """Some rows of a matrix in the plain layout."""
    values, *companions = (tensor[rows] for tensor in weight.tensors)
    if weight.format.bits <= 4:
        values = torch.cat([values & 15, values >> 4], dim=1)[:, : weight.shape[1]]
    named = dict(zip(weight.format.companions, companions, strict=True))
    return QuantizedWeight(values, **{"zeros": None, **named, **vars(weight.format)})


def _slabs(weight: Weight, device: torch.device) -> Iterator[slice]:
    n, k = weight.shape
    step = max(1, _SLAB_WEIGHTS[device.type] // k)
    return (slice(start, start + step) for start in range(0, n, step))


def _gemm_by_slabs(
    x: Tensor,
    weight: Weight,
    widen: Callable[[QuantizedWeight], Tensor] = QuantizedWeight.dequantize,
) -> Tensor:
    x = x.float() if x.is_cpu else x
    y = x.new_empty((len(x), weight.shape[0]), dtype=torch.float32)
    for rows in _slabs(weight, x.device):
        slab = weight[rows] if isinstance(weight, Tensor) else widen(_rows(weight, rows))
        slab = slab.to(x.dtype)
        if x.dtype == torch.float32:
            y[:, rows] = F.linear(x, slab)
        else:
            y[:, rows] = torch.mm(x, slab.T, out_dtype=torch.float32)
    return y
