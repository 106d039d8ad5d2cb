"""`/rewind`, since editors hide their own buttons for going back from an external agent."""

import re
from collections.abc import Sequence

from acp_bridge._api.session import Session
from acp_bridge._as_agent.tool_calls import fenced
from acp_bridge._model.content import Part
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge.events import Command

_ARGUMENTS = "[TURNS] [--files] [--force]"
COMMAND = Command.model_validate(
    {
        "name": "rewind",
        "description": "Undo the last turn, or that many. --files also puts their files back.",
        "input": {"hint": _ARGUMENTS},
    }
)


def rewind_arguments(parts: Sequence[Part]) -> list[str] | None:
    """None unless the prompt is this command."""
    text = parts[0] if parts else None
    if isinstance(text, str) and re.match(r"\s*/rewind(\s|$)", text):
        return text.split()[1:]
    return None


async def rewind(session: Session, arguments: list[str]) -> str:
    """Returns the answer, which names what is gone: the editor goes on showing those turns."""
    files, force = "--files" in arguments, "--force" in arguments
    rest = " ".join(word for word in arguments if word not in ("--files", "--force")) or "1"
    if not re.fullmatch(r"[1-9][0-9]{0,8}", rest) or (force and not files):
        usage = f"/rewind {_ARGUMENTS}, with a number above 0, and --force only with --files"
        raise BridgeError("invalid_argument", f"Nothing was undone. Write it as {usage}.")
    if files and not session.snapshot().checkpoints:
        message = "This session keeps no files. Those begun by `agent --checkpoints` do."
        raise BridgeError("unsupported", f"Nothing was undone. {message}")
    turns, count = await session.history(), int(rest)
    if not turns:
        return "There is no turn to undo."
    if count > len(turns):
        message = f"Nothing was undone. Give a number up to {len(turns)}, which undoes all turns."
        raise BridgeError("invalid_argument", message)
    kept, undone = turns[:-count], turns[-count:]
    rewound = await session.rewind(kept[-1].id if kept else None, files=files, force=force)

    lines = [f"Undid {count} turn{'s' if count > 1 else ''}:"]
    lines.append(fenced("\n".join(quote(" ".join(turn.prompt.split())) for turn in undone)))
    changes = [f"{change.kind} {quote(change.path)}" for change in rewound.restored]
    changes += [f"not put back, since no checkpoint has it: {quote(p)}" for p in rewound.left_out]
    if rewound.overwritten:
        changes.append(f"what was overwritten is in {rewound.overwritten}")
    lines += ["Files:", fenced("\n".join(changes))] if changes else ["No file was put back."]
    return "\n\n".join(lines)
