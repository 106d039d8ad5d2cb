"""What a confined process must be able to read in order to run a program.

A program's neighbours may be anything, such as the keys in a dotfiles repository. So it brings
along only what is known to be code, and never a whole directory for merely holding it.
"""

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
_SHELL = (".bash", ".sh")
_JAVASCRIPT = (".cjs", ".js", ".mjs", ".mts", ".ts")
_SCRIPTS = (*_SHELL, *_JAVASCRIPT, ".jar", ".pl", ".py", ".rb")
_MANIFESTS = {".py": "pyproject.toml", **dict.fromkeys(_JAVASCRIPT, "package.json")}
_PROJECT_PARTS = re.compile(
    r"README\.md|bin|build|dist|lib|node_modules|package\.json|pyproject\.toml|src|tsconfig\.json"
    r"|uv\.lock|.*\.(py|[cm]?[jt]s)"
)
_PREFIX_PARTS = ("bin", "include", "lib", "lib64", "libexec", "pyvenv.cfg")
# The further parts of a conda and of a Homebrew prefix, by the directory that gives each away.
_MORE_PARTS = {"conda-meta": ("share", "ssl"), "Cellar": ("Cellar", "opt", "share")}
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|(\w+))")
_PATH_IN_SCRIPT = re.compile(r"(?<![\w.})/])(?:~|\$\{?HOME\}?)?/[\w./+@-]+")
_LARGEST_SCRIPT = 64 * 1024


class Programs:
    """Gathers the files of programs that the user has named, and nothing else of theirs."""

    def __init__(self, scope: Scope, env: Mapping[str, str]) -> None:
        self.read: list[Path] = []
        self.listed: list[Path] = []
        """Directories in which an interpreter looks for a script's modules."""
        self.scope = scope
        self._env = env
        self._seen: set[Path] = set()
        self._prefixes: set[Path] = set()

    def add_search_path(self) -> None:
        for entry in self._env.get("PATH", "").split(os.pathsep):
            directory = Path(entry)
            if not self._is_the_users(directory) or not os.access(directory, os.R_OK):
                continue
            before = len(self.read)
            self.read.append(directory)
            self._add_prefix(directory)
            # Package managers make thousands of links here, into what has just been granted.
            granted = [*SYSTEM, *map(real, self.read[before:])]
            for program in filter(os.path.islink, directory.glob("*")):
                if not inside(real(program), granted) and self._is_the_users(program):
                    self._add_installed(program)

    def add_command(self, words: Iterable[str]) -> None:
        """Words that name data, such as a server's `--env-file`, are passed over."""
        for word in dict.fromkeys(words):
            named = self.expanded(word.rpartition("=")[2].removeprefix("file://"))
            if "/" in named:
                self._add(Path(named))
            elif re.fullmatch(r"\w[\w.+-]*", word):
                self._add(Path(self.which(word) or ""))

    def which(self, name: str) -> str | None:
        return shutil.which(name, path=self._env.get("PATH"))

    def expanded(self, word: str) -> str:
        """As the agent's shell would read `~` and variables. An unknown one is left as it is."""
        if word.startswith("~/"):
            word = f"{self.scope.homes[0]}{word[1:]}"
        return _VARIABLE.sub(lambda found: self._env.get(found[1] or found[2], found[0]), word)

    def _is_the_users(self, path: Path) -> bool:
        """Whether it needs a grant of its own, and may have one."""
        if not path.is_absolute() or not os.path.exists(path):
            return False
        if inside(path, SYSTEM) and inside(real(path), SYSTEM):
            return False
        return self.scope.may_grant(path)

    def _add(self, path: Path) -> None:
        if path in self._seen or not self._is_the_users(path):
            return
        self._seen.add(path)
        if any(os.path.isfile(path / manifest) for manifest in _MANIFESTS.values()):
            self._add_project(path)
        elif is_script(path) or (path.is_file() and os.access(path, os.X_OK)):
            self._add_installed(path)
            self._add_editable_packages(path.parent.parent)
            self.add_command([*words_of(first_line(path)), *paths_in(script_text(path))])
            self._add_modules(real(path))

    def _add_installed(self, program: Path) -> None:
        self.read.append(program)
        self._add_prefix(program.parent)
        program = real(program)
        self._add_prefix(program.parent)
        self.read += [place for place in program.parents if place.name == "node_modules"]

    def _add_prefix(self, directory: Path) -> None:
        """What belongs to a `bin` directory. The rest of a prefix such as `~/.local` does not."""
        prefix = directory.parent
        if directory.name != "bin" or prefix in self._prefixes:
            return
        self._prefixes.add(prefix)
        if not self._is_the_users(prefix):
            return
        self.read += filter(os.path.exists, (prefix / name for name in _PREFIX_PARTS))
        for sign, names in _MORE_PARTS.items():
            if os.path.isdir(prefix / sign):
                self.read += [prefix / name for name in names]
        for base in re.findall(r"^home *= *(.+)", text_in(prefix / "pyvenv.cfg"), re.MULTILINE):
            self._add_prefix(Path(base))

    def _add_editable_packages(self, environment: Path) -> None:
        """A Python environment only points at the packages that were installed with `pip -e`."""
        for pointer in environment.glob("lib/python*/site-packages/*.pth"):
            for line in text_in(pointer).splitlines():
                if self._is_the_users(Path(line)):
                    self._add_project(Path(line))

    def _add_modules(self, script: Path) -> None:
        """The code of the project that a script is part of, and the scripts that it mentions."""
        places = [place for place in script.parents if not self.scope.holds_a_home(place)]
        if not places or "node_modules" in script.parts:
            return
        manifest = _MANIFESTS.get(script.suffix)
        if manifest:
            self.listed.append(script.parent)
            for root in [place for place in places if os.path.isfile(place / manifest)][:1]:
                self._add_project(root)
        words = set(re.findall(r"[\w-]+", script_text(script)))
        below = [path for path in script.parent.glob("*") if path.name in words]
        for directory in (script.parent, *below):
            for path in directory.glob("*") if words else ():
                is_meant = path.stem in words or path.name == "__init__.py"
                if is_meant and is_script(path) and not path.is_symlink():
                    self._add(path)

    def _add_project(self, root: Path) -> None:
        self.listed.append(root)
        self._add_prefix(root / ".venv" / "bin")
        for entry in root.glob("*"):
            is_package = os.path.isfile(entry / "__init__.py")
            if (is_package or _PROJECT_PARTS.fullmatch(entry.name)) and not entry.is_symlink():
                self.read.append(entry)


def is_script(path: Path) -> bool:
    return path.suffix in _SCRIPTS and os.path.isfile(path)


def is_shell_script(path: Path) -> bool:
    return path.suffix in _SHELL or bool(re.search(r"\b(ba|da|z)?sh\b", first_line(path)))


def script_text(path: Path) -> str:
    """Empty unless it is a short script, such as a hook or a wrapper."""
    if not (is_script(path) or first_line(path)) or path.stat().st_size > _LARGEST_SCRIPT:
        return ""
    return text_in(path)


def paths_in(text: str) -> list[str]:
    """What looks like a whole path, or one from the home, in a script of any language."""
    return _PATH_IN_SCRIPT.findall(re.sub(r"(HOME\}?)\"/", r"\1/", text))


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
