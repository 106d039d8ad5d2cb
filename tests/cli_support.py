"""Runs `acp-bridge` as a user does: in a process of its own, on pipes or on a terminal."""

import json
import os
import select
import subprocess
import sys
import time
from contextlib import contextmanager

COMMAND = [sys.executable, "-m", "acp_bridge"]
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m[bold]x[/bold] [/oops] :smile:"
DEFUSED = r"\x1b]0;title\x07\x1b[2J\x9b31m[bold]x[/bold] [/oops] :smile:"


def environment(**variables):
    outside = ("ACP_BRIDGE_CONFIG", "NO_COLOR", "FORCE_COLOR", "COLUMNS")
    kept = {name: value for name, value in os.environ.items() if name not in outside}
    return kept | {"TERM": "xterm", "PYTHONUTF8": "1"} | variables


def cli(*arguments, status=0, stdin=b"", env=None, cwd=None):
    """The finished process, with its output as text and its newlines untouched."""
    done = subprocess.run(
        [*COMMAND, *arguments],
        input=stdin,
        capture_output=True,
        env=env or environment(),
        cwd=cwd,
        timeout=60,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr
    assert done.returncode == status, done.stderr
    return done


def json_lines(*arguments, **options):
    return [json.loads(line) for line in cli(*arguments, "--json", **options).stdout.splitlines()]


def config_file(tmp_path, text):
    """Write the default config file, which conftest.py has moved under `tmp_path`."""
    path = tmp_path / "config" / "acp-bridge" / "config.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def emulating(tmp_path, code):
    """The variables with which Python runs `code` first, to pass for another system."""
    (folder := tmp_path / "emulation").mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(code)
    paths = [str(folder), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@contextmanager
def running(*arguments, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *arguments], env=environment(), **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Terminal:
    """A shell command line on a pseudo-terminal, in which "$@" is `acp-bridge`."""

    def __init__(self, line, **variables):
        self.screen = b""
        self._master, slave = os.openpty()
        login = "import os, sys; os.login_tty(0); os.execvp('sh', sys.argv[1:])"
        self._process = subprocess.Popen(
            [sys.executable, "-c", login, "sh", "-c", line, "sh", *COMMAND],
            stdin=slave,
            env=environment(**variables),
        )
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        os.close(self._master)
        self._process.kill()
        self._process.wait()

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, text, count=1):
        while self.screen.count(text.encode()) < count:
            assert self._read(), self.screen

    def finish(self, status=0):
        while self._read():
            pass
        assert self._process.wait() == status, self.screen
        return self.screen.decode().replace("\r\n", "\n")

    def _read(self):
        assert select.select([self._master], [], [], 30)[0], self.screen
        try:
            data = os.read(self._master, 65536)
        except OSError:  # the other end has closed
            return False
        self.screen += data
        return bool(data)
