"""The quirks that the look-alikes play. Whether the real CLIs have them is not tested here."""

import json

import pytest

from fake_providers import Fake
from tests import raw_client
from tests.raw_client import current

connect = raw_client.connect
WRITE = {"steps": [{"permission": "Write", "write": "out.txt"}]}


@pytest.fixture
def like(tmp_path):
    return lambda name, version=None: Fake(tmp_path, f"fake-{name}", version)


def models(fake):
    return [turn.model for turn in fake.turns]


@pytest.mark.parametrize(
    ("name", "version", "model", "writes_unasked"),
    [
        ("claude", "0.101.0", "claude-opus-5-5", True),
        ("codex", "2.13.0", "gpt-6.2-sol", True),
        ("gemini", "0.72.0", "gemini-3.8-flash", False),
        ("gemini", "0.47.0", "gemini-3.5-flash", False),
    ],
)
def test_each_version_has_its_defaults(like, connect, name, version, model, writes_unasked):
    fake = like(name, version)
    fake.script(WRITE)
    client = connect(fake)
    assert client.hello["agentInfo"]["version"] == version
    assert client.prompt()["result"]["stopReason"] == "end_turn"
    assert (models(fake), (fake.home / "out.txt").exists()) == ([model], writes_unasked)


@pytest.mark.parametrize(
    ("wanted", "reads", "runs"),
    [
        ("not-a-model", "default", "claude-opus-5-5"),
        ("my-gateway/sonnet-proxy", "sonnet", "claude-sonnet-5-5"),
    ],
)
def test_claude_guesses_at_a_model(like, connect, wanted, reads, runs):
    fake = like("claude")
    client = connect(fake)
    assert current(client.set("model", wanted))["model"] == reads
    client.prompt()
    assert models(fake) == [runs]


def test_claude_swaps_haiku_in_plan_mode_and_says_so_only_in_usage(like, connect):
    client = connect(like("claude"))
    client.set("model", "haiku")
    assert current(client.set("mode", "plan"))["model"] == "haiku"
    client.prompt()
    assert client.updates("usage_update")[0]["_meta"] == {"_claude/model": "claude-sonnet-5-5"}


def test_claude_resumes_on_the_model_that_last_answered(like, connect):
    fake = like("claude")
    first, second = connect(fake), connect(fake, session=False)
    assert second.open("resume", first.session)["error"]["code"] == -32002
    first.set("model", "haiku")
    first.prompt()
    first.process.stdin.close()
    first.process.wait()
    assert current(second.open("resume", first.session))["model"] == "haiku"
    second.prompt()
    assert (fake.turns[1].model, len(fake.turns[1].history)) == ("claude-haiku-5-5", 2)


@pytest.mark.parametrize(
    ("name", "args", "env"),
    [
        ("claude", [], {"ANTHROPIC_MODEL": "new-9"}),
        ("codex", ["-c", "model=ignored"], {"CODEX_CONFIG": '{"model": "new-9"}'}),
    ],
)
def test_an_unlisted_model_can_be_given_at_launch(like, connect, name, args, env):
    fake = like(name)
    client = connect(fake, *args, **env)
    client.prompt()
    assert [current(client.offer)["model"]] == models(fake) == ["new-9"]


def test_codex_ends_a_failed_turn_as_if_it_had_worked(like, connect):
    fake = like("codex")
    fake.script({"api_error": 429})
    client = connect(fake)
    result = client.prompt()["result"]
    assert (result["stopReason"], result["usage"]) == ("end_turn", None) and "429" in client.text
    status = client.updates("session_info_update")[-1]["_meta"]["codex"]["threadStatus"]
    assert status == {"type": "systemError"}


def test_codex_shows_a_reroute_only_as_a_thought(like, connect):
    fake = like("codex")
    fake.script({"run": "gpt-5.5"})
    client = connect(fake)
    [usage] = client.prompt()["result"]["_meta"]["quota"]["model_usage"]
    [thought] = client.updates("agent_thought_chunk")
    assert (usage["model"], models(fake)) == ("gpt-6.2-sol", ["gpt-5.5"])
    assert thought["content"]["text"].startswith("Model rerouted from gpt-6.2-sol to gpt-5.5")


def test_codex_refuses_a_session_until_its_holder_ends(like, connect):
    fake = like("codex")
    first, second = connect(fake), connect(fake, session=False)
    first.set("model", "gpt-5.5")
    first.prompt()
    assert second.open("resume", first.session)["error"]["data"]["reason"] == "thread_active_writer"
    first.process.kill()
    first.process.wait()
    assert current(second.open("resume", first.session))["model"] == "gpt-6.2-sol"


def test_codex_needs_more_than_a_key_in_its_environment(like, connect):
    fake = like("codex")
    fake.script(auth_required=True)
    assert connect(fake, KEY="k").offer["error"]["code"] == -32000
    config = {"model_provider": "mine", "model_providers": {"mine": {"env_key": "KEY"}}}
    assert connect(fake, KEY="k", CODEX_CONFIG=json.dumps(config)).prompt()["result"]["usage"]


def test_gemini_shows_a_remap_in_its_usage_and_a_fallback_in_about(like, connect):
    fake = like("gemini")
    fake.script({"skip": 1, "api_error": "quota"})
    client, seen = connect(fake), []
    for model in ("gemini-3.5-flash", "gemini-3.5-flash-lite"):
        client.call("session/set_model", modelId=model)
        [usage] = client.prompt()["result"]["_meta"]["quota"]["model_usage"]
        client.prompt("/about")
        seen.append((usage["model"], client.text.split("- Model: ")[1].split()[0]))
    assert models(fake) == ["gemini-3.8-flash"] * 2
    assert seen == [
        ("gemini-3.8-flash", "gemini-3.5-flash"),
        ("gemini-3.5-flash-lite", "gemini-3.8-flash"),
    ]


def test_gemini_announces_a_mode_as_text_and_guards_the_risky_ones(like, connect):
    client = connect(like("gemini"))
    client.call("session/set_mode", modeId="plan")
    assert client.text == "[MODE_UPDATE] plan"
    assert client.call("session/set_mode", modeId="yolo")["error"]["code"] == -32603


@pytest.mark.parametrize("retention", [True, False])
def test_a_starting_gemini_deletes_unprompted_sessions(like, connect, monkeypatch, retention):
    fake = like("gemini")
    monkeypatch.chdir(fake.home)
    (fake.home / ".gemini").mkdir()
    settings = {"general": {"sessionRetention": {"enabled": retention}}}
    (fake.home / ".gemini/settings.json").write_text(json.dumps(settings))
    first = connect(fake)
    second = connect(fake, session=False, GEMINI_CLI_HOME=str(fake.home))
    assert "result" in first.prompt()
    assert ("error" in second.open("load", first.session)) == retention


@pytest.mark.parametrize("young", [True, False])
def test_old_gemini_destroys_what_it_loads(like, connect, young):
    fake = like("gemini", "0.47.0")
    client = connect(fake)
    client.prompt("one")
    if not young:
        [path] = fake.home.glob("sessions/*.json")
        path.write_text(json.dumps({**json.loads(path.read_text()), "created": 0}))
        assert "result" in client.open("load", client.session) and client.text == ""
        assert client.read()["params"]["update"]["content"]["text"] == "one"
    assert client.open("load", client.session)["error"]["code"] == -32603
