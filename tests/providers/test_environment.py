"""Which of the host's keys and variables reach a child."""

from contextlib import asynccontextmanager
from dataclasses import replace
from hashlib import sha256

import pytest

from fake_providers import Fake
from tests.support import provider_for

pytestmark = pytest.mark.anyio


@pytest.fixture
def started(bridge, cwd, tmp_path, monkeypatch):
    """`started(base, host, **fields)` is those variables of `host` that the child got unchanged."""

    async def start(base, host, **fields):
        for name, value in host.items():
            monkeypatch.setenv(name, value)
        fake = Fake(tmp_path / base, f"fake-{base}")
        provider = provider_for(fake, base=base, home=tmp_path / "home", **fields)
        await (await bridge.create_session(provider, cwd=cwd)).start()
        seen = fake.starts[-1].env
        return {n for n, value in host.items() if seen.get(n) == sha256(value.encode()).hexdigest()}

    return start


@pytest.mark.parametrize("way", ["env", "around_process"])
@pytest.mark.parametrize(
    ("base", "given", "hosts"),
    [
        ("codex", "OPENAI_API_KEY", "CODEX_API_KEY"),
        ("claude", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        ("claude", "CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_API_KEY"),
        ("gemini", "GEMINI_API_KEY", "GOOGLE_API_KEY"),
    ],
)
async def test_a_key_that_the_caller_gives_is_the_only_one(started, base, given, hosts, way):
    @asynccontextmanager
    async def with_key(launch):
        yield replace(launch, env={**launch.env, given: "the-callers"})

    how = {"env": {given: "the-callers"}, "around_process": with_key}[way]
    assert await started(base, {hosts: "the-hosts"}, **{way: how}) == set()


async def test_the_hosts_key_stays_when_the_caller_gives_none(started):
    @asynccontextmanager
    async def unchanged(launch):
        yield launch

    env = {"GOOGLE_APPLICATION_CREDENTIALS": "/a/file", "GOOGLE_API_KEY": ""}
    host = {"GEMINI_API_KEY": "the-hosts"}
    assert await started("gemini", host, env=env, around_process=unchanged) == {"GEMINI_API_KEY"}


async def test_variables_that_restrict_a_cli_or_let_it_connect_are_passed(started):
    passed = {"DO_NOT_TRACK", "NIX_SSL_CERT_FILE", "NODE_USE_SYSTEM_CA"}
    host = dict.fromkeys([*passed, "NODE_TLS_REJECT_UNAUTHORIZED", "NODE_OPTIONS"], "1")
    assert await started("codex", host) == passed


@pytest.mark.parametrize(
    ("hosts", "env", "is_on"),
    [
        ("1", {}, True),
        ("0", {}, False),
        ("0", {"CLAUDE_CODE_USE_VERTEX": "true"}, True),
        ("1", {"CLAUDE_CODE_USE_VERTEX": None}, False),
    ],
)
async def test_a_switch_brings_its_variables_only_while_it_is_on(started, hosts, env, is_on):
    host = {"CLAUDE_CODE_USE_VERTEX": hosts, "CLOUD_ML_REGION": "europe-west1", "AWS_REGION": "x"}
    passed = await started("claude", host, env=env)
    assert ("CLOUD_ML_REGION" in passed, "AWS_REGION" in passed) == (is_on, False)


@pytest.mark.parametrize(
    ("cloud", "own"), [("BEDROCK", "AWS_REGION"), ("FOUNDRY", "AZURE_CLIENT_ID")]
)
async def test_each_cloud_gets_its_own_variables(started, cloud, own):
    names = {"AWS_REGION", "AZURE_CLIENT_ID", "CLOUD_ML_REGION"}
    passed = await started("claude", dict.fromkeys([f"CLAUDE_CODE_USE_{cloud}", *names], "1"))
    assert names.intersection(passed) == {own}
