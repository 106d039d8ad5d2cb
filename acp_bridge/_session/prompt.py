"""What a caller asks of one turn."""

from typing import Any, NamedTuple

from acp_bridge._model import snapshot as steps
from acp_bridge._model.budget import Budget
from acp_bridge._model.content import Block, Content, to_blocks
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Result
from acp_bridge._session.typed_output import OutputFormat


class Prompt(NamedTuple):
    """The arguments of `prompt`, `stream`, `submit` or `ask`, checked."""

    blocks: list[Block]
    commands: bool
    id: str
    """The turn's."""
    budget: Budget | None = None
    output: OutputFormat | None = None

    @classmethod
    def checked(
        cls,
        content: Content,
        *,
        commands: bool,
        budget: Budget | None = None,
        output: object = None,
    ) -> "Prompt":
        if not isinstance(commands, bool):
            raise BridgeError("invalid_argument", "commands must be True or False.")
        if budget is not None and not isinstance(budget, Budget):
            message = "budget must be a Budget, such as Budget(tokens=100_000)."
            raise BridgeError("invalid_argument", message)
        wanted = None if output is None else OutputFormat.of(output)
        return cls(to_blocks(content), commands, steps.new_id(), budget, wanted)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Prompt":
        budget = fields["budget"] and Budget(**fields["budget"])
        output = None if fields["output"] is None else OutputFormat.of(fields["output"])
        return cls(fields["blocks"], fields["commands"], fields["id"], budget, output)

    def to_json(self) -> dict[str, Any]:
        """For the host that has the session."""
        return self._asdict() | {"output": self.output and self.output.schema}

    def never_sent(self) -> Result:
        """The result if the turn is cancelled before this goes out."""
        return Result(stop_reason="cancelled", turn_id=self.id)
