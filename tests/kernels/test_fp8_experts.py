"""Routed experts with FP8 activations against float64: the CUDA kernels, and their twin."""

from dataclasses import replace

import pytest
import torch

from shard.kernels import fp8
from shard.kernels.batch import PADDING_ROW
from shard.kernels.experts import Clamp
from shard.kernels.reference import TorchBackend
from tests.kernels.test_experts import Mixture
from tests.support import exact

IN_FP8 = ["awq", "fp8", "fp8-block", "mxfp4", "nvfp4"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def errors(mixture, x, rows=None, in_fp8=True):
    """Of the tokens that have an expert here. The others must get zeros."""
    found, (expected, weights) = mixture.run(x, rows), mixture.expected(x, rows, in_fp8=in_fp8)
    assert not found.cpu()[~weights.any(1)].any()
    return exact.errors(found, expected)[weights.any(1)]


def assert_close(errors):
    """A value between the two GEMMs may round the other way, and a token's scale may move many."""
    assert errors.median() < 0.01 and errors.max() < 0.05


class Cases:
    """What both backends must pass."""

    @pytest.mark.parametrize("kind", sorted(set(IN_FP8) - {"nvfp4"}))
    def test_only_the_activations_are_rounded(self, backend, kind):
        mixture = Mixture(backend, 3, hidden=392, width=200, kind=kind, top_k=2)
        x = exact.with_outliers(9, 392, backend.dtype, backend.device) / 4
        assert_close(errors(mixture, x))
        assert 0.02 < errors(mixture, x, in_fp8=False).median() < 0.08
        assert torch.equal(mixture.run(x), mixture.run(x))

    def test_nvfp4_rounds_each_value_times_its_scale(self, backend):
        def rounded(weight):
            whole = weight.super_scales.double()
            mantissa, exponent = (weight.dequantize() / whole).half().double().frexp()
            return torch.ldexp((mantissa * 16).round() / 16, exponent) * whole

        mixture = Mixture(backend, 3, hidden=400, width=208, kind="nvfp4", top_k=2)
        mixture.matrices = [tuple(map(rounded, pair)) for pair in mixture.matrices]
        assert errors(mixture, mixture.inputs(9)).median() < 0.025

    def test_each_token_has_its_own_scale_in_jobs_that_are_full_or_not(self, backend):
        mixture = Mixture(backend, 2, hidden=128, width=64, kind="awq", top_k=2)
        x = mixture.inputs(150)
        assert_close(errors(mixture, x * 2.0 ** torch.randint(-2, 4, (150, 1)).to(x)))

    def test_a_ranks_share_with_biases_a_clamp_act_order_and_padding(self, backend):
        options = {"top_k": 3, "biases": True, "act_order": True, "clamp": Clamp(1.5, 1.702)}
        mixture = Mixture(backend, 11, 160, 96, "mxfp4", held=range(4, 9), **options)
        assert_close(errors(mixture, mixture.inputs(20), torch.randint(PADDING_ROW, 3, (20,))))

    def test_the_cache_changes_no_bit(self, backend):
        mixture = Mixture(backend, 6, kind="fp8", top_k=2)
        x = mixture.inputs(8)
        assert torch.equal(mixture.run(x, experts=mixture.cached(2)), mixture.run(x))

    def test_a_token_that_is_not_a_number_harms_no_other(self, backend):
        mixture = Mixture(backend, 3, kind="awq", top_k=2)
        x = mixture.inputs(9)
        clean = mixture.run(x)
        x[0], x[1, 3] = torch.nan, torch.inf
        assert torch.equal(mixture.run(x)[2:], clean[2:])

    @pytest.mark.parametrize(("kind", "tokens"), [("awq", 3), ("dense", 5), ("q4_0", 5)])
    def test_what_stays_in_16_bits(self, backend, kind, tokens):
        mixture = Mixture(backend, 3, kind=kind, top_k=2)
        mixture.check(mixture.inputs(tokens))


class TestTwin(Cases):
    @pytest.fixture
    def backend(self):
        return TorchBackend("cpu", torch.float16, fp8_from=4)

    def test_which_formats_and_steps_get_it(self, backend):
        def suits(mixture, tokens, count=2):
            router = replace(mixture.router, weight=torch.empty(count, 0), top_k=8)
            return fp8.suits_experts(mixture.experts, router, tokens, 512)

        mixtures = {kind: Mixture(backend, 1, 256, 256, kind, top_k=1) for kind in exact.FORMATS}
        assert {kind for kind, each in mixtures.items() if suits(each, 1024)} == set(IN_FP8)
        steps = [(511, 8), (1024, 128), (4095, 512), (4096, 512)]
        assert [suits(mixtures["awq"], *step) for step in steps] == [False, True, False, True]


@pytest.mark.gpu
class TestCuda(Cases):
    @pytest.fixture
    def backend(self, cuda_in_fp8):
        if cuda_in_fp8.context.widens_fp8:
            pytest.skip("its experts stay in 16 bits")
        return cuda_in_fp8

    def test_a_block_takes_several_pieces_and_its_ring_turns(self, backend):
        backend.context.processors = 1
        mixture = Mixture(backend, 2, hidden=1280, width=128, kind="awq", top_k=1)
        assert_close(errors(mixture, mixture.inputs(12)))
