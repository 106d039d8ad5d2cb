"""`acp-bridge serve --http`, in a process of its own."""

import socket
import subprocess
import sys

import anyio
import psutil
import pytest

from acp_bridge import Bridge
from tests.asgi.support import GATED, TOKEN, Client, command
from tests.rpc.test_serve import request
from tests.support import ROOT, raises, survivors, until

pytestmark = pytest.mark.anyio


@pytest.mark.slow
async def test_with_no_token_it_makes_one_and_prints_it_once(cwd):
    async with command(cwd, token="") as client, Client(client.url) as stranger:
        token = client.said[0].removeprefix("Token: ")
        assert len(token) >= 32 and await client.call("list_sessions") == []
        assert (await stranger.post("/rpc")).status_code == 401
        assert (await client.get("/")).status_code == 404
        client.process.terminate()
        rest = b"".join([data async for data in client.stderr]).decode()
        assert await client.process.wait() == 0
    assert token not in rest and "Traceback" not in rest


@pytest.mark.slow
async def test_a_turn_that_outlasts_the_drain_is_ended_and_its_caller_told(fake, cwd, tmp_path):
    (config := tmp_path / "config.toml").write_text('[providers.fake]\ninherit_env = ["*"]')
    fake.script(GATED)
    async with command(cwd, "--drain-seconds", "0", "--config", config) as client:
        await client.create()

        async def stop():
            await until(lambda: fake.turns)
            client.process.terminate()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stop)
            assert await client.kind("prompt", "s", content="gated") == "session_closed"
        assert await client.process.wait() == 0
    assert not survivors(fake)
    assert TOKEN not in str(client.said)
    assert "ACP_BRIDGE_STATE_DIR" in fake.starts[0].env
    assert "ACP_BRIDGE_TOKEN" not in fake.starts[0].env


@pytest.mark.slow
async def test_turns_that_sigterm_cuts_say_that_the_server_stopped(fake, cwd):
    async def prompt(content):
        errors.append((await client.reply("prompt", "s", content=content))["error"])

    errors = []
    fake.script(GATED)
    async with command(cwd, "--drain-seconds", "0") as client:
        await client.create()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(prompt, "gated")
            await until(lambda: fake.turns)
            # One batch keeps its order, so once its session exists its prompt is queued.
            batch = [
                request(1, "prompt", session_id="s", content="queued"),
                request(2, "create_session", provider="fake", cwd=".", name="behind"),
            ]

            async def queue():
                errors.append((await client.post("/rpc", json=batch)).json()[0]["error"])

            tasks.start_soon(queue)
            while await client.kind("get_session", "behind"):
                pass
            turn_id = await client.submit("submitted")
            client.process.terminate()
    async with Bridge() as bridge:
        with raises("session_closed", "^The server stopped"):
            await (await bridge.open_session("s")).result(turn_id)
    assert [error["message"].startswith("The server stopped") for error in errors] == [True] * 2
    assert [turn.text for turn in fake.turns] == ["gated"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--http 127.0.0.1:0", "needs --root"),
        ("--http localhost --root .", "HOST:PORT"),
        ("--http 127.0.0.1:0 --root missing", "not a directory"),
        ("--http 127.0.0.1:{taken} --root .", "Cannot listen on 127.0.0.1"),
        ("--root .", "--root has no effect without --http"),
    ],
)
@pytest.mark.slow
def test_a_mistake_in_the_arguments_is_named(cwd, arguments, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        given = arguments.format(taken=taken.getsockname()[1]).split()
        line = [sys.executable, "-m", "acp_bridge", "serve", *given]
        done = subprocess.run(line, cwd=cwd, input="", capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.slow
async def test_a_page_is_served_at_the_root(cwd):
    async with command(cwd, "--page", ROOT / "docs/examples/chat.html") as client:
        assert (await client.get("/")).text.startswith("<!doctype html>")


@pytest.mark.slow
async def test_running_out_of_files_does_not_end_the_server(cwd):
    async with command(cwd) as client:
        server = psutil.Process(client.process.pid)
        limits = server.rlimit(psutil.RLIMIT_NOFILE)
        server.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
        async with await client.raw("GET /health HTTP/1.1") as stream:
            assert b"Cannot accept" in await client.stderr.receive_until(b"\n", 1000)
            server.rlimit(psutil.RLIMIT_NOFILE, limits)
            assert b" 200 " in await stream.receive()
