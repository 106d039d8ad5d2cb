"""A gateway with no process behind it, and what stands on its far side: APIs and proxies."""

import ssl
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import httpx2
import trustme
from anyio.abc import SocketAttribute
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.tls import TLSStream

from acp_bridge import Launch, Provider
from acp_bridge._gateway.gateway import gateway
from acp_bridge._gateway.monitor import Monitor
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.launch import Plan
from acp_bridge._providers.setup import Setup
from acp_bridge._util.http import serving
from acp_bridge.events import ModelRequest, Notice

KEY = "sk-ant-api03-the-real-key-0123456789"
TURN = {"model": "claude-sonnet-5-5", "stream": True, "messages": []}
MAIN = {"x-claude-code-request-class": "main"}
_GONE = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream, ssl.SSLError)


@dataclass
class Front:
    client: httpx2.AsyncClient
    """Calls the gateway as its process would."""
    env: dict
    monitor: Monitor
    events: list

    @property
    def requests(self):
        return [event for event in self.events if isinstance(event, ModelRequest)]

    @property
    def notices(self):
        return [event.text for event in self.events if isinstance(event, Notice)]

    def post(self, path="/v1/messages", body=TURN, headers=MAIN):
        return self.client.post(path, json=body, headers=headers)


@asynccontextmanager
async def front(url, env=None, *, max_bytes=2**20, **fields):
    provider = Provider(**{"name": "claude", "gateway": "observe"} | fields)
    env = {"HOME": "/nonexistent", "ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY} | (
        env or {}
    )
    launch = Launch(["agent"], {name: value for name, value in env.items() if value}, "/")
    events = []
    monitor = Monitor(provider, events.append)
    setup = Setup(None, None, None, False, Path("/nonexistent"), None, traits=profile_of(provider))
    route = profile_of(provider).routing.route(launch, setup)
    async with gateway(Plan(provider, launch, setup), route, monitor, max_bytes) as plan:
        led = plan.launch
        token = led.env.get("ANTHROPIC_API_KEY")
        async with httpx2.AsyncClient(
            base_url=led.env["ANTHROPIC_BASE_URL"],
            headers={"x-api-key": token} if token else {},
            transport=httpx2.AsyncHTTPTransport(verify=False),  # plain HTTP; loads no certificates
            timeout=30,
        ) as client:
            yield Front(client, led.env, monitor, events)


@dataclass
class Seen:
    method: str
    target: str
    headers: dict
    body: bytes


@asynccontextmanager
async def api(*chunks, status=200, headers=()):
    """Yields the URL of an API that always answers so, and the requests that it has had.

    A chunk that is callable is awaited with ASGI's `receive`. None cuts the connection.
    """
    seen = []

    async def app(scope, receive, send):
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message["body"], message["more_body"]
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"]))).decode()
        seen.append(Seen(scope["method"], target, httpx2.Headers(scope["headers"]), body))
        pairs = [(name.encode(), value.encode()) for name, value in headers]
        await send({"type": "http.response.start", "status": status, "headers": pairs})
        for chunk in chunks:
            if chunk is None:
                return
            if callable(chunk):
                await chunk(receive)
            else:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    async with serving(app) as port:
        yield f"http://127.0.0.1:{port}", seen


@asynccontextmanager
async def _listening(handle):
    async def guarded(stream):
        async with stream:
            with suppress(*_GONE):
                await handle(stream)

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, guarded)
        yield listener.extra(SocketAttribute.local_port)
        tasks.cancel_scope.cancel()


async def _splice(near, port):
    async def pump(source, sink):
        with suppress(*_GONE):
            async for data in source:
                await sink.send(data)
        tasks.cancel_scope.cancel()

    async with (
        await anyio.connect_tcp("127.0.0.1", port) as far,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(pump, near, far)
        tasks.start_soon(pump, far, near)


@asynccontextmanager
async def behind_tls(url, folder, *, mutual=False):
    """Yields an https URL for a loopback server. Its authority is in `folder`/ca.pem."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    if mutual:
        authority.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
        client = authority.issue_cert("client").private_key_and_cert_chain_pem
        client.write_to_path(folder / "client.pem")
    url = httpx2.URL(url)

    async def handle(stream):
        secured = await TLSStream.wrap(
            stream, server_side=True, ssl_context=context, standard_compatible=False
        )
        await _splice(secured, url.port)

    async with _listening(handle) as port:
        yield str(url.copy_with(scheme="https", port=port))


@asynccontextmanager
async def tunnelling_proxy(url):
    """Yields a proxy that leads to this loopback URL alone, and what it was asked."""
    port, heads = httpx2.URL(url).port, []

    async def handle(stream):
        head = await BufferedByteReceiveStream(stream).receive_until(b"\r\n\r\n", 2**16)
        heads.append(head.decode())
        if head.startswith(b"CONNECT 127.0.0.1:%d " % port):
            await stream.send(b"HTTP/1.1 200 OK\r\n\r\n")
            await _splice(stream, port)
        else:
            await stream.send(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n")

    async with _listening(handle) as own:
        yield f"127.0.0.1:{own}", heads
