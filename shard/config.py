"""Every setting of a shard, parsed once by the command line and passed down."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shard.errors import SettingsError

ACTIVATIONS = ("auto", "16bit", "fp8")
DEVICES = ("auto", "cuda", "cpu")
DTYPES = ("auto", "float16", "bfloat16", "float32")
KERNELS = ("auto", "sm80", "torch")
KV_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3fn", "fp8_e5m2")
ADAPTER_SOURCES = ("hub", "s3", "local")
MAX_SPECULATE = 15
USUAL_DRAFTS = 7
MAX_LORA_RANK = 256
MAX_SECONDS = 10**6  # The system calls that wait take little more.

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class PreloadedAdapter:
    """A LoRA adapter that is loaded at start-up."""

    name: str
    """What requests call it. Without `path`, also where it is found."""
    path: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class Settings:
    """What `shard serve` was told. docs/configuration.md describes each flag."""

    # The model.
    model: str
    """A folder or a hub id."""
    revision: str | None = None
    trust_remote_code: bool = False
    quantize: str | None = None
    """fp8, int8 or int4 quantizes a dense model. A format's name only confirms the files'."""
    dtype: str = "auto"
    activations: str = "auto"
    """What the matrix products read: values in `dtype`, or fp8 with a scale for each token."""
    device: str = "auto"
    kernels: str = "auto"
    rope_scaling: str | None = None
    """linear or dynamic: replaces the scaling in the model's config, with `rope_factor`."""
    rope_factor: float | None = None

    # Memory. Sizes are in bytes, for one rank.
    max_memory: int | None = None
    memory_fraction: float = 1.0
    """The share of the card that this rank may use."""
    kv_cache_dtype: str = "auto"
    cpu_offload: int | Literal["auto"] = 0
    max_kv_tokens: int | None = None
    host_kv: int = 0
    """Pinned host memory for the blocks that the prefix cache evicts."""

    # Limits. A router's Warmup overrides the token limits; they apply when none is sent.
    max_prefill_tokens: int = 4096
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_size: int = 256
    """Requests that run at once. Others wait."""

    # Generation.
    prefix_caching: bool = True
    cascade_attention: bool = True
    chunked_prefill: bool = True
    cuda_graphs: bool = True
    speculate: int = 0
    draft: str | None = None
    """A folder or a hub id: the model that guesses tokens ahead, in place of n-grams."""
    draft_revision: str | None = None
    draft_quantize: str | None = None
    adaptive_drafts: bool = True
    steps_per_call: int = 1
    """The most decode steps that answer one Decode, if the device has finished them already."""
    watermark_gamma: float = 0.5
    watermark_delta: float = 2.0

    # Adapters.
    adapters: tuple[PreloadedAdapter, ...] = ()
    default_adapter: str | None = None
    """Serves the requests that name no adapter."""
    served_model_name: str | None = None
    """A second name by which a request may ask for the base model."""
    adapter_source: str = "hub"
    """Where `adapters` without a path and `default_adapter` are found."""
    adapter_root: Path | None = None
    """Local adapters that a router asks for must lie inside this folder."""
    adapter_bucket: str | None = None
    """Adapters in S3 must lie in this bucket."""
    require_adapter_keys: bool = False
    adapter_memory: int | None = None
    """Set aside for adapters that a router loads. Overrides `adapter_memory_fraction`."""
    adapter_memory_fraction: float = 0.0
    max_lora_rank: int = MAX_LORA_RANK

    # Ranks.
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    """Which of this node's GPUs to use, if the rank does not say."""
    master_addr: str = "127.0.0.1"
    master_port: int = 29500
    rank_timeout: float = 60.0
    """Seconds after which a silent rank counts as lost."""
    join_timeout: float = 600.0
    """Seconds to wait for every rank to join the group."""

    # Serving.
    uds_path: Path = Path("/tmp/nibble")
    socket_mode: int = 0o600
    listen: str | None = None
    """HOST:PORT for gRPC over TCP, beside the Unix socket."""
    warmup: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    allow_plaintext: bool = False
    metrics_host: str = "127.0.0.1"
    metrics_port: int = 9464
    """0 turns off /metrics, /healthz and /readyz."""
    step_timeout: float = 300.0
    """Seconds after which an unfinished step counts as stuck."""
    drain_timeout: float = 25.0
    """Seconds that running requests get to finish after SIGTERM."""
    otlp_endpoint: str | None = None
    otlp_service_name: str = "nibble-shard"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not None and value not in choices:
                raise SettingsError(f"{_flag(name)} is {value!r}; use {', '.join(choices)}.")
        for name, (lowest, highest) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not lowest <= value <= highest:
                ample = highest >= 10**6 and value < lowest
                allowed = f"at least {lowest}" if ample else f"{lowest} to {highest}"
                raise SettingsError(f"{_flag(name)} is {value}; it must be {allowed}.")
        if not 0 <= self.rank < self.world_size:
            raise SettingsError(f"RANK is {self.rank}, but there are {self.world_size} ranks.")
        if self.host_kv and not self.prefix_caching:
            raise SettingsError(
                "--host-kv extends the prefix cache, which --no-prefix-caching or PREFIX_CACHING "
                "turns off. Leave one of them out."
            )
        for name in ("draft_revision", "draft_quantize"):
            if getattr(self, name) and not self.draft:
                raise SettingsError(f"{_flag(name)} needs --draft.")
        longest_input, total = self.max_input_tokens, self.max_total_tokens
        if longest_input and total and longest_input >= total:
            raise SettingsError(
                f"--max-input-tokens ({longest_input}) must be below --max-total-tokens ({total})."
            )

    @property
    def cascades(self) -> bool:
        """Only through the prefix cache do requests share blocks."""
        return self.cascade_attention and self.prefix_caching

    @property
    def most_drafts(self) -> int:
        """That a step checks for each request."""
        return self.speculate or (USUAL_DRAFTS if self.draft else 0)

    @property
    def device_index(self) -> int:
        """Which of this node's GPUs the rank takes, counting round."""
        return self.rank if self.local_rank is None else self.local_rank

    @property
    def socket_path(self) -> Path:
        """Where this rank listens."""
        return Path(f"{self.uds_path}-{self.rank}")


