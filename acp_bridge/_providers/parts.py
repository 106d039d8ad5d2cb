"""The parts of a profile that prepare a start. A method that reads files is run in a thread."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from acp_bridge._model.types import Launch
from acp_bridge._providers.setup import Folder, FolderQuery, Setup
from acp_bridge._sandbox.paths import AgentPaths


class Launcher:
    """Makes the command and the variables of a process. The defaults change nothing."""

    def shape(self, launch: Launch, setup: Setup) -> Launch:
        """Adjust a launch. It runs again on what `around_process` or the gateway supplies."""
        return launch

    def lifetime(self, launch: Launch, setup: Setup) -> AbstractContextManager[Launch]:
        """It is entered just before the process starts, and left once the process has gone."""
        return nullcontext(launch)

    def temporary_paths(self, launch: Launch, setup: Setup) -> Sequence[str]:
        """What `lifetime` made for the launch that it gave, and a killed host would leave."""
        return ()

    def starts_mcp_servers(self, launch: Launch) -> bool:
        return True

    def resumes_whole(self, launch: Launch, session_id: str) -> bool:
        """False if a resume would lose part of the conversation."""
        return True


class FolderRules(ABC):
    """Knows what an agent would take from its working directory, and what to keep out."""

    hook_files: Sequence[str] = ()
    """Globs for the JSON files in which a folder can have hooks."""

    @abstractmethod
    def judge(self, query: FolderQuery) -> Folder:
        """It must write nothing, since `doctor` calls it too."""

    def spare_terms(self, setup: Setup) -> object:
        """What a spare must share with this setup, besides the command and the variables.

        None if no spare will do, since the process itself must start in the session's directory.
        """
        return None


class Footprint:
    """Where an agent keeps its own files, and what else it needs to run in the sandbox."""

    starts_bubblewrap = False
    """Whether it runs its commands in a bubblewrap of its own, which Landlock would forbid."""

    def login_files(self, env: Mapping[str, str]) -> Sequence[Path]:
        """Where it keeps a login, unless that is in the system's keyring. They need not exist."""
        return ()

    def keeps_login_in_keychain(self) -> bool:
        """Whether macOS's Keychain is its usual place for a login, so that no file is expected."""
        return False

    def own_paths(self, env: Mapping[str, str], folder: Path, setup: Setup) -> AgentPaths:
        """What the sandbox must leave it of its own files. `env` is that of a shaped launch."""
        return AgentPaths()

    def bundled_bubblewrap(self, executable: Path) -> Sequence[Path]:
        """The copies that come with it, for a system that has none."""
        return ()
