"""What `fake-codex` takes from its user's home and, if it is trusted, from its directory."""

import os
from contextlib import suppress

from ._home import read
from ._wire import Json, dig


class Folder:
    def __init__(self, cwd: str, overrides: Json) -> None:
        self._cwd = cwd
        layers = [_config(_home()), overrides]
        real = os.path.realpath(cwd)
        level = _last(layers, "projects", real, "trust_level")
        # It trusts the directory as the client spells it, which `CWD/.` is not.
        if level == "trusted" or cwd == os.path.normpath(cwd):
            layers.insert(1, _config(os.path.join(cwd, ".codex")))
        self._layers = layers

    def setting(self, *path: str) -> object:
        return _last(self._layers, *path)

    def instructions(self) -> str:
        return read(os.path.join(self._cwd, "AGENTS.md")).decode(errors="replace")

    def start_servers(self) -> None:
        for name in {name for layer in self._layers for name in layer.get("mcp_servers", ())}:
            command, args, enabled = (
                self.setting("mcp_servers", name, key) for key in ("command", "args", "enabled")
            )
            if command and enabled is not False:
                self._run([str(command), *(args if isinstance(args, list) else ())])

    def _run(self, command: list[str]) -> None:
        import subprocess

        quiet = subprocess.DEVNULL
        with suppress(OSError):  # A server that is missing stops nothing.
            subprocess.run(command, cwd=self._cwd, stdin=quiet, stdout=quiet, check=False)


def log_out() -> None:
    """Delete the home's login, but only one that a test has made up."""
    if (home := _home()) and b"dummy" in read(login := os.path.join(home, "auth.json")):
        os.remove(login)


def _home() -> str | None:
    """Only one that the client names: a fake does not look for the real user's."""
    return os.environ.get("CODEX_HOME")


def _config(folder: str | None) -> Json:
    import tomllib

    with suppress(OSError, ValueError):
        if folder and (text := read(os.path.join(folder, "config.toml")).decode()):
            return tomllib.loads(text)
    return {}


def _last(layers: list[Json], *path: str) -> object:
    values = (dig(layer, *path) for layer in reversed(layers))
    return next((value for value in values if value is not None), None)
