"""Where `gateway="auto"` stands in front of an agent, and what it lets through."""

import json
from dataclasses import replace

import pytest

from acp_bridge import Provider
from acp_bridge._providers.claude.routing import ClaudeRouting
from acp_bridge._providers.launch import plan_launch
from acp_bridge._runner.gateway import through_gateway
from acp_bridge._transport.watchdog import Watchdog
from tests.gateway.support import KEY, MAIN, TURN, api, front

pytestmark = pytest.mark.anyio

URL = "https://proxy.example/v1"
CLAUDE, OPENAI = {"ANTHROPIC_API_KEY": KEY}, {"OPENAI_API_KEY": KEY}
TOOLS = {"tools": [{"name": "Agent", "input_schema": {}}]}


async def planned(tmp_path, name, env, **fields):
    """No process is started, and so no address is ever called."""
    env = {"HOME": str(tmp_path), "ACP_BRIDGE_CACHE_DIR": str(tmp_path / "cache"), **env}
    provider = Provider(**{"name": name, "command": ["true"], "env": env} | fields)
    (tmp_path / "project").mkdir(exist_ok=True)
    options = {"may_install": False, "watchdog": Watchdog(), "report": print}
    return await plan_launch(provider, str(tmp_path / "project"), None, model="m", **options)


@pytest.mark.parametrize(
    ("name", "env", "fields", "is_on"),
    [
        ("claude", CLAUDE, {"base_url": URL}, True),
        ("claude", {}, {"base_url": URL}, True),
        ("claude", CLAUDE, {}, False),
        ("claude", CLAUDE, {"base_url": "https://api.anthropic.com/"}, False),
        ("claude", CLAUDE | {"CLAUDE_CODE_USE_BEDROCK": "1"}, {}, False),
        ("claude", {}, {"base_url": URL, "auth_method": "login"}, False),
        ("claude", CLAUDE | {"NODE_TLS_REJECT_UNAUTHORIZED": "0"}, {"base_url": URL}, False),
        ("fake-claude", CLAUDE, {"base_url": URL, "command": None}, False),
        ("codex", OPENAI, {}, True),
        ("codex", OPENAI, {"base_url": "https://mine.openai.azure.com/openai/v1"}, False),
        ("codex", OPENAI | {"ALL_PROXY": "socks5://proxy.example"}, {}, False),
        ("codex", OPENAI | dict.fromkeys(["ALL_PROXY", "https_proxy"], URL), {}, True),
        ("codex", {"OPENAI_API_KEY": None}, {}, False),
        ("gemini", {"GEMINI_API_KEY": KEY}, {}, True),
        ("gemini", {"GEMINI_API_KEY": None}, {"auth_method": "login"}, False),
        ("opencode", {"OPENCODE_API_KEY": KEY}, {"base_url": URL}, True),
        ("opencode", {"OPENCODE_API_KEY": KEY}, {}, False),
        ("qwen", OPENAI, {"base_url": URL}, True),
        ("qwen", OPENAI, {"base_url": "https://dashscope.aliyuncs.com/compatible-mode/v1"}, True),
        ("qwen", OPENAI, {"base_url": "https://api.deepseek.com/v1"}, False),
        ("added", OPENAI, {}, False),
    ],
)
async def test_it_is_on_where_the_key_and_the_address_are_ours(tmp_path, name, env, fields, is_on):
    plan, events = await planned(tmp_path, name, env, **fields), []
    async with through_gateway(plan, events.append, 2**20) as (led, monitor):
        assert (monitor is not None, events) == (is_on, [])
        assert KEY not in json.dumps(led.launch.env) if is_on else led is plan


@pytest.mark.parametrize(
    ("name", "file", "text"),
    [
        ("codex", ".codex/.env", "export HTTPS_PROXY=http://proxy.example"),
        ("qwen", ".qwen/.env", "https_proxy = http://proxy.example"),
        ("qwen", ".qwen/settings.json", '{"proxy": "http://proxy.example"}'),
    ],
)
async def test_it_is_off_where_the_agent_has_a_proxy_of_its_own(tmp_path, name, file, text):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text(text)
    plan = await planned(tmp_path, name, OPENAI, base_url=URL)
    async with through_gateway(plan, print, 2**20) as (_, monitor):
        assert monitor is None


async def test_it_is_off_behind_a_program_that_was_put_in_front(tmp_path):
    plan = replace(await planned(tmp_path, "codex", OPENAI), is_wrapped=True)
    async with through_gateway(plan, print, 2**20) as (_, monitor):
        assert monitor is None


