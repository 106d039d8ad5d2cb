"""An agent to be tested, and how each scenario gets a fresh, witnessed copy of it."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Timeouts
from acp_bridge._model.values import check_id
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.confinement import is_fake
from acp_bridge._providers.environment import environment
from acp_bridge.testing._recipes import RECIPES
from acp_bridge.testing._rig import API_OF_BASE, APIS, DUMMY_KEY, Api, api_for, connect, isolated
from acp_bridge.testing._witness import FakeWitness, StubWitness, Witness
from fake_providers import Fake

_TURN_SECONDS = 60  # a stub answers at once
_WHICH_CLI = ("CLAUDE_CODE_EXECUTABLE", "CODEX_PATH")  # the program behind an adapter


@dataclass(frozen=True)
class Subject:
    provider: Provider
    api: str | None = None
    """The stub for an agent whose base does not imply one."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Further variables, in which `{url}`, `{key}` and `{home}` stand for the scenario's."""
    may_install: bool = False
    files: Mapping[str, str] = field(default_factory=dict)
    """The text of files by their path from the home, with the same placeholders."""
    models: Sequence[str] = ()
    """The models to try, if not those that it lists."""
    gateway: str = "auto"

    @classmethod
    def of(
        cls,
        provider: Provider,
        api: str | None,
        assignments: Sequence[str],
        may_install: bool = False,
        *,
        files: Sequence[str] = (),
        models: Sequence[str] = (),
    ) -> "Subject":
        """From what was given on a command line."""
        env = _pairs(assignments, "Give each variable as NAME=VALUE, such as MY_BASE_URL={url}.")
        paths = _pairs(files, "Give each file as PATH=TEMPLATE, such as .my/config=my.template.")
        texts = {_in_home(path): _read_template(template) for path, template in paths.items()}
        models = [check_id(model, "A model id") for model in dict.fromkeys(models)]
        subject = cls(provider, api, env, may_install, texts, models)
        if api and (provider.base in API_OF_BASE or _runs_fake(subject._command)):
            message = f"{quote(provider.name)} has its own witness. Leave out the API."
            raise BridgeError("invalid_argument", message)
        if not subject._api and any("{url}" in value for value in (*env.values(), *texts.values())):
            message = f"{{url}} needs a stub. Name the agent's API: {', '.join(APIS)}."
            raise BridgeError("invalid_argument", message)
        return subject

    def through(self, gateway: str) -> "Subject":
        if gateway in ("observe", "enforce") and (_runs_fake(self._command) or not self._api):
            message = (
                f"The gateway needs a stub to lead to, and {quote(self.provider.name)} has none. "
                "Name the API of an agent that calls one, or leave out the gateway."
            )
            raise BridgeError("invalid_argument", message)
        return replace(self, gateway=gateway)

    @contextmanager
    def staged(self, root: Path) -> Iterator[tuple[Provider, Witness | None]]:
        """The provider, confined to a scratch directory, and its witness if it has one."""
        command = self._command
        if _runs_fake(command):
            fake = Fake(root / "fake")
            witness = self._script_fake(fake, _take_script(command))
            yield self._confined(root, command, fake.env), witness
        elif api := self._api:
            with api.stub() as stub:
                provider = self._confined(
                    root, command, connect(api, stub, root / "home"), stub.url
                )
                yield provider, StubWitness(stub, knows_agent=self.api is None)
        else:
            yield self._confined(root, command, {}), None

    @property
    def _api(self) -> Api | None:
        if self.api:
            return api_for(self.api, profile_of(self.provider))
        return API_OF_BASE.get(self.provider.base or "")

    @property
    def models_to_try(self) -> Sequence[str]:
        recipe = RECIPES.get(self.provider.base or "")
        return self.models or (recipe.models if recipe else ())

    @property
    def _command(self) -> list[str]:
        """With whole paths, since the agent runs in another directory and another home."""
        program, *arguments = self.provider.command or profile_of(self.provider).command
        if os.path.dirname(program):
            program = os.path.abspath(os.path.expanduser(program))
        return [program, *(os.path.abspath(a) if os.path.isfile(a) else a for a in arguments)]

    def _confined(
        self, root: Path, command: list[str], env: Mapping[str, str | None], url: str = ""
    ) -> Provider:
        provider, usual = self.provider, environment(self.provider)
        timeouts = provider.timeouts.model_dump()
        timeouts["turn"] = min(timeouts["turn"], _TURN_SECONDS)
        key = self._api.key if self._api else DUMMY_KEY
        home = root / "home"

        def filled(text: str) -> str:
            return text.replace("{url}", url).replace("{key}", key).replace("{home}", str(home))

        given = {name: filled(value) for name, value in self.env.items()}
        for name, text in self.files.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(filled(text), "utf-8")
        return isolated(
            provider.model_copy(update={"command": provider.command and command}),
            root,
            {**{name: usual[name] for name in _WHICH_CLI if name in usual}, **env, **given},
            timeouts=Timeouts(**timeouts),
            gateway=self.gateway,
        )

    def _script_fake(self, fake: Fake, path: str | None) -> FakeWitness:
        path = path or environment(self.provider).get("FAKE_PROVIDER_SCRIPT")
        try:
            script: dict[str, Any] = {**json.loads(Path(path).read_bytes())} if path else {}
            return FakeWitness(fake, script)
        except (OSError, ValueError, TypeError) as error:
            message = f"Cannot play the script {path}: {error}"
            raise BridgeError("invalid_argument", message) from None


def _runs_fake(command: list[str]) -> bool:
    """Also through `acp-bridge agent fake`, which passes the fake its home."""
    return is_fake(command) or command[-2:] == ["agent", "fake"]


def _pairs(assignments: Sequence[str], usage: str) -> dict[str, str]:
    parted = [assignment.partition("=") for assignment in assignments]
    if not all(name and equals for name, equals, _ in parted):
        raise BridgeError("invalid_argument", usage)
    return {name: value for name, _, value in parted}


def _in_home(path: str) -> str:
    relative = Path(path.removeprefix("~/"))
    if relative.anchor or ".." in relative.parts or not relative.name:
        message = f"{quote(path)} must be a file's path from the agent's home, such as .my/config."
        raise BridgeError("invalid_argument", message)
    return str(relative)


def _read_template(path: str) -> str:
    try:
        return Path(os.path.expanduser(path)).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise BridgeError(
            "invalid_argument", f"Cannot read the template {path}: {cause}."
        ) from None


def _take_script(command: list[str]) -> str | None:
    """Remove a fake's `--script`, which would shut out the scenario's, and return its value."""
    for position, argument in enumerate(command):
        if argument.startswith("--script="):
            return command.pop(position).partition("=")[2]
        if argument == "--script" and command[position + 1 :]:
            del command[position]
            return command.pop(position)
    return None
