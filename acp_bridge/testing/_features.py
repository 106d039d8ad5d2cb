"""The scenarios for steering, side questions, typed output and host tools."""

from typing import Any, assert_type

from anyio.to_thread import run_sync
from pydantic import BaseModel

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import PermissionRequest
from acp_bridge._providers.setup import TOOL_SERVER
from acp_bridge._tools.function import Tools, check_tools
from acp_bridge.testing._trial import NoPass, Trial, check, read_until


class Sighting(BaseModel):
    walruses: int


async def steer(trial: Trial) -> str:
    """The message is sent while the turn waits for a permission, so that it cannot have ended."""
    outcomes: list[bool | BridgeError] = []

    async def decide(request: PermissionRequest) -> bool:
        try:
            outcomes.append(await session.steer("Mind the badger."))
        except BridgeError as error:
            outcomes.append(error)
        return True

    async with trial.session(permissions=decide) as session:
        await run_sync(trial.witness.write, trial.cwd / "steered.txt")
        _, seen = await trial.turn(session, "Write the file.")
        if not outcomes:
            raise NoPass("unverified", "it asked no permission, which would have held its turn")
        if isinstance(outcomes[0], BridgeError) and outcomes[0].kind == "unsupported":
            raise NoPass("not offered", "it takes no message during a turn")
        check(outcomes[0] is True, f"steering a running turn gave: {outcomes[0]}")
        check("badger" in seen.text, "the message did not reach the model within the turn")
        check(not await session.steer("Mind the heron."), "an idle session was steered")
        _, seen = await trial.turn(session, "Go on.")
        check("heron" not in seen.text, "a message for no turn reached the model")
    return "a message reached the running turn, and none began a turn"


async def ask(trial: Trial) -> str:
    witness = trial.witness
    async with trial.session() as session:
        await trial.turn(session, "Remember the walrus.")
        before = len(await trial.seen())
        await run_sync(witness.stall)
        async with session.stream("Paint the fence.") as turn:
            called = await read_until(turn, lambda: witness.seen()[before:], trial.patience)
            check(called, "it made no model call")
            result = await session.ask("Where is the heron?")
            seen = (await trial.seen())[-1]
        ended = turn.result.stop_reason
        check(ended == "cancelled", f"the turn did not outlast the question, and ended as {ended}")
        trial.judge(session, result, seen)
        check("heron" in seen.text, f"{witness.name} did not see the question")
        check("walrus" in seen.text, "the question lacked the conversation")
        check("Paint the fence." in seen.text, "the question lacked the running turn")
        _, seen = await trial.turn(session, "Go on.")
        check("heron" not in seen.text, "the question joined the conversation")
    return "a question during a turn knew the conversation, and stayed out of it"


async def output(trial: Trial) -> str:
    async with trial.session() as session:
        await run_sync(trial.witness.say, '{"walruses": "many"}', '```json\n{"walruses": 3}\n```')
        result = await session.prompt("Count them.", output=Sighting)
        first, *later = await trial.seen()
        check('"required": ["walruses"]' in first.text, "the schema did not reach the model")
        check(later and "valid integer" in later[-1].text, "the model was not told what was wrong")
        trial.judge(session, result, later[-1])
        value = assert_type(result.output, Sighting)
        check(value == Sighting(walruses=3), f"the output was {value!r}")
    return "the schema reached the model, and a bad answer was repaired"


async def tools(trial: Trial) -> str:
    def find_animal(number: int) -> str:
        """Name the animal that has this number."""
        return f"walrus-{number}"

    try:
        check_tools([find_animal])
    except BridgeError as error:  # the extra is missing
        raise NoPass("unverified", str(error)) from None
    arguments = {"number": 7}
    await check_tool_call(
        trial, TOOL_SERVER, "find_animal", arguments, gives="walrus-7", tools=[find_animal]
    )
    return "a function of the host's ran, and its result reached the model"


async def check_tool_call(
    trial: Trial,
    server: str,
    tool: str,
    arguments: dict[str, Any],
    *,
    gives: str,
    tools: Tools | None = None,
) -> None:
    """Have the model call an MCP server's tool. The first word of its result shows that it ran."""
    witness = trial.witness
    try:
        async with trial.session(permissions=lambda request: True, tools=tools) as session:
            await run_sync(witness.call_tool, server, tool, arguments)
            _, seen = await trial.turn(session, "Name the animal of the day.")
    except BridgeError as error:
        if error.kind != "unsupported":
            raise
        raise NoPass("not offered", str(error)) from None
    if f"{gives.partition('-')[0]}-" not in seen.text and not witness.knows_agent:
        raise NoPass("unverified", "the stub could not call the tool as this agent offers it")
    check(gives in seen.text, "the tool's result did not reach the model")
