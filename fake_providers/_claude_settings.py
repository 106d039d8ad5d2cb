"""The models and options of claude-agent-acp, and how it guesses at a model id."""

import os
import re
from typing import NamedTuple

from ._call import Call
from ._options import Option, switch, titled
from ._session import Session
from ._settings import Settings
from ._wire import Json, RpcError

ALL_EFFORTS = ("low", "medium", "high", "xhigh", "max")


class Model(NamedTuple):
    name: str
    id: str
    efforts: tuple[str, ...] = ALL_EFFORTS
    context: int = 200_000
    auto_mode: bool = True


DEFAULT = "Default (recommended)"
MODELS = {
    "default": Model(DEFAULT, "claude-opus-5-5", context=1_000_000),
    "opus": Model("Opus 5.5", "claude-opus-5-5", context=1_000_000),
    "fable": Model("Fable 5.1", "claude-fable-5-1", context=1_000_000),
    "sonnet": Model("Sonnet 5.5", "claude-sonnet-5-5", context=1_000_000),
    "haiku": Model("Haiku 5.5", "claude-haiku-5-5", context=1_000_000),
}
MODES = {"default": "Manual", "acceptEdits": "Accept edits", "plan": "Plan", "auto": "Auto"}


def unlisted(model_id: str) -> Model:
    if model_id.startswith("claude-opus-4-5"):
        return Model("Opus 4.5", model_id, ("low", "medium", "high"), auto_mode=False)
    if model_id == "claude-haiku-4-5-20251001":
        return Model("Haiku 4.5", model_id, (), auto_mode=False)
    return Model("Opus 4.8" if model_id == "claude-opus-4-8" else model_id, model_id)


def generation(model_id: str) -> list[str]:
    return re.findall(r"\d+-\d+", model_id.replace(".", "-"))[:1]


class ClaudeSettings(Settings):
    def listed(self, session: Session) -> dict[str, Model]:
        models = dict(MODELS)
        launched = map(os.environ.get, ("ANTHROPIC_MODEL", "ANTHROPIC_CUSTOM_MODEL_OPTION"))
        for extra in (*launched, session.notes.get("resumed_model")):
            if extra:
                models.setdefault(extra, unlisted(extra))
        return models

    def model(self, session: Session, value: object = None) -> Model:
        name = str(value or session.values.get("model", "default"))
        return self.listed(session).get(name) or unlisted(name)

    def alias(self, session: Session, model_id: str) -> str | None:
        return next((k for k, model in self.listed(session).items() if model.id == model_id), None)

    def catalog(self, session: Session) -> list[Option]:
        model = self.model(session)
        modes = dict(MODES)
        if os.geteuid() != 0:
            modes["bypassPermissions"] = "Bypass permissions"
        names = {value: listed.name for value, listed in self.listed(session).items()}
        options = [
            Option("mode", "Mode", "mode", modes, "default"),
            Option("model", "Model", "model", names, "default"),
        ]
        if model.efforts:
            efforts = titled("default", *model.efforts)
            options.append(Option("effort", "Effort", "thought_level", efforts, "default"))
        has = {"fast": model.id == "claude-opus-5-5", "ultracode": "xhigh" in model.efforts}
        for name, title in {"fast": "Fast mode", "ultracode": "Ultracode"}.items():
            if has[name]:
                options.append(switch(name, title, "model_config", self.booleans, ("on", "off")))
        return options

    def effort(self, session: Session) -> str | bool | None:
        """The variable beats a command and a call, and the client is told of neither."""
        pinned = session.notes["folder"].variable("CLAUDE_CODE_EFFORT_LEVEL")
        hidden = pinned or session.notes.get("hidden_effort")
        return str(hidden) if hidden else super().effort(session)

    def verdict(self, session: Session, tool_kind: str) -> bool | None:
        verdicts = {"auto": True, "bypassPermissions": True}
        if tool_kind == "edit":
            verdicts["acceptEdits"] = True
        return verdicts.get(self.values(session).get("mode", ""))

    def choose(self, session: Session, name: str, value: str | bool) -> None:
        session.notes.pop(f"hidden_{name}", None)
        if name != "model":
            super().choose(session, name, value)
            return
        was_auto = session.values.get("mode") == "auto"
        super().choose(session, name, self._guess(session, str(value)))
        if was_auto and not self.model(session).auto_mode:
            session.values["mode"] = "acceptEdits"
            self.announce_mode(session)

    def _guess(self, session: Session, wanted: str) -> str:
        """The offered model that shares most words with an id, however short the words."""
        offered = self.options(session).get("model")
        if offered is None or offered.allows(wanted):
            return wanted
        words = [word for word in re.findall(r"[a-z]\w*", wanted.lower()) if word != "claude"]
        scores = {
            value: sum(word in f"{value} {model.name}".lower() for word in words)
            for value, model in self.listed(session).items()
            if generation(wanted) in ([], generation(model.id))
        }
        return max(scores, key=scores.__getitem__) if any(scores.values()) else wanted

    def set_config_option(self, call: Call) -> Json:
        reply = super().set_config_option(call)
        if call.params["configId"] == "mode":
            self.announce_mode(self.agent.session(call))
        return reply

    def set_mode(self, call: Call) -> Json:
        super().set_mode(call)
        self.announce_options(self.agent.session(call))
        return {}

    def refusal(self, name: str, value: object, known: bool) -> RpcError:
        problem = f"Invalid value for config option {name}: {value}"
        if not known:
            problem = f"Unknown config option: {name}"
        return RpcError(-32602, f"Invalid params: {problem}")
