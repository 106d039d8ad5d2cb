"""The wire trace, and keeping secrets out of it, of errors and of logs."""

import json
import logging
import os
import stat
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from urllib.parse import quote

import anyio
import pytest

from acp_bridge import Bridge, Limits, McpServer
from tests.faults import chosen_session
from tests.support import raises

pytestmark = pytest.mark.anyio
on_both = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])

ENV = {
    "MY_API_KEY": "by-its-name",
    "INNOCENT": "a1b2c3d4e5f6g7h8i9j0k1l2",
    "DB_PASS": 'quo"te\\ é/x',
    "DATABASE": "postgres://me:in-a-url@localhost/db",
    "SETTINGS": '{"bearer_token": "inside-json"}',
}
SERVERS = [
    McpServer(
        name="local",
        command="tool",
        args=["--token", "after-a-flag", "--header", "Authorization: Bearer in-an-argument"],
        env={"TOOL_SECRET": "mcp-variable"},
    ),
    McpServer(
        name="remote",
        url="http://localhost/mcp?api_key=in-a-query&v=1",
        headers={"Authorization": "Bearer mcp-header", "X-Auth": "short-header"},
    ),
]
SECRETS = [ENV["MY_API_KEY"], ENV["INNOCENT"], ENV["DB_PASS"], quote(ENV["DB_PASS"], safe="")]
SECRETS += ["in-a-url", "inside-json", "after-a-flag", "in-an-argument", "mcp-variable"]
SECRETS += ["in-a-query", "mcp-header", "short-header", "fetched-late"]
LEAK, MASKED = " ".join(SECRETS), " ".join(["[masked]"] * len(SECRETS))


@asynccontextmanager
async def fetch_key(launch):
    yield replace(launch, env={**launch.env, "VAULT_TOKEN": "fetched-late"})


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace.jsonl"


def read(trace):
    return [json.loads(line) for line in trace.read_text().splitlines()]


async def test_the_trace_is_every_line_in_order(fake, cwd, trace):
    fake.script({"steps": [{"raw": "noise \xff\n", "encoding": "latin-1"}, {"say": "\ud83d"}]})
    async with Bridge(trace=trace) as bridge:
        session = await chosen_session(bridge, fake, cwd)
        await session.prompt("hi")
    entries = read(trace)
    assert [e["message"] for e in entries if e["direction"] == "sent"] == fake.received
    assert [e["text"] for e in entries if "text" in e] == ["noise \ufffd"]
    assert entries[-1]["message"]["result"]["stopReason"] == "end_turn"
    assert {entry["session_id"] for entry in entries} == {session.id}
    assert stat.S_IMODE(trace.stat().st_mode) == 0o600


async def test_a_trace_file_that_exists_is_added_to_and_made_private(fake, cwd, trace):
    trace.write_text('{"earlier": true}\n')
    trace.chmod(0o644)
    async with Bridge(trace=trace) as bridge:
        await (await chosen_session(bridge, fake, cwd)).start()
    assert read(trace)[0] == {"earlier": True}
    assert read(trace)[1]["message"]["method"] == "initialize"
    assert stat.S_IMODE(trace.stat().st_mode) == 0o600


async def test_a_trace_that_cannot_be_opened_is_refused(tmp_path):
    with raises("invalid_argument", "Cannot write the trace"):
        async with Bridge(trace=tmp_path / "missing" / "trace.jsonl"):
            pass


async def test_a_trace_that_fails_fails_no_session(fake, cwd, trace, caplog):
    os.mkfifo(trace)
    reader = os.open(trace, os.O_RDONLY | os.O_NONBLOCK)
    async with Bridge(trace=trace) as bridge:
        os.close(reader)
        result = await (await chosen_session(bridge, fake, cwd)).prompt("hi")
    assert result.text == "fake-large heard: hi"
    assert "The wire trace has stopped" in caplog.text


