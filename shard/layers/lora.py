"""Attaches a pool of LoRA adapters to a model's projections."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from shard.kernels.backend import Backend
from shard.kernels.lora import ALIGNMENT, LoraKernel, LoraSite, padded, reference, room_for_partials
from shard.layers.linear import Linear

_RESCALED_AT_ONCE = 256  # tokens, which bounds the temporaries


@dataclass(eq=False)
class DoraSlots:
    """Which of a pool's adapters are DoRA."""

    mask: Tensor  # [slots + 1] bool, on the device. The last is for tokens without an adapter
    slots: set[int] = field(default_factory=set)

    def mark(self, slot: int, is_dora: bool) -> None:
        if is_dora != (slot in self.slots):
            self.slots ^= {slot}
            self.mask[slot].fill_(is_dora)


def attach_lora(
    projections: Sequence[Linear], values: Tensor, directory: Tensor, max_rank: int, dora: DoraSlots
) -> None:
    """Make every projection add its tokens' adapters, and compile whatever that needs.

    `directory` is [slots, parts, 2], with the parts of all projections one after another.
    `shard.kernels.lora.layout` describes it and `values`.
    """
    backend = projections[0].backend
    add_lora = reference.add_lora
    if backend.name != "torch":
        from shard.kernels.lora import gpu  # CPU-only installs have no Triton

        add_lora = gpu.add_lora
    entries = directory.split([len(projection.parts) for projection in projections], dim=1)
    partials = room_for_partials(values, max_rank)
    kinds = {}  # a projection for each set of kernels
    for projection, own in zip(projections, entries, strict=True):
        outputs = [range(projection.outputs)[part.outputs] for part in projection.parts]
        site = LoraSite.of(values, own, outputs, max_rank, partials)
        site = replace(site, follows_gemm=projection.gate is None)
        kinds[projection.inputs, site.gated, site.vector] = projection
        projection.correction = partial(_correct, add_lora, site, projection, dora)
    if backend.name != "torch":
        _compile(kinds.values(), backend, (1, gpu.MOST_SINGLE_TOKENS + 1))


def _correct(
    add_lora: LoraKernel,
    site: LoraSite,
    projection: Linear,
    dora: DoraSlots,
    x: Tensor,
    slots: Tensor,
    addend: Tensor | None,
) -> Tensor:
    y = add_lora(site, x, slots, addend)
    if dora.slots:
        for piece in zip(*(each.split(_RESCALED_AT_ONCE) for each in (y, x, slots)), strict=True):
            _add_rescaling(site, projection, dora.mask, *piece)
    return y


def _add_rescaling(
    site: LoraSite, projection: Linear, is_dora: Tensor, y: Tensor, x: Tensor, slots: Tensor
) -> None:
    """Add `(gain - 1) * (x @ W.T)` to y. A second GEMM leaves the layer's own one fused."""
    bare = projection.bare(x)
    offsets, ranks = site.directory[slots].unbind(dim=2)  # each [T, parts]
    unchanged = (ranks == 0) | ~is_dora[slots].unsqueeze(1)
    for index, part in enumerate(projection.parts):
        outputs, idle = bare[:, part.outputs], unchanged[:, index]
        width = (padded(projection.inputs) + padded(outputs.shape[1])) // ALIGNMENT
        starts = (offsets[:, index] + ranks[:, index] * width).masked_fill_(idle, 0)
        if outputs.shape[1] <= len(site.values):  # or no adapter of this part can be in the pool
            gains = site.values.unfold(0, outputs.shape[1], ALIGNMENT)[starts]
            y[:, part.outputs].addcmul_(gains.masked_fill_(idle.unsqueeze(1), 0), outputs)


def _compile(projections: Iterable[Linear], backend: Backend, sizes: Sequence[int]) -> None:
    for inputs, correction in ((each.inputs, each.correction) for each in projections):
        assert correction is not None
        for tokens in sizes:
            x = torch.zeros(tokens, inputs, dtype=backend.dtype, device=backend.device)
            correction(x, x.new_full((tokens,), -1, dtype=torch.int32), None)
