"""Bringing a provider up to date by prompt, where it cannot keep things itself."""

import hashlib
import re

from acp_bridge._acp.failures import cause_of
from acp_bridge._content import Block
from acp_bridge._errors import BridgeError
from acp_bridge._providers.provider import Provider, quirks_of
from acp_bridge._store.tables import Transcript
from acp_bridge.events import HistoryHandedOver

_OUR_TAGS = re.compile(r"<(?=/?(?:user|assistant|earlier_conversation)>)")


def system_prompt_block(text: str) -> Block:
    lead = "Follow these instructions for the whole conversation."
    return {"type": "text", "text": f"{lead}\n<instructions>\n{text}\n</instructions>\n"}


def folder_block(text: str) -> Block:
    lead = (
        "These are the instruction files of the working directory. Follow them for the whole "
        "conversation, in place of any earlier version."
    )
    return {"type": "text", "text": f"{lead}\n<instructions>\n{text}\n</instructions>\n"}


def digest(instructions: str) -> str:
    """Tells a later process whether a conversation has had these instructions."""
    return hashlib.sha256(instructions.encode(errors="replace")).hexdigest() if instructions else ""


def handover(transcript: Transcript, chars: int) -> tuple[Block, HistoryHandedOver]:
    """The end of a transcript as a prompt block, with at most `chars` of its text."""
    messages = transcript.messages
    excess = sum(len(message.text) for message in messages) - chars
    truncated = excess > 0 or not transcript.whole
    lines = [
        "This conversation began earlier. Here is its transcript, as context: do not answer it. "
        "The new message comes after it.",
        "<earlier_conversation>",
        *["[The beginning is left out.]"] * truncated,
    ]
    for position, message in enumerate(messages):
        text = message.text[max(excess, 0) :] if position == 0 else message.text
        # An answer must not be able to pass itself off as something that the user said.
        lines.append(f"<{message.role}>{_OUR_TAGS.sub('&lt;', text)}</{message.role}>")
    block = {"type": "text", "text": "\n".join([*lines, "</earlier_conversation>\n"])}
    return block, HistoryHandedOver(messages=len(messages), truncated=truncated)


def conversation_lost(provider: Provider, refusal: BridgeError | None) -> BridgeError:
    cause = cause_of(refusal) if refusal else "It cannot resume it, and there is no transcript."
    hint = quirks_of(provider).resume_hint
    return BridgeError(
        "conversation_lost",
        f"{provider.name} no longer has this session's conversation: {cause}\n"
        f"{hint}{' ' * bool(hint)}"
        "Check its home and the session's directory. Or go on in a new conversation with "
        "switch_provider(): name the same provider, give the model and options again, and "
        "pass history=False to leave the transcript behind.",
        code=refusal.code if refusal else None,
        data=refusal.data if refusal else None,
    )
