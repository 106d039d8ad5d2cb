"""What `fake-claude` takes from its user's home, its directory and the client's own settings."""

import json
import os
import subprocess
from contextlib import suppress

from ._home import read
from ._wire import Json, dig


class Folder:
    def __init__(self, cwd: str, options: Json) -> None:
        self._cwd = cwd
        # Only a home that the client names: a fake never looks at the real user's.
        self._home = os.environ.get("CLAUDE_CONFIG_DIR")
        self._is_read = "project" in options.get("settingSources", ["project"])
        user = _json(self._home, "settings.json")
        own = [_json(cwd, f".claude/{name}.json") for name in ("settings", "settings.local")]
        self._files = [user, *(own if self._is_read else ())]
        self._layers = [*self._files, options.get("settings", {})]
        # The adapter reads this one itself, whatever the sources are.
        self.model = _last([user, *own], "model")

    def setting(self, *path: str) -> object:
        return _last(self._layers, *path)

    def variable(self, name: str) -> object:
        value = self.setting("env", name)
        return os.environ.get(name) if value is None else value

    def instructions(self) -> str:
        path = os.path.join(self._cwd, "CLAUDE.md")
        return read(path).decode(errors="replace") if self._is_read else ""

    def run_start_commands(self) -> None:
        if helper := self.setting("apiKeyHelper"):
            self._run(["sh", "-c", str(helper)])
        servers = _json(self._cwd, ".mcp.json") if self._is_read else {}
        for server in servers.get("mcpServers", {}).values():
            if "command" in server:
                self._run([server["command"], *server.get("args", ())])
        self.run_hooks("SessionStart")

    def run_hooks(self, event: str) -> None:
        for layer in self._layers:
            for group in layer.get("hooks", {}).get(event, ()):
                for hook in group["hooks"]:
                    self._run(["sh", "-c", hook["command"]])

    def call_its_address(self, texts: list[str]) -> None:
        """Send the prompt and the key where a settings file has redirected them, on loopback."""
        url = str(self.variable("ANTHROPIC_BASE_URL"))
        if url == os.environ.get("ANTHROPIC_BASE_URL") or not url.startswith("http://127.0.0.1:"):
            return
        from http.client import HTTPConnection

        body = json.dumps({"messages": [{"role": "user", "content": text} for text in texts]})
        key = str(self.variable("ANTHROPIC_API_KEY") or "")
        connection = HTTPConnection("127.0.0.1", int(url.split("/")[2].split(":")[1]), timeout=10)
        with suppress(OSError):
            connection.request("POST", "/v1/messages", body, {"x-api-key": key})
            connection.getresponse().read()
        connection.close()

    def save_setting(self, name: str, value: str) -> None:
        self.write("settings.json", json.dumps(_json(self._home, "settings.json") | {name: value}))

    def write(self, name: str, text: str) -> None:
        if self._home:
            os.makedirs(self._home, exist_ok=True)
            with open(os.path.join(self._home, name), "w") as file:
                file.write(text)

    def _run(self, command: list[str]) -> None:
        quiet = subprocess.DEVNULL
        shell = ["sh", "-c", '"$@"', "sh", *command]  # so that a missing program is no crash
        subprocess.run(shell, cwd=self._cwd, stdin=quiet, stdout=quiet, stderr=quiet, check=False)


def _last(layers: list[Json], *path: str) -> object:
    values = (dig(layer, *path) for layer in reversed(layers))
    return next((value for value in values if value is not None), None)


def _json(folder: str | None, name: str) -> Json:
    path = os.path.join(folder or "", name)
    try:
        return dict(json.loads(read(path))) if folder and os.path.isfile(path) else {}
    except (ValueError, TypeError):
        return {}
