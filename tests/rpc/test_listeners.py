"""The socket's permissions, TCP with and without TLS, standard health checks and reflection."""

import socket
import stat
from dataclasses import replace
from urllib.parse import unquote

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from shard.config import Settings
from shard.errors import SettingsError
from shard.metrics import Metrics
from shard.rpc.listeners import bind_socket, tcp_credentials
from shard.rpc.server import Server
from tests.support.routers import TgiRouter, error_of
from tests.support.shards import free_port, local_shard


@pytest.fixture
def settings(tmp_path_factory):
    return Settings(model="m", uds_path=tmp_path_factory.mktemp("s") / "s", metrics_port=0)


def tls_fields(pem):
    files = {"tls_cert": "shard.crt", "tls_key": "shard.key", "tls_client_ca": "router.crt"}
    return {field: pem / name for field, name in files.items()}


def test_the_socket_is_private_by_default(shard):
    assert stat.S_IMODE(shard.socket.stat().st_mode) == 0o600


def test_the_socket_takes_any_mode_and_name_and_is_removed(settings):
    settings = replace(settings, socket_mode=0o660, uds_path=settings.uds_path.with_name("é %41?#"))
    server = Server(settings, Metrics())
    server.serve(None)
    assert stat.S_IMODE(settings.socket_path.stat().st_mode) == 0o660
    server.close()
    assert not list(settings.uds_path.parent.iterdir())


def test_the_longest_socket_path_appears_only_once_it_listens(settings):
    folder = settings.uds_path.parent
    path, seen = folder / ("s" * (105 - len(bytes(folder)))), []

    class SlowToListen:
        def add_insecure_port(self, address):
            listener.bind(unquote(address.removeprefix("unix:")))
            seen.append(path.exists())
            listener.listen()

    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as client:
        bind_socket(SlowToListen(), path, 0o600)
        client.connect(str(path))
    assert seen == [False]


def test_a_stale_socket_goes_before_loading_and_a_live_one_stays(settings):
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(settings.socket_path))
        other.listen()
        with pytest.raises(SettingsError, match="Another process listens"):
            Server(settings, Metrics())
    assert settings.socket_path.exists()
    Server(settings, Metrics()).close()
    assert not settings.socket_path.exists()


def test_a_socket_path_that_cannot_work_is_refused(settings):
    settings.socket_path.write_text("precious")
    folder = settings.uds_path.parent
    for path, cause in [
        (settings.uds_path, "not a socket"),
        (folder / "missing" / "s", "writable folder"),
        (folder / ("s" * 110), "over 106 bytes"),
    ]:
        with pytest.raises(SettingsError, match=cause):
            Server(replace(settings, uds_path=path), Metrics())
    assert settings.socket_path.read_text() == "precious"


def test_a_port_that_is_taken_is_named(settings, shard):
    with pytest.raises(SettingsError, match=f"{shard.port}.*--metrics-port"):
        Server(replace(settings, metrics_port=shard.port), Metrics())
    with pytest.raises(SettingsError, match=f"Cannot listen on 127.0.0.1:{shard.port}"):
        Server(replace(settings, listen=f"127.0.0.1:{shard.port}"), Metrics())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"listen": "0.0.0.0:50051"}, "--allow-plaintext"),
        ({"listen": "[::]:50051"}, "--allow-plaintext"),
        ({"listen": "50051"}, "write it like"),
        ({"listen": "::1:50051"}, "write it like"),
        ({"listen": "localhost:65536"}, "write it like"),
        ({"listen": "127.0.0.1:50051", "tls_cert": "c", "tls_key": "k"}, "needs all of"),
        ({"tls_cert": "c"}, "need --listen"),
    ],
)
def test_unsafe_or_partial_tcp_flags_are_refused_before_anything_listens(settings, fields, cause):
    with pytest.raises(SettingsError, match=cause):
        Server(replace(settings, **fields), Metrics())


@pytest.mark.parametrize(
    "fields", [{"listen": "[::1]:1"}, {"listen": "0.0.0.0:1", "allow_plaintext": True}]
)
def test_plaintext_is_accepted_on_loopback_or_when_asked_for(settings, fields):
    assert tcp_credentials(replace(settings, **fields)) is None


@pytest.mark.parametrize(
    ("field", "file", "cause"),
    [
        ("tls_key", "missing", "Cannot read"),
        ("tls_key", "router.key", "its unencrypted key"),
        ("tls_client_ca", "router.key", "not a certificate"),
    ],
)
def test_bad_tls_files_are_named(settings, pem, field, file, cause):
    fields = tls_fields(pem) | {field: pem / file}
    with pytest.raises(SettingsError, match=cause):
        Server(replace(settings, listen="127.0.0.1:1", **fields), Metrics())


def test_mutual_tls_admits_only_the_router(pem, cases):
    address = f"127.0.0.1:{free_port()}"

    def channel(name):
        identity = [(pem / f"{name}.{kind}").read_bytes() for kind in ("key", "crt") if name]
        credentials = grpc.ssl_channel_credentials((pem / "shard.crt").read_bytes(), *identity)
        return grpc.secure_channel(address, credentials)

    with local_shard(listen=address, **tls_fields(pem)):
        with TgiRouter(None, channel("router")) as router:
            assert router.run(router.request(cases[0]))[0].ids == cases[0]["greedy_ids"]
        for refused in (channel("stranger"), channel(None), grpc.insecure_channel(address)):
            with TgiRouter(None, refused) as router:
                assert error_of(router.clear).code() == grpc.StatusCode.UNAVAILABLE


def test_standard_health_checks_and_reflection(tgi):
    check = health_pb2_grpc.HealthStub(tgi.channel).Check
    database = ProtoReflectionDescriptorDatabase(tgi.channel)
    services = {"generate.v3.TextGenerationService", "generate.v1.LoraxService"}

    assert services | {"grpc.health.v1.Health"} <= set(database.get_services())
    for name in services:
        assert name.startswith(database.FindFileContainingSymbol(name).package)
    for name in ("", *services):
        status = check(health_pb2.HealthCheckRequest(service=name)).status
        assert status == health_pb2.HealthCheckResponse.SERVING
    unknown = error_of(check, health_pb2.HealthCheckRequest(service="other"))
    assert unknown.code() == grpc.StatusCode.NOT_FOUND
