"""A turn from its place in the queue to its result, in a task of the bridge's."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from acp_bridge._content import Block, as_text
from acp_bridge._errors import BridgeError
from acp_bridge._session import history
from acp_bridge._session.connection import Connection
from acp_bridge._session.exchange import Exchange, ask
from acp_bridge._session.jobs import Job, Ticket
from acp_bridge._session.outcome import model_that_ran, take_usage
from acp_bridge._session.output import Output
from acp_bridge._session.runner import Runner
from acp_bridge._types import Result
from acp_bridge._values import dig
from acp_bridge.events import Event, ModelSubstituted

logger = logging.getLogger("acp_bridge")


class TurnJob:
    def __init__(
        self,
        runner: Runner,
        ticket: Ticket,
        blocks: list[Block],
        output: Output,
        on_done: Callable[["TurnJob"], object],
    ) -> None:
        self.output = output
        self.sent = False
        self.result: Result | None = None
        self.error: Exception | None = None
        self.runner = runner
        self._blocks = blocks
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
            if connection.is_on(record := keeper.record):
                break
        if output.cancelling:
            return
        output.observer = connection.planner.quirks.observer()
        connection.process.client.tools.forget_finished()
        blocks = connection.planner.quirks.reword(preamble + self._blocks)
        exchange = Exchange(connection, output, blocks)
        self.sent = True
        output.arrived.wake()
        if news:
            output.emit(news)

        reply, error = await self._hear_out(connection, exchange, record.model)
        result = self._sum_up(connection, reply, error, record.model, exchange.cancelled)
        try:
            await self._record(connection, result, error is None and not exchange.cancelled)
        except Exception as failure:
            error = error or failure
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
        if connection.differs_from(runner.keeper.stored):
            await runner.keeper.update(connection.stamp)
        preamble, news = [], None
        if connection.provider.system_prompt and not connection.has_system_prompt:
            preamble.append(history.system_prompt_block(connection.provider.system_prompt))
        if connection.conversation == "new":
            chars = runner.host.limits.history_chars
            transcript = await runner.host.store.run(
                lambda tables: tables.transcript(record.id, record.history_start, chars)
            )
            if transcript.messages:
                block, news = history.handover(transcript, chars)
                preamble.append(block)
            elif record.has_history:  # restored from a snapshot, without its transcript
                raise history.conversation_lost(connection.provider, None)
        return preamble, news

    async def _hear_out(
        self, connection: Connection, exchange: Exchange, chosen: str | None
    ) -> tuple[Any, Exception | None]:
        observer = self.output.observer
        try:
            reply = await exchange.reply()
            if observer.error and not exchange.cancelled:
                raise connection.process.client.failure(observer.error)
            if connection.alive:
                await observer.conclude(reply, chosen, partial(ask, connection))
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
        stop_reason = str(dig(reply, "stopReason") or "end_turn")
        stop_reason = "error" if error else "cancelled" if cancelled else stop_reason
        if stop_reason in ("error", "cancelled"):
            for call_id in tools.unfinished:
                output.emit(tools.merge({"toolCallId": call_id, "status": "failed"}))
        model, evidence, substituted = model_that_ran(connection, output.observer, chosen)
        if substituted and chosen and model:
            logger.warning("%s answered with %r, not %r.", connection.provider.name, model, chosen)
            output.emit(ModelSubstituted(chosen=chosen, model=model))
            connection.distrust_model()
        text = output.text
        if error and output.observer.error and text.strip() in str(error):
            text = ""  # the failure, passed off as an answer
        return Result(
            text=text,
            stop_reason=stop_reason,
            model=model,
            model_evidence=evidence,
            substituted=substituted,
            usage=take_usage(connection, output, reply),
            tool_calls=tuple(tools.calls.values()),
            denied=tuple(output.denied),
            notices=tuple(output.notices),
        )

    async def _record(self, connection: Connection, result: Result, completed: bool) -> None:
        keeper = self.runner.keeper
        if not (completed or result.text or result.tool_calls):
            return  # there is no sign that the prompt reached a model
        connection.conversation, connection.resumed = "established", False
        connection.has_system_prompt = bool(connection.provider.system_prompt)
        if keeper.record.keep_transcript:
            mask = connection.process.client.secrets.mask
            asked = ("user", mask(as_text(self._blocks)), None)
            answered = ("assistant", mask(result.text), result.model)
            await self.runner.host.store.append(keeper.id, [asked, answered])
        if connection.differs_from(keeper.stored):
            await keeper.update(connection.stamp)
