"""Callers that may give an agent no more than the `read` policy does.

A face sets `read_only` round such a caller's request. Work runs in the context that asked for it,
so the flag follows a turn through the queue, and is checked again when the provider is known. A
call that goes to another host takes the flag along.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Offered, OptionValue, PermissionOption, PermissionRequest
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.confinement import is_confinable
from acp_bridge._providers.modes import is_mode, unasking
from acp_bridge._runner.requests import passes_read

read_only: ContextVar[bool] = ContextVar("acp_bridge_read_only", default=False)


def check_policy(permissions: object) -> None:
    """Under "ask" each answer is checked instead. A function could grant anything."""
    if read_only.get() and permissions not in (None, "deny", "read", "ask"):
        policy = "a permission callback" if callable(permissions) else quote(permissions)
        raise needs_writes(f"The policy {policy}", 'Open the session with "read" or "ask"')


def check_options(
    options: Mapping[str, OptionValue | None],
    provider: Provider,
    offered: Offered | None,
    *,
    confined: bool | None = None,
) -> None:
    """`confined` is whether the process is, once there is one."""
    if not read_only.get():
        return
    traits = profile_of(provider)
    if confined is None:
        confined = is_confinable(provider)
    refused = unasking(options, provider, offered)
    for config_id, value in options.items():
        allowed: Sequence[OptionValue]
        if is_mode(config_id, offered):
            if confined and config_id not in refused:
                continue  # Some agents leave `plan` by themselves, so only a sandbox holds it.
            allowed = traits.asking_modes
        elif config_id in traits.asking_options:
            allowed = [traits.asking_options[config_id]]
        else:
            continue
        if value not in (None, *allowed):
            advice = f"Choose {' or '.join(map(quote, allowed)) or 'nothing'}; null clears it"
            raise needs_writes(f"{quote(value)} for {quote(config_id)}", advice)


def check_answer(request: PermissionRequest, option: PermissionOption | None) -> None:
    """A standing grant is more than `read` gives, whatever the call."""
    if not read_only.get() or not option or option.kind.startswith("reject"):
        return
    if option.kind != "allow_once" or not passes_read(request):
        what = f"{quote(option.name)} for {quote(request.tool_call.title)}"
        raise needs_writes(what, "Answer false")


def check_writes(parameter: str) -> None:
    """For one that has the bridge itself change the host's files."""
    if read_only.get():
        raise BridgeError(
            "forbidden",
            f"{quote(parameter)} changes files on the server. Leave it out, or start the server "
            "with --allow-writes.",
        )


def needs_writes(what: str, advice: str) -> BridgeError:
    return BridgeError(
        "forbidden",
        f"{what} could let the agent do more than read. {advice}, or start the server with "
        "--allow-writes.",
    )