_ANY = float("inf")
_MAX_TOKENS = 2**31  # The protocols count them in 32 bits.

_CHOICES = {
    "activations": ACTIVATIONS,
    "device": DEVICES,
    "dtype": DTYPES,
    "kernels": KERNELS,
    "rope_scaling": ("linear", "dynamic", "yarn"),
    "kv_cache_dtype": KV_CACHE_DTYPES,
    "draft_quantize": ("int4", "int8", "fp8"),
    "adapter_source": ADAPTER_SOURCES,
}

_RANGES: dict[str, tuple[float, float]] = {
    "rope_factor": (1, 10**6),
    "max_memory": (1, _ANY),
    "memory_fraction": (0.001, 1),
    "max_kv_tokens": (1, _ANY),
    "host_kv": (0, _ANY),
    "max_prefill_tokens": (1, _MAX_TOKENS),
    "max_input_tokens": (1, _MAX_TOKENS),
    "max_total_tokens": (2, _MAX_TOKENS),
    "max_batch_size": (1, _ANY),
    "speculate": (0, MAX_SPECULATE),
    "steps_per_call": (1, 16),
    "watermark_gamma": (0, 1),
    "watermark_delta": (-100, 100),
    "adapter_memory_fraction": (0, 1),
    "max_lora_rank": (1, MAX_LORA_RANK),
    "world_size": (1, _ANY),
    "master_port": (1, 65535),
    "metrics_port": (0, 65535),
    "socket_mode": (0, 0o777),
    "rank_timeout": (0.1, MAX_SECONDS),
    "join_timeout": (0.1, MAX_SECONDS),
    "step_timeout": (0.1, MAX_SECONDS),
    "drain_timeout": (0, _ANY),
}


def _flag(name: str) -> str:
    exceptions = {"world_size": "--num-shard", "master_port": "MASTER_PORT"}
    return exceptions.get(name, "--" + name.replace("_", "-"))


def parse_size(text: str) -> int:
    """The bytes in a size such as 6GiB, 1.5GB, 512Mi or 4096."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise SettingsError(f"{text!r} is not a size; write it like 6GiB or 500MB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def parse_offload(text: str) -> int | Literal["auto"]:
    """The value of --cpu-offload."""
    return "auto" if text.lower() == "auto" else parse_size(text)


def parse_dtype(text: str) -> str:
    """The name in DTYPES for a value of --dtype."""
    return {"half": "float16"}.get(text.lower(), text.lower())


def parse_adapters(text: str) -> tuple[PreloadedAdapter, ...]:
    """The adapters in a comma-separated list of id[=path][@revision]."""
    adapters = []
    for entry in filter(None, map(str.strip, text.split(","))):
        if not (match := re.fullmatch(r"([^=@]+)(?:=([^=@]+))?(?:@([^=@]+))?", entry)):
            raise SettingsError(f"The adapter {entry!r} is not of the form id[=path][@revision].")
        adapters.append(PreloadedAdapter(*match.groups()))
    return tuple(adapters)
