"""Which permission policy holds for the turn that is running."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from acp_bridge._agent.requests import passes_read, pick_option
from acp_bridge._jobs import maybe_await
from acp_bridge._types import PermissionRequest, Permissions

Cap = Literal["deny", "read", "all", "ask"]
"""The policy of a caller on another host, which its turn must also satisfy."""
Asker = Callable[[Any], Awaitable[Any]]


@dataclass(frozen=True)
class Ask:
    """A callback whose questions go to the log. `direct` takes those of unsubmitted turns."""

    direct: Asker | None = None

    def __call__(self, request: Any) -> Any:
        return self.direct(request) if self.direct else None


def cap_of(policy: Permissions | None) -> Cap:
    """A callback cannot be asked from another host, and might have refused anything."""
    if isinstance(policy, Ask):
        return "ask"
    return "deny" if callable(policy) else policy or "read"


def resolved(callback: Any, ask: Asker, *, submitted: bool) -> Any:
    if callback == "ask" or (isinstance(callback, Ask) and (submitted or not callback.direct)):
        return ask
    return callback


def capped(policy: Permissions, cap: Cap, ask: Asker) -> Permissions:
    """Grants only what both would."""
    if cap == "all" or policy == "deny" or policy == (ask if cap == "ask" else cap):
        return policy
    if cap == "deny" or policy == "all":
        return ask if cap == "ask" else cap

    async def both(request: PermissionRequest) -> Any:
        if "read" in (policy, cap) and not passes_read(request):
            return False
        chosen = []
        for judge in (policy, ask if cap == "ask" else cap):
            verdict: Any = await maybe_await(judge(request)) if callable(judge) else True
            chosen.append(option := pick_option(request.options, verdict, may_allow_always=False))
            if not (option and option.kind.startswith("allow")):
                return verdict
        # A standing grant from one of them would let later calls past the other.
        return verdict if chosen[0] == chosen[1] else True

    return both
