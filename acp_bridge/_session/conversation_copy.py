"""Taking the provider's own conversation to whichever host runs the session next.

On a store that machines share, its files are saved after each turn and after its process ends,
and are laid into the home at each start. On any other store a copy comes only from an archive, and
is dropped after the first turn. The index says how much of the transcript a copy covers, so one
that has fallen behind is never resumed.
"""

import hashlib
import json
import logging
import platform
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio
from anyio.to_thread import run_sync

from acp_bridge._model import snapshot as steps
from acp_bridge._model.errors import BridgeError
from acp_bridge._providers.files import ConversationFiles, Found, is_log, read_file
from acp_bridge._providers.launch import Plan, files_of
from acp_bridge._runner.session import AgentSession
from acp_bridge._session.record import Record
from acp_bridge._store.files import Copy, Entry, FileChanges, Index, Part, entries_of
from acp_bridge._store.sql import SqlStore
from acp_bridge._util.secrets import Secrets
from acp_bridge.events import Notice

logger = logging.getLogger("acp_bridge")

_LAST_SAVE_SECONDS = 10
_TAIL_BYTES = 4096
_NOTHING = Part(0, b"")
# A fork and its source share files. Neither may replace one that the other's process has opened.
_LAYING = threading.Lock()


class Arrival(NamedTuple):
    """How a new process finds the record's conversation."""

    is_whole: bool = True
    """False if the copy lacks turns that the transcript has."""
    knows_cost: bool = True
    """False if the copy was taken before its process wrote down its running cost."""


class _Saved(NamedTuple):
    """The part of a file that the store has, as it reads on the disk with no key masked."""

    clear: Entry = Entry()
    tail: bytes = b""
    """Its last bytes."""
    inode: int | None = None
    stamp: tuple[int, int] | None = None
    """The file's size and time, which differ once it has been written again."""


@dataclass
class _Difference:
    parts: dict[str, Part] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)
    saved: dict[str, _Saved] = field(default_factory=dict)


