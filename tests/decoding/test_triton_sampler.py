"""The Triton sampler against its torch twin."""

import math

import numpy as np
import pytest
import torch

from shard.decoding import Choices, SamplingOptions
from shard.decoding.drafter import NgramDrafter
from shard.decoding.guides import Guide, pack_masks
from shard.decoding.reference import TorchSampler
from tests.support.compiler import compiled_launches
from tests.support.interpreter import INTERPRETED, TRITON_DEVICE, run_interpreted, triton_test

pytest.importorskip("triton")
from shard.decoding.gpu.drafter import TritonNgramDrafter
from shard.decoding.gpu.sampler import TritonSampler

OPTIONS = [
    SamplingOptions(),
    SamplingOptions(do_sample=True, seed=2**64 - 1),
    SamplingOptions(temperature=0.7, top_p=0.9, seed=1),
    SamplingOptions(top_k=40, seed=2**40),
    SamplingOptions(typical_p=0.3, seed=3),
    SamplingOptions(temperature=1.5, top_k=900, top_p=0.95, typical_p=0.8, seed=4),
    SamplingOptions(repetition_penalty=1.7, frequency_penalty=1.05, presence_penalty=-0.5),
    SamplingOptions(temperature=1e-40, top_p=1e-40, top_k=2**32 - 1),
    SamplingOptions(temperature=1e30, top_k=1, repetition_penalty=0.5),
    SamplingOptions(temperature=0.6, top_p=0.99, min_p=0.2, typical_p=0.9, seed=5),
    SamplingOptions(min_p=0.05, seed=6, raw_logprobs=True),
    SamplingOptions(
        temperature=0.8,
        top_k=50,
        logit_bias=((0, -100.0), (5, 9.0), (6, 30.0)),
        repetition_penalty=1.2,
        frequency_penalty=2.0,
        presence_penalty=0.5,
        openai_penalties=True,
        raw_logprobs=True,
        prompt_length=700,
        min_tokens=800,
        end_ids=(2, 6),
    ),
    SamplingOptions(logit_bias=((6, 30.0),), prompt_length=1, min_tokens=9, end_ids=(6,)),
    SamplingOptions(frequency_penalty=1.0, openai_penalties=True, prompt_length=900),
]
WIDTHS = [9001] if INTERPRETED else [7, 2048, 9001, 128256, 262208]


def random_logits(kind, count, width):
    logits = torch.randn(count, width, generator=torch.Generator().manual_seed(width))
    if kind == "peaked":
        return logits * 4
    if kind == "tied":
        return (logits * 2).round() + 0.0
    if kind == "masked":
        logits[:, : width // 2] = -math.inf
        logits[:, -1] = -1e20
    return logits


def sample(sampler, device, logits, options=OPTIONS, rows=None, length=1500):
    count, width = logits.shape
    generator = torch.Generator().manual_seed(0)
    history = torch.randint(width, (count, length), generator=generator).int().to(device)
    rows = torch.tensor(rows or range(count), dtype=torch.int32, device=device)
    positions = (length - 1 - 7 * torch.arange(count)).int().to(device)
    sampler.assign(dict(enumerate(options)))
    logits = logits.to(device, copy=True)
    return sampler.sample(logits, rows, positions, history), logits, history


def on_device(rows):
    return TritonSampler(rows, torch.device(TRITON_DEVICE))


@pytest.mark.slow
def test_on_the_cpu():
    run_interpreted(__file__)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 90])
def test_masking_and_ranking_compile_once_for_a_vocabulary(architecture):
    sampler = TritonSampler(1, torch.device("cpu"))
    with compiled_launches(architecture) as binaries:
        for count, n, skip in [(1, 1, 0), (16, 16, 1), (3, 1024, 3)]:
            logits = torch.empty(count + skip, 128257)[skip:]
            ids = torch.zeros(count + skip, dtype=torch.int32)[skip:]
            sampler.forbid(logits, torch.zeros(count + skip, 4010, dtype=torch.int32)[skip:])
            sampler.rank(logits, Choices(ids, ids.float(), torch.ones(count, 5)), ids, n)
    assert [len(variants) for variants in binaries.values()] == [1, 1, 1]


def test_each_kernel_compiles_once_whatever_the_sizes():
    sampler = TritonSampler(32, torch.device("cpu"))
    with compiled_launches() as binaries:
        for count, width, length, skip in [(1, 128256, 16, 0), (32, 481, 1, 1), (3, 1, 77, 3)]:
            logits = torch.empty(count + skip, width)[skip:]
            rows = torch.zeros(count + skip, dtype=torch.int32)[skip:]
            history = torch.zeros(32, length, dtype=torch.int32)
            sampler.sample(logits, rows, rows, history)
            TritonNgramDrafter().draft(history, rows, rows, count)
    assert [len(variants) for variants in binaries.values()] == [1, 1, 1]


@triton_test
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kind", ["flat", "peaked", "tied", "masked"])
def test_every_option_matches_the_twin(kind, width):
    raw = random_logits(kind, len(OPTIONS), width)
    want, want_logits, want_history = sample(TorchSampler(), "cpu", raw)
    got, logits, history = sample(on_device(len(OPTIONS)), TRITON_DEVICE, raw)
    assert got.tokens.tolist() == want.tokens.tolist()
    assert torch.equal(history.cpu(), want_history)
    torch.testing.assert_close(logits.cpu(), want_logits)
    torch.testing.assert_close(got.logprobs.cpu(), want.logprobs, atol=2e-4, rtol=0)
    every = torch.arange(len(OPTIONS))
    ranker = TorchSampler() if INTERPRETED else on_device(1)  # the interpreter is slow at this
    top = ranker.rank(logits, got, every.to(TRITON_DEVICE), 5).logprobs.cpu()
    want_top = TorchSampler().rank(want_logits, want, every, 5).logprobs
    torch.testing.assert_close(top, want_top, atol=2e-3, rtol=1e-5)


