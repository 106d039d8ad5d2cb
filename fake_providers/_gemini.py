"""The `fake-gemini` profile: Gemini CLI with API-key authentication."""

import json
import os
import time
from typing import NamedTuple

from ._call import Call
from ._gemini_folder import Folder
from ._home import append, entries, new_id, read, replace
from ._lookalike import Lookalike
from ._options import Option
from ._profiles import VERSIONS
from ._session import Session
from ._settings import Settings
from ._wire import Json, RpcError, internal_error, text_chunk


class Family(NamedTuple):
    pro: str
    flash: str
    lite: str
    fallback: str  # What the setting becomes when `lite` fails.


CUSTOM_TOOLS = "gemini-3.1-pro-preview-customtools"
FAMILIES = {
    "0.72.0": Family(CUSTOM_TOOLS, "gemini-3.8-flash", "gemini-3.5-flash-lite", "gemini-3.8-flash"),
    "0.47.0": Family(
        "gemini-3.1-pro-preview", "gemini-3.5-flash", "gemini-3.1-flash-lite", "gemini-2.5-flash"
    ),
}
MODES = {"default": "Default", "autoEdit": "Auto Edit", "yolo": "YOLO", "plan": "Plan"}
STATUS_NAMES: dict[int | str, str] = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED"}
FRAGILE_SECONDS = 60  # The real one goes by the clock's minute, which no test could rely on.
COMMANDS = ("memory", "extensions", "init", "restore", "about", "help")


def _is_loaded(line: bytes) -> bool:
    return all(
        message["role"] in ("agent", "tool")
        or (message["role"] == "user" and not message["text"].strip().startswith(("/", "?")))
        for message in entries(line)
    )


class GeminiSettings(Settings):
    def catalog(self, session: Session) -> list[Option]:
        family = FAMILIES[self.agent.version]
        plain = ("gemini-3-flash-preview", "gemini-2.5-pro", family.flash, family.lite)
        models = {"auto": "Auto", CUSTOM_TOOLS: "gemini-3.1-pro-preview"} | {m: m for m in plain}
        return [
            Option("model", "Model", "model", models, "auto"),
            Option("mode", "Mode", "mode", MODES, "default"),
        ]

    def verdict(self, session: Session, tool_kind: str) -> bool | None:
        mode = session.values.get("mode")
        return True if mode == "yolo" or (mode == "autoEdit" and tool_kind == "edit") else None

    def set_model(self, call: Call) -> Json:
        self.put(self.agent.session(call), "model", call.param("modelId"))
        return {}

    def set_mode(self, call: Call) -> Json:
        session, mode = self.agent.session(call), call.param("modeId")
        if mode in ("yolo", "autoEdit") and not session.notes["folder"].trusted:
            raise internal_error(f"An untrusted folder rules out {mode}.")
        before = self.values(session).get("mode")
        self.choose(session, "mode", mode)
        if mode != before:
            self.announce_mode(session)
        return {}

    def announce_mode(self, session: Session) -> None:
        marker = text_chunk("agent_message", f"[MODE_UPDATE] {session.values['mode']}")
        self.agent.wire.update(session.id, marker)

    def refusal(self, name: str, value: object, known: bool) -> RpcError:
        return internal_error(f"Invalid or unavailable mode: {value}")


