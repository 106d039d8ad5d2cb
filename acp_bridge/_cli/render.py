"""Showing a turn: the answer on stdout and the rest on stderr, or all of it as JSON lines."""

import sys
from decimal import Decimal

import anyio

from acp_bridge import events
from acp_bridge._api.session import Session
from acp_bridge._api.turn import Turn
from acp_bridge._cli import output
from acp_bridge._cli.options import Settings
from acp_bridge._cli.tool_lines import ToolLines, title_of
from acp_bridge._model.types import Result, Usage


class Renderer:
    def __init__(self, settings: Settings, *, discards_text: bool, typed: bool) -> None:
        self.screen = anyio.Lock(fast_acquire=True)
        self.tools = ToolLines()
        self._settings = settings
        self._piped = not output.is_terminal(sys.stdout)
        self._holds_back = self._piped and discards_text
        """A pipe cannot take text back, so it then gets each message only once that is whole."""
        self._typed = typed
        """Whether stdout is for the value of `--output-schema` alone."""
        self._held: list[str] = []
        self._mid_line = False

    async def follow(self, turn: Turn) -> None:
        """Show its events until it ends."""
        while True:
            with anyio.CancelScope(deadline=self.tools.deadline) as waiting:
                event = await anext(turn, None)
            if waiting.cancelled_caught:
                async with self.screen:
                    self.tools.show_waiting()
            elif event is None:
                return
            else:
                await self._event(event)

    async def _event(self, event: events.Event) -> None:
        async with self.screen:
            if self._settings.json:
                await output.stream(output.json_line(event))
            elif self._typed or (isinstance(event, events.Text) and event.parent_id):
                self._aside(event)
            elif isinstance(event, events.Text):
                self.tools.show_waiting()
                self._held.append(event.text)
                if not self._holds_back:
                    await self._release()
            elif isinstance(event, events.TextDiscarded):
                await self._discard(event.text)
            else:
                if isinstance(event, events.ToolCall) and not event.parent_id:
                    await self._release()
                self._aside(event)

    async def end_answer(self) -> None:
        await self._release()
        await self._end_line()
        self.tools.show_waiting()

    async def result(self, result: Result, session: Session, *, asked: bool) -> None:
        if self._settings.json:
            session_id = session.id if self._settings.session else None
            about = {"provider": session.provider, "session_id": session_id}
            await output.stream(output.json_line({"kind": "result", **dict(result), **about}))
            return
        if self._typed and result.stop_reason != "cancelled":
            await output.stream(output.json_line(result.output))
        for change in result.changes:
            output.note(f"{change.kind}: {output.one_line(change.path)}", "dim")
        for call in result.denied:
            output.note(f"refused: {title_of(call)}", "yellow")
        if result.denied and not asked:
            how = "--permissions write, or with --permissions ask on a terminal"
            output.note(f"hint: To allow such calls, run with {how}.")
        if result.stop_reason != "end_turn":
            output.note(f"stopped: {output.one_line(result.stop_reason)}", "yellow")
        closing = "; ".join(filter(None, [_model_of(result, session), _spent(result.usage)]))
        if closing:
            output.note(output.one_line(closing), "yellow" if result.substituted else "dim")
        others = [f"{u.model} ({u.role})" for u in result.models if u.model != result.model]
        if others and result.model_evidence == "witnessed":
            output.note(output.one_line(f"also: {', '.join(others)}"), "dim")

    async def _end_line(self) -> None:
        if not self._piped:
            output.end_line()
        elif self._mid_line:
            await output.stream("\n")
        self._mid_line = False

    async def _discard(self, text: str) -> None:
        held = "".join(self._held)
        if held.endswith(text):
            self._held = [held.removesuffix(text)]
            return
        self._held.clear()
        await self._end_line()
        output.note("warning: The agent abandoned the message above.", "yellow")

    async def _release(self) -> None:
        text = "".join(self._held)
        self._held.clear()
        if text:
            self._mid_line = not text.endswith("\n")
            shown = text if self._piped else text.replace("\r", "")
            await output.stream(output.safe(shown, piped=self._piped))

    def _aside(self, event: events.Event) -> None:
        match event:
            case events.ToolCall():
                self.tools.update(event)
            case events.PermissionDecided():
                self.tools.decided(event.tool_call, granted=event.granted)
            case events.Notice():
                text = output.one_line(f"{event.severity}: {event.text} {event.description or ''}")
                output.note(text, "dim" if event.severity == "info" else "yellow")
            case events.HistoryHandedOver():
                cut = ", without the beginning" * event.truncated
                output.note(f"history: handed over {event.messages} messages{cut}", "dim")
            case events.Attachment():
                kind = output.one_line(str(event.content.get("type")))
                output.note(f"The answer has a part of type {kind}; --json prints it.", "yellow")
            case events.ModelRequest() if self._settings.verbose:
                outcome = "refused" if event.refused else event.status or "cut off"
                tokens = f", {event.usage.total_tokens} tokens" * bool(event.usage.total_tokens)
                line = f"request: {event.model} ({event.role}), {outcome}{tokens}"
                output.note(output.one_line(line), "dim")
            case events.Text() if self._settings.verbose and event.parent_id and event.text.strip():
                output.note(output.one_line(f"sub-agent: {event.text}"), "dim")
            case events.Thought() if self._settings.verbose and event.text.strip():
                output.note(output.one_line(f"thought: {event.text}"), "dim")


def _model_of(result: Result, session: Session) -> str:
    ran = f"{result.model} ({result.model_evidence})" if result.model else "unknown"
    if result.substituted:
        return f"model: {ran}, substituted for {session.model}"
    return f"model: {ran}" if result.model or result.stop_reason != "cancelled" else ""


def _spent(usage: Usage) -> str:
    """The tokens and the cost, as far as they are known."""
    amounts, caveats = [], []
    if usage.total_tokens is not None:
        amounts.append(f"{usage.total_tokens:,} tokens")
    if usage.cost is not None:
        amounts.append(_money(usage.cost, usage.currency))
        if usage.cost_estimated:
            caveats.append("estimated")
    if amounts and usage.incomplete:
        caveats.append("incomplete")
    return ", ".join(amounts) + (f" ({', '.join(caveats)})" if caveats else "")


def _money(cost: float, currency: str | None) -> str:
    """A small amount keeps two digits that count, so that it does not pass for nothing."""
    amount = format(Decimal(f"{cost:.2g}"), "f") if 0 < cost < 0.1 else f"{cost:,.2f}"
    if currency == "USD":
        return f"${amount}"
    return f"{amount} {currency}" if currency else f"cost {amount}"
