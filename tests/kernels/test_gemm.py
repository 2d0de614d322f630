"""The CUDA GEMMs against float64."""

from functools import partial

import pytest
import torch

from shard.kernels.backend import Gate
from shard.kernels.cuda import tiling
from shard.kernels.cuda.gemm import describe
from tests.support import exact

pytestmark = pytest.mark.gpu

TOKEN_COUNTS = [1, 7, 9, 30, 64, 100, 129, 300]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("n", "k", "bits", "group_size", "shuffled"),
    [
        (128, 128, 4, 128, False),
        (960, 576, 4, 32, False),
        (96, 192, 4, 64, True),
        (576, 1536, 4, 1536, False),
        (1030, 2176, 4, 128, True),
        (333, 301, 3, 32, False),
        (6144, 4096, 4, 128, False),
        (640, 1024, 8, 128, False),
        (258, 904, 8, 32, False),
    ],
)
def test_shapes_and_formats(cuda, n, k, bits, group_size, shuffled):
    weight = exact.random_weight(n, k, bits, group_size, shuffled)
    packed = cuda.pack(weight)
    for tokens in TOKEN_COUNTS:
        x = exact.with_outliers(tokens, k, cuda.dtype, cuda.device)
        found = cuda.linear(x, packed)
        exact.assert_rounded(found, exact.linear(x, weight), cuda.dtype)
        assert torch.equal(found.cpu(), cuda.linear(x, packed).cpu())


@pytest.mark.parametrize("name", exact.FORMATS)
def test_every_encoding(cuda, name):
    weight = exact.FORMATS[name](390, 1312)
    packed, dense = cuda.pack(weight), weight.dequantize()
    for tokens in (*TOKEN_COUNTS, 1000):
        x = exact.with_outliers(tokens, 1312, cuda.dtype, cuda.device)
        exact.assert_rounded(cuda.linear(x, packed), exact.linear(x, dense), cuda.dtype)


@pytest.mark.parametrize("name", exact.FORMATS)
def test_each_weight_is_its_own_value(cuda, name):
    """Rows of the identity pick out single weights, which a large sum would hide."""
    weight = exact.FORMATS[name](128, 384)
    packed, expected = cuda.pack(weight), weight.dequantize().T.double()
    # An offset is rounded apart, at the size of the group's weights.
    size = expected.abs() if weight.offsets is None else largest_in_groups(expected, 16)
    finest = torch.finfo(torch.float16).smallest_normal * (cuda.dtype == torch.float16)
    limit = 1.51 * torch.finfo(cuda.dtype).eps * size.clamp(min=finest)
    eye = torch.eye(384, device=cuda.device, dtype=cuda.dtype)
    for tokens in (8, 16, 32, 64, 128, 384):
        found = torch.cat([cuda.linear(rows, packed) for rows in eye.split(tokens)]).cpu()
        assert ((found - expected).abs() <= limit).all()


def largest_in_groups(columns, size):
    return columns.abs().unflatten(0, (-1, size)).amax(1).repeat_interleave(size, 0)


@pytest.mark.parametrize("split", [1, 3, 8])
@pytest.mark.parametrize("name", ["awq", "fp8-block", "nvfp4", "nf4", "q4_k", "q6_k"])
def test_every_block_shape_on_hopper(cuda, name, split, monkeypatch):
    """Whatever the rule would choose, and with enough inputs for each ring to wrap."""
    if not cuda.context.has_wgmma:
        pytest.skip("needs wgmma")
    weight = exact.FORMATS[name](300, 1152 * split)
    packed, dense = cuda.pack(weight), weight.dequantize()
    matrix = describe(packed, cuda.dtype)
    for tokens in (*tiling._SHORT_BLOCKS, *tiling._long_blocks(matrix, fp8=False)):
        chosen = tiling.Cut(tokens, split).tiling(matrix, processors=2)
        monkeypatch.setattr(cuda.context, "tilings", lambda *_, chosen=chosen: (chosen,))
        x = exact.with_outliers(tokens + 3, 1152 * split, cuda.dtype, cuda.device)
        exact.assert_rounded(cuda.linear(x, packed), exact.linear(x, dense), cuda.dtype)


@pytest.mark.parametrize("gate", [None, Gate.SILU])
@pytest.mark.parametrize(("n", "token_counts"), [(600, (100, 250, 500)), (1100, (17, 64))])
def test_a_gemm_in_two_launches(cuda, gate, n, token_counts, monkeypatch):
    """A card of four SMs is left with a thin last wave by a small matrix."""
    if not cuda.context.has_wgmma:
        pytest.skip("needs wgmma")
    monkeypatch.setattr(cuda.context, "tilings", partial(tiling.wgmma_tilings, processors=4))
    k = 2048
    weight = exact.random_weight(n, k)
    packed = cuda.pack(weight)
    for tokens in token_counts:
        assert len(cuda.context.tilings(tokens, describe(packed, cuda.dtype))) == 2
        x = exact.with_outliers(tokens, k, cuda.dtype, cuda.device)
        bias = torch.randn(n, device=cuda.device).to(cuda.dtype)
        addend = exact.with_outliers(tokens, n, cuda.dtype, cuda.device)
        found = cuda.linear(x, packed, bias=bias, addend=addend, gate=gate)
        exact.assert_rounded(found, exact.linear(x, weight, bias, addend, gate), cuda.dtype, 4)


