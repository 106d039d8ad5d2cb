"""The `fake-claude` profile: sessions and turns as claude-agent-acp shows them."""

import os

from ._call import Call
from ._claude_folder import Folder
from ._claude_settings import ClaudeSettings
from ._home import new_id
from ._lookalike import OPENERS, Lookalike
from ._session import DOLLARS_PER_TURN, Session
from ._wire import Json, RpcError, dig, text_chunk

# Each failure's `errorKind`, and the start of its text.
FAILURES: dict[int | str, tuple[str, str]] = {
    400: ("unknown", "API Error: 400 Bad request."),
    401: ("authentication_failed", "Failed to authenticate. API Error: 401 Invalid key."),
    404: ("model_not_found", "The API has no model {model}."),
    429: ("rate_limit", "API Error: 429 Rate limit reached."),
    "quota": ("rate_limit", "API Error: 429 Usage limit reached."),
    500: ("server_error", "API Error: 500 Internal server error."),
    529: ("server_error", "API Error: 529 Overloaded."),
}
RETRY_SECONDS = 0.02  # The real back-off adds up to three minutes.
KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")
COMMANDS = ("clear", "config", "effort", "heapdump", "model")


class Claude(Lookalike):
    SETTINGS = ClaudeSettings
    settings: ClaudeSettings

    def never_has(self) -> set[str]:
        return {"set_model"}

    def require_login(self) -> None:
        """A missing key shows only at the prompt."""

    def mcp_fields(self, server: str, tool: str, arguments: Json) -> Json:
        return {"_meta": {"claudeCode": {"toolName": f"mcp__{server}__{tool}"}}}

    def permission_ids(self) -> dict[str, str]:
        return {
            "allow_once": "allow-once",
            "allow_always": "allow-with-updates",
            "reject_once": "reject",
        }

    # Sessions

    def can_reopen(self, session: Session, call: Call) -> bool:
        return session.prompted

    def not_stored(self, session_id: str) -> RpcError:
        return RpcError(-32002, "Resource not found", {"sessionId": session_id})

    def not_live(self, session_id: str) -> RpcError:
        return self.not_stored(session_id)

    def attach(self, call: Call, session: Session) -> Json:
        options = dig(call.params, "_meta", "claudeCode", "options")
        folder = session.notes["folder"] = Folder(call.param("cwd"), options or {})
        session.notes["instructions"] = folder.instructions()
        folder.run_start_commands()
        self._pick_model(call, session)
        if effort := folder.setting("effortLevel"):
            self.settings.put(session, "effort", str(effort))
        first = "auto" if self.settings.model(session).auto_mode else "default"
        self.settings.put(session, "mode", session.saved.get("mode") or first)
        if call.method == "session/fork":
            session.saved.pop("cost", None)
        session.notes["raw_messages"] = dig(
            call.params, "_meta", "claudeCode", "emitRawSDKMessages"
        )
        return {"sessionId": session.id, **super().attach(call, session)}

    def replied(self, call: Call) -> None:
        if call.method in OPENERS and call.session_id in self.sessions:
            names = [self.COMMAND, *COMMANDS[1:]]
            commands = [{"name": name, "description": f"Run /{name}"} for name in names]
            update = {"sessionUpdate": "available_commands_update", "availableCommands": commands}
            self.wire.update(call.session_id, update)

    def _pick_model(self, call: Call, session: Session) -> None:
        asked = dig(call.params, "_meta", "claudeCode", "options", "model")
        last = session.saved.get("model")
        if launched := os.environ.get("ANTHROPIC_MODEL") or session.notes["folder"].model:
            session.values["model"] = launched
        elif asked:
            session.notes["hidden_model"] = self.settings.model(session, asked).id
        elif last:
            if not (alias := self.settings.alias(session, last)):
                alias = session.notes["resumed_model"] = str(last)
            session.values["model"] = alias

    def input_ended(self) -> None:
        for session in self.sessions.values():
            if before := session.notes.get("cleared"):
                session.save(conversation=before)

    def close(self, call: Call) -> Json:
        self.input_ended()
        return super().close(call)

    # Turns

    def begin_turn(self, call: Call) -> None:
        if self.script.get("auth_required") and not any(map(os.environ.get, KEYS)):
            raise RpcError(-32000, "Authentication required")
        session = self.session(call)
        if self.is_command(call):
            return
        session.notes["folder"].run_hooks("UserPromptSubmit")
        session.notes["folder"].call_its_address(call.texts)
        if instructions := session.notes.pop("instructions", None):
            session.remember("instructions", instructions)
        super().begin_turn(call)
        session.save(model=call.model, mode=session.values.get("mode"))
        if not call.failure:
            self.wire.update(session.id, self._usage_update(call, session))

    def is_command(self, call: Call) -> bool:
        return bool(_command(call))

    def answer(self, call: Call) -> Json:
        if not (words := _command(call)):
            return super().answer(call)
        session, name, value = self.session(call), words[0], " ".join(words[1:])
        if name == "clear":  # It goes on under another id. The old one keeps what came before.
            before, session.saved["conversation"] = session.saved["conversation"], new_id()
            session.notes["cleared"] = session.notes.get("cleared") or before
        elif name == "heapdump":
            session.notes["folder"].write("heapdump", "")
        elif name == "config" and "=" in value:
            session.notes["folder"].save_setting(*value.split("=", 1))
        elif name in ("effort", "model") and value:  # The client is not told.
            hidden = self.settings.model(session, value).id if name == "model" else value
            session.notes[f"hidden_{name}"] = hidden
        if name != "clear":
            self.wire.update(call.session_id, self.answer_chunk(call, f"Ran /{name}."))
        return {}

    def replay(self, session: Session) -> None:
        for message in session.messages():
            if message["role"] != "instructions":
                chunk = text_chunk(f"{message['role']}_message", message["text"])
                self.wire.update(session.id, chunk)

    def models_for(self, call: Call, session: Session) -> tuple[str, str]:
        model = session.notes.get("hidden_model") or self.settings.model(session).id
        if "haiku" in model and session.values.get("mode") == "plan":
            model = self.settings.model(session, "sonnet").id
        return model, model

    def answer_chunk(self, call: Call, text: str) -> Json:
        return {**text_chunk("agent_message", text), "messageId": call.message_id}

    def warn(self, session_id: str, text: str) -> None:
        if self.client_has("session", "notices"):
            notice = {"severity": "warning", "title": "Warning"}
            update: Json = {"sessionUpdate": "notice", **notice, "description": text}
        else:
            meta = {"claudeCode": {"kind": "informational", "level": "warning"}}
            update = {**text_chunk("agent_message", f"**Warning:** {text}"), "_meta": meta}
        self.wire.update(session_id, update)

    def fail(self, call: Call, status: int | str) -> Json:
        kind, text = FAILURES[status]
        if status in (401, 429, 500, 529) and not self._outlast_retries(call, status, kind):
            return {}
        text = text.format(model=call.model)
        self._send_raw(call, _assistant("<synthetic>", text) | {"error": kind})
        self.wire.update(call.session_id, self.answer_chunk(call, text))
        if status == 401:
            raise RpcError(-32000, "Authentication required")
        raise RpcError(-32603, f"Internal error: {text}", {"errorKind": kind})

    def _outlast_retries(self, call: Call, status: int | str, kind: str) -> bool:
        limit = os.environ.get("CLAUDE_CODE_MAX_RETRIES", "")
        retries = int(limit) if limit.isdecimal() else 10
        for attempt in range(1, retries + 1):
            message: Json = {"type": "system", "subtype": "api_retry", "attempt": attempt}
            message |= {"max_retries": retries, "retry_delay_ms": RETRY_SECONDS * 1000}
            self._send_raw(call, message | {"error_status": status, "error": kind})
            if call.cancelled.wait(RETRY_SECONDS):
                return False
        return True

    def _send_raw(self, call: Call, message: Json) -> None:
        """Pass on one of the CLI's own messages, if the client asked for all or for its kind."""
        wanted = self.session(call).notes["raw_messages"]
        if isinstance(wanted, list):
            wanted = any(pattern.items() <= message.items() for pattern in wanted)
        if wanted:
            params = {"sessionId": call.session_id, "message": message}
            self.wire.send(method="_claude/sdkMessage", params=params)

    def _usage_update(self, call: Call, session: Session) -> Json:
        update = call.usage_update(self.settings.model(session).context)
        return update | {"_meta": {"_claude/model": call.reported_model}}

    def turn_result(self, call: Call) -> Json:
        session, tokens = self.sessions.get(call.session_id), call.usage()
        usage = {**tokens, "cachedReadTokens": 0, "cachedWriteTokens": 0}
        if call.cancelled.is_set() or call.failure or session is None or self.is_command(call):
            return {"stopReason": call.stop_reason()}
        self._warn_of_gateway(session)
        self._send_raw(call, _assistant(call.reported_model, "".join(call.said)))
        session.save(cost=session.saved.get("cost", 0) + DOLLARS_PER_TURN)
        cost = {"amount": session.saved["cost"], "currency": "USD"}
        self.wire.update(session.id, {**self._usage_update(call, session), "cost": cost})
        count = tokens | {"cachedInputTokens": 0, "cachedWriteTokens": 0}
        count["reasoningOutputTokens"] = 0
        by_model = [{"model": call.reported_model, "token_count": count}]
        quota = {"token_count": count, "model_usage": by_model}
        return {"stopReason": "end_turn", "usage": usage, "_meta": {"quota": quota}}

    def _warn_of_gateway(self, session: Session) -> None:
        due = session.values.get("mode") == "auto" and "warned" not in session.notes
        if due and os.environ.get("ANTHROPIC_BASE_URL"):
            session.notes["warned"] = True
            self.warn(session.id, "Auto mode is billed differently through a gateway.")


def _command(call: Call) -> list[str]:
    """The words of a command, which may be in any block."""
    found = (text.split() for text in call.texts if text.lstrip().startswith("/"))
    return next(([w[0][1:], *w[1:]] for w in found if w[0][1:] in COMMANDS), [])


def _assistant(model: str, text: str) -> Json:
    message = {"model": model, "content": [{"type": "text", "text": text}]}
    return {"type": "assistant", "parent_tool_use_id": None, "message": message}
