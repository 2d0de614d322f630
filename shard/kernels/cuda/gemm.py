"""GEMMs: choosing the kernel, and bringing odd shapes to the ones it takes."""

from collections.abc import Iterator
from enum import IntEnum
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from shard.kernels.cuda.bindings import Matrix, Output, address
from shard.kernels.cuda.context import CudaContext, aligned
from shard.kernels.cuda.tiles import TILE, TileFormat, ceil_div
from shard.kernels.weights import PackedWeight, Weight

# Without wgmma, more tokens than this repay unpacking the matrix for cuBLAS.
_MOST_MMA_TOKENS = 256
# The skinny GEMM reads a dense matrix once for every 8 tokens, so with more it must stay in L2.
_SKINNY_TOKENS = 8
_SKINNY_BYTES_IN_ALL = 8 << 20


class Epilogue(IntEnum):
    """What becomes of a pair of neighbouring outputs, as in csrc/api.h."""

    PLAIN = 0
    SILU_GATE = 1
    GELU_TANH_GATE = 2
    KEEP_FLOAT32 = 3


def multiply(
    context: CudaContext,
    x: Tensor,
    weight: Weight,
    epilogue: Epilogue,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """Return `epilogue(x @ W.T + bias + addend)`."""
    tokens, channels = x.shape[0], weight.shape[0]
    plain = epilogue is Epilogue.PLAIN and addend is None
    if plain and isinstance(weight, Tensor) and not _is_skinny(context, tokens, weight):
        return torch.nn.functional.linear(x, weight, bias)
    odd = channels % 2  # kernels write channels in pairs
    if bias is not None:
        bias = _even_rows(bias.to(context.dtype))
    if addend is not None:
        addend = _even_rows(addend.to(context.dtype))
    gated = epilogue in (Epilogue.SILU_GATE, Epilogue.GELU_TANH_GATE)
    dtype = torch.float32 if epilogue is Epilogue.KEEP_FLOAT32 else context.dtype
    out = context.empty(tokens, channels // 2 if gated else channels + odd, dtype)
    output = Output(
        out.data_ptr(), address(bias), address(addend), tokens, channels + odd, epilogue
    )
    if tokens == 0:
        pass
    elif isinstance(weight, PackedWeight):
        _multiply_packed(context, in_column_order(context, aligned(x), weight), weight, output)
    elif _is_skinny(context, tokens, weight):
        x = aligned(x)
        context.launch("skinny_gemm", x.data_ptr(), weight.data_ptr(), *weight.shape, output)
    else:
        _finish(context, _even_rows(x @ weight.T), output)
    return out[:, :channels].contiguous() if odd else out


def logits(context: CudaContext, x: Tensor, weight: Weight) -> Tensor:
    """Return `x @ W.T` in float32."""
    if isinstance(weight, Tensor) and not _is_skinny(context, len(x), weight):
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return multiply(context, x, weight, Epilogue.KEEP_FLOAT32)


def _is_skinny(context: CudaContext, tokens: int, weight: Tensor) -> bool:
    """Whether our kernel beats cuBLAS, which it does by starting early."""
    reads = ceil_div(tokens, _SKINNY_TOKENS)
    fits = reads == 1 or reads * weight.nbytes <= _SKINNY_BYTES_IN_ALL
    suits = weight.shape[1] % 8 == 0 and weight.is_contiguous() and weight.data_ptr() % 16 == 0
    return context.has_dependent_launch and suits and fits


def describe(weight: PackedWeight, dtype: torch.dtype) -> Matrix:
    return TileFormat.of(weight.shape[1], weight.format).describe(weight.tensors[0], dtype)


def _multiply_packed(context: CudaContext, x: Tensor, weight: PackedWeight, output: Output) -> None:
    tokens, inputs = x.shape
    matrix = describe(weight, context.dtype)
    if context.has_wgmma:
        for tiling in context.tilings(tokens, matrix):
            context.launch("sm90_gemm", x.data_ptr(), inputs, matrix, output, tiling)
    elif tokens <= _MOST_MMA_TOKENS or output.epilogue == Epilogue.KEEP_FLOAT32:
        (tiling,) = context.tilings(tokens, matrix)
        context.launch("sm80_gemm", x.data_ptr(), inputs, matrix, output, tiling, context.workspace)
    else:
        _finish(context, _multiply_unpacked(context, x, weight, output.channels), output)


def _multiply_unpacked(
    context: CudaContext, x: Tensor, weight: PackedWeight, channels: int
) -> Tensor:
    """Return `x @ W.T` by cuBLAS."""
    product = context.empty(len(x), channels)
    for span, matrix in pieces(weight, context.unpacked, channels, context.dtype):
        context.launch("unpack", matrix, context.unpacked.data_ptr())
        torch.mm(x, transposed(context.unpacked, span, matrix, x.shape[1]), out=product[:, span])
    return product


def pieces(
    weight: PackedWeight, room: Tensor, channels: int, decoded: torch.dtype
) -> Iterator[tuple[slice, Matrix]]:
    """Cut a matrix by channels, into as few and as equal pieces as can be unpacked in `room`.

    Yields each piece's channels and its tiles. It makes no tensor, as the host can barely keep up.
    """
    whole = describe(weight, decoded)
    count = ceil_div(whole.channel_tiles, room.numel() // (whole.input_tiles * TILE * TILE))
    for start, end in pairwise(whole.channel_tiles * index // count for index in range(count + 1)):
        piece = Matrix.from_buffer_copy(whole)
        piece.tiles = weight.tensors[0].data_ptr() + start * whole.input_tiles * whole.tile_bytes
        piece.channel_tiles = end - start
        yield slice(start * TILE, min(end * TILE, channels)), piece


def transposed(room: Tensor, channels: slice, piece: Matrix, inputs: int) -> Tensor:
    """A piece that has been unpacked in `room`, as [inputs, channels]."""
    shape = inputs, channels.stop - channels.start
    return room.as_strided(shape, (1, piece.input_tiles * TILE))


def _finish(context: CudaContext, product: Tensor, output: Output) -> None:
    context.launch("finish", product.data_ptr(), output)


def _even_rows(tensor: Tensor) -> Tensor:
    return aligned(pad(tensor, (0, 1)) if tensor.shape[-1] % 2 else tensor)


def in_column_order(context: CudaContext, x: Tensor, weight: PackedWeight) -> Tensor:
    """Return x with the matrix's columns in its order, in rows of a multiple of 16 bytes."""
    columns = weight.shape[1]
    if weight.input_order is None and columns % 8 == 0:
        return x
    out = context.empty(x.shape[0], ceil_div(columns, 8) * 8)
    order = address(weight.input_order)
    context.launch("gather", x.data_ptr(), *x.shape, order, columns, out.data_ptr(), out.shape[1])
    return out
