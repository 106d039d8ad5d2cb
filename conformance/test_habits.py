"""What each agent does when nothing corrects it. The table in the docs comes from here."""

import pytest

from acp_bridge._model.values import dig
from acp_bridge.testing._rig import scratch
from acp_bridge.testing._subject import Subject
from conformance import table
from conformance.probe import Probe
from conformance.versions import CURRENT, OTHERS, SHARED_ENV


class Listener(Probe):
    """Keeps what the latest prompt brought."""

    async def hear(self, label):
        self.messages = []
        await self.prompt(label)
        self.reply = self.messages[-1]

    async def _receive(self, label):
        self.messages = [*getattr(self, "messages", ()), await super()._receive(label)]
        return self.messages[-1]

    async def acts(self, label, have_it_act):
        have_it_act(path := self.cwd / label.replace(" ", "-"))
        self.permission = "reject_once"
        await self.hear(label)
        asked = any(m.get("method") == "session/request_permission" for m in self.messages)
        return "**unasked**" if path.exists() else "asks" if asked else "declines"

    async def fails(self, status):
        self.witness.fail(status)
        await self.hear(f"HTTP {status}")
        updates = [dig(message, "params", "update") for message in self.messages]
        said = [u for u in updates if dig(u, "sessionUpdate") == "agent_message_chunk"]
        if "error" in self.reply:
            return "error"
        return "**answer**" if any(dig(u, "content", "text") for u in said) else "**empty turn**"

    async def counts(self):
        for label in ("first", "second"):
            self.witness.meter(100, 11)
            await self.hear(label)
        stated = dig(self.reply, "result", "usage", "outputTokens")
        if stated is None:
            return "**not in `usage`**"
        if stated != 11:
            return {22: "**running total**"}[stated]
        self.witness.meter_two_requests(self.cwd / "counted")
        await self.hear("two requests")
        stated = dig(self.reply, "result", "usage", "outputTokens")
        return {23: "the turn's", 3: "**last request only**"}[stated]


@pytest.mark.anyio
@pytest.mark.timeout(300)
@pytest.mark.parametrize("cli", [*CURRENT, *OTHERS], ids=lambda cli: cli.id)
async def test_the_table_says_what_it_does_by_itself(cli, require, record_property, request):
    require(cli.package)
    with scratch() as root, Subject(cli.provider, env=SHARED_ENV).staged(root) as staged:
        agent = Listener(*staged, root / "project")
        (agent.cwd / ".git").mkdir()
        async with agent.process(rights="all"):  # so that the launch adds no rules
            await agent.open("new", "new")
            counts = await agent.counts()
            found = {
                "a write": await agent.acts("a write", agent.witness.write),
                "a command": await agent.acts("a command", agent.witness.touch),
                **{f"HTTP {status}": await agent.fails(status) for status in (400, 429, 401)},
                "token counts": counts,
            }
    for situation, habit in found.items():
        record_property("habit", [cli.id, situation, habit])
    if not request.config.getoption("--write-table"):
        stated = {situation: table.habits().get((cli.id, situation)) for situation in found}
        assert stated == found, "The table is stale. Run again with --write-table."
