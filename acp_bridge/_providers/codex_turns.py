"""What codex makes of a prompt, and what its output means."""

import re
from collections.abc import Sequence
from typing import Any

from acp_bridge._model.content import Block
from acp_bridge._model.types import Launch, ModelUse
from acp_bridge._model.values import dig
from acp_bridge._providers.codex_config import given_config
from acp_bridge._providers.quirks import ESCAPE, CommandKind, Observer, Setup
from acp_bridge.events import Event, Notice, Text, Thought, Unknown

_REROUTED = re.compile(r"Model rerouted\W+(?:Switched )?from \S+ to (\S+?)[.,:]?(?:\s|$)")
# 0.15 and 0.16 send each of these as one chunk of the answer, with nothing to mark it.
_WARNINGS = (
    "Context compacted\n",
    "Exceeded skills context budget",
    "Falling back from WebSockets to HTTPS transport",
    "Heads up: Long threads and multiple compactions",
    "Model metadata for `",
    "Model rerouted from ",
    "Skill descriptions were shortened to fit",
    "This session was recorded with model `",
    "Under-development features enabled: ",
    "Your account was flagged for potentially high-risk",
)
# Neither generation has a command that drops the conversation. Other names are text.
_COMMON: dict[str, CommandKind] = {
    "compact": "turn",
    "logout": "forbidden",
    "review": "turn",
    "review-branch": "turn",
    "review-commit": "turn",
}
# Its init is a prompt, whose write asks as any other does.
_OLDER: dict[str, CommandKind] = {**_COMMON, "init": "turn"}
_CURRENT: dict[str, CommandKind] = {
    **_COMMON,
    "goal": "turn",
    "mcp": "local",
    "plan": "local",
    "rename": "local",
    "skills": "local",
    "status": "local",
}
# 2.13 skips white space, as JavaScript defines it, both before and after the slash.
_COMMAND = re.compile(r"[\s\ufeff]*/[\s\ufeff]*([^\s\ufeff]+)(.*)", re.DOTALL)
_OLDER_COMMAND = re.compile(r"/(\S+)(.*)", re.DOTALL)


def command_kind(blocks: Sequence[Block], *, older: bool) -> CommandKind:
    name, argument = _command(blocks[0], _OLDER_COMMAND if older else _COMMAND)
    if older:
        return "none" if name.startswith("review-") and not argument else _OLDER.get(name, "none")
    name = name.lower()
    if name in ("goal", "review-branch", "review-commit") and not argument:
        return "local"  # it only prints how to use it
    if name == "goal" and argument.lower() in ("clear", "pause"):
        return "local"
    return _CURRENT.get(name, "none")


def as_text(blocks: Sequence[Block]) -> list[Block]:
    """Only the first block can be a command, and only under a name that codex knows."""
    first, *others = blocks
    if _command(first)[0].lower() in {*_CURRENT, *_OLDER, "undo"}:  # 0.13 has /undo
        first = first | {"text": ESCAPE + first["text"]}
    return [first, *others]


def _command(block: Block, pattern: re.Pattern[str] = _COMMAND) -> tuple[str, str]:
    found = pattern.match(block["text"]) if block["type"] == "text" else None
    return (found[1], found[2].strip()) if found else ("", "")


class CodexObserver(Observer):
    _command_name = ""
    _review = ""
    review_model: object = None
    """A review runs on this, if it is set, and nothing on the wire says so."""

    def begin(self, blocks: Sequence[Block], command: CommandKind) -> None:
        super().begin(blocks, command)
        self._command_name = "" if command == "none" else _command(blocks[0])[0].lower()
        if command == "turn" and self._command_name.startswith("review"):
            self.saw_model(self.lasting.review_model)

    def started(self, launch: Launch, setup: Setup) -> None:
        super().started(launch, setup)
        self.review_model = given_config(launch.env).get("review_model")

    def uses(self, reply: Any, model: str | None) -> list[ModelUse]:
        uses = super().uses(reply, model)
        if self._command_name == "compact":
            return [use.model_copy(update={"role": "compaction"}) for use in uses]
        return uses

    def sift(self, event: Event) -> Event | None:
        if type(event) is Text and event.message_id is None:  # in 2.13, not the model's text
            if self.error:
                self.error["data"] = {"message": event.text.strip()}
                return None
            if event.text.startswith(_WARNINGS):
                event = Notice(severity="warning", text=event.text.strip())
            elif self._command_name.startswith("review"):  # 0.15 and 0.16 send it twice
                if event.text.strip() == self._review:
                    return None
                self._review = event.text.strip()
        if type(event) is Thought and event.text.startswith(_WARNINGS):
            event = Notice(severity="warning", text=event.text.strip())
        if type(event) is Notice:
            if rerouted := _REROUTED.search(f"{event.text} {event.description or ''}"):
                self.saw_model(rerouted[1])
        elif type(event) is Unknown and (status := dig(event.data, "_meta", "codex")):
            # 2.13 ends a failed request as `end_turn`, with this and the error as text.
            if dig(status, "threadStatus", "type") == "systemError":
                self.error = {"message": "The model's API refused the request."}
            if dig(status, "error", "willRetry"):
                return Notice(severity="warning", text=str(dig(status, "error", "message")))
            return None if dig(status, "threadStatus") else event
        return event