@pytest.mark.parametrize("gate", [None, *Gate])
@pytest.mark.parametrize("dense", [False, True])
def test_bias_addend_and_gate(cuda, gate, dense):
    n, k = 390 if gate else 391, 1024
    weight = exact.random_weight(n, k)
    if dense:
        weight = weight.dequantize().to(cuda.dtype).to(cuda.device)
    packed = weight if dense else cuda.pack(weight)
    for tokens in (1, 21, 131, 270):
        x = exact.with_outliers(tokens, k, cuda.dtype, cuda.device)
        bias = torch.randn(n, device=cuda.device).to(cuda.dtype)
        addend = exact.with_outliers(tokens, n, cuda.dtype, cuda.device)
        found = cuda.linear(x, packed, bias=bias, addend=addend, gate=gate)
        exact.assert_rounded(found, exact.linear(x, weight, bias, addend, gate), cuda.dtype, 4)


@pytest.mark.parametrize(
    ("n", "k"),
    [(1, 8), (33, 2880), (128, 2048), (1042, 2888), (2880, 4096), (4099, 1032), (130, 32_776)],
)
def test_a_dense_matrix_and_a_few_tokens(cuda, n, k):
    weight = (torch.randn(n, k) / k**0.5).to(cuda.device, cuda.dtype)
    bias = torch.randn(n).to(weight)
    for tokens in (1, 8, 19):
        x, addend = (exact.with_outliers(tokens, size, cuda.dtype, cuda.device) for size in (k, n))
        found = cuda.linear(x, weight, bias=bias, addend=addend)
        expected = exact.linear(x, weight, bias, addend)
        exact.assert_rounded(found.view(1, -1), expected.view(1, -1), cuda.dtype, 4)
        exact.assert_rounded(cuda.logits(x, weight), exact.linear(x, weight), cuda.dtype)


def test_logits_stay_in_float32(cuda):
    weight = exact.random_weight(1001, 256, 8, 32)
    dense = weight.dequantize().to(cuda.dtype).to(cuda.device)
    x = exact.with_outliers(5, 256, cuda.dtype, cuda.device)
    for stored, plain in ((cuda.pack(weight), weight), (dense, dense)):
        found = cuda.logits(x, stored)
        assert found.dtype == torch.float32
        exact.assert_rounded(found, exact.linear(x, plain), cuda.dtype)


def test_float16_scales_lose_nothing_in_bfloat16(cuda):
    weight = exact.random_weight(256, 256)
    found = cuda.linear(torch.eye(256, device=cuda.device, dtype=cuda.dtype), cuda.pack(weight))
    expected = weight.dequantize().T
    limit = 0.51 * torch.finfo(cuda.dtype).eps * expected.abs()
    assert ((found.cpu() - expected).abs() <= limit).all()


def test_sums_beyond_float16_are_kept(cuda):
    weight = exact.random_weight(128, 4096)
    weight.values[:, :2048], weight.values[:, 2048:], weight.zeros[:] = 15, 1, 8
    weight.scales[:] = 1
    x = torch.full((2, 4096), 14000, device=cuda.device, dtype=cuda.dtype)
    assert not cuda.linear(x, cuda.pack(weight)).any()


@pytest.mark.parametrize("tokens", [3, 100, 1100])
def test_a_block_that_takes_several_pieces(cuda, tokens):
    weight = exact.random_weight(70_000, 384)
    x = exact.with_outliers(tokens, 384, cuda.dtype, cuda.device)
    exact.assert_rounded(cuda.linear(x, cuda.pack(weight)), exact.linear(x, weight), cuda.dtype)


@pytest.mark.parametrize(("n", "k"), [(16384, 128), (128, 16384)])
@pytest.mark.hardware
def test_offsets_past_2_to_the_31(cuda, n, k):
    weight = exact.random_weight(n, k, shuffled=k > n)
    x = torch.zeros(131_080, k, device=cuda.device, dtype=cuda.dtype)
    x[-20:] = exact.with_outliers(20, k, cuda.dtype, cuda.device)
    found = cuda.linear(x, cuda.pack(weight))[-20:]
    exact.assert_rounded(found, exact.linear(x[-20:], weight), cuda.dtype)


@pytest.mark.parametrize("n", [600, 1153])
@pytest.mark.hardware
def test_a_long_prompt_unpacks_in_pieces_into_one_buffer(cuda, n, monkeypatch):
    if cuda.context.has_wgmma:
        pytest.skip("wgmma needs no unpacking")
    weight = exact.random_weight(n, 1000)
    packed = cuda.pack(weight)
    monkeypatch.setattr(cuda.context, "unpacked", cuda.context.unpacked[: 3 * 128 * 1024])
    x = exact.with_outliers(300, 1000, cuda.dtype, cuda.device)
    exact.assert_rounded(cuda.linear(x, packed), exact.linear(x, weight), cuda.dtype)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = cuda.linear(x, packed)
    assert torch.cuda.max_memory_allocated() - before < 3.1 * found.nbytes
