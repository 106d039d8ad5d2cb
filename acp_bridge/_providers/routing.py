"""How an agent reaches its model's API: what the gateway must know to stand in between."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Launch
from acp_bridge._model.usage import Role

if TYPE_CHECKING:
    from acp_bridge._providers.quirks import Setup


@dataclass(frozen=True)
class ClientCertificate:
    file: str
    key_file: str | None
    passphrase: str = field(repr=False)


@dataclass(frozen=True)
class Route:
    """Where a launch would send its requests without the gateway."""

    url: str = field(repr=False)
    key_variables: Sequence[str]
    """Those that are set are replaced by tokens."""
    env: Mapping[str, str] = field(repr=False)
    """Where the agent would look for its proxy and certificates."""
    has_login: bool = False
    """Whether it may send credentials of its own although it has a key."""
    ca_variables: Sequence[str] = ()
    """The agent's own variables for certificate authorities, beside the common ones."""
    client_certificate: ClientCertificate | None = None


class Routing:
    """The default fits an agent that reads its API's address and key from variables."""

    refusal_status = 400
    """A status that the agent does not retry."""

    def __init__(self, url_variable: str | None, key_variables: Sequence[str]) -> None:
        self.url_variable = url_variable or ""
        self.key_variables = key_variables

    def route(self, launch: Launch, setup: "Setup") -> Route:
        """Runs in a thread, on a launch that is shaped. Raises `unsupported` if there is none."""
        if url := launch.env.get(self.url_variable):
            return Route(url, self.key_variables, launch.env)
        fix = "Set base_url" if self.url_variable else "Give it Traits(base_url_variable=…)"
        raise cannot_front("an agent whose API it has no address for", fix)

    def redirect(self, launch: Launch, url: str) -> Launch:
        """The launch with `url` in place of the route's. Runs in a thread; `shape` follows."""
        return replace(launch, env={**launch.env, self.url_variable: url})

    def token_prefix(self, key: str, enforcing: bool) -> str:
        """The start of the token that stands for a key, for an agent that looks at it."""
        return ""

    def role(self, path: str, headers: Mapping[str, str], body: dict[str, Any]) -> Role:
        return "main" if body.get("tools") else "side"

    def same_effort(self, chosen: str, sent: str | None) -> bool:
        return chosen in ("default", "auto", sent)


def cannot_front(what: str, fix: str = "Use an API key or a login") -> BridgeError:
    return BridgeError(
        "unsupported",
        f'The gateway cannot stand in front of {what}. {fix}, or set gateway="off".',
        remedy="turn_gateway_off",
    )
