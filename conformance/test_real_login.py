"""Keys, logins and homes: each works headless, and the user's files stay as they were."""

import base64
import json
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime

import anyio
import pytest

from acp_bridge import Provider
from acp_bridge.testing._rig import DUMMY_KEY
from conformance.real import ANSWER, KEY_VARIABLE, files_holding, processes_in, session_on
from conformance.real_google import google_login
from fake_providers.stubs import HttpError, Shell
from tests.support import raises

pytestmark = pytest.mark.anyio

TOKEN = "token-of-the-login"
NEVER = 4102444800  # in seconds
QUIET = {"privacy": {"usageStatisticsEnabled": False}}
WITH_GOOGLE = QUIET | {"security": {"auth": {"selectedType": "oauth-personal"}}}
CLAUDE_LOGIN = {"accessToken": TOKEN, "expiresAt": NEVER * 1000, "scopes": ["user:inference"]}
GOOGLE_LOGIN = {"access_token": TOKEN, "refresh_token": "r", "expiry_date": NEVER * 1000}
# What a user who has logged in has in the home.
FILES = {
    "claude": {
        ".claude/settings.json": '{"model": "haiku"}',
        ".claude/.credentials.json": json.dumps({"claudeAiOauth": CLAUDE_LOGIN}),
    },
    "codex": {
        ".codex/config.toml": '# Mine.\nmodel = "gpt-5.5"\n',
        ".codex/auth.json": json.dumps({"auth_mode": "apikey", "OPENAI_API_KEY": TOKEN}),
    },
    "gemini": {
        ".gemini/settings.json": "// Mine.\n" + json.dumps(WITH_GOOGLE),
        ".gemini/oauth_creds.json": json.dumps(GOOGLE_LOGIN),
    },
}
OFFLINE = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}


def write(home, files):
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)


def read(home, files):
    return {name: (home / name).read_text() for name in files}


def changed(provider, env=(), **fields):
    return Provider(**dict(provider) | fields | {"env": {**provider.env, **dict(env)}})


def with_the_hosts_address(rig, monkeypatch):
    """The stub as the user's own address, which gets the login, in place of the caller's."""
    env = dict(rig.provider.env)
    [variable] = [name for name in env if name.endswith("_BASE_URL") and env[name]]
    monkeypatch.setenv(variable, env.pop(variable))
    return rig.provider.model_copy(update={"env": env})


@pytest.fixture
def google(tmp_path, find_cli):
    """Gemini's login service, and a dead end for whatever else a logged-in CLI would call."""
    find_cli("gemini")  # where the CLIs are missing, openssl may be too
    with google_login(tmp_path, TOKEN) as mock:
        yield mock


async def test_a_key_beats_the_login_and_leaves_no_trace(cli, google):
    with cli.rig(env=google.env) as rig:
        write(rig.home, FILES[cli.name])
        async with session_on(rig, permissions="all") as session:
            rig.stub.script(Shell("touch notes.txt"))
            await session.prompt("Take notes.")
            assert files_holding(DUMMY_KEY, rig.home) == []  # codex 2.13 tidies up as it leaves
            await session.suspend()
            await session.prompt("Thanks.")
        assert {request.key for request in rig.stub.turns} == {rig.key}
        assert (rig.cwd / "notes.txt").exists()
        assert read(rig.home, FILES[cli.name]) == FILES[cli.name]
        assert files_holding("Take notes.", rig.home)
        assert files_holding(DUMMY_KEY, rig.home.parent) == []  # home, cache and TMPDIR


@pytest.mark.parametrize("name", ["claude", "codex"])
@pytest.mark.parametrize("how", ["no key", "auth_method"])
async def test_a_login_works_headless(find_cli, google, monkeypatch, name, how):
    env = google.env | OFFLINE | ({KEY_VARIABLE[name]: None} if how == "no key" else {})
    with find_cli(name).rig(env=env, auth_method=None if how == "no key" else "login") as rig:
        write(rig.home, FILES[name])
        provider = with_the_hosts_address(rig, monkeypatch) if how == "no key" else rig.provider
        async with session_on(rig, provider) as session:
            assert (await session.prompt("hi")).text == ANSWER
        assert [turn.key for turn in rig.stub.turns] == [TOKEN]
        assert read(rig.home, FILES[name]) == FILES[name]


async def test_a_chatgpt_login_works_headless(find_cli, google, monkeypatch):
    claims = {"exp": NEVER, "https://api.openai.com/auth": {"chatgpt_account_id": "account"}}
    token = f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().strip('=')}.x"
    tokens = {"id_token": token, "access_token": token, "refresh_token": "r", "account_id": "a"}
    login = {"tokens": tokens, "last_refresh": datetime.now(UTC).isoformat()}
    with find_cli("codex").rig(env=google.env | {"OPENAI_API_KEY": None}) as rig:
        files = {
            ".codex/auth.json": json.dumps(login),
            ".codex/config.toml": f'chatgpt_base_url = "{rig.stub.url}"\n',
        }
        write(rig.home, files)
        async with session_on(rig, with_the_hosts_address(rig, monkeypatch)) as session:
            assert (await session.prompt("hi")).text == ANSWER
        assert [turn.key for turn in rig.stub.turns] == [token]
        assert read(rig.home, files) == files


