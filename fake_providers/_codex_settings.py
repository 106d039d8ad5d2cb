"""The launch configuration, models and options of codex-acp."""

import json
import os
import re
import sys
from contextlib import suppress
from functools import cached_property
from itertools import pairwise

from ._call import Call
from ._codex_folder import Folder, parse_toml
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
OLD_MODELS = dict.fromkeys(("gpt-5.5", "gpt-5.4", "gpt-5.4-mini", "gpt-5.3-codex", "gpt-5.2"), 4)
OLD_NAMES = {"gpt-5.5": "GPT-5.5", "gpt-5.4-mini": "GPT-5.4-Mini"}
MODES = {
    "read-only": "Read-only",
    "workspace-write": "Workspace access",
    "agent": "Auto review",
    "agent-full-access": "Full access",
}
OLD_MODES = {"read-only": "Read Only", "auto": "Default", "full-access": "Full Access"}
OLD_MODE_OF_SANDBOX = {"workspace-write": "auto", "danger-full-access": "full-access"}


def config_from_arguments(args: list[str]) -> Json:
    """The nested form of `-c dotted.key=value` arguments."""
    config: Json = {}
    for flag, setting in pairwise(args):
        if flag in ("-c", "--config"):
            key, _, text = setting.partition("=")
            *tables, leaf = key.split(".")
            table = config
            for name in tables:
                table = table.setdefault(name, {})
            table[leaf] = text
            with suppress(ValueError):
                table[leaf] = parse_toml(f"v={text}")["v"] if "{" in text else json.loads(text)
    return config


class CodexSettings(Settings):
    @property
    def current(self) -> bool:
        return self.agent.version == "2.13.0"

    @property
    def listed(self) -> dict[str, int]:
        scripted = dict.fromkeys(self.agent.script.get("models", ()), 4)
        built_in = MODELS if self.current else OLD_MODELS
        return built_in | scripted | built_in

    @cached_property
    def config(self) -> Json:
        """2.13 reads only the variable, and the older two only the arguments."""
        if self.current:
            return dict(json.loads(os.environ.get("CODEX_CONFIG") or "{}"))
        return config_from_arguments(sys.argv)

    def start(self, session: Session, folder: Folder, initial: object) -> None:
        model = session.values["model"] = str(folder.setting("model") or next(iter(self.listed)))
        usual = "low" if model == "gpt-6.2-sol" else "medium"
        self.put(session, EFFORT, str(folder.setting("model_reasoning_effort") or usual))
        if not self.current:
            sandbox = str(folder.setting("sandbox_mode"))
            session.values["mode"] = OLD_MODE_OF_SANDBOX.get(sandbox, "read-only")
        if self.current and os.environ.get("INITIAL_AGENT_MODE") in MODES:
            session.values["mode"] = os.environ["INITIAL_AGENT_MODE"]
        for entry in initial if self.current and isinstance(initial, list) else ():
            with suppress(RpcError):  # What it cannot apply, it drops in silence.
                self.choose(session, entry.get("configId"), entry.get("value"))

    def _name(self, model: str) -> str:
        if self.current:
            return model.removeprefix("gpt-").replace("-", " ").title()
        return OLD_NAMES.get(model, model)

    def catalog(self, session: Session) -> list[Option]:
        chosen = str(session.values["model"])
        ids = [*self.listed] if chosen in self.listed else [chosen, *self.listed]
        model = Option("model", "Model", "model", {m: self._name(m) for m in ids}, chosen)
        efforts = titled(*EFFORTS[: self.listed.get(chosen, 0)])
        if not self.current:
            effort = Option(EFFORT, "Reasoning Effort", "thought_level", efforts, "medium")
            mode = Option("mode", "Approval Preset", "mode", OLD_MODES, "read-only")
            return [mode, model, effort] if efforts else [mode, model]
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
        unlisted = self.config.get("model_reasoning_effort", "medium") if self.current else None
        return super().effort(session) or unlisted

    def verdict(self, session: Session, tool_kind: str) -> bool | None:
        return None if self.values(session).get("mode") == "read-only" else True

    def _pair(self, model: object, effort: object) -> str:
        if effort is None:
            return str(model)
        return f"{model}[{effort}]" if self.current else f"{model}/{effort}"

    def models(self, session: Session) -> Json:
        choices = {
            self._pair(model, effort): f"{self._name(model)} ({effort})"
            for model, count in self.listed.items()
            for effort in EFFORTS[:count]
        }
        now = self._pair(session.values["model"], self.effort(session))
        return model_state(choices if self.current or now in choices else {now: now} | choices, now)

    def choose(self, session: Session, name: str, value: str | bool) -> None:
        if name == "model" and not self.current:
            self.put(session, name, value)  # Any id is echoed, and later sent to the API.
        else:
            super().choose(session, name, value)

    def set_config_option(self, call: Call) -> Json:
        session = self.agent.session(call)
        before = self.values(session)
        reply = super().set_config_option(call)
        if self.current and self.values(session) != before:
            self.announce_options(session)
        return reply

    def set_mode(self, call: Call) -> Json:
        super().set_mode(call)
        if self.current:
            self.announce_options(self.agent.session(call))
        return {}

    def set_model(self, call: Call) -> Json:
        session, wanted = self.agent.session(call), call.param("modelId")
        before = self.values(session)
        pair = re.fullmatch(r"(.+)\[(.+)\]" if self.current else r"(.+)/(\w+)", wanted)
        model, effort = pair.groups() if pair else (wanted, None)
        if self.current and not pair:
            expected = "Expected: modelId[effort]."
            raise internal_error(f"Unsupported format of modelId: {wanted}. {expected}")
        if self.current and effort not in EFFORTS[: self.listed.get(model, 0)]:
            raise internal_error(f"Unknown model {wanted}")
        self.put(session, "model", model if effort in EFFORTS else wanted)
        if effort:
            self.put(session, EFFORT, effort)
        if self.values(session) != before:
            self.announce_options(session)
        return {}

    def refusal(self, name: str, value: object, known: bool) -> RpcError:
        why = None
        if not (known or self.current):
            why = "This model has no efforts" if name == EFFORT else "Unsupported config option"
        return RpcError(-32602, "Invalid params", why)
