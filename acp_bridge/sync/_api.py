"""The blocking twins. Each method takes its signature and its docstring from the async one."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    contextmanager,
    suppress,
)
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast
from weakref import WeakValueDictionary

from acp_bridge._api.bridge import Bridge as AsyncBridge
from acp_bridge._api.session import Session as AsyncSession
from acp_bridge._api.turn import Turn as AsyncTurn
from acp_bridge._api.turn import next_waiting
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import AgentInfo, Confinement, OptionValue, OutputT, Result, Usage
from acp_bridge.entries import Entry
from acp_bridge.events import Event
from acp_bridge.sync._callbacks import adapted
from acp_bridge.sync._loop import Loop

P = ParamSpec("P")
T = TypeVar("T")


class _Twin:
    """A blocking object, with the async one that does its work on the bridge's loop."""

    def __init__(self, twin: Any, loop: Loop, sessions: "_Sessions") -> None:
        self._twin = twin
        self._loop = loop
        self._sessions = sessions

    def _call(self, method: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
        loop = self._loop
        args = tuple(adapted(loop, value) for value in args)
        kwargs = {name: adapted(loop, value, name) for name, value in kwargs.items()}

        async def work() -> object:
            result = await method(self._twin, *args, **kwargs)
            if isinstance(result, AsyncSession):  # only the loop touches `_sessions`: no lock
                return self._sessions.setdefault(result, Session(result, loop, self._sessions))
            return result

        return loop.call(work)


def _blocking(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    @wraps(method)
    def call(self: _Twin, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(method, *args, **kwargs)

    return call


def _giving_session(
    method: Callable[Concatenate[Any, P], Awaitable[AsyncSession]],
) -> Callable[Concatenate[Any, P], "Session"]:
    return cast(Any, _blocking(method))  # type: ignore[no-any-return]


def _taking_parameters_of(
    model: Callable[Concatenate[Any, P], object],
) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, P], T]]:
    return wraps(model)


def _typed_as_stream(
    model: Callable[Concatenate[Any, P], AbstractAsyncContextManager[AsyncTurn[T]]],
    function: Callable[..., Any],
) -> "Callable[Concatenate[Any, P], AbstractContextManager[Turn[T]]]":
    return wraps(model)(function)


class Turn(Generic[OutputT]):
    """A running turn, which `Session.stream` gives. Iterate over it with `for`, for its events.

    A turn that fails raises its error after its last event. If you read slowly, the agent is held
    back.
    """

    def __init__(self, twin: AsyncTurn, loop: Loop) -> None:
        self._twin = twin
        self._loop = loop
        self._next_waiting = next_waiting(twin)
        self._ended = False

    @property
    def result(self) -> Result[OutputT]:
        """The turn's `Result`, once the events have ended or the `with` block is left.

        Raises:
            BridgeError: `session_busy` while the turn is running, or the error of a turn that
                failed.
        """
        return self._twin.result

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            return self._next_waiting()  # without a hop to the loop
        except IndexError:
            if self._ended:
                raise StopIteration from None
        if (event := self._loop.call(self._wait_for_next)) is None:
            raise StopIteration
        return event

    async def _wait_for_next(self) -> Event | None:
        try:
            return await anext(self._twin)
        except Exception as error:
            self._ended = True
            if isinstance(error, StopAsyncIteration):
                return None
            raise


