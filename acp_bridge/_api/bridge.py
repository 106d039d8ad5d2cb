"""`Bridge`: owns the sessions, their tasks and their processes."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Annotated, Any, Self

import anyio
from pydantic import AfterValidator, Field

from acp_bridge._api.session import Session, hooks_of, session_for
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import OnLost, Rebind, Snapshot, could_be_id, new_id
from acp_bridge._model.types import (
    ElicitationCallback,
    Limits,
    Message,
    Permissions,
    ProviderSession,
)
from acp_bridge._model.values import Input
from acp_bridge._providers.install import may_install
from acp_bridge._providers.registry import Registry
from acp_bridge._runner.change import Options
from acp_bridge._runner.host import Host
from acp_bridge._runner.pool import Pool
from acp_bridge._runner.spares import Spares
from acp_bridge._service.lifecycle import replaced_id
from acp_bridge._service.methods import call_to, carry_out, dispatch
from acp_bridge._service.sessions import HttpServer, Sessions
from acp_bridge._session.arguments import (
    OnChange,
    PathLike,
    check_key,
)
from acp_bridge._store import open_store, state_directory
from acp_bridge._store.leases import Leases
from acp_bridge._tools.function import Tools
from acp_bridge._transport.trace import Trace
from acp_bridge._transport.watchdog import Watchdog
from acp_bridge._util.jobs import Job, in_background
from acp_bridge._util.threads import off_loop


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
        self._sessions: Sessions | None = None
        self._server = HttpServer()
        self._hidden: list[Path] = []

    async def __aenter__(self) -> Self:
        if self._sessions:
            raise BridgeError("invalid_argument", "This bridge is open already. Make another.")
        settings = self._settings
        self._store = open_store(
            settings.state_dir, settings.persist, settings.store, settings.lease_seconds
        )
        self._trace = trace = await Trace.open(settings.trace) if settings.trace else None
        checkpoints = _checkpoint_directory(settings)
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
            hidden=[p.absolute() for p in (*self._hidden, *_own_files(settings), checkpoints)],
            checkpoints=checkpoints,
        )
        if trace:
            in_background(tasks, trace.run)
        host.spares.update({p.name: Spares(host, p, count) for p, count in self._spares if count})
        leases = Leases(self._store)
        chores = host.watchdog.keep_alive, self._store.run, leases.run
        self._chores = [in_background(tasks, chore) for chore in chores]
        self._sessions = Sessions(
            host, self._store, leases, self._providers, self._server, carry_out
        )
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        sessions, self._sessions = sessions_of(self), None
        # The task group never sees the body's exception, so it cannot wrap it in a group.
        shutdown = Job(lambda: self._shut_down(sessions)).start(self._tasks)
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
        checkpoints: bool = False,
        on_lost: OnLost = "raise",
        permissions: Permissions | None = None,
        on_change: OnChange | None = None,
        on_elicitation: ElicitationCallback | None = None,
        tools: Tools | None = None,
    ) -> Session:
        """Save a new session. Starts nothing. `adopt` is the id of one that the provider has.

        With `on_lost="transcript"`, a conversation that the provider loses goes on from that.
        With `checkpoints`, what each turn changes in `cwd` is kept, to be shown or put back.
        """
        hooks = hooks_of(permissions, on_change, on_elicitation, tools)
        return await self._open(
            "create_session",
            provider=provider,
            cwd=cwd,
            name=name,
            model=model,
            config_options=config_options,
            additional_dirs=additional_dirs,
            adopt=adopt,
            keep_transcript=keep_transcript,
            checkpoints=checkpoints,
            on_lost=on_lost,
            hooks=hooks,
        )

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
        hooks = hooks_of(permissions, on_change, on_elicitation, tools)
        return await self._open(
            "open_session",
            check_key(id_or_name),
            provider=provider,
            cwd=cwd,
            rebind=rebind,
            hooks=hooks,
        )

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
        hooks = hooks_of(permissions, on_change, on_elicitation, tools)
        return await self._open(
            "restore_session",
            snapshot=snapshot,
            provider=provider,
            cwd=cwd,
            name=name,
            rebind=rebind,
            replace=replace,
            fork=fork,
            transcript=transcript,
            hooks=hooks,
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
        hooks = hooks_of(permissions, on_change, on_elicitation, tools)
        return await self._open(
            "import_session",
            data=data,
            provider=provider,
            cwd=cwd,
            name=name,
            rebind=rebind,
            replace=replace,
            hooks=hooks,
        )

    async def list_sessions(
        self, *, limit: int | None = None, after: str | None = None
    ) -> list[Snapshot]:
        """The stored sessions, oldest first. A damaged record is left out, with a warning.

        To page through them, give a `limit`, and then the id of the last one seen as `after`.
        """
        return list(await self._call("list_sessions", limit=limit, after=after))

    async def provider_sessions(
        self, provider: str | Provider, *, cwd: PathLike | None = None
    ) -> list[ProviderSession]:
        """The provider's own conversations, in `cwd` or anywhere. Starts it for a moment."""
        return list(await self._call("provider_sessions", provider=provider, cwd=cwd))

    async def delete_session(self, id_or_name: str, purge: bool = False) -> None:
        """Close a session after the turns already asked for, and forget its record and history.

        With `purge`, its conversations are also deleted from the providers' homes on this machine,
        other than one that another session still needs.
        """
        await self._call("delete_session", check_key(id_or_name), purge=purge)

    async def _call(self, method: str, key: str = "", /, **arguments: Any) -> Any:
        sessions, key = sessions_of(self), key or replaced_id(arguments)
        queue_key, name = None, arguments.get("name")
        # The id of a session that is not open takes a look-up, and later calls that may be for
        # that session wait for it. A name needs none, since it is its own queue's key.
        if not (sessions.opened(key) or (isinstance(name, str) and sessions.opened(name))):
            async with sessions.own_arrivals:
                queue_key = await sessions.look_up_queue_key(key) if could_be_id(key) else None
        return await dispatch(call_to(sessions, method, key, queue_key=queue_key), **arguments)

    async def _open(self, method: str, key: str = "", /, **arguments: Any) -> Session:
        return session_for(sessions_of(self), await self._call(method, key, **arguments))

    async def _shut_down(self, sessions: Sessions) -> None:
        for spares in self._host.spares.values():
            spares.dismiss()
        try:
            await sessions.shut_down()
        finally:
            for spares in self._host.spares.values():
                await spares.wait_for_ending()
            if self._trace:
                self._trace.close()
            for chore in self._chores:
                await chore.stop()
            await self._store.close()
            if not self._settings.persist:
                await off_loop(partial(shutil.rmtree, self._host.checkpoints, ignore_errors=True))


def _checkpoint_directory(settings: _Settings) -> Path:
    """It is made when it is first needed."""
    if settings.persist:
        return state_directory(settings.state_dir) / "checkpoints"
    return Path(tempfile.gettempdir(), f"acp-bridge-checkpoints-{new_id()}")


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


def http_server_of(bridge: Bridge) -> HttpServer:
    """For the HTTP face to fill in. The bridge need not be open."""
    return bridge._server  # noqa: SLF001


def sessions_of(bridge: Bridge) -> Sessions:
    """For the other faces. Raises unless the bridge is open."""
    sessions = bridge._sessions  # noqa: SLF001
    if not sessions:
        raise BridgeError("session_closed", "The bridge is not open. Use it inside `async with`.")
    return sessions
