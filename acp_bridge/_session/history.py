"""Past turns, to the bytes that the store keeps of them and back. No I/O."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.point import Point
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Message, Result
from acp_bridge._store.rows import HistoryRow
from acp_bridge._util.json import encode, encode_event
from acp_bridge._util.secrets import Secrets
from acp_bridge.entries import Failure, PastTurn
from acp_bridge.events import ToolCall

logger = logging.getLogger("acp_bridge")

_ANSWER_CHARS = "answer_chars"
"""An entry has this key if its text is in the transcript. The answer is so much of that's end."""
_NO_TEXT = "Its message is not kept, since the session has keep_transcript=False."


class EntryWriter:
    """Makes the JSON that the history keeps of one turn.

    Args:
        prompt: Its text, or None if no text is to be kept.
        limit: The most characters of a tool's output.
    """

    def __init__(
        self, prompt: str | None, started_at: datetime | None, secrets: Secrets, limit: int
    ) -> None:
        self.steering: list[str] = []
        self._started_at = started_at
        self._prompt, self._secrets, self._limit = prompt, secrets, limit

    def of(self, result: Result | None, error: Failure | None, *, in_transcript: bool) -> bytes:
        """With an error, `result` is the partial one. `in_transcript` is said of its text."""
        fields: dict[str, Any] = {"prompt": self._prompt or "", "started_at": self._started_at}
        if self.steering and self._prompt is not None:
            fields["steering"] = self.steering
        if result and self._prompt is None:
            result = _without_text(result)
        elif result:
            changes: dict[str, Any] = {
                "tool_calls": tuple(map(self._shortened, result.tool_calls)),
                "denied": tuple(map(self._shortened, result.denied)),
                "output": _as_data(result.output),
            }
            if in_transcript and result.text.endswith(result.answer):
                fields[_ANSWER_CHARS] = len(self._secrets.mask(result.answer))
                changes |= {"text": "", "answer": ""}
            result = result.model_copy(update=changes)
        if error:
            unsaid = {"message": _NO_TEXT, "data": None} if self._prompt is None else {}
            fields["error"] = error.model_copy(update={"partial": result, **unsaid})
        else:
            fields["result"] = result
        data = encode(fields)
        if self._secrets.are_in(data):
            return encode(self._secrets.mask_json(json.loads(data)))
        return data

    def _shortened(self, call: ToolCall) -> ToolCall:
        """Agents repeat an output in several fields. Each that is too large is left out."""
        limit = self._limit
        if len(call.output or "") <= limit and len(encode_event(call)) <= limit:
            return call
        fields = {name: value for name, value in call if len(encode(value)) <= limit}
        for name in ("id", "title", "command", "output"):
            text = getattr(call, name)
            # Masked first, since a key that is cut in two would not be found.
            fields[name] = text and ends_of(self._secrets.mask(text), limit)
        fields["output_truncated"] = len(self._secrets.mask(call.output or "")) > limit
        return ToolCall(**fields)


def ends_of(text: str, chars: int) -> str:
    """At most `chars` of a text, from its beginning and its end, with a mark between them."""
    if len(text) <= chars:
        return text
    mark = f"\n[{len(text) - chars:,} characters are cut here.]\n"
    return text[: chars // 2] + mark + text[len(text) - (chars - chars // 2) :]


def past_turn(row: HistoryRow, messages: Sequence[Message] = ()) -> PastTurn:
    """`messages` are the turn's. Without them its text may be missing."""
    answers = [message for message in messages if message.role == "assistant"]
    text, model = (answers[-1].text, answers[-1].model) if answers else ("", None)
    if row.entry is None:
        prompt = "\n\n".join(message.text for message in messages if message.role == "user")
        result = Result(text=text, answer=text, stop_reason="unknown", model=model, turn_id=row.id)
        return PastTurn(id=row.id, prompt=prompt, result=result)
    try:
        fields = json.loads(row.entry)  # Pydantic's parser does not go as deep as a tool's input.
        if _ANSWER_CHARS in fields:
            answer = text[max(0, len(text) - fields[_ANSWER_CHARS]) :]
            (fields.get("result") or fields["error"]["partial"]).update(text=text, answer=answer)
        return PastTurn.model_validate(fields | {"id": row.id}, by_alias=False, by_name=True)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        problem = f"Turn {quote(row.id)} of the history is damaged. Rewind to the turn before it."
        raise BridgeError("record_damaged", problem) from None


def result_of(turn: PastTurn) -> Result | None:
    """The partial one, if the turn failed."""
    return turn.error.partial if turn.error else turn.result


def point_from(text: str | None) -> Point | None:
    """None for a turn that has none, or a damaged one. The transcript then has to do."""
    with suppress(ValidationError):
        return Point.model_validate_json(text) if text else None
    return None


def with_marks_within(rows: Sequence[HistoryRow], record: Snapshot | None) -> list[HistoryRow]:
    """The turns, with no mark in any conversation but this record's."""

    def within(text: str | None) -> str | None:
        point = point_from(text)
        return point.within(record).model_dump_json() if point else None

    return [row._replace(point=within(row.point), end_point=within(row.end_point)) for row in rows]


def _as_data(output: object) -> Any:
    """The caller's own type may refuse to be JSON, which must not cost the turn its result."""
    try:
        return to_jsonable_python(output, fallback=repr, bytes_mode="base64")
    except Exception as error:
        logger.warning("A turn's output is not kept in the history: %s", type(error).__name__)
        return None


def _without_text(result: Result) -> Result:
    def bare(call: ToolCall) -> ToolCall:
        names = ("id", "tool_kind", "status", "parent_id", "exit_code")
        return ToolCall(**{name: getattr(call, name) for name in names})

    fields = {
        "text": "",
        "answer": "",
        "output": None,
        "notices": (),
        "tool_calls": tuple(map(bare, result.tool_calls)),
        "denied": tuple(map(bare, result.denied)),
    }
    return result.model_copy(update=fields)
