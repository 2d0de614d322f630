"""What a user is told when the GPU cannot be used."""

from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from shard.errors import KernelError, SettingsError
from shard.kernels import select
from shard.kernels.cuda import backend as cuda_backend
from shard.kernels.cuda.bindings import Bindings
from shard.kernels.cuda.card import Card
from shard.kernels.cuda.selftest import self_test
from shard.kernels.reference import TorchBackend

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
BUILT_FOR = Path(__file__).parents[2] / "build/csrc/cards"


def pretend_card(monkeypatch, name, capability):
    properties = SimpleNamespace(major=capability[0], minor=capability[1], multi_processor_count=40)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)


class SwappedNibbles(TorchBackend):
    def linear(self, x, weight, **epilogue):
        return super().linear(x, weight, **epilogue).flip(1)


def test_the_library_loads_without_a_gpu():
    assert Bindings().toolkit_version >= (12, 6)


def test_a_missing_library_says_how_to_get_it(tmp_path):
    with pytest.raises(KernelError, match="make install"):
        Bindings(tmp_path / "libnibble.so")


def test_an_old_card_is_refused_by_name(monkeypatch):
    pretend_card(monkeypatch, "Tesla V100", (7, 0))
    with pytest.raises(KernelError, match=r"Tesla V100 .* 7\.0, .* 7\.5 .*--kernels torch"):
        select.select_backend("cuda:0", torch.float16)
    assert select.select_backend("cuda:0", torch.float16, "torch").name == "torch"


@pytest.mark.parametrize(
    ("capability", "architecture", "has_wgmma"),
    [
        ((7, 5), 75, False),
        ((8, 6), 80, False),
        ((8, 9), 89, False),
        ((9, 0), 90, True),
        ((10, 0), 90, False),
        ((12, 1), 90, False),
    ],
)
def test_which_code_a_card_runs(monkeypatch, capability, architecture, has_wgmma):
    if not (BUILT_FOR.exists() and BUILT_FOR.read_text().startswith("75 80 89 90")):
        pytest.skip("needs a checkout that was built with CUDA_ARCHS=all")
    pretend_card(monkeypatch, "A card", capability)
    card = Card(Bindings(), GPU)
    assert (card.architecture, card.has_wgmma) == (architecture, has_wgmma)
    assert card.widens_fp8 == (capability == (10, 0))
    assert card.has_dependent_launch == (capability >= (9, 0))
    assert select.lacks_bfloat16(GPU, "auto") == (capability == (7, 5))
    assert not select.lacks_bfloat16(GPU, "torch")
    portable = Card(Bindings(), GPU, portable=True)
    assert portable.architecture == min(architecture, 80)
    assert not (portable.has_wgmma or portable.has_dependent_launch)


def test_a_library_for_other_cards_says_so(monkeypatch):
    pretend_card(monkeypatch, "Tesla T4", (7, 5))
    monkeypatch.setattr(Bindings, "architecture", lambda self, capability: 0)
    with pytest.raises(KernelError, match=r"T4 .* newer cards only.*CUDA_ARCHS"):
        select.select_backend("cuda:0", torch.float16)


def test_turing_refuses_bfloat16(monkeypatch):
    pretend_card(monkeypatch, "Tesla T4", (7, 5))
    monkeypatch.setattr(Bindings, "architecture", lambda self, capability: 75)
    with pytest.raises(SettingsError, match=r"T4 have no bfloat16.*--dtype float16"):
        select.select_backend("cuda:0", torch.bfloat16)


def test_fp8_needs_code_that_was_built_for_it(monkeypatch):
    pretend_card(monkeypatch, "NVIDIA L4", (8, 9))
    monkeypatch.setattr(Bindings, "architecture", lambda self, capability: 80)
    with pytest.raises(KernelError, match=r"L4 runs was built for sm_80.*--activations 16bit"):
        select.select_backend("cuda:0", torch.float16, fp8_from=1024)


def test_an_error_in_cublas_fails_the_self_test_and_names_the_flag(monkeypatch):
    def refuse(*_):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

    pretend_card(monkeypatch, "NVIDIA L4", (8, 9))
    monkeypatch.setattr(Bindings, "architecture", lambda self, capability: 89)
    monkeypatch.setattr("shard.kernels.reference.matrices.gemm_in_fp8", refuse)
    twin = TorchBackend(CPU, torch.float16, fp8_from=8)
    monkeypatch.setattr(cuda_backend, "CudaBackend", lambda *_, **__: twin)
    with pytest.raises(KernelError, match=r"L4: CUBLAS_STATUS.*--activations 16bit"):
        select.select_backend("cuda:0", torch.float16, fp8_from=8)


def test_rounding_alone_never_fails_the_self_test_of_fp8():
    self_test(TorchBackend(CPU, torch.bfloat16, fp8_from=1024))


def test_the_self_test_never_attends_straight_after_attending():
    """A GPU would fetch keys that are still on their way, as `Backend.attend` says."""
    backend = Mock(wraps=TorchBackend(CPU, torch.float16), device=CPU, dtype=torch.float16)
    backend.fp8_from = None
    self_test(backend)
    names = [name for name, *_ in backend.method_calls]
    assert [before for before, name in pairwise(names) if name == "attend"] == ["linear"] * 3


def test_a_wrong_kernel_fails_the_self_test(monkeypatch):
    self_test(TorchBackend(CPU, torch.bfloat16))
    pretend_card(monkeypatch, "NVIDIA A10", (8, 6))
    monkeypatch.setattr(Bindings, "architecture", lambda self, capability: 80)
    wrong = SwappedNibbles(CPU, torch.float16)
    monkeypatch.setattr(cuda_backend, "CudaBackend", lambda *_, **__: wrong)
    with pytest.raises(KernelError, match=r"A10: the GEMM kernel is off.*driver 580"):
        select.select_backend("cuda:0", torch.float16)


@pytest.mark.gpu
def test_the_kernels_pass_the_self_test(cuda):
    self_test(cuda)


def test_an_old_driver_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(select, "_driver_version", lambda: (12, 4))
    with pytest.raises(SettingsError, match=r"supports CUDA 12\.4.*driver 580"):
        select.resolve_device("cuda")
    assert select.resolve_device("auto") == CPU
