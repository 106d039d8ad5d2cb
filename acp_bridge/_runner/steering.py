"""Messages that are added to a prompt while it runs."""

import anyio

from acp_bridge._acp import verbs
from acp_bridge._acp.failures import METHOD_NOT_FOUND
from acp_bridge._model.content import Block
from acp_bridge._model.errors import BridgeError
from acp_bridge._runner.commands import check_attachments
from acp_bridge._runner.output import Output
from acp_bridge._runner.session import AgentSession
from acp_bridge._transport.peer import Call

_RETRY_SECONDS = 0.1
_LATE_OUTPUT_SECONDS = 0.1


class Steering:
    """Owns which messages the agent has taken into one prompt's turn."""

    def __init__(self, session: AgentSession, prompt: Call, output: Output) -> None:
        self.taken: list[list[Block]] = []
        self._session = session
        self._prompt = prompt
        self._output = output
        self._unanswered = 0

    async def send(self, blocks: list[Block]) -> bool:
        """False if the turn ended first."""
        session, process = self._session, self._session.process
        name, seconds = session.provider.name, session.provider.timeouts.call
        steers = process.agent.steers and process.agent.version >= process.profile.steers_since
        if self._is_running() and not steers:
            raise _unsupported(name)
        await check_attachments(session, blocks)
        with anyio.move_on_after(seconds), process.router.reading_ahead():
            while self._is_running():
                if await self._offer(blocks):
                    return True
                # It has the prompt, and has yet to begin the turn or has just ended it.
                with anyio.move_on_after(_RETRY_SECONDS):
                    await self._output.changed.wait()
            return False
        raise BridgeError(
            "timeout",
            f"{name} did not take the message within {seconds:g} s. The turn goes on. Try again, "
            "or raise Timeouts.call.",
            retryable=True,
            remedy="raise_timeout",
        )

    async def settle(self) -> None:
        """Wait for the answers that trail the prompt's, so that no message joins the next turn."""
        if self._unanswered:
            with anyio.move_on_after(self._session.provider.timeouts.cancel):
                while self._unanswered:
                    await self._output.changed.wait()
            if self._unanswered:
                self._session.process.end()

    def _is_running(self) -> bool:
        return not (self._prompt.done or self._output.cancelling)

    async def _offer(self, blocks: list[Block]) -> bool:
        process = self._session.process
        client, dialect = process.client, process.profile.dialect

        def on_reply() -> None:
            self._unanswered -= 1
            self._output.changed.wake()
            outcome = verbs.steering_outcome(call)
            if outcome == "taken":
                self.taken.append(blocks)
            elif outcome == "began_a_turn":  # although it was asked not to
                verbs.cancel_prompt(client)
                process.router.expect_late_output(_LATE_OUTPUT_SECONDS)

        call = Call()
        call.on_done(on_reply)
        verbs.steer(client, dialect.reword(dialect.as_text(blocks)), call)
        self._unanswered += 1
        while not call.done:
            await self._output.changed.wait()
        try:
            if call.reply:  # otherwise the process has gone, which the turn reports
                client.result(call)
        except BridgeError as error:
            raise _unsupported(client.name) if error.code == METHOD_NOT_FOUND else error from None
        return verbs.steering_outcome(call) == "taken"


def _unsupported(name: str) -> BridgeError:
    return BridgeError(
        "unsupported",
        f"{name} cannot take a message during a turn. Cancel the turn or wait for it, then prompt.",
    )
