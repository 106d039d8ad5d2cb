"""Sessions behind the gateway. A fake agent makes the requests that its script names."""

import errno
import json
import socket
from contextlib import asynccontextmanager
from dataclasses import replace

import psutil
import pytest
from anyio.to_thread import run_sync

from acp_bridge import Bridge, Budget
from acp_bridge.events import ModelRequest, ModelSubstituted
from fake_providers import Fake
from fake_providers.stubs import AnthropicStub, Events, HttpError, Text
from tests.gateway.support import KEY
from tests.support import both_backends, provider_for, raises

pytestmark = pytest.mark.anyio

SONNET, OPUS, HAIKU = "claude-sonnet-4-5", "claude-opus-4-5", "claude-haiku-4-5"


def ask(model=SONNET, role="main", effort=None, **step):
    body = {"model": model, "stream": True, "tools": [{"name": "Bash"}]}
    return {
        "post": "$ANTHROPIC_BASE_URL/v1/messages",
        "headers": {"x-api-key": "$ANTHROPIC_API_KEY", "x-claude-code-request-class": role},
        "body": body | ({"output_config": {"effort": effort}} if effort else {}),
        **step,
    }


class Stage:
    def __init__(self, fake, stub, cwd):
        self.fake, self.stub, self.cwd = fake, stub, cwd

    def play(self, *steps):
        self.fake.script({"steps": list(steps)})

    @property
    def asked(self):
        return [request.model for request in self.stub.requests]

    def provider(self, gateway, **fields):
        fields = {"base_url": self.stub.url, "env": {"ANTHROPIC_API_KEY": KEY}} | fields
        return provider_for(self.fake, gateway=gateway, **fields)

    @asynccontextmanager
    async def session(self, gateway, model="sonnet", **fields):
        provider = self.provider(gateway, **fields)
        async with Bridge(persist=False) as bridge:
            yield await bridge.create_session(provider, cwd=self.cwd, model=model)


@pytest.fixture
def stage(tmp_path, cwd):
    with AnthropicStub() as stub:
        yield Stage(Fake(tmp_path / "fake", "fake-claude"), stub, cwd)


def uses(result):
    return [(use.model, use.role, use.usage.total_tokens) for use in result.models]


def listening_ports():
    return {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}


def answer_by(model, **usage):
    return Events([{"type": "message_start", "message": {"model": model, "usage": usage}}])


@both_backends[1]
async def test_the_result_is_made_from_the_traffic(stage):
    stage.play(ask(HAIKU, "auxiliary"), ask(effort="high"), ask(OPUS, "subagent"), ask())
    stage.stub.script(Text(), Text("", 200, 20, cached_tokens=1000), Text("", 300, 30))
    async with stage.session("observe") as session, session.stream("Go.") as turn:
        seen = [event async for event in turn if isinstance(event, ModelRequest)]
    result = turn.result
    assert [(e.role, e.model, e.answered_by, e.effort, e.status) for e in seen] == [
        ("side", HAIKU, HAIKU, None, 200),
        ("main", SONNET, SONNET, "high", 200),
        ("subagent", OPUS, OPUS, None, 200),
        ("main", SONNET, SONNET, None, 200),
    ]
    assert uses(result) == [(HAIKU, "side", 107), (SONNET, "main", 1327), (OPUS, "subagent", 330)]
    assert (result.usage.total_tokens, result.usage.cached_read_tokens) == (1764, 1000)
    assert (result.model, result.model_evidence, result.substituted) == (SONNET, "witnessed", False)
    assert {request.key for request in stage.stub.requests} == {KEY}


async def test_a_swap_by_the_server_is_a_substitution_and_a_snapshot_is_not(stage):
    stage.play(ask())
    stage.stub.script(answer_by(f"{SONNET}-20250929"), answer_by(HAIKU))
    async with stage.session("enforce", SONNET) as session:
        assert not (await session.prompt("Go.")).substituted
        async with session.stream("Go.") as turn:
            swaps = [event.model async for event in turn if isinstance(event, ModelSubstituted)]
    assert (turn.result.model, turn.result.substituted, swaps) == (HAIKU, True, [HAIKU])


