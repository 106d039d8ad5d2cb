"""What a turn's result holds, and what it must not."""

import anyio
import pytest

from acp_bridge import Bridge, BridgeError, ModelUse, Usage, events
from acp_bridge._model.usage import counted
from acp_bridge._providers.observer import Stray
from acp_bridge._store.sql import SqlStore
from fake_providers import Fake
from tests.faults import streamed
from tests.session.quirky import FakeObserver, play, sent, told
from tests.support import provider_for, raises

pytestmark = pytest.mark.anyio

TOOL = {"tool": "Run the tests"}


def say(text, message_id=None):
    chunk = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
    return {"update": chunk | {"messageId": message_id}}


def script(fake, *steps, **reply):
    fake.script({"times": 1, "steps": [*steps, {"result": {"stopReason": "end_turn", **reply}}]})


class Marked(FakeObserver):
    """Reads a chunk such as `!reset` as a sign."""

    jobs = ()

    def interpret(self, event):
        match getattr(event, "text", "").split():
            case ["!reset"]:
                return events.TextDiscarded()
            case ["!stray", text]:
                return [Stray(events.Text(text=text)), events.Notice(text="Not ours.")]
            case ["!mode", mode]:
                return events.OptionsChanged(values={"mode": mode})
            case ["!job", name]:
                self.lasting.jobs = [name]
            case ["!refused"]:
                self.stop_reason = "refusal"
            case ["!forgot"]:
                self.forgot = True
            case _:
                return event
        return None

    def background_jobs(self):
        return self.jobs


@pytest.fixture
def marked(monkeypatch):
    play(monkeypatch, output=Marked)


@pytest.mark.parametrize(
    ("steps", "text", "answer"),
    [
        (
            [say("Testing."), TOOL, say("## Ver"), say("dict")],
            "Testing.\n\n## Verdict",
            "## Verdict",
        ),
        ([say("a", "1"), say("b"), say("c", "1"), say("d", "2")], "abc\n\nd", "d"),
        ([say("a"), say("b", "1"), say("", "2"), say("c", "1")], "abc", "abc"),
        ([say("a\n"), TOOL, say("b"), TOOL, say(" c")], "a\nb c", " c"),
        ([TOOL, say("a"), TOOL, say("\n")], "a\n", "a"),
        ([say("a"), {"permission": "Write"}, say("b")], "a\n\nb", "b"),
        ([say("a"), {"think": "Hm."}, say("b")], "ab", "ab"),
    ],
)
async def test_messages_are_parted_and_the_last_is_the_answer(session, fake, steps, text, answer):
    script(fake, *steps)
    seen, result = await streamed(session)
    assert (result.text, result.answer) == (text, answer)
    assert "".join(event.text for event in seen if event.kind == "text") == text
    assert (await session.transcript())[1].text == text


async def test_abandoned_text_is_taken_back(marked, session, fake):
    reset = say("!reset")
    script(fake, say("Hm."), TOOL, reset, say('{"a": "fir'), reset, say('{"a": "second"}'))
    seen, result = await streamed(session)
    assert (result.text, result.answer) == ('Hm.\n\n{"a": "second"}', '{"a": "second"}')
    assert [e.text for e in seen if e.kind == "text_discarded"] == ['\n\n{"a": "fir']


async def test_stray_text_joins_no_turn(marked, session, fake):
    script(fake, say("!stray earlier"), say("ours"))
    result = await session.prompt("hi")
    assert (result.text, told(result)) == ("ours", ["Not ours."])
    assert (await anext(session.events())).text == "earlier"


async def test_an_empty_turn_has_a_warning_or_its_true_stop_reason(marked, session, fake):
    script(fake, say(" "))
    result = await session.prompt("hi")
    assert (result.stop_reason, told(result)) == (
        "end_turn",
        ["fake ended the turn without an answer."],
    )
    script(fake, say("!refused"))
    result = await session.prompt("hi")
    assert (result.stop_reason, result.notices) == ("refusal", ())
    script(fake, TOOL)
    assert not (await session.prompt("hi")).notices


@pytest.mark.parametrize("chosen", [{}, {"mode": "default"}])
@pytest.mark.parametrize("sign", [[], [say("!mode auto")]], ids=["update", "own sign"])
async def test_a_mode_that_the_agent_left_is_set_again_and_told(
    marked, session, fake, chosen, sign
):
    await session.configure(config_options=chosen)
    script(fake, {"set": {"mode": "auto"}, "quietly": bool(sign)}, *sign, say("done"))
    seen, _ = await streamed(session)
    assert events.OptionsChanged(values={"mode": "auto"}) in seen
    (notice,) = told(await session.prompt("again"))
    assert all(word in notice for word in ("mode", "auto", "default"))
    assert fake.turns[-1].mode == "default"
    await session.configure(model="fake-large", config_options={"mode": "auto"})
    assert not (await session.prompt("the caller's own change")).notices


async def test_a_mode_that_a_new_process_sets_again_is_told_once(session, fake):
    script(fake, {"set": {"mode": "auto"}}, say("done"))
    await streamed(session)
    async with Bridge(persist=False) as elsewhere:
        restored = await elsewhere.restore_session(session.snapshot())
        (notice,) = told(await restored.prompt("again"))
        assert 'to "auto". It was set to "default" again' in notice
        await restored.suspend()
        assert not (await restored.prompt("and again")).notices
    await session.suspend()
    await session.set_config_option("mode", "default")
    assert not (await session.prompt("the caller's own change")).notices


