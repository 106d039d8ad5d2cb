"""One turn: sending the prompt, and the repair that its answer may need."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Result
from acp_bridge._runner.budget import own_cap
from acp_bridge._runner.commands import Reading
from acp_bridge._runner.cost import with_cost
from acp_bridge._runner.output import Output, Sink
from acp_bridge._runner.prompt import AgentPrompt
from acp_bridge._runner.session import AgentSession
from acp_bridge._session import preamble, refused_media, repair
from acp_bridge._session.preparation import Prepared, get_ready
from acp_bridge._session.prompt import Prompt
from acp_bridge._session.scheduler import current_request
from acp_bridge._session.state import OpenSession
from acp_bridge._session.turn_saver import TurnSaver
from acp_bridge._session.typed_output import Mismatch
from acp_bridge._util import spans
from acp_bridge.events import Notice, Text

_SAVE_AFTER_CANCEL_SECONDS = 1


async def run_turn(session: OpenSession, prompt: Prompt, sink: Sink) -> Result:
    tracer = spans.tracer()
    if not tracer:
        return await _run_turn(session, prompt, sink)
    with spans.turn_span(tracer, session.runtime.describe(), prompt.id, prompt.blocks) as span:
        result = await _run_turn(session, prompt, sink)
        span.note_result(result)
        return result


async def _run_turn(session: OpenSession, prompt: Prompt, sink: Sink) -> Result:
    running, runtime = session.running, session.runtime
    runtime.begin_cap(own_cap(session.record.provider, prompt.budget))
    try:
        running.set(prompt.blocks)
        try:
            return await _attempt(session, prompt, sink)
        except BridgeError as error:
            # A prompt that met no conversation, and produced nothing, has not run.
            unrun = error.partial and not (error.partial.text or error.partial.tool_calls)
            if not (unrun and runtime.recover_from(error)):
                raise
        running.set(prompt.blocks)
        return await _attempt(session, prompt, sink)
    finally:
        runtime.end_cap()
        running.set([])


async def _attempt(session: OpenSession, prompt: Prompt, sink: Sink) -> Result:
    await session.record.flush()
    await session.scheduler.wait_for_changes()
    try:
        return await _take_turn(session, prompt, await get_ready(session, prompt, sink), sink)
    finally:
        await session.checkpoints.close_turn()


async def _take_turn(
    session: OpenSession, prompt: Prompt, prepared: Prepared, sink: Sink
) -> Result:
    async with session.record.lease():  # the turn is saved under it even if the process dies
        if current_request().is_cancelled:
            await anyio.lowlevel.checkpoint()
        session.running.mark = prepared.point.mark if prepared.point else None
        saver = TurnSaver(session, prompt, prepared)
        result, output = await _send(session, prompt, prepared, sink, saver)
        if not prompt.output:
            return result
        try:
            result = await _with_output(session, prompt, prepared.agent, result, output, saver)
        except Exception as error:
            with _despite_cancel():
                await saver.amend(
                    error.partial if isinstance(error, BridgeError) else result, error
                )
            raise
        with _despite_cancel():
            await saver.amend(result, None)
        return result


@contextmanager
def _despite_cancel() -> Iterator[None]:
    """The caller of `cancel` still gets the result, so every wait after this block is shielded."""
    try:
        yield
    except anyio.get_cancelled_exc_class():
        if not current_request().is_cancelled:
            raise


async def _with_output(
    session: OpenSession,
    prompt: Prompt,
    agent: AgentSession,
    result: Result,
    output: Output,
    saver: TurnSaver,
) -> Result:
    """The result with its answer read. The same process, as it is, gets one chance to repair it."""
    assert prompt.output
    repaired = False
    while result.stop_reason != "cancelled":
        try:
            value = await prompt.output.read(result.answer)
            return result.model_copy(update={"output": value})
        except Mismatch as mismatch:
            problem = agent.secrets.mask(str(mismatch))
        if repaired:
            message = (
                f"{agent.provider.name}'s answer does not fit the output asked for, even after a "
                f"repair. {problem} Simplify the schema, or choose a stronger model."
            )
            raise _with_partial(BridgeError("invalid_output", message), agent, result)
        if output.interruption:  # it came while the answer was being saved
            raise _with_partial(output.interruption, agent, result)
        if output.cancelling:
            return result.model_copy(update={"stop_reason": "cancelled"})
        result, output = await _repair(session, prompt, agent, result, output, problem, saver)
        repaired = True
    return result


async def _repair(
    session: OpenSession,
    prompt: Prompt,
    agent: AgentSession,
    first: Result,
    output: Output,
    problem: str,
    saver: TurnSaver,
) -> tuple[Result, Output]:
    try:
        budget = repair.budget_left(prompt.budget, first)
        notice = Notice(
            text=f"The answer does not fit the output, and is asked for again. {problem}"
        )
        output.emit(notice)
        gap = "\n\n" if first.text[-1:].strip() else ""
        if gap:
            output.emit(Text(text=gap))
        first = first.model_copy(
            update={"text": first.text + gap, "notices": (*first.notices, notice)}
        )
        again = prompt._replace(blocks=repair.request(problem), budget=budget)
        prepared = Prepared(agent, Reading(), preamble.instructions(agent, session.record.snapshot))
        second, output = await _send(session, again, prepared, output.sink, saver)
    except BridgeError as error:
        so_far = repair.joined(first, error.partial) if error.partial else first
        failure = repair.for_whole_turn(error, prompt.budget, so_far)
        raise _with_partial(failure, agent, so_far) from None
    return repair.joined(first, second), output


async def _send(
    session: OpenSession, prompt: Prompt, prepared: Prepared, sink: Sink, saver: TurnSaver
) -> tuple[Result, Output]:
    agent, reading = prepared.agent, prepared.reading
    # Not the record's model, which may have changed by the time of a repair.
    chosen = agent.choices.model if agent.choices else None
    asked = [*prompt.blocks, prompt.output.request()] if prompt.output else prompt.blocks
    blocks = reading.blocks(agent.profile, prepared.preamble, asked)
    sent = AgentPrompt.send(agent, blocks, reading.command, sink, prompt.budget)
    session.running.set(prompt.blocks, sent)
    output, request = sent.output, current_request()
    span = spans.current_turn.get()
    if span:
        span.note_sent(chosen, agent.secrets)
        output.copy_to(span.on_event)

    def cancel(reason: Exception | None = None) -> None:
        output.cancel(reason)
        if output.finished:  # a caller that has given up does not wait long for a busy store
            request.interrupt_after(_SAVE_AFTER_CANCEL_SECONDS)

    request.on_cancel(cancel)
    handover = prepared.handover if reading.command == "none" else None
    for event in (*agent.take_notices(), reading.notice, handover):
        if event:
            output.emit(event)
    outcome = await sent.outcome(chosen, prompt.id)
    result, error = await with_cost(agent, outcome.result), outcome.error
    if session.record.snapshot.checkpoints:
        result = await session.checkpoints.after_turn(agent, result, output.emit)
    outcome = outcome._replace(result=result)
    if output.cancelling:
        cancel()
    try:
        said = [prompt.blocks, *sent.steering.taken]
        with _despite_cancel():
            for notice in await saver.save(said, prepared, outcome):
                output.emit(notice)
                result = result.model_copy(update={"notices": (*result.notices, notice)})
    except Exception as failure:
        error = error or failure
    agent.after_command(reading.command)
    if not agent.alive:
        await session.runtime.wait_for_ending()
    if error:
        if not result.tool_calls:  # A tool call shows that the model took the prompt.
            await refused_media.leave_behind(session, prompt.blocks, error)
        raise _with_partial(error, agent, result)
    return result, output


def _with_partial(error: Exception, agent: AgentSession, result: Result) -> Exception:
    if isinstance(error, BridgeError):
        error.prompt_sent = True
        error.partial = Result.model_validate(agent.secrets.mask_json(result.model_dump()))
    return error
