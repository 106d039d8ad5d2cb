"""What a caller attaches to a session. None of it is stored."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from acp_bridge._errors import BridgeError, quote
from acp_bridge._session.keeper import OnChange
from acp_bridge._session.runner import Runner
from acp_bridge._types import ElicitationCallback, Permissions


@dataclass(frozen=True)
class Callbacks:
    """None leaves one as it is."""

    permissions: Permissions | None
    on_change: OnChange | None
    on_elicitation: ElicitationCallback | None

    def __post_init__(self) -> None:
        if not callable(self.permissions) and self.permissions not in (None, "deny", "read", "all"):
            raise BridgeError(
                "invalid_argument",
                f'permissions cannot be {quote(self.permissions)}. Give "deny", "read", "all" '
                "or a function.",
            )
        for name in ("on_change", "on_elicitation"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise BridgeError("invalid_argument", f"{name} must be a function.")

    @contextmanager
    def attached_to(self, runner: Runner) -> Iterator[None]:
        """They stay attached, unless the block fails."""
        answerer, keeper = runner.answerer, runner.keeper
        before = answerer.permissions, answerer.on_elicitation, keeper.on_change
        answerer.permissions = self.permissions or answerer.permissions
        answerer.on_elicitation = self.on_elicitation or answerer.on_elicitation
        keeper.on_change = self.on_change or keeper.on_change
        try:
            yield
        except BaseException:
            answerer.permissions, answerer.on_elicitation, keeper.on_change = before
            raise
