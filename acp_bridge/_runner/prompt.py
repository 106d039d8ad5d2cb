"""One prompt on the wire: sending it, its deadlines, and cancelling it."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import anyio

from acp_bridge._acp import verbs
from acp_bridge._acp.failures import INVALID_REQUEST, printable
from acp_bridge._model.budget import Budget
from acp_bridge._model.content import Block, media_type_of, to_blocks
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.traits import CommandKind
from acp_bridge._providers.observer import Observer
from acp_bridge._runner.outcome import Outcome, sum_up
from acp_bridge._runner.output import Output, Sink
from acp_bridge._runner.session import AgentSession
from acp_bridge._runner.steering import Steering
from acp_bridge._runner.turn_commands import TurnCommands
from acp_bridge._runner.witness import explain_failure, may_lack_attachment, name_cause
from acp_bridge._util.threads import off_loop

logger = logging.getLogger("acp_bridge")

_TOOL_PATIENCE = 6  # times the silence deadline: a build or a test run may say nothing for long
_LATE_OUTPUT_SECONDS = 0.1
_CATCH_UP_SECONDS = 0.1


class AgentPrompt:
    """Making one sends the prompt. From then until its reply, all output belongs to it."""

    def __init__(
        self,
        session: AgentSession,
        blocks: Sequence[Block],
        sink: Sink,
        observer: Observer,
        budget: Budget | None = None,
    ) -> None:
        self._commands = TurnCommands(session.process)
        self._call = verbs.send_prompt(session.client, blocks)
        self._session = session
        self._process = process = session.process
        self._client, self._router = process.client, process.router
        self._name, self._timeouts = process.provider.name, process.provider.timeouts
        self.output = Output(sink, observer, self._router.unpack, self._after_read, budget)
        self._has_media = any(map(media_type_of, blocks))
        self._cancelled = False
        self._log_is_due = False
        self._sent_at = self.output.heard_at
        self.steering = Steering(session, self._call, self.output)
        if not self._call.done:
            self._call.on_done(self._on_reply)
            self._router.route_to(self.output)
        sink.open()

    @classmethod
    def send(
        cls,
        session: AgentSession,
        blocks: Sequence[Block],
        command: CommandKind,
        sink: Sink,
        budget: Budget | None = None,
    ) -> "AgentPrompt":
        process = session.process
        observer = process.profile.output(process.router.observer)
        observer.begin(blocks, command)
        session.client.tools.forget_finished()
        prompt = cls(session, blocks, sink, observer, budget)
        if process.monitor:
            output = prompt.output
            if budget and session.setup.cost_cap:  # The agent keeps that limit by its own prices.
                budget = budget.model_copy(update={"cost": None})
            output.ledger = process.monitor.begin_turn(output.emit, budget, output.cancel)
        return prompt

    async def outcome(self, chosen: str | None, turn_id: str) -> Outcome:
        """Wait for the turn to end. `chosen` is the model that should answer."""
        session, output, observer = self._session, self.output, self.output.observer
        try:
            try:
                reply, error = await self.reply(), None
                await self._wait_for_rest()
            finally:
                await output.catch_up()
            await self.steering.settle()
            await self._close_calls(reply)
            if session.alive and (self._cancelled or not observer.error):
                events = await observer.conclude(reply, chosen, self._ask)
                for event in events or ():
                    output.emit(event)
                output.discard_abandoned_start()
            if observer.error and not self._cancelled:
                raise self._client.failure(observer.error)
            if not self._cancelled and output.judge_late_text():
                self._router.reuses_ids = True
        except BridgeError as failure:
            # The bridge begins the next conversation itself, so an agent may decline to.
            is_declined = observer.command == "clear" and failure.code == INVALID_REQUEST
            reply, error = None, None if is_declined else failure
            await self._close_calls(reply)
        seconds = time.monotonic() - self._sent_at
        monitor = self._process.monitor
        if output.ledger and monitor:
            await output.ledger.settle(interrupted=bool(error) or output.cancelling)
            monitor.end_turn()
            error = explain_failure(output.ledger, output, error)
            if error and error.kind == "model_refused":
                await name_cause(session, error)
            if self._has_media and output.ledger.had_bad_request and not error:
                output.emit(may_lack_attachment(self._name))
        error = error and session.after_failure(error)
        outcome = sum_up(session, output, reply, error, chosen, self._cancelled, turn_id, seconds)
        output.finish()
        return outcome

    async def reply(self) -> Any:
        """The provider's result. After a cancel it may be None, whatever the provider did."""
        output = self.output
        while not self._call.done and not output.cancelling:
            if output.observer.must_abort:
                await self._abort()
                raise self._client.failure(output.observer.error)
            seconds_left = self._seconds_left()
            if self._log_is_due and seconds_left > 0:
                await self._read_call_log(last=False)
            elif seconds_left > 0:
                with anyio.move_on_after(seconds_left):
                    await output.changed.wait()
            elif await self._is_overdue():
                error = self._timeout()
                await self._abort()
                raise error
        if not self._call.done:
            return await self._cancel()
        return self._client.result(self._call)

    async def _wait_for_rest(self) -> None:
        """For work that outlasts the reply, which would get in the way of the next prompt."""
        output = self.output
        if not output.outlasts_reply:
            return
        while output.observer.goes_on and self._client.open and not output.cancelling:
            if self._seconds_left() <= 0:
                break
            with anyio.move_on_after(self._seconds_left()):
                await output.changed.wait()
        self._router.route_to(None)
        if output.observer.goes_on:
            self._cancelled = output.cancelling
            error = self._timeout() if self._client.open else self._client.crash()
            await self._abort()
            if not self._cancelled:
                raise error

    async def _is_overdue(self) -> bool:
        """The host may have been stopped or blocked: read what is waiting before judging."""
        with anyio.move_on_after(_CATCH_UP_SECONDS):
            await self.output.changed.wait()
        return not self._call.done and self._seconds_left() <= 0

    async def _cancel(self) -> Any:
        self._cancelled = True
        await self._commands.find()
        self._send_cancel()
        with anyio.move_on_after(self._timeouts.cancel):
            while not self._call.done:
                await self.output.changed.wait()
        if not self._call.done:
            logger.info("Ending %s, which ignored a cancel.", self._name)
            await self._process.stop()
        self._router.expect_late_output(_LATE_OUTPUT_SECONDS)
        return (self._call.reply or {}).get("result")

    async def _close_calls(self, reply: Any) -> None:
        """End the commands of a turn that was cut short, and learn the last of its calls."""
        is_cut_short = self.output.cancelling or verbs.stop_reason(reply) == "cancelled"
        if is_cut_short and await self._commands.end():
            self._router.expect_late_output(_LATE_OUTPUT_SECONDS)  # The agent may report on them.
        await self._read_call_log(last=True)

    async def _read_call_log(self, *, last: bool) -> None:
        """Complete the calls of which the agent's log knows more than the wire."""
        tools, launch = self._client.tools, self._process.plan.launch
        self._log_is_due = False
        if tools.awaiting_log:
            with anyio.CancelScope(shield=True):
                logged = await off_loop(partial(tools.log.read_on, launch, self._session.id))
            for call in tools.complete_from_log(logged, last=last):
                self.output.emit(call)

    async def _abort(self) -> None:
        self._send_cancel()
        await self._process.stop()

    def _send_cancel(self) -> None:
        verbs.cancel_prompt(self._client)
        self._router.withdraw_questions()  # some providers wait for these before they stop

    def _on_reply(self) -> None:
        has_result = "result" in (self._call.reply or ())
        self.output.outlasts_reply = has_result and self.output.observer.goes_on
        if not self.output.outlasts_reply:
            self._router.route_to(None)
        self._router.withdraw_questions()  # it has stopped waiting for the answers
        self.output.changed.wake()

    def _after_read(self) -> None:
        self._check_size()
        if self._client.tools.awaiting_log:
            self._log_is_due = True
            self.output.changed.wake()

    def _check_size(self) -> None:
        """Text and tool calls are kept for the result, so a turn's must have an end."""
        limit = self._process.limits.turn_bytes
        if self.output.size + self._client.tools.size > limit:
            raise BridgeError(
                "limit_exceeded",
                f"A turn's text and tool calls passed {limit:,} bytes. Raise Limits.turn_bytes "
                "to allow it.",
                remedy="raise_limit",
            )

    def _seconds_left(self) -> float:
        """How long the prompt may wait before its deadlines must be looked at again.

        Output does not move a timer, since that would slow every event. So the wait is never
        longer than `Timeouts.silence`, the soonest that new output could set a deadline for.
        """
        now = time.monotonic()
        deadline = min(self._sent_at + self._timeouts.turn, now + self._timeouts.silence)
        if not self._router.blocked:
            heard_at = max(self.output.heard_at, self._client.tools.printed_at)
            deadline = min(deadline, heard_at + self._patience())
        return deadline - now

    def _patience(self) -> float:
        silence = self._timeouts.silence
        return silence * _TOOL_PATIENCE if self._client.tools.unfinished else silence

    def _timeout(self) -> BridgeError:
        client, notices = self._client, self.output.notices
        if time.monotonic() >= self._sent_at + self._timeouts.turn:
            what, limit = f"took more than {self._timeouts.turn:g} s over a turn", "turn"
        else:
            what, limit = f"was silent for {self._patience():g} s", "silence"
        said = f" It last said: {notices[-1].text}" if notices else ""
        return BridgeError(
            "timeout",
            f"{self._name} {what}, and was stopped. Try again, or raise Timeouts.{limit}."
            f"{printable(client.secrets.mask(said))}{client.stderr_tail}",
            retryable=True,
            remedy="raise_timeout",
        )

    async def _ask(self, command: str) -> str:
        """Run one of the provider's own commands, unseen. A failure must not cost the answer."""
        hidden = AgentPrompt(self._session, to_blocks(command), Sink(), Observer())
        try:
            with anyio.fail_after(self._timeouts.call):
                await hidden.reply()
        except (BridgeError, TimeoutError) as error:
            logger.warning("%s could not answer %s: %s", self._name, command, error)
            if not isinstance(error, BridgeError):
                self._process.end()
            self._session.distrust_settings()
        return hidden.output.messages.text
