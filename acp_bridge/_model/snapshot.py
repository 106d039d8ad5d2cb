"""The durable record of a session, and every step from one record to the next. No I/O."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, FailFast, Field, StrictBool, StrictStr, ValidationError

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.identity import digest_of, identity_digest_of, is_owner
from acp_bridge._model.provider import Provider
from acp_bridge._model.values import (
    MOST_JSON_VALUES,
    Frozen,
    FrozenDict,
    Value,
    dig,
    explain,
    first_fields,
    has_more_values,
)

FORMAT_VERSION = 3
"""Of records, archives and stores alike. A field that an earlier record lacks takes its default."""

Conversation = Literal["new", "borrowed", "forked", "established"]
"""How far the provider's own conversation has come.

new          nothing was answered in it yet, so the next prompt brings the transcript along
borrowed     the id is another's, after a fork or a rewind: the next start makes its own copy
forked       the copy exists, but some providers only save it at its first prompt
established  it holds history; losing it is `conversation_lost`
"""

OnLost = Literal["raise", "transcript"]
"""What to do if the provider no longer has an established conversation."""

Rebind = bool | Literal["same_identity"]
"""Whether a record may move to a provider with another digest."""

_TITLE_CHARS = 80
_Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]  # it names the lease's file
_Word = Annotated[StrictStr, Field(pattern=r"\S")]


class Snapshot(Value):
    """A session's record without its history: its choices, and where its conversation stands.

    It holds no secret, and no text other than its title. Keep it whole, as `model_dump_json()`
    gives it, and hand that to `Bridge.restore_session`. Every later release reads it.
    """

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    format_version: int = FORMAT_VERSION
    """The version of the format, which is 3. Snapshots of formats 1 and 2 are read too."""
    id: _Id
    """The session's id."""
    name: _Word | None = None
    """The session's name, if it has one."""
    provider: _Word
    """The name of its provider."""
    owner: str = ""
    """A digest of the provider that the session belongs to.

    Opening it with a provider whose digest differs is `owner_mismatch`. A record without one is
    `record_damaged`.
    """
    identity_digest: StrictStr | None = None
    """A digest of the provider's `identity` alone. None in a record from before format 2."""
    cwd: _Word
    """The folder, as a full path with links resolved."""
    additional_dirs: Annotated[tuple[_Word, ...], FailFast()] = ()
    """The further directories that the agent may work in."""
    model: _Word | None = None
    """The chosen model, or None."""
    config_options: Frozen[StrictStr | StrictBool] = Field(default_factory=FrozenDict)
    """The chosen options, by id."""
    created_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    """When the session was created or forked."""
    updated_at: datetime = Field(default_factory=lambda fields: fields["created_at"])
    """When a turn last ended or was undone. Until then it is `created_at`.

    Because of this field, `on_change` is called after every turn.
    """
    title: StrictStr | None = None
    """The first 80 characters of the first prompt, on one line and with keys masked.

    It is None until then, with `keep_transcript=False`, and for a session that an earlier release
    began.
    """
    forked_from: _Id | None = None
    """The id of the session that this one is a fork of."""
    provider_session_id: str | None = None
    """The agent's own id for the conversation, once there is one."""
    conversation: Conversation = "new"
    """How far the agent's conversation has come.

    - `new`: nothing has been answered in it.
    - `borrowed`: after a fork or a rewind, it is another's until the next start makes a copy.
    - `forked`: it has been copied, and not prompted yet.
    - `established`: it holds history, so losing it is `conversation_lost`.
    """
    cut: StrictStr | None = None
    """Where the copy of a borrowed conversation is to end. None takes all of it."""
    copy_of: StrictStr | None = None
    """The id of the first conversation, if this one descends from it by copies of its files."""
    system_prompt_sent: bool = False
    """Whether the conversation has been given the provider's system prompt."""
    instructions_digest: StrictStr = ""
    """A digest of the folder's instructions that the conversation was last given on a prompt."""
    cost_total: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """The agent's running total for the conversation, from which a turn's cost is worked out."""
    strayed_mode: StrictStr | None = None
    """A mode that the agent went into by itself, until a notice says that yours was set again."""
    keep_transcript: bool = True
    """Whether the text of its turns is stored."""
    checkpoints: bool = False
    """Whether it keeps what each turn changes in the folder."""
    on_lost: OnLost = "raise"
    """What a prompt does if the agent has lost the conversation. See `Bridge.create_session`."""
    has_history: bool = False
    """Whether a new conversation must be told of earlier turns."""
    history_start: Annotated[int, Field(ge=0)] = 0
    """How many of the transcript's first messages are never handed to an agent."""


