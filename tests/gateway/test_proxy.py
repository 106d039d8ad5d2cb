"""The gateway as a proxy: whom it serves, what it changes, and what it leaves as it came."""

import base64
import gzip
import json
import socket
import tracemalloc

import anyio
import httpx2
import pytest
import truststore
from anyio.streams.buffered import BufferedByteReceiveStream

from acp_bridge._gateway import upstream
from acp_bridge._providers.claude.routing import ClaudeRouting
from tests.gateway.support import KEY, MAIN, TURN, api, behind_tls, front, tunnelling_proxy
from tests.support import both_backends, raises, until

pytestmark = both_backends

START = b'data: {"type":"message_start","message":{"model":"m","usage":{"input_tokens":9}}}\n\n'
END = b'data: {"type":"message_delta","usage":{"output_tokens":2}}\n\n'


async def test_the_api_gets_the_key_and_the_process_only_a_token():
    env = {"ANTHROPIC_AUTH_TOKEN": "second-key", "ANTHROPIC_CUSTOM_HEADERS": f"x-copy: {KEY}"}
    async with api(START, END) as (url, seen), front(f"{url}/base/?tenant=1", env) as f:
        assert [value for value in f.env.values() if KEY in value or "second-key" in value] == []
        headers = {
            "authorization": f"Bearer {f.env['ANTHROPIC_AUTH_TOKEN']}",
            "x-copy": f.env["ANTHROPIC_CUSTOM_HEADERS"].removeprefix("x-copy: "),
            "anthropic-beta": "x",
            "connection": "x-hop",
            "x-hop": "1",
        }
        reply = await f.client.post("/v1/messages?beta=true", content=b'{"a":  1}', headers=headers)
    assert reply.content == START + END
    [request] = seen
    assert (request.target, request.body) == ("/base/v1/messages?tenant=1&beta=true", b'{"a":  1}')
    sent = request.headers
    assert (sent["x-api-key"], sent["x-copy"]) == (KEY, KEY)
    assert (sent["authorization"], sent["anthropic-beta"]) == ("Bearer second-key", "x")
    assert sent["host"] == url.removeprefix("http://") and "x-hop" not in sent


async def test_a_token_is_good_for_its_own_gateway_alone():
    async with api(b"{}") as (url, seen), front(url) as one, front(url) as other:
        for key in (other.env["ANTHROPIC_API_KEY"], KEY, ""):
            assert (await one.post(headers={"x-api-key": key})).status_code == 401
            assert (await one.client.get("/", headers={"x-api-key": key})).status_code == 401
        assert (seen, one.events) == ([], [])
        token = one.env["ANTHROPIC_API_KEY"]
        await one.post(f"/v1/messages?key={token}", headers={"x-api-key": ""})
        assert seen[0].target == f"/v1/messages?key={KEY}"


async def test_a_login_passes_through_for_the_process_that_has_the_address():
    login = {"authorization": "Bearer a-login"}
    async with api(START, END) as (url, seen), front(url, {"ANTHROPIC_API_KEY": None}) as f:
        bare = f.client.base_url.copy_with(path="/v1/messages")
        assert (await f.post(bare, headers=login)).status_code == 401
        assert (await f.post(headers=login)).status_code == 200
    assert [(r.target, r.headers["authorization"]) for r in seen] == [
        ("/v1/messages", "Bearer a-login")
    ]
    assert f.requests[0].usage.total_tokens == 11


async def test_a_request_cannot_choose_another_host_or_leave_the_base_path():
    async with api() as (url, seen), api() as (other, strayed), front(f"{url}/base") as f:
        for target in (f"{other}/v1/messages", "/../x", "/%2e%2e/x", "//elsewhere/x"):
            extensions = {"target": target.encode()}
            headers = {"host": other.removeprefix("http://")}
            await f.client.get("/", headers=headers, extensions=extensions)
    assert ([request.target for request in seen], strayed) == (["/base//elsewhere/x"], [])


@pytest.mark.parametrize("status", [307, 429, 529])
async def test_an_error_comes_as_it_came(status):
    headers = [("retry-after", "17"), ("location", "/x"), ("x-many", "1"), ("x-many", "2")]
    slow_down = api(b"Slow ", b"down.", status=status, headers=headers)
    async with slow_down as (url, seen), front(url) as f:
        reply = await f.post()
    assert (reply.status_code, reply.text, len(seen)) == (status, "Slow down.", 1)
    assert set(headers) <= set(reply.headers.multi_items())
    assert [(r.status, r.refused, r.usage.total_tokens) for r in f.requests] == [
        (status, False, None)
    ]


