"""Choosing a model and options, before and after the provider has started."""

import anyio
import psutil
import pytest

from acp_bridge import Bridge, events
from tests.support import both_backends, provider_for, raises, survivors, until

pytestmark = pytest.mark.anyio
SET = "session/set_config_option"


def ran(fake):
    return [(turn.model, turn.effort) for turn in fake.turns]


class TestOnBothBackends:
    pytestmark = both_backends

    async def test_a_choice_before_the_first_turn_starts_nothing_and_is_what_runs(
        self, bridge, fake, cwd
    ):
        children = psutil.Process().children()
        session = await bridge.create_session("fake", cwd=cwd)
        change = await session.set_model("fake-large")
        await session.set_config_option("effort", "high")

        assert (change.status, session.has_live_session) == ("deferred", False)
        assert (session.model, session.config_options) == ("fake-large", {"effort": "high"})
        assert (fake.starts, psutil.Process().children()) == ([], children)

        result = await session.prompt("hi")
        assert ran(fake) == [("fake-large", "high")]
        assert (result.model, result.model_evidence) == ("fake-large", "observed")
        assert (result.text, result.substituted) == ("fake-large heard: hi", False)
        assert session.has_live_session

    async def test_a_live_change_is_applied_in_the_same_process(self, session, fake):
        await session.prompt("one")
        change = await session.configure(model="fake-large", config_options={"effort": "high"})
        assert (change.status, change.model) == ("applied", "fake-large")
        assert [call["value"] for call in fake.requests(SET)] == ["fake-large", "high"]
        await session.prompt("two")
        assert ran(fake) == [("fake-small", "low"), ("fake-large", "high")]
        assert len(fake.starts) == 1

    async def test_a_change_during_a_turn_spares_it_and_holds_for_queued_ones(self, session, fake):
        fake.script({"match": "slow", "steps": [{"wait": "go"}]})
        async with anyio.create_task_group() as tasks, session.stream("slow") as turn:
            tasks.start_soon(session.prompt, "queued")
            await anyio.wait_all_tasks_blocked()
            assert (await session.set_model("fake-large")).status == "deferred"
            with raises("unknown_model"):
                await session.set_model("nope")
            assert fake.requests(SET) == []
            fake.release("go")
            [event async for event in turn]
        assert [turn.model for turn in fake.turns] == ["fake-small", "fake-large"]


async def test_a_change_during_the_start_holds_for_the_turn_that_is_starting(session, fake):
    fake.script({"on": SET, "times": 1, "steps": [{"touch": "setting"}, {"wait": "go"}]})
    await session.set_model("fake-small")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(session.prompt, "hi")
        await until(lambda: fake.reached("setting"))
        assert (await session.set_model("fake-large")).status == "deferred"
        fake.release("go")
    assert ran(fake) == [("fake-large", "low")]


@pytest.mark.parametrize("live", [False, True])
async def test_bad_arguments_get_the_same_error_live_or_not(session, fake, live):
    await session.set_model("fake-large")
    if live:
        await session.start()
    before, received = session.snapshot(), len(fake.received)
    for model in ("", "  ", "\t\n", 5, True, ["fake-small"], "a\x1b[2J", "\ud83d"):
        with raises("invalid_argument"):
            await session.set_model(model)
    for config_id, value in [("", "x"), (" ", "x"), (None, "x"), ("effort", ""), ("effort", 3)]:
        with raises("invalid_argument"):
            await session.set_config_option(config_id, value)
    with raises("invalid_argument", "Two models"):
        await session.configure(model="fake-small", config_options={"model": "fake-large"})
    assert (session.snapshot(), len(fake.received)) == (before, received)

    await session.close()
    for call in (session.set_model("fake-small"), session.set_model(""), session.prompt("hi")):
        with raises("session_closed"):
            await call


async def test_a_deferred_unknown_model_fails_before_the_prompt_and_can_be_corrected(session, fake):
    await session.set_model("fake-larg")
    with raises("unknown_model", 'Did you mean "fake-large"') as caught:
        await session.prompt("hi")
    assert not caught.value.prompt_sent
    assert 'fake-larg"' not in str(fake.received).replace("'", '"')
    assert (session.model, fake.turns, survivors(fake)) == ("fake-larg", [], [])

    assert (await session.set_model("fake-large")).status == "deferred"
    await session.prompt("hi")
    assert ran(fake) == [("fake-large", "low")]


async def test_clearing_stops_enforcing_a_choice_and_restores_no_default(session, fake):
    await session.configure(model="fake-large", config_options={"effort": "high"})
    await session.start()
    await session.configure(model=None, config_options={"effort": None})
    await session.prompt("hi")
    assert (session.model, session.config_options) == (None, {})
    assert ran(fake) == [("fake-large", "high")]


async def test_the_model_option_is_the_same_slot_as_set_model(session):
    await session.set_config_option("model", "fake-large")
    assert (session.model, session.config_options) == ("fake-large", {})


@pytest.mark.parametrize(
    ("script", "method", "evidence"),
    [
        ({"offer": "configOptions"}, SET, "reported"),
        ({"offer": "both", "grouped": True}, SET, "reported"),
        ({"offer": "models"}, "session/set_model", "accepted"),
    ],
)
async def test_the_providers_reply_picks_the_mechanism(bridge, fake, cwd, script, method, evidence):
    fake.script(**script)
    any_agent = provider_for(fake, name="agent", base=None)
    session = await bridge.create_session(any_agent, cwd=cwd, model="fake-large")
    await session.set_config_option("mode", "auto")
    result = await session.prompt("hi")
    assert "fake-large" in fake.requests(method)[0].values()
    assert (fake.turns[0].model, fake.turns[0].mode) == ("fake-large", "auto")
    assert (result.model, result.model_evidence) == ("fake-large", evidence)


