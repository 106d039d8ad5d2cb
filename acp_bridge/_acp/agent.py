"""The `initialize` exchange: what we say of ourselves, and what the agent can do."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from acp_bridge._model.content import Block
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import AgentInfo
from acp_bridge._model.values import dig, objects
from acp_bridge._version import __version__

PROTOCOL_VERSION = 1
_BLOCK_NEEDS = {"image": ("image", "images"), "resource": ("embeddedContext", "embedded files")}


def greeting(*, elicitation: bool, meta: Mapping[str, Any]) -> dict[str, Any]:
    # Without `notices`, providers put their warnings into the answer.
    capabilities: dict[str, Any] = {"session": {"notices": {}, "configOptions": {"boolean": {}}}}
    if elicitation:
        capabilities["elicitation"] = {"form": {}}
    if meta:
        capabilities["_meta"] = dict(meta)
    return {
        "protocolVersion": PROTOCOL_VERSION,
        "clientCapabilities": capabilities,
        "clientInfo": {"name": "acp-bridge", "version": __version__},
    }


def parse_version(text: object) -> tuple[int, ...]:
    found = re.search(r"\d{1,9}(\.\d{1,9})*", str(text))
    return tuple(map(int, found[0].split("."))) if found else ()


def read_info(reply: Any) -> AgentInfo:
    said = {key: dig(reply, "agentInfo", key) for key in ("name", "title", "version")}
    capabilities = _upper_levels(dig(reply, "agentCapabilities"), 16)
    return AgentInfo(
        **{key: value for key, value in said.items() if isinstance(value, str)},
        capabilities=capabilities if isinstance(capabilities, dict) else {},
    )


def _upper_levels(value: Any, levels: int) -> Any:
    """It is stored, and pydantic does not write JSON as deep as an agent may send it."""
    if not isinstance(value, dict | list):
        return value
    if not levels:
        return None
    if isinstance(value, list):
        return [_upper_levels(item, levels - 1) for item in value]
    return {key: _upper_levels(item, levels - 1) for key, item in value.items()}


@dataclass(frozen=True)
class Agent:
    provider: str
    version: tuple[int, ...]
    capabilities: Any
    auth_methods: dict[str, dict[str, Any]]
    steers: bool = field(default=False, kw_only=True)

    @classmethod
    def from_reply(cls, provider: str, reply: Any) -> "Agent":
        if (spoken := dig(reply, "protocolVersion")) != PROTOCOL_VERSION:
            raise BridgeError(
                "unsupported",
                f"{provider} speaks ACP version {spoken!r:.20}, and the bridge only version "
                f"{PROTOCOL_VERSION}. Use a release of it that speaks version {PROTOCOL_VERSION}.",
            )
        return cls(
            provider,
            parse_version(dig(reply, "agentInfo", "version")),
            dig(reply, "agentCapabilities"),
            {str(method.get("id")): method for method in objects(dig(reply, "authMethods"))},
            steers=dig(reply, "_meta", "steering", "supported") is True,
        )

    def can(self, session_capability: str) -> bool:
        stated = dig(self.capabilities, "sessionCapabilities", session_capability)
        return stated not in (None, False)

    def reaches(self, mcp_transport: str) -> bool:
        return bool(dig(self.capabilities, "mcpCapabilities", mcp_transport))

    @property
    def usable_auth_methods(self) -> list[str]:
        """Those that need no terminal."""
        return [
            id_ for id_, method in self.auth_methods.items() if method.get("type") != "terminal"
        ]

    @property
    def can_replay(self) -> bool:
        return bool(dig(self.capabilities, "loadSession"))

    @property
    def resume_method(self) -> str | None:
        if self.can("resume"):
            return "session/resume"
        return "session/load" if self.can_replay else None

    def check_prompt(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            needed, things = _BLOCK_NEEDS.get(block["type"], (None, None))
            if needed and not dig(self.capabilities, "promptCapabilities", needed):
                raise BridgeError(
                    "unsupported",
                    f"{self.provider} does not accept {things}. Send a link, as Resource(uri=…).",
                    remedy="send_a_link",
                )
