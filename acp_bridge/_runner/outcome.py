"""What a turn comes to: how it ended, which model ran, how we know, and what it used."""

import logging
from functools import partial
from typing import Any, NamedTuple

from acp_bridge._acp import verbs
from acp_bridge._acp.failures import short_stop_in
from acp_bridge._acp.updates import Tools
from acp_bridge._gateway.names import is_respelling
from acp_bridge._model.budget import exceeded
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import ModelEvidence, ModelUse, Result, Usage
from acp_bridge._model.usage import added, total
from acp_bridge._providers.observer import Observer
from acp_bridge._runner.cautions import acted_unasked
from acp_bridge._runner.cost import stated_cost
from acp_bridge._runner.output import Output
from acp_bridge._runner.session import AgentSession
from acp_bridge._runner.witness import report_detour, went_round
from acp_bridge.events import ModelSubstituted, Notice

logger = logging.getLogger("acp_bridge")


class Outcome(NamedTuple):
    result: Result
    """Partial, if there is an error."""
    error: Exception | None
    completed: bool
    """Whether the turn ran to its own end."""
    forgot_instructions: bool
    """Whether it may have dropped earlier prompts, and the instructions that rode on them."""


def sum_up(
    session: AgentSession,
    output: Output,
    reply: Any,
    failure: BridgeError | None,
    chosen: str | None,
    cancelled: bool,
    turn_id: str,
    seconds: float,
) -> Outcome:
    """Also emits the events that close the turn."""
    observer, tools, name = output.observer, session.client.tools, session.provider.name
    error, ledger = output.interruption or failure, output.ledger
    model, evidence, substituted = _model_that_ran(session, observer, chosen)
    uses, cost = observer.uses(reply, model), stated_cost(session)
    cap = session.setup.cost_cap
    if observer.reached_cap and cap:
        error = output.interruption or exceeded("cost", cap, cost.get("cost"))
    usage = _stated_usage(output, uses, has_worked=not error or bool(tools.calls))
    if ledger and not failure and went_round(ledger, output, uses):
        error = report_detour(session, output) or error
    elif ledger:
        if ledger.saw_work:
            model, substituted = ledger.main_model(partial(_is_chosen, session, chosen))
            evidence = "witnessed" if model else None
        uses = ledger.uses
        usage = total(use.usage for use in uses)
    # The gateway's cost comes first, as it is for the same requests as the tokens.
    if usage.cost is None:
        usage = usage.model_copy(update=cost)
    stopped_short = ledger.stop_reason if ledger else None
    if failure and error is failure and failure.kind == "provider_error":
        # Claude 0.101 and codex 2.13 fail a turn whose answer was cut.
        stopped_short = stopped_short or short_stop_in(failure)
        error = None if stopped_short else error
    stop_reason = stopped_short or observer.stop_reason or verbs.stop_reason(reply)
    stop_reason = "error" if error else "cancelled" if cancelled else stop_reason
    _mark_calls_of_sub_agents(tools, output)
    if stop_reason in ("error", "cancelled"):
        for call in tools.fail_unfinished():
            output.emit(call)
    if substituted and chosen and model:
        logger.warning("%s answered with %r, not %r.", name, model, chosen)
        output.emit(ModelSubstituted(chosen=chosen, model=model))
        session.distrust_settings()
    text, answer = output.messages.text, output.messages.answer
    if error and observer.error and text.strip() in str(error):
        text = answer = ""  # the failure, passed off as an answer
    empty = not (answer or tools.calls or output.has_attachment)
    if empty and stop_reason == "end_turn" and observer.command == "none":
        output.emit(Notice(severity="warning", text=f"{name} ended the turn without an answer."))
    warning = _acted_unasked(session, output)
    if warning:
        output.emit(warning)
    context = output.context_usage
    if context:
        usage = added(usage, Usage(context_used=context.used, context_size=context.size))
    result = Result(
        text=text,
        answer=answer,
        stop_reason=stop_reason,
        model=model,
        model_evidence=evidence,
        substituted=substituted,
        models=tuple(uses),
        usage=usage,
        tool_calls=tuple(tools.calls.values()),
        denied=tuple(output.denied),
        notices=tuple(output.notices),
        turn_id=turn_id,
        seconds=seconds,
    )
    return Outcome(result, error, not (error or cancelled), observer.forgot)


def _mark_calls_of_sub_agents(tools: Tools, output: Output) -> None:
    """A call that was only ever asked about belongs to the sub-agent that was started last."""
    parent_id = None
    for call in list(tools.calls.values()):
        if output.observer.starts_sub_agent(call):
            parent_id = call.id
        elif parent_id and not call.origin:
            output.emit(tools.merge({"toolCallId": call.id, "parent_id": parent_id}))


def _stated_usage(output: Output, uses: list[ModelUse], *, has_worked: bool) -> Usage:
    """The sum of the agent's own counts. It is incomplete if a model ran and has none."""
    usage = total(use.usage for use in uses)
    is_command = output.observer.command in ("local", "clear")
    ran_model = not is_command and (has_worked or bool(output.messages.text))
    is_uncounted = not uses or any(use.usage.total_tokens is None for use in uses)
    # The request that a cancel interrupts never gets its counts.
    if output.observer.leaves_out_requests or (ran_model and (is_uncounted or output.cancelling)):
        return usage.model_copy(update={"incomplete": True})
    return usage


def _is_chosen(session: AgentSession, chosen: str | None, model: str) -> bool:
    return chosen is None or session.process.is_model(chosen, model)


def _acted_unasked(session: AgentSession, output: Output) -> Notice | None:
    return acted_unasked(
        session.provider.name,
        session.client.tools.calls.values(),
        output.denied,
        policy=session.process.permissions,
        traits=session.profile,
        offered=session.offered,
    )


def _model_that_ran(
    session: AgentSession, observer: Observer, chosen: str | None
) -> tuple[str | None, ModelEvidence | None, bool]:
    """The model, the evidence for it, and whether it is another than the one chosen."""

    def differs(model: str) -> bool:
        return not (_is_chosen(session, chosen, model) or is_respelling(chosen or "", model))

    if observer.models:  # of several, the one that was not asked for is the news
        model = next(filter(differs, observer.models), observer.models[-1])
        return model, observer.evidence, differs(model)
    if observer.command in ("local", "clear"):  # no model ran
        return None, None, False
    option, settings = session.offered.option("model"), session.client.settings
    if option and isinstance(option.current, str):
        unconfirmed = option.id in settings.unconfirmed
        return option.current, "accepted" if unconfirmed else "reported", differs(option.current)
    return chosen, "accepted" if chosen else None, False
