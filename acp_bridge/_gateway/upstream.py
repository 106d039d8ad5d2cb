"""The connections to the one API, made as the provider's own variables would have it."""

import base64
import os
import ssl
from collections.abc import Mapping
from functools import lru_cache
from ipaddress import ip_address, ip_network
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import certifi
import httpx2
import truststore

from acp_bridge._gateway.server import Headers
from acp_bridge._model.errors import BridgeError
from acp_bridge._providers.routing import ClientCertificate, Route

_CA_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
)
# No limit on reading: the provider has its own, and its hang-up is passed on.
_TIMEOUTS = {"timeout": {"connect": 30}}


class Upstream:
    def __init__(self, route: Route, cwd: str, direct_to_loopback: bool) -> None:
        """Reads certificates, so call it in a thread.

        Some agents use no proxy for this machine's own addresses: `direct_to_loopback` does so too.
        """
        try:
            self._url = url = httpx2.URL(route.url)
            if url.scheme not in ("http", "https") or not url.host:
                raise httpx2.InvalidURL("no scheme or host")
        except httpx2.InvalidURL:
            message = (
                "The address of the model's API is not an http:// or https:// URL. Correct it."
            )
            raise BridgeError("invalid_argument", message) from None
        self.name = url.netloc.decode()
        """Host and port, without any secret that the URL holds."""
        self.holds_secret = bool(url.userinfo or url.query or route.client_certificate)
        """Whether it adds credentials to each request, whoever sent it."""
        is_direct = direct_to_loopback and _is_loopback(url.host)
        self._transport = httpx2.AsyncHTTPTransport(
            verify=_tls(route, cwd, route.client_certificate)
            if url.scheme == "https"
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),  # never used, and quick to make
            proxy=None if is_direct else _proxy(url, route, cwd),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=30),
        )

    async def send(
        self, method: bytes, target: bytes, headers: Headers, body: bytes
    ) -> httpx2.Response:
        """The response, with its body unread. `target` is below the base URL's own."""
        url = self._url
        path, _, query = target.partition(b"?")
        base, _, base_query = url.raw_path.partition(b"?")
        query = b"&".join(filter(None, (base_query, query)))
        target = (base.rstrip(b"/") + path or b"/") + (b"?" + query if query else b"")
        if url.userinfo and not any(name == b"authorization" for name, _ in headers):
            login = base64.b64encode(f"{url.username}:{url.password}".encode())
            headers = [*headers, (b"authorization", b"Basic " + login)]
        request = httpx2.Request(
            method.decode(),
            url.copy_with(raw_path=target, userinfo=b""),
            headers=headers,
            content=body,
            extensions=_TIMEOUTS,
        )
        return await self._transport.handle_async_request(request)

    async def aclose(self) -> None:
        await self._transport.aclose()


def variable(env: Mapping[str, str], name: str) -> str:
    """A proxy variable. Lower case wins, as in curl."""
    return env.get(name) or env.get(name.upper()) or ""


def _proxy(url: httpx2.URL, route: Route, cwd: str) -> httpx2.Proxy | None:
    env = route.env
    name = f"{url.scheme}_proxy" if variable(env, f"{url.scheme}_proxy") else "all_proxy"
    address = variable(env, name)
    if not address or _is_exempt(url, variable(env, "no_proxy")):
        return None
    address = address if "://" in address else f"http://{address}"
    tls = _tls(route, cwd, None) if address.startswith("https:") else None
    try:
        return httpx2.Proxy(address, ssl_context=tls)
    except (ValueError, httpx2.InvalidURL):  # their messages would show the proxy's password
        message = f"{name.upper()} is not an http, https or socks5 URL. Correct it, or unset it."
        raise BridgeError("invalid_argument", message) from None


def _is_exempt(url: httpx2.URL, no_proxy: str) -> bool:
    if proxy_bypass_environment(url.netloc.decode(), {"no": no_proxy.replace("*.", ".")}):
        return True
    return any(_is_in(url.host, network.strip()) for network in no_proxy.split(","))


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or _is_in(host, "127.0.0.0/8")


def _is_in(host: str, network: str) -> bool:
    try:
        return ip_address(host) in ip_network(network, strict=False)
    except ValueError:  # One of the two is a name.
        return False


def _tls(route: Route, cwd: str, client: ClientCertificate | None) -> ssl.SSLContext:
    authorities = []
    for name in (*_CA_VARIABLES, *route.ca_variables):
        for path in filter(None, route.env.get(name, "").split(os.pathsep)):
            path = os.path.join(cwd, path)
            authorities.append((name, path, os.path.exists(path) and os.path.getmtime(path)))
    # The files of a client's certificate are short-lived, so its context is not shared.
    return (_context.__wrapped__ if client else _context)(tuple(authorities), client)


@lru_cache(maxsize=8)  # loading the system's certificates takes up to 0.2 s
def _context(
    authorities: tuple[tuple[str, str, float], ...], client: ClientCertificate | None
) -> ssl.SSLContext:
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # Node brings its own authorities, so an agent works on a system that has none.
    context.load_verify_locations(certifi.where())
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # it refuses company CAs that the CLIs accept
    what = ""
    try:
        for name, path, _ in authorities:
            what = f"the certificates in {name} ({path})"
            context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
        if client:
            what = f"the client certificate {client.file}"
            context.load_cert_chain(client.file, client.key_file, client.passphrase)
    except OSError as error:
        message = f"The gateway cannot load {what}: {error.strerror}. Give a readable PEM file."
        raise BridgeError("invalid_argument", message) from None
    return context