async def test_failed_and_cancelled_turns_have_their_usage(stage):
    stage.play(ask(), ask())
    async with stage.session("observe") as session:
        stage.stub.script(Text(), HttpError(500))
        with raises("provider_error") as caught:
            await session.prompt("Go.")
        stage.play(ask(), {"say": "So far."}, {"do": "stall"})
        async with session.stream("Go.") as turn:
            async for event in turn:
                if event.kind == "text":
                    await session.cancel()
    assert turn.result.stop_reason == "cancelled"
    for result in (caught.value.partial, turn.result):
        assert (uses(result), result.model_evidence) == ([(SONNET, "main", 107)], "witnessed")


@both_backends[1]
async def test_a_request_between_turns_reaches_the_sessions_events_and_usage(stage, tmp_path):
    stage.play(ask(), {"reply": {}}, {"wait": "later"}, ask(OPUS, "subagent"))
    provider = stage.provider("observe")
    async with Bridge(state_dir=tmp_path / "state", providers=[provider]) as bridge:
        session = await bridge.create_session(provider, cwd=stage.cwd)
        result = await session.prompt("Go.")
        stage.fake.release("later")
        async for late in session.events():
            if isinstance(late, ModelRequest):
                break
        usage = session.usage
    assert uses(result) == [(SONNET, "main", 107)]
    assert (late.model, late.role, late.usage.total_tokens) == (OPUS, "subagent", 107)
    assert (usage.total_tokens, usage.incomplete) == (214, False)
    assert usage.cost == pytest.approx(result.usage.cost + late.usage.cost)
    async with Bridge(state_dir=tmp_path / "state", providers=[provider]) as bridge:
        assert (await bridge.open_session(session.id)).usage == usage


async def test_every_model_in_a_reply_is_counted_and_a_fallback_is_a_substitution(stage):
    def step(kind, tokens, **fields):
        return {"type": kind, "input_tokens": tokens, "output_tokens": 0} | fields

    def reply(*steps):
        counts = {"input_tokens": 1000, "output_tokens": 0, "iterations": steps}
        ending = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": counts}
        return Events([*answer_by(SONNET).events, ending])

    fallback = {"type": "fallback", "from": {"model": SONNET}, "to": {"model": HAIKU}}
    stage.play(ask())
    stage.stub.script(
        reply(
            step("compaction", 50), step("advisor_message", 200, model=OPUS), step("message", 1000)
        ),
        reply(step("message", 30, model=SONNET), step("fallback_message", 1000, model=HAIKU)),
        Events([*answer_by(SONNET).events, {"content_block": fallback}]),
    )
    async with stage.session("observe") as session:
        advised, fell_back, cut_off = [await session.prompt("Go.") for _ in range(3)]
    assert uses(advised) == [
        (SONNET, "main", 1000),
        (SONNET, "compaction", 50),
        (OPUS, "side", 200),
    ]
    assert (advised.usage.cost, advised.substituted) == (0.00415, False)  # at $3 and $5 a million
    assert uses(fell_back) == [(HAIKU, "main", 1000), (SONNET, "main", 30)]
    for result in (fell_back, cut_off):
        assert (result.model, result.substituted) == (HAIKU, True)


async def test_every_turn_has_a_cost_and_a_sum_that_lacks_one_says_so(stage):
    async with stage.session("observe") as session:
        stage.play(ask())
        first = (await session.prompt("Go.")).usage
        assert (first.cost, first.cost_estimated, first.incomplete) == (0.000405, True, False)
        await session.prompt("Go.", budget=Budget(cost=1))
        assert (session.usage.cost, session.usage.incomplete) == (0.00081, False)
        stage.play(ask(), ask("no-such-model", "subagent"))
        third = (await session.prompt("Go.")).usage
        assert (third.total_tokens, third.cost, third.incomplete) == (214, first.cost, True)
        stage.play(ask())
        assert not (await session.prompt("Go.")).usage.incomplete and session.usage.incomplete


async def test_a_repaired_turn_is_incomplete_if_either_prompt_is(stage):
    stage.fake.script(*({"times": 1, "steps": [ask(), {"say": text}]} for text in ("No.", "3")))
    stage.stub.script(answer_by(SONNET, input_tokens=50))
    async with stage.session("observe") as session:
        result = await session.prompt("Count.", output=int)
    assert (result.output, result.usage.total_tokens, result.usage.incomplete) == (3, 157, True)


