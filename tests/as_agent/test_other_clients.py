"""ACP clients from other projects drive the bridge, on the fakes."""

import json
from functools import partial

import pytest

from tests.as_agent.clients import PROMPTS, acpx_path, through_acpx, through_sdk
from tests.cli_support import environment


@pytest.mark.parametrize("client", ["sdk", pytest.param("acpx", marks=pytest.mark.slow)])
def test_it_chooses_answers_switches_and_loads(fake, cwd, tmp_path, client):
    story = through_sdk if client == "sdk" else partial(through_acpx, acpx_path())
    write = {"permission": "Write", "write": "notes.txt", "content": "hi"}
    fake.script({"times": 1, "steps": [write, {"say": "Done."}]})
    env = environment(HOME=str(tmp_path))
    story(["fake-claude", "fake-codex"], env, cwd, "fake-claude:sonnet", "fake-codex:gpt-5.5")

    assert [turn.model for turn in fake.turns] == ["claude-sonnet-5-5", "gpt-5.5", "gpt-5.5"]
    assert (cwd / "notes.txt").read_text() == "hi"
    _, switched, loaded = fake.turns
    assert PROMPTS[0] in switched.text and PROMPTS[1] in json.dumps(loaded.history)
    assert loaded.pid != switched.pid and loaded.text == PROMPTS[2]
