"""A real OTLP receiver, on loopback."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest


@contextmanager
def collector():
    """Gives its endpoint, and the list to which it adds each (service name, span)."""
    package = "opentelemetry.proto.collector.trace.v1"
    messages = pytest.importorskip(f"{package}.trace_service_pb2", reason="needs the otlp extra")
    stubs = pytest.importorskip(f"{package}.trace_service_pb2_grpc")
    received = []

    class Collector(stubs.TraceServiceServicer):
        def Export(self, request, context):
            for each in request.resource_spans:
                resource = {item.key: item.value.string_value for item in each.resource.attributes}
                for scope in each.scope_spans:
                    received.extend((resource["service.name"], span) for span in scope.spans)
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    stubs.add_TraceServiceServicer_to_server(Collector(), server)
    endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield endpoint, received
    finally:
        server.stop(0).wait()