async def test_the_last_main_reply_says_whether_the_answer_was_cut(stage):
    cut, fails = Text(cut=True), {"error": {"code": -32603, "message": "It broke."}}
    async with stage.session("observe") as session:
        for steps, replies, reason in [
            ([ask()], [cut], "max_tokens"),
            ([ask(), ask(HAIKU, "auxiliary")], [cut, Text()], "max_tokens"),
            ([ask(), {"say": "Half"}, fails], [cut], "max_tokens"),
            ([ask(), ask()], [cut, Text()], "end_turn"),
            ([ask(), ask(role="subagent")], [Text(), cut], "end_turn"),
        ]:
            stage.play(*steps)
            stage.stub.script(*replies)
            assert (await session.prompt("Go.")).stop_reason == reason


@pytest.mark.parametrize(
    "broken", ["apis.Messages.read", "prices.estimate", "call.is_another_model"]
)
async def test_a_fault_in_the_accounting_is_a_notice_and_the_turn_goes_on(
    stage, monkeypatch, broken
):
    def fail(*arguments):
        raise ZeroDivisionError(KEY)

    monkeypatch.setattr(f"acp_bridge._gateway.{broken}", fail)
    stage.play(ask(), {"say": "Done."})
    async with stage.session("observe") as session:
        result = await session.prompt("Go.")
    assert (result.text, result.stop_reason, result.usage.incomplete) == ("Done.", "end_turn", True)
    [notice] = result.notices
    assert "ZeroDivisionError" in notice.text and KEY not in notice.text


async def test_an_answer_that_went_round_is_a_warning_or_under_enforce_an_error(stage):
    stage.play(ask(HAIKU, "auxiliary"), {"say": "From elsewhere."})
    async with stage.session("observe") as session:
        result = await session.prompt("Go.")
    assert result.model_evidence == "observed" and "not witnessed" in result.notices[-1].text
    async with stage.session("enforce") as session:
        assert (await session.prompt("/context")).notices == ()  # it needs no model
        with raises("model_refused", "saw no request") as caught:
            await session.prompt("Go.")
        assert caught.value.partial.text == "From elsewhere." and not session.has_live_session


@both_backends[1]
async def test_enforce_keeps_other_models_in_and_follows_a_switch(stage):
    async with stage.session("enforce", allowed_models=["claude-fable-*"]) as session:
        stage.play(
            ask(HAIKU, "auxiliary"),
            ask(HAIKU, "compaction"),
            ask("claude-fable-5", "subagent"),
            ask(OPUS, "subagent", optional=True),
            ask(),
        )
        result = await session.prompt("Go.")
        assert stage.asked == [HAIKU, HAIKU, "claude-fable-5", SONNET]
        assert [n.text for n in result.notices if f'a sub-agent asked for "{OPUS}"' in n.text]

        stage.play(ask(OPUS))
        with raises("model_refused", 'chosen model is "sonnet"') as caught:
            await session.prompt("Go.")
        assert not caught.value.retryable and caught.value.partial.models == ()

        assert (await session.set_model("opus")).status == "applied"
        assert (await session.prompt("Go.")).model == OPUS
        stage.play(ask())
        with raises("model_refused"):
            await session.prompt("Go.")
    assert stage.asked[4:] == [OPUS] and len(stage.fake.starts) == 1


async def test_enforce_holds_the_main_conversation_to_its_effort(stage):
    async with stage.session("enforce") as session:
        await session.set_config_option("effort", "low")
        for effort in ("high", None):
            stage.play(ask(effort=effort))
            with raises("model_refused", 'chosen effort is "low"'):
                await session.prompt("Go.")
            assert not session.has_live_session  # It might never send the effort again.
        stage.play(ask(role="subagent", effort="high"), ask(effort="low"))
        await session.prompt("Go.")
    assert [request.effort for request in stage.stub.requests] == ["high", "low"]


async def test_with_no_model_chosen_sub_agents_are_held_to_the_providers_pick(stage):
    stage.play(ask(OPUS), ask(OPUS, "subagent"), ask(HAIKU, "subagent", optional=True))
    async with stage.session("enforce", None) as session:
        await session.prompt("Go.")
    assert stage.asked == [OPUS, OPUS]


async def test_an_agent_that_hides_a_refusal_or_retries_it_still_fails_the_turn(stage):
    refused = ask(OPUS, optional=True)
    async with stage.session("enforce") as session:
        for steps in ([refused, {"say": "All is well."}], [*[refused] * 4, {"do": "stall"}]):
            stage.play(*steps)
            with raises("model_refused"):
                await session.prompt("Go.")
    assert stage.asked == []


