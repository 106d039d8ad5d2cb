"""A turn from its place in the queue to its result, in a task of the bridge's."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from acp_bridge._content import Block, as_text
from acp_bridge._errors import BridgeError
from acp_bridge._providers.quirks import command_name
from acp_bridge._session import history
from acp_bridge._session.commands import Reading, read_prompt
from acp_bridge._session.connection import Connection
from acp_bridge._session.exchange import Exchange, ask
from acp_bridge._session.jobs import Job, Ticket
from acp_bridge._session.outcome import model_that_ran, take_usage
from acp_bridge._session.output import Output
from acp_bridge._session.runner import Runner
from acp_bridge._store.tables import Stored
from acp_bridge._types import Result
from acp_bridge._values import dig
from acp_bridge.events import Event, ModelSubstituted, Notice

logger = logging.getLogger("acp_bridge")

_COMMAND_LIST_SECONDS = 0.2


class TurnJob:
    def __init__(
        self,
        runner: Runner,
        ticket: Ticket,
        blocks: list[Block],
        output: Output,
        on_done: Callable[["TurnJob"], object],
        *,
        commands: bool,
    ) -> None:
        self.output = output
        self.sent = False
        self.result: Result | None = None
        self.error: Exception | None = None
        self.runner = runner
        self._blocks = blocks
        self._commands = commands
        self._reading = Reading()
        self._history_owed = False
        self._on_done = on_done
        self._ticket = ticket
        self._job = Job(runner.host.tasks, self._run)
        self.done = self._job.done

    def cancel(self, error: Exception | None = None) -> None:
        """End the turn as cancelled, or with `error`."""
        if self.output.finished:
            return
        if error:
            self.output.fail(error)
        self.output.cancel()
        if not self.sent:
            self._job.cancel()

    async def _run(self) -> None:
        try:
            async with self._ticket:
                await self._take_turn()
        except Exception as error:
            self.error = error
        finally:
            if not self.sent:
                self.error = self.error or self.output.interruption
                self.result = None if self.error else Result(stop_reason="cancelled")
            self.output.finish()
            self._on_done(self)

    async def _take_turn(self) -> None:
        keeper, output = self.runner.keeper, self.output
        while True:  # until no change slips in between the preparations and the prompt
            connection = await self.runner.ready_or_stop()
            preamble, news = await self._prepare(connection)
            if connection.is_on(record := keeper.record) and self.runner.fits_policy(connection):
                break
        if output.cancelling:
            return
        quirks, reading = connection.planner.quirks, self._reading
        blocks = reading.blocks(quirks, preamble, self._blocks)
        output.observer = quirks.observer(connection.process.router.observer)
        output.observer.begin(blocks, reading.command)
        connection.process.client.tools.forget_finished()
        exchange = Exchange(connection, output, blocks)
        self.sent = True
        output.arrived.wake()
        for event in (*connection.take_notices(), reading.notice, news):
            if event:
                output.emit(event)

        reply, error = await self._hear_out(connection, exchange, record.model)
        result = self._sum_up(connection, reply, error, record.model, exchange.cancelled)
        try:
            await self._record(connection, result, error is None and not exchange.cancelled)
        except Exception as failure:
            error = error or failure
        if reading.command == "clear":  # providers go on under an id that they do not all tell
            connection.process.end()
        elif reading.command != "none":  # it may have changed any setting, unannounced
            connection.distrust_model()
        if not connection.alive:
            await self.runner.wait_for_ending()
        if isinstance(error, BridgeError):
            error.prompt_sent = True
            masked = connection.process.client.secrets.mask_json(result.model_dump())
            error.partial = Result.model_validate(masked)
        self.result, self.error = result, error

    async def _prepare(self, connection: Connection) -> tuple[list[Block], Event | None]:
        """Save which conversation the prompt goes to, and gather what must ride along."""
        runner, record = self.runner, self.runner.keeper.record
        connection.agent.check_prompt(self._blocks)
        if connection.settle_seconds:
            await connection.process.router.wait_for_quiet(connection.settle_seconds)
            connection.settle_seconds = 0
        self._reading = await self._read(connection)
        await self._stamp(connection)
        preamble, news, self._history_owed = connection.owed_instructions(), None, False
        if connection.conversation == "new" and self._reading.command != "clear":
            chars = runner.host.limits.history_chars
            transcript = await runner.host.store.run(
                lambda tables: tables.transcript(record.id, record.history_start, chars)
            )
            if transcript.messages:
                block, news = history.handover(transcript, chars)
                preamble.append(block)
                self._history_owed = True
            elif record.has_history:  # restored from a snapshot, without its transcript
                raise history.conversation_lost(connection.provider, None)
        return preamble, news if self._reading.command == "none" else None

    async def _read(self, connection: Connection) -> Reading:
        router = connection.process.router
        if router.commands is None and self._commands and command_name(self._blocks[0]):
            await router.wait_for_quiet(_COMMAND_LIST_SECONDS)  # it comes just after a start
        return read_prompt(
            connection.planner.quirks,
            connection.agent,
            self._blocks,
            router.commands or (),
            commands=self._commands,
            may_write=self.runner.answerer.permissions == "all",
        )

    async def _stamp(self, connection: Connection) -> None:
        keeper = self.runner.keeper
        # Providers do not keep a conversation that has had nothing but local commands.
        unsaved = connection.conversation == "new" and self._reading.command in ("local", "clear")
        if not unsaved and connection.differs_from(keeper.stored):
            await keeper.update(connection.stamp)

    async def _hear_out(
        self, connection: Connection, exchange: Exchange, chosen: str | None
    ) -> tuple[Any, Exception | None]:
        observer = self.output.observer
        try:
            reply = await exchange.reply()
            if connection.alive and (exchange.cancelled or not observer.error):
                events = await observer.conclude(reply, chosen, partial(ask, connection))
                for event in events or ():
                    self.output.emit(event)
            if observer.error and not exchange.cancelled:
                raise connection.process.client.failure(observer.error)
        except BridgeError as error:
            # Anything else may mean a dead session in a living process, or a stale login.
            survives = connection.planner.quirks.survives_api_errors(connection.agent)
            if error.kind != "rate_limited" or not survives:
                connection.process.end()
            connection.distrust_model()
            return None, self.output.interruption or connection.explain(error)
        return reply, self.output.interruption

    def _sum_up(
        self,
        connection: Connection,
        reply: Any,
        error: Exception | None,
        chosen: str | None,
        cancelled: bool,
    ) -> Result:
        output, tools = self.output, connection.process.client.tools
        stop_reason = output.observer.stop_reason or str(dig(reply, "stopReason") or "end_turn")
        stop_reason = "error" if error else "cancelled" if cancelled else stop_reason
        if stop_reason in ("error", "cancelled"):
            for call_id in tools.unfinished:
                output.emit(tools.merge({"toolCallId": call_id, "status": "failed"}))
        model, evidence, substituted = model_that_ran(connection, output.observer, chosen)
        if substituted and chosen and model:
            logger.warning("%s answered with %r, not %r.", connection.provider.name, model, chosen)
            output.emit(ModelSubstituted(chosen=chosen, model=model))
            connection.distrust_model()
        text, answer = output.messages.text, output.messages.answer
        if error and output.observer.error and text.strip() in str(error):
            text = answer = ""  # the failure, passed off as an answer
        empty = not (answer or tools.calls or output.has_attachment)
        if empty and stop_reason == "end_turn" and self._reading.command == "none":
            said = f"{connection.provider.name} ended the turn without an answer."
            output.emit(Notice(severity="warning", text=said))
        uses = output.observer.uses(reply, model)
        return Result(
            text=text,
            answer=answer,
            stop_reason=stop_reason,
            model=model,
            model_evidence=evidence,
            substituted=substituted,
            models=tuple(uses),
            usage=take_usage(connection, output, uses),
            tool_calls=tuple(tools.calls.values()),
            denied=tuple(output.denied),
            notices=tuple(output.notices),
        )

    async def _record(self, connection: Connection, result: Result, completed: bool) -> None:
        keeper = self.runner.keeper
        if not (completed or result.text or result.tool_calls):
            return  # there is no sign that the prompt reached a model
        command = self._reading.command
        if command == "none":
            connection.gave_instructions()
        if self.output.observer.forgot:
            connection.forgot_instructions()
        # While the transcript is owed the conversation stays new, so the next prompt brings it.
        if command == "none" or (command == "turn" and not self._history_owed):
            connection.conversation, connection.resumed = "established", False
        if keeper.record.keep_transcript:
            mask = connection.process.client.secrets.mask
            asked = ("user", mask(as_text(self._blocks)), None)
            answered = ("assistant", mask(result.text), result.model)
            await self.runner.host.store.append(keeper.id, [asked, answered])
        nothing_to_tell = connection.conversation == "new" and not self._history_owed
        if (command == "clear" and completed) or (command == "local" and nothing_to_tell):
            count = await self.runner.host.store.run(lambda t: t.count_messages(keeper.id))
            await keeper.update(lambda was: Stored(was.record._cleared(count), was.offered))
        else:
            await self._stamp(connection)
