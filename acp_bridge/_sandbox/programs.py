"""What a confined process must be able to read in order to run a program."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from acp_bridge._sandbox.scope import Scope, inside, real, text_in

SYSTEM = tuple(
    Path("/", name)
    for name in "bin etc gnu lib lib32 lib64 libx32 nix opt sbin snap sys usr".split()  # noqa: SIM905
)
_SCRIPTS = (".bash", ".cjs", ".jar", ".js", ".mjs", ".mts", ".pl", ".py", ".rb", ".sh", ".ts")
_MANIFESTS = ("package.json", "pyproject.toml", "deno.json")
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|(\w+))")
_PATH_IN_SCRIPT = re.compile(r"(?<![\w.})/])(?:~|\$\{?HOME\}?\"?)?/[\w./+@-]+")
_LARGEST_SCRIPT = 64 * 1024


class Programs:
    """Gathers the files of programs that the user has named, and nothing else of theirs."""

    def __init__(self, scope: Scope, env: Mapping[str, str]) -> None:
        self.read: list[Path] = []
        self.listed: list[Path] = []
        """Directories in which an interpreter looks for a script's modules."""
        self.hidden: list[Path] = []
        self._scope = scope
        self._env = env
        self._seen: set[Path] = set()

    def add_search_path(self) -> None:
        for entry in self._env.get("PATH", "").split(os.pathsep):
            directory = Path(entry)
            if not self._is_the_users(directory) or not os.access(directory, os.R_OK):
                continue
            self.read.append(directory)
            self._add_prefix(directory)
            for program in directory.glob("*"):
                if program.is_symlink() and self._is_the_users(program):
                    self._add_installed(program)

    def add_command(self, words: Iterable[str]) -> None:
        """Words that name data, such as a server's `--env-file`, are passed over."""
        for word in words:
            named = self.expanded(word.rpartition("=")[2].removeprefix("file://"))
            if "/" not in named:
                named = shutil.which(named, path=self._env.get("PATH")) or ""
            self._add(Path(named))

    def expanded(self, word: str) -> str:
        """As the agent's shell would read `~` and variables. An unknown one is left as it is."""
        if word.startswith("~/"):
            word = f"{self._scope.homes[0]}{word[1:]}"
        return _VARIABLE.sub(lambda found: self._env.get(found[1] or found[2], found[0]), word)

    def _is_the_users(self, path: Path) -> bool:
        """Whether it needs a grant of its own, and may have one."""
        if not path.is_absolute() or not os.path.exists(path):
            return False
        return not (
            (inside(real(path), SYSTEM) and inside(path, SYSTEM))
            or self._scope.holds_a_home(path)
            or self._scope.controls(path)
        )

    def _add(self, path: Path) -> None:
        if path in self._seen or not self._is_the_users(path):
            return
        self._seen.add(path)
        if path.is_dir():
            if _is_project(path):
                self._add_project(path)
        elif is_script(path) or (path.is_file() and os.access(path, os.X_OK)):
            self._add_installed(path)
            self._add_surroundings(real(path))
            self._add_editable_packages(path.parent.parent)
            self.add_command(words_of(first_line(path)))
            self.add_command(_PATH_IN_SCRIPT.findall(script_text(path).replace('"/', "/")))

    def _add_installed(self, program: Path) -> None:
        self.read.append(program)
        self._add_prefix(program.parent)
        program = real(program)
        self._add_prefix(program.parent)
        self.read += [place for place in program.parents if place.name == "node_modules"]

    def _add_prefix(self, directory: Path) -> None:
        """What belongs to a `bin` directory. The rest of a prefix such as `~/.local` does not."""
        prefix = directory.parent
        if directory.name != "bin" or not self._is_the_users(prefix):
            return
        names = ["bin", "include", "lib", "lib64", "libexec", "pyvenv.cfg"]
        if os.path.isdir(prefix / "conda-meta"):
            names += ["etc", "share", "ssl"]
        self.read += [prefix / name for name in names]
        for base in re.findall(r"^home *= *(.+)", text_in(prefix / "pyvenv.cfg"), re.MULTILINE):
            if Path(base) not in self._seen:
                self._seen.add(Path(base))
                self._add_prefix(Path(base))

    def _add_surroundings(self, program: Path) -> None:
        """The project that a script is part of, or else the scripts beside it."""
        if "node_modules" in program.parts:
            return
        places = [place for place in program.parents if not self._scope.holds_a_home(place)]
        if program.parent.name != "bin":
            for place in places:
                if _is_project(place):
                    self._add_project(place)
                    return
        if places and is_script(program):
            self.listed.append(program.parent)
            for beside in (*program.parent.glob("*"), *program.parent.glob("*/*")):
                if is_script(beside) and not beside.is_symlink():
                    self.read.append(beside)

    def _add_editable_packages(self, environment: Path) -> None:
        """A Python environment only points at the packages that were installed with `pip -e`."""
        for pointer in environment.glob("lib/python*/site-packages/*.pth"):
            for line in text_in(pointer).splitlines():
                if self._is_the_users(Path(line)):
                    self._add_project(Path(line))

    def _add_project(self, root: Path) -> None:
        self.read.append(root)
        self.hidden += root.glob(".env*")
        self._add_prefix(root / ".venv" / "bin")


def is_script(path: Path) -> bool:
    return path.suffix in _SCRIPTS and os.path.isfile(path)


def script_text(path: Path) -> str:
    """Empty unless it is a short script, such as a hook or a wrapper."""
    if not (is_script(path) or first_line(path)) or path.stat().st_size > _LARGEST_SCRIPT:
        return ""
    return text_in(path)


def first_line(path: Path) -> str:
    """What follows the `#!` of a script."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with path.open("rb") as file:
        line = file.readline(256)
    return os.fsdecode(line[2:]).replace("\0", "").strip() if line.startswith(b"#!") else ""


def words_of(command: str) -> list[str]:
    """The words and operators of a shell command."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError:  # An odd quotation mark is no reason to miss the program.
        return command.split()


def _is_project(directory: Path) -> bool:
    return any(os.path.isfile(directory / name) for name in _MANIFESTS)
