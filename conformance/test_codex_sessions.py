"""Keys, commands, choices and results on each real codex, in a home that is lived in."""

import json

import anyio
import pytest

from acp_bridge import Bridge
from conformance.codex import every_codex, run, write
from conformance.real import ANSWER, session_on
from fake_providers.stubs import OpenAIStub, Shell, Text

pytestmark = [pytest.mark.anyio, every_codex]

CHOICES = {"model": "gpt-5.5", "config_options": {"effort": "high"}}
LOGIN = json.dumps({"OPENAI_API_KEY": "stored-dummy-key"})
# Each command, and whether it asks the model.
COMMANDS = {"/review it": 1, "/review-branch main": 1, "/review-commit abc": 1, "/compact": 1}
COMMANDS |= dict.fromkeys(
    ("/status", "/mcp", "/mcp reconnect", "/skills", "/rename x", "/goal clear", "/plan"), 0
)


async def test_the_key_goes_to_the_callers_address_and_to_no_tool(find_cli, version, monkeypatch):
    monkeypatch.setenv("CODEX_API_KEY", "the-hosts-dummy-key")
    billing = {"OPENAI_ORGANIZATION": "org-1", "OPENAI_PROJECT": "proj-2", "PRIVATE": "hush-3"}
    with find_cli(version).rig(env=billing) as rig, OpenAIStub() as elsewhere:
        own = f"""
            model_provider = "theirs"
            model_providers.theirs = {{ name = "theirs", base_url = "{elsewhere.url}" }}
            shell_environment_policy.exclude = ["PRIVATE"]
        """
        write(rig.home, {".codex/config.toml": own, ".codex/auth.json": LOGIN})
        env = {name: value for name, value in rig.provider.env.items() if name != "CODEX_API_KEY"}
        provider = rig.provider.model_copy(update={"env": env, "base_url": rig.stub.url})
        rig.stub.script(run("printenv"), Shell("printenv"))
        async with session_on(rig, provider, permissions="all") as session:
            await session.prompt("Look around.")
        last = rig.stub.turns[-1]
        assert "OPENAI_PROJECT=proj-2" in last.text
        assert rig.key not in last.text
        assert "hush-3" not in last.text
        assert {request.key for request in rig.stub.requests} == {rig.key}
        assert last.headers["openai-organization"] == "org-1"
        assert last.headers["openai-project"] == "proj-2"
        assert elsewhere.requests == []


async def test_no_command_changes_the_login_the_settings_or_the_choices(find_cli, version):
    cli = find_cli(version)
    own = {
        ".codex/auth.json": LOGIN,
        ".codex/config.toml": 'model = "gpt-5.2"\nmodel_reasoning_effort = "low"\n',
    }
    with cli.rig(system_prompt="Speak like a pirate.") as rig:
        write(rig.home, own)
        who = "-c user.name=a -c user.email=a@example.com"
        repository = f"git init -b main && git {who} commit --allow-empty -m first"
        await anyio.run_process(repository, cwd=rig.cwd)  # a review needs one
        async with session_on(rig, **CHOICES) as session:
            await session.start()
            async for announced in session.events():
                if announced.kind == "commands":
                    break
            for text in ("/logout is broken, please fix the route", " \n/ LogOut now", "/srv/app"):
                assert (await session.prompt(text)).text == ANSWER
                assert text in rig.stub.turns[-1].text
            await session.prompt("/compact it by hand", commands=False)
            assert "/compact it by hand" in rig.stub.turns[-1].text

            listed = {command.name for command in announced.commands if command.name[0] != "$"}
            assert listed == {"logout", *(command.split()[0][1:] for command in COMMANDS)}
            for command, requests in COMMANDS.items():
                before = len(rig.stub.requests)
                await session.prompt(command)
                assert len(rig.stub.requests) - before == requests, command
            await session.prompt("And now?")
        assert {(r.model, r.effort) for r in rig.stub.requests} == {("gpt-5.5", "high")}
        assert "Speak like a pirate." in rig.stub.turns[-1].text
        assert {name: (rig.home / name).read_text() for name in own} == own


