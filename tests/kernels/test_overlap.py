"""Kernels that run beside their neighbours give the same bits as when they run alone."""

from dataclasses import replace

import pytest
import torch

from shard.kernels.backend import Gate
from shard.kernels.lora import ALIGNMENT, LoraSite
from tests.support import exact

pytestmark = [pytest.mark.gpu, pytest.mark.hardware]

HIDDEN, MLP, RANK = 4096, 14336, 16


def adapters(count, inputs, outputs, dtype):
    size = RANK * (inputs + outputs)
    values = (torch.randn(count * size) / 64).to(dtype)
    directory = torch.tensor([[[slot * size // ALIGNMENT, RANK]] for slot in range(count)]).int()
    return LoraSite.of(values, directory, [range(outputs)], RANK)


def steps_that_differ(cuda, tokens, repeats=200):
    """Run an MLP with an adapter for each token, whose loads crowd the SMs during its GEMMs."""
    from shard.kernels.lora.gpu import add_lora

    with cuda.device:
        up, down = (cuda.pack(exact.random_weight(*s)) for s in [(2 * MLP, HIDDEN), (HIDDEN, MLP)])
        first, second = (adapters(tokens, *w.shape[::-1], cuda.dtype) for w in (up, down))
        x, norm = torch.randn(tokens, HIDDEN).to(cuda.dtype), torch.ones(HIDDEN)
        slots = torch.arange(tokens).int()

    def mlp(pause=lambda: None):
        normed = cuda.rms_norm(x, norm, 1e-5)
        wide = cuda.linear(normed, up, addend=add_lora(first, normed, slots, None), gate=Gate.SILU)
        pause()
        product = cuda.linear(wide, down, addend=x)
        pause()
        return add_lora(replace(second, follows_gemm=True), wide, slots, product)

    inputs, graph = (x.clone(), x.flip(1)), torch.cuda.CUDAGraph()
    alone = [(x.copy_(each), mlp(torch.cuda.synchronize))[1] for each in inputs]
    with torch.cuda.graph(graph):
        found = mlp()
    differing = 0
    for step in range(repeats):
        x.copy_(inputs[step % 2])  # so that whatever is read too early is wrong
        graph.replay()
        differing += not torch.equal(found, alone[step % 2])
    return differing


@pytest.mark.parametrize("tokens", [1, 8, 16, 32])
def test_a_gemm_among_adapters_repeats_bit_for_bit(cuda, tokens):
    assert steps_that_differ(cuda, tokens) == 0
