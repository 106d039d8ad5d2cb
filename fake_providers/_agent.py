"""The `fake` profile: an agent that follows the specification. The look-alikes subclass it."""

import json
import os
from collections.abc import Callable

from ._call import Call
from ._home import Home, read
from ._session import Session
from ._settings import Settings
from ._wire import Json, RpcError, Wire, dig, text_chunk

CONTEXT_TOKENS = 200_000
SESSIONS_PER_PAGE = 2  # Few, so that a client that reads only one page is soon found out.


class Agent:
    SETTINGS = Settings

    def __init__(self, wire: Wire, home: Home, profile: str, version: str) -> None:
        self.wire = wire
        self.home = home
        self.profile = profile
        self.version = version
        self.settings = self.SETTINGS(self)
        self.script: Json = {}
        self.sessions: dict[str, Session] = {}
        self.client: object = None
        self.authenticated = False

    def handlers(self) -> dict[str, Callable[[Call], Json]]:
        return {
            "start": lambda call: {},
            "initialize": self.initialize,
            "authenticate": self.authenticate,
            "session/new": self.new,
            "session/load": self.load,
            "session/resume": self.resume,
            "session/fork": self.fork,
            "session/close": self.close,
            "session/list": self.list_sessions,
            "session/set_config_option": self.settings.set_config_option,
            "session/set_model": self.settings.set_model,
            "session/set_mode": self.settings.set_mode,
            "session/prompt": self.answer,
            "session/cancel": self.cancel,
            "session/delete": self.delete,
            "_session/steering": self.steer,
        }

    def handle(self, call: Call) -> Json:
        """Do a method's normal work, and return its result."""
        handler = self.handlers().get(call.method)
        if handler is None or call.method.rpartition("session/")[2] in self.lacks():
            raise self.unknown_method(call.method)
        return handler(call)

    def unknown_method(self, method: str) -> RpcError:
        return RpcError(-32601, f'"Method not found": {method}', {"method": method})

    def lacks(self) -> set[str]:
        """The capabilities and session methods that are missing."""
        return self.never_has() | set(self.script.get("without", ()))

    def never_has(self) -> set[str]:
        older, newer = {"set_model", "set_mode"}, {"set_config_option"}
        gaps = {"configOptions": older, "models": newer, "both": set(), "neither": older | newer}
        return gaps[self.script.get("offer", "configOptions")]

    def replied(self, call: Call) -> None:
        """Send whatever follows a normal reply."""

    # The connection

    def initialize(self, call: Call) -> Json:
        self.client = call.params.get("clientCapabilities")
        reply, lacks = self.introduction(), self.lacks()
        can = reply["agentCapabilities"]
        can["loadSession"] = "load" not in lacks
        for name in lacks:
            can.get("sessionCapabilities", {}).pop(name, None)
            for group in (can["promptCapabilities"], can["mcpCapabilities"]):
                if name in group:
                    group[name] = False
        if "steering" in lacks:
            reply.get("_meta", {}).pop("steering", None)
        return {"protocolVersion": self.script.get("protocol_version", 1), **reply}

    def introduction(self) -> Json:
        path = os.path.join(os.path.dirname(__file__), "_introductions.json")
        return dict(json.loads(read(path))[f"{self.profile} {self.version}"])

    def client_has(self, *path: str) -> bool:
        return dig(self.client, *path) not in (None, False)

    def authenticate(self, call: Call) -> Json:
        if call.param("methodId") not in [m["id"] for m in self.introduction()["authMethods"]]:
            raise RpcError(-32602, "Invalid params", {"methodId": "not offered"})
        self.authenticated = True
        return {}

    def require_login(self) -> None:
        if self.script.get("auth_required") and not self.authenticated:
            raise RpcError(-32000, "Authentication required")

    def ignores(self) -> list[str]:
        """The default for the script's `ignore`."""
        return []

    def input_ended(self) -> None:
        """Tidy up before a graceful exit."""

    # Sessions

    def session(self, call: Call) -> Session:
        if call.session_id not in self.sessions:
            raise self.not_live(call.session_id)
        return self.sessions[call.session_id]

    def stored(self, call: Call) -> Session:
        self.require_login()
        session = Session.find(self.home, self.profile, call.param("sessionId"))
        if session is None or not self.can_reopen(session, call):
            raise self.not_stored(call.session_id)
        return session

    def can_reopen(self, session: Session, call: Call) -> bool:
        return True

    def not_stored(self, session_id: str) -> RpcError:
        return RpcError(-32002, f"Resource not found: {session_id}", {"uri": session_id})

    def not_live(self, session_id: str) -> RpcError:
        return self.not_stored(session_id)

    def attach(self, call: Call, session: Session) -> Json:
        session.save(cwd=call.param("cwd"))
        session.servers = call.params.get("mcpServers") or []
        self.sessions[session.id] = session
        call.session_id = session.id
        return self.settings.offer(session)

    def new(self, call: Call) -> Json:
        self.require_login()
        session = Session(self.home, self.profile, call.param("cwd"))
        return {"sessionId": session.id, **self.attach(call, session)}

    def resume(self, call: Call) -> Json:
        return self.attach(call, self.stored(call))

    def load(self, call: Call) -> Json:
        offer = self.resume(call)
        if {"do": "replay"} not in call.rule.get("steps", ()):
            self.replay(self.session(call))
        return offer

    def replay(self, session: Session) -> None:
        for message in (each for each in session.messages() if each["role"] != "tool"):
            self.wire.update(session.id, text_chunk(f"{message['role']}_message", message["text"]))

    def fork(self, call: Call) -> Json:
        fork = self.stored(call).fork(call.param("cwd"))
        return {"sessionId": fork.id, **self.attach(call, fork)}

    def close(self, call: Call) -> Json:
        self.cancel(call)
        del self.sessions[self.session(call).id]
        return {}

    def delete(self, call: Call) -> Json:
        if "delete" not in self.introduction()["agentCapabilities"].get("sessionCapabilities", {}):
            raise self.unknown_method(call.method)
        (self.sessions.pop(call.session_id, None) or self.stored(call)).delete()
        return {}

    def list_sessions(self, call: Call) -> Json:
        if "list" not in self.introduction()["agentCapabilities"].get("sessionCapabilities", {}):
            raise self.unknown_method(call.method)
        found = Session.in_directory(self.home, self.profile, call.params.get("cwd"))
        found = sorted((s for s in found if s.prompted), key=lambda s: -s.saved["created"])
        start = int(call.params.get("cursor") or 0)
        end = start + SESSIONS_PER_PAGE
        page = {"sessions": [session.summary() for session in found[start:end]]}
        return page | ({"nextCursor": str(end)} if end < len(found) else {})

    # Turns

    def begin_turn(self, call: Call) -> None:
        session, prompt = self.session(call), call.param("prompt", list)
        if session.turn is not None:
            self.overlap(session.turn)
        session.turn = call
        call.failure = call.rule.get("api_error")
        running, reported = self.models_for(call, session)
        call.model = call.rule.get("run") or running
        call.reported_model = call.rule.get("report") or call.rule.get("run") or reported
        call.context_size = session.remember("user", "\n".join(call.texts))
        values = self.settings.values(session)
        self.home.record(
            "turn",
            session_id=session.id,
            model=call.model,
            effort=self.settings.effort(session),
            mode=values.get("mode"),
            options=values,
            prompt=prompt,
            conversation=session.saved["conversation"],
            history_bytes=call.context_size,
        )

    def is_command(self, call: Call) -> bool:
        """Whether a prompt is answered without a model, and so is no turn."""
        return False

    def overlap(self, running: Call) -> None:
        raise RpcError(-32600, "A turn is already running in this session")

    def models_for(self, call: Call, session: Session) -> tuple[str, str]:
        """The model that runs this turn, and the one that the client is told of."""
        model = self.settings.values(session).get("model", "fake-small")
        return model, model

    def answer(self, call: Call) -> Json:
        if call.failure:
            return self.fail(call, call.failure)
        text = f"{call.reported_model} heard: {''.join((call.texts + call.steers)[-1:])}"
        call.said.append(text)
        self.wire.update(call.session_id, self.answer_chunk(call, text))
        return {}

    def answer_chunk(self, call: Call, text: str) -> Json:
        return text_chunk("agent_message", text)

    def warn(self, session_id: str, text: str) -> None:
        notice = {"sessionUpdate": "notice", "severity": "warning", "title": text}
        as_text = text_chunk("agent_message", f"Warning: {text}\n\n")
        self.wire.update(session_id, notice if self.client_has("session", "notices") else as_text)

    def fail(self, call: Call, status: int | str) -> Json:
        """Pass on a failure of the model's API."""
        if status == 401:
            raise RpcError(-32000, "Authentication required")
        reason = {429: "rate limit reached", "quota": "quota exceeded"}.get(status, "failed")
        code = 429 if status == "quota" else status
        raise RpcError(-32603, f"API error {code}: {reason}", {"status": code})

    def turn_result(self, call: Call) -> Json:
        if session := self.sessions.get(call.session_id):
            update = {**call.usage_update(CONTEXT_TOKENS), "cost": session.charge()}
            self.wire.update(session.id, update)
        meta = {"fake/model": call.reported_model}
        return {"stopReason": call.stop_reason(), "usage": call.usage(), "_meta": meta}

    def end_turn(self, call: Call) -> None:
        session = self.sessions.get(call.session_id)
        if session is not None and session.turn is call:
            if call.said:
                session.remember("agent", "".join(call.said))
            session.turn = None

    def cancel(self, call: Call) -> Json:
        session = self.sessions.get(call.session_id)
        if turn := session and session.turn:
            turn.cancelled.set()
        return {}

    def steer(self, call: Call) -> Json:
        if not dig(self.introduction(), "_meta", "steering"):
            raise self.unknown_method(call.method)
        session, text = self.session(call), "\n".join(call.texts)
        if not (turn := session.turn):
            if dig(call.params, "_meta", "steering", "idleBehavior") != "promptRequired":
                return {"outcome": "startedNewTurn"}
            return {"outcome": "promptRequired", "reason": "noRunningTurn"}
        session.remember("user", text)
        self.home.record("steer", session_id=session.id, text=text)
        turn.steers.append(text)
        return {"outcome": "injected"}

    def mcp_fields(self, server: str, tool: str, arguments: Json) -> Json:
        """What marks a tool call as one to an MCP server."""
        return {"_meta": {"fake/mcp_server": server}}

    def permission_ids(self) -> dict[str, str]:
        """The id of each kind of answer to a permission request, in the order offered."""
        return {"allow_once": "allow", "allow_always": "always", "reject_once": "reject"}

    def refused(self, call: Call) -> None:
        """React to a permission that was not granted."""