@on_both
@pytest.mark.parametrize("opened", [False, True], ids=["no reader", "a reader that is stuck"])
async def test_a_fifo_that_nobody_reads_holds_nothing_up(fake, cwd, trace, caplog, opened):
    os.mkfifo(trace)
    with ExitStack() as stack:
        if opened:
            stack.callback(os.close, os.open(trace, os.O_RDONLY | os.O_NONBLOCK))
        async with Bridge(trace=trace) as bridge:
            result = await (await chosen_session(bridge, fake, cwd)).prompt("x" * 100_000)
    assert result.stop_reason == "end_turn"
    assert "The wire trace has stopped: nothing" in caplog.text


@on_both
async def test_a_fifos_reader_that_comes_late_gets_every_line(fake, cwd, trace):
    os.mkfifo(trace)
    async with anyio.create_task_group() as group, Bridge(trace=trace) as bridge:
        await (await chosen_session(bridge, fake, cwd)).prompt("x" * 100_000)
        file = await anyio.open_file(trace)
        reading = group.start_soon(file.readlines)
    await file.aclose()
    entries = [json.loads(line) for line in reading.return_value]
    assert [e["message"] for e in entries if e["direction"] == "sent"] == fake.received


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        ({"crash": 1, "stderr": LEAK}, "provider_crashed"),
        ({"error": {"code": 1, "message": LEAK, "data": {LEAK: [LEAK]}}}, "provider_error"),
    ],
    ids=["stderr", "error"],
)
async def test_secrets_reach_no_trace_error_log_or_store(
    fake, cwd, trace, tmp_path, caplog, step, kind
):
    caplog.set_level(logging.DEBUG, "acp_bridge")
    leaks = [{"say": LEAK}, {"warn": LEAK}, {"raw": f"{LEAK}\n"}, {"tool": LEAK}]
    fake.script({"steps": [*leaks, step]})
    async with Bridge(trace=trace) as bridge:
        session = await chosen_session(
            bridge, fake, cwd, env=ENV, mcp_servers=SERVERS, around_process=fetch_key
        )
        with raises(kind) as caught:
            await session.prompt(LEAK)
    error = caught.value
    assert fake.turns[0].text == LEAK
    assert MASKED in str(error)
    assert error.partial.text == MASKED
    assert error.data in (None, {MASKED: [MASKED]})
    assert "Started fake" in caplog.text
    stored = [path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file()]
    written = (
        f"{error!r} {error.partial.model_dump_json()} {caplog.text} {trace.read_text()} {stored}"
    )
    assert MASKED in trace.read_text()
    assert [s for s in SECRETS if s in written or json.dumps(s)[1:-1] in written] == []


async def test_the_cut_in_stderr_leaves_no_half_of_a_secret(fake, cwd):
    fake.script({"steps": [{"crash": 1, "stderr": "QQQQQQQQQQQQQQQQQQQQQQQQQQQQQZ " * 50}]})
    async with Bridge(limits=Limits(stderr_bytes=80)) as bridge:
        session = await chosen_session(bridge, fake, cwd, env={"KEY": "Q" * 29 + "Z"})
        with raises("provider_crashed") as caught:
            await session.prompt("hi")
    assert "Z" not in str(caught.value)


async def test_ordinary_settings_are_not_masked(bridge, fake, cwd):
    env = {
        "MAX_OUTPUT_TOKENS": "128000",
        "SOME_MODEL": "claude-opus-4-5-20251101",
        "GIT_AUTHOR_NAME": "the-author",
        "SEARCH": "/opt/keyring:/usr/local/bin",
        "CONFIG": '{"env_key": "OPENAI_API_KEY"}',
    }
    said = " ".join(env.values())
    fake.script({"steps": [{"crash": 1, "stderr": said}]})
    with raises("provider_crashed") as caught:
        await (await chosen_session(bridge, fake, cwd, env=env)).prompt("hi")
    assert str(caught.value).endswith(said)
