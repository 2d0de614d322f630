"""Starts shards for tests: quickly in this process, or as the real command."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from shard.config import Settings
from shard.metrics import Metrics
from tests.support.checkpoints import CHECKPOINTS

ROOT = Path(__file__).parents[2]
SMALL = {"max_prefill_tokens": 256, "max_kv_tokens": 4096, "max_batch_size": 16}
SMALL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=240):
    """Gives the condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


class Addresses:
    """What either kind of shard offers at its `socket` and `port`."""

    def get(self, path):
        """The status and the text of a status page; 0 if nothing listens."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://127.0.0.1:{self.port}{path}", timeout=60) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return 0, ""

    def metric(self, name, **labels):
        """The sum of the samples on /metrics that have this name and these labels.

        A name or a label that the page does not have fails, so that no typo reads as 0.
        """
        families = list(text_string_to_metric_families(self.get("/metrics")[1]))
        samples = [each for family in families for each in family.samples if each.name == name]
        assert samples or any(f"{family.name}_total" == name for family in families), name
        assert all(labels.keys() <= sample.labels.keys() for sample in samples), labels
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@dataclass
class LocalShard(Addresses):
    socket: Path
    port: int
    engine: object
    server: object


@contextmanager
def local_shard(model="awq-gemm", **fields):
    """A shard in this process, on a real socket. `model` is a toy checkpoint's name, or a path."""
    from shard.engine import load_engine
    from shard.rpc.server import Server

    with tempfile.TemporaryDirectory(prefix="nibble-") as folder:
        defaults = {
            "device": "cpu",
            "dtype": "float32",
            "activations": "16bit",  # as in the toys' expected answers
            "uds_path": Path(folder, "shard"),
            "metrics_port": free_port(),
        }
        settings = Settings(model=str(CHECKPOINTS / model), **SMALL | defaults | fields)
        metrics = Metrics()
        server = Server(settings, metrics)
        try:
            engine = load_engine(settings, metrics)
            try:
                server.serve(engine)
                yield LocalShard(settings.socket_path, settings.metrics_port, engine, server)
            finally:
                engine.close()
        finally:
            server.close(grace=0)


def environment(**variables):
    """The environment in which `python -m shard` is this checkout's."""
    paths = [str(ROOT), str(ROOT / "proto"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"} | variables


def run_shard(*arguments, **variables):
    """Runs a `shard` command to its end."""
    command = [sys.executable, "-m", "shard", *map(str, arguments)]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True)


@dataclass
class ChildShard(Addresses):
    socket: Path
    port: int
    process: subprocess.Popen
    logs: Path

    @property
    def stdout(self):
        return (self.logs / "stdout").read_text()

    @property
    def stderr(self):
        return (self.logs / "stderr").read_text()

    def wait_for_socket(self):
        wait_until(lambda: self.socket.exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.stderr


@contextmanager
def child_shard(
    model="awq-gemm", *flags, uds_path=None, program=None, env=None, wait=True, **popen
):
    """`shard serve` in a child process. Later flags override the small CPU defaults."""
    with tempfile.TemporaryDirectory(prefix="nibble-") as folder:
        logs, port = Path(folder), free_port()
        uds_path = uds_path or logs / "shard"
        command = [*(program or [sys.executable, "-m", "shard"]), "serve", CHECKPOINTS / model]
        command += ["--device=cpu", "--dtype=float32", *SMALL_FLAGS]
        command += [f"--uds-path={uds_path}", f"--metrics-port={port}", *flags]
        with (logs / "stdout").open("w") as stdout, (logs / "stderr").open("w") as stderr:
            process = subprocess.Popen(
                command, env=environment(**env or {}), stdout=stdout, stderr=stderr, **popen
            )
        try:
            shard = ChildShard(Path(f"{uds_path}-0"), port, process, logs)
            if wait:
                shard.wait_for_socket()
            yield shard
        finally:
            process.kill()
            process.wait()
