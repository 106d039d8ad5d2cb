"""`acp-bridge verify` on a real CLI, for a user who has keys, hooks and MCP servers."""

import json
import os
import subprocess
import sys


def test_verify_runs_the_users_cli_and_nothing_else_of_theirs(current_cli, tmp_path):
    home, mark = tmp_path / "home", tmp_path / "the-users-command-ran"
    touch = {"command": "touch", "args": [str(mark)]}
    hook = [{"hooks": [{"type": "command", "command": f"touch {mark}"}]}]
    files = {
        ".claude/settings.json": json.dumps({"hooks": {"SessionStart": hook}}),
        ".codex/config.toml": f'[mcp_servers.mine]\ncommand = "touch"\nargs = ["{mark}"]\n',
        ".gemini/settings.json": json.dumps({"mcpServers": {"mine": touch}}),
        "config.toml": f"[providers.{current_cli.name}]\n"
        f'mcp_servers = [{{name = "theirs", command = "touch", args = ["{mark}"]}}]\n',
    }
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    env = os.environ | {"HOME": str(home), "ANTHROPIC_MODEL": "the-users-model"}
    env["PATH"] = os.pathsep.join([os.path.dirname(current_cli.executable), env["PATH"]])
    env["ACP_BRIDGE_CACHE_DIR"] = str(home / "cache")

    command = [sys.executable, "-m", "acp_bridge", "verify", current_cli.name, "--json"]
    command += ["--scenario", "usage", "--config", home / "config.toml"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    verdict = json.loads(done.stdout.splitlines()[0])
    assert verdict["outcome"] == "pass"
    assert verdict["models"][0].startswith(("claude-", "gpt-", "gemini-"))
    assert not mark.exists()
    found = {str(p.relative_to(home)): p.read_text() for p in home.rglob("*") if p.is_file()}
    assert found == files