async def test_a_background_job_does_not_die_in_silence(marked, fake, cwd):
    async with Bridge(providers=[provider_for(fake)], suspend_after=0.01) as bridge:
        session = await bridge.create_session("fake", cwd=cwd)
        script(fake, say("!job build"), say("Started."))
        await session.prompt("hi")
        assert (await anext(session.events())).text.endswith("background jobs: build")


async def test_instructions_that_may_be_forgotten_ride_again(marked, bridge, fake, cwd):
    session = await bridge.create_session(provider_for(fake, system_prompt="Be brief."), cwd=cwd)
    fake.script({"match": "long", "steps": [say("!forgot")]})
    for prompt in ("one", "long", "three", "four"):
        await session.prompt(prompt)
    assert [len(sent(turn)) for turn in fake.turns] == [2, 1, 2, 1]


@pytest.mark.parametrize(
    ("stated", "parts"),
    [
        ((100, 900, 10, 500, 1510), (100, 900, 10, 500, 1510)),
        ((100, 900, 10, 500, None), (100, 900, 10, 500, 1510)),
        ((1000, 900, 10, 500, 1510), (100, 900, 10, 500, 1510)),
        ((1000, 900, 510, 500, 1510), (100, 900, 10, 500, 1510)),
        ((100, None, 10, None, 150), (100, None, 10, None, 150)),
        ((None, None, 10, None, None), (None, None, 10, None, None)),
    ],
)
async def test_no_token_is_counted_twice(session, fake, stated, parts):
    keys = ("inputTokens", "cachedReadTokens", "outputTokens", "thoughtTokens", "totalTokens")
    names = ("input", "cached_read", "output", "thought", "total")
    script(fake, say("hi"), usage=dict(zip(keys, stated, strict=True)))
    result = await session.prompt("hi")
    usage = Usage(**{f"{name}_tokens": n for name, n in zip(names, parts, strict=True)})
    assert result.usage == usage.model_copy(update={"incomplete": usage.total_tokens is None})
    assert result.models == (ModelUse(model="fake-small", role="main", usage=usage),)


async def test_the_turns_usage_is_the_sum_over_its_models(monkeypatch, session):
    main, other = (
        counted(input_tokens=1, output_tokens=2),
        counted(input_tokens=10, output_tokens=20, thought_tokens=5),
    )

    class Delegating(FakeObserver):
        def uses(self, reply, model):
            return [
                ModelUse(model=model, role="main", usage=main),
                ModelUse(model="other", role="subagent", usage=other),
            ]

    play(monkeypatch, output=Delegating)
    await session.set_model("fake-large")
    result = await session.prompt("hi")
    assert [use.model for use in result.models] == ["fake-large", "other"]
    assert (result.usage.total_tokens, result.usage.thought_tokens) == (38, 5)
    assert (result.usage.cached_read_tokens, result.substituted) == (None, False)


async def test_each_turn_costs_its_own_share_wherever_it_is_restored(tmp_path, cwd):
    provider = provider_for(Fake(tmp_path / "claude", "fake-claude"))
    async with Bridge(providers=[provider]) as home:
        session = await home.create_session(provider, cwd=cwd)
        costs = [(await session.prompt("hi")).usage.cost]
        await session.close()
        for _ in range(2):
            async with Bridge(persist=False, providers=[provider]) as away:
                session = await away.restore_session(session.snapshot().model_dump_json())
                costs.append((await session.prompt("hi")).usage.cost)
        session = await home.restore_session(session.snapshot(), replace=True)
        costs.append((await session.prompt("hi")).usage.cost)
    assert costs[0] and costs == [pytest.approx(costs[0])] * 4


@pytest.mark.parametrize("later", [None, "later", "shared"])
async def test_a_fork_restored_elsewhere_is_native_unless_its_source_moved_on(session, fake, later):
    await session.prompt("shared")
    snapshot, transcript = session.snapshot(), await session.transcript()
    if later:
        await session.prompt(later)
    async with Bridge(persist=False) as elsewhere:
        fork = await elsewhere.restore_session(snapshot, fork=True, transcript=transcript)
        assert (await fork.prompt("mine")).text == "fake-small heard: mine"
    turn = fake.turns[-1]
    if later:
        assert (turn.history, sent(turn)[0].count("<user>")) == ([], 1)
    else:
        assert (turn.history[0], sent(turn)) == ("shared", ["mine"])


async def test_each_turn_has_its_own_id_and_its_time_even_if_it_fails(session, fake):
    fake.script({"match": "crash", "steps": [{"crash": 1}]})
    await session.start()
    began = anyio.current_time()
    first = await session.prompt("one")
    assert 0 < first.seconds < anyio.current_time() - began
    _, second = await streamed(session, "two")
    with raises("provider_crashed") as caught:
        await session.prompt("crash")
    results = [first, second, caught.value.partial]
    assert len({result.turn_id for result in results if result.turn_id and result.seconds}) == 3


@pytest.mark.parametrize("lands", [True, False])
async def test_usage_counts_once_after_a_write_that_had_no_answer(session, monkeypatch, lands):
    save = SqlStore.save

    async def unanswered(*arguments):
        monkeypatch.setattr(SqlStore, "save", save)
        if lands:
            await save(*arguments)
        raise BridgeError("store_failed", "The connection was lost.")

    results = [await session.prompt("Zero.")]
    monkeypatch.setattr(SqlStore, "save", unanswered)
    results.append(await session.prompt("One."))
    results.append(await session.prompt("Two."))
    assert session.usage.total_tokens == sum(result.usage.total_tokens for result in results)
