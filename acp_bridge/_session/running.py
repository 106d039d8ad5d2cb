"""The turn that is running, as `steer` and `ask` see it."""

import anyio

from acp_bridge._model.content import Block
from acp_bridge._runner.prompt import AgentPrompt
from acp_bridge._util.waiting import Signal


class RunningTurn:
    """Owns what a turn has sent that is not yet in the transcript. Only `prompt.py` writes it."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        """The prompt, from the moment that its turn starts until it is saved."""
        self.sent: AgentPrompt | None = None
        self.mark: str | None = None
        """Where the provider's conversation ended before the prompt was sent, if that is known."""
        self.changed = Signal()
        self.steering = anyio.Lock(fast_acquire=True)
        """Keeps messages in the order in which they were given."""

    def set(self, blocks: list[Block], sent: AgentPrompt | None = None) -> None:
        self.blocks, self.sent = blocks, sent
        if not sent:
            self.mark = None
        self.changed.wake()
