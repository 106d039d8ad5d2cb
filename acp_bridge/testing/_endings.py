"""The scenario for an answer that the API cuts short."""

from anyio.to_thread import run_sync

from acp_bridge.testing._trial import NoPass, Trial, check

_MORE_THAN_ANY_AGENT_ASKS = 20


async def cut_answer(trial: Trial) -> str:
    """Some agents ask again after a cut, so every reply of the first turn is cut."""
    witness = trial.witness
    async with trial.session() as session:
        await run_sync(witness.cut, "The walrus is", _MORE_THAN_ANY_AGENT_ASKS)
        result = await session.prompt("Describe the walrus.")
        reason = result.stop_reason
        is_unseen = result.model_evidence != "witnessed" and reason == "end_turn"
        if is_unseen and not trial.provider.base:
            raise NoPass("not offered", "it does not tell of a cut, and has no gateway in front")
        check(reason == "max_tokens", f"an answer that was cut ended as {reason}")
        check(result.text.endswith("The walrus is"), f"the cut answer read {result.text!r}")
        await run_sync(witness.answer)
        result, _ = await trial.turn(session, "Go on.")
        check(result.stop_reason == "end_turn", f"the next turn ended as {result.stop_reason}")
    return "a cut answer ended as max_tokens, and the next turn as end_turn"