async def test_an_error_that_quotes_the_key_does_not_give_it_to_the_process():
    pieces = [b"Bad key " + KEY[:20].encode(), lambda _: anyio.sleep(0.01), KEY[20:].encode(), b"."]
    async with api(*pieces, status=401) as (url, _), front(url) as f:
        assert (await f.post()).text == f"Bad key {f.env['ANTHROPIC_API_KEY']}."


async def test_other_endpoints_pass_and_are_not_reported():
    async with api(b"\xff\0") as (url, seen), front(url, gateway="enforce") as f:
        assert (await f.client.get("/v1/models?limit=1")).content == b"\xff\0"
        assert (await f.client.head("/api/hello")).status_code == 200
        assert (await f.post("/v1/messages/count_tokens")).status_code == 200
    assert ([request.method for request in seen], f.events) == (["GET", "HEAD", "POST"], [])


@pytest.mark.parametrize("body", [b"\xff not JSON", b"[]", b"[" * 100_000, b'{"model": 1}'])
async def test_what_cannot_be_read_is_forwarded_under_observe_and_refused_under_enforce(body):
    async with api(b"data: {\n\n\xff") as (url, seen):
        async with front(url) as f:
            reply = await f.client.post("/v1/messages", content=body, headers=MAIN)
        assert (reply.content, f.requests[0].model) == (b"data: {\n\n\xff", None)
        async with front(url, gateway="enforce") as f:
            f.monitor.rule.hold_to("sonnet", None, ClaudeRouting().same_model)
            reply = await f.client.post("/v1/messages", content=body, headers=MAIN)
        assert "cannot read which model" in reply.json()["error"]["message"]
    assert [request.body for request in seen] == [body]


async def test_each_event_is_passed_on_at_once_and_a_hang_up_reaches_the_api():
    hung_up = anyio.Event()

    async def wait_for_hang_up(receive):
        assert (await receive())["type"] == "http.disconnect"
        hung_up.set()

    async with api(START, wait_for_hang_up) as (url, _), front(url) as f:
        head = f"POST /v1/messages HTTP/1.1\r\nhost: x\r\nx-api-key: {f.env['ANTHROPIC_API_KEY']}"
        async with await anyio.connect_tcp("127.0.0.1", f.client.base_url.port) as client:
            await client.send(f"{head}\r\n\r\n".encode())
            await BufferedByteReceiveStream(client).receive_until(START, 1000)
        await hung_up.wait()
        await until(lambda: f.requests)
    usage = f.requests[0].usage
    assert (usage.input_tokens, usage.output_tokens) == (9, None)


async def test_a_stream_that_the_api_cuts_is_cut_for_the_process_too():
    async with api(START, None) as (url, _), front(url) as f:
        with pytest.raises(httpx2.RemoteProtocolError):
            await f.post()
    assert "lost its connection" in f.notices[0] and f.requests[0].answered_by == "m"


async def test_a_compressed_reply_is_read_all_the_same():
    packed = gzip.compress(START + END)
    headers = [("content-encoding", "gzip"), ("content-length", str(len(packed)))]
    async with api(packed, headers=headers) as (url, seen), front(url) as f:
        assert (await f.post()).content == START + END
    assert seen[0].headers["accept-encoding"] == "identity"
    assert f.requests[0].usage.total_tokens == 11


async def test_a_request_over_the_limit_is_refused_with_the_limit():
    async with api(b"{}") as (url, seen), front(url, max_bytes=1000) as f:
        assert (await f.client.post("/v1/messages", content=bytes(1000))).status_code == 200
        reply = await f.client.post("/v1/messages", content=bytes(2**21))
    assert (reply.status_code, len(seen)) == (413, 1)
    assert "1000 bytes" in reply.text and "Limits.message_bytes" in f.notices[0]


async def test_a_long_stream_is_not_kept():
    block = b'data: {"text":"%s"}\n\n' % (b"x" * 2**16)
    async with api(START, *[block] * 160, END) as (url, _), front(url) as f:
        await f.client.head("/")  # whatever is imported on first use
        tracemalloc.start()
        try:
            async with f.client.stream("POST", "/v1/messages", json=TURN) as reply:
                size = sum([len(chunk) async for chunk in reply.aiter_raw()])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < size / 4 and f.requests[0].usage.total_tokens == 11


