"""The real CLIs behind the gateway: the usual path, keys, logins, refusals and budgets."""

import base64
import json
import os
import sys
from datetime import UTC, datetime

import anyio
import pytest

from acp_bridge import Budget
from conformance.real import (
    ANSWER,
    KEY_VARIABLE,
    cancelled_turn,
    files_holding,
    models_of,
    session_on,
)
from conformance.real_google import google_login
from conformance.test_real_login import (
    FILES,
    NEVER,
    OFFLINE,
    TOKEN,
    changed,
    with_default_retries,
    with_the_hosts_address,
    write,
)
from conformance.versions import CACHE
from fake_providers.stubs import Shell, Text
from tests.gateway.support import behind_tls, tunnelling_proxy
from tests.support import raises

pytestmark = pytest.mark.anyio

THREE = pytest.mark.parametrize("name", ["claude", "codex", "gemini"])


async def test_a_first_turn_a_switch_a_refusal_and_a_resume(cli):
    """The refusal is a budget's, so that every version meets one, with its own retries on."""
    (first, first_id), (second, second_id) = models_of(cli)
    with cli.rig(gateway="enforce") as rig:
        provider = with_default_retries(cli, rig)
        async with session_on(rig, provider, model=first, permissions="all") as session:
            results = [await session.prompt("Remember the walrus.")]
            assert (await session.set_model(second)).status == "applied"
            results.append(await session.prompt("Go on."))

            rig.stub.script(Shell("true"))
            with raises("budget_exceeded"):
                async with session.stream("Run it.", budget=Budget(tokens=1)) as turn:
                    refused = []
                    async for event in turn:
                        refused += [event] * (event.kind == "model_request" and event.refused)
            assert len([event for event in refused if event.role == "main"]) == 1
            results.append(await session.prompt("Go on."))
            await session.suspend()
            results.append(await session.prompt("What was it?"))
        assert "walrus" in rig.stub.turns[-1].text
        assert {request.key for request in rig.stub.requests} == {rig.key}
        assert all(r.model.startswith((first_id, second_id)) for r in rig.stub.requests)
    for result, model in zip(results, [first_id, *[second_id] * 3], strict=True):
        assert result.model.startswith(model) and result.model_evidence == "witnessed"
        assert (result.text, result.substituted) == (ANSWER, False)
        assert [use.usage.total_tokens for use in result.models if use.role == "main"] == [107]


async def test_the_other_agents_are_witnessed_and_stop_at_a_budget(other_cli):
    with other_cli.rig(gateway="enforce") as rig:
        async with session_on(rig, model="stub-b", permissions="all") as session:
            rig.stub.script(Shell("env > env.txt"), *[Shell("true")] * 20)
            with raises("budget_exceeded") as caught:
                await session.prompt("Loop.", budget=Budget(tokens=300))
            assert caught.value.partial.usage.total_tokens == 107 * len(rig.stub.requests)
            rig.stub.script()
            result = await session.prompt("Go on.")
        assert (result.model, result.model_evidence, result.text) == ("stub-b", "witnessed", ANSWER)
        assert {request.key for request in rig.stub.requests} == {rig.key}
        assert (rig.cwd / "env.txt").exists() and files_holding(rig.key, rig.home.parent) == []


@THREE
async def test_a_loop_stops_at_each_budget_and_no_tool_or_file_finds_the_key(find_cli, name):
    cli = find_cli(name)
    model, model_id = models_of(cli)[0]
    loop = [Shell(f"touch {n}.txt") for n in range(20)]
    with cli.rig(gateway="observe") as rig:
        async with session_on(rig, model=model, permissions="all") as session:
            # The CLI's own variables too, which the bridge otherwise takes from its tools.
            parents = "for p in /proc/[0-9]*; do [ $p/cwd -ef . ] && cat $p/environ; done"
            rig.stub.script(Shell(f"env > env.txt; {parents} > parents.txt"))
            await session.prompt("Look around.")
            assert "PATH=" in (rig.cwd / "env.txt").read_text()
            assert "gateway-" in (rig.cwd / "parents.txt").read_text()

            for budget, requests in [
                (Budget(tokens=300), 3),
                (Budget(cost=1e-6), 1),
                (Budget(tool_calls=4), 5),
            ]:
                rig.stub.script(*loop)
                before = len(rig.stub.turns)
                with raises("budget_exceeded") as caught:
                    await session.prompt("Loop.", budget=budget)
                partial, sent = caught.value.partial, len(rig.stub.turns) - before
                assert sent == requests and partial.usage.total_tokens == 107 * sent
                assert partial.usage.cost_estimated and "402" not in partial.text

            cancelled = await cancelled_turn(rig, session)
            assert cancelled.model.startswith(model_id) and cancelled.usage.total_tokens is None
            assert (await session.prompt("Go on.")).text == ANSWER
            assert files_holding(rig.key, rig.home.parent) == []
        assert files_holding(rig.key, rig.home.parent) == []  # home, cache, project and TMPDIR


@THREE
async def test_a_loop_stops_at_a_budget_of_tool_calls_without_the_gateway(find_cli, name):
    with find_cli(name).rig() as rig:
        rig.stub.script(*[Shell(f"touch {n}.txt") for n in range(20)])
        async with session_on(rig, permissions="all") as session:
            with raises("budget_exceeded") as caught:
                await session.prompt("Loop.", budget=Budget(tool_calls=3))
        assert sorted(path.name for path in rig.cwd.glob("*.txt")) == ["0.txt", "1.txt", "2.txt"]
        assert len(caught.value.partial.tool_calls) in (3, 4)


