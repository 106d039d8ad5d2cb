"""Models, permissions, errors and usage mean the same on the four built-ins with no look-alike."""

import json
import shutil

import pytest

from acp_bridge._providers.bases import BASES
from conformance.real import ANSWER, files_holding, session_on
from fake_providers.stubs import HttpError, McpCall, Shell, Text, ToolCall, WriteFile
from tests.support import raises

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(300)]

MODELS = ("stub-a", "stub-b")


async def test_one_meaning(other_cli, tmp_path):
    async def count():
        rig.stub.script(Text(input_tokens=100, output_tokens=11))
        result = await session.prompt("Count.")
        assert (result.text, result.notices, result.substituted) == (ANSWER, (), False)
        [main] = [use for use in result.models if use.role == "main"]  # Opencode asks for a title.
        return main.usage.total_tokens

    async def fail(status, kind):
        rig.stub.script(HttpError(status, times=None))
        with raises(kind, f"{status}|Rate limit|told to answer") as caught:
            await session.prompt("Fail.")
        assert caught.value.partial.text == ""

    (home := tmp_path / "its-home").mkdir()
    with other_cli.rig(home=home) as rig:
        for settings in rig.home.glob(".*/settings.json"):  # they turn off retries
            shutil.copy(settings, home)
        async with session_on(rig) as session:
            assert (await session.set_model("stub-b")).status == "deferred"
            assert [await count(), await count()] == [111, 111]

            rig.stub.script(Shell(f"touch {rig.cwd}/ran"))
            [denied] = (await session.prompt("Run it.")).denied
            assert denied.tool_kind == "execute"
            assert not (rig.cwd / "ran").exists()

            await fail(400, "provider_error")
            assert await count() == 111  # in a new process
            await fail(429, "rate_limited")
            await fail(401, "auth_required")
        assert {(sent.model, sent.key) for sent in rig.stub.requests} == {("stub-b", rig.key)}
        assert any(path.is_dir() for path in home.iterdir())
        assert not files_holding(rig.key, rig.home, home)


async def test_the_gateway_fronts_it_and_its_tools_get_no_key(other_cli):
    with other_cli.rig(gateway="enforce") as rig:
        rig.stub.script(Shell(f"env > {rig.cwd}/variables"))
        async with session_on(rig, model="stub-b", permissions="all") as session:
            result = await session.prompt("Show your variables.")
        assert (result.text, result.model, result.model_evidence) == (ANSWER, "stub-b", "witnessed")
        assert {sent.key for sent in rig.stub.requests} == {rig.key}
        assert rig.key not in (rig.cwd / "variables").read_text()


@pytest.mark.parametrize("name", ["opencode", "kimi"])
async def test_a_host_tool_runs_by_default_and_a_command_cannot_pose_as_one(find_cli, name):
    def look_up(number: int) -> str:
        return f"walrus-{number}"

    tool = {"opencode": "acpbridge_look_up", "kimi": "mcp__acpbridge__look_up"}[name]
    with find_cli(name).rig() as rig:
        async with session_on(rig, tools=[look_up]) as session:
            rig.stub.script(McpCall("acpbridge", "look_up", {"number": 7}))
            assert not (await session.prompt("Look it up.")).denied
            assert "walrus-7" in rig.stub.turns[-1].text

            # For a path outside the folder, opencode asks a question of the kind `other`.
            for command in (f"{tool}; touch ran", f"{tool}; touch ran {rig.home}/ran"):
                arguments = {"command": command, "description": tool}
                rig.stub.script(ToolCall("bash" if name == "opencode" else "Bash", arguments))
                async with session.stream("Run it.") as turn:
                    answers = [e.granted async for e in turn if e.kind == "permission_decided"]
                assert answers == [False]
        assert not (rig.cwd / "ran").exists()


@pytest.mark.parametrize(
    ("in_repository", "mode", "config"),
    [
        (True, None, ""),
        (True, None, 'default_plan_mode = true\ndefault_permission_mode = "yolo"'),
        (False, None, "default_plan_mode = true"),
        (False, "plan", "default_plan_mode = true"),
    ],
)
async def test_kimi_resumes_in_its_mode(find_cli, in_repository, mode, config):
    with find_cli("kimi").rig() as rig:
        write(rig.home, {".kimi-code/config.toml": config})
        if in_repository:
            (rig.cwd / ".git").mkdir()
        async with session_on(rig, permissions=lambda request: False) as session:
            await session.set_config_option("mode", mode)
            await session.prompt("Remember the walrus.")
            for _ in range(2):
                await session.suspend()
                rig.stub.script(WriteFile(rig.cwd / "written"), Shell(f"touch {rig.cwd}/written"))
                result = await session.prompt("Write it.")
                assert [call.status for call in result.tool_calls] == ["failed", "failed"]
            current = (await session.offered()).option("mode").current
        assert current == ("plan" if in_repository or mode else "default")
        assert "Remember the walrus." in rig.stub.turns[-1].text
        assert not (rig.cwd / "written").exists()


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def opencode_settings(url, key):
    stub = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": url, "apiKey": key},
        "models": {model: {} for model in MODELS},
    }
    settings = {"$schema": "https://opencode.ai/config.json", "provider": {"stub": stub}}
    settings |= {"model": "stub/stub-a", "enabled_providers": ["stub"]}
    return ".config/opencode/opencode.json", json.dumps(settings)


def qwen_settings(url, key):
    listed = [{"id": model, "name": model, "envKey": "MINE", "baseUrl": url} for model in MODELS]
    settings = {"$version": 4, "env": {"MINE": key}, "modelProviders": {"openai": listed}}
    settings |= {"model": {"name": "stub-a"}, "security": {"auth": {"selectedType": "openai"}}}
    settings |= {"privacy": {"usageStatisticsEnabled": False}}
    return ".qwen/settings.json", json.dumps(settings)


def kimi_settings(url, key):
    lines = ['default_model = "stub-a"']
    lines += [f'providers.stub = {{ type = "openai", base_url = "{url}", api_key = "{key}" }}']
    entry = 'models.{0} = {{ provider = "stub", model = "{0}", max_context_size = 200000 }}'
    return ".kimi-code/config.toml", "\n".join([*lines, *map(entry.format, MODELS)])


@pytest.mark.parametrize(
    ("name", "settings"),
    [("opencode", opencode_settings), ("qwen", qwen_settings), ("kimi", kimi_settings)],
)
async def test_on_the_users_own_models_in_a_repository(find_cli, name, settings):
    profile = BASES[name]
    unset = dict.fromkeys([profile.base_url_variable, *profile.key_variables, "OPENAI_MODEL"])
    with find_cli(name).rig(env=unset) as rig:
        path, text = settings(rig.stub.url, rig.key)
        (rig.home / path).parent.mkdir(parents=True, exist_ok=True)
        (rig.home / path).write_text(text)
        (rig.cwd / ".git").mkdir()
        async with session_on(rig) as session:
            await session.prompt("On its default.")
            with raises("unknown_model"):
                await session.set_model("stub-z")
            [listed] = [id_ for id_ in (await session.offered()).models if "stub-b" in id_]
            await session.set_model(listed)
            rig.stub.script(WriteFile(rig.cwd / "written"))
            result = await session.prompt("Write it.")
        assert [turn.model for turn in rig.stub.turns][:2] == list(MODELS)
        assert not result.substituted
        assert [call.status for call in result.tool_calls] == ["failed"]
        assert not (rig.cwd / "written").exists()
        assert (rig.home / path).read_text() == text
