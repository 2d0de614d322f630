"""What the device remembers about each running request, one row each."""

from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from shard.kernels.batch import BLOCK_SIZE
from shard.runner.commands import NO_ADAPTER, Seat
from shard.runner.transfer import stage, upload


class Samples(NamedTuple):
    """The S places at which tokens are chosen. With K drafts, a row has 1 + K of them."""

    hidden: Tensor  # [S, H]
    rows: Tensor  # [S] int32
    positions: Tensor  # [S] int32
    drafts: Tensor | None = None  # [S / (1 + K), K] int32


class Tables:
    """Each table has one spare row at its end, which is where indexing with PADDING_ROW lands."""

    def __init__(self, rows: int, positions: int, device: torch.device) -> None:
        blocks = -(-positions // BLOCK_SIZE)
        self.tokens = torch.zeros(rows + 1, positions, dtype=torch.int32, device=device)
        self.blocks = self.tokens.new_zeros(rows + 1, blocks)
        # The position of each row's last token. Steps advance it, so they need nothing of the host.
        self.cursors = self.tokens.new_zeros(rows + 1)
        self.adapter_slots = self.tokens.new_full((rows + 1,), NO_ADAPTER)

    def seat(self, seats: list[Seat]) -> None:
        """Overwrite rows, after the steps that are already queued have used them."""
        device = self.tokens.device
        sources = [part for seat in seats for part in (seat.tokens, seat.blocks)]
        targets = [table[seat.row] for seat in seats for table in (self.tokens, self.blocks)]
        staged = stage(list(chain.from_iterable(sources)), device).split(list(map(len, sources)))
        for target, source in zip(targets, staged, strict=True):
            target[: len(source)].copy_(source, non_blocking=True)

        columns = [(seat.row, len(seat.tokens) - 1, seat.adapter_slot) for seat in seats]
        rows, cursors, adapter_slots = upload(list(zip(*columns, strict=True)), device)
        self.cursors[rows] = cursors
        self.adapter_slots[rows] = adapter_slots
