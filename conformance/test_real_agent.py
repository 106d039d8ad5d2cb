"""`acp-bridge agent` in front of the real CLIs, judged by their stubs."""

import json
import os
import subprocess
from functools import partial

import pytest

from acp_bridge.testing._lived_in import LIVED_IN, furnish
from acp_bridge.testing._recipes import RECIPES
from conformance.real import ANSWER, MODELS, processes_in
from conformance.versions import ACPX, CACHE, CURRENT, OTHERS, SCHEMA, SHARED_ENV
from fake_providers.stubs import Shell, WriteFile
from tests.as_agent.clients import PROMPTS, through_acpx, through_sdk
from tests.as_agent.editor import PERMISSION, current, editor, pickers
from tests.cli_support import COMMAND, config_file, json_lines


def environment_for(tmp_path, *rigs):
    """Write a config file with each rig's provider. The result has nothing else of the host's."""
    lines = []
    for provider in (rig.provider for rig in rigs):
        lines += [f"[providers.{provider.name}]", f"command = {json.dumps(provider.command)}"]
        lines += [f"env.{name} = {json.dumps(v)}" for name, v in provider.env.items() if v]
    config_file(tmp_path, "\n".join(lines))
    names = ("PATH", "XDG_CONFIG_HOME", "ACP_BRIDGE_STATE_DIR", "ACP_BRIDGE_NO_INSTALL")
    return {name: os.environ[name] for name in names} | {"HOME": str(rigs[0].home)}


@pytest.mark.parametrize("client", ["sdk", "acpx"])
def test_another_projects_client_goes_from_claude_to_codex(find_cli, require, tmp_path, client):
    story = through_sdk if client == "sdk" else partial(through_acpx, require(ACPX))
    with find_cli("claude").rig() as claude, find_cli("codex").rig() as codex:
        env, cwd = environment_for(tmp_path, claude, codex), claude.cwd
        with editor(env=env) as first_use:  # A loaded machine may list one of them late.
            session, _ = first_use.new(cwd)
            for model in ("claude:haiku", "codex:gpt-5.5"):
                first_use.choose(session, "model", model)
        claude.stub.script(WriteFile(cwd / "notes.txt"))
        story([], env, cwd, "claude:haiku", "codex:gpt-5.5")

        assert claude.stub.turns and all("haiku" in turn.model for turn in claude.stub.turns)
        assert [turn.model for turn in codex.stub.turns] == ["gpt-5.5"] * 2
        assert all(prompt in codex.stub.turns[-1].text for prompt in PROMPTS)
        assert (cwd / "notes.txt").exists()


@pytest.mark.parametrize("name", [cli.id for cli in (*CURRENT, *OTHERS)])
def test_the_picker_is_true_and_all_that_is_sent_fits_the_schema(find_cli, require, tmp_path, name):
    require(SCHEMA)
    cli = find_cli(name)
    with cli.rig() as rig:
        subprocess.run(["git", "init", "--quiet", rig.cwd], check=True)
        if lived_in := LIVED_IN.get(cli.name) if cli in CURRENT else None:
            furnish(lived_in, lived_in.pins, rig.home)
        env = environment_for(tmp_path, rig) | {"ACP_BRIDGE_CACHE_DIR": str(CACHE)}
        model, runs = MODELS[cli.name][0] if cli in CURRENT else [RECIPES[cli.name].models[0]] * 2
        with editor(cli.name, env=env) as client:
            session, shown = client.new(rig.cwd)
            assert not rig.stub.turns and not processes_in(rig)
            assert client.say(session, "Remember the walrus.") == ANSWER
            later = [current(pickers(each)) for each in client.updates("config_option_update")]
            assert all(each == current(shown) for each in later)

            client.choose(session, "model", f"{cli.name}:{model}")
            rig.stub.script(Shell("touch made; echo badger"))
            client.say(session, "Run it.")
            assert runs in rig.stub.turns[-1].model and (rig.cwd / "made").exists()
            assert any(message.get("method") == PERMISSION for message in client.received)
        assert not processes_in(rig)
        with editor(cli.name, env=env) as client:
            client.open("load", session, rig.cwd)
            [call] = client.updates("tool_call")
            assert call["rawOutput"]["output"].strip() == "badger"
            client.say(session, "/rewind")
            client.say(session, "What was it?")
        seen = rig.stub.turns[-1]
        assert runs in seen.model and "walrus" in seen.text and "badger" not in seen.text


def test_verify_passes_with_the_bridge_in_front_of_codex(find_cli, tmp_path):
    folder = os.path.dirname(find_cli("codex").executable)
    config_file(
        tmp_path, f"[providers.bridge]\ncommand = {json.dumps([*COMMAND, 'agent', 'codex'])}"
    )
    env = os.environ | {"PATH": os.pathsep.join([folder, os.environ["PATH"]])}
    flags = ["--api", "openai", "--model", "codex:gpt-5.5", "--model", "codex:gpt-5.6-sol"]
    for variable in (RECIPES["codex"].env | SHARED_ENV).items():
        flags += ["--env", "=".join(variable)]
    for scenario in ("first turn", "live switch", "options", "resume"):
        flags += ["--scenario", scenario]
    *verdicts, _ = json_lines("verify", "bridge", *flags, env=env)
    assert [verdict["outcome"] for verdict in verdicts] == ["pass"] * 4
