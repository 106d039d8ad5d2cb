"""Reading and writing the paths under a directory, never by way of a link.

An agent may turn any directory into a link at any moment, so each step of a path is opened from
the one before it.
"""

import errno
import hashlib
import os
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from acp_bridge._checkpoints.birth import born_at

_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_NOT_EMPTY = (errno.ENOTEMPTY, errno.EEXIST)
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
_SCRATCH = b".acp-bridge-restoring"
"""The name under which a file is written. It is fixed, so that what a kill leaves can be found."""


class Version(NamedTuple):
    """What is at a path. Where there is nothing, None stands in its place."""

    mode: int
    """Its type and permissions. 0 for what cannot be kept, such as a socket or a large file."""
    digest: bytes = b""
    """Of a file's bytes, or of a link's target."""

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)


LEFT_OUT = Version(0)

Versions = Mapping[bytes, Version | None]
"""By their paths from the folder."""


def inode_of(found: os.stat_result) -> int:
    """Cut to what SQLite can hold."""
    return found.st_ino % 2**63


def parents_of(path: bytes) -> Iterator[bytes]:
    """The nearest first, and without the folder itself."""
    while path := os.path.dirname(path):
        yield path


class Folder:
    """`largest` is the size of the largest file that is read."""

    def __init__(self, root: bytes, largest: int) -> None:
        self.root, self.largest = root, largest

    def read(self, path: bytes) -> tuple[Version | None, bytes]:
        """What is there now, and its contents."""
        try:
            with self._parent_of(path) as (parent, name):
                mode = os.lstat(name, dir_fd=parent).st_mode
                if stat.S_ISDIR(mode):
                    return Version(mode), b""
                if stat.S_ISLNK(mode):
                    data = os.readlink(name, dir_fd=parent)
                    return Version(stat.S_IFLNK, hashlib.sha256(data).digest()), data
                return self._read_file(parent, name) if stat.S_ISREG(mode) else (LEFT_OUT, b"")
        except PermissionError:
            return LEFT_OUT, b""
        except OSError as error:
            if error.errno not in _NOT_THERE:
                raise
            return None, b""

    def was_moved_in(self, path: bytes, since: float, known: Collection[int]) -> bool:
        """Whether this is the only name of a file that is older, and has none of these inodes."""
        full = os.path.join(self.root, path)
        try:
            found = os.lstat(full)
        except FileNotFoundError:
            return False
        return found.st_nlink == 1 and inode_of(found) not in known and born_at(full, found) < since

    def names_in(self, path: bytes) -> list[bytes]:
        return os.listdir(os.path.join(self.root, path))

    def put(self, versions: Versions, contents: Callable[[bytes], bytes]) -> None:
        """Give each path its version. `contents` gives the bytes that have a digest.

        A directory is removed only if it is empty by then. Repeating this changes nothing more.
        """
        os.makedirs(self.root, exist_ok=True)
        path, paths = b"", sorted(versions)  # A directory comes before all that is in it.
        try:
            for path in paths:  # A directory's mode may forbid writing to it, so it is set last.
                if (now := self.read(path)[0]) and now.is_directory:
                    self._set_mode(path, now.mode | stat.S_IRWXU)
            for path in reversed(paths):
                self._clear(path, versions[path])
            for path in paths:
                if version := versions[path]:
                    self._make(path, version, contents)
            for path in reversed(paths):
                if (version := versions[path]) and version.is_directory:
                    self._set_mode(path, version.mode)
        except OSError as error:  # Its own name is that of one step, or of the scratch file.
            raise OSError(error.errno, error.strerror, os.fsdecode(path)) from None

    def remove_scratch_beside(self, path: bytes) -> None:
        self._clear(os.path.join(os.path.dirname(path), _SCRATCH), None)

    def _read_file(self, parent: int, name: bytes) -> tuple[Version, bytes]:
        # It may have become a pipe since it was looked at, and opening one would wait.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(name, flags, dir_fd=parent), "rb") as file:
            found = os.fstat(file.fileno())
            if not stat.S_ISREG(found.st_mode) or found.st_size > self.largest:
                return LEFT_OUT, b""
            data = file.read(found.st_size)
        return Version(found.st_mode, hashlib.sha256(data).digest()), data

    def _set_mode(self, path: bytes, mode: int) -> None:
        with self._parent_of(os.path.join(path, b".")) as (directory, _):
            if os.fstat(directory).st_mode != mode:
                os.fchmod(directory, stat.S_IMODE(mode))

    def _clear(self, path: bytes, wanted: Version | None) -> None:
        """Remove what is there, unless the wanted version can take its place in one step."""
        try:
            with self._parent_of(path) as (parent, name):
                is_directory = stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)
                if not wanted or wanted.is_directory != is_directory:
                    (os.rmdir if is_directory else os.unlink)(name, dir_fd=parent)
        except OSError as error:
            if error.errno not in _NOT_THERE + _NOT_EMPTY:
                raise

    def _make(self, path: bytes, version: Version, contents: Callable[[bytes], bytes]) -> None:
        with self._parent_of(path) as (parent, name):
            if version.is_directory:
                with suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=parent)
                    _give_owner(parent, name, like=b".")
                return
            with suppress(FileNotFoundError):
                os.unlink(_SCRATCH, dir_fd=parent)
            if stat.S_ISLNK(version.mode):
                os.symlink(contents(version.digest), _SCRATCH, dir_fd=parent)
                _give_owner(parent, _SCRATCH, like=name)
            else:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(_SCRATCH, flags, 0o600, dir_fd=parent), "wb") as file:
                    file.write(contents(version.digest))
                    file.flush()
                    _give_owner(parent, _SCRATCH, like=name)
                    os.fchmod(file.fileno(), stat.S_IMODE(version.mode))
            # A new file takes the name, so that nothing is written through a hard link either.
            os.rename(_SCRATCH, name, src_dir_fd=parent, dst_dir_fd=parent)

    @contextmanager
    def _parent_of(self, path: bytes) -> Iterator[tuple[int, bytes]]:
        """An open directory, and the path's name in it."""
        *steps, name = path.split(b"/")
        directory = os.open(self.root, _DIRECTORY)
        try:
            for step in steps:
                inner = os.open(step, _DIRECTORY | os.O_NOFOLLOW, dir_fd=directory)
                os.close(directory)
                directory = inner
            yield directory, name
        finally:
            os.close(directory)


def _give_owner(parent: int, name: bytes, like: bytes) -> None:
    """A host that runs as root must not take a user's file away. A new one is its directory's."""
    if os.geteuid() == 0:
        try:
            model = os.lstat(like, dir_fd=parent)
        except FileNotFoundError:
            model = os.fstat(parent)
        with suppress(PermissionError):  # Some file systems have no owners.
            os.chown(name, model.st_uid, model.st_gid, dir_fd=parent, follow_symlinks=False)
