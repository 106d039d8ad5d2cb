"""Which permission policy holds for the turn that is running."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Offered, PermissionRequest, Permissions
from acp_bridge._providers.modes import unasking
from acp_bridge._providers.setup import Rights
from acp_bridge._runner.change import Options
from acp_bridge._runner.requests import passes_read, pick_option
from acp_bridge._session.read_only import read_only
from acp_bridge._store.rows import PolicyName
from acp_bridge._util.jobs import maybe_await

Cap = PolicyName
"""The policy of a caller on another host, which its turn must also satisfy."""
Asker = Callable[[Any], Awaitable[Any]]


@dataclass(frozen=True)
class Ask:
    """A callback whose questions go to the log. `direct` takes those of unsubmitted turns."""

    direct: Asker | None = None

    def __call__(self, request: Any) -> Any:
        return self.direct(request) if self.direct else None


@dataclass(frozen=True)
class ReadsOnly:
    """A callback that is asked only about what "read" would grant."""

    judge: Asker

    async def __call__(self, request: PermissionRequest) -> Any:
        return await self.judge(request) if passes_read(request) else False


def rights_of(policy: Permissions) -> Rights:
    if policy == "write" or policy == "all":
        return policy
    if policy in ("deny", "read") or isinstance(policy, ReadsOnly) or read_only.get():
        return "read"
    return "ask"


def check_modes(
    options: Options, provider: Provider, offered: Offered | None, policy: Permissions | None
) -> None:
    """A caller who said "deny" or "read" must not be overruled by a mode."""
    if policy not in ("deny", "read"):
        return
    for config_id, value in unasking(options, provider, offered).items():
        raise BridgeError(
            "forbidden",
            f"With {quote(value)} for {quote(config_id)}, {provider.name} may act without asking, "
            f'which permissions="{policy}" does not allow. Clear the choice with None, or give '
            'permissions="write".',
            remedy="clear_choice",
        )


def cap_of(policy: Permissions) -> Cap:
    """A callback cannot be asked from another host, and might have refused anything."""
    if isinstance(policy, Ask):
        return "ask"
    return "deny" if callable(policy) else policy


def gives_more(policy: Permissions, cap: Cap) -> bool:
    """Whether a turn under `policy` may do what a caller with this cap may not."""
    widening = ["deny", "read", "ask", "write", "all"]
    if callable(policy):
        policy = "read" if isinstance(policy, ReadsOnly) else "ask"
    return widening.index(policy) > widening.index(cap)


def resolved(callback: Any, ask: Asker, *, submitted: bool) -> Any:
    if callback == "ask" or (isinstance(callback, Ask) and (submitted or not callback.direct)):
        return ask
    return callback


def capped(policy: Permissions, cap: Cap, ask: Asker) -> Permissions:
    """Grants only what both would."""
    limit: Permissions = ask if cap == "ask" else cap
    for wider in ("all", "write"):
        if wider in (policy, limit):
            return limit if policy == wider else policy
    if "deny" in (policy, limit):
        return "deny"
    if policy == limit:
        return policy

    async def both(request: PermissionRequest) -> Any:
        chosen = []
        for judge in (policy, limit):
            verdict: Any = await maybe_await(judge(request)) if callable(judge) else True
            option = pick_option(request.options, verdict, may_allow_always=False)
            chosen.append(option)
            if not (option and option.kind.startswith("allow")):
                return verdict
        # A standing grant from one of them would let later calls past the other.
        return verdict if chosen[0] == chosen[1] else True

    return ReadsOnly(both) if "read" in (policy, limit) else both
