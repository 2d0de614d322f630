"""The sampler's interface, and the choice between its two implementations."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from shard.decoding.choices import Choices, TopTokens
from shard.decoding.options import MAX_BIASES, MAX_END_IDS, SamplingOptions
from shard.decoding.reference import TorchSampler


class Sampler(Protocol):
    """Chooses tokens. Its only state is the options of the request in each row."""

    graph_safe: bool  # whether `sample` can be captured; one capture serves all options

    def assign(self, options: Mapping[int, SamplingOptions]) -> None:
        """Give rows to new requests, in stream order. A row that was never assigned is greedy."""

    def forbid(self, logits: Tensor, masks: Tensor) -> None:
        """In some rows of `logits` [S, V], give -inf to each token that the row's mask lacks.

        A row of `masks` [M, 1 + V / 32] int32 names one of those, or -1, and then has its mask.
        """

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor, history: Tensor) -> Choices:
        """Choose the token that follows `history[rows[s], : positions[s] + 1]`, for each s.

        `logits` is [S, V] float32, and is edited in place where the logprobs are not raw.
        `rows` and `positions` are [S] int32, with PADDING_ROW for padding. A row appears once more
        for each draft that it checks.
        `history` is [rows, positions] int32. Each choice is also stored there, at the next
        position if that exists, so that the following step can start without the host.
        """

    def rank(self, logits: Tensor, choices: Choices, indices: Tensor, n: int) -> TopTokens:
        """Rank the rows `indices` [rows] of the logits [S, V] that `sample` has just processed.

        `n` is the most that any of these rows wants. Nothing here waits for the device.
        """


def create_sampler(rows: int, device: torch.device, *, plain: bool = False) -> Sampler:
    """Return the Triton sampler on a GPU, or the torch one on a CPU or if `plain`.

    The first call of each method compiles everything that any later one needs.
    """
    if plain or device.type != "cuda":
        return TorchSampler()
    from shard.decoding.gpu.sampler import TritonSampler  # CPU-only installs have no Triton

    return TritonSampler(rows, device)


def sampling_bytes(samples: int, vocabulary: int) -> int:
    """Return the most memory that guiding, sampling or ranking takes, beyond the logits."""
    return samples * vocabulary * 11  # at worst two float32 copies and three masks


def option_bytes() -> int:
    """Return the most that one row's options take on the device: some numbers, and two lists."""
    return 4 * (32 + 2 * MAX_BIASES + MAX_END_IDS)
