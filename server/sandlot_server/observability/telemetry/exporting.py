"""Sets up OpenTelemetry's SDK, which also reads its own OTEL_ variables. Nothing of it is made global."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import NoOpTracer, Tracer

from sandlot_server.config.address import Address
from sandlot_server.config.messages import mistake
from sandlot_server.config.observability import TelemetryConfig
from sandlot_server.errors import InvalidArgument
from sandlot_server.observability.telemetry.recorder import Recorder

_LAST_EXPORT_SECONDS = 3

logger = logging.getLogger(__name__)


@contextmanager
def open_telemetry(config: TelemetryConfig, path: Path) -> Iterator[Recorder]:
    logging.getLogger("opentelemetry").addHandler(_IntoOurLog())
    ours = {"service.name": "sandlot", "service.version": version("sandlot")}
    resource = Resource.create(ours).merge(OTELResourceDetector().detect())
    with ExitStack() as stack:
        readers = [_prometheus(stack, config.prometheus, path)] if config.prometheus else []
        traces = TracerProvider(resource=resource, shutdown_on_exit=False)
        tracer: Tracer = NoOpTracer()
        if config.otlp_endpoint:
            span_exporter, metric_exporter = _otlp_exporters(config.otlp_endpoint, config.otlp_protocol)
            traces.add_span_processor(BatchSpanProcessor(span_exporter))
            readers.append(PeriodicExportingMetricReader(metric_exporter))
            tracer = traces.get_tracer("sandlot")
        metrics = MeterProvider(readers, resource, shutdown_on_exit=False)
        try:
            yield Recorder(tracer, metrics.get_meter("sandlot"), config.include_content)
        finally:
            # A collector that is down would be retried for longer than a supervisor waits.
            threads = [threading.Thread(target=each.shutdown, daemon=True) for each in (traces, metrics)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(_LAST_EXPORT_SECONDS / len(threads))


def _otlp_exporters(endpoint: str, protocol: str) -> tuple[Any, Any]:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import metric_exporter, trace_exporter

        return trace_exporter.OTLPSpanExporter(endpoint), metric_exporter.OTLPMetricExporter(endpoint)
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    root = endpoint.rstrip("/")
    return OTLPSpanExporter(f"{root}/v1/traces"), OTLPMetricExporter(f"{root}/v1/metrics")


def _prometheus(stack: ExitStack, listen: str, path: Path) -> MetricReader:
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from prometheus_client import start_http_server

    try:
        address = Address.parse(listen)
        if address.path:
            raise InvalidArgument("BAD_ADDRESS", "it cannot be a socket's path. Write HOST:PORT.")
        server, _ = start_http_server(address.port, address.host)
    except InvalidArgument as error:
        raise mistake(path, "telemetry.prometheus", error.message) from None
    except OSError as error:
        cause = f"cannot listen on {listen}: {error.strerror}. Choose another address."
        raise mistake(path, "telemetry.prometheus", cause) from None
    stack.callback(server.server_close)
    stack.callback(server.shutdown)
    logger.info(
        "serving metrics", extra={"url": f"http://{Address(address.host, server.server_port)}/metrics"}
    )
    return PrometheusMetricReader()


class _IntoOurLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logger.warning("telemetry has trouble", extra={"cause": record.getMessage()})
