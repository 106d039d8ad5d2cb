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
    """The owner of a program's sessions, and of their agents' processes.

    Use it as `async with Bridge() as bridge`, under asyncio or trio, and enter and leave it in one
    task. Leaving ends every turn and process. An exception from the block comes out as it is, and
    never in an exception group. For the same API without `await`, use `acp_bridge.sync.Bridge`.

    Creating or opening a session starts nothing: its process starts when a prompt needs it. A call
    that is cancelled after it has begun to write to the store still takes effect.

    Args:
        state_dir: The directory of the SQLite store and the checkpoints. Keep it on a local disk.
            The default is `$ACP_BRIDGE_STATE_DIR`, or else your user's state directory, which is
            `~/.local/state/acp-bridge` on Linux.
        store: A `postgresql://` URL, for sessions that several machines share. It takes the place
            of the SQLite store, and needs the `postgres` extra.
        lease_seconds: On PostgreSQL, how long a host that has died keeps its sessions from the
            others. It may be from 1 to 3,600.
        persist: False keeps sessions in memory only, whatever `state_dir` and `store` say.
        providers: Your own providers. One that has a built-in provider's name replaces it.
        max_live: The most agent processes at once, or None for no limit. At the limit, the least
            recently used idle session is suspended. If none is idle, prompts wait for a slot, in
            order and with no deadline. A call that would otherwise wait for itself, such as a fork,
            borrows a slot.
        suspend_after: The seconds of idleness after which a session's process is ended. With None
            it runs until the session is suspended or closed.
        spares: How many processes to keep started for later sessions, by provider name, as in
            `{"codex": 1}`.
        limits: How much the bridge takes from an agent, and keeps. Deadlines are in each provider's
            `timeouts`.
        install: Whether a missing agent may be installed with npm. Setting `$ACP_BRIDGE_NO_INSTALL`
            forbids that too.
        trace: A file to which every ACP message is added as JSON Lines, with keys masked.

    Raises:
        BridgeError: `invalid_argument` for a bad setting. Each method raises `session_closed`
            unless the bridge is open.

    Example:
        ```python
        import asyncio

        from acp_bridge import Bridge


        async def main():
            async with Bridge(persist=False) as bridge:
                session = await bridge.create_session("fake", cwd=".", model="fake-large")
                result = await session.prompt("Hello")
                assert result.text == "fake-large heard: Hello"


        asyncio.run(main())
        ```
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
        """Save a new session and return it, without starting its agent.

        The model and options are checked when the agent starts. The policy, the callbacks and the
        tools are never saved, so give them again when you open, restore, import or fork the
        session.

        Args:
            provider: A provider's name, such as `"claude"`, or a `Provider`.
            cwd: The folder in which the agent works. It must exist.
            name: A name to open the session by. No other session in the store may have it.
            model: The id of a model. None leaves the choice to the agent.
            config_options: Options by id, as in `{"effort": "high"}`.
            additional_dirs: Further directories that the agent may work in. They are saved, and go
                to every later process and fork. One that has gone by then is left out, with a
                notice. An agent that takes none is `unsupported` when it starts.
            adopt: The id of a conversation that the agent already has, to go on with it.
                `provider_sessions` lists them.
            keep_transcript: False stores no text of any turn. There is then no transcript to hand
                over: a resume or a fork that would need it fails, and a switch warns that it starts
                without the conversation.
            checkpoints: Whether to keep what each turn changes in the folder, for `Result.changes`,
                `Session.diff` and `Session.rewind`. It needs Linux or macOS, and `git` on `PATH`.
            on_lost: What a prompt does if the agent has lost a conversation in which it had
                answered. With `"raise"` it fails as `conversation_lost`, and the session is
                untouched. With `"transcript"` it goes on in a new conversation that is given the
                transcript, and has a notice and a `HistoryHandedOver` event. With no transcript
                yet, that fails too.
            permissions: The policy. `"read"`, the default, grants reads and searches in the folder,
                and `"deny"` grants nothing. `"write"` grants everything, in a sandbox that keeps
                changes inside the folder, and `"all"` does so with no sandbox. `"ask"` puts each
                question in the log, for `Session.answer`. A callback is given each
                `PermissionRequest`, and returns True to allow the call once, False to refuse it, or
                the id or kind of one of the request's options.
            on_change: A callback that is given each new `Snapshot`, before any prompt that depends
                on it, and after every turn. If it raises, or outlasts `Timeouts.call`, the change
                is undone.
            on_elicitation: A callback that is given an `Elicitation` when the agent asks for a form
                to be filled in. It returns the values as a dict, or None to decline.
            tools: Functions of yours that the agent may call. They need the `http` extra.

        Returns:
            The session, which is not live yet.

        Raises:
            BridgeError: `session_exists` if the name is taken. `invalid_argument` for an unknown
                provider, a missing directory, or a function that cannot be a tool. `forbidden` for
                a mode that does not ask, if the policy given is `"read"` or `"deny"`.

        Callbacks:
            A callback is a plain or an async function. A plain one runs on the event loop, so it
            must not block, except in the blocking API. It runs with the context variables of its
            prompt. If it raises, that turn alone fails, with that exception.

            A callback may use other sessions freely. On its own session it may `submit`, and a
            change of model or option is deferred. `prompt`, `stream`, `fork`, `rewind`,
            `switch_provider`, `export`, `start` and `suspend` would wait for the callback's own
            turn, so they raise `session_busy`. The same holds for tasks that the callback starts,
            until the turn is over. A change is refused too from `on_change`, and while a switch
            that would undo it is waiting.

        How the model sees your tools:
            The model is shown a function's name, its docstring and a schema of its parameters. A
            name has at most 47 ASCII characters. Each parameter needs a type, and may be described
            with `Annotated[int, Field(description=...)]`. A tuple is shown as an array of a fixed
            length, which every model's API takes, and is still checked item by item. Arguments that
            `functools.partial` has fixed are hidden, and you may give the partial a `__name__` and
            a `__doc__` of its own.

            A string or an `Image` that the function returns goes to the model as it is, and any
            other value as JSON. Wrong arguments get an error that names them, and the function is
            not called. An exception is logged, its type and message become the tool's error, and
            the turn goes on. In that message the provider's keys, the secrets in your environment
            and passwords in URLs are masked. Nothing is masked in what a function returns.

        How your tools run:
            Tools run in your process, outside the sandbox. `"read"`, `"write"` and `"all"` grant
            every call, and `"deny"` refuses it. A callback or `"ask"` is asked about each call,
            with `is_host_tool` set, even if the agent does not ask. When an agent that you added
            asks about one, `is_host_tool` is false and `"read"` refuses the call, so use a callback
            there.

            An async function runs on the bridge's loop, and a plain one in a thread. Both have the
            context of their prompt, and may call what a callback may. Their time does not count as
            the agent's silence, and the agent is told every 5 seconds that the call goes on. Even
            so, codex gives up on a call after 5 minutes, and gemini and qwen after 10.

            A call is cancelled when its turn is cancelled or ends. Nothing can stop a thread, so
            call `anyio.from_thread.check_cancelled()` in a long function. Otherwise it runs on, and
            its result is dropped. Tools outlast a suspend or a crash, and play no part in which
            provider owns the session.

        How the agent reaches your tools:
            Each process gets its own MCP server, `acpbridge`, on a loopback port with a random
            token. Both end with the process. Its limits are these:

            - The agent must reach MCP servers over HTTP, and share the host's loopback.
            - The agent holds the token, so a shell command that you allow can call the tools too.
            - Gemini starts MCP servers only in a trusted folder. One that has `.env` or `.gemini`
              needs `trust_folder=True`, and is otherwise `unsupported`.
            - Gemini 0.47 on Node 26 cannot reach the server with a proxy or `NO_PROXY` set. The
              turn then has a warning notice.

        Example:
            ```python
            from acp_bridge.sync import Bridge

            with Bridge(persist=False) as bridge:
                session = bridge.create_session(
                    "fake",
                    cwd=".",
                    name="notes",
                    config_options={"effort": "high"},
                    permissions=lambda request: request.tool_call.tool_kind == "read",
                )
                assert not session.has_live_session
                assert bridge.open_session("notes") is session
            ```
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
        """Return a stored session, without starting its agent.

        While a session is open, each call gives the same object. It keeps its policy, callbacks and
        tools, except those that you give anew. If the session is live, a new policy, other tools or
        a change in the folder's trust hold from the next turn, which a new process takes.

        A session belongs to the provider that made it. If that provider's agent, `system_prompt`,
        MCP servers' names or `identity` have changed, you must `rebind` it. After a rebind the
        model has the new system prompt. Claude replaces the old one. Any other agent keeps the old
        one in its conversation, so the next prompt brings the new one and says that it takes its
        place.

        Args:
            id_or_name: The session's id or name.
            provider: The provider to run it with. The default is the one whose name the session has
                saved.
            cwd: A new folder for the session, as when the project has moved. Most agents look for a
                conversation only under the folder in which it ran, so the bridge files it under the
                new one. The agent's own terminal then lists it there.
            rebind: True moves the session to a provider that differs from the one that made it.
                `"same_identity"` does so only if `Provider.identity` is unchanged. Use that where
                the system prompt or the servers change often, and tenants must still be kept apart.
            permissions: The policy, or a callback. See `Bridge.create_session` for this and the
                next three.
            on_change: A callback that is given each new `Snapshot`.
            on_elicitation: A callback that fills in the forms which the agent asks for.
            tools: Functions of yours that the agent may call. An empty list removes them.

        Returns:
            The session.

        Raises:
            BridgeError: `session_not_found` if there is no such session. `owner_mismatch` if it
                belongs to another provider, and `invalid_argument` if its provider is not defined.
                `record_damaged` if it cannot be read. `session_busy` if you move a session that is
                live in another host.
        """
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
        """Bring a session back from a snapshot that you kept, without starting its agent.

        A snapshot names the agent's conversation and does not contain it, so that must still be in
        the agent's home. To take it to another machine, use `Session.export`. With `persist=False`
        there are no leases, so give each session to one host at a time.

        Args:
            snapshot: What `Session.snapshot` or `on_change` gave, or the same as a dict or as JSON.
            provider: The provider to run it with. The default is the one that the snapshot names.
            cwd: A folder in place of the snapshot's.
            name: A name in place of the snapshot's.
            rebind: Whether it may move to a provider that differs, as in `open_session`.
            replace: Whether to close and overwrite a stored session that has the same id.
            fork: True restores it under a new id, as a fork. The agent copies the conversation at
                the fork's first start. If the source has moved on by then, the transcript is used
                in its place. When the source is in another store, the bridge has the agent replay
                the copy, and keeps it only if it ends with the transcript's last prompt. So without
                a transcript, call `start()` on the fork before the source's next turn.
            transcript: What `Session.transcript` gave, since a snapshot has none. The default is
                what this store has under the snapshot's id. A turn that needs the transcript and
                lacks it is `conversation_lost`.
            permissions: The policy, or a callback. See `Bridge.create_session` for this and the
                next three.
            on_change: A callback that is given each new `Snapshot`.
            on_elicitation: A callback that fills in the forms which the agent asks for.
            tools: Functions of yours that the agent may call.

        Returns:
            The session. Its `usage` starts from nothing.

        Raises:
            BridgeError: `session_exists` if the id or the name is taken. `record_damaged` if the
                snapshot cannot be read, and `unsupported` if it is from a newer release.
                `owner_mismatch` if it belongs to another provider. `invalid_argument` for both
                `replace` and `fork`.

        Example:
            ```python
            from acp_bridge.sync import Bridge

            with Bridge(persist=False) as bridge:
                session = bridge.create_session("fake", cwd=".", model="fake-large")
                session.prompt("Hello")
                saved, transcript = session.snapshot().model_dump_json(), session.transcript()

            with Bridge(persist=False) as bridge:
                session = bridge.restore_session(saved, transcript=transcript)
                assert session.prompt("Go on").model == "fake-large"
            ```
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
        """Bring a session back from an archive, with its conversation, without starting its agent.

        The session keeps its id. The agent's files wait in the store, and are laid into its home at
        the first start. They get a new conversation id, so an import shares nothing with its
        source, even in the same home. If the archive has none of the agent's files, the import
        warns of that, and the next turn is given the transcript.

        An archive can name only a conversation's files, and none is written through a link. It does
        choose the session's directories, so look at `session.snapshot()` before you prompt one that
        came from someone else. A mode that does not ask is dropped, with a notice, unless
        `permissions` is `"write"` or `"all"`.

        Args:
            data: The bytes that `Session.export` gave.
            provider: The provider to run it with. The default is the one that the archive names.
            cwd: The folder, if it is at another path here. Its files are not in the archive.
            name: A name in place of the archive's.
            rebind: Whether it may move to a provider that differs, as in `open_session`.
            replace: Whether to close and overwrite a stored session that has the same id. The model
                and the history then forget the turns that came after the export.
            permissions: The policy, or a callback. See `Bridge.create_session` for this and the
                next three.
            on_change: A callback that is given each new `Snapshot`.
            on_elicitation: A callback that fills in the forms which the agent asks for.
            tools: Functions of yours that the agent may call.

        Returns:
            The session.

        Raises:
            BridgeError: `session_exists` if the id or the name is taken. `record_damaged` if the
                archive is not whole or names any other file, and then nothing has changed.
                `limit_exceeded` if it unpacks to more than `Limits.conversation_bytes`.
                `owner_mismatch` if it belongs to another provider.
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
        """List the stored sessions, oldest first.

        A damaged record is left out, with a logged warning. It can still be deleted.

        Args:
            limit: The most sessions to return. None returns them all.
            after: For the next page, the id of the last session that you have.

        Returns:
            A `Snapshot` of each session. None of them is opened.
        """
        return list(await self._call("list_sessions", limit=limit, after=after))

    async def provider_sessions(
        self, provider: str | Provider, *, cwd: PathLike | None = None
    ) -> list[ProviderSession]:
        """List the conversations that an agent has in its own home, whoever began them.

        It starts the agent for a moment, even beyond `max_live`. To go on with a conversation, give
        its id to `create_session` as `adopt`.

        Args:
            provider: A provider's name, or a `Provider`.
            cwd: List only this folder's conversations. None lists those of every folder.

        Returns:
            The conversations, as the agent lists them.

        Raises:
            BridgeError: `unsupported` if the agent has no such list, as on gemini.
                `provider_not_installed` or `auth_required` if it cannot start.
        """
        return list(await self._call("provider_sessions", provider=provider, cwd=cwd))

    async def delete_session(self, id_or_name: str, purge: bool = False) -> None:
        """Close a session, and delete all that the store has of it.

        It waits for the turns already asked for. The session's checkpoints go too, and the agent's
        own files stay unless you purge them.

        Args:
            id_or_name: The session's id or name.
            purge: Whether to delete its conversations from the agents' homes on this machine too.
                That covers the present one, even if it was adopted, and those from before a rewind
                or a switch. One that another stored session still needs is kept. Each provider that
                the session ran on must be defined, with the home that it had. If a purge fails, the
                session stays and you can call again.

        Raises:
            BridgeError: `session_not_found` if there is no such session. `session_busy` if it is
                live in another host. `invalid_argument` if a purge needs a provider that is not
                defined.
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
