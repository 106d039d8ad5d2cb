"""The sandbox on the command line, over HTTP and in the blocking API."""

import json

import pytest

from acp_bridge import Bridge, sync
from tests.asgi.support import served
from tests.cli_support import cli, config_file, json_lines
from tests.sandbox.support import put


@pytest.fixture
def define(shell_agent, tmp_path):
    """Writes a config file that has the provider `shell`, with these further lines."""

    def define(lines="", path=None):
        command = json.dumps(shell_agent().command)
        text = f"[providers.shell]\ncommand = {command}\n{lines}\n"
        text += 'traits = { state_paths = ["~/.shell-agent"] }\n'
        return put(path, text) if path else config_file(tmp_path, text)

    return define


def answer(command, *flags, cwd):
    return cli("run", "shell", command, *flags, cwd=cwd).stdout.strip()


def test_flags_add_to_the_config_files_paths(backend, define, home, cwd):
    put(home / "notes/a", "a")
    put(home / "more/b", "b")
    define('sandbox = { read = ["~/notes"] }')
    assert answer("cat ~/notes/a ~/more/b", "--allow-read", home / "more", cwd=cwd) == "ab[0]"
    assert answer("cat ~/more/b", cwd=cwd).endswith("[1]")
    assert answer("touch ~/more/c", "--allow-write", home / "more", cwd=cwd) == "[0]"
    assert answer("cat ~/secret.txt", "--no-sandbox", cwd=cwd) == "the-secret[0]"
    both = cli("run", "shell", "true", "--no-sandbox", "--allow-read", home, status=2)
    assert "cannot go with" in both.stderr


@pytest.mark.parametrize(
    ("flags", "writes"),
    [([], False), (["--permissions", "write"], True), (["--option", "mode=yolo"], True)],
)
def test_what_lets_a_run_write(backend, define, cwd, flags, writes):
    define()
    answer("touch new", *flags, cwd=cwd)
    assert (cwd / "new").exists() == writes


def test_a_config_file_and_a_trace_in_the_folder_are_masked(bwrap, define, cwd):
    config = define("# the-secret", cwd / "mine.toml")
    said = answer("cat mine.toml wire", "--config", config, "--trace", "wire", cwd=cwd)
    assert "the-secret" not in said
    assert "initialize" not in said
    assert "initialize" in (cwd / "wire").read_text()


def test_doctor_says_what_holds(backend, define, cwd):
    def finding(*flags):
        [found] = [
            line
            for line in json_lines("doctor", "shell", *flags, cwd=cwd)
            if "sandbox" in line.values()
        ]
        return found["status"], found["detail"].lower().split()[0].strip(",")

    define()
    assert finding() == ("ok", backend)
    assert finding("--no-sandbox") == ("warning", "turned")


def test_the_blocking_api(backend, shell_agent, cwd):
    with sync.Bridge() as bridge:
        session = bridge.create_session(shell_agent(), cwd=cwd, permissions="write")
        assert session.prompt("touch new").text == "[0]"
        assert session.sandbox.backend == backend


@pytest.mark.anyio
@pytest.mark.parametrize("allow_writes", [False, True])
async def test_over_http_write_needs_allow_writes_and_plan_does_not(
    backend, shell_agent, cwd, allow_writes
):
    async with (
        Bridge(providers=[shell_agent()]) as bridge,
        served(bridge, cwd, allow_writes=allow_writes) as client,
    ):
        await client.create(provider="shell", permissions="ask", config_options={"mode": "plan"})
        await client.call("prompt", "s", content="touch asked")
        assert (await client.call("get_session", "s"))["sandbox"]["backend"] == backend
        refusal = await client.kind("open_session", "s", permissions="write")
        assert refusal == (None if allow_writes else "forbidden")
        await client.call("prompt", "s", content="touch written")
    assert [(cwd / name).exists() for name in ("asked", "written")] == [allow_writes] * 2


@pytest.mark.anyio
async def test_over_http_plan_is_refused_where_nothing_holds_it(no_backend, shell_agent, cwd):
    async with Bridge(providers=[shell_agent()]) as bridge, served(bridge, cwd) as client:
        await client.create(provider="shell", config_options={"mode": "plan"})
        assert await client.kind("prompt", "s", content="touch new") == "forbidden"
    assert not (cwd / "new").exists()