class Session(_Twin):
    """A session whose methods block. It has every member of `acp_bridge.Session`.

    Get one from a blocking `Bridge`, and use it from any thread. `stream` is a plain context
    manager, and `events` and `follow` are plain iterators. The properties and `snapshot` never
    block.

    If several threads prompt one session, their turns queue, and `cancel` from any thread ends the
    running one. A thread that prompts, forks or switches a session whose stream it has not read to
    the end gets `session_busy`, as it would wait for itself.
    """

    _twin: AsyncSession

    def __repr__(self) -> str:
        return repr(self._twin)

    @property
    def id(self) -> str:
        """The session's id, which never changes."""
        return self._twin.id

    @property
    def name(self) -> str | None:
        """The name that the session was given, or None."""
        return self._twin.name

    @property
    def provider(self) -> str:
        """The name of the session's provider."""
        return self._twin.provider

    @property
    def model(self) -> str | None:
        """The chosen model's id, or None if the choice is left to the agent."""
        return self._twin.model

    @property
    def config_options(self) -> dict[str, OptionValue]:
        """A copy of the chosen options, by id. The agent's own defaults are not in it."""
        return self._twin.config_options

    @property
    def agent(self) -> AgentInfo | None:
        """What the agent last said of itself. None until it has started."""
        return self._twin.agent

    @property
    def usage(self) -> Usage:
        """The total tokens and cost of the session's turns and side questions."""
        return self._twin.usage

    @property
    def has_live_session(self) -> bool:
        """Whether a process of this bridge is running and holds the session."""
        return self._twin.has_live_session

    @property
    def sandbox(self) -> Confinement | None:
        """The sandbox that holds the live process. None if there is no process, or no sandbox."""
        return self._twin.sandbox

    def snapshot(self) -> Snapshot:
        """Return the session's record, without its history.

        Returns:
            A value that you can keep elsewhere, and give to `Bridge.restore_session`.
        """
        return self._twin.snapshot()

    transcript = _blocking(AsyncSession.transcript)
    history = _blocking(AsyncSession.history)
    diff = _blocking(AsyncSession.diff)
    rewind = _blocking(AsyncSession.rewind)
    export = _blocking(AsyncSession.export)
    offered = _blocking(AsyncSession.offered)
    memory_usage = _blocking(AsyncSession.memory_usage)
    set_model = _blocking(AsyncSession.set_model)
    set_config_option = _blocking(AsyncSession.set_config_option)
    configure = _blocking(AsyncSession.configure)
    switch_provider = _blocking(AsyncSession.switch_provider)
    prompt = _blocking(AsyncSession.prompt)
    ask = _blocking(AsyncSession.ask)
    steer = _blocking(AsyncSession.steer)
    submit = _blocking(AsyncSession.submit)
    result = _blocking(AsyncSession.result)
    answer = _blocking(AsyncSession.answer)
    cancel = _blocking(AsyncSession.cancel)
    start = _blocking(AsyncSession.start)
    suspend = _blocking(AsyncSession.suspend)
    fork = _giving_session(AsyncSession.fork)

    @contextmanager
    def _stream(self, *args: Any, **kwargs: Any) -> Iterator[Turn]:
        loop, block = self._loop, AsyncExitStack()
        try:
            stream = self._twin.stream(*args, **kwargs)
            yield (turn := Turn(loop.call(lambda: block.enter_async_context(stream)), loop))
            if not turn._ended:  # noqa: SLF001
                loop.call(block.aclose)  # raises the turn's error, which the caller has not had
        finally:
            with suppress(Exception):  # the body's own exception goes before the turn's
                loop.call(block.aclose)

    stream = _typed_as_stream(AsyncSession.stream, _stream)

    def events(self) -> Iterator[Event]:
        """Iterate over the events that belong to no turn, as `acp_bridge.Session.events` does.

        Returns:
            A plain iterator, which gives each event once. It ends when the session or the bridge is
            closed.

        Raises:
            BridgeError: `limit_exceeded` if unread events were dropped. Call it again for the rest.
        """
        return self._until_closed(self._twin.events())

    def follow(self, after: int = 0) -> Iterator[Entry]:
        """Iterate over the log's saved and live entries, as `acp_bridge.Session.follow` does.

        Args:
            after: The `seq` of the last entry that you have handled. 0 starts from the first.

        Returns:
            A plain iterator, which ends when the session or the bridge is closed.

        Raises:
            BridgeError: `limit_exceeded` if those entries are no longer kept, with the number to go
                on from in `data["after"]`.
        """
        return self._until_closed(self._twin.follow(after))

    def close(self) -> None:
        """End any turn, the process and this object now.

        Unfinished and later calls raise `session_closed`. The session stays in the store, and
        `Bridge.open_session` opens it again.
        """
        with self._unless_closed():
            self._loop.call(self._twin.close)

    def _until_closed(self, items: AsyncIterator[T]) -> Iterator[T]:
        def take() -> T | None:
            with self._unless_closed():
                return self._loop.call(lambda: anext(items, None))
            return None

        return iter(take, None)

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        """For calls that the bridge's closing has made needless."""
        try:
            yield
        except BridgeError:
            if not self._loop.closed:
                raise


