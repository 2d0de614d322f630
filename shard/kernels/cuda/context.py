"""One GPU as the kernels see it: what it can do, their scratch memory, and how to launch them."""

from functools import lru_cache

import torch

from shard.kernels.cuda.bindings import DTYPE_CODES, Bindings, Launch, Matrix, Tiling, Workspace
from shard.kernels.cuda.card import Card
from shard.kernels.cuda.tiles import TILE, ceil_div
from shard.kernels.cuda.tiling import mma_tiling, wgmma_tilings

WORKSPACE_FLOATS = 8 << 20
WORKSPACE_COUNTERS = 1 << 16
WORKSPACE_BYTES = 4 * (WORKSPACE_FLOATS + WORKSPACE_COUNTERS)
UNPACKED_VALUES = 1 << 26
"""Without wgmma, or for FP8, a long step unpacks each matrix for cuBLAS into this much room."""


class CudaContext(Card):
    """Kernels launched through one context share its workspace, so they must share a stream too."""

    def __init__(
        self, bindings: Bindings, device: torch.device, dtype: torch.dtype, *, portable: bool
    ) -> None:
        super().__init__(bindings, device, portable=portable)
        self.device = device
        self.dtype = dtype
        self._bindings = bindings
        self._remembered_tilings = lru_cache(maxsize=1 << 14)(self._choose_tilings)
        self._partials = torch.empty(WORKSPACE_FLOATS, dtype=torch.float32, device=device)
        self._counters = torch.zeros(WORKSPACE_COUNTERS, dtype=torch.int32, device=device)
        self.workspace = Workspace(self._partials.data_ptr(), self._counters.data_ptr())
        self.unpacked = torch.empty(0, dtype=dtype, device=device)

    def make_room_to_unpack(self, shape: tuple[int, int], *, fp8: bool) -> None:
        """Call this at load. Taken during a step, the room would be taken again by the graphs."""
        values = min(padded_values(shape), UNPACKED_VALUES)
        if (fp8 or not self.has_wgmma) and values > len(self.unpacked):
            self.unpacked = self.unpacked.new_empty(values)

    def empty(self, rows: int, columns: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(rows, columns, dtype=dtype or self.dtype, device=self.device)

    def tilings(self, tokens: int, matrix: Matrix, *, fp8: bool = False) -> tuple[Tiling, ...]:
        """Return how this card should cut a GEMM, for each of its launches."""
        # No block is narrower than 8 tokens, and beyond 256 none worth trying is narrower than 64.
        step = 8 if tokens <= 256 else 64
        sizes = matrix.channel_tiles, matrix.input_tiles, matrix.tile_bytes
        return self._remembered_tilings(-(-tokens // step) * step, sizes, fp8)

    def _choose_tilings(self, tokens: int, sizes: tuple[int, ...], fp8: bool) -> tuple[Tiling, ...]:
        gemm = tokens, Matrix(None, *sizes), self.processors
        return wgmma_tilings(*gemm, fp8=fp8) if self.has_wgmma else (mma_tiling(*gemm),)

    def launch(self, kernel: str, *arguments: object) -> None:
        """Queue a kernel on torch's current stream."""
        # The public torch.cuda.current_stream() costs more than the launch itself.
        stream = torch._C._cuda_getCurrentRawStream(self._partials.get_device())
        how = Launch(stream, DTYPE_CODES[self.dtype], self.has_dependent_launch)
        self._bindings.launch(kernel, how, *arguments)


def padded_values(shape: tuple[int, int]) -> int:
    """The size of a matrix in whole tiles."""
    return ceil_div(shape[0], TILE) * ceil_div(shape[1], TILE) * TILE * TILE


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor, or a copy, with contiguous rows that start on a 16-byte boundary."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
