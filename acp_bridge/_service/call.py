"""One call of a method: its place in its session's order, and the host that carries it out."""

import enum
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Timeouts
from acp_bridge._runner.output import Sink
from acp_bridge._service.other_hosts import (
    HolderGone,
    NoServer,
    NotCarriedOut,
    PassedOn,
    SessionGone,
)
from acp_bridge._service.sessions import Sessions
from acp_bridge._session.read_only import read_only
from acp_bridge._session.scheduler import Kind, Request, current_request
from acp_bridge._session.state import OpenSession, closed_error
from acp_bridge._store.errors import LiveElsewhere

T = TypeVar("T")

Work = Callable[[OpenSession], Awaitable[T]]


class Where(enum.Enum):
    """Who carries a method out while its session is live in another host."""

    HERE = enum.auto()
    """This host, which needs only the store. To delete or replace a session for an HTTP client, it
    first has the holder suspend it."""
    HOLDER = enum.auto()
    """The host that has the session, for any caller."""
    SERVER = enum.auto()
    """The same, but only from one HTTP server to another."""


class Effect(enum.Enum):
    PLAIN = enum.auto()
    STARTS = enum.auto()
    """Sets the agent to work under the session's policy and mode. Refused during a drain."""
    WAITS = enum.auto()
    """Only waits, so it is dropped when its client hangs up."""
    UNBLOCKS = enum.auto()
    """Lets other calls end, so it is let in when no more may wait."""


class IfSlow(enum.Enum):
    """What becomes of a call's place here while the holder is slow to answer it.

    Until then the call keeps its place, so that a quick one is in order with all that run here.
    A slow one may be waiting for a turn, which a `cancel` behind it must be able to end.
    """

    LEAVE = enum.auto()
    """Later calls go on to the holder, which has them in order."""
    LET_PASS = enum.auto()
    """Only status calls go on, since the call has more to do here."""
    STAY = enum.auto()
    """For a call that waits for no turn, or that has no place."""


class Method(NamedTuple):
    """A row of the method table."""

    run: Callable[..., Awaitable[Any]]
    """Is given the `Call` and the arguments, and takes the call's place before it first waits."""
    place: Kind
    where: Where
    effect: Effect = Effect.PLAIN
    repeatable: bool = False
    """Whether it is sent again if the holder dies while carrying it out."""
    has_text: bool = False
    """Whether it carries conversation, which `keep_transcript=False` keeps out of the store."""
    passed_on: Callable[..., Awaitable[Any]] | None = None
    """What the holder runs in the place of `run`, if the arguments are checked before they go."""


@dataclass(frozen=True)
class Caller:
    """What a face adds to a call. The defaults are Python's."""

    params: dict[str, Any] | None = None
    """The request of an HTTP client, for the replica that has the session."""
    is_replica: bool = False
    """Whether another replica passed it on, so that the result goes through the store."""
    check: Callable[[OpenSession], None] = lambda session: None
    """Is told which session a key meant, and may raise to refuse the call."""
    sink: Callable[[str], Sink] = lambda session_id: Sink()
    """Given the session's id, where the events of a `prompt` go."""
    on_use: Callable[[OpenSession], None] = lambda session: None
    """Is told of each session that the call has made, opened or found."""

    @property
    def is_http(self) -> bool:
        return self.params is not None


class WrongQueue(Exception):
    """A call has found that its id now means a session that is queued under another key.

    Faces look the key up on arrival, so this takes a restore in between that gave it a new name.
    """

    def __init__(self, queue_key: str) -> None:
        self.queue_key = queue_key


class InDoubt(BridgeError):
    """The `session_busy` for a call that was passed on, and may have taken effect."""


