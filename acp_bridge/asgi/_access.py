"""Who may connect: the Host and Origin headers, the token or the host's hook, and tickets."""

import hmac
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence

from starlette.requests import HTTPConnection

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._util.jobs import maybe_await
from acp_bridge.asgi._refusal import Refusal

Authenticate = Callable[[HTTPConnection], bool | Awaitable[bool]]

TICKET_SECONDS = 60

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")
_USUAL_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_TICKET = re.compile(r"([0-9]{1,12})\.([0-9a-f]{64})")


class Access:
    def __init__(
        self,
        token: str | None,
        authenticate: Authenticate | None,
        hosts: Sequence[str],
        origins: Sequence[str],
    ) -> None:
        if token is None and authenticate is None:
            message = "Give a token or an authenticate hook, or set $ACP_BRIDGE_TOKEN."
            raise BridgeError("invalid_argument", message)
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            message = "The token must be printable ASCII without spaces, to fit in a header."
            raise BridgeError("invalid_argument", message)
        self.origins = [_checked_origin(origin) for origin in origins]
        self._hosts = {*_LOOPBACK, *map(_checked_host, hosts)}
        self._token = token
        self._authenticate = authenticate
        self._ticket_key = token.encode() if token else secrets.token_bytes(32)

    def check_site(self, connection: HTTPConnection) -> None:
        """Keeps out other sites' pages, also those whose name was made to resolve to us."""
        host = connection.headers.get("host", "").lower()
        own_address = (connection.scope.get("server") or [""])[0]
        if host and _name_of(host) not in (*self._hosts, own_address):
            message = f"The Host {quote(host)} is not allowed. Allow it with --allow-host."
            raise Refusal(403, "forbidden", message)
        origin = connection.headers.get("origin")
        if origin not in (None, f"http://{host}", f"https://{host}", *self.origins):
            message = f"The Origin {quote(origin)} is not allowed. Allow it with --allow-origin."
            raise Refusal(403, "forbidden", message)

    async def check_credentials(self, connection: HTTPConnection) -> None:
        scheme, _, given = connection.headers.get("authorization", "").partition(" ")
        is_bearer = self._token and scheme.lower() == "bearer"
        if is_bearer and hmac.compare_digest(given.strip().encode(), self._ticket_key):
            return
        # Only True, as a hook might well return a response that means no.
        if self._authenticate and await maybe_await(self._authenticate(connection)) is True:
            return
        message = "Send the server's token as `Authorization: Bearer TOKEN`."
        raise Refusal(401, "unauthorized", message if self._token else "Log in first.")

    async def check_ticket(self, connection: HTTPConnection, session: str | None) -> None:
        """For the routes on which a browser cannot set a header. Credentials will do too."""
        if (ticket := connection.query_params.get("ticket")) is None:
            await self.check_credentials(connection)
            return
        if (parts := _TICKET.fullmatch(ticket)) and time.time() < int(parts[1]):
            right = [self._sign(int(parts[1]), scope) for scope in (None, session)]
            if any(hmac.compare_digest(ticket, each) for each in right):
                return
        message = "The ticket has expired, or is not for this. Get another from POST /tickets."
        raise Refusal(401, "unauthorized", message)

    def new_ticket(self, session: str | None) -> str:
        """Signed and not stored, so that any replica with the same token can check it."""
        return self._sign(int(time.time()) + TICKET_SECONDS, session)

    def _sign(self, expiry: int, session: str | None) -> str:
        text = f"acp-bridge ticket {expiry} {session!a}"
        return f"{expiry}.{hmac.digest(self._ticket_key, text.encode(), 'sha256').hex()}"


def _name_of(host: str) -> str | None:
    found = _HOST.fullmatch(host)
    return (found[1] or found[2]) if found else None


def _checked_host(host: str) -> str:
    if name := _name_of(host.lower()):
        return name
    message = f"{quote(host)} is not a host. Give one name or address, such as agents.example.com."
    raise BridgeError("invalid_argument", message)


def _checked_origin(origin: str) -> str:
    """As a browser would send it."""
    plain = _USUAL_PORT.sub(r"\1\2", origin.lower().removesuffix("/"))
    scheme, _, host = plain.partition("://")
    if scheme and _name_of(host):
        return plain
    message = f"{quote(origin)} is not an origin. Give one such as https://app.example.com."
    raise BridgeError("invalid_argument", message)
