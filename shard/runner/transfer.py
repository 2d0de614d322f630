"""A step's inputs on their way to the device, and its results on their way back.

No copy here waits for the step in progress.
"""

import time
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from shard.decoding import Choices, TopTokens
from shard.kernels.batch import BLOCK_SIZE
from shard.runner.commands import NO_ADAPTER, NewBlock, NewRequest, Step

_STAGING = [*range(2, 19)] * 6  # powers of two, enough of each for the steps in flight


def stage(values: ArrayLike, device: torch.device) -> Tensor:
    """Put integers in host memory that `device` can read while the host carries on.

    Torch recycles pinned buffers, and keeps each one until the copies from it have run.
    """
    host = torch.from_numpy(np.asarray(values, dtype=np.int32))
    return host.pin_memory() if device.type == "cuda" else host


def reserve_staging(device: torch.device) -> None:
    """Fill torch's cache with pinned buffers of the usual sizes: a new one takes a driver call."""
    if device.type == "cuda":
        _ = [torch.empty(2**power, dtype=torch.uint8, pin_memory=True) for power in _STAGING]


class Upload:
    """Several lists of integers, sent in one copy. `parts` has each as an int32 tensor."""

    def __init__(self, parts: Sequence[ArrayLike], device: torch.device) -> None:
        arrays = [np.asarray(part, dtype=np.int32) for part in parts]
        # Each starts on a 16-byte boundary, as Triton compiles a kernel anew for other pointers.
        *starts, size = accumulate((-(-len(array) // 4) * 4 for array in arrays), initial=0)
        self._spans = [slice(at, at + len(array)) for at, array in zip(starts, arrays, strict=True)]
        self._whole = torch.empty(size, dtype=torch.int32, device=device)
        self.overwrite(arrays)
        self.parts = tuple(self._whole[span] for span in self._spans)

    def overwrite(self, parts: Sequence[ArrayLike]) -> None:
        """Send other lists of the same lengths, for the work that is queued from now on."""
        packed = np.zeros(len(self._whole), dtype=np.int32)
        for span, part in zip(self._spans, parts, strict=True):
            packed[span] = part
        self._whole.copy_(stage(packed, self._whole.device), non_blocking=True)


class Tables:
    """What the device remembers about each running request, one row each.

    Each table has one spare row at its end, which is where indexing with PADDING_ROW lands.
    """

    def __init__(self, rows: int, positions: int, groups: int, device: torch.device) -> None:
        self.tokens = torch.zeros(rows + 1, positions, dtype=torch.int32, device=device)
        self._width = -(-positions // BLOCK_SIZE)  # of each group's block table
        # The other tables are columns of this one, so that one copy writes the first three.
        self._records = self.tokens.new_zeros(rows + 1, 2 + groups * self._width)
        # The position of each row's last token. Steps advance it, so they need nothing of the host.
        self.cursors = self._records[:, 0]
        self.adapter_slots = self._records[:, 1].fill_(NO_ADAPTER)
        self.blocks = self._records[:, 2:]
        self.draft_blocks = self.blocks[:, : self._width]  # a draft goes by the first group's

    def update(self, new_blocks: list[NewBlock], new_requests: list[NewRequest]) -> None:
        """Write after the steps that are queued. Requests go last, as a row may change hands."""
        device = self.tokens.device
        if new_blocks:
            entries = [
                (row, group * self._width + at, block) for row, group, at, block in new_blocks
            ]
            rows, columns, blocks = stage(entries, device).to(device, non_blocking=True).T
            self.blocks[rows, columns] = blocks
        if not new_requests:
            return
        copies = []
        for row, tokens, (table, *others), _, adapter_slot in new_requests:
            copies.append((self._records, row, [len(tokens) - 1, adapter_slot, *table]))
            for group, other in enumerate(others, 1):
                copies.append((self.blocks[:, group * self._width :], row, other))
            copies.append((self.tokens, row, tokens))
        staged, end = stage(list(chain.from_iterable(words for *_, words in copies)), device), 0
        for target, row, words in copies:
            start, end = end, end + len(words)
            target[row, : len(words)].copy_(staged[start:end], non_blocking=True)


Ranking = tuple[list[int], list[float]]
"""The likeliest ids at one position and their logprobs, best first."""


class Scores(NamedTuple):
    """For the scored positions of all chunks, in order: what the model made of the next token."""

    logprobs: Tensor
    top: TopTokens | None


class Outcome(NamedTuple):
    """A step's results. Sample s owns the `1 + drafts` entries from `s * (1 + drafts)` on."""

    tokens: list[int]
    logprobs: list[float]  # NaN where the logits were not finite
    accepted: list[int]  # for each sample, the drafts that were right; empty without drafts
    top: dict[int, Ranking]  # by entry
    prompt_scores: list[tuple[float, Ranking]]  # of the scored positions of all chunks, in order
    seconds: float | None = None  # that the device took, if the step was timed


def pack(choices: Choices, accepted: Tensor | None) -> Tensor:
    """Put a step's results in one int32 tensor, so that one copy brings them to the host."""
    parts = [choices.tokens, choices.logprobs.view(torch.int32)]
    return torch.cat(parts if accepted is None else [*parts, accepted])


def ranked_entries(step: Step) -> dict[int, int]:
    """The entries that report alternatives, and how many each."""
    width = 1 + step.drafts
    return {
        sample * width + offset: n for sample, n in step.top_n.items() for offset in range(width)
    }


class Stopwatch:
    """Times the work that is queued from now until `stop`, on the device's own clock."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._started = self._stopped = self._now()

    def stop(self) -> None:
        self._stopped = self._now()

    def seconds(self) -> float:
        """Waits for that work."""
        if self._device.type != "cuda":
            return float(self._stopped - self._started)
        self._stopped.synchronize()
        return float(self._started.elapsed_time(self._stopped)) / 1e3

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


class StepFuture:
    """A step that has been queued. It may be dropped without waiting."""

    def __init__(
        self, step: Step, packed: Tensor, top: TopTokens | None = None, scores: Scores | None = None
    ) -> None:
        self._step, self._packed, self._top = step, _download(packed), _download_top(top)
        self._scores = scores and Scores(_download(scores.logprobs), _download_top(scores.top))
        self.stopwatch: Stopwatch | None = None
        self._arrived = None
        if packed.device.type == "cuda":
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(packed.device))

    @property
    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._arrived is None or self._arrived.query()

    def wait(self) -> Outcome:
        """Wait for this step, but not for those behind it."""
        if self._arrived is not None:
            self._arrived.synchronize()
        packed, width, top = self._packed.numpy(), 1 + self._step.drafts, self._top
        # With drafts, each sample has `width` tokens, `width` logprobs and a count.
        entries = len(packed) // 2 if width == 1 else len(packed) // (2 * width + 1) * width
        return Outcome(
            tokens=packed[:entries].tolist(),
            logprobs=packed[entries : 2 * entries].view("float32").tolist(),
            accepted=packed[2 * entries :].tolist(),
            top=_read_top(top, ranked_entries(self._step)) if top else {},
            prompt_scores=_read_scores(self._scores) if self._scores else [],
            seconds=self.stopwatch.seconds() if self.stopwatch else None,
        )


def _read_top(top: TopTokens, ranked: dict[int, int]) -> dict[int, Ranking]:
    """`top` has a row for each ranked entry, or for every entry."""
    if len(top.tokens) > len(ranked):
        top = TopTokens(top.tokens[list(ranked)], top.logprobs[list(ranked)])
    return dict(zip(ranked, top.read(list(ranked.values())), strict=True))


def _read_scores(scores: Scores) -> list[tuple[float, Ranking]]:
    logprobs, top = scores.logprobs.tolist(), scores.top
    if top is None:
        return [(logprob, ([], [])) for logprob in logprobs]
    rankings = zip(top.tokens.tolist(), top.logprobs.tolist(), strict=True)
    return list(zip(logprobs, rankings, strict=True))


def _download(tensor: Tensor) -> Tensor:
    """A copy of `tensor` as it will be once the queued work has run. From a GPU, it is pinned."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def _download_top(top: TopTokens | None) -> TopTokens | None:
    return top and TopTokens(_download(top.tokens), _download(top.logprobs))
