"""The two processors that need the last token on the host: the watermark and a grammar's mask."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shard.decoding.choices import TokenMask
from shard.decoding.sampler import Sampler

_WATERMARK_KEY = 15485863  # fixed by the detectors that read this watermark


@dataclass(frozen=True)
class Watermark:
    """The share of the vocabulary that is favoured at each step, and by how much."""

    gamma: float = 0.5
    delta: float = 2.0


@dataclass(frozen=True)
class Guide:
    """What the host knows about one row of logits."""

    index: int
    mask: TokenMask | None = None
    watermark_after: int | None = None  # the previous token, if the request is watermarked


def apply_guides(
    logits: Tensor, guides: Sequence[Guide], watermark: Watermark, sampler: Sampler
) -> None:
    """Change `logits` [S, V] in place, before `sample` and outside any CUDA graph."""
    for guide in guides:
        if guide.watermark_after is not None:
            _add_watermark(logits[guide.index], guide.watermark_after, watermark)
    if count := sum(guide.mask is not None for guide in guides):
        packed = pack_masks(guides, count, logits.shape[1], logits.device)
        sampler.forbid(logits, packed.to(logits.device, non_blocking=True))


def pack_masks(
    guides: Sequence[Guide], count: int, vocabulary: int, device: torch.device
) -> Tensor:
    """Lay out the masks in `count` rows, as `Sampler.forbid` takes them, to send to `device`."""
    masks = {guide.index: guide.mask for guide in guides if guide.mask is not None}
    size = -(-vocabulary // 8)
    # A large batch has megabytes of masks, so they are written straight into pinned memory.
    shape = count, 1 + -(-size // 4)
    packed = torch.empty(shape, dtype=torch.int32, pin_memory=device.type == "cuda")
    words = packed.numpy()
    words[:, 0] = [*masks, *[-1] * (count - len(masks))]
    for row, mask in zip(words.view(np.uint8)[:, 4 : 4 + size], masks.values(), strict=False):
        row[:] = mask[:size]
    return packed


def _add_watermark(logits: Tensor, previous: int, watermark: Watermark) -> None:
    generator = torch.Generator(logits.device).manual_seed(_WATERMARK_KEY * previous)
    order = torch.randperm(len(logits), generator=generator, device=logits.device)
    logits[order[: int(len(logits) * watermark.gamma)]] += watermark.delta
