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
    """Iterate it for the events. A turn that fails raises at the end of them."""

    def __init__(self, twin: AsyncTurn, loop: Loop) -> None:
        self._twin = twin
        self._loop = loop
        self._next_waiting = next_waiting(twin)
        self._ended = False

    @property
    def result(self) -> Result[OutputT]:
        """Available once the events have ended or the `with` block is left."""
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
    """Made by `Bridge`. It may be used from any thread."""

    _twin: AsyncSession

    def __repr__(self) -> str:
        return repr(self._twin)

    @property
    def id(self) -> str:
        return self._twin.id

    @property
    def name(self) -> str | None:
        return self._twin.name

    @property
    def provider(self) -> str:
        """The provider's name."""
        return self._twin.provider

    @property
    def model(self) -> str | None:
        """The chosen model. None leaves it to the provider."""
        return self._twin.model

    @property
    def config_options(self) -> dict[str, OptionValue]:
        """A copy of the chosen options."""
        return self._twin.config_options

    @property
    def agent(self) -> AgentInfo | None:
        """The agent's name, version and capabilities as last seen. Starts nothing."""
        return self._twin.agent

    @property
    def usage(self) -> Usage:
        """The tokens and cost of all its turns and side questions, and the latest context."""
        return self._twin.usage

    @property
    def has_live_session(self) -> bool:
        """Whether a process is running and holds this session. Starts nothing, never blocks."""
        return self._twin.has_live_session

    @property
    def sandbox(self) -> Confinement | None:
        return self._twin.sandbox

    def snapshot(self) -> Snapshot:
        """The record, to keep elsewhere and give to `Bridge.restore_session`."""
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
        """What happens between turns, until the session is closed. Each event is given once."""
        return self._until_closed(self._twin.events())

    def follow(self, after: int = 0) -> Iterator[Entry]:
        """The log's entries after number `after`, and then live ones until the session closes."""
        return self._until_closed(self._twin.follow(after))

    def close(self) -> None:
        """End any turn, the process and this object. The record stays."""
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
    """Open from the moment it is made until `close`, the end of a `with` block, or exit.

    It takes the arguments of `acp_bridge.Bridge`, and may be used from any thread.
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
        """End every session and wait for its process to go. A callback's call does not wait."""
        self._loop.close()
