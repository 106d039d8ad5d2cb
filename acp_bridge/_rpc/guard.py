"""What a client on the network may ask for. Closed by default.

A parameter that the table here does not class is refused, and a test fails until it is classed.
So whoever adds one has to say whether it names a directory or widens an agent's rights.
"""

import enum
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from anyio.to_thread import run_sync

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.snapshot import Snapshot, queue_key, read_record
from acp_bridge._model.types import ProviderSession
from acp_bridge._service.call import Effect
from acp_bridge._service.methods import METHODS
from acp_bridge._service.sessions import Sessions
from acp_bridge._session.archive import snapshot_in
from acp_bridge._session.arguments import PathLike
from acp_bridge._session.read_only import check_options, check_policy, check_writes
from acp_bridge._session.state import OpenSession

Placed = TypeVar("Placed", bound=Snapshot | ProviderSession)


class Meaning(enum.Enum):
    PLAIN = enum.auto()
    """Names no directory and widens no right."""
    SESSION = enum.auto()
    """A stored session, whose directories must be under a root."""
    DIRECTORY = enum.auto()
    DIRECTORIES = enum.auto()
    SNAPSHOT = enum.auto()
    ARCHIVE = enum.auto()
    PROVIDER = enum.auto()
    POLICY = enum.auto()
    OPTIONS = enum.auto()
    """May choose a mode."""
    WRITE = enum.auto()
    """Has the bridge change the session's directory, or a provider's home."""
    HOOK = enum.auto()
    """Would tie a session to one client."""


def _table(rows: Mapping[Any, str]) -> dict[str, Any]:
    return {name: key for key, names in rows.items() for name in names.split()}


MEANINGS: dict[str, Meaning] = _table(
    {
        Meaning.PLAIN: "adopt after at budget checkpoints commands content force fork history "
        "interrupt keep_transcript key limit model name on_elicitation on_lost output "
        "question_id rebind replace transcript turn_id wait",
        Meaning.WRITE: "files purge",
        Meaning.SESSION: "id_or_name session_id",
        Meaning.DIRECTORY: "cwd",
        Meaning.DIRECTORIES: "additional_dirs",
        Meaning.SNAPSHOT: "snapshot",
        Meaning.ARCHIVE: "data",
        Meaning.PROVIDER: "provider",
        Meaning.POLICY: "permissions",
        Meaning.OPTIONS: "config_id config_options value",
        Meaning.HOOK: "on_change",
    }
)


class Roots:
    """The directories under which sessions may work."""

    def __init__(self, roots: Sequence[PathLike]) -> None:
        if isinstance(roots, str | os.PathLike) or not roots:
            raise BridgeError("invalid_argument", "roots must list at least one directory.")
        self._roots = [Path(os.path.realpath(os.path.expanduser(root))) for root in roots]
        for given, root in zip(map(str, roots), self._roots, strict=True):
            if not given or not root.is_dir():
                message = f"The root {quote(given)} is not a directory. Create it, or give another."
                raise BridgeError("invalid_argument", message)

    async def resolve(self, given: str) -> str:
        """A client's path without its links. A relative one starts from the first root."""
        if not given or "\0" in given:
            return given  # for the core to refuse in its own words
        real = await run_sync(lambda: self._inside(self._roots[0] / os.path.expanduser(given)))
        if real is None:
            raise self._outside(f"The directory {quote(given)}")
        return real

    async def check(self, record: Snapshot, what: str) -> None:
        if not await self.only_inside([record]):
            raise self._outside(f"A directory of {what}")

    async def only_inside(self, found: Sequence[Placed]) -> list[Placed]:
        def is_inside(each: Placed) -> bool:
            others = each.additional_dirs if isinstance(each, Snapshot) else ()
            return all(path and self._inside(path) for path in (each.cwd, *others))

        return await run_sync(lambda: list(filter(is_inside, found)))

    def _inside(self, path: PathLike) -> str | None:
        try:
            real = os.path.realpath(path)
            if real != os.path.realpath(real):  # behind a loop, links are left unresolved
                return None
        except (OSError, ValueError):
            return None
        return real if any(map(Path(real).is_relative_to, self._roots)) else None

    def _outside(self, what: str) -> BridgeError:
        roots = ", ".join(quote(str(root)) for root in self._roots)
        return BridgeError(
            "forbidden",
            f"{what} is outside this server's roots, once links are resolved. Use one under "
            f"{roots}, or start the server with another --root.",
        )