class ConversationCopy:
    """Owns the copy in the store. It writes only under the lease, and reads anew at each start."""

    def __init__(self, store: SqlStore, record: Record, limit: int) -> None:
        self.was_left_behind = False
        """Whether the session has moved without its files, and has had no turn here yet."""
        self._store, self._record, self._limit = store, record, limit
        self._is_shared = store.lease_seconds is not None
        self._index: Index | None = None
        self._last_indexed: str | None = None
        """The conversation that the store's index named at the last save, even a failed one."""
        self._saved: dict[str, _Saved] = {}
        self._files: ConversationFiles | None = None
        self._since = 0.0
        self._lock = anyio.Lock(fast_acquire=True)

    async def arrive(self, plan: Plan, conversation: str | None) -> Arrival:
        """Lay the copy of this conversation into a process's home, before it opens that."""
        self.was_left_behind = False
        if conversation is None or not self._record.snapshot.keep_transcript:
            return Arrival()
        async with self._lock:
            self._index = await self._store.file_index(self._record.id)
            self._saved, self._files = {}, None
            held = await self._holder(conversation, self._index)
            if not held:
                return Arrival()
            owner, index = held
            is_here, files = index.place == place_of(plan), files_of(plan, conversation)
            if not (files and index.files):
                self.was_left_behind = not is_here
                return Arrival()
            copy = await self._store.copy(owner, index)
            laid = await run_sync(_lay, files, copy)
            if not laid:
                return Arrival(is_whole=False)
            clear, is_ahead = laid
            if owner == self._record.id:
                self._files, self._since = files, time.time()
                self._saved = {name: _Saved(entry) for name, entry in clear.items()}
            # If a save failed, the home that had the conversation then still has all of it.
            is_whole = index.messages >= self._record.messages or (is_here and is_ahead)
            return Arrival(is_whole, index.ended or is_ahead)

    async def claim(self, agent: AgentSession) -> None:
        """Before a process's first prompt: from now on no other home has the latest."""
        notice = None if self.was_left_behind else await self._try(agent, self._record.messages)
        if notice:
            logger.warning("%s", notice.text)

    async def after_turn(self, agent: AgentSession, messages: int) -> list[Notice]:
        """Save the new bytes together with the turn. A failure here does not fail the turn.

        `messages` is the transcript's length with this turn.
        """
        self.was_left_behind = False
        if self._index and not self._is_shared:
            await self._drop()
        notice = await self._try(agent, messages)
        if notice and self._last_indexed != agent.id:
            # Without an index, another host could not tell that the conversation was left behind.
            index = Index(conversation=agent.id, place=place_of(agent.process.plan))
            self._record.add_to_turn(FileChanges(index))
        return [notice] if notice else []

    async def after_exit(self, agent: AgentSession) -> None:
        """Providers write as they go: a running cost, or the end of a sub-agent's work."""
        if self.was_left_behind:
            return
        with anyio.move_on_after(_LAST_SAVE_SECONDS) as deadline:
            notice = await self._try(agent, self._record.messages, ended=True)
            if notice:
                logger.warning("%s", notice.text)
        if deadline.cancelled_caught:
            logger.warning("The end of session %s's conversation was not saved.", self._record.id)

    async def stored_copy(self) -> Copy | None:
        """What the store holds of the record's conversation."""
        conversation = self._record.snapshot.provider_session_id
        async with self._lock:
            own = await self._store.file_index(self._record.id)
            held = await self._holder(conversation, own) if conversation else None
            return await self._store.copy(*held) if held else None

    async def _holder(self, conversation: str, own: Index | None) -> tuple[str, Index] | None:
        """The session whose copy has the conversation: a new fork's is still its source's."""
        snapshot = self._record.snapshot
        if own and own.conversation in (conversation, ""):
            return snapshot.id, own
        source = snapshot.forked_from
        if source and steps.is_borrowed(snapshot):
            theirs = await self._store.file_index(source)
            if theirs and theirs.conversation == conversation:
                return source, theirs
        return None

    async def _try(self, agent: AgentSession, messages: int, ended: bool = False) -> Notice | None:
        snapshot = self._record.snapshot
        # Until the record names the process's conversation, the store must keep the earlier one.
        if not (self._is_shared and snapshot.keep_transcript):
            return None
        if snapshot.provider_session_id != agent.id:
            return None
        try:
            async with self._lock:
                await self._save(agent, messages, ended)
        except (BridgeError, OSError) as error:
            text = (
                f"{agent.provider.name}'s conversation was not saved, so another host would go on "
                f"from the transcript. {error}"
            )
            return Notice(severity="warning", text=text)
        return None

    async def _save(self, agent: AgentSession, messages: int, ended: bool) -> None:
        plan, old = agent.process.plan, self._index
        if not (old and old.conversation == agent.id):
            old = self._index = await self._store.file_index(self._record.id)
        self._last_indexed = old.conversation if old else None
        if not (self._files and self._files.id == agent.id):
            self._files, self._saved, self._since = files_of(plan, agent.id), {}, 0
        before = old.files if old and old.conversation == agent.id else {}
        new, began = _Difference(), time.time()
        if self._files:
            new = await run_sync(self._difference, self._files, before, agent.secrets, ended)
        index = Index(conversation=agent.id, place=place_of(plan))
        if new.entries:
            messages = max(messages, old.messages) if old and before else messages
            fields = {"files": new.entries, "messages": messages, "ended": ended}
            index = index.model_copy(update=fields)
        if index != old:
            gone = old.files.keys() - new.entries.keys() if old else ()
            await self._write(FileChanges(index, dict.fromkeys(gone, _NOTHING) | new.parts))
        self._index, self._saved, self._since = index, new.saved, began

    def _difference(
        self, files: ConversationFiles, before: Mapping[str, Entry], secrets: Secrets, ended: bool
    ) -> _Difference:
        """Runs in a thread. A log that has only grown adds its new bytes; all else goes whole."""
        found = files.find(self._since)
        if before and not found:
            raise FileNotFoundError(f"Its files are no longer in {files.root}.")
        check_size(found, self._limit)
        # A file that is not seen now, such as an old sub-agent's, stays as it was.
        new = _Difference({}, dict(before), dict(self._saved))
        for name, file in found.items():
            stat = file.path.stat()
            stamp = stat.st_size, stat.st_mtime_ns
            saved = self._saved.get(name, _Saved()) if name in before else _Saved()
            # After a turn only the end of a log is compared, so that the cost is that of the new
            # bytes. The whole of it is compared once its process has ended.
            is_same_file = saved.inode == stat.st_ino and not ended
            if is_same_file and saved.stamp == stamp:
                continue
            added = _added_after_tail(name, file, saved) if is_same_file else None
            if added is None:
                saved, added = _added_to_whole(name, file, saved)
            stored = before[name] if saved.clear.size else Entry()
            masked = secrets.mask_bytes(added)
            new.parts[name] = Part(stored.size, masked)
            new.entries[name] = stored.plus(masked)
            tail = (saved.tail + added[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            new.saved[name] = _Saved(saved.clear.plus(added), tail, stat.st_ino, stamp)
        return new

    async def _drop(self) -> None:
        try:
            await self._write(FileChanges(None))
            self._index = None
        except BridgeError as error:
            logger.warning("The imported copy is dropped after the next turn: %s", error)

    async def _write(self, changes: FileChanges) -> None:
        if not self._record.held:
            raise BridgeError("session_busy", "This host no longer holds the session.")
        try:
            await self._record.flush(changes)
        except BridgeError:
            if self._is_shared:  # What the store has is not known now, so the next copy is whole.
                self._index, self._saved, self._since = None, {}, 0
            raise


def place_of(plan: Plan) -> str:
    """Tells one machine and home from another. Any agent's home is in a variable of such a name."""
    files = files_of(plan, "")
    if files:
        homes: object = str(files.root)
    else:
        env, given = plan.launch.env, plan.setup.given
        names = (n for n in env if n.endswith("HOME") or (n.endswith("_DIR") and n in given))
        homes = {name: env[name] for name in sorted(names)}
    return hashlib.sha256(json.dumps([platform.node(), homes]).encode()).hexdigest()[:32]


def check_size(found: Mapping[str, Found], limit: int) -> None:
    size = sum(file.end or file.path.stat().st_size for file in found.values())
    if size > limit:
        raise BridgeError(
            "limit_exceeded",
            f"The conversation's files are {size:,} bytes, and the limit is {limit:,}. "
            "Raise Limits.conversation_bytes.",
            remedy="raise_limit",
        )


def _added_after_tail(name: str, file: Found, saved: _Saved) -> bytes | None:
    """The new lines of a log. None if it is no log, or does not go on from what was saved."""
    start = saved.clear.size - len(saved.tail)
    if not is_log(name) or (file.end is not None and file.end < saved.clear.size):
        return None
    with file.path.open("rb") as opened:
        opened.seek(start)
        data = opened.read(None if file.end is None else file.end - start)
    if not data.startswith(saved.tail):
        return None
    # A half line waits for its end, since it could hold half a key.
    return data[len(saved.tail) : data.rfind(b"\n") + 1]


def _added_to_whole(name: str, file: Found, saved: _Saved) -> tuple[_Saved, bytes]:
    """What of the saved part still stands, which is all or nothing, and the bytes after that.

    Only a log is added to, since it is cut between lines and so never inside a key.
    """
    data = read_file(name, file)
    start = data[: saved.clear.size] if is_log(name) else data
    if Entry().plus(start) != saved.clear:
        return _Saved(), data
    return saved._replace(tail=start[-_TAIL_BYTES:]), data[len(start) :]


def _lay(files: ConversationFiles, copy: Copy) -> tuple[dict[str, Entry], bool] | None:
    """Runs in a thread. None, with nothing written, if the copy is damaged."""
    if not copy.is_whole:
        return None
    try:
        with _LAYING:
            clear, is_ahead = files.lay(copy.files)
    except OSError as error:
        message = f"Cannot put the conversation in {files.root}: {error}. Check that home."
        raise BridgeError("provider_error", message) from error
    return entries_of(clear), is_ahead
