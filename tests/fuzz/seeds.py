"""Valid inputs for the fuzzer to start from."""

import json


def _line(**message):
    return json.dumps({"jsonrpc": "2.0", **message}, separators=(",", ":")).encode() + b"\n"


def _update(kind, /, **fields):
    update = {"sessionUpdate": kind, **fields}
    return _line(method="session/update", params={"sessionId": "s", "update": update})


_TEXT = {"type": "text", "text": "hi"}
_GROUP = {"group": "g", "options": [{"value": "a", "name": "A"}]}
_OPTIONS = [{"id": "model", "category": "model", "currentValue": "a", "options": [_GROUP]}]
_MODES = {"currentModeId": "a", "availableModes": [{"id": "a"}]}
WIRE = [
    _update("agent_message_chunk", content=_TEXT, messageId="m", _meta={}),
    b"".join(_update("agent_message_chunk", content={"text": text}) for text in ("a", "é", "")),
    b"\x1b[0m" + _update("agent_thought_chunk", content={"text": "\ud83d"}),
    _update("tool_call", toolCallId="t", title="Read", kind="read", locations=[{}])
    + _update("tool_call_update", toolCallId="t", status="completed", content=[_TEXT]),
    _update("plan", entries=[{"content": "Do it", "status": "pending"}]),
    _update("notice", title="Careful", severity="warning"),
    _update("usage_update", used=1, size=2),
    _update("available_commands_update", availableCommands=[{"name": "x"}]),
    _update("config_option_update", configOptions=_OPTIONS),
    _line(id=1, result={"modes": _MODES}) + _update("current_mode_update", currentModeId="b"),
    _line(id=1, error={"code": -32000, "message": "quota", "data": {"status": 429}}),
]

_RECORD = {
    "format_version": 1,
    "id": "abc",
    "name": "s",
    "provider": "fake",
    "owner": "0",
    "cwd": ".",
    "model": "fake-large",
    "config_options": {"effort": "high", "verbose": True},
    "created_at": "2026-01-02T03:04:05Z",
    "forked_from": "def",
    "provider_session_id": "p",
    "conversation": "established",
    "history_start": 0,
}
RECORDS = [json.dumps(_RECORD).encode()]

_CREATE = _line(id=1, method="create_session", params={"provider": "fake", "cwd": ".", "name": "s"})
_PROVIDER = {"name": "p", "command": ["agent"], "env": {"A": "b"}, "system_prompt": "Be brief."}
_PROVIDER |= {"timeouts": {"start": 1}, "mcp_servers": [{"name": "m", "command": "c"}]}
_CONTENT = ["hi", _TEXT, {"type": "image", "data": "aGk=", "mime_type": "image/png"}]
_OF_SESSION = {
    "set_model": {"model": "fake-large"},
    "set_config_option": {"config_id": "effort", "value": "high"},
    "configure": {"model": None, "config_options": {"verbose": True}},
    "prompt": {"content": _CONTENT},
    "fork": {"name": "f", "model": "fake-small", "permissions": "ask", "on_change": True},
    "switch_provider": {"provider": _PROVIDER, "history": False},
    "open_session": {"cwd": ".", "rebind": True},
    "close": {"interrupt": True},
    **{method: {} for method in ("snapshot", "offered", "cancel", "delete_session")},
}
_RESTORE = {"snapshot": _RECORD, "rebind": True, "transcript": [{"role": "user", "text": "hi"}]}
REQUESTS = [
    *(
        _CREATE + _line(id="a", method=method, params={"session_id": "s", **params})
        for method, params in _OF_SESSION.items()
    ),
    _line(id=1, method="create_session", params={"provider": _PROVIDER, "cwd": ".", "adopt": "x"}),
    _line(id=1, method="restore_session", params=_RESTORE) + _line(id=2, method="list_sessions"),
    b"[" + _CREATE.strip() + b"," + _line(id=1, result={}).strip() + b"]",
]
