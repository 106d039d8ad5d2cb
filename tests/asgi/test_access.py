"""Who is let in."""

import time

import httpx2
import pytest
from httpx2.websockets import WebSocketUpgradeError
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount

from acp_bridge import Bridge
from acp_bridge._util.http import serving
from acp_bridge.asgi import create_app
from tests.asgi.support import TOKEN, Client, served
from tests.rpc.test_serve import request
from tests.support import raises

pytestmark = pytest.mark.anyio

LIST = request(1, "list_sessions")


async def socket_status(client, **options):
    try:
        async with client.websocket("/rpc", **options):
            return 101
    except WebSocketUpgradeError as error:
        return error.response.status_code


async def stream_status(client, session="s", **options):
    async with client.stream("GET", f"/sessions/{session}/events", **options) as response:
        return response.status_code


async def statuses(client, **options):
    """Of each route that needs credentials."""
    return [
        (await client.post("/rpc", json=LIST, **options)).status_code,
        (await client.post("/tickets", **options)).status_code,
        await socket_status(client, **options),
        await stream_status(client, **options),
    ]


async def test_every_route_but_health_needs_the_token(bridge, cwd):
    async with served(bridge, cwd) as owner, Client(owner.url, None) as client:
        await owner.create()
        wrong = [TOKEN, "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é".encode()]
        for headers in [{}, *({"authorization": value} for value in wrong)]:
            assert set(await statuses(client, headers=headers)) == {401}
        for name in ("token", "ticket", "access_token"):
            assert set(await statuses(client, params={name: TOKEN})) == {401}
        refusal = await client.post("/rpc", json=LIST)
        assert refusal.headers["www-authenticate"] == "Bearer" and TOKEN not in refusal.text
        assert (await client.get("/health")).json() == {"status": "ok"}
        assert set(await statuses(owner)) == {200, 101}


async def test_the_hosts_hook_decides_in_a_mounted_app(bridge, cwd, monkeypatch):
    async def authenticate(connection):
        return connection.cookies.get("user") == "known" or Response(status_code=401)

    monkeypatch.setenv("ACP_BRIDGE_TOKEN", TOKEN)  # which a hook puts out of use
    app = create_app(bridge, roots=[cwd], authenticate=authenticate)
    host = Starlette(routes=[Mount("/agents", app)])
    async with serving(host) as port, Client(f"http://127.0.0.1:{port}/agents") as client:
        assert set(await statuses(client)) == {401}
        client.headers["cookie"] = "user=known"
        await client.create()
        assert set(await statuses(client)) == {200, 101}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"token": None}, "Give a token"),
        ({"token": ""}, "printable ASCII"),
        ({"token": "two words"}, "printable ASCII"),
        ({"roots": []}, "at least one"),
        ({"roots": "/"}, "at least one"),
        ({"roots": [""]}, "not a directory"),
        ({"roots": [__file__]}, "not a directory"),
        ({"allow_writes": "no"}, "allow_writes"),
        ({"allowed_hosts": "example.com"}, "allowed_hosts"),
        ({"allowed_hosts": ["*"]}, "not a host"),
        ({"allowed_origins": ["*"]}, "not an origin"),
        ({"allowed_origins": ["example.com"]}, "not an origin"),
        ({"max_body": 0}, "max_body"),
    ],
)
def test_an_app_that_would_be_open_or_useless_is_not_made(cwd, monkeypatch, options, words):
    monkeypatch.delenv("ACP_BRIDGE_TOKEN", raising=False)
    with raises("invalid_argument", words):
        create_app(Bridge(), **{"roots": [cwd], "token": TOKEN} | options)


async def test_a_foreign_host_or_origin_is_refused_even_with_the_token(bridge, cwd):
    allowed = {"allowed_hosts": ["Agents.test"], "allowed_origins": ["https://App.test:443/"]}
    async with served(bridge, cwd, **allowed) as client:
        await client.create()
        for headers in [
            {"host": "other.test"},
            {"host": "localhost.other.test"},
            {"host": "other.test", "origin": "http://other.test"},
            {"origin": "https://other.test"},
            {"origin": "https://app.test.other.test"},
            {"origin": "http://app.test"},
            {"origin": "http://127.0.0.1:1"},
            {"origin": "null"},
        ]:
            assert set(await statuses(client, headers=headers)) == {403}, headers
        for headers in [
            {"host": "localhost:9"},
            {"host": "[::1]"},
            {"host": "agents.test", "origin": "https://agents.test"},
            {"origin": client.url},
            {"origin": "https://app.test"},
        ]:
            assert set(await statuses(client, headers=headers)) == {200, 101}, headers


async def test_an_allowed_site_can_read_replies_and_refusals(bridge, cwd):
    site = {"origin": "https://app.test"}
    asks = {"access-control-request-method": "POST"}
    asks["access-control-request-headers"] = "authorization"
    async with (
        served(bridge, cwd, allowed_origins=[site["origin"]]) as owner,
        Client(owner.url, None) as client,
    ):
        replies = [
            await client.options("/rpc", headers=site | asks),
            await client.post("/rpc", json=LIST, headers=site),
            await owner.post("/rpc", json=LIST, headers=site),
        ]
    assert [reply.status_code for reply in replies] == [200, 401, 200]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {site["origin"]}


async def test_a_ticket_works_on_any_replica_with_the_token_for_a_minute(bridge, cwd, monkeypatch):
    async with (
        served(bridge, cwd) as issuer,
        served(bridge, cwd) as replica,
        served(bridge, cwd, token="another") as stranger,
        Client(replica.url, None) as browser,
    ):
        await issuer.create()
        ticket = (await issuer.post("/tickets")).json()["ticket"]
        expiry, signature = ticket.split(".")
        assert await statuses(browser, params={"ticket": ticket}) == [401, 401, 101, 200]
        assert await socket_status(stranger, params={"ticket": ticket}) == 401
        for changed in (f"{int(expiry) + 1}.{signature}", ticket[:-1], "é", ""):
            assert await socket_status(browser, params={"ticket": changed}) == 401
        later = time.time() + 61
        monkeypatch.setattr(time, "time", lambda: later)
        assert await socket_status(browser, params={"ticket": ticket}) == 401


async def test_a_bad_request_for_a_ticket_says_so(bridge, cwd):
    async with served(bridge, cwd) as client:
        for body in (b"[]", b"{", b'{"session": "s"}', b'{"session_id": 1}'):
            assert (await client.post("/tickets", content=body)).status_code == 400


async def test_a_bridge_that_is_not_open_is_not_healthy(cwd):
    transport = httpx2.ASGITransport(create_app(bridge := Bridge(), roots=[cwd], token=TOKEN))
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
        assert (await client.get("/health")).status_code == 503
        async with bridge:
            assert (await client.get("/health")).status_code == 200
