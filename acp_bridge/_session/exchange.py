"""One prompt on the wire: sending it, its deadlines, and cancelling it."""

import contextvars
import logging
from collections.abc import Sequence
from typing import Any

import anyio

from acp_bridge._acp.failures import printable
from acp_bridge._content import Block
from acp_bridge._errors import BridgeError
from acp_bridge._session.connection import Connection
from acp_bridge._session.output import Output
from acp_bridge._transport.peer import Call

logger = logging.getLogger("acp_bridge")

_TOOL_PATIENCE = 6  # times the silence deadline: a build or a test run may say nothing for long
_LATE_OUTPUT_SECONDS = 0.1


class Exchange:
    def __init__(self, connection: Connection, output: Output, blocks: Sequence[Block]) -> None:
        """Sends the prompt. From here until its reply, all output belongs to this turn."""
        self.cancelled = False
        self._connection = connection
        self._output = output
        self._client, self._router = connection.process.client, connection.process.router
        self._call = Call(self._on_reply)
        output.context = contextvars.copy_context()
        output.heard_at = self._sent_at = anyio.current_time()
        params = {"sessionId": self._client.session_id, "prompt": blocks}
        self._client.peer.request("session/prompt", params, self._call)
        if not self._call.done:
            self._router.route_to(output)

    async def reply(self) -> Any:
        """The provider's result. After a cancel it may be None, whatever the provider did."""
        output, client = self._output, self._client
        while not self._call.done and not output.cancelling:
            if output.observer.hopeless:
                await self._abort()
                raise client.failure(output.observer.error)
            if (deadline := self._next_deadline(now := anyio.current_time())) <= now:
                error = self._timeout()
                await self._abort()
                raise error
            self._connection.process.alarm.ring_by(deadline)
            await output.changed.wait()
        if not self._call.done:
            return await self._cancel()
        return client.result(self._call)

    async def _cancel(self) -> Any:
        connection = self._connection
        self.cancelled = True
        self._send_cancel()
        with anyio.move_on_after(connection.provider.timeouts.cancel):
            while not self._call.done:
                await self._output.changed.wait()
        if not self._call.done:
            logger.info("Ending %s, which ignored a cancel.", connection.provider.name)
            await connection.process.stop()
        connection.settle_seconds = _LATE_OUTPUT_SECONDS
        return (self._call.reply or {}).get("result")

    async def _abort(self) -> None:
        self._send_cancel()
        await self._connection.process.stop()

    def _send_cancel(self) -> None:
        self._client.peer.notify("session/cancel", {"sessionId": self._client.session_id})
        self._router.withdraw_questions()  # some providers wait for these before they stop

    def _on_reply(self) -> None:
        self._router.route_to(None)
        if self._output.paused:  # it has stopped waiting for the answers that it asked for
            self._router.withdraw_questions()
        self._output.changed.wake()

    def _next_deadline(self, now: float) -> float:
        """Worked out when it falls due, since moving a timer at each event would be slow."""
        timeouts, output = self._connection.provider.timeouts, self._output
        deadline = min(self._sent_at + timeouts.turn, now + timeouts.silence)
        return deadline if output.paused else min(deadline, output.heard_at + self._patience())

    def _patience(self) -> float:
        silence = self._connection.provider.timeouts.silence
        return silence * _TOOL_PATIENCE if self._client.tools.unfinished else silence

    def _timeout(self) -> BridgeError:
        provider = self._connection.provider
        if anyio.current_time() >= self._sent_at + provider.timeouts.turn:
            what, limit = f"took more than {provider.timeouts.turn:g} s over a turn", "turn"
        else:
            what, limit = f"was silent for {self._patience():g} s", "silence"
        said = f" It last said: {self._output.notices[-1].text}" if self._output.notices else ""
        return BridgeError(
            "timeout",
            f"{provider.name} {what}, and was stopped. Try again, or raise Timeouts.{limit}."
            f"{printable(self._client.secrets.mask(said))}{self._client.stderr_tail}",
            retryable=True,
        )


async def ask(connection: Connection, command: str) -> str:
    """Run one of the provider's own commands, unseen. A failure must not cost the answer."""
    output = Output(None)
    exchange = Exchange(connection, output, [{"type": "text", "text": command}])
    try:
        with anyio.fail_after(connection.provider.timeouts.call):
            await exchange.reply()
    except (BridgeError, TimeoutError) as error:
        logger.warning("%s could not answer %s: %s", connection.provider.name, command, error)
        if not isinstance(error, BridgeError):
            connection.process.end()
        connection.distrust_model()
    return output.messages.text