@dataclass(frozen=True)
class Call:
    sessions: Sessions
    name: str
    method: Method
    target: OpenSession | str
    """A key means the session that has it when the call's turn comes. Earlier calls may still
    delete, create or fork a session of that name. It is empty for a method that has no session."""
    queue_key: str
    caller: Caller

    @property
    def key(self) -> str:
        return self.target if isinstance(self.target, str) else self.target.record.id

    def check_open(self) -> None:
        if isinstance(self.target, OpenSession):
            self.target.check_open()

    def check_queue(self, queue_key: str) -> None:
        """Call it on finding the session, before anything is done to it."""
        if queue_key != self.queue_key:
            raise WrongQueue(queue_key)

    def place(self, work: Work[T], kind: Kind | None = None, **options: Any) -> Request[T]:
        """Queue `work` as the table says, or as `kind`. `options` are the scheduler's."""
        kind = kind or self.method.place

        async def run() -> T:
            session = await self.session()
            current_request().subject = session
            if kind not in (Kind.READ, Kind.STATUS):
                session.runtime.set_busy()
            return await work(session)

        self.check_open()
        return self.sessions.scheduler.submit(kind, run, self.queue_key, **options)

    async def run(self, work: Work[T], **options: Any) -> T:
        """Carry out `work` in its place, or else have the session's holder carry the call out."""
        return await self.place(self.or_at_server(work), **options).result()

    async def session(self) -> OpenSession:
        """The session that the call is for. Call it from the call's place."""
        if isinstance(self.target, OpenSession):
            self.target.check_open()
            return self.target
        if not self.caller.is_http:
            self.sessions.check_not_closed(self.target)
        session = await self.sessions.load(self.target)
        self.check_queue(session.queue_key)
        if self.caller.is_http and session.record.access.closed:
            raise closed_error(self.target)
        self.caller.check(session)
        return self.opened(session)

    async def find(self) -> OpenSession:
        """For a call that has no place in the order. It waits only for its session to open."""
        session = self.sessions.opened(self.key) if isinstance(self.target, str) else self.target
        is_known = session and (session.record.held or not self.caller.is_http)
        if session and is_known and not session.closing:
            return await self.session()
        return await self.place(_itself, Kind.STATUS).result()

    def opened(self, session: OpenSession) -> OpenSession:
        """The call has made, opened or found this session."""
        if not self.caller.is_http:
            self.sessions.keep(session)
        self.caller.on_use(session)
        return session

    def or_at_server(self, work: Work[T]) -> Work[T]:
        """`work`, unless an HTTP client's call must go to the replica that has the session."""

        async def here_or_there(session: OpenSession) -> T:
            return await self.at_server(session.record.id, lambda: work(session))

        return here_or_there if self.method.where is Where.SERVER else work

    async def at_server(
        self, session_id: str, here: Callable[[], Awaitable[T]], if_slow: IfSlow = IfSlow.LEAVE
    ) -> T:
        """Run `here`, unless the call is an HTTP client's and another replica has the session.

        If the holder is no server, `here` is run all the same, and may be `session_busy`.
        """

        async def unless_live_elsewhere() -> T:
            await self.sessions.store.check_unleased(session_id)
            return await here()

        if self.caller.params is None:
            return await here()
        try:
            return await self.at_holder(
                session_id, unless_live_elsewhere, self.caller.params, if_slow
            )
        except NoServer:
            return await here()

    async def at_holder(
        self,
        session_id: str,
        here: Callable[[], Awaitable[T]],
        arguments: dict[str, Any],
        if_slow: IfSlow = IfSlow.LEAVE,
    ) -> T:
        """Run `here`. If it meets another host's lease, that host is given the JSON `arguments`."""
        session = self.sessions.opened(session_id)
        is_private = bool(session and not session.record.snapshot.keep_transcript)
        while True:
            try:
                return await here()
            except LiveElsewhere as error:
                if error.prompt_sent or (self.method.has_text and is_private):
                    raise
            try:
                result: T = await self._send(session_id, session, arguments, if_slow)
                return result
            except HolderGone:
                if not self.method.repeatable:
                    raise _in_doubt(f"The host that had session {session_id} stopped") from None
            except SessionGone:
                # A turn is safe to repeat only by its row, which has gone with the session.
                if not self.method.repeatable or self.method.effect is Effect.STARTS:
                    raise _in_doubt(f"Session {session_id} was deleted or replaced") from None
            except NotCarriedOut:
                if session:
                    await session.record.refresh()  # It may have been closed or deleted.
            if if_slow is IfSlow.LEAVE and current_request().has_left:
                raise _lost_its_place(session_id)

    def sent_as(self, name: str, **changes: Any) -> "Call":
        """This call as the holder is to see it. `changes` are fields of `Method`."""
        return replace(self, name=name, method=self.method._replace(**changes))

    async def _send(
        self,
        session_id: str,
        session: OpenSession | None,
        arguments: dict[str, Any],
        if_slow: IfSlow,
    ) -> Any:
        scheduler = self.sessions.scheduler
        passed = PassedOn(self.name, arguments, self.caller.is_http, read_only.get())
        timeouts = session.record.provider.timeouts if session else Timeouts()

        def give_way() -> None:
            if if_slow is IfSlow.LEAVE:
                scheduler.leave()
            elif if_slow is IfSlow.LET_PASS:
                until_answered.enter_context(scheduler.held_up())

        with ExitStack() as until_answered:
            try:
                return await self.sessions.other_hosts.send(session_id, passed, timeouts, give_way)
            except NoServer:
                # The call would now run here. Without its place, only a status call can do so.
                has_left = if_slow is IfSlow.LEAVE and current_request().has_left
                if has_left and self.method.place is not Kind.STATUS:
                    raise NotCarriedOut from None
                raise


def _lost_its_place(session_id: str) -> BridgeError:
    """Later calls have gone on, so to carry it out now would be out of order."""
    message = f"The host that had session {session_id} did not answer this call. Try again."
    return BridgeError("session_busy", message, retryable=True)


async def _itself(session: OpenSession) -> OpenSession:
    return session


def _in_doubt(what_happened: str) -> BridgeError:
    message = f"{what_happened} during this call, which may or may not have taken effect."
    return InDoubt("session_busy", message, retryable=True)
