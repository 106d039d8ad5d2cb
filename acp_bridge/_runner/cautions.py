"""What the caller should know of an agent that the bridge cannot put right. No I/O."""

from collections.abc import Collection, Iterable

from acp_bridge._acp.agent import Agent, parse_version
from acp_bridge._model.errors import quote
from acp_bridge._model.traits import Traits
from acp_bridge._model.types import Offered, Permissions
from acp_bridge._providers.profile import Profile
from acp_bridge.events import Notice, ToolCall

_EDITS = ("edit", "delete", "move")


def acted_unasked(
    name: str,
    calls: Iterable[ToolCall],
    denied: Collection[ToolCall],
    *,
    policy: Permissions,
    traits: Traits,
    offered: Offered,
) -> Notice | None:
    """One warning for all of a turn's edits and commands that the policy would have refused."""
    if policy not in ("deny", "read"):
        return None
    mode = offered.option("mode")
    is_careful = not mode or mode.current in (*traits.asking_modes, "plan")
    kinds = _EDITS if traits.safe_commands_unasked and is_careful else (*_EDITS, "execute")
    asked = {call.id for call in denied}  # a refusal may be reported as a completed call
    done = [call for call in calls if call.status == "completed" or call.exit_code is not None]
    unasked = [call for call in done if call.tool_kind in kinds and call.id not in asked]
    if not unasked:
        return None
    others = f" and {len(unasked) - 1} more" if unasked[1:] else ""
    text = (
        f"{name} completed {quote(unasked[0].title or unasked[0].tool_kind)}{others} without "
        f'asking, which permissions="{policy}" would have refused. Check its mode and its own '
        "permission rules, or run `acp-bridge verify`."
    )
    return Notice(severity="warning", text=text)


def untested_version(agent: Agent, profile: Profile) -> Notice | None:
    if not (profile.tested and agent.version):
        return None
    oldest, newest = profile.tested
    if parse_version(oldest) <= agent.version <= parse_version(newest):
        return None
    tested = oldest if oldest == newest else f"{oldest} to {newest}"
    return Notice(
        text=f"{agent.provider} is version {'.'.join(map(str, agent.version))}, and the bridge is "
        f"tested with {tested}. Check it with `acp-bridge verify`."
    )
