"""The sampler in plain torch, a row at a time: the CPU's sampler, and the oracle for the GPU's."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from shard.decoding.choices import Choices, TopTokens, top_width
from shard.decoding.noise import gumbel
from shard.decoding.options import SamplingOptions
from shard.kernels.batch import PADDING_ROW

HELD_BACK = -1e9
"""The logit of an id that would end an answer too soon. It is finite, so that a grammar which
allows nothing else can still end."""


class TorchSampler:
    """See `Sampler`."""

    graph_safe = False

    def __init__(self) -> None:
        self._options: dict[int, SamplingOptions] = {}

    def assign(self, options: Mapping[int, SamplingOptions]) -> None:
        self._options.update(options)

    def forbid(self, logits: Tensor, masks: Tensor) -> None:
        for words in masks[masks[:, 0] >= 0].cpu().numpy():
            index, mask = words[0], words[1:].view(np.uint8)
            forbidden = np.unpackbits(~mask, bitorder="little")[: logits.shape[1]].view(bool)
            logits[index].masked_fill_(torch.from_numpy(forbidden).to(logits.device), -math.inf)

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor, history: Tensor) -> Choices:
        count = len(rows)
        choices = Choices(rows.new_zeros(count), logits.new_zeros(count), logits.new_ones(count, 5))
        places = enumerate(zip(rows.tolist(), positions.tolist(), strict=True))
        live = [(index, row, position) for index, (row, position) in places if row != PADDING_ROW]
        for index, row, position in live:
            options = self._options.get(row, SamplingOptions())
            scores = logits[index].clone() if options.raw_logprobs else logits[index]
            _edit(scores, history[row, : position + 1], options)
            if not scores.max().isfinite():
                choices.logprobs[index] = math.nan
                continue
            kept, cut = _truncate(scores, options)
            token, logprob = _pick(scores, kept, position, options)
            if options.raw_logprobs:
                logprob = logits[index].log_softmax(0)[token]
                cut = cut.new_tensor([0, math.inf, 0, math.inf, 1])
            choices.tokens[index], choices.logprobs[index] = token, logprob
            choices.cuts[index] = cut
        # Only now, because a choice overwrites the draft that later rows count as history.
        for index, row, position in live:
            history[row, position + 1 : position + 2] = choices.tokens[index]
        return choices

    def rank(self, logits: Tensor, choices: Choices, indices: Tensor, n: int) -> TopTokens:
        logits = logits[indices]
        best, reach, centre, radius, scale = choices.cuts[indices].T[:, :, None]
        gaps = best - logits
        dropped = gaps > reach
        dropped |= gaps.sub_(centre).abs_() > radius
        chosen = logits.gather(1, choices.tokens[indices, None].long())
        values, tokens = logits.masked_fill_(dropped, -math.inf).topk(top_width(n, logits.shape[1]))
        return TopTokens(tokens, (values - chosen) * scale + choices.logprobs[indices, None])


def sharpness(options: SamplingOptions) -> float:
    """Return 1 / temperature, held where float32 products of it are never 0 * inf."""
    return min(max(1 / options.temperature, 1e-30), 1e30)


def min_p_reach(options: SamplingOptions) -> float:
    """Return how far below the best logit a token is `min_p` times as likely as the best."""
    return -math.log(options.min_p) / sharpness(options) if options.min_p else math.inf


def _edit(logits: Tensor, history: Tensor, options: SamplingOptions) -> None:
    if options.logit_bias:
        tokens, biases = zip(*options.logit_bias, strict=True)
        logits[list(tokens)] += logits.new_tensor(biases)
    if options.penalises:
        _penalise(logits, history.long(), options)
    if len(history) < options.prompt_length + options.min_tokens:
        ends = list(options.end_ids)
        logits[ends] = logits[ends].clamp(max=HELD_BACK)


def _penalise(logits: Tensor, history: Tensor, options: SamplingOptions) -> None:
    seen, repetition = logits[history], options.repetition_penalty
    logits[history] = torch.where(seen < 0, seen * repetition, seen / repetition)
    first, per = (options.prompt_length, 1) if options.openai_penalties else (0, len(history))
    tokens, counts = history[first:].unique(return_counts=True)
    frequency = options.frequency_penalty * counts / per
    logits[tokens] = logits[tokens] - frequency - options.presence_penalty


def _truncate(logits: Tensor, options: SamplingOptions) -> tuple[Tensor | None, Tensor]:
    """Return the ids that survive (None for all), and their description as in `Choices.cuts`."""
    best, scale = float(logits.max()), sharpness(options)
    reach, centre, radius = math.inf, 0.0, math.inf
    kept = None
    if options.truncates:
        gaps = best - logits
        if 0 < options.top_k < len(gaps):
            reach = float(gaps.topk(options.top_k, largest=False).values[-1])
        if options.top_p < 1:
            near = gaps[gaps <= reach]
            reach = _radius_holding(options.top_p, near, (-near * scale).softmax(0))
        reach = min(reach, min_p_reach(options))
        if options.typical_p < 1:
            # A token's surprise differs from the entropy as its gap does from the mean gap.
            near = gaps[(gaps <= reach) & gaps.isfinite()]
            shares = (-near * scale).softmax(0)
            centre = float((shares * near).sum())
            radius = _radius_holding(options.typical_p, (near - centre).abs(), shares)
        kept = ((gaps <= reach) & ((gaps - centre).abs() <= radius)).nonzero()[:, 0]
    return kept, logits.new_tensor([best, reach, centre, radius, scale])


def _radius_holding(share: float, distances: Tensor, shares: Tensor) -> float:
    """Return the least distance within which the `shares` add up to `share` of their sum."""
    distances, order = distances.sort()
    mass = shares[order].double().cumsum(0)
    return float(distances[(mass < share * mass[-1]).sum()])


def _pick(
    logits: Tensor, kept: Tensor | None, position: int, options: SamplingOptions
) -> tuple[Tensor, Tensor]:
    """Return one of the `kept` ids, and its logprob among them."""
    if not options.samples:
        token = logits.argmax()
        return token, logits.log_softmax(0)[token]
    if kept is None:
        kept = torch.arange(len(logits), device=logits.device)
    scores = logits[kept]
    scores = (scores - scores.max()) * sharpness(options)
    winner = (scores + gumbel(options.seed, position, kept)).argmax()
    return kept[winner], scores.log_softmax(0)[winner]
