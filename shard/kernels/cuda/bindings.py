"""The C interface of the kernel library. The structs mirror csrc/api.h field by field."""

import ctypes
from ctypes import POINTER, Structure, c_char_p, c_float, c_int, c_int64, c_uint8, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shard.errors import KernelError

DTYPE_CODES = {
    torch.float16: 0,
    torch.bfloat16: 1,
    torch.float8_e4m3fn: 2,
    torch.float8_e5m2: 3,
}


def _fields(**names_by_type: str) -> list[tuple[str, type]]:
    types = {"pointers": c_void_p, "ints": c_int, "floats": c_float}
    return [(name, types[kind]) for kind, names in names_by_type.items() for name in names.split()]


class Launch(Structure):
    _fields_ = _fields(pointers="stream", ints="dtype dependent")


class Output(Structure):
    _fields_ = _fields(pointers="out bias addend", ints="tokens channels epilogue")


class Matrix(Structure):
    _fields_ = (
        *_fields(
            pointers="tiles",
            ints="channel_tiles input_tiles tile_bytes encoding groups subgroups middle",
        ),
        ("code_book", c_uint8 * 32),
    )


class ScaledSums(Structure):
    _fields_ = _fields(pointers="sums x channel_scales", ints="inputs")


class Tiling(Structure):
    _fields_ = _fields(ints="tokens split stages most_blocks first_tile end_tile")


class Workspace(Structure):
    _fields_ = _fields(pointers="partials counters")


class HeadTransform(Structure):
    _fields_ = _fields(
        pointers="rotary_table query_norm key_norm",
        ints="rotary_size interleaved",
        floats="eps key_gain value_gain",
    )


class Attention(Structure):
    _fields_ = (
        *_fields(
            pointers="qkv out keys values positions rows block_table sinks",
            ints="table_width kv_dtype heads kv_heads head_size window",
            floats="scale soft_cap",
        ),
        ("transform", HeadTransform),
    )


class Runs(Structure):
    _fields_ = _fields(pointers="bounds", ints="count longest usual_splits max_splits")


class SharedPrefixes(Structure):
    _fields_ = (("runs", Runs), *_fields(pointers="lengths"))


class Router(Structure):
    _fields_ = _fields(
        pointers="bias correction",
        ints="experts groups top_groups top_k sigmoid normalize",
        floats="scale",
    )


class ExpertTable(Structure):
    _fields_ = _fields(
        pointers="slots tally ages misses", ints="first_expert experts first_spare_slot"
    )


class Routes(Structure):
    _fields_ = _fields(
        pointers="jobs choices queues first_rows", ints="tokens top_k job_rows most_jobs"
    )


class ExpertGemm(Structure):
    _fields_ = (
        ("matrix", Matrix),
        ("output", Output),
        ("slot_bytes", c_int64),
        *_fields(
            pointers="x",
            ints="inputs gathers follows_gemm split stages most_blocks",
            floats="clamp_limit clamp_slope",
        ),
    )


# Each kernel's arguments after the Launch. Structs are passed by address.
_SIGNATURES: dict[str, tuple[type, ...]] = {
    "sm90_gemm": (c_void_p, c_int, Matrix, Output, Tiling),
    "sm80_gemm": (c_void_p, c_int, Matrix, Output, Tiling, Workspace),
    "skinny_gemm": (c_void_p, c_void_p, c_int, c_int, Output),
    "unpack": (Matrix, c_void_p),
    "finish": (c_void_p, Output),
    "gather": (c_void_p, c_int, c_int, c_void_p, c_int, c_void_p, c_int),
    "rms_norm": (c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_int, c_int, c_float),
    "fp8_quantize": (c_void_p, c_void_p, c_int, c_int),
    "fp8_rms_norm": (c_void_p, c_void_p, c_void_p, c_int, c_int, c_float),
    "sm90_fp8_gemm": (c_void_p, Matrix, Output, Tiling),
    "fp8_unpack": (Matrix, c_void_p, c_void_p),
    "fp8_finish": (ScaledSums, Output, c_int),
    "store_kv": (Attention, c_int),
    "attend_decode": (Attention, c_int, c_int, c_int, c_int, SharedPrefixes, Workspace),
    "attend_prefixes": (Attention, SharedPrefixes, c_int, Workspace),
    "attend_runs": (Attention, Runs, c_int, Workspace),
    "sm90_attend_chunks": (Attention, c_void_p, c_int, c_int, c_int),
    "route": (c_void_p, c_void_p, Router, ExpertTable, Routes, Workspace),
    "fetch_experts": (c_void_p, c_void_p, c_int64, c_void_p, c_int64),
    "reorder_tokens": (c_void_p, Routes, c_void_p, c_void_p, c_int),
    "sm90_experts": (ExpertGemm, Routes),
    "sm80_experts": (ExpertGemm, Routes),
    "sm90_fp8_experts": (ExpertGemm, Routes),
    "sm80_fp8_experts": (ExpertGemm, Routes),
    "combine_experts": (c_void_p, Routes, c_void_p, c_void_p, c_int),
}


def address(tensor: Tensor | None) -> int | None:
    """Return where a tensor starts on the device, or null."""
    return None if tensor is None else tensor.data_ptr()


class Bindings:
    """The compiled kernels. Loading them needs neither a GPU nor a driver."""

    def __init__(self, path: Path | None = None) -> None:
        path = path or Path(__file__).with_name("libnibble.so")
        try:
            # PyDLL keeps the GIL: a launch takes microseconds, and getting it back can take more.
            self._library = ctypes.PyDLL(str(path))
        except OSError as error:
            raise KernelError(
                f"The CUDA kernels cannot be loaded ({error}). Reinstall nibble-shard, or run "
                "`make install` in a checkout."
            ) from error
        self._library.nibble_error_text.restype = c_char_p
        built = (name for name in _SIGNATURES if hasattr(self._library, f"nibble_{name}"))
        self._kernels = {name: self._library[f"nibble_{name}"] for name in built}
        for name, kernel in self._kernels.items():
            types: list[Any] = [
                POINTER(kind) if issubclass(kind, Structure) else kind
                for kind in (Launch, *_SIGNATURES[name])
            ]
            kernel.argtypes = types

    @property
    def toolkit_version(self) -> tuple[int, int]:
        """The major and minor version of the CUDA toolkit that compiled the kernels."""
        major, rest = divmod(self._library.nibble_toolkit_version(), 1000)
        return major, rest // 10

    def architecture(self, capability: int) -> int:
        """Whose code a card runs, such as 80 for a card of 86. 0 if the library has none for it."""
        return int(self._library.nibble_architecture(capability))

    def has(self, kernel: str) -> bool:
        """A library that was built for other cards lacks Hopper's kernels."""
        return kernel in self._kernels

    def launch(self, kernel: str, how: Launch, *arguments: object) -> None:
        if code := self._kernels[kernel](how, *arguments):
            reason = self._library.nibble_error_text(code).decode()
            raise KernelError(f"CUDA error: the {kernel} kernel did not launch: {reason}")
