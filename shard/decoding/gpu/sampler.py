"""Launches the sampling kernels. Options live on the device, so one CUDA graph serves them all."""

from collections.abc import Mapping

import torch
import triton
from torch import Tensor

from shard.decoding.choices import Choices, TopTokens, top_width
from shard.decoding.gpu import editing, masking, picking, ranking, shaping, table
from shard.decoding.options import SamplingOptions
from shard.kernels.batch import to_device


class TritonSampler:
    """See `Sampler`."""

    graph_safe = True

    def __init__(self, rows: int, device: torch.device) -> None:
        self._options = torch.zeros(rows, table.WORDS.value, dtype=torch.int32, device=device)
        self.assign(dict.fromkeys(range(rows), SamplingOptions()))

    def assign(self, options: Mapping[int, SamplingOptions]) -> None:
        if options:
            records = [[row, *table.encode(request)] for row, request in options.items()]
            width = max(map(len, records))
            padded = [record + [0] * (width - len(record)) for record in records]
            sent = to_device(torch.tensor(padded, dtype=torch.int32), self._options.device)
            self._options[sent[:, 0], : width - 1] = sent[:, 1:]

    def forbid(self, logits: Tensor, masks: Tensor) -> None:
        vocabulary = logits.shape[1]
        masking.forbid_kernel[(len(masks), triton.cdiv(vocabulary, masking.BLOCK.value))](
            logits, masks, logits.stride(0), masks.stride(0), vocabulary, num_warps=4
        )

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor, history: Tensor) -> Choices:
        count, vocabulary = logits.shape
        parts = triton.cdiv(vocabulary, picking.BLOCK.value)
        cuts = logits.new_empty(count, table.CUT_WORDS.value)
        choices = Choices(rows.new_empty(count), logits.new_empty(count), cuts)
        arrivals = rows.new_empty(count)
        copies = logits.new_empty(count, vocabulary)
        inputs = (logits, rows.contiguous(), positions.contiguous(), history, self._options, copies)
        strides = (logits.stride(0), history.stride(0))
        shaping.shape_kernel[(count,)](
            *inputs,
            logits.new_empty(count, vocabulary),
            cuts,
            arrivals,
            *strides,
            vocabulary,
            num_warps=editing.LANES.value // 32,
        )
        picking.pick_kernel[(count, parts)](
            *inputs,
            cuts,
            arrivals,
            logits.new_empty(count, parts, picking.SUMMARY_WORDS.value),
            choices.tokens,
            choices.logprobs,
            *strides,
            history.shape[1],
            vocabulary,
            num_warps=4,
        )
        return choices

    def rank(self, logits: Tensor, choices: Choices, indices: Tensor, n: int) -> TopTokens:
        count, vocabulary = len(indices), logits.shape[1]
        parts = triton.cdiv(vocabulary, ranking.RUNS.value * ranking.RUN.value)
        runs, width = parts * ranking.RUNS.value, top_width(n, vocabulary)
        peaks = logits.new_empty(count, runs)
        top = TopTokens(
            logits.new_empty(count, width, dtype=torch.int64), logits.new_empty(count, width)
        )
        shared = (logits, indices.contiguous(), choices.cuts, peaks, logits.stride(0), vocabulary)
        ranking.peak_kernel[(count, parts)](*shared, num_warps=4)
        ranking.rank_kernel[(count,)](
            *shared,
            choices.tokens,
            choices.logprobs,
            top.tokens,
            top.logprobs,
            runs,
            width,
            ROOM=triton.next_power_of_2(runs),
            num_warps=1,  # so that no reduction waits at a barrier
        )
        return top