_Sessions = WeakValueDictionary[AsyncSession, Session]


class Bridge(_Twin):
    """A bridge whose methods block. It has the arguments and methods of `acp_bridge.Bridge`.

    It is open as soon as it is made, so `with` is optional. It stays open until `close`, the end of
    its `with` block or the interpreter's exit, even if nothing refers to it.

    Threads:
        Each bridge runs an event loop in one thread of its own. Any thread may call the bridge and
        its sessions, and all get the same `Session` object for an id. A call from a running asyncio
        or trio loop works, and blocks that loop until it returns. A call after `os.fork()` raises
        `session_closed`, so make the bridge in the worker process.

    Ctrl-C:
        Ctrl-C cancels the call that the main thread is waiting in, waits for it to stop, and raises
        `KeyboardInterrupt`. In `prompt`, or on its way out of a `stream` block, it cancels the
        turn, and the session can be prompted again. Other threads' turns go on.

    Callbacks:
        `permissions`, `on_change` and `on_elicitation` are plain functions, and may block. They run
        in worker threads, any number at once, with a copy of the context variables of the call that
        caused them. An exception fails that call only, and `SystemExit` arrives as `RuntimeError`.
        `create_session` says which calls they may make.

        A thread cannot be interrupted. When a turn is cancelled, or `on_change` outlasts
        `Timeouts.call`, the callback runs on and its answer is ignored. So give your own waits a
        deadline. An `async def` callback runs on the bridge's loop, where a blocking call to the
        bridge is `invalid_argument`.

        A provider's `around_process` may be a plain context manager here, as well as an async one.
        One worker thread enters it before each process starts, and leaves it after that process has
        ended.

    Example:
        ```python
        from concurrent.futures import ThreadPoolExecutor

        from acp_bridge.sync import Bridge

        with Bridge(persist=False) as bridge, ThreadPoolExecutor() as threads:
            sessions = [bridge.create_session("fake", cwd=".") for _ in range(2)]
            for result in threads.map(lambda session: session.prompt("Hello"), sessions):
                assert result.text == "fake-small heard: Hello"
        ```
    """

    @_taking_parameters_of(AsyncBridge.__init__)
    def __init__(self, **settings: Any) -> None:
        loop = Loop()
        twin = AsyncBridge(**{name: adapted(loop, v, name) for name, v in settings.items()})
        super().__init__(twin, loop, WeakValueDictionary())
        loop.open(twin)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    create_session = _giving_session(AsyncBridge.create_session)
    open_session = _giving_session(AsyncBridge.open_session)
    restore_session = _giving_session(AsyncBridge.restore_session)
    import_session = _giving_session(AsyncBridge.import_session)
    list_sessions = _blocking(AsyncBridge.list_sessions)
    provider_sessions = _blocking(AsyncBridge.provider_sessions)
    delete_session = _blocking(AsyncBridge.delete_session)

    def close(self) -> None:
        """End every session, and return when every agent's process has gone.

        Calls under way and later ones raise `session_closed`. It may be called again, from several
        threads at once, and from a signal handler. From a callback it begins the closing and
        returns at once.

        Python 3.12 starts no thread during exit. There, call it yourself if `on_change` must see
        the end of a running turn.
        """
        self._loop.close()
