"""The values that go into the store and come out of it."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Message, Offered
from acp_bridge._model.usage import Usage
from acp_bridge._store.files import FileChanges

PolicyName = Literal["deny", "read", "write", "all", "ask"]
TurnStatus = Literal["accepted", "sent", "ended"]
CallStatus = Literal["asked", "claimed", "answered"]


class Stored(NamedTuple):
    record: Snapshot
    offered: Offered | None = None
    """The provider's last offer, so that it can be shown without a process."""


class Access(NamedTuple):
    """What the clients of an HTTP server have said about a session. It holds on every replica."""

    permissions: PolicyName | None = None
    policy_number: int = 0
    """Goes up each time that a client gives a policy, even the same one again."""
    asks_forms: bool = False
    closed: bool = False


class Row(NamedTuple):
    """A session, as one read or write of the store found or left it."""

    stored: Stored
    access: Access
    usage: Usage
    incarnation: str
    """Differs once the session has been replaced by a restore or an import."""
    version: str
    """The id of the last `Update`."""
    messages: int
    """The length of the transcript."""


class HistoryRow(NamedTuple):
    """A past turn."""

    id: str
    first_message: int
    end_message: int
    """Its part of the transcript ends before this message. It may have none."""
    entry: bytes | None = None
    """What came of it, as JSON. None for a turn of which only the messages are known."""
    point: str | None = None
    """Where the provider's conversation stood before it, as JSON."""
    end_point: str | None = None
    """The same at its end. The next turn's `point` is surer, since agents write late."""


class Conversation(NamedTuple):
    """One that a session has had as its own, in some provider's home."""

    provider: str
    owner: str
    id: str


class Update(NamedTuple):
    """What one transaction does to a session."""

    id: str
    stored: Stored
    access: Access
    messages: Sequence[Message] = ()
    """Added to the transcript."""
    usage: Usage | None = None
    """Added to the total."""
    files: FileChanges | None = None
    turn: HistoryRow | None = None
    """Added to the history."""
    undo_from: HistoryRow | None = None
    """Removed from the history, with all later turns."""


class Transcript(NamedTuple):
    messages: list[Message]
    whole: bool
    """False if the conversation began before the transcript did, as an adopted one does."""


class Lease(NamedTuple):
    """The right to run a session's process and to write to the session."""

    session_id: str
    fence: int
    """Larger than that of any earlier lease on the session."""


class Holder(NamedTuple):
    """Who has a session's lease."""

    fence: int
    name: str
    """The machine and process, for messages."""
    host_id: str


class Turn(NamedTuple):
    """A submitted turn."""

    id: str
    status: TurnStatus
    digest: str | None = None
    """Of what was asked, if it was submitted under a key."""
    log_after: int | None = None
    """Once it is sent: its entries come after this one."""
    outcome: bytes | None = None
    """Once it has ended: its `TurnEnded` as JSON."""


class LogPage(NamedTuple):
    """The entries that were saved together, one line of JSON each."""

    after: int
    """The number of the entry before its first."""
    last: int
    data: bytes


class LogWrite(NamedTuple):
    """One session's part of a commit to the logs. Repeating it changes nothing."""

    lease: Lease
    page: LogPage
    size: int
    """The bytes that the log has ever been given, this page's included."""
    keep: int
    """Older pages are removed, as long as this many bytes remain."""
    turns: Sequence[Turn]
    """Those that reach a new status with this page."""


class Progress(NamedTuple):
    """All about a session that one host may be waiting for another to change."""

    incarnation: str
    closed: bool
    log_start: int
    """The number before the log's first entry. It is 0 unless the session replaced another."""
    log_length: int
    log_size: int
    calls: Mapping[str, CallStatus]
    """By their ids."""
