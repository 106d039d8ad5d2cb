"""One session's checkpoints: taking them round a turn, showing them, and putting them back."""

import os
import sqlite3
import stat
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from acp_bridge._checkpoints.folder import LEFT_OUT, Folder, Version, Versions, parents_of
from acp_bridge._checkpoints.git import unified_diff
from acp_bridge._checkpoints.plan import Plan, named, plan_restore, plan_undo, shown
from acp_bridge._checkpoints.scan import UNSURE, Scan
from acp_bridge._checkpoints.shelf import Change, Kind, Set, Shelf
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.types import FileChange, Limits

_CLOCK_TICK_SECONDS = 0.02  # A file's times may be this far behind the clock.


class Restored(NamedTuple):
    """The fields of `Rewound` that tell of files."""

    restored: tuple[FileChange, ...]
    left_out: tuple[str, ...]
    overwritten: str | None


class Unfinished(NamedTuple):
    restore: str | None
    """The first of the turns that an unsettled restore is for."""
    turn: str | None
    """What `begin_turn` was given for a turn that has not been closed."""


class _Found(NamedTuple):
    changes: dict[bytes, Change]
    inodes: set[int]
    """Those that the kept files had before, of all that may have changed."""


@contextmanager
def open_keeper(directory: Path, limits: Limits, session_id: str, cwd: str) -> Iterator["Keeper"]:
    try:
        with closing(Shelf(directory)) as shelf:
            folder = Folder(os.fsencode(os.path.realpath(cwd)), limits.checkpoint_file_bytes)
            yield Keeper(shelf, folder, session_id, limits.checkpoint_bytes)
    except (OSError, sqlite3.Error) as error:
        message = f"Checkpoints cannot be used: {error}. Check {directory}, {cwd} and their disks."
        raise BridgeError("store_failed", message) from None


