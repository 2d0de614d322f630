"""A layer's matrix as it leaves the checkpoint, and how to cut and fuse such matrices by row."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shard.kernels.weights import QuantizedWeight, join_rows

Matrix = QuantizedWeight | Tensor
"""N outputs by K inputs: quantized, or a dense [N, K] tensor."""

BLOCK_PREFIX = re.compile(r"^.*?\.(\d+)\.")
"""Matches a name up to the number of its transformer block, as in `model.layers.3.`."""


@dataclass(frozen=True)
class MatrixInfo:
    """What reading a matrix would give, known without reading it."""

    shape: tuple[int, int]  # N and K, with any columns that fill up uneven groups
    bits: int | None = None  # None for a dense matrix
    group_size: int | None = None


def can_fuse(matrices: Sequence[Matrix]) -> bool:
    """Tell whether matrices over the same inputs can be multiplied as one."""
    return all(_alike(matrices[0], other) for other in matrices[1:])


def fusable_runs(matrices: Sequence[Matrix]) -> list[list[Matrix]]:
    """Group neighbours that `can_fuse`, such as q and k before a v of more bits."""
    runs: list[list[Matrix]] = []
    for matrix in matrices:
        if runs and _alike(runs[-1][0], matrix):
            runs[-1].append(matrix)
        else:
            runs.append([matrix])
    return runs


def concatenate(matrices: Sequence[Matrix]) -> Matrix:
    """Stack the rows of matrices that `can_fuse`, as for q, k and v."""
    return matrices[0] if len(matrices) == 1 else _fuse(matrices, torch.cat)


def interleave(even: Matrix, odd: Matrix) -> Matrix:
    """Alternate the rows of two matrices of one shape that `can_fuse`, as for gate and up."""
    return _fuse([even, odd], lambda pair: torch.stack(pair, dim=1).flatten(0, 1))


def take_rows(matrix: Matrix, rows: slice | Tensor) -> Matrix:
    """Keep the rows in a slice, or those that a tensor of indices lists, in its order."""
    return _fuse([matrix], lambda only: only[0][rows].contiguous())


def as_dense(matrix: Matrix) -> Tensor:
    """Return [N, K] float32, with its columns in the order of the layer's inputs."""
    if isinstance(matrix, Tensor):
        return matrix.float()
    weights = matrix.dequantize()
    if (order := matrix.input_order) is None:
        return weights
    return weights.new_zeros(len(weights), int(order.max()) + 1).index_add_(1, order, weights)


def _alike(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    if first.format != second.format:
        return False
    if first.input_order is None or second.input_order is None:
        return first.input_order is second.input_order
    return torch.equal(first.input_order, second.input_order)


def _fuse(matrices: Sequence[Matrix], join: Callable[[list[Tensor]], Tensor]) -> Matrix:
    if not can_fuse(matrices):
        raise ValueError("only matrices with equal format and input order can be fused")
    quantized = [matrix for matrix in matrices if isinstance(matrix, QuantizedWeight)]
    if not quantized:
        return join([matrix for matrix in matrices if isinstance(matrix, Tensor)])
    return join_rows(quantized, join)