class Gemini(Lookalike):
    SETTINGS = GeminiSettings
    COMMAND = "about"

    @property
    def current(self) -> bool:
        """Whether this plays the pinned version, and not 0.47."""
        return self.version == VERSIONS[self.profile][0]

    def never_has(self) -> set[str]:
        return {"set_config_option", "resume", "fork", "close"}

    def ignores(self) -> list[str]:
        return ["eof"] if any(session.turn for session in self.sessions.values()) else []

    def mcp_fields(self, server: str, tool: str, arguments: Json) -> Json:
        return {"_meta": {"gemini-cli": {"mcp": {"server_name": server}}}}

    def permission_ids(self) -> dict[str, str]:
        allows = {"allow_always": "proceed_always", "allow_once": "proceed_once"}
        return {**allows, "reject_once": "cancel"}

    def initialize(self, call: Call) -> Json:
        if Folder(os.getcwd()).setting("general", "sessionRetention", "enabled") is not False:
            for session in Session.in_directory(self.home, self.profile, os.getcwd()):
                if not session.prompted:
                    session.delete()  # Even if another process is about to prompt it.
        return super().initialize(call)

    def authenticate(self, call: Call) -> Json:
        super().authenticate(call)
        chosen = {"security": {"auth": {"selectedType": call.param("methodId")}}}
        replace(self.home.path("settings.json"), json.dumps(chosen).encode())
        return {}

    def require_login(self) -> None:
        has_key = self.authenticated or os.environ.get("GEMINI_API_KEY")
        if self.script.get("auth_required") and not has_key:
            raise RpcError(-32000, "There is no API key.")

    # Sessions

    def attach(self, call: Call, session: Session) -> Json:
        folder = session.notes["folder"] = Folder(call.param("cwd"))
        session.notes["instructions"] = folder.instructions()
        folder.run_start_commands()
        if model := os.environ.get("GEMINI_MODEL") or folder.setting("model", "name"):
            session.values["model"] = str(model)
        mode = folder.setting("general", "defaultApprovalMode")
        if folder.trusted and mode in ("auto_edit", "plan"):
            session.values["mode"] = "plan" if mode == "plan" else "autoEdit"
        return super().attach(call, session)

    def stored(self, call: Call) -> Session:
        """Without its instructions, which are read anew, or the prompts that look like commands."""
        session = super().stored(call)
        lines = read(session.conversation_file).splitlines(keepends=True)
        # Each line keeps its place, as in the real one's log, which is only added to.
        kept = [line if _is_loaded(line) else b" " * (len(line) - 1) + b"\n" for line in lines]
        if kept != lines:
            session.save(conversation=new_id())
            append(session.conversation_file, b"".join(kept))
        return session

    def can_reopen(self, session: Session, call: Call) -> bool:
        return bool(session.saved["cwd"] == call.param("cwd"))

    def not_stored(self, session_id: str) -> RpcError:
        return internal_error(f'Invalid session identifier "{session_id}".')

    def not_live(self, session_id: str) -> RpcError:
        return RpcError(-32602, f"Session not found: {session_id}")

    def load(self, call: Call) -> Json:
        # A key alone is enough for a new session, but not for an old one.
        auth_type = Folder(os.getcwd()).setting("security", "auth", "selectedType")
        known = self.authenticated or auth_type or os.environ.get("GOOGLE_GEMINI_BASE_URL")
        if self.script.get("auth_required") and not known:
            raise RpcError(-32000, "Authentication required")
        if self.current:
            return super().load(call)
        # 0.47 overwrites the file that it loads: before reading it, if the session is young.
        session = self.stored(call)
        if session.saved.get("backdated"):  # a copy whose name has another minute than the load
            return super().load(call)
        if time.time() - session.saved["created"] < FRAGILE_SECONDS:
            session.delete()
            raise internal_error("This directory has no saved session.")
        offer = self.attach(call, session)
        session.delete()
        return offer

    def replied(self, call: Call) -> None:
        if call.method == "session/load" and not self.current and call.session_id in self.sessions:
            self.replay(self.session(call))
        super().replied(call)

    # Turns

    def begin_turn(self, call: Call) -> None:
        if self.is_command(call):
            return
        session = self.session(call)
        session.notes["folder"].run_hooks("BeforeAgent")
        if instructions := session.notes.pop("instructions", None):
            session.remember("instructions", instructions)
        super().begin_turn(call)

    def is_command(self, call: Call) -> bool:
        return _command(call) is not None

    def overlap(self, running: Call) -> None:
        running.cancelled.set()

    def models_for(self, call: Call, session: Session) -> tuple[str, str]:
        family = FAMILIES[self.version]
        model = self._remapped(str(session.values.get("model", "auto")))
        if model == family.lite and call.failure in (404, "quota"):
            call.failure = None
            session.values["model"] = family.fallback
            return family.flash, model
        return model, model

    def _remapped(self, model: str) -> str:
        family = FAMILIES[self.version]
        if model.endswith("flash") and not self.current:
            return family.flash
        return {
            **dict.fromkeys(("auto", "flash", "gemini-3-flash", "gemini-3.5-flash"), family.flash),
            **dict.fromkeys(("flash-lite", "gemini-3.1-flash-lite"), family.lite),
            **dict.fromkeys(("pro", "gemini-3-pro-preview"), family.pro),
        }.get(model, model)

    def answer(self, call: Call) -> Json:
        if not self.is_command(call):
            return super().answer(call)
        text = self._run_command(_command(call), self.session(call))
        self.wire.update(call.session_id, text_chunk("agent_message", text))
        return {}

    def _run_command(self, name: str | None, session: Session) -> str:
        if name == "init":  # It asks nobody.
            with open(os.path.join(session.saved["cwd"], "GEMINI.md"), "a"):
                return "There is a GEMINI.md now."
        if name != "about":
            return f"Ran /{name}."
        model = session.values.get("model", "auto")
        facts = f"- Version: {self.version}\n- OS: linux\n- Sandbox: no sandbox\n- Model: {model}"
        return f"Gemini CLI Info:\n{facts}\n- Auth Type: gemini-api-key"

    def warn(self, session_id: str, text: str) -> None:
        self.wire.update(session_id, text_chunk("agent_thought", text))

    def fail(self, call: Call, status: int | str) -> Json:
        if status == 404:
            raise RpcError(500, f"models/{call.model} is not found.")
        if status in (429, "quota"):
            text = "The daily quota is spent." if status == "quota" else "Resource exhausted."
            raise RpcError(429 if self.current else 500, text)
        name = STATUS_NAMES.get(status, "INTERNAL")
        error: Json = {
            "code": status,
            "status": name,
            "message": "The request failed.",
            "details": [],
        }
        raise RpcError(int(status), json.dumps({"error": error}, separators=(",", ":")))

    def turn_result(self, call: Call) -> Json:
        if call.cancelled.is_set():
            return {"stopReason": "cancelled"}
        ran = not self.is_command(call)
        usage = call.usage() if ran else dict.fromkeys(call.usage(), 0)
        count = {"input_tokens": usage["inputTokens"], "output_tokens": usage["outputTokens"]}
        by_model = [{"model": call.reported_model, "token_count": count}] if ran else []
        quota = {"token_count": count, "model_usage": by_model}
        result = {"stopReason": "end_turn", "_meta": {"quota": quota}}
        if ran and self.current:
            self.wire.update(call.session_id, call.usage_update(1_048_576))
        return {**result, "usage": usage} if self.current else result


def _command(call: Call) -> str | None:
    text = "".join(call.texts).strip()
    words = text[1:].split(maxsplit=1) if text.startswith(("/", "$")) else []
    return words[0] if words and words[0] in COMMANDS else None
