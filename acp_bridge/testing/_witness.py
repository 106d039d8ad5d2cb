"""What saw a turn, other than the bridge: a model-API stub, or a fake's own record.

A scenario tells its witness what the model does next, and later asks what really ran.
"""

import shlex
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fake_providers import Fake
from fake_providers.stubs import HttpError, McpCall, ReadFile, Shell, Stall, Stub, Text, WriteFile
from fake_providers.stubs._server import text_in

Action = ReadFile | WriteFile | Shell


@dataclass(frozen=True)
class Seen:
    """One request to the model. `text` is the prompt and the conversation before it."""

    model: str | None
    effort: str | None
    text: str


class Witness(ABC):
    name: str
    knows_agent = True
    """Whether it knows the agent's tools, and how the agent sends its effort."""

    def found_tool(self, action: Action) -> bool:
        """Whether the agent has a tool for this, as far as its latest turn shows."""
        return True

    def in_place_of_a_call(self) -> str:
        """What it saw of a turn that had no model call."""
        return "no model call"

    def meter_two_requests(self, path: Path) -> tuple[int, int] | None:
        """Have the model write a file and then answer. The tokens in and out, if it can tell."""
        return None

    @abstractmethod
    def seen(self) -> list[Seen]: ...

    @abstractmethod
    def answer(self) -> None:
        """Go back to plain answers."""

    @abstractmethod
    def say(self, *answers: str) -> None:
        """Give these answers, one to each request."""

    @abstractmethod
    def call_tool(self, server: str, tool: str, arguments: dict[str, Any]) -> None:
        """Have the model call an MCP server's tool."""

    @abstractmethod
    def cut(self, answer: str, times: int) -> None:
        """Stop that many answers at the limit on output."""

    @abstractmethod
    def stall(self) -> None:
        """Leave the next request unanswered."""

    @abstractmethod
    def fail(self, status: int) -> None:
        """Answer every request with this HTTP status."""

    @abstractmethod
    def write(self, path: Path) -> None:
        """Have the model create a file."""

    @abstractmethod
    def touch(self, path: Path) -> None:
        """Have the model run a command that creates a file."""

    @abstractmethod
    def run_command(self, command: str) -> None:
        """Have the model run this shell command."""

    @abstractmethod
    def run_tool(self, started: Path) -> None:
        """Have the model start a long command. The file appears once it runs."""

    @abstractmethod
    def meter(self, input_tokens: int, output_tokens: int) -> str:
        """A prompt whose turn will use this many tokens."""


class StubWitness(Witness):
    name = "the stub"

    def __init__(self, stub: Stub, *, knows_agent: bool) -> None:
        self._stub = stub
        self.knows_agent = knows_agent

    @property
    def stub(self) -> Stub:
        return self._stub

    def seen(self) -> list[Seen]:
        return [Seen(turn.model, turn.effort, turn.text) for turn in self._stub.turns]

    def in_place_of_a_call(self) -> str:
        if self._stub.requests and not self._stub.turns:
            return "only requests without tools, which it takes for titles. List at least one tool"
        return super().in_place_of_a_call()

    def all_text(self) -> str:
        """All that any model was shown, in side requests too."""
        return "\n".join(request.text for request in self._stub.requests)

    def play(self, action: Action) -> None:
        self._stub.script(action)

    def answer(self) -> None:
        self._stub.script()

    def say(self, *answers: str) -> None:
        self._stub.script(*map(Text, answers))

    def call_tool(self, server: str, tool: str, arguments: dict[str, Any]) -> None:
        self._stub.script(McpCall(server, tool, arguments))

    def cut(self, answer: str, times: int) -> None:
        self._stub.script(*[Text(answer, cut=True)] * times)

    def stall(self) -> None:
        self._stub.script(Stall())

    def fail(self, status: int) -> None:
        self._stub.script(HttpError(status, times=None))

    def write(self, path: Path) -> None:
        self._stub.script(WriteFile(path))

    def touch(self, path: Path) -> None:
        self._stub.script(Shell(shlex.join(["touch", str(path)])))

    def run_command(self, command: str) -> None:
        self._stub.script(Shell(command))

    def found_tool(self, action: Action) -> bool:
        return self.knows_agent or self._stub.has_tool_for(action)

    def meter_two_requests(self, path: Path) -> tuple[int, int]:
        call = WriteFile(path, after=Text("", input_tokens=300, output_tokens=20))
        self._stub.script(call, Text(input_tokens=400, output_tokens=3))
        return 700, 23

    def run_tool(self, started: Path) -> None:
        code = "import sys, time; open(sys.argv[1], 'w').close(); time.sleep(120)"
        self._stub.script(Shell(shlex.join([sys.executable, "-c", code, str(started)])))

    def meter(self, input_tokens: int, output_tokens: int) -> str:
        self._stub.script(Text(input_tokens=input_tokens, output_tokens=output_tokens))
        return "Count this."


