"""The command as a whole, `models`, `serve`, and its page in the manual."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from acp_bridge import Provider, __version__
from acp_bridge._cli import cli as group
from acp_bridge._cli.failures import EXIT_CODES
from acp_bridge._model.errors import ErrorKind
from tests.cli_support import cli, config_file, environment, json_lines
from tests.support import ROOT

PAGE = (ROOT / "docs/reference/cli.md").read_text()


def examples(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def shell(script, cwd, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "--norc", "-euo", "pipefail", "-c", script],
        cwd=cwd,
        env=environment(PATH=path, HOME=str(cwd), **variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("script", examples("sh"), ids=lambda script: script[:40])
@pytest.mark.slow
def test_the_manuals_examples_run(script, cwd, tmp_path):
    real = ("claude", "codex", "gemini")
    config_file(tmp_path, "".join(f'[providers.{name}]\nbase = "fake-{name}"\n' for name in real))
    [config] = examples("toml")
    (cwd / "config.toml").write_text(config)
    shell(script, cwd)


def test_every_error_kind_has_the_exit_code_that_the_manual_states():
    rows = re.findall(r"^\| (\d) \|.*\| (`.*) \|$", PAGE, re.MULTILINE)
    assert {int(code): tuple(re.findall(r"\w+", kinds)) for code, kinds in rows} == EXIT_CODES
    assert sorted(sum(EXIT_CODES.values(), ())) == sorted(get_args(ErrorKind))


def flags_by_command(parent=group, path=()):
    found = {}
    for name, command in getattr(parent, "commands", {}).items():
        spellings = (flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
        found[" ".join([*path, name])] = {flag for flag in spellings if flag.startswith("-")}
        found |= flags_by_command(command, (*path, name))
    return found


def flags_in(text):
    code = " ".join(re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", text)))
    return set(re.findall(r"(?<!\S)(--[a-z][a-z-]*|-[a-z]\b)", code))


def test_the_manual_has_every_command_and_flag_and_no_other_flag():
    commands = flags_by_command()
    assert [name for name in commands if not re.search(f"`{name}[ `]", PAGE)] == []
    assert flags_in(PAGE) == {"--help", "--version"}.union(*commands.values())


def test_the_manual_says_which_commands_take_each_shared_flag():
    commands = flags_by_command()
    rows = PAGE.partition("| flag | meaning | also on |\n")[2].partition("\n\n")[0]
    assert rows
    for row in rows.splitlines()[1:]:
        _, flags, _, others, _ = row.split("|")
        stated = {"run", "agent", "serve", *re.findall(r"`(.*?)`", others)}
        for flag in flags_in(flags):
            assert {name for name, taken in commands.items() if flag in taken} == stated, flag


def test_every_command_takes_the_state_directory_and_the_config_file():
    for command in [*group.commands.values(), *group.commands["sessions"].commands.values()]:
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert {"--state-dir", "--config"} <= flags, command.name


def test_the_version_prints_without_the_slow_imports():
    done = cli("--version", env=environment(PYTHONPROFILEIMPORTTIME="1"))
    assert done.stdout == f"acp-bridge {__version__}\n"
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"rich", "jsonrpcserver", "acp_bridge._rpc", "acp_bridge.testing"}


def test_no_arguments_show_the_commands_with_no_summary_cut_short():
    commands = cli(status=2).stderr.partition("Commands:")[2]
    assert "set-model" in commands and "..." not in commands


def test_an_option_before_the_command_is_told_where_to_go(tmp_path):
    assert "follow the command's name" in cli("--state-dir", tmp_path, "sessions", status=2).stderr


def test_a_failure_of_the_system_ends_in_a_json_error_too(cwd):
    no_scratch = f"import tempfile; tempfile.tempdir = {str(cwd / 'absent')!r}"
    code = f"{no_scratch}; from acp_bridge._cli import main; main()"
    command = [sys.executable, "-c", code, "verify", "fake", "--json"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error["kind"], error["prompt_sent"]) == (1, "system_error", False)
    assert done.stderr == f"error: {error['message']}\n" and "absent" in done.stderr


@pytest.mark.slow
def test_completion_knows_commands_providers_and_sessions(fake, cwd, tmp_path):
    config_file(tmp_path, '[providers.mine]\nbase = "fake"')
    cli("run", "mine", "hi", "--session", "review")
    script = """
        eval "$(acp-bridge completion bash)"
        for line in "doc" "run mi" "sessions show re"; do
            COMP_WORDS=(acp-bridge $line) COMPREPLY=()
            COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _acp_bridge_completion acp-bridge
            echo "${COMPREPLY[@]}"
        done
    """
    assert shell(script, cwd).splitlines() == ["doctor", "mine", "review"]


@pytest.mark.slow
def test_models_lists_the_offer_without_a_prompt_or_a_record(fake, tmp_path):
    fake.script(models={"fake-large": {"effort": ["low", "max"]}})
    listing = cli("models", "fake").stdout
    assert re.search(r"^fake-small \*.*\nfake-large ", listing, re.MULTILINE)
    assert re.search(r"^effort +low \*, high$", listing, re.MULTILINE)
    [offer] = json_lines("models", "fake", "--model", "fake-large")
    assert (offer["model"], offer["models"]) == ("fake-large", ["fake-small", "fake-large"])
    [effort] = [option for option in offer["options"] if option["id"] == "effort"]
    assert [choice["value"] for choice in effort["choices"]] == ["low", "max"]
    assert fake.turns == []
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize("persist", [True, False])
@pytest.mark.slow
def test_serve_uses_the_config_file_and_persists_unless_told_not_to(cwd, tmp_path, persist):
    config_file(tmp_path, '[providers.mine]\nbase = "fake"')
    params = {"provider": "mine", "cwd": str(cwd)}
    request = {"jsonrpc": "2.0", "id": 1, "method": "create_session", "params": params}
    flags = ["--max-live", "2", "--suspend-after", "5"] if persist else ["--no-persist"]
    reply = json.loads(cli("serve", *flags, stdin=json.dumps(request).encode() + b"\n").stdout)
    made = reply["result"]["session_id"]
    assert [record["id"] for record in json_lines("sessions")] == [made] * persist


def test_the_help_names_the_gateways_real_default():
    words = " ".join(cli("run", "--help").stdout.split())
    assert f"Default: {Provider(name='claude').gateway}," in words.partition("--gateway")[2]
