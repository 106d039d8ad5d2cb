"""One picker for all providers, which is true, and needs no process once it is saved."""

import json
import os
import sys

import pytest

from fake_providers import Fake
from tests.as_agent.editor import Refused, current, editor, pickers, values
from tests.cli_support import config_file, environment, wait_for

LITE = {"models": {"fake-lite": {"effort": None}}}


def define(tmp_path, **fakes):
    """Providers of these names, each on a `Fake` of its own."""
    tables = [
        f'[providers."{name}"]\nbase = "{fake.profile}"\nhome = {json.dumps(str(fake.home))}\n'
        for name, fake in fakes.items()
    ]
    config_file(tmp_path, "".join(tables))


def test_a_choice_before_the_first_turn_starts_nothing_and_runs(fake, cwd):
    with editor("fake", "fake-codex") as client:
        _, first = client.new(cwd)
    assert current(first) == {
        "model": "fake:fake-small",
        "effort": "low",
        "mode": "default",
        "verbose": "false",
    }
    assert {"fake:fake-large", "fake-codex:gpt-5.5"} <= set(values(first["model"]))
    assert len(fake.starts) == 2

    with editor("fake", "fake-codex") as client:
        session, second = client.new(cwd)
        assert second == first
        client.choose(session, "model", "fake-codex:gpt-5.5")
        shown = current(client.choose(session, "effort", "high"))
        assert (shown["model"], shown["effort"]) == ("fake-codex:gpt-5.5", "high")
        assert len(fake.starts) == 2
    with editor("fake", "fake-codex") as client:
        assert current(pickers(client.open("resume", session, cwd))) == shown
        client.say(session, "hi")
    assert [(turn.model, turn.effort) for turn in fake.turns] == [("gpt-5.5", "high")]


def test_the_model_that_is_shown_runs_although_the_default_has_changed(fake, cwd):
    with editor("fake") as client:
        session, shown = client.new(cwd)
        fake.script(options={"model": {"choices": ["fake-large", "fake-small"]}})
        client.say(session, "hi")
    assert (current(shown)["model"], fake.turns[0].model) == ("fake:fake-small", "fake-small")


def test_a_choice_on_another_provider_carries_the_conversation(fake, cwd):
    with editor("fake", "fake-claude") as client:
        session, _ = client.new(cwd)
        client.say(session, "Remember the walrus.")
        client.choose(session, "model", "fake-claude:sonnet")
        assert "transcript" not in client.say(session, "What was it?")
        assert "transcript" in client.text("agent_thought_chunk")
    assert fake.turns[-1].model == "claude-sonnet-5-5"
    assert "walrus" in json.dumps(fake.turns[-1].prompt)


@pytest.mark.parametrize("is_live", [False, True])
def test_a_refused_choice_leaves_the_picker_true(fake, cwd, is_live):
    with editor("fake", "fake-codex") as client:
        session, _ = client.new(cwd)
        if is_live:
            client.say(session, "one")
        before = client.choose(session, "effort", "high")
        for config_id, value in [
            ("model", "fake:fake-huge"),
            ("model", "fake-large"),
            ("model", "fake:"),
            ("model", "claude:sonnet"),
            ("model", True),
            ("effort", "utmost"),
            ("colour", "red"),
        ]:
            with pytest.raises(Refused) as refused:
                client.choose(session, config_id, value)
            assert refused.value.code == -32602
        assert client.choose(session, "mode", "default") == before
        client.say(session, "two")
    assert (fake.turns[-1].model, fake.turns[-1].effort) == ("fake-small", "high")


def test_a_switch_to_a_provider_that_has_broken_since_changes_nothing(fake, cwd, tmp_path):
    define(tmp_path, other=(other := Fake(tmp_path / "other")))
    with editor("fake", "other") as client:
        session, _ = client.new(cwd)
        client.say(session, "one")
        other.script({"on": "initialize", "steps": [{"crash": 3, "stderr": "no disk"}]})
        with pytest.raises(Refused, match="no disk"):
            client.choose(session, "model", "other:fake-large")
        assert current(client.choose(session, "effort", "low"))["model"] == "fake:fake-small"
        client.say(session, "two")
    assert fake.turns[-1].history[0] == "one" and not other.turns


def test_each_model_has_its_own_options_and_drops_those_it_lacks(fake, cwd):
    fake.script(**LITE)
    with editor("fake") as client:
        session, _ = client.new(cwd)
        client.choose(session, "effort", "high")
        assert current(client.choose(session, "model", "fake:fake-large"))["effort"] == "high"
        assert "effort" not in client.choose(session, "model", "fake:fake-lite")
        client.say(session, "hi")
        assert current(client.choose(session, "model", "fake:fake-small"))["effort"] == "low"
    assert fake.turns[0].model == "fake-lite"


def test_a_model_that_is_not_listed_may_be_typed(fake, cwd):
    with editor("fake-claude") as client:
        session, _ = client.new(cwd)
        shown = client.choose(session, "model", "fake-claude:claude-opus-4-1")["model"]
        assert shown["currentValue"] == "fake-claude:claude-opus-4-1" in values(shown)
        client.say(session, "hi")
    assert fake.turns[0].model == "claude-opus-4-1"


def test_names_and_ids_may_have_colons_and_an_agent_may_have_no_models(cwd, tmp_path):
    one, bare = Fake(tmp_path / "one"), Fake(tmp_path / "bare")
    one.script(models={"qwen:7b": {}})
    bare.script(offer="neither")
    define(tmp_path, **{"a": bare, "a:b": one})
    with editor("a", "a:b") as client:
        session, shown = client.new(cwd)
        assert current(shown) == {"model": "a:default"}
        client.choose(session, "model", "a:b:qwen:7b")
        client.say(session, "one")
        client.choose(session, "model", "a:default")
        client.say(session, "two")
    assert one.turns[0].model == "qwen:7b" and bare.turns[0].text.endswith("two")


def test_a_prompt_does_not_pass_a_choice_that_was_sent_before_it(fake, cwd):
    with editor("fake-claude") as client:
        session, _ = client.new(cwd)
        fields = {"configId": "model", "value": "fake-claude:claude-opus-4-1"}
        client.send("session/set_config_option", sessionId=session, **fields)
        client.say(session, "hi")
    assert fake.turns[0].model == "claude-opus-4-1"


def test_a_boolean_is_one_for_a_client_that_takes_them(fake, cwd):
    with editor("fake", capabilities={"session": {"configOptions": {"boolean": {}}}}) as client:
        session, _ = client.new(cwd)
        assert current(client.choose(session, "verbose", True))["verbose"] is True
        client.call("session/set_mode", sessionId=session, modeId="auto")
        client.say(session, "hi")
    assert (fake.turns[0].options["verbose"], fake.turns[0].mode) == (True, "auto")


def test_a_provider_that_is_broken_or_logged_out_costs_the_others_nothing(fake, cwd, tmp_path):
    broken, out = Fake(tmp_path / "broken"), Fake(tmp_path / "out")
    broken.script({"on": "initialize", "steps": [{"crash": 3, "stderr": "no disk"}]})
    out.script(auth_required=True)
    define(tmp_path, broken=broken, out=out)
    with editor("broken", "out", "fake") as client:
        session, shown = client.new(cwd)
        assert values(shown["model"]) == ["fake:fake-small", "fake:fake-large"]
        assert client.say(session, "hi") == "fake-small heard: hi"
        assert "no disk" in client.text("agent_thought_chunk")
        with pytest.raises(Refused) as refused:
            client.choose(session, "model", "out:fake-small")
        assert refused.value.code == -32000
        out.script()
        assert "out:fake-large" in values(
            client.choose(session, "model", "out:fake-small")["model"]
        )


@pytest.mark.slow
def test_a_provider_that_hangs_is_left_behind_and_joins_the_picker_later(fake, cwd, tmp_path):
    define(tmp_path, slow=(slow := Fake(tmp_path / "slow")))
    slow.script({"on": "initialize", "steps": [{"wait": "gate"}]})
    with editor("slow", "fake") as client:
        assert current(client.new(cwd)[1])["model"] == "fake:fake-small"
    with editor("slow", "fake") as client:
        client.new(cwd)
        slow.release("gate")
        client.until(lambda message: "slow:fake-large" in json.dumps(message))
        [update] = client.updates("config_option_update")
        assert current(pickers(update))["model"] == "fake:fake-small"


