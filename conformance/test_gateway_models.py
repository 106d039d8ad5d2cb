"""Each way in which a real CLI uses another model unannounced, seen and refused by the gateway."""

from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import pytest

from acp_bridge import BridgeError
from acp_bridge.events import ModelRequest
from conformance.real import session_on
from fake_providers.stubs import Shell, Text, ToolCall
from fake_providers.stubs._tools import example_of
from tests.support import until

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("mode", ["observe", "enforce"])]


def is_subagent(request):
    marks = {"x-claude-code-agent-id", "x-openai-subagent"}
    return bool(marks & request.headers.keys()) or "complete_task" in request.tools


def tallying(stub_class):
    class Tallying(stub_class):
        """Keeps its script for the main conversation, and adds up the tokens that it states."""

        def __init__(self):
            super().__init__()
            self.served = Counter()
            self.swap = None

        def _read(self, *arguments):
            request = super()._read(*arguments)
            return replace(request, is_turn=request.is_turn and not is_subagent(request))

        def _answer(self, request, step):
            if "complete_task" in request.tools:
                step = ToolCall("complete_task", findings(request))
            said, model = getattr(step, "after", step), self.swap or request.model
            with self._changed:
                self.served[model] += said.input_tokens + said.output_tokens
            return super()._answer(replace(request, model=model), step)

    return Tallying()


def findings(request):
    [tools] = [group["functionDeclarations"] for group in request.body["tools"]]
    [tool] = [tool for tool in tools if tool["name"] == "complete_task"]
    return example_of(tool.get("parametersJsonSchema") or tool["parameters"])


class Watch:
    """Runs turns, and holds all that the bridge reports against all that the stub served."""

    def __init__(self, mode, rig, stub, session):
        self.enforcing, self.rig, self.stub, self.session = mode == "enforce", rig, stub, session
        self.reported, self.requests = Counter(), []

    async def turn(self, text, *steps, fails=False):
        self.stub.script(*steps)
        try:
            async with self.session.stream(text) as turn:
                async for event in turn:
                    if isinstance(event, ModelRequest):
                        self.requests.append(event)
            result = turn.result
            assert not fails
        except BridgeError as error:
            assert fails and error.kind == "model_refused", error
            result = error.partial
        assert (result.usage.total_tokens or 0) == sum(u.usage.total_tokens for u in result.models)
        for use in result.models:
            self.reported[use.model] += use.usage.total_tokens
        return result

    async def between_turns(self):
        async for event in self.session.events():
            if isinstance(event, ModelRequest):
                self.requests.append(event)
                self.reported[event.answered_by] += event.usage.total_tokens or 0

    async def subagent(self, model, *steps, text="Get help.", fails=False):
        """Under `observe` it runs on this model, and under `enforce` it does not run."""
        first, asked = len(self.requests), len(self.stub.requests)
        result = await self.turn(text, *steps, fails=fails and self.enforcing)
        await until(lambda: any(e.role == "subagent" for e in self.requests[first:]), 60)
        seen = [e for e in self.requests[first:] if e.role == "subagent"]
        assert {(e.model[: len(model)], e.refused) for e in seen} == {(model, self.enforcing)}
        reached = [r for r in self.stub.requests[asked:] if is_subagent(r)]
        assert len(reached) == (0 if self.enforcing else len(seen))
        return result

    async def swap(self, model):
        self.stub.swap = model
        result = await self.turn("Who are you?")
        self.stub.swap = None
        assert (result.model, result.model_evidence) == (model, "witnessed") and result.substituted


@asynccontextmanager
async def watching(cli, mode, model, files, **fields):
    with cli.rig(gateway=mode, **fields) as rig, tallying(type(rig.stub)) as stub:
        for name, text in files.items():
            (path := rig.home.parent / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        provider = rig.provider.model_copy(update={"base_url": stub.url})
        async with (
            session_on(rig, provider, model=model, permissions="all") as session,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon((watch := Watch(mode, rig, stub, session)).between_turns)
            yield watch
            await until(lambda: +watch.reported == stub.served)
            tasks.cancel_scope.cancel()


def aside(result):
    return [(use.model, use.role) for use in result.models if use.role != "main"]


async def test_claude(find_cli, mode):
    agent = "---\nname: scout\ndescription: Looks around.\nmodel: haiku\n---\nLook around.\n"
    files = {"project/.claude/agents/scout.md": agent}
    call = {"description": "Help", "prompt": "Help.", "run_in_background": False}
    on_opus = call | {"subagent_type": "general-purpose", "model": "opus"}
    async with watching(find_cli("claude"), mode, "sonnet", files) as watch:
        result = await watch.subagent("claude-opus", ToolCall("Agent", on_opus))
        assert result.model.startswith("claude-sonnet") and not result.substituted
        assert any("refused" in notice.text for notice in result.notices) == watch.enforcing
        await watch.subagent("claude-haiku", ToolCall("Agent", call | {"subagent_type": "scout"}))
        await watch.swap("claude-haiku-4-5")
        assert [role for _, role in aside(await watch.turn("/compact"))] == ["compaction"]

        await watch.session.configure(model="opus", config_options={"mode": "auto"})
        judged = await watch.turn("Tidy up.", Shell("rm -rf ../tmp/nothing"))
        assert [model for model, role in aside(judged) if role == "side" and "opus" not in model]
        await watch.session.configure(model="sonnet", config_options={"mode": "default"})
        await watch.subagent(
            "claude-opus", ToolCall("Agent", on_opus | {"run_in_background": True})
        )


async def test_codex(find_cli, mode):
    files = {"home/.codex/config.toml": 'review_model = "gpt-5.4"\n'}
    async with watching(find_cli("codex"), mode, "gpt-6-sol", files) as watch:
        await watch.subagent("gpt-5.4", text="/review it", fails=True)
        await watch.swap("gpt-5.4-mini")
        await watch.turn("Fill the context.", Text(input_tokens=260_000))
        await watch.session.set_model("gpt-5.5")
        result = await watch.turn("Go on.")
        assert (result.model, aside(result)) == ("gpt-5.5", [("gpt-6-sol", "compaction")])
        await watch.session.set_model("gpt-6-sol")
        call = {"message": "Help.", "model": "gpt-5.5", "task_name": "help", "fork_turns": "none"}
        await watch.subagent("gpt-5.5", ToolCall("collaboration.spawn_agent", call))


async def test_gemini(find_cli, mode):
    async with watching(find_cli("gemini"), mode, "gemini-3.8-flash", {}) as watch:
        investigate = {"agent_name": "codebase_investigator", "prompt": "Help."}
        await watch.subagent("gemini-3-flash-preview", ToolCall("invoke_agent", investigate))
        search = await watch.turn("Search.", ToolCall("google_web_search", {"query": "walrus"}))
        assert aside(search) == [("gemini-3-flash-preview", "side")]
        await watch.swap("gemini-2.5-flash")
        await watch.turn("Fill the context.", Text(input_tokens=900_000))
        assert aside(await watch.turn("Go on.")) == [("gemini-3-flash-preview", "compaction")]
        await watch.session.set_model("gemini-2.5-pro")
        explain = {"agent_name": "cli_help", "prompt": "Help."}
        await watch.subagent("gemini-3.8-flash", ToolCall("invoke_agent", explain))
