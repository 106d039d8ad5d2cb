"""One ACP conversation with one child process, from its first line to its exit."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import anyio
from anyio.abc import TaskGroup

from acp_bridge._acp.calls import CallReader
from acp_bridge._acp.failures import AUTH_REQUIRED, METHOD_NOT_FOUND, classify, printable
from acp_bridge._acp.fast_lane import EventListener, FastLane
from acp_bridge._acp.questions import Question, read_question
from acp_bridge._acp.settings import Settings
from acp_bridge._acp.stderr import StderrLog
from acp_bridge._acp.updates import Tools, translate
from acp_bridge._acp.wire import Decoder
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Limits, Option, OptionValue
from acp_bridge._model.values import dig
from acp_bridge._transport.framing import Line
from acp_bridge._transport.peer import Call, Peer, Tap
from acp_bridge._transport.process import Child
from acp_bridge._transport.writer import Writer
from acp_bridge._util.secrets import Secrets
from acp_bridge._util.waiting import Timeout
from acp_bridge.events import ContextUsage, Notice, Unknown

logger = logging.getLogger("acp_bridge")

_LAST_WORDS_SECONDS = 0.5  # a process outside our reach may hold the pipes open for ever


class Listener(EventListener, Protocol):
    def on_question(self, request_id: str | int, question: Question) -> None: ...
    def on_withdrawn(self, request_id: Any) -> None: ...
    async def after_read(self, size: int) -> None: ...
    def on_ending(self) -> None:
        """The process is on its way out: stop holding its output back."""


class Client:
    """Owns the wire to one process, and what the agent has said of its session.

    Its `tasks` are to be cancelled once `run` has returned.
    """

    session_id: str | None
    _listener: Listener

    def __init__(
        self,
        name: str,
        child: Child,
        tasks: TaskGroup,
        *,
        limits: Limits,
        secrets: Secrets,
        reader: CallReader | None = None,
        login_hint: str,
        login_prompt: bytes | None,
        tap: Tap | None,
    ) -> None:
        self.name = name
        self.child = child
        self.secrets = secrets
        self.settings = Settings()
        self.tools = Tools(reader, limits.turn_bytes)
        self.last_method = ""
        self.open = True
        self._cost: tuple[float, str | None] | None = None
        self._timeout = Timeout(math.inf)
        self._tasks = tasks
        self._writer = Writer(child.stdin, tasks, self.end)
        self.peer = Peer(self, self._writer, limits.message_bytes, tap)
        self.decode = Decoder(limits.nesting, self.on_noise).decode
        self.follow(None)
        self._login_hint = login_hint
        self._login_prompt = login_prompt
        self._stderr_limit = limits.stderr_bytes
        self._stderr = bytearray()
        self._fault: BridgeError | None = None
        self._until_ending = anyio.CancelScope()

    def end(self) -> None:
        """Begin to end the process; `run` returns once it has gone."""
        self.open = False
        self._until_ending.cancel()

    def blame(self, error: BridgeError) -> None:
        """What the calls that get no reply raise."""
        self._fault = self._fault or error

    def follow(self, session_id: str | None) -> None:
        """Updates for any other session are not this one's output."""
        self.session_id = session_id
        self._fast_lane = FastLane(session_id, self.tools, self._note_cost)

    def take_cost(self) -> tuple[float, str | None] | None:
        """The provider's running total and its currency, if stated since the last call."""
        cost, self._cost = self._cost, None
        return cost

    @contextmanager
    def within(self, timeout: Timeout) -> Iterator[None]:
        """The calls made in the block raise TimeoutError once they have used up `timeout`."""
        before, self._timeout = self._timeout, timeout
        try:
            yield
        finally:
            self._timeout = before

    async def run(self, listener: Listener, grace: float) -> None:
        """Move messages until the process exits, breaks the protocol, or is told to `end`."""
        self._listener = listener
        read = anyio.Event()
        try:
            self._tasks.start_soon(self._read, read)
            draining = self._tasks.start_soon(self._drain_stderr)
            with self._until_ending:  # a grandchild may keep stdout open, so its end proves nothing
                await self.child.wait()
            self.end()
            self._listener.on_ending()
            await self.child.end(grace, ask=self._writer.close)
            with anyio.move_on_after(_LAST_WORDS_SECONDS):
                await read.wait()
                await draining.wait()
        finally:
            self.end()
            self.peer.abandon()

    async def call(self, method: str, params: dict[str, Any]) -> Any:
        """A request's result. The caller sets the deadline, with `within`."""
        self.last_method, done = method, anyio.Event()

        def on_done() -> None:
            # Here and not after the wait, so that an update behind the reply has the last word.
            self.settings.absorb(dig(call.reply, "result"))
            done.set()

        call = Call()
        call.on_done(on_done)
        self.peer.request(method, params, call)
        await self._timeout.wait(done)
        return self.result(call)

    async def set(self, option: Option, value: OptionValue) -> None:
        method, params = self.settings.request(option, value)
        try:
            with self.settings.change(option, value):
                await self.call(method, {"sessionId": self.session_id, **params})
        except BridgeError as error:
            if error.code != METHOD_NOT_FOUND or not self.settings.try_older(option):
                raise
            await self.set(option, value)

    def result(self, call: Call) -> Any:
        """Raises if the call failed. The error has a `code` only if the provider answered."""
        if call.reply is None:
            raise self._fault or self.crash()
        if (error := call.reply.get("error")) is not None:
            raise self.failure(error)
        return call.reply.get("result")

    def failure(self, error: Any) -> BridgeError:
        return classify(self.name, self.secrets.mask_json(error), self._login_hint)

    @property
    def stderr_tail(self) -> str:
        """The end of stderr, and of noise on stdout, as the close of a message."""
        text = self.secrets.mask(self._stderr.decode(errors="replace"))
        if len(self._stderr) > self._stderr_limit + self.secrets.longest:
            text = text[self.secrets.longest :]  # the cut may have left half a secret
        tail = self.secrets.mask(printable(text))[-self._stderr_limit :].strip()
        return f"\nIts last output:\n{tail}" if tail else ""

    def take(self, lines: Iterable[Line]) -> Iterator[Line]:
        return self._fast_lane.take(lines, self._listener)

    def on_notification(self, method: str, params: Any) -> None:
        if method == "session/update" and type(params) is dict:
            update, session_id = params.get("update"), params.get("sessionId")
            if session_id != self.session_id and self.session_id and session_id:
                data = {"id": session_id, "update": update}
                self._listener.on_event(Unknown(name="other_session", data=data))
            elif event := translate(update, self.tools, self.settings):
                if type(event) is ContextUsage:
                    self._note_cost(event)
                self._listener.on_event(event)
        elif method == "$/cancel_request":
            self._listener.on_withdrawn(dig(params, "requestId"))
        else:
            self._listener.on_event(Unknown(name=str(method), data=params))

    def _note_cost(self, usage: ContextUsage) -> None:
        if not (cost := (usage.model_extra or {}).get("cost")):
            return
        if type(amount := dig(cost, "amount")) in (int, float) and 0 <= amount < 1e15:
            self._cost = amount, str(dig(cost, "currency") or "") or None

    def on_request(self, request_id: str | int, method: str, params: Any) -> None:
        if not self.open:
            return
        respond = partial(self.peer.respond, request_id)
        if question := read_question(method, params, self.tools, respond):
            self._listener.on_question(request_id, question)
        else:
            self.peer.refuse(request_id, METHOD_NOT_FOUND, "Method not found")

    async def after_read(self, size: int) -> None:
        await self._listener.after_read(size)

    async def _read(self, done: anyio.Event) -> None:
        try:
            await self.peer.read(self.child.stdout)
        except BridgeError as error:
            self._fault = BridgeError(
                error.kind, f"{self.name} sent too much. {error}", remedy=error.remedy
            )
        except Exception as error:  # no provider's output may take the host down
            logger.error("Reading from %s failed with %s", self.name, type(error).__name__)
            said = printable(self.secrets.mask(str(error))[:500])
            message = f"{self.name} sent something unreadable: {said}\nRecord a wire trace."
            self._fault = BridgeError("provider_error", message, remedy="record_trace")
        if self._fault and not self.peer.waiting:  # no call will raise it
            self._listener.on_event(Notice(severity="error", text=str(self._fault)))
        done.set()
        self.end()
        async for _ in self.child.stdout:  # blocked in a write, it would not see its input close
            pass

    async def _drain_stderr(self) -> None:
        log = StderrLog(f"{self.name} (pid {self.child.pid})")
        try:
            async for data in self.child.stderr:
                self._keep(data)
                log.write(data, self.secrets)
        finally:
            log.write(b"\n", self.secrets)

    def on_noise(self, line: bytes) -> None:
        self._keep(line + b"\n")
        if self._login_prompt and self._login_prompt in line:
            self._fault = self.failure(
                {"code": AUTH_REQUIRED, "message": "It asked for a new login."}
            )
            self.end()

    def _keep(self, output: bytes) -> None:
        self._stderr += output
        del self._stderr[: -(self._stderr_limit + self.secrets.longest + 1)]

    def crash(self) -> BridgeError:
        what = f"ended with {self.child.exit_status}"
        if self.child.forced:
            what = "lost its connection to the bridge, and was stopped"
        return BridgeError(
            "provider_crashed",
            f"{self.name} {what}. The next prompt starts it again.{self.stderr_tail}",
            retryable=True,
        )
