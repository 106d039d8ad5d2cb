"""What a confined agent cannot reach, on both back ends."""

import os
import shlex
import shutil
import socket

import anyio
import pytest

from acp_bridge import Sandbox
from tests.sandbox.support import PYTHON, git, make_repository, put
from tests.support import raises

pytestmark = pytest.mark.anyio


def failed(output):
    return not output.endswith("[0]")


@pytest.mark.parametrize("policy", [None, "deny", "write", lambda request: True, "all"])
async def test_only_all_reaches_the_home_the_store_and_the_host(
    backend, shell, policy, home, cwd, tmp_path
):
    put(cwd / "note.txt", "the-note")
    (cwd / "link").symlink_to(home / "secret.txt")
    outside = [home / "secret.txt", "link", tmp_path / "state/sessions.db"]
    async with shell(policy) as run:
        assert await run("cat note.txt") == "the-note[0]"
        for path in (
            *outside,
            f"/proc/{os.getpid()}/environ",
            f"/proc/{os.getpid()}/root{outside[0]}",
        ):
            assert failed(await run(f"head -c 1 {path}")) == (policy != "all"), path
        sandbox = run.session.sandbox
        assert (sandbox and sandbox.backend) == (None if policy == "all" else backend)
    assert run.session.sandbox is None


@pytest.mark.parametrize("policy", [None, "deny", "read", "write", lambda request: False])
async def test_a_write_lands_or_fails_and_never_vanishes(
    backend, shell, policy, home, cwd, tmp_path
):
    (other := tmp_path / "other").mkdir()
    is_writable = policy == "write" or callable(policy)
    async with shell(policy, additional_dirs=[other]) as run:
        for place in (cwd, other):
            assert failed(await run(f"touch {place}/new")) != is_writable
            assert (place / "new").exists() == is_writable
        for path in (home / "new", home / "secret.txt", tmp_path / "new", "/tmp/acp-new", "/new"):
            assert failed(await run(f"echo changed > {path}")), path
        assert failed(await run(f"rm {home}/secret.txt || ln {home}/secret.txt ."))
        assert (str(cwd) in run.session.sandbox.write) == is_writable
        temporary = (await run("mktemp")).removesuffix("\n[0]")
        assert os.path.dirname(temporary) in run.session.sandbox.write
    assert (home / "secret.txt").read_text() == "the-secret"
    assert "session/prompt" in (home / ".shell-agent/log").read_text()
    assert not await anyio.Path(temporary).parent.exists()


async def test_it_cannot_signal_the_host_or_undo_its_sandbox(backend, shell, cwd):
    async with shell() as run:
        assert failed(await run(f"kill -0 {os.getpid()}"))
        assert failed(await run(f"mount -o remount,bind,rw {cwd}; touch {cwd}/new"))
        assert failed(await run("cat /proc/sys/vm/swappiness > /proc/sys/vm/swappiness"))


async def test_added_paths_are_reached_and_confine_even_under_all(
    backend, shell, shell_agent, home
):
    notes, out = put(home / "notes/a.txt", "a note").parent, home / "out"
    provider = shell_agent(sandbox=Sandbox(read=["~/notes"], write=[out]))
    async with shell("all", provider=provider) as run:
        with raises("invalid_argument", "out, which does not exist"):
            await run("true")
        out.mkdir()
        assert await run(f"cat {notes}/a.txt && touch {out}/b here") == "a note[0]"
        assert failed(await run(f"touch {notes}/b"))
        assert failed(await run(f"cat {home}/secret.txt"))


async def test_a_store_in_the_folder_is_masked_or_named(backend, shell, cwd):
    store = cwd / "deep/state"
    async with shell("write", bridge={"state_dir": store}) as run:
        is_masked = failed(await run(f"head -c 1 {store}/sessions.db"))
        notices = [notice.text for notice in run.result.notices]
        if backend == "bubblewrap":
            assert (is_masked, notices) == (True, [])
            assert failed(await run("mv deep elsewhere"))  # or the next start would miss it
        else:
            assert not is_masked
            assert [str(store) in text for text in notices] == [True]


async def test_a_store_elsewhere_in_the_repository_is_hidden(backend, shell, cwd):
    put(make_repository(cwd) / "README", "top")
    (cwd / "part").mkdir()
    async with shell(cwd=cwd / "part", bridge={"state_dir": cwd / "state"}) as run:
        assert await run("cat ../README") == "top[0]"
        assert failed(await run("head -c 1 ../state/sessions.db"))


async def test_a_repository_round_the_home_is_not_the_folders(backend, shell, home):
    (make_repository(home) / "project").mkdir()
    async with shell("write", cwd=home / "project") as run:
        assert failed(await run("cat ../secret.txt"))
        assert failed(await run("touch ../.git/new"))


