"""The tokens of one forward pass, and where their keys and values live."""

from dataclasses import dataclass, replace

from torch import Tensor

BLOCK_SIZE = 16
"""Tokens in one block of the KV pool."""

PADDING_ROW = -1
"""The row of a token that only fills up a CUDA graph. It stores nothing and attends to nothing."""


@dataclass(frozen=True)
class Batch:
    """T tokens: first those that are decoding, then the prompt chunks, one after another.

    The token at `position` of the request in `row` is stored in block
    `block_table[row, position // BLOCK_SIZE]`, and attends to positions 0 to `position`.
    """

    positions: Tensor  # [T] int32
    rows: Tensor  # [T] int32
    block_table: Tensor  # [rows, blocks per request] int32
    # [layers, 2, blocks, KV heads, BLOCK_SIZE, head size]: keys, then values. Slots that were
    # never written may hold anything, NaN included.
    kv_pool: Tensor
    decode_tokens: int
    # Whether a decoding token may attend to another token of this batch, as a draft does.
    has_drafts: bool = False
    # [chunks + 1] int32, or None without chunks. Chunk i is the tokens from `chunk_bounds[i]` up to
    # `chunk_bounds[i + 1]`: consecutive positions of one request, or none. Any tokens after the
    # last chunk are padding.
    chunk_bounds: Tensor | None = None
    longest_chunk: int = 0  # or more
    # [T] int32: each token's place in the adapter pool, or -1. None when no token has an adapter.
    adapter_slots: Tensor | None = None

    def narrow(self, hidden: Tensor, tokens: Tensor | None) -> tuple[Tensor, "Batch"]:
        """Keep only some tokens, or all for None. The new batch serves anything but attention."""
        if tokens is None:
            return hidden, self
        slots = self.adapter_slots
        slots = None if slots is None else slots.index_select(0, tokens)
        return hidden.index_select(0, tokens), replace(self, adapter_slots=slots)
