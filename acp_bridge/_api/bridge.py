"""`Bridge`: owns the sessions, their tasks and their processes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Annotated, Any, Self

import anyio
from pydantic import AfterValidator, Field

from acp_bridge._api.session import Session, state_of
from acp_bridge._model import snapshot as steps
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import OnLost, Rebind, Snapshot, read_record
from acp_bridge._model.types import (
    ElicitationCallback,
    Limits,
    Message,
    Permissions,
    ProviderSession,
)
from acp_bridge._model.values import Input, check_id
from acp_bridge._providers.install import may_install
from acp_bridge._providers.modes import unasking
from acp_bridge._providers.registry import Registry
from acp_bridge._runner.change import Options, RequestedChange
from acp_bridge._runner.host import Host
from acp_bridge._runner.pool import Pool
from acp_bridge._runner.spares import Spares
from acp_bridge._service.manager import Manager
from acp_bridge._session.arguments import (
    Callbacks,
    OnChange,
    PathLike,
    check_key,
    check_name,
    check_on_lost,
    check_rebind,
)
from acp_bridge._session.scheduler import not_open
from acp_bridge._store import open_store
from acp_bridge._store.leases import Leases
from acp_bridge._tools.function import Tools, check_tools
from acp_bridge._transport.trace import Trace
from acp_bridge._transport.watchdog import Watchdog
from acp_bridge._util.jobs import Job, in_background


def _usable(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError("cannot contain NUL")
    return Path(os.path.expanduser(path))


_Path = Annotated[Path, AfterValidator(_usable)]


class _Settings(Input, title="Bridge"):
    state_dir: _Path | None
    store: str | None = Field(repr=False)
    lease_seconds: Annotated[float, Field(ge=1, le=3600, strict=True)]
    persist: bool
    max_live: Annotated[int, Field(gt=0, strict=True)] | None
    suspend_after: Annotated[float, Field(gt=0, strict=True)] | None
    spares: Mapping[str, Annotated[int, Field(ge=0, le=100, strict=True)]]
    limits: Limits
    install: bool
    trace: _Path | None


class _Messages(Input, title="restore_session"):
    transcript: Sequence[Message] | None


class _Page(Input, title="list_sessions"):
    limit: Annotated[int, Field(gt=0, strict=True)] | None


class Bridge:
    """Use it as `async with Bridge() as bridge`, entered and left in one task.

    Args:
        state_dir: Where sessions are kept. Default: $ACP_BRIDGE_STATE_DIR, or the user's.
        store: A postgresql:// URL, for sessions that machines share. It wins over `state_dir`.
        lease_seconds: On PostgreSQL, how long a host that has died keeps its sessions from others.
        persist: False keeps sessions in memory only.
        providers: Added to the built-in ones, or in their place if the names match.
        max_live: The most processes at once. The least recently used idle one makes room.
        suspend_after: Seconds of idleness after which a session's process is ended.
        spares: How many processes to keep started for later sessions, by provider name.
        limits: How much is taken from a provider.
        install: False, like $ACP_BRIDGE_NO_INSTALL, forbids installing a missing provider.
        trace: A file to which every message is added as JSON Lines, with secrets masked.
    """

    def __init__(
        self,
        *,
        state_dir: PathLike | None = None,
        store: str | None = None,
        lease_seconds: float = 30,
        persist: bool = True,
        providers: Sequence[Provider] = (),
        max_live: int | None = None,
        suspend_after: float | None = None,
        spares: Mapping[str, int] | None = None,
        limits: Limits | None = None,
        install: bool = True,
        trace: PathLike | None = None,
    ) -> None:
        given: dict[str, Any] = {"state_dir": state_dir, "trace": trace}
        self._settings = _Settings(
            store=store,
            lease_seconds=lease_seconds,
            persist=persist,
            max_live=max_live,
            suspend_after=suspend_after,
            spares={} if spares is None else spares,
            limits=limits or Limits(),
            install=may_install(install),
            **given,
        )
        self._providers = Registry(providers)
        self._spares = [(self._providers.get(name), n) for name, n in self._settings.spares.items()]
        self._manager: Manager | None = None
        self._hidden: list[Path] = []

    async def __aenter__(self) -> Self:
        if self._manager:
            raise BridgeError("invalid_argument", "This bridge is open already. Make another.")
        settings = self._settings
        self._store = open_store(
            settings.state_dir, settings.persist, settings.store, settings.lease_seconds
        )
        self._trace = trace = await Trace.open(settings.trace) if settings.trace else None
        self._tasks = tasks = await anyio.create_task_group().__aenter__()
        self._host = host = Host(
            tasks=tasks,
            limits=settings.limits,
            pool=Pool(settings.max_live),
            starting=anyio.Semaphore(max(4, os.cpu_count() or 1)),
            suspend_after=settings.suspend_after,
            may_install=settings.install,
            watchdog=Watchdog(),
            trace=trace,
            hidden=[path.absolute() for path in (*self._hidden, *_own_files(settings))],
        )
        if trace:
            in_background(tasks, trace.run)
        host.spares.update({p.name: Spares(host, p, count) for p, count in self._spares if count})
        leases = Leases(self._store)
        chores = host.watchdog.keep_alive, self._store.run, leases.run
        self._chores = [in_background(tasks, chore) for chore in chores]
        self._manager = Manager(host, self._store, leases, self._providers)
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        manager, self._manager = manager_of(self), None
        # The task group never sees the body's exception, so it cannot wrap it in a group.
        shutdown = Job(lambda: self._shut_down(manager)).start(self._tasks)
        try:
            await self._tasks.__aexit__(None, None, None)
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
        additional_dirs: Sequence[PathLike] = (),
        adopt: str | None = None,
        keep_transcript: bool = True,
        on_lost: OnLost = "raise",
        permissions: Permissions | None = None,
        on_change: OnChange | None = None,
        on_elicitation: ElicitationCallback | None = None,
        tools: Tools | None = None,
    ) -> Session:
        """Save a new session. Starts nothing. `adopt` is the id of one that the provider has.

        With `on_lost="transcript"`, a conversation that the provider loses goes on from that.
        """
        owner = self._providers.get(provider)
        change = RequestedChange.initial(model, config_options)
        callbacks = Callbacks(permissions, on_change, on_elicitation, check_tools(tools))
        adopt = None if adopt is None else check_id(adopt, "adopt")
        draft = steps.created(owner, check_name(name), adopt, bool(keep_transcript))
        draft = steps.changed(draft, on_lost=check_on_lost(on_lost, keep_transcript))
        draft = change.applied_to(draft, owner)
        return await manager_of(self).create(draft, cwd, additional_dirs, owner, callbacks)

    async def open_session(
        self,
        id_or_name: str,
        *,
        provider: str | Provider | None = None,
        cwd: PathLike | None = None,
        rebind: Rebind = False,
        permissions: Permissions | None = None,
        on_change: OnChange | None = None,
        on_elicitation: ElicitationCallback | None = None,
        tools: Tools | None = None,
    ) -> Session:
        """The stored session; the same object if it is open already. Starts nothing."""
        given = None if provider is None else self._providers.get(provider)
        callbacks = Callbacks(permissions, on_change, on_elicitation, check_tools(tools))
        key, rebind = check_key(id_or_name), check_rebind(rebind)
        return await manager_of(self).open(key, given, cwd, rebind, callbacks)

    async def restore_session(
        self,
        snapshot: Snapshot | Mapping[str, Any] | str | bytes,
        *,
        provider: str | Provider | None = None,
        cwd: PathLike | None = None,
        name: str | None = None,
        rebind: Rebind = False,
        replace: bool = False,
        fork: bool = False,
        transcript: Sequence[Message] | None = None,
        permissions: Permissions | None = None,
        on_change: OnChange | None = None,
        on_elicitation: ElicitationCallback | None = None,
        tools: Tools | None = None,
    ) -> Session:
        """Bring back a snapshot, or its JSON. Starts nothing.

        An id that exists is refused, unless `replace` overwrites it or `fork` makes a new one.
        """
        saved = read_record(snapshot, "The snapshot")
        callbacks = Callbacks(permissions, on_change, on_elicitation, check_tools(tools))
        messages = _Messages(transcript=transcript).transcript
        if replace and fork:
            raise BridgeError("invalid_argument", "Give replace=True or fork=True, not both.")
        draft, owner = self._draft(saved, provider, name, rebind, fork)
        return await manager_of(self).restore(
            saved, draft, cwd, messages, owner, callbacks, overwrite=replace
        )

    async def import_session(
        self,
        data: bytes,
        *,
        provider: str | Provider | None = None,
        cwd: PathLike | None = None,
        name: str | None = None,
        rebind: Rebind = False,
        replace: bool = False,
        permissions: Permissions | None = None,
        on_change: OnChange | None = None,
        on_elicitation: ElicitationCallback | None = None,
        tools: Tools | None = None,
    ) -> Session:
        """Bring back what `Session.export` gave, with its conversation. Starts nothing.

        An id that exists is refused, unless `replace` overwrites it. A mode that does not ask
        is dropped, unless `permissions` is "write" or "all".
        """
        from acp_bridge._session.archive import snapshot_in  # zipfile is slow to import

        saved = snapshot_in(data)
        callbacks = Callbacks(permissions, on_change, on_elicitation, check_tools(tools))
        draft, owner = self._draft(saved, provider, name, rebind, fork=False)
        # Whoever made the archive must not decide what the agent may do here.
        dropped = (
            {} if permissions in ("write", "all") else unasking(draft.config_options, owner, None)
        )
        draft = RequestedChange.initial(None, dict.fromkeys(dropped)).applied_to(draft, owner)
        session = await manager_of(self).restore(
            saved, draft, cwd, None, owner, callbacks, overwrite=replace, archive=data
        )
        for config_id, value in dropped.items():
            state_of(session).runtime.warn(
                f"The archive's {quote(value)} for {quote(config_id)} was dropped, since the agent "
                'would act without asking. Choose it again, or import with permissions="write".'
            )
        return session

    async def list_sessions(
        self, *, limit: int | None = None, after: str | None = None
    ) -> list[Snapshot]:
        """The stored sessions, oldest first. A damaged record is left out, with a warning.

        To page through them, give a `limit`, and then the id of the last one seen as `after`.
        """
        after = None if after is None else check_id(after, "after")
        return await manager_of(self).records(after, _Page(limit=limit).limit)

    async def provider_sessions(
        self, provider: str | Provider, *, cwd: PathLike | None = None
    ) -> list[ProviderSession]:
        """The provider's own conversations, in `cwd` or anywhere. Starts it for a moment."""
        return await manager_of(self).provider_sessions(self._providers.get(provider), cwd)

    async def delete_session(self, id_or_name: str) -> None:
        """Close a session after the turns already asked for, and forget its record and transcript.

        The provider's own files stay.
        """
        await manager_of(self).delete(check_key(id_or_name))

    def _draft(
        self,
        saved: Snapshot,
        provider: str | Provider | None,
        name: str | None,
        rebind: Rebind,
        fork: bool,
    ) -> tuple[Snapshot, Provider]:
        """What the caller's arguments make of a record that comes back, and its provider."""
        given = None if provider is None else self._providers.get(provider)
        rebind = check_rebind(rebind)
        owner = self._providers.to_open(saved.provider, saved.owner, given, None, bool(rebind))
        if rebind == "same_identity":
            steps.check_identity(saved, owner)
        draft = steps.moved(saved, owner if rebind else None, None)
        draft = steps.forked(draft, owner, steps.new_id(), None) if fork else draft
        return steps.changed(draft, name=check_name(name) or draft.name), owner

    async def _shut_down(self, manager: Manager) -> None:
        for spares in self._host.spares.values():
            spares.dismiss()
        try:
            await manager.shut_down()
        finally:
            for spares in self._host.spares.values():
                await spares.wait_for_ending()
            if self._trace:
                self._trace.close()
            for chore in self._chores:
                await chore.stop()
            await self._store.close()


def _own_files(settings: _Settings) -> list[Path]:
    """The usual store and config file count too, whichever this bridge uses."""
    from platformdirs import user_config_path, user_state_path

    files = [user_config_path("acp-bridge"), user_state_path("acp-bridge")]
    named = [os.environ.get("ACP_BRIDGE_CONFIG"), os.environ.get("ACP_BRIDGE_STATE_DIR")]
    for path in filter(None, [settings.state_dir, settings.trace, *named]):
        files.append(Path(os.path.expanduser(path)))
    return files


def hide_from_agents(bridge: Bridge, path: Path) -> None:
    """For a face that has files of its own. Call it before the bridge is opened."""
    bridge._hidden.append(path)  # noqa: SLF001


def manager_of(bridge: Bridge) -> Manager:
    """For the other faces. Raises unless the bridge is open."""
    if not (manager := bridge._manager):  # noqa: SLF001
        raise not_open()
    return manager
