"""An app on a real socket, the command in a process of its own, and a client for both."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import httpx2
from anyio.streams.buffered import BufferedByteReceiveStream

from acp_bridge import Bridge
from acp_bridge._util.http import serving
from acp_bridge.asgi import create_app
from tests.rpc.test_serve import request

TOKEN = "a-token-for-tests"
GATED = {"match": "gated", "steps": [{"say": "before "}, {"wait": "go"}, {"say": "after"}]}
WRITE = {"match": "write", "steps": [{"permission": "Write", "kind": "edit", "write": "out.txt"}]}
READ_AND_WRITE = {
    "match": "both",
    "steps": [{"permission": "Read", "kind": "read"}, *WRITE["steps"]],
}


class Client(httpx2.AsyncClient):
    def __init__(self, url, token=TOKEN):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        limits = httpx2.Limits(max_connections=None)
        super().__init__(
            base_url=url, headers=headers, timeout=60, trust_env=False, limits=limits, verify=False
        )
        self.url = url
        self._ids = itertools.count(1)

    async def reply(self, method, session_id=None, /, **params):
        params |= {"session_id": session_id} if session_id else {}
        response = await self.post("/rpc", json=request(next(self._ids), method, **params))
        assert response.status_code == 200, response.text
        return response.json()

    async def call(self, method, session_id=None, /, **params):
        reply = await self.reply(method, session_id, **params)
        assert "error" not in reply, reply
        return reply["result"]

    async def kind(self, method, session_id=None, /, **params):
        """The kind of the error, or None."""
        return kind_of(await self.reply(method, session_id, **params))

    async def create(self, name="s", **params):
        params = {"provider": "fake", "cwd": ".", "name": name} | params
        return (await self.call("create_session", **params))["session_id"]

    async def submit(self, content, session_id="s", **params):
        return (await self.call("submit", session_id, content=content, **params))["turn_id"]

    async def entries(self, session_id="s", until="turn_ended", into=None, **options):
        """The event stream's entries, up to the first of this kind. `into` gets each at once."""
        found = [] if into is None else into
        async with self.sse(f"/sessions/{session_id}/events", **options) as events:
            async for event in events:
                if event.data:
                    found.append(entry := json.loads(event.data))
                    assert event.id == str(entry["seq"])
                    if entry["event"]["kind"] == until:
                        break
        return found

    async def raw(self, head, body=b""):
        """A socket on which this request has been sent, for what httpx will not do."""
        stream = await anyio.connect_tcp(self.base_url.host, self.base_url.port)
        common = f"Host: localhost\r\nAuthorization: {self.headers['authorization']}"
        await stream.send(f"{head}\r\n{common}\r\n\r\n".encode() + body)
        return stream

    async def raw_post(self, message):
        body = json.dumps(message).encode()
        return await self.raw(f"POST /rpc HTTP/1.1\r\nContent-Length: {len(body)}", body)


def kind_of(reply):
    return reply["error"]["data"]["kind"] if "error" in reply else None


@asynccontextmanager
async def served(bridge, root, **options):
    app = create_app(bridge, **{"roots": [root], "token": TOKEN} | options)
    async with serving(app) as port, Client(f"http://127.0.0.1:{port}") as client:
        client.app = app
        yield client


@asynccontextmanager
async def replicas(store, root, *allow_writes, **options):
    """A client of each, with its `bridge`. `options` are the bridges'."""
    async with AsyncExitStack() as stack:
        clients = []
        for allowed in allow_writes:
            bridge = await stack.enter_async_context(Bridge(store=store, **options))
            client = await stack.enter_async_context(served(bridge, root, allow_writes=allowed))
            client.bridge = bridge
            clients.append(client)
        yield clients


def granted(fake):
    """The titles of the tool calls that the agent was allowed, by its own record."""
    return [entry["title"] for entry in fake.entries("permission") if entry["granted"]]


async def grants_on(fake, *clients, name="s"):
    """What a turn of `READ_AND_WRITE` is granted when each of these runs it itself."""
    found = []
    for client in clients:
        before = len(granted(fake))
        await client.call("prompt", name, content="both")
        await client.call("suspend", name)
        found.append(granted(fake)[before:])
    return found


@asynccontextmanager
async def command(root, *arguments, token=TOKEN, port=0, env=os.environ):
    """A client of `acp-bridge serve --http`, with its `process` and the lines `said` at first."""
    words = ["serve", "--http", f"127.0.0.1:{port}", "--root", root, *arguments]
    process = await anyio.open_process(
        [sys.executable, "-m", "acp_bridge", *words],
        env={**env, "ACP_BRIDGE_TOKEN": token},
        stdin=subprocess.DEVNULL,
    )
    try:
        stderr, said = BufferedByteReceiveStream(process.stderr), []
        while not said or not said[-1].startswith("Listening on "):
            said.append((await stderr.receive_until(b"\n", 10_000)).decode())
        async with Client(said[-1].split()[-1], token or said[0].split()[-1]) as client:
            client.process, client.said, client.stderr = process, said, stderr
            yield client
    finally:
        with anyio.CancelScope(shield=True):
            if process.returncode is None:
                process.terminate()
            await process.wait()  # before its stderr is closed
            await process.aclose()
