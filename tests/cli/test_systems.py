"""The command on macOS and on Windows, as far as Linux can pass for them."""

import subprocess
import sys

import pytest

from tests.cli_support import environment

# The libraries are imported first, since they would look for more of the system than is emulated.
LIBRARIES = "import asyncio, os, signal, sys, tempfile, types, uuid, anyio, click, psutil, pydantic"
MACOS = """
import acp_bridge._cli
sys.platform = "darwin"
"""
WINDOWS = """
from pydantic import BaseModel
type("Model", (BaseModel,), {"__annotations__": {"field": int}})
sys.platform = "win32"
for name in ("O_DIRECTORY", "O_NOFOLLOW", "O_NONBLOCK", "getuid", "getsid", "killpg"):
    delattr(os, name)
for name in ("SIGALRM", "SIGHUP", "SIGKILL", "SIGPIPE"):
    delattr(signal, name)
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
sys.modules["msvcrt"] = types.ModuleType("msvcrt")
"""
MAIN = "from acp_bridge._cli import main; main()"


def python_on(system, code, *arguments, env):
    command = [sys.executable, "-c", f"{LIBRARIES}\n{system}\n{code}", *arguments]
    return subprocess.run(command, env=env, input="", capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("flags", [[], ["--http", "0", "--root", "."]])
def test_serve_on_windows_is_unsupported_and_names_wsl(flags):
    done = python_on(WINDOWS, MAIN, "serve", *flags, env=environment())
    assert done.stderr == "error: `acp-bridge serve` does not run on Windows. Run it in WSL.\n"
    assert (done.returncode, done.stdout) == (3, "")


@pytest.mark.parametrize(
    ("system", "name", "status"),
    [(MACOS, "claude", "warning"), (MACOS, "codex", "problem"), ("", "claude", "problem")],
    ids=["claude on macOS", "codex on macOS", "claude on Linux"],
)
def test_a_login_that_would_be_in_the_keychain_is_no_problem(tmp_path, system, name, status):
    (tmp_path / "agent").touch(0o755)
    config = tmp_path / "config.toml"
    config.write_text(f'[providers.{name}]\ncommand = ["{tmp_path}/agent"]\nsandbox = false')
    env = {"HOME": str(tmp_path), "PATH": str(tmp_path), "ACP_BRIDGE_CONFIG": str(config)}
    done = python_on(system, MAIN, "doctor", name, env=env)
    assert f"  {status:8} login " in done.stdout, done.stderr
    assert done.returncode == (5 if status == "problem" else 0)
    is_ready = (
        "from acp_bridge._cli.doctor import Settings, is_ready\n"
        "print(is_ready(Settings().provider(sys.argv[1])))"
    )
    assert python_on(system, is_ready, name, env=env).stdout == f"{status != 'problem'}\n"
