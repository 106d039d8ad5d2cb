"""What the gateway's record of a turn means for the turn's outcome."""

from typing import TYPE_CHECKING

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.usage import ModelUse, summed
from acp_bridge._runner.output import Output
from acp_bridge._runner.session import AgentSession
from acp_bridge.events import Notice

if TYPE_CHECKING:
    from acp_bridge._gateway.ledger import Ledger


def explain_failure(
    ledger: "Ledger", output: Output, failure: BridgeError | None
) -> BridgeError | None:
    """The refusal that ended the turn, in place of whatever the provider made of it."""
    if output.cancelling or output.observer.command in ("local", "clear"):
        return failure
    if failure and failure.kind in ("timeout", "limit_exceeded", "provider_crashed"):
        return failure
    return ledger.fatal_refusal(turn_failed=failure is not None) or failure


async def name_cause(session: AgentSession, refusal: BridgeError) -> None:
    """The gateway knows only what was asked for. The agent's profile may know why it was."""
    swap = await session.foreseen_swap()
    if swap:
        refusal.message = f"{swap} {refusal.message}"


def may_lack_attachment(name: str) -> Notice:
    """Qwen 0.24 meets a refusal by asking again without the images, and does not say so."""
    text = (
        f"The model's API refused a request with the attachment, and {name} asked again. "
        "The model may not have seen the attachment."
    )
    return Notice(severity="warning", text=text)


def went_round(ledger: "Ledger", output: Output, stated: list[ModelUse]) -> bool:
    """Whether a model answered although no request came. `stated` is the provider's own word."""
    observer = output.observer
    if ledger.saw_work or observer.command in ("local", "clear"):
        return False
    if output.cancelling and not output.messages.text:
        return False
    tokens = summed(use.usage for use in stated).get("total_tokens")
    if tokens or observer.models:
        return True
    # A hook's verdict, or a command's, reads like an answer.
    return tokens is None and observer.command == "none" and bool(output.messages.text)


def report_detour(session: AgentSession, output: Output) -> BridgeError | None:
    """A warning under `observe`. Under `enforce` the error, and the process ends."""
    provider = session.provider
    text = (
        f"{provider.name} answered, but the gateway saw no request of the conversation, so the "
        "model is not witnessed and no budget of tokens or cost was kept. Look in its settings "
        "for another address or back end."
    )
    if provider.gateway == "enforce" and not output.cancelling:
        session.process.end()
        return BridgeError("model_refused", text)
    output.emit(Notice(severity="warning", text=text))
    return None
