"""What rides in front of a prompt, where a provider cannot keep or read it by itself."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Sequence

from acp_bridge._model.content import Block
from acp_bridge._model.snapshot import Snapshot, is_unanswered
from acp_bridge._model.types import Message
from acp_bridge._runner.session import AgentSession
from acp_bridge._session.history import ends_of, past_turn, result_of
from acp_bridge._store.rows import HistoryRow, Transcript
from acp_bridge.events import HistoryHandedOver, ToolCall

_OUR_TAGS = re.compile(
    r"<(?=/?(?:user|assistant|command|output|exit_code|earlier_conversation|running_turn)>)"
)
_COMMAND_CHARS = 2000
_WITHDRAWN = "The instructions that the application gave for this conversation no longer hold."


def instructions(agent: AgentSession, snapshot: Snapshot) -> list[Block]:
    """Those that the conversation has not had."""
    blocks, system_prompt, folder = [], agent.provider.system_prompt, agent.setup.folder
    is_heeded = is_unanswered(snapshot) or agent.profile.dialect.renews_system_prompt
    if system_prompt and not (
        (agent.has_system_prompt and is_heeded) or snapshot.system_prompt_sent
    ):
        blocks.append(_system_prompt_block(system_prompt))
    elif snapshot.system_prompt_sent and not system_prompt:
        blocks.append({"type": "text", "text": f"{_WITHDRAWN}\n"})
    if folder.instructions and _digest(folder.instructions) != snapshot.instructions_digest:
        blocks.append(_folder_block(folder.instructions))
    return blocks


def given(agent: AgentSession) -> tuple[bool, str]:
    """What the record notes once a prompt has carried `instructions`."""
    folder = agent.setup.folder
    return bool(agent.provider.system_prompt), _digest(folder.instructions)


def _system_prompt_block(text: str) -> Block:
    lead = "Follow these instructions for the whole conversation, in place of any earlier version."
    return {"type": "text", "text": f"{lead}\n<instructions>\n{text}\n</instructions>\n"}


def _folder_block(text: str) -> Block:
    lead = (
        "These are the instruction files of the working directory. Follow them for the whole "
        "conversation, in place of any earlier version."
    )
    return {"type": "text", "text": f"{lead}\n<instructions>\n{text}\n</instructions>\n"}


def _digest(instructions: str) -> str:
    """Tells a later process whether a conversation has had these instructions."""
    return hashlib.sha256(instructions.encode(errors="replace")).hexdigest() if instructions else ""


def handover(
    transcript: Transcript, first: int, turns: Sequence[HistoryRow], chars: int
) -> tuple[Block, HistoryHandedOver]:
    """The end of a transcript as a prompt block, with at most `chars` of its text.

    `first` is the position of its first message. The commands of `turns` get the room that the
    messages leave, the latest first.
    """
    lead = (
        "This conversation began earlier. Here is its transcript, as context: do not answer it. "
        "The new message comes after it."
    )
    messages = transcript.messages
    excess = sum(len(message.text) for message in messages) - chars
    truncated = excess > 0 or not transcript.whole
    commands = _commands(turns, room=-excess)
    lines = [lead, "<earlier_conversation>", *["[The beginning is left out.]"] * truncated]
    for position, message in enumerate(messages, first):
        lines += commands.get(position, ())
        lines.append(_quoted(message, max(excess, 0) if position == first else 0))
    block = {"type": "text", "text": "\n".join([*lines, "</earlier_conversation>\n"])}
    return block, HistoryHandedOver(messages=len(messages), truncated=truncated)


def _commands(turns: Sequence[HistoryRow], room: int) -> dict[int, deque[str]]:
    """Lines for the commands that ran, by the position of the answer that they come before."""
    lines: dict[int, deque[str]] = defaultdict(deque)
    for row in reversed(turns):
        for call in reversed(_commands_run_in(row)):
            line = _tagged("command", ends_of(call.command or "", _COMMAND_CHARS))
            line += _tagged("output", ends_of(call.output or "", _COMMAND_CHARS))
            if call.exit_code:
                line += _tagged("exit_code", str(call.exit_code))
            room -= len(line)
            if room < 0:
                lines[row.end_message - 1].appendleft("[Earlier commands are left out.]")
                return lines
            lines[row.end_message - 1].appendleft(line)
    return lines


def _commands_run_in(row: HistoryRow) -> list[ToolCall]:
    if row.first_message == row.end_message:
        return []
    result = result_of(past_turn(row))
    refused = {call.id for call in result.denied} if result else ()
    calls = result.tool_calls if result else ()
    return [call for call in calls if call.command and call.id not in refused]


def under_way(messages: Sequence[Message], chars: int) -> Block:
    """A running turn, for a side question, with the last `chars` of each message."""
    lead = (
        "This turn of the conversation is still running elsewhere. Here it is so far, as context: "
        "do not carry on with it. Answer only the question that comes after it."
    )
    lines = [_quoted(message, -chars) for message in messages]
    return {
        "type": "text",
        "text": "\n".join([lead, "<running_turn>", *lines, "</running_turn>\n"]),
    }


def _quoted(message: Message, start: int) -> str:
    return _tagged(message.role, message.text[start:])


def _tagged(tag: str, text: str) -> str:
    # An answer or an output must not be able to pass itself off as something that the user said.
    return f"<{tag}>{_OUR_TAGS.sub('&lt;', text)}</{tag}>"