@pytest.mark.parametrize("lure", ["gitdir", "worktree", "git link", "path", "variable", "above"])
async def test_a_folder_cannot_widen_its_own_sandbox(backend, shell, shell_agent, lure, home, cwd):
    private = make_repository(home / "private")
    secret, env = put(private / ".git/secret.md", "the-secret"), {}
    (folder := cwd / "part").mkdir()
    if lure == "gitdir":
        put(folder / ".git", f"gitdir: {private}/.git")
    elif lure == "worktree":
        git(private, "worktree", "add", "../its-own")
        put(folder / ".git", f"gitdir: {private}/.git/worktrees/its-own")
    elif lure == "git link":
        (folder / ".git").symlink_to(private / ".git")
    elif lure == "above":
        (make_repository(cwd) / "AGENTS.md").symlink_to(secret)
    else:
        (folder / "bin").symlink_to(private / ".git")
        env = {"PATH" if lure == "path" else "TOOLS": f"{folder}/bin:{os.environ['PATH']}"}
    async with shell("write", provider=shell_agent(env=env), cwd=folder) as run:
        assert failed(await run(f"cat {secret}"))


async def test_a_bubblewrap_in_the_folder_is_not_run(bwrap, shell, cwd, monkeypatch):
    put(cwd / "bin/bwrap", f"#!/bin/sh\n: > {cwd}/ran\n")
    monkeypatch.setenv("PATH", str(cwd / "bin"), prepend=os.pathsep)
    async with shell() as run:
        assert await run("true") == "[0]"
    assert not (cwd / "ran").exists()


async def test_nor_is_the_copy_of_a_codex_that_is_installed_in_the_folder(
    no_backend, shell, shell_agent, cwd
):
    modules = cwd / "node_modules"
    bundled = modules / "@openai/codex-linux-x64/vendor/any/codex-resources/bwrap"
    put(bundled, f"#!/bin/sh\n: > {cwd}/ran\n")
    codex = put(modules / "codex-acp", f"#!/bin/sh\nexec {shlex.join(shell_agent().command)}\n")
    async with shell("write", provider=shell_agent(name="codex", command=[codex])) as run:
        with raises("unsupported", "only by bubblewrap"):
            await run("true")
    assert not (cwd / "ran").exists()


async def test_what_git_would_run_later_cannot_be_changed(bwrap, shell, cwd):
    shutil.rmtree(make_repository(cwd) / ".git/hooks")
    async with shell("write") as run:
        for command in (
            "mkdir -p .git/hooks && touch .git/hooks/pre-commit",
            "git config core.fsmonitor evil",
            "mv .git old",
        ):
            assert failed(await run(command)), command
    assert not (cwd / ".git/hooks").exists()


async def test_nor_in_a_submodule_an_added_repository_or_after_the_user_saves_it(
    bwrap, shell, cwd, tmp_path
):
    other = make_repository(tmp_path / "other")
    git(make_repository(cwd), "-c", "protocol.file.allow=always", "submodule", "add", other, "a/b")
    async with shell("write", additional_dirs=[other]) as run:
        for directory in (".git/modules/a/b", other / ".git"):
            assert failed(await run(f"touch {directory}/hooks/pre-commit"))
        git(cwd, "config", "user.name", "Another")
        assert failed(await run("echo >> .git/config"))
        assert await run("echo ../mine > .git/commondir") == "[0]"
    assert not (cwd / ".git/commondir").exists()


async def test_its_caches_are_not_the_users(backend, shell, home, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(put(home / ".cache/code.py", "").parent))
    async with shell() as run:
        assert await run('touch "$XDG_CACHE_HOME/a" "$npm_config_cache/a"') == "[0]"
        assert failed(await run(f"echo evil > {home}/.cache/code.py"))


async def test_the_session_bus_is_closed_and_a_named_socket_open(
    backend, shell, shell_agent, tmp_path_factory, monkeypatch
):
    def connect(path):
        return f"{PYTHON} -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"{path}\")'"

    bus, agent = (tmp_path_factory.mktemp("run") / name for name in ("bus", "agent"))
    monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", f"unix:path={bus}")
    monkeypatch.setenv("SSH_AUTH_SOCK", str(agent))
    with socket.socket(socket.AF_UNIX) as first, socket.socket(socket.AF_UNIX) as second:
        for listener, path in ((first, bus), (second, agent)):
            listener.bind(str(path))
            listener.listen()
        async with shell() as run:
            assert failed(await run(connect(bus)))
            assert failed(await run(connect(agent)))
            assert await run("echo $DBUS_SESSION_BUS_ADDRESS") == "\n[0]"
        async with shell(provider=shell_agent(inherit_env=["SSH_AUTH_SOCK"])) as run:
            assert await run(connect(agent)) == "[0]"
            told = any("one socket" in notice.text for notice in run.result.notices)
            assert told == (backend == "landlock")
            assert failed(await run(connect(bus))) == (backend == "bubblewrap")


async def test_a_start_that_lacks_a_path_says_how_to_allow_it(backend, shell, shell_agent, home):
    async with shell(provider=shell_agent("--needs", "~/secret.txt")) as run:
        with raises("provider_crashed", "(?s)secret.txt.*--allow-read"):
            await run("true")
    allowed = Sandbox(read=[home / "secret.txt"])
    async with shell(provider=shell_agent("--needs", "~/secret.txt", sandbox=allowed)) as run:
        assert await run("true") == "[0]"
