"""GEMMs with FP8 activations against float64: the CUDA kernels, and their torch twin on the CPU."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad

from shard.errors import KernelError
from shard.kernels.backend import Gate
from shard.kernels.cuda.selftest import self_test
from shard.kernels.reference import TorchBackend
from shard.kernels.weights import Encoding, QuantizedWeight
from tests.support import exact
from tests.support.exact import errors, in_e4m3

FEWEST = 4
E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Cases:
    """What both backends must pass."""

    @pytest.mark.parametrize("name", exact.FORMATS)
    def test_each_weight_moves_by_half_a_step_at_most(self, backend, name):
        weight = exact.FORMATS[name](144, 160)
        dense = weight.dequantize().double()
        found = backend.linear(identity(160, backend), backend.pack(weight)).cpu().double().T
        largest = dense.abs().amax(1, keepdim=True)
        limit = (2**-4 + 2**-6) * dense.abs() + largest * 2**-17 + 2**-24
        if weight.offsets is not None:  # which are rounded apart
            limit += largest * 2**-7
        assert ((found - dense).abs() <= limit).all()

    def test_fp8_weights_with_a_scale_for_each_output_stay_as_they_are(self, backend):
        """Even in a row that has no large value, as when the whole matrix shares a scale."""
        weight = exact.FORMATS["fp8"](16, 256)
        codes = torch.arange(256, dtype=torch.uint8)
        weight.values[0], weight.values[1] = codes.where(codes % 128 < 127, 0), codes % 77
        weight.scales[2] *= -1
        found = backend.linear(identity(256, backend) * 1024, backend.pack(weight)).cpu().T
        eps = torch.finfo(backend.dtype).eps
        torch.testing.assert_close(found.float(), weight.dequantize() * 1024, rtol=eps, atol=1e-7)

    @pytest.mark.parametrize("width", [16, 208, 768, 2048, 2064, 4104, 16_424])
    def test_each_token_has_its_own_scale(self, backend, width):
        sizes = torch.tensor([[1], [300], [1e-3], [0], [1]])
        x = exact.with_outliers(5, width, torch.float32, "cpu") * sizes
        x[4, -1] = -60_000
        x = x.to(backend.device, backend.dtype)
        last = pad(torch.eye(16), (width - 16, 0)).to(E4M3).view(torch.uint8)
        weight = QuantizedWeight(last, torch.ones(16, 1), None, width, 8, encoding=Encoding.E4M3)
        found = backend.linear(x, backend.pack(weight)).cpu().double()
        eps = torch.finfo(backend.dtype).eps
        torch.testing.assert_close(found, in_e4m3(x)[:, -16:], rtol=eps, atol=1e-7)

    @pytest.mark.parametrize(
        ("n", "k", "group_size", "shuffled"),
        [(16, 8, 32, False), (272, 301, 32, False), (96, 192, 64, True), (48, 2176, 128, False)],
    )
    def test_shapes_and_outliers(self, backend, n, k, group_size, shuffled):
        weight = exact.random_weight(n, k, 4, group_size, shuffled)
        packed = backend.pack(weight)
        x = exact.with_outliers(7, k, backend.dtype, backend.device)
        found = backend.linear(x, packed)
        assert errors(found, linear_in_e4m3(x, weight)).max() < 0.007
        assert 0.01 < errors(found, exact.linear(x, weight)).mean() < 0.05
        assert torch.equal(found, backend.linear(x, packed))

    @pytest.mark.parametrize("seed", range(6))
    def test_any_shape_follows_a_power_of_two_and_an_order_of_its_tokens(self, backend, seed):
        torch.manual_seed(seed)
        tokens, n, k = (int(torch.randint(*span, ())) for span in ((FEWEST, 12), (1, 12), (9, 400)))
        weight = exact.random_weight(16 * n, k, group_size=32 << seed % 3, shuffled=seed % 2)
        packed, order = backend.pack(weight), torch.randperm(tokens)
        x = exact.with_outliers(tokens, k, backend.dtype, backend.device)
        found = backend.linear(x, packed)
        assert errors(found, linear_in_e4m3(x, weight)).max() < 0.007
        moved = backend.linear(x[order] * 4, packed) / 4
        torch.testing.assert_close(moved, found[order], rtol=0, atol=1e-7)

    @pytest.mark.parametrize("gate", [None, *Gate])
    def test_bias_addend_and_gate(self, backend, gate):
        weight = exact.random_weight(2064, 128)
        x = exact.with_outliers(5, 128, backend.dtype, backend.device)
        bias, addend = torch.randn(2064).to(x), torch.randn(5, 2064).to(x)
        found = backend.linear(x, backend.pack(weight), bias=bias, addend=addend, gate=gate)
        assert errors(found, linear_in_e4m3(x, weight, bias, addend, gate)).max() < 0.007

    def test_sums_are_kept_in_float32(self, backend):
        """They pass float16's range, and then gain terms that 16 bits of mantissa would lose."""
        x = torch.full((FEWEST, 8192), 2.0**-8)
        x[:, :128], x[:, -128:] = 1, -1
        weight = exact.random_weight(16, 8192)
        weight.values[:], weight.zeros[:], weight.scales[:] = 1, 0, 1
        weight.values[:, :128] = weight.values[:, -128:] = 14
        found = backend.linear(x.to(backend.device, backend.dtype), backend.pack(weight))
        assert found.float().unique().tolist() == pytest.approx([31], rel=0.01)

    @pytest.mark.parametrize("value", [torch.nan, torch.inf])
    def test_a_token_that_is_not_finite_spoils_itself_alone(self, backend, value):
        packed = backend.pack(exact.random_weight(32, 200))
        x = exact.with_outliers(5, 200, backend.dtype, backend.device)
        clean = backend.linear(x, packed)
        x[2, 77] = value
        found, others = backend.linear(x, packed), [0, 1, 3, 4]
        assert found[2].isnan().all() and torch.equal(found[others], clean[others])

    def test_what_stays_in_16_bits(self, backend):
        weight, odd = exact.random_weight(32, 128), exact.random_weight(30, 128)
        dense = weight.dequantize().to(backend.device, backend.dtype)
        x = exact.with_outliers(FEWEST, 128, backend.dtype, backend.device)
        for found, expected in (
            (backend.linear(x[1:], backend.pack(weight)), exact.linear(x[1:], weight)),
            (backend.logits(x, backend.pack(weight)), exact.linear(x, weight)),
            (backend.linear(x, backend.pack(odd)), exact.linear(x, odd)),
            (backend.linear(x, dense), exact.linear(x, dense)),
        ):
            assert errors(found, expected).max() < 0.007


