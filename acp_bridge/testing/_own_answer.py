"""The scenarios in which something other than the model's answer might pass for it."""

from anyio.to_thread import run_sync

from acp_bridge._api.session import Session
from acp_bridge._model.types import Result
from acp_bridge.events import Text as Piece
from acp_bridge.testing._recipes import RECIPES, StubRecipe
from acp_bridge.testing._trial import NoPass, Trial, check
from acp_bridge.testing._witness import FakeWitness, StubWitness
from fake_providers.stubs import Request, Stub, SubAgent, Text

_DELEGATING = Text("I will ask.", input_tokens=300, output_tokens=30)
_ADVICE = Text("Ship it.", input_tokens=500, output_tokens=50)
_VERDICT = Text("Hold it.", input_tokens=700, output_tokens=70)
# An agent keeps a summary only if that is shorter than what it replaces.
_LONG = Text(" ".join(f"walrus-{number}" for number in range(2000)), input_tokens=40_000)


async def sub_agent(trial: Trial) -> str:
    witness, step = trial.witness, SubAgent("Judge the walrus.", after=_DELEGATING)
    async with trial.session(permissions="all") as session:
        if not witness.knows_agent:
            await trial.turn(session, "Show your tools.")
        if isinstance(witness, FakeWitness):
            await run_sync(witness.work_aside, _DELEGATING.text, _ADVICE.text, _VERDICT.text)
        elif isinstance(witness, StubWitness):
            if not (witness.knows_agent or witness.stub.has_tool_for(step)):
                raise NoPass("not offered", "the stub finds no tool of its that starts a sub-agent")
            witness.stub.script(step, _ADVICE, _VERDICT)
        before = len(await trial.seen())
        result = await _answer(session, "Ask for a verdict.")
        trial.judge(session, result, (await trial.seen())[-1])
    if isinstance(witness, StubWitness):
        turns = witness.stub.turns[before:]
        if all("Ask for a verdict." in turn.text for turn in turns):
            check(not witness.knows_agent, "it started no sub-agent")
            raise NoPass("unverified", "the stub could not start a sub-agent of this agent's")
        if result.model_evidence == "witnessed":
            _check_tokens(result, turns)
    own = f"{_DELEGATING.text}\n\n{_VERDICT.text}"
    check(result.text == own, f"the model said {own!r}, but the text was {result.text!r}")
    # An agent may part its messages by a blank line of its own, as `acp-bridge agent` does.
    answer = result.answer if trial.provider.base else result.answer.lstrip("\n")
    check(answer == _VERDICT.text, f"the answer was {result.answer!r}")
    return "a sub-agent's words stayed out of the answer"


def _check_tokens(result: Result, turns: list[Request]) -> None:
    """Titles and routing are left out, since an agent may ask for those after its turn."""
    steps = [_DELEGATING, _ADVICE, _VERDICT]
    steps += [Text()] * (len(turns) - len(steps))  # such as a call that waits for the sub-agent
    used = sum(step.input_tokens + step.output_tokens for step in steps)
    aside = sum(use.usage.total_tokens or 0 for use in result.models if use.role == "side")
    stated = (result.usage.total_tokens or 0) - aside
    check(stated == used, f"it and its sub-agent used {used} tokens, but {stated} were reported")


async def compaction(trial: Trial) -> str:
    witness, recipe = trial.witness, RECIPES.get(trial.provider.base or "")
    async with trial.session(env=recipe.compaction_env if recipe else None) as session:
        if isinstance(witness, FakeWitness):
            await run_sync(witness.work_aside, "", "The summary.", _VERDICT.text)
            result = await _answer(session, "Give your verdict.")
            check(result.text == _VERDICT.text, f"the text was {result.text!r}")
            return "a summary stayed out of the answer"
        assert isinstance(witness, StubWitness)
        stub = witness.stub
        full = recipe.full_context if recipe else StubRecipe.full_context
        await _says_only(session, stub, _LONG)
        await _says_only(session, stub, Text("That is all.", input_tokens=full))
        await _says_only(session, stub, _LONG)
        automatic = _compactions(stub)
        if not (automatic or recipe):
            raise NoPass("unverified", "the stub saw no request that it knows for a compaction")
        check(automatic, "it did not compact a full context")
        command = recipe and recipe.compact_command
        if not command:
            return "it compacted by itself, and nothing of that was in an answer"
        result = await _answer(session, command)
        check(not result.text, f"{command} was answered with {result.text!r}")
        check(_compactions(stub) > automatic, f"{command} ended before any compaction")
        await _says_only(session, stub, _VERDICT)
    return f"it compacted by itself and on {command}, and nothing of that was in an answer"


async def _says_only(session: Session, stub: Stub, step: Text) -> None:
    stub.script(step)
    result = await _answer(session, "Tell me more.")
    check(step.text in result.text, "the model's words are not in the text")
    # An agent may have the model go on after a compaction, which gets the stub's usual answer.
    rest = result.text.replace(step.text, "").replace(Text().text, "").strip()
    check(not rest, f"the text has {rest!r}, which is no answer of the model's")


def _compactions(stub: Stub) -> int:
    return sum(request.is_compaction for request in stub.requests)


async def _answer(session: Session, prompt: str) -> Result:
    """Unlike `Trial.turn`, this allows requests for other models and without the prompt."""
    async with session.stream(prompt) as turn:
        pieces = [event async for event in turn if isinstance(event, Piece)]
    streamed = "".join(piece.text for piece in pieces if not piece.parent_id)
    check(streamed == turn.result.text, f"{streamed!r} was streamed, and is not the result's text")
    calls = {None, *(call.id for call in turn.result.tool_calls)}
    check(all(piece.parent_id in calls for piece in pieces), "a parent_id names no tool call")
    return turn.result