def read_record(source: Snapshot | Mapping[str, Any] | str | bytes, what: str) -> Snapshot:
    """Check a record that has been out of our hands, whatever form it comes in."""
    advice = "Restore it from a copy, or delete the session."
    if isinstance(source, str | bytes) and has_more_values(source, MOST_JSON_VALUES):
        problem = f"It has more than {MOST_JSON_VALUES:,} JSON values."
        raise BridgeError("record_damaged", f"{what} is damaged. {problem} {advice}")
    try:
        if isinstance(source, str | bytes):
            source = json.loads(source.lstrip("\ufeff") if isinstance(source, str) else source)
        fields = first_fields(dict(source)) if isinstance(source, Snapshot | Mapping) else source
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
        if version not in range(1, FORMAT_VERSION + 1):
            problem = "It has no valid format_version."
        elif not record.owner.strip():
            problem = "It has no owner digest."
        elif record.conversation != "new" and not record.provider_session_id:
            problem = "It has a conversation but no provider_session_id."
        else:
            return changed(record, format_version=FORMAT_VERSION)
    raise BridgeError("record_damaged", f"{what} is damaged. {problem} {advice}")


def new_id() -> str:
    return os.urandom(16).hex()


def could_be_id(key: str) -> bool:
    """Whether it has the form that `new_id` gives."""
    return re.fullmatch(r"[0-9a-f]{32}", key) is not None


def keys_of(record: Snapshot) -> tuple[str, ...]:
    """What the session can be asked for by."""
    return (record.id,) if record.name is None else (record.id, record.name)


def queue_key(record: Snapshot) -> str:
    """What its calls are queued under. A name outlasts a delete and a create; an id does not."""
    return record.name or record.id


def is_unanswered(record: Snapshot) -> bool:
    return record.conversation == "new"


def is_borrowed(record: Snapshot) -> bool:
    return record.conversation == "borrowed"


def is_established(record: Snapshot) -> bool:
    return record.conversation == "established"


def original_of(record: Snapshot) -> str | None:
    """The first conversation in the line of copies that the record's belongs to."""
    return record.copy_of or record.provider_session_id


def was_rewound_since(record: Snapshot, earlier: Snapshot) -> bool:
    """Whether it has left the earlier record's conversation for a part of it."""
    has_left = record.cut is not None or record.provider_session_id != earlier.provider_session_id
    is_of_it = record.copy_of == original_of(earlier)
    return is_established(earlier) and has_left and is_of_it


def changed(record: Snapshot, **fields: Any) -> Snapshot:
    """The same object if nothing differs, which is quick to make and to compare."""
    for name, value in fields.items():
        if getattr(record, name) != value:
            return record.model_copy(update=fields)
    return record


def created(
    provider: Provider, name: str | None, adopt: str | None, keep_transcript: bool
) -> Snapshot:
    """A new session's record. Its directory is filled in once that has been checked."""
    return Snapshot(
        id=new_id(),
        name=name,
        provider=provider.name,
        owner=digest_of(provider),
        identity_digest=identity_digest_of(provider),
        cwd=".",
        provider_session_id=adopt,
        conversation="new" if adopt is None else "established",
        keep_transcript=keep_transcript,
    )


def opened(record: Snapshot, provider_session_id: str, origin: str) -> Snapshot:
    """A process has this conversation. `origin` says how it came by it."""
    if origin == "new":
        return changed(without_conversation(record), provider_session_id=provider_session_id)
    if origin == "resumed_in_part":
        record = instructed(record, False, "")
    if origin in ("forked", "copied"):
        copy_of = original_of(record) if origin == "copied" else None
        record = changed(record, conversation="forked", cut=None, copy_of=copy_of)
    return changed(
        record,
        provider_session_id=provider_session_id,
        has_history=record.has_history or not is_unanswered(record),
    )


def used(record: Snapshot, now: datetime) -> Snapshot:
    return changed(record, updated_at=now)


