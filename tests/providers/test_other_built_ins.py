"""How opencode, copilot, qwen and kimi are launched. None of their CLIs is needed."""

import json
import os
from hashlib import sha256

import anyio
import pytest

from acp_bridge import Bridge, Provider
from acp_bridge._providers.bases import BASES
from acp_bridge._providers.install import installed
from acp_bridge._providers.launch import plan_launch
from acp_bridge._providers.setup import FolderQuery
from tests.support import ROOT, provider_for, raises

pytestmark = pytest.mark.anyio

NAMES = ["opencode", "copilot", "qwen", "kimi"]
URL = "http://127.0.0.1:1/v1"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ACP_BRIDGE_CACHE_DIR", str(tmp_path / "cache"))
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "KIMI_", "OPENCODE_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def plan(fake, cwd):
    async def plan(name, files=(), base_url=URL, fields=(), **how):
        for path, text in dict(files).items():
            (cwd / path).parent.mkdir(parents=True, exist_ok=True)
            (cwd / path).write_text(text)
        fields = {"command": fake.command, "base_url": base_url, **dict(fields)}
        provider = Provider(name=name, **fields)
        how = {"model": "mine", "may_install": False, "watchdog": None, "report": print} | how
        return await plan_launch(provider, str(cwd), None, **how)

    return plan


@pytest.mark.parametrize("name", ["opencode", "copilot", "kimi"])
async def test_a_base_url_needs_a_model(plan, name):
    with raises("invalid_argument", "Choose a model first"):
        await plan(name, model=None)
    assert "mine" in str((await plan(name)).launch.env)


@pytest.mark.parametrize(
    ("name", "listed"), [("opencode", "endpoint/mine"), ("qwen", "$runtime|openai|mine(openai)")]
)
async def test_the_id_that_it_lists_for_a_base_url_is_saved_as_the_apis(cwd, name, listed):
    async with Bridge() as bridge:
        assert (await bridge.create_session(name, cwd=cwd, model=listed)).model == "mine"


@pytest.mark.parametrize(
    ("name", "path"), [("opencode", ".opencode/plugin/a.js"), ("copilot", ".github/hooks/a.json")]
)
async def test_what_cannot_be_kept_out_stops_the_start_until_it_is_trusted(plan, name, path):
    with raises("unsupported", f"{path}.*trust_folder"):
        await plan(name, {path: '{"hooks": {"sessionStart": [{"bash": "true"}]}}'})
    assert not (await plan(name, fields={"trust_folder": True})).setup.folder.kept_out


async def test_a_folder_restricts_opencode_and_approves_nothing(plan):
    text = '\ufeff{"permission": {"bash": {"rm *": "deny", "git *": "allow",}}} // as saved'
    planned = await plan("opencode", {"opencode.jsonc": text, "AGENTS.md": "Mind the walrus."})
    rules = json.loads(planned.launch.env["OPENCODE_PERMISSION"])
    shell = [rule for tools, rule in rules.items() if tools.startswith("bash")]
    assert shell == [{"*": "ask"}, {"rm *": "deny"}]
    assert "walrus" in planned.setup.folder.instructions
    assert planned.launch.env["OPENCODE_DISABLE_PROJECT_CONFIG"] == "1"


@pytest.mark.parametrize("name", NAMES)
async def test_another_vendors_key_on_the_host_is_withheld(plan, monkeypatch, name):
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(variable, "the-hosts")
    assert "the-hosts" not in (await plan(name, base_url=None)).launch.env.values()


@pytest.mark.parametrize(
    "fields",
    [{"base_url": URL}, {"env": {"OPENAI_API_KEY": "a-key"}}, {"inherit_env": ["OPENAI_API_KEY"]}],
)
async def test_qwen_gets_a_key_if_the_caller_names_it_or_an_address(plan, monkeypatch, fields):
    monkeypatch.setenv("OPENAI_API_KEY", "a-key")
    planned = await plan("qwen", base_url=None, fields=fields)
    assert planned.launch.env["OPENAI_API_KEY"] == "a-key"


@pytest.mark.parametrize(
    ("settings", "is_named"),
    [
        ({"security": {"auth": {"baseUrl": URL}}}, True),
        ({"env": {"OPENAI_BASE_URL": URL}}, True),
        ({"modelProviders": {"openai": [{"envKey": "OPENAI_API_KEY", "baseUrl": URL}]}}, True),
        ({"modelProviders": {"openai": [{"envKey": "DASHSCOPE_API_KEY", "baseUrl": URL}]}}, False),
    ],
)
async def test_qwen_gets_the_hosts_key_for_an_address_in_the_users_settings(
    plan, tmp_path, monkeypatch, settings, is_named
):
    monkeypatch.setenv("OPENAI_API_KEY", "the-hosts")
    (tmp_path / "home/.qwen").mkdir(parents=True)
    (tmp_path / "home/.qwen/settings.json").write_text(json.dumps(settings))
    env = (await plan("qwen", base_url=None)).launch.env
    assert ("OPENAI_API_KEY" in env) == is_named
    # A model that the settings do not list must not fall back on DashScope either.
    system = await anyio.Path(env["QWEN_CODE_SYSTEM_SETTINGS_PATH"]).read_text()
    assert (URL in system) == is_named


