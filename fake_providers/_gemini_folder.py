"""What `fake-gemini` takes from its user's home and, if it is trusted, from its directory."""

import json
import os
import subprocess

from ._home import read
from ._wire import Json, dig


class Folder:
    def __init__(self, cwd: str) -> None:
        self._cwd = cwd
        # Only a home that the client names: a fake never looks at the real user's.
        home = os.environ.get("GEMINI_CLI_HOME")
        self._home = home and os.path.join(home, ".gemini")
        self._layers = [_json(self._home, "settings.json")]
        self.trusted = self._is_trusted()
        if self.trusted:
            self._layers.append(_json(cwd, ".gemini/settings.json"))

    def _is_trusted(self) -> bool:
        told = os.environ.get("GEMINI_CLI_TRUST_WORKSPACE")
        if told == "false" or os.environ.get("GEMINI_RESTRICTED_MODE") == "true":
            return False
        if told == "true" or self.setting("security", "folderTrust", "enabled") is False:
            return True
        return _json(self._home, "trustedFolders.json").get(self._cwd) == "TRUST_FOLDER"

    def setting(self, *path: str) -> object:
        values = (dig(layer, *path) for layer in reversed(self._layers))
        return next((value for value in values if value is not None), None)

    def instructions(self) -> str:
        named = self.setting("context", "fileName")
        names = dict.fromkeys(["GEMINI.md", *(named if isinstance(named, list) else [named])])
        places = [place for place in (self._home, self.trusted and self._cwd) if place]
        paths = [os.path.normpath(f"{place}/{name}") for place in places for name in names if name]
        return "\n".join(text for path in paths if (text := read(path).decode(errors="replace")))

    def run_start_commands(self) -> None:
        if command := self.setting("tools", "discoveryCommand"):
            self._run(["sh", "-c", str(command)])
        for layer in self._layers if self.trusted else ():
            for server in layer.get("mcpServers", {}).values():
                if "command" in server:
                    self._run([server["command"], *server.get("args", ())])

    def run_hooks(self, event: str) -> None:
        for layer in self._layers if self.trusted else ():
            for group in layer.get("hooks", {}).get(event, ()):
                for hook in group["hooks"]:
                    self._run(["sh", "-c", hook["command"]])

    def _run(self, command: list[str]) -> None:
        quiet = subprocess.DEVNULL
        shell = ["sh", "-c", '"$@"', "sh", *command]  # so that a missing program is no crash
        subprocess.run(shell, cwd=self._cwd, stdin=quiet, stdout=quiet, stderr=quiet, check=False)


def _json(folder: str | None, name: str) -> Json:
    try:
        return dict(json.loads(read(os.path.join(folder, name)))) if folder else {}
    except (ValueError, TypeError):
        return {}
