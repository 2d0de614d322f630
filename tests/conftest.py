"""What every test shares: the `gpu` marker, seeded property tests and the toy checkpoints."""

import shutil
import subprocess
from pathlib import Path

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--card", help="test the kernels as one of tests.emulator.CARDS runs them")


def pytest_collection_modifyitems(config, items):
    needs_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not needs_gpu:
        return
    import torch

    if torch.cuda.is_available():
        return
    for item in needs_gpu:
        can_be_emulated = "card" in item.fixturenames and not item.get_closest_marker("hardware")
        if not (can_be_emulated and config.getoption("--card")):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="module")
def card(request):
    """The one that --card names, or None. A GPU acts as it, or else the CPU emulates it."""
    if not (name := request.config.getoption("--card")):
        yield None
        return
    import torch

    from tests.emulator import CARDS, acting_as, emulating

    with (acting_as if torch.cuda.is_available() else emulating)(CARDS[name]):
        yield CARDS[name]


@pytest.fixture
def eager_to_share(monkeypatch):
    """Lets a few short prompts have their prefix read once."""
    monkeypatch.setattr("shard.engine.sharing._SHORTEST", 2)
    monkeypatch.setattr("shard.engine.sharing._LEAST_SAVED", 1)
    monkeypatch.setattr("shard.engine.sharing._LEAST_SHARE", 0.5)


@pytest.fixture(scope="session")
def checkpoints():
    """The folder of toy checkpoints, one subfolder for each format."""
    return Path(__file__).parent / "checkpoints"


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    """Self-signed certificates and keys, so each is its own authority."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("pem")
    for name in ("shard", "router", "stranger"):
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
            f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 "
            f"-keyout {name}.key -out {name}.crt"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder
