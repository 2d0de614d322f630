"""The end of a step: from hidden states to the tokens that it chooses.

The graph of a plain step holds all of this. One with masks or alternatives stops before the logits.
Its end has few kernels, but launching them takes the host a millisecond, so that is a graph too.
"""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from shard.decoding import Choices, Guide, Sampler, TopTokens, Watermark, apply_guides
from shard.decoding.guides import pack_masks
from shard.kernels.batch import PADDING_ROW, KVCache
from shard.models import Model
from shard.runner.commands import Step
from shard.runner.graphs import Graph, prepare_graphs
from shard.runner.prefiller import Samples
from shard.runner.transfer import Scores, StepFuture, Tables, Upload, pack, ranked_entries

_GRAPHED_TOP_N = 20  # the most that OpenAI's API lets a request ask for


class _Ending(NamedTuple):
    """All that tells one of these graphs from another."""

    size: int
    masks: bool
    ranks: bool


class Finisher:
    def __init__(
        self, model: Model, cache: KVCache, tables: Tables, sampler: Sampler, watermark: Watermark
    ) -> None:
        self._model, self._cache, self._tables = model, cache, tables
        self._sampler, self._watermark = sampler, watermark
        self._graphs: dict[_Ending, Graph[tuple[Tensor, TopTokens | None]]] = {}

    def capture(self, sizes: list[int], largest: Graph[Samples]) -> int:
        """For steps that only decode, in their graphs' pool and on their rows. Returns how many."""
        hidden, self._rows, *_ = largest.output
        self._hidden = torch.zeros_like(hidden)
        self._masks = self._pack_masks([], len(hidden)).to(hidden.device)
        endings = product(reversed(sizes), (True, False))
        keys = [_Ending(size, masks, not masks) for size, masks in endings]
        self._graphs = prepare_graphs(self._end, keys, capture=True, pool=largest.pool)
        return len(keys)

    def finish(
        self, step: Step, samples: Samples, scores: Scores | None, guides: list[Guide]
    ) -> StepFuture:
        if not (size := len(samples.rows)):
            return StepFuture(step, samples.rows, None, scores)
        if graph := self._graph_for(step, size, guides):
            self._hidden[:size].copy_(samples.hidden)
            if step.guided:
                self._masks[:size].copy_(self._pack_masks(guides, size), non_blocking=True)
            graph.replay()
            return StepFuture(step, *graph.output)
        logits, top = self._model.logits(samples.hidden), None
        apply_guides(logits, guides, self._watermark, self._sampler)
        choices, packed = self.choose(logits, samples.rows, samples.positions, samples.drafts)
        if ranked := ranked_entries(step):
            (entries,) = Upload([list(ranked)], logits.device).parts
            top = self._sampler.rank(logits, choices, entries, max(ranked.values()))
        return StepFuture(step, packed, top, scores)

    def choose(
        self, logits: Tensor, rows: Tensor, positions: Tensor, drafts: Tensor | None = None
    ) -> tuple[Choices, Tensor]:
        """Sample, and move each row's cursor to its new last token. Also returns them packed."""
        choices = self._sampler.sample(logits, rows, positions, self._tables.tokens)
        accepted = None
        if drafts is not None:
            width = 1 + drafts.shape[1]
            right = choices.tokens.view(-1, width)[:, :-1] == drafts
            accepted = right.cumprod(dim=1, dtype=torch.int32).sum(dim=1, dtype=torch.int32)
            self._model.accept_drafts(self._cache, rows, positions, accepted)
            rows, positions = rows[::width], positions[::width] + accepted
        self._tables.cursors[rows] = positions + 1
        self._tables.cursors[PADDING_ROW:].zero_()
        return choices, pack(choices, accepted)

    def _graph_for(
        self, step: Step, size: int, guides: list[Guide]
    ) -> Graph[tuple[Tensor, TopTokens | None]] | None:
        watermarked = any(guide.watermark_after is not None for guide in guides)
        if not step.plain or watermarked or max(step.top_n.values(), default=0) > _GRAPHED_TOP_N:
            return None
        return self._graphs.get(_Ending(size, step.guided, bool(step.top_n)))

    def _pack_masks(self, guides: list[Guide], size: int) -> Tensor:
        return pack_masks(guides, size, self._model.spec.vocab_size, self._hidden.device)

    def _end(self, ending: _Ending) -> tuple[Tensor, TopTokens | None]:
        """What a graph holds. It ranks every sample, whichever of them report alternatives."""
        rows, logits = self._rows[: ending.size], self._model.logits(self._hidden[: ending.size])
        if ending.masks:
            self._sampler.forbid(logits, self._masks[: ending.size])
        choices, packed = self.choose(logits, rows, self._tables.cursors[rows])
        if not ending.ranks:
            return packed, None
        every = torch.arange(ending.size, dtype=torch.int32, device=rows.device)
        return packed, self._sampler.rank(logits, choices, every, _GRAPHED_TOP_N)
