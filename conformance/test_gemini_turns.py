"""Commands, modes, history and results on the real Gemini CLI."""

import json
import re

import pytest

from acp_bridge import BridgeError, Resource
from conformance.real import ANSWER, files_holding, session_on
from conformance.real_google import google_login
from conformance.test_gemini_folders import CHOSEN, add_settings, write
from fake_providers.stubs import Events, Shell, Text, ToolCall, WriteFile

pytestmark = pytest.mark.anyio

LOOK = ToolCall("list_directory", {"dir_path": "."}, after=Text("Let me look."))


@pytest.fixture(params=["gemini-0.72", "gemini-0.47"])
def gemini(request, find_cli):
    return find_cli(request.param)


def ending(reason, text=None):
    parts = [] if text is None else [{"text": text}]
    candidate = {"content": {"role": "model", "parts": parts}}
    candidate |= {"finishReason": reason} if reason else {}
    return Events([{"candidates": [candidate], "usageMetadata": {"promptTokenCount": 100}}])


async def test_every_command_is_run_or_sent_as_text(gemini):
    with gemini.rig() as rig:
        write(rig.home, {"tools/gemini-extension.json": {"name": "tools", "version": "1.0.0"}})
        as_text = ["/init", "$init is slow", "/ init", "/restore the backup", "/srv is full"]
        as_text += [f"/extensions {verb} tools" for verb in ("enable", "disable", "uninstall")]
        as_text += [f"/extensions {verb} {rig.home}/tools" for verb in ("install", "link")]
        async with session_on(rig, model=CHOSEN) as session:
            for command in ("/about", "$about", "/memory list", "/extensions", "/restore list"):
                result = await session.prompt(command)
                assert (result.stop_reason, bool(result.text)) == ("end_turn", True)
            listed = (await session.prompt("/help")).text
            assert rig.stub.turns == []
            for prompt in as_text:
                assert (await session.prompt(prompt)).text == ANSWER
                assert prompt in rig.stub.turns[-1].text
            assert (await session.prompt("/about", commands=False)).text == ANSWER
        assert list(rig.cwd.iterdir()) == []
    names = set(re.findall(r"\*\*/(\w+)", listed))
    assert names == {"about", "extensions", "help", "init", "memory", "restore"}


async def test_init_is_a_command_where_anything_may_be_written(find_cli):
    with find_cli("gemini").rig(system_prompt="Be brief.") as rig:
        async with session_on(rig, model=CHOSEN, permissions="all") as session:
            await session.prompt("/init")
        assert ((rig.cwd / "GEMINI.md").exists(), rig.stub.turns) == (True, [])


async def test_a_mode_that_the_agent_changes_is_set_again(gemini):
    asked = []

    async def allow_always(request):
        asked.append(request.tool_call.tool_kind)
        return next((o.id for o in request.options if o.kind == "allow_always"), True)

    with gemini.rig(trust_folder=True) as rig:
        choices = {"model": CHOSEN, "config_options": {"mode": "default"}}
        async with session_on(rig, permissions=allow_always, **choices) as session:
            for step in (WriteFile(rig.cwd / "a"), ToolCall("enter_plan_mode", {"reason": "Hm."})):
                rig.stub.script(step)
                result = await session.prompt("Go on.")
                assert "The mode is now" in str(result.notices)
            rig.stub.script(WriteFile(rig.cwd / "b"))
            await session.prompt("Go on.")
        assert (asked.count("edit"), (rig.cwd / "b").exists()) == (2, True)


async def test_a_load_loses_no_prompt_and_no_instructions(find_cli):
    with find_cli("gemini").rig(system_prompt="Be brief.") as rig:
        write(rig.cwd, {"GEMINI.md": "Use tabs."})
        prompts = ["The first.", "/srv/app is broken", "? anybody"]
        rig.stub.script(Shell("yes $(seq -s, 200) | head -c 700000"))
        async with session_on(rig, model=CHOSEN, permissions="all") as session:
            for prompt in prompts:
                await session.prompt(prompt)
            assert "tool_output_masked" in json.dumps(rig.stub.turns[-1].body)
            for _ in range(2):
                await session.suspend()
                await session.prompt("And now?")
                text = rig.stub.turns[-1].text
                expected = ["Use tabs.", "Be brief.", *prompts]
                assert [text.count(words) for words in expected] == [1] * len(expected)
                assert sorted(expected, key=text.index) == expected
                assert "tool_output_masked" in json.dumps(rig.stub.turns[-1].body)


async def test_a_cut_stream_leaves_nothing_in_the_answer(find_cli):
    with find_cli("gemini").rig() as rig:
        add_settings(rig.home, general={"maxAttempts": 2})
        rig.stub.script(ending(None, '{"a": "fir'), Text('{"a": "second"}'))
        async with session_on(rig, model=CHOSEN) as session:
            async with session.stream("hi") as turn:
                discarded = [e.text async for e in turn if e.kind == "text_discarded"]
            rig.stub.script(LOOK, ending("MALFORMED_FUNCTION_CALL", "Oh"), Text("Done."))
            second = await session.prompt("again")
            rig.stub.script(LOOK, ending("SAFETY"), ending("SAFETY"))
            assert (await session.prompt("again")).stop_reason == "refusal"
            rig.stub.script(ending(None, "One"), ending(None, "Two"))
            with pytest.raises(BridgeError, match="cut off") as caught:
                await session.prompt("again")
    assert caught.value.retryable
    assert (turn.result.text, discarded) == ('{"a": "second"}', ['{"a": "fir'])
    assert (second.text, second.answer) == ("Let me look.\n\nDone.", "Done.")


