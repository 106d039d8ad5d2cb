"""The `fake-codex` profile: sessions and turns as codex-acp shows them."""

import os
import re
from collections.abc import Callable
from contextlib import suppress

from ._call import Call
from ._codex_folder import Folder, log_out
from ._codex_settings import CodexSettings
from ._home import replace
from ._lookalike import Lookalike
from ._session import Session
from ._wire import Json, RpcError, dig, internal_error, text_chunk

FAILURES: dict[int | str, str] = {
    400: '{"error": {"type": "invalid_request_error", "message": "Bad request."}}',
    401: "unexpected status 401 Unauthorized: Invalid key.",
    404: "unexpected status 404 Not Found: The model does not exist.",
    429: "exceeded retry limit, last status: 429 Too Many Requests",
    500: "The API is in high demand.",
    529: "unexpected status 529 <unknown status code>: Overloaded.",
    "quota": "Quota exceeded.",
}
WIDE_MODELS = ("gpt-6.2-sol", "gpt-6.1-terra", "gpt-6.1-sol")


class Codex(Lookalike):
    SETTINGS = CodexSettings
    settings: CodexSettings

    def never_has(self) -> set[str]:
        return set()

    def handlers(self) -> dict[str, Callable[[Call], Json]]:
        return super().handlers() | {"session/set_title": self.set_title}

    def mcp_fields(self, server: str, tool: str, arguments: Json) -> Json:
        called = {"server": server, "tool": tool, "arguments": arguments}
        return {"kind": "execute", "rawInput": called, "_meta": {"is_mcp_tool_call": True}}

    def permission_ids(self) -> dict[str, str]:
        allows = {"allow_once": "allow_once", "allow_always": "allow_for_session"}
        return {**allows, "reject_once": "cancel"}

    def refused(self, call: Call) -> None:
        call.cancelled.set()
        self.session(call).notes["refused"] = call

    # Logging in

    def authenticate(self, call: Call) -> Json:
        super().authenticate(call)
        replace(self.home.path("auth.json"), b"{}")
        return {}

    def _key_variable(self) -> str | None:
        """The variable that a custom model provider takes its key from."""
        config = self.settings.config
        provider = os.environ.get("MODEL_PROVIDER") or config.get("model_provider", "")
        return dig(config, "model_providers", provider, "env_key") or None

    def require_login(self) -> None:
        if not (self._key_variable() or os.path.exists(self.home.path("auth.json"))):
            super().require_login()

    # Sessions

    def can_reopen(self, session: Session, call: Call) -> bool:
        return session.prompted

    def not_stored(self, session_id: str) -> RpcError:
        return internal_error(f"no rollout found for thread id {session_id}")

    def not_live(self, session_id: str) -> RpcError:
        return RpcError(-32002, f"Session {session_id} not found", {"sessionId": session_id})

    def attach(self, call: Call, session: Session) -> Json:
        if session.id not in self.sessions and not session.hold():
            details = f"thread {session.id} already has an active writer"
            data = {"reason": "thread_active_writer", "threadId": session.id, "details": details}
            raise RpcError(-32600, "Invalid request: another process holds it", data)
        folder = Folder(call.param("cwd"), self.settings.config)
        folder.start_servers()
        session.notes["instructions"] = "" if session.prompted else folder.instructions()
        self.settings.start(session, folder, call.params.get("configOptions"))
        offer = super().attach(call, session)
        now, then = session.values["model"], session.saved.get("model")
        if call.method == "session/resume" and then != now:
            change = f"recorded with model `{then}` but is resuming with `{now}`"
            self.warn(session.id, f"This session was {change}.")
        if call.method == "session/fork":
            offer.pop("models", None)
        return offer

    def set_title(self, call: Call) -> Json:
        self.session(call).save(title=call.param("title"))
        return {"title": call.param("title")}

    # Turns

    def begin_turn(self, call: Call) -> None:
        session = self.session(call)
        if self.is_command(call):
            return
        if instructions := session.notes.pop("instructions", None):
            session.remember("instructions", instructions)
        super().begin_turn(call)
        chosen = str(session.values["model"])
        if "title" not in session.saved:
            self.home.record("side_request", model="gpt-5.6-luna", purpose="title")
        if session.saved.get("model") != chosen:
            session.save(model=chosen, title="Untitled")
        self._status(call, type="active", activeFlags=[])
        key = self._key_variable()
        if self.script.get("auth_required") and key and not os.environ.get(key):
            call.failure = f"Missing environment variable: `{key}`."
        elif "/" in chosen or "[" in chosen:
            call.failure = call.failure or 404  # A model and an effort, never split.
        elif chosen not in self.settings.listed:
            self._warn_of_unlisted(session, chosen)
        if call.reported_model != chosen:
            self._reroute(session, f"{chosen} to {call.reported_model} (highRiskCyberActivity).")

    def is_command(self, call: Call) -> bool:
        """Only `/logout` is played. It minds neither case nor white space."""
        pattern = r"(?i)\s*/\s*logout(\s|$)"
        return bool(re.match(pattern, "".join(call.texts[:1])))

    def answer(self, call: Call) -> Json:
        if not self.is_command(call):
            return super().answer(call)
        log_out()
        with suppress(FileNotFoundError):
            os.remove(self.home.path("auth.json"))
        self.wire.update(call.session_id, text_chunk("agent_message", "Logged out."))
        return {}

    def _warn_of_unlisted(self, session: Session, model: str) -> None:
        if not session.notes.get("warned"):
            session.notes["warned"] = True
            self.warn(session.id, f"Model metadata for `{model}` not found.")

    def _reroute(self, session: Session, change: str) -> None:
        update = text_chunk("agent_thought", f"Model rerouted from {change}\n\n")
        if self.client_has("session", "notices"):
            update = {"sessionUpdate": "notice", "severity": "info", "title": "Model rerouted"}
            update["description"] = f"Switched from {change}"
        self.wire.update(session.id, update)

    def _status(self, call: Call, **status: object) -> None:
        meta = {"codex": {"threadStatus": status}}
        self.wire.update(call.session_id, {"sessionUpdate": "session_info_update", "_meta": meta})

    def answer_chunk(self, call: Call, text: str) -> Json:
        return {**text_chunk("agent_message", text), "messageId": call.message_id}

    def fail(self, call: Call, status: int | str) -> Json:
        text = FAILURES.get(status, str(status))
        self._status(call, type="systemError")
        if status == 401:
            raise RpcError(-32000, "Authentication required")
        self.wire.update(call.session_id, text_chunk("agent_message", f"{text}\n\n"))
        if status == "quota":
            data = {"message": text, "codexErrorInfo": "usageLimitExceeded"}
            raise RpcError(-32603, "Internal error", data)
        return {}  # The turn goes on to end as if it had worked.

    def turn_result(self, call: Call) -> Json:
        result: Json = {"stopReason": call.stop_reason()}
        session = self.sessions.get(call.session_id)
        model = session.values["model"] if session else call.model
        refused = session is not None and session.notes.pop("refused", None) is call
        ran = not (call.failure or self.is_command(call)) and (
            refused or not call.cancelled.is_set()
        )
        if ran:
            size = 475_000 if model in WIDE_MODELS else 258_400
            self.wire.update(call.session_id, call.usage_update(size))
        if not call.failure:
            self._status(call, type="idle")
        usage = call.usage() | {"cachedReadTokens": 0, "cachedWriteTokens": 0, "thoughtTokens": 0}
        count = call.usage() | {"cachedInputTokens": 0, "cacheWriteInputTokens": 0}
        count["reasoningOutputTokens"] = 0
        # `model_usage` repeats the setting, whatever ran.
        by_model = [{"model": model, "token_count": count}] if ran else []
        quota = {"token_count": count if ran else None, "model_usage": by_model}
        return {**result, "usage": usage if ran else None, "_meta": {"quota": quota}}