@pytest.mark.parametrize("version", ["claude-0.101", "claude-0.63", "claude-0.117.1"])
async def test_claude_keeps_a_budget_of_cost_by_itself(find_cli, version):
    """Earlier turns do not count, and the cap is for one turn."""
    dear = Text("", 100_000, 10)
    # The cap goes by its own prices, which on 0.63 are not those that the gateway reports.
    with find_cli(version).rig(gateway="off" if version == "claude-0.63" else "auto") as rig:
        async with session_on(rig, model="sonnet", permissions="all") as session:
            rig.stub.script(*[Shell("true", after=dear)] * 2, Text())
            each = (await session.prompt("Remember the walrus.")).usage.cost / 2
            rig.stub.script(*[Shell("true", after=dear)] * 20)
            with raises("budget_exceeded") as caught:
                await session.prompt("Loop.", budget=Budget(cost=each * 2.5))
            usage = caught.value.partial.usage
            assert len(rig.stub.turns) == 6
            assert usage.total_tokens == 300_030 or (version == "claude-0.63" and usage.incomplete)
            assert usage.cost == pytest.approx(3 * each, rel=0.01)
            rig.stub.script(*[Shell("true", after=dear)] * 3)
            assert (await session.prompt("Go on.")).stop_reason == "end_turn"
        assert "walrus" in rig.stub.turns[-1].text


@THREE
async def test_https_behind_the_users_proxy(find_cli, name, tmp_path):
    cli = find_cli(name)
    with cli.rig(gateway="enforce") as rig:
        async with (
            behind_tls(rig.stub.url, tmp_path) as url,
            tunnelling_proxy(url) as (proxy, asked),
        ):
            env = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://{proxy}")
            env |= OFFLINE | {"NODE_EXTRA_CA_CERTS": str(tmp_path / "ca.pem")}
            async with session_on(rig, changed(rig.provider, env, base_url=url)) as session:
                assert (await session.prompt("hi")).model_evidence == "witnessed"
        assert rig.stub.turns[0].key == rig.key
        assert any(head.startswith(f"CONNECT {url.split('/')[2]}") for head in asked)


@THREE
async def test_a_login_passes_through(find_cli, name, tmp_path, monkeypatch):
    cli, files, token = find_cli(name), FILES[name], TOKEN
    with (
        google_login(tmp_path, TOKEN) as google,
        cli.rig(gateway="enforce", env=google.env | OFFLINE | {KEY_VARIABLE[name]: None}) as rig,
    ):
        if name == "codex":
            claims = {"exp": NEVER, "https://api.openai.com/auth": {"chatgpt_account_id": "a"}}
            token = f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode()}.x"
            token = token.replace("=", "")
            tokens = {"id_token": token, "access_token": token, "refresh_token": "r"}
            login = {"tokens": tokens, "last_refresh": datetime.now(UTC).isoformat()}
            files = {
                ".codex/auth.json": json.dumps(login),
                ".codex/config.toml": f'chatgpt_base_url = "{rig.stub.url}"\n',
            }
        write(rig.home, files)
        model, model_id = models_of(cli)[0]
        provider = with_the_hosts_address(rig, monkeypatch)
        async with session_on(rig, provider, model=model) as session:
            result = await session.prompt("hi")
        assert result.model.startswith(model_id) and result.model_evidence == "witnessed"
        if name == "gemini":
            assert result.text == "Hello from Google."
        else:
            assert [turn.key for turn in rig.stub.turns] == [token]


@pytest.mark.parametrize("version", ["codex-2.13", "codex-1.10", "codex-2.14.1"])
async def test_codex_keeps_the_users_own_model_provider(find_cli, version):
    env = {"OPENAI_API_KEY": None, "OPENAI_BASE_URL": None, "MY_KEY": "my-own-key-0123456789"}
    with find_cli(version).rig(gateway="enforce", env=env) as rig:
        mine = f'name = "Mine"\nbase_url = "{rig.stub.url}"\nenv_key = "MY_KEY"\n'
        config = f'model_provider = "mine"\n[model_providers.mine]\n{mine}'
        write(rig.home, {".codex/config.toml": config})
        async with session_on(rig) as session:
            assert (await session.prompt("hi")).model_evidence == "witnessed"
        assert [turn.key for turn in rig.stub.turns] == [env["MY_KEY"]]


async def test_claudes_settings_do_not_lead_round_the_gateway_or_past_the_choice(find_cli):
    cli = find_cli("claude")
    with (
        cli.rig(gateway="enforce", env={"ANTHROPIC_BASE_URL": None}) as rig,
        type(rig.stub)() as proxy,
    ):
        env = {"ANTHROPIC_BASE_URL": rig.stub.url, "NO_PROXY": "example.test"}
        env |= {"HTTP_PROXY": proxy.url, "no_proxy": rig.stub.url.split("/")[2]}
        write(rig.home, {".claude/settings.json": json.dumps({"env": env | OFFLINE})})
        async with session_on(rig, model="haiku") as session:
            assert (await session.prompt("hi")).model_evidence == "witnessed"
            await session.set_config_option("mode", "plan")  # in which Haiku gives way to Sonnet
            with raises("model_refused", "claude-sonnet"):
                await session.prompt("Plan it.")
            await session.set_config_option("mode", "default")
            assert (await session.prompt("Go on.")).text == ANSWER
        assert {request.model[:12] for request in rig.stub.requests} == {"claude-haiku"}
        assert proxy.requests == []


@THREE
async def test_verify_goes_through_the_gateway(find_cli, name):
    find_cli(name)
    command = [sys.executable, "-m", "acp_bridge", "verify", "--gateway", name, "--json"]
    env = os.environ | {"ACP_BRIDGE_CACHE_DIR": str(CACHE)}
    done = await anyio.run_process([*command, "--scenario", "API errors"], env=env, check=False)
    assert json.loads(done.stdout.splitlines()[-1])["outcomes"] == {"pass": 1}, done.stdout