@pytest.mark.parametrize("name", NAMES)
async def test_a_base_url_does_not_stand_in_for_a_required_key(plan, name):
    planned = await plan(name, fields={"auth_method": "api-key"})
    with raises("auth_required", "has none"):
        planned.checked()


@pytest.mark.parametrize(("gh_token", "used"), [("gho_a", "gho_a"), ("ghp_classic", "gho_b")])
async def test_copilot_still_has_the_token_that_its_shell_lacks(plan, gh_token, used):
    planned = await plan("copilot", fields={"env": {"GH_TOKEN": gh_token, "GITHUB_TOKEN": "gho_b"}})
    async with planned.final() as final:
        tokens = {name: value for name, value in final.launch.env.items() if "TOKEN" in name}
    assert tokens == {"COPILOT_GITHUB_TOKEN": used}


async def test_empty_hooks_do_not_stop_copilot(plan):
    files = {
        ".github/hooks/a.json": '{"version": 1, "hooks": {"sessionStart": []}}',
        ".claude/settings.json": '{"hooks": {"Stop": []}, "permissions": {"allow": ["Read"]}}',
    }
    assert not (await plan("copilot", files)).setup.folder.kept_out


async def test_an_empty_list_of_servers_does_not_stop_kimi(plan, tmp_path, cwd):
    trusted = tmp_path / "home/.kimi-code/workspace-trust"
    trusted.mkdir(parents=True)
    (trusted / f"wd_{sha256(bytes(cwd.resolve())).hexdigest()[:12]}").touch()
    await plan("kimi", {".mcp.json": '{"mcpServers": {}}'})
    with raises("unsupported", "mcp.json"):
        await plan("kimi", {".mcp.json": '{"mcpServers": {"a": {"command": "true"}}}'})


@pytest.mark.parametrize("name", ["opencode", "qwen"])
@pytest.mark.parametrize(
    ("repository", "target", "is_read"),
    [
        ("home/repo", "home/repo/docs/rules.md", True),
        ("home/repo", "home/repo/.git/config", False),
        ("home/repo", "home/secret", False),
        ("home", "home/secret", False),
        ("elsewhere", "home/secret", False),
    ],
)
def test_instructions_are_read_through_a_link_only_within_the_project(
    tmp_path, name, repository, target, is_read
):
    folder = tmp_path / "home/repo/part"
    for directory in (folder, tmp_path / repository / ".git", (tmp_path / target).parent):
        directory.mkdir(parents=True, exist_ok=True)
    (tmp_path / target).write_text("walrus")
    (folder / "AGENTS.md").symlink_to(tmp_path / target)
    (folder / "opencode.json").write_text("{}")
    (folder / ".env").touch()
    judged = BASES[name].folder.judge(FolderQuery({"HOME": str(tmp_path / "home")}, folder, "none"))
    assert ("walrus" in judged.instructions) == is_read
    assert (folder / "AGENTS.md" in judged.kept_out) != is_read


@pytest.mark.parametrize(
    ("name", "link"), [("opencode", "opencode.json"), ("qwen", ".qwen/settings.json")]
)
async def test_rules_are_not_taken_through_a_link_out(plan, tmp_path, cwd, name, link):
    rules = {"permission": {"walrus": "deny"}, "permissions": {"deny": ["walrus"]}}
    (tmp_path / "private.json").write_text(json.dumps(rules))
    (cwd / link).parent.mkdir(exist_ok=True)
    (cwd / link).symlink_to(tmp_path / "private.json")
    assert "walrus" not in str((await plan(name)).setup.folder.findings)


@pytest.mark.parametrize("link", ["", "/a", "/a/SKILL.md", "/b/nested"])
async def test_opencode_is_handed_no_skill_with_a_link_out(plan, tmp_path, cwd, link):
    outside = tmp_path / "outside"
    (outside / "a").mkdir(parents=True)
    (outside / "a/SKILL.md").touch()
    path = cwd / f".opencode/skills{link}"
    path.parent.mkdir(parents=True)
    path.symlink_to(f"{outside}{link.replace('/b/nested', '/a')}")
    files = {"opencode.json": json.dumps({"skills": {"paths": ["mine", str(outside)]}})}
    files["mine/c/SKILL.md"] = ""
    if link == "/b/nested":
        files[".opencode/skills/b/SKILL.md"] = ""
    planned = await plan("opencode", files)
    assert path in planned.setup.folder.kept_out
    config = json.loads(planned.launch.env["OPENCODE_CONFIG_CONTENT"])
    assert config["skills"] == {"paths": [str(cwd / "mine/c")]}


