"""Where one process's output goes: to the running prompt, to the session's events, or nowhere."""

import contextvars
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from acp_bridge._acp.client import Client
from acp_bridge._acp.questions import PermissionQuestion, Question
from acp_bridge._acp.replay import Replay, is_history
from acp_bridge._model.types import PermissionOption
from acp_bridge._providers.observer import Interpreted, Observer, Stray
from acp_bridge._runner.output import Output
from acp_bridge._runner.requests import answer_form, answer_permission
from acp_bridge._runner.resources import Owner
from acp_bridge._util.jobs import Job
from acp_bridge._util.waiting import Signal
from acp_bridge.events import (
    Commands,
    Event,
    Notice,
    OptionsChanged,
    PermissionDecided,
    Text,
    TextDiscarded,
    Thought,
    ToolCall,
)

logger = logging.getLogger("acp_bridge")

T = TypeVar("T")

_LONGEST_SETTLING_SECONDS = 10
_KEPT_MESSAGE_IDS = 1000
_REPLAY_BEGUN_SECONDS = 0.05
_REPLAY_OVERDUE_SECONDS = 0.5


class Router:
    """The client's listener. Owns which prompt is running, and the agent's open questions."""

    def __init__(
        self,
        client: Client,
        observer: Observer,
        owner: Owner,
        tasks: TaskGroup,
        on_blocked_changed: Callable[[], None],
        is_outside: Callable[[ToolCall], Awaitable[bool]],
    ) -> None:
        self.on_event: Callable[[Event], None] = self._between_turns
        self.observer = observer
        """Reads what comes between turns, and lasts as long as the process."""
        self.commands: frozenset[str] | None = None
        """The names of the commands that the provider last announced."""
        self.holds_writes = False
        """Whether "write" may grant all to this process: it is confined, or exempt from that."""
        self._is_host_tool: Callable[[ToolCall], bool] = lambda call: False
        self._client = client
        self.owner = owner
        self._tasks = tasks
        self._on_blocked_changed = on_blocked_changed
        self._is_outside = is_outside
        self._output: Output | None = None
        self._message_ids: deque[str] = deque(maxlen=_KEPT_MESSAGE_IDS)
        """Those of the latest messages that began before the running prompt."""
        self.reuses_ids = False
        """Whether the agent has been seen to give a new message an earlier one's id."""
        self._questions: dict[Job[Any], object] = {}
        self._waits_for_caller = 0
        self._replaying = False
        self._replay: Replay | None = None
        self._quiet_seconds = 0.0
        self._heard = Signal()
        self._reading_ahead = 0
        self._wait_for_reader: anyio.CancelScope | None = None

    @property
    def blocked(self) -> bool:
        """Whether the agent is waiting for our caller, so that its silence means nothing."""
        return self._waits_for_caller > 0

    def route_to(self, output: Output | None) -> None:
        if self._output:
            self._message_ids.extend(filter(None, self._output.message_ids))
        if output and not self.reuses_ids:
            output.earlier_ids = frozenset(self._message_ids)
        self._output, self._replaying, self._replay = output, False, None
        self.on_event = output.on_event if output else self._between_turns
        self.owner.grants.end_turn()

    def publish(self, event: Event) -> None:
        """An event of the bridge's own: for the running prompt if there is one."""
        self._publish(event, self._output)

    def drop_history(self, replaying: bool, into: Replay | None = None) -> None:
        """While true, the agent's replay of earlier turns is not output. A prompt ends it."""
        self._replaying, self._replay = replaying, into
        self._quiet_seconds = _REPLAY_OVERDUE_SECONDS if replaying else 0

    def expect_late_output(self, quiet_seconds: float) -> None:
        self._quiet_seconds = quiet_seconds

    async def settle(self) -> None:
        """Wait out a replay that trails its reply, or output after a cancel."""
        if self._quiet_seconds:
            await self.wait_for_quiet(self._quiet_seconds)
            self._quiet_seconds = 0

    async def wait_for_quiet(self, seconds: float) -> None:
        """For output that has no end marker."""
        with anyio.move_on_after(_LONGEST_SETTLING_SECONDS):
            while True:
                with anyio.move_on_after(seconds) as quiet:
                    await self._heard.wait()
                if quiet.cancelled_caught:
                    return

    def unpack(self, interpreted: Interpreted, raw: Event) -> Iterator[Event]:
        """Notes what outlasts a turn, publishes what belongs to none, and yields the rest."""
        settings, tools = self._client.settings, self._client.tools
        for event in interpreted if isinstance(interpreted, list) else [interpreted]:
            if isinstance(event, Stray):
                if isinstance(event.event, ToolCall):
                    tools.leave_out(event.event.id)
                self.owner.publish(event.event)
            elif isinstance(event, OptionsChanged) and event is not raw:
                changed = settings.take_in(event.values)
                if changed and not settings.changing:
                    yield OptionsChanged(values=changed)
            elif event is not None:
                if isinstance(event, Commands):
                    self.commands = frozenset(command.name for command in event.commands)
                elif isinstance(event, ToolCall) and event.parent_id and event is not raw:
                    # The result, a permission request and later updates then have it too.
                    tools.merge({"toolCallId": event.id, "parent_id": event.parent_id})
                yield event

    @contextmanager
    def reading_ahead(self) -> Iterator[None]:
        """Round a wait for a reply, which may lie behind events that the waiter has yet to read."""
        self._reading_ahead += 1
        if self._wait_for_reader:
            self._wait_for_reader.cancel()
        try:
            yield
        finally:
            self._reading_ahead -= 1

    async def after_read(self, size: int) -> None:
        self._heard.wake()
        output = self._output
        if output and output.observer.postponed:
            await output.catch_up()
        if not (output and output.after_read(size)):
            return
        await anyio.lowlevel.checkpoint()  # most readers catch up in it, and that is much cheaper
        if output.sink.hand_over(0) and not self._reading_ahead:
            self._count_wait(+1)
            try:
                with anyio.CancelScope() as self._wait_for_reader:
                    await output.sink.wait_for_reader()
            finally:
                self._count_wait(-1)

    def on_ending(self) -> None:
        jobs = self.observer.background_jobs()
        if jobs:
            text = f"{self._client.name}'s process ends, and with it these background jobs: "
            self.owner.publish(Notice(severity="warning", text=f"{text}{'; '.join(jobs)}"))
        output = self._output
        if output:
            output.sink.stop_holding_back()
            if output.outlasts_reply:
                output.changed.wake()
        self.withdraw_questions()

    def on_question(self, request_id: str | int, question: Question) -> None:
        output = self._output
        if output and isinstance(question, PermissionQuestion):
            output.count_call(question.tool_call)  # some providers announce a call only by asking
        self._wait_for_caller(partial(self._answer, question, output), request_id)

    def know_host_tools(self, is_host_tool: Callable[[ToolCall], bool]) -> None:
        self._is_host_tool = is_host_tool

    def call_back(self, work: Callable[[], Awaitable[T]]) -> Job[T]:
        """Run the caller's code for the agent, which has asked for it outside the protocol."""

        async def unless_withdrawn() -> T:
            await anyio.lowlevel.checkpoint_if_cancelled()
            return await work()

        return self._wait_for_caller(unless_withdrawn, object())

    async def ask_for_host_tool(self, call: ToolCall) -> bool:
        """Put the question that the agent did not. Call it from the work given to `call_back`."""
        options = (
            PermissionOption(id="allow_once", name="Allow", kind="allow_once"),
            PermissionOption(id="allow_always", name="Always allow this tool", kind="allow_always"),
            PermissionOption(id="reject_once", name="Refuse", kind="reject_once"),
        )
        question = PermissionQuestion(call, options, respond=lambda answer: None)
        return await self._answer(question, self._output, is_host_tool=True)

    def on_withdrawn(self, request_id: Any) -> None:
        for job, its_id in self._questions.items():
            if its_id == request_id:
                job.cancel()

    def withdraw_questions(self) -> None:
        for job in self._questions:
            job.cancel()

    def _wait_for_caller(self, work: Callable[[], Awaitable[T]], request_id: object) -> Job[T]:
        """It runs in the context of the prompt, and is cancelled when that ends."""
        output = self._output

        async def run() -> T:
            try:
                return await work()
            finally:
                del self._questions[job]
                self._count_wait(-1)

        job: Job[T] = (output.context if output else contextvars.Context()).run(Job, run)
        self._questions[job.start(self._tasks)] = request_id
        self._count_wait(+1)
        if output and output.cancelling:
            job.cancel()
        return job

    def _between_turns(self, event: Event) -> None:
        if self._replaying and is_history(event):
            self._quiet_seconds = _REPLAY_BEGUN_SECONDS
            if self._replay:
                self._replay.add(event)
            return
        message_id = event.message_id if isinstance(event, Text | Thought) else None
        if message_id and message_id not in self._message_ids:
            self._message_ids.append(message_id)
        for each in self.unpack(self.observer.interpret(event), event):
            if type(each) is not TextDiscarded:
                self.owner.publish(each)

    def _count_wait(self, change: int) -> None:
        was_blocked = self.blocked
        self._waits_for_caller += change
        if self._output:
            self._output.restart_silence()
        if self.blocked != was_blocked:
            self._on_blocked_changed()

    async def _answer(
        self, question: Question, output: Output | None, *, is_host_tool: bool = False
    ) -> bool:
        """Whether a permission was granted."""
        try:
            await anyio.lowlevel.checkpoint_if_cancelled()
            if isinstance(question, PermissionQuestion):
                call = question.tool_call
                granted = await answer_permission(
                    question,
                    self.owner,
                    is_host_tool=is_host_tool or self._is_host_tool(call),
                    holds_writes=self.holds_writes,
                    outside_folder=await self._is_outside(call),
                )
                self._publish(PermissionDecided(tool_call=call, granted=granted), output)
                return granted
            await answer_form(question, self.owner)
        except BaseException as error:
            question.cancel()
            if not isinstance(error, Exception):
                raise
            if output and not output.finished:
                output.cancel(error)
            else:
                logger.error("A callback failed between turns.", exc_info=error)
                text = f"A callback raised {type(error).__name__}; the request was refused."
                self.owner.publish(Notice(severity="error", text=text))
        return False

    def _publish(self, event: Event, output: Output | None) -> None:
        if output and not output.finished:
            output.emit(event)
        else:
            self.owner.publish(event)
