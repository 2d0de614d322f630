"""What a process settles before it imports torch: to work in a locked pod, and to start quickly."""

import gc
import getpass
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shard.config import Settings

# transformers imports these wherever they are installed, though text needs none of them. That
# takes seconds, and fails outright if one was built for another torch.
_UNUSED_PACKAGES = ("accelerate", "scipy", "sklearn", "torchaudio", "torchvision")
_NEVER = 2**30
_YOUNG_OBJECTS = 50_000  # a step's tokens are gone before so many more have been made


def quiet_libraries() -> None:
    # Both launchers turn on a downloader that huggingface_hub has dropped, and warns about.
    os.environ.pop("HF_HUB_ENABLE_HF_TRANSFER", None)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("PROMETHEUS_DISABLE_CREATED_SERIES", "true")
    # Our figures are with fused multiply-adds. Triton warns that it will stop making them unasked.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


def expand_segments() -> None:
    """Without this, a small tensor can pin a large freed block, and the plan would not hold."""
    older = "PYTORCH_CUDA_ALLOC_CONF"
    name = older if older in os.environ else "PYTORCH_ALLOC_CONF"
    options = os.environ.get(name, "")
    if "expandable_segments" not in options:
        os.environ[name] = f"{options},expandable_segments:True".lstrip(",")


def settle_in(socket_folder: Path) -> None:
    """Makes do without a user name, a home or even /tmp: the socket's folder is always writable."""
    try:
        getpass.getuser()
    except (KeyError, OSError):  # torch asks for it
        os.environ["USER"] = f"uid{os.getuid()}"
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        os.environ["TMPDIR"] = tempfile.tempdir = str(socket_folder.absolute())
    has_home = os.access(os.path.expanduser("~"), os.W_OK)  # noqa: PTH111 - Path.home() can raise
    if not has_home and os.access(tempfile.gettempdir(), os.W_OK):
        cache = _private_cache()
        os.environ.setdefault("TRITON_CACHE_DIR", str(cache / "triton"))
        os.environ.setdefault("CUDA_CACHE_PATH", str(cache / "cuda"))


@contextmanager
def starting(settings: Settings) -> Iterator[None]:
    """Surrounds the imports and the loading of a process that does nothing else."""
    # A repository's own code may want any package, and transformers asks for each only once.
    if not settings.trust_remote_code and "transformers" not in sys.modules:
        for package in _UNUSED_PACKAGES:
            sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    # Imports make a million objects that all stay, so full collections would find nothing.
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def _private_cache() -> Path:
    """Compiled code is loaded from here, so a folder that another user made will not do."""
    cache = Path(tempfile.gettempdir(), f"nibble-cache-{os.getuid()}")
    cache.mkdir(mode=0o700, exist_ok=True)
    return cache if cache.lstat().st_uid == os.getuid() else Path(tempfile.mkdtemp())


def collect_rarely() -> None:
    """Call this once a server has started. Walking all its objects would pause many steps."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
