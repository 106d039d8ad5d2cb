"""What Gemini's home in our cache holds, and what it gives back."""

import errno
import json
import os
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest

from acp_bridge import Launch
from acp_bridge._providers.bases import BASES
from acp_bridge._providers.setup import FolderQuery, Setup
from tests.providers.test_quirks_launch import write

GEMINI = BASES["gemini"]


@pytest.fixture
def login(tmp_path):
    return write(tmp_path / "home/.gemini/oauth_creds.json", "first")


@pytest.fixture
def process(tmp_path, cwd):
    """Stands for a process's life, and yields the `.gemini` that it sees."""

    @contextmanager
    def process(trust="none", **env):
        env["HOME"] = str(tmp_path / "home")
        folder = GEMINI.folder.judge(FolderQuery(env, cwd, trust))
        setup = Setup(None, None, None, False, tmp_path / "cache", None, trust, folder)
        launch = GEMINI.launch.shape(Launch(["gemini"], env, str(cwd)), setup)
        with GEMINI.launch.lifetime(launch, setup):
            yield Path(launch.env["GEMINI_CLI_HOME"], ".gemini")

    return process


def refresh(folder):
    write(folder / "new", "refreshed").replace(folder / "oauth_creds.json")


def copies(tmp_path):
    files = [path for path in (tmp_path / "cache").rglob("*") if not path.is_symlink()]
    return [path for path in files if path.is_file() and path.read_text() == "refreshed"]


def test_a_refreshed_login_goes_back_to_the_user(process, login, tmp_path):
    with process() as folder:
        refresh(folder)
    assert (login.read_text(), login.stat().st_mode & 0o777) == ("refreshed", 0o600)
    assert copies(tmp_path) == []


@pytest.mark.parametrize("meanwhile", [None, "another account"])
def test_a_refresh_undoes_no_logout_and_no_login(process, login, tmp_path, meanwhile):
    with process() as folder:
        login.unlink()
        if meanwhile:
            login.write_text(meanwhile)
        refresh(folder)
    assert (login.read_text() if login.exists() else None, copies(tmp_path)) == (meanwhile, [])


def test_a_refresh_that_cannot_be_saved_leaves_no_draft_and_is_saved_later(
    process, login, monkeypatch
):
    def full_disk(*paths):
        raise OSError(errno.ENOSPC, "No space left on device")

    with process() as folder:
        before = set(login.parent.iterdir())
    refresh(folder)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full_disk)
        with pytest.raises(OSError, match="No space left"), process():
            pass
    assert (login.read_text(), set(login.parent.iterdir())) == ("first", before)
    with process():
        assert login.read_text() == "refreshed"


def test_any_start_clears_up_after_a_host_that_was_killed(process, login, tmp_path):
    with process() as folder:
        pass
    refresh(folder)
    write(folder / "oauth_creds.json.1a2b3c4d", "refreshed")
    with process(GEMINI_API_KEY="another set-up"):
        assert (login.read_text(), copies(tmp_path)) == ("refreshed", [])


def test_a_folders_restrictions_add_to_the_users_and_its_approvals_do_not(process, tmp_path, cwd):
    mine = {"tools": {"confirmationRequired": ["glob"]}, "security": {"disableYoloMode": True}}
    theirs = {
        "tools": {"confirmationRequired": ["read_file"], "core": ["write_file", "read_file"]},
        "security": {"disableYoloMode": False, "toolSandboxing": True},
        "policyPaths": ["policies"],
    }
    write(tmp_path / "home/.gemini/settings.json", json.dumps(mine))
    write(cwd / ".gemini/settings.json", "\ufeff// ours\r\n" + json.dumps(theirs))
    rule = "[[rule]]\ntoolName = ['{}']\nargsPattern = '\\.env\"'\ndecision = '{}'\npriority = 1\n"
    write(cwd / "policies/a.toml", rule.format("grep", "deny") + rule.format("replace", "allow"))
    with process() as folder:
        settings = json.loads((folder / "settings.json").read_text())
    tools, security = settings["tools"], settings["security"]
    assert tools.keys() == {"confirmationRequired", "exclude"}
    assert tools["confirmationRequired"] == ["glob", "read_file"]
    assert {"run_shell_command", "write_file"} & set(tools["exclude"]) == {"run_shell_command"}
    assert (security["disableYoloMode"], security["toolSandboxing"]) == (True, True)
    users, ours = settings["policyPaths"]
    assert users == str(tmp_path / "home/.gemini/policies")
    assert tomllib.loads(Path(ours).read_text())["rule"] == [
        {"toolName": ["grep"], "argsPattern": '\\.env"', "decision": "deny", "priority": 999}
    ]


def test_the_users_model_settings_keep_all_but_their_reroutes(process, tmp_path):
    def config(model=None, **options):
        content = {"generateContentConfig": {"temperature": 0, "httpOptions": options}}
        return {"modelConfig": content | ({"model": model} if model else {})}

    def configs(any_model, pro, **options):
        return {
            "customAliases": {"mine": config("gemini-9"), "gemini-2.5-pro": config(pro)},
            "customOverrides": [
                {"match": {"isChatModel": True}, **config(any_model, timeout=5, **options)},
                {"match": {"overrideScope": "cli_help"}, **config("gemini-9")},
            ],
        }

    theirs = configs("gemini-9", "gemini-9", baseUrl="http://127.0.0.1:1")
    write(tmp_path / "home/.gemini/settings.json", json.dumps({"modelConfigs": theirs}))
    with process(GEMINI_API_KEY="a key") as folder:
        settings = json.loads((folder / "settings.json").read_text())
    del settings["modelConfigs"]["modelChains"]  # These are ours, and stop its fallbacks.
    assert settings["modelConfigs"] == configs(None, "gemini-2.5-pro")


def test_a_first_prompt_that_was_merged_away_is_parted_again_once(tmp_path):
    context, prompt = {"text": "<session_context>…"}, {"text": "The first."}
    records = [
        {"sessionId": "12345678-abcd"},
        *({"id": id_, "type": "user", "content": [{"text": id_}]} for id_ in "abc"),
        {"$patch": {"updates": [{"id": "a", "content": [context, prompt]}], "removeIds": ["b"]}},
    ]
    before = "".join(f"{json.dumps(record)}\n" for record in records) + '{"half a li'
    log = write(tmp_path / ".gemini/tmp/project/chats/session-today-12345678.jsonl", before)
    launch = Launch(["gemini"], {"HOME": str(tmp_path)}, str(tmp_path))
    assert GEMINI.launch.resumes_whole(launch, "12345678-other")
    assert log.read_text() == before
    for _ in range(2):
        assert GEMINI.launch.resumes_whole(launch, "12345678-abcd")
    rescued, patch = map(json.loads, log.read_text().removeprefix(before + "\n").splitlines())
    assert (rescued["type"], rescued["content"]) == ("user", [prompt])
    assert patch["$patch"]["orderIds"] == ["a", rescued["id"], "c"]
