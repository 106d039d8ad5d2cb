"""A provider cut off from its user's set-up, with a stub for its model's API."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import Provider
from acp_bridge._providers.bases import BASES
from acp_bridge._providers.environment import inherited, own_variables
from acp_bridge._providers.profile import Profile
from acp_bridge._providers.registry import Registry
from acp_bridge._util.secrets import secret_arguments
from acp_bridge.testing._recipes import RECIPES
from fake_providers.stubs import AnthropicStub, ChatStub, GeminiStub, OpenAIStub, Stub

DUMMY_KEY = "dummy-key-for-the-stub"
# What a program needs to start at all, and says nothing of who runs it.
_HARMLESS = {"PATH", "PYTHONPATH", "LANG", "SHELL", "COMSPEC", "PATHEXT", "SYSTEMROOT"}


@dataclass(frozen=True)
class Api:
    """A model API, and the variables from which an agent reads its address and its key."""

    stub: type[Stub]
    url_variable: str
    key_variable: str
    key: str = DUMMY_KEY
    """A dummy of the real shape, since an agent may act on its prefix."""
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Any] = field(default_factory=dict)
    """JSON files for the home."""


APIS = {
    "anthropic": Api(
        AnthropicStub, "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", f"sk-ant-api03-{DUMMY_KEY}"
    ),
    "openai": Api(OpenAIStub, "OPENAI_BASE_URL", "OPENAI_API_KEY", f"sk-proj-{DUMMY_KEY}"),
    "chat": Api(ChatStub, "OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "gemini": Api(GeminiStub, "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", f"AIzaSy-{DUMMY_KEY}"),
}


def api_for(name: str, profile: Profile) -> Api:
    """One of `APIS`, with the variables that this agent reads if its traits name them."""
    api, keys = APIS[name], profile.key_variables
    return replace(
        api,
        url_variable=profile.base_url_variable or api.url_variable,
        key_variable=keys[0] if keys and api.key_variable not in keys else api.key_variable,
    )


API_OF_BASE = {
    name: replace(api_for(recipe.api, BASES[name]), env=recipe.env, files=recipe.files)
    for name, recipe in RECIPES.items()
}


@dataclass(frozen=True)
class Rig:
    """A real agent that is ready to run with no account, as `rig` gives it."""

    provider: Provider
    """The provider to give to `create_session`."""
    stub: Stub
    """The stand-in for the model's API. Script its answers, and read what the agent sent it."""
    home: Path
    """The agent's `HOME`, which is deleted afterwards."""
    cwd: Path
    """An empty folder for its sessions, which is deleted afterwards."""
    key: str = DUMMY_KEY
    """The dummy key that the agent is given."""


@contextmanager
def rig(provider: str | Provider, **overrides: Any) -> Iterator[Rig]:
    """Point a built-in agent at a stub, with a dummy key and a throwaway home.

    Use it as `with rig("claude") as claude`. It starts the stub and not the agent. Your own home,
    keys, variables, hooks and MCP servers are kept from the agent.

    Args:
        provider: A built-in provider's name, or a `Provider` with a `base`. Only its `name`,
            `base`, `command`, `unlisted_models`, `traits` and `timeouts` are kept.
        **overrides: Further fields of `Provider`, such as `system_prompt`. An `env` is laid over
            the rig's own.

    Returns:
        A context manager that gives the `Rig`. Leaving it stops the stub and deletes the
        directories.

    Raises:
        BridgeError: `invalid_argument` if the provider is not based on a built-in agent.
    """
    provider = Registry(()).get(provider)
    api = API_OF_BASE.get(provider.base or "")
    if not api:
        message = f"{quote(provider.name)} needs one of these bases: {', '.join(API_OF_BASE)}."
        raise BridgeError("invalid_argument", message)
    with scratch() as root, api.stub() as stub:
        env = connect(api, stub, root / "home") | dict(overrides.pop("env", {}))
        confined = isolated(provider, root, env, **overrides)
        yield Rig(confined, stub, root / "home", root / "project", api.key)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="acp-rig-", ignore_cleanup_errors=True) as name:
        root = Path(name).resolve()
        for folder in ("home", "project", "tmp"):
            (root / folder).mkdir()
        yield root


def connect(api: Api, stub: Stub, home: Path) -> dict[str, str | None]:
    """Write the agent's settings, and return the variables that lead it to the stub."""
    for name, content in api.files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(json.dumps(content))
    return {**api.env, api.url_variable: stub.url, api.key_variable: api.key}


def isolated(
    provider: Provider, root: Path, env: Mapping[str, str | None], **overrides: Any
) -> Provider:
    """The same program, without its user's home, variables, keys, hooks or MCP servers."""
    unset = inherited(own_variables(provider)).keys() - _HARMLESS
    own = {
        **dict.fromkeys(sorted(unset)),
        **{name: value for name, value in provider.env.items() if name in _HARMLESS},
        **dict.fromkeys(("HOME", "USERPROFILE"), str(root / "home")),
        **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(root / "tmp")),
        "ACP_BRIDGE_CACHE_DIR": str(root / "cache"),
    }
    fields: dict[str, Any] = {
        "name": provider.name,
        "base": provider.base,
        "command": provider.command and _without_keys(list(provider.command)),
        "unlisted_models": provider.unlisted_models,
        "traits": provider.traits,
        "timeouts": provider.timeouts,
    }
    return Provider(**fields | overrides, env=own | dict(env))


def _without_keys(command: list[str]) -> list[str]:
    for secret in secret_arguments(command):
        command = [
            part.removesuffix(secret) + DUMMY_KEY
            if secret in (part, part.partition("=")[2])
            else part
            for part in command
        ]
    return command
