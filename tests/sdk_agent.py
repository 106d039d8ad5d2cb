"""An agent built on the official ACP SDK. It notes what it saw in the file that argv names."""

import asyncio
import json
import sys

import acp
from acp import schema


def note(**facts):
    with open(sys.argv[1], "a") as record:
        print(json.dumps(facts), file=record)


class Agent:
    def __init__(self):
        self.model = "quick"
        self.cancelled = asyncio.Event()

    def on_connect(self, client):
        self.client = client

    def options(self):
        choices = [schema.SessionConfigSelectOption(value=m, name=m) for m in ("quick", "deep")]
        # Not called "model": the bridge has to find it by its category.
        option = schema.SessionConfigOptionSelect(
            id="engine",
            name="Engine",
            type="select",
            category="model",
            current_value=self.model,
            options=choices,
        )
        return [option]

    async def initialize(self, protocol_version, **_):
        return acp.InitializeResponse(protocol_version=1)

    async def new_session(self, cwd, **_):
        return acp.NewSessionResponse(session_id="only", config_options=self.options())

    async def set_config_option(self, config_id, session_id, value, **_):
        note(set=config_id, value=value)
        self.model = value
        return acp.SetSessionConfigOptionResponse(config_options=self.options())

    async def cancel(self, session_id, **_):
        note(cancel=session_id)
        self.cancelled.set()

    async def prompt(self, session_id, prompt, **_):
        text = prompt[-1].text
        note(prompt=text, model=self.model)
        self.cancelled.clear()
        await self.send(session_id, schema.AgentThoughtChunk, "Hmm.")
        if text == "wait":
            await self.cancelled.wait()
            return acp.PromptResponse(stop_reason="cancelled")
        if text == "write":
            await self.ask(session_id)
        for piece in (self.model, " says ", text):
            await self.send(session_id, schema.AgentMessageChunk, piece)
        return acp.PromptResponse(stop_reason="end_turn")

    async def send(self, session_id, chunk, text):
        content = schema.TextContentBlock(type="text", text=text)
        await self.client.session_update(session_id, chunk(content=content))

    async def ask(self, session_id):
        answer = await self.client.request_permission(
            session_id=session_id,
            tool_call=schema.ToolCallUpdate(tool_call_id="1", title="Write notes", kind="edit"),
            options=[
                schema.PermissionOption(option_id="no", name="No", kind="reject_once"),
                schema.PermissionOption(option_id="yes", name="Yes", kind="allow_once"),
            ],
        )
        note(permission=answer.outcome.option_id)


if __name__ == "__main__":
    asyncio.run(acp.run_agent(Agent()))
