"""What the three look-alikes have in common."""

from ._agent import Agent
from ._call import Call

OPENERS = ("session/new", "session/load", "session/resume", "session/fork")


class Lookalike(Agent):
    COMMAND = "compact"

    def replied(self, call: Call) -> None:
        if call.method in OPENERS and call.session_id in self.sessions:
            commands = [{"name": self.COMMAND, "description": f"Run /{self.COMMAND}"}]
            update = {"sessionUpdate": "available_commands_update", "availableCommands": commands}
            self.wire.update(call.session_id, update)