class Keeper:
    """The folder is looked at before and after each turn, so edits between turns are no turn's."""

    def __init__(self, shelf: Shelf, folder: Folder, session_id: str, limit: int) -> None:
        self._shelf, self._folder, self._session, self._limit = shelf, folder, session_id, limit

    def begin_turn(self, skipped: Sequence[Path], pending: str) -> list[str]:
        """Note the folder as it is. Returns what the caller should be told.

        `pending` is kept until `close_turn`, for whoever finds that the host has died.
        """
        shelf, scan = self._shelf, self._scan(skipped)
        with shelf.transaction():
            seen = shelf.find(self._session, "folder")
            if seen and seen.folder != self._folder.root:
                shelf.remove(seen)
                seen = None
            seen = seen or shelf.add(self._session, "folder", "", self._folder.root)
            changes = self._catch_up(seen, scan, follow=False).changes
            shelf.note_turn(seen, scan.began, pending)
            shelf.prune(self._limit, spared=1)
        new = [path for path, (old, new) in changes.items() if new == LEFT_OUT != old]
        unfit = [path for path in new if path not in scan.ignored]
        return [self._left_out(unfit, "Checkpoints leave out")] if unfit else []

    def end_turn(
        self, turn_id: str, skipped: Sequence[Path], *, is_late: bool = False
    ) -> tuple[tuple[FileChange, ...], list[str]]:
        """All that the turn has changed, and what to tell. A repair ends its turn a second time.

        If it `is_late`, others may have changed the folder since the turn.
        """
        shelf, scan = self._shelf, self._scan(skipped)
        with shelf.transaction():
            seen = shelf.find(self._session, "folder")
            if not seen or seen.folder != self._folder.root:
                message = "During the turn, its directory was moved or its checkpoint was deleted."
                raise BridgeError("store_failed", message)
            changes = self._of_turn(self._catch_up(seen, scan, follow=True), scan, seen.began)
            turn = self._find("turn", turn_id)
            turn = turn or shelf.add(self._session, "turn", turn_id, self._folder.root)
            for path, (old, new) in changes.items():
                earlier = shelf.change(turn, path)
                shelf.write(turn, path, Change(earlier.old if earlier else old, new))
            if is_late:
                shelf.note_lateness(turn)
            shelf.touch(turn)
            shelf.prune(self._limit, spared=2)
            whole = shelf.changes(turn)
        lost = [path for path, change in changes.items() if LEFT_OUT in change]
        told = [self._left_out(lost, "This turn's checkpoint leaves out")] if lost else []
        return _file_changes(whole), told

    def close_turn(self) -> None:
        with self._shelf.transaction():
            if seen := self._find("folder"):
                self._shelf.note_turn(seen, 0, None)

    def diff(self, turn_id: str) -> str:
        shelf = self._shelf
        with tempfile.TemporaryDirectory(dir=shelf.directory) as scratch:
            with shelf.transaction():  # so that nothing is pruned meanwhile
                changes = shelf.changes(self._turn(turn_id))
                kept = {path: change for path, change in changes.items() if LEFT_OUT not in change}
                self._copy_out(Path(scratch, "a"), {path: old for path, (old, _) in kept.items()})
                self._copy_out(Path(scratch, "b"), {path: new for path, (_, new) in kept.items()})
            return unified_diff(Path(scratch))

    def check_restore(self, turn_ids: Sequence[str], force: bool) -> None:
        self._plan(turn_ids, force)

    def restore(self, turn_ids: Sequence[str], force: bool) -> Restored:
        """The journal is saved before the first write, and stays until `settle`."""
        shelf = self._shelf
        with shelf.transaction():
            steps, left_out = self._plan(turn_ids, force)
            journal, size = shelf.add(self._session, "journal", turn_ids[0], self._folder.root), 0
            for path, step in steps.items():
                version, data = self._folder.read(path)
                if version != step.old:
                    message = f"{quote(shown(path))} is being changed right now. Try again."
                    raise BridgeError("files_changed", message, retryable=True)
                shelf.keep(version, data)
                size += len(data)
            shelf.write_all(journal, steps)
            shelf.count_copies(journal, size)
        overwritten = {path: old for path, (old, _) in steps.items() if _is_file(old)}
        if overwritten:
            self._copy_out(shelf.copies_of(journal), overwritten)
        self._folder.put({path: new for path, (_, new) in steps.items()}, shelf.contents)
        copies = str(shelf.copies_of(journal)) if overwritten else None
        return Restored(_file_changes(steps), tuple(map(shown, left_out)), copies)

    def unfinished(self) -> Unfinished:
        journal, seen = self._find("journal"), self._find("folder")
        return Unfinished(journal.turn if journal else None, seen.pending if seen else None)

    def settle(self, *, keep: bool) -> str | None:
        """Let the last restore stand, or undo it. Returns a warning if not all could be undone."""
        shelf, journal = self._shelf, self._find("journal")
        if not journal:
            return None
        problem = None if keep else self._undo(journal)
        with shelf.transaction():
            if keep or problem:
                shelf.end_journal(journal)
                shelf.prune(self._limit, spared=1)
            else:
                shelf.remove(journal)
        return problem and (
            f"A rewind was cut short, and not all of its files could be set back: {problem}. What "
            f"it overwrote is in {shelf.copies_of(journal)}."
        )

    def inherit(self, source_id: str, turn_ids: Sequence[str]) -> None:
        shelf = self._shelf
        with shelf.transaction():
            for turn_id in turn_ids:
                if theirs := shelf.find(source_id, "turn", turn_id):
                    ours = shelf.add(self._session, "turn", turn_id, theirs.folder)
                    if theirs.is_late:
                        shelf.note_lateness(ours)
                    shelf.write_all(ours, shelf.changes(theirs))

    def forget(self, with_copies: bool) -> None:
        shelf = self._shelf
        with shelf.transaction():
            if journal := self._find("journal"):
                shelf.end_journal(journal)
            shelf.remove_all(self._session, ["folder", "turn"])
            if with_copies:
                shelf.remove_all(self._session, ["restore"])

    def _scan(self, skipped: Sequence[Path]) -> Scan:
        root = self._folder.root
        paths = {os.path.relpath(os.fsencode(os.path.realpath(path)), root) for path in skipped}
        if b"." in paths:
            raise BridgeError(
                "unsupported",
                f"{shown(root)} is a home or the state directory, whose files must not be put "
                "back. Work in a project's directory, or without checkpoints.",
            )
        scan = Scan(root, self._folder.largest, paths)
        if scan.size > self._limit:
            raise BridgeError(
                "limit_exceeded",
                f"The files in {shown(root)} are {scan.size:,} bytes. Raise "
                "Limits.checkpoint_bytes, or have git ignore more.",
                remedy="raise_limit",
            )
        return scan

    def _catch_up(self, seen: Set, scan: Scan, *, follow: bool) -> _Found:
        """Bring the set up to the scan, and return how they differed.

        With `follow`, a path that the set has is still read once it is ignored, since a turn may
        both edit a file and ignore it.
        """
        shelf, stamps, found = self._shelf, self._shelf.stamps(seen), _Found({}, set())
        differing = [
            path
            for path, stamp in scan.stamps.items()
            if stamp == UNSURE or stamp != stamps.get(path)
        ]
        for path in [*differing, *(stamps.keys() - scan.stamps.keys())]:
            known = shelf.change(seen, path)
            old, stamp = known.new if known else None, scan.stamps.get(path, UNSURE)
            is_kept = path in scan.stamps and path not in scan.ignored
            if is_kept or (follow and old and old != LEFT_OUT):
                new, data = self._folder.read(path)
                shelf.keep(new, data)
            else:
                new = LEFT_OUT if path in scan.ignored else None
            if new != old or (new == LEFT_OUT and stamp not in (UNSURE, stamps.get(path))):
                found.changes[path] = Change(old, new)
            # One that was only followed is looked at again, and left out from the next turn on.
            stamp = stamp if is_kept or new == LEFT_OUT else UNSURE
            inode = shelf.inode(seen, path)
            if old != LEFT_OUT:
                found.inodes.add(inode)
            facts = stamp, scan.inodes.get(path, 0)
            if new != old or facts != (stamps.get(path), inode):
                shelf.write(seen, path, new and Change(None, new), *facts)
        shelf.touch(seen)
        return found

    def _of_turn(self, found: _Found, scan: Scan, began: float) -> dict[bytes, Change]:
        """The changes, as far as they are the turn's own work."""
        opened = {path for path, change in found.changes.items() if change.old == LEFT_OUT}
        own, since = {}, began - _CLOCK_TICK_SECONDS
        for path, (old, new) in found.changes.items():
            # What comes to light in a directory that was ignored may have been there all along.
            if not opened.isdisjoint(parents_of(path)):
                continue
            if not old and path in scan.ignored:  # What a build writes is not worth a notice.
                continue
            # To remove a file that came from where nothing is kept would lose its only copy.
            was_moved = _is_file(new) and self._folder.was_moved_in(path, since, found.inodes)
            own[path] = Change(LEFT_OUT if was_moved else old, new)
        return own

    def _undo(self, journal: Set) -> str | None:
        """What stood in the way, if anything did."""
        folder, steps = Folder(journal.folder, self._folder.largest), self._shelf.changes(journal)
        try:
            for path in steps:
                folder.remove_scratch_beside(path)
            versions, too_late = plan_undo(folder, steps)
            folder.put(versions, self._shelf.contents)
        except OSError as error:
            return str(error)
        return f"something has since changed {named(too_late)}" if too_late else None

    def _plan(self, turn_ids: Sequence[str], force: bool) -> Plan:
        turns = [self._turn(turn_id) for turn_id in turn_ids]
        for turn in turns:
            if turn.folder != self._folder.root:
                raise BridgeError(
                    "unsupported",
                    f"Turn {turn.turn} ran in {shown(turn.folder)}, and the session has moved. "
                    "Move it back, or rewind without files.",
                )
        changes = [self._shelf.changes(turn) for turn in turns]
        unsure = {path for turn in turns if turn.is_late for path in self._shelf.changes(turn)}
        return plan_restore(self._folder, changes, unsure, force)

    def _find(self, kind: Kind, turn_id: str | None = None) -> Set | None:
        return self._shelf.find(self._session, kind, turn_id)

    def _turn(self, turn_id: str) -> Set:
        turn = self._find("turn", turn_id)
        if not turn:
            raise BridgeError(
                "unsupported",
                f"Turn {turn_id} has no checkpoint here. It ran on another machine, its checkpoint "
                "failed, or that was pruned to Limits.checkpoint_bytes. A rewind without files "
                "still works.",
            )
        return turn

    def _copy_out(self, directory: Path, versions: Versions) -> None:
        """Write the files and links among these into a new directory of our own."""
        directory.mkdir(mode=0o700, parents=True)
        copies = {}
        for path, version in versions.items():
            if version and _is_file(version):
                copies[path] = version._replace(mode=version.mode & ~0o7000 | stat.S_IRUSR)
                copies |= dict.fromkeys(parents_of(path), Version(stat.S_IFDIR | 0o700))
        Folder(os.fsencode(directory), 0).put(copies, self._shelf.contents)

    def _left_out(self, paths: Sequence[bytes], lead: str) -> str:
        return (
            f"{lead} {named(paths)}. A rewind does not touch what git ignores, what cannot be "
            f"read, a file of more than {self._folder.largest:,} bytes, or one that was moved from "
            "where no checkpoint had it."
        )


def _is_file(version: Version | None) -> bool:
    """A link counts as one."""
    return bool(version and not version.is_directory)


def _file_changes(changes: Mapping[bytes, Change]) -> tuple[FileChange, ...]:
    found = []
    for path, (old, new) in sorted(changes.items()):
        if old == new or LEFT_OUT in (old, new):
            continue
        if _is_file(old):
            found.append(
                FileChange(path=shown(path), kind="modified" if _is_file(new) else "deleted")
            )
        elif _is_file(new):
            found.append(FileChange(path=shown(path), kind="added"))
    return tuple(found)