def test_with_every_provider_logged_out_a_later_try_may_succeed(fake, cwd):
    fake.script(auth_required=True)
    with editor("fake") as client:
        with pytest.raises(Refused) as refused:
            client.new(cwd)
        assert refused.value.code == -32000
        fake.script()
        assert current(client.new(cwd)[1])["model"] == "fake:fake-small"


def test_without_names_it_offers_those_that_are_ready(cwd, tmp_path):
    empty = {"PATH": os.defpath, "HOME": str(tmp_path), "ACP_BRIDGE_CACHE_DIR": str(tmp_path)}
    env = environment(**empty, OPENAI_API_KEY="dummy")
    with editor(env=env) as client, pytest.raises(Refused, match="No provider is installed"):
        client.new(cwd)
    command = json.dumps([sys.executable, "-m", "fake_providers", "fake"])
    mine = f"[providers.mine]\ncommand = {command}\ninherit_env = ['PYTHONPATH']\n"
    config_file(tmp_path, f"{mine}[providers.absent]\ncommand = ['no-such-program']\n")
    with editor(env=env) as client:
        session, shown = client.new(cwd)
        assert values(shown["model"]) == ["mine:fake-small", "mine:fake-large"]
        client.say(session, "hi")
        assert not client.text("agent_thought_chunk")


@pytest.mark.parametrize("change", ["damaged", "old", "another set-up"])
def test_a_list_that_cannot_be_trusted_is_made_again(fake, cwd, tmp_path, change):
    with editor("fake") as client:
        client.new(cwd)
    [saved] = (tmp_path / "state" / "models").iterdir()
    if change == "damaged":
        saved.write_text("{")
    elif change == "old":
        saved.write_text(json.dumps(json.loads(saved.read_text()) | {"listed_at": 0}))
    else:
        config_file(tmp_path, "[providers.fake]\nenv = {REGION = 'north'}\n")
    fake.script(**LITE)
    with editor("fake") as client:
        client.new(cwd)
        client.until(lambda message: "fake:fake-lite" in json.dumps(message))
    assert len(fake.starts) == 2


def test_a_prompt_does_not_run_on_choices_that_another_program_has_made(fake, cwd):
    server = {"name": "local", "command": "/bin/true", "args": [], "env": []}
    with editor("fake", "fake-claude") as client, editor("fake", "fake-claude") as other:
        session, _ = client.new(cwd, [server])
        other.open("load", session, cwd)
        other.choose(session, "model", "fake-claude:sonnet")
        with pytest.raises(Refused, match="Another program"):
            client.say(session, "one")
        [update] = client.updates("config_option_update")
        assert current(pickers(update))["model"] == "fake-claude:sonnet" and not fake.turns
        client.say(session, "one")
    assert fake.turns[0].model == "claude-sonnet-5-5"
    assert fake.requests("session/new")[-1]["mcpServers"] == [server]


@pytest.mark.parametrize(
    ("script", "default"),
    [
        ({"options": {"model": ["fake-large"]}}, "fake:fake-large"),
        ({"auth_required": True}, "other:fake-small"),
    ],
)
def test_a_turn_that_proves_a_list_wrong_has_it_made_again(fake, cwd, tmp_path, script, default):
    define(tmp_path, other=Fake(tmp_path / "other"))
    with editor("fake", "other") as client:
        session, _ = client.new(cwd)
        fake.script(**script)
        with pytest.raises(Refused):
            client.say(session, "one")
        wait_for(lambda: current(client.new(cwd)[1])["model"] == default)


def test_a_session_on_a_provider_that_is_not_offered_can_go_on_or_be_switched(fake, cwd):
    with editor("fake") as client:
        session, _ = client.new(cwd)
    with editor("fake-codex") as client:
        client.open("load", session, cwd)
        client.choose(session, "model", "fake:fake-small")
        client.say(session, "one")
        client.choose(session, "model", "fake-codex:gpt-5.5")
        client.say(session, "two")
    assert [turn.model for turn in fake.turns] == ["fake-small", "gpt-5.5"]
