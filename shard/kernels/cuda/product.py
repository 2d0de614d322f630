"""Matrix products: choosing the kernel, and bringing odd shapes to the ones it takes."""

from enum import IntEnum

import torch
from torch import Tensor
from torch.nn.functional import pad

from shard.kernels.cuda.card import Card, aligned
from shard.kernels.cuda.library import Matrix, Output, address
from shard.kernels.cuda.tiles import TILE, TileFormat, ceil_div
from shard.kernels.weights import PackedWeight, Weight

# Without wgmma, more tokens than this repay unpacking the whole matrix for cuBLAS.
_MOST_MMA_TOKENS = 256


class Ending(IntEnum):
    """What becomes of a pair of neighbouring outputs, as in csrc/api.h."""

    PLAIN = 0
    SILU_GATE = 1
    GELU_TANH_GATE = 2
    KEEP_FLOAT32 = 3


def multiply(
    card: Card,
    x: Tensor,
    weight: Weight,
    ending: Ending,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """Return `ending(x @ W.T + bias + addend)`."""
    tokens, channels = x.shape[0], weight.shape[0]
    odd = channels % 2  # kernels write channels in pairs
    if bias is not None:
        bias = _even_rows(bias.to(card.dtype))
    if addend is not None:
        addend = _even_rows(addend.to(card.dtype))
    gated = ending in (Ending.SILU_GATE, Ending.GELU_TANH_GATE)
    dtype = torch.float32 if ending is Ending.KEEP_FLOAT32 else card.dtype
    out = card.empty(tokens, channels // 2 if gated else channels + odd, dtype)
    output = Output(out.data_ptr(), address(bias), address(addend), tokens, channels + odd, ending)
    if tokens == 0:
        pass
    elif isinstance(weight, PackedWeight):
        _multiply_packed(card, _in_column_order(card, aligned(x), weight), weight, output)
    else:
        _multiply_dense(card, x, weight, output)
    return out[:, :channels].contiguous() if odd else out


def describe(weight: PackedWeight) -> Matrix:
    (tiles,) = weight.tensors
    layout = TileFormat.of(weight.shape[1], weight.bits, weight.group_size)
    return Matrix(tiles.data_ptr(), *tiles.shape[:2], layout.planes, layout.groups)


def unpack(card: Card, matrix: Matrix) -> Tensor:
    """Return the matrix in 16 bits, padded to whole tiles."""
    dense = card.empty(matrix.channel_tiles * TILE, matrix.input_tiles * TILE)
    card.launch("unpack", matrix, dense.data_ptr())
    return dense


def _multiply_packed(card: Card, x: Tensor, weight: PackedWeight, output: Output) -> None:
    tokens, inputs = x.shape
    matrix = describe(weight)
    if card.has_wgmma:
        for tiling in card.tilings(tokens, matrix):
            card.launch("product_wgmma", x.data_ptr(), inputs, matrix, output, tiling)
    elif tokens <= _MOST_MMA_TOKENS or output.ending == Ending.KEEP_FLOAT32:
        (tiling,) = card.tilings(tokens, matrix)
        card.launch("product_mma", x.data_ptr(), inputs, matrix, output, tiling, card.workspace)
    else:
        _multiply_dense(card, x, unpack(card, matrix)[: output.channels, :inputs], output)


def _multiply_dense(card: Card, x: Tensor, weight: Tensor, output: Output) -> None:
    product = _even_rows(x @ weight.T)
    card.launch("finish", product.data_ptr(), output)


def _even_rows(tensor: Tensor) -> Tensor:
    return aligned(pad(tensor, (0, 1)) if tensor.shape[-1] % 2 else tensor)


def _in_column_order(card: Card, x: Tensor, weight: PackedWeight) -> Tensor:
    """Return x with the matrix's columns in its order, in rows of a multiple of 16 bytes."""
    columns = weight.shape[1]
    if weight.input_order is None and columns % 8 == 0:
        return x
    out = card.empty(x.shape[0], ceil_div(columns, 8) * 8)
    order = address(weight.input_order)
    card.launch("gather", x.data_ptr(), *x.shape, order, columns, out.data_ptr(), out.shape[1])
    return out
