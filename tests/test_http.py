"""The HTTP server that the gateway, host tools and `serve --http` share."""

import sys

import anyio
import httpx2
import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from acp_bridge import BridgeError
from acp_bridge._util import http as _http
from tests.support import both_backends

pytestmark = both_backends


async def hello(request):
    return PlainTextResponse("hello")


async def test_an_app_is_served_for_the_life_of_the_block():
    async with httpx2.AsyncClient(trust_env=False) as client:
        async with _http.serving(Starlette(routes=[Route("/", hello)])) as port:
            assert (await client.get(f"http://127.0.0.1:{port}/")).text == "hello"
        with pytest.raises(httpx2.TransportError):
            await client.get(f"http://127.0.0.1:{port}/")


async def test_an_error_in_the_block_is_raised_as_it_is():
    with pytest.raises(KeyError):
        async with _http.serving(Starlette()):
            raise KeyError


async def test_a_client_that_has_stopped_reading_does_not_hold_the_server():
    async def flood(request):
        return PlainTextResponse(bytes(32 * 2**20))

    async with _http.serving(Starlette(routes=[Route("/", flood)])) as port:
        client = await anyio.connect_tcp("127.0.0.1", port)
        await client.send(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        assert (await client.receive(12)) == b"HTTP/1.1 200"
        await anyio.wait_all_tasks_blocked()
    await client.aclose()


async def test_a_missing_extra_gives_the_install_command(monkeypatch):
    _http.require_http("The gateway")
    monkeypatch.setitem(sys.modules, "anycorn", None)
    with pytest.raises(BridgeError, match=r"The gateway .*pip install '\.\[http\]'") as e:
        _http.require_http("The gateway")
    assert e.value.kind == "unsupported"


async def test_a_connection_beyond_the_limit_is_closed_at_once():
    app = Starlette(routes=[Route("/", hello)])
    async with (
        _http.serving(app, max_connections=1) as port,
        await anyio.connect_tcp("127.0.0.1", port) as first,
    ):
        await first.send(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        assert (await first.receive(12)) == b"HTTP/1.1 200"
        async with await anyio.connect_tcp("127.0.0.1", port) as second:
            assert [data async for data in second] == []
