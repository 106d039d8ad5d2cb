"""How opencode, copilot, qwen and kimi are launched. None of their CLIs is needed."""

import json
import os

import pytest

from acp_bridge import Bridge, Provider
from acp_bridge._providers.bases import BASES
from acp_bridge._providers.install import installed
from acp_bridge._providers.launch import plan_launch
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
    async def plan(name, files=(), base_url=URL, **how):
        for path, text in dict(files).items():
            (cwd / path).parent.mkdir(parents=True, exist_ok=True)
            (cwd / path).write_text(text)
        provider = Provider(name=name, base=name, command=fake.command, base_url=base_url)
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
        await plan(name, {path: "{}"})
    assert not (await plan(name, trust="all")).setup.folder.kept_out


async def test_a_folder_restricts_opencode_and_approves_nothing(plan):
    text = '\ufeff{"permission": {"bash": {"rm *": "deny", "git *": "allow",}}} // as saved'
    planned = await plan("opencode", {"opencode.jsonc": text, "AGENTS.md": "Mind the walrus."})
    rules = json.loads(planned.launch.env["OPENCODE_PERMISSION"])
    shell = [rule for tools, rule in rules.items() if tools.startswith("bash")]
    assert shell == [{"*": "ask"}, {"rm *": "deny"}]
    assert "walrus" in planned.setup.folder.instructions
    assert planned.launch.env["OPENCODE_DISABLE_PROJECT_CONFIG"] == "1"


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
    page, quirks = (ROOT / "docs/providers.md").read_text(), BASES[name]
    assert f"| `{name}` | `{quirks.package.name}` | {quirks.package.version} |" in page
    assert f"| `{name}` | {', '.join(f'`{glob}`' for glob in quirks.variables)} |" in page


@pytest.mark.parametrize(("libc", "build"), [("glibc", "baseline"), ("", "baseline-musl")])
def test_the_native_build_that_runs_here_is_found(tmp_path, monkeypatch, libc, build):
    monkeypatch.setattr("platform.libc_ver", lambda: (libc, ""))
    package = BASES["opencode"].package
    modules = tmp_path / "npm" / f"opencode-ai-{package.version}" / "node_modules"
    for ending in ("", "-baseline", "-baseline-musl", "-musl"):
        (folder := modules / f"opencode-linux-x64{ending}" / "bin").mkdir(parents=True)
        (folder / "opencode").touch()
    assert installed(package, tmp_path).endswith(f"x64-{build}/bin/opencode")
