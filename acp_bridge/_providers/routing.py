"""Where an agent's requests go: to which model, and to which address."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Launch
from acp_bridge._model.usage import Role
from acp_bridge._providers.folders import text_of
from acp_bridge._providers.setup import Setup

_CONNECTION_VARIABLE = re.compile(
    r"^\s*(export\s+)?((https?|all)_proxy|ssl_cert_\w+|\w+_ca_\w+)\s*=",
    re.IGNORECASE | re.MULTILINE,
)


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
    objection: str = ""
    """Why the gateway should stand here only if the caller asks for it."""


@dataclass(frozen=True)
class Choice:
    """What the next turn is to run on. The model and the effort are None unless they are chosen."""

    model: str | None
    effort: str | None
    mode: str | None
    offered_models: Sequence[str]


class Routing:
    """Says which model an id means, and what the gateway must know to stand before the API.

    The defaults fit an agent that reads its API's address and key from variables.
    """

    refusal_status = 400
    """A status that the agent does not retry."""
    guesses_role = True
    """Whether `role` may take a sub-agent's request for one of the main conversation."""
    adapts_to = ""
    """A pattern for the addresses that it knows, and treats in a way of their own."""

    def respell(self, model: str) -> tuple[str, dict[str, str]]:
        """The model and options to save for an id as the caller wrote it."""
        return model, {}

    def offered_as(self, model: str, offered: Sequence[str]) -> str | None:
        """The id among those offered that sets this model, if there is one."""
        return model if model in offered else None

    def same_model(self, chosen: str, ran: str) -> bool:
        return chosen in ("default", "auto") or stands_for(chosen, ran) or stands_for(ran, chosen)

    def aliases(self, launch: Launch, setup: Setup) -> Mapping[str, str]:
        """The model that the user's own set-up has put behind each name. Runs in a thread."""
        return {}

    def foreseen_swap(self, choice: Choice, launch: Launch, setup: Setup) -> str | None:
        """What is sure to run in place of the choice, and the fix. Runs in a thread."""
        return None

    def same_effort(self, chosen: str, sent: str | None) -> bool:
        return chosen in ("default", "auto", sent)

    def route(self, launch: Launch, setup: Setup) -> Route:
        """Runs in a thread, on a launch that is shaped. Raises `unsupported` if there is none."""
        traits = setup.traits
        url = launch.env.get(url_variable(setup))
        if url:
            return Route(url, traits.key_variables, launch.env)
        fix = "Set base_url" if traits.base_url_variable else "Give it Traits(base_url_variable=…)"
        raise cannot_front("an agent whose API it has no address for", fix)

    def redirect(self, launch: Launch, setup: Setup, url: str) -> Launch:
        """The launch with `url` in place of the route's. Runs in a thread; `shape` follows."""
        return replace(launch, env={**launch.env, url_variable(setup): url})

    def token_prefix(self, key: str, enforcing: bool) -> str:
        """The start of the token that stands for a key, for an agent that looks at it."""
        return ""

    def role(self, path: str, headers: Mapping[str, str], body: dict[str, Any]) -> Role:
        return "main" if body.get("tools") else "side"


def stands_for(listed: str, model: str) -> bool:
    """Whether an id is the model's own, or that decorated: `vendor/model`, `model(vendor)`."""
    return bool(model and re.search(rf"(^|[/|:]){re.escape(model)}($| ?[(\[|])", listed))


def objection_to_dotenv(*files: Path) -> str:
    """For an agent that takes variables from these files, which the gateway does not read."""
    for file in files:
        if _CONNECTION_VARIABLE.search(text_of(file)):
            return f"{file} may give it a proxy or certificates"
    return ""


def url_variable(setup: Setup) -> str:
    return setup.traits.base_url_variable or ""


def cannot_front(what: str, fix: str = "Use an API key or a login") -> BridgeError:
    return BridgeError(
        "unsupported",
        f'The gateway cannot stand in front of {what}. {fix}, or set gateway="off".',
        remedy="turn_gateway_off",
    )
