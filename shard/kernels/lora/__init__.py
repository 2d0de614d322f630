"""Each token's own low-rank correction to a GEMM, for any mix of adapters."""

from shard.kernels.lora.layout import (
    ALIGNMENT,
    LoraKernel,
    LoraSite,
    padded,
    room_for_partials,
    scratch_bytes,
)

__all__ = ["ALIGNMENT", "LoraKernel", "LoraSite", "padded", "room_for_partials", "scratch_bytes"]
