"""A test's side of a fake agent: how to start it, what it should do, and what it saw."""

import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ._call import prompt_texts
from ._home import RECORD, Home, entries, read, replace
from ._profiles import checked_version
from ._script import ScriptError, check
from ._wire import Json


@dataclass(frozen=True)
class Start:
    """One process. `env` maps each variable's name to the SHA-256 of its value, in hex."""

    pid: int
    argv: list[str]
    cwd: str
    env: dict[str, str] = field(repr=False)


@dataclass(frozen=True)
class Turn:
    """One prompt, and the settings that it really ran with."""

    pid: int
    session_id: str
    model: str
    effort: str | None
    mode: str | None
    options: dict[str, str | bool]
    prompt: list[Json]
    _conversation: Path = field(repr=False)
    _history_bytes: int = field(repr=False)

    @property
    def text(self) -> str:
        return "\n".join(prompt_texts(self.prompt))

    @property
    def history(self) -> list[str]:
        """The earlier prompts, answers and commands' output that the agent had, oldest first."""
        erased = self._conversation.parent.with_name("erased") / self._conversation.name
        earlier = read(
            str(erased if erased.exists() else self._conversation), size=self._history_bytes
        )
        return [message["text"] for message in entries(earlier)]


class Fake:
    """Starts nothing itself: give `command` and `env` to the client under test."""

    def __init__(
        self, home: str | os.PathLike[str], profile: str = "fake", version: str | None = None
    ) -> None:
        self.profile = profile
        self.version = checked_version(profile, version)
        self.home = Path(Home(os.fspath(home)).path())
        self.command = [sys.executable, "-P", "-m", "fake_providers", profile]
        self.command += ["--version", version] if version else []
        self.env = {"FAKE_PROVIDER_HOME": str(self.home)}
        self._entries: list[Json] = []
        self._bytes_read = 0

    def script(self, *rules: Json, **settings: Any) -> None:
        """Replace the script. Raises `ValueError` for one that cannot be played."""
        text = json.dumps({"rules": rules, **settings}, indent=2, default=os.fspath)
        try:
            check(json.loads(text))
        except ScriptError as error:
            raise ValueError(str(error)) from None
        replace(str(self.home / "script.json"), text.encode())

    def release(self, gate: str) -> None:
        """Let every `{"wait": gate}` step go on."""
        (self.home / gate).touch()

    def reached(self, mark: str) -> bool:
        """Whether a `{"touch": mark}` step has run."""
        return (self.home / mark).exists()

    def entries(self, kind: str) -> list[Json]:
        """The record's entries of one type."""
        fresh = read(str(self.home / RECORD), start=self._bytes_read)
        fresh = fresh[: fresh.rfind(b"\n") + 1]
        self._bytes_read += len(fresh)
        self._entries += entries(fresh)
        return [entry for entry in self._entries if entry["type"] == kind]

    @property
    def starts(self) -> list[Start]:
        return [Start(e["pid"], e["argv"], e["cwd"], e["env"]) for e in self.entries("start")]

    @property
    def received(self) -> list[Json]:
        return [e["message"] for e in self.entries("received") if isinstance(e["message"], dict)]

    def requests(self, method: str) -> list[Any]:
        """The params of each request or notification with this method."""
        return [m.get("params") for m in self.received if m.get("method") == method]

    @property
    def answers(self) -> list[Json]:
        """The client's responses to the agent's requests."""
        return [message for message in self.received if "method" not in message]

    @property
    def children(self) -> list[int]:
        """The process ids that `spawn` steps started."""
        return [entry["child"] for entry in self.entries("spawn")]

    @property
    def turns(self) -> list[Turn]:
        facts = ("pid", "session_id", "model", "effort", "mode", "options", "prompt")
        return [
            Turn(
                **{name: entry[name] for name in facts},
                _conversation=self.home / "conversations" / f"{entry['conversation']}.jsonl",
                _history_bytes=entry["history_bytes"],
            )
            for entry in self.entries("turn")
        ]