async def test_a_budget_of_tokens_is_checked_before_each_request_and_is_for_one_turn(stage):
    stage.play(*[ask(), {"tool": "Read"}] * 20)
    async with stage.session("observe") as session:
        with raises("budget_exceeded", "at 321, with a budget of 300 tokens") as caught:
            await session.prompt("Go.", budget=Budget(tokens=300))
        partial = caught.value.partial
        assert (partial.usage.total_tokens, len(partial.tool_calls), len(stage.asked)) == (
            321,
            3,
            3,
        )
        assert (await session.prompt("Go.")).usage.total_tokens == 20 * 107
        stage.play(ask())  # the last request may pass it
        assert (await session.prompt("Go.", budget=Budget(tokens=1))).stop_reason == "end_turn"


async def test_a_repair_is_stopped_at_the_callers_own_limit(stage):
    stage.fake.script({"times": 1, "steps": [ask(), {"say": "No."}]}, {"steps": [ask()] * 20})
    async with stage.session("observe") as session:
        with raises("budget_exceeded", "at 321, with a budget of 300 tokens") as caught:
            await session.prompt("Count.", output=int, budget=Budget(tokens=300))
    assert caught.value.data == {"budget": "tokens", "limit": 300, "used": 321}
    assert (caught.value.partial.usage.total_tokens, len(stage.asked)) == (321, 3)


async def test_a_title_over_the_budget_does_not_say_that_the_turn_was_stopped(stage):
    stage.play(ask(), ask(HAIKU, "auxiliary", optional=True), {"say": "Done."})
    async with stage.session("observe") as session:
        result = await session.prompt("Go.", budget=Budget(tokens=1))
    assert (result.stop_reason, [notice.text for notice in result.notices]) == (
        "end_turn",
        ["The gateway refused a request, as the turn's budget is used up."],
    )


async def test_a_budget_of_cost_goes_by_list_prices_and_says_so(stage):
    stage.play(*[ask()] * 20)
    stage.stub.script(*[Text("", 100_000, 10_000)] * 20)  # at $3 and $15 a million
    async with stage.session("observe") as session:
        with raises("budget_exceeded") as caught:
            await session.prompt("Go.", budget=Budget(cost=1))
        usage = caught.value.partial.usage
        assert (usage.cost, usage.currency, usage.cost_estimated) == (1.35, "USD", True)

        stage.play(ask("no-such-model"))
        with raises("unsupported", "no known price"):
            await session.prompt("Go.", budget=Budget(cost=1))
        await session.set_model("claude-unheard-of-9")
        with raises("unsupported", "no known price") as caught:
            await session.prompt("Go.", budget=Budget(cost=1))
        assert not caught.value.prompt_sent
    assert len(stage.asked) == 3


async def test_a_budget_stops_a_turn_whose_api_states_no_tokens(stage):
    stage.play(ask(), ask())
    stage.stub.script(answer_by(SONNET))
    async with stage.session("observe") as session:
        with raises("unsupported", "stated no token counts"):
            await session.prompt("Go.", budget=Budget(tokens=1000))
    assert len(stage.asked) == 1


async def test_a_key_from_around_process_stays_in_the_host_and_the_port_ends_with_the_process(
    stage,
):
    @asynccontextmanager
    async def fetch_key(launch):
        yield replace(launch, env={**launch.env, "ANTHROPIC_API_KEY": KEY})

    stage.play(ask())
    async with stage.session("observe", env={}, around_process=fetch_key) as session:
        await session.prompt(f"My key is {KEY}.")
        given = await run_sync(psutil.Process(stage.fake.starts[0].pid).environ)
        assert KEY not in json.dumps(given) + (await session.transcript())[0].text
        port = int(given["ANTHROPIC_BASE_URL"].split(":")[2])
        assert port in listening_ports()
        await session.suspend()
        assert port not in listening_ports()
    assert stage.stub.requests[0].key == KEY


@pytest.mark.parametrize("switch", ["CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX"])
async def test_a_set_up_that_cannot_be_fronted_starts_nothing(stage, switch):
    async with stage.session("observe", env={switch: "1"}) as session:
        with raises("unsupported", switch):
            await session.prompt("Go.")
    assert not stage.fake.starts


async def test_a_gateway_that_gets_no_port_names_the_limit(stage, monkeypatch):
    def no_descriptor(address):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(socket, "create_server", no_descriptor)
    async with stage.session("observe") as session:
        with raises("limit_exceeded", "ulimit"):
            await session.prompt("Go.")
