"""Where one process's output goes: to the running turn, between turns, or nowhere."""

import contextvars
import logging
from collections.abc import Callable, Iterator
from typing import Any

import anyio
from anyio.abc import TaskGroup

from acp_bridge._acp.client import PERMISSION, Client
from acp_bridge._providers.quirks import Observer, Sifted, Stray
from acp_bridge._session.jobs import Job
from acp_bridge._session.output import Output
from acp_bridge._session.questions import NO_FORM_ANSWER, NO_PERMISSION_ANSWER, Answerer
from acp_bridge._session.queue import Backlog, Signal
from acp_bridge._session.replay import Replay
from acp_bridge._values import dig
from acp_bridge.events import (
    Commands,
    ContextUsage,
    Event,
    Notice,
    OptionsChanged,
    PermissionDecided,
    TextDiscarded,
    ToolCall,
    Unknown,
)

logger = logging.getLogger("acp_bridge")

_LONGEST_SETTLING_SECONDS = 10


def _is_history(event: Event) -> bool:
    if isinstance(event, Unknown):
        return event.name.endswith("_chunk") or event.name == "other_session"
    return not isinstance(event, Notice | Commands | ContextUsage)


class Router:
    def __init__(
        self,
        client: Client,
        observer: Observer,
        backlog: Backlog,
        answerer: Answerer,
        tasks: TaskGroup,
    ) -> None:
        self.turn: Output | None = None
        self.replaying = False
        self.replayed = False
        self.replay: Replay | None = None
        """Where a replay goes, if anything is to be learnt from it."""
        self.on_event: Callable[[Event], None] = self._between_turns
        self.observer = observer
        """Reads what comes between turns, and lasts as long as the process."""
        self.commands: frozenset[str] | None = None
        """The names of the commands that the provider last announced."""
        self._client = client
        self._backlog = backlog
        self._answerer = answerer
        self._tasks = tasks
        self._questions: dict[Job[None], object] = {}
        self._heard = Signal()

    def route_to(self, turn: Output | None) -> None:
        self.turn, self.replaying = turn, False
        self.on_event = turn.on_event if turn else self._between_turns
        if turn:
            turn.unpack = self._unpack

    def _between_turns(self, event: Event) -> None:
        if self.replaying and _is_history(event):
            self.replayed = True
            if self.replay:
                self.replay.add(event)
        elif (sifted := self.observer.sift(event)) is event and type(event) is not Commands:
            self._backlog.put(event)
        else:
            for each in self._unpack(sifted, event):
                if type(each) is not TextDiscarded:
                    self._backlog.put(each)

    def _unpack(self, sifted: Sifted, raw: Event) -> Iterator[Event]:
        """Notes what outlasts a turn, sends strays to the backlog, and yields the rest."""
        settings = self._client.settings
        for event in sifted if isinstance(sifted, list) else [sifted]:
            if isinstance(event, Stray):
                if isinstance(event.event, ToolCall):
                    self._client.tools.calls.pop(event.event.id, None)
                self._backlog.put(event.event)
            elif isinstance(event, OptionsChanged) and event is not raw:
                if (changed := settings.take_in(event.values)) and not settings.changing:
                    yield OptionsChanged(values=changed)
            elif event is not None:
                if isinstance(event, Commands):
                    self.commands = frozenset(command.name for command in event.commands)
                yield event

    async def after_read(self, size: int) -> None:
        self._heard.wake()
        if self.turn:
            await self.turn.after_read(size)

    async def wait_for_quiet(self, seconds: float) -> None:
        """For output that has no end marker: a replay behind its reply, or after a cancel."""
        with anyio.move_on_after(_LONGEST_SETTLING_SECONDS):
            while True:
                with anyio.move_on_after(seconds) as quiet:
                    await self._heard.wait()
                if quiet.cancelled_caught:
                    return

    def on_ending(self) -> None:
        if jobs := self.observer.background_jobs():
            text = f"{self._client.name}'s process ends, and with it these background jobs: "
            self._backlog.put(Notice(severity="warning", text=f"{text}{'; '.join(jobs)}"))
        if self.turn:
            self.turn.stop_holding_back()
        self.withdraw_questions()

    def on_question(self, request_id: str | int, method: str, params: Any) -> None:
        turn = self.turn

        async def answer() -> None:
            try:
                await self._answer(request_id, method, params, turn)
            finally:
                del self._questions[job]
                if turn:
                    turn.owe(-1)

        job = (turn.context if turn else contextvars.Context()).run(Job, self._tasks, answer)
        self._questions[job] = request_id
        if turn:
            turn.owe(+1)
            if turn.cancelling:
                job.cancel()

    def on_withdrawn(self, request_id: Any) -> None:
        for job, its_id in self._questions.items():
            if its_id == request_id:
                job.cancel()

    def withdraw_questions(self) -> None:
        for job in self._questions:
            job.cancel()

    async def _answer(self, request_id: Any, method: str, params: Any, turn: Output | None) -> None:
        peer = self._client.peer
        try:
            await anyio.lowlevel.checkpoint_if_cancelled()
            if method == PERMISSION:
                asked = dig(params, "toolCall")
                tool_call = self._client.tools.merge(asked if isinstance(asked, dict) else {})
                answer, granted = await self._answerer.permission(tool_call, params)
                await anyio.lowlevel.checkpoint_if_cancelled()
                self._report(PermissionDecided(tool_call=tool_call, granted=granted), turn)
            else:
                answer = await self._answerer.form(params)
            peer.respond(request_id, answer)
        except BaseException as error:
            peer.respond(
                request_id, NO_PERMISSION_ANSWER if method == PERMISSION else NO_FORM_ANSWER
            )
            if not isinstance(error, Exception):
                raise
            if turn and not turn.finished:
                turn.fail(error)
            else:
                logger.error("A callback failed between turns.", exc_info=error)
                text = f"A callback raised {type(error).__name__}; the request was refused."
                self._backlog.put(Notice(severity="error", text=text))

    def _report(self, event: Event, turn: Output | None) -> None:
        if turn and not turn.finished:
            turn.emit(event)
        else:
            self._backlog.put(event)
