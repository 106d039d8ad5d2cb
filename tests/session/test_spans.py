"""OpenTelemetry spans, and the child's stderr in the log."""

import json
import logging
import subprocess
import sys
from functools import partial

import anyio
import pytest
from anyio.to_thread import run_sync
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from acp_bridge import Bridge, sync
from acp_bridge._acp import stderr
from acp_bridge._util.secrets import Secrets
from fake_providers import Fake
from fake_providers.stubs import AnthropicStub, HttpError, Text
from tests.cli_support import cli, environment
from tests.gateway.support import KEY, api
from tests.gateway.test_turns import SONNET, ask
from tests.support import both_backends, provider_for, raises

pytestmark = pytest.mark.anyio

SECRET = "hush-hush-1"
WORK = [
    {"tool": "cat walrus", "id": "1", "kind": "read", "input": {"key": SECRET}, "output": "walrus"},
    {"permission": "rm walrus", "id": "2", "kind": "delete"},
    {"tool": "watch walrus", "id": "3", "open": True},
    {"say": f"walrus {SECRET}"},
]


@pytest.fixture
def spans(monkeypatch):
    """Gives the finished spans of an operation. The global provider can be set only once."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    yield lambda start="": [s for s in exporter.get_finished_spans() if s.name.startswith(start)]
    used = {name for span in exporter.get_finished_spans() for name in span.attributes}
    defined = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_")}
    assert {name for name in used if name.startswith("gen_ai.")} <= defined


@pytest.fixture
async def working(bridge, fake, cwd):
    fake.script({"steps": WORK})
    provider = provider_for(fake, env={"API_KEY": SECRET})
    return await bridge.create_session(provider, cwd=cwd, model="fake-large")


@both_backends[1]
async def test_a_turn_holds_its_start_and_its_tool_calls_and_no_text(spans, working):
    with trace.get_tracer("host").start_as_current_span("request") as request:
        result = await working.prompt("Where is the walrus?")
    [turn], [start] = spans("invoke_agent fake"), spans("create_agent fake")
    calls = spans("execute_tool")
    assert turn.parent == request.get_span_context()
    assert [span.parent for span in (start, *calls)] == [turn.context] * 4
    assert turn.attributes.items() >= {
        ("gen_ai.conversation.id", working.id),
        ("gen_ai.request.model", "fake-large"),
        ("gen_ai.response.model", "fake-large"),
        ("gen_ai.response.finish_reasons", ("end_turn",)),
        ("acp_bridge.turn.id", result.turn_id),
    }
    assert start.attributes["gen_ai.agent.version"] == "1.0.0"
    facts = ("error.type", "acp_bridge.permission.granted")
    assert [(call.name, *map(call.attributes.get, facts)) for call in calls] == [
        ("execute_tool read", None, None),
        ("execute_tool delete", "tool_error", False),
        ("execute_tool other", None, None),
    ]
    assert "walrus" not in "".join(span.to_json() for span in spans())


async def test_text_is_recorded_if_asked_for_and_is_masked(spans, working, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    await working.prompt(f"Use {SECRET}")
    [turn], call = spans("invoke_agent"), spans("execute_tool")[0]
    said = [json.loads(turn.attributes[f"gen_ai.{way}.messages"]) for way in ("input", "output")]
    assert [m["parts"][0]["content"] for [m] in said] == ["Use [masked]", "walrus [masked]"]
    assert json.loads(call.attributes["gen_ai.tool.call.arguments"]) == {"key": "[masked]"}
    assert "walrus" in call.attributes["gen_ai.tool.call.result"]


async def test_a_failure_gives_its_kind_and_not_its_message(spans, session, fake):
    fake.script({"steps": [{"tool": "t", "open": True}, {"crash": 1, "stderr": "walrus"}]})
    with raises("provider_crashed", "walrus"):
        await session.prompt("hi")
    failed = [
        (s.attributes["error.type"], s.status.is_ok) for s in spans() if "create" not in s.name
    ]
    assert failed == [("tool_error", False), ("provider_crashed", False)]
    assert "walrus" not in "".join(span.to_json() for span in spans())


async def test_turns_at_once_keep_their_own_spans(spans, bridge, fake, cwd):
    fake.script({"steps": [{"tool": "t"}]})
    sessions = [await bridge.create_session("fake", cwd=cwd) for _ in range(2)]
    await anyio.gather(*(session.prompt("hi") for session in sessions * 2))
    turns = sorted(span.context.span_id for span in spans("invoke_agent"))
    assert sorted(span.parent.span_id for span in spans("execute_tool")) == turns
    assert [span.parent for span in spans("invoke_agent")] == [None] * 4


async def test_each_request_that_the_gateway_sees_is_a_span(spans, tmp_path, cwd):
    fake = Fake(tmp_path / "claude", "fake-claude")
    fake.script({"steps": [ask(optional=True), ask(), {"say": "done"}]})
    with AnthropicStub() as stub:
        stub.script(HttpError(529), Text(input_tokens=100, cached_tokens=20, output_tokens=7))
        env = {"ANTHROPIC_API_KEY": KEY}
        provider = provider_for(fake, gateway="observe", base_url=stub.url, env=env)
        async with Bridge(persist=False) as bridge:
            await (await bridge.create_session(provider, cwd=cwd, model="sonnet")).prompt("hi")
    [turn], [failed, answered] = spans("invoke_agent"), spans(f"chat {SONNET}")
    assert (failed.attributes["error.type"], answered.parent) == ("529", turn.context)
    assert turn.start_time < answered.start_time < answered.end_time < turn.end_time
    for span in (turn, answered):
        assert span.attributes.items() >= {
            ("gen_ai.provider.name", "anthropic"),
            ("gen_ai.usage.input_tokens", 120),
            ("gen_ai.usage.cache_read.input_tokens", 20),
            ("gen_ai.usage.output_tokens", 7),
        }


def test_a_blocking_call_is_under_its_threads_span(spans, fake, cwd):
    with sync.Bridge() as bridge, trace.get_tracer("host").start_as_current_span("job") as job:
        bridge.create_session("fake", cwd=cwd).prompt("hi")
    assert spans("invoke_agent")[0].parent == job.get_span_context()


def test_a_host_that_does_not_trace_never_imports_it(fake):
    code = (
        "import sys; from acp_bridge.sync import Bridge\n"
        "with Bridge() as bridge: bridge.create_session('fake', cwd='.').prompt('hi')\n"
        "assert 'opentelemetry' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_the_command_line_exports_under_its_callers_trace(fake):
    async with api(b"") as (url, seen):
        parent = f"00-{'a' * 32}-{'b' * 16}-01"
        env = environment(OTEL_EXPORTER_OTLP_ENDPOINT=url, TRACEPARENT=parent, NO_PROXY="*")
        await run_sync(partial(cli, "run", "fake", "hi", "--otel", env=env))
    [resource] = ExportTraceServiceRequest.FromString(seen[0].body).resource_spans
    assert [(span.name, span.trace_id.hex()) for span in resource.scope_spans[0].spans] == [
        ("create_agent fake", "a" * 32),
        ("invoke_agent fake", "a" * 32),
    ]
    assert "acp-bridge" in str(resource.resource)


async def test_stderr_is_logged_at_debug_and_masked(working, fake, caplog):
    caplog.set_level(logging.DEBUG, "acp_bridge")
    fake.script({"steps": [{"stderr": f"first\nkey {SECRET}\n"}, {"crash": 1, "stderr": "last"}]})
    with raises("provider_crashed"):
        await working.prompt("hi")
    logged = [(r.levelname, r.getMessage()) for r in caplog.records if r.name.endswith("stderr")]
    label = f"fake (pid {fake.starts[0].pid})"
    assert logged == [("DEBUG", f"{label}: {line}") for line in ("first", "key [masked]", "last")]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(before=st.integers(0, 80), size=st.integers(1, 30))
def test_no_way_of_cutting_stderr_shows_a_secret(before, size):
    data, lines = f"{'é' * before}{SECRET}{'é' * 40}\n".encode(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stderr, "_LONGEST_LINE", 20)
        patch.setattr(stderr.logger, "isEnabledFor", lambda level: True)
        patch.setattr(stderr.logger, "debug", lambda form, label, line: lines.append(line))
        log = stderr.StderrLog("agent")
        for start in range(0, len(data), size):
            log.write(data[start : start + size], Secrets([SECRET]))
    assert "".join(lines) == f"{'é' * before}[masked]{'é' * 40}"