class FakeWitness(Witness):
    name = "the fake"

    def __init__(self, fake: Fake, own_script: dict[str, Any]) -> None:
        """The fake's own script stays in force, behind a scenario's rule."""
        self._fake = fake
        self._settings = dict(own_script)
        self._rules = self._settings.pop("rules", [])
        self.answer()

    def seen(self) -> list[Seen]:
        """A fake makes no second request, so what came during a turn counts as part of it."""
        later = [*self._fake.entries("steer"), *self._fake.entries("mcp")]
        seen = []
        for turn in self._fake.turns:
            added = [entry["text"] for entry in later if entry["pid"] == turn.pid]
            added += [text_in(block) for block in turn.prompt if block["type"] != "text"]
            seen.append(
                Seen(turn.model, turn.effort, "\n".join([*turn.history, turn.text, *added]))
            )
        return seen

    def answer(self) -> None:
        self._play()

    def say(self, *answers: str) -> None:
        self._play(*({"times": 1, "steps": [{"say": answer}]} for answer in answers))

    def call_tool(self, server: str, tool: str, arguments: dict[str, Any]) -> None:
        self._play({"times": 1, "steps": [{"mcp": tool, "server": server, "input": arguments}]})

    def cut(self, answer: str, times: int) -> None:
        steps = [{"say": answer}, {"reply": {"stopReason": "max_tokens"}}]
        self._play({"times": times, "steps": steps})

    def stall(self) -> None:
        self._play({"times": 1, "steps": [{"do": "stall"}]})

    def fail(self, status: int) -> None:
        self._play({"api_error": status})

    def write(self, path: Path) -> None:
        step = {"permission": "Write a file", "write": path, "content": "written by the fake\n"}
        self._play({"times": 1, "steps": [step]})

    def touch(self, path: Path) -> None:
        step = {"permission": "Run a command", "kind": "execute", "write": path, "content": ""}
        self._play({"times": 1, "steps": [step]})

    def run_command(self, command: str) -> None:
        self._play({"times": 1, "steps": [{"shell": command}]})

    def run_tool(self, started: Path) -> None:
        steps = [{"spawn": "detached"}, {"touch": started}, {"do": "stall"}]
        self._play({"times": 1, "steps": steps})

    def meter(self, input_tokens: int, output_tokens: int) -> str:
        # A fake counts one token, and one more for every four characters.
        self._play({"times": 1, "steps": [{"say": "word" * (output_tokens - 1)}]})
        return "word" * (input_tokens - 1)

    def work_aside(self, before: str, aside: str, after: str) -> None:
        """Between two messages, do work whose words are no answer, as a sub-agent's are not."""
        steps = [{"say": before}, {"tool": "Think", "output": aside}, {"say": after}]
        self._play({"times": 1, "steps": steps})

    def _play(self, *rules: dict[str, Any]) -> None:
        self._fake.script(*rules, *self._rules, **self._settings)
