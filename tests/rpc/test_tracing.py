"""Spans reach a real OTLP receiver, inside the router's trace."""

import sys

import pytest

from nibble_proto import tgi_pb2
from shard.errors import SettingsError
from shard.rpc.tracing import Tracer
from tests.support.routers import TgiRouter, error_of
from tests.support.shards import local_shard
from tests.support.traces import collector

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def test_a_span_continues_the_routers_trace():
    with (
        collector() as (endpoint, received),
        local_shard(otlp_endpoint=endpoint, otlp_service_name="toy") as shard,
        TgiRouter(shard.socket) as router,
    ):
        router.stub.Info(
            tgi_pb2.InfoRequest(), metadata=[("traceparent", f"00-{TRACE}-{PARENT}-01")]
        )
        error_of(router.decode, tgi_pb2.CachedBatch(id=404))

    (service, info), (_, decode) = received
    assert info.name == "generate.v3.TextGenerationService/Info"
    assert (info.trace_id.hex(), info.parent_span_id.hex()) == (TRACE, PARENT)
    assert decode.status.code == decode.status.STATUS_CODE_ERROR
    assert service == "toy"


def test_without_the_extra_the_flag_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(SettingsError, match="otlp extra"):
        Tracer("http://127.0.0.1:1", "toy")
