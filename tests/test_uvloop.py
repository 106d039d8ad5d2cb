"""The bridge's listeners on uvloop, which uvicorn picks by itself where it is installed."""

import anyio
import httpx2
import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from acp_bridge import Bridge
from acp_bridge._util.http import serving
from fake_providers import Fake
from fake_providers.stubs import AnthropicStub
from tests.support import provider_for

pytest.importorskip("uvloop")
pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(autouse=True)
def nothing_fails_in_the_background(caplog):
    yield
    assert [record for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


async def hello(request):
    return PlainTextResponse("hello")


async def flood(request):
    return PlainTextResponse(bytes(32 * 2**20))


APP = Starlette(routes=[Route("/", hello), Route("/flood", flood)])


async def test_a_host_tool_is_served_turn_after_turn(bridge, fake, cwd):
    def add(a: int, b: int) -> int:
        return a + b

    fake.script({"steps": [{"mcp": "add", "input": {"a": 1, "b": 2}}]})
    session = await bridge.create_session("fake", cwd=cwd, tools=[add])
    for _ in range(2):
        await session.prompt("Add.")
    assert [entry["text"] for entry in fake.entries("mcp")] == ["3", "3"]


@pytest.mark.parametrize("connection", ["close", "keep-alive"])
async def test_the_server_outlives_its_connections(connection):
    async with serving(APP) as port:
        for _ in range(3):
            async with httpx2.AsyncClient(trust_env=False) as client:
                headers = {"connection": connection}
                reply = await client.get(f"http://127.0.0.1:{port}/", headers=headers)
                assert reply.text == "hello"


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_a_client_that_stops_reading_does_not_hold_the_server(hangs_up):
    async with serving(APP) as port:
        client = await anyio.connect_tcp("127.0.0.1", port)
        await client.send(b"GET /flood HTTP/1.1\r\nHost: x\r\n\r\n")
        assert await client.receive(12) == b"HTTP/1.1 200"
        if hangs_up:
            await client.aclose()
        async with httpx2.AsyncClient(trust_env=False) as other:
            assert (await other.get(f"http://127.0.0.1:{port}/")).text == "hello"
    await client.aclose()


async def test_the_gateway_outlives_its_connections(tmp_path, cwd):
    fake = Fake(tmp_path / "claude", "fake-claude")
    request = {
        "post": "$ANTHROPIC_BASE_URL/v1/messages",
        "headers": {"x-api-key": "$ANTHROPIC_API_KEY"},
        "body": {"model": "claude-sonnet-4-5", "stream": True},
    }
    fake.script({"steps": [request, request]})
    with AnthropicStub() as stub:
        env = {"ANTHROPIC_API_KEY": "sk-ant-a-dummy-key"}
        provider = provider_for(fake, gateway="observe", base_url=stub.url, env=env)
        async with Bridge(providers=[provider]) as bridge:
            session = await bridge.create_session("fake-claude", cwd=cwd)
            for _ in range(2):
                await session.prompt("hi")
        assert len(stub.requests) == 4
