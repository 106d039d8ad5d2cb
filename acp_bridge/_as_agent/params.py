"""The parameters of the client's requests, and what they are in the bridge's own terms."""

import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, StrictBool, StrictInt, StrictStr, model_validator
from pydantic.alias_generators import to_camel

from acp_bridge._model.content import Image, Part, Resource
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import ClientServer
from acp_bridge._model.values import Input, Items

# A client may send these only to an agent that offers them. Each changes what a session does, so
# passing over one in silence would mislead.
_NOT_OFFERED = ("additionalDirectories", "systemPrompt", "configOptions", "cursorId")


def _absolute(path: str) -> str:
    if not os.path.isabs(path) or "\0" in path:
        raise ValueError("must be an absolute path")
    return path


_Directory = Annotated[StrictStr, AfterValidator(_absolute)]


class Params(Input):
    """Unknown keys are passed over, since later versions of the protocol add some."""

    model_config = ConfigDict(extra="ignore", alias_generator=to_camel, title="params")


class Initialize(Params):
    protocol_version: StrictInt
    client_capabilities: Any = None


class _Pair(Params, title="A variable or a header"):
    name: StrictStr
    value: StrictStr


class _Server(Params, title="An MCP server"):
    name: StrictStr
    type: Literal["stdio", "http", "sse"] = "stdio"
    command: StrictStr | None = None
    args: Items[StrictStr] = ()
    env: Items[_Pair] = ()
    url: StrictStr | None = None
    headers: Items[_Pair] = ()


class NewSession(Params):
    cwd: _Directory
    mcp_servers: Items[_Server] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_not_offered(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name in _NOT_OFFERED:
            if fields.get(name):
                raise ValueError(f"this agent does not offer {name}. Leave it out")
        return fields

    def servers(self) -> list[ClientServer]:
        """They are optional, since an editor gives every agent the same ones."""
        return [
            ClientServer(
                name=server.name,
                command=server.command,
                args=server.args,
                env={pair.name: pair.value for pair in server.env},
                url=server.url,
                headers={pair.name: pair.value for pair in server.headers},
                transport="sse" if server.type == "sse" else "http",
                optional=True,
            )
            for server in self.mcp_servers or ()
        ]


class OfSession(Params):
    session_id: StrictStr


class OpenSession(NewSession, OfSession):
    pass


class ListSessions(Params):
    cwd: _Directory | None = None
    cursor: None = None
    """The list comes in one page, so no cursor is ever handed out."""


class SetOption(OfSession):
    config_id: StrictStr
    value: StrictStr | StrictBool


class SetMode(OfSession):
    mode_id: StrictStr


class Prompt(OfSession):
    prompt: Items[dict[str, Any]]

    def parts(self) -> list[Part]:
        return [_part(block) for block in self.prompt]


def _part(block: dict[str, Any]) -> Part:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image", "data": data, "mimeType": media_type}:
            return Image(data=data, mime_type=media_type)
        case {"type": "resource_link", "uri": uri}:
            return Resource(uri=uri, mime_type=block.get("mimeType"))
        case {"type": "resource", "resource": {"uri": uri}}:
            body = block["resource"]
            media_type = body.get("mimeType")
            return Resource(
                uri=uri, text=body.get("text"), data=body.get("blob"), mime_type=media_type
            )
    raise BridgeError(
        "invalid_argument",
        f"The prompt has a block of type {quote(block.get('type'))} that cannot be sent. Give "
        "whole blocks of the types text, image, resource and resource_link.",
    )
