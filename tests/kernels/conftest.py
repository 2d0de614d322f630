"""The CUDA backend in each of its forms: on this machine's GPU, or as --card says."""

import pytest
import torch


@pytest.fixture(scope="module", params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture(scope="module", params=[False, True], ids=["native", "sm80"])
def cuda(request, dtype, card):
    from shard.kernels.cuda.backend import CudaBackend

    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    backend = CudaBackend(device, dtype, portable=request.param)
    if backend.context.is_turing and dtype == torch.bfloat16:
        pytest.skip("Turing has no bfloat16")
    if card and request.param:
        pytest.skip("a card runs its own kernels")
    return backend


@pytest.fixture
def cuda_in_fp8(cuda, card):
    """The same backend, with FP8 activations from 4 tokens on."""
    properties = torch.cuda.get_device_properties(cuda.device)
    if (properties.major, properties.minor) < (8, 9) or (card and card.architecture < 89):
        pytest.skip("needs FP8 tensor cores")
    portable = not cuda.context.has_dependent_launch
    return type(cuda)(cuda.device, cuda.dtype, portable=portable, fp8_from=4)
