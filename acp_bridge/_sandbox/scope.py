"""The directories that a session works in, and the git repository that they belong to.

A folder is data: it may have been cloned from anywhere, or written by an agent. So nothing in it,
such as a link or a `.git` file, is taken at its word about what else belongs to the session.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_MOST_LINKS = 40  # as many as Linux follows
_STORE_FILES = ("sessions.db", "sessions.db-shm", "sessions.db-wal", "sessions.lock", "leases")
_LARGEST_TEXT = 16 * 1024 * 1024


@dataclass(frozen=True)
class Repository:
    root: Path
    """The top of its working tree."""
    own: Path
    """The git directory of this working tree."""
    common: Path
    """The one with the objects. It differs from `own` in a linked worktree."""

    def written_by_git(self) -> list[Path]:
        if self.own == self.common:
            return [self.own]
        shared = [self.common / name for name in ("objects", "refs", "logs", "lfs", "reftable")]
        return [self.own, *(path for path in shared if not path.is_symlink())]

    def run_by_git(self) -> list[Path]:
        """The files that name, or lead to, programs which the user's next git command would run."""
        found = [self.root / ".git"] if self.own != self.root / ".git" else []
        for directory in (self.own, self.common, *self._further_git_directories()):
            names = ("hooks", "config", "config.worktree", "commondir", "gitdir")
            found += [directory / name for name in names]
        return found

    def kept_by_other_checkouts(self) -> list[Path]:
        return [self.common / name for name in ("HEAD", "index", "worktrees")]

    def _further_git_directories(self) -> Iterator[Path]:
        """Those of its worktrees, and of its submodules, whose names may have slashes."""
        yield from self.own.glob("worktrees/*")
        for parent, directories, files in os.walk(self.common / "modules"):
            if "HEAD" in files:
                directories[:] = ["modules"]
                yield Path(parent)


@dataclass(frozen=True)
class Scope:
    folder: Path
    additional_dirs: tuple[Path, ...]
    homes: tuple[Path, ...]
    """The user's home, and the one that the agent is given if that is another."""
    hidden: tuple[Path, ...]
    """The bridge's own files, which no agent may read, even inside the folder."""
    repository: Repository | None

    @classmethod
    def of(
        cls, cwd: str, additional_dirs: Sequence[str], home: Path, hidden: Iterable[Path]
    ) -> "Scope":
        folder, homes = real(cwd), (real(home), real(os.path.expanduser("~")))
        # They were stored without links, so a link in one of them has been put there since.
        others = tuple(Path(path) for path in additional_dirs if real(path) == Path(path))
        private: list[Path] = []
        for path in map(real, hidden):
            # A store may be kept in the folder itself, or in the home.
            is_shared = path in (folder, *others, *homes)
            private += [path / name for name in _STORE_FILES] if is_shared else [path]
        return cls(folder, others, homes, tuple(private), _repository(folder, homes))

    @property
    def workplaces(self) -> tuple[Path, ...]:
        """What the agent may change, if its policy lets it change anything."""
        return self.folder, *self.additional_dirs

    @property
    def readable(self) -> tuple[Path, ...]:
        if not self.repository:
            return self.workplaces
        return *self.workplaces, self.repository.root, self.repository.common

    @property
    def repositories(self) -> list[Repository]:
        """The folder's, and each one that is itself an additional directory."""
        tops = [place for place in self.additional_dirs if os.path.exists(place / ".git")]
        return list(
            filter(None, [self.repository, *(_repository(top, self.homes) for top in tops)])
        )

    def holds_a_home(self, path: Path) -> bool:
        place = [real(path)]
        return any(inside(home, place) for home in self.homes)

    def may_grant(self, path: Path) -> bool:
        """Whether a path that the user's set-up names can be shown without showing too much."""
        return not (self.controls(path) or (os.path.isdir(path) and self.holds_a_home(path)))

    def lets_read(self, path: str, further: Iterable[Path] = ()) -> bool:
        """Whether a path, as an agent spells it, is one that the policy `read` covers."""
        if re.search("[\0\ud800-\udfff]", path):  # No file has such a name.
            return False
        if path == "~" or path.startswith("~/"):
            path = f"{self.homes[0]}{path[1:]}"
        # Some programs drop `..` before they follow links, and others after.
        readings = (real(self.folder / path), real(os.path.normpath(self.folder / path)))
        allowed = [*self.readable, *map(real, further)]
        return all(inside(each, allowed) and not self._hides(each) for each in readings)

    def controls(self, path: Path) -> bool:
        """Whether the session's own files decide what this path leads to."""
        places = [p for p in self.readable if not any(inside(home, [p]) for home in self.homes)]
        links = links_to(path)
        end = real(path) if links else Path(os.path.normpath(path))
        return any(inside(step, places) for step in (*links, end))

    def _hides(self, path: Path) -> bool:
        # A folder inside the state directory is still the session's.
        hidden = [each for each in self.hidden if not self.folder.is_relative_to(each)]
        return inside(path, hidden)


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def inside(path: Path, places: Iterable[Path]) -> bool:
    # This runs thousands of times a start, and `is_relative_to` would take most of that time.
    parts = path.parts
    return any(parts[: len(place.parts)] == place.parts for place in places)


def links_to(path: Path) -> list[Path]:
    """Where each link lies that is followed on the way to an absolute path."""
    links: list[Path] = []
    here, ahead = "/", list(path.parts)
    while ahead and len(links) < _MOST_LINKS:
        step = os.path.normpath(os.path.join(here, ahead.pop(0)))
        if os.path.islink(step):
            links.append(Path(step))
            ahead[:0] = Path(os.readlink(step)).parts
        else:
            here = step
    return links


def text_in(path: Path) -> str:
    """Empty unless it is a plain file that the user can read."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(_LARGEST_TEXT).replace("\0", "")


def _repository(folder: Path, homes: Sequence[Path]) -> Repository | None:
    """The one that encloses the folder, unless that would bring the whole home along."""
    for root in (folder, *folder.parents):
        if any(home.is_relative_to(root) for home in homes) and root != folder:
            return None
        dot_git = root / ".git"
        if os.path.isdir(dot_git) and not dot_git.is_symlink():
            return Repository(root, dot_git, dot_git)
        if os.path.isfile(dot_git):
            return _repository_elsewhere(root)
    return None


def _repository_elsewhere(root: Path) -> Repository | None:
    """A linked worktree or a submodule. Its git directory must point back at it."""
    own = real(root / text_in(root / ".git").removeprefix("gitdir:").strip())
    back = text_in(own / "gitdir").strip()
    if own.parent.name == "worktrees" and back and real(own / back) == root / ".git":
        return Repository(root, own, own.parent.parent)
    for line in text_in(own / "config").splitlines():
        name, _, value = line.partition("=")
        if name.strip() == "worktree" and real(own / value.strip()) == root:
            return Repository(root, own, own)
    return None