async def test_a_set_up_that_only_the_gateway_minds_runs_without_it_and_says_so(tmp_path):
    plan = await planned(tmp_path, "codex", OPENAI | {"NODE_EXTRA_CA_CERTS": "gone.pem"})
    events = []
    async with through_gateway(plan, events.append, 2**20) as (led, monitor):
        assert (led, monitor) == (plan, None)
    [notice] = events
    assert "without the gateway" in notice.text and "NODE_EXTRA_CA_CERTS" in notice.text


async def test_a_key_that_is_meant_for_the_tools_stays_whole(tmp_path):
    plan = await planned(tmp_path, "codex", OPENAI, inherit_env=["OPENAI_API_KEY"])
    async with through_gateway(plan, print, 2**20) as (led, monitor):
        assert monitor and led.launch.env["OPENAI_API_KEY"] == KEY


async def test_so_does_a_copy_of_the_key_that_is_meant_for_them(tmp_path):
    plan = await planned(tmp_path, "codex", OPENAI | {"MINE": KEY}, inherit_env=["MINE"])
    async with through_gateway(plan, print, 2**20) as (led, _):
        assert led.launch.env["MINE"] == KEY != led.launch.env["OPENAI_API_KEY"]


async def test_qwen_takes_the_gateway_for_dashscope_if_that_is_behind_it(tmp_path):
    url = "https://dashscope-intl.aliyuncs.com/compatible-mode/v1"
    plan = await planned(tmp_path, "qwen", OPENAI, base_url=url)
    async with through_gateway(plan, print, 2**20) as (led, _):
        env = led.launch.env
        assert env["DASHSCOPE_PROXY_BASE_URL"] == env["OPENAI_BASE_URL"] != url


async def test_only_a_readable_main_request_is_held_to_the_choice():
    other = TURN | TOOLS | {"model": "claude-opus-5-5"}
    async with api(b"{}") as (url, seen), front(url, gateway="auto") as f:
        f.monitor.rule.hold_to("sonnet", None, ClaudeRouting().same_model)
        assert (await f.post(body=other)).status_code == 402
        assert seen == []
        await f.post(body=other, headers={"x-claude-code-request-class": "subagent"})
        await f.post(body=TURN | {"tools": [{"name": "advisor", "model": "claude-opus-5-5"}]})
        await f.client.post("/v1/messages", content=b"\xff", headers=MAIN)
    assert len(seen) == 3
    assert [request.refused for request in f.requests] == [True, False, False, False]


async def test_enforce_holds_a_tools_model_to_the_choice_too():
    async with api(b"{}") as (url, seen), front(url, gateway="enforce") as f:
        f.monitor.rule.hold_to("sonnet", None, ClaudeRouting().same_model)
        reply = await f.post(body=TURN | {"tools": [{"name": "advisor", "model": "claude-opus-5"}]})
    assert "a tool asked for" in reply.text and seen == []


async def test_a_tool_with_a_key_of_its_own_passes_unread_and_without_ours():
    async with api(b"{}") as (url, seen), front(f"{url}/base", gateway="auto") as f:
        own = MAIN | {"x-api-key": "its-own"}
        assert (await f.post(headers=own)).status_code == 200
        bare = f.client.base_url.copy_with(path="/base/v1/messages")
        assert (await f.post(bare, headers=own)).status_code == 401
    assert [(r.target, r.headers["x-api-key"]) for r in seen] == [("/base/v1/messages", "its-own")]
    assert f.events == []


async def test_only_a_token_admits_where_the_address_holds_a_secret():
    async with api(b"{}") as (url, seen), front(f"{url}?code=secret", gateway="auto") as f:
        assert (await f.post(headers={"x-api-key": "its-own"})).status_code == 401
        assert (await f.post()).status_code == 200
    assert len(seen) == 1


@pytest.mark.parametrize(("gateway", "no_proxy"), [("auto", None), ("observe", "x, 127.0.0.0/8")])
async def test_an_address_that_an_agent_may_call_directly_is_not_sent_to_a_proxy(gateway, no_proxy):
    async with api(b"{}") as (url, seen), api(b"{}") as (proxy, proxied):
        env = {"HTTP_PROXY": proxy, "NO_PROXY": no_proxy}
        async with front(url, env, gateway=gateway) as f:
            await f.post()
    assert (len(seen), proxied) == (1, [])
