"""`sessions show`, `diff`, `rewind`, `fork --at` and `delete --purge`."""

import pytest

from tests.cli_support import DEFUSED, HOSTILE, cli, json_lines

pytestmark = pytest.mark.slow


def test_a_turn_is_shown_with_its_changes_and_undone(fake, cwd):
    (cwd / "hostile").write_text(HOSTILE)
    fake.script({"match": "copy", "steps": [{"shell": "cat hostile | tee copy; exit 3"}]})
    run = ("run", "fake-claude", "--session", "s", "--checkpoints", "--permissions", "write")
    cli(*run, "hello", cwd=cwd)
    assert "added: copy" in cli(*run, "copy it", cwd=cwd).stderr

    shown = cli("sessions", "show", "s").stdout
    assert f"tool (exit 3): cat hostile | tee copy; exit 3\n  {DEFUSED}\n" in shown
    [record] = json_lines("sessions", "show", "s")
    assert f"turn 2 ({record['history'][1]['id']})" in shown
    assert f"+++ b/copy\n@@ -0,0 +1 @@\n+{DEFUSED}\n" in cli("sessions", "diff", "s").stdout
    assert cli("sessions", "diff", "s", record["history"][0]["id"]).stdout == ""

    cli("sessions", "fork", "s", "early", "--at", "1")
    assert len(json_lines("sessions", "show", "early")[0]["history"]) == 1
    assert "from 1 to 2" in cli("sessions", "rewind", "s", "3", status=2).stderr
    (cwd / "copy").write_text("mine")
    assert "--force" in cli("sessions", "rewind", "s", "1", "--files", status=4).stderr
    done = cli("sessions", "rewind", "s", "1", "--files", "--force")
    assert done.stdout == "deleted copy\n" and "Undid 1 turn." in done.stderr
    assert not (cwd / "copy").exists()

    cli("sessions", "delete", "s", "--purge")
    assert not any("copy it" in log.read_text() for log in fake.home.glob("conversations/*"))
