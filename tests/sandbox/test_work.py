"""Ordinary work goes on inside the sandbox, on both back ends."""

import json
import os
import shutil
import sysconfig

import pytest

from acp_bridge import McpServer
from tests.sandbox.support import PYTHON, git, make_repository, put

pytestmark = pytest.mark.anyio

COMMIT = "touch new && git add new && git commit -qm Second && git status -s"


async def test_git_in_a_subfolder(backend, shell, cwd, home):
    put(
        home / ".gitconfig",
        "[include]\npath = ~/dotfiles/git ; mine\n[core]\nexcludesFile = ~/.ignored\n",
    )
    put(home / "dotfiles/git", "[user]\nname = Included\nemail = test@example.invalid\n")
    put(home / ".ignored", "*.log\n")
    put(make_repository(cwd) / "part/build.log", "")
    git(cwd, "config", "include.path", str(put(home / ".gitconfig-work", "[user]\nemail = w@a.b")))
    async with shell("write", cwd=cwd / "part") as run:
        assert await run(COMMIT) == "[0]"
        await run("touch ../above")
    assert git(cwd, "log", "-1", "--format=%s by %an %ae") == "Second by Included w@a.b"
    assert not (cwd / "above").exists()


async def test_git_in_a_linked_worktree(backend, shell, home, tmp_path):
    main, tree = make_repository(home / "main"), tmp_path / "tree"
    git(main, "worktree", "add", "-b", "side", tree)
    async with shell("write", cwd=tree) as run:
        assert await run(COMMIT) == "[0]"
        if backend == "bubblewrap":
            assert (await run("git branch old && git branch -D old")).endswith("[0]")
        await run(f"touch {main}/new {main}/.git/hooks/pre-commit; git config core.pager evil")
    assert git(main, "log", "-1", "--format=%s", "side") == "Second"
    assert not (main / "new").exists()
    assert not (main / ".git/hooks/pre-commit").exists()
    assert "evil" not in (main / ".git/config").read_text()


async def test_git_in_a_submodule(backend, shell, cwd, tmp_path):
    library = make_repository(tmp_path / "library")
    git(make_repository(cwd), "-c", "protocol.file.allow=always", "submodule", "add", library)
    async with shell("write", cwd=cwd / "library") as run:
        assert await run(COMMIT) == "[0]"


async def test_git_reads_under_the_default_policy(backend, shell, cwd):
    (make_repository(cwd) / "part").mkdir()
    async with shell(cwd=cwd / "part") as run:
        assert await run("git status -s && git log --format=%s") == "First\n[0]"


async def test_a_virtual_environment_and_pytest(backend, shell, shell_agent, cwd):
    test = """
import multiprocessing, pty
def test_it(tmp_path):
    (tmp_path / "file").write_text("")
    pty.openpty()
    with multiprocessing.Pool(1) as pool:
        assert pool.map(abs, [-1]) == [1]
"""
    put(cwd / "test_it.py", test)
    # There is no network to install pytest from, so it comes by a variable.
    env = {"PYTHONPATH": sysconfig.get_path("purelib"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    async with shell("write", provider=shell_agent(env=env)) as run:
        assert await run(f"{PYTHON} -m venv --without-pip v") == "[0]"
        assert "1 passed" in await run("v/bin/python -m pytest -q")


@pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed.")
async def test_npm_install_and_test(backend, shell, cwd, home):
    put(home / ".npmrc", "//registry.invalid/:_authToken=the-secret\n")
    put(cwd / "dep/package.json", '{"name": "dep", "version": "1.0.0"}')
    put(cwd / "dep/index.js", "console.log('it' + ' ran')")
    put(cwd / "package.json", json.dumps({"scripts": {"test": "node -e 'require(\"dep\")'"}}))
    async with shell("write") as run:
        install = "npm pack ./dep && npm install --no-audit ./dep-1.0.0.tgz && npm test"
        output = await run(f"export npm_config_offline=true; {install}")
        assert "it ran" in output
        assert output.endswith("[0]")
        assert "the-secret" not in await run(f"cat {home}/.npmrc")


async def test_tool_chains_under_the_home(backend, shell, home, monkeypatch):
    put(home / ".pyenv/shims/shim", f"#!/bin/sh\nexec {home}/.pyenv/versions/1/bin/real\n")
    put(home / ".pyenv/versions/1/bin/real", "#!/bin/sh\necho shim\n")
    put(home / "apps/tool/bin/linked", f"#!/bin/sh\ncat {home}/apps/tool/lib/data\n")
    put(home / "apps/tool/lib/data", "linked")
    put(home / ".cargo/bin/cargo", "#!/bin/sh\necho cargo\n")
    tokens = [put(home / name, "token") for name in (".cargo/credentials.toml", ".local/share/key")]
    (home / ".local/bin").mkdir()
    (home / ".local/bin/linked").symlink_to(home / "apps/tool/bin/linked")
    for directory in (".pyenv/shims", ".local/bin", ".cargo/bin", ""):
        monkeypatch.setenv("PATH", str(home / directory), prepend=os.pathsep)
    async with shell() as run:
        assert await run("shim && cargo && linked") == "shim\ncargo\nlinked[0]"
        for path in (*tokens, home / "secret.txt"):
            assert not (await run(f"cat {path}")).endswith("[0]")


async def test_a_server_in_the_home_runs_without_showing_its_secrets(
    backend, shell, shell_agent, home
):
    put(home / "code/server/pyproject.toml", "")
    put(home / "code/server/helper.py", "print('helped')")
    script = put(home / "code/server/main.py", "import helper")
    dotenv = put(home / "code/server/.env", "the-secret")
    loose = put(home / "tools/loose.py", "import beside")
    put(home / "tools/beside.py", "print('beside')")
    data = put(home / "tools/data.txt", "the-secret")
    servers = [
        McpServer(name="first", command=PYTHON, args=[script, f"--from={home}/secret.txt"]),
        McpServer(name="second", command=PYTHON, args=[loose]),
    ]
    async with shell(provider=shell_agent(mcp_servers=servers)) as run:
        assert await run(f"{PYTHON} {script} && {PYTHON} {loose}") == "helped\nbeside\n[0]"
        assert "the-secret" not in await run(f"cat {dotenv} {data} {home}/secret.txt")


async def test_files_that_variables_name_and_instructions_above(backend, shell, shell_agent, home):
    certificate = put(home / "certs/ca.pem", "a certificate ")
    put(home / "work/AGENTS.md", "@~/style.md ")
    put(home / "style.md", "a style")
    (home / "work/project").mkdir()
    provider = shell_agent(env={"SSL_CERT_FILE": certificate, "PROJECTS": home})
    async with shell(provider=provider, cwd=home / "work/project") as run:
        read = await run('cat "$SSL_CERT_FILE" ../AGENTS.md ~/style.md')
        assert read == "a certificate @~/style.md a style[0]"
        assert "the-secret" not in await run("cat ~/secret.txt")


async def test_the_agent_gets_its_own_variables_and_signals(backend, shell, shell_agent):
    async with shell(provider=shell_agent(env={"MINE": "a=b é"})) as run:
        assert await run("echo $MINE; yes | head -1") == "a=b é\ny\n[0]"
