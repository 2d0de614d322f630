"""Runs sequences through a model the way the engine does: in chunks, side by side, in pages."""

import functools
import math
from itertools import accumulate, pairwise

import pytest
import torch

from shard.checkpoint import open_checkpoint
from shard.kernels.batch import BLOCK_SIZE, PADDING_ROW, Batch, KVCache
from shard.kernels.cuda.bindings import Bindings
from shard.kernels.cuda.card import Card
from shard.kernels.reference import TorchBackend
from shard.kernels.select import _cuda_backend, select_backend
from shard.models import load_model
from shard.runner.graphs import prepare_graphs
from tests.support.graphs import capture


def load(folder, dtype=torch.float32, group=None, placement=None, **options):
    checkpoint = open_checkpoint(folder, **options)
    return load_model(checkpoint, TorchBackend("cpu", dtype), group, placement)


def load_on_gpu(folder, dtype, kernels="auto", fp8_from=None):
    return load_model(open_checkpoint(folder), gpu_backend(dtype, kernels, fp8_from))


def skip_without_fp8(device):
    if Card(Bindings(), torch.device(device)).architecture < 89:
        pytest.skip("needs FP8 tensor cores")


@functools.cache
def gpu_backend(dtype, kernels="auto", fp8_from=None):
    """Without a GPU, the test needs the `card` fixture."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if kernels != "torch" and dtype == torch.bfloat16 and Card(Bindings(), device).is_turing:
        pytest.skip("Turing has no bfloat16")
    if fp8_from:
        skip_without_fp8(device)
    if device.type == "cuda":
        return select_backend("cuda", dtype, kernels, fp8_from=fp8_from)
    if kernels != "auto":
        pytest.skip("an emulated card runs its own kernels")
    return _cuda_backend(device, dtype, portable=False, fp8_from=fp8_from)


class Session:
    """A KV pool full of NaN, whose blocks are dealt out to some requests in a shuffled order."""

    def __init__(self, model, requests, longest, drafted=0):
        self.device = model.backend.device
        blocks = requests * len(model.spec.cache_layout.windows) * math.ceil(longest / BLOCK_SIZE)
        order = torch.randperm(blocks, generator=torch.Generator().manual_seed(0))
        self.model = model
        self.table = order.view(requests, -1).to(self.device, torch.int32)
        self.cache = KVCache(
            model.spec.caches, blocks, model.backend.dtype, self.device, requests, drafted
        )
        self.cache.storage.fill_(torch.nan)
        self.cache.states.fill_(torch.nan)
        self.lengths = [0] * requests

    def step(self, new_tokens, padding=0, adapter_slot=None):
        """Append `new_tokens[row]` to each request, and return those tokens' logprobs by row."""
        order = sorted(new_tokens, key=lambda row: len(new_tokens[row]))
        tokens, rows, positions = [0] * padding, [PADDING_ROW] * padding, [0] * padding
        for row in order:
            tokens += new_tokens[row]
            rows += [row] * len(new_tokens[row])
            positions += range(self.lengths[row], self.lengths[row] + len(new_tokens[row]))
            self.lengths[row] += len(new_tokens[row])
        counts = [len(new_tokens[row]) for row in order]
        decoding = padding + counts.count(1)
        chunks = [count for count in counts if count > 1]
        batch = Batch(
            self._ints(positions),
            self._ints(rows),
            self.table,
            self.cache,
            decoding,
            chunk_bounds=self._ints(list(accumulate([decoding, *chunks]))) if chunks else None,
            longest_chunk=max(chunks, default=0),
            adapter_slots=None if adapter_slot is None else self._ints([adapter_slot] * len(rows)),
        )
        with torch.inference_mode():
            logits = self.model.logits(self.model.forward(self._ints(tokens), batch))
        return dict(zip(order, logits[padding:].log_softmax(-1).cpu().split(counts), strict=True))

    def _ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def logprobs(model, sequences, chunk=23, decoded=3, **options):
    """[length, vocabulary] for each sequence, whose last tokens are fed one at a time."""
    session = Session(model, len(sequences), max(map(len, sequences)))
    pieces = [[] for _ in sequences]
    while True:
        new_tokens = {}
        for row, (sequence, done) in enumerate(zip(sequences, session.lengths, strict=True)):
            if done < len(sequence):
                count = max(1, min(chunk, len(sequence) - decoded - done))
                new_tokens[row] = sequence[done : done + count]
        if not new_tokens:
            return [torch.cat(piece) for piece in pieces]
        for row, piece in session.step(new_tokens, padding=1, **options).items():
            pieces[row].append(piece)


def replayed_logprobs(model, sequences, decoded=3):
    """Those of each sequence's last tokens, from a step that was captured on padding alone."""
    session, size = Session(model, len(sequences), max(map(len, sequences))), len(sequences) + 1
    tokens, positions, rows = torch.zeros(3, size, dtype=torch.int32, device=session.device)
    batch = Batch(positions, rows.fill_(PADDING_ROW), session.table, session.cache, size)
    graph = _capture_on(model.backend, lambda: model.logits(model.forward(tokens, batch)))
    session.step({row: sequence[:-decoded] for row, sequence in enumerate(sequences)})
    steps = []
    for back in range(decoded, 0, -1):
        for row, sequence in enumerate(sequences):
            tokens[row], positions[row], rows[row] = sequence[-back], len(sequence) - back, row
        graph.replay()
        steps.append(graph.output[:-1].log_softmax(1).cpu())
    return list(torch.stack(steps, dim=1))


@torch.inference_mode()
def _capture_on(backend, step):
    if backend.name == "torch":
        return capture(step, whole=[backend])
    return prepare_graphs(lambda _: step(), [0], capture=True)[0]


def launches_in_a_layer(model):
    """The most from one layer's attention to the next, with a call of the backend as one."""
    zero, session = torch.zeros(1, dtype=torch.int32), Session(model, 1, 1)
    batch = Batch(zero, zero, session.table, session.cache, decode_tokens=1)
    launches = capture(lambda: model.forward(zero, batch), whole=[model.backend]).launches
    names = [launch.name for launch in launches if "empty" not in launch.name]
    places = [place for place, name in enumerate(names) if name == "attend"]
    return max(after - before for before, after in pairwise(places))


def greedy(model, prompt, steps):
    session, tokens = Session(model, 1, len(prompt) + steps), []
    for _ in range(steps):
        tokens.append(int(session.step({0: tokens[-1:] or prompt})[0][-1].argmax()))
    return tokens


def chosen(table, sequence):
    """The logprob of each token after the first."""
    return table[:-1].gather(1, torch.tensor(sequence[1:])[:, None]).flatten().tolist()
