"""How adapters lie in memory, as both the torch and the Triton kernels read them.

All adapters share one flat tensor. For each part of a projection that an adapter changes, it holds

    A    [rank, padded(inputs)]    then
    B.T  [rank, padded(outputs of the part)], with the adapter's scale multiplied in
    and for DoRA, `gain - 1` as one more row of B.T.

A directory on the device says where, so loading or moving an adapter changes no CUDA graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

ALIGNMENT = 16
"""Rows are padded with zeros to a multiple of this, and offsets are counted in it."""

PARTIAL_ROWS = 8192
"""Tokens times splits of K, beyond which the shrink is split no further."""

_MOST_PARTS = 3
_VECTOR = 8  # 16-bit values in the widest load or store


@dataclass(frozen=True)
class LoraSite:
    """One projection's view of the adapters."""

    values: Tensor  # [capacity], in the activations' dtype
    directory: Tensor  # [slots, parts, 2] int32: offset / ALIGNMENT, and rank (0 for no change)
    spans: Tensor  # [parts, 3] int32: the first output of each part, the step and the count
    partials: Tensor  # from `room_for_partials`
    outputs: int
    widest_part: int
    max_rank: int
    gated: bool  # two parts take turns; otherwise each has consecutive outputs
    vector: int  # outputs that move together: it divides every boundary between parts or rows
    follows_gemm: bool = False  # an addend is that GEMM's result, so x is older than its launch

    @classmethod
    def of(
        cls,
        values: Tensor,
        directory: Tensor,
        parts: Sequence[range],
        max_rank: int,
        partials: Tensor | None = None,
    ) -> Self:
        """`parts` has the outputs of each. Sites may share their `partials`."""
        partials = room_for_partials(values, max_rank) if partials is None else partials
        spans = directory.new_tensor([(part.start, part.step, len(part)) for part in parts])
        counts, gated = list(map(len, parts)), parts[0].step == 2
        ragged = any(count % _VECTOR for count in counts)
        vector = 1 if ragged else _VECTOR
        return cls(
            values, directory, spans, partials, sum(counts), max(counts), max_rank, gated, vector
        )


LoraKernel = Callable[[LoraSite, Tensor, Tensor, Tensor | None], Tensor]
"""Takes a site, x [T, inputs], slots [T] int32 (-1 for none) and an addend [T, outputs] or None.
Returns a new [T, outputs]: the addend plus `x @ A.T @ B.T` of each token's adapter."""


def padded(width: int) -> int:
    return -(-width // ALIGNMENT) * ALIGNMENT


def room_for_partials(values: Tensor, max_rank: int) -> Tensor:
    """Where a shrink leaves its sums. It is nothing else's, since a GEMM may still be running."""
    return values.new_empty(PARTIAL_ROWS * _MOST_PARTS * padded(max_rank), dtype=torch.float32)


def scratch_bytes(tokens: int, max_rank: int) -> int:
    """Return that room, and the most that a kernel allocates beside it and its result."""
    rows = PARTIAL_ROWS + (tokens if tokens > PARTIAL_ROWS else 0)
    return rows * _MOST_PARTS * padded(max_rank) * 4