class TestTwin(Cases):
    @pytest.fixture
    def backend(self, dtype):
        return TorchBackend("cpu", dtype, fp8_from=FEWEST)


@pytest.mark.gpu
class TestCuda(Cases):
    @pytest.fixture
    def backend(self, cuda_in_fp8):
        return cuda_in_fp8

    def test_the_self_test_covers_it(self, backend, monkeypatch):
        def without_strides(*operands, out, **options):
            return right(*operands, out=out, **options) if out.is_contiguous() else out.zero_()

        right = torch._scaled_mm
        self_test(backend)
        monkeypatch.setattr(torch, "_scaled_mm", without_strides)
        with pytest.raises(KernelError, match="FP8 MLP kernel is off"):
            self_test(backend)

    @pytest.mark.parametrize("gate", [None, *Gate])
    @pytest.mark.parametrize(("hidden", "inner"), [(2064, 48), (80, 2096), (8216, 16), (8, 16_400)])
    def test_quantizing_in_the_norm_and_the_epilogue_changes_no_bit(
        self, backend, gate, hidden, inner
    ):
        up = backend.pack(exact.random_weight(2 * inner if gate else inner, hidden))
        down = backend.pack(exact.random_weight(16, inner))
        x = exact.with_outliers(5, hidden, backend.dtype, backend.device)
        norm = torch.randn(hidden, device=backend.device)
        normed = backend.rms_norm(x, norm, 1e-5, feeds=up)
        wide = backend.linear(normed, up, gate=gate, feeds=down)
        assert normed.dtype == wide.dtype == E4M3
        apart = backend.linear(backend.linear(backend.rms_norm(x, norm, 1e-5), up, gate=gate), down)
        assert torch.equal(backend.linear(wide, down), apart)

    def test_a_result_is_not_quantized_for_a_matrix_that_cannot_read_it(self, backend):
        first = backend.pack(exact.random_weight(128, 128))
        x = exact.with_outliers(5, 128, backend.dtype, backend.device)
        norm = torch.ones(128, device=backend.device)
        shuffled, odd = exact.random_weight(16, 128, shuffled=True), exact.random_weight(30, 128)
        for feeds in (backend.pack(shuffled), backend.pack(odd), x):
            assert backend.linear(x, first, feeds=feeds).dtype == backend.dtype
            assert backend.rms_norm(x, norm, 1e-5, feeds=feeds).dtype == backend.dtype

    @pytest.mark.parametrize(
        ("name", "tokens", "n", "k", "gate"),
        [
            ("fp8", 128, 144, 1000, None),
            ("fp8-block", 131, 48, 640, Gate.SILU),
            ("fp8", 64, 272, 384, Gate.GELU_TANH),
            ("fp8-block", 300, 16, 1024, None),
            pytest.param("fp8-block", 1023, 6144, 512, Gate.SILU, marks=pytest.mark.hardware),
            pytest.param("fp8", 570, 2064, 2048, None, marks=pytest.mark.hardware),
        ],
    )
    def test_hopper_rounds_only_the_tokens(self, backend, name, tokens, n, k, gate):
        if not backend.context.has_wgmma:
            pytest.skip("needs wgmma")
        weight = exact.FORMATS[name](n, k)
        x = exact.with_outliers(tokens, k, backend.dtype, backend.device)
        x *= torch.rand(tokens, 1).to(x) + 0.1
        bias, addend = torch.randn(n).to(x), torch.randn(tokens, n).to(x)
        packed, terms = backend.pack(weight), {"bias": bias, "addend": addend, "gate": gate}
        found = backend.linear(x, packed, **terms)
        assert errors(found, exact.linear(in_e4m3(x), weight, **terms)).max() < 0.007
        assert torch.equal(found, backend.linear(x, packed, **terms))

    def test_a_large_matrix_is_unpacked_in_pieces(self, backend):
        weight = exact.random_weight(592, 200)
        packed = backend.pack(weight)
        backend.context.unpacked = backend.context.unpacked[: 128 * 256]  # two rows of tiles
        x = exact.with_outliers(5, 200, backend.dtype, backend.device)
        assert errors(backend.linear(x, packed), linear_in_e4m3(x, weight)).max() < 0.007

    @pytest.mark.hardware
    def test_offsets_past_2_to_the_31(self, backend):
        up, down = exact.random_weight(16384, 128), exact.random_weight(16, 16384)
        up, down = backend.pack(replace(up, scales=up.scales / 8)), backend.pack(down)
        x = torch.zeros(131_080, 128, device=backend.device, dtype=backend.dtype)
        x[-20:].normal_()
        expected = backend.linear(backend.linear(x[-20:], up), down).cpu().double()
        for feeds in (None, down):
            found = backend.linear(backend.linear(x, up, feeds=feeds), down)[-20:]
            assert errors(found, expected).max() < 0.02

    @pytest.mark.hardware
    def test_a_graph_replays_it(self, backend):
        packed = backend.pack(exact.random_weight(256, 256))
        x, graph = torch.zeros(64, 256).to(backend.device, backend.dtype), torch.cuda.CUDAGraph()
        backend.linear(x, packed)
        with torch.cuda.graph(graph):
            found = backend.linear(backend.linear(x, packed, feeds=packed), packed)
        x.normal_()
        graph.replay()
        assert torch.equal(found, backend.linear(backend.linear(x, packed), packed))


def identity(size, backend):
    return torch.eye(size, device=backend.device, dtype=backend.dtype)


def linear_in_e4m3(x, weight, *epilogue):
    x, dense = (
        x if weight.input_order is None else x.cpu()[:, weight.input_order],
        weight.dequantize(),
    )
    return exact.linear(in_e4m3(x), in_e4m3(dense.bfloat16(), dense), *epilogue)