async def test_a_websocket_is_told_to_fall_back():
    upgrade = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    async with api() as (url, seen), front(url) as f:
        reply = await f.client.get("/responses", headers=upgrade | {"sec-websocket-key": "a2V5"})
    assert (reply.status_code, seen) == (426, [])


async def test_an_api_that_is_down_is_a_502_and_a_notice_without_secrets():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        async with front(f"http://me:hunter22@{address}") as f:
            reply = await f.post()
    assert (reply.status_code, f.requests[0].status) == (502, 502)
    assert f"cannot reach {address}" in f.notices[0] and "hunter22" not in reply.text


async def test_a_password_in_the_base_url_stays_in_the_host():
    async with api() as (url, seen), front(url.replace("//", "//me:p%40ss@")) as f:
        await f.post()
    assert seen[0].headers["authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert "ss@" not in json.dumps(f.env)


@pytest.mark.parametrize("variable", ["NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"])
async def test_https_through_the_users_proxy_with_their_certificate(tmp_path, variable):
    async with (
        api(START, END) as (plain, seen),
        behind_tls(plain, tmp_path) as url,
        tunnelling_proxy(url) as (proxy, asked),
    ):
        env = {"HTTPS_PROXY": f"http://me:pw@{proxy}", variable: str(tmp_path / "ca.pem")}
        async with front(url, env | {"NO_PROXY": "example.test"}) as f:
            assert (await f.post()).content == START + END
            assert f.env["NO_PROXY"] == f.env["no_proxy"] == "example.test,127.0.0.1"
        assert len(asked) == 1 and base64.b64encode(b"me:pw").decode() in asked[0]
        async with front(url, env | {"no_proxy": "example.test, 127.0.0.1"}) as f:
            assert (await f.post()).content == START + END
    assert len(asked) == 1 and [request.headers["x-api-key"] for request in seen] == [KEY, KEY]


async def test_the_systems_authorities_are_asked_for_through_truststore(tmp_path, monkeypatch):
    """On macOS they are in the Keychain, where Python's own `ssl` does not look."""

    class SystemsContext(truststore.SSLContext):
        def __init__(self, protocol):
            super().__init__(protocol)
            self.load_verify_locations(tmp_path / "ca.pem")

    monkeypatch.setattr(truststore, "SSLContext", SystemsContext)
    monkeypatch.setattr(upstream, "_context", upstream._context.__wrapped__)  # with no cache
    async with (
        api(START, END) as (plain, seen),
        behind_tls(plain, tmp_path) as url,
        front(url) as f,
    ):
        assert (await f.post()).content == START + END
    assert [request.headers["x-api-key"] for request in seen] == [KEY]


async def test_an_untrusted_certificate_gets_no_key(tmp_path):
    async with api() as (plain, seen), behind_tls(plain, tmp_path) as url, front(url) as f:
        assert (await f.post()).status_code == 502
    assert seen == [] and "CERTIFICATE_VERIFY_FAILED" in f.notices[0]


async def test_a_client_certificate_is_shown_to_the_api(tmp_path):
    env = {
        "SSL_CERT_FILE": str(tmp_path / "ca.pem"),
        "CLAUDE_CODE_CLIENT_CERT": str(tmp_path / "client.pem"),
    }
    async with (
        api() as (plain, _),
        behind_tls(plain, tmp_path, mutual=True) as url,
        front(url, env) as f,
    ):
        assert (await f.post()).status_code == 200


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"NODE_EXTRA_CA_CERTS": "/nonexistent.pem"}, "NODE_EXTRA_CA_CERTS .*nonexistent.pem"),
        ({"SSL_CERT_FILE": __file__}, "SSL_CERT_FILE .*PEM"),
        ({"HTTPS_PROXY": "ftp://me:hunter22@127.0.0.1"}, "HTTPS_PROXY is not"),
        ({"ANTHROPIC_BASE_URL": "no-scheme"}, "not an http"),
        ({"ANTHROPIC_API_KEY": "hunter22\nx"}, "ANTHROPIC_API_KEY holds"),
    ],
)
async def test_a_bad_setting_is_named_at_the_start(env, words):
    async with api() as (url, _):
        with raises("invalid_argument", words) as caught:
            async with front(url.replace("http", "https"), env):
                pass
    assert "hunter22" not in str(caught.value)
