"""The guides' commands that start an HTTP server, on a port and a database of the test's own."""

import os
import re
import shutil
import sys
from contextlib import asynccontextmanager

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream

from tests.asgi.browser import missing
from tests.asgi.support import TOKEN, Client
from tests.cli_support import environment
from tests.docs.pages import blocks

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])


@asynccontextmanager
async def started(script, cwd):
    """The address of the server that the script starts."""
    script = re.sub(
        r"acp-bridge serve --http \S+", "exec acp-bridge serve --http 127.0.0.1:0", script
    )
    env = environment(PATH=PATH, ACP_BRIDGE_TOKEN=TOKEN)
    async with await anyio.open_process(["sh", "-ec", script], cwd=cwd, env=env) as server:
        try:
            line = await BufferedByteReceiveStream(server.stderr).receive_until(b"\n", 1000)
            yield re.search(r"http://[\d.:]+\d", line.decode())[0]
        finally:
            server.terminate()


async def test_the_server_guide_runs_a_turn(cwd):
    if not shutil.which("curl"):
        missing("curl is not installed.")
    start, calls = blocks("guides/server.md", "sh")
    async with started(start.replace("$(openssl rand -hex 32)", TOKEN), cwd) as url:
        script = calls.replace("http://127.0.0.1:8000", url)
        env = {"PATH": PATH, "ACP_BRIDGE_TOKEN": TOKEN}
        async with await anyio.open_process(["sh", "-c", script], env=env) as shell:
            said = b""
            while b"turn_ended" not in said:
                said += await shell.stdout.receive()
            async with Client(url) as client:
                await client.call("close", "demo")
    assert b'"deferred"' in said and b"fake-large heard: hi" in said and shell.returncode == 0


@pytest.mark.postgres
async def test_two_replicas_that_are_started_as_the_guide_says_share_a_session(cwd, postgres_url):
    [script] = blocks("guides/replicas.md", "sh")
    script = re.sub(r"postgresql://\S+", f"'{postgres_url}'", script).replace(" /work ", " . ")
    async with (
        started(script, cwd) as one,
        started(script, cwd) as other,
        Client(one) as first,
        Client(other) as second,
    ):
        await first.create(model="fake-large")
        assert (await second.call("prompt", "s", content="hi"))["text"] == "fake-large heard: hi"
