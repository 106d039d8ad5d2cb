"""One request's way: admit the holder of a token, put the real key in, and relay the reply."""

import hmac
import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from urllib.parse import quote, unquote

import anyio
import h11
import httpx2
import socksio

from acp_bridge._gateway.apis import Api, api_at
from acp_bridge._gateway.call import Call
from acp_bridge._gateway.monitor import Monitor
from acp_bridge._gateway.reply import parsed
from acp_bridge._gateway.rule import Asked
from acp_bridge._gateway.server import Connection, Headers
from acp_bridge._gateway.upstream import Upstream
from acp_bridge._providers.routing import Routing

Chunks = AsyncGenerator[bytes, None]

_HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
}
_SET_BY_US = {b"accept-encoding", b"content-length", b"expect", b"host"}
_SHORTEST_KEY = 8  # replacing a shorter one in an error would garble its words


class Proxy:
    def __init__(
        self,
        upstream: Upstream,
        routing: Routing,
        monitor: Monitor,
        *,
        keys: Mapping[str, str],
        prefix: str,
        serves_guests: bool,
        max_bytes: int,
    ) -> None:
        """`keys` has the real key for each token. A token admits, and so does a secret `prefix`.

        With `serves_guests`, a request without a token is not the agent's, and passes unread.
        """
        self._upstream = upstream
        self._routing = routing
        self._monitor = monitor
        self._keys = {token.encode(): key.encode() for token, key in keys.items()}
        self._prefix = prefix.encode()
        self._serves_guests = serves_guests
        self._max_bytes = max_bytes

    async def handle(self, request: h11.Request, client: Connection) -> None:
        path = unquote(request.target.removeprefix(self._prefix).partition(b"?")[0]).rstrip("/")
        api = api_at(path) if request.method == b"POST" else None
        has_token = self._has_token(request)
        admitted = has_token or self._has_prefix(request)
        body = await client.read_body(self._max_bytes if admitted else 0)
        if not admitted:
            rejection = 401, "This gateway serves only the process that has its token."
        elif path[:1] not in ("/", "") or {".", ".."} & set(path.split("/")):
            rejection = 400, "The gateway forwards only paths below its base URL."
        elif (b"upgrade", b"websocket") in request.headers:
            rejection = 426, "The gateway has no WebSockets."  # a client then falls back at once
        elif len(body) > self._max_bytes:
            limit = f"The gateway takes requests of up to {self._max_bytes} bytes."
            rejection = 413, f"{limit} Send less, or raise Limits.message_bytes."
            self._monitor.warn(rejection[1])
        elif api is None or (self._serves_guests and not has_token):
            return await self._forward(request, body, None, client)
        else:
            return await self._watch(request, body, api, path, client)
        return await _fail(request, client, api, *rejection)

    def _has_prefix(self, request: h11.Request) -> bool:
        start = request.target[: len(self._prefix)]
        return bool(self._prefix) and hmac.compare_digest(start, self._prefix)

    def _has_token(self, request: h11.Request) -> bool:
        shown = [value.rpartition(b" ")[2] for _, value in request.headers]  # "Bearer …"
        shown += [pair.rpartition(b"=")[2] for pair in request.target.split(b"&")]
        return any(hmac.compare_digest(value, token) for value in shown for token in self._keys)

    async def _watch(
        self, request: h11.Request, body: bytes, api: Api, path: str, client: Connection
    ) -> None:
        with self._monitor.watching(api, self._asked(request, body, api, path)) as call:
            if call.refusal:
                status = self._routing.refusal_status
                call.responded(status)
                await _fail(request, client, api, status, call.refusal.message)
            else:
                await self._forward(request, body, call, client)

    def _asked(self, request: h11.Request, body: bytes, api: Api, path: str) -> Asked:
        headers, fields = httpx2.Headers(list(request.headers)), parsed(body)
        role = self._routing.role(path, headers, fields) if isinstance(fields, dict) else None
        return Asked(role, api.model(path, fields), api.effort(fields), api.tool_models(fields))

    async def _forward(
        self, request: h11.Request, body: bytes, call: Call | None, client: Connection
    ) -> None:
        async def cancel_on_hang_up() -> None:
            await client.wait_for_hang_up()
            tasks.cancel_scope.cancel()

        headers = _end_to_end(list(request.headers), _SET_BY_US)
        target = request.target.removeprefix(self._prefix)
        for token, key in self._keys.items():
            headers = [(name, value.replace(token, key)) for name, value in headers]
            target = target.replace(token, quote(key, safe="").encode())
        headers.append((b"accept-encoding", b"identity"))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_on_hang_up)
            try:
                response = await self._upstream.send(request.method, target, headers, body)
            except (httpx2.HTTPError, httpx2.InvalidURL, socksio.SOCKSError, OSError) as error:
                if call:
                    call.responded(502)
                message = self._trouble("cannot reach", error)
                await _fail(request, client, call.api if call else None, 502, message)
            else:
                await self._relay(response, call, client)
            tasks.cancel_scope.cancel()

    async def _relay(
        self, response: httpx2.Response, call: Call | None, client: Connection
    ) -> None:
        if call:
            call.responded(response.status_code, response.headers.get("openai-model"))
        # An API may compress although it was asked not to, and then cannot be read as it is.
        decode = response.headers.get("content-encoding") in ("gzip", "deflate")
        chunks: Chunks = response.aiter_bytes() if decode else response.aiter_raw()
        outdated = {b"content-encoding", b"content-length"} if decode else set()
        if response.is_error and self._keys:
            chunks = self._without_keys(chunks)
            outdated.add(b"content-length")
        try:
            headers = _end_to_end(response.headers.raw, outdated)
            await client.respond(response.status_code, headers, response.reason_phrase.encode())
            async with aclosing(chunks):
                async for chunk in chunks:
                    if call:  # first, so that a budget has counted all that the provider has seen
                        call.received(chunk)
                    await client.write(chunk)
            if call:
                call.completed()
            await client.finish()
        except (httpx2.HTTPError, OSError) as error:  # the reply stays unfinished, and so is cut
            self._trouble("lost its connection to", error)
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()

    async def _without_keys(self, chunks: Chunks) -> Chunks:
        """An error may quote the key, and the provider would log it."""
        held, longest = b"", max(map(len, self._keys.values()))
        async with aclosing(chunks):
            async for chunk in chunks:
                held = self._masked(held + chunk)
                yield held[:-longest]
                held = held[-longest:]
        yield held

    def _masked(self, data: bytes) -> bytes:
        for token, key in self._keys.items():
            data = data.replace(key, token) if len(key) >= _SHORTEST_KEY else data
        return data

    def _trouble(self, what: str, error: BaseException) -> str:
        while not str(error) and (inner := error.__cause__ or error.__context__):
            error = inner  # under trio only the innermost has words
        cause = self._masked(str(error).encode(errors="replace")).decode() or type(error).__name__
        message = f"The gateway {what} {self._upstream.name}: {cause}"
        self._monitor.warn(message)
        return message


def _end_to_end(headers: Headers, unwanted: set[bytes]) -> Headers:
    lowered = [(name.lower(), value) for name, value in headers]
    named = b",".join(value for name, value in lowered if name == b"connection").lower()
    dropped = _HOP_BY_HOP | unwanted | {name.strip() for name in named.split(b",")}
    return [(name, value) for name, value in lowered if name not in dropped]


async def _fail(
    request: h11.Request, client: Connection, api: Api | None, status: int, message: str
) -> None:
    body = json.dumps(api.error(status, message) if api else {"error": {"message": message}})
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if status < 500:
        headers.append((b"x-should-retry", b"false"))
    await client.respond(status, headers)
    await client.write(b"" if request.method == b"HEAD" else body.encode())
    await client.finish()