class Guard:
    """Checks one request: `admit` before it is queued, and `check_session` when it starts."""

    def __init__(
        self, sessions: Sessions, roots: Roots, method: str, named: dict[str, Any]
    ) -> None:
        unclassed = [name for name in named if name not in MEANINGS]
        if unclassed:
            message = f"{quote(unclassed[0])} is not served over HTTP. Use Python or stdio."
            raise BridgeError("forbidden", message)
        self.queue_key: str | None = None
        """Once admitted, that of the stored session that the request is for."""
        self._sessions = sessions
        self._roots = roots
        self._method = method
        self._named = dict(named)

    async def admit(self) -> dict[str, Any]:
        """The arguments to go on with: directories are resolved, so what was checked is used."""
        named = self._named
        for name, value in named.items():
            match MEANINGS[name] if value else Meaning.PLAIN:
                case Meaning.SESSION:
                    self.queue_key = await self._check_stored(value)
                case Meaning.DIRECTORY:
                    named[name] = await self._roots.resolve(value)
                case Meaning.DIRECTORIES:
                    named[name] = [await self._roots.resolve(path) for path in value]
                case Meaning.PROVIDER if not isinstance(value, str):
                    raise BridgeError(
                        "forbidden",
                        "Over HTTP a provider goes by its name. Define it in the server's config.",
                    )
                case Meaning.POLICY:
                    check_policy(value)
                case Meaning.WRITE:
                    check_writes(name)
                case Meaning.HOOK:
                    raise BridgeError(
                        "unsupported",
                        f"{name} would tie the session to one client. Over HTTP, call snapshot.",
                    )
        if "snapshot" in named:
            await self._check_record(read_record(named["snapshot"], "The snapshot"), "the snapshot")
        elif "data" in named:
            await self._check_record(await run_sync(snapshot_in, named["data"]), "the archive")
        elif named.get("provider"):
            check_options(self._options(), self._sessions.providers.get(named["provider"]), None)
        return named

    def check_session(self, session: OpenSession) -> None:
        """What depends on the requests ahead of this one."""
        record, runtime = session.record, session.runtime
        if not self._named.get("provider"):
            check_options(self._options(), record.provider, runtime.offer)
        if METHODS[self._method].effect is Effect.STARTS:
            check_policy(session.policy)
            check_options(record.snapshot.config_options, record.provider, runtime.offer)

    async def _check_stored(self, key: str) -> str | None:
        """Returns the key of the session's queue, if there is such a session."""
        record = await self._sessions.peek(key)
        if not record:
            return None
        await self._roots.check(record, f"session {quote(key)}")
        return self._sessions.restoring.get(key) or queue_key(record)

    async def _check_record(self, record: Snapshot, what: str) -> None:
        """One from outside. Its id may be a stored session's, whose transcript it would get."""
        self.queue_key = await self._check_stored(record.id)
        cwd = self._named.get("cwd") or record.cwd
        await self._roots.check(record.model_copy(update={"cwd": cwd}), what)
        provider = self._sessions.providers.get(self._named.get("provider") or record.provider)
        check_options(record.config_options, provider, None)

    def _options(self) -> Mapping[str, Any]:
        if self._method == "set_config_option":
            return {self._named["config_id"]: self._named["value"]}
        options = self._named.get("config_options")
        return options if isinstance(options, Mapping) else {}
