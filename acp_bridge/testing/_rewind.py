"""The scenario for going back a turn."""

from anyio.to_thread import run_sync

from acp_bridge.testing._shell import need_a_shell
from acp_bridge.testing._trial import Trial, check


async def rewind(trial: Trial) -> str:
    """A command's result is in no prompt, call or answer, so only its own turn can bring it."""
    async with trial.session(permissions=lambda request: True) as session:
        await need_a_shell(trial, session)
        offered = await session.offered()
        wanted = trial.models_to_try or reversed(offered.models)
        listed = (id_ for id_ in wanted if id_ in offered.models and id_ != offered.model)
        await session.set_model(
            next((m for m in listed if not m.startswith(("default", "auto"))), None)
        )
        turn_ids = []
        for number in (1, 2, 3):
            half = number * 11  # Gemini 0.47 refuses a command that has `$(` in it.
            await run_sync(trial.witness.run_command, f"printf RESULT-%s%s {half} {half}")
            result, _ = await trial.turn(session, f"Run command {number}.")
            turn_ids.append(result.turn_id)
        await session.rewind(turn_ids[1])
        await run_sync(trial.witness.answer)
        _, seen = await trial.turn(session, "What did they print?")
    check("Run command 3." not in seen.text, "the model got the prompt of an undone turn")
    check("RESULT-3333" not in seen.text, "the model got the result of an undone turn")
    check("Run command 2." in seen.text, "the turns before the undone one were lost")
    has_results = "RESULT-1111" in seen.text and "RESULT-2222" in seen.text
    if not (has_results or trial.provider.base):  # It may not report what its commands print.
        return "the model got the first two turns, and not the third"
    check(has_results, "the results of the turns that remain were lost")
    return "the model got the first two commands' results, and not the third's"
