"""`--otel`: the command line is the host, so it sets up the export that a library must not."""

import os

import click

from acp_bridge._model.errors import BridgeError


def _export_spans(context: click.Context, parameter: click.Parameter, wanted: bool) -> None:
    if not wanted:
        return
    try:
        from opentelemetry import propagate, trace
        from opentelemetry.context import attach
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        message = (
            "--otel needs the otel extra. In a clone of acp-bridge, run: pip install '.[otel]'"
        )
        raise BridgeError("unsupported", message) from None
    is_named = not str(Resource.create().attributes["service.name"]).startswith("unknown_service")
    provider = TracerProvider(
        resource=Resource.create({} if is_named else {"service.name": "acp-bridge"})
    )
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))  # flushed at exit
    trace.set_tracer_provider(provider)
    attach(propagate.extract({"traceparent": os.environ.get("TRACEPARENT", "")}))


otel_option = click.option(
    "--otel",
    is_flag=True,
    expose_value=False,
    callback=_export_spans,
    help="Send spans over OTLP/HTTP to $OTEL_EXPORTER_OTLP_ENDPOINT.",
)
