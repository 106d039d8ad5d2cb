"""The durable record of a session."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, StrictBool, StrictStr, ValidationError

from acp_bridge._errors import BridgeError
from acp_bridge._values import Frozen, FrozenDict, Value, dig, explain

FORMAT_VERSION = 2
"""Format 1 is the same without `instructions_digest` and `cost_total`."""

Conversation = Literal["new", "borrowed", "forked", "established"]
"""How far the provider's own conversation has come.

new          nothing was answered in it yet, so the next prompt brings the transcript along
borrowed     the id is still the source's: the next start makes this fork its own copy
forked       the copy exists, but some providers only save it at its first prompt
established  it holds history; losing it is `conversation_lost`
"""

_Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]  # it names the lease's file
_Word = Annotated[StrictStr, Field(pattern=r"\S")]


class Snapshot(Value):
    """What was chosen for a session. It holds no secret, prompt or transcript."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    format_version: int = FORMAT_VERSION
    id: _Id
    name: _Word | None = None
    provider: _Word
    owner: str = ""
    """A digest of what decides which agent the provider is. A record without one is refused."""
    cwd: _Word
    model: _Word | None = None
    config_options: Frozen[StrictStr | StrictBool] = Field(default_factory=FrozenDict)
    created_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    forked_from: _Id | None = None
    provider_session_id: str | None = None
    conversation: Conversation = "new"
    system_prompt_sent: bool = False
    instructions_digest: StrictStr = ""
    """Of the folder's instructions that the conversation was last given on a prompt."""
    cost_total: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """The provider's running total for the conversation, where that outlives its process."""
    keep_transcript: bool = True
    has_history: bool = False
    """Whether a new conversation must be told of earlier turns."""
    history_start: Annotated[int, Field(ge=0)] = 0
    """How many of the transcript's messages are never handed to a provider."""

    def _with(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def _without_conversation(self) -> Self:
        return self._with(
            provider_session_id=None,
            conversation="new",
            system_prompt_sent=False,
            instructions_digest="",
            cost_total=None,
        )

    def _cleared(self, messages: int) -> Self:
        """With no conversation, and none of the transcript's `messages` to hand over."""
        return self._without_conversation()._with(has_history=False, history_start=messages)


def read_record(source: Snapshot | Mapping[str, Any] | str | bytes, what: str) -> Snapshot:
    """Check a record that has been out of our hands, whatever form it comes in."""
    advice = "Restore it from a copy, or delete the session."
    try:
        if isinstance(source, str | bytes):
            source = json.loads(source.lstrip("\ufeff") if isinstance(source, str) else source)
        fields = dict(source) if isinstance(source, Snapshot | Mapping) else source
        version = dig(fields, "format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise BridgeError(
                "unsupported",
                f"{what} has format {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade acp-bridge.",
            )
        record = Snapshot.model_validate(fields)
        json.dumps(dict(record), ensure_ascii=False, default=str).encode()  # no lone surrogates
    except ValidationError as error:
        problem = explain(error, Snapshot)
    except (ValueError, RecursionError):
        problem = "It is not JSON with valid text."
    else:
        if version not in (1, FORMAT_VERSION):
            problem = "It has no valid format_version."
        elif not record.owner.strip():
            problem = "It has no owner digest."
        elif record.conversation != "new" and not record.provider_session_id:
            problem = "It has a conversation but no provider_session_id."
        else:
            return record._with(format_version=FORMAT_VERSION)
    raise BridgeError("record_damaged", f"{what} is damaged. {problem} {advice}")
