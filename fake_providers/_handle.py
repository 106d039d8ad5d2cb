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
    """One process of a fake, as `Fake.starts` lists it."""

    pid: int
    """Its process id."""
    argv: list[str]
    """Its arguments."""
    cwd: str
    """The directory in which it started."""
    env: dict[str, str] = field(repr=False)
    """Each variable's name, with the SHA-256 of its value in hex."""


@dataclass(frozen=True)
class Turn:
    """One prompt that a fake was sent, and the settings that it really ran with."""

    pid: int
    """The id of the process that ran it."""
    session_id: str
    """The fake's own id for the conversation."""
    model: str
    """The model that ran, whatever the client was told."""
    effort: str | None
    """The effort that it ran with, if the model has one."""
    mode: str | None
    """The mode that it ran in."""
    options: dict[str, str | bool]
    """The value of each of the fake's options, by id."""
    prompt: list[Json]
    """The prompt, as ACP content blocks."""
    _conversation: Path = field(repr=False)
    _history_bytes: int = field(repr=False)

    @property
    def text(self) -> str:
        """The prompt's text blocks, joined by line breaks."""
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
    """A test's handle on a fake agent: how to start it, what it should do, and what it saw.

    It starts nothing itself. Give its `command` and `env` to a `Provider`, or to any other ACP
    client. The script and the record are files in `home`, so they cover every process that is
    started with that home.

    Args:
        home: The directory for the fake's script, record and conversations. It is made if need be.
        profile: The agent to play: `fake`, `fake-claude`, `fake-codex` or `fake-gemini`.
        version: The version of that agent to play. The default is the newest that it knows.

    Raises:
        ValueError: If there is no such profile or version.

    Example:
        ```python
        from acp_bridge import Provider
        from acp_bridge.sync import Bridge
        from fake_providers import Fake

        fake = Fake("fake-home")
        fake.script({"match": "primes", "steps": [{"say": "[2, 3, 5]"}]})

        with Bridge(persist=False, providers=[Provider(name="fake", env=fake.env)]) as bridge:
            session = bridge.create_session("fake", cwd=".", model="fake-large")
            assert session.prompt("List three primes", output=list[int]).output == [2, 3, 5]
        assert [turn.model for turn in fake.turns] == ["fake-large"]
        ```
    """

    def __init__(
        self, home: str | os.PathLike[str], profile: str = "fake", version: str | None = None
    ) -> None:
        self.profile = profile
        """The agent that it plays."""
        self.version = checked_version(profile, version)
        """The version that it plays."""
        self.home = Path(Home(os.fspath(home)).path())
        """Its directory, as a `Path`."""
        self.command = [sys.executable, "-P", "-m", "fake_providers", profile]
        """The program and arguments that start it, as a list of strings."""
        self.command += ["--version", version] if version else []
        self.env = {"FAKE_PROVIDER_HOME": str(self.home)}
        """The variables that lead a fake to this home, as a dict."""
        self._entries: list[Json] = []
        self._bytes_read = 0

    def script(self, *rules: Json, **settings: Any) -> None:
        """Replace the script. A fake that is running reads it again.

        Args:
            *rules: Dicts such as `{"match": "Hi", "steps": [{"say": "Hello"}]}`. The first rule
                that fits a message plays its steps. With none, the fake behaves normally.
            **settings: The script's settings, such as `without=["fork"]`.

        Raises:
            ValueError: If the script cannot be played. The message says which key is wrong.
        """
        text = json.dumps({"rules": rules, **settings}, indent=2, default=os.fspath)
        try:
            check(json.loads(text))
        except ScriptError as error:
            raise ValueError(str(error)) from None
        replace(str(self.home / "script.json"), text.encode())

    def release(self, gate: str) -> None:
        """Let every `{"wait": gate}` step go on, now and later.

        Args:
            gate: The name that the step waits for.
        """
        (self.home / gate).touch()

    def reached(self, mark: str) -> bool:
        """Say whether a `{"touch": mark}` step has run.

        Args:
            mark: The name that the step touches.

        Returns:
            True if it has run. The call does not wait for that.
        """
        return (self.home / mark).exists()

    def entries(self, kind: str) -> list[Json]:
        """Read the record's entries of one type.

        Args:
            kind: The entries' `type`, such as `permission`, `steer` or `mcp`.

        Returns:
            The entries as dicts, oldest first.
        """
        fresh = read(str(self.home / RECORD), start=self._bytes_read)
        fresh = fresh[: fresh.rfind(b"\n") + 1]
        self._bytes_read += len(fresh)
        self._entries += entries(fresh)
        return [entry for entry in self._entries if entry["type"] == kind]

    @property
    def starts(self) -> list[Start]:
        """Each process that has started, oldest first."""
        return [Start(e["pid"], e["argv"], e["cwd"], e["env"]) for e in self.entries("start")]

    @property
    def received(self) -> list[Json]:
        """Every JSON-RPC message that the client has sent, as a dict, oldest first."""
        return [e["message"] for e in self.entries("received") if isinstance(e["message"], dict)]

    def requests(self, method: str) -> list[Any]:
        """List what the client has sent to one method.

        Args:
            method: An ACP method, such as `session/new`.

        Returns:
            The params of each request or notification, oldest first.
        """
        return [m.get("params") for m in self.received if m.get("method") == method]

    @property
    def answers(self) -> list[Json]:
        """The client's responses to the agent's requests."""
        return [message for message in self.received if "method" not in message]

    @property
    def children(self) -> list[int]:
        """The ids of the processes that `spawn` and `shell` steps have started."""
        return [entry["child"] for entry in self.entries("spawn")]

    @property
    def turns(self) -> list[Turn]:
        """Each turn that has begun, oldest first."""
        facts = ("pid", "session_id", "model", "effort", "mode", "options", "prompt")
        return [
            Turn(
                **{name: entry[name] for name in facts},
                _conversation=self.home / "conversations" / f"{entry['conversation']}.jsonl",
                _history_bytes=entry["history_bytes"],
            )
            for entry in self.entries("turn")
        ]