def titled(record: Snapshot, first_prompt: str) -> Snapshot:
    """Mask the prompt first, since a key that is cut in two would not be found."""
    words = " ".join(first_prompt.split(maxsplit=_TITLE_CHARS)[:_TITLE_CHARS])
    if len(words) > _TITLE_CHARS:
        words = words[: _TITLE_CHARS - 1] + "…"
    title = re.sub(r"[\x00-\x1f\x7f-\x9f]", "\ufffd", words)
    return changed(record, title=record.title or title or None)


def instructed(record: Snapshot, system_prompt: bool, instructions_digest: str) -> Snapshot:
    return changed(
        record, system_prompt_sent=system_prompt, instructions_digest=instructions_digest
    )


def answered(record: Snapshot) -> Snapshot:
    return changed(record, conversation="established", has_history=True)


def without_conversation(record: Snapshot) -> Snapshot:
    record = changed(instructed(record, False, ""), cut=None, copy_of=None)
    return changed(record, provider_session_id=None, conversation="new", cost_total=None)


def without_choices(record: Snapshot) -> Snapshot:
    return changed(record, model=None, config_options=FrozenDict(), strayed_mode=None)


def cleared(record: Snapshot, messages: int) -> Snapshot:
    """With no conversation, and none of the transcript's `messages` to hand over."""
    return changed(without_conversation(record), has_history=False, history_start=messages)


def switched(record: Snapshot, provider: Provider, messages: int, *, history: bool) -> Snapshot:
    record = without_choices(without_conversation(record) if history else cleared(record, messages))
    has_history = messages > record.history_start
    return changed(_owned_by(record, provider), has_history=has_history)


def check_identity(record: Snapshot, provider: Provider) -> None:
    """What `rebind="same_identity"` asks of the provider that a record moves to."""
    if is_owner(provider, record.owner):
        return
    if record.identity_digest is None:
        problem = "was saved by a release that kept no trace of its identity"
    elif record.identity_digest != identity_digest_of(provider):
        problem = "was made with a provider whose identity differs from this one's"
    else:
        return
    raise BridgeError(
        "owner_mismatch",
        f"The session {problem}. Open it with the provider that made it, or pass rebind=True to "
        "move it all the same.",
        remedy="rebind",
    )


def _owned_by(record: Snapshot, provider: Provider) -> Snapshot:
    """Only a rebind, a fork or a switch does this. Any other save carries the digest forward."""
    owner, identity = digest_of(provider), identity_digest_of(provider)
    return changed(record, provider=provider.name, owner=owner, identity_digest=identity)


def moved(record: Snapshot, rebind_to: Provider | None, cwd: str | None) -> Snapshot:
    if rebind_to:
        # A new system prompt is owed. With none, the mark stays until the old one is withdrawn.
        is_owed = bool(rebind_to.system_prompt) and not is_owner(rebind_to, record.owner)
        told = record.system_prompt_sent and not is_owed
        record = changed(_owned_by(record, rebind_to), system_prompt_sent=told)
    return changed(record, cwd=cwd or record.cwd)


def forked(record: Snapshot, provider: Provider, fork_id: str, name: str | None) -> Snapshot:
    if is_owner(provider, record.owner) and not is_unanswered(record):
        record = changed(record, conversation="borrowed", cost_total=None, strayed_mode=None)
    else:
        record = without_conversation(record)
    now = datetime.now(UTC)
    return changed(
        _owned_by(record, provider),
        id=fork_id,
        name=name,
        created_at=now,
        updated_at=now,
        forked_from=record.id,
    )


def imported(record: Snapshot, own_conversation: str | None, messages: int) -> Snapshot:
    """It must never go on in the exported session's conversation, which may be in this home too.

    `own_conversation` is the id of the archive's copy, if it has the provider's files.
    """
    if own_conversation:
        return changed(record, provider_session_id=own_conversation, copy_of=original_of(record))
    if is_unanswered(record) or messages > record.history_start:
        return without_conversation(record)
    return changed(record, conversation="borrowed", cost_total=None)  # The provider must fork it.


def aside(record: Snapshot, provider: Provider, modes: Sequence[str]) -> Snapshot:
    """For a side question: a fork under the same id, without a mode that might not ask."""
    options = {k: v for k, v in record.config_options.items() if k not in ("mode", *modes)}
    copy = forked(changed(record, owner=digest_of(provider)), provider, record.id, None)
    copy = changed(copy, forked_from=None, history_start=0, checkpoints=False)
    return changed(copy, config_options=FrozenDict(options))