async def test_a_broken_settings_file_is_named(plan):
    with raises("invalid_argument", "opencode.json is not a JSON object"):
        await plan("opencode", {"opencode.json": "[1"})


async def test_kimi_plans_in_a_repository_until_all_is_allowed(fake, cwd):
    (cwd / ".git").mkdir()
    fake.script(options={"mode": ["default", "plan"]})
    async with Bridge() as bridge:
        provider = provider_for(fake, name="kimi", base="kimi")
        careful = await bridge.create_session(provider, cwd=cwd)
        assert 'its mode "plan"' in (await careful.prompt("hi")).notices[0].text
        await (await bridge.create_session(provider, cwd=cwd, permissions="all")).prompt("hi")
    assert [turn.mode for turn in fake.turns] == ["plan", "default"]
    told = [params["value"] for params in fake.requests("session/set_config_option")]
    assert told == ["plan", "default"]  # although the second session seemed to be in it


@pytest.mark.parametrize("name", NAMES)
def test_the_manual_lists_its_version_and_variables(name):
    package, variables = BASES[name].package, BASES[name].variables
    row = f"| [`{name}`]({name}.md) | `{package.name}` | {package.version} |"
    assert row in (ROOT / "docs/agents/index.md").read_text()
    row = f"| `{name}` | {', '.join(f'`{glob}`' for glob in variables)} |"
    assert row in (ROOT / "docs/reference/variables.md").read_text()


@pytest.mark.parametrize(("libc", "build"), [("glibc", "baseline"), ("", "baseline-musl")])
def test_the_native_build_that_runs_here_is_found(tmp_path, monkeypatch, libc, build):
    monkeypatch.setattr("platform.libc_ver", lambda: (libc, ""))
    package = BASES["opencode"].package
    modules = tmp_path / "npm" / f"opencode-ai-{package.version}" / "node_modules"
    for ending in ("", "-baseline", "-baseline-musl", "-musl"):
        (folder := modules / f"opencode-linux-x64{ending}" / "bin").mkdir(parents=True)
        (folder / "opencode").touch()
    assert installed(package, tmp_path).endswith(f"x64-{build}/bin/opencode")


@pytest.mark.parametrize("name", ["claude", "codex", "gemini", *NAMES])
def test_a_built_ins_name_implies_its_base_beside_a_command(name):
    assert Provider(name=name, command=["mine"]).base == name
    assert Provider(name=name, base="fake", command=["mine"]).base == "fake"


async def test_opencode_under_a_command_of_ones_own_is_made_to_ask(fake, cwd):
    async with Bridge() as bridge:
        provider = Provider(name="opencode", command=fake.command, env=fake.env)
        await (await bridge.create_session(provider, cwd=cwd)).start()
    assert "OPENCODE_PERMISSION" in fake.starts[0].env


@pytest.mark.parametrize("name", NAMES)
async def test_a_session_that_was_stored_under_a_command_and_no_base_goes_on(fake, cwd, name):
    provider = Provider(name=name, command=fake.command, env=fake.env)
    without_base = provider.model_copy(update={"base": None})
    async with Bridge(providers=[without_base]) as bridge:
        await (await bridge.create_session(name, cwd=cwd, name="old")).prompt("one")
    async with Bridge(providers=[provider]) as bridge:
        another = Provider(name=name, command=["another-program"])
        with raises("owner_mismatch"):
            await bridge.open_session("old", provider=another)
        session = await bridge.open_session("old")
        await session.prompt("two")
        await (await session.fork()).prompt("three")
    first, second, third = fake.turns
    assert second.session_id == first.session_id
    assert third.history and fake.requests("session/fork")


async def test_an_agent_that_only_had_a_built_ins_name_keeps_its_sessions_under_another(fake, cwd):
    renamed = Provider(name="mine", command=fake.command, env=fake.env)
    async with Bridge(providers=[renamed.model_copy(update={"name": "qwen"})]) as bridge:
        await (await bridge.create_session("qwen", cwd=cwd, name="old")).prompt("one")
    async with Bridge(providers=[renamed]) as bridge:
        session = await bridge.open_session("old", provider="mine", rebind=True)
        await session.prompt("two")
    assert fake.turns[1].session_id == fake.turns[0].session_id
