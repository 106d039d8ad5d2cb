"""Checking what a caller gives to create, open, restore and fork."""

import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from anyio.to_thread import run_sync

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.snapshot import OnLost, Rebind, Snapshot
from acp_bridge._model.types import ElicitationCallback, Permissions
from acp_bridge._model.values import check_id
from acp_bridge._tools.function import Tool

PathLike = str | os.PathLike[str]
OnChange = Callable[[Snapshot], Awaitable[object] | object]

_POLICIES = (None, "deny", "read", "write", "all", "ask")


@dataclass(frozen=True)
class Callbacks:
    """What a caller attaches to a session. None of it is stored."""

    permissions: Permissions | None = None
    on_change: OnChange | None = None
    on_elicitation: ElicitationCallback | None = None
    tools: tuple[Tool, ...] | None = None

    def __post_init__(self) -> None:
        if not callable(self.permissions) and self.permissions not in _POLICIES:
            raise BridgeError(
                "invalid_argument",
                f'permissions cannot be {quote(self.permissions)}. Give "deny", "read", "write", '
                '"all", "ask" or a function.',
            )
        for name in ("on_change", "on_elicitation"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise BridgeError("invalid_argument", f"{name} must be a function.")

    def over(self, earlier: "Callbacks") -> "Callbacks":
        """These, and the earlier ones where these have None."""
        return replace(earlier, **{name: v for name, v in vars(self).items() if v is not None})


def check_key(id_or_name: str) -> str:
    return check_id(id_or_name, "A session's id or name")


def check_limit(limit: object) -> int | None:
    if limit is None or (type(limit) is int and limit > 0):
        return limit
    raise BridgeError("invalid_argument", "limit must be a whole number above 0, or None.")


def check_name(name: str | None) -> str | None:
    return None if name is None else check_id(name, "A session's name")


def check_on_lost(on_lost: OnLost, keep_transcript: bool) -> OnLost:
    if on_lost not in ("raise", "transcript"):
        message = f'on_lost cannot be {quote(on_lost)}. Give "raise" or "transcript".'
        raise BridgeError("invalid_argument", message)
    if on_lost == "transcript" and not keep_transcript:
        raise BridgeError("invalid_argument", 'on_lost="transcript" needs keep_transcript=True.')
    return on_lost


def check_rebind(rebind: Rebind) -> Rebind:
    if isinstance(rebind, str) and rebind != "same_identity":  # or a typo would skip the check
        message = f'rebind cannot be {quote(rebind)}. Give True, False or "same_identity".'
        raise BridgeError("invalid_argument", message)
    return rebind


async def check_additional_dirs(paths: Sequence[PathLike]) -> tuple[str, ...]:
    if isinstance(paths, str) or not isinstance(paths, Sequence):
        raise BridgeError("invalid_argument", "additional_dirs must be a list of directories.")
    return tuple(
        dict.fromkeys([await check_cwd(path, "The additional directory") for path in paths])
    )


async def check_cwd(cwd: PathLike, what: str = "cwd") -> str:
    path = os.fspath(cwd) if isinstance(cwd, os.PathLike) else cwd
    if not isinstance(path, str) or not path or "\0" in path:
        raise BridgeError("invalid_argument", f"{what} must be the path of a directory.")
    try:
        real = await run_sync(lambda: os.path.realpath(os.path.expanduser(path), strict=True))
    except (OSError, ValueError):
        real = None
    if not real or not await run_sync(os.path.isdir, real):
        message = f"{what} {quote(path)} is not a directory. Create it, or give another."
        raise BridgeError("invalid_argument", message)
    if real != real.encode(errors="replace").decode():
        raise BridgeError("invalid_argument", f"{what} {quote(real)} is not valid text. Rename it.")
    return real
