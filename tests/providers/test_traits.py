"""Each kind of fault that real agents have, played by the fake, with and without its trait."""

import hashlib
import subprocess
import sys
from types import SimpleNamespace

import pytest

from acp_bridge import Bridge, Provider, Traits
from acp_bridge._model.content import to_blocks
from acp_bridge._model.provider import BUILT_INS
from acp_bridge._providers.bases import BASES
from acp_bridge._providers.observer import TraitObserver
from fake_providers import Fake
from tests.support import provider_for, raises

pytestmark = pytest.mark.anyio


@pytest.fixture
async def open_with(fake, cwd):
    """A session on the fake as an agent that the bridge knows nothing of, but for these traits."""
    async with Bridge() as bridge:

        async def open_with(arguments=(), **traits):
            stated = Traits(**traits) if traits else None
            provider = provider_for(fake, name="mine", base=None, traits=stated)
            return await bridge.create_session(provider, cwd=cwd, **dict(arguments))

        yield open_with


def stating(*totals):
    usages = (
        {"inputTokens": n, "outputTokens": n // 10, "totalTokens": n + n // 10} for n in totals
    )
    return [{"times": 1, "steps": [{"reply": {"usage": usage}}]} for usage in usages]


def hashed(value):
    return hashlib.sha256(value.encode()).hexdigest()


async def tokens(session):
    return (await session.prompt("Count.")).usage.total_tokens


@pytest.mark.parametrize(
    ("covered", "totals", "expected"),
    [
        ("turn", (100, 200, 200, 300, 400), [110, 220, 220, 330, 440]),
        ("process", (100, 200, 200, 100, 200), [110, 110, None, 110, 110]),
        ("conversation", (100, 200, 200, 300, 400), [110, 110, None, None, 110]),
    ],
)
async def test_a_running_total_becomes_each_turns_share(fake, open_with, covered, totals, expected):
    fake.script(*stating(*totals))
    session = await open_with(token_counts=covered)
    counted = [await tokens(session) for _ in range(3)]
    await session.suspend()
    assert counted + [await tokens(session) for _ in range(2)] == expected


async def test_the_last_requests_count_is_not_given_for_a_turn_with_more(fake, open_with):
    fake.script({"skip": 1, "steps": [{"tool": "Look"}, {"say": "Done."}]})
    session = await open_with(token_counts="last_request")
    assert await tokens(session)
    assert await tokens(session) is None


async def test_a_failure_in_the_answer_is_raised_and_remarks_are_notices(fake, open_with):
    said = {"say": ["Info: retrying", "Error: 429 slow down"]}
    fake.script(
        {"match": "fail", "steps": [said, {"reply": {"usage": None}}]},
        {"match": "quote", "steps": [{"say": "Error: is how it begins"}]},
        {"match": "go on", "steps": [{"say": ["Error: one", " of many"]}]},
    )
    session = await open_with(error_prefix="Error: ", notice_prefixes=["Info: "])
    with raises("rate_limited", "slow down") as caught:
        await session.prompt("fail")
    assert caught.value.partial.text == ""
    assert [notice.text for notice in caught.value.partial.notices] == ["retrying"]
    assert (await session.prompt("quote")).text == "Error: is how it begins"
    assert (await session.prompt("go on")).text == "Error: one of many"


async def test_a_prefix_may_hold_any_character_that_an_agent_writes(fake, open_with):
    remark, failure = "\U0001f9d1\u200d\U0001f4bb ", "\n\nErreur\xa0: "
    fake.script(
        {"steps": [{"say": [f"{remark}busy", f"{failure}429"]}, {"reply": {"usage": None}}]}
    )
    session = await open_with(error_prefix=failure, notice_prefixes=[remark])
    with raises("rate_limited") as caught:
        await session.prompt("hi")
    assert [notice.text for notice in caught.value.partial.notices] == ["busy"]
    with raises("invalid_argument", "error_prefix.*blank"):
        Traits(error_prefix="\n ")


async def test_an_empty_turn_is_a_warning_or_with_the_trait_a_failure(fake, open_with):
    fake.script({"steps": [{"result": {"stopReason": "end_turn"}}]})
    [notice] = (await (await open_with()).prompt("hi")).notices
    assert "without an answer" in notice.text
    with raises("provider_error", "ended the turn with nothing"):
        await (await open_with(empty_turn_fails=True)).prompt("hi")


async def test_the_mode_and_the_options_that_ask_hold_until_a_mode_is_chosen(fake, open_with):
    fake.script(options={"mode": ["auto", "careful"], "allow_all": ["on", "off"]})
    session = await open_with(asking_modes=["careful"], asking_options={"allow_all": "off"})
    await session.prompt("hi")
    await session.configure(config_options={"mode": "auto", "allow_all": "on"})
    await session.prompt("hi")
    ran = [(turn.mode, turn.options["allow_all"]) for turn in fake.turns]
    assert ran == [("careful", "off"), ("auto", "on")]


@pytest.mark.parametrize(
    ("category", "traits"), [("thinking", {}), ("other", {"effort_option": "depth"})]
)
async def test_effort_finds_its_option(fake, open_with, category, traits):
    fake.script(options={"effort": None, "depth": {"choices": ["a", "b"], "category": category}})
    await (await open_with({"config_options": {"effort": "b"}}, **traits)).prompt("hi")
    assert fake.turns[0].options["depth"] == "b"


async def test_a_model_is_set_although_none_is_listed(fake, open_with):
    fake.script(
        {"on": "session/set_config_option", "steps": [{"result": {}}]}, options={"model": None}
    )
    with raises("unsupported"):
        await (await open_with({"model": "any"})).prompt("hi")
    result = await (await open_with({"model": "any"}, takes_any_model=True)).prompt("hi")
    assert (result.model, result.model_evidence) == ("any", "accepted")
    assert [params["modelId"] for params in fake.requests("session/set_model")] == ["any"]
    [params] = fake.requests("session/set_config_option")  # since it lacks the other method
    assert (params["configId"], params["value"]) == ("model", "any")


async def test_a_setting_that_needs_a_new_process_gets_one_and_no_other_does(fake, open_with):
    session = await open_with(restart_for=["mode"])
    await session.prompt("one")
    await session.set_model("fake-large")
    await session.prompt("two")
    assert (await session.set_config_option("mode", "auto")).status == "applied"
    await session.prompt("three")
    one, two, three = fake.turns
    assert one.pid == two.pid != three.pid
    assert (three.model, three.mode, three.history[0]) == ("fake-large", "auto", "one")


async def test_a_model_that_a_variable_gives_is_never_set_by_a_call(fake, open_with):
    fake.script(options={"model": None})
    session = await open_with({"model": "one"}, option_variables={"model": "MY_MODEL"})
    await session.prompt("hi")
    await session.set_model("two")
    assert [start.env["MY_MODEL"] for start in fake.starts] == [hashed("one"), hashed("two")]

    fake.script()  # it now lists models, and shows that it ignores the variable
    with raises("not_applied"):
        await (await open_with({"model": "fake-large"}, option_variables={"model": "M"})).start()
    assert not fake.requests("session/set_config_option")


async def test_the_variables_for_home_address_and_key(fake, cwd, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "the-hosts-key")
    traits = Traits(home_variable="MY_HOME", base_url_variable="MY_URL", key_variables=["MY_KEY"])
    place = {"home": tmp_path / "mine", "base_url": "http://127.0.0.1:1/v1"}
    async with Bridge() as bridge:
        provider = provider_for(fake, name="mine", base=None, traits=traits, **place)
        await (await bridge.create_session(provider, cwd=cwd)).start()
    given = [fake.starts[0].env[name] for name in ("MY_HOME", "MY_URL", "MY_KEY")]
    assert given == [hashed(str(value)) for value in (*place.values(), "the-hosts-key")]


async def test_a_forbidden_command_goes_as_text(fake, open_with):
    result = await (await open_with(commands={"config": "forbidden"})).prompt("/config x")
    assert "as text" in result.notices[0].text
    assert not fake.turns[0].text.startswith("/")


async def test_an_agent_that_forks_only_an_open_session_has_it_opened(fake, open_with):
    error = {"code": -32603, "message": "Session not found"}
    fake.script({"on": "session/fork", "times": 1, "steps": [{"error": error}]})
    source = await open_with()
    await source.prompt("one")
    await (await source.fork()).prompt("two")
    first, second = fake.turns
    assert second.session_id != first.session_id
    assert (second.history[0], second.text) == ("one", "two")  # and so no transcript


EDIT, COMMAND = {"tool": "Edit a", "kind": "edit"}, {"tool": "ls", "kind": "execute"}


@pytest.mark.parametrize(
    ("profile", "policy", "mode", "steps", "warned"),
    [
        ("fake", "deny", None, [EDIT, COMMAND], '"Edit a" and 1 more'),
        ("fake", "read", None, [COMMAND], '"ls" without'),
        ("fake", "all", None, [EDIT], None),
        ("fake", "read", None, [{"tool": "Look", "kind": "read"}, {"permission": "rm"}], None),
        ("fake-claude", "read", None, [COMMAND], None),
        ("fake-codex", "deny", None, [COMMAND], None),
        ("fake-claude", "read", None, [COMMAND, EDIT], '"Edit a" without'),
        ("fake-claude", None, "acceptEdits", [COMMAND], '"ls" without'),
    ],
)
async def test_what_is_done_unasked_is_one_warning(
    tmp_path, cwd, profile, policy, mode, steps, warned
):
    fake = Fake(tmp_path / "agent", profile)
    fake.script({"steps": steps})
    async with Bridge() as bridge:
        session = await bridge.create_session(
            provider_for(fake), cwd=cwd, permissions=policy, config_options={"mode": mode}
        )
        notices = (await session.prompt("Go.")).notices
    assert [(n.severity, warned in n.text) for n in notices] == [("warning", True)] * bool(warned)


async def test_an_untested_version_is_told_once(tmp_path, cwd):
    fake = Fake(tmp_path / "agent", "fake-claude")
    newer = {"agentInfo": {"name": "claude", "version": "9.0.0"}}
    fake.script({"on": "initialize", "steps": [{"reply": newer}]})
    async with Bridge() as bridge:
        session = await bridge.create_session(provider_for(fake), cwd=cwd)
        [notice] = (await session.prompt("one")).notices
        assert "is version 9.0.0, and the bridge is tested with 0.63.0 to" in notice.text
        await session.suspend()
        assert not (await session.prompt("two")).notices


@pytest.mark.parametrize("name", BASES)
def test_what_a_provider_is_checked_against_agrees_with_the_profile(name):
    checked, profile = BUILT_INS[name], BASES[name]
    assert profile.command and profile.home_variable
    assert checked.takes_base_url == bool(profile.base_url_variable)
    assert checked.has_own_reading == (not issubclass(profile.output, TraitObserver))
    kind = profile.dialect.command_kind(SimpleNamespace(version=()), to_blocks("hi"), ())
    assert checked.has_own_reading == (kind is not None)


def test_a_built_ins_code_is_imported_only_when_it_is_used():
    code = (
        "import sys; from acp_bridge import Bridge, Provider; "
        "Bridge(providers=[Provider(name='claude')]); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {f"acp_bridge._providers.{name}" for name in [*BASES, "fakes"]} & set(modules)


def test_mistakes_name_the_trait_and_never_a_key():
    with raises("invalid_argument", 'Did you mean "token_counts"'):
        Traits(token_count="process")
    with raises("invalid_argument", "asking_modes"):
        Traits(asking_modes="careful")
    with raises("invalid_argument", "not its value") as caught:
        Traits(key_variables=["sk-secret"])
    assert "sk-secret" not in str(caught.value)
    with raises("invalid_argument", "own reading of traits.token_counts"):
        Provider(name="claude", traits=Traits(token_counts="process"))