async def test_a_provider_with_no_way_to_choose_says_so_and_runs_once_cleared(bridge, fake, cwd):
    fake.script(offer="neither")
    any_agent = provider_for(fake, name="agent", base=None)
    session = await bridge.create_session(any_agent, cwd=cwd, model="fake-large")
    with raises("unsupported", "no way to choose a model"):
        await session.prompt("hi")
    await session.set_model(None)
    result = await session.prompt("hi")
    assert (result.model, result.model_evidence, len(fake.turns)) == (None, None, 1)


async def test_effort_is_found_by_its_category_and_the_later_spelling_wins(session, fake):
    depth = {"choices": ["low", "mid", "high"], "category": "thought_level"}
    fake.script(options={"effort": None, "depth": depth})
    await session.set_config_option("depth", "mid")
    await session.set_config_option("effort", "high")
    await session.prompt("one")
    await session.set_config_option("depth", "mid")
    await session.prompt("two")
    assert [turn.options["depth"] for turn in fake.turns] == ["high", "mid"]
    assert session.config_options == {"depth": "mid"}


@pytest.mark.parametrize("value", [True, "true"])
async def test_a_boolean_option_is_sent_as_one(session, fake, value):
    await session.set_config_option("verbose", value)
    await session.prompt("hi")
    assert fake.turns[0].options["verbose"] is True


async def test_a_missing_mode_or_option_lists_what_is_offered(session, fake):
    await session.start()
    with raises("unknown_option", "It offers: default, auto"):
        await session.set_config_option("mode", "yolo")
    with raises("unknown_option", 'Did you mean "effort"'):
        await session.set_config_option("efort", "high")
    assert (fake.requests(SET), session.config_options) == ([], {})


async def test_a_model_that_lacks_a_saved_option_is_refused_unless_both_change(session, fake):
    fake.script(models={"fake-tiny": {"effort": None}})
    await session.set_config_option("effort", "high")
    await session.start()
    with raises("unknown_option", '"fake-tiny" has no option "effort"'):
        await session.set_model("fake-tiny")
    await session.prompt("one")
    await session.configure(model="fake-tiny", config_options={"effort": None})
    await session.prompt("two")
    assert ran(fake) == [("fake-small", "high"), ("fake-tiny", None)]


async def test_the_mode_that_asks_is_selected_unless_one_was_chosen(session, fake):
    modes = {"choices": ["auto", "default"], "category": "mode", "default": "auto"}
    fake.script(options={"mode": modes})
    await session.prompt("one")
    await session.set_config_option("mode", "auto")
    await session.prompt("two")
    await session.set_config_option("mode", None)
    await session.prompt("three")
    assert [turn.mode for turn in fake.turns] == ["default", "auto", "default"]


async def test_a_deferred_choice_that_is_acknowledged_but_ignored_is_not_applied(session, fake):
    fake.script({"on": SET, "steps": [{"do": "skip"}]})
    await session.set_model("fake-large")
    with raises("not_applied", 'reports "fake-small"'):
        await session.prompt("hi")
    assert (fake.turns, session.has_live_session, session.model) == ([], False, "fake-large")


async def test_an_unlisted_id_is_sent_verbatim_only_where_the_provider_allows_it(bridge, fake, cwd):
    fake.script({"on": "session/set_model", "steps": [{"result": {}}]}, offer="models")
    provider = provider_for(fake, name="agent", base=None, unlisted_models=["vendor/*"])
    session = await bridge.create_session(provider, cwd=cwd, model="vendor/new-1")
    await session.start()
    with raises("unknown_model", "also runs ids like vendor/"):
        await session.set_model("other/new-1")
    assert [call["modelId"] for call in fake.requests("session/set_model")] == ["vendor/new-1"]


@pytest.mark.parametrize(
    "rule",
    [{"run": "fake-small"}, {"run": "fake-small", "steps": [{"set": {"model": "fake-small"}}]}],
)
async def test_another_model_answering_is_reported_and_the_choice_restored(
    session, fake, caplog, rule
):
    fake.script({"times": 1, **rule})
    await session.set_model("fake-large")
    async with session.stream("one") as turn:
        seen = [event async for event in turn]
    assert (turn.result.model, turn.result.substituted) == ("fake-small", True)
    assert events.ModelSubstituted(chosen="fake-large", model="fake-small") in seen
    assert "answered with 'fake-small'" in caplog.text

    assert not (await session.prompt("two")).substituted
    assert [turn.model for turn in fake.turns] == ["fake-small", "fake-large"]
    assert len(fake.requests(SET)) == 2


async def test_an_option_that_the_provider_moved_is_put_back(session, fake):
    fake.script({"times": 1, "steps": [{"set": {"effort": "low"}}]})
    await session.set_config_option("effort", "high")
    async with session.stream("one") as turn:
        assert events.OptionsChanged(values={"effort": "low"}) in [event async for event in turn]
    await session.prompt("two")
    assert fake.turns[1].effort == "high"


async def test_offered_starts_the_provider_only_if_nothing_was_ever_seen(session, fake):
    offered = await session.offered()
    assert (offered.models, offered.model) == (["fake-small", "fake-large"], "fake-small")
    assert offered.option("effort").values == ["low", "high"]
    await session.close()
    async with Bridge() as later:
        assert await (await later.open_session(session.id)).offered() == offered
    assert len(fake.starts) == 1


async def test_offered_helps_to_correct_a_bad_choice(session):
    await session.set_model("nope")
    assert "fake-large" in (await session.offered()).models
