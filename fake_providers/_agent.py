"""The `fake` profile: an agent that follows the specification. The look-alikes subclass it."""

from collections.abc import Callable
from typing import ClassVar

from ._call import Call
from ._home import Home
from ._options import Option, changed, config_option, mode_state, model_state, titled
from ._session import Session
from ._wire import Json, RpcError, Wire, text_chunk

CONTEXT_TOKENS = 200_000
DOLLARS_PER_TURN = 0.25  # Exact in binary, so that sums and differences are too.
MODELS = {"fake-small": "Fake Small", "fake-large": "Fake Large"}


class Agent:
    PROFILE = "fake"
    PERMISSION_CHOICES: ClassVar[list[Json]] = [
        {"optionId": "allow", "name": "Allow", "kind": "allow_once"},
        {"optionId": "always", "name": "Always allow", "kind": "allow_always"},
        {"optionId": "reject", "name": "Reject", "kind": "reject_once"},
    ]

    def __init__(self, wire: Wire, home: Home, version: str, args: list[str]) -> None:
        self.wire = wire
        self.home = home
        self.version = version
        self.args = args
        self.script: Json = {}
        self.sessions: dict[str, Session] = {}
        self.client: Json = {}
        self.authenticated = False

    def handle(self, call: Call) -> Json:
        """Do a method's normal work, and return its result."""
        handlers: dict[str, Callable[[Call], Json]] = {
            "start": lambda call: {},
            "initialize": self.initialize,
            "authenticate": self.authenticate,
            "session/new": self.new,
            "session/load": self.load,
            "session/resume": self.resume,
            "session/fork": self.fork,
            "session/close": self.close,
            "session/set_config_option": self.set_config_option,
            "session/set_model": self.set_model,
            "session/set_mode": self.set_mode,
            "session/prompt": self.answer,
            "session/cancel": self.cancel,
        }
        if call.method not in handlers or call.method.removeprefix("session/") in self.lacks():
            raise RpcError(-32601, f'"Method not found": {call.method}', {"method": call.method})
        return handlers[call.method](call)

    def lacks(self) -> set[str]:
        """The capabilities and session methods that are missing."""
        offer = self.script.get("offer", "configOptions")
        older = () if offer in ("models", "both") else ("set_model", "set_mode")
        newer = () if offer in ("configOptions", "both") else ("set_config_option",)
        return {*older, *newer, *self.script.get("without", ())}

    def outlives_input(self) -> bool:
        return "eof" in self.script.get("ignore", ())

    # The connection

    def initialize(self, call: Call) -> Json:
        self.client = call.params.get("clientCapabilities") or {}
        reply, lacks = self.introduction(), self.lacks()
        can = reply["agentCapabilities"]
        can["loadSession"] = "load" not in lacks
        for name in lacks:
            can.get("sessionCapabilities", {}).pop(name, None)
            for group in (can["promptCapabilities"], can["mcpCapabilities"]):
                if name in group:
                    group[name] = False
        return {"protocolVersion": self.script.get("protocol_version", 1), **reply}

    def introduction(self) -> Json:
        return {
            "agentInfo": {"name": "fake", "title": "Fake agent", "version": self.version},
            "agentCapabilities": {
                "promptCapabilities": {"image": True, "audio": False, "embeddedContext": True},
                "mcpCapabilities": {"http": True, "sse": False},
                "sessionCapabilities": {"resume": {}, "fork": {}, "close": {}},
            },
            "authMethods": [{"id": "fake-login", "name": "Log in"}],
        }

    def client_has(self, *path: str) -> bool:
        found: object = self.client
        for key in path:
            found = found.get(key) if isinstance(found, dict) else None
        return found not in (None, False)

    def authenticate(self, call: Call) -> Json:
        if call.param("methodId") not in [m["id"] for m in self.introduction()["authMethods"]]:
            raise RpcError(-32602, "Invalid params", {"methodId": "not offered"})
        self.authenticated = True
        return {}

    def require_login(self) -> None:
        if self.script.get("auth_required") and not self.authenticated:
            raise RpcError(-32000, "Authentication required")

    # Sessions

    def session(self, call: Call) -> Session:
        if call.session_id not in self.sessions:
            raise self.not_found(call)
        return self.sessions[call.session_id]

    def stored(self, call: Call) -> Session:
        self.require_login()
        session = Session.find(self.home, self.PROFILE, call.param("sessionId"))
        if session is None:
            raise self.not_found(call)
        return session

    def not_found(self, call: Call) -> RpcError:
        return RpcError(-32002, f"Resource not found: {call.session_id}", {"uri": call.session_id})

    def attach(self, call: Call, session: Session) -> Json:
        session.save(cwd=call.param("cwd"))
        self.sessions[session.id] = session
        call.session_id = session.id
        return self.offer(session)

    def new(self, call: Call) -> Json:
        self.require_login()
        session = Session(self.home, self.PROFILE, call.param("cwd"))
        return {"sessionId": session.id, **self.attach(call, session)}

    def resume(self, call: Call) -> Json:
        return self.attach(call, self.stored(call))

    def load(self, call: Call) -> Json:
        offer = self.resume(call)
        if {"do": "replay"} not in call.rule.get("steps", ()):
            self.replay(self.session(call))
        return offer

    def replay(self, session: Session) -> None:
        for message in session.messages():
            self.wire.update(session.id, text_chunk(f"{message['role']}_message", message["text"]))

    def fork(self, call: Call) -> Json:
        fork = self.stored(call).fork(call.param("cwd"))
        return {"sessionId": fork.id, **self.attach(call, fork)}

    def close(self, call: Call) -> Json:
        self.cancel(call)
        del self.sessions[self.session(call).id]
        return {}

    # Settings

    def catalog(self, session: Session) -> list[Option]:
        """The options before the script has its say."""
        options = [
            Option("model", "Model", "model", MODELS, "fake-small"),
            Option("effort", "Effort", "thought_level", titled("low", "high"), "low"),
            Option("mode", "Mode", "mode", titled("default", "auto"), "default"),
        ]
        if self.client_has("session", "configOptions", "boolean"):
            options.append(Option("verbose", "Verbose", None, None, False))
        return options

    def options(self, session: Session) -> dict[str, Option]:
        models = self.script.get("models", {})
        options = changed(self.catalog(session), self.script.get("options", {}))
        for index, option in enumerate(options):
            if option.id == "model" and option.choices is not None:
                choices = {**option.choices, **{m: option.choices.get(m, m) for m in models}}
                options[index] = option._replace(choices=choices)
                options = changed(
                    options, models.get(session.values.get("model", option.default), {})
                )
                break
        return {option.id: option for option in options}

    def values(self, session: Session) -> Json:
        return {o.id: session.values.get(o.id, o.default) for o in self.options(session).values()}

    def config_options(self, session: Session) -> list[Json]:
        values, grouped = self.values(session), self.script.get("grouped", False)
        return [config_option(o, values[o.id], grouped) for o in self.options(session).values()]

    def offer(self, session: Session) -> Json:
        options, values, lacks = self.options(session), self.values(session), self.lacks()
        offer: Json = {}
        if "set_model" not in lacks and "model" in options:
            offer["models"] = model_state(options["model"].choices or {}, values["model"])
        if "set_mode" not in lacks and "mode" in options:
            offer["modes"] = mode_state(options["mode"].choices or {}, values["mode"])
        if "set_config_option" not in lacks:
            offer["configOptions"] = self.config_options(session)
        return offer

    def choose(self, session: Session, name: str, value: str | bool) -> None:
        option = self.options(session).get(name)
        if option is None or not option.allows(value):
            raise self.refusal(name, value, known=option is not None)
        session.values[name] = value
        # A new model may lack an option, or the value that it had.
        now = self.options(session)
        session.values = {
            key: kept
            for key, kept in session.values.items()
            if key == "model" or (key in now and now[key].allows(kept))
        }

    def refusal(self, name: str, value: object, known: bool) -> RpcError:
        problem = f"Invalid value for {name}: {value}" if known else f"Unknown option: {name}"
        return RpcError(-32602, problem)

    def set_config_option(self, call: Call) -> Json:
        self.choose(self.session(call), call.param("configId"), call.param("value", (str, bool)))
        return self.acknowledge(call)

    def set_model(self, call: Call) -> Json:
        self.choose(self.session(call), "model", call.param("modelId"))
        return {}

    def set_mode(self, call: Call) -> Json:
        self.choose(self.session(call), "mode", call.param("modeId"))
        return {}

    def acknowledge(self, call: Call) -> Json:
        """The reply to a call, without its effect."""
        if call.method == "session/set_config_option":
            return {"configOptions": self.config_options(self.session(call))}
        return {}

    def announce(self, session: Session, names: list[str]) -> None:
        """Tell the client of options that the agent changed by itself."""
        if "mode" in names and "set_mode" not in self.lacks():
            mode = {"currentModeId": session.values["mode"]}
            self.wire.update(session.id, {"sessionUpdate": "current_mode_update", **mode})
        if "set_config_option" not in self.lacks():
            options = {"configOptions": self.config_options(session)}
            self.wire.update(session.id, {"sessionUpdate": "config_option_update", **options})

    # Turns

    def begin_turn(self, call: Call) -> None:
        session, prompt = self.session(call), call.param("prompt", list)
        if session.turn is not None:
            self.overlap(session.turn)
        session.turn = call
        running, reported = self.models_for(call, session)
        call.reported_model = call.rule.get("report") or call.rule.get("run") or reported
        call.context_size = session.remember("user", "\n".join(call.texts))
        values = self.values(session)
        efforts = [o.id for o in self.options(session).values() if o.category == "thought_level"]
        self.home.record(
            "turn",
            session_id=session.id,
            model=call.rule.get("run", running),
            effort=values[efforts[0]] if efforts else session.values.get("effort"),
            mode=values.get("mode"),
            options=values,
            prompt=prompt,
            conversation=session.saved["conversation"],
            history_bytes=call.context_size,
        )

    def overlap(self, running: Call) -> None:
        raise RpcError(-32600, "A turn is already running in this session")

    def models_for(self, call: Call, session: Session) -> tuple[str, str]:
        """The model that runs this turn, and the one that the client is told of."""
        model = self.values(session).get("model", "fake-small")
        return model, model

    def answer(self, call: Call) -> Json:
        if "api_error" in call.rule:
            return self.fail(call, call.rule["api_error"])
        text = f"{call.reported_model} heard: {''.join(call.texts[-1:])}"
        call.said.append(text)
        self.wire.update(call.session_id, self.answer_chunk(call, text))
        return {}

    def answer_chunk(self, call: Call, text: str) -> Json:
        return text_chunk("agent_message", text)

    def fail(self, call: Call, status: int | str) -> Json:
        """Pass on a failure of the model's API."""
        if status == 401:
            raise RpcError(-32000, "Authentication required")
        status, reason = (429, "quota exceeded") if status == "quota" else (status, "")
        reason = reason or ("rate limit reached" if status == 429 else "request failed")
        raise RpcError(-32603, f"API error {status}: {reason}", {"status": status})

    def turn_result(self, call: Call) -> Json:
        usage = call.usage()
        if session := self.sessions.get(call.session_id):
            session.cost += DOLLARS_PER_TURN
            cost = {"amount": session.cost, "currency": "USD"}
            context = {"used": call.context_used(), "size": CONTEXT_TOKENS, "cost": cost}
            self.wire.update(session.id, {"sessionUpdate": "usage_update", **context})
        meta = {"fake/model": call.reported_model}
        return {"stopReason": call.stop_reason(), "usage": usage, "_meta": meta}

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

    def asks(self, session: Session, tool_kind: str) -> bool:
        return self.values(session).get("mode") != "auto"

    def refused(self, call: Call) -> None:
        """React to a permission that was not granted."""
