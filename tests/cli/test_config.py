import hashlib

import pytest

from tests.cli_support import cli, config_file, environment

SECRET = "sk-dummy-1234567890"
MINE = '[providers.mine]\nbase = "fake"\n\nenv = { GREETING = "héllo" }\n'


def test_a_file_with_a_bom_and_crlf_reads_the_same(fake, tmp_path):
    (path := tmp_path / "windows.toml").write_text("\n" + MINE, "utf-8-sig", newline="\r\n")
    cli("run", "mine", "hi", "--config", path)
    assert fake.starts[0].env["GREETING"] == hashlib.sha256("héllo".encode()).hexdigest()


@pytest.mark.slow
def test_the_option_beats_the_variable_which_beats_the_default(tmp_path):
    config_file(tmp_path, '[providers.default]\nbase = "fake"')
    for name in ("variable", "option"):
        (tmp_path / name).write_text(f'[providers.{name}]\nbase = "fake"')
    env = environment(ACP_BRIDGE_CONFIG=str(tmp_path / "variable"))
    cli("doctor", "default")
    cli("doctor", "variable", env=env)
    cli("doctor", "option", "--config", tmp_path / "option", env=env)
    assert "absent: cannot read" in cli("doctor", "--config", tmp_path / "absent", status=2).stderr


def test_the_current_directory_is_never_searched(cwd):
    (cwd / "acp-bridge").mkdir()
    for name in ("config.toml", "acp-bridge.toml", "acp-bridge/config.toml"):
        (cwd / name).write_text(MINE)
    done = cli("run", "mine", "hi", cwd=cwd, env=environment(XDG_CONFIG_HOME="."), status=2)
    assert 'no provider "mine"' in done.stderr


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[provider.a]", 'top level has no key "provider". Did you mean "providers"?'),
        (
            "[providers.a]\ncomand = [%]",
            '[providers.a] has no key "comand". Did you mean "command"',
        ),
        ("[providers.fake.timeouts]\nstrat = 1", 'timeouts] has no key "strat". Did you mean "sta'),
        ("[[providers.fake.mcp_servers]]\nulr = %", 'mcp_servers] has no key "ulr". Did you mean'),
        ("[providers.fake.mcp_servers]\nurl = %", "[[providers.fake.mcp_servers]]"),
        ("[limits]\nnesting = %", "[limits] nesting: "),
        ("[providers.a]\ncommand = %", "[providers.a] command: give a list"),
        ("[providers.a]\nbase = %", "[providers.a] there is no such base"),
        ("[providers.fake]\nenv = { KEY = [%] }", "[providers.fake] env.KEY: "),
        ("[providers]\nbase = %", "providers.base must be a table"),
        ("[providers.a]\nenv = { KEY = % x }", "not valid TOML"),
    ],
)
def test_an_error_names_the_file_table_and_key_but_no_value(tmp_path, text, said):
    path = config_file(tmp_path, text.replace("%", f'"{SECRET}"'))
    done = cli("run", "fake", "hi", "--json", status=2)
    assert done.stderr.startswith(f"error: {path}: ")
    assert said in done.stderr
    assert SECRET not in done.stdout + done.stderr


def test_a_broken_file_does_not_hide_another_error(tmp_path):
    config_file(tmp_path, "[")
    assert "No session has" in cli("sessions", "show", "s", status=4).stderr
