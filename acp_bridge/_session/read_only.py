"""Callers that may give an agent no more than the `read` policy does.

A face sets `read_only` round such a caller's request. Work runs in the context that asked for it,
so the flag follows a turn through the queue, and is checked again when the provider is known.
"""

from collections.abc import Mapping
from contextvars import ContextVar

from acp_bridge._errors import BridgeError, quote
from acp_bridge._providers.provider import Provider, quirks_of
from acp_bridge._types import Offered, OptionValue

read_only: ContextVar[bool] = ContextVar("acp_bridge_read_only", default=False)


def check_policy(permissions: object) -> None:
    """Under "ask" each answer is checked instead. A function could grant anything."""
    if read_only.get() and permissions not in (None, "deny", "read", "ask"):
        policy = "a permission callback" if callable(permissions) else quote(permissions)
        raise needs_writes(f"The policy {policy}", 'Open the session with "read" or "ask"')


def check_options(
    options: Mapping[str, OptionValue | None], provider: Provider, offered: Offered | None
) -> None:
    """Until there is an offer, only `mode` is known to be a mode."""
    if not read_only.get():
        return
    modes = quirks_of(provider).asking_modes
    for config_id, value in options.items():
        option = offered.option(config_id) if offered else None
        is_mode = config_id == "mode" or (option and option.category == "mode")
        if is_mode and value not in (None, *modes):
            advice = f"Choose {' or '.join(map(quote, modes))}, or clear it with null"
            raise needs_writes(f"The mode {quote(value)}", advice)


def needs_writes(what: str, advice: str) -> BridgeError:
    return BridgeError(
        "forbidden",
        f"{what} could let the agent do more than read. {advice}, or start the server with "
        "--allow-writes.",
    )
