"""The forward pass of a step that has prompt chunks.

A short one takes the device less time than its launches take the host. So it is padded to a
frame, whose sizes are fixed, and replayed as a CUDA graph.
"""

from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shard.decoding import TopTokens, prompt_logprobs
from shard.kernels.batch import PADDING_ROW, Batch, KVCache
from shard.memory import Limits
from shard.models import Model
from shard.runner.commands import Chunk, StateCopy, Step
from shard.runner.graphs import PaddedPasses
from shard.runner.transfer import Scores, Tables, Upload

_SMALL_FRAMES, _FRAME_STRIDE = (32, 64), 128  # tokens
_FRAME_DECODING = (0, 32)
_FRAME_CHUNKS = 4


class Samples(NamedTuple):
    """The S places at which tokens are chosen. With K drafts, a row has 1 + K of them."""

    hidden: Tensor  # [S, H]
    rows: Tensor  # [S] int32
    positions: Tensor  # [S] int32
    batch: Batch  # all the tokens of the pass
    drafts: Tensor | None = None  # [S / (1 + K), K] int32


class _Frame(NamedTuple):
    """The sizes of a forward pass, padding included."""

    tokens: int
    decoding: int
    chunks: int
    longest_chunk: int
    adapted: bool

    @classmethod
    def of(cls, step: Step) -> "_Frame":
        decoding, lengths = len(step.decoding), [chunk.end - chunk.start for chunk in step.chunks]
        return cls(decoding + sum(lengths), decoding, len(lengths), max(lengths), step.adapted)

    def holds(self, other: "_Frame") -> bool:
        return (
            self.adapted == other.adapted
            and self.decoding >= other.decoding
            and self.chunks >= other.chunks
            and self.tokens - self.decoding >= other.tokens - other.decoding
        )


class Prefiller:
    def __init__(self, model: Model, cache: KVCache, tables: Tables, limits: Limits) -> None:
        self._model, self._cache, self._tables, self._limits = model, cache, tables, limits
        self._device = cache.storage.device
        self._passes: PaddedPasses[_Frame, Samples] = PaddedPasses(self._forward, self._device)

    @property
    def pool(self) -> Any:
        """That of its graphs, if it has any."""
        return self._passes.pool

    def prepare(self, adapters: bool, *, capture: bool) -> int:
        """Capture, or just run, each frame on padding. Returns how many there are."""
        nothing, most = Step([]), self._limits.graphed_tokens
        sizes = *_SMALL_FRAMES, *range(_FRAME_STRIDE, most + 1, _FRAME_STRIDE)
        frames = [
            _Frame(tokens, decoding, _FRAME_CHUNKS, tokens - decoding, adapted)
            for tokens, decoding, adapted in product(sizes, _FRAME_DECODING, {False, adapters})
            if decoding < tokens <= self._limits.step_tokens
        ]
        paddings = {frame: _lay_out(nothing, frame) for frame in frames}
        return self._passes.prepare(paddings, capture=capture)

    def run(self, step: Step, may_replay: bool) -> tuple[Samples, Scores | None]:
        """Also returns the scores of the chunks' scored positions, if there are any."""
        exact, scores = _Frame.of(step), None
        self._copy_states(step.restored)
        if any(chunk.scored for chunk in step.chunks):
            samples, scores = self._scored(step, exact)
        elif may_replay and (frame := self._passes.smallest(lambda each: each.holds(exact))):
            samples = self._passes.run(frame, _lay_out(step, frame))
        else:
            samples = self._forward(exact, *Upload(_lay_out(step, exact), self._device).parts)
        self._copy_states(step.saved)
        count = len(step.decoding) + sum(chunk.final for chunk in step.chunks)
        hidden, rows, positions, batch, _ = samples
        return Samples(hidden[:count], rows[:count], positions[:count], batch), scores

    def _copy_states(self, copies: list[StateCopy]) -> None:
        for source, target in copies:
            self._cache.states[target].copy_(self._cache.states[source])

    def _forward(
        self, frame: _Frame, rows: Tensor, positions: Tensor, bounds: Tensor, outputs: Tensor
    ) -> Samples:
        if decoding := frame.decoding:
            positions[:decoding] = self._tables.cursors[rows[:decoding]]
        batch = Batch(
            positions=positions,
            rows=rows,
            block_table=self._tables.blocks,
            cache=self._cache,
            decode_tokens=decoding,
            chunk_bounds=bounds,
            longest_chunk=frame.longest_chunk,
            adapter_slots=self._tables.adapter_slots[rows] if frame.adapted else None,
        )
        hidden = self._model.forward(self._tables.tokens[rows, positions], batch, outputs)
        rows, positions = rows.index_select(0, outputs), positions.index_select(0, outputs)
        return Samples(hidden, rows, positions, batch)

    def _scored(self, step: Step, frame: _Frame) -> tuple[Samples, Scores]:
        """A pass that also gives the logprob of the token after each scored one."""
        *layout, sampled = _lay_out(step, frame)
        starts = layout[-1]
        scored = [
            at + np.arange(chunk.scored) for chunk, at in zip(step.chunks, starts, strict=False)
        ]
        inputs = Upload([*layout, np.concatenate([sampled, *scored])], self._device).parts
        samples, first = self._forward(frame, *inputs), len(sampled)
        targets = self._tables.tokens[samples.rows[first:], samples.positions[first:] + 1]
        size = self._limits.logit_rows  # all their logits would not fit
        slices = zip(samples.hidden[first:].split(size), targets.split(size), strict=True)
        parts = [self._score(hidden, wanted, step.prompt_top_n) for hidden, wanted in slices]
        logprobs, *top = map(torch.cat, zip(*parts, strict=True))
        return samples, Scores(logprobs, TopTokens(*top) if top else None)

    def _score(self, hidden: Tensor, targets: Tensor, top_n: int) -> tuple[Tensor, ...]:
        """The targets' logprobs, and with `top_n` the likeliest ids and their logprobs."""
        logits = self._model.logits(hidden)
        if not top_n:
            return (prompt_logprobs(logits, targets),)
        logprobs, ids = logits.log_softmax(dim=1).topk(min(top_n, logits.shape[1]))
        return prompt_logprobs(logits, targets), ids, logprobs


def upload_chunks(chunks: list[Chunk], device: torch.device) -> tuple[Tensor, ...]:
    """The rows, the positions and the bounds of a pass that has nothing else."""
    step = Step([], chunks)
    return Upload(_lay_out(step, _Frame.of(step))[:3], device).parts


def _lay_out(step: Step, frame: _Frame) -> list[np.ndarray]:
    """Each token's row and position, the chunks' bounds, and the tokens to sample after."""
    rows, positions = np.full(frame.tokens, PADDING_ROW), np.zeros(frame.tokens, int)
    rows[: len(step.decoding)] = step.decoding
    lengths = [chunk.end - chunk.start for chunk in step.chunks]
    lengths += [0] * (frame.chunks - len(lengths))
    bounds = list(accumulate(lengths, initial=frame.decoding))
    sampled = list(range(len(step.decoding)))
    for chunk, start, end in zip(step.chunks, bounds, bounds[1:], strict=False):
        rows[start:end], positions[start:end] = chunk.row, np.arange(chunk.start, chunk.end)
        sampled += [end - 1] * chunk.final
    sampled += [0] * (frame.decoding + frame.chunks - len(sampled))
    return [rows, positions, np.array(bounds), np.array(sampled)]
