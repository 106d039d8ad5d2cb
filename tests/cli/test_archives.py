import base64
import json
import subprocess

import pytest

from fake_providers import Fake
from tests.cli_support import COMMAND, cli, environment


@pytest.mark.slow
def test_a_session_moves_by_a_file_by_a_pipe_and_by_json_rpc(cwd, tmp_path):
    file, there = tmp_path / "s.zip", Fake(tmp_path / "there")
    elsewhere = environment(ACP_BRIDGE_STATE_DIR=str(tmp_path / "other"), **there.env)
    cli("run", "fake-claude", "one", "--session", "s", cwd=cwd)
    cli("sessions", "export", "s", file)
    assert file.stat().st_mode & 0o777 == 0o600
    assert cli("sessions", "import", file, "--cwd", tmp_path, env=elsewhere).stdout == "s\n"
    cli("run", "fake-claude", "two", "--session", "s", env=elsewhere)
    assert (there.turns[0].history[0], there.starts[0].cwd) == ("one", str(tmp_path))

    export = [*COMMAND, "sessions", "export", "s"]
    piped = subprocess.run(export, env=elsewhere, capture_output=True, check=True).stdout
    assert "--replace" in cli("sessions", "import", stdin=piped, status=4).stderr

    calls = [
        ("import_session", {"data": base64.encodebytes(piped).decode(), "replace": True}),
        ("export", {"session_id": "s"}),
        ("import_session", {"data": "a"}),
    ]
    lines = "".join(
        json.dumps({"jsonrpc": "2.0", "id": n, "method": method, "params": params}) + "\n"
        for n, (method, params) in enumerate(calls)
    )
    replies = map(json.loads, cli("serve", stdin=lines.encode()).stdout.splitlines())
    imported, exported, refused = sorted(replies, key=lambda reply: reply["id"])
    assert imported["result"]["cwd"] == str(tmp_path)
    assert refused["error"]["data"]["kind"] == "invalid_argument"
    data = base64.b64decode(exported["result"], validate=True)
    cli("sessions", "import", "--replace", stdin=data)
    cli("run", "fake-claude", "three", "--session", "s")
    assert Fake(tmp_path / "fake").turns[-1].history[::2] == ["one", "two"]