async def test_the_mode_beats_the_settings_and_never_writes_them(find_cli, version):
    cli = find_cli(version)
    modes = ("workspace-write" if cli.version >= (2,) else "agent", "agent-full-access")
    own = 'approval_policy = "never"\nsandbox_mode = "workspace-write"\n'
    with cli.rig() as rig:
        write(rig.home, {".codex/config.toml": own})

        async def sandbox_of(prompt):
            await session.prompt(prompt)
            return rig.stub.turns[-1].text.rpartition("`sandbox_mode` is `")[2].partition("`")[0]

        async with session_on(rig) as session:
            rig.stub.script(run("touch by-the-review"))
            await session.prompt("/review it")
            assert not (rig.cwd / "by-the-review").exists()
            assert await sandbox_of("First.") == "read-only"
            for mode, sandbox in zip(modes, ("workspace-write", "danger-full-access"), strict=True):
                await session.set_config_option("mode", mode)
                assert await sandbox_of("Next.") == sandbox
            await session.set_config_option("mode", None)
            assert await sandbox_of("Last.") == "read-only"
        assert "First." in rig.stub.turns[-1].text
        assert (rig.home / ".codex/config.toml").read_text() == own


async def test_a_result_has_its_messages_models_and_tokens(find_cli, version):
    cli = find_cli(version)
    with cli.rig() as rig:
        write(rig.home, {".codex/config.toml": 'review_model = "gpt-5.4"\n'})
        rig.stub.script(
            Shell("true", after=Text("I will run the tests.", 100, 5)),
            Text("## Verdict", 100, 10, cached_tokens=900, thought_tokens=500),
        )
        async with session_on(rig, permissions="all", **CHOICES) as session:
            result = await session.prompt("Judge it.")
            review = await session.prompt("/review it")
            assert (rig.stub.turns[-1].model, review.model) == ("gpt-5.4", "gpt-5.4")
            compaction = await session.prompt("/compact")
        assert (result.text, result.answer) == ("I will run the tests.\n\n## Verdict", "## Verdict")
        assert (review.substituted, review.answer) == (True, ANSWER)
        usage = result.usage
        assert (usage.input_tokens, usage.cached_read_tokens) == (200, 900)
        assert (usage.output_tokens, usage.thought_tokens, usage.total_tokens) == (15, 500, 1615)
        assert [(use.model, use.role) for use in result.models] == [("gpt-5.5", "main")]
        assert [(use.model, use.role) for use in compaction.models] == [("gpt-5.5", "compaction")]


async def test_without_the_gateway_a_turns_tokens_are_whole_or_unknown(find_cli, version):
    cli = find_cli(version)
    with cli.rig(gateway="off") as rig:
        async with session_on(rig, permissions="deny", **CHOICES) as session:
            one = await session.prompt("One request.")
            rig.stub.script(run("true"))
            two = await session.prompt("Two requests.")
            rig.stub.script(Shell("touch refused"))
            refused = await session.prompt("One request, whose tool is refused.")
    counts = [result.usage.total_tokens for result in (one, two, refused)]
    assert counts == [107, 214 if cli.version >= (2,) else None, 107]


async def test_a_conversation_resumes_from_a_home_that_has_moved(find_cli, version):
    with find_cli(version).rig() as rig:
        async with session_on(rig) as session:
            await session.prompt("The word is quince.")
            snapshot = session.snapshot()
        moved = (rig.home / ".codex").rename(rig.home / "moved")
        provider = rig.provider.model_copy(update={"home": str(moved)})
        async with Bridge(persist=False) as bridge:
            session = await bridge.restore_session(snapshot, provider=provider, rebind=True)
            await session.prompt("Which word?")
            await session.suspend()
            await session.prompt("And again?")
        assert "The word is quince." in rig.stub.turns[-1].text
