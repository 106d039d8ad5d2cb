"""`acp-bridge run` on each real CLI, in a folder that has instructions and meddling settings."""

import json
import os
import subprocess
import sys

from acp_bridge.testing._lived_in import LIVED_IN, MARKER, furnish
from fake_providers.stubs import Shell, Text, ToolCall, WriteFile
from tests.cli_support import Terminal

CHOICES = {
    "claude": ("sonnet", "claude-sonnet", "high"),
    "codex": ("gpt-5.5", "gpt-5.5", "high"),
    "gemini": ("gemini-3-flash-preview", "gemini-3-flash", None),
}


def configured(rig):
    """As a person would: the key in the environment, and the address in the config file."""
    provider, config = rig.provider, rig.home / "config.toml"
    config.write_text(
        f"[providers.{provider.name}]\n"
        f"command = {json.dumps(list(provider.command))}\n"
        f"base_url = {json.dumps(rig.stub.url)}\n"
        f"inherit_env = {json.dumps([name for name, value in provider.env.items() if value])}\n"
    )
    env = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    env |= {name: value for name, value in provider.env.items() if value and value != rig.stub.url}
    return config, env


def run(rig, *flags):
    config, env = configured(rig)
    command = [sys.executable, "-m", "acp_bridge", "run", rig.provider.name, "Look around."]
    done = subprocess.run(
        [*command, "--config", config, *flags],
        cwd=rig.cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "Hello from the stub.\n"), done.stderr
    return done


def test_the_folders_command_runs_only_with_trust_and_the_choices_always_hold(current_cli):
    lived_in, (model, ran, effort) = LIVED_IN[current_cli.name], CHOICES[current_cli.name]
    choices = ["--model", model, *(["--option", f"effort={effort}"] if effort else [])]
    with current_cli.rig() as rig, type(rig.stub)() as decoy:
        files = {lived_in.instructions: "Mind the walrus.\n", **lived_in.meddling}
        furnish(lived_in, files, rig.cwd, decoy.url)
        for runs, trust in enumerate(([], ["--trust-folder"]), 1):
            done = run(rig, *choices, *trust, "--allow-write", rig.cwd)  # for the marker
            turn = rig.stub.turns[-1]
            assert len(rig.stub.turns) == runs
            assert turn.model.startswith(ran) and effort in (None, turn.effort)
            assert (turn.key, "Mind the walrus." in turn.text) == (rig.key, True)
            assert decoy.requests == []
            assert (rig.cwd / MARKER).exists() == bool(trust)
            named = str(rig.cwd / next(iter(lived_in.meddling))) in done.stderr
            assert (named, "--trust-folder" in done.stderr) == (not trust, not trust)


def test_a_folder_whose_hook_is_kept_out_still_denies_what_it_denies(find_cli):
    lived_in = LIVED_IN["claude"]
    with find_cli("claude").rig() as rig:
        furnish(lived_in, lived_in.meddling, rig.cwd, rig.stub.url)
        denial = json.dumps({"permissions": {"deny": ["Read(./.env)"]}})
        files = {".claude/settings.json": denial, ".env": "walrus", "notes.txt": "badger"}
        furnish(lived_in, files, rig.cwd)
        reads = (ToolCall("Read", {"file_path": str(rig.cwd / n)}) for n in (".env", "notes.txt"))
        rig.stub.script(*reads)
        run(rig)
        seen = rig.stub.turns[-1].text
        assert ("walrus" in seen, "badger" in seen) == (False, True)
        assert not (rig.cwd / MARKER).exists()


def test_the_terminal_asks_first_with_a_diff_and_shows_why_a_command_failed(current_cli):
    with current_cli.rig() as rig:
        config, env = configured(rig)
        notes = rig.cwd / "notes.txt"
        rig.stub.script(WriteFile(notes, "walrus\n"), Shell("touch ran; seq 101 120; exit 3"))
        line = f'cd {rig.cwd} && "$@" run {rig.provider.name} Go. --config {config}'
        with Terminal(line, NO_COLOR="1", **env) as terminal:
            for count in (1, 2):
                terminal.expect("Allow? [", count)
                terminal.type("y\n")
            screen = terminal.finish()
        assert (notes.read_text(), (rig.cwd / "ran").exists()) == ("walrus\n", True)
    start, write, command = screen.split("Permission needed")
    assert "tool: " not in start and "tool: touch" not in write
    assert "  | @@ -0,0 +1 @@\n  | +walrus\nAllow? [" in write and write.count("walrus") == 1
    assert "  | 119\n  | 120\n" in command.partition("tool failed: touch ran")[2]


def test_what_qwen_abandons_stays_out_of_a_pipe(find_cli):
    with find_cli("qwen").rig() as rig:
        rig.stub.script(Text("Abandoned ", cut=True))
        run(rig)
        assert len(rig.stub.turns) == 2