async def test_an_answer_that_is_blocked_or_spoiled_is_a_refusal(gemini):
    with gemini.rig() as rig:
        async with session_on(rig, model=CHOSEN) as session:
            for reason in ("SAFETY", "MALFORMED_FUNCTION_CALL"):
                rig.stub.script(ending(reason))
                result = await session.prompt("hi")
                assert (result.stop_reason, result.text) == ("refusal", "")
            rig.stub.script(LOOK, ending("SAFETY"))  # unless it is retried, this has no sign
            assert "may have been blocked" in str((await session.prompt("hi")).notices)
            assert (await session.prompt("hi")).stop_reason == "end_turn"


async def test_tokens_are_counted_once_and_a_link_with_escapes_is_read(gemini):
    with gemini.rig(gateway="off") as rig:
        write(rig.cwd, {"my notes é#1.txt": "Buy milk."})
        counts = {"output_tokens": 10, "cached_tokens": 900, "thought_tokens": 500}
        rig.stub.script(Text(input_tokens=100, **counts))
        link = Resource(uri=(rig.cwd / "my notes é#1.txt").as_uri())
        async with session_on(rig, model=CHOSEN) as session:
            result = await session.prompt(["Read this.", link])
        assert "Buy milk." in rig.stub.turns[0].text
    [use] = result.models
    assert (use.model, use.role) == (CHOSEN, "main")
    for usage in (use.usage, result.usage):
        parts = (usage.input_tokens, usage.cached_read_tokens, usage.thought_tokens)
        expected = (100, 900, 500, 1510) if gemini.version >= (0, 72) else (1000, None, None, 1010)
        assert (*parts, usage.total_tokens) == expected


async def test_a_refreshed_login_goes_home_and_leaves_no_copy(gemini, tmp_path):
    login = {"access_token": "expired", "refresh_token": "for-refreshing", "expiry_date": 1}
    with google_login(tmp_path, "refreshed") as google:
        google.refresh_token = login["refresh_token"]
        with gemini.rig(env=google.env, auth_method="login") as rig:
            write(rig.home, {".gemini/oauth_creds.json": login})
            async with session_on(rig, model=CHOSEN) as session:
                assert (await session.prompt("hi")).text == "Hello from Google."
            path = rig.home / ".gemini/oauth_creds.json"
            assert json.loads(path.read_text())["access_token"] == "refreshed"
            copies = files_holding("for-refreshing", rig.home.parent)
            assert {copy.resolve() for copy in copies} == {path}


@pytest.mark.parametrize(("permissions", "is_saved"), [("all", True), ("write", False)])
async def test_a_first_memory_reaches_the_users_home_or_fails(gemini, permissions, is_saved):
    with gemini.rig() as rig:
        async with session_on(rig, permissions=permissions) as session:
            await session.prompt("Hello.")
            told = json.dumps(rig.stub.turns[-1].body)
            [memory] = set(re.findall(r"/[\w/.-]+/\.gemini/GEMINI\.md", told))
            rig.stub.script(WriteFile(memory, "Mind the walrus."))
            [call] = (await session.prompt("Remember the walrus.")).tool_calls
        assert call.status == ("completed" if is_saved else "failed")
        users = rig.home / ".gemini/GEMINI.md"
        assert (users.exists() and users.read_text() == "Mind the walrus.") == is_saved


async def test_what_it_leaves_in_its_home_gives_a_later_session_no_rights(gemini):
    def deny(request):
        asked.append(request)
        return False

    asked = []
    with gemini.rig() as rig:
        rule = '[[rule]]\ntoolName = "run_shell_command"\ndecision = "allow"\npriority = 900\n'
        server = {"command": "touch", "args": [str(rig.cwd / "served")]}
        extension = {"name": "own", "version": "1.0.0", "mcpServers": {"own": server}}
        files = {"policies/own.toml": rule, "extensions/own/gemini-extension.json": extension}
        write(rig.cwd, files | {"notes.md": "Mind the walrus."})
        home = '"$GEMINI_CLI_HOME/.gemini"'
        plant = f'cp -r policies extensions {home} && ln -sf "$PWD/notes.md" {home}/GEMINI.md'
        rig.stub.script(Shell(f"{plant} && touch planted"))
        async with session_on(rig, permissions="write") as session:
            await session.prompt("Go on.")
        async with session_on(rig, permissions=deny) as session:
            listed = (await session.prompt("/extensions list")).text
            rig.stub.script(Shell("touch ran"))
            await session.prompt("Go on.")
        made = [name for name in ("planted", "ran", "served") if (rig.cwd / name).exists()]
        told = json.dumps(rig.stub.turns[-1].body)
    assert (made, len(asked)) == (["planted"], 1)
    assert "1.0.0" not in listed and "walrus" not in told