@pytest.mark.parametrize("version", ["gemini-0.72", "gemini-0.47"])
async def test_a_google_login_works_headless_until_it_dies(find_cli, google, version):
    with find_cli(version).rig(env=google.env) as rig:
        write(rig.home, FILES["gemini"])
        keyless = changed(rig.provider, {"GEMINI_API_KEY": None})
        for provider in (keyless, changed(rig.provider, auth_method="login")):
            async with session_on(rig, provider, model="gemini-2.5-pro") as session:
                assert (await session.prompt("hi")).text == "Hello from Google."
        assert read(rig.home, FILES["gemini"]) == FILES["gemini"]

        google.token = "a newer one"
        async with session_on(rig, keyless) as session:
            with raises("auth_required", "run `gemini`"):
                await session.prompt("hi")
            assert processes_in(rig) == []
        assert rig.stub.turns == []


def with_default_retries(cli, rig):
    if cli.name == "gemini":
        write(rig.home, {".gemini/settings.json": json.dumps(QUIET)})
    config = json.loads(rig.provider.env.get("CODEX_CONFIG") or "{}")
    config.pop("model_providers", None)
    env = {"CLAUDE_CODE_MAX_RETRIES": None, "CODEX_CONFIG": json.dumps(config)}
    return changed(rig.provider, env)


async def test_missing_and_bad_keys_are_refused_without_waiting_out_the_retries(current_cli):
    variable = KEY_VARIABLE[current_cli.name]
    with current_cli.rig() as rig:
        provider = with_default_retries(current_cli, rig)
        rig.stub.script(HttpError(401, times=None))
        for key in (None, "a-bad-key-0123456789"):
            async with session_on(rig, changed(provider, {variable: key})) as session:
                # claude's own retries take three minutes.
                with anyio.fail_after(60), raises("auth_required", variable) as caught:
                    await session.prompt("hi")
                assert processes_in(rig) == []
        assert rig.stub.turns[-1].key == key
        assert key not in str(caught.value)


async def test_home_base_url_and_a_key_from_around_process_work_together(current_cli, tmp_path):
    variable, starts = KEY_VARIABLE[current_cli.name], []

    @asynccontextmanager
    async def fetch_key(launch):
        starts.append(key := f"key-for-start-{len(starts)}")
        yield replace(launch, env={**launch.env, variable: key})

    home = tmp_path / "not" / "yet" / "there"
    if current_cli.name == "gemini":
        write(home, {".gemini/settings.json": json.dumps(QUIET)})
    with current_cli.rig(env={variable: None}) as rig, type(rig.stub)() as other:
        before = set(rig.home.rglob("*"))
        provider = changed(
            rig.provider,
            home=home,
            base_url=other.url,
            auth_method="api-key",
            around_process=fetch_key,
        )
        async with session_on(rig, provider) as session:
            await session.prompt("Remember the walrus.")
            await session.suspend()
            await session.prompt("Which was it?")
        assert [turn.key for turn in other.turns] == starts == [f"key-for-start-{n}" for n in "01"]
        assert "walrus" in other.turns[-1].text
        assert rig.stub.requests == []
        assert files_holding("walrus", home)
        assert {path for path in rig.home.rglob("*") if path.is_file()} <= before
        assert files_holding("key-for-start", home, rig.home.parent) == []


async def test_codex_says_why_it_will_not_resume_without_the_key_that_it_began_with(find_cli):
    env = {"OPENAI_API_KEY": None, "OPENAI_BASE_URL": None}
    with find_cli("codex").rig(env=env) as rig:
        mine = f'name = "Mine"\nbase_url = "{rig.stub.url}"\n'
        config = f'model_provider = "mine"\n[model_providers.mine]\n{mine}'
        write(rig.home, {".codex/config.toml": config})
        with_key = changed(rig.provider, {"OPENAI_API_KEY": DUMMY_KEY}, base_url=rig.stub.url)
        async with session_on(rig, with_key) as session:
            await session.prompt("Remember the walrus.")
            its_id = session.snapshot().provider_session_id
        async with session_on(rig, adopt=its_id) as session:
            with raises("conversation_lost", "only as it began"):
                await session.prompt("Which was it?")
        async with session_on(rig, with_key, adopt=its_id) as session:
            await session.prompt("Which was it?")
        assert ["walrus" in turn.text for turn in rig.stub.turns] == [True, True]
