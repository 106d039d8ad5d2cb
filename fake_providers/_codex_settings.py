"""The launch configuration, models and options of codex-acp."""

import json
import os
import re
from contextlib import suppress
from functools import cached_property

from ._call import Call
from ._codex_folder import Folder
from ._options import Option, model_state, switch, titled
from ._session import Session
from ._settings import Settings
from ._wire import Json, RpcError, internal_error

EFFORT = "reasoning_effort"
EFFORTS = ("low", "medium", "high", "xhigh", "max", "ultra")
# How many of the efforts each model has. The first model is the default.
MODELS = {
    "gpt-6.2-sol": 6,
    "gpt-6.2-astra": 6,
    "gpt-6.1-terra": 6,
    "gpt-6.1-sol": 6,
    "gpt-6-astra": 6,
    "gpt-6-sol": 6,
    "gpt-6-luna": 5,
    "gpt-5.6-sol": 6,
    "gpt-5.6-terra": 6,
    "gpt-5.6-luna": 5,
    "gpt-5.5": 4,
}
MODES = {
    "read-only": "Read-only",
    "workspace-write": "Workspace access",
    "agent": "Auto review",
    "agent-full-access": "Full access",
}


class CodexSettings(Settings):
    @property
    def listed(self) -> dict[str, int]:
        scripted = dict.fromkeys(self.agent.script.get("models", ()), 4)
        return MODELS | scripted | MODELS

    @cached_property
    def config(self) -> Json:
        return dict(json.loads(os.environ.get("CODEX_CONFIG") or "{}"))

    def start(self, session: Session, folder: Folder, initial: object) -> None:
        model = session.values["model"] = str(folder.setting("model") or next(iter(self.listed)))
        usual = "low" if model == "gpt-6.2-sol" else "medium"
        self.put(session, EFFORT, str(folder.setting("model_reasoning_effort") or usual))
        if os.environ.get("INITIAL_AGENT_MODE") in MODES:
            session.values["mode"] = os.environ["INITIAL_AGENT_MODE"]
        for entry in initial if isinstance(initial, list) else ():
            with suppress(RpcError):  # What it cannot apply, it drops in silence.
                self.choose(session, entry.get("configId"), entry.get("value"))

    def _name(self, model: str) -> str:
        return model.removeprefix("gpt-").replace("-", " ").title()

    def catalog(self, session: Session) -> list[Option]:
        chosen = str(session.values["model"])
        ids = [*self.listed] if chosen in self.listed else [chosen, *self.listed]
        model = Option("model", "Model", "model", {m: self._name(m) for m in ids}, chosen)
        efforts = titled(*EFFORTS[: self.listed.get(chosen, 0)])
        effort = Option(EFFORT, "Reasoning effort", "thought_level", efforts, "medium")
        fast = switch("fast-mode", "Fast mode", "speed", self.booleans, ("off", "on"))
        together = "collaboration_mode"
        return [
            model,
            *([effort, fast] if efforts else []),
            Option("mode", "Mode", "mode", MODES, "agent"),
            Option(together, "Collaboration mode", together, titled("default", "plan"), "default"),
        ]

    def effort(self, session: Session) -> str | bool | None:
        unlisted = self.config.get("model_reasoning_effort", "medium")
        return super().effort(session) or unlisted

    def verdict(self, session: Session, tool_kind: str) -> bool | None:
        return None if self.values(session).get("mode") == "read-only" else True

    def _pair(self, model: object, effort: object) -> str:
        if effort is None:
            return str(model)
        return f"{model}[{effort}]"

    def models(self, session: Session) -> Json:
        choices = {
            self._pair(model, effort): f"{self._name(model)} ({effort})"
            for model, count in self.listed.items()
            for effort in EFFORTS[:count]
        }
        now = self._pair(session.values["model"], self.effort(session))
        return model_state(choices, now)

    def set_config_option(self, call: Call) -> Json:
        session = self.agent.session(call)
        before = self.values(session)
        reply = super().set_config_option(call)
        if self.values(session) != before:
            self.announce_options(session)
        return reply

    def set_mode(self, call: Call) -> Json:
        super().set_mode(call)
        self.announce_options(self.agent.session(call))
        return {}

    def set_model(self, call: Call) -> Json:
        session, wanted = self.agent.session(call), call.param("modelId")
        before = self.values(session)
        pair = re.fullmatch(r"(.+)\[(.+)\]", wanted)
        if not pair:
            expected = "Expected: modelId[effort]."
            raise internal_error(f"Unsupported format of modelId: {wanted}. {expected}")
        model, effort = pair.groups()
        if effort not in EFFORTS[: self.listed.get(model, 0)]:
            raise internal_error(f"Unknown model {wanted}")
        self.put(session, "model", model)
        self.put(session, EFFORT, effort)
        if self.values(session) != before:
            self.announce_options(session)
        return {}

    def refusal(self, name: str, value: object, known: bool) -> RpcError:
        return RpcError(-32602, "Invalid params")
