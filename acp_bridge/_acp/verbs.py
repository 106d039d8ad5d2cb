"""What we ask of an agent. Each function is one ACP method, and knows its wire form."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal

from acp_bridge._acp.agent import Agent, greeting, read_info
from acp_bridge._acp.client import Client
from acp_bridge._model.content import Block
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import McpServer
from acp_bridge._model.types import ProviderSession
from acp_bridge._model.values import dig, objects
from acp_bridge._transport.peer import Call

Fields = Mapping[str, Any]
"""The parameters that every way of opening a session has in common."""


async def initialize(client: Client, *, elicitation: bool, meta: Mapping[str, Any]) -> Agent:
    reply = await client.call("initialize", greeting(elicitation=elicitation, meta=meta))
    client.settings.agent = read_info(client.secrets.mask_json(reply))
    return Agent.from_reply(client.name, reply)


async def authenticate(client: Client, method: str) -> None:
    await client.call("authenticate", {"methodId": method})


def session_fields(agent: Agent, cwd: str, servers: Sequence[McpServer]) -> dict[str, Any]:
    return {"cwd": cwd, "mcpServers": [_mcp_entry(server, agent) for server in servers]}


def system_prompt_fields(agent: Agent, text: str) -> dict[str, Any] | None:
    """None if the agent takes no system prompt with a session."""
    if not agent.can("systemPrompt"):
        return None
    return {"systemPrompt": {"mode": "append", "content": [{"type": "text", "text": text}]}}


def directory_fields(directories: Sequence[str]) -> dict[str, Any]:
    return {"additionalDirectories": list(directories)}


async def list_sessions(client: Client, cwd: str | None) -> list[ProviderSession]:
    """Every page. A cursor that comes round again ends the list."""
    found: dict[str, ProviderSession] = {}
    params, cursors = {"cwd": cwd} if cwd else {}, set[str]()
    while True:
        page = client.secrets.mask_json(await client.call("session/list", params))
        for entry in objects(dig(page, "sessions")):
            said = {key: value for key, value in entry.items() if isinstance(value, str)}
            id_ = said.get("sessionId")
            if id_:
                updated = None
                with suppress(KeyError, ValueError):
                    updated = datetime.fromisoformat(said["updatedAt"])
                found[id_] = ProviderSession(
                    id=id_, cwd=said.get("cwd"), title=said.get("title"), updated_at=updated
                )
        cursor = dig(page, "nextCursor")
        if not cursor or not isinstance(cursor, str) or cursor in cursors:
            return list(found.values())
        cursors.add(cursor)
        params = {**params, "cursor": cursor}


async def new_session(client: Client, fields: Fields) -> None:
    await _make_session(client, "session/new", {**fields})


async def fork_session(client: Client, source_id: str, fields: Fields) -> None:
    await _make_session(client, "session/fork", {"sessionId": source_id, **fields})


async def resume_session(client: Client, method: str, session_id: str, fields: Fields) -> None:
    """`method` is an `Agent.resume_method`."""
    client.follow(session_id)
    await client.call(method, {"sessionId": session_id, **fields})


async def replay_session(client: Client, fields: Fields) -> None:
    """Have the agent send the open session's history as updates."""
    await client.call("session/load", {"sessionId": client.session_id, **fields})


async def delete_session(client: Client, session_id: str) -> None:
    await client.call("session/delete", {"sessionId": session_id})


def replays_history(resume_method: str) -> bool:
    return resume_method == "session/load"


def send_prompt(client: Client, blocks: Sequence[Block]) -> Call:
    call = Call()
    client.peer.request("session/prompt", {"sessionId": client.session_id, "prompt": blocks}, call)
    return call


def cancel_prompt(client: Client) -> None:
    client.peer.notify("session/cancel", {"sessionId": client.session_id})


def steer(client: Client, blocks: Sequence[Block], call: Call) -> None:
    """An extension of the protocol, for an agent that `steers`."""
    meta = {"steering": {"idleBehavior": "promptRequired"}}  # or an idle agent begins a turn
    params = {"sessionId": client.session_id, "prompt": blocks, "_meta": meta}
    client.peer.request("_session/steering", params, call)


def steering_outcome(call: Call) -> Literal["taken", "began_a_turn", "not_taken"]:
    outcome = dig(call.reply, "result", "outcome")
    if outcome == "startedNewTurn":
        return "began_a_turn"
    return "taken" if outcome == "injected" else "not_taken"


def stop_reason(reply: Any) -> str:
    return str(dig(reply, "stopReason") or "end_turn")


async def _make_session(client: Client, method: str, params: dict[str, Any]) -> None:
    client.follow(None)
    session_id = dig(await client.call(method, params), "sessionId")
    if not isinstance(session_id, str) or session_id in ("", params.get("sessionId")):
        message = f"{client.name} answered {method} without a new session id. Check its command."
        raise BridgeError("provider_error", message)
    client.follow(session_id)


def _mcp_entry(server: McpServer, agent: Agent) -> dict[str, Any]:
    pairs = [
        {"name": k, "value": v} for k, v in (server.headers if server.url else server.env).items()
    ]
    if server.command:
        return {"name": server.name, "command": server.command, "args": server.args, "env": pairs}
    if not agent.reaches(server.transport):
        raise BridgeError(
            "unsupported",
            f"{agent.provider} cannot reach the MCP server {quote(server.name)} over "
            f"{server.transport}. Give the server as a command, or make it optional.",
        )
    return {"type": server.transport, "name": server.name, "url": server.url, "headers": pairs}
