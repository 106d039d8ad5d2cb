"""What a restore would do, and whether it must be refused. It only reads."""

import os
import stat
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from acp_bridge._checkpoints.folder import LEFT_OUT, Folder, Version, Versions, parents_of
from acp_bridge._checkpoints.shelf import Change
from acp_bridge._model.errors import BridgeError, quote

_NAMED = 10
_NEW_DIRECTORY = Version(stat.S_IFDIR | 0o755)


class Plan(NamedTuple):
    steps: dict[bytes, Change]
    """For each path, from what is there now to what it will be."""
    left_out: list[bytes]


def plan_restore(
    folder: Folder, turns: Sequence[Mapping[bytes, Change]], unsure: Collection[bytes], force: bool
) -> Plan:
    """`turns` has the changes of each turn that is undone, oldest first.

    The `unsure` paths may have been changed after their turn, whose end nobody saw.
    """
    chains: dict[bytes, list[Change]] = {}
    for changes in turns:
        for path, change in changes.items():
            chains.setdefault(path, []).append(change)
    left_out = {path for path, chain in chains.items() if any(LEFT_OUT in each for each in chain)}
    steps, changed_since = {}, []
    for path, chain in chains.items():
        if path in left_out:
            continue
        now, wanted = folder.read(path)[0], chain[0].old
        if now == wanted:
            continue
        steps[path] = Change(now, wanted)
        # An edit between two of the turns would be lost too.
        found = [*(change.old for change in chain[1:]), now]
        if path in unsure or not all(map(_is_same, (change.new for change in chain), found)):
            changed_since.append(path)
    blocked = _fit_in(folder, steps)
    if blocked:
        raise BridgeError(
            "files_changed",
            f"A restore would have to remove what no checkpoint has, at {named(blocked)}. Move "
            "that away, or rewind without files.",
            data={"paths": [shown(path) for path in sorted(blocked)]},
        )
    if changed_since and not force:
        raise BridgeError(
            "files_changed",
            f"Something other than the undone turns may have changed {named(changed_since)}. To "
            "put that back all the same, and keep a copy of it, pass force=True.",
            data={"paths": [shown(path) for path in sorted(changed_since)]},
            remedy="force_rewind",
        )
    return Plan(steps, sorted(left_out))


def plan_undo(folder: Folder, journal: Mapping[bytes, Change]) -> tuple[Versions, list[bytes]]:
    """What undoes an interrupted restore, and the paths where it is too late."""
    steps, changed_since = {}, []
    for path, (old, new) in journal.items():
        now = folder.read(path)[0]
        # A path whose type changes is empty for a moment, and a directory's mode is set last.
        if now not in (old, new) and now and not now.is_directory:
            changed_since.append(path)
        elif now != old:
            steps[path] = Change(now, old)
    blocked = _fit_in(folder, steps)
    free = [path for path in steps if blocked.isdisjoint([path, *parents_of(path)])]
    return {path: steps[path].new for path in free}, [*changed_since, *blocked]


def _is_same(left: Version | None, found: Version | None) -> bool:
    """Only files and links hold work. Where a directory has come or gone, nothing is lost."""
    return left == found or not any(each and not each.is_directory for each in (left, found))


def _fit_in(folder: Folder, steps: dict[bytes, Change]) -> set[bytes]:
    """Add the directories that the steps need. Returns the paths at which they cannot be taken."""
    blocked = {path for path, step in steps.items() if step.old == LEFT_OUT}
    for path in [path for path, step in steps.items() if step.new]:
        for parent in parents_of(path):
            now, wanted = steps.get(parent) or [folder.read(parent)[0]] * 2
            if not wanted and (not now or now.is_directory):
                steps[parent] = Change(now, now or _NEW_DIRECTORY)
            elif not (wanted and wanted.is_directory):
                blocked.add(parent)
    # Deepest first, since a directory that keeps something is itself kept.
    for path in sorted(steps, reverse=True):
        now, wanted = steps[path]
        if now and now.is_directory and not (wanted and wanted.is_directory):
            inside = (steps.get(os.path.join(path, name)) for name in folder.names_in(path))
            if not all(step and not step.new for step in inside):
                blocked.update([path] if wanted else [])
                steps[path] = Change(now, now)
    # A read-only directory is opened for a moment. As a step, it is closed again after a kill too.
    for parent in {os.path.dirname(path) for path in steps} - {b"", *steps}:
        now = folder.read(parent)[0]
        if now and now.is_directory and not now.mode & stat.S_IWUSR:
            steps[parent] = Change(now, now)
    return blocked


def shown(path: bytes) -> str:
    """As text that JSON can carry, whatever its bytes."""
    return path.decode(errors="backslashreplace")


def named(paths: Iterable[bytes]) -> str:
    names = [quote(shown(path)) for path in sorted(paths)]
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
