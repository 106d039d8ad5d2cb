"""`Bridge`: owns the sessions, their tasks and their processes."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Annotated, Any, Self, TypeVar

import anyio
from pydantic import AfterValidator, Field

from acp_bridge._errors import BridgeError
from acp_bridge._providers.identity import digest_of
from acp_bridge._providers.provider import Provider
from acp_bridge._providers.registry import Registry
from acp_bridge._session.callbacks import Callbacks
from acp_bridge._session.choices import Options, Wish, check_id
from acp_bridge._session.directory import Directory
from acp_bridge._session.host import Host
from acp_bridge._session.jobs import Job
from acp_bridge._session.keeper import OnChange
from acp_bridge._session.records import PathLike, check_cwd, check_name, forked, moved, new_id
from acp_bridge._session.session import Session
from acp_bridge._session.slots import Slots
from acp_bridge._store.record import Snapshot, read_record
from acp_bridge._store.store import Store
from acp_bridge._store.tables import Stored, Tables, Transcript
from acp_bridge._transport.trace import Trace
from acp_bridge._transport.watchdog import Watchdog
from acp_bridge._types import ElicitationCallback, Limits, Message, Permissions
from acp_bridge._values import Input

T = TypeVar("T")


def _usable(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError("cannot contain NUL")
    return Path(os.path.expanduser(path))


_Path = Annotated[Path, AfterValidator(_usable)]


class _Settings(Input, title="Bridge"):
    state_dir: _Path | None
    persist: bool
    max_live: Annotated[int, Field(gt=0, strict=True)] | None
    suspend_after: Annotated[float, Field(gt=0, strict=True)] | None
    limits: Limits
    install: bool
    trace: _Path | None


class _Messages(Input, title="restore_session"):
    transcript: Sequence[Message] | None


class Bridge:
    """Use it as `async with Bridge() as bridge`, entered and left in one task.

    Args:
        state_dir: Where sessions are kept. Default: $ACP_BRIDGE_STATE_DIR, or the user's.
        persist: False keeps sessions in memory only.
        providers: Added to the built-in ones, or in their place if the names match.
        max_live: The most processes at once. The least recently used idle one makes room.
        suspend_after: Seconds of idleness after which a session's process is ended.
        limits: How much is taken from a provider.
        install: False, like $ACP_BRIDGE_NO_INSTALL, forbids installing a missing provider.
        trace: A file to which every message is added as JSON Lines, with secrets masked.
    """

    def __init__(
        self,
        *,
        state_dir: PathLike | None = None,
        persist: bool = True,
        providers: Sequence[Provider] = (),
        max_live: int | None = None,
        suspend_after: float | None = None,
        limits: Limits | None = None,
        install: bool = True,
        trace: PathLike | None = None,
    ) -> None:
        given: dict[str, Any] = {"state_dir": state_dir, "trace": trace}
        self._settings = _Settings(
            persist=persist,
            max_live=max_live,
            suspend_after=suspend_after,
            limits=limits or Limits(),
            install=install and os.environ.get("ACP_BRIDGE_NO_INSTALL", "0") in ("", "0"),
            **given,
        )
        self._providers = Registry(providers)
        self._jobs: set[Job[Any]] = set()
        self._is_open = False

    async def __aenter__(self) -> Self:
        if self._is_open:
            raise BridgeError("invalid_argument", "This bridge is open already. Make another.")
        settings = self._settings
        directory = state_directory(settings.state_dir) if settings.persist else None
        trace = await Trace.open(settings.trace) if settings.trace else None
        self._host = Host(
            tasks=await anyio.create_task_group().__aenter__(),
            store=Store(directory),
            providers=self._providers,
            limits=settings.limits,
            slots=Slots(settings.max_live),
            starting=anyio.Semaphore(max(4, os.cpu_count() or 1)),
            suspend_after=settings.suspend_after,
            may_install=settings.install,
            watchdog=Watchdog(),
            trace=trace,
        )
        if trace:
            Job(self._host.tasks, trace.run)
        self._sessions = Directory(self._host)
        self._is_open = True
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._is_open = False
        # The task group never sees the body's exception, so it cannot wrap it in a group.
        shutdown = Job(self._host.tasks, self._shut_down)
        try:
            await self._host.tasks.__aexit__(None, None, None)
        except BaseExceptionGroup as group:  # an interrupt that landed in one of our tasks
            raise group.exceptions[0] from None
        except anyio.get_cancelled_exc_class():
            if not isinstance(exc, Exception):
                raise
        await shutdown.finish()

    async def create_session(
        self,
        provider: str | Provider,
        *,
        cwd: PathLike,
        name: str | None = None,
        model: str | None = None,
        config_options: Options | None = None,
        adopt: str | None = None,
        keep_transcript: bool = True,
        permissions: Permissions | None = None,
        on_change: OnChange | None = None,
        on_elicitation: ElicitationCallback | None = None,
    ) -> Session:
        """Save a new session. Starts nothing. `adopt` is the id of one that the provider has."""
        owner, wish = self._providers.get(provider), Wish.initial(model, config_options)
        callbacks = Callbacks(permissions, on_change, on_elicitation)

        async def create() -> Session:
            record = Snapshot(
                id=new_id(),
                name=check_name(name),
                provider=owner.name,
                owner=digest_of(owner),
                cwd=await check_cwd(cwd),
                provider_session_id=None if adopt is None else check_id(adopt, "adopt"),
                conversation="new" if adopt is None else "established",
                keep_transcript=bool(keep_transcript),
            )
            stored = Stored(wish.applied_to(record, owner))
            return await self._sessions.add(stored, owner, callbacks, Transcript([], adopt is None))

        return await self._run(create)

    async def open_session(
        self,
        id_or_name: str,
        *,
        provider: str | Provider | None = None,
        cwd: PathLike | None = None,
        rebind: bool = False,
        permissions: Permissions | None = None,
        on_change: OnChange | None = None,
        on_elicitation: ElicitationCallback | None = None,
    ) -> Session:
        """The stored session; the same object if it is open already. Starts nothing."""
        check_id(id_or_name, "A session's id or name")
        given = None if provider is None else self._providers.get(provider)
        callbacks = Callbacks(permissions, on_change, on_elicitation)

        async def open_() -> Session:
            new_cwd = None if cwd is None else await check_cwd(cwd)
            return await self._sessions.open(id_or_name, given, new_cwd, rebind, callbacks)

        return await self._run(open_)

    async def restore_session(
        self,
        snapshot: Snapshot | Mapping[str, Any] | str | bytes,
        *,
        provider: str | Provider | None = None,
        cwd: PathLike | None = None,
        name: str | None = None,
        rebind: bool = False,
        replace: bool = False,
        fork: bool = False,
        transcript: Sequence[Message] | None = None,
        permissions: Permissions | None = None,
        on_change: OnChange | None = None,
        on_elicitation: ElicitationCallback | None = None,
    ) -> Session:
        """Bring back a snapshot, or its JSON. Starts nothing.

        An id that exists is refused, unless `replace` overwrites it or `fork` makes a new one.
        """
        saved = read_record(snapshot, "The snapshot")
        given = None if provider is None else self._providers.get(provider)
        callbacks = Callbacks(permissions, on_change, on_elicitation)
        given_messages = _Messages(transcript=transcript).transcript

        if replace and fork:
            raise BridgeError("invalid_argument", "Give replace=True or fork=True, not both.")
        owner = self._providers.to_open(saved.provider, saved.owner, given, None, rebind)

        async def restore() -> Session:
            new_cwd = None if cwd is None else await check_cwd(cwd)
            record = moved(saved, owner if rebind else None, new_cwd)
            record = forked(record, owner, name) if fork else record
            messages, whole = await self._host.store.run(lambda tables: tables.transcript(saved.id))
            if given_messages is not None:
                messages, whole = list(given_messages), True
            record = record._with(
                name=check_name(name) or record.name,
                history_start=min(record.history_start, len(messages)),
            )
            kept = Transcript(messages, whole or (saved.conversation == "new" and not messages))
            return await self._sessions.restore(
                record, owner, callbacks, kept, overwrite=replace, is_news=record != saved
            )

        return await self._run(restore)

    async def list_sessions(self) -> list[Snapshot]:
        """The stored sessions, oldest first. A damaged record is left out, with a warning."""
        return await self._run(lambda: self._host.store.run(Tables.records))

    async def delete_session(self, id_or_name: str) -> None:
        """Close a session and forget its record and transcript. The provider's own files stay."""
        check_id(id_or_name, "A session's id or name")
        await self._run(lambda: self._sessions.delete(id_or_name))

    async def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        if not self._is_open:
            raise _not_open()
        self._jobs.add(job := Job(self._host.tasks, work))
        try:
            return await job.result(_not_open)
        finally:
            self._jobs.discard(job)

    async def _shut_down(self) -> None:
        for job in self._jobs:
            job.cancel()
        try:
            await self._sessions.close_all()
            for job in list(self._jobs):
                await job.done.wait()
            await self._sessions.close_all()  # those that were being made meanwhile
        finally:
            if self._host.trace:
                self._host.trace.close()
            await self._host.store.close()


def state_directory(given: PathLike | None) -> Path:
    if not (given := given or os.environ.get("ACP_BRIDGE_STATE_DIR")):
        from platformdirs import user_state_path

        return user_state_path("acp-bridge")
    try:
        return Path(os.path.expanduser(given)).absolute()
    except FileNotFoundError:
        message = "The current directory is gone. Give the state directory as a full path."
        raise BridgeError("invalid_argument", message) from None


def _not_open() -> BridgeError:
    return BridgeError("session_closed", "The bridge is not open. Use it inside `async with`.")