@triton_test
@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[5], OPTIONS[11]])
def test_rows_that_are_not_finite_are_reported_and_padding_is_ignored(options):
    raw = random_logits("flat", 6, 2500)
    raw[0], raw[1, 2400], raw[2, 3], raw[3], raw[4] = math.nan, math.nan, math.inf, -math.inf, 1
    raw[5] = math.nan
    rows = [0, 1, 2, 3, 4, -1]
    want, _, want_history = sample(TorchSampler(), "cpu", raw, [options] * 6, rows)
    got, _, history = sample(on_device(6), TRITON_DEVICE, raw, [options] * 6, rows)
    assert got.logprobs.isnan().tolist() == [True] * 4 + [False] * 2
    torch.testing.assert_close(got.logprobs.cpu(), want.logprobs, equal_nan=True)
    assert got.tokens.tolist() == want.tokens.tolist()
    assert torch.equal(history.cpu(), want_history)


@triton_test
@pytest.mark.parametrize("width", sorted({7, *WIDTHS}))
def test_masks_forbid_exactly_the_tokens_that_they_lack(width):
    allowed = np.random.default_rng(width).random((3, width + 70)) < 0.5  # longer than the logits
    masks = dict(zip([3, 0, 2], np.packbits(allowed, axis=1, bitorder="little"), strict=True))
    guides = [Guide(1), *(Guide(index, mask) for index, mask in masks.items())]
    packed = pack_masks(guides, 5, width, torch.device("cpu")).to(TRITON_DEVICE)
    raw = random_logits("flat", 4, width + 5)
    want = raw.clone()
    for index, row in zip(masks, torch.from_numpy(allowed), strict=True):
        want[index, :width].masked_fill_(~row[:width], -math.inf)
    for sampler in (TorchSampler(), on_device(1)):
        logits = raw.to(TRITON_DEVICE, copy=True)
        sampler.forbid(logits[:, :width], packed)
        assert torch.equal(logits.cpu(), want)


@triton_test
@pytest.mark.parametrize("width", sorted({7, *WIDTHS}))
def test_ranking_is_a_stable_sort(width):
    logits = random_logits("tied", 6, width)
    logits[1] = torch.linspace(-9, 0, width)  # the best are neighbours, at the very end
    logits[2] = 1
    logits[3, 1:-2] = -math.inf
    logits[4] = math.nan
    ids = torch.zeros(6, dtype=torch.int32, device=TRITON_DEVICE)
    cuts = torch.tensor([0, math.inf, 0, math.inf, 1], device=TRITON_DEVICE).repeat(6, 1)
    cuts[5, :4] = cuts.new_tensor([2, 3, 2, 2 - 1e-3])  # keeps the logits from -1 to below 2
    sent, rows = logits.to(TRITON_DEVICE, copy=True), [5, 0, 1, 2, 3, 4]
    top = on_device(1).rank(sent, Choices(ids, sent[:, 0].clone(), cuts), ids.new_tensor(rows), 4)
    tokens, logprobs = top.tokens.cpu(), top.logprobs.cpu()
    logits[5].masked_fill_((logits[5] < -1) | (logits[5] >= 2), -math.inf)
    want, want_tokens = (
        each[:, :20] for each in logits[rows[:-1]].sort(descending=True, stable=True)
    )
    torch.testing.assert_close(logprobs[:-1], want)
    assert torch.equal(tokens[:-1][want.isfinite()], want_tokens[want.isfinite()])
    assert not logprobs[-1].isfinite().any() and 0 <= tokens.min() <= tokens.max() < width


@triton_test
@pytest.mark.parametrize("alphabet", [2, 30, 100_000])
def test_drafts_match_the_twin(alphabet):
    history = torch.randint(alphabet, (3, 5000), generator=torch.Generator().manual_seed(1)).int()
    rows = torch.tensor([2, 0, -1, 1, 1, 0], dtype=torch.int32)
    positions = torch.tensor([4999, 0, 77, 3, 4096, 40], dtype=torch.int32)
    inputs = [tensor.to(TRITON_DEVICE) for tensor in (history, rows, positions)]
    want = NgramDrafter().draft(history, rows, positions, 5)
    assert TritonNgramDrafter().draft(*inputs, 5).tolist() == want.tolist()


@pytest.mark.gpu
def test_a_graph_captured_for_greedy_serves_every_option_with_the_same_bits():
    count, width = len(OPTIONS), 128256
    raw = random_logits("flat", count, width).cuda()
    history = torch.randint(width, (count, 64), dtype=torch.int32, device="cuda")
    rows = torch.arange(count, dtype=torch.int32, device="cuda")
    sampler = on_device(count)
    sampler.sample(raw.clone(), rows, rows, history)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = sampler.sample(raw.clone(), rows, rows, history)
    sampler.assign(dict(enumerate(OPTIONS)))
    eager = sampler.sample(raw.clone(), rows, rows, history)
    for _ in range(50):
        graph.replay()
        assert torch.equal(replayed.tokens, eager.tokens)
        assert torch.equal(replayed.logprobs, eager.logprobs)
