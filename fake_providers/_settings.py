"""What a session offers, and the calls that change it. The look-alikes subclass this."""

from typing import TYPE_CHECKING

from ._call import Call
from ._options import Option, changed, config_option, mode_state, model_state, titled
from ._session import Session
from ._wire import Json, RpcError

if TYPE_CHECKING:
    from ._agent import Agent


class Settings:
    def __init__(self, agent: "Agent") -> None:
        self.agent = agent

    @property
    def booleans(self) -> bool:
        return self.agent.client_has("session", "configOptions", "boolean")

    def catalog(self, session: Session) -> list[Option]:
        """The options before the script has its say."""
        return [
            Option("model", "Model", "model", titled("fake-small", "fake-large"), "fake-small"),
            Option("effort", "Effort", "thought_level", titled("low", "high"), "low"),
            Option("mode", "Mode", "mode", titled("default", "auto"), "default"),
            *([Option("verbose", "Verbose", None, None, False)] if self.booleans else []),
        ]

    def options(self, session: Session) -> dict[str, Option]:
        script = self.agent.script
        options = changed({o.id: o for o in self.catalog(session)}, script.get("options", {}))
        model, scripted = options.get("model"), script.get("models", {})
        if model is None or model.choices is None:
            return options
        extra = {name: name for name in scripted if name not in model.choices}
        options["model"] = model._replace(choices=model.choices | extra)
        return changed(options, scripted.get(session.values.get("model", model.default), {}))

    def values(self, session: Session) -> Json:
        return {o.id: session.values.get(o.id, o.default) for o in self.options(session).values()}

    def effort(self, session: Session) -> str | bool | None:
        for option in self.options(session).values():
            if option.category in ("thought_level", "thinking", "effort"):
                return session.values.get(option.id, option.default)
        return None

    def verdict(self, session: Session, tool_kind: str) -> bool | None:
        """Whether the mode allows a tool by itself. None means that it asks."""
        return True if self.values(session).get("mode") == "auto" else None

    # Telling the client

    def offer(self, session: Session) -> Json:
        options, values, lacks = self.options(session), self.values(session), self.agent.lacks()
        offer: Json = {}
        if "set_model" not in lacks and "model" in options:
            offer["models"] = self.models(session)
        if "set_mode" not in lacks and "mode" in options:
            offer["modes"] = mode_state(options["mode"].choices or {}, values["mode"])
        if "set_config_option" not in lacks:
            offer |= self.config_options(session)
        return offer

    def models(self, session: Session) -> Json:
        choices = self.options(session)["model"].choices
        return model_state(choices or {}, self.values(session)["model"])

    def config_options(self, session: Session) -> Json:
        values, grouped = self.values(session), self.agent.script.get("grouped", False)
        options = self.options(session).values()
        return {"configOptions": [config_option(o, values[o.id], grouped) for o in options]}

    def announce(self, session: Session, names: list[str]) -> None:
        """Report options that the agent changed by itself."""
        if "mode" in names and "set_mode" not in self.agent.lacks():
            self.announce_mode(session)
        if "set_config_option" not in self.agent.lacks():
            self.announce_options(session)

    def announce_mode(self, session: Session) -> None:
        update = {"sessionUpdate": "current_mode_update", "currentModeId": session.values["mode"]}
        self.agent.wire.update(session.id, update)

    def announce_options(self, session: Session) -> None:
        update = {"sessionUpdate": "config_option_update", **self.config_options(session)}
        self.agent.wire.update(session.id, update)

    def acknowledge(self, call: Call) -> Json:
        """The reply to a call, without its effect."""
        if call.method == "session/set_config_option":
            return self.config_options(self.agent.session(call))
        return {}

    # Changing them

    def set_config_option(self, call: Call) -> Json:
        session = self.agent.session(call)
        self.choose(session, call.param("configId"), call.param("value", (str, bool)))
        return self.config_options(session)

    def set_model(self, call: Call) -> Json:
        self.choose(self.agent.session(call), "model", call.param("modelId"))
        return {}

    def set_mode(self, call: Call) -> Json:
        self.choose(self.agent.session(call), "mode", call.param("modeId"))
        return {}

    def choose(self, session: Session, name: str, value: str | bool) -> None:
        option = self.options(session).get(name)
        if option is None or not option.allows(value):
            raise self.refusal(name, value, known=option is not None)
        self.put(session, name, value)

    def put(self, session: Session, name: str, value: str | bool) -> None:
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
