"""The one exception that the bridge raises, and help with its wording."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from acp_bridge._model.result import Result

ErrorKind = Literal[
    "invalid_argument",
    "unknown_model",
    "unknown_option",
    "not_applied",
    "unsupported",
    "forbidden",
    "session_closed",
    "session_not_found",
    "session_exists",
    "session_busy",
    "owner_mismatch",
    "record_damaged",
    "store_failed",
    "conversation_lost",
    "provider_not_installed",
    "auth_required",
    "rate_limited",
    "provider_crashed",
    "provider_error",
    "timeout",
    "turn_lost",
    "limit_exceeded",
    "model_refused",
    "budget_exceeded",
    "invalid_output",
    "files_changed",
]

Remedy = Literal[
    "allow_model",
    "clear_choice",
    "define_provider",
    "force_rewind",
    "give_cwd",
    "list_sessions",
    "raise_limit",
    "raise_timeout",
    "rebind",
    "record_trace",
    "replace_session",
    "send_a_link",
    "set_env",
    "switch_provider",
    "turn_gateway_off",
    "turn_gateway_on",
]
"""The step that a message advises in Python's terms, for a face that has other words for it."""


class BridgeError(Exception):
    """Something that the bridge could not do. Branch on its `kind`.

    It is the only exception that the bridge raises, though those of your own callbacks pass through
    as they are. After a failed turn the session is still usable, and the next prompt starts a new
    process if it must.

    Args:
        kind: Which error it is, such as `rate_limited`. Kinds are only ever added to.
        message: What happened and what to do next, for people. Its words may change.
        retryable: Whether trying again may help.
        code: The agent's own JSON-RPC error code, if it gave one.
        data: The agent's own details, or the bridge's for some kinds, such as `{"choices": [...]}`
            for `unknown_model`.
        remedy: A name for the step that the message advises, such as `rebind` or `raise_timeout`,
            or None.

    Example:
        Each argument is also an attribute.

        ```python
        from acp_bridge import BridgeError
        from acp_bridge.sync import Bridge

        with Bridge(persist=False) as bridge:
            session = bridge.create_session("fake", cwd=".", model="fake-huge")
            try:
                session.prompt("Hello")
            except BridgeError as error:
                assert (error.kind, error.prompt_sent) == ("unknown_model", False)
                session.set_model(error.data["choices"][0])
            assert session.prompt("Hello").model == "fake-small"
        ```
    """

    prompt_sent: bool = False
    """Whether the agent was given the prompt, and so may have acted on it."""
    partial: Result | None = None
    """What a failed turn had produced, as a `Result`. None if there was no such turn."""

    def __init__(
        self,
        kind: ErrorKind,
        message: str,
        *,
        retryable: bool = False,
        code: int | None = None,
        data: Any = None,
        remedy: Remedy | None = None,
    ) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message
        self.retryable = retryable
        self.code = code
        self.data = data
        self.remedy = remedy

    def __str__(self) -> str:
        return self.message


def quote(value: object) -> str:
    """Show a value in a message, shortened and with control characters escaped."""
    if not isinstance(value, str):
        return json.dumps(value) if isinstance(value, bool) else type(value).__name__
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in value[:200])
    return f'"{shown}…"' if len(value) > 200 else f'"{shown}"'


def suggest(given: object, known: Iterable[str], lead: str = "It offers") -> str:
    """The end of a message about an unknown name: the nearest right one, then all of them."""
    import difflib

    names = list(known)
    nearest = difflib.get_close_matches(str(given)[:200], names, n=1)
    hint = f"Did you mean {quote(nearest[0])}? " if nearest else ""
    return f"{hint}{lead}: {', '.join(quote(name)[1:-1] for name in names) or 'none'}."
